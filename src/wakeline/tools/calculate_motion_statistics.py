from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from enum import IntEnum
from typing import Any, Literal

import numpy as np
import polars as pl
from pydantic import Field

from wakeline.core.frames import series_of
from wakeline.core.kernel import prefetch_ahead
from wakeline.core.units import METRES, METRES_A_SECOND
from wakeline.geo.encode import leg_shapes, spread
from wakeline.geo.geodesic import bearing, distance, distances
from wakeline.plugin import (
    FIRST,
    LATE,
    SECOND,
    SHAPE,
    AddedFields,
    Codes,
    ComputingTool,
    ConfigError,
    Context,
    Distance,
    Duration,
    Floats,
    Indexes,
    Ints,
    Key,
    OneOrMore,
    Operator,
    Records,
    Schema,
    StatefulTool,
    TrackEvents,
    TrackOperator,
    Traits,
    X,
    Y,
    Z,
    floats,
    frozen,
    inline,
    kernel,
    quantity,
    suggest,
)
from wakeline.tools.shared.lines import line_geometry

_TRACK_STATE = np.dtype(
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
_METRES, _SECONDS = range(2)

_BLOCK = 256
_NO_HEIGHTS, _NO_CLIMBS = frozen(np.empty(0)), np.empty((0, 0))


class _Measure(IntEnum):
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


_MEASURES = len(_Measure)


class CalculateMotionStatistics(ComputingTool, StatefulTool):
    """Passes every row, with how its track moved: over the last leg and over a short history.

    | Fields | Meaning |
    |---|---|
    | `distance_m`, `duration_s`, `speed_mps` | since the previous observation |
    | `bearing_deg` | the initial bearing, 0 to 360 from north; null where it did not move |
    | `acceleration_mps2` | the change of speed over this leg's duration; needs a history of 3 |
    | `total_distance_m`, `total_duration_s` | over the legs in the history |
    | `min_`, `max_`, `avg_` | of distance, duration, speed and acceleration in the history |
    | `idling`, `idle_s` | whether and how long it has stayed near one anchor; else 0 |
    | `climb_m`, `slope`, `total_climb_m` | with `z`: rise, rise over distance, net rise |

    `avg_speed_mps` is total distance over total duration. The anchor is the track's first
    position, and moves to any position farther than `idle_distance` from it. A first row has
    nulls. So has a late row, one with no position, and one with the same time as the one before,
    and those do not enter the history. A line or polygon moves as its centre does.

    ```yaml
    motion: {tool: calculate_motion_statistics, history: 5, speed_unit: kn}
    ```
    """

    kind = "calculate_motion_statistics"
    group = "Tracks"
    traits = Traits("track", passes_rows=True, keeps_keys=True)

    history: int = Field(default=3, ge=2, le=1000)
    """How many observations are looked at, this one included: 2 to 1000. Each takes 16 bytes
    a track, or 24 with `z`."""
    fields: OneOrMore[str] = ()
    """Computes only these, named with their units but without `prefix`. By default all."""
    speed_unit: Literal["mps", "kmh", "mph", "kn"] = "mps"
    """Changes the values and endings of the speeds."""
    distance_unit: Literal["m", "km", "ft", "mi", "nmi"] = "m"
    """Changes the values and endings of the distances. Climbs stay in metres."""
    idle_distance: Distance = quantity("25 m")
    """How far a track may drift from its anchor and still idle."""
    idle_time: Duration = quantity("5 min")
    """How long it must stay there first."""
    geometry: Literal["position", "leg", "trail"] = "position"
    """`leg` makes each row's geometry the line from the previous position, and `trail` the line
    through its `history`. It is a point where the track did not move, and none where the row has
    nulls."""

    @property
    def needs(self) -> Set[Key]:
        return {"track", "time", "position"}

    def build(self, context: Context) -> Sequence[Operator]:
        chosen = self._chosen(context.schema)
        kinds = {
            name: pl.Boolean() if measure == _Measure.IDLING else pl.Float64()
            for name, (measure, _) in chosen.items()
        }
        results = AddedFields(context.schema, kinds, self.prefix)
        measures = [measure for measure, _ in chosen.values()]
        schema = results.schema
        if self.geometry != "position":
            measures += [_Measure.FROM_X, _Measure.FROM_Y]
            schema = schema.without([Z]).with_columns({SHAPE: pl.Binary()})
            schema = replace(
                schema, keys=replace(schema.keys, x=None, y=None, z=None, geometry=None)
            )
        wanted = frozen(np.array(measures, np.int64))

        def follow(events: TrackEvents) -> pl.DataFrame:
            rows = events.rows
            table = _measure_legs(
                events.state["track"],
                events.state["ring"],
                events.state.get("climbs", _NO_CLIMBS),
                events.kind,
                events.slot,
                events.time,
                floats(rows[X]),
                floats(rows[Y]),
                floats(rows[Z]) if Z in rows else _NO_HEIGHTS,
                wanted,
                self.idle_distance,
                self.idle_time,
            )
            values = {}
            for (name, (_, unit)), column in zip(chosen.items(), table, strict=False):
                scaled = column if unit == 1 else column / unit
                values[name] = series_of(name, scaled, nan_to_null=True).cast(kinds[name])
            rows = results.add(rows, values)
            if self.geometry == "trail":
                return _as_trails(rows, events, table[-2], table[-1])
            return _as_legs(rows, table[-2], table[-1]) if self.geometry == "leg" else rows

        # Room for a track's last legs. Leg n is at n modulo their number.
        ring = np.dtype((np.float64, (self.history - 1, 2)))
        arrays: dict[str, np.dtype[Any]] = {"track": _TRACK_STATE, "ring": ring}
        if Z in context.schema.columns:
            arrays["climbs"] = np.dtype((np.float64, (self.history - 1,)))
        if self.geometry == "trail":
            places = np.dtype((np.float64, (self.history - 1, 2)))
            arrays |= {"trail": places, "trail legs": np.dtype(np.int64)}
        # A step that is edited to draw trails starts them where its tracks are.
        optional = frozenset({"trail", "trail legs"})
        return [
            TrackOperator(
                "motion",
                schema,
                follow,
                self.time_window,
                arrays=arrays,
                optional_arrays=optional,
                lacking_arrays=_lacking,
            )
        ]

    def _chosen(self, schema: Schema) -> dict[str, tuple[_Measure, float]]:
        """By field, what it measures and the size of its unit."""
        units = {
            "distance": (f"_{self.distance_unit}", METRES[self.distance_unit]),
            "speed": (f"_{self.speed_unit}", METRES_A_SECOND[self.speed_unit]),
            "duration": ("_s", 1.0),
            "idle": ("_s", 1.0),
            "bearing": ("_deg", 1.0),
            "acceleration": ("_mps2", 1.0),
            "climb": ("_m", 1.0),
        }
        offered = {}
        for measure in _Measure:
            name = measure.name.lower()
            ending, size = units.get(name.rpartition("_")[2], ("", 1.0))
            if measure < _Measure.FROM_X:
                offered[name + ending] = (measure, size)

        heights = [name for name, (measure, _) in offered.items() if measure >= _Measure.CLIMB]
        for name in self.fields:
            if name not in offered:
                raise ConfigError(f"There is no '{name}'.", "fields", hint=suggest(name, offered))
            if name in heights and Z not in schema.columns:
                raise ConfigError(
                    f"'{name}' needs a height.", "fields", hint="Set `z` on the input."
                )
        names = self.fields or [n for n in offered if Z in schema.columns or n not in heights]
        return {name: offered[name] for name in names}


def _as_legs(rows: pl.DataFrame, from_x: Floats, from_y: Floats) -> pl.DataFrame:
    x, y = floats(rows[X]), floats(rows[Y])
    middle_x = x + ((from_x - x + 180) % 360 - 180) / 2
    middle_x -= 360 * np.round(middle_x / 360)
    return rows.with_columns(
        leg_shapes(from_x, from_y, x, y).alias(SHAPE),
        pl.Series(X, middle_x, nan_to_null=True),
        pl.Series(Y, (from_y + y) / 2, nan_to_null=True),
    )


def _as_trails(
    rows: pl.DataFrame, events: TrackEvents, from_x: Floats, from_y: Floats
) -> pl.DataFrame:
    state = events.state["trail"], events.state["trail legs"]
    legs = frozen(from_x), frozen(from_y), floats(rows[X]), floats(rows[Y])
    x, y, ends = _follow_trails(*state, events.kind, events.slot, *legs)
    at = np.flatnonzero(np.diff(ends) > 1)
    points = rows.select(pl.when(pl.Series(np.diff(ends) > 0)).then(name) for name in (X, Y))
    points = points.with_columns(pl.lit(None, pl.Binary).alias(SHAPE))
    if not len(at):
        return rows.with_columns(points)
    lines = line_geometry(frozen(x), frozen(y), ends[at], ends[at + 1] - 1)
    return rows.with_columns(
        pl.coalesce(spread(each, at, rows.height), points[each.name]) for each in lines
    )


@kernel
def _follow_trails(
    rings: Floats,
    legs: Ints,
    kinds: Codes,
    slots: Indexes,
    from_xs: Floats,
    from_ys: Floats,
    xs: Floats,
    ys: Floats,
) -> tuple[Floats, Floats, Ints]:
    """Each row's vertices, with no repeats, and where they end. A ring has where legs began."""
    size, used = rings.shape[1], 0
    x, y = np.empty(len(kinds) * (size + 1)), np.empty(len(kinds) * (size + 1))
    ends = np.zeros(len(kinds) + 1, np.int64)
    for at in range(len(kinds)):
        slot = slots[at]
        if kinds[at] == FIRST:
            legs[slot] = 0
        if not np.isnan(from_xs[at]):
            rings[slot, legs[slot] % size, 0] = from_xs[at]
            rings[slot, legs[slot] % size, 1] = from_ys[at]
            legs[slot] += 1
            for leg in range(max(legs[slot] - size, 0), legs[slot] + 1):
                x[used] = rings[slot, leg % size, 0] if leg < legs[slot] else xs[at]
                y[used] = rings[slot, leg % size, 1] if leg < legs[slot] else ys[at]
                used += used == ends[at] or x[used] != x[used - 1] or y[used] != y[used - 1]
        ends[at + 1] = used
    return x[:used], y[:used], ends


def _lacking(saved: Mapping[str, pl.Series]) -> dict[str, Floats]:
    if "legs" in saved:
        # The first format had metres, seconds, acceleration and climb for each.
        legs = saved["legs"].to_numpy().reshape(len(saved["legs"]), -1, 4)
        return {"ring": legs[:, :, :2], "climbs": legs[:, :, 3]}
    # An edit has given the rows a height.
    return (
        {"climbs": np.full_like(saved["ring"].to_numpy()[:, ::2], np.nan)}
        if "ring" in saved
        else {}
    )


@kernel
def _measure_legs(
    tracks: Records,
    rings: Floats,
    climb_rings: Floats,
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
    """One row of values for each wanted measure, in metres and seconds, with NaN for null."""
    table = np.full((len(wanted), len(kinds)), np.nan)
    values = np.empty(_MEASURES)
    wants_bearing = _wants(wanted, _Measure.BEARING, _Measure.BEARING)
    wants_idling = _wants(wanted, _Measure.IDLING, _Measure.IDLE)
    wants_history = _wants(wanted, _Measure.TOTAL_DISTANCE, _Measure.AVG_ACCELERATION) or _wants(
        wanted, _Measure.TOTAL_CLIMB, _Measure.TOTAL_CLIMB
    )

    # By row of a block. A row that ends no leg has a negative number for it.
    legs, anchored = np.empty(_BLOCK, np.int64), np.empty(_BLOCK, np.int64)
    from_xs, from_ys, metres = np.empty(_BLOCK), np.empty(_BLOCK), np.empty(_BLOCK)
    seconds, climbs = np.empty(_BLOCK), np.empty(_BLOCK)

    # In three short loops, so that the slow arithmetic of many legs overlaps.
    for first in range(0, len(kinds), _BLOCK):
        end = min(first + _BLOCK, len(kinds))
        for at in range(first, end):
            time, x, y, n = times[at], xs[at], ys[at], at - first
            prefetch_ahead(tracks, slots, at)
            track = tracks[slots[at]]
            if kinds[at] == FIRST:
                track["observations"] = 0
            leg, z = track["observations"] - 1, zs[at] if len(zs) else np.nan
            if kinds[at] == LATE or np.isnan(x) or (leg >= 0 and time == track["time"]):
                legs[n], from_xs[n], from_ys[n] = -1, x, y
                continue
            legs[n] = leg
            from_xs[n], from_ys[n] = (track["x"], track["y"]) if leg >= 0 else (x, y)
            seconds[n], climbs[n] = (time - track["time"]) / SECOND, z - track["z"]

            stays = leg >= 0 and wants_idling
            if stays and distance(track["anchor_x"], track["anchor_y"], x, y) <= idle_distance:
                anchored[n] = time - track["anchor_time"]
            else:
                track["anchor_time"], track["anchor_x"], track["anchor_y"] = time, x, y
                anchored[n] = 0
            track["observations"] += 1
            track["time"], track["x"], track["y"], track["z"] = time, x, y, z

        distances(from_xs, from_ys, xs[first:end], ys[first:end], metres)

        for at in range(first, end):
            slot, n = slots[at], at - first
            prefetch_ahead(rings, slots, at)
            if legs[n] < 0:
                continue
            _add_leg(rings, slot, legs[n], metres[n], seconds[n], values)
            values[_Measure.FROM_X.value], values[_Measure.FROM_Y.value] = from_xs[n], from_ys[n]
            if len(zs):
                climb_rings[slot, legs[n] % rings.shape[1]] = values[_Measure.CLIMB.value] = climbs[
                    n
                ]
                values[_Measure.SLOPE.value] = climbs[n] / metres[n] if metres[n] > 0 else np.nan
            if wants_bearing:
                values[_Measure.BEARING.value] = bearing(from_xs[n], from_ys[n], xs[at], ys[at])
            if wants_history:
                _sum_up(rings, climb_rings, slot, legs[n], values)
            if wants_idling:
                is_idle = anchored[n] >= idle_time
                values[_Measure.IDLING.value] = is_idle and anchored[n] > 0
                values[_Measure.IDLE.value] = anchored[n] / SECOND if is_idle else 0.0
            for column in range(len(wanted)):
                table[column, at] = values[wanted[column]]
    return table


@inline
def _wants(wanted: Ints, first: _Measure, last: _Measure) -> bool:
    found = False
    for measure in wanted:
        found = found or first.value <= measure <= last.value
    return found


@inline
def _add_leg(
    rings: Floats, slot: int, leg: int, metres: float, seconds: float, values: Floats
) -> None:
    size = rings.shape[1]
    here = int(np.uint64(leg) % np.uint64(size))
    speed, acceleration = metres / seconds, np.nan
    if leg > 0 and size > 1:
        before = here - 1 if here else size - 1
        acceleration = (
            speed - rings[slot, before, _METRES] / rings[slot, before, _SECONDS]
        ) / seconds
    values[_Measure.DISTANCE.value] = rings[slot, here, _METRES] = metres
    values[_Measure.DURATION.value] = rings[slot, here, _SECONDS] = seconds
    values[_Measure.ACCELERATION.value] = acceleration
    values[_Measure.SPEED.value] = speed


@inline
def _sum_up(rings: Floats, climb_rings: Floats, slot: int, newest: int, values: Floats) -> None:
    """The statistics of the legs in the history, added up oldest first."""
    size = rings.shape[1]
    count = min(newest + 1, size)
    for measure in range(_Measure.TOTAL_DISTANCE.value, _Measure.AVG_ACCELERATION.value + 1):
        values[measure] = np.nan
    values[_Measure.TOTAL_CLIMB.value] = np.nan
    metres = seconds = accelerations = speed = 0.0

    for age in range(count - 1, -1, -1):
        leg = (newest - age) % size
        length, duration = rings[slot, leg, _METRES], rings[slot, leg, _SECONDS]
        metres, seconds = metres + length, seconds + duration
        _widen(values, _Measure.MIN_DISTANCE, length)
        _widen(values, _Measure.MIN_DURATION, duration)
        speed_before, speed = speed, length / duration
        _widen(values, _Measure.MIN_SPEED, speed)
        # The oldest leg's acceleration rests on an observation from before the history.
        if age < count - 1:
            acceleration = (speed - speed_before) / duration
            accelerations += acceleration
            _widen(values, _Measure.MIN_ACCELERATION, acceleration)
        if len(climb_rings) and not np.isnan(climb_rings[slot, leg]):
            climb, climbed = climb_rings[slot, leg], values[_Measure.TOTAL_CLIMB.value]
            values[_Measure.TOTAL_CLIMB.value] = climb if np.isnan(climbed) else climbed + climb

    values[_Measure.TOTAL_DISTANCE.value], values[_Measure.TOTAL_DURATION.value] = metres, seconds
    values[_Measure.AVG_DISTANCE.value] = metres / count
    values[_Measure.AVG_DURATION.value] = seconds / count
    values[_Measure.AVG_SPEED.value] = metres / seconds
    if count > 1:
        values[_Measure.AVG_ACCELERATION.value] = accelerations / (count - 1)


@inline
def _widen(values: Floats, least: _Measure, value: float) -> None:
    """Take a value into a minimum and the maximum that follows it."""
    values[least.value] = np.fmin(values[least.value], value)
    values[least.value + 1] = np.fmax(values[least.value + 1], value)
