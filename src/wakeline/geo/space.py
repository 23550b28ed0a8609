"""Positions as points in space, where neither the antimeridian nor a pole is special."""

import math

import numpy as np

from wakeline.core.kernel import Floats, frozen
from wakeline.geo.distance import DEGREE, ECCENTRICITY_SQUARED, EQUATOR_RADIUS

_MEAN_RADIUS = 6_371_008.8


def in_space(x: Floats, y: Floats) -> Floats:
    """For each position, three coordinates in metres from the centre of the earth."""
    east, north = x * DEGREE, y * DEGREE
    sine = np.sin(north)
    normal = _normal(sine)
    across, up = normal * np.cos(north), normal * (1 - ECCENTRICITY_SQUARED) * sine
    return frozen(np.column_stack([across * np.cos(east), across * np.sin(east), up]))


def on_ground(points: Floats) -> tuple[Floats, Floats]:
    """The longitude and latitude over each point in space."""
    a, b, up = points.T
    across = np.hypot(a, b) * (1 - ECCENTRICITY_SQUARED)
    return np.degrees(np.arctan2(b, a)), np.degrees(np.arctan2(up, across))


def parallel_radius(y: Floats) -> Floats:
    """Metres from the earth's axis."""
    north = np.radians(y)
    return np.asarray(_normal(np.sin(north)) * np.cos(north))


def chord(metres: float) -> float:
    """How far apart in space two positions are that are this far apart on the ground.

    It is right to a part in a million up to 250 km.
    """
    return 2 * _MEAN_RADIUS * math.sin(min(metres / (2 * _MEAN_RADIUS), math.pi / 2))


def _normal(sine: Floats) -> Floats:
    return np.asarray(EQUATOR_RADIUS / np.sqrt(1 - ECCENTRICITY_SQUARED * sine * sine))
