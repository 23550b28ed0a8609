"""A place that a client asks about, as a condition of the store's."""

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

from wakeline.core.columns import X, Y
from wakeline.core.errors import ConfigError
from wakeline.geo.buffer import outlines
from wakeline.geo.shapes import Geometries, Shapes
from wakeline.store.layers import NUMBER, Box, LayerInfo, Query, QueryLimitError

# How the place stands to a row's geometry.
Relation = Callable[[Any, Geometries], Any]

_ROWS_A_TURN = 2_000
_WORLD = shapely.box(-180, -90, 180, 90)


def in_place(query: Query, info: LayerInfo, place: BaseGeometry, relation: Relation) -> Query:
    """Only rows with a position for which the relation holds."""
    if info.geometry is None:
        raise ConfigError("The layer is a table, with no geometry.")
    is_apart = relation is shapely.disjoint
    if place.is_empty and not is_apart:
        return replace(query, where=pl.col(NUMBER) < 0)
    box = None if is_apart else _bounds(place)
    if info.geometry == "point" and relation is shapely.intersects and _is_box(place):
        return replace(query, box=box)

    def exact(rows: pl.DataFrame) -> pl.Series:
        # A copy for each call: GEOS builds a prepared geometry's index lazily, with no lock.
        prepared = shapely.from_wkb(place.wkb)
        shapely.prepare(prepared)
        found = []
        for some in rows.iter_slices(_ROWS_A_TURN):
            if query.deadline and time.monotonic() > query.deadline:
                raise QueryLimitError("The query took too long.", hint="Give a simpler geometry.")
            found.append(_related(prepared, Shapes.of(some), relation))
        return pl.Series(np.concatenate(found))

    return replace(query, box=box, exact=exact)


def passing(rows: pl.DataFrame, query: Query) -> pl.DataFrame:
    """Of rows in hand, those that pass the query's condition and lie in its place."""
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


def envelopes_meet(place: BaseGeometry, shapes: Geometries) -> Any:
    boxes = shapely.box(*shapely.bounds(shapes).T)
    return np.any([shapely.intersects(each.envelope, boxes) for each in _sides(place)], axis=0)


def box_of(west: float, south: float, east: float, north: float) -> BaseGeometry:
    """In degrees. One whose west is beyond its east crosses the antimeridian."""
    east += 360 * (west > east)
    if east - west >= 360:
        west, east = -180, 180
    laps = (west + 180) // 360 if abs(west) > 180 else 0
    south, north = max(south, -91), min(north, 91)
    corners = [(west - 360 * laps, south), (east - 360 * laps, north)]
    if any(map(operator.eq, *corners)):
        return on_the_map(shapely.MultiPoint(corners).convex_hull)
    return on_the_map(shapely.box(*corners[0], *corners[1]))


def on_the_map(place: BaseGeometry) -> BaseGeometry:
    """A web map that is panned round the world sends longitudes beyond 180."""
    if place.is_empty or _WORLD.covers(place):
        return place
    laps = (translate(place, 360 * lap) for lap in range(-2, 3))
    return shapely.union_all([_WORLD.intersection(each) for each in laps])


def _related(place: BaseGeometry, shapes: Shapes, relation: Relation) -> Any:
    if relation is shapely.intersects and shapes.geometries is None and shapes.radius is None:
        return shapely.intersects_xy(place, shapes.x, shapes.y)
    return relation(place, outlines(shapes))


def _is_box(place: BaseGeometry) -> bool:
    return place.geom_type == "Polygon" and bool(place.equals(place.envelope))


def _sides(place: BaseGeometry) -> list[BaseGeometry]:
    """Its western and its eastern half if it was cut at the antimeridian, or else itself."""
    west, _, east, _ = place.bounds
    parts = shapely.get_parts(place)
    lefts, _, rights, _ = shapely.bounds(parts).T
    halves = (rights < 0, lefts > 0)
    if (west, east) != (-180, 180) or not (halves[0] | halves[1]).all():
        return [place]
    return [shapely.GeometryCollection(list(parts[half])) for half in halves]


def _bounds(place: BaseGeometry) -> Box:
    sides = _sides(place)
    _, south, _, north = place.bounds
    return Box(sides[-1].bounds[0], south, sides[0].bounds[2], north)
