"""From rows to RabbitMQ. A row leaves its queue only once a queue of the broker has it."""

import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import polars as pl
from pika.spec import PERSISTENT_DELIVERY_MODE, Basic, BasicProperties

from wakeline.connectors.brokers import TRACK_PLACE
from wakeline.connectors.rabbitmq.connection import Connection
from wakeline.connectors.rabbitmq.options import LONGEST_NAME_BYTES, RabbitmqOptions
from wakeline.formats.encoders import json_lines
from wakeline.plugin import EVENT_ID, TRACK, Appender, NotDelivered, RunError, Schema

# The messages that may be on their way unconfirmed.
_WINDOW = 1000
# A firewall may have forgotten a connection that was idle for longer.
_LONGEST_IDLE_S = 60
_ESCAPES = {sign: f"%{ord(sign):02X}" for sign in "%.*#"}
# A broker names its limit only when it closes a channel for it.
_TOO_LARGE = re.compile(r"message size \d+ is larger than (?:configured )?max size (\d+)")


class Publisher(Appender):
    most_rows = 10_000

    def __init__(self, options: RabbitmqOptions, schema: Schema, exchange: str, key: str) -> None:
        self._options, self._schema, self._exchange, self._key = options, schema, exchange, key
        self._is_by_track = bool(exchange) and TRACK_PLACE in key
        self._connection: Connection | None = None
        self._used_at = 0.0
        self._largest: int | None = None
        # After a failure one row goes first, so that the rows behind it do not overtake it.
        self._sends_singly = False
        # These are of the connection, and have event ids. First, each by its delivery tag.
        self._unconfirmed: dict[int, str] = {}
        self._published = 0
        # For each that was published, whether the broker took it. None until it says.
        self._confirms: dict[str, bool | None] = {}
        self._returned: set[str] = set()

    def append(self, rows: pl.DataFrame, after: object) -> None:
        bodies = json_lines(rows, self._schema).splitlines()
        messages = zip(rows[EVENT_ID], self._keys(rows), bodies, strict=True)
        taken, refused = 0, dict[int, str]()
        try:
            for refusal in self._publish(self._connected(), messages):
                if refusal:
                    refused[taken] = refusal
                taken += 1
        except RunError as error:
            self._sends_singly = True
            # A broker that blocks still has what was sent, and does not see a client hang up.
            if not self._is_blocked:
                self.close()
            if limit := _TOO_LARGE.search(error.message):
                self._largest = int(limit[1])
            said = f"{error.message} {error.hint}".strip()
            raise NotDelivered(said, taken=taken, refused=refused) from None
        self._used_at = time.monotonic()
        # The broker's limit may be raised before the rows are sent again.
        self._largest = None if refused else self._largest
        NotDelivered.raise_for(refused, taken)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    @property
    def _is_blocked(self) -> bool:
        connection = self._connection
        return bool(connection and connection.blocked_for and not connection.failure)

    def _keys(self, rows: pl.DataFrame) -> list[str]:
        """A track's id stays within one word, and no two ids share a key."""
        if not self._is_by_track:
            return [self._key] * rows.height
        words = rows[TRACK].str.replace_many(_ESCAPES)
        return [self._key.replace(TRACK_PLACE, word) for word in words]

    def _connected(self) -> Connection:
        if connection := self._connection:
            connection.poll(0)
            is_fresh = time.monotonic() - self._used_at < _LONGEST_IDLE_S
            if (is_fresh or self._confirms) and not connection.failure:
                return connection
        self.close()
        self._unconfirmed, self._published, self._confirms, self._returned = {}, 0, {}, set()
        self._connection = connection = Connection(self._options)
        # Nothing could keep up a heartbeat between appends.
        connection.open(heartbeat_s=0)
        connection.channel.add_on_return_callback(self._on_return)
        connection.ask(connection.channel.confirm_delivery, self._on_confirm)
        return connection

    def _publish(
        self, connection: Connection, messages: Iterable[tuple[str, str, bytes]]
    ) -> Iterator[str]:
        """For each message in turn: nothing once the broker has it, or why it is set aside."""
        waiting = deque[tuple[str, str]]()
        for event_id, key, body in messages:
            refusal = self._refusal(key, body)
            while len(waiting) >= (1 if refusal or self._sends_singly else _WINDOW):
                yield self._outcome(connection, *waiting.popleft())
            if refusal:
                yield refusal
                continue
            if event_id not in self._confirms:
                connection.check()
                properties = BasicProperties(
                    "application/json", delivery_mode=PERSISTENT_DELIVERY_MODE, message_id=event_id
                )
                connection.channel.basic_publish(self._exchange, key, body, properties, True)
                self._published += 1
                self._unconfirmed[self._published], self._confirms[event_id] = event_id, None
            waiting.append((event_id, key))
        for each in waiting:
            yield self._outcome(connection, *each)

    def _refusal(self, key: str, body: bytes) -> str:
        if self._largest and len(body) > self._largest:
            return f"A message of {len(body):,} bytes is too large for RabbitMQ."
        if len(key.encode()) > LONGEST_NAME_BYTES:
            return "This track's id makes a routing key that is too long."
        return ""

    def _outcome(self, connection: Connection, event_id: str, key: str) -> str:
        if self._confirms[event_id] is None:
            connection.wait_until(lambda: self._confirms[event_id] is not None)
        if not self._confirms.pop(event_id):
            raise RunError("RabbitMQ did not take a message. One of its queues may be full.")
        self._sends_singly = False
        if event_id not in self._returned:
            return ""
        self._returned.remove(event_id)
        if not self._exchange:
            raise RunError(f"RabbitMQ has no queue '{key}'.")
        unrouted = f"No queue is bound to the exchange '{self._exchange}' for the key '{key}'."
        if not self._is_by_track:
            raise RunError(unrouted)
        # It must not hold up the tracks that have a queue.
        return unrouted

    def _on_return(self, _: object, __: object, properties: Any, ___: bytes) -> None:
        """It comes before the message's confirm."""
        self._returned.add(properties.message_id)

    def _on_confirm(self, frame: Any) -> None:
        last, is_taken = frame.method.delivery_tag, isinstance(frame.method, Basic.Ack)
        tags = (
            [tag for tag in self._unconfirmed if tag <= last] if frame.method.multiple else [last]
        )
        for tag in tags:
            self._confirms[self._unconfirmed.pop(tag)] = is_taken
