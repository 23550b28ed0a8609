"""The engine's side of delivery: it queues a step's rows, and starts and ends the sink workers.

Invariants:

- Rows are queued inside the step's transaction, so they exist exactly if the step counts.
- Each output has a queue and a thread of its own. One that is slow or down holds up no other, and
  the engine only for its head start.
- A queue belongs to an output's name. Its rows are kept while there is no output of that name.
- An alarm's start and its end are queued once each, in one transaction with the list of alarms that
  are on. So a restart neither repeats the start nor loses the end.
"""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from threading import Event, Lock, Thread
from typing import Any

import numpy as np
import polars as pl

from wakeline.core.alarms import Alarm, Alarms, Trouble
from wakeline.core.clock import wall_time
from wakeline.core.columns import INSTANT, RESULT, STAMPS
from wakeline.core.errors import DiskFullError, RunError
from wakeline.core.frames import series_of, with_series
from wakeline.core.schema import Schema
from wakeline.engine.batch import blaming
from wakeline.engine.saved_steps import latest_steps
from wakeline.engine.sinks import timing
from wakeline.engine.sinks.worker import Sink, SinkWorker
from wakeline.plugin.output import Delivery, FreshStart, Output, StillQueuedError
from wakeline.store.database import Database
from wakeline.store.dead_letters import ResendQueue
from wakeline.store.queues import ROW_ID, Queue, QueuedRows, Queues, StoredSchema
from wakeline.store.state import StateStore

log = logging.getLogger(__name__)

_TEXTS = ("analytic", "alarm", "item", "status", "cause")
ALARM_SCHEMA = Schema(
    {
        **dict.fromkeys(_TEXTS, pl.String()),
        **dict.fromkeys(("since", "event_time"), INSTANT),
        **dict.fromkeys(STAMPS, pl.Int64()),
    }
)


LONG_QUEUE = 500_000
_LOOK_EVERY_S = 0.02
# Before an output's name, a note of the steps whose rows it has had without a break.
_FOLLOWS = "follows/"


