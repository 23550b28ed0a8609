"""Finds the WKB that GEOS must not see: it recurses with no limit, and Shapely has no curves."""

import struct
from typing import NamedTuple

import polars as pl

DEEPEST_COLLECTION = 50

# The starts of points, lines and polygons, which hold no other geometry.
_SINGLE = (b"\x01\x01\x00", b"\x01\x02\x00", b"\x01\x03\x00", b"\x01\xe9\x03")
_POINT, _LINE, _POLYGON, _COLLECTION, _LAST_CURVE = 1, 2, 3, 7, 12
_HAS_Z, _HAS_M, _HAS_SRID = 1 << 31, 1 << 30, 1 << 29
_WORD = (struct.Struct(">I").unpack_from, struct.Struct("<I").unpack_from)


class Screened(NamedTuple):
    # Null in place of each value that is malformed, too deep or curved.
    safe: pl.Series
    has_curves: bool


def screened(values: pl.Series) -> Screened:
    is_single = pl.any_horizontal(pl.first().bin.starts_with(start) for start in _SINGLE)
    rows = values.to_frame().select(~is_single).to_series().arg_true()
    unsafe, has_curves = [], False
    for row, value in zip(rows, values.gather(rows), strict=True):
        try:
            _walk(value)
        except (NotImplementedError, ValueError, IndexError, struct.error) as error:
            unsafe.append(row)
            has_curves |= isinstance(error, NotImplementedError)
    return Screened(values.clone().scatter(unsafe, None) if unsafe else values, has_curves)


def _walk(data: bytes, at: int = 0, depth: int = 0) -> int:
    """Where the geometry that starts at a place ends."""
    word = _WORD[data[at]]
    [code] = word(data, at + 1)
    thousands, kind = divmod(code & 0xFFFF, 1000)
    if _COLLECTION < kind <= _LAST_CURVE:
        raise NotImplementedError
    if not _POINT <= kind <= _COLLECTION or depth > DEEPEST_COLLECTION:
        raise ValueError
    has_z, has_m = code & _HAS_Z or thousands in (1, 3), code & _HAS_M or thousands in (2, 3)
    position = 8 * (2 + bool(has_z) + bool(has_m))
    at += 9 if code & _HAS_SRID else 5
    if kind == _POINT:
        return at + position
    [count], at = word(data, at), at + 4
    if kind == _LINE:
        return at + int(count) * position
    for _ in range(count):
        if kind == _POLYGON:
            at += 4 + word(data, at)[0] * position
        else:
            at = _walk(data, at, depth + 1)
    return at
