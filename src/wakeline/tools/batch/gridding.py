"""The settings that choose a grid, and the limits on its use."""

from abc import ABC
from collections.abc import Mapping, Set

import polars as pl
from pydantic import Field, field_validator

from wakeline.core.columns import X, Y
from wakeline.core.errors import ConfigError, under
from wakeline.core.kernel import floats
from wakeline.core.schema import Key, Schema
from wakeline.core.tool import Reference
from wakeline.core.units import Distance
from wakeline.geo.cells import Grid, Hexagons, Squares
from wakeline.tools.batch.new_rows import positioned
from wakeline.tools.batch.tally import PLACE
from wakeline.tools.batch.time_steps import SteppingTool

CELL: Mapping[str, pl.DataType] = {"cell": pl.String()}

SQUARE_SIZES = (1.0, 1_000_000.0)
# How many cells away a kernel or a neighbourhood may reach.
_LONGEST_REACH = 50


class GriddingTool(SteppingTool, ABC):
    h3: int | None = Field(default=None, ge=0, le=15, strict=True)
    """Uses the H3 cells of this resolution. At 8 they are about 900 m across, and at 9 350 m."""
    square: Distance | None = None
    """Uses squares with sides this long, from 1 m to 1000 km."""

    @field_validator("square")
    @classmethod
    def _is_of_use(cls, size: float | None) -> float | None:
        if size is not None and size < SQUARE_SIZES[0]:
            raise ValueError("Squares this small would be billions of cells. Use 1 m or more.")
        if size is not None and size > SQUARE_SIZES[1]:
            raise ValueError("A square can be at most 1000 km across.")
        return size

    @property
    def needs(self) -> Set[Key]:
        return {"position", "time"} if self.every else {"position"}

    @property
    def has_grid(self) -> bool:
        return self.h3 is not None or self.square is not None

    def grid(self, alternative: str = "") -> Grid:
        if self.h3 is not None and self.square is not None:
            raise ConfigError("Give `h3` or `square`, not both.", "square")
        if self.h3 is not None:
            return Hexagons(self.h3)
        if self.square is not None:
            return Squares(self.square)
        hint = f"Add `h3: 8` or `square: 500 m`{alternative}."
        raise ConfigError("This step needs to know which cells to use.", hint=hint)


def polygons_named(name: str | None) -> list[Reference]:
    """What `with` refers to, if it is set. All of its rows count at once."""
    return [] if name is None else [Reference(name, frozenset({"position"}), one_by_one=False)]


def check_reach(grid: Grid, metres: float, setting: str) -> None:
    """Refuse a distance that reaches no other cell, or very many."""
    if metres < grid.spacing:
        message = f"This is less than the {grid.spacing:,.0f} m from one cell to the next."
        raise ConfigError(message, setting, hint="Make it longer, or use smaller cells.")
    if metres > _LONGEST_REACH * grid.spacing:
        raise ConfigError(
            f"This reaches about {3.14 * (metres / grid.spacing) ** 2:,.0f} cells from each place.",
            setting,
            hint=f"Use cells that are at least {metres / _LONGEST_REACH:,.0f} m across.",
        )


def check_weight(schema: Schema, name: str | None) -> None:
    with under("weight"):
        if name is not None:
            schema.check_number(name)


def in_cells(rows: pl.DataFrame, grid: Grid) -> pl.DataFrame:
    """The rows that have a position, with their cell as PLACE."""
    rows = positioned(rows)
    return rows.with_columns(pl.Series(PLACE, grid.locate(floats(rows[X]), floats(rows[Y]))))
