from collections.abc import Sequence, Set
from dataclasses import replace
from typing import Literal

import numpy as np
import polars as pl
from pydantic import Field

from wakeline.core.columns import SHAPE, X, Y, Z
from wakeline.core.component import OneOrMore
from wakeline.core.errors import ConfigError, suggest
from wakeline.core.kernel import Floats, floats, frozen
from wakeline.core.moments import Moments
from wakeline.core.operators import Operator, TrackOperator
from wakeline.core.schema import Key, Schema
from wakeline.core.tool import Context, StatefulTool
from wakeline.core.units import METRES, METRES_A_SECOND, Distance, Duration, quantity
from wakeline.geo.encode import leg_shapes
from wakeline.tools.motion import legs
from wakeline.tools.motion.legs import Measure
from wakeline.tools.parts.results import ComputingTool, Results

_NO_HEIGHTS = frozen(np.empty(0))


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
    passes_rows = True

    history: int = Field(default=3, ge=2, le=1000)
    """How many observations are looked at, this one included: 2 to 1000. Each takes 32 bytes
    a track."""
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
    geometry: Literal["position", "leg"] = "position"
    """`leg` makes each row's geometry the line from the previous position; a point where it did
    not move, and none where the row has nulls."""

    @property
    def needs(self) -> Set[Key]:
        return {"track", "time", "position"}

    def build(self, context: Context) -> Sequence[Operator]:
        chosen = self._chosen(context.schema)
        kinds = {
            name: pl.Boolean() if measure == Measure.IDLING else pl.Float64()
            for name, (measure, _) in chosen.items()
        }
        results = Results(context.schema, kinds, self.prefix)
        measures = [measure for measure, _ in chosen.values()]
        schema = results.schema
        if self.geometry == "leg":
            measures += [Measure.FROM_X, Measure.FROM_Y]
            schema = schema.without([Z]).with_columns({SHAPE: pl.Binary()})
            schema = replace(
                schema, keys=replace(schema.keys, x=None, y=None, z=None, geometry=None)
            )
        wanted = frozen(np.array(measures, np.int64))

        def follow(moments: Moments) -> pl.DataFrame:
            rows = moments.rows
            table = legs.follow(
                moments.state["track"],
                moments.state["legs"],
                moments.kind,
                moments.slot,
                moments.time,
                floats(rows[X]),
                floats(rows[Y]),
                floats(rows[Z]) if Z in rows else _NO_HEIGHTS,
                wanted,
                self.idle_distance,
                self.idle_time,
            )
            values = {
                name: pl.Series(column / unit, nan_to_null=True).cast(kinds[name])
                for (name, (_, unit)), column in zip(chosen.items(), table, strict=False)
            }
            rows = results.add(rows, values)
            return _as_legs(rows, table[-2], table[-1]) if self.geometry == "leg" else rows

        arrays = {"track": legs.TRACK, "legs": legs.ring(self.history - 1)}
        return [TrackOperator("motion", schema, follow, self.time_window, arrays=arrays)]

    def _chosen(self, schema: Schema) -> dict[str, tuple[Measure, float]]:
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
        for measure in Measure:
            name = measure.name.lower()
            ending, size = units.get(name.rpartition("_")[2], ("", 1.0))
            if measure < Measure.FROM_X:
                offered[name + ending] = (measure, size)

        heights = [name for name, (measure, _) in offered.items() if measure >= Measure.CLIMB]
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
