"""Reading and writing Kafka, through librdkafka. It needs the `kafka` extra.

- The reader assigns itself every partition, and never joins its group. A rebalance would hand some
  tracks to a process that lacks their state, and after a crash the dead member would hold them up.
- Offsets are saved in one commit with their rows. The group is told only afterwards.
- A topic's id is saved with its offsets, which mean nothing in a later topic of the same name.
- librdkafka retries for ever in silence, and tells the cause only to a callback. So every wait here
  has a deadline, after which the cluster counts as down.
"""

import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from threading import Event, Thread
from typing import Any, TypeVar

import polars as pl
from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]
from pydantic import BaseModel, JsonValue

from wakeline.connectors.kafka.messages import Unpacked, Unpacker
from wakeline.connectors.kafka.options import KafkaOptions
from wakeline.connectors.kafka.properties import revealed
from wakeline.connectors.options import Certificates
from wakeline.formats.encoders import json_lines
from wakeline.plugin import (
    SECOND,
    TRACK,
    Appender,
    ConfigError,
    Inbox,
    NotDelivered,
    Redactor,
    RunError,
    Schema,
)

log = logging.getLogger(__name__)

Client = TypeVar("Client")

# A fatal error may come as a bare KafkaError, which `except Exception` does not catch, or as the
# cause of a SystemError, when the driver goes on to run another callback.
FAILURES: Any = (KafkaException, KafkaError, SystemError)

# Without a logger, librdkafka writes every attempt to standard error, where nothing is masked.
_SILENT = logging.Logger("librdkafka", logging.CRITICAL + 1)

Partition = tuple[str, int]

# A request for metadata cannot be interrupted, so a stop may wait this long.
_METADATA_S = 2.0
_ADMIN_POLL_S = 0.05

# What a broker from before Kafka 2.8 gives for a topic's id.
_NO_ID = "A" * 22

_MOST_MESSAGES = 20_000
_POLL_S = 0.1
_CLOSE_S = 3.0
_NO_SUCH_PROPERTY = "wakeline.stop.here"
_NO_NEW_TOPICS = {"allow.auto.create.topics": False}
_CONSUMER = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "check.crcs": True,
    # A commit waits behind the fetch on its connection.
    "fetch.wait.max.ms": 100,
    # By default a full queue pauses fetching for a second.
    "fetch.queue.backoff.ms": 10,
    # The group is never joined, so this only limits how long a commit waits for a coordinator.
    "session.timeout.ms": 1000,
}

# A broker refuses a batch as a whole, so batches stay far below any usual limit.
_BATCH_BYTES = 64 * 1024
_PRODUCER = {
    "enable.idempotence": True,
    "acks": "all",
    # As Java's clients do, so that a track has the same partition whoever writes it.
    "partitioner": "murmur2_random",
    "batch.size": _BATCH_BYTES,
    "linger.ms": 1,
    # The output's own queue does the waiting.
    "message.timeout.ms": 0,
}

# By a row's position: None once the brokers have it, else why they do not.
Reports = dict[int, KafkaError | None]


class _KafkaClients:
    """Makes clients for one cluster, and keeps the latest error that any of them had."""

    def __init__(self, options: KafkaOptions) -> None:
        self._options = options
        self.last_error = ""

    def make(
        self,
        kind: Callable[[dict[str, Any]], Client],
        defaults: Mapping[str, Any],
        fixed: Mapping[str, Any],
    ) -> Client:
        """The user's properties go before `defaults`, and `fixed` before those."""
        shared = {
            "bootstrap.servers": ",".join(self._options.brokers),
            "client.id": "wakeline",
            "enable.metrics.push": False,
            "socket.keepalive.enable": True,
            "reconnect.backoff.max.ms": 1000,
            "logger": _SILENT,
            "error_cb": self._note,
        }
        properties = revealed(self._options.properties)
        try:
            return kind({**shared, **_security(self._options), **defaults, **properties, **fixed})
        except KafkaException as error:
            said = cause(error)
            key = next((("properties", name) for name in properties if name in said), ())
            raise ConfigError(f"Kafka's client says: {said}.", *key) from None

    def explain(self, failure: str) -> str:
        if self.last_error:
            return f"{failure}: {self.last_error}."
        # librdkafka waits for a token in silence.
        sasl = self._options.sasl
        return (
            f"{failure}, or the token endpoint gives no token."
            if sasl and sasl.token_url
            else f"{failure}."
        )

    def _note(self, error: KafkaError) -> None:
        # This one follows the error that says why.
        if error.code() != KafkaError._ALL_BROKERS_DOWN or not self.last_error:
            self.last_error = cause(error)


