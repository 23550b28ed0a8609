"""Rows that a step looks at, and that arrive one by one."""

import logging

import numpy as np
import polars as pl

from wakeline.core.frames import rows_at
from wakeline.core.pairing import hashed, previous_alike
from wakeline.core.schema import conform
from wakeline.core.spelling import composed
from wakeline.geo.index import FenceIndex
from wakeline.geo.moving_points import Positions, near_in_turn
from wakeline.geo.shapes import Shapes
from wakeline.plugin import (
    ID,
    NEVER,
    RADIUS,
    SHAPE,
    STAMPS,
    TIME,
    TRACK,
    Broadcast,
    Indexes,
    Ints,
    Referenced,
    Schema,
    X,
    Y,
    floats,
    ints,
)
from wakeline.plugin.operators import ARRIVED, AS_OF, CHANGE_COLUMNS, GONE, RANK
from wakeline.tools.shared.reference.fixed import ReferenceRows, indexed, places_of

log = logging.getLogger(__name__)


# Rows that are gone keep their numbers until they are this many, and the majority.
_FEWEST_SWEPT = 64
# Gathering copies every shape, so a few changes are put between slices instead.
_MOST_SLICED = 32
# Of points that need no index: the changes in a turn, and the pairs that it should stay below.
_FEWEST_POINTS, _MOST_POINTS, _POINTS_AN_ID, _MOST_PAIRS = 4_096, 131_072, 32, 1_000_000


