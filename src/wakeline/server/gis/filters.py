"""A client's time and area, as conditions of a layer's `Query`."""

import operator
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
import shapely
from shapely.affinity import translate
from shapely.geometry.base import BaseGeometry

from wakeline.core.columns import END_TIME, X, Y
from wakeline.core.errors import ConfigError
from wakeline.core.run_context import Span
from wakeline.core.units import NEVER
from wakeline.geo.buffer import outlines
from wakeline.geo.shapes import WORLD, Geometries, Shapes
from wakeline.server.gis.features import ClientFields
from wakeline.store.layers import NUMBER, Box, LayerInfo, Query, QueryLimitError

# How the client's area stands to a row's geometry.
Relation = Callable[[Any, Geometries], Any]

_ROWS_A_TURN = 2_000


def during(query: Query, span: Span, fields: ClientFields) -> Query:
    """A row with an end time counts for as long as it lasts."""
    if fields.end is None:
        return replace(query, span=span)
    lasts = pl.col(END_TIME).fill_null(NEVER) >= span.start
    where = lasts if query.where is None else query.where & lasts
    return replace(query, span=Span(-NEVER, span.end), where=where)


def in_area(query: Query, info: LayerInfo, area: BaseGeometry, relation: Relation) -> Query:
    """Only rows with a position for which the relation holds."""
    if info.geometry is None:
        raise ConfigError("The layer is a table, with no geometry.")
    is_apart = relation is shapely.disjoint
    if area.is_empty and not is_apart:
        return replace(query, where=pl.col(NUMBER) < 0)
    box = None if is_apart else _bounds(area)
    if info.geometry == "point" and relation is shapely.intersects and _is_box(area):
        return replace(query, box=box)

    def exact(rows: pl.DataFrame) -> pl.Series:
        # A copy for each call: GEOS builds a prepared geometry's index lazily, with no lock.
        prepared = shapely.from_wkb(area.wkb)
        shapely.prepare(prepared)
        found = []
        for some in rows.iter_slices(_ROWS_A_TURN):
            if query.deadline and time.monotonic() > query.deadline:
                raise QueryLimitError("The query took too long.", hint="Give a simpler geometry.")
            found.append(_related(prepared, Shapes.of(some), relation))
        return pl.Series(np.concatenate(found))

    return replace(query, box=box, exact=exact)


def passing(rows: pl.DataFrame, query: Query) -> pl.DataFrame:
    """Of rows in hand, those that pass the query's condition and lie in its area."""
    if query.where is not None:
        rows = rows.filter(query.where)
    if query.exact and rows.height:
        return rows.filter(query.exact(rows))
    if box := query.box:
        across, along = pl.col(X), pl.col(Y)
        return rows.filter(
            across.is_between(box.west, box.east), along.is_between(box.south, box.north)
        )
    return rows


def envelopes_meet(area: BaseGeometry, shapes: Geometries) -> Any:
    boxes = shapely.box(*shapely.bounds(shapes).T)
    return np.any([shapely.intersects(each.envelope, boxes) for each in _sides(area)], axis=0)


def box_of(west: float, south: float, east: float, north: float) -> BaseGeometry:
    """In degrees. One whose west is beyond its east crosses the antimeridian."""
    east += 360 * (west > east)
    if east - west >= 360:
        west, east = -180, 180
    laps = (west + 180) // 360 if abs(west) > 180 else 0
    south, north = max(south, -91), min(north, 91)
    corners = [(west - 360 * laps, south), (east - 360 * laps, north)]
    if any(map(operator.eq, *corners)):
        return wrapped(shapely.MultiPoint(corners).convex_hull)
    return wrapped(shapely.box(*corners[0], *corners[1]))


def wrapped(area: BaseGeometry) -> BaseGeometry:
    """A web map that is panned round the world sends longitudes beyond 180."""
    if area.is_empty or WORLD.covers(area):
        return area
    laps = (translate(area, 360 * lap) for lap in range(-2, 3))
    return shapely.union_all([WORLD.intersection(each) for each in laps])


def _related(area: BaseGeometry, shapes: Shapes, relation: Relation) -> Any:
    if relation is shapely.intersects and shapes.geometries is None and shapes.radius is None:
        return shapely.intersects_xy(area, shapes.x, shapes.y)
    return relation(area, outlines(shapes))


def _is_box(area: BaseGeometry) -> bool:
    return area.geom_type == "Polygon" and bool(area.equals(area.envelope))


def _sides(area: BaseGeometry) -> list[BaseGeometry]:
    """Its western and its eastern half if it was cut at the antimeridian, or else itself."""
    west, _, east, _ = area.bounds
    parts = shapely.get_parts(area)
    lefts, _, rights, _ = shapely.bounds(parts).T
    halves = (rights < 0, lefts > 0)
    if (west, east) != (-180, 180) or not (halves[0] | halves[1]).all():
        return [area]
    return [shapely.GeometryCollection(list(parts[half])) for half in halves]


def _bounds(area: BaseGeometry) -> Box:
    sides = _sides(area)
    _, south, _, north = area.bounds
    return Box(sides[-1].bounds[0], south, sides[0].bounds[2], north)
