"""Sums, counts and extremes of a track's values: since its first row, or over a moving window.

- A value has twice the digits of a float, as a high and a low part. So whole numbers are exact, and
  saved state still fits when a field of them widens to floats.
- Nothing is ever subtracted. Time is cut into blocks as long as the window, which is then the end
  of one block and the start of the next. So a result follows from the rows in its window alone, and
  a row costs the same however many those are.
"""

import numpy as np
import polars as pl

from wakeline.core.kernel import (
    Codes,
    Floats,
    Indexes,
    Ints,
    Record,
    Records,
    exact_sum,
    floats,
    frozen,
    inline,
    ints,
    kernel,
)
from wakeline.plugin.deques import Deques
from wakeline.plugin.track_events import FIRST, LATE, TrackEvents

_ADD, _LEAST, _MOST = range(3)
_WAYS = {"sum": _ADD, "avg": _ADD, "count": _ADD, "min": _LEAST, "max": _MOST}
STATISTICS = tuple(_WAYS)

# Stands for some values: its high and low parts, and how many they are.
_Total = tuple[float, float, float]
_OWN = [("high", np.float64), ("low", np.float64), ("count", np.float64)]
TOTAL = np.dtype(_OWN)

# A record also has the total of its block: up to itself, or from itself on once the block is over.
_UP_TO, _FROM = 1, 2


def new_windows() -> Deques:
    """A record stands for a track's values at one time."""
    in_block = [(f"block_{name}", kind) for name, kind in _OWN]
    return Deques([("time", np.int64), *_OWN], [*in_block, ("side", np.int8)])


def since_start(
    statistic: str, values: pl.Series, events: TrackEvents, state: Records
) -> pl.Series:
    totals = _accumulate(state, _WAYS[statistic], events.kind, events.slot, *_parts(values))
    return _result(statistic, totals, values.dtype, of_none=0.0)


def in_window(
    statistic: str, values: pl.Series, events: TrackEvents, windows: Deques, span: int
) -> pl.Series:
    rows = events.kind, events.slot, events.time, *_parts(values)
    totals = _slide(windows.records, windows.ends, _WAYS[statistic], span, *rows)
    return _result(statistic, totals, values.dtype, of_none=np.nan)


def _parts(values: pl.Series) -> tuple[Floats, Floats]:
    """The high part of a null is NaN."""
    high = floats(values.to_physical())
    if values.dtype.is_float():
        return high, frozen(np.zeros(len(high)))
    whole = ints(values.to_physical().fill_null(0))
    rest = whole & 0xFFFFFFFF
    return high, frozen(((whole - rest).astype(np.float64) - high) + rest)


def _result(statistic: str, totals: Floats, kind: pl.DataType, of_none: float) -> pl.Series:
    """`of_none` is the sum of no values. A late row's totals are NaN."""
    high, low, count = totals
    if statistic == "count":
        return pl.Series(count).cast(pl.Int64, strict=False)
    high = np.where(count == 0, of_none if statistic == "sum" else np.nan, high)
    if statistic == "avg" or kind.is_float():
        found = high / np.maximum(count, 1) if statistic == "avg" else high
        return pl.Series(np.where(np.isfinite(found), found, np.nan), nan_to_null=True)
    upper, lower = (pl.Series(part).cast(pl.Int128, strict=False) for part in (high, low))
    return (upper + lower).cast(pl.Int64, strict=False).cast(kind)


@kernel
def _accumulate(
    state: Records, way: int, kinds: Codes, slots: Indexes, highs: Floats, lows: Floats
) -> Floats:
    totals = np.full((3, len(kinds)), np.nan)
    for at in range(len(kinds)):
        if kinds[at] == LATE:
            continue
        track = state[slots[at]]
        total = (0.0, 0.0, 0.0) if kinds[at] == FIRST else _own(track)
        if not np.isnan(highs[at]):
            total = _join(way, total, (highs[at], lows[at], 1.0))
        track["high"], track["low"], track["count"] = total
        totals[0, at], totals[1, at], totals[2, at] = total
    return totals


@kernel
def _slide(
    records: Records,
    ends: Records,
    way: int,
    span: int,
    kinds: Codes,
    slots: Indexes,
    times: Ints,
    highs: Floats,
    lows: Floats,
) -> Floats:
    totals = np.full((3, len(kinds)), np.nan)
    for at in range(len(kinds)):
        if kinds[at] == LATE:
            continue
        track, time = ends[slots[at]], times[at]
        head, tail = track["tail"] if kinds[at] == FIRST else track["head"], track["tail"]
        while head < tail and records[head]["time"] <= time - span:
            head += 1
        block = time - time % span
        if head < tail and not _is_ready(records[head], records[tail - 1], block):
            _total_blocks(records, way, head, tail, block)

        if not np.isnan(highs[at]):
            own = highs[at], lows[at], 1.0
            if head < tail and records[tail - 1]["time"] == time:
                tail -= 1
                own = _join(way, _own(records[tail]), own)
            record = records[tail]
            record["time"] = time
            record["high"], record["low"], record["count"] = own
            _set_block(record, _UP_TO, _join(way, _so_far(records, head, tail, block), own))
            tail += 1

        total = _so_far(records, head, tail, block)
        if head < tail and records[head]["time"] < block:
            total = _join(way, _in_block(records[head]), total)
        track["head"], track["tail"] = head, tail
        totals[0, at], totals[1, at], totals[2, at] = total
    return totals


@inline
def _is_ready(oldest: Record, newest: Record, block: int) -> bool:
    return bool(oldest["side"] == _FROM if oldest["time"] < block else newest["side"] == _UP_TO)


@inline
def _total_blocks(records: Records, way: int, head: int, tail: int, block: int) -> None:
    """When a block has begun, and after a restore."""
    middle = head
    while middle < tail and records[middle]["time"] < block:
        middle += 1
    total = 0.0, 0.0, 0.0
    for at in range(middle - 1, head - 1, -1):
        total = _join(way, _own(records[at]), total)
        _set_block(records[at], _FROM, total)
    total = 0.0, 0.0, 0.0
    for at in range(middle, tail):
        total = _join(way, total, _own(records[at]))
        _set_block(records[at], _UP_TO, total)


@inline
def _so_far(records: Records, head: int, tail: int, block: int) -> _Total:
    """Of the block that has begun."""
    if head < tail and records[tail - 1]["time"] >= block:
        return _in_block(records[tail - 1])
    return 0.0, 0.0, 0.0


@inline
def _own(record: Record) -> _Total:
    return record["high"], record["low"], record["count"]


@inline
def _in_block(record: Record) -> _Total:
    return record["block_high"], record["block_low"], record["block_count"]


@inline
def _set_block(record: Record, side: int, total: _Total) -> None:
    record["block_high"], record["block_low"], record["block_count"] = total
    record["side"] = side


@inline
def _join(way: int, a: _Total, b: _Total) -> _Total:
    if a[2] == 0 or b[2] == 0:
        return b if a[2] == 0 else a
    if way != _ADD:
        is_less = a[0] < b[0] or (a[0] == b[0] and a[1] < b[1])
        high, low, _ = a if is_less == (way == _LEAST) else b
        return high, low, a[2] + b[2]
    high, error = exact_sum(a[0], b[0])
    low, rest = exact_sum(a[1], b[1])
    high, error = exact_sum(high, error + low)
    high, low = exact_sum(high, error + rest)
    return high, low, a[2] + b[2]
