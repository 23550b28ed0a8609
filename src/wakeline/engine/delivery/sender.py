"""Moves rows from one queue to its output, an attempt at a time."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import polars as pl

from wakeline.core.clock import wall_time
from wakeline.core.errors import ConfigError, RunError
from wakeline.core.frames import with_series, without
from wakeline.core.output import (
    EVENT_ID,
    RECIPIENT,
    SEQUENCE,
    SERVED,
    Appender,
    Delivery,
    NotDelivered,
    Output,
    PartlyDelivered,
)
from wakeline.core.schema import conform
from wakeline.engine.delivery.deferrals import Deferrals
from wakeline.store.queues import REASON, REFUSED_AT, ROW_ID, Batch, Deferred, Queue
from wakeline.store.schemas import StoredSchema

log = logging.getLogger(__name__)

_MOST_REASONS_LOGGED = 20
_LONGEST_REASON = 500


class Sender:
    def __init__(
        self, output: Output, queue: Queue, delivery: Delivery, mask: Callable[[str], str]
    ) -> None:
        self.output, self.queue = output, queue
        self._delivery, self._mask = delivery, mask
        # Of the rows that are enqueued now. None until the feed's is known.
        self.current: StoredSchema | None = None
        # Alarms for which a full disk has no room. They follow the queue.
        self.unqueued: deque[Batch] = deque()
        standing = queue.standing()
        self.position, self._mark = standing.delivered, queue.mark()
        self._saved = (self.position, self._mark)
        self._refused: Batch | None = None
        self.deferrals = Deferrals(queue)
        # Not saved yet: the rows that were deferred, and the number of one that no longer is.
        self._deferred: list[Deferred] = []
        self._settled: int | None = None
        # Why rows were last refused, and whether a whole batch has been taken since.
        self.refusal: str | None = None
        self.is_taking = False
        # Whether the destination may hold rows beyond the mark.
        self._in_doubt = standing.enqueued > standing.delivered
        self._read: Batch | None = None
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
            _, wait = self._send(Batch(batch.rows.with_columns(_NO_NUMBER), batch.stored))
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
            self._send(Batch(rows, batch.stored, self._delivery.identity))
        except RunError as error:
            self.deferrals.failed(recipient, self._shown(error.message))
            return False
        self._settled = number
        self.deferrals.served(recipient, has_more=next(waiting, None) is not None)
        return True

    def catch_up(self, now: int | None, *, is_final: bool, is_empty: bool) -> None:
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

    def _send(self, batch: Batch) -> tuple[int, float | None]:
        rows, stored = batch.rows, batch.stored
        if misfit := self._misfit(stored):
            if not (self.current and _only_gains(stored, self.current)):
                self._set_aside(batch, dict.fromkeys(range(rows.height), misfit))
                return rows.height, None
            stored = self.current
            rows = conform(rows, {**stored.schema.columns, **rows.schema})
        appender = self._appender_for(stored, batch.epoch)
        rows = rows.head(appender.most_rows)
        ids = [rows[ROW_ID].alias(EVENT_ID)] if self.output.at_least_once else []
        rows = without(rows, ROW_ID).hstack(ids)
        taken, wait, self._in_doubt = rows.height, None, True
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
            self._set_aside(batch, {n: why for n, why in error.refused.items() if n < taken})
        self._mark, self._in_doubt = appender.mark, False
        return taken, wait

    def _keep_for_the_rest(self, row: Batch, outcome: PartlyDelivered) -> None:
        def only_for(recipients: Iterable[str]) -> Batch:
            served = " ".join(sorted(outcome.recipients - {*recipients}))
            return Batch(with_series(row.rows, pl.Series(SERVED, [served])), row.stored)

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

    def _set_aside(self, batch: Batch, reasons: Mapping[int, str]) -> None:
        if not reasons:
            return
        shown = {why: self._shown(why) for why in set(reasons.values())}
        positions = sorted(reasons)
        rows = batch.rows[positions].with_columns(
            pl.Series(REASON, [shown[reasons[n]] for n in positions]),
            pl.lit(wall_time(), pl.Int64).alias(REFUSED_AT),
        )
        self._refused = Batch(rows.drop(RECIPIENT, strict=False), batch.stored)
        self.refusal, self.is_taking = rows[REASON][-1], False
        for why in set(shown.values()) - self._reasons_logged:
            if len(self._reasons_logged) < _MOST_REASONS_LOGGED:
                self._reasons_logged.add(why)
                log.warning("A row was refused, and is kept for `wakeline resend`: %s", why)


_NO_NUMBER = pl.lit(-1, pl.Int64).alias(SEQUENCE)


def _only_gains(before: StoredSchema, after: StoredSchema) -> bool:
    return before.schema.columns.items() <= after.schema.columns.items()
