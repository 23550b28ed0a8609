"""The live loop: take rows, work them through, commit once, and only then deliver.

- `now` is the processing time. It never falls, and never passes a row that still waits in a log.
- One transaction a batch saves the cursors, the clock, the changed state and the outputs' rows. A
  crash before it repeats the batch, and nothing of that batch has left.
- On a full disk the same commit is tried again. Any other failure ends the run, since state has
  changed in place.
- The graph is built again from the last commit when a feed's fields or a source have changed.
- Corrections get a slice of work before each batch, while all is committed. One that is finished
  replaces its tracks' state and leaves with that batch, in the same commit.
- If a shard is lost, all goes back to the last commit, and the batch in hand is worked again once
  there are shards. To the analytic's clock that is a slow batch, and no downtime.
"""

import hashlib
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import polars as pl

from wakeline.core.alarms import Trouble, Troubles
from wakeline.core.clock import offset, wall_time
from wakeline.core.columns import NOW, RECEIVED
from wakeline.core.errors import DiskFullError
from wakeline.core.schema import Schema
from wakeline.core.startup import keep_pauses_short
from wakeline.core.units import NEVER, SECOND
from wakeline.engine.checkpoint import Checkpointer
from wakeline.engine.clock_steps import move_state
from wakeline.engine.corrections.corrector import PAUSE, Corrector
from wakeline.engine.fence_faults import FenceWatch
from wakeline.engine.flow import Arrivals, Flow
from wakeline.engine.inflow import UP_FOR, Inflow
from wakeline.engine.open_tables import OpenTables
from wakeline.engine.outages import EVERY_FEED, Outages
from wakeline.engine.outcome import REJECTED, REJECTED_SCHEMA, Counts, Outcome
from wakeline.engine.schema_drift import MakeGraph, SchemaDrift
from wakeline.engine.shards.hosts import ShardLostError, Shards
from wakeline.engine.timeline import BEGINNING, in_time_order
from wakeline.plugin.inputs import Table
from wakeline.store.state import CLOCK, StateStore, saved_clock
from wakeline.store.too_late import TooLate

# After a kill, the time since the last commit counts as downtime. This keeps that short.
_HEARTBEAT = 2 * SECOND
# A run that stops begins no more corrections after this long. The next run does the rest.
_SETTLING_S = 5.0
_NEAR = SECOND // 50
STEP_TROUBLES: tuple[Trouble, ...] = (
    "field_missing",
    "field_unfit",
    "many_tracks",
    "late_rows",
    "step_failing",
    "fences_unusable",
)


class Outlet(Protocol):
    """Where a live run's rows go."""

    def open(self, schemas: Mapping[str, Schema]) -> None:
        """Start these outputs, or go on with new schemas."""

    def enqueue(self, rows: Mapping[str, pl.DataFrame]) -> Mapping[str, int] | None:
        """Inside the step's transaction. May return how many corrections each has turned away."""

    def deliver(self, now: int) -> None:
        """After each step: all rows up to `now` on the analytic's clock are committed."""


class Watcher(Protocol):
    """Is shown what passed each input and step, given their schemas."""

    def saving(self, passed: Mapping[str, pl.DataFrame], schemas: Mapping[str, Schema]) -> None:
        """Inside the step's transaction."""

    def saved(self, passed: Mapping[str, pl.DataFrame], schemas: Mapping[str, Schema]) -> None:
        """Once that is on disk."""


class _InHand(NamedTuple):
    """A batch that has left the logs, and how the loop stood before it."""

    arrivals: Arrivals
    rejects: list[pl.DataFrame]
    at_once: bool
    now: int
    outages: dict[str, Any]
    rows_taken: int
    sources: dict[str, Table]


