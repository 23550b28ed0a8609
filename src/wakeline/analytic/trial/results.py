"""An output's results in a trial, and how two versions' differ.

Those that are compared wait on disk. They pair off in three rounds: those that are equal; those of
the same track, time, event and fence; and those that are the same event of one visit, incident or
gap. The rest are not shared.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import polars as pl

from wakeline.analytic.sinks import standing
from wakeline.core.columns import CHANGED, NOW, POSITION, RETRACTED, REVISION, TIME, TRACK
from wakeline.core.frames import frame_of
from wakeline.core.schema import Schema, common_type, conform
from wakeline.engine.graph import Graph
from wakeline.engine.sinks.spool import Spool
from wakeline.engine.sorting import Sorter
from wakeline.plugin.alerting import AlertingOutput
from wakeline.plugin.events import ENDS, EPISODE, HAPPENED
from wakeline.plugin.operators import GatherOperator, RowOperator, TrackOperator
from wakeline.plugin.output import BARE_END, Output, last_of_each_result

# Int64, on the results that are shown: an event's own time, or else its row's.
WHEN = HAPPENED

_NUMBER, _IS_NEW, _TURN, _EARLIER = "number", "is new", "turn", "earlier number"
_ROUNDS = "equal", "same time", "same episode"
_KEYS = pl.Schema(
    {_NUMBER: pl.Int64(), _IS_NEW: pl.Boolean(), WHEN: pl.Int64()}
    | dict.fromkeys(_ROUNDS, pl.Int64())
)
# A trial holds a few frames of about this many results.
_ROWS_A_FRAME = 100_000


@dataclass(frozen=True)
class Some:
    """The latest of some results, in time order."""

    rows: pl.DataFrame
    schema: Schema
    # The columns that tell apart the results of one row or timer.
    distinct_by: Sequence[str]
    # The fields that the steps above have tested.
    tested: Sequence[str]
    total: int = 0

    @classmethod
    def none(cls, schema: Schema, distinct_by: Sequence[str], tested: Sequence[str]) -> Self:
        return cls(schema.with_columns({WHEN: pl.Int64()}).empty(), schema, distinct_by, tested)


@dataclass(frozen=True)
class Differences:
    removed: Some
    added: Some
    changed: Some
    # Row by row, what the changed ones were.
    were: Some
    same: int


class Results:
    """It counts them and has the `most` latest, unless it is told to keep them all."""

    def __init__(self, output: Output, none: Some, most: int, folder: Path) -> None:
        self.output, self.none, self._most, self._folder = output, none, most, folder
        self._latest, self._count = none.rows, 0
        self._spool: Spool | None = None
        if isinstance(output, AlertingOutput):
            # A correction may change which row opens an alert.
            self.keep_all()

    @property
    def noun(self) -> str:
        """What a user calls one."""
        if self.output.messages_people or isinstance(self.output, AlertingOutput):
            return "alert"
        return "event" if HAPPENED in self.none.schema.columns else "row"

    def keep_all(self) -> None:
        self._spool = self._spool or Spool(self._folder)

    def add(self, rows: pl.DataFrame) -> None:
        rows = self.output.admitted(rows)
        if self._spool:
            self._spool.write(rows)
        else:
            self._note(rows)

    def close(self) -> None:
        if self._spool:
            self._spool.discard()

    def frames(self) -> Iterator[pl.DataFrame]:
        """All that stand, each with WHEN. They come in the same order each time."""
        assert self._spool
        frames = _joined(standing(self._spool, self.output))
        if isinstance(self.output, AlertingOutput) and self.output.rule.episodic:
            frames = _opening_alerts(frames, ends_are_news=self.output.rule.ends_are_news)
        return (conform(_dated(rows), self.none.rows.schema) for rows in frames)

    def latest(self) -> Some:
        """Once, at the end."""
        for rows in self.frames() if self._spool else ():
            self._note(rows)
        return replace(self.none, rows=self._latest, total=self._count)

    def numbered(self, numbers: pl.Series, total: int) -> Some:
        """Those at these places, in this order."""
        wanted, start = numbers.sort(), 0
        found = [self.none.rows]
        for rows in self.frames() if len(wanted) else ():
            places = wanted.filter(wanted.is_between(start, start + rows.height, "left")) - start
            found.append(rows[places].rechunk())
            start += rows.height
        return replace(self.none, rows=pl.concat(found)[wanted.search_sorted(numbers)], total=total)

    def _note(self, rows: pl.DataFrame) -> None:
        self._count += rows.height
        if REVISION in rows:
            self._count -= int((rows[REVISION] == CHANGED).sum())
            self._count -= 2 * int((rows[REVISION] == RETRACTED).sum())
        if self._most:
            rows = pl.concat([self._latest, _dated(rows)], how="diagonal_relaxed")
            if REVISION in rows:
                rows = last_of_each_result(rows).remove(pl.col(REVISION).eq_missing(RETRACTED))
            places = rows.select(pl.arg_sort_by(WHEN, maintain_order=True).tail(self._most))
            self._latest = rows[places.to_series()].drop(REVISION, strict=False)


def _dated(rows: pl.DataFrame) -> pl.DataFrame:
    times = (pl.col(name) for name in (HAPPENED, TIME, NOW) if name in rows)
    return rows.with_columns(pl.coalesce(*times, pl.lit(0, pl.Int64)).alias(WHEN))


def distinct_by(graph: Graph, output: str) -> list[str]:
    above, names = {graph.outputs[output]}, list[str]()
    for node in reversed(graph.nodes):
        if node.point in above:
            above.update(node.inputs)
            if isinstance(node.operator, RowOperator | TrackOperator):
                names += node.operator.distinct_by
            elif isinstance(node.operator, GatherOperator):
                names += node.operator.by
    return names


def compare(old: Results, new: Results, most: int, go_on: Callable[[], None]) -> Differences:
    """Of each kind of difference, the `most` latest are kept. `go_on` is called now and then."""
    keys: Iterator[pl.DataFrame] = _keys_of(old, new)
    changed, removed, added, same = _Tally(most), _Tally(most), _Tally(most), _Tally(0)
    with ExitStack() as stack:
        for key, tally in zip(_ROUNDS, (same, changed, changed), strict=True):
            sorter = stack.enter_context(closing(Sorter([key])))
            for rows in keys:
                go_on()
                sorter.add(rows)
            keys = _unpaired(sorter.drain(), key, tally)
        for rows in keys:
            go_on()
            removed.add(rows.remove(_IS_NEW))
            added.add(rows.filter(_IS_NEW))
    return Differences(
        old.numbered(removed.column(_NUMBER), removed.total),
        new.numbered(added.column(_NUMBER), added.total),
        new.numbered(changed.column(_NUMBER), changed.total),
        old.numbered(changed.column(_EARLIER), changed.total),
        same.total,
    )


def shared_columns(old: Schema, new: Schema) -> dict[str, pl.DataType]:
    """Those that are compared, each in a type that holds the values of both."""
    names = (n for n in (*new.fields, TRACK, *POSITION) if n in old.columns and n in new.columns)
    kinds = {name: common_type([old.columns[name], new.columns[name]]) for name in names}
    return {name: kind for name, kind in kinds.items() if kind is not None}


class _Tally:
    def __init__(self, most: int) -> None:
        self.total, self._most = 0, most
        self._kept = pl.DataFrame(schema=dict.fromkeys((WHEN, _NUMBER, _EARLIER), pl.Int64))

    def add(self, rows: pl.DataFrame) -> None:
        self.total += rows.height
        if self._most:
            rows = pl.concat([self._kept, conform(rows, self._kept.schema)])
            self._kept = rows.top_k(self._most, by=[WHEN, _NUMBER])

    def column(self, name: str) -> pl.Series:
        return self._kept.sort(WHEN, _NUMBER)[name]


def _keys_of(old: Results, new: Results) -> Iterator[pl.DataFrame]:
    """For each result, a digest of what must agree in each round."""
    kinds = shared_columns(old.none.schema, new.none.schema)
    distinct = dict.fromkeys((TRACK, *old.none.distinct_by, *new.none.distinct_by))
    telling = [name for name in distinct if name in kinds]
    for results in (old, new):
        start = 0
        for rows in results.frames():
            values = frame_of([rows[WHEN], *conform(rows, kinds)])
            same_time = same_episode = _digests(values[WHEN, *telling])
            if EPISODE in rows:
                # An alert is the same, whichever event opens it.
                names = () if isinstance(results.output, AlertingOutput) else telling
                episodes = _digests(frame_of([rows[EPISODE], *(values[n] for n in names)]))
                same_episode = episodes.zip_with(rows[EPISODE].is_not_null(), same_time)
            numbers = pl.int_range(start, start + rows.height, eager=True)
            side = pl.repeat(results is new, rows.height, eager=True)
            columns = (numbers, side, rows[WHEN], _digests(values), same_time, same_episode)
            yield frame_of(each.alias(name) for name, each in zip(_KEYS, columns, strict=True))
            start += rows.height


def _digests(values: pl.DataFrame) -> pl.Series:
    # Half the range, so that a sort can take their differences.
    return (values.hash_rows() // 2).cast(pl.Int64)


def _unpaired(frames: Iterable[pl.DataFrame], key: str, paired: _Tally) -> Iterator[pl.DataFrame]:
    """Of frames in the order of a key. Results that share it pair off in time order."""
    for group in _whole_groups(frames, key):
        rows = group.sort(key, _IS_NEW, WHEN, _NUMBER)
        place, begins = pl.int_range(pl.len()), pl.col(key, _IS_NEW)
        is_first = pl.any_horizontal(begins.ne_missing(begins.shift()))
        rows = rows.with_columns(
            (place - pl.when(is_first).then(place).forward_fill()).alias(_TURN)
        )
        old, new = rows.remove(_IS_NEW), rows.filter(_IS_NEW)
        pairs = new.join(old.select(key, _TURN, pl.col(_NUMBER).alias(_EARLIER)), [key, _TURN])
        paired.add(pairs)
        if 2 * pairs.height < rows.height:
            yield rows.join(pairs[key, _TURN], [key, _TURN], "anti").drop(_TURN)


def _whole_groups(frames: Iterable[pl.DataFrame], key: str) -> Iterator[pl.DataFrame]:
    rest = pl.DataFrame(schema=_KEYS)
    for frame in frames:
        for part in frame.iter_slices(4 * _ROWS_A_FRAME):
            rows = pl.concat([rest, part])
            end = rows[key].search_sorted(rows[key][-1])
            yield rows.head(end)
            rest = rows.slice(end)
    yield rest


def _opening_alerts(
    frames: Iterable[pl.DataFrame], *, ends_are_news: bool
) -> Iterator[pl.DataFrame]:
    """One visit, incident or gap is one alert, which its first row stands for."""
    episode, under_way = pl.col(EPISODE), pl.Series(EPISODE, dtype=pl.String)
    for rows in frames:
        may_open = episode.is_null() | ~pl.col(ENDS) | ends_are_news
        if BARE_END in rows:
            may_open &= pl.col(BARE_END).is_null()
        is_first = episode.is_first_distinct() & ~episode.is_in(under_way.implode())
        opening = rows.filter(may_open).filter(episode.is_null() | is_first)
        under_way = pl.concat([under_way, opening[EPISODE].drop_nulls()])
        under_way = under_way.filter(~under_way.is_in(rows.filter(ENDS)[EPISODE].implode()))
        yield opening


def _joined(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Small frames are put together, since a query costs more than their rows do."""
    waiting, count = [], 0
    for rows in filter(len, frames):
        waiting.append(rows)
        if (count := count + rows.height) >= _ROWS_A_FRAME:
            yield pl.concat(waiting, how="diagonal_relaxed")
            waiting, count = [], 0
    if waiting:
        yield pl.concat(waiting, how="diagonal_relaxed")
