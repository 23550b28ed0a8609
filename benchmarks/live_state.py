"""What a live analytic's step and state cost: the time of one committed step, and peak memory.

    python benchmarks/live_state.py

Each case is a process of its own, with the real engine, state on disk and a file output. Rows are
handed to the engine ready decoded, and the clock is simulated.
"""

import sqlite3
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import workload
from measuring import measure, timed

from wakeline.analytic.config.definition import Definition
from wakeline.analytic.planning.plan import Plan
from wakeline.connectors.stdout import StdoutOutput
from wakeline.core.alarms import Alarms
from wakeline.core.columns import INSTANT
from wakeline.core.units import HOUR, SECOND
from wakeline.engine.inflow import Streams
from wakeline.engine.live import LiveLoop
from wakeline.engine.outcome import REJECTED
from wakeline.engine.shards.hosts import Shards
from wakeline.engine.sinks import Outbox
from wakeline.formats.rows import FeedReader, from_frame
from wakeline.plugin.inputs import Feed, Stream, Table
from wakeline.store.state import StateStore, saved_clock

FIELDS = {"id": "text", "t": "time", "lon": "float", "lat": "float"}
FEED = {"type": "http", "track": "id", "time": "t", "x": "lon", "y": "lat", "fields": FIELDS}
MOTION = {"tool": "calculate_motion_statistics"}
VISITS = {"tool": "geofence", "with": "fences", "events": ["enter", "exit"]}
STANDARD = {"motion": MOTION | {"fields": ["speed_mps"]}, "visits": VISITS}
# The standard job, and the same with all 21 motion fields.
JOBS = {"speed": STANDARD, "all": {"motion": MOTION, "visits": VISITS}}
_STEPS = 300


class Held(NamedTuple):
    """Rows that `delay` holds on disk and then releases."""

    rows: int
    seconds: float
    peak_mb: float


class Steps(NamedTuple):
    """Committed steps."""

    # A key of JOBS.
    fields: str
    tracks: int
    rows: int
    median_ms: float
    most_ms: float
    peak_mb: float


class Figures(NamedTuple):
    held: Held
    steps: list[Steps]
    # The median of synced commits to SQLite that do nothing else.
    bare_commit_ms: float
    # Of a process that goes on from the state of the last steps, and snapshots every track.
    restart_peak_mb: float


class Fleet(Stream):
    """Tracks that walk at random among the standard fences."""

    cursor = None

    def __init__(self, feed: Feed, tracks: int) -> None:
        self._feed, self._reader = feed, FeedReader(feed, set())
        self.schema, self.now = self._reader.schema, workload.START_MS * 1000
        self.rng = np.random.default_rng(1)
        corners = (workload.WEST, workload.SOUTH), (workload.EAST, workload.NORTH)
        self._places = self.rng.uniform(*corners, (tracks, 2))
        self._table: Table | None = None

    def report(self, tracks: np.ndarray) -> None:
        self.send(self.move(tracks, SECOND))

    def move(self, tracks: np.ndarray, span: int) -> pl.DataFrame:
        self.now += span
        self._places[tracks] += self.rng.normal(0, 0.0013, (len(tracks), 2))
        return pl.DataFrame(self._places[tracks], ["lon", "lat"]).with_columns(
            id="V" + pl.Series(tracks).cast(pl.String), t=pl.lit(self.now).cast(INSTANT)
        )

    def send(self, rows: pl.DataFrame) -> None:
        self._table = self._reader.read(from_frame(rows, self._feed), self.now)

    def take(self, now: int) -> Table | None:
        table, self._table = self._table, None
        return table


