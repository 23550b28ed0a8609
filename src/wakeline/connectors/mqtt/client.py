"""Subscribing and publishing at QoS 1, through Paho. Only this module needs the `mqtt` extra.

A message is acknowledged only once it is on disk, and a row leaves its queue only once the broker
has acknowledged it.
"""

import hashlib
import logging
import math
import secrets
import selectors
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import lru_cache, partial
from itertools import repeat
from threading import Event
from typing import Any

import polars as pl
from paho.mqtt.client import Client, ConnectFlags
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions
from pydantic import BaseModel, JsonValue
from websockets.uri import WebSocketURI

from wakeline.connectors.brokers import TRACK_PLACE
from wakeline.connectors.mqtt.bulk import IS_REPEAT, IS_RETAINED, BulkClient
from wakeline.connectors.mqtt.options import (
    LONGEST_TOPIC_BYTES,
    MqttOptions,
    as_filter,
    for_track,
    named_levels,
    names_in,
    unshared,
)
from wakeline.connectors.mqtt.websocket import WebSocket, WebSocketClient
from wakeline.connectors.options import Certificates
from wakeline.core.durations import roughly
from wakeline.formats.encoders import json_lines
from wakeline.plugin import (
    NEVER,
    RESULT,
    RETRACTED,
    REVISION,
    SECOND,
    TRACK,
    Appender,
    Inbox,
    Message,
    NotDelivered,
    RunError,
    Schema,
    occurred,
)

log = logging.getLogger(__name__)

_POLL_S = 0.1
# The messages that may be on their way unacknowledged, where MQTT 5 lets a client choose. They
# share a commit. The feed log's MOST_DELIVERIES must be several times as many.
_WINDOW = 5000
_MOST_UNANSWERED = 1000
_DISCONNECT_S = 1.0

_MOST_BYTES = 16 * 2**20
# AWS IoT hangs up on a request that has more.
_TOPICS_A_REQUEST = 8
_MOST_TOPICS_CACHED = 20_000

# The most that a packet needs besides its topic and payload.
_FRAMING_BYTES = 10
# An MQTT 3.1.1 broker does not name its window. This one is Mosquitto's.
_USUAL_WINDOW = 20
_FIRST_FAILURE = 0x80
# These blame the message. Any other reason, such as a missing permission, may pass.
_PERMANENT_REFUSALS = ("Topic name invalid", "Payload format invalid")


def _new_client_id(identity: str = "") -> str:
    """23 letters and digits, which every broker must accept. Random, unless for an identity."""
    digest = hashlib.sha256(identity.encode()).hexdigest() if identity else secrets.token_hex()
    return f"wakeline{digest[:15]}"


