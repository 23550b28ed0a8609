"""From a RabbitMQ queue to an inbox. A message is acknowledged only once it is on disk.

A message has no id that lasts from one delivery to the next. So the cursor holds digests of the
logged messages whose acknowledgement may not have arrived, and of no others: an equal message that
is new must count.
"""

import hashlib
import logging
import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from wakeline.connectors.rabbitmq.connection import POLL_S, Connection, RefusedError
from wakeline.connectors.rabbitmq.options import RabbitmqOptions
from wakeline.core.clock import wall_time
from wakeline.core.errors import DiskFullError
from wakeline.core.units import to_datetime
from wakeline.plugin import SECOND, Inbox, Message, RunError
from wakeline.plugin.receiving import OverloadedError

log = logging.getLogger(__name__)

# The messages that may be on their way unacknowledged.
_WINDOW = 1000
_MOST_BYTES = 16 * 2**20
_LONGEST_HEARTBEAT_S = 65_535
_NOT_IMPLEMENTED = 540
_OFFSET = "x-stream-offset"


class _Delivery(NamedTuple):
    channel: object
    method: Any
    properties: Any
    body: bytes

    @property
    def routing_key(self) -> str:
        key = self.method.routing_key
        return key.decode(errors="backslashreplace") if isinstance(key, bytes) else str(key)

    @property
    def digest(self) -> str:
        about = self.method.routing_key, self.properties.message_id, self.properties.timestamp
        return hashlib.blake2b(repr(about).encode() + self.body, digest_size=8).hexdigest()


class _RabbitmqCursor(BaseModel):
    version: Literal[1] = 1
    # The queue, once it has been there.
    queue: str = ""
    # Each is an exchange and a key. A broker cannot be asked.
    bindings: list[tuple[str, str]] = []
    unsettled: list[str] = []
    # Of a stream, which keeps no place for its readers: the next message to read.
    offset: int | None = None
    # When reading began, until a message comes. Only that tells an offset, or that it is no stream.
    since: int | None = None


