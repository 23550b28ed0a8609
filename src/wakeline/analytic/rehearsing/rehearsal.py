"""The real engine on a clock that only a test moves. No feed connects and no output sends."""

from collections.abc import Mapping, Set
from typing import Any

import polars as pl
from pydantic import JsonValue

from wakeline.analytic.planning.plan import Plan
from wakeline.analytic.runs.resuming import resume_steps
from wakeline.core.connector import Stream, Table
from wakeline.core.errors import under
from wakeline.core.reading import InputOptions
from wakeline.core.schema import Key, Schema
from wakeline.engine.batch import Collector, run_batch, write
from wakeline.engine.inflow import Streams, cursor_note
from wakeline.engine.intake.reading import MessageReader
from wakeline.engine.live import LiveRun
from wakeline.engine.outcome import REJECTED, REJECTED_SCHEMA, Counts
from wakeline.store.checkpoints import Checkpoints


class _SentRows(Stream):
    def __init__(self, options: InputOptions, needs: Set[Key], cursor: JsonValue) -> None:
        self._reader = MessageReader(options, needs, cursor)
        self._waiting: list[Any] = []
        self.schema = self._reader.schema

    def send(self, rows: list[Any]) -> None:
        self._waiting = rows

    def take(self, now: int) -> Table | None:
        rows, self._waiting = self._waiting, []
        table = self._reader.read_rows(rows, now) if rows else None
        self.schema = self._reader.schema
        return table

    @property
    def cursor(self) -> JsonValue:
        return self._reader.saved


class _Collected:
    """Stands in for every output."""

    def __init__(self) -> None:
        self.schemas: dict[str, Schema] = {}
        self.collectors: dict[str, Collector] = {}

    def open(self, schemas: Mapping[str, Schema]) -> None:
        self.schemas |= schemas
        for output, schema in schemas.items():
            self.collectors.setdefault(output, Collector(schema.empty()))

    def enqueue(self, rows: Mapping[str, pl.DataFrame]) -> None:
        write(self.collectors, rows)

    def deliver(self, now: int) -> None:
        pass


class Rehearsal:
    def __init__(self, plan: Plan, now: int) -> None:
        self.plan, self.now = plan, now
        self.store = Checkpoints(None)
        self._outlet = _Collected()
        self._outlet.open({REJECTED: REJECTED_SCHEMA})
        # By output, once its feed's fields are known.
        self.schemas = self._outlet.schemas
        self._live: LiveRun | None = None
        if plan.definition.is_live:
            self.restart()
            return
        graph = plan.graph({})
        self._outlet.open({output: graph.schemas[n] for output, n in graph.outputs.items()})
        self._outlet.enqueue(plan.set_aside().by_output())
        run_batch(graph, plan.batch_inputs, self._outlet.collectors, Counts(), now)

    def move_to(self, now: int) -> None:
        self.now = now
        while self._live:
            self._live.step()
            if self._live.now >= now:
                break

    def send(self, rows: Mapping[str, list[Any]]) -> None:
        for feed, each in rows.items():
            self._streams[feed].send(each)
            self.move_to(self.now)

    def restart(self, after: int = 0) -> None:
        """Crash, which loses all since the last commit, and be down for a while."""
        plan, feeds = self.plan, self.plan.definition.feeds
        if not feeds:
            return
        resume_steps(plan, self.store)
        self._streams: dict[str, _SentRows] = {}
        for name, feed in feeds.items():
            with under("feeds", name):
                cursor = self.store.note(cursor_note(name))
                self._streams[name] = _SentRows(feed.in_tests(), plan.wiring.needs[name], cursor)
        max_future = {name: feed.max_future for name, feed in feeds.items()}
        inflow = Streams(self._streams, max_future, lambda: self.now, self.store)
        self.now += after
        self._live = LiveRun(plan.graph, inflow, self._outlet, self.store)
        self._live.add_sources(plan.flowing_sources, plan.set_aside(), again=False)
        self.move_to(self.now)

    def take(self, output: str) -> pl.DataFrame:
        """The rows that an output got since the last call, hidden columns included."""
        collector = self._outlet.collectors.get(output)
        return collector.take() if collector else pl.DataFrame()

    def close(self) -> None:
        self.store.close()