class _MqttConnection:
    """It has no thread: it reads and writes only when it is asked to."""

    def __init__(
        self,
        options: MqttOptions,
        client_id: str,
        *,
        session_expiry_s: int = 0,
        stop: Event | None = None,
    ) -> None:
        self._options, self._session_expiry_s, self._stop = (
            options,
            session_expiry_s,
            stop or Event(),
        )
        self._timeout = options.timeout / SECOND
        self._selector = selectors.DefaultSelector()
        self._connect_result: ReasonCode | None = None
        self._disconnect_reason = ""
        self.is_v5 = options.version == "5"
        self.keepalive_s = min(max(math.ceil(self._timeout * 1.5), 5), 65_535)
        self.had_session = False
        # What the broker says that it can take.
        self.limits: Properties | None = None

        self.client = (WebSocketClient if options.address.path else BulkClient)(
            CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=None if self.is_v5 else not session_expiry_s,
            protocol=MQTTProtocolVersion.MQTTv5 if self.is_v5 else MQTTProtocolVersion.MQTTv311,
            reconnect_on_failure=False,
            most_arrived=_WINDOW,
        )
        self.client.connect_timeout = self._timeout
        self.client.on_connect = self._on_connect
        self.client.on_disconnect = self._on_disconnect

    def open(self) -> None:
        options, address = self._options, self._options.address
        username, password = options.login
        if username:
            self.client.username_pw_set(username, password or None)
        if isinstance(self.client, WebSocketClient) and address.path:
            where = address.host, address.port, address.path
            self.client.uri = WebSocketURI(address.is_encrypted, *where, query="")
        if address.is_encrypted:
            self.client.tls_set_context((options.tls or Certificates()).context())
        try:
            self.client.connect(address.host, address.port, self.keepalive_s, **self._session())
        except (OSError, UnicodeError) as error:
            raise RunError(f"Cannot connect to {address.host}: {_cause(error)}.") from None
        if not (link := self._link):
            raise self._lost()
        # A lost connection shows elsewhere.
        with suppress(OSError):
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._selector.register(link, selectors.EVENT_READ)
        self.wait_until(lambda: self._connect_result is not None)

    def exchange(self, wait_s: float) -> None:
        """Send what waits, and handle what has arrived or arrives within `wait_s`."""
        client = self.client
        client.flush()
        if not (link := self._link):
            raise self._lost()
        # TLS or a WebSocket may hold bytes that the socket no longer shows.
        is_held = any(getattr(each, "pending", int)() for each in (link, client.socket()))
        if wait_s and not (is_held or client.has_unread):
            writing = selectors.EVENT_WRITE if client.want_write() else 0
            self._selector.modify(link, selectors.EVENT_READ | writing)
            self._selector.select(wait_s)
        if client.loop_read() or client.loop_write() or client.loop_misc():
            raise self._lost()

    def wait_until(self, is_answered: Callable[[], object]) -> None:
        deadline = time.monotonic() + self._timeout
        while not is_answered():
            if time.monotonic() > deadline or self._stop.is_set():
                raise RunError("The MQTT broker does not answer.")
            try:
                self.exchange(_POLL_S)
            except RunError:
                # A broker may answer and hang up in one breath.
                if not (is_answered() and self._connect_result == "Success"):
                    raise

    def close(self) -> None:
        self._selector.close()
        if not (link := self._link):
            return
        # Closing with messages unread resets the connection, and the broker may then miss the
        # last acknowledgements. A copy of the socket stays open until the broker has hung up.
        with suppress(OSError), socket.fromfd(link.fileno(), link.family, link.type) as copy:
            self.client.disconnect(properties=self._farewell())
            copy.settimeout(_DISCONNECT_S)
            deadline = time.monotonic() + _DISCONNECT_S
            while (
                self._connect_result is not None
                and time.monotonic() < deadline
                and copy.recv(2**16)
            ):
                pass
        link.close()

    @property
    def granted_expiry_s(self) -> int:
        """A broker names it only where it is not what was asked for."""
        return getattr(self.limits, "SessionExpiryInterval", self._session_expiry_s)

    @property
    def _link(self) -> socket.socket | None:
        link: Any = self.client.socket()
        return link.link if isinstance(link, WebSocket) else link

    def _farewell(self) -> Properties | None:
        """A session that was not asked for must not gather messages for no one."""
        if self._session_expiry_s or not self.granted_expiry_s:
            return None
        properties = Properties(PacketTypes.DISCONNECT)  # type: ignore[no-untyped-call]
        properties.SessionExpiryInterval = 0
        return properties

    def _session(self) -> dict[str, Any]:
        if not self.is_v5:
            return {}
        properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        properties.SessionExpiryInterval = self._session_expiry_s
        properties.ReceiveMaximum = _WINDOW
        return {"clean_start": not self._session_expiry_s, "properties": properties}

    def _lost(self) -> RunError:
        if self._connect_result is None:
            return RunError(
                "The MQTT broker hung up before it accepted the connection.",
                hint="It may want mqtts:// or ws://, a client certificate, or another 'version'.",
            )
        if self._connect_result.is_failure:
            is_old = self._connect_result == "Unsupported protocol version" and self.is_v5
            hint = "Try 'version: 3.1.1'." if is_old else ""
            return RunError(
                f"The MQTT broker refused the connection: {self._connect_result}.", hint=hint
            )
        return RunError(f"The connection to the MQTT broker was lost{self._disconnect_reason}.")

    def _on_connect(
        self, _: Client, __: object, flags: ConnectFlags, reason: ReasonCode, limits: Any
    ) -> None:
        self._connect_result, self.had_session, self.limits = reason, flags.session_present, limits

    def _on_disconnect(
        self, _: Client, __: object, flags: Any, reason: ReasonCode, *___: Any
    ) -> None:
        if reason.is_failure and reason != "Unspecified error":
            self._disconnect_reason = f": {reason}"


