"""Rows by position that are seldom read, in scratch files.

The system keeps the files in memory that nothing else needs, and otherwise reads from disk. They
have no names, so they go with the process. Nothing is restored from them.
"""

import os
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from typing import IO

import numpy as np
import polars as pl
import pyarrow as pa
from numba import types

from wakeline.core.errors import RunError
from wakeline.core.kernel import Bytes, Flags, Indexes, Ints, frozen, kernel
from wakeline.core.spill import scratch_folder
from wakeline.engine.keyed.arrays import grown

# A file is full at this size, or at this share of all that is in use.
_BYTES_A_FILE, _SHARE_A_FILE = 2**24, 1 / 8
# The files may be this much larger than the rows in use.
_SLACK = 2
# Enough rows are moved, for each that is put, to keep up with the garbage.
_MOVED_A_ROW = 2
# Polars' encoding of a row is made for comparing, so it would turn -0.0 into 0.0.
_BITS: Mapping[type[pl.DataType], pl.DataType] = {pl.Float64: pl.UInt64(), pl.Float32: pl.UInt32()}
_AS_THEY_ARE = (pl.String, pl.Binary, pl.Boolean, pl.Null, pl.Decimal)

_pread = types.ExternalFunction(
    "pread", types.intp(types.intc, types.uintp, types.uintp, types.int64)
)


class RowFile:
    """A log of encoded rows, in several files. The oldest goes once its rows in use have moved."""

    def __init__(self, kinds: Mapping[str, pl.DataType]) -> None:
        self._codec = _Codec(kinds)
        self._files: list[IO[bytes]] = []
        weakref.finalize(self, _close, self._files)
        # Where in the log each file begins, and then where the last one ends.
        self._bounds = [0]
        # By position. One with no row has no length.
        self._starts: Ints = np.zeros(0, np.int64)
        self._lengths: Indexes = np.zeros(0, np.int32)
        self.bytes_in_use = 0

    @staticmethod
    def can_take(kinds: Mapping[str, pl.DataType]) -> bool:
        return hasattr(os, "pread") and all(
            each.is_integer() or each.is_temporal() or isinstance(each, (*_BITS, *_AS_THEY_ARE))
            for each in kinds.values()
        )

    def resize(self, positions: int) -> None:
        self._starts, self._lengths = (grown(e, positions) for e in (self._starts, self._lengths))

    def has(self, positions: Ints | Indexes) -> Flags:
        return self._lengths[positions] > 0

    def get(self, positions: Ints | Indexes) -> pl.DataFrame:
        return self._codec.decode(*self._read(positions))

    def put(self, positions: Ints | Indexes, rows: pl.DataFrame) -> None:
        """At positions that have none. After an OSError they still have none."""
        self._sweep(_MOVED_A_ROW * len(positions))
        encoded, offsets = self._codec.encode(rows)
        self._write(positions, encoded, offsets)
        self._lengths[positions] = np.diff(offsets)
        self.bytes_in_use += len(encoded)

    def clear(self, positions: Ints | Indexes) -> None:
        self.bytes_in_use -= int(self._lengths[positions].sum())
        self._lengths[positions] = 0

    def _sweep(self, most: int) -> None:
        bounds = self._bounds
        while len(self._files) > 1 and bounds[-1] - bounds[0] > _SLACK * self.bytes_in_use:
            left = np.flatnonzero((self._starts < bounds[1]) & (self._lengths > 0))
            self._write(left[:most], *self._read(left[:most]))
            if (most := most - len(left)) < 0:
                return
            self._files.pop(0).close()
            del bounds[0]

    def _write(self, positions: Ints | Indexes, encoded: Bytes, offsets: Ints) -> None:
        bounds, full = self._bounds, max(_BYTES_A_FILE, _SHARE_A_FILE * self.bytes_in_use)
        if not self._files or bounds[-1] - bounds[-2] >= full:
            (folder := scratch_folder()).mkdir(parents=True, exist_ok=True)
            self._files.append(tempfile.TemporaryFile(buffering=0, dir=folder))  # noqa: SIM115
            bounds.append(bounds[-1])
        done, at = 0, bounds[-1] - bounds[-2]
        while done < len(encoded):
            done += os.pwrite(self._files[-1].fileno(), encoded[done:].data, at + done)
        self._starts[positions] = bounds[-1] + offsets[:-1]
        bounds[-1] += len(encoded)

    def _read(self, positions: Ints | Indexes) -> tuple[Bytes, Ints]:
        offsets = np.zeros(len(positions) + 1, np.int64)
        np.cumsum(self._lengths[positions], out=offsets[1:])
        encoded = np.empty(offsets[-1], np.uint8)
        files = np.array([each.fileno() for each in self._files]), np.array(self._bounds)
        if not _gather(*files, frozen(self._starts[positions]), offsets, encoded):
            raise RunError(f"Rows could not be read back from a file in {scratch_folder()}.")
        return encoded, offsets


def _close(files: Iterable[IO[bytes]]) -> None:
    for file in files:
        file.close()


@kernel
def _gather(files: Ints, bounds: Ints, starts: Ints, offsets: Ints, encoded: Bytes) -> bool:
    """From Python, each read would have to wait for the interpreter's lock."""
    row = 0
    while row < len(starts):
        file, first = 0, row
        while bounds[file + 1] <= starts[row]:
            file += 1
        # Rows that follow each other in a file take one read.
        shift, row = starts[row] - offsets[row], row + 1
        while row < len(starts) and starts[row] == shift + offsets[row] < bounds[file + 1]:
            row += 1
        at = offsets[first]
        while at < offsets[row]:
            into = np.uintp(encoded.ctypes.data + at)
            count = _pread(files[file], into, offsets[row] - at, shift + at - bounds[file])
            if count <= 0:
                return False
            at += count
    return True


class _Codec:
    """Between a frame and its rows' bytes, one row after the other."""

    def __init__(self, kinds: Mapping[str, pl.DataType]) -> None:
        # Columns go by number here, since Polars takes some names for patterns.
        self._names, self._numbers = list(kinds), [str(n) for n in range(len(kinds))]
        self._stored = [_BITS.get(type(each), each) for each in kinds.values()]
        self._to_stored, self._from_stored = list[pl.Expr](), list[pl.Expr]()
        for number, kind, stored in zip(self._numbers, kinds.values(), self._stored, strict=True):
            if kind != stored:
                self._to_stored.append(pl.col(number).reinterpret(dtype=stored))
                self._from_stored.append(pl.col(number).reinterpret(dtype=kind))

    def encode(self, rows: pl.DataFrame) -> tuple[Bytes, Ints]:
        rows = _named(rows, self._numbers).with_columns_seq(self._to_stored)
        array = rows._row_encode(unordered=True).to_arrow(compat_level=pl.CompatLevel.oldest())
        _, offsets, encoded = array.buffers()
        return np.frombuffer(encoded, np.uint8), np.frombuffer(offsets, np.int64)

    def decode(self, encoded: Bytes, offsets: Ints) -> pl.DataFrame:
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(encoded)]
        each = pl.Series(pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers))
        rows = each._row_decode(self._numbers, self._stored, unordered=True, output="binary")
        return _named(rows.struct.unnest().with_columns_seq(self._from_stored), self._names)


def _named(rows: pl.DataFrame, names: list[str]) -> pl.DataFrame:
    rows = rows.clone()
    rows.columns = names
    return rows
