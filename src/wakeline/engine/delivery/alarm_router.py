"""Turns the start and the end of each alarm into a row for the outputs with `from: alarms`."""

import logging
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Event, Lock, Thread

import polars as pl

from wakeline.core.alarms import Alarm, Alarms, Trouble
from wakeline.core.clock import wall_time
from wakeline.core.columns import INSTANT, STAMPS
from wakeline.core.errors import RunError
from wakeline.core.schema import Schema
from wakeline.engine.delivery import timing
from wakeline.engine.delivery.courier import Courier
from wakeline.store.database import Database
from wakeline.store.queues import ROW_ID, Batch
from wakeline.store.schemas import StoredSchema

log = logging.getLogger(__name__)

_TEXTS = ("analytic", "alarm", "item", "status", "cause")
ALARM_SCHEMA = Schema(
    {
        **dict.fromkeys(_TEXTS, pl.String()),
        **dict.fromkeys(("since", "event_time"), INSTANT),
        **dict.fromkeys(STAMPS, pl.Int64()),
    }
)

_TABLE = "TABLE IF NOT EXISTS alarms (trouble TEXT, item TEXT, cause TEXT, since INTEGER)"


class AlarmRouter(Thread):
    """A thread of its own, since the engine stands still while the disk is full."""

    def __init__(
        self,
        alarms: Alarms,
        couriers: Sequence[Courier],
        database: Database,
        analytic: str,
        mask: Callable[[str], str],
    ) -> None:
        super().__init__(name="alarms", daemon=True)
        self._alarms, self.couriers, self._database = alarms, couriers, database
        self._analytic, self._mask = analytic, mask
        self._stored = StoredSchema.of(ALARM_SCHEMA)
        self._changes: deque[tuple[Alarm, bool, int]] = deque()
        # Rows that are not in their queue yet, by output.
        self._waiting: dict[str, list[Batch]] = {each.name: [] for each in couriers}
        self._wake, self._flushing = Event(), Lock()
        self._is_stopped = self._is_unsaved = False

        database.run(f"CREATE {_TABLE}")
        saved = [Alarm(*each) for each in database.run("SELECT * FROM alarms")]
        # The alarms whose start has been made a row, and whose end has not.
        self._announced: dict[tuple[Trouble, str], Alarm] = {(a.trouble, a.item): a for a in saved}
        alarms.listeners.append(self._hear)
        for alarm in list(alarms.active.values()):
            self._hear(alarm, True)
        for key, alarm in self._announced.items():
            alarms.active[key] = alarm
            name = " ".join(key).strip()
            log.warning("An alarm was on when the last run ended: %s: %s", name, alarm.cause)

    def stop(self) -> None:
        """Queues all that it has heard."""
        self._is_stopped = True
        self._wake.set()
        if self.is_alive():
            self.join()
        self.flush()
        with suppress(ValueError):
            self._alarms.listeners.remove(self._hear)

    def run(self) -> None:
        while not self._is_stopped:
            self._wake.wait(timing.IDLE if self._is_unsaved else None)
            self._wake.clear()
            self.flush()

    def _hear(self, alarm: Alarm, has_started: bool) -> None:
        self._changes.append((alarm, has_started, alarm.since if has_started else wall_time()))
        self._wake.set()

    def flush(self) -> None:
        with self._flushing:
            while self._changes:
                self._announce(*self._changes.popleft())
            if self._is_unsaved:
                self._save()
                for courier in self.couriers:
                    courier.wake.set()

    def _announce(self, alarm: Alarm, has_started: bool, time: int) -> None:
        key = alarm.trouble, alarm.item
        if has_started == (key in self._announced):
            return
        if has_started:
            self._announced[key] = alarm
        else:
            del self._announced[key]
        status = "Started" if has_started else "Ended"
        texts = (self._analytic, *key, status, self._mask(alarm.cause))
        values = (*texts, alarm.since, time, time, time, 0)
        row = pl.DataFrame([values], dict(ALARM_SCHEMA.columns), orient="row")
        for courier in self.couriers:
            row_id = pl.lit(f"{courier.sender.queue.identity}-{secrets.token_hex(8)}")
            batch = Batch(row.with_columns(row_id.alias(ROW_ID)), self._stored)
            self._waiting[courier.name].append(batch)
        self._is_unsaved = True

    def _save(self) -> None:
        """Until this succeeds, outputs that can send from memory do."""
        try:
            with self._database.transaction():
                self._database.run("DELETE FROM alarms")
                for each in self._announced.values():
                    values = (each.trouble, each.item, self._mask(each.cause), each.since)
                    self._database.run("INSERT INTO alarms VALUES (?, ?, ?, ?)", *values)
                for courier in self.couriers:
                    for batch in (*courier.sender.unqueued, *self._waiting[courier.name]):
                        courier.sender.queue.put(batch)
        except RunError:
            for courier in self.couriers:
                if courier.sender.output.at_least_once:
                    courier.sender.unqueued.extend(self._waiting[courier.name])
                    self._waiting[courier.name].clear()
        else:
            self._is_unsaved = False
            for courier in self.couriers:
                courier.sender.unqueued.clear()
                self._waiting[courier.name].clear()
