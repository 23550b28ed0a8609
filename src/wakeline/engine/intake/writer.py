"""Writes what several senders have put, in one commit, and counts the rows of each."""

from collections.abc import Mapping, Sequence, Set
from copy import copy
from dataclasses import dataclass
from threading import Lock
from typing import Literal

import numpy as np
import polars as pl
from pydantic import JsonValue

from wakeline.core.columns import TRACK
from wakeline.core.frames import without
from wakeline.core.receiving import Receipt, ReceivingFeed
from wakeline.core.rejects import SENT_AGAIN
from wakeline.core.schema import Key, Schema
from wakeline.engine.intake import replies
from wakeline.engine.intake.decoding import SENDER, Message, refused
from wakeline.engine.intake.edits import Labels, read_again
from wakeline.engine.intake.reading import Haul, MessageReader
from wakeline.store.feed_deliveries import FeedDeliveries
from wakeline.store.feed_keys import FeedKeys
from wakeline.store.feed_log import GONE, REJECTED, FeedLog
from wakeline.store.mailbox import Mailbox

# What the log keeps beside its entries.
SCHEMA, CURSOR, REPLY, REPLY_REJECTS = "schema", "cursor", "reply", "rejects of the reply"
_NO_TRACKS = pl.Series(dtype=pl.String)


@dataclass(frozen=True)
class Put:
    messages: Sequence[bytes]
    cursor: JsonValue = None
    key: str | None = None
    reply: Literal["rows", "snapshot"] | None = None
    is_resent: bool = False
    # The last number in the log's mailbox that the messages are from.
    mail: int | None = None
    # Why the feed itself refuses the messages.
    refusal: str | None = None
    deliveries: Mapping[int, str] | None = None


class LogWriter:
    def __init__(self, log: FeedLog, feed: ReceivingFeed, needs: Set[Key]) -> None:
        self._log, self.keys, self.labels = log, FeedKeys(log.database), Labels(feed, needs)
        self.mailbox, self.deliveries = Mailbox(log.database), FeedDeliveries(log.database)
        self._saved, self.cursor = log.note(SCHEMA), log.note(CURSOR)
        self._reply, self._reply_rejects = log.frame(REPLY), log.frame(REPLY_REJECTS)
        # Of the rows in the last commit, unless they were sent again.
        self.tracks_heard = _NO_TRACKS
        self._reader, self._reading = MessageReader(feed, needs, self._saved), Lock()
        # Has every field of every logged row: it is set before a reader can see the row.
        self.schema: Schema | None = self._reader.schema

    @property
    def key_trouble(self) -> str:
        return self._reader.key_fields.trouble or self._reader.key_fields.track_trouble

    @property
    def is_keyless(self) -> bool:
        """Whether the trouble is the whole feed's."""
        return bool(self._reader.key_fields.trouble)

    def write(self, puts: Sequence[Put]) -> list[Receipt]:
        """A reply comes alone, and no two puts have the same key."""
        # What one reply ends and the next brings back must not be at the same time.
        received = self._log.receipt_time(is_apart=bool(puts[0].reply))
        with self._reading:
            haul = self._read(puts, received)
            rows = self._reader.rows_of(haul, received)
            schema, saved = self._reader.schema, self._reader.saved
        entries, reply, reply_rejects = [], self._reply, self._reply_rejects
        rejects = every_reject = pl.concat(haul.rejects) if haul.rejects else None
        if rejects is not None and (again := [n for n, put in enumerate(puts) if put.is_resent]):
            place = pl.when(pl.col(SENDER).is_in(again)).then(pl.lit(SENT_AGAIN)).otherwise("place")
            rejects = rejects.with_columns(place=place)
        if puts[0].reply:
            rejects, reply_rejects = replies.new_rejects(rejects, reply_rejects)
        if schema and rows is not None:
            if puts[0].reply:
                unread = replies.unread(every_reject, rejects) if haul.is_whole else None
                is_snapshot = puts[0].reply == "snapshot"
                changes = replies.compare(
                    rows, reply, schema, received, unread, is_snapshot=is_snapshot
                )
                rows, reply = changes.rows, changes.remembered
                entries += [] if changes.gone is None else [(GONE, changes.gone)]
            entries.append((self.labels.of(schema), without(rows, SENDER)))
        if rejects is not None:
            entries.append((REJECTED, rejects.sort(SENDER, maintain_order=True).drop(SENDER)))
        receipts = _receipts(len(puts), rows, rejects)
        cursor = next((put.cursor for put in puts[::-1] if put.cursor is not None), self.cursor)
        keys = {put.key: each for put, each in zip(puts, receipts, strict=True) if put.key}

        with self._log.appending(entries, received):
            if saved != self._saved:
                self._log.set_note(SCHEMA, saved)
            if any(put.cursor is not None for put in puts):
                self._log.set_note(CURSOR, cursor)
            if not _is_same(reply, self._reply):
                self._log.set_frame(REPLY, reply)
            if not _is_same(reply_rejects, self._reply_rejects):
                self._log.set_frame(REPLY_REJECTS, reply_rejects)
            if keys:
                self.keys.add(keys, received)
            for deliveries in filter(None, (put.deliveries for put in puts)):
                self.deliveries.add(deliveries)
            for through in filter(None, (put.mail for put in puts)):
                self.mailbox.remove(through)
            with self._reading:
                self.schema = self._reader.schema
        self._saved, self.cursor, self._reply = saved, cursor, reply
        self._reply_rejects = reply_rejects
        is_new = rows is not None and TRACK in rows and not all(put.is_resent for put in puts)
        self.tracks_heard = rows[TRACK] if rows is not None and is_new else _NO_TRACKS
        return receipts

    def refresh(self) -> None:
        """The writer's own schema is never behind the log."""

    def is_current(self, label: str, rows: pl.DataFrame) -> bool:
        return self.labels.is_current(label)

    def read_again(self, label: str, rows: pl.DataFrame) -> Haul:
        with self._reading:
            haul = read_again(label, rows, self._reader)
            self.schema = self._reader.schema
        return haul

    def _read(self, puts: Sequence[Put], received: int) -> Haul:
        messages = [
            Message(sender, data, put.is_resent)
            for sender, put in enumerate(puts)
            for data in (() if put.refusal else put.messages)
        ]
        watch = self._reader.key_fields
        if all(put.is_resent for put in puts):
            # Old records say nothing of what the sender sends now.
            self._reader.key_fields = copy(watch)
        try:
            haul = self._reader.read(messages, received)
        finally:
            self._reader.key_fields = watch
        for sender, put in enumerate(puts):
            if put.refusal:
                haul.rejects += [refused(Message(sender, m), put.refusal) for m in put.messages]
        return haul


def _receipts(
    senders: int, rows: pl.DataFrame | None, rejects: pl.DataFrame | None
) -> list[Receipt]:
    accepted = rejected = np.zeros(senders, np.intp)
    if rows is not None:
        accepted = np.bincount(rows[SENDER].to_numpy(), minlength=senders)
    if rejects is not None:
        dropped = rejects[SENDER].filter(rejects["dropped"])
        rejected = np.bincount(dropped.to_numpy(), minlength=senders)
    return list(map(Receipt, accepted.tolist(), rejected.tolist()))


def _is_same(one: pl.DataFrame | None, other: pl.DataFrame | None) -> bool:
    return one is other or (one is not None and other is not None and one.equals(other))
