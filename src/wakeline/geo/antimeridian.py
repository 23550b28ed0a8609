"""Shapes and legs that cross the antimeridian, cut into parts that lie within -180 to 180."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from wakeline.core.kernel import Flags, Floats, Ints
from wakeline.geo.repair import areas_of, collect, enclosed, rebuild
from wakeline.geo.shapes import WORLD, Geometries, Paths, single_parts


def crosses(geometries: Geometries) -> Flags:
    """Which have an edge across the antimeridian, or reach beyond it."""
    west, _, east, _ = shapely.bounds(geometries).T
    crossing = (west < -180) | (east > 180)
    wide = np.flatnonzero(east - west > 180)
    paths = Paths.of(geometries[wide])
    step = np.abs(np.diff(paths.xy[:, 0]))
    jumps = paths.starts_edge[:-1] & (step > 180) & (step != 360)
    owner = np.repeat(paths.owner[paths.part], paths.length)
    crossing[wide[owner[:-1][jumps]]] = True
    return np.asarray(crossing)


def split(geometry: BaseGeometry) -> BaseGeometry:
    """A valid geometry with the same ground, cut where it crosses."""
    cut = rebuild(geometry, _ring_area, _line_parts)
    if not cut.is_empty:
        return cut
    rings = shapely.get_rings(single_parts(np.array([geometry]))[0])
    return collect([_line_parts(shapely.get_coordinates(ring)) for ring in rings])


def fault(geometry: BaseGeometry) -> str | None:
    """What is invalid about a geometry that crosses, once its rings run without a jump."""
    for part in single_parts(np.array([geometry]))[0]:
        for ring in shapely.get_rings(part):
            xy = shapely.get_coordinates(ring)
            if len(xy) < 4:
                continue
            laps = _laps(xy[:, 0], closed=True)
            unbroken = shapely.Polygon(xy + np.outer(laps, (360, 0)))
            if laps[-1] == 0 and not unbroken.is_valid:
                return shapely.is_valid_reason(unbroken)
    return None


def centres(geometries: Geometries) -> tuple[Floats, Floats]:
    """Centroids. Parts on both sides of the antimeridian count as neighbours."""
    centre = shapely.centroid(geometries)
    west, _, east, _ = shapely.bounds(geometries).T
    for row in np.flatnonzero((east - west > 180) & (shapely.get_num_geometries(geometries) > 1)):
        parts = single_parts(geometries[row : row + 1])[0]
        western = shapely.bounds(parts)[:, 2] <= 0
        parts[western] = shapely.transform(parts[western], lambda xy: np.add(xy, (360, 0)))
        joined = shapely.GeometryCollection(list(parts))
        if joined.bounds[2] - joined.bounds[0] < east[row] - west[row]:
            centre[row] = joined.centroid
    x = shapely.get_x(centre)
    return np.where(x > 180, x - 360, x), shapely.get_y(centre)


def _laps(x: Floats, *, closed: bool) -> Floats:
    """Per vertex, how many times 360 must be added for its path to run without a jump."""
    if x.min() >= 0 or x.max() <= 0:  # as in 100 to 300, which already runs without one
        return np.zeros(len(x))
    step = np.diff(x)
    jumps = np.where(np.abs(step) > 180, -np.round(step / 360), 0)
    # An edge from -180 to 180 spans the world, unless the ring only closes if it does not.
    spanning = np.where(np.abs(step) == 360, 0, jumps)
    if not (closed and spanning.sum() != 0 and jumps.sum() == 0):
        jumps = spanning
    return np.concatenate([[0], np.cumsum(jumps)])


def _views(xy: Floats, laps: Floats) -> Iterator[Floats]:
    """The path, moved so that each of its laps in turn lies within -180 to 180."""
    unbroken = xy[:, 0] + 360 * laps
    first, last = (int((end + 180) // 360) for end in (unbroken.min(), unbroken.max()))
    for lap in range(first, last + 1):
        # Moved in one step, so the vertices in view keep their exact values.
        yield xy + np.outer(laps - lap, (360, 0))


def _ring_area(ring: Floats) -> BaseGeometry:
    laps = _laps(ring[:, 0], closed=True)
    if laps[-1] != 0:
        ring, laps = _closed_over_pole(ring, laps)
    return shapely.union_all(
        [areas_of(enclosed(view).intersection(WORLD)) for view in _views(ring, laps)]
    )


def _closed_over_pole(ring: Floats, laps: Floats) -> tuple[Floats, Floats]:
    """A ring that goes round the world encloses the nearer pole."""
    mean_latitude = np.trapezoid(ring[:, 1], ring[:, 0] + 360 * laps) / (360 * laps[-1])
    pole = 90.0 if mean_latitude >= 0 else -90.0
    # From the vertex nearest the pole, the way there meets no edge.
    top = int(np.argmax(ring[:-1, 1] * pole))
    over = (ring[top, 0], pole)
    ring = np.vstack([ring[top:-1], ring[: top + 1], over, over, ring[top]])
    laps = np.concatenate([laps[top:-1], laps[: top + 1] + laps[-1]])
    return ring, np.concatenate([laps, laps[[-1, 0, 0]]])


def _line_parts(line: Floats) -> BaseGeometry:
    """Cut without an overlay, since that would also cut a line wherever it crosses itself."""
    laps = _laps(line[:, 0], closed=False)
    runs: list[tuple[int, list[tuple[float, float]]]] = []
    for (x0, y0, lap0), (x1, y1, lap1) in pairwise(np.column_stack([line, laps]).tolist()):
        start, end = x0 + 360 * lap0, x1 + 360 * lap1
        first, last = int((start + 180) // 360), int((end + 180) // 360)
        if start == end and runs:  # along the antimeridian, stay on the same side
            first = last = runs[-1][0]
        way = 1 if last >= first else -1
        for lap in range(first, last + way, way):
            a, b = (x0 + 360 * (lap0 - lap), y0), (x1 + 360 * (lap1 - lap), y1)
            stretch = [_held_in(a, b), _held_in(b, a)]
            if stretch[0] == stretch[1]:
                continue
            if runs and runs[-1][0] == lap:
                runs[-1][1].append(stretch[1])
            else:
                runs.append((lap, stretch))
    if not runs:
        return shapely.Point((line[0, 0] + 180) % 360 - 180, line[0, 1])
    return collect([shapely.LineString(vertices) for _, vertices in runs])


def _held_in(end: tuple[float, float], other: tuple[float, float]) -> tuple[float, float]:
    """The end of an edge, or where the edge leaves -180 to 180 on the way there."""
    x = min(max(end[0], -180), 180)
    if x == end[0]:
        return end
    return x, other[1] + (end[1] - other[1]) * (x - other[0]) / (end[0] - other[0])


class Segments(NamedTuple):
    """Legs, with each that crosses the antimeridian as two. Second halves come last."""

    leg: Ints
    # Rows of x0, y0, x1, y1.
    ends: Floats
    # The fractions of its leg at which each begins and ends.
    begin: Floats
    end: Floats


def segments(x0: Floats, y0: Floats, x1: Floats, y1: Floats) -> Segments:
    """The legs whose ends are known and differ, cut at the antimeridian.

    A leg is straight in longitude and latitude, and goes the short way round.
    """
    ends = np.column_stack([x0, y0, x1, y1]).astype(np.float64, copy=False)
    # An end on the antimeridian belongs to the side of the other end.
    far = np.flatnonzero(np.abs(x1 - x0) > 180)
    for end, other in ((0, 2), (2, 0)):
        on_it = far[np.abs(ends[far, end]) == 180]
        ends[on_it, end] = np.copysign(180, ends[on_it, other])
    width = np.abs(ends[:, 2] - ends[:, 0])
    leg = np.flatnonzero(width + np.abs(y1 - y0) > 0)
    ends, cut = ends.take(leg, axis=0), np.flatnonzero(width[leg] > 180)

    from_x, from_y, to_x, to_y = ends[cut].T
    side = np.copysign(180, from_x)
    share = (side - from_x) / (to_x + 2 * side - from_x)
    meeting = from_y + share * (to_y - from_y)
    ends[cut, 2:] = np.column_stack([side, meeting])
    until = np.ones(len(leg) + len(cut))
    until[cut] = share
    return Segments(
        np.concatenate([leg, leg[cut]]),
        np.concatenate([ends, np.column_stack([-side, meeting, to_x, to_y])]),
        np.concatenate([np.zeros(len(leg)), share]),
        until,
    )