class Consumer:
    def __init__(
        self,
        options: RabbitmqOptions,
        inbox: Inbox,
        *,
        queue: str | None,
        bindings: Sequence[tuple[str, str]],
        key_field: str | None,
        queue_expiry: int,
    ) -> None:
        self._inbox, self._bindings, self._key_field = inbox, list(bindings), key_field
        self._queue = queue or f"wakeline.{inbox.identity}"
        self._own_expiry_ms = None if queue else math.ceil(queue_expiry * 1000 / SECOND)
        self._connection = Connection(options, inbox.stop)
        self._cursor = _RabbitmqCursor.model_validate(inbox.cursor or {})
        self._arrived = deque[_Delivery]()
        # Digests of what an earlier connection logged, and this one may get again.
        self._expected = Counter(self._cursor.unsettled)
        # And of what this one has taken since its last acknowledgement arrived.
        self._taken: list[str] = []
        # Where to begin, should the queue be a stream. None for its end.
        self._place: int | datetime | None = None

    def run(self) -> None:
        connection, inbox = self._connection, self._inbox
        connection.open(min(math.ceil(connection.timeout_s), _LONGEST_HEARTBEAT_S))
        if inbox.is_dry_run and not self._bindings:
            self._look()
            return
        if inbox.is_dry_run:
            made = connection.ask(connection.channel.queue_declare, "", exclusive=True)
            self._queue = made.queue
            self._bind()
        else:
            self._prepare_queue()
        self._check_wildcard()
        self._subscribe()
        inbox.connected()
        bound_at = time.monotonic()
        while not inbox.stop.is_set():
            self._take()
            # Bindings go with their exchange, and no one is told.
            if not self._arrived and time.monotonic() - bound_at > connection.timeout_s:
                self._bind()
                bound_at = time.monotonic()

    def close(self) -> None:
        self._connection.close()

    def _prepare_queue(self) -> None:
        connection, cursor = self._connection, self._cursor
        if self._own_expiry_ms and self._inbox.cursor is None:
            # A fresh start must not get the bindings and messages of the state before it.
            connection.ask(connection.channel.queue_delete, self._queue)
        if cursor.queue != self._queue:
            self._forget_queue()
        try:
            found = self._status()
        except RefusedError as error:
            # A queue whose node is down has the same code.
            if "no queue" not in error.message:
                raise
            if cursor.queue == self._queue:
                self._inbox.lost(self._deletion)
                self._forget_queue()
                self._put([])
            if not self._bindings:
                raise
            connection.open_channel()
            expiry = {"x-expires": self._own_expiry_ms} if self._own_expiry_ms else None
            declare = connection.channel.queue_declare
            found = connection.ask(declare, self._queue, durable=True, arguments=expiry)
        if found.consumer_count:
            raise RunError(
                f"Another client reads the queue '{self._queue}', and would take some of each "
                "track's messages.",
                hint="Stop it, or name an 'exchange' and no 'queue'.",
            )
        if not found.message_count:
            self._expected.clear()
        self._bind()
        for exchange, key in set(self._cursor.bindings).difference(self._bindings):
            connection.ask(connection.channel.queue_unbind, self._queue, exchange, key)
        self._cursor.queue, self._cursor.bindings = self._queue, self._bindings
        self._note_place()
        self._put([])

    def _note_place(self) -> None:
        cursor = self._cursor
        if cursor.offset:
            self._place = cursor.offset
        elif cursor.since:
            self._place = to_datetime(cursor.since)
        elif not self._own_expiry_ms:
            cursor.since = wall_time()

    def _status(self) -> Any:
        return self._connection.ask(self._connection.channel.queue_declare, self._queue, True)

    def _bind(self) -> None:
        for exchange, key in self._bindings:
            self._connection.ask(self._connection.channel.queue_bind, self._queue, exchange, key)

    def _check_wildcard(self) -> None:
        """A direct exchange would take `#` for a key, and send nothing."""
        connection = self._connection
        for exchange in (name for name, key in self._bindings if key == "#"):
            try:
                # It has just been bound, so this makes none. Only a refusal tells its type.
                connection.ask(connection.channel.exchange_declare, exchange, "topic", durable=True)
            except RefusedError as error:
                if "current is 'direct'" in error.message:
                    raise RunError(
                        f"'{exchange}' is a direct exchange, on which '#' matches no message.",
                        hint="List each key in full under 'routing_keys'.",
                    ) from None
                connection.open_channel()

    def _subscribe(self, *, exclusive: bool = True) -> None:
        connection, place = self._connection, self._place
        connection.channel.add_on_cancel_callback(self._on_cancel)
        connection.ask(connection.channel.basic_qos, prefetch_count=_WINDOW)
        try:
            self._consume(exclusive=exclusive, arguments={_OFFSET: place} if place else None)
        except RefusedError as error:
            if place and _OFFSET in error.message:
                # It is no stream. A shovel may have brought the header from one.
                self._place = self._cursor.offset = self._cursor.since = None
            elif exclusive and "exclusive use" in error.message:
                # A queue with a single active consumer keeps others out by itself.
                exclusive = False
            else:
                raise
            connection.open_channel()
            self._subscribe(exclusive=exclusive)

    def _consume(self, **options: object) -> None:
        def keep(*parts: Any) -> None:
            self._arrived.append(_Delivery(*parts))

        self._connection.ask(self._connection.channel.basic_consume, self._queue, keep, **options)

    def _on_cancel(self, _: object) -> None:
        self._inbox.lost(self._deletion)
        self._connection.failure = RunError(f"RabbitMQ has withdrawn the queue '{self._queue}'.")

    @property
    def _deletion(self) -> str:
        return (
            f"The RabbitMQ queue '{self._queue}' was deleted, or has expired. Any messages that "
            "it held, or that were sent while it was gone, are lost."
        )

    def _forget_queue(self) -> None:
        self._cursor = _RabbitmqCursor()
        self._expected.clear()

    def _take(self) -> None:
        connection, arrived, counted = self._connection, self._arrived, -1
        if not arrived:
            connection.poll(POLL_S)
        while counted < len(arrived):
            counted = len(arrived)
            connection.poll(0)
        if not arrived:
            connection.check()
            if self._cursor.unsettled != list(self._expected.elements()):
                self._put([])
            return
        last = self._store()
        # A broker that went down may not have these any more.
        while connection.failure and arrived:
            self._store()
        connection.check()
        connection.channel.basic_ack(last, multiple=True)
        # The broker answers in turn, so it then has the acknowledgement.
        self._status()
        self._taken.clear()

    def _store(self) -> int:
        """Log the first of the messages that have arrived. Gives the tag of the last."""
        messages, size, name = list[bytes](), 0, self._key_field
        while self._arrived and size < _MOST_BYTES:
            delivery = self._arrived.popleft()
            body, digest = delivery.body, delivery.digest
            size += len(body)
            self._taken.append(digest)
            if delivery.method.redelivered and self._expected.get(digest):
                self._expected[digest] -= 1
                continue
            # Those that come again come first.
            self._expected.clear()
            if body:
                messages.append(
                    Message(body, {name: delivery.routing_key or None}) if name else body
                )
        offset = (delivery.properties.headers or {}).get(_OFFSET)
        self._cursor.since = None
        if isinstance(offset, int):
            self._cursor.offset = offset + 1
        if messages:
            self._put(messages)
        return int(delivery.method.delivery_tag)

    def _put(self, messages: Sequence[bytes]) -> None:
        """It keeps up the heartbeat for as long as the log or the disk is full."""
        self._cursor.unsettled = [*self._taken, *self._expected.elements()]
        cursor = self._cursor.model_dump(mode="json")
        while True:
            try:
                self._inbox.put(messages, cursor=cursor, wait=False)
            except (OverloadedError, DiskFullError):
                if self._inbox.stop.wait(POLL_S / 2):
                    raise
                self._connection.poll(0)
            else:
                return

    def _look(self) -> None:
        """For a dry run: once, read what waits in a queue that no one reads, and give it back."""
        connection, inbox = self._connection, self._inbox
        found = self._status()
        inbox.connected()
        if inbox.cursor is None:
            log.warning(
                "So as to take nothing from '%s', a dry run gets only the first messages that wait "
                "there, and none while another client reads it. With an 'exchange', it gets all.",
                self._queue,
            )
        while inbox.cursor or found.consumer_count or not found.message_count:
            if inbox.stop.wait(5 * POLL_S):
                return
            found = self._status()
        count = min(found.message_count, _WINDOW)
        # Only a classic queue takes this. A quorum queue would drop what is given back too often.
        connection.ask(connection.channel.basic_qos, prefetch_count=count, global_qos=True)
        try:
            self._consume(exclusive=True)
        except RefusedError as error:
            if error.code != _NOT_IMPLEMENTED:
                raise
            raise RunError(
                f"A dry run or a sample can look only at a classic queue, unlike '{self._queue}'.",
                hint="Name the 'exchange' that fills it, too.",
            ) from None
        deadline = time.monotonic() + min(connection.timeout_s, 1)
        while len(self._arrived) < count and time.monotonic() < deadline:
            connection.poll(POLL_S)
        connection.close()
        while self._arrived:
            self._store()
        inbox.stop.wait()
