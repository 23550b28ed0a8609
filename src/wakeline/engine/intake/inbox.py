"""Senders queue up, and one thread writes for all who wait: one commit serves many."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Event, Lock
from typing import Literal

from pydantic import JsonValue

from wakeline.core.alarms import Alarms
from wakeline.core.clock import wall_time
from wakeline.core.errors import DiskFullError, under
from wakeline.core.receiving import Inbox, OverloadedError, Receipt
from wakeline.engine.intake.pace import PACE, Pace
from wakeline.engine.intake.trouble import DiskWatch, LossWatch, Patience
from wakeline.engine.intake.writer import LogWriter, Put
from wakeline.store.feed_log import FeedLog

_FULL_RETRY_S = 0.05
_MOST_BYTES_A_COMMIT = 8 * 2**20
_PACKED = (b"\x1f\x8b", b"PK")
_MOST_GROWTH = 1_000
_ONLY_MAIL = Put([])


@dataclass
class _Ticket:
    put: Put
    size: int
    answer: Future[Receipt] = field(default_factory=Future)
    result: Receipt | BaseException | None = None


class LogInbox(Inbox):
    def __init__(
        self,
        name: str,
        log: FeedLog,
        writer: LogWriter,
        *,
        is_full: Callable[[], bool],
        identity: str,
        alarms: Alarms,
        wake: Callable[[], None],
    ) -> None:
        self.identity, self.is_dry_run, self.stop = identity, log.database.path is None, Event()
        self.connection = Patience(alarms, "feed_down", name)
        self.key_fields = Patience(alarms, "key_field_gone", name)
        self.disk, self.pace = DiskWatch(alarms, log), Pace(log)
        self.losses = LossWatch(alarms, name)
        # The latest records lacked a key field, and no good row has come since.
        self.is_keyless = False
        self.accepted = 0
        self.last_row: int | None = None
        # Whoever holds `writing` may put another writer in this one's place.
        self.writer, self.writing = writer, Lock()
        self._name, self._is_full, self._wake = name, is_full, wake
        self._queue, self._lock = deque[_Ticket](), Lock()
        self._thread = ThreadPoolExecutor(1, f"log {name}")

    @property
    def cursor(self) -> JsonValue:
        return self.writer.cursor

    @property
    def is_full(self) -> bool:
        return self._is_full()

    def put(
        self,
        messages: Sequence[bytes],
        *,
        cursor: JsonValue = None,
        key: str | None = None,
        reply: Literal["rows", "snapshot"] | None = None,
        wait: bool = True,
        deliveries: Mapping[int, str] | None = None,
    ) -> Receipt:
        return self.submit(Put(messages, cursor, key, reply, deliveries=deliveries), wait=wait)

    def put_deliveries(
        self, messages: Sequence[bytes], deliveries: Mapping[int, str], cursor: JsonValue
    ) -> None:
        self.put(messages, cursor=cursor, deliveries=deliveries)

    def deliveries(self) -> dict[int, str]:
        return self.writer.deliveries.latest()

    async def offer(self, message: bytes, key: str | None) -> Receipt:
        return await asyncio.wrap_future(self._queued(Put([message], key=key)))

    def reject(self, record: bytes, reason: str) -> None:
        self.submit(Put([record], refusal=reason), wait=True)

    def lost(self, cause: str) -> None:
        self.losses.report(cause)

    def connected(self) -> None:
        self.connection.report("")

    def take_mail(self) -> None:
        """Read the rejected records that were handed back. What finds no room stays for later."""
        with suppress(OverloadedError, DiskFullError):
            if self.writer.mailbox.oldest():
                self.submit(_ONLY_MAIL, wait=False)

    def submit(self, put: Put, *, wait: bool) -> Receipt:
        while True:
            try:
                return self._queued(put).result()
            except (OverloadedError, DiskFullError):
                if not wait:
                    raise
            if self.stop.wait(_FULL_RETRY_S):
                raise OverloadedError("The feed stopped before there was room for its rows.")

    def _queued(self, put: Put) -> Future[Receipt]:
        ticket = _Ticket(put, sum(map(_weight, put.messages)))
        # A sender that stops waiting cannot take its rows back.
        ticket.answer.set_running_or_notify_cancel()
        with self._lock:
            if not self._queue:
                self._thread.submit(self._write_all)
            self._queue.append(ticket)
        return ticket.answer

    def _write_all(self) -> None:
        has_more = True
        while has_more:
            group = self._next_group()
            try:
                with under("feeds", self._name), self.writing:
                    self._write(group)
            except BaseException as error:
                for ticket in group:
                    ticket.result = ticket.result or error
            with self._lock:
                for _ in group:
                    self._queue.popleft()
                has_more = bool(self._queue)
            for ticket in group:
                if isinstance(ticket.result, Receipt):
                    ticket.answer.set_result(ticket.result)
                else:
                    ticket.answer.set_exception(ticket.result)

    def _next_group(self) -> list[_Ticket]:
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
        for ticket in group:
            if ticket.put.key:
                ticket.result = self.writer.keys.receipt(ticket.put.key, wall_time())
        if not (new := [ticket for ticket in group if ticket.result is None]):
            return
        # Records that were handed back go first, or newer rows would make them late.
        while mail := self.writer.mailbox.oldest():
            records = [record.encode() for *_, record in mail]
            self._commit([Put(records, is_resent=True, mail=mail[-1][0])])
        if any(ticket.put is not _ONLY_MAIL for ticket in new):
            receipts = self._commit([ticket.put for ticket in new])
        else:
            receipts = [Receipt(0, 0)] * len(new)
        for ticket, receipt in zip(new, receipts, strict=True):
            ticket.result = receipt

    def _commit(self, puts: list[Put]) -> list[Receipt]:
        self.disk.review()
        if self.disk.cause:
            raise DiskFullError(self.disk.cause)
        if self.is_full:
            raise OverloadedError("The analytic is behind, and the feed's log is full.")
        try:
            receipts = self.writer.write(puts)
        except DiskFullError as error:
            self.disk.report(error, sum(len(m) for put in puts for m in put.messages))
            raise
        self.accepted += sum(each.accepted for each in receipts)
        if any(each.accepted for each in receipts):
            self.last_row = wall_time()
        if len(tracks := self.writer.tracks_heard):
            self.pace.heard(tracks)
            self.connection.report(self.pace.cause, PACE)
        self.key_fields.report(self.writer.key_trouble)
        if any(each.accepted or each.rejected for each in receipts):
            self.is_keyless = self.writer.is_keyless and not any(r.accepted for r in receipts)
        self._wake()
        return receipts


def _weight(message: bytes) -> int:
    """The bytes that it may come to in memory."""
    return len(message) * (_MOST_GROWTH if message.startswith(_PACKED) else 1)
