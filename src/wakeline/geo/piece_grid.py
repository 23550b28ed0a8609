"""A grid of the boxes of pieces, with their radii, that outlasts a few edits."""

from collections.abc import Callable

import numpy as np

from wakeline.core.kernel import Floats, Indexes
from wakeline.geo.boxes import grown
from wakeline.geo.grid import BoxGrid
from wakeline.geo.pieces import Pieces

# A query, and a piece.
_Pairs = tuple[Indexes, Indexes]

# Entering a piece in a grid takes as long as this many queries lose by asking a second one.
_QUERIES_A_PIECE = 20
# Edits of more than this share of the pieces are not worth a second grid.
_MOST_EDITED = 1 / 16


class PieceGrid:
    """Pieces that were added later have a small grid of their own."""

    def __init__(self, pieces: Pieces, least_cell: float) -> None:
        self._pieces, self._least_cell = pieces, least_cell
        self._size, self._edits_at_first = len(pieces.boxes), pieces.edits
        self._grids, self._edits = [self._grid_from(0)], pieces.edits
        self._queries_since_edit = 0

    @property
    def is_worn(self) -> bool:
        """Whether a new one would pay."""
        edited = self._pieces.edits - self._edits_at_first
        lost = self._queries_since_edit / _QUERIES_A_PIECE
        return edited > self._size * _MOST_EDITED or lost > self._size

    def around(self, x: Floats, y: Floats) -> _Pairs:
        """By point: all pieces whose boxes hold it and some more, perhaps twice."""
        return self._ask(lambda grid: grid.around(x, y), len(x))

    def meeting(self, boxes: Floats) -> _Pairs:
        """By box, the pieces that it meets."""
        return self._ask(lambda grid: grid.meeting(boxes), len(boxes))

    def _ask(self, question: Callable[[BoxGrid], _Pairs], queries: int) -> _Pairs:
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
        boxes, source = grown(self._pieces.boxes[first:], self._pieces.radius[first:])
        is_plain = not first and len(boxes) == self._size
        return BoxGrid(boxes, self._least_cell), None if is_plain else source + first
