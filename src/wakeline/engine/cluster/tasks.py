"""What workers do. Each task reads files and writes new ones, so it can be done again."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from wakeline.core.columns import NOW, ORDER, TRACK
from wakeline.core.connector import Table
from wakeline.core.digest import digest_texts
from wakeline.core.errors import under
from wakeline.core.output import Output, Writer
from wakeline.core.schema import Schema
from wakeline.engine.batch import BatchRun, blaming, in_turn, publish, write
from wakeline.engine.cluster.recipe import Recipe, new_file, shared
from wakeline.engine.flow import Arrivals
from wakeline.engine.gathering import BUCKET, BUCKETS, finished
from wakeline.engine.outcome import REJECTED, Counts, Outcome
from wakeline.engine.sorting import Run, Sorter, joined, merged
from wakeline.engine.sorting.frames import in_order
from wakeline.engine.stages import stages_of, step_of
from wakeline.engine.timeline import BEGINNING, with_clock

Runs = Mapping[str, Sequence[Run]]

# ORDER has a row's place in its piece in these bits, and the piece's number above them.
_ROW_BITS = 36


@dataclass
class Done:
    counts: Counts = field(default_factory=Counts)
    # By output, or by the input of a later stage.
    runs: dict[str, Run] = field(default_factory=dict)
    # Rows that are dealt out, by their name and the part that is to take them.
    dealt: dict[tuple[str, int], list[Run]] = field(default_factory=lambda: defaultdict(list))
    latest: int = BEGINNING


@dataclass(frozen=True)
class Dealer:
    """Reads a piece of a source, and deals its tracks out among the parts."""

    parts: int
    by_time: bool
    run_time: int
    folder: Path

    def deal(self, name: str, number: int, load: Callable[[], Table]) -> Done:
        with under("sources", name):
            table = load()
        done, outcome = Done(), Outcome()
        outcome.set_aside(name, table.rejects)
        done.counts.add_read(table)
        done.counts.add_outcome(outcome)
        order = (pl.int_range(pl.len()) + (number << _ROW_BITS)).alias(ORDER)
        rows = with_clock(table.rows, self.run_time, by_time=self.by_time).with_columns(order)
        with new_file(self.folder) as file:
            done.runs[REJECTED] = file.write(outcome.rejects, [])
            if rows.is_empty():
                return done
            done.latest, owners = int(rows[NOW].to_numpy().max()), np.full(rows.height, number)
            if TRACK in rows:
                owners = (digest_texts(rows[TRACK]) >> np.uint64(1)).astype(np.int64)
            for (part,), own in rows.group_by(pl.Series("_wl_part", owners % self.parts)):
                own = in_order(own.select(rows.columns), [NOW])
                done.dealt[name, part].append(file.write([own], [NOW]))
        return done


def run_part(recipe: Recipe, inputs: Runs, latest: int, parts: int) -> Done:
    """The first stage, on some of the tracks. Timers run to the `latest` time of all tracks."""
    stage, done = stages_of(recipe.graph())[0], Done()
    graph = stage.graph
    with ExitStack() as stack:
        sinks = {
            name: stack.enter_context(closing(_Sink(_clock_order(graph.schemas[origin], parts))))
            for name, origin in graph.outputs.items()
            if not stage.handed_on.get(name)
        } | {REJECTED: stack.enter_context(closing(_Sink([])))}
        run = stack.enter_context(closing(BatchRun(sinks, done.counts, recipe.run_time)))
        batches = in_turn(graph, {name: merged(runs) for name, runs in inputs.items()})
        numbered = (replace(arrivals, is_numbered=True) for arrivals in batches)
        run.flow(stage, chain(numbered, [Arrivals(latest, {})]))

        file = stack.enter_context(new_file(recipe.folder))
        for name, waiting in run.waiting.items():
            if isinstance(waiting, Sorter):
                for rows in waiting.drain():
                    sinks[name].write(rows)
                continue
            for rows in waiting.kept():
                for (part,), own in rows.group_by(_wl_part=pl.col(BUCKET) * parts // BUCKETS):
                    done.dealt[name, part].append(file.write([own.select(rows.columns)], [BUCKET]))
        done.runs = {name: file.write(sink.rows.drain(), sink.keys) for name, sink in sinks.items()}
    return done


def finish_groups(recipe: Recipe, name: str, kept: Sequence[Run], order: Sequence[str]) -> Run:
    operator = stages_of(recipe.graph())[0].handed_on[name]
    assert operator
    frames: Iterable[pl.DataFrame] = merged(kept)
    if not operator.by:
        rows = joined(frames)
        frames = [in_order(rows, [NOW, ORDER] if NOW in rows and ORDER in rows else [])]
    with under("steps", step_of(name)):
        return shared(finished(operator, frames, order), order, recipe.folder)


def run_later_stages(recipe: Recipe, given: Runs) -> Done:
    graph, done = recipe.graph(), Done()
    first, *later = stages_of(graph)
    with ExitStack() as stack:
        names = [*(graph.outputs.keys() - first.graph.outputs.keys()), REJECTED]
        sinks = {name: stack.enter_context(closing(_Sink([]))) for name in names}
        run = stack.enter_context(closing(BatchRun(sinks, done.counts, recipe.run_time)))
        run.follow(later, {name: merged(runs) for name, runs in given.items()})
        done.runs = {name: shared(sinks[name].rows.drain(), [], recipe.folder) for name in names}
    return done


def write_outputs(outputs: Mapping[str, tuple[Output, Schema]], runs: Runs) -> None:
    writers = {}
    with ExitStack() as on_failure:
        for name, (output, schema) in outputs.items():
            with blaming(name):
                writer = output.writer(schema)
            assert writer
            on_failure.callback(writer.discard)
            writers[name] = writer
            for rows in filter(len, merged(runs[name])):
                write(writers, {name: rows})
        publish(writers)
        on_failure.pop_all()


def _clock_order(schema: Schema, parts: int) -> list[str]:
    """What puts the rows of all parts in the order that one engine would give them."""
    return [name for name in (NOW, ORDER, TRACK) if name in schema.columns and parts > 1]


class _Sink(Writer):
    def __init__(self, keys: Sequence[str]) -> None:
        self.keys, self.rows = keys, Sorter(keys)

    def write(self, rows: pl.DataFrame) -> None:
        self.rows.add(rows)

    def close(self) -> None:
        self.rows.close()
