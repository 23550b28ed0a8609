"""The feed and the output, in one file so that they share a broker."""

import json
import time
from contextlib import closing
from urllib.parse import unquote

import polars as pl
import pytest
from pydantic import ValidationError

from tests.brokers import certificates, unique  # noqa: F401
from tests.rabbitmq import LARGEST_MESSAGE, link, rabbitmq  # noqa: F401
from tests.servers import closed_port
from tests.support import eventually
from wakeline.connectors.rabbitmq import RabbitmqFeed, RabbitmqOutput
from wakeline.core.columns import TRACK
from wakeline.core.errors import ConfigError, RunError
from wakeline.plugin.testing.feeds import (
    KEYS,
    Consumer,
    FeedPeer,
    FeedSuite,
    connect,
    hurry,
    message,
    until_said,
)
from wakeline.plugin.testing.outputs import (
    SCHEMA,
    OutputPeer,
    OutputRun,
    OutputSuite,
    make_rows,
    quick_retries,  # noqa: F401
)
from wakeline.store.queues import REASON
from wakeline.workspace.editing.listening import messages_of

# ruff: noqa: F811

# The class and the method in the frame of a Basic.Ack.
ACK = bytes([0, 0, 0, 13, 0, 60, 0, 80])
QUORUM, STREAM = ({"x-queue-type": kind} for kind in ("quorum", "stream"))


# The feed


class Sender(FeedPeer):
    """With no `queue`, it sends to an exchange, and the feed has a queue of its own."""

    keeps_messages = True

    def __init__(self, broker, link, queue=None):
        self.broker, self.link, self.queue = broker, link, queue
        self.exchange = None if queue else broker.new_exchange()

    def feed(self, **options):
        own = {"url": self.link.url, "queue": self.queue, "exchange": self.exchange}
        return RabbitmqFeed(**KEYS | own | options)

    def send(self, messages, key="vans.a", **properties):
        self.broker.send(self.exchange or "", self.queue or key, messages, **properties)

    def go_down(self):
        self.link.is_cut = True

    def come_back(self):
        self.link.is_cut = False


@pytest.fixture
def sender(rabbitmq, link):
    return Sender(rabbitmq, link)


@pytest.fixture
def queued(rabbitmq, link):
    return lambda arguments=None: Sender(rabbitmq, link, rabbitmq.new_queue(arguments))


@pytest.fixture
def run(tmp_path, monkeypatch):
    hurry(monkeypatch)
    with closing(Consumer(tmp_path)) as consumer:
        yield consumer


class TestFeed(FeedSuite):
    @pytest.fixture
    def peer(self, sender):
        return sender


def test_routing_keys_choose_messages_and_fill_a_field(sender, run):
    keyed = {"key_field": "key", "track": "key"}
    connect(run, sender.feed(routing_keys=["vans.*", "007", "ships.#"], **keyed))
    for key in ("vans.a.b", "007", "ships.a.b"):
        sender.send([b"", message("x")], key)
    run.until_track("ships.a.b")
    connect(run, sender.feed(routing_keys="vans.*", **keyed))
    for key in ("007", "vans.Zoë"):
        sender.send([message("x")], key)
    assert run.until_track("vans.Zoë") == ["007", "ships.a.b", "vans.Zoë"]
    assert run.rejects == []


@pytest.mark.parametrize("kind", [None, QUORUM, STREAM, {"x-single-active-consumer": True}])
def test_a_redelivery_counts_once_and_an_equal_message_again(queued, run, kind):
    sender = queued(kind)
    connect(run, sender.feed())
    sender.link.cut_at = ACK
    sender.send(map(message, "aab"))
    eventually(lambda: sender.link.is_cut)
    run.open(sender.feed(), start=False)
    sender.send(map(message, "bc"))
    sender.come_back()
    run.hosted.switch(on=True)
    assert run.until_track("c") == list("aabbc")


def test_what_was_not_on_disk_comes_again_though_an_equal_message_was(queued, run):
    sender = queued()
    connect(run, sender.feed())
    sender.send([message("a")])
    run.until_track("a")
    eventually(lambda: not run.inbox.cursor["unsettled"])
    run.close()
    sender.send([message("a"), message("b")])
    # A look leaves them marked as redelivered, as a crash before the commit does.
    assert len(messages_of(sender.feed(), 10)) == 2
    connect(run, sender.feed())
    assert run.until_track("b") == list("aab")


