"""A live analytic on Dask: each worker's memory, and what a row costs the coordinator.

    python benchmarks/shards.py

The job is that of `live_state.py`, with all motion fields. One process follows the tracks, and
then the same state goes on with one, two and four workers.
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import psutil
from live_state import JOBS, running
from measuring import measure, timed

from wakeline.engine.cluster.actors import ActorCluster, Plugins
from wakeline.engine.shards.hosts import Shards

_ROWS_A_BATCH, _BATCHES, _SINGLE_ROWS = 50_000, 20, 100


class Run(NamedTuple):
    # 0 for one process with no cluster.
    workers: int
    # Until the first batch is committed.
    restore_s: float
    # Of CPU for a row.
    coordinator_us: float
    workers_us: float
    rows_a_second: float
    single_row_ms: float
    # The largest, at the end.
    worker_mb: float
    coordinator_peak_mb: float


class Figures(NamedTuple):
    tracks: int
    # Each a `Run`, by name, since JSON would keep only its order.
    runs: list[dict[str, float]]


def fill(tracks: int, state: str) -> str:
    with running(JOBS["all"], tracks, state) as (live, fleet, _):
        for first in [*range(0, tracks, _ROWS_A_BATCH)] * 2:
            fleet.report(np.arange(first, min(first + _ROWS_A_BATCH, tracks)))
            live.step()
    return ""


def follow(tracks: int, state: str, address: str = "", *pids: str) -> str:
    workers = [psutil.Process(int(each)) for each in pids]

    def workers_cpu_s() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in workers)

    with ExitStack() as stack:
        shards = None
        if address:
            stack.callback((cluster := ActorCluster(address, Plugins())).close)
            shards = Shards(cluster)
        began = time.perf_counter()
        live, fleet, _ = stack.enter_context(running(JOBS["all"], tracks, state, shards))

        def batch(rows: int) -> tuple[float, float]:
            """Seconds on the wall, and of CPU. Making the rows is no part of them."""
            fleet.report(fleet.rng.choice(tracks, rows, replace=False))
            before = time.process_time()
            return timed(live.step), time.process_time() - before

        batch(_ROWS_A_BATCH)
        restore_s, before = time.perf_counter() - began, workers_cpu_s()
        wall_s, cpu_s = np.sum([batch(_ROWS_A_BATCH) for _ in range(_BATCHES)], axis=0)
        workers_s, rows = workers_cpu_s() - before, _ROWS_A_BATCH * _BATCHES
        single_s = statistics.median(batch(1)[0] for _ in range(_SINGLE_ROWS))
        assert live.is_saved
        assert len(shards.health if shards else ()) == len(workers)
        memory = max((each.memory_info().rss for each in workers), default=0)
    found = restore_s, cpu_s / rows * 1e6, workers_s / rows * 1e6, rows / wall_s, single_s * 1000
    return " ".join(map(str, (*found, memory / 1e6)))


def figures(tracks: int = 2_000_000, counts: tuple[int, ...] = (0, 1, 2, 4)) -> Figures:
    from distributed import LocalCluster

    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    runs = []
    with tempfile.TemporaryDirectory() as state:
        measure(__file__, "fill", tracks, state)
        for count in counts:
            with ExitStack() as stack:
                where = []
                if count:
                    cluster = LocalCluster(
                        n_workers=count, threads_per_worker=1, memory_limit=0, **local
                    )
                    stack.enter_context(cluster)
                    where = [cluster.scheduler_address, *(e.pid for e in cluster.workers.values())]
                cost = measure(__file__, "follow", tracks, state, *where)
            runs.append(Run(count, *map(float, cost.output.split()), cost.peak_mb))
    return Figures(tracks, [run._asdict() for run in runs])


def main() -> None:
    if len(sys.argv) > 1:
        print({"fill": fill, "follow": follow}[sys.argv[1]](int(sys.argv[2]), *sys.argv[3:]))
        return
    for run in figures().runs:
        print(", ".join(f"{name} {value:,.1f}" for name, value in run.items()))


if __name__ == "__main__":
    main()
