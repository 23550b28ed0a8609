"""Reads times whose numbers are all padded, such as `2026-01-15 08:05:00`, from their bytes.

That is several times as fast as Polars, which is left all that is spelled in any other way.
"""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl
from numba import types

from wakeline.core.kernel import Bytes, Ints, frozen, inline, kernel
from wakeline.core.units import NEVER, SECOND

_PATTERN = re.compile(r"((?:%[YmdHMS]|[-/.:T _])+)(%\.f)?(%#z)?")
_NO_ZONE, _ISO_ZONE, _ANY_ZONE = range(3)
_ZERO, _POINT, _COLON, _PLUS, _MINUS, _Z, _QUOTE, _RETURN, _LINE_FEED = b'0.:+-Z"\r\n'
_DAYS_TO_1970 = 719_468
_memchr = types.ExternalFunction("memchr", types.intp(types.intp, types.intc, types.uintp))


class Spelling(NamedTuple):
    # Up to any fraction of a second: the least that each byte may be, and by how much it may
    # exceed that.
    least: Bytes
    leeway: Bytes
    # Where year, month, day, hour, minute and second are; -1 for one that it lacks.
    places: Ints
    has_fraction: bool
    zone: int


@lru_cache
def spellings_of(pattern: str) -> list[Spelling]:
    """None unless the pattern is one of numbers, and two for ISO 8601."""
    found = [_spelling(pattern, _ANY_ZONE)]
    if pattern == "%+":
        found = [_spelling(f"%Y-%m-%d{between}%H:%M:%S%.f%#z", _ISO_ZONE) for between in "T "]
    return list(filter(None, found))


def _spelling(pattern: str, zone: int) -> Spelling | None:
    if not (match := _PATTERN.fullmatch(pattern)):
        return None
    if "".join(sorted(re.findall("%(.)", match[1]))) not in ("HMSYdm", "HMYdm", "Ydm"):
        return None
    if (match[2] and not match[1].endswith("%S")) or (match[3] and "%H" not in pattern):
        return None
    wide = match[1].replace("%Y", "%Y00")
    least = np.frombuffer(re.sub("%.", "00", wide).encode(), np.uint8)
    leeway = np.where(least == _ZERO, 9, 0).astype(np.uint8)
    places = np.array([wide.find(f"%{code}") for code in "YmdHMS"])
    return Spelling(least, leeway, places, bool(match[2]), zone if match[3] else _NO_ZONE)


def read_padded(text: pl.Series, spelling: Spelling) -> pl.Series:
    """Times as Polars would give them, and null for each value that is spelled otherwise."""
    micros = np.concatenate([_read_chunk(chunk, spelling) for chunk in text.get_chunks()])
    times = pl.Series(text.name, micros)
    if text.has_nulls() or micros.max() == NEVER:
        times = times.set((times == NEVER) | text.is_null(), None)
    return times.cast(pl.Datetime("us", "UTC" if spelling.zone else None))


def _read_chunk(text: pl.Series, spelling: Spelling) -> Ints:
    array = text.to_arrow(compat_level=pl.CompatLevel.oldest())
    _, offsets, joined = array.buffers()
    offsets = np.frombuffer(offsets, np.int64)[array.offset :][: len(array) + 1]
    return _read_each(frozen(np.frombuffer(joined, np.uint8)), frozen(offsets), spelling)


def earliest_in(lines: memoryview, delimiter: str, column: int, spelling: Spelling) -> int | None:
    """The earliest time in a column of delimited text; None if some line leaves a doubt."""
    found = _earliest(frozen(np.frombuffer(lines, np.uint8)), ord(delimiter), column, spelling)
    return None if found == -NEVER else found


@kernel
def _read_each(text: Bytes, offsets: Ints, spelling: Spelling) -> Ints:
    times = np.empty(len(offsets) - 1, np.int64)
    for row in range(len(times)):
        time, end = _time_at(text, offsets[row], offsets[row + 1], spelling)
        times[row] = time if end == offsets[row + 1] else NEVER
    return times


@kernel
def _earliest(text: Bytes, delimiter: int, column: int, spelling: Spelling) -> int:
    earliest, start = NEVER, 0
    has_quotes = _find(text, _QUOTE, 0, len(text)) < len(text)
    while start < len(text):
        at, end = start, _find(text, _LINE_FEED, start, len(text))
        start = end + 1
        if end > at and text[end - 1] == _RETURN:
            end -= 1
        for _ in range(column):
            if at < end:
                at = _end_of_cell(text, at, end, delimiter, has_quotes) + 1
                if not at:
                    return -NEVER
        # A row with no time is rejected.
        if at >= end or text[at] == delimiter:
            continue
        is_quoted = int(text[at] == _QUOTE)
        time, at = _time_at(text, at + is_quoted, end, spelling)
        if time == NEVER or (is_quoted and (at == end or text[at] != _QUOTE)):
            return -NEVER
        if at + is_quoted < end and text[at + is_quoted] != delimiter:
            return -NEVER
        earliest = min(earliest, time)
    return earliest


