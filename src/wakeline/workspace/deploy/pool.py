"""Decides which workers share a process, and parts them when one is a danger to the others.

A process costs far more memory and time than a small analytic does, so live analytics share. Batch
runs, checks of batch versions, and analytics that run code of others never do.

| Trouble                                   | The process             | Is kept apart from then on |
|-------------------------------------------|-------------------------|----------------------------|
| One is busy, or hangs in a step           | is left to that one     | that one                   |
| One does not end, or leaves a thread      | is left, and killed     |                            |
| It grows large, or all keep it busy       | is left by all          | each part of them          |
| It stands still, or several wait in steps | is killed               | the culprit, or each part  |
| It crashes, or is killed from outside     | is gone                 | the culprit, or each part  |

- To leave is to be replaced as in an edit, so rows wait only while the state is handed over.
- Where the culprit is not known, the suspects are split. If it does it again, its part is split
  again, until it is alone. Only then does it count as having failed.
- Work alone is no trouble, since a step takes more rows the longer they have gathered. Until rows
  wait, only one that stays busy is given a process.
- A process that is slow because the machine has no core for it is blamed for nothing.
- Those that are kept apart return once they have been calm for a time, which doubles each time.

Not thread-safe.
"""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Set

from wakeline.core.clock import wall_time
from wakeline.feeds.host import FeedHost
from wakeline.workspace.deploy.gauge import Gauge
from wakeline.workspace.deploy.version import Version
from wakeline.workspace.deploy.worker import Worker, WorkerProcess
from wakeline.workspace.worker.messages import Assignment, Pulse

log = logging.getLogger(__name__)

# More would take too long to start again.
MOST_IN_A_PROCESS = 32
MOST_MEMORY = 1_500_000_000
CALM_S = 600.0
_PARTS = 3
# In cores: one analytic that slows the others, a process that can do no more, and one at rest.
_BUSY, _FULL, _CALM = 0.35, 0.9, 0.1
# For so long must one be busy while rows wait, or its step last; and one be busy while none do.
_LASTING_S, _STEADY_S = 3.0, 15.0
# Rows that take longer count as waiting.
_PROMPT_S = 1.0
# Several steps that wait may well wait for the disk.
_BLOCKED_S = 5.0
# A process that says nothing is held by one thread, if it works; and else may just get no turn.
_HELD_S, _SILENT_S = 1.5, 5.0
# Loading kernels that are compiled already takes fewer.
_PULSES_OF_COMPILING = 10
# An empty one is kept for the next start or retry.
_KEPT_WARM_S = 60.0
# With no look for this long, the server itself stood still.
_STANDSTILL_S = 3.0