class Outbox:
    def __init__(
        self,
        outputs: Mapping[str, Output],
        store: StateStore,
        folder: Path,
        alarms: Alarms,
        mask: Callable[[str], str] = str,
        *,
        has_every_output: bool = True,
        clock: Callable[[], int] | None = wall_time,
        correct_late: int = Delivery.correct_late,
    ) -> None:
        """`mask` takes secrets out of the errors and reasons that are shown or stored. A row's
        age goes by `clock`, of which a replay has none."""
        self._queues, self._mailbox = Queues(store.database), ResendQueue(store.database)
        self._alarms, self._mask, self._has_every_output = alarms, mask, has_every_output
        self._workers: dict[str, SinkWorker] = {}
        for name, output in outputs.items():
            queue = self._queues.of(name, store.identity)
            delivery = Delivery(queue.epoch, folder / "outputs" / queue.identity, correct_late)
            sink = Sink(output, queue, delivery, mask, clock)
            self._workers[name] = SinkWorker(sink, alarms, mask)
        self._store, self._is_real_time = store, clock is not None
        self._fresh_starts: dict[str, FreshStart] = {}
        self._router: _AlarmRouter | None = None
        self._have_new_rows: set[str] = set()
        self._is_prepared = self._is_open = False

    def route_alarms(self, outputs: Sequence[str], analytic: str) -> None:
        """Before `open`. Restores the alarms that were on when the last run ended."""
        if workers := [self._workers[name] for name in outputs]:
            database = self._queues.database
            self._router = _AlarmRouter(self._alarms, workers, database, analytic, self._mask)
        # A disk that was full counts as full until every output has tried it.
        if full := self._alarms.active.get(("disk_full", "")):
            for name in self._workers:
                self._alarms.start("disk_full", name, full.cause)

    def open(self, schemas: Mapping[str, Schema]) -> None:
        """Start the outputs, or go on with new schemas. Queued rows keep the one they had."""
        self.prepare(schemas)
        if not self._is_open:
            self._start()

    def prepare(self, schemas: Mapping[str, Schema]) -> None:
        """Rows may now be enqueued. None is sent before `open`."""
        for name, schema in schemas.items():
            sink = self._workers[name].sink
            with blaming(name):
                sink.output.sent_schema(schema)
            sink.current = StoredSchema.of(schema)
            if start := sink.output.fresh_start(schema):
                self._fresh_starts[name] = start
        for name, worker in () if self._is_prepared else self._workers.items():
            # An output that has worked before may well work again, and must stop no other.
            passing = RunError if worker.sink.queue.status().enqueued else DiskFullError
            with blaming(name), suppress(passing):
                worker.sink.prepare()
        self._is_prepared = True

    def enqueue(self, rows: Mapping[str, pl.DataFrame]) -> Mapping[str, int]:
        """Inside the step's transaction, which may be rolled back and tried again.

        Returns how many corrections each output does not take.
        """
        declined = {}
        for name, start in self._fresh_starts.items():
            self._start_afresh_if_due(name, start)
        for name, each in rows.items():
            sink = self._workers[name].sink
            assert sink.current, f"'{name}' was not opened"
            if (admitted := sink.output.admitted(each)).height:
                is_apart = sink.output.keeps_rows_apart
                own = admitted if is_apart else _made_its_own(admitted, sink.queue)
                sink.queue.put(QueuedRows(own, sink.current))
                self._have_new_rows.add(name)
            declined[name] = each.height - admitted.height
        return declined

    def deliver(self, now: int) -> None:
        """After each step: all rows up to `now` on the analytic's clock are committed."""
        for worker in self._workers.values():
            worker.now = now
        started = []
        while self._have_new_rows:
            worker = self._workers[self._have_new_rows.pop()]
            if worker.is_idle.is_set():
                worker.is_idle.clear()
                started.append(worker)
            worker.wake.set()
        # Beside the next step they would wait for the interpreter and the file at each turn.
        deadline = time.monotonic() + timing.HEAD_START
        for worker in started if self._is_real_time else ():
            worker.is_idle.wait(deadline - time.monotonic())
        self._watch()

    def take_resends(self) -> AbstractContextManager[Mapping[str, list[str]]]:
        """Rejected records that were handed back, by feed. Gone once the block ends."""
        return self._mailbox.take()

    @property
    def health(self) -> dict[str, Any]:
        return {
            name: {
                "queued": worker.sink.queue.status().queued,
                "last_error": worker.error,
                "undelivered": worker.sink.queue.count_undelivered(),
            }
            for name, worker in self._workers.items()
        }

    @property
    def is_behind(self) -> bool:
        """Whether an output that works has a long queue."""
        return any(
            worker.error is None
            and ("output_stuck", name) not in self._alarms.active
            and worker.sink.queue.status().queued > LONG_QUEUE
            for name, worker in self._workers.items()
        )

    def finish(
        self, *, is_final: bool, stop: Event | None = None, patience: float | None = None
    ) -> int:
        """Deliver what can be delivered before the run ends. Returns the rows that stay queued.

        If `is_final`, and until `stop` is set, an output has for as long as it keeps taking rows;
        a failing one has `patience` seconds.
        """
        patience = timing.AT_END if patience is None else patience
        # Outputs for alarms end last, since the others may yet raise or end an alarm.
        late = self._router.workers if self._router else ()
        queue_alarms = self._router.flush if self._router else lambda: None
        for workers in ([each for each in self._workers.values() if each not in late], late):
            for worker in workers:
                worker.finish(queue_alarms, is_final=is_final)
            self._wait_for(workers, patience if is_final else None, stop or Event())
        self.close()
        self._watch()
        return sum(map(self._report_left, self._workers.values()))

    def drain(self, patience: float | None = None) -> None:
        """For a batch run, in place of `open` and `finish`. Fails unless every row was taken."""
        before = self.health
        self.open({})
        self.deliver(wall_time())
        self.finish(is_final=True, patience=patience)
        for name, after in self.health.items():
            # To set aside an old row is what `max_age` asked for.
            aside = after["undelivered"] - self._workers[name].sink.too_old
            refused = max(aside - before[name]["undelivered"], 0)
            if after["queued"] or refused or after["last_error"]:
                with blaming(name):
                    raise StillQueuedError(after["queued"], refused, after["last_error"])

    def close(self) -> None:
        if self._router:
            self._router.stop()
        workers, deadline = self._workers.values(), time.monotonic() + timing.AT_STOP
        running = [each for each in workers if each.is_alive() and not each.is_stopped]
        for worker in workers:
            worker.stop()
            if worker.ident is None:
                worker.sink.close()
        for worker in running:
            worker.join(max(deadline - time.monotonic(), 0))

    def _start_afresh_if_due(self, output: str, start: FreshStart) -> None:
        saved, sink = latest_steps(self._store.database), self._workers[output].sink
        # A step keeps its id through a rename.
        steps = sorted(f"{saved[name].tool} {saved[name].id}" for name in start.steps)
        if (before := self._store.note(_FOLLOWS + output)) == steps:
            return
        self._store.set_note(_FOLLOWS + output, steps)
        goes_on = isinstance(before, list) and all(each in steps for each in before)
        if sink.current and sink.queue.status().enqueued and not goes_on:
            sink.queue.put(QueuedRows(start.rows, sink.current))
            self._have_new_rows.add(output)

    def _start(self) -> None:
        self._is_open = True
        if self._has_every_output:
            self._note_removed()
        for worker in self._workers.values():
            worker.start()
        if self._router:
            self._router.start()

    def _note_removed(self) -> None:
        """Of the queues that an edit has left with no output."""
        stranded: dict[tuple[Trouble, str], str] = {}
        for queue in self._queues.all():
            if queue.output in self._workers:
                continue
            if self._store.note(_FOLLOWS + queue.output):
                self._store.set_note(_FOLLOWS + queue.output, None)
            if queued := queue.status().queued:
                cause = f"{queued:,} row(s) wait for it, and go on once an output has this name."
                stranded["rows_stranded", queue.output] = f"There is no such output now. {cause}"
            for trouble in ("output_stuck", "recipient_stuck", "rows_refused"):
                self._alarms.end(trouble, queue.output)
            if kept := queued + queue.count_undelivered():
                log.warning(
                    "There is no output '%s' any more. Its rows (%s) are kept until there is one;"
                    " `wakeline rejected` lists them.",
                    *(queue.output, f"{kept:,}"),
                )
        self._alarms.keep(["rows_stranded"], stranded)

    def _wait_for(self, workers: Sequence[SinkWorker], patience: float | None, stop: Event) -> None:
        began = time.monotonic()
        deadline = began + timing.AT_STOP

        def has_time(worker: SinkWorker) -> bool:
            now = time.monotonic()
            if patience is None or stop.is_set():
                return now < deadline
            allowed = patience if worker.error else max(patience, timing.PATIENCE)
            return now - max(worker.trying_since or now, began) < allowed

        while busy := [each for each in workers if each.is_alive() and has_time(each)]:
            busy[0].join(_LOOK_EVERY_S)
            self._watch()

    def _report_left(self, worker: SinkWorker) -> int:
        queued = worker.sink.queue.status().queued
        with blaming(worker.name):
            if queued:
                cause = f" {worker.error}" if worker.error else ""
                log.warning("Rows still queued for the next run: %s.%s", f"{queued:,}", cause)
            elif worker.error:
                log.warning("The next run will finish what is left. %s", worker.error)
            if refused := worker.sink.queue.count_undelivered():
                log.warning("Undelivered rows: %s. `wakeline rejected` lists them.", f"{refused:,}")
        return queued

    def _watch(self) -> None:
        """Raises the error that has ended a worker, if one has."""
        for worker in self._workers.values():
            if worker.fatal:
                raise worker.fatal
            worker.watch()


