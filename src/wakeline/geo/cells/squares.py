"""Squares of one size in metres, anywhere on earth.

They lie in rows that are counted from the equator. Each row holds a whole number of squares, and
neighbouring rows hold the same number, so that columns line up, until the width is 0.5% off.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from wakeline.core.kernel import Floats, Ints, kernel
from wakeline.geo.cells.grid import Grid, distinct
from wakeline.geo.distance import ECCENTRICITY_SQUARED, LEAST_METRES_A_DEGREE
from wakeline.geo.encode import ring_shapes
from wakeline.geo.space import parallel_radius

_COLUMN_BITS = 32
_WIDTH_STEP = 1.01
# So that no edge, even at a pole, seems to go the other way round the world.
_FEWEST_COLUMNS = 4


def _meridian() -> tuple[Floats, Floats]:
    """Latitudes, and the metres from the equator to each."""
    latitudes = np.arange(901) / 10
    sine = np.sin(np.radians(latitudes[1:] - 0.05))
    lengths = LEAST_METRES_A_DEGREE / 10 * (1 - ECCENTRICITY_SQUARED * sine**2) ** -1.5
    metres = np.append(0, np.cumsum(lengths))
    return np.append(-latitudes[:0:-1], latitudes), np.append(-metres[:0:-1], metres)


_LATITUDES, _NORTHINGS = _meridian()


@dataclass
class Squares(Grid):
    spacing: float

    def locate(self, x: Floats, y: Floats) -> Ints:
        row = np.floor(np.interp(y, _LATITUDES, _NORTHINGS) / self.spacing).astype(np.int64)
        count = self._columns(row)
        return _cells(row, ((x + 180) / 360 * count).astype(np.int64) % count)

    def centres(self, cells: Ints) -> tuple[Floats, Floats]:
        row, column = _places(cells)
        return (column + 0.5) / self._columns(row) * 360 - 180, self._middle(row)

    def areas(self, cells: Ints) -> Floats:
        row, _ = _places(cells)
        south, north = (np.clip(r * self.spacing, *_NORTHINGS[[0, -1]]) for r in (row, row + 1))
        length = 2 * np.pi * parallel_radius(self._middle(row))
        return np.asarray((north - south) * length / self._columns(row))

    def names(self, cells: Ints) -> pl.Series:
        row, column = map(pl.Series, _places(cells))
        return "r" + row.cast(pl.String) + "c" + column.cast(pl.String)

    def _outlines(self, cells: Ints) -> pl.Series:
        row, column = _places(cells)
        west, east = (each / self._columns(row) * 360 - 180 for each in (column, column + 1))
        south, north = self._south(row), self._south(row + 1)
        corners = [east, south, east, north, west, north, west, south, east, south]
        return ring_shapes(np.column_stack(corners).reshape(-1, 5, 2))

    def _candidates(self, cells: Ints, metres: float) -> tuple[Ints, Ints]:
        reach, last = int(metres / self.spacing) + 1, int(_NORTHINGS[-1] / self.spacing)
        rows = _places(cells)[0][:, None] + np.arange(-reach, reach + 1)
        exists = (rows >= -last - 1) & (rows <= last)
        home, row = np.nonzero(exists)[0], rows[exists]
        x, y = self.centres(cells)

        each, back = distinct(row)
        count = self._columns(each)[back]
        radii = np.sqrt(parallel_radius(y)[home] * parallel_radius(self._middle(each))[back])
        turns = np.arcsin(np.minimum(metres / (2 * radii), 1)) / np.pi
        middle = (x[home] + 180) / 360
        first = np.floor((middle - turns) * count).astype(np.int64)
        taken = np.minimum(np.floor((middle + turns) * count).astype(np.int64) - first + 1, count)
        return home.repeat(taken), _runs(_cells(row, 0), first, taken, count)

    def _south(self, row: Ints) -> Floats:
        return np.asarray(np.interp(row * self.spacing, _NORTHINGS, _LATITUDES))

    def _middle(self, row: Ints) -> Floats:
        return (self._south(row) + self._south(row + 1)) / 2

    def _columns(self, row: Ints) -> Ints:
        """How many squares each row holds."""
        if len(row) and 2 * (np.ptp(row) + 1) < len(row):
            lowest = int(row.min())
            return self._columns(np.arange(lowest, row.max() + 1))[row - lowest]
        ideal = 2 * np.pi * parallel_radius(self._middle(row)) / self.spacing
        stepped = _WIDTH_STEP ** np.round(np.log(ideal) / np.log(_WIDTH_STEP))
        return np.asarray(np.maximum(np.round(stepped), _FEWEST_COLUMNS), np.int64)


def covered_count(grid: Grid, x: Floats, y: Floats, reach: float, step: Ints | int = 0) -> float:
    """Roughly how many cells lie within reach of these positions, without making any.

    A cell counts once for each `step` of time in which it is reached.
    """
    blocks = pl.DataFrame({"block": Squares(2 * reach).locate(x, y), "step": step})
    return blocks.n_unique() * np.pi * (reach / grid.spacing) ** 2


@kernel
def _runs(origin: Ints, first: Ints, taken: Ints, count: Ints) -> Ints:
    """Runs of cells, each from a `first` column in a row of `count` that goes round the world."""
    cells, at = np.empty(taken.sum(), np.int64), 0
    for run in range(len(origin)):
        column = first[run] % count[run]
        for _ in range(taken[run]):
            cells[at] = origin[run] + column
            at, column = at + 1, column + 1 if column + 1 < count[run] else 0
    return cells


def _cells(row: Ints, column: Ints | int) -> Ints:
    return (row << _COLUMN_BITS) + column


def _places(cells: Ints) -> tuple[Ints, Ints]:
    return cells >> _COLUMN_BITS, cells & (2**_COLUMN_BITS - 1)
