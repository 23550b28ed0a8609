"""One output's thread. `Sink` makes one attempt to deliver, and `SinkWorker` decides when.

Invariants:

- Rows leave in the order of their queue, and only once they are committed.
- A row stays in the queue until the output has taken it, or it is kept elsewhere: as undelivered,
  or as deferred for one recipient. The new position, the output's mark and those rows are saved in
  one transaction, after the attempt. So a crash repeats an attempt and never skips one.
- An attempt that is repeated starts from the same mark. That is how files and tables take each row
  once. Outputs with no mark are at least once, and a row's `event_id` is the same on each attempt.
- While its progress cannot be saved, only an at-least-once output goes on sending.
- A row that is set aside goes once a correction of it is sent, so that no resend undoes that.
- A `RunError` is tried again without end. Any other error ends the thread, and then the run.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from threading import Event, Thread

import polars as pl

from wakeline.core import retry
from wakeline.core.alarms import Alarms
from wakeline.core.clock import wall_time
from wakeline.core.columns import NOW, RESULT, REVISION
from wakeline.core.digest import digest_texts
from wakeline.core.errors import ConfigError, DiskFullError, RunError
from wakeline.core.frames import repeated, with_series, without
from wakeline.core.logs import SPEAKER, restating, speaking_for, withdraw
from wakeline.core.schema import conform
from wakeline.engine.batch import blaming
from wakeline.engine.sinks import timing
from wakeline.plugin.output import (
    EVENT_ID,
    RECIPIENT,
    SENT,
    SEQUENCE,
    SERVED,
    Appender,
    Delivery,
    NotDelivered,
    Output,
    PartlyDelivered,
    occurred,
)
from wakeline.store.queues import (
    REASON,
    REFUSED_AT,
    RESENT,
    ROW_ID,
    Deferred,
    Queue,
    QueuedRows,
    StoredSchema,
)

log = logging.getLogger(__name__)


_MOST_REASONS_LOGGED = 20
_LONGEST_REASON = 500
_BUSY_S = 0.05
# So many rows can be set aside at once, however few an output takes at a time.
_ROWS_JUDGED = 1_000
_TOO_OLD = "It is older than this output's 'max_age'."
_NO_NUMBER = pl.lit(-1, pl.Int64).alias(SEQUENCE)


class SinkWorker(Thread):
    """Decides when to send, when to try again, and when to raise an alarm."""

    def __init__(self, sink: "Sink", alarms: Alarms, mask: Callable[[str], str]) -> None:
        # A daemon, so that a destination that hangs cannot keep the process alive.
        super().__init__(name=sink.queue.output, daemon=True)
        self.sink, self._alarms, self._mask = sink, alarms, mask
        self._speaker = SPEAKER.get()
        self.wake = Event()
        # Set while it has nothing to send, and waits to be woken.
        self.is_idle = Event()
        # All rows up to this time on the analytic's clock are in the queue.
        self.now: int | None = None
        # Why the last attempt failed.
        self.error = sink.queue.status().error
        # What no retry can cure. The thread has ended.
        self.fatal: BaseException | None = None
        # Since when it has tried without success, by the monotonic clock.
        self.trying_since: float | None = None
        self._queue_last_rows: Callable[[], None] = lambda: None
        self._has_succeeded = False
        self._is_finishing = self._is_final = self._is_done = self.is_stopped = False
        self._backoff = retry.Backoff(retry.OUTPUTS)
        self._refused_at = time.monotonic()
        self._last_attempt = self._asked_to_wait_until = 0.0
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
        """Raises `output_stuck` if it is due. Called from another thread, as this one may hang."""
        since = self.trying_since
        if since is None or time.monotonic() - since < timing.PATIENCE:
            return
        if not self._waits_for_room:
            self._alarms.start("output_stuck", self.name, self.error or "It does not answer.")

    def run(self) -> None:
        try:
            with speaking_for(self._speaker), blaming(self.name):
                self._work()
        except BaseException as error:
            self.fatal = error
        finally:
            self.sink.close()

    def _work(self) -> None:
        worked_at = time.monotonic()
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
            if not is_idle or self.error:
                worked_at = time.monotonic()
            if is_idle:
                is_at_rest = time.monotonic() - worked_at > timing.AT_REST
                self.is_idle.set()
                self.wake.wait(timing.AT_REST if is_at_rest else timing.IDLE)
                self.is_idle.clear()

    def _attempt(self) -> bool:
        """Returns whether there is nothing more to do."""
        sink = self.sink
        self._save()
        # In this order: what was committed before either was set is then counted.
        is_finishing, now = self._is_finishing, self.now
        self._queue_last_rows()
        enqueued = sink.queue.status().enqueued
        is_empty = sink.position >= enqueued
        if is_empty and sink.unqueued:
            self._hold_off(sink.send_unqueued())
            return False
        # One retry to each new row, so that neither kind holds up the other.
        is_ending = is_empty and is_finishing
        if recipient := sink.deferrals.next(is_urgent=is_ending):
            is_settled = sink.send_deferred(recipient)
            self._save()
            if is_ending and not is_settled:
                raise NotDelivered(sink.deferrals.cause or "")
            if is_empty:
                return False
        # The output hears a time only once it has had all rows up to it.
        if is_empty or self._goal is None:
            self._goal = now, enqueued
        until, position = self._goal
        if sink.position < position:
            self._hold_off(sink.send_next())
            self._save()
            return False
        is_last = is_empty and is_finishing and self._has_succeeded
        sink.catch_up(until, is_final=is_last and self._is_final, is_empty=is_empty)
        self._goal = None
        self._save()
        if is_empty:
            with suppress(DiskFullError):
                sink.queue.give_back_room()
        self._is_done = is_last
        return is_empty and not is_finishing

    def _save(self) -> None:
        try:
            self.sink.save()
        except DiskFullError as error:
            if not self.sink.may_run_ahead:
                raise
            self._report_full_disk(error)

    def _report_full_disk(self, error: DiskFullError) -> None:
        self._has_no_room = True
        self._alarms.start("disk_full", self.name, self._mask(error.message))

    def _pause(self) -> float:
        retry_at = self._backoff.due_at
        if self._is_finishing:
            retry_at = min(retry_at, self._last_attempt + timing.RETRY_AT_END)
        return max(retry_at, self._asked_to_wait_until) - time.monotonic()

    def _hold_off(self, seconds: float | None) -> None:
        if seconds:
            self._asked_to_wait_until = retry.not_before(seconds)

    def _failed(self, error: RunError) -> None:
        self._has_succeeded = False
        self._waits_for_room = isinstance(error, DiskFullError)
        self._last_attempt = time.monotonic()
        self._backoff.failed()
        if isinstance(error, NotDelivered):
            self._hold_off(error.retry_after)
        before, self.error = self.error, self._mask(f"{error.message} {error.hint}".strip())
        if isinstance(error, DiskFullError):
            self._report_full_disk(error)
        elif self._backoff.failures == 1 and not self.is_stopped:
            with restating(f"output {self.name}"):
                log.warning("%s Its rows stay queued, and it is tried again.", self.error)
        if self.error != before:
            self._note_error()

    def _succeeded(self) -> None:
        before, self.error, self._has_succeeded = self.error, self.sink.deferrals.cause, True
        self.trying_since, self._waits_for_room = None, False
        if self._backoff.failures:
            withdraw(f"output {self.name}")
        self._backoff.reset()
        if before and before != self.error:
            self._note_error()
        self._alarms.end("output_stuck", self.name)
        if is_stuck := self.sink.deferrals.is_stuck:
            self._alarms.start("recipient_stuck", self.name, self.error or "")
        elif is_stuck is not None:
            self._alarms.end("recipient_stuck", self.name)
        self._report_refusals()

    def _report_refusals(self) -> None:
        """A row refused now and then among good ones is one alarm, not many."""
        if refusal := self.sink.refusal:
            self.sink.refusal, self._refused_at = None, time.monotonic()
            self._alarms.start("rows_refused", self.name, refusal)
        elif self.sink.is_taking and time.monotonic() - self._refused_at > timing.PATIENCE:
            self._alarms.end("rows_refused", self.name)

    def _note_error(self) -> None:
        """For `wakeline rejected`, which runs in another process."""
        with suppress(RunError):
            self.sink.queue.set_error(self.error)


class Sink:
    """Moves rows from one queue to its output, an attempt at a time."""

    def __init__(
        self,
        output: Output,
        queue: Queue,
        delivery: Delivery,
        mask: Callable[[str], str],
        clock: Callable[[], int] | None,
    ) -> None:
        self._clock = clock
        self.output, self.queue = output, queue
        self._delivery, self._mask = delivery, mask
        # Of the rows that are enqueued now. None until the feed's is known.
        self.current: StoredSchema | None = None
        # Alarms for which a full disk has no room. They follow the queue.
        self.unqueued: deque[QueuedRows] = deque()
        status = queue.status()
        self.position, self._mark = status.delivered, queue.mark()
        self._saved, self._saved_at = (self.position, self._mark), -math.inf
        self._refused: QueuedRows | None = None
        self.deferrals = _Deferrals(queue)
        # Not saved yet: the rows that were deferred, and the number of one that no longer is.
        self._deferred: list[Deferred] = []
        self._settled: int | None = None
        # Why rows were last refused, and whether a whole batch has been taken since.
        self.refusal: str | None = None
        self.is_taking = False
        # How many rows it has set aside for their age.
        self.too_old = 0
        # Whether the destination may hold rows beyond the mark.
        self._in_doubt = status.enqueued > status.delivered
        self._read: QueuedRows | None = None
        self._appender: Appender | None = None
        self._appender_digest = ""
        self._reasons_logged: set[str] = set()

    def prepare(self) -> None:
        """Make the first appender, so that a destination that cannot work is refused early."""
        if first := self.queue.read(self.position, 1):
            if not self._misfit(first.stored):
                self._appender_for(first.stored, first.epoch)
        elif self.current:
            self._appender_for(self.current)

    def send_next(self) -> float | None:
        """Raises if no row was taken. Returns the seconds to wait, if the destination asked."""
        if self._read is None or self._read.rows.is_empty():
            self._read = self.queue.read(self.position, (self._appender or Appender).most_rows)
        if self._read is None:
            return None
        taken, wait = self._send(self._read)
        self._read = self._read[taken:]
        self.position += taken
        return wait

    def send_unqueued(self) -> float | None:
        for batch in list(self.unqueued)[:1]:
            _, wait = self._send(QueuedRows(batch.rows.with_columns(_NO_NUMBER), batch.stored))
            # It may have been moved to the queue meanwhile.
            with suppress(IndexError):
                if self.unqueued[0] is batch:
                    self.unqueued.popleft()
            return wait
        return None

    def send_deferred(self, recipient: str) -> bool:
        """Try a recipient's oldest row, once all is saved. Returns whether it is dealt with."""
        waiting = self.queue.deferred(recipient)
        number, batch = next(waiting)
        rows = with_series(batch.rows, pl.Series(RECIPIENT, [recipient]))
        try:
            self._send(QueuedRows(rows, batch.stored, self._delivery.identity))
        except RunError as error:
            self.deferrals.failed(recipient, self._shown(error.message))
            return False
        self._settled = number
        self.deferrals.served(recipient, has_more=next(waiting, None) is not None)
        return True

    def catch_up(self, now: int | None, *, is_final: bool, is_empty: bool) -> None:
        """Tell the output that it has had all rows up to `now`, so that it can close a period."""
        if is_empty and self.current:
            self._appender_for(self.current)
        if self._appender and now is not None:
            self._appender.catch_up(now, is_final=is_final)
            self._take_mark(self._appender)

    @property
    def may_run_ahead(self) -> bool:
        """Whether more may be sent though progress could not be saved."""
        return self.output.at_least_once and not self._has_rows_to_save

    @property
    def _has_rows_to_save(self) -> bool:
        return bool(self._refused or self._deferred or self._settled)

    def save(self) -> None:
        if self._has_rows_to_save or self._saved != (self.position, self._mark):
            # A step's commit would wait for this one's sync, and a busy step has no time to.
            before, self._saved_at = self._saved_at, time.monotonic()
            is_busy = self.may_run_ahead and self._saved_at - before < _BUSY_S
            if not (is_busy and self.queue.advance_to_end(self.position, self._mark)):
                self.queue.advance(
                    self.position, self._mark, self._refused, self._deferred, self._settled
                )
            self._deferred, self._settled = [], None
            self._saved, self._refused = (self.position, self._mark), None

    def close(self) -> None:
        appender, self._appender = self._appender, None
        if appender:
            with suppress(RunError):
                appender.close()

    def _send(self, batch: QueuedRows) -> tuple[int, float | None]:
        rows, stored = batch.rows, batch.stored
        if misfit := self._misfit(stored):
            if not (self.current and _only_gains(stored, self.current)):
                self._set_aside(batch, dict.fromkeys(range(rows.height), misfit))
                return rows.height, None
            stored = self.current
            rows = conform(rows, {**stored.schema.columns, **rows.schema})
        appender = self._appender_for(stored, batch.epoch)
        rows = self._stamped(rows.head(max(appender.most_rows, _ROWS_JUDGED)))
        due, too_old = self._sift(rows)
        taken, wait, refused = due[0] if due else rows.height, None, dict[int, str]()
        # Rows ahead of the first that is due are dealt with by themselves.
        if not taken:
            due = due[: appender.most_rows]
            rows = rows.head(len(due)) if due[-1] < len(due) else rows[list(due)]
            count, wait, reasons = self._append(appender, self._ready(rows, stored), batch)
            taken, refused = due[count - 1] + 1, {due[n]: why for n, why in reasons.items()}
        too_old = [position for position in too_old if position < taken]
        self.too_old += len(too_old)
        self._set_aside(batch, dict.fromkeys(too_old, _TOO_OLD) | refused)
        return taken, wait

    def _stamped(self, rows: pl.DataFrame) -> pl.DataFrame:
        if not self.output.at_least_once:
            return rows
        # A replay's clock runs ahead of its outputs, so there a row is sent as it is queued.
        sent = repeated(SENT, self._clock(), rows.height) if self._clock else rows[NOW].alias(SENT)
        return rows.hstack([sent, rows[ROW_ID].alias(EVENT_ID)])

    def _sift(self, rows: pl.DataFrame) -> tuple[Sequence[int], Sequence[int]]:
        """The positions of the rows to send, and of those that are too old."""
        # An edit may have narrowed `corrections` since these rows were queued.
        is_due, too_old = self.output.admits(rows), []
        if max_age := self.output.max_age:
            is_old = (rows[SENT] - occurred(rows) > max_age).fill_null(False)
            if RESENT in rows:
                is_old &= rows[RESENT].is_null()
            too_old = (is_old if is_due is None else is_old & is_due).arg_true().to_list()
            is_due = ~is_old if is_due is None else ~is_old & is_due
        return range(rows.height) if is_due is None else is_due.arg_true().to_list(), too_old

    def _ready(self, rows: pl.DataFrame, stored: StoredSchema) -> pl.DataFrame:
        if self.output.corrected_by == "all" and REVISION in rows and RECIPIENT not in rows:
            is_news = rows[REVISION].is_not_null()
            if RESENT in rows:
                is_news &= rows[RESENT].is_null()
            if is_news.any():
                with suppress(DiskFullError):
                    self.queue.drop_undelivered(rows[RESULT].filter(is_news))
        ids, rows = rows[ROW_ID], without(rows, ROW_ID)
        return self.output.marked(rows, stored.schema, lambda: pl.Series(digest_texts(ids)))

    def _append(
        self, appender: Appender, rows: pl.DataFrame, batch: QueuedRows
    ) -> tuple[int, float | None, Mapping[int, str]]:
        """How many of the rows are dealt with, the seconds to wait, and why some are refused."""
        taken, wait, refused, self._in_doubt = rows.height, None, {}, True
        appender.deferred = self.deferrals.recipients
        try:
            appender.append(rows, self._mark)
            self.is_taking = True
        except PartlyDelivered as error:
            self._keep_for_the_rest(batch[:1], error)
        except NotDelivered as error:
            if not error.taken:
                raise
            taken, wait = min(error.taken, taken), error.retry_after
            refused = {n: why for n, why in error.refused.items() if n < taken}
        self._mark, self._in_doubt = appender.mark, False
        return taken, wait, refused

    def _keep_for_the_rest(self, row: QueuedRows, outcome: PartlyDelivered) -> None:
        def only_for(recipients: Iterable[str]) -> QueuedRows:
            served = " ".join(sorted(outcome.recipients - {*recipients}))
            return QueuedRows(with_series(row.rows, pl.Series(SERVED, [served])), row.stored)

        for each, cause in outcome.deferred.items():
            if cause:
                self.deferrals.failed(each, self._shown(cause))
            self._deferred.append(Deferred(each, self.deferrals.cause_for(each), only_for([each])))
        self._set_aside(only_for(outcome.refused_by), outcome.refused)

    def _shown(self, reason: str) -> str:
        return self._mask(reason)[:_LONGEST_REASON]

    def _misfit(self, stored: StoredSchema) -> str | None:
        """Why the output, as it is set now, cannot take rows of an earlier schema."""
        is_in_use = self._appender and stored.digest == self._appender_digest
        if is_in_use or (self.current and stored.digest == self.current.digest):
            return None
        try:
            self.output.sent_schema(stored.schema)
            self.output.check(stored.schema, live=True)
        except ConfigError as error:
            return f"The output was edited after this row was queued. {error.message}"
        return None

    def _appender_for(self, stored: StoredSchema, epoch: str | None = None) -> Appender:
        delivery = replace(self._delivery, identity=epoch or self.queue.epoch)
        is_other = stored.digest != self._appender_digest or delivery != self._delivery
        if self._appender is None or is_other:
            self.close()
            self._delivery = delivery
            schema = self.output.sent_schema(stored.schema)
            self._appender = self.output.appender(schema, self._delivery)
            self._appender_digest = stored.digest
            self._take_mark(self._appender)
            # A repeated attempt must start from the same mark as the first.
            if not self.may_run_ahead:
                self.save()
        return self._appender

    def _take_mark(self, appender: Appender) -> None:
        if not self._in_doubt and appender.mark is not None:
            self._mark = appender.mark

    def _set_aside(self, batch: QueuedRows, reasons: Mapping[int, str]) -> None:
        if not reasons:
            return
        shown = {why: self._shown(why) for why in set(reasons.values())}
        positions = sorted(reasons)
        rows = batch.rows[positions].with_columns(
            pl.Series(REASON, [shown[reasons[n]] for n in positions]),
            pl.lit(wall_time(), pl.Int64).alias(REFUSED_AT),
        )
        self._refused = QueuedRows(rows.drop(RECIPIENT, strict=False), batch.stored)
        self.refusal, self.is_taking = rows[REASON][-1], False
        for why in set(shown.values()) - self._reasons_logged:
            if len(self._reasons_logged) < _MOST_REASONS_LOGGED:
                self._reasons_logged.add(why)
                log.warning("A row was refused, and is kept for `wakeline resend`: %s", why)


