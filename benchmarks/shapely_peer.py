"""The standard job as it is usually written: a loop over rows, with Shapely's STRtree.

It is handed Python values and keeps its events in a list, so it neither parses nor saves.
"""

import math
import time
from collections.abc import Sequence
from pathlib import Path

import polars as pl
import shapely

# The row's number, the fence's name, and "enter" or "exit".
Event = tuple[int, str, str]

_EARTH_M = 6_371_008.8


def follow(fixes: pl.DataFrame, fences: Path) -> tuple[list[Event], float]:
    """The events, and the seconds that the loop took."""
    shapes = shapely.get_parts(shapely.from_geojson(fences.read_text()))
    shapely.prepare(shapes)
    rows = fixes.select("id", pl.col("t").dt.epoch("ms") / 1000, "lon", "lat").rows()
    tree = shapely.STRtree(shapes)
    started = time.perf_counter()
    events = _loop(rows, tree)
    seconds = time.perf_counter() - started
    return [(row, f"F{fence}", event) for row, fence, event, _ in events], seconds


def _loop(rows: Sequence[tuple], tree: shapely.STRtree) -> list[tuple[int, int, str, float]]:
    shapes, latest, events = list(tree.geometries), {}, []
    for number, (track, t, lon, lat) in enumerate(rows):
        point = shapely.Point(lon, lat)
        # Quicker than a `predicate`, which would prepare the point and not the fence.
        inside = {n for n in tree.query(point).tolist() if shapes[n].intersects(point)}
        if track in latest:
            then, from_lon, from_lat, was_inside = latest[track]
            speed = _metres(from_lon, from_lat, lon, lat) / (t - then)
            if inside != was_inside:
                events += [(number, fence, "exit", speed) for fence in was_inside - inside]
                events += [(number, fence, "enter", speed) for fence in inside - was_inside]
        latest[track] = t, lon, lat, inside
    return events


def _metres(*degrees: float) -> float:
    x1, y1, x2, y2 = map(math.radians, degrees)
    h = math.sin((y2 - y1) / 2) ** 2 + math.cos(y1) * math.cos(y2) * math.sin((x2 - x1) / 2) ** 2
    return 2 * _EARTH_M * math.asin(math.sqrt(h))
