"""The batch loop: runs a graph over inputs that end.

- The rows' own times are the processing time, so rows pass the steps in time order. A large input
  comes in pieces, and goes through a sort on disk if it is out of order.
- The graph runs stage by stage. Reading, each half of the steps, and writing have a thread each.
- The loop only emits rows. Whether they reach an output is for its caller to decide, at the end.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from contextvars import copy_context
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, cast

import polars as pl

from wakeline.core.columns import NOW, TIME, X, Y
from wakeline.core.errors import RunError, WakelineError, under
from wakeline.core.frames import with_series
from wakeline.core.spill import buffer_bytes, rows_within
from wakeline.core.units import NEVER
from wakeline.engine.flow import BATCHES_UNDER_WAY, Arrivals, Flow
from wakeline.engine.gathering import Gatherer, result_order
from wakeline.engine.graph import Graph, Stage, is_users, stages_of, step_of
from wakeline.engine.outcome import REJECTED, Counts, Outcome
from wakeline.engine.prefetch import Gate, prefetch
from wakeline.engine.sorting import Frames, Sorter
from wakeline.engine.timeline import BEGINNING, in_time_order, runs_by_time, with_clock
from wakeline.plugin.inputs import Pieces, Table
from wakeline.plugin.output import Writer

if TYPE_CHECKING:
    from wakeline.store.state import StateStore

BATCH_ROWS = 500_000
# Rows of one instant are kept in one batch, unless they would fill this many.
_MOST_BATCHES_TIED = 4
_BATCHES_A_BUFFER = 4

# Is told how many rows are done, and of how many where that is known.
Progress = Callable[[int, int | None], None]
# Is given rows by output. The rejected ones go under REJECTED.
Emit = Callable[[Mapping[str, pl.DataFrame]], None]


def run_batch(
    graph: Graph,
    inputs: Mapping[str, Table | Pieces],
    emit: Emit,
    counts: Counts,
    run_time: int,
    progress: Progress = lambda done, total: None,
    state: "StateStore | None" = None,
) -> dict[str, Counts]:
    """Send all rows through the graph, and return the counts of each input that came in pieces.

    The rejects of pieces are emitted too; those of tables are the caller's. With `state`, the
    first stage goes on from it, and the caller holds its transaction.
    """
    (first, *later), resumed = stages_of(graph), None
    if state:
        from wakeline.engine.incremental import IncrementalRun

        resumed = IncrementalRun([first, *later], state, run_time, inputs.values())
    by_time = runs_by_time(each.schema for each in inputs.values())
    total = sum(e.rows.height if isinstance(e, Table) else e.rows for e in inputs.values())
    with closing(BatchLoop(emit, counts, run_time)) as loop:
        streams = {name: loop.read(name, each, by_time=by_time) for name, each in inputs.items()}
        batches = in_turn(first.graph, streams)
        flows = resumed.flow_of if resumed else _plain_flow
        loop.waiting |= resumed.gatherers if resumed else {}
        loop.run_stage(first, batches, flows(first), lambda done: progress(min(done, total), total))
        loop.run_later_stages(later, flows=flows)
    if resumed:
        resumed.save()
    return loop.by_input


def _plain_flow(stage: Stage) -> Flow:
    return Flow(stage.graph)


def in_turn(graph: Graph, streams: Mapping[str, Frames]) -> Generator[Arrivals, None, None]:
    """Batches from streams that are each in clock order."""
    with ExitStack() as stack:
        ordered = {n: stack.enter_context(closing(streams[n])) for n in graph.in_turn(streams)}
        yield from _in_batches(ordered, BATCH_ROWS)


class BatchLoop:
    def __init__(self, emit: Emit, counts: Counts, run_time: int) -> None:
        self._emit, self._counts, self._run_time = emit, counts, run_time
        # Only this thread emits rows and touches the counts.
        self._background = ThreadPoolExecutor(1)
        self._context = copy_context()
        self.by_input: dict[str, Counts] = {}
        # By the input of a later stage, the rows that wait for it.
        self.waiting: dict[str, Gatherer | Sorter] = {}

    def read(self, name: str, source: Table | Pieces, *, by_time: bool) -> Frames:
        return _blamed(self._read(name, source, by_time), "sources", name)

    def run_stage(
        self,
        stage: Stage,
        batches: Iterator[Arrivals],
        flow: Flow | None = None,
        progress: Callable[[int], None] | None = None,
    ) -> None:
        for name, operator in stage.handed_on.items():
            if name not in self.waiting:
                self.waiting[name] = Gatherer(operator) if operator else Sorter([])
        flow, writing = flow or Flow(stage.graph), self._in_background(lambda: None)
        taken, gate = flow.rows_taken, Gate(BATCHES_UNDER_WAY)
        coming = (
            prefetch(batches)
            if flow.holds_back
            else prefetch(gate.let_in(batches), BATCHES_UNDER_WAY)
        )
        with closing(coming), closing(flow.outcomes(coming)) as outcomes, closing(gate):
            for outcome in outcomes:
                outcome.passed = {}
                writing.result()
                writing = self._in_background(partial(self._hand_on, stage, outcome))
                writing.add_done_callback(lambda _: gate.let_out())
                if progress:
                    progress(flow.rows_taken - taken)
        writing.result()

    def run_later_stages(
        self,
        stages: Sequence[Stage],
        given: Mapping[str, Frames] | None = None,
        flows: Callable[[Stage], Flow] = _plain_flow,
    ) -> None:
        """`given` has what was gathered and finished elsewhere."""
        for stage in stages:
            streams = {
                name: _blamed(self._results(stage, name, given or {}), "steps", step_of(name))
                for name in stage.inputs
            }
            self.run_stage(stage, in_turn(stage.graph, streams), flows(stage))

    def close(self) -> None:
        self._background.shutdown()
        for each in self.waiting.values():
            each.close()

    def _read(self, name: str, source: Table | Pieces, by_time: bool) -> Frames:
        def on_read(table: Table) -> None:
            # To wait for this one would be to wait for the batch that is being written.
            noted.append(self._in_background(partial(self._note_read, name, table)))
            while noted and (table.rejects.height or noted[0].done()):
                noted.popleft().result()

        noted: deque[Future[None]] = deque()
        if isinstance(source, Table):
            if is_users(name):
                self._in_background(partial(self._counts.add_read, source)).result()
            rows = in_time_order(source.rows) if by_time else source.rows
            yield with_clock(rows, self._run_time, by_time=by_time)
            return
        with closing(rows_of(source, on_read, by_time=by_time)) as frames:
            yield from (with_clock(rows, self._run_time, by_time=by_time) for rows in frames)
        for each in noted:
            each.result()

    def _results(self, stage: Stage, name: str, given: Mapping[str, Frames]) -> Frames:
        waiting, by_time = self.waiting.get(name), stage.is_by_time
        if isinstance(waiting, Gatherer):
            frames = waiting.results(result_order(waiting.operator, by_time=by_time))
        else:
            frames = waiting.drain() if waiting else given[name]
        with closing(frames):
            yield from _clocked(frames, self._run_time, by_time=by_time)

    def _in_background(self, work: Callable[[], None]) -> Future[None]:
        return self._background.submit(self._context.run, work)

    def _note_read(self, name: str, table: Table) -> None:
        outcome = Outcome()
        outcome.set_aside(name, table.rejects)
        for counts in (self._counts, self.by_input.setdefault(name, Counts())):
            counts.add_read(table)
            counts.add_outcome(outcome)
        self._emit(outcome.by_output())

    def _hand_on(self, stage: Stage, outcome: Outcome) -> None:
        for name in stage.handed_on:
            with under("steps", step_of(name)):
                self.waiting[name].add(outcome.rows.pop(name))
        self._counts.add_outcome(outcome)
        self._emit(outcome.by_output())


def _blamed(frames: Frames, *key: str) -> Frames:
    """Other streams take turns with this one, so the blame ends with each frame."""
    with closing(frames):
        while True:
            with under(*key):
                rows = next(frames, None)
            if rows is None:
                return
            yield rows


def rows_of(pieces: Pieces, on_read: Callable[[Table], None], *, by_time: bool) -> Frames:
    """A source's rows. They go to disk only if much of a later piece may be earlier."""

    def read() -> Iterator[pl.DataFrame]:
        for load in pieces.loaders:
            table = load()
            on_read(table)
            yield table.rows

    if not (by_time and pieces.schema.has("time")):
        yield from prefetch(read())
        return
    starts = pieces.starts or [BEGINNING] * len(pieces.loaders)
    # The earliest time in each piece and all that follow it.
    floors = list(accumulate(reversed(starts), min, initial=NEVER))[::-1]
    with closing(Sorter([TIME])) as sorter, closing(prefetch(read())) as frames:
        for number, rows in enumerate(frames):
            if rows.height and cast(int, rows[TIME].min()) < floors[number]:
                raise RunError("A file has changed during the run, or its statistics are wrong.")
            sorter.add(rows)
            yield from sorter.release(floors[number + 1])
        yield from sorter.drain()


