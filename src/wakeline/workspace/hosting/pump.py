"""Writes to a log the rows of a feed that makes them itself: a simulator or a replay."""

from collections.abc import Callable, Iterator
from threading import Event, Thread

import polars as pl
from pydantic import JsonValue

from wakeline.core.clock import wall_time
from wakeline.core.columns import NOW, RECEIVED
from wakeline.core.connector import GeneratedFeed, Recording, Table
from wakeline.core.errors import RunError, WakelineError, under, unexpected
from wakeline.core.schema import Schema
from wakeline.core.units import to_datetime
from wakeline.engine.inflow import Replays
from wakeline.engine.intake.edits import Labels
from wakeline.engine.intake.lent import TYPED
from wakeline.engine.intake.writer import CURSOR
from wakeline.engine.outcome import Counts, Outcome
from wakeline.store.feed_log import REJECTED, FeedLog
from wakeline.store.schemas import StoredSchema

_IDLE_WAIT_S = 0.1
_RETRY_S = 5.0

# Rows and the cursor after them; None while none are due.
Batches = Iterator[tuple[Table, JsonValue] | None]


class Pump:
    def __init__(
        self, name: str, feed: GeneratedFeed | Recording, log: FeedLog, wake: Callable[[], None]
    ) -> None:
        self._name, self._feed, self._log, self._wake = name, feed, log, wake
        self._stop, self._thread = Event(), Thread(target=self._run, daemon=True)
        self._state, self._accepted = "stopped", 0
        self.fatal: WakelineError | None = None
        if isinstance(feed, GeneratedFeed):
            with log.database.transaction():
                self._note_schema(feed.connect(frozenset(), None).schema or Schema({}))

    def start(self) -> None:
        self._state = "connecting"
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()
        self._state = "stopped"

    @property
    def is_down(self) -> bool:
        return self._state != "connected"

    @property
    def health(self) -> dict[str, JsonValue]:
        last_row = to_datetime(self._log.end.received).isoformat() if self._accepted else None
        counts = {"accepted": self._accepted, "rejected": self._log.rejected}
        cause = self.fatal.message if self.fatal else None
        return {"state": self._state, "cause": cause, "last_row": last_row, **counts}

    def _run(self) -> None:
        while True:
            try:
                with under("feeds", self._name):
                    self._pump()
                return
            except WakelineError as error:
                self.fatal = error
            except Exception as error:
                self.fatal = RunError(unexpected(error))
            self._state = "down"
            if self._stop.wait(_RETRY_S):
                return

    def _pump(self) -> None:
        feed, cursor = self._feed, self._log.note(CURSOR)
        batches = _played(feed, cursor) if isinstance(feed, Recording) else _generated(feed, cursor)
        for batch in batches:
            self._state, self.fatal = "connected", None
            if batch:
                self._append(*batch)
            if self._stop.wait(0 if batch else _IDLE_WAIT_S):
                return
        self._state, self.fatal = "ended", None

    def _append(self, table: Table, cursor: JsonValue) -> None:
        received = self._log.receipt_time()
        rows = table.rows.with_columns(pl.lit(received, pl.Int64).alias(RECEIVED))
        label = Labels(self._feed, frozenset()).of(table.schema)
        with self._log.appending([(label, rows), (REJECTED, table.rejects)], received):
            self._log.set_note(CURSOR, cursor)
            self._note_schema(table.schema)
        self._accepted += rows.height
        self._wake()

    def _note_schema(self, schema: Schema) -> None:
        stored = StoredSchema.of(schema)
        stored.save(self._log.database)
        self._log.set_note(TYPED, stored.digest)


def _generated(feed: GeneratedFeed, cursor: JsonValue) -> Batches:
    stream = feed.connect(frozenset(), cursor)
    while not stream.ended:
        table = stream.take(wall_time())
        yield (table, stream.cursor) if table else None


def _played(feed: Recording, cursor: JsonValue) -> Batches:
    """The cursor is the recording's time."""
    whole, until = feed.load(frozenset()), cursor if isinstance(cursor, int) else None
    replay = Replays({"": whole}, feed.pace, until)
    rejects = whole.rejects if until is None else whole.rejects.clear()
    while not replay.ended:
        arrivals = replay.take(replay.wall_time(), Outcome(), Counts())
        if not arrivals.rows:
            yield None
            continue
        yield Table(arrivals.rows[""].drop(NOW), whole.schema, rejects), arrivals.now
        rejects = rejects.clear()
