"""Reference rows that arrive one by one, of which the latest for each id counts."""

import logging
from collections.abc import Callable

import numpy as np
import polars as pl

from wakeline.core.board import ARRIVED, AS_OF, CHANGE_COLUMNS, GONE, RANK, Following
from wakeline.core.columns import ID, POSITION, RADIUS, SHAPE, STAMPS, TIME, TRACK
from wakeline.core.errors import ConfigError
from wakeline.core.frames import rows_at
from wakeline.core.kernel import Indexes, Ints, ints
from wakeline.core.schema import conform
from wakeline.core.spelling import composed
from wakeline.core.tool import Referenced
from wakeline.core.units import NEVER
from wakeline.geo.index import FenceIndex
from wakeline.geo.shapes import Shapes
from wakeline.tools.parts.reference_rows import ReferenceRows

log = logging.getLogger(__name__)

# Rows that are gone keep their numbers until they are this many, and the majority.
_FEWEST_SWEPT = 64
# Gathering copies every shape, so a few changes are put between slices instead.
_MOST_SLICED = 32


def reference_rows(referenced: Referenced, window: int | None) -> ReferenceRows:
    if referenced.changes:
        return ChangingRows(referenced, window)
    if window:
        message = f"The rows of '{referenced.name}' do not arrive over time, so none can grow old."
        raise ConfigError(message, "with_window", hint="Leave `with_window` out.")
    return ReferenceRows(referenced)


class ChangingRows(ReferenceRows):
    """The settled rows are in order of rank. Previewed changes follow them."""

    def __init__(self, referenced: Referenced, window: int | None) -> None:
        super().__init__(referenced)
        self.rows = conform(self.rows, {**self.rows.schema, **CHANGE_COLUMNS})
        self._window, self._is_own = window, referenced.is_own
        self._are_tracks = ID not in self.schema.columns
        self._settled = 0
        self._needs_inside = False
        # By row, from how many changes on it counts and from how many on it does not.
        self._lives: tuple[Ints, Ints] | None = None
        self.on_renumber: Callable[[Indexes], None] | None = None

    def following(self, label: str, *, needs_position: bool = True) -> Following:
        return Following(
            f"{label} with {self.name}",
            self.name,
            self,
            self._are_tracks,
            self._window,
            needs_position,
        )

    @property
    def current(self) -> pl.DataFrame:
        return self.rows.head(self._settled).filter(~pl.col(GONE))

    def known(self) -> None:
        """The engine saves these rows anyway."""

    def check_inside(self) -> None:
        self._needs_inside = True
        if not self.schema.columns.keys() & {SHAPE, RADIUS}:
            raise self.no_inside("are points")

    def preview(self, changes: pl.DataFrame) -> None:
        self._put(np.arange(self._settled, self._settled + changes.height), changes)
        self.rows = pl.concat([self.rows, changes])
        born = np.maximum(np.arange(self.rows.height) - self._settled + 1, 0)
        dies, ranks = np.full(len(born), NEVER), ints(self.rows[RANK])
        by_rank = np.argsort(ranks, kind="stable")
        is_replaced = np.diff(ranks[by_rank]) == 0
        dies[by_rank[:-1][is_replaced]] = born[by_rank[1:][is_replaced]]
        self._lives = born, np.where(self.rows[GONE].to_numpy(), 0, dies)
        self.version += 1

    def apply(self, changes: pl.DataFrame) -> bool:
        if self._lives and self.schema.has("position"):
            self.index.remove(np.arange(self._settled, self.rows.height))
        self.rows, self._lives = self.rows.head(self._settled), None
        self._sweep()

        # A new rank is higher than all before it, so it takes the next number.
        _, from_end = np.unique(ints(changes[RANK])[::-1], return_index=True)
        changes = rows_at(changes, changes.height - 1 - from_end)
        numbers = np.searchsorted(ints(self.rows[RANK]), ints(changes[RANK]))
        added = int((numbers == self._settled).sum())
        numbers[len(numbers) - added :] += np.arange(added)
        compared = [name for name in changes.columns if name not in (*STAMPS, ARRIVED)]
        differs = bool(added) or not self.rows[numbers][compared].equals(changes[compared])

        if differs:
            self._put(numbers, changes)
        self.rows = _spliced(self.rows, numbers, changes)
        self._settled = self.rows.height
        self.version += 1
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
        if not self.schema.has("position"):
            return
        self.index.put(numbers, _shapes(changes))
        # Such a row cannot stop a running analytic, and must not be entered by its very border.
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
        if self.schema.has("position"):
            self.index = FenceIndex(_shapes(rows.clear()))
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


def _shapes(changes: pl.DataFrame) -> Shapes:
    if not changes[GONE].any():
        return Shapes.of(changes)
    position = [name for name in POSITION if name in changes]
    return Shapes.of(
        changes.select(pl.when(~pl.col(GONE)).then(name).alias(name) for name in position)
    )