def _clocked(
    frames: Iterable[pl.DataFrame], run_time: int, *, by_time: bool
) -> Iterator[pl.DataFrame]:
    """What an earlier stage hands on. Results get a clock, and other rows keep theirs."""
    with closing(Sorter([NOW])) as sorter:
        for rows in frames:
            if NOW not in rows:
                yield with_clock(rows, run_time, by_time=by_time)
            elif by_time and TIME in rows and (rows[NOW] == BEGINNING).any():
                # Their clock stood still, and now they meet other rows.
                sorter.add(with_clock(rows, run_time, by_time=True))
            else:
                yield rows
        yield from sorter.drain()


def _in_batches(streams: Mapping[str, Iterable[pl.DataFrame]], size: int) -> Iterator[Arrivals]:
    """At one instant, the rows of an earlier stream come first."""
    cut = {name: _cut(frames, size) for name, frames in streams.items()}
    heads: dict[str, pl.DataFrame] = {}
    while True:
        found = {name: heads[name] if name in heads else next(cut[name], None) for name in cut}
        heads = {name: rows for name, rows in found.items() if rows is not None}
        if not heads:
            return
        leader = min(heads, key=lambda name: heads[name][NOW][-1])
        now, taken = heads[leader][NOW][-1], {}
        for name, rows in list(heads.items()):
            # The leader may have more rows at this instant, which those after it must wait for.
            count = rows[NOW].search_sorted(now, "left" if leader in taken else "right")
            if count:
                taken[name], heads[name] = _for_kernels(rows.head(count)), rows.slice(count)
            if count == rows.height:
                del heads[name]
        yield Arrivals(now, taken)


