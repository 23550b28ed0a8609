"""Taking a session's messages into an inbox, and acknowledging them once they are on disk."""

import hashlib
import logging
import math
import secrets
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions
from pydantic import BaseModel

from wakeline.connectors.mqtt.connection import GLANCE_S, WINDOW, Connection, new_client_id
from wakeline.connectors.mqtt.topics import unshared
from wakeline.core.errors import RunError
from wakeline.core.receiving import Inbox
from wakeline.core.units import SECOND

if TYPE_CHECKING:
    from wakeline.connectors.mqtt.feed import MqttFeed

log = logging.getLogger(__name__)

_MOST_BYTES = 16 * 2**20


class _Cursor(BaseModel):
    # What the session is subscribed to. A broker cannot be asked.
    topics: list[str] = []
    # Packet ids count within one session.
    session: str = ""


class Subscriber:
    def __init__(self, feed: "MqttFeed", inbox: Inbox) -> None:
        self._feed, self._inbox = feed, inbox
        self._cursor = _Cursor.model_validate(inbox.cursor or {})
        self._arrived: list[MQTTMessage] = []
        # By packet id, a digest of the last message that was logged under it.
        self._logged = inbox.deliveries()
        self._wants_retained = feed.start == "earliest"
        self._answers: dict[int, list[ReasonCode]] = {}
        if inbox.is_dry_run:
            self._topics = [unshared(topic) for topic in feed.topics]
            self._connection = Connection(feed, new_client_id(), stop=inbox.stop)
        else:
            self._topics = list(feed.topics)
            self._connection = Connection(
                feed,
                feed.client_id or new_client_id(inbox.identity),
                kept_s=math.ceil(feed.session_expiry / SECOND),
                stop=inbox.stop,
            )
        self._client = self._connection.client
        self._client.on_message = lambda _, __, message: self._arrived.append(message)
        self._client.on_subscribe = self._client.on_unsubscribe = self._on_answer

    def run(self) -> None:
        if not (self._cursor.topics or self._feed.client_id or self._inbox.is_dry_run):
            self._end_earlier_session()
        self._connection.open()
        if self._cursor.topics and not (self._connection.had_session or self._inbox.is_dry_run):
            self._inbox.lost(
                "The MQTT broker no longer has this feed's session. "
                "Any messages that were sent while the feed was away are lost."
            )
        if not self._connection.had_session:
            self._cursor.session = secrets.token_hex(4)
        elif not self._connection.is_v5 and set(self._topics) <= set(self._cursor.topics):
            # MQTT 3.1.1 sends them for every subscription, new or not.
            self._wants_retained = False
        self._subscribe()
        self._inbox.connected()
        while not self._inbox.stop.is_set():
            self._take()

    def close(self) -> None:
        self._connection.close()

    def _end_earlier_session(self) -> None:
        """A fresh start must not get the topics and messages of the state before it."""
        own_id = new_client_id(self._inbox.identity)
        with closing(Connection(self._feed, own_id, stop=self._inbox.stop)) as clean:
            clean.open()

    def _subscribe(self) -> None:
        """On every connection, since a crash may have left a session with no subscriptions."""
        if dropped := [topic for topic in self._cursor.topics if topic not in self._topics]:
            self._answer_to(self._client.unsubscribe(dropped)[1])
        wanted: list[Any] = [(topic, self._terms()) for topic in self._topics]
        answers = self._answer_to(self._client.subscribe(wanted)[1])
        if self._cursor.topics != self._topics:
            self._cursor.topics = self._topics
            self._inbox.put([], cursor=self._cursor.model_dump())
        for topic, answer in zip(self._topics, answers, strict=False):
            if answer.is_failure:
                raise RunError(f"The MQTT broker refused the subscription to '{topic}': {answer}.")
            if answer.value == 0:
                log.warning("The MQTT broker sends '%s' at QoS 0, which may lose messages.", topic)

    def _terms(self) -> SubscribeOptions | int:
        if not self._connection.is_v5:
            return 1
        if self._feed.start == "earliest":
            return SubscribeOptions(1, retainHandling=SubscribeOptions.RETAIN_SEND_IF_NEW_SUB)
        return SubscribeOptions(1, retainHandling=SubscribeOptions.RETAIN_DO_NOT_SEND)

    def _answer_to(self, request: int | None) -> Sequence[ReasonCode]:
        while True:
            self._connection.wait_until(lambda: request in self._answers or self._arrived)
            if request in self._answers:
                return self._answers.pop(request)
            # A broker may send a session's whole backlog before it answers.
            self._inbox.connected()
            self._take()

    def _on_answer(self, _: Client, __: object, request: int, codes: Any, *___: object) -> None:
        self._answers[request] = codes

    def _take(self) -> None:
        try:
            self._gather()
        finally:
            # A broker that went down may not have these any more.
            self._store()

    def _gather(self) -> None:
        """Wait for a message, and take with it those that are already there."""
        arrived, counted, size = self._arrived, 0, 0
        self._connection.exchange(0 if arrived else GLANCE_S)
        while counted < len(arrived) < WINDOW and size < _MOST_BYTES:
            counted, size = len(arrived), size + len(arrived[-1].payload)
            self._connection.exchange(0)

    def _store(self) -> None:
        messages, self._arrived = self._arrived, []
        payloads, deliveries = [], dict[int, str]()
        for message in filter(self._is_wanted, messages):
            if message.qos:
                digest = self._digest(message)
                # Only a broker that missed the acknowledgement repeats a packet, and marks it so.
                if message.dup and self._logged.get(message.mid) == digest:
                    continue
                self._logged[message.mid] = deliveries[message.mid] = digest
            payloads.append(bytes(message.payload))
        if payloads:
            self._inbox.put_deliveries(payloads, deliveries, self._cursor.model_dump())
        if messages:
            self._connection.acknowledge(messages)

    def _is_wanted(self, message: MQTTMessage) -> bool:
        # A message is marked as retained only when it is older than the subscription.
        wants_old = self._wants_retained or (message.dup and self._feed.start == "earliest")
        return bool(message.payload and (wants_old or not message.retain))

    def _digest(self, message: MQTTMessage) -> str:
        digest = hashlib.blake2b(self._cursor.session.encode(), digest_size=8)
        # A topic that is not UTF-8 must not cost the feed its connection.
        with suppress(UnicodeError):
            digest.update(message.topic.encode() + b"\0")
        digest.update(message.payload)
        return digest.hexdigest()
