"""Puts the results of several shards in the order in which one runner would have given them.

Steps below may depend on that order, as a count of visits does. Every operator hands on ORDER, so
for the while that is each row's place in the batch.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from wakeline.core.columns import NOW, ORDER, TRACK
from wakeline.core.frames import frame_of, rows_at, series_of, with_series
from wakeline.core.kernel import Ints, ints
from wakeline.core.units import NEVER
from wakeline.engine.broadcast import changes_before, in_turn


class Numbering:
    def __init__(self, rows: pl.DataFrame, changes: Sequence[pl.DataFrame]) -> None:
        """Numbers a batch's rows, and the changes of broadcast state between them."""
        own, theirs = np.arange(rows.height), [np.empty(len(each), np.int64) for each in changes]
        if changes:
            every = in_turn(changes)
            before, turns = changes_before(rows, every), np.arange(every.height)
            own += before
            turns += np.searchsorted(before, turns, "right")
            for number, numbers in enumerate(theirs):
                is_its = ints(every["runner"]) == number
                numbers[ints(every["change"])[is_its]] = turns[is_its]

        size = rows.height + sum(map(len, changes))
        self._orders, self._nows = np.empty((2, size), np.int64)
        self._is_row = np.zeros(size, np.bool_)
        self._is_row[own] = True
        numbered = []
        for frame, numbers in zip((rows, *changes), (own, *theirs), strict=True):
            self._orders[numbers], self._nows[numbers] = ints(frame[ORDER]), ints(frame[NOW])
            numbered.append(with_series(frame, series_of(ORDER, numbers)))
        self.rows, *self.changes = numbered

    def orders(self, numbers: pl.Series) -> pl.Series:
        """The ORDER that each stands for. That of a timer, or of an edit, stands for itself."""
        orders = ints(numbers).copy()
        is_numbered = (orders >= 0) & (orders != NEVER)
        orders[is_numbered] = self._orders[orders[is_numbered]]
        return series_of(ORDER, orders)

    def restored(self, rows: pl.DataFrame) -> pl.DataFrame:
        return with_series(rows, self.orders(rows[ORDER]))

    def merged(self, results: Sequence[pl.DataFrame]) -> pl.DataFrame:
        """Of shards that have some. Each one's keep their order, and so do each track's."""
        if len(results) == 1:
            return self.restored(results[0])
        rows = pl.concat(results, rechunk=True)
        ranks = np.split(self._ranks(rows), np.cumsum([*map(len, results[:-1])]))
        rising = np.concatenate([np.maximum.accumulate(each) for each in ranks])
        return self.restored(rows_at(rows, np.argsort(rising, kind="stable")))

    def _ranks(self, results: pl.DataFrame) -> Ints:
        numbers = ints(results[ORDER])
        is_timer = numbers == NEVER
        if not is_timer.any() and numbers.min() >= 0 and self._is_row[numbers].all():
            return numbers
        # A timer's row follows all that had come when it fired. Those of one instant go by their
        # track, and so do the results of a retest.
        after = np.searchsorted(np.maximum.accumulate(self._nows), ints(results[NOW]), "right")
        places = series_of(ORDER, 2 * np.where(is_timer, after, numbers) - is_timer)
        keys = frame_of([places, results[NOW], results[TRACK]]).with_row_index()
        order = ints(keys.sort(ORDER, NOW, TRACK, maintain_order=True)["index"])
        ranks = np.empty(len(order), np.int64)
        ranks[order] = np.arange(len(order))
        return ranks
