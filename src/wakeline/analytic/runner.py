"""The one runner. Every run of an analytic is a configuration of it.

| Run          | Inputs                | Sinks            | Clock           | State     |
|--------------|-----------------------|------------------|-----------------|-----------|
| batch        | sources               | staged           | the rows' times | none      |
| cluster      | the same, on workers  | staged           | the rows' times | none      |
| incremental  | sources, from cursors | staged, queued   | the rows' times | on disk   |
| live         | feed subscriptions    | queued           | the wall's      | on disk   |
| test         | scripted feeds        | in memory        | the script's    | in memory |
| trial        | layers' history       | in scratch files | the rows' times | scratch   |
| preview, frame function | tables     | in memory        | the rows' times | none      |

- A live run may have its tracks on a cluster's shards.
- Inputs that end go through the batch loop, and feeds through the live loop. All else is the same.
- A run that has state is *durable*: its rows leave only once the commit that made them is on disk.
  The rows of any other run leave in `finish`.
- Closing a runner without `finish` is a crash: nothing more is saved or sent.
- A runner keeps nothing for the whole process. Signals, standard error, the exit status and
  following the system's clock belong to its caller, and so does the store of its state.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from threading import Event
from typing import TYPE_CHECKING, Self

import polars as pl

from wakeline.analytic.planning.plan import Job, Plan
from wakeline.analytic.sinks import Destinations, MemorySinks, Sinks, open_sinks
from wakeline.core.alarms import Alarms
from wakeline.core.rejects import count_dropped, no_rejects
from wakeline.engine.batch import Progress, run_batch
from wakeline.engine.graph import Graph
from wakeline.engine.outcome import REJECTED, REJECTED_SCHEMA, Counts, require_good_rows
from wakeline.plugin.inputs import Table

# Only live runs should pay for importing the live parts.
if TYPE_CHECKING:
    from wakeline.analytic.feeds import LiveFeeds
    from wakeline.analytic.live import LiveRun
    from wakeline.engine.live import Watcher
    from wakeline.engine.shards.hosts import Shards
    from wakeline.store.state import StateStore


class Runner:
    """Give it jobs with `run`, or feeds with `go_live`. Then `finish` it."""

    def __init__(
        self,
        to: Destinations | MemorySinks,
        state: "StateStore | None" = None,
        *,
        fresh: bool = False,
        progress: Progress = lambda done, total: None,
    ) -> None:
        """`fresh` drops the state, but only once the analytic has proved that it can start."""
        self._state, self._fresh, self._progress = state, fresh, progress
        self.alarms = Alarms()
        # Rows in memory are there to be looked at, and so are the rejected ones.
        self._needs_good_rows = isinstance(to, Destinations)
        self.sinks: Sinks = (
            open_sinks(to, state, self.alarms) if isinstance(to, Destinations) else to
        )
        self._stack = ExitStack()
        self._stack.callback(self.sinks.close)
        self._counts = Counts()
        self._last_rejects = no_rejects()
        self._live: LiveRun | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def counts(self) -> Counts:
        return self._live.loop.counts if self._live else self._counts

    def open_outputs(self, graph: Graph) -> None:
        schemas = {output: graph.schemas[name] for output, name in graph.outputs.items()}
        self.sinks.open({**schemas, REJECTED: REJECTED_SCHEMA})

    def run(self, job: Job) -> None:
        """To the end of its inputs. A durable run is one transaction, and so takes one job."""
        self.open_outputs(job.graph)
        if self._state:
            self._resume(job.plan, self._state)
        counts = Counts()
        emit = partial(self._emit, job, counts)
        with self._state.database.transaction() if self._state else nullcontext():
            counts.add_outcome(job.rejects)
            emit(job.rejects.by_output())
            for name, table in job.plan.tables.items():
                self._require_good_rows(table, "sources", name)
            local = partial(run_batch, progress=self._progress, state=self._state)
            loop = job.cluster.run if job.cluster else local
            for name, read in loop(job.graph, job.inputs, emit, counts, job.plan.run_time).items():
                self._require_good_rows(read, "sources", name)
            # Rows that are only looked up do not count as read, so their rejects must not count.
            looked_up = (each for each in job.rejects.rejects if each["from"][0] not in job.inputs)
            rejected = counts.rejected - sum(map(count_dropped, looked_up))
            self._require_good_rows(replace(counts, rejected=rejected))
            self.sinks.seal()
            job.save_cursors()
        self._counts.add(counts)

    def go_live(
        self,
        plan: Plan,
        feeds: "LiveFeeds",
        *,
        clock: Callable[[], int] | None = None,
        watcher: "Watcher | None" = None,
        cluster: "str | Shards | None" = None,
    ) -> "LiveRun":
        """Restore the state and subscribe to the feeds, which the runner will close.

        `clock` stands in for the wall clock. `cluster` is a scheduler's address. No feed takes
        a row before `LiveRun.start`.
        """
        from wakeline.analytic.live import LiveRun

        assert self._state, "A live run is durable, if only in memory."
        # Before the sinks, so that nothing more is acknowledged while those drain.
        self._stack.callback(feeds.close)
        self._resume(plan, self._state, feeds_are_shared=feeds.is_shared)
        if isinstance(cluster, str):
            from wakeline.analytic.cluster import shards_on

            cluster = shards_on(cluster, plan.definition, self._stack)
        self._live = LiveRun(
            plan,
            feeds,
            self.sinks,
            self._state,
            self.alarms,
            clock,
            watcher,
            self._progress,
            cluster,
        )
        self._stack.callback(self._live.close)
        return self._live

    def finish(self, stop: Event | None = None, *, is_moving: bool = False) -> None:
        """Deliver what is left. `stop` cuts short the wait for outputs that fail.

        One that moves to another process leaves its corrections to that one.
        """
        live = self._live
        if live:
            if not is_moving:
                live.loop.settle()
            live.loop.save_clock()
            live.close()
        self.sinks.finish(is_final=live.loop.has_ended if live else True, stop=stop)

    def close(self) -> None:
        self._stack.close()

    def _resume(self, plan: Plan, state: "StateStore", *, feeds_are_shared: bool = False) -> None:
        from wakeline.analytic.resuming import resume

        is_live = plan.definition.is_live
        assert is_live or plan.definition.run_context.carries_state, "Tools must know of the state."
        if self._fresh:
            if is_live:
                # A job comes with its graph, which is proof enough.
                plan.graph(plan.feed_schemas())
            state.start_afresh()
        resume(plan, state, feeds_are_shared=feeds_are_shared)

    def _emit(self, job: Job, counts: Counts, by_output: Mapping[str, pl.DataFrame]) -> None:
        self._last_rejects = by_output.get(REJECTED, self._last_rejects)
        new = dict(by_output)
        for name in job.had.keys() & new.keys():
            new[name] = new[name].remove(job.had[name])
        for name, output in job.plan.definition.outputs.items():
            if name in new:
                new[name] = output.admitted(new[name])
                counts.by_output[name] -= by_output[name].height - new[name].height
        self.sinks.enqueue({name: rows for name, rows in new.items() if rows.height})

    def _require_good_rows(self, read: Table | Counts, *key: str) -> None:
        if self._needs_good_rows:
            rejects = read.rejects if isinstance(read, Table) else self._last_rejects
            require_good_rows(read, *key, hint=partial(self.sinks.give_up, rejects))


def collect(job: Job, most_rows: int | None = None) -> MemorySinks:
    """Run a job in memory. With `most_rows`, only so many are kept of each output."""
    sinks = MemorySinks(most_rows)
    with Runner(sinks) as runner:
        runner.run(job)
        runner.finish()
    return sinks
