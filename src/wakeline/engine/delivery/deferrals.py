"""The recipients of one output whose rows wait while the others are served, and when to retry."""

import logging
import math
import time
from collections.abc import Collection
from dataclasses import dataclass

from wakeline.engine.delivery import timing
from wakeline.store.queues import Queue

log = logging.getLogger(__name__)


@dataclass
class _Wait:
    cause: str
    # By the monotonic clock. None if it began before this process did, and was not tried since.
    since: float | None = None
    failures: int = 0
    retry_at: float = 0.0


class Deferrals:
    def __init__(self, queue: Queue) -> None:
        self._waits = {each: _Wait(cause) for each, cause in queue.deferred_recipients().items()}

    @property
    def recipients(self) -> Collection[str]:
        return self._waits.keys()

    @property
    def cause(self) -> str | None:
        """Of the recipient that has waited longest."""
        if not self._waits:
            return None
        cause, others = next(iter(self._waits.values())).cause, len(self._waits) - 1
        return f"{cause} Other recipients that wait: {others:,}." if others else cause

    @property
    def is_stuck(self) -> bool | None:
        """None while that depends on a recipient that this process has yet to try."""
        since = [each.since for each in self._waits.values()]
        if time.monotonic() - min(filter(None, since), default=math.inf) >= timing.PATIENCE:
            return True
        return None if None in since else False

    def next(self, *, is_urgent: bool = False) -> str | None:
        """The recipient to try now, if one is due."""
        first = min(self._waits, key=lambda each: self._waits[each].retry_at, default=None)
        is_due = first and (is_urgent or self._waits[first].retry_at <= time.monotonic())
        return first if is_due else None

    def cause_for(self, recipient: str) -> str:
        return self._waits[recipient].cause

    def failed(self, recipient: str, cause: str) -> None:
        if recipient not in self._waits:
            log.warning("%s Its messages stay queued, and the others go on.", cause)
        wait, now = self._waits.setdefault(recipient, _Wait(cause)), time.monotonic()
        wait.cause, wait.since, wait.failures = cause, wait.since or now, wait.failures + 1
        wait.retry_at = now + timing.back_off(wait.failures)

    def served(self, recipient: str, *, has_more: bool) -> None:
        wait = self._waits.pop(recipient)
        if has_more:
            now = time.monotonic()
            self._waits[recipient] = _Wait(wait.cause, now, retry_at=now)