def _cause(error: OSError | UnicodeError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message.rstrip('.')})"
    return str(getattr(error, "strerror", None) or error)


def _by_request(topics: list[str]) -> Iterator[list[str]]:
    return (topics[at : at + _TOPICS_A_REQUEST] for at in range(0, len(topics), _TOPICS_A_REQUEST))


def _levels_of(patterns: Sequence[str], topic: bytes) -> Mapping[str, str | None]:
    """A topic that is not UTF-8 must not cost the feed its connection."""
    try:
        return named_levels(patterns, topic.decode())
    except UnicodeError:
        return {}


class _MqttCursor(BaseModel):
    # What the session is subscribed to. A broker cannot be asked.
    topics: list[str] = []
    # Packet ids count within one session.
    session: str = ""


class Subscriber:
    """Puts the messages of a persistent session into an inbox."""

    def __init__(
        self,
        options: MqttOptions,
        inbox: Inbox,
        *,
        topics: Sequence[str],
        client_id: str | None,
        session_expiry: int,
        from_earliest: bool,
    ) -> None:
        self._options, self._inbox = options, inbox
        self._named_id, self._from_earliest = client_id, from_earliest
        self._cursor = _MqttCursor.model_validate(inbox.cursor or {})
        # By packet id, a digest of the last message that was logged under it.
        self._logged = inbox.deliveries()
        self._wants_retained = from_earliest
        self._answers: dict[int, list[ReasonCode]] = {}
        self._expiry_s = math.ceil(session_expiry / SECOND)
        levels = lru_cache(_MOST_TOPICS_CACHED)(partial(_levels_of, topics))
        self._levels = levels if names_in(topics) else None
        filters = map(as_filter, map(unshared, topics) if inbox.is_dry_run else topics)
        self._topics = list(dict.fromkeys(filters))
        if inbox.is_dry_run:
            self._connection = _MqttConnection(options, _new_client_id(), stop=inbox.stop)
        else:
            self._connection = _MqttConnection(
                options,
                client_id or _new_client_id(inbox.identity),
                session_expiry_s=self._expiry_s,
                stop=inbox.stop,
            )
        self._client = self._connection.client
        self._client.on_subscribe = self._client.on_unsubscribe = self._on_answer

    def run(self) -> None:
        if not (self._inbox.cursor or self._named_id or self._inbox.is_dry_run):
            self._end_earlier_session()
        self._connection.open()
        if not self._inbox.is_dry_run:
            self._check_session()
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
        own_id = _new_client_id(self._inbox.identity)
        with closing(_MqttConnection(self._options, own_id, stop=self._inbox.stop)) as clean:
            clean.open()
        # Not again with each attempt: AWS IoT takes one connection a second from a client id.
        self._inbox.put([], cursor=self._cursor.model_dump())

    def _check_session(self) -> None:
        granted, limit = self._connection.granted_expiry_s, ""
        if granted < self._expiry_s:
            kept = f"for only {roughly(granted * SECOND)}" if granted else "not at all"
            limit = f" It keeps a session {kept}, whatever 'session_expiry' says."
            log.warning("The MQTT broker may drop messages while the feed is away.%s", limit)
        if self._cursor.topics and not self._connection.had_session:
            self._inbox.lost(
                "The MQTT broker no longer has this feed's session. "
                f"Any messages that were sent while the feed was away are lost.{limit}"
            )

    def _subscribe(self) -> None:
        """On every connection, since a crash may have left a session with no subscriptions."""
        for some in _by_request([each for each in self._cursor.topics if each not in self._topics]):
            self._answer_to(self._client.unsubscribe(some)[1])
        answers: list[ReasonCode] = []
        for some in _by_request(self._topics):
            wanted: list[Any] = [(topic, self._subscribe_options()) for topic in some]
            answers += self._answer_to(self._client.subscribe(wanted)[1])
        if self._cursor.topics != self._topics:
            self._cursor.topics = self._topics
            self._inbox.put([], cursor=self._cursor.model_dump())
        for topic, answer in zip(self._topics, answers, strict=False):
            if answer.is_failure:
                raise RunError(f"The MQTT broker refused the subscription to '{topic}': {answer}.")
            if answer.value == 0:
                log.warning("The MQTT broker sends '%s' at QoS 0, which may lose messages.", topic)

    def _subscribe_options(self) -> SubscribeOptions | int:
        if not self._connection.is_v5:
            return 1
        if self._from_earliest:
            return SubscribeOptions(1, retainHandling=SubscribeOptions.RETAIN_SEND_IF_NEW_SUB)
        return SubscribeOptions(1, retainHandling=SubscribeOptions.RETAIN_DO_NOT_SEND)

    def _answer_to(self, request: int | None) -> Sequence[ReasonCode]:
        while True:
            self._connection.wait_until(lambda: request in self._answers or self._client.arrived)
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
        client, counted = self._client, 0
        self._connection.exchange(0 if client.arrived else _POLL_S)
        while counted < len(client.arrived) < _WINDOW and client.arrived_bytes < _MOST_BYTES:
            counted = len(client.arrived)
            self._connection.exchange(0)

    def _store(self) -> None:
        messages, session = self._client.take(), self._cursor.session.encode()
        payloads, deliveries, levels = [], dict[int, str](), self._levels
        for flags, packet_id, topic, body in messages:
            if not body or (flags & IS_RETAINED and not self._wants_old(flags)):
                continue
            if packet_id:
                whole = b"".join((session, topic, b"\0", body))
                digest = hashlib.blake2b(whole, digest_size=8).hexdigest()
                # Only a broker that missed the acknowledgement repeats a packet, and marks it so.
                if flags & IS_REPEAT and self._logged.get(packet_id) == digest:
                    continue
                self._logged[packet_id] = deliveries[packet_id] = digest
            payloads.append(Message(body, levels(topic)) if levels else body)
        if payloads:
            self._inbox.put_deliveries(payloads, deliveries, self._cursor.model_dump())
        self._client.acknowledge(messages)

    def _wants_old(self, flags: int) -> bool:
        """A message is marked as retained only when it is older than the subscription."""
        return self._wants_retained or bool(flags & IS_REPEAT and self._from_earliest)


