"""Spreads the weights of points over the cells around them."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from wakeline.core.columns import X, Y
from wakeline.core.kernel import Floats, Ints, floats, frozen, ints, kernel
from wakeline.geo.cells import Grid, Near, distinct
from wakeline.geo.space import chord, in_space
from wakeline.tools.batch.tally import EARLIEST, PLACE, STEP
from wakeline.tools.parts.statistics import HIGH, LOW

# Weight per square metre.
DENSITY, _DENSITY_LOW = f"{HIGH}density", f"{LOW}density"
WEIGHT = "weight"
PARTIALS = {
    STEP: pl.Int64(),
    PLACE: pl.Int64(),
    EARLIEST: pl.Int64(),
    DENSITY: pl.Float64(),
    _DENSITY_LOW: pl.Float64(),
}


def spread(points: pl.DataFrame, grid: Grid, radius: float) -> Sequence[pl.DataFrame]:
    """Partial densities from points with a STEP, a PLACE, a WEIGHT and their time as EARLIEST."""
    points = points.sort(PLACE, STEP)
    homes = points.select(pl.struct(PLACE, STEP).rle()).unnest(PLACE).unnest("value")
    firsts = np.append(0, np.cumsum(ints(homes["len"])))
    steps, step = distinct(ints(homes[STEP]))
    in_space_, weights = in_space(floats(points[X]), floats(points[Y])), floats(points[WEIGHT])
    times = ints(points[EARLIEST])

    def over(near: Near) -> pl.DataFrame:
        # A target is a cell in one step of time.
        targets, target = frozen(np.arange(len(near.cells))), frozen(near.other)
        if len(steps) > 1:
            targets, target = distinct(step[near.homes][near.home] * len(near.cells) + target)
        cell = targets % len(near.cells)
        high, low, earliest = _spread(
            in_space_,
            weights,
            times,
            frozen(firsts[near.homes.start : near.homes.stop + 1]),
            frozen(np.append(0, np.cumsum(np.bincount(near.home)))),
            target,
            frozen(in_space(*grid.centres(near.cells))[cell]),
            frozen(grid.areas(near.cells)[cell]),
            chord(radius),
        )
        columns = (steps[targets // len(near.cells)], near.cells[cell], earliest, high, low)
        partials = pl.DataFrame(dict(zip(PARTIALS, columns, strict=True)))
        return partials.filter(earliest != _UNREACHED)

    # No point is as far as the spacing from the centre of its cell.
    return grid.near(ints(homes[PLACE]), radius + grid.spacing, over)


_UNREACHED = np.iinfo(np.int64).max


@kernel
def _spread(
    points: Floats,
    weights: Floats,
    times: Ints,
    first_point: Ints,
    first_pair: Ints,
    target: Ints,
    centres: Floats,
    areas: Floats,
    radius: float,
) -> tuple[Floats, Floats, Ints]:
    """For each target, its density in two parts and the time of its earliest point."""
    high, low = np.zeros(len(areas)), np.zeros(len(areas))
    earliest = np.full(len(areas), _UNREACHED)
    heights = np.empty(np.diff(first_pair).max())
    for home in range(len(first_pair) - 1):
        targets = target[first_pair[home] : first_pair[home + 1]]
        for point in range(first_point[home], first_point[home + 1]):
            volume = 0.0
            for at, cell in enumerate(targets):
                squared = 0.0
                for axis in range(3):
                    squared += (points[point, axis] - centres[cell, axis]) ** 2
                heights[at] = max(1 - squared / (radius * radius), 0.0) ** 2
                volume += heights[at] * areas[cell]
            # Scaled by what the cells really hold, so that all of the weight arrives.
            scale = weights[point] / volume
            for at, cell in enumerate(targets):
                if heights[at] > 0:
                    share, before = heights[at] * scale, high[cell]
                    high[cell] = before + share
                    added = high[cell] - before
                    low[cell] += (before - (high[cell] - added)) + (share - added)
                    earliest[cell] = min(earliest[cell], times[point])
    return high, low, earliest
