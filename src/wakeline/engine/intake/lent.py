"""A feed whose log the server writes, for several analytics to read."""

from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from typing import Any

import polars as pl
from pydantic import JsonValue

from wakeline.core.columns import is_hidden
from wakeline.core.connector import Feed, Recording, Table
from wakeline.core.receiving import ReceivingFeed
from wakeline.core.rejects import reject
from wakeline.core.schema import KEY_COLUMNS, Key, Schema, common_type, conform
from wakeline.engine.intake.down_times import DownTimes
from wakeline.engine.intake.edits import Labels, read_again
from wakeline.engine.intake.log_stream import LogStream, Reading
from wakeline.engine.intake.position import resume
from wakeline.engine.intake.reading import Haul, MessageReader
from wakeline.engine.intake.writer import SCHEMA
from wakeline.store.feed_log import FeedLog, Mark
from wakeline.store.schemas import StoredSchema

# Notes in the log: the keys that the writer insists on, and the schema of a feed that makes rows.
NEEDS, TYPED = "needs", "typed"


def reading_of(log: FeedLog, feed: Feed | Recording, needs: Set[Key]) -> Reading:
    return _Decoded(log, feed, needs) if isinstance(feed, ReceivingFeed) else _Typed(log)


class LentStream(LogStream):
    keeps_rejects = False

    def __init__(
        self,
        name: str,
        log: FeedLog,
        reading: Reading,
        cursor: JsonValue,
        start: Mark,
        *,
        is_down: Callable[[], bool],
        resend: Callable[[Sequence[str]], object],
    ) -> None:
        """`start` is where the server has placed the analytic, should it have no cursor here."""
        taken = start if cursor is None else resume(name, log, cursor, start)
        kept = taken if cursor is None else max(taken, log.trimmed())
        # The rows that were past the feed's `retain` while the analytic was stopped.
        self.missed = kept.rows - taken.rows
        super().__init__(log, kept, reading)
        self.down_times, self.resend = DownTimes(is_down), resend
        # Rows from before its start, which come with the first that are taken.
        self.earlier: Table | None = None

    def take(self, now: int) -> Table | None:
        table, earlier, self.earlier = super().take(now), self.earlier, None
        if not (table and earlier):
            return table or earlier
        return replace(
            table, rows=pl.concat([conform(earlier.rows, table.rows.schema), table.rows])
        )


class _Decoded:
    """The writer's rows serve as they are, unless the reader has other settings or more needs."""

    def __init__(self, log: FeedLog, feed: ReceivingFeed, needs: Set[Key]) -> None:
        self._log, self._feed, self._needs = log, feed, needs
        self._noted: object = ()
        self.schema: Schema | None = None
        self.refresh()

    def refresh(self) -> None:
        saved = self._log.note(SCHEMA)
        their_needs: Any = self._log.note(NEEDS) or []
        if (saved, their_needs) == self._noted:
            return
        self._noted, self._labels = (saved, their_needs), Labels(self._feed, {*their_needs})
        self._reader = MessageReader(self._feed, {*their_needs, *self._needs}, saved)
        # Where a needed key cannot be derived, the step that needs it is the one to say so.
        schema = self._reader.schema or MessageReader(self._feed, {*their_needs}, saved).schema
        self._learn(schema)

    def is_current(self, label: str, rows: pl.DataFrame) -> bool:
        has_keys = all(KEY_COLUMNS[key] in rows for key in self._needs)
        return has_keys and self._labels.is_current(label)

    def read_again(self, label: str, rows: pl.DataFrame) -> Haul:
        haul = read_again(label, rows, self._reader)
        self._learn(self._reader.schema)
        return haul

    def _learn(self, schema: Schema | None) -> None:
        """A schema only grows, also where rows that were read again have made it."""
        if schema and (known := self.schema):
            kept = {
                name: kind
                for name, kind in known.fields.items()
                if name not in schema.columns
                or (name in known.derived and common_type([kind, schema.columns[name]]) == kind)
            }
            schema = schema.with_columns(kept).inheriting(known)
        self.schema = schema or self.schema


class _Typed:
    def __init__(self, log: FeedLog) -> None:
        self._log = log
        self._digest: JsonValue = None
        self.schema: Schema | None = None
        self.refresh()

    def refresh(self) -> None:
        if (digest := self._log.note(TYPED)) != self._digest:
            self._digest = digest
            self.schema = StoredSchema.load(self._log.database, str(digest)).schema

    def is_current(self, label: str, rows: pl.DataFrame) -> bool:
        kinds = self.schema.columns if self.schema else {}
        return all(rows.schema.get(name) == kind for name, kind in kinds.items())

    def read_again(self, label: str, rows: pl.DataFrame) -> Haul:
        fields = rows.select(name for name in rows.columns if not is_hidden(name))
        return Haul(rejects=[reject(fields, "The row is from before the feed was edited.")])
