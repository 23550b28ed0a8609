"""The fence index: which fences rows are in, are near, or pass through.

Fences are split into pieces (`pieces.py`). A grid finds the pieces whose boxes may hold a row
(`box_grid.py`), and kernels then settle each pair exactly. Shapely serves rows that are not points.

- A fence keeps its number through every edit.
- The border is inside, and a radius is measured on the ellipsoid.
- Answers are columns, sorted by row and then by fence, with each pair once.
"""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Lock
from typing import Any, Literal, NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from wakeline.core.kernel import Flags, Floats, Indexes, Ints, Records, frozen
from wakeline.geo.antimeridian import segments
from wakeline.geo.box_grid import FINEST_CELL, BoxGrid
from wakeline.geo.buffer import outlines
from wakeline.geo.crossings import merged, stretches
from wakeline.geo.geodesic import grown
from wakeline.geo.pieces import FencePieces, keep_covered
from wakeline.geo.proximity import gaps, nearest_gaps, shape_gaps
from wakeline.geo.shapes import Geometries, Paths, Shapes

# Rows taken at a time, so that their candidates stay in the processor's cache.
_BLOCK = 16_384
# For points in fences, whose candidates take little room, and little time beside each call.
_COVERED_BLOCK = 65_536

Columns = tuple[NDArray[Any], ...]

# A query, and a piece.
_Candidates = tuple[Indexes, Indexes]

# Entering a piece in a grid takes as long as this many queries lose by asking a second one.
_QUERIES_A_PIECE = 20
# Edits of more than this share of the pieces are not worth a second grid.
_MOST_EDITED = 1 / 16
# An edit and a replay may copy one index at once, and only one of them may get its spare room.
_COPYING = Lock()

Relation = Literal["intersects", "within", "contains", "touches", "crosses", "overlaps", "equals"]

# Each takes the fence first, which is the side that Shapely prepares. The border is inside.
_PREDICATES: dict[Relation, Callable[[Geometries, Geometries], Flags]] = {
    "within": shapely.covers,
    "contains": shapely.covered_by,
    "touches": shapely.touches,
    "crosses": shapely.crosses,
    "overlaps": shapely.overlaps,
    "equals": shapely.equals,
}
_FENCE = np.dtype([("x", "f8"), ("y", "f8"), ("radius", "f8"), ("is_flat", "?")], align=True)
_NOWHERE = np.array([(np.nan, np.nan, 0, False)], _FENCE)


class Pairs(NamedTuple):
    row: Indexes
    fence: Indexes


class Near(NamedTuple):
    row: Indexes
    fence: Indexes
    distance: Floats


class Crossings(NamedTuple):
    row: Indexes
    fence: Indexes
    # Fractions of the leg.
    begin: Floats
    end: Floats


class _PieceGrid:
    """The boxes of pieces, with their radii. Those added later have a small grid of their own."""

    def __init__(self, pieces: FencePieces, least_cell: float, margins: Floats | None) -> None:
        self._pieces, self._least_cell, self._margins = pieces, least_cell, margins
        self._size, self._edits_at_first = len(pieces.boxes), pieces.edits
        self._grids, self._edits = [self._grid_from(0)], pieces.edits
        self._queries_since_edit = 0

    @property
    def is_worn(self) -> bool:
        """Whether a new one would pay."""
        edited = self._pieces.edits - self._edits_at_first
        lost = self._queries_since_edit / _QUERIES_A_PIECE
        return edited > self._size * _MOST_EDITED or lost > self._size

    def around(self, x: Floats, y: Floats) -> _Candidates:
        """By point: all pieces whose boxes hold it and some more, perhaps twice."""
        return self._ask(lambda grid: grid.around(x, y), len(x))

    def meeting(self, boxes: Floats) -> _Candidates:
        """By box, the pieces that it meets."""
        return self._ask(lambda grid: grid.meeting(boxes), len(boxes))

    def _ask(self, question: Callable[[BoxGrid], _Candidates], queries: int) -> _Candidates:
        if self._edits != self._pieces.edits:
            self._grids = [self._grids[0], self._grid_from(self._size)]
            self._edits = self._pieces.edits
        answers = []
        for grid, piece_of in self._grids:
            query, box = question(grid)
            answers.append((query, box if piece_of is None else piece_of.take(box)))
        if len(answers) == 1:
            return answers[0]
        self._queries_since_edit += queries
        query, piece = map(np.concatenate, zip(*answers, strict=True))
        kept = np.flatnonzero(~np.isnan(self._pieces.boxes[piece, 0]))
        kept = kept.take(np.argsort(query.take(kept), kind="stable"))
        return query.take(kept), piece.take(kept)

    def _grid_from(self, first: int) -> tuple[BoxGrid, Indexes | None]:
        """With the piece of each box, unless their numbers are the same."""
        margins = _margins_of(self._margins, self._pieces.fence[first:])
        boxes, source = grown(self._pieces.boxes[first:], self._pieces.radius[first:] + margins)
        is_plain = not first and len(boxes) == self._size
        return BoxGrid(boxes, self._least_cell), None if is_plain else source + first


