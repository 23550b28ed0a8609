"""Moves one batch of rows through every step of a graph. Both loops are built on it.

- A flow does no I/O of its own and reads no clock. `Arrivals.now` is the processing time.
- Every row has NOW, the processing time at which it reaches a step, and ORDER, its place among all
  rows. Timers and merges go by those alone, so no result depends on how the batches are cut.
- State changes in place. A flow whose step has failed must not be used again.
- *Durable* and *live* are independent of each other: an incremental run is durable and not live.
- Corrections join the rows at a segment's exit, ahead of them. They pass through holds and merges
  like any row. No operator of a segment is shown one: see `corrections/`.
"""

import logging
from collections.abc import Collection, Container, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import polars as pl

from wakeline.core.alarms import Troubles
from wakeline.core.columns import FEED, NOW, ORDER, OWNER, RECEIVED, RESULT, REVISION, TIME
from wakeline.core.errors import RunError, WakelineError, under
from wakeline.core.frames import repeated, series_of, with_series, without
from wakeline.core.rejects import all_rejects, no_rejects, reject
from wakeline.core.schema import Schema, conform
from wakeline.core.units import NEVER
from wakeline.engine.broadcast import BroadcastRunner, among_changes
from wakeline.engine.graph import Graph, Node, step_of
from wakeline.engine.holding import HoldRunner
from wakeline.engine.keyed.runner import Ceilings, KeyedRunner, StepClock
from wakeline.engine.once import OnceRunner
from wakeline.engine.outages import NO_DOWNTIME, Downtime, Listeners
from wakeline.engine.outcome import Outcome
from wakeline.engine.prefetch import prefetch
from wakeline.engine.results import (
    IDENTITY,
    MET,
    TIE,
    as_shown,
    entering,
    happened,
    identified,
    identifying_events,
    identifying_rows,
    opening,
    salted,
    without_corrections,
)
from wakeline.engine.saved_steps import renamed_state
from wakeline.engine.segments import Segment, segments_of
from wakeline.engine.shards.hosts import Shards
from wakeline.engine.shards.runner import ShardedRunner
from wakeline.engine.shards.shard import Recipe
from wakeline.engine.windows import WindowRunner
from wakeline.plugin.operators import (
    Broadcast,
    GatherOperator,
    HoldOperator,
    MergeOperator,
    OnceOperator,
    Operator,
    RowOperator,
    TrackOperator,
)
from wakeline.plugin.track_events import DUE, RETEST
from wakeline.store.database import Database
from wakeline.store.state import HeldRows, KeysInMemory, KeysOnDisk
from wakeline.store.windows import WindowStore

log = logging.getLogger(__name__)

# From reading to writing. They queue up at the slowest thread, which so never waits, and is not
# crowded off its core by all the others at once.
BATCHES_UNDER_WAY = 3
# With more than this at once, the step is at fault and a batch run had better fail.
_MOST_CRASHING_ROWS = 100
_FAILURES_IN_A_ROW = 10
# What a row may have between segments, beside the columns of its schema.
_CORRECTABLE = {RESULT: pl.UInt64(), REVISION: pl.String(), TIE: pl.Int64(), MET: pl.Int64()}


@dataclass(frozen=True)
class Arrivals:
    """All that came in by `now`."""

    now: int
    # By input, stamped with RECEIVED and NOW.
    rows: dict[str, pl.DataFrame]
    # By feed, the ID and NOW of each row that a snapshot left out.
    gone: dict[str, pl.DataFrame] = field(default_factory=dict)
    # Whether the clock ends here, so that held rows must leave.
    is_last: bool = False
    # How far a clock that has taken a step may be ahead.
    doubt: int = 0
    # Whether the rows have their ORDER, as they do where several flows share an input.
    is_numbered: bool = False
    # By the name of each piece of state that counts silence.
    downtime: Mapping[str, Downtime] = field(default_factory=dict)
    # By a segment's exit.
    corrections: Mapping[str, pl.DataFrame] = field(default_factory=dict)

    # In a replay, `rows` are by the segment's entries, and have their identity and ORDER.
    # By broadcast runner, the changes that it took at the time.
    changes: Mapping[str, pl.DataFrame] = field(default_factory=dict)
    ceilings: Ceilings | None = None


