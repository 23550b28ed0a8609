"""A feed's log as the engine sees it: rows that are read by cursor."""

from typing import Protocol

import polars as pl
from pydantic import JsonValue

from wakeline.core.clock import SMALL_STEP, wall_time
from wakeline.core.columns import RECEIVED
from wakeline.core.connector import Stream, Table
from wakeline.core.rejects import REJECTS, all_rejects, without_records
from wakeline.core.schema import Schema, conform
from wakeline.engine.intake.position import cursor_at
from wakeline.engine.intake.reading import Haul
from wakeline.engine.intake.writer import SCHEMA
from wakeline.store.feed_log import GONE, REJECTED, FeedLog, Mark


class Reading(Protocol):
    """How the one who reads a log wants its rows."""

    schema: Schema | None

    def refresh(self) -> None:
        """Learn the fields of all that has been logged by now."""

    def is_current(self, label: str, rows: pl.DataFrame) -> bool: ...

    def read_again(self, label: str, rows: pl.DataFrame) -> Haul: ...


def read_between(
    log: FeedLog, reading: Reading, after: Mark, through: Mark, *, has_records: bool = True
) -> Table:
    entries = log.read(after.entry, through.entry)
    reading.refresh()
    rows, rejects, gone = [], [], []
    for label, frame in entries:
        if label == REJECTED:
            rejects.append(frame if has_records else without_records(frame))
        elif label == GONE:
            gone.append(frame)
        elif reading.is_current(label, frame):
            rows.append(frame)
        else:
            haul = reading.read_again(label, frame)
            rows += haul.rows
            rejects += [each.select(REJECTS.names()) for each in haul.rejects]
    schema = reading.schema or Schema({})
    kinds = {**schema.columns, RECEIVED: pl.Int64()}
    whole = pl.concat([conform(each, kinds) for each in rows] or [pl.DataFrame(schema=kinds)])
    return Table(whole.rechunk(), schema, all_rejects(rejects), pl.concat(gone) if gone else None)


class LogStream(Stream):
    # Whether the analytic keeps what the feed has rejected, and does not only count it.
    keeps_rejects = True

    def __init__(self, log: FeedLog, taken: Mark, reading: Reading) -> None:
        self.schema = reading.schema
        self._log, self._reading, self._taken = log, reading, taken
        # What is not asked for again.
        self.done = taken

    def horizon(self, until: int) -> int | None:
        batch = self._next_batch(until)
        return batch.received if batch else None

    def take(self, now: int) -> Table | None:
        if not (batch := self._next_batch(now)):
            return None
        table = read_between(
            self._log, self._reading, self._taken, batch, has_records=self.keeps_rejects
        )
        self._taken, self.schema = batch, self._reading.schema
        return table

    @property
    def cursor(self) -> JsonValue:
        return cursor_at(self._log, self._taken)

    @property
    def derived(self) -> tuple[str, JsonValue]:
        """Which log this is, and what a `FeedReader` saved of the rows in it."""
        return str(self._log.identity), self._log.note(SCHEMA)

    def committed(self) -> None:
        self.done = self._taken

    def _next_batch(self, until: int) -> Mark | None:
        return self._log.next_batch(self._taken, until, ahead=wall_time() + SMALL_STEP)