def check_properties(options: KafkaOptions) -> None:
    """Has librdkafka judge each name and value, but make no client."""
    for name, value in revealed(options.properties).items():
        # Merely to set one of these may load code.
        if name.startswith(("plugin.", "sasl.oauthbearer.metadata.")):
            continue
        try:
            Producer({name: value, _NO_SUCH_PROPERTY: ""})
        except KafkaException as error:
            if _NO_SUCH_PROPERTY not in (said := cause(error)):
                said = Redactor.of(options).redact(said)
                raise ConfigError(f"Kafka's client says: {said}.", "properties", name) from None


def cause(error: object) -> str:
    while isinstance(error, SystemError) and error.__cause__:
        error = error.__cause__
    reported = error.args[0] if isinstance(error, KafkaException) else error
    text = reported.str() if isinstance(reported, KafkaError) else str(reported)
    # Timings would make each attempt's message a new one.
    return re.sub(r" after \d+ ms", "", text.partition(" (after ")[0]).rstrip(".")


def _security(options: KafkaOptions) -> dict[str, str]:
    protocol = "ssl" if options.tls else "plaintext"
    settings = {"security.protocol": f"sasl_{protocol}" if options.sasl else protocol}
    if sasl := options.sasl:
        settings["sasl.mechanism"] = sasl.mechanism
        if sasl.username and sasl.password is not None:
            settings["sasl.username"] = sasl.username
            settings["sasl.password"] = sasl.password.get_secret_value()
        elif sasl.token_url and sasl.client_id and sasl.client_secret is not None:
            # librdkafka then gets and renews the token itself, on a thread of its own.
            oauth = {
                "method": "oidc",
                "token.endpoint.url": sasl.token_url.text,
                "client.id": sasl.client_id,
                "client.secret": sasl.client_secret.get_secret_value(),
                "scope": sasl.scope,
            }
            settings |= {f"sasl.oauthbearer.{n}": value for n, value in oauth.items() if value}
    if options.tls:
        settings["ssl.endpoint.identification.algorithm"] = "https"
    if isinstance(tls := options.tls, Certificates):
        settings |= {f"ssl.{name}.location": str(path) for name, path in tls.files().items()}
        if tls.certificate:
            settings.setdefault("ssl.key.location", settings["ssl.certificate.location"])
        if tls.key_password:
            settings["ssl.key.password"] = tls.key_password.get_secret_value()
    return settings


