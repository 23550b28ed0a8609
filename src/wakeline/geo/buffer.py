"""Geodesic buffers: all that lies within some metres of a geometry, as a polygon.

Small circles are drawn by a series that needs no trigonometry for each vertex.
"""

import math

import numpy as np
import shapely

from wakeline.core.kernel import Flags, Floats, frozen, kernel
from wakeline.geo import antimeridian
from wakeline.geo.geodesic import DEGREE, ECCENTRICITY_SQUARED, EQUATOR_RADIUS, FLATTENING
from wakeline.geo.shapes import WORLD, Geometries, Shapes

# Of a circle. So many stay within 0.03% of the radius.
_SIDES = 128
# Clockwise from the east, and back to the very same vertex.
_ANGLES = np.arange(_SIDES + 1) % _SIDES * (-2 * math.pi / _SIDES)
_EAST, _NORTH = np.cos(_ANGLES), np.sin(_ANGLES)
# Up to this many degrees of longitude each way, the series is within 1 ppm of the radius.
_WIDEST = 0.5
# In metres. Rounding may tangle the ring of a smaller circle.
_LEAST_RADIUS = 0.001

_SIDES_A_QUARTER = _SIDES // 4
# As a share of the radius, that of a circle's sides.
_TOLERANCE = 3e-4
# Across this many degrees, a map centred on a shape is as true as that.
_TILE = 3.0
_METRES_A_DEGREE = EQUATOR_RADIUS * DEGREE
# In metres. Longer geodesics from one point cross each other, near its antipode.
_FARTHEST = math.pi * EQUATOR_RADIUS * (1 - FLATTENING)


def outlines(shapes: Shapes) -> Geometries:
    """Each as one Shapely object, with its radius drawn in. None where it has no position."""
    geometries = shapes.cores()
    return geometries if shapes.radius is None else buffers(geometries, shapes.radius)


def buffers(geometries: Geometries, metres: Floats) -> Geometries:
    """Each geometry grown by its distance. Those with a distance of 0 stay as they are."""
    west, south, east, north = shapely.bounds(geometries).T
    extent = np.maximum(east - west, north - south)
    is_circle = (extent == 0) & are_small_circles(west, south, metres)
    small = (metres > 0) & (extent <= _TILE) & ~is_circle
    grown = geometries.copy()
    rings = circle_rings(west[is_circle], south[is_circle], metres[is_circle])
    grown[is_circle] = shapely.polygons(rings)
    grown[small] = _local_buffers(geometries[small], metres[small])
    for row in np.flatnonzero((metres > 0) & (extent > _TILE)):
        tiles = _tiles(geometries[row])
        margins = _local_buffers(tiles, np.full(len(tiles), metres[row]))
        grown[row] = shapely.union_all([geometries[row], *margins])
    return grown


def _tiles(geometry: shapely.Geometry) -> Geometries:
    """The geometry in small pieces, less those deep in its inside."""
    west, south, east, north = shapely.bounds(geometry)
    x, y = np.meshgrid(np.arange(west, east + _TILE, _TILE), np.arange(south, north + _TILE, _TILE))
    boxes = np.ravel(shapely.box(x, y, x + _TILE, y + _TILE))
    shapely.prepare(geometry)
    on_border = shapely.intersects(geometry, boxes) & ~shapely.contains_properly(geometry, boxes)
    return np.asarray(shapely.intersection(geometry, boxes[on_border]))


