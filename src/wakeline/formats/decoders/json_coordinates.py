"""The coordinates of GeoJSON and Esri JSON straight to WKB, for shapes that have no fault."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import polars as pl

from wakeline.core.frames import from_arrow
from wakeline.core.kernel import Bytes, Floats, Ints, inline, kernel
from wakeline.formats.decoders import wkb
from wakeline.formats.decoders.json_columns import Column
from wakeline.formats.decoders.json_scanning import (
    ABSENT,
    CLOSE_ARRAY,
    COMMA,
    FRACTION,
    INTEGER,
    OPEN_ARRAY,
    after_blanks,
    number_at,
    number_kind,
)
from wakeline.formats.decoders.payload import RecordFaults
from wakeline.formats.records import GEOMETRY

# As in WKB.
_POINT, _LINE, _POLYGON, _POINTS, _LINES, _POLYGONS = range(1, 7)
_CODES = {"Point": _POINT, "LineString": _LINE, "Polygon": _POLYGON}
_CODES |= {f"Multi{name}": code + _POLYGON for name, code in _CODES.items()}
# In the order in which Esri's members count. One path is a line, and several rings need sorting.
_PATHS, _ONE_RING = -_LINES, -_POLYGON
_ESRI_CODES = {"points": _POINTS, "paths": _PATHS, "rings": _ONE_RING}
_WITH_Z, _HEADER_BYTES, _COUNT_BYTES = 1000, 5, 4
# No byte of text makes more than a header and a count.
_MOST_GROWTH = _HEADER_BYTES + _COUNT_BYTES
_BYTES_AT_ONCE = 2**22


def of_geojson(shapes: Column) -> pl.Series:
    """Null for the shapes that are left to `completed`."""
    members = shapes.members() if shapes.is_null_or_objects else {}
    kinds = members["type"].plain() if "type" in members else None
    if kinds is None or kinds.dtype != pl.String or "coordinates" not in members:
        return _nulls(len(shapes))
    coordinates = members.pop("coordinates")
    for name in members.keys() - {"type"}:
        members[name].check()
    return _packed(coordinates, kinds.replace_strict(_CODES, default=0).to_numpy())


def of_esri(
    shapes: Column, members: dict[str, Column], z_unit: Callable[[], float | None]
) -> pl.Series:
    """Null for the shapes that are left to `completed`."""
    kinds = members.keys() - {"spatialReference", "hasZ", "hasM", "m"}
    for name in members.keys() - kinds:
        members[name].check()
    if len(kinds) == 1 and (name := min(kinds)) in _ESRI_CODES:
        return _packed(members[name], np.full(len(shapes), _ESRI_CODES[name]))
    if kinds not in ({"x", "y"}, {"x", "y", "z"}):
        return _nulls(len(shapes))
    axes = [members[name].floats() for name in sorted(kinds)]
    unit = z_unit() if "z" in kinds else 1
    if unit is None or any(each is None for each in axes):
        return _nulls(len(shapes))
    places = np.column_stack(cast(list[Floats], axes))
    places[:, 2:] *= unit
    is_whole = ~np.isnan(places).any(axis=1)
    points = np.empty(is_whole.sum(), [("order", "u1"), ("code", "<u4"), ("at", "<f8", len(axes))])
    points["order"], points["code"] = 1, _POINT + _WITH_Z * ("z" in kinds)
    points["at"] = places[is_whole]
    return _binary(points.view(np.uint8), np.cumsum(is_whole) * points.itemsize)


def completed(
    packed: pl.Series,
    shapes: Column,
    numbers: Sequence[int],
    faults: RecordFaults,
    as_geojson: Callable[[Any], wkb.Geometry | None],
) -> pl.Series:
    """With the rest read one by one."""
    rows = np.flatnonzero(packed.is_null().to_numpy() & ~shapes.is_null)
    if len(rows):
        their_numbers = np.asarray(numbers)[rows].tolist()
        rest = wkb.encode_all(shapes.rows(rows).values(), their_numbers, faults, as_geojson)
        source = np.arange(len(packed))
        source[rows] = len(packed) + np.arange(len(rows))
        packed = pl.concat([packed, pl.Series(rest, dtype=pl.Binary)]).gather(source)
    return packed.alias(GEOMETRY)


def _nulls(count: int) -> pl.Series:
    return pl.Series(dtype=pl.Binary).clear(count)


def _packed(coordinates: Column, codes: Ints) -> pl.Series:
    text, starts, codes = coordinates.text, coordinates.starts, np.array(codes, np.int64)
    reached = np.maximum.accumulate(np.maximum(starts, 0))
    cuts = np.flatnonzero(np.diff(reached // _BYTES_AT_ONCE)) + 1
    parts, scratch = [], np.empty(6)
    for first, last in zip([0, *cuts], [*cuts, len(starts)], strict=True):
        span = (reached[last] if last < len(starts) else len(text)) - reached[first]
        into, ends = np.empty(_MOST_GROWTH * (span + 1), np.uint8), np.empty(last - first, np.int64)
        _pack(text, starts[first:last], codes[first:last], scratch, into, ends)
        parts.append(_binary(into[: ends[-1]].copy(), ends))
    return pl.concat(parts, rechunk=True)


def _binary(data: Bytes, ends: Ints) -> pl.Series:
    """What is empty is null."""
    import pyarrow as pa

    offsets = np.append(0, ends)
    is_valid = np.packbits(np.diff(offsets) > 0, bitorder="little")
    buffers = list(map(pa.py_buffer, (is_valid, offsets, data)))
    return from_arrow(pa.Array.from_buffers(pa.large_binary(), len(ends), buffers))


@kernel
def _pack(text: Bytes, starts: Ints, codes: Ints, scratch: Floats, into: Bytes, ends: Ints) -> None:
    counts, size = np.empty((4, 2), np.int64), 0
    bits = scratch.view(np.int64)
    for row in range(len(starts)):
        if starts[row] != ABSENT and codes[row]:
            size = max(
                size, _shape(text, starts[row], codes[row], counts, scratch, bits, into, size)
            )
        ends[row] = size


@inline
def _shape(
    text: Bytes, at: int, code: int, counts: Ints, xyz: Floats, bits: Ints, into: Bytes, start: int
) -> int:
    """Writes from `start` on, and returns where it has ended, or 0 for a shape that is unusual.

    `counts` has for each open list where its count goes, and that count. `xyz` has the position,
    and then the first of its list. `bits` is the same memory.
    """
    kind = abs(code)
    is_multi = kind > _POLYGON
    single = kind - _POLYGON if is_multi else kind
    # The levels of lists around a position.
    lists = single - 1 + is_multi
    size, depth = _header(into, start, kind), 0
    while True:
        while depth <= lists:
            if text[at] != OPEN_ARRAY:
                return 0
            at = after_blanks(text, at + 1)
            if is_multi and depth == 1:
                size = _header(into, size, single)
            if depth < lists:
                counts[depth, 0], counts[depth, 1], size = size, 0, size + _COUNT_BYTES
            depth += 1
        at, numbers = _position(text, at, xyz)
        if numbers < 2:
            return 0
        size = _put(into, _put(into, size, bits[0], 8), bits[1], 8)
        if kind == _POINT:
            if numbers > 2:
                _header(into, start, _POINT + _WITH_Z)
            return _put(into, size, bits[2], 8) if numbers > 2 else size
        depth = lists
        if counts[depth - 1, 1] == 0:
            xyz[3], xyz[4] = xyz[0], xyz[1]
        while True:
            counts[depth - 1, 1] += 1
            at = after_blanks(text, at + 1)
            if text[at] != CLOSE_ARRAY:
                break
            count = counts[depth - 1, 1]
            is_open = count < 4 or xyz[0] != xyz[3] or xyz[1] != xyz[4]
            if depth == lists and (is_open if single == _POLYGON else count < single):
                return 0
            _put(into, counts[depth - 1, 0], count, _COUNT_BYTES)
            depth -= 1
            if depth == 0:
                return _as_esri(code, count, into, start, size)
        if text[at] != COMMA:
            return 0
        at = after_blanks(text, at + 1)


@inline
def _position(text: Bytes, at: int, xyz: Floats) -> tuple[int, int]:
    """Where its bracket closes, and how many numbers it has; 0 if one is unusual."""
    numbers = 0
    while True:
        kind, end = number_kind(text, at)
        if kind != INTEGER and kind != FRACTION:
            return at, 0
        if numbers < 3:
            xyz[numbers] = number_at(text, at)[1]
            if np.isnan(xyz[numbers]):
                return at, 0
        at, numbers = after_blanks(text, end), numbers + 1
        if text[at] != COMMA:
            return at, numbers if text[at] == CLOSE_ARRAY else 0
        at = after_blanks(text, at + 1)


@inline
def _as_esri(code: int, parts: int, into: Bytes, start: int, end: int) -> int:
    if code == _PATHS and parts == 1:
        outer = _HEADER_BYTES + _COUNT_BYTES
        for at in range(start, end - outer):
            into[at] = into[at + outer]
        return end - outer
    return 0 if code == _ONE_RING and parts > 1 else end


@inline
def _header(into: Bytes, at: int, code: int) -> int:
    return _put(into, at, 1 | code << 8, _HEADER_BYTES)


@inline
def _put(into: Bytes, at: int, value: int, size: int) -> int:
    for place in range(size):
        into[np.uint64(at + place)] = value >> 8 * place & 255
    return at + size
