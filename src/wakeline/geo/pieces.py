"""The polygons, lines and points that fences consist of, each with its cells and strips."""

from copy import copy
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from wakeline.core.kernel import Flags, Floats, Indexes, Record, Records, inline, kernel
from wakeline.geo.cover import (
    BORDER,
    INSIDE,
    OUTSIDE,
    PIECE,
    Store,
    cell_state,
    covers_by_edges,
    edge_ends,
    strip_at,
)
from wakeline.geo.edge_tree import fill_tree, node_counts
from wakeline.geo.paths import Paths, offsets

_CELLS_A_VERTEX = 20
_LEAST_SIDE, _MOST_SIDE = 16, 1024
# Degrees around each box, so that even a point's box has cells far wider than rounding errors.
_PADDING = 1e-8
# An edge that comes within this fraction of a cell makes it a border cell.
_MARGIN = 1e-6


class Pieces:
    """Grows at its end. What is dropped keeps its room."""

    def __init__(self) -> None:
        self.store = Store(
            np.zeros(0, PIECE),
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
        self._used = (0,) * len(self.store)  # of each array of the store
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
        other.store = self.store._replace(pieces=self.store.pieces[: len(self.fence)].copy())
        other.store.pieces["fence"] = other.fence
        # Only one of the two may grow into the spare room.
        self.store = Store(*map(_without_room, self.store, self._used))
        return other

    def drop(self, fences: Flags) -> None:
        """Drop the pieces of the fences that are flagged."""
        gone = np.flatnonzero(fences.take(self.fence))
        gone = gone[~np.isnan(self.boxes[gone, 0])]
        self.boxes[gone] = np.nan
        self.edits += len(gone)
        self._dropped_vertices += int(self.store.pieces["vertices"][gone].sum())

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
        node = first_node + offsets(node_counts(vertices))

        # For strips and their edges, these are the most that `_fill_strips` can need.
        count = len(vertices)
        ends = (first_piece + count, int(vertex[-1]), int(cell[-1]) // 4)
        most = (first_strip + len(paths.xy) // 2 + 2 * count, first_entry + 3 * len(paths.xy))
        last = (int(vertex[-1]), int(node[-1]))
        self.store = Store(*map(_with_room, self.store, self._used, ends + most + last))
        self.store.starts_edge[first_vertex : vertex[-1]] = paths.starts_edge
        self.store.xy[first_vertex : vertex[-1]] = paths.xy
        added = self.store.pieces[first_piece : first_piece + count]
        added["fence"], added["radius"] = fences[paths.owner], radius[paths.owner]
        added["first_vertex"], added["vertices"] = vertex[:-1], vertices
        added["first_cell"], added["side"] = cell[:-1], side
        added["dimension"], added["first_node"] = paths.dimension, node[:-1]
        self._used = ends + _lay_out(self.store, added, first_strip, first_entry) + last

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
def _lay_out(store: Store, added: Records, strip: int, entry: int) -> tuple[int, int]:
    """Give new pieces their boxes, trees, strips and cells. Returns the strips and entries used."""
    for piece in added:
        is_edge = store.starts_edge[piece["first_vertex"] :][: piece["vertices"]]
        _measure(store, piece, is_edge)
        fill_tree(store, piece)
        piece["first_strip"] = strip
        entry = _fill_strips(store, piece, is_edge, entry)
        strip += piece["strips"] + 1
        for n in range(len(is_edge)):
            if is_edge[n]:
                _mark_border(store, piece, piece["first_vertex"] + n)
        if piece["dimension"] == 2:
            _mark_inside(store, piece)
    return strip, entry


@inline
def _measure(store: Store, piece: Record, is_edge: Flags) -> None:
    west = south = np.inf
    east = north = -np.inf
    climb = 0.0
    for n in range(len(is_edge)):
        vertex = piece["first_vertex"] + n
        x, y = store.xy[vertex, 0], store.xy[vertex, 1]
        west, south, east, north = min(west, x), min(south, y), max(east, x), max(north, y)
        if is_edge[n]:
            climb += abs(store.xy[vertex + 1, 1] - y)
    piece["west"], piece["south"] = west - _PADDING, south - _PADDING
    piece["east"], piece["north"] = east + _PADDING, north + _PADDING
    height = piece["north"] - piece["south"]
    piece["columns_a_degree"] = piece["side"] / (piece["east"] - piece["west"])
    piece["rows_a_degree"] = piece["side"] / height
    # As many strips as leave the average edge in two of them.
    piece["strips"] = max(1, int(len(is_edge) / max(2.0, climb / height)))
    piece["strips_a_degree"] = piece["strips"] / height


@inline
def _fill_strips(store: Store, piece: Record, is_edge: Flags, entry: int) -> int:
    """A counting sort: count each strip's edges, then fill it from its end."""
    for filling in range(2):
        for n in range(len(is_edge)):
            if is_edge[n]:
                edge = piece["first_vertex"] + n
                _, y0, _, y1 = edge_ends(store, edge)
                for strip in range(strip_at(piece, min(y0, y1)), strip_at(piece, max(y0, y1)) + 1):
                    store.strips[strip] += 1 - 2 * filling
                    if filling:
                        store.edges[store.strips[strip]] = edge
        if not filling:
            for strip in range(piece["first_strip"], piece["first_strip"] + piece["strips"] + 1):
                entry += store.strips[strip]
                store.strips[strip] = entry
    return entry


@inline
def _mark_border(store: Store, piece: Record, edge: int) -> None:
    x0, y0, x1, y1 = edge_ends(store, edge)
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
            _mark(store, piece["first_cell"] + row * piece["side"] + column, BORDER)


@inline
def _mark_inside(store: Store, piece: Record) -> None:
    """A cell that no edge touches is as any such neighbour is. Failing one, its centre decides."""
    side = piece["side"]
    for row in range(side):
        state = BORDER
        for column in range(side):
            cell = piece["first_cell"] + row * side + column
            if cell_state(store, cell) == BORDER:
                state = BORDER
                continue
            if state == BORDER and row > 0:
                state = cell_state(store, cell - side)
            if state == BORDER:
                x = piece["west"] + (column + 0.5) / piece["columns_a_degree"]
                y = piece["south"] + (row + 0.5) / piece["rows_a_degree"]
                state = INSIDE if covers_by_edges(store, piece, x, y) else OUTSIDE
            _mark(store, cell, state)


@inline
def _mark(store: Store, cell: int, state: int) -> None:
    store.cells[cell >> 2] |= state << 2 * (cell & 3)
