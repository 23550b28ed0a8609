"""The polygons, lines and points that fences consist of, and whether one covers a point.

Each piece is laid out in three ways, so that few of its edges are ever looked at:

- A raster of cells over its box, each inside, outside or on the border. Most points end here.
- Strips from west to east, each with its edges. In a border cell, a ray is cast through one strip.
- A tree of boxes round runs of edges, for distances. It is a heap: node 1 is the root, node n holds
  2n and 2n + 1, and the last half are leaves.
"""

import math
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from wakeline.core.kernel import (
    AHEAD,
    Bytes,
    Flags,
    Floats,
    Indexes,
    Ints,
    Record,
    Records,
    inline,
    kernel,
    prefetch,
    prefetch_ahead,
)
from wakeline.geo.shapes import Paths, offsets

OUTSIDE, INSIDE, BORDER = 0, 1, 2

# One polygon, line or point. Its box is cut into `side` by `side` cells, and into strips that
# run from west to east. What the hottest loop reads comes first.
_PIECE = np.dtype(
    [
        ("west", np.float64),
        ("south", np.float64),
        ("columns_a_degree", np.float64),
        ("rows_a_degree", np.float64),
        ("first_cell", np.int64),
        ("side", np.int16),  # in cells
        ("dimension", np.int16),
        ("fence", np.int32),
        ("strips_a_degree", np.float64),
        ("first_strip", np.int32),
        ("strips", np.int32),
        ("east", np.float64),
        ("north", np.float64),
        ("radius", np.float64),
        ("first_vertex", np.int64),
        ("vertices", np.int32),
        ("first_node", np.int32),
    ]
)

_EDGES_A_LEAF = 8

_CELLS_A_VERTEX = 20
_LEAST_SIDE, _MOST_SIDE = 16, 1024
# Degrees around each box, so that even a point's box has cells far wider than rounding errors.
_PADDING = 1e-8
# An edge that comes within this fraction of a cell makes it a border cell.
_MARGIN = 1e-6


class PieceArrays(NamedTuple):
    """All pieces, as kernels take them."""

    pieces: Records
    # Edge e runs from xy[e] to xy[e + 1]. A point is an edge of no length.
    xy: Floats
    # Four cells to a byte, each OUTSIDE, INSIDE or BORDER.
    cells: Bytes
    # Strip s holds edges[strips[s] : strips[s + 1]].
    strips: Indexes
    edges: Indexes
    # By vertex, whether an edge starts at it.
    starts_edge: Flags
    # The boxes of each piece's tree of edges.
    nodes: Floats