class Flow:
    # Whether `outcomes` may take many batches before it gives anything.
    holds_back = False

    def __init__(
        self,
        graph: Graph,
        database: Database | None = None,
        now: int = 0,
        rows_taken: int = 0,
        *,
        is_live: bool = False,
        segment: Segment | None = None,
        shards: Shards | None = None,
    ) -> None:
        """A durable flow has a database, last committed at `now` and after `rows_taken` rows.

        A live flow holds rows back where a step says so, and goes on however many rows crash a
        step. In any other, nothing waits, and a broken step fails the run.

        Given a `segment` of the graph, it runs only that, for a replay. Given `shards`, its
        tracks are on those.
        """
        self.graph, self._database, self.is_live = graph, database, is_live
        self._shards = shards
        # Each by the name of its saved state: the step, a slash and a label.
        self.keyed_runners: dict[str, KeyedRunner | ShardedRunner] = {}
        self.broadcast_runners: dict[str, BroadcastRunner] = {}
        self.holders: dict[str, HoldRunner] = {}
        self.once_runners: dict[str, OnceRunner] = {}
        self.window_runners: dict[str, WindowRunner] = {}
        self.rows_taken = rows_taken
        self._failures = _Failures()
        self.segment = segment
        self.segments = [segment] if segment else segments_of(graph) if database else []
        self._segment_of = {node.point: each for each in self.segments for node in each.nodes}
        # By point, rows that its operator takes before its next batch.
        self._opening: dict[str, pl.DataFrame] = {}
        self._nodes = []
        for node in segment.nodes if segment else graph.nodes:
            with under("steps", node.step):
                self._nodes.append(replace(node, operator=self._prepare(node, now)))

    @property
    def own_runners(self) -> dict[str, KeyedRunner]:
        """The keyed runners that are in this process, as all of a replay's are."""
        return {n: each for n, each in self.keyed_runners.items() if isinstance(each, KeyedRunner)}

    @property
    def troubles(self) -> Troubles:
        growing: Troubles = {
            ("many_tracks", name.partition("/")[0]): cause
            for name, runner in self.keyed_runners.items()
            if (cause := runner.growth_trouble())
        }
        return {**growing, **self._failures.troubles}

    def lag_of(self, point: str) -> int:
        return self.graph.lag_of(point) if self.is_live else 0

    def retests_on(self, broadcasts: Collection[str]) -> bool:
        """Whether a change of these has every track tested again."""
        return any(
            f"{node.step}/{each.label}" in broadcasts
            for node in self._nodes
            if isinstance(node.operator, TrackOperator) and RETEST in node.operator.wants
            for each in node.operator.broadcasts
        )

    def listeners(self) -> Listeners:
        graph, found = self.graph, {}
        for name in (*self.keyed_runners, *self.broadcast_runners):
            step = name.partition("/")[0]
            origin = (
                self.broadcast_runners[name].broadcast.origin
                if name in self.broadcast_runners
                else step
            )
            found[name] = graph.inputs_of(origin), max(graph.lag_of(origin), graph.lag_of(step))
        for step in self.window_runners:
            found[f"{step}/windows"] = graph.inputs_of(step), graph.lag_of(step)
        return found

    def open_counts(self, known: Container[str], now: int) -> list[str]:
        """Have each step that counts visits begin with those that are open, unless the name of its
        state is `known`. Returns the names of the others."""
        firsts = {node.step: node.point for node in reversed(self._nodes)}
        visiting = {
            node.step: node.operator
            for node in self._nodes
            if isinstance(node.operator, TrackOperator) and node.operator.open_rows
        }
        opened = []
        for step, name, counted in self.graph.counts:
            # A replay runs only some of the steps.
            if name not in known and step in firsts and (operator := visiting.get(counted)):
                rows = self.keyed_runners[f"{counted}/{operator.label}"].open_rows()
                stamps = ((RECEIVED, now), (NOW, now), (ORDER, -1))
                rows = with_series(rows, *(repeated(n, value, len(rows)) for n, value in stamps))
                self._opening[firsts[step]] = opening(rows, operator.distinct_by)
                opened.append(name)
        return opened

    def step(self, arrivals: Arrivals, outcome: Outcome) -> None:
        batch = self._begin(arrivals, outcome)
        self._through(self._nodes, batch)
        if not self.segment:
            self._end(batch)

    def outcomes(self, batches: Iterable[Arrivals]) -> Generator[Outcome, None, None]:
        """Of a batch run. The first half of the steps works ahead of the second."""
        names = list(self.graph.steps)
        first_half = set(names[: len(names) // 2])
        early = [node for node in self._nodes if node.step in first_half]
        late = self._nodes[len(early) :]
        batches = _with_end(batches) if self._has_shelves else batches
        begun = (self._through(early, self._begin(each, Outcome())) for each in batches)
        with closing(prefetch(begun, BATCHES_UNDER_WAY) if early else begun) as coming:
            for batch in coming:
                yield self._end(self._through(late, batch))

    @cached_property
    def _has_shelves(self) -> bool:
        operators = (node.operator for node in self.graph.nodes)
        return any(isinstance(each, TrackOperator) and each.shelf for each in operators)

    def _begin(self, arrivals: Arrivals, outcome: Outcome) -> "_Batch":
        batch = _Batch(self.graph, arrivals, outcome)
        if self.segment:
            outcome.entered = {self.segment.log_of(n): rows for n, rows in arrivals.rows.items()}
            return batch
        for name in self.graph.in_turn(arrivals.rows):
            rows, first = arrivals.rows[name], self.rows_taken
            self.rows_taken += rows.height
            if not arrivals.is_numbered:
                order = series_of(ORDER, np.arange(first, self.rows_taken))
                rows = with_series(rows, order)
            batch.frames[name] = conform(rows, self.graph.schemas[name].columns)
        return batch

    def _through(self, nodes: Iterable[Node], batch: "_Batch") -> "_Batch":
        for node in nodes:
            with under("steps", step_of(node.step)):
                taken = [self._taken(node, each, batch) for each in node.inputs]
                if (first := self._opening.pop(node.point, None)) is not None:
                    taken = [_preceded(taken[0], first)]
                rows = self._run(node, taken, batch)
            if node.point in self._segment_of:
                batch.outcome.made[node.point], rows = rows, without(rows, OWNER)
                if (corrections := batch.arrivals.corrections.get(node.point)) is not None:
                    rows = pl.concat([corrections, rows], how="diagonal")
            batch.frames[node.point] = rows
        return batch

    def _taken(self, node: Node, point: str, batch: "_Batch") -> pl.DataFrame:
        segment, entered = self._segment_of.get(node.point), batch.outcome.entered
        if segment is None:
            return batch.rows_of(point)
        if point not in segment.entries:
            return batch.outcome.made[point]
        if (log := segment.log_of(point)) not in entered:
            if (rows := batch.rows_of(point)).is_empty():
                return self._no_entries[point].empty()
            entered[log] = entering(rows, segment.key)
        return without_corrections(entered[log])

    @cached_property
    def _no_entries(self) -> dict[str, Schema]:
        points = {point for segment in self.segments for point in segment.entries}
        return {point: identified(self.graph.schema_at(point)) for point in points}

    def _end(self, batch: "_Batch") -> Outcome:
        outcome, graph = batch.outcome, self.graph
        outcome.passed = {
            n: as_shown(rows) for n, rows in batch.frames.items() if n in graph.schemas
        }
        # Two outputs may write to one table.
        outcome.rows = {
            output: salted(outcome.passed[name], graph.salts.get(output, ""))
            if name in outcome.passed
            else batch.rows_of(name)
            for output, name in graph.outputs.items()
        }
        return outcome

    def _prepare(self, node: Node, now: int) -> Operator:
        """Make its runners. Returns the operator as it is to be run."""
        step, operator, schema = node.step, node.operator, self.graph.schema_at(node.inputs[0])
        database, is_durable = self._database, self._database is not None
        is_corrected = node.point in self._segment_of
        match operator:
            case RowOperator() if is_corrected:
                operator = identifying_rows(operator)
            case TrackOperator() if is_corrected:
                operator = identifying_events(operator)
            case HoldOperator() if database and self.is_live:
                # Corrections that are held stay corrections, whatever an edit does meanwhile.
                operator = replace(operator, schema=operator.schema.with_columns(_CORRECTABLE))
                self.holders[step] = HoldRunner(operator, HeldRows(database, step), now)
            case OnceOperator(key=key):
                is_first = self.graph.steps[step].inputs[0] not in self.graph.steps
                if not database and is_first and TIME in key.meta.root_names():
                    # A source's own times are the clock, so a key that has one cannot come later.
                    operator = replace(operator, remember=0)
                correct_late = self.graph.correct_late if is_corrected else 0
                keys = KeysOnDisk(database, step) if database else KeysInMemory()
                self.once_runners[step] = OnceRunner(step, operator, keys, correct_late)
            case GatherOperator() if database and self.is_live:
                self.window_runners[step] = WindowRunner(
                    operator,
                    schema,
                    WindowStore(database, step),
                    now,
                    lag=self.lag_of(step) + self.graph.steps[step].grace,
                    correct_late=self.graph.correct_late,
                )
        if not isinstance(operator, RowOperator | TrackOperator):
            return operator
        for broadcast in operator.broadcasts:
            self.broadcast_runners[f"{step}/{broadcast.label}"] = BroadcastRunner(
                broadcast, is_durable=is_durable
            )
            if database:
                self._keep_in_step(
                    step, broadcast, HeldRows(database, f"{step}/{broadcast.origin}"), now
                )
        if isinstance(operator, TrackOperator):
            self.keyed_runners[f"{step}/{operator.label}"] = self._keyed_runner(node, operator)
        return operator

    def _keyed_runner(self, node: Node, operator: TrackOperator) -> KeyedRunner | ShardedRunner:
        step, graph = node.step, self.graph
        name, schema = f"{step}/{operator.label}", graph.schema_at(node.inputs[0])
        grace, lag = graph.steps[step].grace, self.lag_of(step)
        is_durable, is_corrected = self._database is not None, node.point in self._segment_of
        if self._shards and graph.built[step][0].traits.scope != "global":
            recipe = Recipe(*graph.built[step], operator.label, schema, grace, lag, is_corrected)
            looked_at = [self.broadcast_runners[f"{step}/{e.label}"] for e in operator.broadcasts]
            return ShardedRunner(name, operator, recipe, looked_at, self._shards)
        runner = KeyedRunner(
            name,
            operator,
            schema,
            is_durable=is_durable,
            grace=grace,
            lag=lag,
            is_corrected=is_corrected,
        )
        if graph.earlier_names:
            runner.name_tracks_after(renamed_state(name, graph.earlier_names))
        return runner

    def _keep_in_step(self, step: str, broadcast: Broadcast, store: HeldRows, now: int) -> None:
        """Rows that were held back must meet the fences of their own time, so those wait too."""
        lag = max(self.lag_of(step) - self.lag_of(broadcast.origin), 0)
        if lag or not store.is_empty:
            schema = Schema(broadcast.state.current.schema)
            waiting = HoldOperator(schema, lambda rows, _: rows[NOW] + lag, lag)
            self.holders[store.name] = HoldRunner(waiting, store, now)

    def _run(self, node: Node, taken: Sequence[pl.DataFrame], batch: "_Batch") -> pl.DataFrame:
        step, operator, rows, now = node.step, node.operator, taken[0], batch.arrivals.now
        if batch.arrivals.is_last and (self.holders or self.window_runners or self.segment):
            now += self.lag_of(step)
        match operator:
            case MergeOperator(schema=schema):
                return self._merged(node, schema, taken)
            case HoldOperator(schema=schema):
                if step not in self.holders:
                    return rows
                is_last, doubt = batch.arrivals.is_last, batch.arrivals.doubt
                rows = conform(rows, schema.columns)
                rows = self.holders[step].step(rows, now, is_last=is_last, doubt=doubt)
                return rows.drop(n for n in _CORRECTABLE if rows[n].null_count() == rows.height)
            case OnceOperator():
                passed = self.once_runners[step].step(without_corrections(rows), now, batch.outcome)
                if not self._database:
                    self.once_runners[step].save()
                    self.once_runners[step].committed()
                return passed
            case GatherOperator():
                # Only a live graph has one. Any other is cut into stages where it gathers.
                downtime, is_last = batch.downtime_of(f"{step}/windows"), batch.arrivals.is_last
                runner = self.window_runners[step]
                return runner.step(rows, now, downtime, batch.outcome, is_last=is_last)
            case _:
                return self._work(step, operator, without_corrections(rows), now, batch)

    def _merged(self, node: Node, schema: Schema, taken: Sequence[pl.DataFrame]) -> pl.DataFrame:
        beside = {**_CORRECTABLE, **IDENTITY}.items()
        kinds = {**schema.columns, **{n: kind for n, kind in beside if any(n in e for e in taken)}}
        alike = []
        for number, (point, rows) in enumerate(zip(node.inputs, taken, strict=True)):
            if FEED in kinds and FEED not in rows:
                feed = pl.Series(FEED, [min(self.graph.inputs_of(point))])
                rows = with_series(rows, feed.new_from_index(0, rows.height))
            # One row may come by several ways.
            alike.append(conform(salted(rows, str(number)) if number else rows, kinds))
        if not (self.segment and TIME in kinds):
            return pl.concat(alike).sort(NOW, ORDER, maintain_order=True)
        # A backlog's row may bring on timers in several branches, which a batch run's clock would
        # have passed before it.
        turn = pl.when(pl.col(ORDER) != NEVER).then(pl.col(DUE).cum_max().over(ORDER))
        dated = (e.with_columns(happened(e).alias(DUE)).with_columns(turn) for e in alike)
        return pl.concat(dated).sort(NOW, ORDER, DUE, maintain_order=True).drop(DUE)

    def _work(
        self,
        step: str,
        operator: RowOperator | TrackOperator,
        rows: pl.DataFrame,
        now: int,
        batch: "_Batch",
    ) -> pl.DataFrame:
        last = batch.arrivals.now if batch.arrivals.is_last else NEVER
        if batch.arrivals.is_last and self._has_shelves and isinstance(operator, TrackOperator):
            # The clock runs on until shelves are empty, and timers below them have caught up.
            now += 2 * self.graph.steps[step].grace
            if operator.shelf:
                now, last = now + operator.shelf.wait + 1, NEVER
                if not self.segment and operator.last_warning and (why := operator.last_warning()):
                    log.warning("%s", why)

        changing = [self._changes(step, each, now, batch) for each in operator.broadcasts]
        changing = [(runner, changes) for runner, changes in changing if changes.height]
        if isinstance(operator, RowOperator):
            apply = partial(self._apply, step_of(step), operator, batch.outcome)
            return among_changes(rows, changing, now, lambda rows, _: apply(rows), None)

        name = f"{step}/{operator.label}"
        runner, downtime = self.keyed_runners[name], batch.downtime_of(name)
        clock = partial(StepClock, downtime=downtime, last=last, ceilings=batch.arrivals.ceilings)
        if isinstance(runner, ShardedRunner):
            return runner.step(rows, changing, clock(now), batch.outcome)
        return among_changes(
            rows,
            changing,
            now,
            lambda rows, now: runner.step(rows, clock(now), batch.outcome),
            runner.retest if RETEST in operator.wants else None,
        )

    def _apply(
        self, step: str, operator: RowOperator, outcome: Outcome, rows: pl.DataFrame
    ) -> pl.DataFrame:
        passed, rejects = apply_isolating(operator, rows, gives_up=not self.is_live)
        outcome.set_aside(step, rejects)
        self._failures.note(step, id(operator), rows.height, rejects)
        return passed

    def _changes(
        self, step: str, broadcast: Broadcast, now: int, batch: "_Batch"
    ) -> tuple[BroadcastRunner, pl.DataFrame]:
        name, origin = f"{step}/{broadcast.label}", broadcast.origin
        runner, waiting = self.broadcast_runners[name], f"{step}/{origin}"
        if self.segment:
            return runner, batch.arrivals.changes.get(name, pl.DataFrame())
        if waiting not in batch.frames:
            # Rows are judged against what was known at the time.
            rows = without_corrections(batch.rows_of(origin))
            news = runner.news(rows, batch.gone_from(origin))
            if holder := self.holders.get(waiting):
                news = holder.step(news, now, is_last=batch.arrivals.is_last)
            batch.frames[waiting] = news
        changes = runner.take(batch.frames[waiting], now, batch.downtime_of(name))
        if changes.height and self.segments:
            batch.outcome.changes[name] = changes
            for each in self.keyed_runners.values():
                each.note_change(changes[NOW][-1])
        return runner, changes


@dataclass
class _Batch:
    graph: Graph
    arrivals: Arrivals
    outcome: Outcome
    # The rows so far, by point.
    frames: dict[str, pl.DataFrame] = field(default_factory=dict)

    def rows_of(self, name: str) -> pl.DataFrame:
        if name in self.frames:
            return self.frames[name]
        # A feed that is only looked at may not have shown its fields yet.
        return self.graph.schemas[name].empty() if name in self.graph.schemas else pl.DataFrame()

    def downtime_of(self, name: str) -> Downtime:
        return self.arrivals.downtime.get(name, NO_DOWNTIME)

    def gone_from(self, name: str) -> pl.DataFrame | None:
        feeds = self.graph.inputs_of(name) & self.arrivals.gone.keys()
        return pl.concat(self.arrivals.gone[feed] for feed in sorted(feeds)) if feeds else None


class _Failures:
    """Notices a live step that fails on every row, so that no alert can come of it."""

    def __init__(self) -> None:
        # By step and operator: how many rows in a row it has failed on, and why it last did.
        self._runs: dict[tuple[str, int], tuple[int, str]] = {}

    def note(self, step: str, operator: int, rows: int, rejects: pl.DataFrame) -> None:
        if rejects.height < rows:
            self._runs.pop((step, operator), None)
        elif rows:
            count, _ = self._runs.get((step, operator), (0, ""))
            self._runs[step, operator] = count + rows, rejects["reason"][-1]

    @property
    def troubles(self) -> Troubles:
        return {
            ("step_failing", step): f"Its last {count:,} rows were all rejected. {reason}"
            for (step, _), (count, reason) in self._runs.items()
            if count >= _FAILURES_IN_A_ROW
        }


def _with_end(batches: Iterable[Arrivals]) -> Iterator[Arrivals]:
    arrivals = None
    for arrivals in batches:
        yield arrivals
    if arrivals:
        yield Arrivals(arrivals.now, {}, is_last=True)


def _preceded(rows: pl.DataFrame, first: pl.DataFrame) -> pl.DataFrame:
    """`first` has not passed the steps between, and so lacks the fields that those have made."""
    alike = [name for name, kind in first.schema.items() if rows.schema.get(name) == kind]
    return pl.concat([conform(first[alike], rows.schema), rows])


def apply_isolating(
    operator: RowOperator, rows: pl.DataFrame, *, gives_up: bool
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The operator's result, and the rows that it failed on. Left in, those would crash it
    again after every restart."""
    if rows.is_empty():
        return operator.schema.empty(), no_rejects()
    results, rejects, waiting = [], [], [rows]
    while waiting:
        part = waiting.pop()
        try:
            results.append(conform(operator.apply(part), operator.schema.columns))
        except (WakelineError, MemoryError):
            raise
        except Exception as error:
            if part.height > 1:
                half = part.height // 2
                waiting += [part.slice(half), part.head(half)]
                continue
            cause = f"{type(error).__name__}: {error}"
            rejects.append(reject(part, f"The step failed on this row. {cause}"))
            if gives_up and len(rejects) > _MOST_CRASHING_ROWS:
                message = f"The step failed on more than {_MOST_CRASHING_ROWS} rows. {cause}"
                raise RunError(message) from error
    return pl.concat(results) if results else operator.schema.empty(), all_rejects(rejects)