class _Retained:
    """Keeps a correction of the past from taking the place of a topic's latest message."""

    def __init__(self) -> None:
        # By topic, the time and the result of its retained message.
        self._messages: dict[str, tuple[int, int | None]] = {}
        # No message is later than this, and none from an earlier run is later than `_before`.
        self.latest_time: int | None = None
        self._before = -NEVER

    def flags(self, topics: Sequence[str], rows: pl.DataFrame, mark: JsonValue) -> list[bool]:
        """Which of these rows to retain."""
        if self.latest_time is None:
            self.latest_time = self._before = mark if isinstance(mark, int) else -NEVER
        times: list[int] = occurred(rows).fill_null(-NEVER).to_list()
        self.latest_time = max(self.latest_time, *times)
        results = rows[RESULT] if RESULT in rows else repeat(None)
        return list(map(self._replaces, topics, times, results, rows[REVISION]))

    def _replaces(self, topic: str, time: int, result: int | None, revision: str | None) -> bool:
        retained_time, retained = self._messages.get(topic, (self._before, None))
        if revision and result != retained and (revision == RETRACTED or time < retained_time):
            return False
        self._messages[topic] = -NEVER if revision == RETRACTED else time, result
        return True


class Publisher(Appender):
    """Publishes rows in order, with as many in flight as the broker allows."""

    most_rows = 10_000

    def __init__(
        self,
        options: MqttOptions,
        schema: Schema,
        *,
        topic: str,
        client_id: str | None,
        retain: bool,
        max_message: int,
    ) -> None:
        self._options, self._schema, self._topic = options, schema, topic
        self._client_id, self._max_message = client_id, max_message
        self._retained = _Retained() if retain else None
        self._connection: _MqttConnection | None = None
        self._used_at = 0.0
        # After a failure one row goes first, so that the rows behind it do not overtake it.
        self._sends_singly = False

    @property
    def mark(self) -> JsonValue:
        return self._retained.latest_time if self._retained else None

    def append(self, rows: pl.DataFrame, after: JsonValue) -> None:
        topics, payloads = self._topics(rows), json_lines(rows, self._schema).splitlines()
        flags = self._retained.flags(topics, rows, after) if self._retained else repeat(False)
        messages = list(zip(topics, payloads, flags, strict=False))
        taken, refused = 0, dict[int, str]()
        try:
            for refusal in self._publish(self._connected(), messages):
                if refusal:
                    refused[taken] = refusal
                taken += 1
        except RunError as error:
            self.close()
            self._sends_singly = True
            raise NotDelivered(str(error), taken=taken, refused=refused) from None
        self._used_at = time.monotonic()
        NotDelivered.raise_for(refused, taken)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _topics(self, rows: pl.DataFrame) -> list[str]:
        if TRACK_PLACE not in self._topic:
            return [self._topic] * rows.height
        return [for_track(self._topic, track) for track in rows[TRACK]]

    def _connected(self) -> _MqttConnection:
        # Nothing pings between appends, so the broker drops a connection that is left idle.
        if self._connection and time.monotonic() - self._used_at < self._connection.keepalive_s:
            with suppress(RunError):
                self._connection.exchange(0)
                return self._connection
        self.close()
        self._connection = _MqttConnection(self._options, self._client_id or _new_client_id())
        self._connection.open()
        if getattr(self._connection.limits, "MaximumQoS", 1) == 0:
            raise RunError("The MQTT broker takes only QoS 0, which may lose messages.")
        return self._connection

    def _publish(
        self, connection: _MqttConnection, messages: list[tuple[str, bytes, bool]]
    ) -> Iterator[str]:
        """For each message in turn: nothing once the broker has it, or why it never will."""
        usual = _MOST_UNANSWERED if connection.is_v5 else _USUAL_WINDOW
        window = min(getattr(connection.limits, "ReceiveMaximum", usual), _MOST_UNANSWERED)
        largest = self._max_message
        largest = min(getattr(connection.limits, "MaximumPacketSize", largest), largest)
        unanswered: deque[int] = deque()
        for topic, payload, retain in messages:
            name = topic.encode()
            size = len(name) + len(payload) + _FRAMING_BYTES
            fits = size <= largest and 0 < len(name) <= LONGEST_TOPIC_BYTES
            while len(unanswered) >= (window if fits and not self._sends_singly else 1):
                yield self._outcome(connection, unanswered.popleft())
            if fits:
                unanswered.append(connection.client.send(name, payload, retain))
            elif size > largest:
                yield f"A message of {size:,} bytes is too large for the MQTT broker."
            else:
                yield "This track's id makes a topic that is empty or too long."
        for request in unanswered:
            yield self._outcome(connection, request)

    def _outcome(self, connection: _MqttConnection, request: int) -> str:
        answers, refusal = connection.client.answers, ""
        if request not in answers:
            connection.wait_until(lambda: request in answers)
        if (code := answers.pop(request)) >= _FIRST_FAILURE:
            answer = _name_of(code)
            refusal = f"The MQTT broker refused a message: {answer}."
            if answer not in _PERMANENT_REFUSALS:
                raise RunError(refusal)
        self._sends_singly = False
        return refusal


def _name_of(code: int) -> str:
    try:
        return str(ReasonCode(PacketTypes.PUBACK, identifier=code))
    except (KeyError, ValueError):
        return f"reason {code}"
