"""An output's thread: when to send, when to try again, and when to raise the alarm."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Thread

from wakeline.core.alarms import Alarms
from wakeline.core.errors import DiskFullError, RunError
from wakeline.core.output import NotDelivered
from wakeline.engine.batch import blaming
from wakeline.engine.delivery import timing
from wakeline.engine.delivery.sender import Sender

log = logging.getLogger(__name__)


class Courier(Thread):
    def __init__(self, sender: Sender, alarms: Alarms, mask: Callable[[str], str]) -> None:
        # A daemon, so that a destination that hangs cannot keep the process alive.
        super().__init__(name=sender.queue.output, daemon=True)
        self.sender, self._alarms, self._mask = sender, alarms, mask
        self.wake = Event()
        # All rows up to this time on the analytic's clock are in the queue.
        self.now: int | None = None
        # Why the last attempt failed.
        self.error = sender.queue.standing().error
        # What no retry can cure. The thread has ended.
        self.fatal: BaseException | None = None
        # Since when it has tried without success, by the monotonic clock.
        self.trying_since: float | None = None
        self._queue_last_rows: Callable[[], None] = lambda: None
        self._has_succeeded = False
        self._is_finishing = self._is_final = self._is_done = self.is_stopped = False
        self._failures = 0
        self._refused_at = time.monotonic()
        self._last_attempt = self._retry_at = self._asked_to_wait_until = 0.0
        # A clock time, and the position in the queue at which the output has caught up with it.
        self._goal: tuple[int | None, int] | None = None
        # Whether the attempt in hand has met a full disk, and whether the last failed of one.
        self._has_no_room = self._waits_for_room = False

    def finish(self, queue_last_rows: Callable[[], None], *, is_final: bool) -> None:
        """The thread ends once all is delivered, rows about its own recovery included."""
        self._queue_last_rows = queue_last_rows
        self._is_final, self._is_finishing = is_final, True
        self.wake.set()

    def stop(self) -> None:
        self.is_stopped = True
        self.wake.set()

    def watch(self) -> None:
        """From another thread, as this one may hang."""
        since = self.trying_since
        if since is None or time.monotonic() - since < timing.PATIENCE:
            return
        if not self._waits_for_room:
            self._alarms.start("output_stuck", self.name, self.error or "It does not answer.")

    def run(self) -> None:
        try:
            with blaming(self.name):
                self._work()
        except BaseException as error:
            self.fatal = error
        finally:
            self.sender.close()

    def _work(self) -> None:
        while True:
            self.wake.clear()
            if self.is_stopped or self._is_done:
                return
            if (pause := self._pause()) > 0:
                self.wake.wait(pause)
                continue
            self.trying_since, self._has_no_room = self.trying_since or time.monotonic(), False
            is_idle = False
            try:
                is_idle = self._attempt()
            except RunError as error:
                self._failed(error)
            else:
                self._succeeded()
            if not self._has_no_room:
                self._alarms.end("disk_full", self.name)
            if is_idle:
                self.wake.wait(timing.IDLE)

    def _attempt(self) -> bool:
        """Returns whether there is nothing more to do."""
        sender = self.sender
        self._save()
        # In this order: what was committed before either was set is then counted.
        is_finishing, now = self._is_finishing, self.now
        self._queue_last_rows()
        enqueued = sender.queue.standing().enqueued
        is_empty = sender.position >= enqueued
        if is_empty and sender.unqueued:
            self._hold_off(sender.send_unqueued())
            return False
        # One retry to each new row, so that neither kind holds up the other.
        is_ending = is_empty and is_finishing
        if recipient := sender.deferrals.next(is_urgent=is_ending):
            is_settled = sender.send_deferred(recipient)
            self._save()
            if is_ending and not is_settled:
                raise NotDelivered(sender.deferrals.cause or "")
            if is_empty:
                return False
        if is_empty or self._goal is None:
            self._goal = now, enqueued
        until, position = self._goal
        if sender.position < position:
            self._hold_off(sender.send_next())
            self._save()
            return False
        is_last = is_empty and is_finishing and self._has_succeeded
        sender.catch_up(until, is_final=is_last and self._is_final, is_empty=is_empty)
        self._goal = None
        self._save()
        if is_empty:
            with suppress(DiskFullError):
                sender.queue.give_back_room()
        self._is_done = is_last
        return is_empty and not is_finishing

    def _save(self) -> None:
        try:
            self.sender.save()
        except DiskFullError as error:
            if not self.sender.may_run_ahead:
                raise
            self._report_full_disk(error)

    def _report_full_disk(self, error: DiskFullError) -> None:
        self._has_no_room = True
        self._alarms.start("disk_full", self.name, self._mask(error.message))

    def _pause(self) -> float:
        retry_at = self._retry_at
        if self._is_finishing:
            retry_at = min(retry_at, self._last_attempt + timing.RETRY_AT_END)
        return max(retry_at, self._asked_to_wait_until) - time.monotonic()

    def _hold_off(self, seconds: float | None) -> None:
        if seconds:
            self._asked_to_wait_until = time.monotonic() + min(seconds, timing.LONGEST_RETRY_AFTER)

    def _failed(self, error: RunError) -> None:
        self._failures, self._has_succeeded = self._failures + 1, False
        self._waits_for_room = isinstance(error, DiskFullError)
        self._last_attempt = time.monotonic()
        self._retry_at = self._last_attempt + timing.back_off(self._failures)
        if isinstance(error, NotDelivered):
            self._hold_off(error.retry_after)
        before, self.error = self.error, self._mask(f"{error.message} {error.hint}".strip())
        if isinstance(error, DiskFullError):
            self._report_full_disk(error)
        elif self._failures == 1 and not self.is_stopped:
            log.warning("%s Its rows stay queued, and it is tried again.", self.error)
        if self.error != before:
            self._note_error()

    def _succeeded(self) -> None:
        before, self.error, self._has_succeeded = self.error, self.sender.deferrals.cause, True
        self.trying_since, self._failures, self._waits_for_room = None, 0, False
        if before and before != self.error:
            self._note_error()
        self._alarms.end("output_stuck", self.name)
        if is_stuck := self.sender.deferrals.is_stuck:
            self._alarms.start("recipient_stuck", self.name, self.error or "")
        elif is_stuck is not None:
            self._alarms.end("recipient_stuck", self.name)
        self._report_refusals()

    def _report_refusals(self) -> None:
        """A row refused now and then among good ones is one alarm, not many."""
        if refusal := self.sender.refusal:
            self.sender.refusal, self._refused_at = None, time.monotonic()
            self._alarms.start("rows_refused", self.name, refusal)
        elif self.sender.is_taking and time.monotonic() - self._refused_at > timing.PATIENCE:
            self._alarms.end("rows_refused", self.name)

    def _note_error(self) -> None:
        """For `wakeline rejected`, which runs in another process."""
        with suppress(RunError):
            self.sender.queue.set_error(self.error)
