"""Rows a second, from totals that only rise."""

import time
from collections import deque

_WINDOW_S = 5.0


class Rate:
    def __init__(self) -> None:
        self._totals = deque[tuple[float, int]]()

    def note(self, total: int) -> None:
        """About once a second."""
        now = time.monotonic()
        self._totals.append((now, total))
        while len(self._totals) > 2 and self._totals[1][0] <= now - _WINDOW_S:
            self._totals.popleft()

    @property
    def a_second(self) -> float:
        if len(self._totals) < 2:
            return 0
        (began, first), (ended, last) = self._totals[0], self._totals[-1]
        return round(max(last - first, 0) / max(ended - began, 1), 1)
