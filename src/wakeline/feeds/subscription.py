"""One analytic's cursor in a feed's log. It is the same whichever process writes the log.

- The cursor is saved in the analytic's state, in the commit of the step that took the rows. The
  host hears of it only afterwards, so it trims no row that a crash would make the analytic want.
- The schema only grows. It keeps the fields of the feed's earlier logs too, as when the feed was
  moved or its log was damaged. Without them no step below it could be built until the next row
  came, and saved rows would lose each field that this row lacked.
"""

import logging
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import reduce

import polars as pl
from pydantic import JsonValue

from wakeline.core.clock import SMALL_STEP, wall_time
from wakeline.core.errors import ConfigError, DiskFullError
from wakeline.core.schema import Key, KeyFields, Schema, common_type, conform
from wakeline.core.units import SECOND
from wakeline.engine.down_times import DownTimes
from wakeline.feeds.reader import LogReader
from wakeline.formats.rows import FeedReader
from wakeline.plugin.inputs import InputOptions, Stream, Table
from wakeline.plugin.receiving import ReceivingFeed
from wakeline.store.database import Notes
from wakeline.store.dead_letters import FeedRejects, ResendQueue
from wakeline.store.feed_log import BATCH_ROWS, SCHEMA, FeedLog, Mark
from wakeline.store.state import cursor_note

logger = logging.getLogger(__name__)

# Commits or rows a second. At either pace an analytic that stepped for each commit would never
# pause, and would save the same tracks again and again.
_CROWD_OF_COMMITS, _CROWD_OF_ROWS = 150, 200_000
_CROWD_JUDGED_OVER = SECOND // 5


@dataclass(frozen=True)
class Upstream:
    """What a subscription knows of its feed's host."""

    # Where the analytic begins, should it have no cursor in this log.
    start: Mark
    is_down: Callable[[], bool]
    # Whether the log keeps its rejected rows for good, so that the analytic only counts them.
    keeps_rejects: bool
    # Is told what has been committed. A host in another process asks for `done` instead.
    acknowledge: Callable[[Mark], None] = lambda mark: None
    # Raises what has stopped the feed, if that stops the analytic too.
    check: Callable[[], None] = lambda: None