def _made_its_own(rows: pl.DataFrame, queue: Queue) -> pl.DataFrame:
    """Two analytics may read one feed and write one table, and must not correct each other."""
    if RESULT not in rows:
        return rows
    own = series_of(RESULT, np.array([int(queue.identity, 16)], np.uint64))
    return with_series(rows, rows[RESULT] ^ own)


class _AlarmRouter(Thread):
    """Makes a row of each alarm's start and end, for the outputs with `from: alarms`.

    It has a thread of its own, since the engine stands still while the disk is full.
    """

    def __init__(
        self,
        alarms: Alarms,
        workers: Sequence[SinkWorker],
        database: Database,
        analytic: str,
        mask: Callable[[str], str],
    ) -> None:
        super().__init__(name="alarms", daemon=True)
        self._alarms, self.workers, self._database = alarms, workers, database
        self._analytic, self._mask = analytic, mask
        self._stored = StoredSchema.of(ALARM_SCHEMA)
        self._changes: deque[tuple[Alarm, bool, int]] = deque()
        # Rows that are not in their queue yet, by output.
        self._waiting: dict[str, list[QueuedRows]] = {each.name: [] for each in workers}
        self._wake, self._flushing = Event(), Lock()
        self._is_stopped = self._is_unsaved = False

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
                for worker in self.workers:
                    worker.wake.set()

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
        for worker in self.workers:
            row_id = pl.lit(f"{worker.sink.queue.identity}-{secrets.token_hex(8)}")
            batch = QueuedRows(row.with_columns(row_id.alias(ROW_ID)), self._stored)
            self._waiting[worker.name].append(batch)
        self._is_unsaved = True

    def _save(self) -> None:
        """Until this succeeds, outputs that can send from memory do."""
        try:
            with self._database.transaction():
                self._database.run("DELETE FROM alarms")
                for each in self._announced.values():
                    values = (each.trouble, each.item, self._mask(each.cause), each.since)
                    self._database.run("INSERT INTO alarms VALUES (?, ?, ?, ?)", *values)
                for worker in self.workers:
                    for batch in (*worker.sink.unqueued, *self._waiting[worker.name]):
                        worker.sink.queue.put(batch)
        except RunError:
            for worker in self.workers:
                if worker.sink.output.at_least_once:
                    worker.sink.unqueued.extend(self._waiting[worker.name])
                    self._waiting[worker.name].clear()
        else:
            self._is_unsaved = False
            for worker in self.workers:
                worker.sink.unqueued.clear()
                self._waiting[worker.name].clear()