class ChangingRows(ReferenceRows):
    """Broadcast state: rows that arrive one by one.

    The settled rows are in order of rank. Previewed changes follow them.
    """

    def __init__(self, referenced: Referenced) -> None:
        super().__init__(referenced)
        self.rows = conform(self.rows, {**self.rows.schema, **CHANGE_COLUMNS})
        self._window = referenced.window
        self._are_tracks = ID not in self.schema.columns
        self._settled = 0
        self._needs_inside = False
        self._has_index = self.schema.has("position")
        # Only where points are searched with no index.
        self._changes_a_turn: int | None = None
        # By row, from how many changes on it counts and from how many on it does not.
        self._lives: tuple[Ints, Ints] | None = None
        self.index = FenceIndex(Shapes(np.empty(0), np.empty(0)))

    def broadcast(self, label: str, *, needs_position: bool = True) -> Broadcast:
        return Broadcast(
            f"{label} with {self.name}",
            self.name,
            self,
            self._are_tracks,
            self._window,
            needs_position,
            changes_a_turn=lambda: self._changes_a_turn or 0,
        )

    def ask_only_near(self, own: Schema) -> None:
        if {SHAPE, RADIUS}.isdisjoint({*own.columns, *self.schema.columns}):
            self._has_index, self._changes_a_turn = False, _FEWEST_POINTS

    def near(self, rows: pl.DataFrame, metres: float) -> tuple[Indexes, Indexes]:
        if not self._changes_a_turn:
            return super().near(rows, metres)
        others, turns = self.rows, np.zeros(rows.height, np.int64)
        born, dies = self._lives or self._lives_after(np.zeros(0, np.int64))
        owners = np.zeros(rows.height, np.uint64), np.ones(others.height, np.uint64)
        if self._is_own and TRACK in rows and TRACK in others:
            owners = hashed(rows[TRACK]), hashed(others[TRACK])
        turns = ints(rows[AS_OF]) if self._lives else turns
        ids = self._settled or others.height
        pairs = near_in_turn(
            Positions(floats(rows[X]), floats(rows[Y]), turns, owners[0]),
            Positions(floats(others[X]), floats(others[Y]), born, owners[1]),
            dies,
            max(ids, others.height // _POINTS_AN_ID),
            metres,
        )
        if previewed := others.height - self._settled:
            fitting = previewed * _MOST_PAIRS // (len(pairs[0]) + 1)
            most = min(max(_POINTS_AN_ID * ids, _FEWEST_POINTS), _MOST_POINTS)
            self._changes_a_turn = max(min(fitting, 4 * self._changes_a_turn, most), 1)
        return pairs

    @property
    def current(self) -> pl.DataFrame:
        return self.rows.head(self._settled).filter(~pl.col(GONE))

    def known(self) -> None:
        """The engine saves these rows anyway."""

    def check_inside(self) -> None:
        self._needs_inside = True
        if not self.schema.columns.keys() & {SHAPE, RADIUS}:
            raise self._no_inside("are points")

    def preview(self, changes: pl.DataFrame, turns: Ints | None = None) -> None:
        """`turns` says as which change each counts, if not each as one of its own."""
        self._put(np.arange(self._settled, self._settled + changes.height), changes)
        self.rows = pl.concat([self.rows, changes])
        self._lives = self._lives_after(np.arange(changes.height) if turns is None else turns)
        self.version += 1

    def _lives_after(self, turns: Ints) -> tuple[Ints, Ints]:
        """Given those of the previewed changes."""
        born = np.concatenate([np.zeros(self._settled, np.int64), turns + 1])
        # The last is for the changes that replace nothing.
        dies = np.full(len(born) + 1, NEVER)
        if len(turns):
            dies[previous_alike(self.rows[RANK])] = born
        return born, np.where(self.rows[GONE].to_numpy(), 0, dies[:-1])

    def apply(self, changes: pl.DataFrame) -> bool:
        if self._lives and self._has_index:
            self.index.remove(np.arange(self._settled, self.rows.height))
        self.rows, self._lives = self.rows.head(self._settled), None
        self._sweep()
        self.version += 1
        if changes.is_empty():
            return False

        # A new rank is higher than all before it, so it takes the next number.
        is_last = np.ones(changes.height + 1, np.bool_)
        is_last[previous_alike(changes[RANK])] = False
        last = np.flatnonzero(is_last[:-1])
        changes = rows_at(changes, last[np.argsort(ints(changes[RANK])[last])])
        numbers = np.searchsorted(ints(self.rows[RANK]), ints(changes[RANK]))
        added = int((numbers == self._settled).sum())
        numbers[len(numbers) - added :] += np.arange(added)
        compared = [name for name in changes.columns if name not in (*STAMPS, ARRIVED)]
        differs = bool(added) or not self.rows[numbers][compared].equals(changes[compared])

        # An index that leaves out points and lines serves only a step that wants that.
        kept = f"index of changes {self._needs_inside}"
        if not self._settled and self._has_index:
            self.index = indexed(changes, self._kept.get(kept))
            self._leave_out_flat()
        elif differs:
            self._put(numbers, changes)
        self.rows = _spliced(self.rows, numbers, changes)
        self._settled = self.rows.height
        if self._has_index:
            self._kept[kept] = self.rows, self.index
        return differs

    def eligible(self, rows: pl.DataFrame, row: Indexes, other: Indexes) -> Ints | slice:
        kept = ~self.rows[GONE].to_numpy()[other]
        if self._lives:
            as_of = ints(rows[AS_OF])[row]
            kept &= (self._lives[0][other] <= as_of) & (as_of < self._lives[1][other])
        if self._are_tracks and self._window and TIME in rows and not self.on_renumber:
            # A backlog arrives all at once, so the clock alone would keep old positions too long.
            kept &= ints(rows[TIME])[row] <= ints(self.rows[TIME])[other] + self._window
        pairs: Ints = np.flatnonzero(kept)
        if self._is_own and TRACK in rows and TRACK in self.rows:
            own, theirs = rows[TRACK].gather(row[pairs]), self.rows[TRACK].gather(other[pairs])
            pairs = pairs[composed(own).ne_missing(composed(theirs)).to_numpy()]
        if self._lives:
            pairs = pairs[np.lexsort((ints(self.rows[RANK])[other[pairs]], row[pairs]))]
        return pairs

    def _put(self, numbers: Ints, changes: pl.DataFrame) -> None:
        if not self._has_index:
            return
        self.index.put(numbers, Shapes.of(places_of(changes)))
        self._leave_out_flat()

    def _leave_out_flat(self) -> None:
        """Such a row cannot stop a running analytic, and must not be entered by its very border."""
        if self._needs_inside and len(flat := self.index.without_inside()):
            self.index.remove(flat)
            log.warning("'%s' has sent points or lines, which have no inside.", self.name)

    def _add(self, vanished: pl.DataFrame) -> None:
        """Fences that a step had before it was edited to look at this feed."""
        below = np.arange(-vanished.height, 0)
        ghosts = vanished.with_columns(pl.Series(RANK, below), pl.lit(True).alias(GONE))
        self._start_over(pl.concat([conform(ghosts, self.rows.schema), self.rows]))

    def _sweep(self) -> None:
        gone = self.rows[GONE].to_numpy()
        if gone.sum() >= max(_FEWEST_SWEPT, len(gone) / 2):
            self._start_over(self.current)
            if self.on_renumber:
                self.on_renumber((np.cumsum(~gone) - 1).astype(np.int32))

    def _start_over(self, rows: pl.DataFrame) -> None:
        self.rows, self._settled = rows, rows.height
        self.version += 1
        if self._has_index:
            self.index = indexed(rows.clear(), None)
            self._put(np.arange(rows.height), rows)


def _spliced(rows: pl.DataFrame, numbers: Ints, changes: pl.DataFrame) -> pl.DataFrame:
    """With the changes at these rising numbers, of which the last may add rows."""
    if len(numbers) > _MOST_SLICED:
        source = np.arange(max(rows.height, numbers[-1] + 1))
        source[numbers] = rows.height + np.arange(len(numbers))
        return rows_at(pl.concat([rows, changes], rechunk=True), source)
    parts, start = [], 0
    for change, number in enumerate(numbers.tolist()):
        parts += [rows.slice(start, number - start), changes.slice(change, 1)]
        start = number + 1
    return pl.concat([*parts, rows.slice(start)], rechunk=True)
