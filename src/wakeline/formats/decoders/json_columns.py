"""JSON as columns, read where it lies in its text, with no Python object for a value.

What is out of the ordinary is left to the parser that makes Python values, which this must never
differ from: one column of it, or with IrregularError the whole text.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from wakeline.core.frames import from_arrow
from wakeline.core.kernel import Bytes, Flags, Floats, Ints
from wakeline.formats.decoders import json_scanning as scanning
from wakeline.formats.decoders import json_text
from wakeline.formats.decoders.json_scanning import (
    ABSENT,
    FRACTION,
    INTEGER,
    LONG,
    NULL,
    OBJECT,
    OPEN_OBJECT,
    TEXT,
    TRUTH,
)
from wakeline.formats.decoders.json_text import IrregularError
from wakeline.formats.decoders.payload import MAX_FIELDS

# Room that is not used takes no memory.
_USUAL_KEYS = 32
_OBJECTS_AT_ONCE = 2**16
_LOADED_AT_ONCE = 2**22
_CELLS_ALWAYS_ALLOWED = 2**20


@dataclass(frozen=True)
class Column:
    """A value for each row. Those that are nested are not known to be valid until they are read."""

    text: Bytes
    starts: Ints
    # The kinds that its values may have, and the most bytes that they take.
    kinds: int
    size: int
    # Where its objects are the lines of the text: where each must be followed.
    ends: Ints | None = None

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def is_present(self) -> Flags:
        return np.not_equal(self.starts, ABSENT)

    @cached_property
    def signs(self) -> Bytes:
        """The first byte of each, which is `n` for null and for what is absent."""
        signs = self.text[self.starts]
        signs[(self.starts == ABSENT) | (signs == ord("N"))] = ord("n")
        return signs

    @property
    def is_null(self) -> Flags:
        return np.equal(self.signs, ord("n"))

    @property
    def holds_objects(self) -> bool:
        """And nothing else but nulls."""
        return self.kinds & ~NULL == OBJECT

    @property
    def is_null_or_objects(self) -> bool:
        return not self.kinds & ~(NULL | OBJECT)

    def rows(self, which: Any) -> Self:
        return replace(self, starts=np.ascontiguousarray(self.starts[which]), ends=None)

    def filled_from(self, other: Self) -> Self:
        """With the other's values where it has none, not even null."""
        starts = np.where(self.is_present, self.starts, other.starts)
        if np.array_equal(starts, self.starts):
            return self
        if other.kinds & ~(self.kinds | NULL):
            # The values that it has of that kind may be just those that are not taken.
            raise IrregularError
        return type(self)(self.text, starts, self.kinds | other.kinds, self.size + other.size)

    def members(self) -> dict[str, Self]:
        """Of its objects, in the order in which their keys first come."""
        keys, found = np.zeros((0, 4), np.int64), np.empty((0, len(self)), np.int64)
        ends, row = np.zeros(len(self), np.int64), 0
        while row < len(self):
            # A table that is mostly empty may be too large to make.
            most = min(MAX_FIELDS, (len(self.text) // 2 + _CELLS_ALWAYS_ALLOWED) // len(self))
            if (more := min(len(keys) or _USUAL_KEYS, most - len(keys))) < 1:
                raise IrregularError
            keys = np.vstack([keys, np.zeros((more, 4), np.int64)])
            so_far, found = found, np.empty((len(keys), len(self)), np.int64)
            found[: len(so_far)] = so_far
            if (row := scanning.find_members(self.text, self.starts, row, keys, found, ends)) < 0:
                raise IrregularError
        members = {
            _loaded(self.text[start:end].tobytes()): type(self)(self.text, starts, kinds, size)
            for (start, end, kinds, size), starts in zip(keys.tolist(), found, strict=True)
            if end
        }
        is_one_a_line = self.ends is None or np.array_equal(ends, self.ends)
        if len(members) < np.count_nonzero(keys[:, scanning.KEY_END]) or not is_one_a_line:
            raise IrregularError
        return members

    def first_object(self) -> Any:
        """The first that is not empty."""
        rows = np.flatnonzero(self.signs == OPEN_OBJECT)
        rows = rows[self.text[self.starts[rows] + 1] != scanning.CLOSE_OBJECT]
        first = self.rows(rows[:1]).values()
        if first == [{}]:
            raise IrregularError
        return first[0] if first else None

    def plain(self) -> pl.Series | None:
        """None unless its values are all text with no escapes, all numbers or all truth values."""
        kinds = self.kinds & ~NULL
        if kinds == TEXT:
            series = self._texts()
        elif kinds == TRUTH:
            series = pl.Series(self.signs == ord("t"))
        elif kinds and not kinds & ~(INTEGER | LONG):
            series = pl.Series(self._numbers()[0])
        elif (floats := self.floats()) is not None and kinds:
            return pl.Series(floats, nan_to_null=True)
        else:
            return None
        if self.kinds & NULL or self.starts.min() == ABSENT:
            return series.set(pl.Series(self.is_null), None)
        return series

    def floats(self) -> Floats | None:
        """NaN for null. None unless a float holds each value."""
        if self.kinds & ~(NULL | INTEGER | FRACTION):
            return None
        floats = self._numbers()[1]
        if (is_unread := np.isnan(floats)).any():
            hard = np.flatnonzero(is_unread & ~self.is_null)
            floats[hard] = self.rows(hard).values()
        return floats

    def values(self) -> list[Any]:
        """As Python has them, with None for what is absent."""
        return list(_loaded(b"[%b]" % self._joined())) if len(self) else []

    def distinct(self) -> list[Any]:
        """Its values, with few of the repeats."""
        one = self.rows(slice(1))._joined()
        whole = self._joined() + b","
        is_constant = whole.count(one + b",") * (len(one) + 1) == len(whole)
        return [_loaded(one)] if is_constant else self.values()

    def check(self) -> None:
        """For a column that is not otherwise read."""
        if self.plain() is None:
            step = max(len(self) * _LOADED_AT_ONCE // max(self.size, 1), 1)
            for start in range(0, len(self), step):
                self.rows(slice(start, start + step)).values()

    def _numbers(self) -> tuple[Ints, Floats]:
        wholes, floats = np.empty(len(self), np.int64), np.empty(len(self))
        scanning.read_numbers(self.text, self.starts, wholes, floats)
        return wholes, floats

    def _texts(self) -> pl.Series:
        """By way of Arrow, since a query of Polars' would wait for a free core."""
        import pyarrow as pa

        data, offsets = np.empty(self.size, np.uint8), np.zeros(len(self) + 1, np.int64)
        scanning.join_texts(self.text, self.starts, data, offsets[1:])
        buffers = map(pa.py_buffer, (offsets, data[: offsets[-1]]))
        texts = pa.LargeStringArray.from_buffers(len(self), *buffers)
        try:
            texts.validate(full=True)
        except pa.ArrowInvalid:
            raise IrregularError from None
        return from_arrow(texts)

    def _joined(self) -> bytes:
        into = np.empty(self.size + len(b"null,") * len(self), np.uint8)
        return into[: scanning.join_values(self.text, self.starts, into)][:-1].tobytes()


def _loaded(text: bytes) -> Any:
    try:
        return json_text.load_quickly(text)
    except ValueError:
        raise IrregularError from None


def _trimmed(text: bytes, start: int) -> Bytes:
    end = len(text)
    end -= len(tail := text[-1_000:]) - len(tail.rstrip(b" \t\r\n"))
    if end <= start or text[end - 1] not in b"]}":
        raise IrregularError
    return np.frombuffer(text, np.uint8, end)


def lines_of(text: bytes, start: int) -> tuple[Column, Ints]:
    """The object on each line from a place on, and the numbers of those lines."""
    data = _trimmed(text, start)
    pieces = range(0, len(data), _LOADED_AT_ONCE)
    breaks = [np.flatnonzero(data[at : at + _LOADED_AT_ONCE] == 10) + at + 1 for at in pieces]
    starts = np.concatenate([[start], *breaks])
    if b"\r" in text and text.count(b"\r") != text.count(b"\r\n"):
        raise IrregularError
    signs = data[starts]
    filled = np.flatnonzero((signs != ord("\n")) & (signs != ord("\r")))
    if (signs[filled] != OPEN_OBJECT).any():
        raise IrregularError
    starts = starts[filled]
    return Column(data, starts, OBJECT, len(data), np.append(starts[1:], len(data))), filled + 1


def items_of(text: bytes, opening: int) -> tuple[Column, int]:
    """The objects in the array that opens at a place, and where it closes."""
    data, found, at = _trimmed(text, opening), [], opening
    while at == opening or data[at] == scanning.COMMA:
        starts = np.empty(_OBJECTS_AT_ONCE, np.int64)
        count, at = scanning.find_objects(data, at + 1, starts)
        if count < 0:
            raise IrregularError
        found.append(starts[:count])
    return Column(data, np.concatenate(found), OBJECT, at - opening), at
