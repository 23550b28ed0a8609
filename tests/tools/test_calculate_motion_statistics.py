from itertools import pairwise
from statistics import fmean
from typing import ClassVar

import numpy as np
import polars as pl
import pytest
import shapely

from tests.tools.oracle import GEOD, Rule, metres, place
from tests.tools.suites import ruled
from wakeline.geo.encode import to_wkb
from wakeline.plugin.testing.tools import (
    IN_SQUARE,
    OUTSIDE,
    SQUARE,
    Live,
    ToolSuite,
    batch,
    column,
    van,
    zones,
)

EXAMPLE = {"step": {"tool": "calculate_motion_statistics"}}
ZONES = {"zones": zones({"name": "a", "id": 7, "shape": SQUARE})}
MOTION = {"tool": "calculate_motion_statistics"}
TRIP = [van(0, OUTSIDE), van(10, IN_SQUARE)]


class Motion(Rule):
    def __init__(self, history, idle_distance, idle_time):
        self.history, self.idle_distance, self.idle_time = history, idle_distance, idle_time

    def on_late(self, row):
        return [{**row, "distance_m": None, "idling": None, "total_duration_s": None}]

    def on_row(self, state, row):
        seen = state.setdefault("seen", [])
        if place(row) is None or (seen and seen[-1]["t"] == row["t"]):
            return self.on_late(row)
        seen.append(row)
        if len(seen) == 1 or metres(state["anchor"], row) > self.idle_distance:
            state["anchor"] = row
        if len(seen) == 1:
            return self.on_late(row)

        legs = list(pairwise(seen[-self.history :]))
        distances = [metres(a, b) for a, b in legs]
        durations = [b["t"] - a["t"] for a, b in legs]
        speeds = [d / t for d, t in zip(distances, durations, strict=True)]
        changes = [(b - a) / t for (a, b), t in zip(pairwise(speeds), durations[1:], strict=True)]
        climbs = [None if None in (a["v"], b["v"]) else b["v"] - a["v"] for a, b in legs]
        known = [climb for climb in climbs if climb is not None]
        out = {**row, "total_distance_m": sum(distances), "total_duration_s": sum(durations)}
        series = {
            "distance_m": distances,
            "duration_s": durations,
            "speed_mps": speeds,
            "acceleration_mps2": changes or [None],
        }
        for name, values in series.items():
            out[name] = values[-1]
            for word, statistic in (("min", min), ("max", max), ("avg", fmean)):
                out[f"{word}_{name}"] = None if values == [None] else statistic(values)
        last, anchored = seen[-2], row["t"] - state["anchor"]["t"]
        bearing = GEOD.inv(last["lon"], last["lat"], row["lon"], row["lat"])[0] % 360
        has_slope = climbs[-1] is not None and distances[-1]
        return [
            out
            | {
                "avg_speed_mps": sum(distances) / sum(durations),
                "bearing_deg": bearing if distances[-1] else None,
                "idling": anchored >= self.idle_time,
                "idle_s": anchored if anchored >= self.idle_time else 0,
                "climb_m": climbs[-1],
                "slope": climbs[-1] / distances[-1] if has_slope else None,
                "total_climb_m": sum(known) if known else None,
            }
        ]


def motion(history):
    idle = {"idle_distance": "100 m", "idle_time": "30 s"}
    step = {"tool": "calculate_motion_statistics", "history": history, **idle}
    return ruled(step, Motion(history, 100, 30), z="v")


class TestRule(ToolSuite):
    cases: ClassVar = {"history of 2": motion(2), "history of 5": motion(5)}


def test_units_change_values_and_names_and_fields_picks():
    step = MOTION | {
        "speed_unit": "kmh",
        "distance_unit": "ft",
        "fields": ["speed_kmh", "distance_ft"],
    }
    metric, chosen = (batch({"motion": each}, TRIP)[1] for each in (MOTION, step))
    assert list(chosen)[-3:] == ["job", "speed_kmh", "distance_ft"]
    assert chosen["speed_kmh"] == pytest.approx(metric["speed_mps"] * 3.6)
    assert chosen["distance_ft"] == pytest.approx(metric["distance_m"] / 0.3048)


def test_a_leg_is_the_rows_geometry():
    steps = {
        "legs": MOTION | {"geometry": "leg"},
        "through": {"tool": "filter_by_geometry", "with": "zones", "relation": "crosses"},
    }
    assert column(batch(steps, [van(0), van(10, 10.02), van(20, 10.03)], ZONES), "t") == [10]


def trails(live):
    rows = live._run.take("out")
    return [wkb and shapely.from_wkb(wkb).wkt for wkb in to_wkb(rows)]


def test_a_trail_goes_through_the_history():
    live = Live({"step": MOTION | {"geometry": "trail", "history": 3}}, now=100)
    live.send(van(0, 1, 1), van(10, 1, 1), van(20, 2, 1), van(20, 9, 9), van(5, 8, 8)).restart()
    live.send(van(25, None, None), van(30, 3, 2), van(40, 4, 2), van(50, 4, 2), van(60, 4, 2))
    assert trails(live) == [
        *(None, "POINT (1 1)", "LINESTRING (1 1, 2 1)", None, None, None),
        *("LINESTRING (1 1, 2 1, 3 2)", "LINESTRING (2 1, 3 2, 4 2)", "LINESTRING (3 2, 4 2)"),
        "POINT (4 2)",
    ]


def test_trails_begin_with_an_edit_and_are_cut_at_the_antimeridian():
    live = Live({"step": MOTION}, now=100).send(van(0, 178, 1), van(10, 179, 1))
    live.take()
    live.edit({"step": MOTION | {"geometry": "trail"}}).send(van(20, -179, 3))
    assert trails(live) == ["MULTILINESTRING ((179 1, 180 2), (-180 2, -179 3))"]


def test_legs_in_the_first_saved_format_go_on():
    steps = {"motion": {"tool": "calculate_motion_statistics", "history": 4}}
    rows = [van(t * t, lon=10 + t / 100, v=t**3) for t in range(6)]
    live = Live(steps, z="v").send(*rows[:5])
    (saved,) = live.saved("motion/motion")
    legs = np.zeros((1, 3, 4))
    legs[..., :2], legs[..., 3] = (
        saved["tool.ring"].to_numpy().reshape(3, 2),
        saved["tool.climbs"][0],
    )
    first = saved.drop("tool.ring", "tool.climbs").hstack(
        [pl.Series("tool.legs", legs.reshape(1, 12))]
    )
    live.store.add_state("motion/motion", first)
    assert live.restart().send(rows[5]).take() == Live(steps, z="v").send(*rows).take()


def test_heights_that_an_edit_brings_count_from_then_on():
    steps = {"motion": {"tool": "calculate_motion_statistics", "history": 5}}
    live = Live(steps).send(van(0, v=1), van(1, v=2))
    live._feeds["vans"]["z"] = "v"
    live.edit(steps).send(van(2, v=4), van(3, v=8))
    assert column(live.take()[2:], "total_climb_m", "total_duration_s") == [(None, 2), (4, 3)]
