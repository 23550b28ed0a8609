"""From a sender's message to the feed's log.

    LogInbox.put or .offer -> a queue -> LogInbox._write -> LogWriter.write -> FeedLog.appending

- A sender gets its receipt only once its rows are on disk.
- Senders queue up, and one thread writes for all who wait, so one commit serves many.
- That commit holds the rows, the rejects, the schema, the connector's cursor and the idempotency
  keys. A crash leaves all of them or none.
- Records from the resend queue go in before any newer message.
- Small messages with nothing to judge in them pass by the general decoder, in `_write_plain`.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, filterfalse, groupby, islice, repeat
from operator import attrgetter
from threading import Event, Lock
from typing import Literal

import numpy as np
import polars as pl
from pydantic import JsonValue

from wakeline.core.clock import wall_time
from wakeline.core.columns import ID, RECEIVED, TRACK
from wakeline.core.errors import DiskFullError, under, unexpected
from wakeline.core.frames import frame_of, repeated, without
from wakeline.core.rejects import SENT_AGAIN
from wakeline.core.schema import Key
from wakeline.feeds import replies
from wakeline.feeds.decoding import DecodedBatch, Labels, MessageDecoder
from wakeline.feeds.health import FeedMonitor
from wakeline.feeds.messages import SENDER, RawMessage, as_sent, refused
from wakeline.formats.decoders.packing import PACKED
from wakeline.plugin.receiving import Answer, Inbox, OverloadedError, Receipt, ReceivingFeed
from wakeline.store.dead_letters import ResendQueue
from wakeline.store.feed_log import (
    CURSOR,
    GONE,
    REJECTED,
    REPLY,
    REPLY_REJECTS,
    SCHEMA,
    FeedDeliveries,
    FeedKeys,
    FeedLog,
)

logger = logging.getLogger(__name__)

_FULL_RETRY_S = 0.05
_MOST_BYTES_A_COMMIT = 8 * 2**20
_MOST_GROWTH = 1_000
# With no call of Python code, which counts at many thousand messages a commit.
_raw_message = partial(tuple.__new__, RawMessage)


@dataclass(slots=True)
class Put:
    """What one sender hands in. See `Inbox.put`."""

    messages: Sequence[bytes]
    cursor: JsonValue = None
    key: str | None = None
    reply: Literal["rows", "snapshot", "part"] | None = None
    deliveries: Mapping[int, str] | None = None
    refusals: Sequence[tuple[bytes, str]] = ()
    ended: Sequence[str] = ()
    # Of records from the resend queue: the number of the last.
    resent_through: int | None = None

    @property
    def is_resent(self) -> bool:
        return self.resent_through is not None


# Has the writing thread look at the resend queue, and commit nothing else.
_ONLY_RESENDS = Put([])


@dataclass(slots=True)
class _Ticket:
    put: Put
    size: int
    answer: Answer
    # Where to answer, if not on the writing thread.
    loop: asyncio.AbstractEventLoop | None = None
    result: Receipt | BaseException | None = None


class LogInbox(Inbox):
    def __init__(
        self,
        name: str,
        writer: "LogWriter",
        monitor: FeedMonitor,
        identity: str,
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called after each commit."""
        self.identity, self.stop = identity, Event()
        self.is_dry_run = writer.log.database.path is None
        self._name, self._monitor, self._wake = name, monitor, wake
        self._keys = FeedKeys(writer.log.database)
        self._resend_queue = ResendQueue(writer.log.database)
        self._writer, self._writing = writer, Lock()
        self._queue, self._lock = deque[_Ticket](), Lock()
        # What each event loop has been offered, and has yet to queue.
        self._offers: dict[asyncio.AbstractEventLoop, list[_Ticket]] = {}
        self._thread = ThreadPoolExecutor(1, f"log {name}")

    # What a connector calls.

    @property
    def cursor(self) -> JsonValue:
        return self._writer.cursor

    @property
    def drops_repeats(self) -> bool:
        schema = self._writer.decoder.schema
        return schema is None or bool(schema.keys.time)

    def offer(self, message: bytes, key: str | None, answer: Answer) -> None:
        loop, messages = asyncio.get_running_loop(), [message]
        if loop not in self._offers:
            self._offers[loop] = []
            loop.call_soon(self._gather, loop)
        self._offers[loop].append(
            _Ticket(Put(messages, None, key), _weight(messages), answer, loop)
        )

    def put(
        self,
        messages: Sequence[bytes],
        *,
        cursor: JsonValue = None,
        key: str | None = None,
        reply: Literal["rows", "snapshot", "part"] | None = None,
        wait: bool = True,
        refusals: Sequence[tuple[bytes, str]] = (),
        ended: Sequence[str] = (),
        deliveries: Mapping[int, str] | None = None,
    ) -> Receipt:
        put = Put(messages, cursor, key, reply, deliveries, refusals, ended)
        return self.submit(put, wait=wait)

    def put_deliveries(
        self, messages: Sequence[bytes], deliveries: Mapping[int, str], cursor: JsonValue
    ) -> None:
        self.put(messages, cursor=cursor, deliveries=deliveries)

    def deliveries(self) -> dict[int, str]:
        return FeedDeliveries(self._writer.log.database).latest()

    def reject(self, record: bytes, reason: str) -> None:
        self.put([], refusals=[(record, reason)])

    def lost(self, cause: str) -> None:
        self._monitor.losses.report(cause)

    def connected(self) -> None:
        self._monitor.connection.report("")

    # What the host calls.

    def change(self, feed: ReceivingFeed, needs: Set[Key]) -> None:
        """Decode with other settings from the next commit on."""
        with self._writing:
            self._writer = LogWriter(self._writer.log, feed, needs)

    def drain_resends(self) -> None:
        """Read the rejected records that were handed back. What finds no room stays for later."""
        with suppress(OverloadedError, DiskFullError):
            if self._resend_queue.oldest():
                self.submit(_ONLY_RESENDS, wait=False)

    def submit(self, put: Put, *, wait: bool) -> Receipt:
        """With `wait`, it tries again for as long as the log or the disk is full."""
        while True:
            answered = Future[Receipt | BaseException]()
            self._enqueue([_Ticket(put, _weight(put.messages), answered.set_result)])
            if isinstance(result := answered.result(), Receipt):
                return result
            if not (wait and isinstance(result, OverloadedError | DiskFullError)):
                raise result
            if self.stop.wait(_FULL_RETRY_S):
                raise OverloadedError("The feed stopped before there was room for its rows.")

    def _gather(self, loop: asyncio.AbstractEventLoop, had: int = 0) -> None:
        """Queue a loop's offers once a turn brings no more, and its earlier ones are answered.

        So more share a commit, and the two threads seldom want the interpreter at the same time.
        """
        if not (tickets := self._offers[loop]):
            del self._offers[loop]
        elif len(tickets) > had:
            loop.call_soon(self._gather, loop, len(tickets))
        else:
            self._offers[loop], answer = [], tickets[-1].answer

            def go_on(result: Receipt | BaseException) -> None:
                loop.call_soon(self._gather, loop)
                answer(result)

            tickets[-1].answer = go_on
            self._enqueue(tickets)

    def _enqueue(self, tickets: list[_Ticket]) -> None:
        """A sender that stops waiting cannot take its rows back."""
        with self._lock:
            if not self._queue:
                self._thread.submit(self._write_all)
            self._queue += tickets

    # The writing thread.

    def _write_all(self) -> None:
        has_more = True
        while has_more:
            group = self._next_group()
            try:
                with under("feeds", self._name), self._writing:
                    self._write(group)
            except BaseException as error:
                for ticket in group:
                    ticket.result = ticket.result or error
            with self._lock:
                for _ in group:
                    self._queue.popleft()
                has_more = bool(self._queue)
            for loop, tickets in groupby(group, attrgetter("loop")):
                if loop is None:
                    _answer(tickets)
                    continue
                # The loop may have closed.
                with suppress(RuntimeError):
                    loop.call_soon_threadsafe(_answer, list(tickets))

    def _next_group(self) -> list[_Ticket]:
        """Those that can share a commit. A poll's reply comes alone, and a key comes once."""
        with self._lock:
            first, *others = self._queue
        group, keys, size = [first], {first.put.key}, first.size
        for ticket in others:
            put, size = ticket.put, size + ticket.size
            is_repeat = put.key and put.key in keys
            if first.put.reply or put.reply or is_repeat or size > _MOST_BYTES_A_COMMIT:
                break
            group.append(ticket)
            keys.add(put.key)
        return group

    def _write(self, group: list[_Ticket]) -> None:
        if keyed := {ticket.put.key: ticket for ticket in group if ticket.put.key}:
            for key, receipt in self._keys.receipts(keyed, wall_time()).items():
                keyed[key].result = receipt
        if not (new := [ticket for ticket in group if ticket.result is None]):
            return
        # Records that were handed back go first, or newer rows would make them late.
        while resent := self._resend_queue.oldest():
            records = [record.encode() for *_, record in resent]
            self._commit([Put(records, resent_through=resent[-1][0])])
        if any(ticket.put is not _ONLY_RESENDS for ticket in new):
            receipts = self._commit([ticket.put for ticket in new])
        else:
            receipts = [Receipt(0, 0)] * len(new)
        for ticket, receipt in zip(new, receipts, strict=True):
            ticket.result = receipt

    def _commit(self, puts: list[Put]) -> list[Receipt]:
        self._monitor.require_room()
        try:
            receipts, tracks = self._writer.write(puts)
        except DiskFullError as error:
            self._monitor.disk.report(error, sum(len(m) for put in puts for m in put.messages))
            raise
        self._monitor.logged(receipts, tracks, self._writer.decoder.key_fields)
        self._wake()
        return receipts


