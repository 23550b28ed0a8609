"""Rows by position, where reading or replacing a few costs the same however many are kept."""

import logging
from collections.abc import Mapping
from itertools import takewhile

import numpy as np
import polars as pl

from wakeline.core.columns import is_hidden
from wakeline.core.frames import frame_of, nulls, rows_at, with_series
from wakeline.core.kernel import Indexes, Ints
from wakeline.core.spill import scratch_folder
from wakeline.engine.keyed.arrays import grown
from wakeline.engine.keyed.row_file import RowFile

log = logging.getLogger(__name__)

_NOTHING = 0
_LAST_NUMBER = 2**30
_ROWS_A_CHUNK = 32_768
_MOST_SMALL_CHUNKS = 12
# The log may be this much longer than the rows in use, and so many rows more.
_SLACK = 1.1
_SLACK_ROWS = 1024
# Enough rows are looked through, for each that is put, to keep up with the garbage.
_SWEPT_A_ROW = 12
# Rows that are seldom read go to a file once they take this much, and from then on at less.
_BYTES_BEFORE_FILING, _BYTES_WHILE_FILING = 2**25, 2**22


class RowStore:
    """A log of rows, and for each position the number of its row.

    Rows are added at the log's end. Its start is cut off, once the rows still in use have moved: to
    its end, or to a file.
    """

    def __init__(self, kinds: Mapping[str, pl.DataType], *, is_seldom_read: bool = False) -> None:
        self.kinds = kinds
        self.null_row = frame_of(nulls(name, kind, 1) for name, kind in kinds.items())
        # The null row, and then the log.
        self._rows = self.null_row.clone()
        # For each chunk of the log, the positions at which its rows were put.
        self._chunks: list[Indexes] = []
        self._start = self._end = 1
        self._in_use = 0
        self._where: Indexes = np.zeros(0, np.int32)
        self._may_file = is_seldom_read and RowFile.can_take(kinds)
        self._file: RowFile | None = None
        # About what the log takes, where rows may be filed.
        self._bytes = 0

    def resize(self, positions: int) -> None:
        if positions > len(self._where):
            self._where = grown(self._where, positions)
            if self._file:
                self._file.resize(positions)

    def get(self, positions: Ints | Indexes) -> pl.DataFrame:
        rows, at = self._rows, np.maximum(self._where[positions] - (self._start - 1), 0)
        if self._file and len(filed := np.flatnonzero(self._file.has(positions))):
            at[filed] = rows.height + np.arange(len(filed))
            rows = rows.vstack(self._file.get(positions[filed]))
        # Those that a commit asks for are in a row, since its step has just put them.
        if len(at) and at.tobytes() == np.arange(at[0], at[0] + len(at), dtype=at.dtype).tobytes():
            return rows.slice(int(at[0]), len(at))
        return rows_at(rows, at)

    def put(self, positions: Ints | Indexes, rows: pl.DataFrame) -> None:
        self.clear(positions)
        while self._may_file and self._is_too_large:
            self._file_start()
        self._in_use += len(positions)
        self._append(positions, rows)
        swept_until = min(self._start + _SWEPT_A_ROW * rows.height, self._end)
        allowed = _SLACK * self._in_use + _SLACK_ROWS
        while self._start < swept_until and self._end - self._start > allowed:
            self._append(*self._cut_start())
        self._join_small_chunks()
        if self._start > _LAST_NUMBER:
            self._renumber()

    def clear(self, positions: Ints | Indexes) -> None:
        self._in_use -= int(np.count_nonzero(self._where[positions]))
        self._where[positions] = _NOTHING
        if self._file:
            self._file.clear(positions)

    @property
    def _is_too_large(self) -> bool:
        is_filing = self._file and self._file.bytes_in_use > _BYTES_WHILE_FILING
        in_use = self._bytes * self._in_use / max(self._end - self._start, 1)
        return in_use > (_BYTES_WHILE_FILING if is_filing else _BYTES_BEFORE_FILING)

    def _append(self, positions: Ints | Indexes, rows: pl.DataFrame) -> None:
        if rows.height:
            self._where[positions] = np.arange(self._end, self._end + rows.height)
            self._end += rows.height
            self._rows.vstack(_as_chunk(rows), in_place=True)
            self._chunks.append(positions.astype(np.int32))
            if self._may_file:
                self._bytes += int(rows.estimated_size())

    def _cut_start(self) -> tuple[Indexes, pl.DataFrame]:
        """Returns its rows that are in use."""
        positions, start = self._chunks.pop(0), self._start
        self._bytes -= self._bytes * len(positions) // (self._end - start)
        self._start += len(positions)
        used = np.flatnonzero(self._where[positions] == np.arange(start, self._start))
        oldest = self._rows.slice(1, len(positions))
        self._rows = self.null_row.vstack(self._rows.slice(1 + len(positions)))
        if 0 < len(used) < len(positions):
            return positions[used], rows_at(oldest, used)
        return positions[used], oldest.head(len(used))

    def _file_start(self) -> None:
        if not self._file:
            self._file = RowFile(self.kinds)
            self._file.resize(len(self._where))
        positions, rows = self._cut_start()
        if not len(positions):
            return
        try:
            self._file.put(positions, rows)
        except OSError as error:
            log.warning("Tracks' rows stay in memory, and not in %s: %s.", scratch_folder(), error)
            self._may_file = False
            self._append(positions, rows)
        else:
            self._where[positions] = _NOTHING
            self._in_use -= len(positions)

    def _join_small_chunks(self) -> None:
        small = list(takewhile(lambda chunk: len(chunk) < _ROWS_A_CHUNK, reversed(self._chunks)))
        if len(small) > _MOST_SMALL_CHUNKS:
            self._chunks[-len(small) :] = [np.concatenate(small[::-1])]
            first = self._rows.height - len(self._chunks[-1])
            self._rows = self._rows.head(first).vstack(_as_chunk(self._rows.slice(first)))

    def _renumber(self) -> None:
        np.maximum(self._where - (self._start - 1), _NOTHING, out=self._where)
        self._start, self._end = 1, self._end - self._start + 1


def _as_chunk(rows: pl.DataFrame) -> pl.DataFrame:
    """Hidden columns mostly repeat another. In a chunk that will last, they share its memory."""
    rows = rows.rechunk()
    if rows.height < _ROWS_A_CHUNK:
        return rows
    originals, shared = list[pl.Series](), []
    for column in sorted(rows.get_columns(), key=lambda each: is_hidden(each.name)):
        alike = originals if is_hidden(column.name) else ()
        same = (e for e in alike if e.dtype == column.dtype and e[-1] == column[-1])
        if (original := next(filter(column.equals, same), None)) is not None:
            shared.append(original.alias(column.name))
        elif column.dtype in (pl.String, pl.Float64, pl.Int64, pl.Datetime):
            originals.append(column.to_physical())
    return with_series(rows, *shared)
