"""The cells of H3."""

import math
from collections.abc import Callable

import numpy as np
import polars as pl
import polars_h3 as h3  # type: ignore[import-untyped]
import shapely

from wakeline.core.kernel import Floats, Ints, floats, ints
from wakeline.geo.antimeridian import crosses, split
from wakeline.geo.cells.grid import Grid

# Between the centres of the coarsest cells. Each resolution has seven times as many.
_WIDEST_SPACING = 2_210_000.0
# As a share of the average spacing, the least that a ring of cells adds, near a pentagon.
_NARROWEST_RING = 0.6


class Hexagons(Grid):
    def __init__(self, resolution: int) -> None:
        self._resolution = resolution
        self.spacing = _WIDEST_SPACING / math.sqrt(7) ** resolution

    def locate(self, x: Floats, y: Floats) -> Ints:
        cells = h3.latlng_to_cell("y", "x", self._resolution)
        return ints(pl.DataFrame({"x": x, "y": y}).select(cells).to_series())

    def centres(self, cells: Ints) -> tuple[Floats, Floats]:
        return _x_and_y(_each(cells, h3.cell_to_latlng))

    def areas(self, cells: Ints) -> Floats:
        return floats(_each(cells, lambda cell: h3.cell_area(cell, "m^2")))

    def names(self, cells: Ints) -> pl.Series:
        return _each(cells, h3.int_to_str)

    def _outlines(self, cells: Ints) -> pl.Series:
        owner, corners = _flat(_each(cells, h3.cell_to_boundary))
        outlines = np.asarray(
            shapely.polygons(shapely.linearrings(*_x_and_y(corners), indices=owner))
        )
        for at in np.flatnonzero(crosses(outlines)):
            outlines[at] = split(outlines[at])
        return pl.Series(shapely.to_wkb(outlines).tolist())

    def _candidates(self, cells: Ints, metres: float) -> tuple[Ints, Ints]:
        rings = int(metres / (_NARROWEST_RING * self.spacing))
        home, others = _flat(_each(cells, lambda cell: h3.grid_disk(cell, rings)))
        return home, ints(others)


def _each(cells: Ints, function: Callable[[pl.Expr], pl.Expr]) -> pl.Series:
    frame = pl.DataFrame({"cell": cells.astype(np.uint64)})
    return frame.select(function(pl.col("cell"))).to_series()


def _flat(lists: pl.Series) -> tuple[Ints, pl.Series]:
    """The items of all lists, and for each the position of its list."""
    return np.arange(len(lists)).repeat(ints(lists.list.len())), lists.explode()


def _x_and_y(pairs: pl.Series) -> tuple[Floats, Floats]:
    return floats(pairs.list.get(1)), floats(pairs.list.get(0))