def _only_gains(before: StoredSchema, after: StoredSchema) -> bool:
    return before.schema.columns.items() <= after.schema.columns.items()


@dataclass
class _Wait:
    cause: str
    # By the monotonic clock. None if it began before this process did, and was not tried since.
    since: float | None = None
    backoff: retry.Backoff = field(default_factory=lambda: retry.Backoff(retry.OUTPUTS))


class _Deferrals:
    """The recipients of one output whose rows wait while the others are served."""

    def __init__(self, queue: Queue) -> None:
        self._output = queue.output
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
        first = min(self._waits, key=lambda each: self._waits[each].backoff.due_at, default=None)
        is_due = first and (is_urgent or self._waits[first].backoff.is_due)
        return first if is_due else None

    def cause_for(self, recipient: str) -> str:
        return self._waits[recipient].cause

    def failed(self, recipient: str, cause: str) -> None:
        if recipient not in self._waits:
            with restating(f"recipient {self._output} {recipient}"):
                log.warning("%s Its messages stay queued, and the others go on.", cause)
        wait = self._waits.setdefault(recipient, _Wait(cause))
        wait.cause, wait.since = cause, wait.since or time.monotonic()
        wait.backoff.failed()

    def served(self, recipient: str, *, has_more: bool) -> None:
        wait = self._waits.pop(recipient)
        withdraw(f"recipient {self._output} {recipient}")
        if has_more:
            # It goes behind the others that are due.
            wait.backoff.reset()
            wait.since = wait.backoff.due_at = time.monotonic()
            self._waits[recipient] = wait