class Pool:
    def __init__(self, feeds: FeedHost, changed: Callable[[], None]) -> None:
        self._feeds, self._changed = feeds, changed
        self._watches: dict[WorkerProcess, _Watch] = {}
        # By analytic that is kept apart, those that it is kept with, itself included.
        self._groups: dict[str, Set[str]] = {}
        self._returns = Counter[str]()
        self._feeds_up_since: dict[str, int] = {}
        self._tended_at = time.monotonic()

    def start(self, version: Version, job: Assignment) -> Worker:
        self._bury()
        process = self._process_for(job.draft.file.path.stem, version.may_share and not job.run)
        worker = Worker(version, job, process, self._feeds_up_since, self._changed)
        process.take(worker)
        return worker

    def retire(self) -> None:
        """Workers that start from now on get new processes."""
        for process in self._watches:
            process.is_retired = True

    def close(self) -> None:
        """Once every worker has ended."""
        for process in self._watches:
            process.kill()
        for process in self._watches:
            process.join()

    def tend(self) -> None:
        before, self._tended_at = self._tended_at, time.monotonic()
        stood_still = self._tended_at - before > _STANDSTILL_S
        self._note_feeds(stood_still)
        self._bury()
        for process, watch in self._watches.items():
            if stood_still:
                watch.excuse()
            if process.is_shared:
                self._clear_out(process, watch)
            if (process.is_shared or process.analytics & self._groups.keys()) and watch.look():
                self._judge(process, watch)

    def _process_for(self, name: str, may_share: bool) -> WorkerProcess:
        group = self._groups.get(name)
        is_shared = may_share and group != {name}
        with_room = [
            each
            for each in self._watches
            if is_shared and not each.is_retired and each.group == group
            if len(each.analytics - {name}) < MOST_IN_A_PROCESS
        ]
        if with_room:
            return min(with_room, key=lambda each: len(each.analytics - {name}))
        process = WorkerProcess(self._feeds, is_shared=is_shared, group=group)
        self._watches[process] = _Watch(process)
        return process

    def _note_feeds(self, stood_still: bool) -> None:
        up = {key for key, feed in self._feeds.hosted.items() if not (feed.is_down or stood_still)}
        for key in self._feeds_up_since.keys() - up:
            del self._feeds_up_since[key]
        for key in up - self._feeds_up_since.keys():
            self._feeds_up_since[key] = wall_time()

    def _bury(self) -> None:
        for process in [each for each in self._watches if each.is_gone]:
            del self._watches[process]
            if process.mishap:
                self._part(process.suspects, process.mishap.message)

    def _clear_out(self, process: WorkerProcess, watch: "_Watch") -> None:
        """End a shared process that is of no more use, or that only its end can free."""
        workers = process.workers
        if not workers:
            is_stale = time.monotonic() - process.used_at > _KEPT_WARM_S
            if process.is_retired or process.group or is_stale or watch.is_large:
                process.kill()
        elif lingering := [each for each in workers if each.lingers]:
            _leave(process, but=lingering)
            if all(each.is_spent for each in workers):
                process.kill()

    def _judge(self, process: WorkerProcess, watch: "_Watch") -> None:
        names = process.analytics
        if len(names) > 1 and (held := watch.holders()):
            self._part({each.name for each in held}, "Its process stood still.")
            process.kill()
        elif any(each.must_move for each in process.workers):
            return
        elif len(names) > 1 and (culprit := watch.culprit()):
            self._part({culprit.name}, "It is busy, or hangs.")
            _leave(process, but=[each for each in process.workers if each.name == culprit.name])
        elif watch.memory > MOST_MEMORY:
            process.is_retired = True
            if len(names) > 1:
                self._part(names, f"Its process has grown to {watch.memory / 1e6:,.0f} MB.")
                _leave(process)
        elif len(names) > 1 and watch.is_full and len(self._watches) < (os.cpu_count() or 1):
            self._part(names, "Its process is busy, and there are cores to spare.", parts=2)
            _leave(process)
        elif names and all(self._may_return(name, watch.calm_s) for name in names):
            self._returns.update(names)
            self._groups = {n: group for n, group in self._groups.items() if n not in names}
            _leave(process)

    def _may_return(self, name: str, calm_s: float) -> bool:
        return name in self._groups and calm_s > CALM_S * 2.0 ** self._returns[name]

    def _part(self, suspects: Set[str], cause: str, parts: int = _PARTS) -> None:
        names = sorted(suspects)
        for number, name in enumerate(names):
            self._groups[name] = frozenset(names[number % parts :: parts])
        company = "a process of its own" if len(names) <= parts else "a process with fewer others"
        for name in names:
            log.warning("[%s] %s It gets %s.", name, cause, company)


def _leave(process: WorkerProcess, but: Collection[Worker] = ()) -> None:
    process.is_retired = True
    for worker in process.workers:
        worker.must_move |= not (worker in but or worker.was_stopped)