class Subscription(Stream):
    def __init__(self, name: str, reader: LogReader, upstream: Upstream, state: Notes) -> None:
        """It goes on from the cursor that the analytic's `state` has for a feed of this name."""
        self._name, self._reader, self._upstream, self._state = name, reader, upstream, state
        log = self._log = reader.log
        self.down_times = DownTimes(upstream.is_down)

        cursor = state.note(cursor_note(name))
        saved = upstream.start if cursor is None else _resume(name, log, cursor, upstream.start)
        self._taken = saved if cursor is None else max(saved, log.trimmed())
        # What is committed, and so not asked for again.
        self.done = self._taken
        # The rows that were past the feed's `retain` while the analytic was stopped.
        self.missed = self._taken.rows - saved.rows
        # Rows from before its start, which come with the first that are taken.
        self.preloaded: Table | None = None
        # Whether the rows just taken came so fast that the next had better gather.
        self.is_crowded = False
        self._judged, self._was_crowded = self._taken, False

        # Only a feed that receives rows derives its fields from them.
        self._derives = isinstance(reader.feed, ReceivingFeed)
        self._derived = _derived_from_logs(state, name) if self._derives else {}
        others = (each for identity, each in self._derived.items() if identity != log.identity)
        self._earlier = _schema_from(others, reader.feed, reader.needs)
        self.expect(reader.schema)

    def expect(self, schema: Schema | None) -> None:
        """Take this for the schema of the log's rows, until some are taken."""
        self._logged, self.schema = schema, _joined(self._earlier, schema)
        self._has_unsaved_fields = self._derives

    def horizon(self, until: int) -> int | None:
        batch = self._next_batch(until)
        return batch.received if batch else None

    def take(self, now: int) -> Table | None:
        self._upstream.check()
        table, self.is_crowded = None, False
        if batch := self._next_batch(now):
            has_records = not self._upstream.keeps_rejects
            table = self._reader.between(self._taken, batch, has_records=has_records)
            # An analytic that is behind has no time to lose.
            is_large = batch.rows - self._taken.rows >= BATCH_ROWS * 3 // 4
            self._taken, self.is_crowded = batch, self._judge_crowd(batch) and not is_large
            if self._reader.schema is not self._logged:
                self.expect(self._reader.schema)
        if first := self.preloaded:
            self.preloaded, table = None, _after(first, table)
        if not (table and self._earlier and self.schema):
            return table
        rows = conform(table.rows, {**table.rows.schema, **self.schema.columns})
        return replace(table, rows=rows, schema=self.schema)

    @property
    def cursor(self) -> JsonValue:
        return self._log.cursor_at(self._taken)

    def committed(self) -> None:
        self.done = self._taken
        self._upstream.acknowledge(self.done)
        if self._has_unsaved_fields:
            # The next commit tries again.
            with suppress(DiskFullError):
                self._save_fields()

    def resend(self, records: Sequence[str]) -> None:
        """Pass records from the analytic's own resend queue on to the log's."""
        if self._upstream.keeps_rejects:
            FeedRejects(self._log).resend_copies(self._name, records)
        else:
            ResendQueue(self._log.database).post((None, self._name, each) for each in records)

    def _next_batch(self, until: int) -> Mark | None:
        return self._log.next_batch(self._taken, until, ahead=wall_time() + SMALL_STEP)

    def _judge_crowd(self, end: Mark) -> bool:
        if (span := abs(end.received - self._judged.received)) >= _CROWD_JUDGED_OVER:
            commits, rows = end.entry - self._judged.entry, end.rows - self._judged.rows
            calm_s = max(commits / _CROWD_OF_COMMITS, rows / _CROWD_OF_ROWS)
            self._was_crowded = span < calm_s * SECOND
            self._judged = end
        return self._was_crowded

    def _save_fields(self) -> None:
        identity, derived = str(self._log.identity), self._log.note(SCHEMA)
        if derived not in (None, self._derived.get(identity)):
            self._state.set_note(_fields_note(self._name), self._derived | {identity: derived})
            self._derived[identity] = derived
        self._has_unsaved_fields = False


def with_remembered_fields(
    schema: Schema | None, state: Notes, name: str, feed: InputOptions, needs: Set[Key]
) -> Schema | None:
    """A feed's schema, with the fields of every log of it that an analytic has read."""
    return _joined(_schema_from(_derived_from_logs(state, name).values(), feed, needs), schema)


def _resume(name: str, log: FeedLog, cursor: JsonValue, otherwise: Mark) -> Mark:
    """It may lie before the first row that is kept."""
    if (mark := log.mark_of(cursor)) is None:
        logger.warning("The log of '%s' was removed, and with it any rows that waited there.", name)
        return otherwise
    with log.database.reading():
        if mark.entry < log.trimmed().entry or log.mark_at(mark.entry) == mark:
            return mark
        # The log is a restored copy, which has given the same numbers to other rows.
        logger.warning("The log of '%s' is older than this analytic's state.", name)
        return log.received_by(mark.received)


def _after(first: Table, table: Table | None) -> Table:
    if table is None:
        return first
    return replace(table, rows=pl.concat([conform(first.rows, table.rows.schema), table.rows]))


def _fields_note(feed: str) -> str:
    return f"fields of {feed}"


def _derived_from_logs(state: Notes, feed: str) -> dict[str, JsonValue]:
    """By each log of a feed that the analytic has read, what a `FeedReader` saved of its rows."""
    noted = state.note(_fields_note(feed))
    return noted if isinstance(noted, dict) else {}


def _schema_from(
    derived: Iterable[JsonValue], feed: InputOptions, needs: Set[Key]
) -> Schema | None:
    """Under the feed's settings as they are now, which may rename, drop or retype a field."""
    schemas = []
    for saved in derived:
        with suppress(ConfigError):
            schemas.append(FeedReader(feed, needs, saved).schema)
    return reduce(_joined, schemas, None)


def _joined(earlier: Schema | None, later: Schema | None) -> Schema | None:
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
