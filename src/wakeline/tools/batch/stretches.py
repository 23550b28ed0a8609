"""Tracks in order, and the rows that each stand for a stretch of one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from wakeline.core.columns import HIDDEN, TIME, TRACK, X, Y
from wakeline.core.kernel import Flags, Ints, frozen, ints
from wakeline.core.schema import Schema
from wakeline.tools.batch.new_rows import (
    SPAN_AND_DURATION,
    NewRows,
    picked,
    span_and_duration,
    track_columns,
    types_of,
)
from wakeline.tools.parts.statistics import Statistics, Summary, merged

_NUMBER = f"{HIDDEN}number"


class Stretches(NamedTuple):
    """Each runs from a row until just before another."""

    start: Ints
    end: Ints

    def members(self) -> tuple[Ints, Ints]:
        """The rows that are in any stretch, and the number of the stretch of each."""
        sizes = self.end - self.start
        skipped = self.start - (np.cumsum(sizes) - sizes)
        number = np.arange(len(sizes)).repeat(sizes)
        return np.arange(len(number)) + skipped[number], number


def by_track(rows: pl.DataFrame) -> tuple[pl.DataFrame, Flags]:
    """The rows track by track in time order, with ties as they came, and which begin a track."""
    numbered = rows.select(TRACK).with_row_index(_NUMBER)
    members = numbered.group_by(TRACK).agg(_NUMBER)[_NUMBER]
    order, sizes = members.explode(), ints(members.list.len())
    begins = np.zeros(rows.height, np.bool_)
    begins[np.cumsum(sizes) - sizes] = True
    times = ints(rows[TIME].gather(order))
    if ((times[1:] < times[:-1]) & ~begins[1:]).any():
        keys = pl.DataFrame({"track": np.cumsum(begins), "time": times, "row": order})
        order = keys.sort("track", "time", "row")["row"]
    return rows.gather(order), frozen(begins)


def placed_by_track(rows: pl.DataFrame) -> tuple[pl.DataFrame, Ints, Flags]:
    """The rows in order, those that have a position, and which of those begin a track."""
    rows, begins = by_track(rows)
    placed = np.flatnonzero(rows[X].is_not_null().to_numpy())
    if len(placed) < rows.height:
        begins = np.diff(np.cumsum(begins)[placed], prepend=0) > 0
    return rows, placed, begins


def after_gap(times: Ints, longest: int | None) -> Flags:
    """Which rows come more than `longest` after the one before."""
    if longest is None:
        return np.zeros(len(times), np.bool_)
    return np.diff(times, prepend=times[:1]) > longest


class StretchRows:
    def __init__(
        self,
        own: Schema,
        keep: Sequence[str],
        summarize: Statistics,
        added: Mapping[str, pl.DataType],
        geometry: Mapping[str, pl.DataType],
        prefix: str,
    ) -> None:
        self._carried = track_columns(own) | types_of(own, keep, "keep")
        self._summary, self._summarized = Summary(summarize, own), list(summarize)
        kinds = {**SPAN_AND_DURATION, **added, "count": pl.Int64(), **self._summary.kinds}
        self._new_rows = NewRows(own, {**self._carried, **geometry}, kinds, prefix)
        self.schema = self._new_rows.schema
        # All that `make` and the search for stretches need of a row.
        self.columns = [*self._carried, *summarize, TIME, X, Y]

    def make(
        self,
        rows: pl.DataFrame,
        stretches: Stretches,
        added: Mapping[str, pl.Series],
        geometry: pl.DataFrame,
        last: Ints,
    ) -> pl.DataFrame:
        """`last` is the row at which each stretch's time ends."""
        times = ints(rows[TIME])
        values = {
            **span_and_duration(times[stretches.start], times[last]),
            **added,
            "count": pl.Series(stretches.end - stretches.start),
        }
        if self._summarized:
            members, number = stretches.members()
            partials = self._summary.partials(picked(rows, self._summarized).gather(members))
            groups = merged(pl.DataFrame({_NUMBER: number, **partials}), [_NUMBER])
            values |= self._summary.results(groups.sort(_NUMBER))
        carried = picked(rows, self._carried).gather(stretches.start)
        return self._new_rows.make(carried.hstack(geometry), values)
