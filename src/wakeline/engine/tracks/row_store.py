"""Rows by position, where reading or replacing a few costs the same however many are kept."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wakeline.core.frames import rows_at
from wakeline.core.kernel import Indexes, Ints

_NOTHING = -1
_ROWS_A_CHUNK = 32_768
_MOST_SMALL_CHUNKS = 12
# The log may be this much longer than the rows in use, and so many rows more.
_SLACK = 1.1
_SLACK_ROWS = 1024
# Enough rows are looked through, for each that is put, to keep up with the garbage.
_SWEPT_A_ROW = 12


def grown(array: NDArray[Any], size: int, fill: object = 0) -> NDArray[Any]:
    """A longer copy of an array of per-slot state."""
    longer = np.zeros((size, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    if fill != 0:
        longer[len(array) :] = fill
    return longer


class RowStore:
    """A log of rows, and for each position the number of its row.

    Rows are added at the log's end. Its start is cut off, once the rows still in use have moved.
    """

    def __init__(self, kinds: Mapping[str, pl.DataType]) -> None:
        self.kinds = kinds
        self.null_row = pl.DataFrame(schema=dict(kinds)).clear(1)
        # The null row, and then the log.
        self._rows = self.null_row
        # For each chunk of the log, the positions at which its rows were put.
        self._chunks: list[Indexes] = []
        self._start = self._end = self._in_use = 0
        self._where: Ints = np.zeros(0, np.int64)

    def resize(self, positions: int) -> None:
        self._where = grown(self._where, positions, _NOTHING)

    def get(self, positions: Ints | Indexes) -> pl.DataFrame:
        return rows_at(self._rows, np.maximum(self._where[positions] - self._start + 1, 0))

    def put(self, positions: Ints | Indexes, rows: pl.DataFrame) -> None:
        self._in_use += int(np.count_nonzero(self._where[positions] == _NOTHING))
        self._append(positions, rows)
        swept_until = min(self._start + _SWEPT_A_ROW * rows.height, self._end)
        allowed = _SLACK * self._in_use + _SLACK_ROWS
        while self._start < swept_until and self._end - self._start > allowed:
            self._cut_start()
        self._join_small_chunks()

    def clear(self, positions: Ints | Indexes) -> None:
        self._in_use -= int(np.count_nonzero(self._where[positions] != _NOTHING))
        self._where[positions] = _NOTHING

    def _append(self, positions: Ints | Indexes, rows: pl.DataFrame) -> None:
        if rows.height:
            self._where[positions] = np.arange(self._end, self._end + rows.height)
            self._end += rows.height
            self._rows = self._rows.vstack(rows.rechunk())
            self._chunks.append(positions.astype(np.int32))

    def _cut_start(self) -> None:
        positions, start = self._chunks.pop(0), self._start
        self._start += len(positions)
        used = np.flatnonzero(self._where[positions] == np.arange(start, self._start))
        oldest = self._rows.slice(1, len(positions))
        self._rows = self.null_row.vstack(self._rows.slice(1 + len(positions)))
        if len(used):
            self._append(positions[used], rows_at(oldest, used))

    def _join_small_chunks(self) -> None:
        small = list(takewhile(lambda chunk: len(chunk) < _ROWS_A_CHUNK, reversed(self._chunks)))
        if len(small) > _MOST_SMALL_CHUNKS:
            self._chunks[-len(small) :] = [np.concatenate(small[::-1])]
            first = self._rows.height - len(self._chunks[-1])
            self._rows = self._rows.head(first).vstack(self._rows.slice(first).rechunk())