class KafkaAdmin:
    """Asks about topics and offsets. Each question is answered in time, or raises."""

    def __init__(self, clients: _KafkaClients, timeout: float, stop: Event) -> None:
        self._clients, self._timeout, self._stop = clients, timeout, stop
        self._client = clients.make(AdminClient, {}, _NO_NEW_TOPICS)
        # Known once a topic has been asked for.
        self.id: str | None = None
        self.has_controller = False

    def partitions(self, topic: str) -> list[Partition]:
        """None at all if there is no such topic."""
        metadata = self._metadata(topic)
        self.id = metadata.cluster_id
        self.has_controller = metadata.controller_id in metadata.brokers
        found = metadata.topics[topic]
        if found.error and found.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise RunError(f"Cannot read the topic '{topic}': {cause(found.error)}.")
        return [(topic, number) for number in sorted(found.partitions)]

    def topic_ids(self, topics: list[str]) -> dict[str, str]:
        """Of those that have one. librdkafka asks only the controller for them."""
        replies = self._client.describe_topics(
            TopicCollection(topics), request_timeout=self._timeout
        )
        found = self._results(replies, "the topics' ids")
        ids = {topic: str(each.topic_id or _NO_ID) for topic, each in found.items()}
        return {topic: each for topic, each in ids.items() if each != _NO_ID}

    def beginnings(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        return self._offsets(partitions, OffsetSpec.earliest())  # type: ignore[no-untyped-call]

    def ends(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        return self._offsets(partitions, OffsetSpec.latest())  # type: ignore[no-untyped-call]

    def committed(self, group: str, partitions: Iterable[Partition]) -> dict[Partition, int]:
        """Of those partitions for which the group has an offset."""
        if not (asked := [TopicPartition(*each) for each in partitions]):
            return {}
        replies = self._client.list_consumer_group_offsets(
            [ConsumerGroupTopicPartitions(group, asked)], request_timeout=self._timeout
        )
        found = self._results(replies, f"the group '{group}'")[group].topic_partitions
        return {(each.topic, each.partition): each.offset for each in found if each.offset >= 0}

    def _offsets(self, partitions: Iterable[Partition], end: OffsetSpec) -> dict[Partition, int]:
        if not (asked := {TopicPartition(*each): end for each in partitions}):
            return {}
        replies = self._client.list_offsets(
            asked, isolation_level=IsolationLevel.READ_COMMITTED, request_timeout=self._timeout
        )
        found = self._results(replies, "every partition")
        return {(each.topic, each.partition): reply.offset for each, reply in found.items()}

    def _metadata(self, topic: str) -> Any:
        for left in self._until_timeout():
            try:
                return self._client.list_topics(topic, timeout=min(left, _METADATA_S))
            except KafkaException:
                self._stop.wait(_ADMIN_POLL_S)
        raise RunError(self._clients.explain("No Kafka broker answers"))

    def _results(self, replies: Mapping[Any, Future[Any]], subject: str) -> dict[Any, Any]:
        failure = f"Kafka does not answer for {subject}"
        if all(wait(replies.values(), _ADMIN_POLL_S).not_done for _ in self._until_timeout()):
            raise RunError(self._clients.explain(failure))
        try:
            return {key: reply.result() for key, reply in replies.items()}
        except KafkaException as error:
            raise RunError(self._clients.explain(f"{failure} ({cause(error)})")) from None

    def _until_timeout(self) -> Iterator[float]:
        """The seconds that are left, for each turn of a wait."""
        deadline = time.monotonic() + self._timeout
        while (left := deadline - time.monotonic()) > 0 and not self._stop.is_set():
            self._client.poll(0)
            yield left
        self._client.poll(0)


class _KafkaCursor(BaseModel):
    cluster: str | None = None
    # By topic and partition, the offset of the next message.
    offsets: dict[str, dict[int, int]] = {}
    topic_ids: dict[str, str] = {}


class KafkaReader:
    """Puts every message of some topics into an inbox, once."""

    def __init__(
        self,
        options: KafkaOptions,
        inbox: Inbox,
        unpacker: Unpacker,
        *,
        topics: Sequence[str],
        group: str | None,
        from_earliest: bool,
    ) -> None:
        self._inbox, self._topics, self._timeout = inbox, topics, options.timeout / SECOND
        self._unpacker = unpacker
        self._named_group, self._from_earliest = group, from_earliest
        self._cursor = _KafkaCursor.model_validate(inbox.cursor or {})
        self._group = group or f"wakeline-{inbox.identity}"
        self._assigned: list[Partition] = []
        self._has_warned_of_group, self._may_have_ids = False, True
        self._clients = _KafkaClients(options)
        self._admin = KafkaAdmin(self._clients, self._timeout, inbox.stop)
        own = {"group.id": self._group, "on_commit": self._on_commit}
        self._consumer = self._clients.make(Consumer, _CONSUMER, own | _NO_NEW_TOPICS)

    def run(self) -> None:
        self._read_first(self._check_partitions())
        self._inbox.connected()
        while not self._inbox.stop.is_set():
            due = time.monotonic() + self._timeout / 2
            self._clients.last_error = ""
            while time.monotonic() < due and not self._clients.last_error:
                if self._inbox.stop.is_set():
                    return
                self._read()
            self._check_partitions()

    def close(self) -> None:
        # Closing waits for a commit that was in flight when its broker went down. librdkafka
        # retries that for a minute or more, and the feed's alarm must not wait so long.
        closing = Thread(target=self._consumer.close, daemon=True)
        closing.start()
        closing.join(_CLOSE_S)

    def _read(self) -> bool:
        if (first := self._consumer.poll(_POLL_S)) is not None:
            self._take([first, *self._consumer.consume(_MOST_MESSAGES - 1, 0)])
        return first is not None

    def _read_first(self, ends: Mapping[Partition, int]) -> None:
        """While messages have to wait, the feed is down, or their tracks would seem silent."""

        def is_behind(saved: TopicPartition, fetched: TopicPartition) -> bool:
            # The mark that ends a transaction has an offset, and is no message.
            return max(saved.offset, fetched.offset) < ends[saved.topic, saved.partition]

        deadline = time.monotonic() + 3 * self._timeout
        while time.monotonic() < deadline and not self._inbox.stop.is_set():
            fetched = self._consumer.position(self._positions())
            if not any(map(is_behind, self._positions(), fetched)) or self._read():
                return

    def _check_partitions(self) -> dict[Partition, int]:
        """See that every partition can be read, and take up new ones. Gives their ends."""
        topics = {topic: self._admin.partitions(topic) for topic in self._topics}
        self._check_same_cluster()
        self._check_same_topics([topic for topic, of_topic in topics.items() if of_topic])
        partitions = [each for of_topic in topics.values() for each in of_topic]
        # Only a partition's leader can answer this.
        ends = self._admin.ends(partitions)

        offsets = self._cursor.offsets
        new = [(topic, n) for topic, n in partitions if n not in offsets.get(topic, {})]
        if new or not topics.keys() <= offsets.keys():
            starts = self._starts(new, ends)
            # A missing topic is noted too: all that it ever holds came after the start.
            self._cursor.offsets = {topic: {} for topic in topics} | offsets
            for (topic, number), offset in starts.items():
                self._cursor.offsets[topic][number] = offset
            self._put(Unpacked())
        if missing := [topic for topic, of_topic in topics.items() if not of_topic]:
            raise RunError(f"There is no topic '{missing[0]}'.")
        if partitions != self._assigned:
            self._assigned = partitions
            self._consumer.assign(self._positions())
        return ends

    def _check_same_cluster(self) -> None:
        if self._cursor.cluster not in (None, self._admin.id):
            raise ConfigError(
                "The saved offsets are from another Kafka cluster.",
                "brokers",
                hint="Run with --fresh to start again, or with --state to keep both.",
            )
        self._cursor.cluster = self._admin.id

    def _check_same_topics(self, topics: list[str]) -> None:
        """One that was deleted and made again is read from its beginning."""
        saved, ids = self._cursor.topic_ids, self._topic_ids(topics)
        if ids.items() <= saved.items():
            return
        remade = [topic for topic in ids if saved.get(topic, ids[topic]) != ids[topic]]
        for topic in remade:
            self._cursor.offsets[topic] = {}
            self._inbox.lost(
                f"The topic '{topic}' was deleted and made again. Any messages of the old one that "
                "were unread are lost. The new one is read from its beginning."
            )
        saved |= ids
        is_reading_old = bool(remade and self._assigned)
        if is_reading_old:
            self._assigned = []
        self._put(Unpacked())
        if is_reading_old:
            # A new consumer holds nothing that it fetched by the old offsets.
            raise RunError(f"The topic '{remade[0]}' was made again.")

    def _topic_ids(self, topics: list[str]) -> dict[str, str]:
        """A cluster that has never given an id need not answer."""
        if not topics:
            return {}
        if not self._cursor.topic_ids.keys().isdisjoint(topics):
            return self._admin.topic_ids(topics)
        if self._may_have_ids and self._admin.has_controller:
            with suppress(RunError):
                return self._admin.topic_ids(topics)
            self._may_have_ids = False
        return {}

    def _starts(self, new: list[Partition], ends: dict[Partition, int]) -> dict[Partition, int]:
        starts = self._admin.beginnings(new)
        if not self._from_earliest:
            # A partition that was added to a known topic holds only later messages.
            first_seen = [each for each in new if each[0] not in self._cursor.offsets]
            starts |= {each: ends[each] for each in first_seen}
            if self._named_group:
                starts |= self._admin.committed(self._named_group, first_seen)
        return starts

    def _take(self, batch: Sequence[Message]) -> None:
        messages: list[Message] = []
        failed: list[tuple[Message, KafkaError]] = []
        offsets = self._cursor.offsets
        for message in batch:
            if error := message.error():
                failed.append((message, error))
                continue
            offsets[message.topic()][message.partition()] = message.offset() + 1  # type: ignore[index, operator]
            messages.append(message)
        if messages:
            unpacked = self._unpacker.unpack(messages)
            self._inbox.connected()
            self._put(unpacked)
        for message, error in failed:
            if error.code() == KafkaError._AUTO_OFFSET_RESET:
                self._recover((message.topic() or "", message.partition() or 0))
            elif error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
                self._on_commit(error, [])
            else:
                raise RunError(f"Cannot read from Kafka: {cause(error)}.")

    def _recover(self, partition: Partition) -> None:
        """Go on in a partition that no longer has the next offset, and say what that cost."""
        topic, number = partition
        self._check_same_topics([topic])
        wanted = self._cursor.offsets[topic][number]
        first = self._admin.beginnings([partition])[partition]
        if wanted < first:
            loss = f"up to {first - wanted:,} messages were deleted before they were read"
        else:
            loss = f"offset {wanted:,} is gone, as when a topic is made anew, so rows may repeat"
        said = f"In partition {number} of '{topic}', {loss}. Going on from {first}."
        log.warning("%s", said)
        if wanted < first:
            self._inbox.lost(said)
        self._cursor.offsets[topic][number] = first
        self._put(Unpacked())
        self._consumer.assign(self._positions())

    def _put(self, batch: Unpacked) -> None:
        cursor = self._cursor.model_dump(mode="json")
        self._inbox.put(batch.values, cursor=cursor, refusals=batch.refusals, ended=batch.ended)
        if self._assigned and not self._inbox.is_dry_run:
            self._consumer.commit(offsets=self._positions(), asynchronous=True)

    def _positions(self) -> list[TopicPartition]:
        offsets = self._cursor.offsets
        return [TopicPartition(topic, n, offsets[topic][n]) for topic, n in self._assigned]

    def _on_commit(self, error: KafkaError | None, partitions: list[TopicPartition]) -> None:
        error = error or next((each.error for each in partitions if each.error), None)
        # Codes below zero are the client's own, such as a broker that is down.
        if error and error.code() > 0 and not self._has_warned_of_group:
            self._has_warned_of_group = True
            log.warning(
                "The group '%s' takes no offsets (%s). No row is lost, but its lag will be wrong.",
                self._group,
                cause(error),
            )


class KafkaAppender(Appender):
    """Produces rows, and works out from the delivery reports which of them arrived."""

    most_rows = 10_000

    def __init__(self, options: KafkaOptions, topic: str, schema: Schema) -> None:
        self._topic, self._schema = topic, schema
        self._timeout = options.timeout / SECOND
        self._clients = _KafkaClients(options)
        self._producer: Producer | None = None
        self._sends_singly = False
        given = revealed(options.properties)
        self._is_idempotent = given.get("enable.idempotence", "t").lower() in ("true", "t", "1")
        size = given.get("batch.size", "")
        self._batch_bytes = int(size) if size.isdecimal() else _BATCH_BYTES

    def append(self, rows: pl.DataFrame, after: JsonValue) -> None:
        values = json_lines(rows, self._schema).splitlines()
        keys = rows[TRACK].to_list() if TRACK in rows else [None] * rows.height
        try:
            reports = self._send(keys, values)
        except FAILURES as error:
            self.close()
            raise RunError(f"Cannot write to Kafka: {cause(error)}.") from None

        refused: dict[int, str] = {}
        for position, value in enumerate(values):
            if position not in reports:
                failure = self._clients.explain("Kafka does not answer")
            elif (report := reports[position]) is None:
                continue
            elif report.code() != KafkaError.MSG_SIZE_TOO_LARGE:
                failure = f"Cannot write to the topic '{self._topic}': {cause(report)}."
            elif self._sends_singly or len(values) == 1 or len(value) >= self._batch_bytes:
                refused[position] = f"A message of {len(value):,} bytes is too large for Kafka."
                continue
            else:
                # Its batch may be to blame, or another row in it.
                self._sends_singly = True
                failure = f"The topic '{self._topic}' takes only small batches."
            self.close()
            raise NotDelivered(failure, taken=position, refused=refused)
        NotDelivered.raise_for(refused, len(values))

    def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            # What it still holds must not arrive behind the next attempt.
            with suppress(*FAILURES):
                producer.purge()
                producer.flush(0)

    def _send(self, keys: Sequence[str | None], values: Sequence[bytes]) -> Reports:
        if self._producer is None:
            own = {
                "batch.num.messages": self.most_rows,
                # A missing topic must be reported before the wait for the brokers ends.
                "topic.metadata.propagation.max.ms": min(int(self._timeout * 250), 30_000),
            }
            fixed = {"batch.num.messages": 1} if self._sends_singly else {}
            if not self._is_idempotent:
                # Its own retry would be overtaken, even with one request in flight. Ours sends all
                # the later rows again.
                fixed |= {"retries": 0, "message.send.max.retries": 0}
            self._producer = self._clients.make(Producer, _PRODUCER | own, fixed)
        producer, reports = self._producer, Reports()
        self._clients.last_error = ""

        def note(position: int, error: KafkaError | None, _: object) -> None:
            reports[position] = error

        for position, (key, value) in enumerate(zip(keys, values, strict=True)):
            try:
                producer.produce(self._topic, value, key, on_delivery=partial(note, position))
            except BufferError:
                break
            except KafkaException as error:
                reports[position] = error.args[0]
                if error.args[0].code() != KafkaError.MSG_SIZE_TOO_LARGE:
                    break
        # A slow cluster is given as long as it makes progress.
        reported = len(reports)
        while producer.flush(self._timeout) and len(reports) > reported:
            reported = len(reports)
        return reports
