"""Everything that one operator knows of its tracks, by slot."""

import numpy as np
import polars as pl

from wakeline.core.digest import digest_texts
from wakeline.core.kernel import Flags, Indexes, Ints, Records, frozen, kernel
from wakeline.core.operators import TrackOperator
from wakeline.core.pool import END
from wakeline.core.schema import Schema
from wakeline.core.spelling import composed
from wakeline.core.units import NEVER
from wakeline.engine.tracks.clock import ACTIVE, TRACK_CLOCK, UNUSED, Timing, wake_times
from wakeline.engine.tracks.history import History
from wakeline.engine.tracks.row_store import grown
from wakeline.engine.tracks.slots import Slots

# Sorting a row takes as long as passing over this many slots.
_SLOTS_SCANNED_A_ROW = 200
_NO_TRACKS = pl.Series(dtype=pl.String)


class TrackState:
    def __init__(
        self, name: str, operator: TrackOperator, schema: Schema, *, keeps_latest: bool
    ) -> None:
        self.name = name
        self.slots = Slots()
        self.clocks: Records = np.zeros(0, TRACK_CLOCK)
        self.due: Ints = np.zeros(0, np.int64)
        self.fence_due: Ints = np.zeros(0, np.int64)
        self._wake: Ints = np.zeros(0, np.int64)
        # No track needs a look before this.
        self._first_wake = NEVER
        self.changed: Flags = np.zeros(0, np.bool_)
        self.arrays = {key: np.zeros(0, kind) for key, kind in operator.arrays.items()}
        self.optional_arrays = operator.optional_arrays
        self.pool = operator.pool
        self.bytes_a_slot = sum(kind.itemsize for kind in (TRACK_CLOCK, *operator.arrays.values()))

        self.histories: dict[str, History] = {}
        if keeps_latest:
            self.histories["latest"] = History(schema.columns, 1, positioned=False, for_rows=False)
        if recall := operator.recall:
            kinds = {column: schema.columns[column] for column in recall.columns}
            self.histories["recall"] = History(
                kinds, recall.depth, positioned=recall.positioned, for_rows=recall.for_rows
            )

    def slots_of(self, tracks: pl.Series) -> Indexes:
        """Each row's slot, with room made for new tracks."""
        slots, new = self.slots.assign(tracks)
        # Only composed ids are kept, so any other is new, and known tracks need no look.
        if len(new) and not composed(names := tracks.gather(new)).equals(names):
            self.slots.release(slots[new])
            slots, new = self.slots.assign(composed(tracks))
        if len(self.clocks) < self.slots.capacity:
            self._resize(self.slots.capacity)
        if len(new):
            self.clocks["digest"][slots[new]] = digest_texts(f"{self.name}\n" + tracks.gather(new))
        return slots

    def where(self, flags: Flags) -> Indexes:
        return np.flatnonzero(flags).astype(np.int32)

    def in_fences(self) -> Flags:
        inside: Flags = self.pool.first != END if self.pool else np.zeros_like(self.changed)
        return inside

    def distinct(self, slots: Indexes) -> Indexes:
        if len(slots) * _SLOTS_SCANNED_A_ROW < len(self.clocks):
            return np.unique(slots)
        return self.where(_flagged(slots, len(self.clocks)))

    def set_wake(self, slots: Indexes, timing: Timing) -> None:
        self._wake[slots] = times = wake_times(
            self.clocks, self.due, self.fence_due, frozen(slots), timing
        )
        self._first_wake = int(times.min(initial=self._first_wake))

    def wake_soon(self, slots: Indexes) -> None:
        """Have the next `waking` work out when these tracks need a look."""
        self._wake[slots] = self._first_wake = -NEVER

    def waking(self, now: int, timing: Timing) -> Indexes:
        """The tracks that need a look, though they have no row."""
        if self._first_wake >= now:
            return np.zeros(0, np.int32)
        slots = self.where(self._wake < now)
        # There may have been an outage since they were set.
        self.set_wake(slots, timing)
        self._first_wake = int(self._wake.min(initial=NEVER))
        return slots[self._wake[slots] < now]

    def let_go(self, slots: Indexes) -> pl.Series:
        """Free what these tracks no longer need. Returns those that are gone altogether."""
        status = self.clocks["status"][slots]
        ended, gone = slots[status != ACTIVE], slots[status == UNUSED]
        if not len(ended):
            return _NO_TRACKS
        self.due[ended] = self.fence_due[ended] = NEVER
        for history in self.histories.values():
            history.forget(ended)
        names = self.slots.names_of(gone)
        if len(gone):
            self.slots.release(gone)
            self.changed[gone] = False
        return names

    def _resize(self, size: int) -> None:
        self.clocks = grown(self.clocks, size)
        self.due = grown(self.due, size, NEVER)
        self.fence_due = grown(self.fence_due, size, NEVER)
        self._wake = grown(self._wake, size, NEVER)
        self.changed = grown(self.changed, size)
        self.arrays = {key: grown(array, size) for key, array in self.arrays.items()}
        if self.pool:
            self.pool.first = grown(self.pool.first, size, END)
        for history in self.histories.values():
            history.resize(size)


@kernel
def _flagged(slots: Indexes, size: int) -> Flags:
    flags = np.zeros(size, np.bool_)
    for slot in slots:
        flags[slot] = True
    return flags
