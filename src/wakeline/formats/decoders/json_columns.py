"""JSON Lines straight to columns, where the lines differ in nothing but their plain values.

That is how programs write them. Anything else is left to the decoder that makes Python values,
which this one must never differ from.
"""

import re

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wakeline.core.frames import frame_of
from wakeline.core.kernel import Ints, inline, kernel

Bytes = NDArray[np.uint8]

# A member of an object. The group is all that comes before its value.
_MEMBER = re.compile(rb'([{,] *"[^"\\]*" *: *)(?:"[^"\\]*"|[^,}]*)')

# Kinds of value, as bits. A long integer is one that a float might not hold.
_NULL, _TEXT, _TRUTH, _INTEGER, _LONG_INTEGER, _FRACTION = (1 << bit for bit in range(6))
_UNFIT = 0
_TYPES: dict[int, type[pl.DataType]] = {
    _TEXT: pl.String,
    _TRUTH: pl.Boolean,
    **dict.fromkeys((_INTEGER, _LONG_INTEGER, _INTEGER | _LONG_INTEGER), pl.Int64),
    **dict.fromkeys((_FRACTION, _FRACTION | _INTEGER), pl.Float64),
}
_EXACT_DIGITS, _MOST_DIGITS, _MOST_EXPONENT_DIGITS = 15, 18, 2

_WORDS = tuple(np.frombuffer(word, np.uint8) for word in (b"null", b"true", b"false"))
_QUOTE, _BACKSLASH, _SPACE, _CLOSE, _RETURN, _NEWLINE = b'"\\ }\r\n'
_MINUS, _PLUS, _POINT, _ZERO, _NINE, _LOWER_E, _UPPER_E = b"-+.09eE"
# JSON's text cannot hold it unescaped.
_NULL_MARK = "\0"


def columns_of(text: bytes, first_line: bytes, names: list[str]) -> pl.DataFrame | None:
    """A row for each line, or None. The first line is valid JSON, an object with these names."""
    leads = _MEMBER.findall(first_line)
    if len(leads) != len(names):
        return None
    text += b"" if text.endswith(b"\n") else b"\n"
    # A line is longer than its leads.
    spans = np.empty((len(names), len(text) // sum(map(len, leads)) + 1, 2), np.int64)
    kinds, data = np.zeros(len(names), np.int64), np.frombuffer(text, np.uint8)
    lead_ends = np.cumsum([0, *map(len, leads)])
    lines = _scan(data, np.frombuffer(b"".join(leads), np.uint8), lead_ends, _WORDS, spans, kinds)
    if not lines or not all(kind & ~_NULL in _TYPES for kind in kinds):
        return None
    try:
        joined = [str(_joined(data, each[:lines]).data, "utf-8") for each in spans]
    except UnicodeDecodeError:
        return None
    texts = pl.Series(joined).str.split("\n")
    return frame_of(_typed(texts[n], int(kinds[n])).alias(name) for n, name in enumerate(names))


def _typed(texts: pl.Series, kinds: int) -> pl.Series:
    if kinds & _NULL:
        texts = texts.set(texts == _NULL_MARK, None)
    return texts == "true" if kinds & _TRUTH else texts.cast(_TYPES[kinds & ~_NULL])


@kernel
def _scan(
    text: Bytes, leads: Bytes, lead_ends: Ints, words: tuple[Bytes, ...], spans: Ints, kinds: Ints
) -> int:
    """Notes where each value lies. Returns how many lines there are, or 0 if one is different.

    The text ends in a newline, which nothing reads past.
    """
    at = line = 0
    while at < len(text):
        for field in range(len(kinds)):
            for index in range(lead_ends[field], lead_ends[field + 1]):
                if text[at] != leads[index]:
                    return 0
                at += 1
            kind, end = _value(text, at, words)
            if kind == _UNFIT:
                return 0
            kinds[field] |= kind
            quotes = int(kind == _TEXT)
            spans[field, line, 0] = -1 if kind == _NULL else at + quotes
            spans[field, line, 1] = end - quotes
            at = end
        if text[at] != _CLOSE:
            return 0
        at += 2 if text[at + 1] == _RETURN else 1
        if text[at] != _NEWLINE:
            return 0
        at, line = at + 1, line + 1
    return line


@inline
def _value(text: Bytes, at: int, words: tuple[Bytes, ...]) -> tuple[int, int]:
    """Its kind, and where it ends."""
    if text[at] == _QUOTE:
        at += 1
        while text[at] >= _SPACE and text[at] != _QUOTE and text[at] != _BACKSLASH:
            at += 1
        return _TEXT if text[at] == _QUOTE else _UNFIT, at + 1
    if text[at] <= _NINE:
        return _number(text, at)
    for number in range(len(words)):
        word, length = words[number], 0
        while length < len(word) and text[at + length] == word[length]:
            length += 1
        if length == len(word):
            return _TRUTH if number else _NULL, at + length
    return _UNFIT, at


@inline
def _number(text: Bytes, start: int) -> tuple[int, int]:
    """Those that are very large, and -0, are unfit: parsers differ on them."""
    first = start + int(text[start] == _MINUS)
    at = _after_digits(text, first)
    digits = at - first
    if not 0 < digits <= _MOST_DIGITS or (digits > 1 and text[first] == _ZERO):
        return _UNFIT, at
    kind = _INTEGER if digits <= _EXACT_DIGITS else _LONG_INTEGER
    if text[at] == _POINT:
        point, at, kind = at, _after_digits(text, at + 1), _FRACTION
        if at == point + 1:
            return _UNFIT, at
    if text[at] == _LOWER_E or text[at] == _UPPER_E:
        exponent = at + 1 + int(text[at + 1] == _MINUS or text[at + 1] == _PLUS)
        at = _after_digits(text, exponent)
        kind = _FRACTION if 0 < at - exponent <= _MOST_EXPONENT_DIGITS else _UNFIT
    is_minus_zero = kind == _INTEGER and first > start and text[first] == _ZERO
    return _UNFIT if is_minus_zero else kind, at


@inline
def _after_digits(text: Bytes, at: int) -> int:
    while _ZERO <= text[at] <= _NINE:
        at += 1
    return at


@kernel
def _joined(text: Bytes, spans: Ints) -> Bytes:
    """The values of one field, a line each. A null is left as the null mark."""
    size = 0
    for line in range(len(spans)):
        size += 2 if spans[line, 0] < 0 else spans[line, 1] - spans[line, 0] + 1
    joined, at = np.zeros(size, np.uint8), 0
    for line in range(len(spans)):
        start, end = spans[line, 0], spans[line, 1]
        if start < 0:
            at += 1
        else:
            for index in range(start, end):
                joined[at] = text[index]
                at += 1
        joined[at] = _NEWLINE
        at += 1
    return joined[:-1]
