"""How long live rows wait while one of many fences is edited in a source, under `serve`.

    python benchmarks/fence_edits.py [file] [drawn] [--fences 100000] [--tracks 10000]

Requests of 100 rows follow each other all through the edit. One track crosses a border in each, and
the wait is from the request until that event is in a file. The edit puts a fence round a parked
track, and counts once that is `found`.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import polars as pl
import shapely
import workload
from fences import stars
from live_job import TOKEN, TRACKS, launched, wait_until

# Both lie east of the fleet.
GATE, PARKED = shapely.box(-70, 40, -69, 41), (-60.0, 40.5)
YARD = shapely.Point(PARKED).buffer(0.01, quad_segs=2)
# The console edits files of up to 32 MB.
DRAWN_VERTICES = 6
ROWS_A_REQUEST, CALM_S = 100, 2.0


def figures(
    fences: int = 100_000, ways: Sequence[str] = (), tracks: int = TRACKS
) -> dict[str, dict[str, float]]:
    """By the way of editing: the `usual_ms` and `longest_calm_ms` of a wait before the edit, the
    `longest_ms` during it, and `counts_after_s`."""
    found = {}
    for way in ways or WAYS:
        with tempfile.TemporaryDirectory() as name:
            (folder := Path(name, "data")).mkdir()
            found[way] = measured(folder.parent, tracks, *WAYS[way](folder, fences))
    return found


Edit = Callable[[httpx.Client], object]


def in_file(folder: Path, count: int) -> tuple[dict[str, str], Edit]:
    """Parquet, replaced on disk."""
    rows = stars(np.random.default_rng(1), count - 2)
    for name, shape in (("fences", shapely.box(0, 1, 2, 3)), ("edited", YARD)):
        own = pl.DataFrame({"name": ["gate", "yard"], "shape": [GATE.wkb, shape.wkb]})
        edition = pl.concat([rows[: count // 2], own, rows[count // 2 :]])
        edition.write_parquet(folder / f"{name}.parquet", compression="uncompressed")
    source = {"path": "../data/fences.parquet", "id": "name", "geometry": "shape"}
    return source, lambda _: (folder / "edited.parquet").replace(folder / "fences.parquet")


def drawn(folder: Path, count: int) -> tuple[dict[str, str], Edit]:
    """GeoJSON, changed as the console does it."""
    shapes = shapely.from_wkb(stars(np.random.default_rng(1), count - 2, DRAWN_VERTICES)["shape"])
    texts = shapely.to_geojson([GATE, *shapely.transform(shapes, lambda xy: xy.round(6))])
    features = ",\n".join(
        f'{{"type":"Feature","properties":{{"id":"{n}","name":"F{n}"}},"geometry":{text}}}'
        for n, text in enumerate(texts)
    )
    collection = f'{{"type":"FeatureCollection","features":[{features}]}}'
    (folder / "fences.geojson").write_text(collection)
    new = {"name": "yard", "geometry": YARD.__geo_interface__}
    source = {"path": "../data/fences.geojson", "id": "id"}
    return source, lambda client: client.post("/api/fences/fences", json=new).raise_for_status()


WAYS = {"file": in_file, "drawn": drawn}


class Traffic:
    def __init__(self, client: httpx.Client, events: Path, tracks: int) -> None:
        self._client, self._events, self._read = client, events, 0
        self._fleet = workload.fixes(np.random.default_rng(1), tracks, tracks).drop("t")
        self._sent = self._crossings = 0
        self.found_at: float | None = None

    def start(self) -> None:
        rows = [{"id": "parked", "lon": PARKED[0], "lat": PARKED[1]}]
        wait_until(lambda: self._client.post("/ingest/fleet", json=rows).is_success, "it", 0.2)
        for part in self._fleet.iter_slices(TRACKS):
            self._client.post("/ingest/fleet", json=part.to_dicts()).raise_for_status()
        self.wait_ms()

    def wait_ms(self) -> float:
        self._sent += 1
        start = self._sent * ROWS_A_REQUEST % self._fleet.height
        probe = {"id": "probe", "lon": -69.5 if self._sent % 2 else -68.5, "lat": 40.5}
        rows = [*self._fleet.slice(start, ROWS_A_REQUEST).to_dicts(), probe]
        began = time.perf_counter()
        self._client.post("/ingest/fleet", json=rows).raise_for_status()
        wait_until(self._has_crossed, "the event", 0.002)
        return (time.perf_counter() - began) * 1000

    def waits_for(self, seconds: float) -> list[float]:
        waits, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            waits.append(self.wait_ms())
        return waits

    def _has_crossed(self) -> bool:
        if self._events.exists():
            with self._events.open("rb") as file:
                file.seek(self._read)
                lines = b"".join(file.read().rpartition(b"\n")[:2])
            self._read += len(lines)
            self._crossings += lines.count(b"probe,")
            if b"parked," in lines:
                self.found_at = time.perf_counter()
        return self._crossings == self._sent


def measured(folder: Path, tracks: int, source: dict[str, str], edit: Edit) -> dict[str, float]:
    feed = {"type": "http", "track": "id", "x": "lon", "y": "lat"}
    steps = {
        "motion": {"tool": "calculate_motion_statistics", "fields": ["speed_mps"]},
        "visits": {"tool": "geofence", "with": "fences"},
    }
    output = {"type": "file", "path": "../data/events.csv"}
    items = {
        "sources/fences.yaml": {"type": "file", **source},
        "analytics/job.yaml": {"feeds": {"fleet": feed}, "steps": steps, "outputs": {"o": output}},
    }
    for name, item in items.items():
        (folder / name).parent.mkdir()
        (folder / name).write_text(json.dumps(item))
    with (
        launched("serve", folder, folder / "log.txt") as wakeline,
        httpx.Client(
            base_url=f"http://127.0.0.1:{wakeline.port}",
            headers={"Authorization": f"Bearer {TOKEN}"},
            trust_env=False,
            timeout=60,
        ) as client,
        ThreadPoolExecutor(1) as editor,
    ):
        (traffic := Traffic(client, folder / "data/events.csv", tracks)).start()
        traffic.waits_for(CALM_S)
        calm, waits = traffic.waits_for(CALM_S), []
        began, editing = time.perf_counter(), editor.submit(edit, client)
        while not (traffic.found_at or (editing.done() and editing.exception())):
            waits.append(traffic.wait_ms())
        editing.result()
        waits += traffic.waits_for(CALM_S)
    assert traffic.found_at
    return {
        "usual_ms": statistics.median(calm),
        "longest_calm_ms": max(calm),
        "longest_ms": max(waits),
        "counts_after_s": traffic.found_at - began,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", metavar="WAY")
    parser.add_argument("--fences", type=int, default=100_000)
    parser.add_argument("--tracks", type=int, default=TRACKS)
    line = (
        "rows wait {longest_ms:.0f} ms at most, against {longest_calm_ms:.0f} ms before (usually "
        "{usual_ms:.0f} ms); the edit counts after {counts_after_s:.1f} s"
    )
    for way, run in figures(**vars(parser.parse_args())).items():
        print(f"{way}: {line.format(**run)}")


if __name__ == "__main__":
    main()
