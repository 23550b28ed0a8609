"""Small geodesic circles, drawn by a series that needs no trigonometry for each vertex."""

import math

import numpy as np

from wakeline.core.kernel import Flags, Floats, frozen, kernel
from wakeline.geo.distance import DEGREE, ECCENTRICITY_SQUARED, EQUATOR_RADIUS

# So many stay within 0.03% of the radius.
SIDES = 128
# Clockwise from the east, and back to the very same vertex.
_ANGLES = np.arange(SIDES + 1) % SIDES * (-2 * math.pi / SIDES)
_EAST, _NORTH = np.cos(_ANGLES), np.sin(_ANGLES)
# Up to this many degrees of longitude each way, the series is within 1 ppm of the radius.
_WIDEST = 0.5
# In metres. Rounding may tangle the ring of a smaller circle.
_LEAST_RADIUS = 0.001


def are_small(x: Floats, y: Floats, metres: Floats) -> Flags:
    """Which circles `rings` can draw. None of them is near a pole or the antimeridian."""
    degrees = metres / (EQUATOR_RADIUS * DEGREE * np.cos(y * DEGREE))
    is_narrow = (degrees > 0) & (degrees <= _WIDEST)
    return np.asarray(is_narrow & (metres >= _LEAST_RADIUS) & (np.abs(x) + 2 * degrees < 180))


def rings(x: Floats, y: Floats, metres: Floats) -> Floats:
    """By circle and vertex, the longitude and latitude."""
    xy = np.empty((len(x), SIDES + 1, 2))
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
        for vertex in range(SIDES + 1):
            e, n = arc * _EAST[vertex], arc * _NORTH[vertex]
            across = e * (1 + n * (tan + n * enn) - e * e * eee)
            up = n - e * e * (ee + n * een) - n * n * (nn + n * nnn)
            xy[row, vertex, 0] = x[row] + across * x_scale
            xy[row, vertex, 1] = y[row] + up * y_scale