def test_a_full_log_acknowledges_nothing_and_keeps_the_connection(queued, run):
    sender = queued()
    connect(run, sender.feed(max_backlog=1, timeout="1 s"))
    sender.send([message("a")])
    eventually(lambda: run.health["state"] == "log_full")
    sender.send(map(message, range(2500)))
    # RabbitMQ hangs up after two heartbeats are missed.
    time.sleep(3.5)
    assert sender.broker.status(sender.queue).consumer_count == 1
    run.close()
    eventually(lambda: sender.broker.status(sender.queue).message_count == 2500)
    connect(run, sender.feed())
    assert run.until_track(2499) == ["a", *map(str, range(2500))]


@pytest.mark.parametrize("kind", [STREAM, QUORUM, None])
def test_what_is_sent_while_it_is_stopped_before_its_first_message(queued, run, kind):
    sender = queued(kind)
    if kind == STREAM:
        sender.send([message("old")])
        # AMQP tells time in whole seconds.
        second = int(time.time())
        eventually(lambda: time.time() > second + 1)
    for _ in range(2):
        connect(run, sender.feed())
        run.close()
    sender.send([message("a")])
    connect(run, sender.feed())
    run.until_track("a")
    connect(run, sender.feed())
    sender.send([message("b")])
    assert run.until_track("b") == ["a", "b"]


def test_an_offset_header_does_not_make_a_queue_a_stream(queued, run):
    sender = queued()
    connect(run, sender.feed())
    sender.send([message("a")], headers={"x-stream-offset": 7})
    run.until_track("a")
    connect(run, sender.feed())
    sender.send([message("b")])
    assert run.until_track("b") == ["a", "b"]


@pytest.mark.parametrize("is_away", [False, True])
def test_a_deleted_queue_is_said_and_made_again(sender, run, caplog, is_away):
    connect(run, sender.feed())
    connect(run, sender.feed())
    own = run.inbox.cursor["queue"]
    assert "was deleted" not in caplog.text
    sender.link.is_cut = is_away
    eventually(lambda: run.hosted.is_down == is_away)
    sender.broker.channel.queue_delete(own)
    sender.come_back()
    eventually(lambda: ("rows_dropped", True) in run.alarms)
    eventually(lambda: sender.link.connections > 2)
    run.until_connected()
    sender.send([message("a")])
    assert run.until_track("a") == ["a"]


def test_it_is_down_while_its_queue_or_exchange_is_missing(sender, run, caplog):
    run.open(sender.feed(exchange=None, queue=(name := unique("later"))))
    until_said(caplog, f"no queue '{name}'")
    connect(run, sender.feed(queue=name, timeout="1 s"))
    sender.broker.channel.exchange_delete(sender.exchange)
    # pika says so too, before the feed knows.
    until_said(caplog, f"RabbitMQ says: NOT_FOUND - no exchange '{sender.exchange}'")
    sender.broker.channel.exchange_declare(sender.exchange, "topic")
    run.until_connected()
    sender.send([message("a")])
    assert run.until_track("a") == ["a"]
    assert ("rows_dropped", True) not in run.alarms


def test_a_direct_exchange_asks_for_its_keys(sender, run, caplog):
    sender.exchange = "amq.direct"
    run.open(sender.feed())
    until_said(caplog, "is a direct exchange")
    for exchange, keys in [("amq.direct", "vans.a"), ("amq.fanout", "#")]:
        sender.exchange = exchange
        connect(run, sender.feed(routing_keys=keys))
        sender.send([message(exchange)])
        run.until_track(exchange)


def test_a_fresh_start_empties_its_own_queue(sender, run):
    connect(run, sender.feed())
    run.close()
    sender.send([message("old")])
    run.cursor = None
    connect(run, sender.feed())
    sender.send([message("new")])
    assert run.until_track("new") == ["new"]


@pytest.mark.parametrize("kind", [None, QUORUM])
def test_two_feeds_do_not_share_a_queue(queued, run, tmp_path, caplog, kind):
    sender = queued(kind)
    connect(run, sender.feed())
    with closing(Consumer(tmp_path / "other")) as other:
        other.open(sender.feed())
        until_said(caplog, "Another client reads the queue")
        sender.send(map(message, "abc"))
        assert run.until_track("c") == list("abc")


def test_a_dry_run_of_an_exchange_takes_nothing(sender, run):
    feed = sender.feed(queue=unique("named"))
    connect(run, feed)
    run.close()
    sender.send([message("waiting")])
    with closing(Consumer(None)) as dry:
        connect(dry, feed)
        sender.send(map(message, "ab"))
        assert dry.until_track("b") == ["a", "b"]
    connect(run, feed)
    assert run.until_track("b") == ["waiting", "a", "b"]


