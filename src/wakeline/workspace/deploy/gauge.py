"""What a process of workers uses, as the system says. That works while the process hangs."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_READ_EVERY_S = 0.45
_KEPT = 40
# Below this share of a core, it is not worth asking which threads had it.
_WORTH_A_LOOK = 0.15
# A process is starved if it gets less than that, while a thread waits this share of the time.
_KEPT_WAITING = 0.5


class Reading(NamedTuple):
    # By the monotonic clock.
    began: float
    ended: float
    # In cores: of the whole process; and of its threads, busiest first, each with its worker or 0.
    cpu: float
    threads: Sequence[tuple[float, int]]

    def share_of(self, worker: int) -> float:
        return sum(share for share, owner in self.threads if owner == worker)

    @property
    def runaway(self) -> int | None:
        """The worker with a thread that runs while the others only try for Python's lock."""
        (first, worker), (second, _) = [*self.threads, (0, 0), (0, 0)][:2]
        return worker if first > 3 * max(second, _WORTH_A_LOOK / 5) else None


class Gauge:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._process: psutil.Process | None = None
        self._read_at, self._cpu_s = time.monotonic(), 0.0
        self._threads_s: dict[int, float] = {}
        self._readings = deque[Reading](maxlen=_KEPT)
        # When `is_starved` last looked, and how long each thread had by then waited for a core.
        self._waited = self._read_at, dict[Path, float]()
        self.memory = 0

    def read(self, owners: Mapping[int, int]) -> bool:
        """`owners` has the worker of each thread. Returns whether there is a new reading."""
        if (elapsed := (now := time.monotonic()) - self._read_at) < _READ_EVERY_S:
            return False
        with suppress(psutil.Error):
            process = self._process = self._process or psutil.Process(self._pid)
            cpu_s, self.memory = sum(process.cpu_times()[:2]), process.memory_info().rss
            cpu, before, self._threads_s = (cpu_s - self._cpu_s) / elapsed, self._threads_s, {}
            # Some systems tell only their administrator.
            with suppress(psutil.AccessDenied):
                for each in process.threads() if cpu > _WORTH_A_LOOK else ():
                    self._threads_s[each.id] = each.user_time + each.system_time
            threads = [
                ((seconds - before[thread]) / elapsed, owners.get(thread, 0))
                for thread, seconds in self._threads_s.items()
                if thread in before and seconds > before[thread]
            ]
            self._readings.append(Reading(self._read_at, now, cpu, sorted(threads, reverse=True)))
            self._read_at, self._cpu_s = now, cpu_s
            return True
        return False

    def is_starved(self) -> bool:
        """Since the last call: whether it had work, but the machine no core. Only Linux says."""
        waited_s: dict[Path, float] = {}
        for thread in Path(f"/proc/{self._pid}/task").glob("*"):
            with suppress(OSError):
                waited_s[thread] = int((thread / "schedstat").read_text().split()[1]) / 1e9
        (asked_at, before), self._waited = self._waited, (now := time.monotonic(), waited_s)
        longest = max((each - before.get(t, each) for t, each in waited_s.items()), default=0)
        gets_little = bool(self._readings) and self._readings[-1].cpu < _WORTH_A_LOOK
        return gets_little and longest > _KEPT_WAITING * (now - asked_at)

    def lately(self, seconds: float) -> list[Reading]:
        """The readings that cover so long, or none if there are too few."""
        since = self._read_at - seconds
        if not self._readings or self._readings[0].began > since:
            return []
        return [each for each in self._readings if each.ended > since]

    def forget(self) -> None:
        self._readings.clear()