class FenceIndex:
    """Fences, numbered from 0. A row or fence with no position matches nothing."""

    def __init__(self, fences: Shapes) -> None:
        self._fences: Records = np.empty(0, _FENCE)
        # None for each point.
        self._geometries: Geometries = np.empty(0, dtype=object)
        self._pieces = FencePieces()
        self._grids: dict[float, _PieceGrid] = {}
        # By fence, how much farther than its radius the grids reach.
        self._margins: Floats | None = None
        self.put(np.arange(len(fences)), fences)

    def __len__(self) -> int:
        return len(self._fences)

    def put(self, numbers: ArrayLike, shapes: Shapes) -> None:
        """Add or replace fences. Of two with the same number, the later counts."""
        fences, from_end = np.unique(np.asarray(numbers, np.int32)[::-1], return_index=True)
        shapes = shapes.take(len(shapes) - 1 - from_end)
        if (more := int(fences.max(initial=-1)) + 1 - len(self)) > 0:
            self._fences = np.concatenate([self._fences, _NOWHERE.repeat(more)])
            self._geometries = np.concatenate([self._geometries, np.full(more, None)])
        self.remove(fences)
        is_flat = np.isfinite(shapes.x + shapes.y) & (shapes.radii() == 0)
        if (geometries := shapes.geometries) is not None:
            self._geometries[fences] = geometries
            is_flat &= ~(shapely.is_empty(geometries) | (shapely.area(geometries) > 0))
        values = [shapes.x, shapes.y, shapes.radii(), is_flat]
        self._fences[fences] = np.rec.fromarrays(values, dtype=_FENCE)
        self._add_pieces(fences)
        self._rounded = bool(self._fences["radius"].any())

    def remove(self, numbers: ArrayLike) -> None:
        """Leave these fences with no position. No other fence changes its number."""
        fences = np.asarray(numbers, np.int32)
        gone = np.zeros(len(self), dtype=np.bool_)
        gone[fences[fences < len(self)]] = True
        self._fences[gone], self._geometries[gone] = _NOWHERE, None
        self._pieces.drop(gone)
        if self._pieces.mostly_dropped:
            self._pieces, self._grids = FencePieces(), {}
            self._add_pieces(np.arange(len(self), dtype=np.int32))

    def rearranged(self, before: Indexes) -> "FenceIndex":
        """Another index, whose fence n is this one's `before[n]`, or has no position if that is -1.

        No fence may be named twice. One more with no position follows. This index is unchanged.
        """
        other, kept = FenceIndex(self._shapes(before[:0])), np.flatnonzero(before >= 0)
        # Fences that are left out all get that last number.
        spare = len(before)
        numbers = np.full(len(self), spare, np.int32)
        numbers[before[kept]] = kept
        other._fences, other._geometries = _NOWHERE.repeat(spare + 1), np.full(spare + 1, None)
        other._fences[numbers], other._geometries[numbers] = self._fences, self._geometries
        with _COPYING:
            other._pieces, other._rounded = self._pieces.renumbered(numbers), self._rounded
        other.remove([spare])
        return other

    def make_grids_like(self, other: "FenceIndex") -> None:
        """Ahead of the first query, those that another has needed."""
        if other._margins is None:
            for least_cell in list(other._grids):
                self._grid(least_cell)

    def without_inside(self) -> Indexes:
        """The fences that have a position but no area: points and lines with no radius."""
        return np.flatnonzero(self._fences["is_flat"]).astype(np.int32)

    def relate(self, shapes: Shapes, relation: Relation) -> Pairs:
        """The pairs for which "row RELATION fence" holds.

        A radius counts exactly in `intersects`, and for a point `within` a fence; elsewhere it is
        drawn as a polygon.
        """
        plain = shapes.geometries is None and not shapes.radii().any()
        if plain and not self._rounded:
            row, fence = _in_blocks(self._covering, shapes.x, shapes.y, size=_COVERED_BLOCK)
        else:
            row, fence, _ = self.near(shapes, 0)
        if relation == "intersects" or (plain and relation == "within"):
            return Pairs(row, fence)

        # Every other relation is a way of intersecting.
        holds = np.zeros(len(row), dtype=np.bool_)
        if relation == "within":
            holds = shapes.are_points()[row] & (shapes.radii()[row] == 0)
        rows, each_row = np.unique(row[~holds], return_inverse=True)
        fences, each_fence = np.unique(fence[~holds], return_inverse=True)
        drawn = outlines(self._shapes(fences))
        shapely.prepare(drawn)
        holds[~holds] = _PREDICATES[relation](
            drawn[each_fence], outlines(shapes.take(rows))[each_row]
        )
        return Pairs(row[holds], fence[holds])

    def near(self, shapes: Shapes, metres: float, *, only_nearest: bool = False) -> Near:
        """The pairs at most that far apart. The distance is exactly 0 where they intersect.

        With `only_nearest`, a pair is right or there only if no other fence is nearer to its row.
        """
        return self._near(shapes, metres, None, only_nearest)

    def within_margins(self, shapes: Shapes, margins: Floats) -> Near:
        """As `near`, with a distance for each fence. A wide one does not slow the others."""
        is_known = self._margins is not None and np.array_equal(margins, self._margins)
        if not is_known:
            self._margins, self._grids = margins, {}
        return self._near(shapes, 0, margins, False)

    def crossings(self, x0: Floats, y0: Floats, x1: Floats, y1: Floats) -> Crossings:
        """Each stretch in which a leg is inside a fence. A leg with a NaN has none."""
        return Crossings(*_in_blocks(self._crossings, x0, y0, x1, y1, threads=2))

    def _near(
        self, shapes: Shapes, metres: float, margins: Floats | None, only_nearest: bool
    ) -> Near:
        points = shapes.are_points()
        x = np.where(points, shapes.x, np.nan)
        measure = partial(self._near_points, metres, margins, only_nearest)
        found = _in_blocks(measure, x, shapes.y, shapes.radii(), threads=2)
        if points.all():
            return Near(*found)
        others = np.flatnonzero(~points).astype(np.int32)
        shapes = shapes.take(others)
        measure = partial(self._near_shapes, metres, margins)
        row, *rest = _in_blocks(measure, shapes.cores(), shapes.radii())
        return _within_reach(*_joined([found, (others[row], *rest)]), metres=math.inf)

    def _shapes(self, fences: Indexes) -> Shapes:
        each = self._fences.take(fences)
        return Shapes(each["x"], each["y"], self._geometries[fences], each["radius"])

    def _add_pieces(self, fences: Indexes) -> None:
        shapes = self._shapes(fences)
        are_points = shapes.are_points().all()
        paths = Paths.of_points(shapes.x, shapes.y) if are_points else Paths.of(shapes.cores())
        self._pieces.add(fences, paths, shapes.radii())

    def _covering(self, x: Floats, y: Floats) -> Columns:
        row, found = self._grid(FINEST_CELL).around(x, y)
        scratch = np.empty((3, len(row)), dtype=np.int64)
        count = keep_covered(self._pieces.arrays, frozen(x), frozen(y), row, found, scratch)
        return row[:count], found[:count].copy()

    def _near_points(
        self,
        metres: float,
        margins: Floats | None,
        only_nearest: bool,
        x: Floats,
        y: Floats,
        radius: Floats,
    ) -> Columns:
        pieces, xy = self._pieces, np.column_stack([x, y])
        if metres == 0 and not radius.any():
            row, piece = self._grid(FINEST_CELL).around(x, y)
        else:
            row, piece = self._meeting(np.column_stack([x, y, x, y]), metres + radius)
        fence, radii = pieces.fence.take(piece), radius.take(row) + pieces.radius.take(piece)
        limit = metres + _margins_of(margins, fence)
        if only_nearest:
            gap = nearest_gaps(pieces.arrays, piece, xy, row, radii, float(metres))
        else:
            gap = gaps(pieces.arrays, piece, xy, row, np.ones(len(row), np.int64), limit + radii)
        return _within_reach(row, fence, gap - radii, metres=limit)

    def _near_shapes(
        self, metres: float, margins: Floats | None, cores: Geometries, radius: Floats
    ) -> Columns:
        row, piece = self._meeting(shapely.bounds(cores), metres + radius)
        fence, radii = self._pieces.fence[piece], radius[row] + self._pieces.radius[piece]
        shapely.prepare(own := self._shapes(fence).cores())
        gap = np.where(shapely.intersects(own, cores[row]), 0, np.inf)
        limit = metres + _margins_of(margins, fence)
        if (apart := (gap > 0) & (limit + radii > 0)).any():
            reach = (limit + radii)[apart]
            gap[apart] = shape_gaps(self._pieces.arrays, piece[apart], cores, row[apart], reach)
        return _within_reach(row, fence, gap - radii, metres=limit)

    def _crossings(self, x0: Floats, y0: Floats, x1: Floats, y1: Floats) -> Columns:
        legs = segments(x0, y0, x1, y1)
        start, stop = legs.ends[:, :2], legs.ends[:, 2:]
        boxes = np.hstack([np.minimum(start, stop), np.maximum(start, stop)])
        segment, piece = self._meeting(boxes, np.zeros(len(boxes)))
        pair, begin, end = stretches(self._pieces.arrays, legs.ends, segment, piece)
        segment, fence = segment[pair], self._pieces.fence[piece[pair]]
        offset, share = legs.begin[segment], (legs.end - legs.begin)[segment]
        key = _pair_key(legs.leg[segment], fence)
        key, begin, end = merged(key, offset + share * begin, offset + share * end)
        return *_row_and_fence(key), begin, end

    def _meeting(self, boxes: Floats, metres: Floats) -> tuple[Indexes, Indexes]:
        """Pairs of a box and a piece that may be within that many metres of each other."""
        boxes, source = grown(boxes, metres)
        size = np.maximum(boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1])
        # Cells about as large as the queries, in few enough sizes to keep a grid for each.
        usual = max(float(np.nansum(size)) / max(int(np.sum(size >= 0)), 1), FINEST_CELL)
        query, piece = self._grid(4.0 ** math.ceil(math.log(usual / 2, 4))).meeting(boxes)
        return source.take(query), piece

    def _grid(self, least_cell: float) -> _PieceGrid:
        if least_cell not in self._grids or self._grids[least_cell].is_worn:
            self._grids[least_cell] = _PieceGrid(self._pieces, least_cell, self._margins)
        return self._grids[least_cell]