@contextmanager
def running(
    steps: dict, tracks: int, state: str = "", shards: Shards | None = None
) -> Iterator[tuple[LiveLoop, Fleet, Path]]:
    """Given a folder as `state`, it goes on from what that has, and leaves its own there."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(state or name)
        if not (fences := folder / "fences.geojson").exists():
            measure(workload.__file__, folder, "--rows", 1, "--tracks", 1)
        definition = Definition(
            {
                "feeds": {"fleet": FEED},
                "sources": {"fences": {"type": "file", "path": fences, "id": "name"}},
                "steps": steps,
                "outputs": {"out": {"type": "file", "path": folder / "out.csv"}},
            }
        )
        fleet = Fleet(definition.feeds["fleet"], tracks)
        outputs = {**definition.outputs, REJECTED: StdoutOutput()}
        with (
            closing(StateStore(folder)) as store,
            closing(Outbox(outputs, store, folder, Alarms())) as outbox,
        ):
            fleet.now = saved_clock(store).get("now", fleet.now)
            inflow = Streams({"fleet": fleet}, {"fleet": None}, lambda: fleet.now, store)
            yield (
                LiveLoop(Plan(definition).graph, inflow, outbox, store, shards=shards),
                fleet,
                folder,
            )
            outbox.finish(is_final=True)


def delay(rows: int) -> str:
    with running({"held": {"tool": "delay", "by": "1 h"}}, 10_000) as (live, fleet, _):
        for _ in range(rows // 10_000):
            fleet.report(np.arange(10_000))
            live.step()
        assert live.counts.written == 0
        fleet.now += 2 * HOUR
        while live.step():
            pass
        assert live.counts.written == rows
    return ""


def follow(tracks: int, fields: str, rows: str, state: str) -> str:
    """The median and the longest time of a step. Meanwhile the whole state is written again."""
    is_new = not any(Path(state).iterdir())
    with running(JOBS[fields], tracks, state) as (live, fleet, _):
        for first in [*range(0, tracks, 10_000)] * 2 * is_new:
            fleet.report(np.arange(first, min(first + 10_000, tracks)))
            live.step()
        # Long enough for corrections to want a snapshot of each.
        fleet.now += 0 if is_new else HOUR
        seconds = []
        for _ in range(_STEPS if is_new else _STEPS // 3):
            fleet.report(fleet.rng.choice(tracks, int(rows), replace=False))
            seconds.append(timed(live.step))
    return f"{statistics.median(seconds) * 1000} {max(seconds) * 1000}"


def bare_commit_ms() -> float:
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(sqlite3.connect(Path(folder, "bare.sqlite"), isolation_level=None)) as database,
    ):
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE steps (state BLOB)")
        statement = "INSERT INTO steps VALUES (zeroblob(1000))"
        seconds = [timed(lambda: database.execute(statement)) for _ in range(_STEPS)]
    return statistics.median(seconds) * 1000


def figures(held_rows: int = 5_000_000, tracks: int = 1_000_000) -> Figures:
    held = measure(__file__, "delay", held_rows)
    cases = [("speed", 1_000, 1), ("all", 1_000, 1_000), ("all", tracks, 1_000)]
    steps = []
    with tempfile.TemporaryDirectory() as folder:
        # The first is run twice, since it may have to compile the kernels.
        for number, (fields, count, rows) in enumerate([cases[0], *cases]):
            (state := Path(folder, str(number))).mkdir()
            cost = measure(__file__, "follow", count, fields, rows, state)
            steps.append(Steps(fields, count, rows, *map(float, cost.output.split()), cost.peak_mb))
        restart = measure(__file__, "follow", count, fields, rows, state)
    held = Held(held_rows, held.seconds, held.peak_mb)
    return Figures(held, steps[1:], bare_commit_ms(), restart.peak_mb)


def main() -> None:
    if len(sys.argv) > 1:
        print({"delay": delay, "follow": follow}[sys.argv[1]](int(sys.argv[2]), *sys.argv[3:]))
        return
    held, steps, bare_ms, restart_mb = figures()
    print("{:,} rows held and released: {:.0f} s, {:,.0f} MB".format(*held))
    for each in steps:
        print("{}, {:,} tracks, {:,} rows: {:.1f} ms, at most {:.0f} ms; {:,.0f} MB".format(*each))
    print(f"A bare commit: {bare_ms:.2f} ms. A restart and snapshots: {restart_mb:,.0f} MB")


if __name__ == "__main__":
    main()
