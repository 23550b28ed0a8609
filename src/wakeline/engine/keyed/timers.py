"""When each track's timers are due, and so when it next needs a look though it has no row."""

import numpy as np

from wakeline.core.kernel import Indexes, Ints, frozen
from wakeline.core.units import NEVER
from wakeline.engine.keyed.arrays import grown
from wakeline.engine.keyed.clock import Clocks, Timing, wake_times
from wakeline.plugin.operators import TrackOperator


class Timers:
    """An array that the operator has no use for takes no memory: it is NEVER, and read-only."""

    def __init__(self, operator: TrackOperator) -> None:
        self._are_running = operator.has_timers
        # A timer may be left from before an edit.
        self._may_be_set = operator.has_timers or bool(operator.wants)
        # As in `TrackEvents`.
        self.due: Ints = np.zeros(0, np.int64)
        self.fence_due: Ints = np.zeros(0, np.int64)
        # When each track next needs a look, in processing time.
        self._wake: Ints = np.zeros(0, np.int64)
        # What a kernel gets in place of a read-only array.
        self._unread: Ints = np.zeros(0, np.int64)
        # No track needs a look before this.
        self.first_wake = NEVER

    def resize(self, size: int) -> None:
        never = np.broadcast_to(np.int64(NEVER), size)
        self.due = grown(self.due, size, NEVER) if self._may_be_set else never
        if self._are_running:
            self.fence_due = grown(self.fence_due, size, NEVER)
            self._wake = grown(self._wake, size, NEVER)
        else:
            self.fence_due, self._unread = never, grown(self._unread[:0], size)

    @property
    def for_events(self) -> tuple[Ints, Ints]:
        return (
            self.due if self._may_be_set else self._unread,
            self.fence_due if self._are_running else self._unread,
        )

    def set(self, slots: Indexes | slice, due: Ints | int, fence_due: Ints | int = NEVER) -> None:
        if self._may_be_set:
            self.due[slots] = due
        if self._are_running:
            self.fence_due[slots] = fence_due

    def set_wake(self, clocks: Clocks, slots: Indexes, timing: Timing) -> None:
        if self._are_running:
            times = wake_times(clocks, self.due, self.fence_due, frozen(slots), timing)
            self._wake[slots], self.first_wake = times, int(times.min(initial=self.first_wake))

    def wake_soon(self, slots: Indexes) -> None:
        """Have the next `waking` work out when these tracks need a look."""
        if self._are_running:
            self._wake[slots] = self.first_wake = -NEVER

    def waking(self, clocks: Clocks, now: int, timing: Timing) -> Indexes:
        """The tracks that need a look, though they have no row."""
        if self.first_wake >= now:
            return np.zeros(0, np.int32)
        slots = np.flatnonzero(self._wake < now).astype(np.int32)
        # There may have been an outage since they were set.
        self.set_wake(clocks, slots, timing)
        self.first_wake = int(self._wake.min(initial=NEVER))
        return slots[self._wake[slots] < now]