def _in_blocks(
    find: Callable[..., Columns], *columns: NDArray[Any], threads: int = 1, size: int = _BLOCK
) -> Columns:
    """What `find` gives for a block of rows at a time. Its first column is the row."""

    def block(start: int) -> Columns:
        row, *rest = find(*(column[start : start + size] for column in columns))
        return row + start, *rest

    # The first goes alone, since it may have to build a grid.
    first, starts = block(0), range(size, len(columns[0]), size)
    if threads == 1 or len(starts) < threads:
        return _joined([first, *map(block, starts)])
    with ThreadPoolExecutor(threads) as pool:
        return _joined([first, *pool.map(block, starts)])


def _joined(blocks: Iterable[Columns]) -> Columns:
    return tuple(np.concatenate(parts) for parts in zip(*blocks, strict=True))


def _margins_of(margins: Floats | None, fences: Indexes) -> Floats | float:
    """The pieces of a fence that was removed may have a number beyond the last."""
    return 0.0 if margins is None or not len(margins) else margins.take(fences, mode="clip")


def _within_reach(row: Indexes, fence: Indexes, gap: Floats, *, metres: Floats | float) -> Near:
    """Each pair within reach once, in order, with its least gap."""
    close = np.flatnonzero(gap <= metres)
    key = _pair_key(row.take(close), fence.take(close))
    order = np.argsort(key, kind="stable")
    key, gap = key.take(order), gap.take(close.take(order))
    first = np.flatnonzero(np.diff(key, prepend=-1))
    least = gap if len(first) == len(key) else np.minimum.reduceat(gap, first)
    return Near(*_row_and_fence(key.take(first)), np.maximum(least, 0.0))


def _pair_key(row: Ints | Indexes, fence: Indexes) -> Ints:
    return row.astype(np.int64) << 32 | fence


def _row_and_fence(key: Ints) -> tuple[Indexes, Indexes]:
    return (key >> 32).astype(np.int32), (key & 0xFFFFFFFF).astype(np.int32)
