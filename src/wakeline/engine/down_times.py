"""When a feed could bring no rows. The engine may come to that time much later."""

from collections import deque
from collections.abc import Callable
from threading import Lock

from wakeline.core.clock import SMALL_STEP, wall_time
from wakeline.core.units import NEVER, SECOND

# With no look for this long, the process itself stood still, as on a suspended machine.
_STANDSTILL = 3 * SECOND


class DownTimes:
    def __init__(self, is_down: Callable[[], bool], clock: Callable[[], int] = wall_time) -> None:
        self._is_down, self._clock, self._lock = is_down, clock, Lock()
        self._looked = clock()
        # The state at the engine's time, and when it flipped since.
        self._was_down, self._flips = True, deque[int]()

    def carry_on(self) -> None:
        """Before the engine's first step: the feed is known to have been up since its last."""
        self._was_down, self._flips = False, deque()

    @property
    def up_until(self) -> int:
        """How far beyond the engine's time it is known to have been up, if at all."""
        with self._lock:
            return -NEVER if self._was_down else self._flips[0] if self._flips else self._looked

    def was_up_until(self, time: int) -> None:
        """Before the engine's first step: what an earlier run had found."""
        with self._lock:
            self._flips.appendleft(min([time, self._looked, *self._flips]))
            self._was_down = False

    def look(self) -> None:
        with self._lock:
            if (now := self._clock()) < self._looked - SMALL_STEP:
                # The clock has taken a step back, and what was noted is past.
                self._flips, self._looked = deque(min(flip, now) for flip in self._flips), now
            now = max(now, self._looked)
            if now - self._looked > _STANDSTILL:
                self._note(True, self._looked)
            self._note(self._is_down(), now)
            self._looked = now

    def after(self, time: int) -> tuple[bool, int | None]:
        """Whether it was down just after `time`, and when that changed. Forgets what is earlier."""
        self.look()
        with self._lock:
            while self._flips and self._flips[0] <= time:
                self._flips.popleft()
                self._was_down = not self._was_down
            return self._was_down, self._flips[0] if self._flips else None

    def _note(self, is_down: bool, time: int) -> None:
        if is_down != (self._was_down != len(self._flips) % 2):
            self._flips.append(time)
