"""The loop that measures each leg of a track, in metres and seconds."""

from enum import IntEnum
from typing import Any

import numpy as np

from wakeline.core.kernel import Codes, Floats, Indexes, Ints, Records, inline, kernel
from wakeline.core.moments import FIRST, LATE
from wakeline.core.units import SECOND
from wakeline.geo.distance import bearing, distance
from wakeline.geo.prefetch import prefetch_ahead


class Measure(IntEnum):
    """In the order of the fields, which are named after these."""

    DISTANCE = 0
    DURATION = 1
    SPEED = 2
    BEARING = 3
    ACCELERATION = 4
    TOTAL_DISTANCE = 5
    TOTAL_DURATION = 6
    MIN_DISTANCE = 7
    MAX_DISTANCE = 8
    AVG_DISTANCE = 9
    MIN_DURATION = 10
    MAX_DURATION = 11
    AVG_DURATION = 12
    MIN_SPEED = 13
    MAX_SPEED = 14
    AVG_SPEED = 15
    MIN_ACCELERATION = 16
    MAX_ACCELERATION = 17
    AVG_ACCELERATION = 18
    IDLING = 19
    IDLE = 20
    CLIMB = 21
    SLOPE = 22
    TOTAL_CLIMB = 23
    FROM_X = 24
    FROM_Y = 25


_MEASURES = len(Measure)

TRACK = np.dtype(
    [
        ("observations", np.int64),
        ("time", np.int64),
        ("x", np.float64),
        ("y", np.float64),
        ("z", np.float64),
        ("anchor_time", np.int64),
        ("anchor_x", np.float64),
        ("anchor_y", np.float64),
    ]
)
_METRES, _SECONDS, _ACCELERATION, _CLIMB = range(4)


def ring(legs: int) -> np.dtype[Any]:
    """Room for a track's last legs. Leg n is at n modulo their number."""
    return np.dtype((np.float64, (legs, 4)))


@kernel
def follow(
    tracks: Records,
    rings: Floats,
    kinds: Codes,
    slots: Indexes,
    times: Ints,
    xs: Floats,
    ys: Floats,
    zs: Floats,
    wanted: Ints,
    idle_distance: float,
    idle_time: int,
) -> Floats:
    """One row of values for each wanted measure, with NaN for null."""
    table = np.full((len(wanted), len(kinds)), np.nan)
    values = np.empty(_MEASURES)
    wants_bearing = _wants(wanted, Measure.BEARING, Measure.BEARING)
    wants_idling = _wants(wanted, Measure.IDLING, Measure.IDLE)
    wants_history = _wants(wanted, Measure.TOTAL_DISTANCE, Measure.AVG_ACCELERATION) or _wants(
        wanted, Measure.TOTAL_CLIMB, Measure.TOTAL_CLIMB
    )

    for at in range(len(kinds)):
        slot, time, x, y = slots[at], times[at], xs[at], ys[at]
        prefetch_ahead(tracks, slots, at)
        prefetch_ahead(rings, slots, at)
        track = tracks[slot]
        if kinds[at] == FIRST:
            track["observations"] = 0
        leg = track["observations"] - 1
        if kinds[at] == LATE or np.isnan(x) or (leg >= 0 and time == track["time"]):
            continue
        z = zs[at] if len(zs) else np.nan

        stays = leg >= 0 and wants_idling
        if not (stays and distance(track["anchor_x"], track["anchor_y"], x, y) <= idle_distance):
            track["anchor_time"], track["anchor_x"], track["anchor_y"] = time, x, y

        if leg >= 0:
            metres = distance(track["x"], track["y"], x, y)
            _add_leg(
                rings, slot, leg, metres, (time - track["time"]) / SECOND, z - track["z"], values
            )
            values[Measure.FROM_X.value], values[Measure.FROM_Y.value] = track["x"], track["y"]
            if wants_bearing:
                values[Measure.BEARING.value] = bearing(track["x"], track["y"], x, y)
            if wants_history:
                _sum_up(rings, slot, leg, values)
            if wants_idling:
                anchored = time - track["anchor_time"]
                values[Measure.IDLING.value] = 0 < anchored >= idle_time
                values[Measure.IDLE.value] = anchored / SECOND if anchored >= idle_time else 0.0
            for column in range(len(wanted)):
                table[column, at] = values[wanted[column]]

        track["observations"] += 1
        track["time"], track["x"], track["y"], track["z"] = time, x, y, z
    return table


@inline
def _wants(wanted: Ints, first: Measure, last: Measure) -> bool:
    found = False
    for measure in wanted:
        found = found or first.value <= measure <= last.value
    return found


@inline
def _add_leg(
    rings: Floats, slot: int, leg: int, metres: float, seconds: float, climb: float, values: Floats
) -> None:
    size = rings.shape[1]
    here = leg % size
    speed, acceleration = metres / seconds, np.nan
    if leg > 0 and size > 1:
        before = here - 1 if here else size - 1
        acceleration = (
            speed - rings[slot, before, _METRES] / rings[slot, before, _SECONDS]
        ) / seconds
    values[Measure.DISTANCE.value] = rings[slot, here, _METRES] = metres
    values[Measure.DURATION.value] = rings[slot, here, _SECONDS] = seconds
    values[Measure.ACCELERATION.value] = rings[slot, here, _ACCELERATION] = acceleration
    values[Measure.CLIMB.value] = rings[slot, here, _CLIMB] = climb
    values[Measure.SPEED.value] = speed
    values[Measure.SLOPE.value] = climb / metres if metres > 0 else np.nan


@inline
def _sum_up(rings: Floats, slot: int, newest: int, values: Floats) -> None:
    """The statistics of the legs in the history, added up oldest first."""
    size = rings.shape[1]
    count = min(newest + 1, size)
    for measure in range(Measure.TOTAL_DISTANCE.value, Measure.AVG_ACCELERATION.value + 1):
        values[measure] = np.nan
    values[Measure.TOTAL_CLIMB.value] = np.nan
    metres = seconds = accelerations = 0.0

    for age in range(count - 1, -1, -1):
        leg = (newest - age) % size
        length, duration = rings[slot, leg, _METRES], rings[slot, leg, _SECONDS]
        metres, seconds = metres + length, seconds + duration
        _widen(values, Measure.MIN_DISTANCE, length)
        _widen(values, Measure.MIN_DURATION, duration)
        _widen(values, Measure.MIN_SPEED, length / duration)
        # The oldest leg's acceleration rests on an observation from before the history.
        if age < count - 1:
            accelerations += rings[slot, leg, _ACCELERATION]
            _widen(values, Measure.MIN_ACCELERATION, rings[slot, leg, _ACCELERATION])
        climb, climbed = rings[slot, leg, _CLIMB], values[Measure.TOTAL_CLIMB.value]
        if not np.isnan(climb):
            values[Measure.TOTAL_CLIMB.value] = climb if np.isnan(climbed) else climbed + climb

    values[Measure.TOTAL_DISTANCE.value], values[Measure.TOTAL_DURATION.value] = metres, seconds
    values[Measure.AVG_DISTANCE.value] = metres / count
    values[Measure.AVG_DURATION.value] = seconds / count
    values[Measure.AVG_SPEED.value] = metres / seconds
    if count > 1:
        values[Measure.AVG_ACCELERATION.value] = accelerations / (count - 1)


@inline
def _widen(values: Floats, least: Measure, value: float) -> None:
    """Take a value into a minimum and the maximum that follows it."""
    values[least.value] = np.fmin(values[least.value], value)
    values[least.value + 1] = np.fmax(values[least.value + 1], value)