def _local_buffers(geometries: Geometries, metres: Floats) -> Geometries:
    """Buffers drawn on an azimuthal equidistant map around each geometry."""
    if not len(geometries):
        return geometries
    import pyproj

    geod = pyproj.Geod(a=EQUATOR_RADIUS, f=FLATTENING)
    west, south, east, north = shapely.bounds(geometries).T
    centre = np.column_stack([west + east, south + north]) / 2
    # What is straight on one map bends on the other, and the more so nearer a pole.
    poleward = np.minimum(np.maximum(-south, north) + metres / _METRES_A_DEGREE, 89.95)
    bend_radius = EQUATOR_RADIUS * np.cos(np.radians(poleward))
    step = np.sqrt(8 * _TOLERANCE * np.maximum(metres, 10) * bend_radius)

    dense = shapely.segmentize(geometries, step / _METRES_A_DEGREE)
    xy, owner = shapely.get_coordinates(dense, return_index=True)
    # A vertex is repeated because pyproj takes an array of one for a scalar.
    ends = np.column_stack([centre[owner], xy])[np.r_[0, : len(xy)]]
    angle, _, reach = (each[1:] for each in geod.inv(*ends.T))
    angle = np.radians(angle)
    flat = shapely.set_coordinates(dense, (reach * [np.sin(angle), np.cos(angle)]).T)

    grown = shapely.segmentize(shapely.buffer(flat, metres, quad_segs=_SIDES_A_QUARTER), step)
    xy, owner = shapely.get_coordinates(grown, return_index=True)
    angle, reach = np.degrees(np.arctan2(*xy.T)), np.hypot(*xy.T)
    x, y, _ = geod.fwd(centre[owner, 0], centre[owner, 1], angle, reach)
    grown = shapely.set_coordinates(grown, np.column_stack([x, y]))
    grown[owner[reach > _FARTHEST]] = WORLD
    for row in np.flatnonzero(antimeridian.crosses(grown) | ~shapely.is_valid(grown)):
        grown[row] = antimeridian.split(grown[row])
    # A ring is taken to enclose the smaller part of the earth, and these may be the larger.
    for row in np.flatnonzero(metres > _FARTHEST / 3):
        if not shapely.intersects(grown[row], geometries[row]):
            grown[row] = WORLD.difference(grown[row])
    return np.asarray(grown)


def are_small_circles(x: Floats, y: Floats, metres: Floats) -> Flags:
    """Which circles `circle_rings` can draw. None of them is near a pole or the antimeridian."""
    degrees = metres / (EQUATOR_RADIUS * DEGREE * np.cos(y * DEGREE))
    is_narrow = (degrees > 0) & (degrees <= _WIDEST)
    return np.asarray(is_narrow & (metres >= _LEAST_RADIUS) & (np.abs(x) + 2 * degrees < 180))


def circle_rings(x: Floats, y: Floats, metres: Floats) -> Floats:
    """By circle and vertex, the longitude and latitude."""
    xy = np.empty((len(x), _SIDES + 1, 2))
    _draw(frozen(x), frozen(y), frozen(metres), xy)
    return xy


@kernel
def _draw(x: Floats, y: Floats, metres: Floats, xy: Floats) -> None:
    """Legendre's series for the end of a geodesic, to the third order."""
    for row in range(len(x)):
        sin, cos = math.sin(y[row] * DEGREE), math.cos(y[row] * DEGREE)
        tan, tan2 = sin / cos, (sin / cos) ** 2
        eta2 = ECCENTRICITY_SQUARED / (1 - ECCENTRICITY_SQUARED) * cos * cos
        arc = metres[row] / EQUATOR_RADIUS * math.sqrt(1 - ECCENTRICITY_SQUARED * sin * sin)
        # Each factor is named after its term, in the arcs east and north.
        een, enn = (1 + 3 * tan2 + eta2 * (1 - 9 * tan2)) / 6, (1 + 3 * tan2 + eta2) / 3
        eee, nnn = tan2 / 3, eta2 * (1 - tan2) / 2
        ee, nn = tan / 2, 1.5 * eta2 * tan
        x_scale, y_scale = 1 / (cos * DEGREE), (1 + eta2) / DEGREE
        for vertex in range(_SIDES + 1):
            e, n = arc * _EAST[vertex], arc * _NORTH[vertex]
            across = e * (1 + n * (tan + n * enn) - e * e * eee)
            up = n - e * e * (ee + n * een) - n * n * (nn + n * nnn)
            xy[row, vertex, 0] = x[row] + across * x_scale
            xy[row, vertex, 1] = y[row] + up * y_scale