@inline
def _end_of_cell(text: Bytes, at: int, end: int, delimiter: int, has_quotes: bool) -> int:
    """-1 if it runs on beyond its line, or is not quoted by the book."""
    if text[at] != _QUOTE:
        after = _find(text, delimiter, at, end)
        return -1 if has_quotes and _find(text, _QUOTE, at, after) < after else after
    while at < end and text[at] == _QUOTE:
        at = _find(text, _QUOTE, at + 1, end) + 1
    return at if at == end or (at < end and text[at] == delimiter) else -1


@inline
def _find(text: Bytes, byte: int, start: int, end: int) -> int:
    """`end` if it is not there."""
    found = _memchr(np.intp(text.ctypes.data) + start, byte, end - start)
    return int(found - np.intp(text.ctypes.data)) if found else end


@inline
def _time_at(text: Bytes, start: int, end: int, spelling: Spelling) -> tuple[int, int]:
    """Microseconds, or NEVER, and where the time ends."""
    at, places = start + len(spelling.least), spelling.places
    if at > end:
        return NEVER, at
    is_odd = False
    for n in range(len(spelling.least)):
        is_odd |= np.uint8(text[np.uint64(start + n)] - spelling.least[n]) > spelling.leeway[n]
    year = 100 * _pair(text, start, places[0]) + _pair(text, start, places[0] + 2)
    month, day = _pair(text, start, places[1]), _pair(text, start, places[2])
    hour, minute = _pair(text, start, places[3]), _pair(text, start, places[4])
    second = _pair(text, start, places[5])
    if is_odd or not (year and 1 <= month <= 12 and day and hour < 24 and max(minute, second) < 60):
        return NEVER, at
    days = _days_before(year, month) + day - 1
    if day > 28 and days >= _days_before(year + month // 12, month % 12 + 1):
        return NEVER, at
    time = (((days * 24 + hour) * 60 + minute) * 60 + second) * SECOND

    if spelling.has_fraction and at + 1 < end and text[at] == _POINT and _is_digit(text, at + 1):
        first = at = at + 1
        nanoseconds = 0
        while at < min(end, first + 9) and _is_digit(text, at):
            nanoseconds, at = nanoseconds * 10 + text[at] - _ZERO, at + 1
        for _ in range(first + 9 - at):
            nanoseconds *= 10
        time += nanoseconds // 1000
    if spelling.zone == _NO_ZONE:
        return time, at
    if at < end and text[at] == _Z:
        return time, at + 1
    offset, at = _offset_at(text, at, end, spelling.zone == _ISO_ZONE)
    return NEVER if offset == NEVER else time - offset, at


@inline
def _offset_at(text: Bytes, at: int, end: int, needs_colon: bool) -> tuple[int, int]:
    """Of `+01:00`, `+0100` or `+01`."""
    if not (_is_pair(text, at + 1, end) and (text[at] == _PLUS or text[at] == _MINUS)):
        return NEVER, at
    sign, hours, minutes, at = 1 if text[at] == _PLUS else -1, _pair(text, at, 1), 0, at + 3
    colon = int(at < end and text[at] == _COLON)
    has_minutes = _is_pair(text, at + colon, end)
    if has_minutes:
        minutes, at = _pair(text, at, colon), at + colon + 2
    if hours > 23 or minutes > 59 or (needs_colon and not (colon and has_minutes)):
        return NEVER, at
    return sign * (hours * 60 + minutes) * 60 * SECOND, at


@inline
def _days_before(year: int, month: int) -> int:
    """From 1970. Years are counted from March, so that a leap day is the last of one."""
    years, months = np.uint32(year - (month < 3)), np.uint32(month + (9 if month < 3 else -3))
    leap_days = years // 4 - years // 100 + years // 400
    return int(365 * years + leap_days + (153 * months + 2) // 5 - _DAYS_TO_1970)


@inline
def _pair(text: Bytes, start: int, place: int) -> int:
    if place < 0:
        return 0
    tens, ones = text[np.uint64(start + place)], text[np.uint64(start + place + 1)]
    return int(10 * np.int64(tens) + np.int64(ones) - 11 * _ZERO)


@inline
def _is_pair(text: Bytes, at: int, end: int) -> bool:
    return at + 2 <= end and _is_digit(text, at) and _is_digit(text, at + 1)


@inline
def _is_digit(text: Bytes, at: int) -> bool:
    return bool(_ZERO <= text[np.uint64(at)] <= _ZERO + 9)