class LiveLoop:
    def __init__(
        self,
        make_graph: MakeGraph,
        inflow: Inflow,
        outlet: Outlet,
        store: StateStore,
        fixed_outputs: Mapping[str, Schema] | None = None,
        watcher: Watcher | None = None,
        shards: Shards | None = None,
    ) -> None:
        """`make_graph` is given the feeds whose schemas are known. `fixed_outputs` has the
        outputs that are no part of a graph."""
        self._fixed_outputs = {REJECTED: REJECTED_SCHEMA, **(fixed_outputs or {})}
        self._watcher, self._shards = watcher, shards
        # Whether the state in memory is of no use, since a shard was lost or there was none.
        self.waits_for_shards = False
        self._in_hand: _InHand | None = None
        self.counts, self._saved_counts = Counts(), _SavedCounts(store)
        self._make_graph, self._inflow = make_graph, inflow
        self._outlet, self._store = outlet, store
        clock = saved_clock(store)
        self.now: int = clock.get("now", BEGINNING)
        self._outages = Outages(clock)
        # The analytic was down from when it was last known to run until this time.
        self._resumed_at = inflow.wall_time() if clock else None
        self._stopped_at = self.now + clock.get(UP_FOR, 0)
        self._committed_at = self._waited_at = BEGINNING
        sent = store.note("sources")
        self._sent = {*sent} if isinstance(sent, list) else set()
        self._sources: dict[str, Table] = {}
        # Whether the notes that seldom change are to be saved with the next commit.
        self._has_new_notes = True
        self._outcome = Outcome()
        self._uncommitted: Outcome | None = None
        self._drift = SchemaDrift(store.note("fields"))
        self._fences, self._open_tables = FenceWatch(), OpenTables(store)
        self._schemas = inflow.schemas
        self._rows_taken: int = clock.get("rows", 0)
        self._corrector = Corrector(store)
        self._checkpointer: Checkpointer
        if shards:
            shards.move()
        with self._minding_shards():
            self._build(None)
        if inflow.is_real_time:
            keep_pauses_short()

    @property
    def schemas(self) -> dict[str, Schema]:
        """Of the feeds, as the steps see them."""
        return self._drift.schemas(self._schemas)

    @property
    def troubles(self) -> Troubles:
        """Of the kinds in STEP_TROUBLES."""
        too_late = self._saved_counts.too_late.troubles(self.now)
        return {**self._drift.troubles, **self._flow.troubles, **self._fences.troubles, **too_late}

    def too_late_since(self, origin: str) -> int:
        return self._saved_counts.too_late.since(origin)

    @property
    def totals(self) -> Counts:
        """The counts, with the rejected and late rows of earlier runs."""
        return self._saved_counts.totals(self.counts)

    @property
    def is_saved(self) -> bool:
        return self._uncommitted is None and not self.waits_for_shards

    @property
    def has_ended(self) -> bool:
        holders = self._flow.holders.values()
        has_windows = not all(each.is_empty for each in self._flow.window_runners.values())
        is_done = self.is_saved and not (self._corrector.is_waiting or has_windows)
        return is_done and self._inflow.ended and all(h.is_empty for h in holders)

    @property
    def next_correction(self) -> int:
        """When one may be due. A clock that jumps must stop there, until that is later again."""
        holders = self._flow.holders.values() if self._flow.segments else ()
        soonest = min((each.soonest for each in holders), default=NEVER)
        return max(min(self._corrector.due, max(soonest, self.now) + PAUSE), self.now)

    @property
    def next_due(self) -> int:
        """Until a row is logged, a step before this time has no results. It may be past."""
        flow = self._flow
        times = [self._inflow.next_due, self._corrector.due, self._open_tables.next_due]
        times += (each.soonest for each in flow.holders.values())
        for runners in (flow.keyed_runners, flow.broadcast_runners, flow.window_runners):
            times += (each.next_due for each in runners.values())
        return -NEVER if self._sources else min(times)

    @property
    def is_correcting(self) -> bool:
        has_work = any(each.is_busy for each in self._flow.window_runners.values())
        return has_work or self._corrector.due <= self.now

    def carry_on(self) -> None:
        """Before the first step: the time since the last commit was no downtime."""
        self._resumed_at = None

    def add_sources(self, tables: Mapping[str, Table], set_aside: Outcome, *, again: bool) -> None:
        """A source's rows go through once in the life of the state, and `again` when refreshed."""
        for name, table in tables.items():
            if again or name not in self._sent:
                self._sources[name] = table
                self.counts.add_read(table)
        self._outcome.rejects += self._saved_counts.new_rejects(set_aside)

    def step(self, at_most: int = NEVER, share: float = 1) -> bool:
        """The clock goes no further than `at_most`, and corrections get a `share` of their slice.

        Returns whether it is worth another step at once. After a DiskFullError, the next call
        tries the same commit again.
        """
        self._corrector.share = share
        with self._minding_shards():
            return self._step(at_most)
        return bool(self._shards and self._shards.can_move)

    def _step(self, at_most: int) -> bool:
        if self._uncommitted:
            self._commit(self._uncommitted)
            return True
        if self._shards and (self.waits_for_shards or self._shards.must_move):
            return self._move_shards(self._shards)
        outcome, self._outcome = self._outcome, Outcome()
        until, wall = self._horizon()
        arrivals = self._inflow.take(min(until, at_most), outcome, self.counts)
        had_rows = self._take(arrivals, outcome, at_once=self._inflow.ended)
        if had_rows and self._has_caught_up(wall):
            return False
        return had_rows or self.now < wall or self.is_correcting

    def settle(self) -> None:
        """Make the corrections that wait, with no more rows taken."""
        deadline = time.monotonic() + _SETTLING_S
        while self._corrector.is_waiting and self.is_saved and time.monotonic() < deadline:
            with self._minding_shards():
                self._take(Arrivals(self.now, {}), Outcome(), at_once=True)

    def _take(self, arrivals: Arrivals, outcome: Outcome, *, at_once: bool) -> bool:
        """One batch. Returns whether it had rows."""
        if self._shards:
            before = self.now, self._outages.saved_at(self.now), self._rows_taken, self._sources
            self._in_hand = _InHand(arrivals, [*outcome.rejects], at_once, *before)
        if self._inflow.schemas != self._schemas:
            self._build(self._checkpointer)
        corrections = self._corrector.work(self.now, outcome, at_once=at_once)
        self._pass_time(arrivals.now)
        fed = {name: self._drift.rows(name, rows) for name, rows in arrivals.rows.items()}
        rows, downtime = self._source_rows(fed) | fed, self._outages.felt
        arrivals = replace(arrivals, rows=rows, downtime=downtime, corrections=corrections)

        self._flow.step(arrivals, outcome)
        self._corrector.note(arrivals, outcome)
        self._open_tables.add_to(arrivals, outcome)
        self._drift.see(outcome.passed)
        self._fences.see(outcome.passed)
        self._rows_taken = self._flow.rows_taken
        if (
            arrivals.rows
            or self._inflow.has_changes
            or self._checkpointer.has_changes
            or self._corrector.has_changes
            or outcome.by_output()
            or outcome.too_late
            or self._pulse() - self._committed_at > _HEARTBEAT
        ):
            self._commit(outcome)
        else:
            self._in_hand = None
            self._outlet.deliver(self.now)
        return bool(arrivals.rows)

    def save_clock(self) -> None:
        """So that the time until now counts as silence."""
        if self.waits_for_shards:
            self._note_waiting()
        elif self.now != BEGINNING:
            with self._minding_shards():
                self._commit(self._uncommitted or Outcome())

    def move_clock(self, step: int) -> bool:
        """Just before the process's clock takes this step. Returns whether it may."""
        self.save_clock()
        if self.waits_for_shards:
            return False
        move_state(self._store, step, offset() + step)
        clock = saved_clock(self._store)
        self.now, self._outages = clock.get("now", BEGINNING), Outages(clock)
        self._committed_at = BEGINNING
        self._inflow.take_up(self._store)
        self._saved_counts.too_late.reload()
        self._corrector = Corrector(self._store)
        with self._minding_shards():
            self._build(None)
        return True

    def rebuild(self) -> None:
        """Start from the last commit, with the sources and the feeds' fields as they are now."""
        with self._minding_shards():
            self._build(self._checkpointer if self.is_saved else None)

    @contextmanager
    def _minding_shards(self) -> Iterator[None]:
        try:
            yield
        except ShardLostError:
            self.waits_for_shards, self._uncommitted = True, None
            if batch := self._in_hand:
                self.now, self._outages = batch.now, Outages.of(batch.outages, batch.now)
                self._rows_taken, self._sources = batch.rows_taken, batch.sources
            # Alarms, and rows that are queued, still leave.
            self._open_outputs()

    def _move_shards(self, shards: Shards) -> bool:
        """Restore the last commit on the hosts that there are. Returns whether there are any."""
        self.waits_for_shards, batch = True, self._in_hand
        if not shards.can_move and self._flow.keyed_runners.keys() - self._flow.own_runners.keys():
            self._outlet.deliver(self.now)
            if wall_time() - self._waited_at > _HEARTBEAT:
                self._note_waiting()
            return False
        self._corrector, self._open_tables = Corrector(self._store), OpenTables(self._store)
        shards.move()
        self._build(None)
        self.waits_for_shards = False
        if batch:
            self._take(batch.arrivals, Outcome(rejects=[*batch.rejects]), at_once=batch.at_once)
        return True

    def _note_waiting(self) -> None:
        """The clock stands still meanwhile, and a restart would take all that for downtime."""
        self._waited_at, clock = wall_time(), saved_clock(self._store)
        if clock and (up_for := self._inflow.up_until - clock["now"]) > clock.get(UP_FOR, 0):
            self._store.set_note(CLOCK, {**clock, UP_FOR: up_for})

    def _build(self, last: Checkpointer | None) -> None:
        before, self._schemas = self._schemas, self._inflow.schemas
        graph = self._drift.graph(self._make_graph, self._schemas, before)
        self._has_new_notes = True
        if self._shards:
            self._shards.begin(graph)
        self._flow = Flow(
            graph,
            self._store.database,
            self.now,
            self._rows_taken,
            is_live=True,
            shards=self._shards,
        )
        self._checkpointer = Checkpointer(
            self._flow, self._store, self.now, self._outages.downtime, last
        )
        self._outages.listen(self._flow.listeners())
        self._corrector.begin(self._flow, self.now, self._outages)
        self._fences.follow(self._flow)
        self._open_tables.follow(self._flow, self.now)
        if self._shards:
            self._shards.settle()
        self._open_outputs()

    def _open_outputs(self) -> None:
        graph = self._flow.graph
        schemas = {output: graph.schemas[name] for output, name in graph.outputs.items()}
        self._outlet.open(schemas | self._fixed_outputs)

    def _has_caught_up(self, wall: int) -> bool:
        """Whether one more step would only move the clock a little, and hold up the outputs."""
        inflow = self._inflow
        is_near = inflow.is_real_time and wall - self.now < _NEAR and not inflow.ended
        return (
            is_near and self.next_due > wall and not (self.is_correcting or inflow.has_rows(wall))
        )

    def _pulse(self) -> int:
        """The clock of the heartbeat. In a test of an analytic, only the test moves it."""
        return self.now if self._inflow.is_real_time else wall_time()

    def _horizon(self) -> tuple[int, int]:
        """How far the clock may go in this step, and where it would be with no backlog."""
        until = wall = self._inflow.wall_time()
        if self._resumed_at is not None and self._inflow.is_real_time:
            self._outages.add(EVERY_FEED, self._stopped_at, self._resumed_at)
            self._resumed_at = None
        for holder in self._flow.holders.values():
            until = holder.horizon(until)
        until = self._outages.horizon(self.now, until)
        if not self._inflow.is_real_time:
            until = min(until, max(self._corrector.due, self.now))
        return until, wall if self._inflow.is_real_time else BEGINNING

    def _pass_time(self, now: int) -> None:
        before, self.now = self.now if self.now != BEGINNING else now, now
        for feed in self._inflow.down:
            self._outages.add(feed, before, now)
        self._outages.pass_time(before, now)

    def _commit(self, outcome: Outcome) -> None:
        """The numbers are those of the steps in `checkpoint.py`."""
        store, schemas = self._store, self._flow.graph.schemas
        try:
            with store.database.transaction():  # 1 and 5
                self._inflow.save(store)  # 2
                clock = {"now": self.now, "rows": self._rows_taken, **self._outages.saved}
                store.set_note(CLOCK, clock)
                if self._has_new_notes:
                    store.set_note("fields", self._drift.saved)
                    store.set_note("sources", list(self._sent))
                self._saved_counts.save(outcome, self.now, self._flow.graph.correct_late)
                self._checkpointer.save()  # 3
                self._open_tables.save()
                declined = self._outlet.enqueue(outcome.by_output())  # 4
                if self._watcher:
                    self._watcher.saving(outcome.passed, schemas)
                # Last, since it may wait for a thread.
                self._corrector.save(self.now)
        except DiskFullError:
            self._uncommitted = outcome
            raise
        self._uncommitted, self._committed_at, self._has_new_notes = None, self._pulse(), False
        self._in_hand = None
        if self._shards:
            self._shards.note_batch()
        self._checkpointer.committed()  # 6
        self._corrector.committed()
        self._open_tables.committed()
        self._saved_counts.committed()
        self.counts.add_outcome(outcome)
        self.counts.by_output.subtract(declined or {})
        self._outlet.deliver(self.now)  # 7
        self._inflow.committed()  # 8
        if self._watcher:
            self._watcher.saved(outcome.passed, schemas)
        store.database.after_commit()

    def _source_rows(self, fed: Mapping[str, pl.DataFrame]) -> dict[str, pl.DataFrame]:
        """They come before the rows that were fed."""
        if not self._sources:
            return {}
        now = min((rows[NOW][0] for rows in fed.values() if rows.height), default=self.now)
        sources, self._sources = self._sources, {}
        self._sent, self._has_new_notes = self._sent | sources.keys(), True
        stamps = [pl.lit(now, pl.Int64).alias(name) for name in (RECEIVED, NOW)]
        return {n: in_time_order(table.rows).with_columns(stamps) for n, table in sources.items()}


