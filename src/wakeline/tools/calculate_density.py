from collections.abc import Sequence, Set

import polars as pl

from wakeline.core.columns import TIME, X, Y
from wakeline.core.component import FieldName
from wakeline.core.kernel import ints
from wakeline.core.operators import Operator
from wakeline.core.tool import Context
from wakeline.core.units import Distance
from wakeline.geo.cells import Grid, Squares
from wakeline.tools.batch.cell_limits import CellLimits, count_reached
from wakeline.tools.batch.gridding import (
    CELL,
    SQUARE_SIZES,
    GriddingTool,
    check_reach,
    check_weight,
    in_cells,
)
from wakeline.tools.batch.new_rows import GEOMETRY
from wakeline.tools.batch.spreading import DENSITY, PARTIALS, WEIGHT, spread
from wakeline.tools.batch.tally import EARLIEST, PLACE, STEP, Tally

_FIELDS = {"area_km2": pl.Float64(), "density_per_km2": pl.Float64()}
_SQUARE_KILOMETRE = 1e6
# The radius in cells, where only one of the two is given.
_USUAL_REACH = 4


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
        tally = Tally(self, context.schema, {})
        new_rows = tally.new_rows(GEOMETRY, CELL, _FIELDS)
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
                return pl.DataFrame(schema=PARTIALS).drop(() if self.every else STEP)
            partials = pl.concat(spread(points, grid, radius))
            return tally.merge(partials.drop(() if self.every else STEP))

        def finish(groups: pl.DataFrame) -> pl.DataFrame:
            cells = ints(groups[PLACE])
            values = {
                "cell": grid.names(cells),
                "area_km2": pl.Series(grid.areas(cells) / _SQUARE_KILOMETRE),
                "density_per_km2": groups[DENSITY] * _SQUARE_KILOMETRE,
            }
            return tally.make(new_rows, groups, grid.geometry(cells), values)

        return [tally.operator(new_rows, keep, finish, vet)]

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
            X, Y, PLACE, step.alias(STEP), time.alias(EARLIEST), weight.alias(WEIGHT)
        )
        return points.filter(pl.col(WEIGHT).is_finite() & (pl.col(WEIGHT) != 0))
