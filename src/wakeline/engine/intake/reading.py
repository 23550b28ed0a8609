"""Messages to typed rows, in as few calls as can be. A bad message costs no other its rows."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
import polars as pl
from pydantic import JsonValue

from wakeline.core.columns import RECEIVED
from wakeline.core.connector import Table
from wakeline.core.errors import ConfigError
from wakeline.core.frames import repeated, without
from wakeline.core.reading import InputOptions
from wakeline.core.rejects import REJECTS, all_rejects, no_rejects, reject
from wakeline.core.schema import Key, Schema, conform
from wakeline.engine.intake import decoding
from wakeline.engine.intake.decoding import SENDER, Message, Part
from wakeline.engine.intake.judging import judged
from wakeline.engine.intake.key_watch import KeyWatch
from wakeline.formats.decoders import from_rows
from wakeline.formats.decoders.tabulate import knowing
from wakeline.formats.encoders.mixed import unquoted
from wakeline.formats.records import JSON_FORMATS, NUMBER
from wakeline.formats.rows import FeedReader

# A panic in Polars is no Exception, and one message must not end its feed.
_FAILURES = (Exception, pl.exceptions.PanicException)


@dataclass
class Haul:
    """What some messages gave. Every frame has SENDER."""

    rows: list[pl.DataFrame] = field(default_factory=list)
    rejects: list[pl.DataFrame] = field(default_factory=list)
    # False if some message could not be read at all.
    is_whole: bool = True


class MessageReader:
    """For one thread at a time."""

    def __init__(self, options: InputOptions, needs: Set[Key], saved: JsonValue) -> None:
        self._options, self._needs = options, needs
        self._reader = FeedReader(options, needs, saved)
        self._reader.expects_time = True
        self.key_fields = KeyWatch()

    @property
    def schema(self) -> Schema | None:
        return self._reader.schema

    @property
    def saved(self) -> JsonValue:
        return self._reader.saved

    def read(self, messages: Sequence[Message], received: int) -> Haul:
        haul, parts = Haul(), []
        for run in decoding.runs(messages, self._options):
            parts += self._decode(run, haul)
        haul.rejects += [part.rejects for part in parts if part.rejects is not None]
        filled = (part for part in parts if len(part.senders))
        for _, alike in groupby(filled, decoding.shape_of):
            self.read_part(decoding.stacked(list(alike)), received, haul)
        return haul

    def read_rows(self, rows: Sequence[object], received: int) -> Table:
        """What a test sends, each row read as a message of its own is."""
        records = from_rows(rows, self._options)
        messages = [decoding.as_message(row, self._options) for row in rows]
        if all(messages):
            haul = self.read([Message(0, data) for data in messages if data], received)
        else:
            haul = Haul(rejects=[records.rejects])
            if count := records.frame.height:
                self.read_part(Part(records, np.zeros(count, np.int64)), received, haul)
        read = self.rows_of(haul, received)
        rejects = all_rejects(each.select(REJECTS.names()) for each in haul.rejects)
        kept = pl.DataFrame() if read is None else without(read, SENDER)
        return Table(kept, self.schema or Schema({}), rejects)

    def read_part(self, part: Part, received: int, haul: Haul) -> None:
        before, saved = self.schema, None if self.schema else self.saved

        def unsettle() -> None:
            """Records that gave no row must not settle the schema."""
            if before is None:
                expects_time = self._reader.expects_time
                self._reader = FeedReader(self._options, self._needs, saved)
                self._reader.expects_time = expects_time

        try:
            rows, rejects = self._typed(part, received)
        except _FAILURES as error:
            unsettle()
            self._after_failure(part, received, haul, error)
            return
        if self.schema:
            present = set(map(self._options.name_of, part.records.frame.columns))
            self.key_fields.saw(present, len(part.senders), rows.height, before, self.schema)
        if rows.is_empty():
            unsettle()
        haul.rows += [rows] if rows.height else []
        haul.rejects += [] if rejects is None else [rejects]

    def rows_of(self, haul: Haul, received: int) -> pl.DataFrame | None:
        """All rows of a haul in the present schema, with RECEIVED and SENDER."""
        if self.schema is None:
            return None
        kinds = {**self.schema.columns, SENDER: pl.Int64()}
        frames = [conform(rows, kinds) for rows in haul.rows] or [pl.DataFrame(schema=kinds)]
        rows = frames[0] if len(frames) == 1 else pl.concat(frames)
        return rows.hstack([repeated(RECEIVED, received, rows.height)])

    def _decode(self, run: Sequence[Message], haul: Haul) -> list[Part]:
        known = self.schema.fields.keys() if self.schema else set[str]()
        try:
            with knowing(known):
                return [decoding.decoded(run, self._options, known)]
        except _FAILURES as error:
            if half := len(run) // 2:
                return self._decode(run[:half], haul) + self._decode(run[half:], haul)
            reason = decoding.reason_for(error)
            haul.rejects.append(decoding.refused(run[0], reason))
            self.key_fields.saw_strangers(1, reason)
            haul.is_whole = False
            return []

    def _typed(self, part: Part, received: int) -> tuple[pl.DataFrame, pl.DataFrame | None]:
        """Records are numbered anew for the reader, so that its rejects say whose they are."""
        records, senders = part.records, pl.Series(SENDER, part.senders, pl.Int64)
        indexes = pl.int_range(len(senders), eager=True).alias(NUMBER)
        frame = without(records.frame, NUMBER).hstack([indexes])
        table = self._reader.read(replace(records, frame=frame, rejects=no_rejects()), received)
        assert table is not None
        numbered, max_future = replace(records, frame=frame), self._options.max_future
        table = judged(table, numbered, received, max_future, self.key_fields)
        if table.rejects.is_empty():
            return table.rows.hstack([senders]), None
        at = decoding.number_in(table.rejects["place"])
        places = f"{records.unit} " + records.frame[NUMBER].gather(at).cast(pl.String)
        rejects = table.rejects.with_columns(senders.gather(at), place=places)
        if records.derived.get("format", self._options.format) in (None, *JSON_FORMATS):
            rejects = rejects.with_columns(unquoted(rejects["record"], records.untyped))
        is_dropped = indexes.is_in(at.filter(table.rejects["dropped"]).implode())
        return table.rows.hstack([senders.filter(~is_dropped)]), rejects

    def _after_failure(self, part: Part, received: int, haul: Haul, error: BaseException) -> None:
        """Narrow it down to single records, unless it is the settings that do not fit."""
        records, senders = part.records, part.senders
        is_unfit = isinstance(error, ConfigError)
        if (half := len(senders) // 2) and not (is_unfit and senders[0] == senders[-1]):
            for piece in (slice(half), slice(half, None)):
                some = Part(replace(records, frame=records.frame[piece]), senders[piece])
                self.read_part(some, received, haul)
            return
        reason = decoding.reason_for(error)
        rejects = reject(records.frame, reason, pl.format(f"{records.unit} {{}}", NUMBER))
        haul.rejects.append(rejects.hstack([pl.Series(SENDER, senders, pl.Int64)]))
        haul.is_whole = False
        self.key_fields.saw_strangers(len(senders), reason)