def test_a_dry_run_of_a_queue_gives_back_what_it_sees(queued, run):
    sender = queued()
    sender.send(map(message, "ab"))
    with closing(Consumer(None)) as dry:
        connect(dry, sender.feed())
        assert dry.until_track("b") == ["a", "b"]
        connect(run, sender.feed())
        assert run.until_track("b") == ["a", "b"]
    assert messages_of(sender.feed(), 0.3) == []


def test_a_sample_uses_up_no_delivery_of_a_quorum_queue(queued):
    sender = queued(QUORUM | {"x-delivery-limit": 0})
    sender.send([message("a")])
    with pytest.raises(RunError, match="only at a classic queue"):
        messages_of(sender.feed(), 10)
    assert sender.broker.status(sender.queue).message_count == 1


@pytest.mark.parametrize("proof", ["password", "password in the address", "certificate"])
def test_signing_in_over_tls(sender, certificates, run, proof, tmp_path):
    tls, options = {"ca": certificates / "ca.pem"}, {}
    url = f"amqps://127.0.0.1:{sender.broker.tls_port}/%2F"
    if proof == "certificate":
        tls |= {"certificate": certificates / "client.pem", "key": certificates / "client.key"}
    elif proof == "password":
        options = {"username": "van", "password": "dummy/password"}
    else:
        url = url.replace("//", "//van:dummy%2Fpassword@")
    connect(run, sender.feed(url=url, tls=tls, **options))
    sender.send(map(message, range(500)))
    assert run.until_track(499) == [str(n) for n in range(500)]
    assert not any(b"dummy" in file.read_bytes() for file in (tmp_path / "feeds").iterdir())


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("amqp://van:dummy-wrong@127.0.0.1:{port}", "Login was refused"),
        ("amqp://127.0.0.1:{port}/nowhere", "vhost nowhere not found"),
        ("amqp://127.0.0.1:{port}/fleet", "in vhost 'fleet'"),
        ("amqps://127.0.0.1:{tls_port}", "its certificate is not trusted"),
        ("amqp://127.0.0.1:{tls_port}", "may want amqps://"),
        ("amqp://127.0.0.1:{closed}", "127.0.0.1: Connection refused."),
    ],
)
def test_a_failed_connection_is_explained(sender, url, said):
    with closed_port() as closed, pytest.raises(RunError) as failure:
        messages_of(sender.feed(url=url.format(**vars(sender.broker), closed=closed)), 10)
    assert said in f"{failure.value.message} {failure.value.hint}"
    assert "dummy" not in str(failure.value)


# The output


class Receiver(OutputPeer):
    refused_note = "x" * LARGEST_MESSAGE
    gets_objects = True

    def __init__(self, broker, link, arguments=None):
        self.broker, self.link, self.queue = broker, link, broker.new_queue(arguments)
        self.messages = []

    def output(self, **options):
        destination = {} if "exchange" in options else {"queue": self.queue}
        return RabbitmqOutput(**destination | options, url=self.link.url, timeout="1 s")

    def received(self):
        self.messages += self.broker.take(self.queue)
        return [json.loads(body) for *_, body in self.messages]

    def numbers(self):
        return [row["n"] for row in self.received()]

    def go_down(self):
        self.link.is_cut = True

    def stall(self):
        self.link.is_frozen = True

    def come_up(self):
        self.link.is_cut = self.link.is_frozen = False


@pytest.fixture
def receiver(rabbitmq, link):
    return Receiver(rabbitmq, link)


class TestOutput(OutputSuite):
    @pytest.fixture
    def peer(self, receiver):
        return receiver


def test_more_rows_than_the_window_arrive_in_order(receiver, tmp_path):
    with OutputRun(tmp_path, {"out": receiver.output()}) as run:
        run.send(make_rows(range(1200)))
        assert run.finish() == 0
    assert receiver.numbers() == list(range(1200))
    _, properties, body = receiver.messages[0]
    assert (properties.delivery_mode, properties.content_type) == (2, "application/json")
    assert properties.message_id == json.loads(body)["event_id"]


