"""Whether a piece of a fence covers a point, exactly."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wakeline.core.kernel import Flags, Floats, Indexes, Ints, Record, Records, inline, kernel
from wakeline.geo.orientation import orientation
from wakeline.geo.prefetch import AHEAD, prefetch, prefetch_ahead

OUTSIDE, INSIDE, BORDER = 0, 1, 2

# One polygon, line or point. Its box is cut into `side` by `side` cells, and into strips that
# run from west to east. What the hottest loop reads comes first.
PIECE = np.dtype(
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


class Store(NamedTuple):
    """All pieces, as kernels take them."""

    pieces: Records
    # Edge e runs from xy[e] to xy[e + 1]. A point is an edge of no length.
    xy: Floats
    # Four cells to a byte, each OUTSIDE, INSIDE or BORDER.
    cells: NDArray[np.uint8]
    # Strip s holds edges[strips[s] : strips[s + 1]].
    strips: Indexes
    edges: Indexes
    # By vertex, whether an edge starts at it.
    starts_edge: Flags
    # The boxes of each piece's tree of edges.
    nodes: Floats


# Beyond this many cells, looking at the edges themselves is as quick.
_MOST_CELLS_READ = 25


@kernel
def keep_covered(
    store: Store, x: Floats, y: Floats, row: Indexes, piece: Indexes, scratch: Ints
) -> int:
    """Turn candidates into sorted pairs of row and fence, in place, and return their number.

    It goes in short passes with few branches, so that waits for memory overlap.
    """
    cell, key, border = scratch[0], scratch[1], scratch[2]
    boxed = 0
    for n in range(len(row)):
        prefetch_ahead(store.pieces, piece, n)
        point, number = row[n], piece[n]
        in_box, at = _locate(store.pieces[number], x[point], y[point])
        row[boxed], piece[boxed], cell[boxed] = point, number, at
        key[boxed] = np.int64(point) << 32 | store.pieces[number]["fence"]
        boxed += in_box

    borders = 0
    for n in range(boxed):
        prefetch(store.cells, cell[min(n + 2 * AHEAD, boxed - 1)] >> 2)
        state = cell_state(store, cell[n])
        cell[n], border[borders] = state, n
        borders += state == BORDER
    _settle(store, x, y, row, piece, border[:borders], cell)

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
    store: Store, x: Floats, y: Floats, row: Indexes, piece: Indexes, border: Ints, state: Ints
) -> None:
    """Decide the candidates in border cells, whose state holds their strip meanwhile."""
    for n in border:
        state[n] = strip_at(store.pieces[piece[n]], y[row[n]])
    last = len(border) - 1
    for step, n in enumerate(border):
        # A strip leads to entries, and those to vertices: each is fetched a stage earlier.
        prefetch(store.strips, state[border[min(step + AHEAD, last)]])
        prefetch(store.edges, store.strips[state[border[min(step + AHEAD // 2, last)]]])
        soon = border[min(step + AHEAD // 4, last)]
        prefetch(store.pieces, piece[soon])
        for entry in range(store.strips[state[soon]], store.strips[state[soon] + 1]):
            prefetch(store.xy, store.edges[entry])
        covered = covers_by_edges(store, store.pieces[piece[n]], x[row[n]], y[row[n]])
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
def covers(store: Store, piece: Record, x: float, y: float) -> bool:
    """Whether a point is in a piece or on its border. The radius plays no part."""
    in_box, cell = _locate(piece, x, y)
    state = cell_state(store, cell) if in_box else OUTSIDE
    return covers_by_edges(store, piece, x, y) if state == BORDER else state == INSIDE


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
def is_clear(store: Store, piece: Record, x: float, y: float, run: float, rise: float) -> bool:
    """Whether the cells show that no edge is within that many degrees each way of a point."""
    across, up, side = piece["columns_a_degree"], piece["rows_a_degree"], piece["side"]
    if abs(x) + run > 180 or (2 * run * across + 1) * (2 * rise * up + 1) > _MOST_CELLS_READ:
        return False
    x, y = x - piece["west"], y - piece["south"]
    left, right = max(int((x - run) * across), 0), min(int((x + run) * across), side - 1)
    for row in range(max(int((y - rise) * up), 0), min(int((y + rise) * up), side - 1) + 1):
        for column in range(left, right + 1):
            if cell_state(store, piece["first_cell"] + row * side + column) == BORDER:
                return False
    return True


@inline
def cell_state(store: Store, cell: int) -> int:
    return int(store.cells[cell >> 2] >> 2 * (cell & 3) & 3)


@inline
def strip_at(piece: Record, y: float) -> int:
    """The strip that holds a latitude, or the nearest one."""
    strip = (y - piece["south"]) * piece["strips_a_degree"]
    return int(piece["first_strip"] + int(min(max(strip, 0.0), piece["strips"] - 1)))


@inline
def edge_ends(store: Store, edge: int) -> tuple[float, float, float, float]:
    return store.xy[edge, 0], store.xy[edge, 1], store.xy[edge + 1, 0], store.xy[edge + 1, 1]


@inline
def covers_by_edges(store: Store, piece: Record, x: float, y: float) -> bool:
    """Count the edges that a ray to the east crosses. All lie in the point's own strip."""
    strip = strip_at(piece, y)
    odd = False
    for entry in range(store.strips[strip], store.strips[strip + 1]):
        x0, y0, x1, y1 = edge_ends(store, store.edges[entry])
        straddles = (y0 > y) != (y1 > y)
        if ((x0 - x) * (x1 - x) <= 0) & ((y0 - y) * (y1 - y) <= 0):  # in the edge's own box
            side = orientation(x0, y0, x1, y1, x, y)
            if side == 0:
                return True
            odd ^= straddles & ((side > 0) == (y1 > y0))
        else:
            odd ^= straddles & (x0 > x)
    return bool(odd and piece["dimension"] == 2)
