"""Runs every benchmark, and writes docs/performance.md: `make benchmark`.

    python benchmarks/everything.py [NAME ...]

With names, only those are measured again. The figures of the last run are kept in .benchmarks/.
"""

import argparse
import json
import multiprocessing
import os
import platform
import re
import subprocess
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import psutil

HERE = Path(__file__).parent
KEPT, DOCS = HERE.parent / ".benchmarks", HERE.parent / "docs"
LIVE = ("large_requests", "mqtt", "kafka", "to_webhook", "idle")
# By name: the module, its function and the arguments.
BENCHMARKS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "soak": ("soak", "figures", {}),
    "start_up": ("start_up", "figures", {}),
    "standard_10": ("standard_job", "figures", {}),
    "standard_50": ("standard_job", "figures", {"rows": 50_000_000, "postgis_rows": 0}),
    **{
        f"{name}_{command}": ("live", name, {"command": command})
        for name in LIVE
        for command in ("run", "serve")
    },
    **{
        name: (name, "figures", {})
        for name in ("live_state", "fences", "tools", "big_data", "layer_queries", "console_load")
    },
    **{name: ("late_rows", name, {}) for name in ("on_time", "jitter", "backlog", "disk")},
    "single_rows_run": ("single_rows", "figures", {"command": "run"}),
    "single_rows_serve": ("single_rows", "figures", {"command": "serve"}),
    "single_queries": ("single_rows", "figures", {"command": "serve", "as_query": True}),
    "fence_edits": ("fence_edits", "figures", {}),
    "formats": ("formats", "figures", {}),
    "frames": ("frames", "figures", {}),
    "many_analytics": ("many_analytics", "figures", {}),
    "shards": ("shards", "figures", {}),
    "snapping": ("snapping", "figures", {}),
    "layer_corrections": ("layer_corrections", "figures", {}),
    "console_requests": ("console_requests", "figures", {}),
    "trials": ("trials", "figures", {}),
    "alert_storm": ("alert_storm", "figures", {}),
    "map_viewers": ("map_viewers", "figures", {}),
}


def measure(name: str) -> None:
    module, function, arguments = BENCHMARKS[name]
    found = getattr(import_module(module), function)(**arguments)
    plain = found._asdict() if isinstance(found, tuple) else found
    (KEPT / f"{name}.json").write_text(json.dumps(plain, indent=1))


def hardware() -> str:
    described = subprocess.getoutput("lscpu")
    model = re.search(r"Model name:\s*(.+)", described)
    cores = f"{os.cpu_count()} cores ({model[1] if model else platform.machine()})"
    packages = {"Polars": "polars", "SedonaDB": "sedonadb", "MovingPandas": "movingpandas"}
    versions = ", ".join(f"{name} {version(package)}" for name, package in packages.items())
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GB"
    return f"{cores} and {memory}, with Python {platform.python_version()}, {versions}"


def times(ratio: float) -> str:
    return f"{ratio:,.{2 if ratio < 1 else 1 if ratio < 20 else 0}f}\N{MULTIPLICATION SIGN}"


def about(number: float) -> str:
    """To three digits, which is more than holds from run to run."""
    return f"{float(f'{number:.3g}'):,.10g}"


def write_page() -> None:
    found = {name: json.loads((KEPT / f"{name}.json").read_text()) for name in BENCHMARKS}
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    pages.filters |= {"times": times, "about": about, "percent": "{:.0%}".format}
    page = pages.get_template("performance.md.jinja").render(f=found, hardware=hardware())
    (DOCS / "performance.md").write_text(page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"There is no benchmark {', '.join(unknown)}.")
    KEPT.mkdir(exist_ok=True)
    for name in names:
        (KEPT / f"{name}.json").unlink(missing_ok=True)
        print(f"{time.strftime('%X')} Measuring {name}", file=sys.stderr)
        # No benchmark inherits another's memory or threads.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            if failure := apart.submit(measure, name).exception():
                traceback.print_exception(failure)
    if missing := [name for name in BENCHMARKS if not (KEPT / f"{name}.json").exists()]:
        sys.exit(f"The page also needs {' '.join(missing)}.")
    write_page()


if __name__ == "__main__":
    main()
