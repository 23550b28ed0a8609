from collections.abc import Sequence, Set

import numpy as np
import polars as pl

from wakeline.core.kernel import exact_sum
from wakeline.geo.cells import Grid, Neighbours, Squares, distinct
from wakeline.geo.geodesic import chord, in_space
from wakeline.plugin import (
    TIME,
    Context,
    Distance,
    FieldName,
    Floats,
    Ints,
    Operator,
    Traits,
    X,
    Y,
    floats,
    frozen,
    ints,
    kernel,
)
from wakeline.tools.shared.aggregation import EARLIEST, PLACE, STEP, Aggregation
from wakeline.tools.shared.gridding import (
    CELL,
    SQUARE_SIZES,
    CellLimits,
    GriddingTool,
    check_reach,
    check_weight,
    count_reached,
    in_cells,
)
from wakeline.tools.shared.result_rows import GEOMETRY
from wakeline.tools.shared.statistics import HIGH, LOW

_FIELDS = {"area_km2": pl.Float64(), "density_per_km2": pl.Float64()}
_SQUARE_KILOMETRE = 1e6
# The radius in cells, where only one of the two is given.
_USUAL_REACH = 4

# Weight per square metre.
_DENSITY, _DENSITY_LOW = f"{HIGH}density", f"{LOW}density"
_WEIGHT = "weight"
_PARTIALS = {
    STEP: pl.Int64(),
    PLACE: pl.Int64(),
    EARLIEST: pl.Int64(),
    _DENSITY: pl.Float64(),
    _DENSITY_LOW: pl.Float64(),
}

_UNREACHED = np.iinfo(np.int64).max


class CalculateDensity(GriddingTool):
    """Spreads each point over the cells around it, for a smooth map. One row a cell. Batch only.

    A cell has its name as `cell`, with `every` its `start_time` and `end_time`, `area_km2` and
    `density_per_km2`. The kernel is quartic, and area times density adds up to the number of
    points or their weight. Cells that no point reaches are left out. Only partial sums are kept,
    so the rows need not be in one place.

    ```yaml
    busy: {tool: calculate_density, radius: 1 km}
    ```
    """

    kind = "calculate_density"
    group = "Patterns"
    traits = Traits("global", batch_only=True)

    radius: Distance | None = None
    """How far a point reaches: from 1 to 50 cells, and by default 4. With neither `h3` nor
    `square`, the cells are squares of a quarter of it."""
    weight: FieldName | None = None
    """A field that says how much each point counts. By default 1. Null counts as 0."""

    @property
    def reads(self) -> Set[str]:
        return {self.weight} if self.weight else set()

    def build(self, context: Context) -> Sequence[Operator]:
        grid = self._grid()
        radius = self._radius(grid)
        check_reach(grid, radius, "radius")
        check_weight(context.schema, self.weight)
        aggregation = Aggregation(self, context.schema, {})
        result_rows = aggregation.result_rows(GEOMETRY, CELL, _FIELDS)
        limits = CellLimits(self, grid)

        def check_made(rows: pl.DataFrame) -> None:
            limits.check(lambda each, steps: count_reached(rows, each, steps, self._radius(each)))

        def vet(rows: pl.DataFrame) -> None:
            check_made(rows)
            limits.check_ground(rows)

        def keep(rows: pl.DataFrame) -> pl.DataFrame:
            check_made(rows)
            points = self._points(in_cells(rows, grid))
            if points.is_empty():
                return pl.DataFrame(schema=_PARTIALS).drop(() if self.every else STEP)
            partials = pl.concat(_spread(points, grid, radius))
            return aggregation.merge(partials.drop(() if self.every else STEP))

        def finish(groups: pl.DataFrame) -> pl.DataFrame:
            cells = ints(groups[PLACE])
            values = {
                "cell": grid.names(cells),
                "area_km2": pl.Series(grid.areas(cells) / _SQUARE_KILOMETRE),
                "density_per_km2": groups[_DENSITY] * _SQUARE_KILOMETRE,
            }
            return aggregation.make(result_rows, groups, grid.geometry(cells), values)

        return [aggregation.operator(result_rows, keep, finish, vet)]

    def _grid(self) -> Grid:
        if self.radius is not None and not self.has_grid:
            smallest, largest = SQUARE_SIZES
            return Squares(min(max(self.radius / _USUAL_REACH, smallest), largest))
        return self.grid(", or `radius: 1 km`")

    def _radius(self, grid: Grid) -> float:
        return _USUAL_REACH * grid.spacing if self.radius is None else self.radius

    def _points(self, rows: pl.DataFrame) -> pl.DataFrame:
        zero = pl.lit(0, pl.Int64)
        step = pl.Series(self.steps.starts(ints(rows[TIME]))) if self.steps else zero
        weight = rows[self.weight].cast(pl.Float64) if self.weight else pl.lit(1.0)
        time = rows.get_column(TIME, default=zero)
        points = rows.select(
            X, Y, PLACE, step.alias(STEP), time.alias(EARLIEST), weight.alias(_WEIGHT)
        )
        return points.filter(pl.col(_WEIGHT).is_finite() & (pl.col(_WEIGHT) != 0))


def _spread(points: pl.DataFrame, grid: Grid, radius: float) -> Sequence[pl.DataFrame]:
    """Partial densities from points with a STEP, a PLACE, a _WEIGHT and their time as EARLIEST."""
    points = points.sort(PLACE, STEP)
    homes = points.select(pl.struct(PLACE, STEP).rle()).unnest(PLACE).unnest("value")
    firsts = np.append(0, np.cumsum(ints(homes["len"])))
    steps, step = distinct(ints(homes[STEP]))
    in_space_, weights = in_space(floats(points[X]), floats(points[Y])), floats(points[_WEIGHT])
    times = ints(points[EARLIEST])

    def over(near: Neighbours) -> pl.DataFrame:
        # A target is a cell in one step of time.
        targets, target = frozen(np.arange(len(near.cells))), frozen(near.other)
        if len(steps) > 1:
            targets, target = distinct(step[near.homes][near.home] * len(near.cells) + target)
        cell = targets % len(near.cells)
        high, low, earliest = _add_up_shares(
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
        partials = pl.DataFrame(dict(zip(_PARTIALS, columns, strict=True)))
        return partials.filter(earliest != _UNREACHED)

    # No point is as far as the spacing from the centre of its cell.
    return grid.near(ints(homes[PLACE]), radius + grid.spacing, over)


@kernel
def _add_up_shares(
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
                    high[cell], lost = exact_sum(high[cell], heights[at] * scale)
                    low[cell] += lost
                    earliest[cell] = min(earliest[cell], times[point])
    return high, low, earliest
