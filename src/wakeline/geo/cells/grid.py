"""What every grid can do. A cell is known by a number."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl

from wakeline.core.columns import SHAPE, X, Y
from wakeline.core.digest import mix
from wakeline.core.kernel import Floats, Ints, frozen, ints, kernel
from wakeline.geo.distance import LEAST_METRES_A_DEGREE
from wakeline.geo.space import chord, in_space
from wakeline.geo.threads import in_parts

T = TypeVar("T")

# These bound the memory that one round takes.
_PAIRS_AT_ONCE = 1_000_000
_DRAWN_AT_ONCE = 100_000
# As a share of the spacing: a lattice this fine misses no cell.
_LATTICE = 0.4


class Near(NamedTuple):
    """Some of the cells that were asked about, each paired with the cells near it."""

    homes: slice
    # By pair, in rising order: a position within `homes`.
    home: Ints
    # By pair: a position in `cells`.
    other: Ints
    cells: Ints


class Grid(ABC):
    # Metres between the centres of neighbours, on average.
    spacing: float

    @abstractmethod
    def locate(self, x: Floats, y: Floats) -> Ints:
        """The cell of each position."""

    @abstractmethod
    def centres(self, cells: Ints) -> tuple[Floats, Floats]: ...

    @abstractmethod
    def areas(self, cells: Ints) -> Floats:
        """In square metres."""

    @abstractmethod
    def names(self, cells: Ints) -> pl.Series: ...

    @abstractmethod
    def _outlines(self, cells: Ints) -> pl.Series:
        """As WKB."""

    @abstractmethod
    def _candidates(self, cells: Ints, metres: float) -> tuple[Ints, Ints]:
        """Pairs of a position in `cells` and a cell, among which are all that are near."""

    def geometry(self, cells: Ints) -> pl.DataFrame:
        """The cells' hidden position columns."""
        each, back = distinct(cells)
        shapes = [
            self._outlines(each[at : at + _DRAWN_AT_ONCE])
            for at in range(0, len(each), _DRAWN_AT_ONCE)
        ]
        x, y = self.centres(each)
        return pl.DataFrame({X: x, Y: y, SHAPE: pl.concat(shapes)}).gather(back)

    def near(self, cells: Ints, metres: float, use: Callable[[Near], T]) -> Sequence[T]:
        """For each cell, those whose centres are within `metres` of its own, itself included.

        They are given to `use` some at a time, from two threads, and its results come in order.
        """

        def find(homes: slice) -> T:
            home, candidates = self._candidates(cells[homes], metres)
            others, other = distinct(candidates)
            centres = in_space(*self.centres(cells[homes])), in_space(*self.centres(others))
            return use(Near(homes, *_within(frozen(home), other, *centres, chord(metres)), others))

        at_once = max(int(_PAIRS_AT_ONCE / (2 * metres / self.spacing + 2) ** 2), 1)
        return in_parts(find, len(cells), at_once)

    def around(self, cells: Ints, metres: float) -> Ints:
        """All cells that are near any of these, in order."""
        found = self.near(
            cells, metres, lambda near: near.cells[np.flatnonzero(np.bincount(near.other))]
        )
        return _in_order(np.concatenate(found))

    def count_in_boxes(self, boxes: Floats) -> float:
        """About how many cells lie in rows of west, south, east and north."""
        west, south, east, north = np.radians(boxes).T
        steradians = ((east - west) * (np.sin(north) - np.sin(south))).sum()
        return float(steradians * (np.degrees(LEAST_METRES_A_DEGREE) / self.spacing) ** 2)

    def in_box(self, west: float, south: float, east: float, north: float) -> Iterator[Ints]:
        """Cells, some of them twice, among which are all whose centres lie in a box."""
        step = _LATTICE * self.spacing / LEAST_METRES_A_DEGREE
        parallels = np.linspace(south, north, int((north - south) / step) + 2)
        at_once = max(int(_PAIRS_AT_ONCE / ((east - west) / step + 2)), 1)
        for start in range(0, len(parallels), at_once):
            y = parallels[start : start + at_once]
            widest = np.cos(np.radians(y)).max()
            x = np.linspace(west, east, int((east - west) * widest / step) + 2)
            yield _in_order(self.locate(np.tile(x, len(y)), np.repeat(y, len(x))))


@kernel
def _within(
    home: Ints, other: Ints, homes: Floats, others: Floats, reach: float
) -> tuple[Ints, Ints]:
    """The pairs whose points in space are within reach of each other."""
    kept, count = np.empty((2, len(home)), np.int64), 0
    for pair in range(len(home)):
        squared = 0.0
        for axis in range(3):
            squared += (homes[home[pair], axis] - others[other[pair], axis]) ** 2
        kept[0, count], kept[1, count] = home[pair], other[pair]
        count += squared <= reach * reach
    return kept[0, :count], kept[1, :count]


def _in_order(numbers: Ints) -> Ints:
    return ints(pl.Series(numbers).unique().sort())


def distinct(numbers: Ints) -> tuple[Ints, Ints]:
    """The different numbers in order, and where among them each of the given ones is."""
    each, places = _as_met(frozen(numbers))
    order = np.argsort(each)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return frozen(each.take(order)), frozen(ranks.take(places))


@kernel
def _as_met(numbers: Ints) -> tuple[Ints, Ints]:
    """The same, unsorted. Hashing beats a sort several times over where most are repeats."""
    size = 2
    while size < 2 * len(numbers):
        size *= 2
    table, count = np.full(size, -1, np.int32), 0
    each, places = np.empty(len(numbers), np.int64), np.empty(len(numbers), np.int64)
    for row, number in enumerate(numbers):
        # Neighbours in a row of cells stay near each other in the table.
        at = (np.int64(mix(np.uint64(0), number >> 3)) + (number & 7)) & (size - 1)
        while table[at] >= 0 and each[table[at]] != number:
            at = (at + 1) & (size - 1)
        if table[at] < 0:
            table[at], each[count] = count, number
            count += 1
        places[row] = table[at]
    return each[:count], places
