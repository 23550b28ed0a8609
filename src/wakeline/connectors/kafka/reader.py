"""Reading every partition of some topics into an inbox, each message once.

The partitions are assigned here and not by the group. A rebalance would hand some tracks to a
process that lacks their state, and after a crash the dead member would hold them up.
"""

import logging
import time
from collections.abc import Sequence
from threading import Thread
from typing import TYPE_CHECKING

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition
from pydantic import BaseModel

from wakeline.connectors.kafka.client import Clients, cause
from wakeline.connectors.kafka.cluster import Cluster, Partition
from wakeline.core.errors import ConfigError, RunError
from wakeline.core.receiving import Inbox
from wakeline.core.units import SECOND

if TYPE_CHECKING:
    from wakeline.connectors.kafka.feed import KafkaFeed

log = logging.getLogger(__name__)

_MOST_MESSAGES = 20_000
_POLL_S = 0.1
_CLOSE_S = 3.0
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
    # The group is never joined, so this only limits how long closing waits for a commit.
    "session.timeout.ms": 1000,
}


class _Cursor(BaseModel):
    cluster: str | None = None
    # By topic and partition, the offset of the next message.
    offsets: dict[str, dict[int, int]] = {}


class Reader:
    def __init__(self, feed: "KafkaFeed", inbox: Inbox) -> None:
        self._feed, self._inbox = feed, inbox
        self._cursor = _Cursor.model_validate(inbox.cursor or {})
        self._group = feed.group or f"wakeline-{inbox.identity}"
        self._assigned: list[Partition] = []
        self._has_warned_of_group = False
        self._clients = Clients(feed)
        self._cluster = Cluster(self._clients, feed.timeout / SECOND, inbox.stop)
        own = {"group.id": self._group, "on_commit": self._on_commit}
        self._consumer = self._clients.make(Consumer, _CONSUMER | own)

    def run(self) -> None:
        self._survey()
        self._inbox.connected()
        while not self._inbox.stop.is_set():
            due = time.monotonic() + self._feed.timeout / SECOND / 2
            self._clients.trouble = ""
            while time.monotonic() < due and not self._clients.trouble:
                if self._inbox.stop.is_set():
                    return
                if (first := self._consumer.poll(_POLL_S)) is not None:
                    self._take([first, *self._consumer.consume(_MOST_MESSAGES - 1, 0)])
            self._survey()

    def close(self) -> None:
        # It may wait for ever for a commit to a broker that is gone, and so keep back the alarm.
        closing = Thread(target=self._consumer.close, daemon=True)
        closing.start()
        closing.join(_CLOSE_S)

    def _survey(self) -> None:
        """See that every partition can be read, and take up those that are new."""
        topics = {topic: self._cluster.partitions(topic) for topic in self._feed.topics}
        self._check_same_cluster()
        partitions = [each for of_topic in topics.values() for each in of_topic]
        # Only a partition's leader can answer this.
        ends = self._cluster.ends(partitions)

        offsets = self._cursor.offsets
        new = [(topic, n) for topic, n in partitions if n not in offsets.get(topic, {})]
        if new or not topics.keys() <= offsets.keys():
            starts = self._starts(new, ends)
            # A missing topic is noted too: all that it ever holds came after the start.
            self._cursor.offsets = {topic: {} for topic in topics} | offsets
            for (topic, number), offset in starts.items():
                self._cursor.offsets[topic][number] = offset
            self._put([])
        if missing := [topic for topic, of_topic in topics.items() if not of_topic]:
            raise RunError(f"There is no topic '{missing[0]}'.")
        if partitions != self._assigned:
            self._assigned = partitions
            self._consumer.assign(self._positions())

    def _check_same_cluster(self) -> None:
        if self._cursor.cluster not in (None, self._cluster.id):
            raise ConfigError(
                "The saved offsets are from another Kafka cluster.",
                "brokers",
                hint="Run with --fresh to start again, or with --state to keep both.",
            )
        self._cursor.cluster = self._cluster.id

    def _starts(self, new: list[Partition], ends: dict[Partition, int]) -> dict[Partition, int]:
        starts = self._cluster.beginnings(new)
        if self._feed.start == "latest":
            # A partition that was added to a known topic holds only later messages.
            first_seen = [each for each in new if each[0] not in self._cursor.offsets]
            starts |= {each: ends[each] for each in first_seen}
            if self._feed.group:
                starts |= self._cluster.committed(self._feed.group, first_seen)
        return starts

    def _take(self, batch: Sequence[Message]) -> None:
        values: list[bytes] = []
        failed: list[tuple[Message, KafkaError]] = []
        offsets = self._cursor.offsets
        for message in batch:
            if error := message.error():
                failed.append((message, error))
                continue
            offsets[message.topic()][message.partition()] = message.offset() + 1  # type: ignore[index, operator]
            # A tombstone has no value.
            if value := message.value():
                values.append(value)
        if len(failed) < len(batch):
            self._put(values)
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
        wanted = self._cursor.offsets[topic][number]
        first = self._cluster.beginnings([partition])[partition]
        if wanted < first:
            loss = f"up to {first - wanted:,} messages were deleted before they were read"
        else:
            loss = f"offset {wanted:,} is gone, as when a topic is made anew, so rows may repeat"
        said = f"In partition {number} of '{topic}', {loss}. Going on from {first}."
        log.warning("%s", said)
        if wanted < first:
            self._inbox.lost(said)
        self._cursor.offsets[topic][number] = first
        self._put([])
        self._consumer.assign(self._positions())

    def _put(self, values: Sequence[bytes]) -> None:
        self._inbox.put(values, cursor=self._cursor.model_dump(mode="json"))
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
