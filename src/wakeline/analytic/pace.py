"""How the live analytics of one process share its interpreter.

Threads that compute at once hand Python's lock round at each call to a library, which costs several
times what the work does. So they take turns. And a step costs much the same for one row as for a
hundred, so where many have a trickle of rows, each lets some gather.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Lock, get_ident

# Then the next goes ahead too, so one that waits or hangs holds up nobody. Each that is still at
# work makes later turns longer. Or else, when all have a long step, all would take it at once.
_TURN_S, _LONGER_FOR_EACH, _LONGEST_TURN_S = 0.04, 5, 1.0
# So many may each take a whole slice for corrections. More share that time.
_WHOLE_SLICES = 4
_UNPACED, _REST_FOR_EACH_S, _LONGEST_REST_S = 2, 0.02, 0.5
_LATELY_S = 1.5


class _Turn:
    def __init__(self) -> None:
        self.has_begun, self.has_ended, self.lapses_at = Event(), Event(), 0.0


class Pace:
    def __init__(self) -> None:
        self._lock = Lock()
        self._last: _Turn | None = None
        self._asked, self._at_work = set[_Turn](), set[_Turn]()
        # By thread, when its analytic last had rows.
        self._worked: dict[int, float] = {}

    @contextmanager
    def turn(self) -> Iterator[float]:
        """In the order of asking. Gives its share of the usual time for work that can wait."""
        own = _Turn()
        with self._lock:
            before, self._last = self._last, own
        self._asked.add(own)
        if before and not before.has_ended.is_set():
            before.has_begun.wait()
            before.has_ended.wait(before.lapses_at - time.monotonic())
        lasts_s = min(_TURN_S * _LONGER_FOR_EACH ** len(self._at_work), _LONGEST_TURN_S)
        own.lapses_at = time.monotonic() + lasts_s
        self._at_work.add(own)
        own.has_begun.set()
        try:
            yield min(_WHOLE_SLICES / len(self._asked), 1)
        finally:
            self._asked.remove(own)
            self._at_work.remove(own)
            own.has_ended.set()

    def rest_s(self) -> float:
        """For an analytic that has just had rows."""
        now = time.monotonic()
        with self._lock:
            lately = {thread: at for thread, at in self._worked.items() if now - at < _LATELY_S}
            self._worked = lately | {get_ident(): now}
            others = max(len(self._worked) - _UNPACED, 0)
        return min(others * _REST_FOR_EACH_S, _LONGEST_REST_S)