def _for_kernels(rows: pl.DataFrame) -> pl.DataFrame:
    """What kernels read is put in one piece here, or else every step would do it again."""
    whole = {name: rows[name].rechunk() for name in (TIME, X, Y) if name in rows}
    clock = whole[TIME] if TIME in rows and rows[NOW].equals(rows[TIME]) else rows[NOW].rechunk()
    return with_series(rows, *whole.values(), clock.alias(NOW))


def _cut(frames: Iterable[pl.DataFrame], most_rows: int) -> Iterator[pl.DataFrame]:
    """Frames of at most about so many rows, or fewer large ones. They end as the clock moves."""
    rest: pl.DataFrame | None = None
    for frame in filter(len, frames):
        rest = frame if rest is None else pl.concat([rest, frame], how="vertical_relaxed")
        size = min(most_rows, rows_within(rest, buffer_bytes() // _BATCHES_A_BUFFER))
        most = size * _MOST_BATCHES_TIED
        while rest.height > size:
            clock = rest[NOW]
            end = min(clock.search_sorted(clock[size - 1], "right"), most)
            if end == rest.height:
                break
            yield rest.head(end)
            rest = rest.slice(end)
    if rest is not None:
        yield rest


def write(writers: Mapping[str, Writer], rows: Mapping[str, pl.DataFrame]) -> None:
    for name, each in rows.items():
        with blaming(name):
            writers[name].write(each)


def publish(writers: Mapping[str, Writer], elsewhere: Callable[[], None] | None = None) -> None:
    """No destination changes until all of them are ready. `elsewhere` publishes yet others."""
    for name, writer in writers.items():
        with blaming(name):
            writer.finish()
    if elsewhere:
        elsewhere()
    # One that fails now keeps its own rows, and must not cost the others theirs.
    failures = []
    for name, writer in sorted(writers.items(), key=lambda pair: pair[1].may_fail_late):
        try:
            with blaming(name):
                writer.publish()
        except WakelineError as error:
            if not writer.may_fail_late:
                raise
            failures.append(error)
    if failures:
        raise failures[0]


def blaming(output: str) -> AbstractContextManager[None]:
    return nullcontext() if output == REJECTED else under("outputs", output)