class _SavedCounts:
    """How many rows were rejected or found late, in the life of the state."""

    def __init__(self, store: StateStore) -> None:
        self._store = store
        noted: Any = store.note("tally")
        self._saved = self._saving = noted or {"rejected": 0, "late": 0, "sources": {}}
        # By source, a digest of what it last rejected.
        self._sources: dict[str, str] = dict(self._saved["sources"])
        self.too_late, self._has_too_late = TooLate(store.database), False

    def totals(self, counts: Counts) -> Counts:
        saved, too_late = self._saved, self.too_late.count
        return replace(counts, rejected=saved["rejected"], late=saved["late"], too_late=too_late)

    def new_rejects(self, of_sources: Outcome) -> list[pl.DataFrame]:
        """A source is read at every start, and what it rejected before is on record."""
        new = []
        for rejects in of_sources.rejects:
            name, digest = rejects["from"][0], hashlib.sha256(rejects.write_ndjson().encode())
            if self._sources.get(name) != digest.hexdigest():
                self._sources[name] = digest.hexdigest()
                new.append(rejects)
        return new

    def save(self, outcome: Outcome, now: int, correct_late: int) -> None:
        """Inside the step's transaction, which may be rolled back and tried again."""
        self._saving = saved = self._saved
        if outcome.rejects or outcome.late:
            self._saving = {
                "rejected": saved["rejected"] + outcome.dropped,
                "late": saved["late"] + outcome.late_rows,
                "sources": dict(self._sources),
            }
            self._store.set_note("tally", self._saving)
        if outcome.too_late:
            self.too_late.add(outcome.too_late, now, correct_late)
            self._has_too_late = True

    def committed(self) -> None:
        self._saved = self._saving
        if self._has_too_late:
            self.too_late.reload()
            self._has_too_late = False
