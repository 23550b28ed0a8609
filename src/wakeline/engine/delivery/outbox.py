"""The engine's side of delivery."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from threading import Event
from typing import Any

import polars as pl

from wakeline.core.alarms import Alarms, Trouble
from wakeline.core.errors import DiskFullError, RunError
from wakeline.core.output import Delivery, Output
from wakeline.core.schema import Schema
from wakeline.engine.batch import blaming
from wakeline.engine.delivery import timing
from wakeline.engine.delivery.alarm_router import AlarmRouter
from wakeline.engine.delivery.courier import Courier
from wakeline.engine.delivery.sender import Sender
from wakeline.store.checkpoints import Checkpoints
from wakeline.store.mailbox import Mailbox
from wakeline.store.queues import Batch, Queues
from wakeline.store.schemas import StoredSchema

log = logging.getLogger(__name__)

LONG_QUEUE = 500_000
_LOOK_EVERY_S = 0.02


class Outbox:
    def __init__(
        self,
        outputs: Mapping[str, Output],
        store: Checkpoints,
        folder: Path,
        alarms: Alarms,
        mask: Callable[[str], str] = str,
        *,
        has_every_output: bool = True,
    ) -> None:
        """`mask` takes secrets out of the errors and reasons that are shown or stored."""
        self._queues, self._mailbox = Queues(store.database), Mailbox(store.database)
        self._alarms, self._mask, self._has_every_output = alarms, mask, has_every_output
        self._couriers: dict[str, Courier] = {}
        for name, output in outputs.items():
            queue = self._queues.of(name, store.identity)
            delivery = Delivery(queue.epoch, folder / "outputs" / queue.identity)
            sender = Sender(output, queue, delivery, mask)
            self._couriers[name] = Courier(sender, alarms, mask)
        self._router: AlarmRouter | None = None
        self._have_new_rows: set[str] = set()
        self._is_prepared = self._is_open = False

    def route_alarms(self, outputs: Sequence[str], analytic: str) -> None:
        """Before `open`. Restores the alarms that were on when the last run ended."""
        if couriers := [self._couriers[name] for name in outputs]:
            database = self._queues.database
            self._router = AlarmRouter(self._alarms, couriers, database, analytic, self._mask)
        # A disk that was full counts as full until every output has tried it.
        if full := self._alarms.active.get(("disk_full", "")):
            for name in self._couriers:
                self._alarms.start("disk_full", name, full.cause)

    def open(self, schemas: Mapping[str, Schema]) -> None:
        """Start the outputs, or go on with new schemas. Queued rows keep the one they had."""
        self.prepare(schemas)
        if not self._is_open:
            self._start()

    def prepare(self, schemas: Mapping[str, Schema]) -> None:
        """Rows may now be enqueued. None is sent before `open`."""
        for name, schema in schemas.items():
            sender = self._couriers[name].sender
            with blaming(name):
                sender.output.sent_schema(schema)
            sender.current = StoredSchema.of(schema)
        for name, courier in () if self._is_prepared else self._couriers.items():
            # An output that has worked before may well work again, and must stop no other.
            passing = RunError if courier.sender.queue.standing().enqueued else DiskFullError
            with blaming(name), suppress(passing):
                courier.sender.prepare()
        self._is_prepared = True

    def enqueue(self, rows: Mapping[str, pl.DataFrame]) -> None:
        """Inside the step's transaction, which may be rolled back and tried again."""
        for name, each in rows.items():
            sender = self._couriers[name].sender
            assert sender.current, f"'{name}' was not opened"
            sender.queue.put(Batch(each, sender.current))
            self._have_new_rows.add(name)

    def deliver(self, now: int) -> None:
        """After each step: all rows up to `now` on the analytic's clock are committed."""
        for courier in self._couriers.values():
            courier.now = now
        while self._have_new_rows:
            self._couriers[self._have_new_rows.pop()].wake.set()
        self._watch()

    def take_resends(self) -> AbstractContextManager[Mapping[str, list[str]]]:
        """Rejected records that were handed back, by feed. Gone once the block ends."""
        return self._mailbox.take()

    @property
    def health(self) -> dict[str, Any]:
        return {
            name: {
                "queued": courier.sender.queue.standing().queued,
                "last_error": courier.error,
                "undelivered": courier.sender.queue.count_undelivered(),
            }
            for name, courier in self._couriers.items()
        }

    @property
    def is_behind(self) -> bool:
        """Whether an output that works has a long queue."""
        return any(
            courier.error is None
            and ("output_stuck", name) not in self._alarms.active
            and courier.sender.queue.standing().queued > LONG_QUEUE
            for name, courier in self._couriers.items()
        )

    def finish(
        self, *, is_final: bool, stop: Event | None = None, patience: float | None = None
    ) -> int:
        """Deliver what can be delivered before the run ends. Returns the rows that stay queued.

        If `is_final`, and until `stop` is set, an output has for as long as it keeps taking rows;
        a failing one has `patience` seconds.
        """
        patience = timing.AT_END if patience is None else patience
        # The others may yet raise or end an alarm.
        late = self._router.couriers if self._router else ()
        queue_alarms = self._router.flush if self._router else lambda: None
        for couriers in ([each for each in self._couriers.values() if each not in late], late):
            for courier in couriers:
                courier.finish(queue_alarms, is_final=is_final)
            self._wait_for(couriers, patience if is_final else None, stop or Event())
        self.close()
        self._watch()
        return sum(map(self._report_left, self._couriers.values()))

    def close(self) -> None:
        if self._router:
            self._router.stop()
        couriers, deadline = self._couriers.values(), time.monotonic() + timing.AT_STOP
        running = [each for each in couriers if each.is_alive() and not each.is_stopped]
        for courier in couriers:
            courier.stop()
            if courier.ident is None:
                courier.sender.close()
        for courier in running:
            courier.join(max(deadline - time.monotonic(), 0))

    def _start(self) -> None:
        self._is_open = True
        if self._has_every_output:
            self._note_removed()
        for thread in (*self._couriers.values(), self._router):
            if thread:
                thread.start()

    def _note_removed(self) -> None:
        stranded: dict[tuple[Trouble, str], str] = {}
        for queue in self._queues.all():
            if queue.output in self._couriers:
                continue
            if queued := queue.standing().queued:
                cause = f"{queued:,} row(s) wait for it, and go on once an output has this name."
                stranded["rows_stranded", queue.output] = f"There is no such output now. {cause}"
            self._alarms.end("output_stuck", queue.output)
            self._alarms.end("recipient_stuck", queue.output)
            self._alarms.end("rows_refused", queue.output)
            if kept := queue.standing().queued + queue.count_undelivered():
                log.warning(
                    "There is no output '%s' any more. Its rows (%s) are kept until there is one;"
                    " `wakeline rejected` lists them.",
                    *(queue.output, f"{kept:,}"),
                )
        self._alarms.keep(["rows_stranded"], stranded)

    def _wait_for(self, couriers: Sequence[Courier], patience: float | None, stop: Event) -> None:
        began = time.monotonic()
        deadline = began + timing.AT_STOP

        def has_time(courier: Courier) -> bool:
            now = time.monotonic()
            if patience is None or stop.is_set():
                return now < deadline
            allowed = patience if courier.error else max(patience, timing.PATIENCE)
            return now - max(courier.trying_since or now, began) < allowed

        while busy := [each for each in couriers if each.is_alive() and has_time(each)]:
            busy[0].join(_LOOK_EVERY_S)
            self._watch()

    def _report_left(self, courier: Courier) -> int:
        queued = courier.sender.queue.standing().queued
        with blaming(courier.name):
            if queued:
                cause = f" {courier.error}" if courier.error else ""
                log.warning("Rows still queued for the next run: %s.%s", f"{queued:,}", cause)
            elif courier.error:
                log.warning("The next run will finish what is left. %s", courier.error)
            if refused := courier.sender.queue.count_undelivered():
                log.warning("Undelivered rows: %s. `wakeline rejected` lists them.", f"{refused:,}")
        return queued

    def _watch(self) -> None:
        for courier in self._couriers.values():
            if courier.fatal:
                raise courier.fatal
            courier.watch()
