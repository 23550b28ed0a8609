"""The last few rows of each track."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from wakeline.core.frames import WORTH_THREADS, has_value, only, rows_at
from wakeline.core.kernel import Codes, Flags, Indexes, Ints, frozen, kernel
from wakeline.engine.keyed.arrays import grown
from wakeline.engine.keyed.clock import EventPlan
from wakeline.engine.keyed.row_store import RowStore
from wakeline.plugin.track_events import FIRST, LATE, NEXT, is_in_order

_NULL_ROW = 0


@dataclass(frozen=True)
class Past:
    """What came before each event of one batch."""

    # A row of nulls, the kept rows of the batch's tracks, and then the batch.
    table: pl.DataFrame
    batch_start: int
    # By event, its track's previous row in the table.
    previous: Indexes
    # By row of the table, the one before it.
    chain: Indexes

    def earlier(self, back: int) -> pl.DataFrame:
        at = self.previous
        for _ in range(back - 1):
            at = self.chain[at]
        return rows_at(self.table, at)


class RowHistory:
    """The last `depth` rows of each track that have a value in `needed`, if it names a column.

    `for_rows` is as in `Recall`.
    """

    def __init__(self, store: RowStore, depth: int, *, needed: str | None, for_rows: bool) -> None:
        self.store = store
        self.depth = depth
        self._needed, self._for_rows = needed, for_rows
        self._newest: Indexes = np.zeros(0, np.int32)

    def resize(self, slots: int) -> None:
        self.store.resize(slots * self.depth)
        self._newest = grown(self._newest[:0], slots)

    def positions(self, slots: Indexes, back: int | None = None) -> Ints:
        """Where the store has each track's row `back` rows ago, or all its rows, newest first."""
        if self.depth == 1:
            return slots.astype(np.int64)
        first = slots.astype(np.int64) * self.depth
        if back is not None:
            return first + back - 1
        return (first[:, None] + np.arange(self.depth)).ravel()

    def advance(
        self, rows: pl.DataFrame, events: EventPlan, touched: Indexes, repeated: Indexes
    ) -> Past:
        """Take in a batch. Of its `touched` tracks, only the `repeated` have timers or retests."""
        asked = touched if self._for_rows else repeated
        positions = self.positions(asked)
        before = self.store.null_row.vstack(self.store.get(positions))
        table = before.vstack(only(rows, self.store.kinds))
        if table.height >= WORTH_THREADS:
            # Rows are then gathered much sooner.
            table = table.rechunk()
        batch_start = 1 + len(positions)

        chain = np.zeros(table.height, np.int32)
        kept = np.arange(1, batch_start, dtype=np.int32).reshape(-1, self.depth)
        chain[kept[:, :-1]] = kept[:, 1:]
        self._newest[touched] = _NULL_ROW
        self._newest[asked] = kept[:, 0]
        counts = has_value(rows[self._needed]) if self._needed else np.ones(len(rows), bool)
        previous = _link(
            events.kind,
            events.slot,
            events.source,
            frozen(counts),
            batch_start,
            self._newest,
            chain,
        )

        if rows.height:
            if not self._for_rows:
                if self._needed:
                    self.forget(np.unique(events.slot[events.kind == FIRST]))
                touched = touched[self._newest[touched] >= batch_start]
            kept = np.empty((len(touched), self.depth), np.int32)
            kept[:, 0] = self._newest[touched]
            for back in range(1, self.depth):
                kept[:, back] = chain[kept[:, back - 1]]
            self.store.put(self.positions(touched), rows_at(table, kept.ravel()))
        return Past(table, batch_start, previous, chain)

    def can_replace(self, rows: pl.DataFrame) -> bool:
        """Given that the rows are in order, and the only events."""
        return not (self._for_rows or (self._needed and rows[self._needed].has_nulls()))

    def replace(self, rows: pl.DataFrame, slots: Indexes, touched: Indexes) -> None:
        """A quicker `advance`, for a history of one in which every row counts."""
        self._newest[slots] = np.arange(len(slots), dtype=np.int32)
        latest = rows_at(only(rows, self.store.kinds), self._newest[touched])
        self.store.put(self.positions(touched), latest)

    def forget(self, slots: Indexes) -> None:
        self.store.clear(self.positions(slots))


class Fallback(RowHistory):
    """The last row with a value in `needed`, for tracks whose latest row has none.

    Of any other it has no row, or one that is out of date. It takes a batch before `latest` does.
    """

    _needed: str

    def __init__(self, store: RowStore, needed: str, latest: RowHistory) -> None:
        super().__init__(store, 1, needed=needed, for_rows=False)
        self._latest = latest

    def advance(
        self, rows: pl.DataFrame, events: EventPlan, touched: Indexes, repeated: Indexes
    ) -> Past:
        is_row = events.kind <= NEXT
        lacks = ~has_value(rows[self._needed])[events.source[is_row]]
        if len(lacking := np.unique(events.slot[is_row][lacks])):
            self.store.put(lacking, self.or_latest(lacking, self._latest.store.get(lacking)))
        past = super().advance(rows, events, touched, repeated)
        has_moved = self._newest[touched] >= past.batch_start
        self.forget(touched[has_moved & ~np.isin(touched, lacking)])
        return past

    def replace(self, rows: pl.DataFrame, slots: Indexes, touched: Indexes) -> None:
        pass

    def or_latest(self, slots: Indexes, latest: pl.DataFrame) -> pl.DataFrame:
        """Each track's last row with a value, given its latest."""
        latest = only(latest, self.store.kinds)
        if not latest[self._needed].has_nulls():
            return latest
        own = np.flatnonzero(~has_value(latest[self._needed]))
        at = np.arange(len(slots))
        at[own] = len(slots) + np.arange(len(own))
        return rows_at(latest.vstack(self.store.get(slots[own])), at)

    def forget_copies(self, slots: Indexes, latest: pl.DataFrame) -> None:
        self.forget(slots[has_value(latest[self._needed])])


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
    for event in range(len(kinds)):
        kind, slot = kinds[event], slots[event]
        if kind == FIRST:
            newest[slot] = _NULL_ROW
        previous[event] = _NULL_ROW if kind == LATE else newest[slot]
        if is_in_order(kind) and counts[sources[event]]:
            chain[batch_start + sources[event]] = newest[slot]
            newest[slot] = batch_start + sources[event]
    return previous
