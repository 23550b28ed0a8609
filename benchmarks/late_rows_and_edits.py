"""What edits of a large file of fences cost a correction, in disk and in time.

python benchmarks/late_rows_and_edits.py [FENCES] [EDITS]
"""

import sys
import time
from dataclasses import replace

import polars as pl

from wakeline.analytic.config.definition import Definition
from wakeline.analytic.planning.plan import Plan
from wakeline.analytic.testing import ScriptedRun
from wakeline.core.units import MINUTE, SECOND, to_instant
from wakeline.plugin.testing.tools import START, VANS, as_sent, van


def square(number: int) -> dict[str, object]:
    x, y, side = 10 + number % 300 * 0.02, 50 + number // 300 * 0.02, 0.01
    ring = [(x, y), (x + side, y), (x + side, y + side), (x, y + side), (x, y)]
    return {"name": str(number), "shape": f"POLYGON (({', '.join(f'{a} {b}' for a, b in ring)}))"}


def main(fences: int = 100_000, edits: int = 30) -> None:
    """One fence is deleted each minute, while a van is offline. It then sends its backlog."""
    zones = {"type": "inline", "id": "name", "geometry": "shape"}
    analytic = {
        "feeds": {"vans": {"type": "http", **VANS}},
        "sources": {"zones": zones | {"rows": [*map(square, range(fences))]}},
        "steps": {"visits": {"tool": "geofence", "with": "zones"}},
        "outputs": {"out": {"type": "stdout"}},
    }
    plan = Plan(Definition(analytic))
    run = ScriptedRun(plan, to_instant(START))
    assert run.loop

    def stored() -> int:
        query = """SELECT (SELECT total(length(arrow)) FROM history_rows)
            + (SELECT total(length(json)) FROM history)"""
        return int(run.store.database.run(query)[0][0])

    run.send({"vans": as_sent([van(0), van(0, 10.005, id="b")])})
    first, began = stored(), time.process_time()
    for _ in range(edits):
        run.move_to(run.now + MINUTE)
        table = plan.tables["zones"]
        fewer = replace(table, rows=pl.concat([table.rows[:500], table.rows[501:]]))
        plan.become(plan.revised("zones", fewer))
        run.loop.rebuild()
    run.move_to(run.now + SECOND)
    print(
        f"{fences:,} fences: {first / 1e6:.1f} MB, and {(stored() - first) / edits:,.0f} B an edit"
    )
    print(f"An edit, live: {(time.process_time() - began) / edits * 1000:.0f} ms")

    backlog = [van(t, 10.005 if t // 60 % 2 else 9.99) for t in range(10, edits * 60, 10)]
    run.send({"vans": as_sent([van(edits * 60), *backlog])})
    began = time.process_time()
    run.move_to(run.now + 30 * SECOND)
    spent = time.process_time() - began
    print(f"The backlog: {spent:.1f} s, {spent / edits * 1000:.0f} ms an edit")
    print(f"{run.take('out').height} results")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