def test_a_track_that_no_queue_wants_is_set_aside(receiver, rabbitmq, tmp_path):
    exchange, tracks = rabbitmq.new_exchange(), ["a.b", "a%2Eb", "*", "#", "Zoë 7", "{track}"]
    rabbitmq.channel.queue_bind(receiver.queue, exchange, "vans.*")
    output = receiver.output(exchange=exchange, routing_key="vans.{track}")
    with OutputRun(tmp_path, {"out": output}) as run:
        run.send(make_rows(range(7)).with_columns(pl.Series(TRACK, ["x" * 300, *tracks])))
        run.until_delivered()
        rabbitmq.channel.queue_unbind(receiver.queue, exchange, "vans.*")
        rabbitmq.channel.queue_bind(receiver.queue, exchange, "vans.b")
        run.send(make_rows(range(7, 10)).with_columns(pl.Series(TRACK, list("bab"))))
        assert run.finish() == 0
        long, unwanted = run.undelivered()
    assert receiver.numbers() == [*range(1, 8), 9]
    assert [unquote(each.routing_key[5:]) for each, *_ in receiver.messages[:6]] == tracks
    assert "too long" in long[REASON]
    assert (unwanted["n"], "for the key 'vans.a'" in unwanted[REASON]) == (8, True)


@pytest.mark.parametrize("by_exchange", [False, True])
def test_rows_wait_for_a_missing_destination(receiver, rabbitmq, tmp_path, by_exchange):
    channel, exchange = rabbitmq.channel, unique("exchange")
    channel.queue_delete(receiver.queue)
    output = receiver.output(exchange=exchange) if by_exchange else receiver.output()
    with OutputRun(tmp_path, {"out": output}) as run:
        run.send(make_rows(range(3)))
        assert ("no exchange" if by_exchange else "no queue") in run.until_failing()
        channel.exchange_declare(exchange, "fanout")
        run.until(lambda: "no queue" in run.until_failing().lower())
        channel.queue_declare(receiver.queue)
        channel.queue_bind(receiver.queue, exchange)
        assert run.finish() == 0
    assert receiver.numbers() == [0, 1, 2]


def test_rows_wait_for_room_in_a_full_queue(rabbitmq, link, tmp_path):
    receiver = Receiver(rabbitmq, link, {"x-max-length": 2, "x-overflow": "reject-publish"})
    with OutputRun(tmp_path, {"out": receiver.output()}) as run:
        run.send(make_rows(range(3)))
        run.until(lambda: "may be full" in run.until_failing())
        run.until(lambda: len(receiver.received()) == 3)
        assert run.finish() == 0
    assert receiver.numbers() == [0, 1, 2]


def test_a_broker_that_blocks_gets_each_row_once_and_the_feed_goes_on(
    receiver, sender, rabbitmq, run, tmp_path
):
    connect(run, sender.feed(url=rabbitmq.url))
    run.close()
    sender.send([message("a")])
    rabbitmq.control("set_vm_memory_high_watermark", "0")
    with OutputRun(tmp_path / "output", {"out": receiver.output()}) as output:
        try:
            output.send(make_rows(range(3)))
            assert "low on memory" in output.until_failing()
            connect(run, sender.feed(url=rabbitmq.url))
            assert run.until_track("a") == ["a"]
        finally:
            rabbitmq.control("set_vm_memory_high_watermark", "0.4")
        assert output.finish() == 0
    assert (receiver.numbers(), receiver.link.connections) == ([0, 1, 2], 1)


def test_a_track_in_the_key_needs_a_track():
    output = RabbitmqOutput(url="amqp://127.0.0.1", exchange="a", routing_key="{track}")
    with pytest.raises(ConfigError, match="no track"):
        output.check(SCHEMA.without([TRACK]), live=True)


@pytest.mark.parametrize(
    ("kind", "wrong", "said"),
    [
        (RabbitmqFeed, {"url": "127.0.0.1"}, "not an address"),
        (RabbitmqFeed, {"url": "amqp://van:12/34@127.0.0.1"}, "not an address"),
        (RabbitmqFeed, {"queue": None}, "Name a 'queue'"),
        (RabbitmqFeed, {"queue": "é" * 128}, "255 bytes"),
        (RabbitmqFeed, {"routing_keys": "a"}, "need their 'exchange'"),
        (RabbitmqFeed, {"tls": {"ca": "ca.pem"}}, "starts with amqps"),
        (RabbitmqFeed, {"password": "dummy"}, "needs its 'username'"),
        (RabbitmqOutput, {"exchange": "a"}, "either"),
        (RabbitmqOutput, {"routing_key": "a"}, "needs its 'exchange'"),
        (RabbitmqOutput, {"queue": None, "exchange": "a", "routing_key": "{id}"}, "Only {track}"),
    ],
)
def test_wrong_settings_are_refused(kind, wrong, said):
    with pytest.raises(ValidationError, match=said):
        kind(**{"url": "amqp://127.0.0.1", "queue": "a"} | wrong)
