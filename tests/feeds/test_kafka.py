import asyncio
import ssl
import threading
from contextlib import closing, contextmanager

import pytest
from confluent_kafka import KafkaError
from pydantic import ValidationError

from tests.brokers import MockKafka, certificates, kafka, mock_kafka, unique  # noqa: F401
from tests.servers import closed_port
from tests.support import eventually
from wakeline.connectors.kafka import KafkaFeed, client
from wakeline.connectors.kafka.client import KafkaAdmin
from wakeline.core.errors import ConfigError
from wakeline.plugin.testing.feeds import (
    KEYS,
    Consumer,
    FeedPeer,
    FeedSuite,
    connect,
    message,
    until_said,
)

# ruff: noqa: F811


class Topic(FeedPeer):
    keeps_messages = True

    def __init__(self, cluster, partitions=1):
        self.cluster, self.name = cluster, cluster.new_topic(partitions)

    def feed(self, **options):
        own = {"brokers": self.cluster.brokers, "topics": self.name, "timeout": "1 s"}
        return KafkaFeed(**KEYS | own | options)

    def send(self, messages, partition=0):
        self.cluster.send(self.name, messages, partition=partition)

    def go_down(self):
        if not isinstance(self.cluster, MockKafka):
            pytest.skip("only the mock cluster can be stopped")
        self.cluster.stop()

    def come_back(self):
        self.cluster.start()

    def committed(self, group):
        return self.cluster.committed(group, self.name)


class TestKafka(FeedSuite):
    @pytest.fixture
    def peer(self, kafka):
        return Topic(kafka)


@pytest.fixture
def topic(kafka):
    return Topic(kafka, partitions=2)


@pytest.fixture
def mock_topic(mock_kafka):
    return Topic(mock_kafka, partitions=2)


@pytest.fixture
def run(consumer):
    return consumer


def messages(*tracks):
    return [message(track) for track in tracks]


def test_the_start_is_fixed_before_any_message(topic, run):
    topic.send(messages("old"))
    connect(run, topic.feed())
    run.close()
    topic.send(messages("missed"))
    connect(run, topic.feed())
    assert run.until_track("missed") == ["missed"]


def test_earliest_reads_every_partition_of_every_topic(topic, kafka, run):
    other = Topic(kafka)
    topic.send([message("a"), None, b""])
    topic.send(messages("b"), partition=1)
    other.send(messages("c"))
    connect(run, topic.feed(topics=[topic.name, other.name], start="earliest"))
    run.until(lambda: len(run.tracks) >= 3)
    assert sorted(run.tracks) == ["a", "b", "c"]
    assert run.rejects == []


@pytest.mark.parametrize(("start", "expected"), [("latest", "bc"), ("earliest", "abc")])
def test_a_new_analytic_and_a_group_with_offsets(topic, kafka, run, start, expected):
    topic.send(messages(*"abc"))
    kafka.commit(group := unique("group"), topic.name, {0: 1})
    connect(run, topic.feed(group=group, start=start))
    assert run.until_track("c") == list(expected)


@pytest.mark.parametrize("moved_to", [0, 3])
def test_saved_offsets_win_over_the_groups(topic, kafka, run, moved_to):
    feed = topic.feed(group=unique("group"))
    connect(run, feed)
    topic.send(messages("a"))
    run.until_track("a")
    run.close()
    topic.send(messages("b", "c"))
    kafka.commit(feed.group, topic.name, {0: moved_to})
    connect(run, feed)
    assert run.until_track("c") == ["a", "b", "c"]


def test_the_group_is_told_only_of_what_is_on_disk(topic, run, monkeypatch):
    connect(run, topic.feed(max_backlog=1))
    group = f"wakeline-{run.inbox.identity}"
    topic.send(messages("a"))
    eventually(lambda: topic.committed(group) == {0: 1, 1: 0})
    offered, put = [], run.inbox.put
    monkeypatch.setattr(run.inbox, "put", lambda m, **o: offered.append(m) or put(m, **o))
    topic.send(messages("blocked"))
    eventually(lambda: offered)
    run.close()
    assert topic.committed(group) == {0: 1, 1: 0}
    connect(run, topic.feed())
    assert run.until_track("blocked") == ["a", "blocked"]


def test_two_analytics_in_one_group_each_see_every_track(topic, run, tmp_path):
    feed = topic.feed(group=unique("group"))
    with closing(Consumer(tmp_path / "second")) as second:
        for each in (run, second):
            connect(each, feed)
        topic.send(messages("a"))
        topic.send(messages("b"), partition=1)
        for each in (run, second):
            each.until_track("a")
            assert sorted(each.until_track("b")) == ["a", "b"]


