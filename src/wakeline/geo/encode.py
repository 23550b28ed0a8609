"""The geometry in the hidden columns, as WKB, WKT or GeoJSON. Null where there is no position."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
import shapely
from numpy.typing import NDArray

from wakeline.core.columns import POSITION, RADIUS, SHAPE, X, Y, Z
from wakeline.core.frames import from_arrow
from wakeline.core.kernel import Floats, Ints, floats
from wakeline.geo.antimeridian import segments
from wakeline.geo.buffer import are_small_circles, circle_rings, outlines
from wakeline.geo.projection import project_points, shapes_in
from wakeline.geo.shapes import Geometries, Shapes

# How little-endian ISO WKB starts.
_POINT = bytes.fromhex("01 01000000")
_POINT_Z = bytes.fromhex("01 e9030000")
_LINE_OF_TWO = bytes.fromhex("01 02000000 02000000")
_TWO_LINES = bytes.fromhex("01 05000000 02000000")
_ONE_RING = bytes.fromhex("01 03000000 01000000")
# Their vertices are still in the processor's cache when they are packed.
_CIRCLES_AT_ONCE = 1_000


def to_wkb(rows: pl.DataFrame) -> pl.Series:
    x, y = floats(rows[X]), floats(rows[Y])
    points = pl.lit(_packed(_POINT, np.column_stack([x, y])))
    if Z in rows:
        raised = _packed(_POINT_Z, np.column_stack([x, y, floats(rows[Z])]))
        points = pl.when(pl.col(Z).is_finite()).then(raised).otherwise(points)
    if SHAPE in rows:
        points = pl.coalesce(SHAPE, points)
    if RADIUS in rows:
        small = _small_circles(rows)
        points = pl.coalesce(small, points)
        rows = rows.with_columns(pl.when(small.is_null()).then(RADIUS).alias(RADIUS))
    return _encoded(rows, points, shapely.to_wkb, pl.Binary(), drawn=(RADIUS,))


def to_wkt(rows: pl.DataFrame) -> pl.Series:
    x, y, z = (pl.col(name).cast(pl.String).str.strip_suffix(".0") for name in (X, Y, Z))
    points = pl.format("POINT ({} {})", x, y)
    if Z in rows:
        raised = pl.format("POINT Z ({} {} {})", x, y, z)
        points = pl.when(pl.col(Z).is_finite()).then(raised).otherwise(points)
    return _encoded(rows, points, lambda shapes: shapely.to_wkt(shapes, -1), pl.String())


def to_geojson(rows: pl.DataFrame) -> pl.Series:
    """Geometry objects as text, with shells anticlockwise as RFC 7946 asks."""
    height = pl.lit("")
    if Z in rows:
        height = pl.when(pl.col(Z).is_finite()).then(pl.format(",{}", Z)).otherwise(height)
    start, end = pl.lit('{"type":"Point","coordinates":['), pl.lit("]}")
    points = pl.concat_str(start, X, pl.lit(","), Y, height, end)
    return _encoded(
        rows,
        points,
        lambda shapes: shapely.to_geojson(shapely.orient_polygons(shapes)),
        pl.String(),
    )


def projected(rows: pl.DataFrame, crs: str) -> pl.DataFrame:
    """Rows for `to_wkb` and `to_wkt`, in another system. One off its map has no position."""
    x, y = project_points(floats(rows[X]), floats(rows[Y]), crs, back=True)
    if SHAPE in rows or RADIUS in rows:
        stored = to_wkb(rows)
        is_point = stored.bin.starts_with(_POINT) | stored.bin.starts_with(_POINT_Z)
        at = (~is_point).arg_true().to_numpy()
        shapes = shapes_in(shapely.from_wkb(stored.gather(at).to_numpy()), crs)
        x[at], y[at] = shapely.bounds(shapes)[:, :2].T
        encoded = pl.Series(SHAPE, shapely.to_wkb(shapes).tolist(), pl.Binary)
        rows = rows.drop(RADIUS, strict=False).with_columns(spread(encoded, at, rows.height))
    return rows.with_columns(pl.Series(X, x, nan_to_null=True), pl.Series(Y, y, nan_to_null=True))


def wkb_of(geometries: Geometries) -> pl.Series:
    """Of Shapely objects. Points are packed from their coordinates, which is far quicker."""
    kinds = shapely.get_type_id(geometries)
    if kinds.max(initial=-1) == shapely.GeometryType.POINT:
        xy, at = shapely.get_coordinates(geometries), np.flatnonzero(kinds >= 0)
        if len(xy) == len(at) and shapely.get_coordinate_dimension(geometries).max() == 2:
            return spread(_packed(_POINT, xy), at, len(kinds))
    return pl.Series(shapely.to_wkb(geometries).tolist(), dtype=pl.Binary)


def leg_shapes(x0: Floats, y0: Floats, x1: Floats, y1: Floats) -> pl.Series:
    """WKB lines, split at the antimeridian. Null where an end is NaN or both are the same."""
    leg, ends, begin, end = segments(x0, y0, x1, y1)
    whole = (begin == 0) & (end == 1)
    header = np.frombuffer(_LINE_OF_TWO, dtype=np.uint8)
    firsts, seconds = ends[end < 1], ends[begin > 0]
    halves = np.hstack(
        [firsts.view(np.uint8), np.tile(header, (len(seconds), 1)), seconds.view(np.uint8)]
    )
    lines = [_packed(_LINE_OF_TWO, ends[whole]), _packed(_TWO_LINES + _LINE_OF_TWO, halves)]
    return spread(pl.concat(lines), np.concatenate([leg[whole], leg[end < 1]]), len(x0)).alias(
        SHAPE
    )


def ring_shapes(rings: Floats) -> pl.Series:
    """WKB polygons, from the longitude and latitude of each vertex of each closed ring."""
    count, vertices, _ = rings.shape
    return _packed(_ONE_RING + vertices.to_bytes(4, "little"), rings.reshape(count, 2 * vertices))


def spread(values: pl.Series, at: Ints, length: int) -> pl.Series:
    """A column with these values at these rows, and null elsewhere."""
    if np.array_equal(at, np.arange(length)):
        # Gathering copies every shape.
        return values
    source = np.full(length, len(values), dtype=np.uint32)
    source[at] = np.arange(len(values))
    return values.extend_constant(None, 1).gather(source)


def _small_circles(rows: pl.DataFrame) -> pl.Series:
    """WKB for the points with a radius that need no Shapely, and null for other rows."""
    x, y, metres = (floats(rows[name]) for name in (X, Y, RADIUS))
    is_point = rows[SHAPE].is_null().to_numpy() if SHAPE in rows else True
    at = np.flatnonzero(is_point & are_small_circles(x, y, metres))
    parts = np.array_split(at, len(at) // _CIRCLES_AT_ONCE + 1)
    drawn = (ring_shapes(circle_rings(x[part], y[part], metres[part])) for part in parts)
    return spread(pl.concat(drawn), at, rows.height)


def _encoded(
    rows: pl.DataFrame,
    points: pl.Expr,
    encode: Callable[[Geometries], Geometries],
    kind: pl.DataType,
    drawn: tuple[str, ...] = (SHAPE, RADIUS),
) -> pl.Series:
    """`points`, but for the rows with a value in a `drawn` column, which go through Shapely."""
    tests = {SHAPE: pl.col(SHAPE).is_not_null(), RADIUS: pl.col(RADIUS) > 0}
    if needed := [tests[name] for name in drawn if name in rows]:
        at = rows.select(pl.arg_where(pl.any_horizontal(needed))).to_series().to_numpy()
        shapes = Shapes.of(rows.select(name for name in POSITION if name in rows)[at])
        encoded = pl.Series(encode(outlines(shapes)).tolist(), dtype=kind)
        points = pl.coalesce(spread(encoded, at, rows.height), points)
    return rows.select(geometry=pl.when(pl.col(X).is_finite()).then(points)).to_series()


def _packed(header: bytes, values: NDArray[Any]) -> pl.Series:
    """Per row of `values`, the header and then the row's bytes."""
    import pyarrow as pa

    body = np.ascontiguousarray(values).view(np.uint8)
    packed = np.empty((len(body), len(header) + body.shape[1]), dtype=np.uint8)
    packed[:, : len(header)] = np.frombuffer(header, dtype=np.uint8)
    packed[:, len(header) :] = body
    starts = np.arange(len(body) + 1, dtype=np.int64) * packed.shape[1]
    buffers = [None, pa.py_buffer(starts), pa.py_buffer(packed.ravel())]
    return from_arrow(pa.Array.from_buffers(pa.large_binary(), len(body), buffers))