class _Watch:
    """Reads the signs of trouble in one process."""

    def __init__(self, process: WorkerProcess) -> None:
        self._process, self._gauge = process, Gauge(process.pid)
        self._excused_at = self._calm_since = self._prompt_at = time.monotonic()
        self._calm_memory = 0
        self._pulse: Pulse | None = None
        # How many pulses in a row have said so.
        self._compiling = 0

    @property
    def memory(self) -> int:
        return self._gauge.memory

    @property
    def is_large(self) -> bool:
        return self.memory > MOST_MEMORY / 2

    @property
    def is_full(self) -> bool:
        """Of workers that have started, since starting is much work for any."""
        readings, workers = self._gauge.lately(3 * _LASTING_S), self._process.workers
        is_full = bool(readings) and all(each.cpu > _FULL for each in readings)
        return is_full and self._rows_wait and all(each.age_s > _STEADY_S for each in workers)

    @property
    def calm_s(self) -> float:
        return time.monotonic() - self._calm_since

    def look(self) -> bool:
        """Returns whether there is anything new to judge by."""
        if not ((pulse := self._process.pulse) and self._gauge.read(pulse.threads)):
            return False
        # On a new machine, whoever first needs a kernel compiles it, and the others wait.
        if pulse is not self._pulse:
            self._note_compiling(pulse.is_compiling)
        self._pulse, workers = pulse, self._process.workers
        # More processes would only starve the machine further.
        is_slow = max([self._silent_s, *map(self._step_s, workers)]) > _HELD_S
        if is_slow and self._gauge.is_starved():
            self.excuse()
        if all(max(self._step_s(each), each.vitals.waited_s) < _PROMPT_S for each in workers):
            self._prompt_at = time.monotonic()
        readings = self._gauge.lately(_LASTING_S)
        is_busy = not readings or min(each.cpu for each in readings) > _CALM * len(workers)
        hangs = any(each.idle_s > _LASTING_S for each in workers)
        if is_busy or hangs or self.is_large or self.memory > 1.1 * self._calm_memory:
            self._calm_since, self._calm_memory = time.monotonic(), self.memory
        return True

    def excuse(self) -> None:
        """What it has done until now is held against nobody."""
        self._excused_at = time.monotonic()
        self._gauge.forget()

    def holders(self) -> list[Worker]:
        """If its workers cannot even leave, those of which one holds the others up."""
        workers, silent_s = self._process.workers, self._silent_s
        readings = self._gauge.lately(silent_s) if silent_s > _HELD_S else []
        worked_s = sum(each.cpu * (each.ended - each.began) for each in readings[1:])
        if silent_s > _SILENT_S or worked_s > _HELD_S / 2:
            number = readings[-1].runaway if readings else None
            return [each for each in workers if each.number == number] or workers
        blocked = [each for each in workers if self._step_s(each) > _BLOCKED_S]
        readings = self._gauge.lately(_LASTING_S)
        idle = [w for w in blocked if all(r.share_of(w.number) < _CALM / 4 for r in readings)]
        return blocked if readings and len(idle) > 1 else []

    def culprit(self) -> Worker | None:
        """One that has long been busy, or whose step lasts while no other's does."""
        workers = self._process.workers
        readings = self._gauge.lately(_LASTING_S if self._rows_wait else _STEADY_S)
        for worker in workers if readings else ():
            if all(each.share_of(worker.number) > _BUSY for each in readings):
                return worker
        slow = [each for each in workers if self._step_s(each) > _LASTING_S / 3]
        return slow[0] if len(slow) == 1 and self._step_s(slow[0]) > _LASTING_S else None

    def _note_compiling(self, is_compiling: bool) -> None:
        self._compiling = self._compiling + 1 if is_compiling else 0
        if is_compiling:
            self.excuse()
        if self._compiling == _PULSES_OF_COMPILING:
            log.info("Rows wait while tools are compiled, which is done once after installing.")

    @property
    def _rows_wait(self) -> bool:
        """Those of any of its workers, and not just for a moment."""
        return time.monotonic() - self._prompt_at > _LASTING_S - _PROMPT_S

    @property
    def _silent_s(self) -> float:
        return time.monotonic() - max(self._process.heard_at, self._excused_at)

    def _step_s(self, worker: Worker) -> float:
        return min(worker.vitals.step_s, time.monotonic() - self._excused_at)