def test_a_dry_run_leaves_the_group_alone(topic, kafka):
    topic.send(messages(*"abc"))
    kafka.commit(group := unique("group"), topic.name, {0: 1})
    with closing(Consumer(None)) as dry:
        connect(dry, topic.feed(group=group))
        assert dry.until_track("c") == ["b", "c"]
    assert topic.committed(group) == {0: 1}


def test_an_added_partition_is_read_from_its_beginning(topic, run, monkeypatch):
    # The mock cluster cannot add one, so the second is hidden for a while.
    partitions = KafkaAdmin.partitions
    with monkeypatch.context() as patch:
        patch.setattr(KafkaAdmin, "partitions", lambda *given: partitions(*given)[:1])
        connect(run, topic.feed())
        topic.send(messages("added"), partition=1)
        topic.send(messages("a"))
        run.until_track("a")
    run.until_track("added")
    topic.send(messages("b"))
    assert run.until_track("b") == ["a", "added", "b"]
    assert run.health["failures"] == 0


def test_deleted_messages_are_counted_aloud(mock_topic, run, caplog):
    connect(run, mock_topic.feed())
    run.close()
    for track in "abc":
        mock_topic.send(messages(track))
    mock_topic.cluster.delete_before(mock_topic.name, 0, 2)
    connect(run, mock_topic.feed())
    assert run.until_track("c") == ["c"]
    assert "up to 2 messages were deleted before they were read" in caplog.text


def test_an_offset_beyond_the_end_is_said(topic, run, caplog):
    connect(run, topic.feed())
    cursor = run.inbox.cursor
    run.open(topic.feed(), start=False)
    run.inbox.put([], cursor=cursor | {"offsets": {topic.name: {"0": 50, "1": 0}}})
    topic.send(messages("a"))
    run.hosted.switch(on=True)
    assert run.until_track("a") == ["a"]
    assert "offset 50 is gone" in caplog.text


@pytest.mark.parametrize("is_stopped", [True, False])
def test_a_topic_that_is_made_again_is_read_from_its_beginning(mock_topic, run, is_stopped):
    connect(run, mock_topic.feed())
    mock_topic.send(messages("a", "b"))
    run.until_track("b")
    if is_stopped:
        run.close()
    mock_topic.cluster.delete(mock_topic.name)
    mock_topic.cluster.create(mock_topic.name, 1)
    mock_topic.send(messages("c", "d", "e"))
    if is_stopped:
        connect(run, mock_topic.feed())
    run.until(lambda: run.tracks[-3:] == ["c", "d", "e"])
    # A running feed may fetch by its old offset before it next asks for the id.
    assert "".join(run.tracks) in (["abcde"] if is_stopped else ["abcde", "abecde"])
    eventually(lambda: ("rows_dropped", True) in run.alarms)


def test_offsets_that_were_saved_with_no_id_hold(mock_topic, run):
    mock_topic.cluster.set_controller(-1)
    connect(run, mock_topic.feed())
    mock_topic.send(messages("a"))
    run.until_track("a")
    assert run.inbox.cursor["topic_ids"] == {}
    mock_topic.cluster.set_controller(1)
    connect(run, mock_topic.feed())
    mock_topic.send(messages("b"))
    assert run.until_track("b") == ["a", "b"]
    assert list(run.inbox.cursor["topic_ids"]) == [mock_topic.name]


def test_a_missing_topic_is_said_and_then_read_whole(mock_topic, run, caplog):
    mock_topic.send(messages("first"))
    mock_topic.cluster.hide(mock_topic.name, KafkaError.UNKNOWN_TOPIC_OR_PART)
    run.open(mock_topic.feed())
    until_said(caplog, f"There is no topic '{mock_topic.name}'")
    assert run.hosted.is_down
    mock_topic.cluster.hide(mock_topic.name, 0)
    assert run.until_track("first") == ["first"]


def test_a_forbidden_topic_is_said(mock_topic, run, caplog):
    mock_topic.cluster.hide(mock_topic.name, KafkaError.TOPIC_AUTHORIZATION_FAILED)
    run.open(mock_topic.feed())
    until_said(caplog, "Topic authorization failed")
    assert run.hosted.is_down


def test_a_forbidden_group_costs_no_row(mock_topic, run, caplog):
    mock_topic.cluster.fail(MockKafka.OFFSET_COMMIT, KafkaError.GROUP_AUTHORIZATION_FAILED)
    connect(run, mock_topic.feed())
    mock_topic.send(messages("a"))
    until_said(caplog, "takes no offsets")
    mock_topic.send(messages("b"))
    assert run.until_track("b") == ["a", "b"]