class FencePieces:
    """The pieces of all fences. It grows at its end. What is dropped keeps its room."""

    def __init__(self) -> None:
        self.arrays = PieceArrays(
            np.zeros(0, _PIECE),
            np.zeros((0, 2)),
            np.zeros(0, np.uint8),
            np.zeros(0, np.int32),
            np.zeros(0, np.int32),
            np.zeros(0, np.bool_),
            np.zeros((0, 4)),
        )
        # Per piece; the box of one that was dropped is NaN.
        self.boxes: Floats = np.zeros((0, 4))
        self.radius: Floats = np.zeros(0)
        self.fence: Indexes = np.zeros(0, np.int32)
        self._used = (0,) * len(self.arrays)  # of each of the arrays
        self._dropped_vertices = 0
        # How many pieces have been added and dropped.
        self.edits = 0

    @property
    def mostly_dropped(self) -> bool:
        return self._dropped_vertices > self._used[1] / 2

    def renumbered(self, numbers: Indexes) -> Self:
        """A copy in which fence n is `numbers[n]`. What is laid out already is shared."""
        other = copy(self)
        other.boxes, other.fence = self.boxes.copy(), numbers.take(self.fence)
        other.arrays = self.arrays._replace(pieces=self.arrays.pieces[: len(self.fence)].copy())
        other.arrays.pieces["fence"] = other.fence
        # Only one of the two may grow into the spare room.
        self.arrays = PieceArrays(*map(_without_room, self.arrays, self._used))
        return other

    def drop(self, fences: Flags) -> None:
        """Drop the pieces of the fences that are flagged."""
        gone = np.flatnonzero(fences.take(self.fence))
        gone = gone[~np.isnan(self.boxes[gone, 0])]
        self.boxes[gone] = np.nan
        self.edits += len(gone)
        self._dropped_vertices += int(self.arrays.pieces["vertices"][gone].sum())

    def add(self, fences: Indexes, paths: Paths, radius: Floats) -> None:
        paths = _with_points_as_edges(paths)
        if not len(paths.owner):
            return
        first_piece, first_vertex, first_byte, first_strip, first_entry, _, first_node = self._used
        vertices = np.bincount(paths.part, paths.length).astype(np.int64)
        side = np.sqrt(_CELLS_A_VERTEX * vertices).clip(_LEAST_SIDE, _MOST_SIDE).astype(np.int64)
        side[paths.dimension == 0] = 2
        side += side % 2  # whole bytes
        vertex, cell = first_vertex + offsets(vertices), 4 * first_byte + offsets(side * side)
        node = first_node + offsets(_node_counts(vertices))

        # For strips and their edges, these are the most that `_fill_strips` can need.
        count = len(vertices)
        ends = (first_piece + count, int(vertex[-1]), int(cell[-1]) // 4)
        most = (first_strip + len(paths.xy) // 2 + 2 * count, first_entry + 3 * len(paths.xy))
        last = (int(vertex[-1]), int(node[-1]))
        self.arrays = PieceArrays(*map(_with_room, self.arrays, self._used, ends + most + last))
        self.arrays.starts_edge[first_vertex : vertex[-1]] = paths.starts_edge
        self.arrays.xy[first_vertex : vertex[-1]] = paths.xy
        added = self.arrays.pieces[first_piece : first_piece + count]
        added["fence"], added["radius"] = fences[paths.owner], radius[paths.owner]
        added["first_vertex"], added["vertices"] = vertex[:-1], vertices
        added["first_cell"], added["side"] = cell[:-1], side
        added["dimension"], added["first_node"] = paths.dimension, node[:-1]
        self._used = ends + _lay_out(self.arrays, added, first_strip, first_entry) + last

        boxes = np.column_stack([added[name] for name in ("west", "south", "east", "north")])
        self.boxes = np.concatenate([self.boxes, boxes])
        self.radius = np.concatenate([self.radius, added["radius"]])
        self.fence = np.concatenate([self.fence, added["fence"]])
        self.edits += count


def _with_points_as_edges(paths: Paths) -> Paths:
    lone = paths.length == 1
    if not lone.any():
        return paths
    xy = np.repeat(paths.xy, np.repeat(1 + lone, paths.length), axis=0)
    return paths._replace(xy=xy, length=paths.length + lone)


def _with_room(array: NDArray[Any], used: int, needed: int) -> NDArray[Any]:
    if needed <= len(array):
        return array
    # Zeros take no memory until they are written.
    larger = np.zeros((needed * 3 // 2, *array.shape[1:]), array.dtype)
    larger[:used] = array[:used]
    return larger


def _without_room(array: NDArray[Any], used: int) -> NDArray[Any]:
    return array[:used]


@kernel
def _lay_out(arrays: PieceArrays, added: Records, strip: int, entry: int) -> tuple[int, int]:
    """Give new pieces their boxes, trees, strips and cells. Returns the strips and entries used."""
    for piece in added:
        is_edge = arrays.starts_edge[piece["first_vertex"] :][: piece["vertices"]]
        _measure(arrays, piece, is_edge)
        _fill_tree(arrays, piece)
        piece["first_strip"] = strip
        entry = _fill_strips(arrays, piece, is_edge, entry)
        strip += piece["strips"] + 1
        for n in range(len(is_edge)):
            if is_edge[n]:
                _mark_border(arrays, piece, piece["first_vertex"] + n)
        if piece["dimension"] == 2:
            _mark_inside(arrays, piece)
    return strip, entry


@inline
def _measure(arrays: PieceArrays, piece: Record, is_edge: Flags) -> None:
    west = south = np.inf
    east = north = -np.inf
    climb = 0.0
    for n in range(len(is_edge)):
        vertex = piece["first_vertex"] + n
        x, y = arrays.xy[vertex, 0], arrays.xy[vertex, 1]
        west, south, east, north = min(west, x), min(south, y), max(east, x), max(north, y)
        if is_edge[n]:
            climb += abs(arrays.xy[vertex + 1, 1] - y)
    piece["west"], piece["south"] = west - _PADDING, south - _PADDING
    piece["east"], piece["north"] = east + _PADDING, north + _PADDING
    height = piece["north"] - piece["south"]
    piece["columns_a_degree"] = piece["side"] / (piece["east"] - piece["west"])
    piece["rows_a_degree"] = piece["side"] / height
    # As many strips as leave the average edge in two of them.
    piece["strips"] = max(1, int(len(is_edge) / max(2.0, climb / height)))
    piece["strips_a_degree"] = piece["strips"] / height


@inline
def _fill_strips(arrays: PieceArrays, piece: Record, is_edge: Flags, entry: int) -> int:
    """A counting sort: count each strip's edges, then fill it from its end."""
    for filling in range(2):
        for n in range(len(is_edge)):
            if is_edge[n]:
                edge = piece["first_vertex"] + n
                _, y0, _, y1 = edge_ends(arrays, edge)
                for strip in range(strip_at(piece, min(y0, y1)), strip_at(piece, max(y0, y1)) + 1):
                    arrays.strips[strip] += 1 - 2 * filling
                    if filling:
                        arrays.edges[arrays.strips[strip]] = edge
        if not filling:
            for strip in range(piece["first_strip"], piece["first_strip"] + piece["strips"] + 1):
                entry += arrays.strips[strip]
                arrays.strips[strip] = entry
    return entry


@inline
def _mark_border(arrays: PieceArrays, piece: Record, edge: int) -> None:
    x0, y0, x1, y1 = edge_ends(arrays, edge)
    if y0 > y1:
        x0, y0, x1, y1 = x1, y1, x0, y0
    # From here on, in cells.
    across, up, last = piece["columns_a_degree"], piece["rows_a_degree"], piece["side"] - 1
    x0, x1 = (x0 - piece["west"]) * across, (x1 - piece["west"]) * across
    y0, y1 = (y0 - piece["south"]) * up, (y1 - piece["south"]) * up
    for row in range(int(y0 - _MARGIN), min(int(y1 + _MARGIN), last) + 1):
        below, above = row - 2 * _MARGIN, row + 1 + 2 * _MARGIN
        enters = x0 if y0 >= below else x0 + (x1 - x0) * (below - y0) / (y1 - y0)
        leaves = x1 if y1 <= above else x0 + (x1 - x0) * (above - y0) / (y1 - y0)
        left, right = int(min(enters, leaves) - _MARGIN), int(max(enters, leaves) + _MARGIN)
        for column in range(left, min(right, last) + 1):
            _mark(arrays, piece["first_cell"] + row * piece["side"] + column, BORDER)


@inline
def _mark_inside(arrays: PieceArrays, piece: Record) -> None:
    """A cell that no edge touches is as any such neighbour is. Failing one, its centre decides."""
    side = piece["side"]
    for row in range(side):
        state = BORDER
        for column in range(side):
            cell = piece["first_cell"] + row * side + column
            if cell_state(arrays, cell) == BORDER:
                state = BORDER
                continue
            if state == BORDER and row > 0:
                state = cell_state(arrays, cell - side)
            if state == BORDER:
                x = piece["west"] + (column + 0.5) / piece["columns_a_degree"]
                y = piece["south"] + (row + 0.5) / piece["rows_a_degree"]
                state = INSIDE if _covers_by_edges(arrays, piece, x, y) else OUTSIDE
            _mark(arrays, cell, state)


@inline
def _mark(arrays: PieceArrays, cell: int, state: int) -> None:
    arrays.cells[cell >> 2] |= state << 2 * (cell & 3)


def _node_counts(vertices: Ints) -> Ints:
    return 2 * np.ceil(vertices / _EDGES_A_LEAF).astype(np.int64)


@inline
def _fill_tree(arrays: PieceArrays, piece: Record) -> None:
    nodes, leaves = arrays.nodes[piece["first_node"] :], leaf_count(piece)
    for node in range(2 * leaves - 1, 0, -1):
        nodes[node, 0] = nodes[node, 1] = math.inf
        nodes[node, 2] = nodes[node, 3] = -math.inf
        if node < leaves:
            for child in (2 * node, 2 * node + 1):
                _widen(nodes, node, nodes[child, 0], nodes[child, 1])
                _widen(nodes, node, nodes[child, 2], nodes[child, 3])
            continue
        edges = leaf_edges(piece, node - leaves)
        for vertex in range(edges.start, edges.stop + 1):
            _widen(nodes, node, arrays.xy[vertex, 0], arrays.xy[vertex, 1])


@inline
def _widen(nodes: Floats, node: int, x: float, y: float) -> None:
    nodes[node, 0], nodes[node, 1] = min(nodes[node, 0], x), min(nodes[node, 1], y)
    nodes[node, 2], nodes[node, 3] = max(nodes[node, 2], x), max(nodes[node, 3], y)


@inline
def leaf_count(piece: Record) -> int:
    return int((piece["vertices"] + _EDGES_A_LEAF - 1) // _EDGES_A_LEAF)


@inline
def leaf_edges(piece: Record, leaf: int) -> range:
    first = piece["first_vertex"] + leaf * _EDGES_A_LEAF
    return range(first, min(first + _EDGES_A_LEAF, piece["first_vertex"] + piece["vertices"] - 1))


@kernel
def keep_covered(
    arrays: PieceArrays, x: Floats, y: Floats, row: Indexes, piece: Indexes, scratch: Ints
) -> int:
    """Turn candidates into sorted pairs of row and fence, in place, and return their number.

    It goes in short passes with few branches, so that waits for memory overlap.
    """
    cell, key, border = scratch[0], scratch[1], scratch[2]
    boxed = 0
    for n in range(len(row)):
        prefetch_ahead(arrays.pieces, piece, n)
        point, number = row[n], piece[n]
        in_box, at = _locate(arrays.pieces[number], x[point], y[point])
        row[boxed], piece[boxed], cell[boxed] = point, number, at
        key[boxed] = np.int64(point) << 32 | arrays.pieces[number]["fence"]
        boxed += in_box

    borders = 0
    for n in range(boxed):
        prefetch(arrays.cells, cell[min(n + 2 * AHEAD, boxed - 1)] >> 2)
        state = cell_state(arrays, cell[n])
        cell[n], border[borders] = state, n
        borders += state == BORDER
    _settle(arrays, x, y, row, piece, border[:borders], cell)

    covered = 0
    for n in range(boxed):
        key[covered] = key[n]
        covered += cell[n] == INSIDE
    count = _sort_uniquely(key, covered)
    for n in range(count):
        row[n], piece[n] = key[n] >> 32, key[n] & 0xFFFFFFFF
    return count


@inline
def _settle(
    arrays: PieceArrays,
    x: Floats,
    y: Floats,
    row: Indexes,
    piece: Indexes,
    border: Ints,
    state: Ints,
) -> None:
    """Decide the candidates in border cells, whose state holds their strip meanwhile."""
    for n in border:
        state[n] = strip_at(arrays.pieces[piece[n]], y[row[n]])
    last = len(border) - 1
    for step, n in enumerate(border):
        # A strip leads to entries, and those to vertices: each is fetched a stage earlier.
        prefetch(arrays.strips, state[border[min(step + AHEAD, last)]])
        prefetch(arrays.edges, arrays.strips[state[border[min(step + AHEAD // 2, last)]]])
        soon = border[min(step + AHEAD // 4, last)]
        prefetch(arrays.pieces, piece[soon])
        for entry in range(arrays.strips[state[soon]], arrays.strips[state[soon] + 1]):
            prefetch(arrays.xy, arrays.edges[entry])
        covered = _covers_by_edges(arrays, arrays.pieces[piece[n]], x[row[n]], y[row[n]])
        state[n] = INSIDE if covered else OUTSIDE


@inline
def _sort_uniquely(keys: Ints, length: int) -> int:
    """An insertion sort, since nearly all are in order. Returns how many are left."""
    count = 0
    for n in range(length):
        key, at = keys[n], count
        while at > 0 and keys[at - 1] > key:
            at -= 1
        if at == 0 or keys[at - 1] != key:
            for later in range(count, at, -1):
                keys[later] = keys[later - 1]
            keys[at] = key
            count += 1
    return count


@inline
def covers(arrays: PieceArrays, piece: Record, x: float, y: float) -> bool:
    """Whether a point is in a piece or on its border. The radius plays no part."""
    in_box, cell = _locate(piece, x, y)
    state = cell_state(arrays, cell) if in_box else OUTSIDE
    return _covers_by_edges(arrays, piece, x, y) if state == BORDER else state == INSIDE


@inline
def _locate(piece: Record, x: float, y: float) -> tuple[bool, int]:
    """Whether a point is in a piece's box and, if so, its cell."""
    column = (x - piece["west"]) * piece["columns_a_degree"]
    row = (y - piece["south"]) * piece["rows_a_degree"]
    side = piece["side"]
    # One comparison, since the compiler turns four into branches.
    in_box = np.maximum(abs(column - side / 2), abs(row - side / 2)) < side / 2
    return bool(in_box), int(piece["first_cell"] + int(row) * side + int(column))


@inline
def cell_state(arrays: PieceArrays, cell: int) -> int:
    return int(arrays.cells[cell >> 2] >> 2 * (cell & 3) & 3)


@inline
def strip_at(piece: Record, y: float) -> int:
    """The strip that holds a latitude, or the nearest one."""
    strip = (y - piece["south"]) * piece["strips_a_degree"]
    return int(piece["first_strip"] + int(min(max(strip, 0.0), piece["strips"] - 1)))


@inline
def edge_ends(arrays: PieceArrays, edge: int) -> tuple[float, float, float, float]:
    return arrays.xy[edge, 0], arrays.xy[edge, 1], arrays.xy[edge + 1, 0], arrays.xy[edge + 1, 1]


@inline
def _covers_by_edges(arrays: PieceArrays, piece: Record, x: float, y: float) -> bool:
    """Count the edges that a ray to the east crosses. All lie in the point's own strip."""
    strip = strip_at(piece, y)
    odd = False
    for entry in range(arrays.strips[strip], arrays.strips[strip + 1]):
        x0, y0, x1, y1 = edge_ends(arrays, arrays.edges[entry])
        straddles = (y0 > y) != (y1 > y)
        if ((x0 - x) * (x1 - x) <= 0) & ((y0 - y) * (y1 - y) <= 0):  # in the edge's own box
            side = orientation(x0, y0, x1, y1, x, y)
            if side == 0:
                return True
            odd ^= straddles & ((side > 0) == (y1 > y0))
        else:
            odd ^= straddles & (x0 > x)
    return bool(odd and piece["dimension"] == 2)


@inline
def orientation(x0: float, y0: float, x1: float, y1: float, x: float, y: float) -> float:
    """Twice the signed area: positive if the point is left of the line, and 0 only if on it."""
    left, right = (x0 - x) * (y1 - y), (y0 - y) * (x1 - x)
    if abs(left - right) > 1e-15 * (abs(left) + abs(right)):
        return left - right
    # Rounding may have changed the sign, so go to twice the digits, as GEOS does.
    return (left - right) + (_product_error(x0, x, y1, y) - _product_error(y0, y, x1, x))


@inline
def _product_error(a: float, from_a: float, b: float, from_b: float) -> float:
    """What rounding took from (a - from_a) * (b - from_b), by Dekker's method."""
    (p, p_lost), (q, q_lost) = _difference(a, from_a), _difference(b, from_b)
    (p_high, p_low), (q_high, q_low) = _halves(p), _halves(q)
    lost = p_low * q_low - (p * q - p_high * q_high - p_low * q_high - p_high * q_low)
    return lost + (p * q_lost + q * p_lost) + p_lost * q_lost


@inline
def _difference(a: float, b: float) -> tuple[float, float]:
    rounded = a - b
    taken = a - rounded
    return rounded, (a - (rounded + taken)) + (taken - b)


@inline
def _halves(value: float) -> tuple[float, float]:
    scaled = value * (2**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high