class LogWriter:
    """Decodes what several senders have put, and logs it in one commit. Not thread-safe."""

    def __init__(self, log: FeedLog, feed: ReceivingFeed, needs: Set[Key]) -> None:
        self.log, self._feed, self._labels = log, feed, Labels(feed, needs)
        # These four are as the last commit left them.
        self._saved, self.cursor = log.note(SCHEMA), log.note(CURSOR)
        self._reply, self._reply_rejects = log.frame(REPLY), log.frame(REPLY_REJECTS)
        self.decoder = MessageDecoder(feed, needs, self._saved)
        # Whether the decoder is known to have learnt nothing since.
        self._is_saved = False

    def write(self, puts: Sequence[Put]) -> tuple[list[Receipt], pl.Series | None]:
        """A receipt for each put, and the tracks that were heard from.

        A reply comes alone, and so do resent records. No two puts have the same key.
        """
        log, first = self.log, puts[0]
        # What one reply ends and the next brings back must not be at the same time.
        received = log.receipt_time(is_apart=bool(first.reply))
        if written := self._write_plain(puts, received):
            return written
        self._is_saved = False
        batch = self._decode(puts, received)
        rows, schema = self.decoder.rows_of(batch, received), self.decoder.schema
        rejects = every_reject = pl.concat(batch.rejects) if batch.rejects else None
        if rejects is not None and first.is_resent:
            rejects = rejects.with_columns(place=pl.lit(SENT_AGAIN))

        entries, reply, reply_rejects = [], self._reply, self._reply_rejects
        if first.reply:
            rejects, reply_rejects = replies.new_rejects(rejects, reply_rejects)
        if schema and rows is not None:
            if first.reply:
                is_whole = batch.is_whole and first.reply != "part"
                unread = replies.unread(every_reject, rejects) if is_whole else None
                changes = replies.compare(
                    rows, reply, schema, received, unread, is_snapshot=first.reply == "snapshot"
                )
                rows, reply = changes.rows, changes.remembered
                entries += [] if changes.gone is None else [(GONE, changes.gone)]
            entries.append((self._labels.of(schema), without(rows, SENDER)))
        if schema and (ended := [each for put in puts for each in put.ended]):
            ids = pl.Series(ID, ended, pl.String)
            entries.append((GONE, frame_of([ids, repeated(RECEIVED, received, len(ids))])))
        if rejects is not None:
            entries.append((REJECTED, rejects.sort(SENDER, maintain_order=True).drop(SENDER)))

        receipts, saved = _receipts(len(puts), rows, rejects), self.decoder.saved
        with self._committing(entries, puts, receipts, received):
            if saved != self._saved:
                log.set_note(SCHEMA, saved)
            if not _is_same(reply, self._reply):
                log.set_frame(REPLY, reply)
            if not _is_same(reply_rejects, self._reply_rejects):
                log.set_frame(REPLY_REJECTS, reply_rejects)
        self._saved, self._reply, self._reply_rejects = saved, reply, reply_rejects
        self._is_saved = True
        if rows is None or TRACK not in rows or first.is_resent:
            return receipts, None
        return receipts, rows[TRACK]

    def _write_plain(
        self, puts: Sequence[Put], received: int
    ) -> tuple[list[Receipt], pl.Series] | None:
        """The same, if all that the messages bring is sound rows of a schema that is saved."""
        decoder, first = self.decoder, puts[0]
        if first.reply or first.is_resent or any(put.refusals or put.ended for put in puts):
            return None
        sent = [put.messages for put in puts]
        if self._feed.ignore:
            sent = [list(filterfalse(self._feed.ignores, messages)) for messages in sent]
        if not (self._is_saved and (schema := decoder.schema)):
            return None
        if not (plain := decoder.read_plain(list(chain.from_iterable(sent)), received)):
            return None
        rows, counts = plain
        if set(map(len, sent)) != {1}:
            each = iter(counts)
            counts = [sum(islice(each, len(messages))) for messages in sent]
        receipts = list(map(_accepted, counts))
        with self._committing([(self._labels.of(schema), rows)], puts, receipts, received):
            pass
        return receipts, rows.get_column(TRACK)

    def _decode(self, puts: Sequence[Put], received: int) -> DecodedBatch:
        decoder, is_resent = self.decoder, puts[0].is_resent
        messages: list[RawMessage] = []
        for sender, put in enumerate(puts):
            sent = map(as_sent, put.messages) if is_resent else put.messages
            messages += map(_raw_message, zip(repeat(sender), sent, repeat(is_resent)))
        if self._feed.ignore:
            messages = [each for each in messages if not self._feed.ignores(each.data)]
        watch, refusals = decoder.key_fields, []
        for sender, put in enumerate(puts):
            for data, reason in put.refusals:
                refusals.append(refused(RawMessage(sender, data), reason))
                watch.saw_strangers(1, reason)
        if is_resent:
            # Old records say nothing of what the sender sends now.
            decoder.key_fields = copy(watch)
        try:
            batch = decoder.read(messages, received)
        finally:
            decoder.key_fields = watch
        batch.rejects += refusals
        return batch

    @contextmanager
    def _committing(
        self,
        entries: Sequence[tuple[str, pl.DataFrame]],
        puts: Sequence[Put],
        receipts: list[Receipt],
        received: int,
    ) -> Iterator[None]:
        """With all that keeps these messages from being logged a second time."""
        database, cursor = self.log.database, None
        with self.log.appending(entries, received):
            yield
            if keys := {put.key: each for put, each in zip(puts, receipts, strict=True) if put.key}:
                FeedKeys(database).add(keys, received)
            for put in puts:
                cursor = cursor if put.cursor is None else put.cursor
                if put.deliveries:
                    FeedDeliveries(database).add(put.deliveries)
                if put.resent_through:
                    ResendQueue(database).remove(put.resent_through)
            if cursor is not None:
                self.log.set_note(CURSOR, cursor)
        self.cursor = self.cursor if cursor is None else cursor


@lru_cache(256)
def _accepted(rows: int) -> Receipt:
    return Receipt(rows, 0)


def _answer(tickets: Iterable[_Ticket]) -> None:
    for ticket in tickets:
        assert ticket.result
        try:
            ticket.answer(ticket.result)
        except Exception as error:
            # The other senders still need theirs.
            logger.error("A sender could not be answered. %s", unexpected(error))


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


def _weight(messages: Sequence[bytes]) -> int:
    """The bytes that they may come to in memory."""
    size = 0
    for message in messages:
        size += len(message) * (_MOST_GROWTH if message[:2] in PACKED else 1)
    return size
