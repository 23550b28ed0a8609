"""The last few rows of each track."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from wakeline.core.columns import X
from wakeline.core.frames import has_value, only, rows_at
from wakeline.core.kernel import Codes, Flags, Indexes, Ints, frozen, kernel
from wakeline.core.moments import FIRST, LATE, is_in_order
from wakeline.engine.tracks.clock import Schedule
from wakeline.engine.tracks.row_store import RowStore

_NULL_ROW = 0


@dataclass(frozen=True)
class Past:
    """What came before each moment of one batch."""

    # A row of nulls, the kept rows of the batch's tracks, and then the batch.
    table: pl.DataFrame
    batch_start: int
    # By moment, its track's previous row in the table.
    previous: Indexes
    # By row of the table, the one before it.
    chain: Indexes

    def earlier(self, back: int) -> pl.DataFrame:
        at = self.previous
        for _ in range(back - 1):
            at = self.chain[at]
        return rows_at(self.table, at)


class History:
    def __init__(
        self, kinds: Mapping[str, pl.DataType], depth: int, *, positioned: bool, for_rows: bool
    ) -> None:
        self.store = RowStore(kinds)
        self.depth = depth
        self._positioned, self._for_rows = positioned, for_rows
        self._newest: Indexes = np.zeros(0, np.int32)

    def resize(self, slots: int) -> None:
        self.store.resize(slots * self.depth)
        self._newest = np.zeros(slots, np.int32)

    def positions(self, slots: Indexes, back: int | None = None) -> Ints:
        """Where the store has each track's row `back` rows ago, or all its rows, newest first."""
        first = slots.astype(np.int64) * self.depth
        if back is not None:
            return first + back - 1
        return (first[:, None] + np.arange(self.depth)).ravel()

    def advance(self, rows: pl.DataFrame, moments: Schedule, touched: Indexes) -> Past:
        """Take in a batch, whose tracks are `touched`."""
        positions = self.positions(touched)
        before = self.store.null_row.vstack(self.store.get(positions))
        table = before.vstack(only(rows, self.store.kinds))
        batch_start = 1 + len(positions)

        chain = np.zeros(table.height, np.int32)
        kept = np.arange(1, batch_start, dtype=np.int32).reshape(-1, self.depth)
        chain[kept[:, :-1]] = kept[:, 1:]
        self._newest[touched] = kept[:, 0]
        counts = has_value(rows[X]) if self._positioned else np.ones(len(rows), bool)
        previous = _link(
            moments.kind,
            moments.slot,
            moments.source,
            frozen(counts),
            batch_start,
            self._newest,
            chain,
        )

        if rows.height:
            kept[:, 0] = self._newest[touched]
            for back in range(1, self.depth):
                kept[:, back] = chain[kept[:, back - 1]]
            self.store.put(positions, rows_at(table, kept.ravel()))
        return Past(table, batch_start, previous, chain)

    def can_replace(self, rows: pl.DataFrame) -> bool:
        """Given that the rows are in order, and the only moments."""
        return not (self._for_rows or (self._positioned and rows[X].has_nulls()))

    def replace(self, rows: pl.DataFrame, slots: Indexes, touched: Indexes) -> None:
        """A quicker `advance`, for a history of one in which every row counts."""
        self._newest[slots] = np.arange(len(slots), dtype=np.int32)
        latest = rows_at(only(rows, self.store.kinds), self._newest[touched])
        self.store.put(self.positions(touched), latest)

    def forget(self, slots: Indexes) -> None:
        self.store.clear(self.positions(slots))


@kernel
def _link(
    kinds: Codes,
    slots: Indexes,
    sources: Indexes,
    counts: Flags,
    batch_start: int,
    newest: Indexes,
    chain: Indexes,
) -> Indexes:
    previous = np.empty(len(kinds), np.int32)
    for moment in range(len(kinds)):
        kind, slot = kinds[moment], slots[moment]
        if kind == FIRST:
            newest[slot] = _NULL_ROW
        previous[moment] = _NULL_ROW if kind == LATE else newest[slot]
        if is_in_order(kind) and counts[sources[moment]]:
            chain[batch_start + sources[moment]] = newest[slot]
            newest[slot] = batch_start + sources[moment]
    return previous
