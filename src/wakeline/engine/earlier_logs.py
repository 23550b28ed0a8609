"""A feed keeps its fields when its log is replaced, as when it is moved or was damaged.

Without them no step below it could be built until the next row came, and saved rows would lose
each field that this row lacked.
"""

from collections.abc import Iterable, Set
from contextlib import suppress
from dataclasses import asdict, replace
from functools import reduce

from pydantic import JsonValue

from wakeline.core.connector import Stream, Table
from wakeline.core.errors import ConfigError, DiskFullError
from wakeline.core.reading import InputOptions
from wakeline.core.schema import Key, KeyFields, Schema, common_type, conform
from wakeline.engine.intake.log_stream import LogStream
from wakeline.formats.rows import FeedReader
from wakeline.store.checkpoints import Checkpoints
from wakeline.store.notes import KeepsNotes


def derived_from_logs(store: KeepsNotes, feed: str) -> dict[str, JsonValue]:
    """By each log of a feed that the analytic has read, what a `FeedReader` saved of its rows."""
    noted = store.note(_note(feed))
    return noted if isinstance(noted, dict) else {}


def schema_from(derived: Iterable[JsonValue], feed: InputOptions, needs: Set[Key]) -> Schema | None:
    """Under the feed's settings as they are now, which may rename, drop or retype a field."""
    schemas = []
    for saved in derived:
        with suppress(ConfigError):
            schemas.append(FeedReader(feed, needs, saved).schema)
    return reduce(joined, schemas, None)


def joined(earlier: Schema | None, later: Schema | None) -> Schema | None:
    """With the fields of both, in types that hold the values of both."""
    if not (earlier and later):
        return earlier or later
    columns, mixed = {**earlier.columns, **later.columns}, set()
    for name in earlier.columns.keys() & later.columns.keys():
        if len(kinds := {earlier.columns[name], later.columns[name]}) > 1:
            columns[name] = common_type(kinds) or columns[name]
            mixed.add(name)
    keys = asdict(earlier.keys) | {key: name for key, name in asdict(later.keys).items() if name}
    schema = replace(later, columns=columns, keys=KeyFields(**keys), mixed=later.mixed | mixed)
    return schema.inheriting(earlier)


class ContinuedStream(Stream):
    """The rows of a feed's log, with the fields of its earlier logs too."""

    def __init__(
        self, name: str, stream: LogStream, feed: InputOptions, needs: Set[Key], store: Checkpoints
    ) -> None:
        self._name, self._stream, self._store = name, stream, store
        self._derived, (own, _) = derived_from_logs(store, name), stream.derived
        others = (saved for log, saved in self._derived.items() if log != own)
        self._earlier = schema_from(others, feed, needs)
        self.schema = joined(self._earlier, stream.schema)
        self._is_noted = False

    def horizon(self, until: int) -> int | None:
        return self._stream.horizon(until)

    def take(self, now: int) -> Table | None:
        before, table = self._stream.schema, self._stream.take(now)
        if self._stream.schema is not before:
            self.schema, self._is_noted = joined(self._earlier, self._stream.schema), False
        if not (table and self._earlier and self.schema):
            return table
        rows = conform(table.rows, {**table.rows.schema, **self.schema.columns})
        return replace(table, rows=rows, schema=self.schema)

    @property
    def cursor(self) -> JsonValue:
        return self._stream.cursor

    def committed(self) -> None:
        self._stream.committed()
        if self._is_noted:
            return
        log, saved = self._stream.derived
        # The next commit tries again.
        with suppress(DiskFullError):
            if saved not in (None, self._derived.get(log)):
                self._store.set_note(_note(self._name), self._derived | {log: saved})
                self._derived[log] = saved
            self._is_noted = True


def _note(feed: str) -> str:
    return f"fields of {feed}"
