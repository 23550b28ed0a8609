"""Refuses cells that would be too many, and names a size that would do."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from wakeline.core.columns import TIME, X, Y
from wakeline.core.errors import ConfigError
from wakeline.core.kernel import floats, ints
from wakeline.core.units import DAY, parse_distance, parse_duration
from wakeline.geo.cells import Grid, Hexagons, Squares, covered_count
from wakeline.tools.batch.gridding import GriddingTool
from wakeline.tools.batch.new_rows import positioned
from wakeline.tools.batch.time_steps import TimeSteps

# Of those that are made, and of those that lie where the points are, empty or not.
MOST_CELLS, MOST_POSSIBLE = 10_000_000, 500_000_000
# The ground is measured in blocks of this many metres, so that a stray position adds little.
_BLOCK = 10_000
_ROWS_FOR_GROUND = 50_000
_SQUARES = [f"{n} {unit}" for unit in ("m", "km") for n in (1, 2, 5, 10, 20, 50, 100, 200, 500)]
_STEPS = ("10 s", "1 min", "15 min", "1 h", "6 h", "1 d", "7 d")

# About how many cells there would be in this grid, with these steps of time.
Count = Callable[[Grid, TimeSteps | None], float]


class CellLimits:
    def __init__(self, tool: GriddingTool, grid: Grid) -> None:
        self._tool, self._grid = tool, grid

    def check(self, count: Count, most: int = MOST_CELLS, verb: str = "make") -> None:
        tool, grid, steps = self._tool, self._grid, self._tool.steps
        if (found := count(grid, steps)) <= most:
            return
        ways: list[Iterable[str]] = [
            (text for text, each in self._coarser() if count(each, steps) <= most),
            (text for text, each in self._longer() if count(grid, each) <= most),
        ]
        fits = " or ".join(f"`{text}`" for way in ways if (text := next(iter(way), None)))
        raise ConfigError(
            f"This would {verb} about {float(f'{found:.2g}'):,.0f} cells"
            f"{' over its steps of time' if steps else ''}, and the limit is {most:,}.",
            *[name for name in ("h3", "square") if getattr(tool, name) is not None],
            hint=f"{fits} would do, or a smaller area." if fits else "Use a smaller area.",
        )

    def check_ground(self, rows: pl.DataFrame) -> None:
        """Refuse so many cells a day that each point would have one to itself."""
        rows = positioned(rows.gather_every(rows.height // _ROWS_FOR_GROUND + 1))
        if rows.is_empty():
            return
        x, y = floats(rows[X]), floats(rows[Y])
        box = np.array([[x.min(), y.min(), x.max(), y.max()]])
        ground = pl.Series(Squares(_BLOCK).locate(x, y)).n_unique() * _BLOCK**2

        def count(grid: Grid, steps: TimeSteps | None) -> float:
            cells = min(ground / grid.spacing**2, grid.count_in_boxes(box))
            if steps is None:
                return cells
            return cells * (min(int(np.ptp(ints(rows[TIME]))), DAY - 1) // steps.every + 1)

        self.check(count, MOST_POSSIBLE, "cut the points' ground into")

    def _coarser(self) -> Iterator[tuple[str, Grid]]:
        if self._tool.h3 is not None:
            yield from ((f"h3: {each}", Hexagons(each)) for each in reversed(range(self._tool.h3)))
            return
        for text in _SQUARES:
            if (size := parse_distance(text)) > self._grid.spacing:
                yield f"square: {text}", Squares(size)

    def _longer(self) -> Iterator[tuple[str, TimeSteps]]:
        for text in _STEPS:
            if (steps := self._tool.steps) and (every := parse_duration(text)) > steps.every:
                yield f"every: {text}", replace(steps, every=every)


def count_reached(rows: pl.DataFrame, grid: Grid, steps: TimeSteps | None, reach: float) -> float:
    """About how many cells lie within reach of rows, once for each step of time."""
    rows = positioned(rows)
    step = steps.starts(ints(rows[TIME])) if steps else 0
    return covered_count(grid, floats(rows[X]), floats(rows[Y]), reach, step) if len(rows) else 0


def count_steps(rows: pl.DataFrame, steps: TimeSteps | None) -> int:
    return pl.Series(steps.starts(ints(rows[TIME]))).n_unique() if steps and len(rows) else 1