def test_a_broker_that_names_an_unreachable_address_is_down(mock_topic, run, caplog):
    with closed_port() as port:
        mock_topic.cluster.advertise(port)
        run.open(mock_topic.feed())
        until_said(caplog, f"127.0.0.1:{port} failed: Connection refused")
        assert run.hosted.is_down
        run.close()


def test_offsets_from_another_cluster_are_refused(topic, run):
    connect(run, topic.feed())
    with closing(MockKafka()) as other:
        run.open(topic.feed(brokers=other.brokers))
        with pytest.raises(ConfigError, match="another Kafka cluster"):
            run.until(lambda: False)


def test_a_failed_sign_in_shows_no_password_and_no_chatter(mock_topic, run, caplog, capfd):
    run.open(mock_topic.feed(sasl={"username": "van", "password": "dummy-password"}))
    until_said(caplog, "SASL")
    run.close()
    assert "dummy-password" not in caplog.text
    assert capfd.readouterr().err == ""


@contextmanager
def behind_tls(cluster, folder, server):
    """The address of a TLS front for the mock cluster, which wants a client's certificate."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=folder / "ca.pem")
    context.load_cert_chain(folder / f"{server}.pem", folder / f"{server}.key")
    context.verify_mode = ssl.CERT_REQUIRED

    async def copy(reader, writer):
        with closing(writer):
            while data := await reader.read(2**16):
                writer.write(data)

    async def relay(reader, writer):
        back_reader, back_writer = await asyncio.open_connection(*cluster.brokers.split(":"))
        both = copy(reader, back_writer), copy(back_reader, writer)
        await asyncio.gather(*both, return_exceptions=True)

    with asyncio.Runner() as runner:
        front = runner.run(asyncio.start_server(relay, "127.0.0.1", 0, ssl=context))
        loop, port = runner.get_loop(), front.sockets[0].getsockname()[1]
        (thread := threading.Thread(target=loop.run_forever)).start()
        cluster.advertise(port)
        try:
            yield f"127.0.0.1:{port}"
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            front.close()


def client_of(folder):
    names = {"ca": "ca.pem", "certificate": "client.pem", "key": "locked.key"}
    return {key: folder / name for key, name in names.items()} | {"key_password": "dummy-phrase"}


def test_tls_with_a_client_certificate(mock_topic, certificates, run):
    mock_topic.send(messages("a"))
    with behind_tls(mock_topic.cluster, certificates, "server") as front:
        run.open(mock_topic.feed(brokers=front, tls=client_of(certificates), start="earliest"))
        assert run.until_track("a") == ["a"]
        run.close()


@pytest.mark.parametrize(("server", "trusted"), [("server", False), ("elsewhere", True)])
def test_tls_verifies_authority_and_name(mock_topic, certificates, run, caplog, server, trusted):
    with behind_tls(mock_topic.cluster, certificates, server) as front:
        run.open(mock_topic.feed(brokers=front, tls=client_of(certificates) if trusted else True))
        until_said(caplog, "certificate verify failed")
        assert run.hosted.is_down
        run.close()


def test_a_missing_certificate_stops_the_analytic(topic, run, tmp_path):
    run.open(topic.feed(tls={"ca": tmp_path / "missing.pem"}))
    with pytest.raises(ConfigError, match=r"tls\.ca: This must be the path"):
        run.until(lambda: False)


@pytest.mark.parametrize(
    "wrong", [{"brokers": "kafka://host"}, {"brokers": []}, {"topics": "^a.*"}, {"topics": []}]
)
def test_wrong_settings_are_refused(wrong):
    with pytest.raises(ValidationError, match=next(iter(wrong))):
        KafkaFeed(**{"brokers": "127.0.0.1:9092", "topics": "a"} | wrong)


def test_a_commit_in_flight_to_a_broker_that_dies_holds_back_no_alarm(mock_topic, run, monkeypatch):
    monkeypatch.setattr(client, "_CLOSE_S", 0.1)
    cluster, feed = mock_topic.cluster, mock_topic.feed(group=unique("group"))
    connect(run, feed)
    mock_topic.send(messages("a"))
    eventually(lambda: mock_topic.committed(feed.group).get(0) == 1)
    cluster.stall(cluster.OFFSET_COMMIT)
    mock_topic.send(messages("b"))
    run.until_track("b")
    eventually(lambda: not cluster.is_due_to_stall(cluster.OFFSET_COMMIT))
    mock_topic.go_down()
    eventually(lambda: run.alarms[-1:] == [("feed_down", True)], "the alarm")
    mock_topic.come_back()
