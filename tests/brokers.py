"""Fixtures for message brokers: Mosquitto, and librdkafka's mock of a Kafka cluster.

With WAKELINE_KAFKA_BROKERS set, the `kafka` fixture is that cluster instead. It gains topics.
"""

import ctypes
import getpass
import os
import signal
import socket
import threading
import uuid
from contextlib import ExitStack, closing, contextmanager, suppress

import confluent_kafka
import pytest
import trustme
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic
from cryptography.hazmat.primitives import serialization
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from tests.servers import _program, _running, free_port

PATIENCE_S = 60


def unique(stem):
    return f"{stem}-{uuid.uuid4().hex[:12]}"


class Kafka:
    def __init__(self, brokers):
        self.brokers = brokers
        self._settings = {"bootstrap.servers": brokers, "log_level": 0}
        self._producer = None

    def new_topic(self, partitions=4):
        topic = unique("wakeline")
        self.create(topic, partitions)
        return topic

    def create(self, topic, partitions):
        admin = AdminClient(self._settings)
        admin.create_topics([NewTopic(topic, partitions)])[topic].result(PATIENCE_S)

    def send(self, topic, values, keys=None, partition=-1):
        """Returns once the cluster has acknowledged every message."""
        if self._producer is None:
            self._producer = Producer({**self._settings, "max.in.flight": 1})
            self._producer.list_topics(topic, PATIENCE_S)
        errors = []
        for value, key in zip(values, keys or [None] * len(values), strict=True):
            self._producer.produce(topic, value, key, partition, lambda e, _: errors.append(e))
        self._producer.flush(PATIENCE_S)
        assert errors == [None] * len(values)

    def messages(self, topic):
        """All that the topic holds, partition by partition."""
        with self._consumer(unique("reader"), topic) as (consumer, partitions):
            spans = [consumer.get_watermark_offsets(each, PATIENCE_S) for each in partitions]
            consumer.assign(partitions)
            count = sum(end - first for first, end in spans)
            found = consumer.consume(count, PATIENCE_S) if count else []
        return sorted(found, key=lambda message: message.partition())

    def committed(self, group, topic):
        """The group's offsets, by partition."""
        with self._consumer(group, topic) as (consumer, partitions):
            found = consumer.committed(partitions, PATIENCE_S)
        return {each.partition: each.offset for each in found if each.offset >= 0}

    def commit(self, group, topic, offsets):
        with self._consumer(group, topic) as (consumer, _):
            positions = [TopicPartition(topic, *each) for each in offsets.items()]
            consumer.commit(offsets=positions, asynchronous=False)

    def close(self):
        self._producer = None

    @contextmanager
    def _consumer(self, group, topic):
        settings = {"group.id": group, "enable.auto.commit": False, "fetch.wait.max.ms": 10}
        with closing(Consumer(self._settings | settings)) as consumer:
            numbers = consumer.list_topics(topic, PATIENCE_S).topics[topic].partitions
            first = confluent_kafka.OFFSET_BEGINNING
            yield consumer, [TopicPartition(topic, number, first) for number in numbers]


class MockKafka(Kafka):
    """One broker that speaks the real protocol, and keeps about 5 MB a partition.

    The Python package does not wrap the controls of rdkafka_mock.h, but its library has them.
    """

    PRODUCE, OFFSET_COMMIT = 0, 8

    def __init__(self):
        self._library = library = ctypes.CDLL(confluent_kafka.cimpl.__file__)
        for maker in ("conf_new", "new", "mock_cluster_new"):
            getattr(library, f"rd_kafka_{maker}").restype = ctypes.c_void_p
        library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
        settings = ctypes.c_void_p(library.rd_kafka_conf_new())
        library.rd_kafka_conf_set(settings, b"log_level", b"0", None, 0)
        self._owner = ctypes.c_void_p(library.rd_kafka_new(0, settings, None, 0))
        self._cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(self._owner, 1))
        self.set_controller(1)
        super().__init__(self._control("cluster_bootstraps").decode())

    def set_controller(self, broker):
        self._control("set_controller_id", broker)

    def delete(self, topic):
        assert self._control("topic_delete", topic.encode()) == 0
        self._producer = None

    def create(self, topic, partitions):
        assert self._control("topic_create", topic.encode(), partitions, 1) == 0

    def stop(self):
        self._control("broker_set_down", 1)
        self._producer = None

    def start(self):
        self._control("broker_set_up", 1)

    def advertise(self, port):
        self._control("broker_set_host_port", 1, b"127.0.0.1", port)

    def hide(self, topic, code):
        """Report this error for a topic, until the code is 0."""
        self._control("topic_set_error", topic.encode(), code)

    def delete_before(self, topic, partition, offset):
        before = ctypes.c_int64(offset)
        assert self._control("partition_delete_records", topic.encode(), partition, before) == 0

    def fail(self, request, *codes):
        """Answer the next requests of one kind with these error codes."""
        errors = (ctypes.c_int * len(codes))(*codes)
        self._control("push_request_errors_array", request, ctypes.c_size_t(len(codes)), errors)

    def stall(self, request):
        """Keep the answer to the next request of one kind back for ten minutes."""
        self._control("broker_push_request_error_rtts", 1, request, ctypes.c_size_t(1), 0, 600_000)

    def is_due_to_stall(self, request):
        count = ctypes.c_size_t()
        self._control("broker_error_stack_cnt", 1, request, ctypes.byref(count))
        return count.value > 0

    def close(self):
        super().close()
        self._control("cluster_destroy")
        self._library.rd_kafka_destroy(self._owner)

    def _control(self, name, *arguments):
        return getattr(self._library, f"rd_kafka_mock_{name}")(self._cluster, *arguments)


@pytest.fixture
def mock_kafka():
    with closing(MockKafka()) as cluster:
        yield cluster


@pytest.fixture
def kafka():
    brokers = os.environ.get("WAKELINE_KAFKA_BROKERS")
    with closing(Kafka(brokers) if brokers else MockKafka()) as cluster:
        yield cluster


class Mosquitto:
    """`port` is open to all. `settings` are more lines of mosquitto.conf."""

    def __init__(self, folder, settings=""):
        self.port = free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self._folder, self._stack, self._sender = folder, ExitStack(), None
        self._listeners = ExitStack()
        (folder / "mosquitto.conf").write_text(
            f"user {getpass.getuser()}\nper_listener_settings true\nmax_queued_messages 0\n"
            f"set_tcp_nodelay true\npersistence true\npersistence_location {folder}/\n"
            f"pid_file {folder}/mosquitto.pid\n"
            f"listener {self.port} 127.0.0.1\nallow_anonymous true\n{settings}\n"
        )

    def start(self):
        def is_listening():
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return True

        command = [_program("mosquitto"), "-c", self._folder / "mosquitto.conf"]
        self._stack.enter_context(_running(command, is_listening, signal.SIGTERM))

    def stop(self):
        """Sessions are saved."""
        self._stack.close()
        self._sender = None

    def reload(self):
        os.kill(self._pid(), signal.SIGHUP)

    def freeze(self):
        os.kill(self._pid(), signal.SIGSTOP)
        self._stack.callback(self.thaw)

    def thaw(self):
        os.kill(self._pid(), signal.SIGCONT)

    def forget_sessions(self):
        self.stop()
        (self._folder / "mosquitto.db").unlink()
        self.start()

    def send(self, topic, payloads, qos=1, retain=False):
        """Returns once the broker has acknowledged every message."""
        self._sender = self._sender or self._client()
        for sent in [self._sender.publish(topic, each, qos, retain) for each in payloads]:
            sent.wait_for_publish(PATIENCE_S)
            assert sent.is_published()

    def listen(self, topic):
        """A list that gains each message, through restarts of the broker."""
        messages, subscribed = [], threading.Event()
        client = self._client(unique("listener"), self._listeners)
        client.on_message = lambda _, __, message: messages.append(message)
        client.on_subscribe = lambda *_: subscribed.set()
        client.subscribe(topic, 1)
        assert subscribed.wait(PATIENCE_S)
        return messages

    def close(self):
        self._listeners.close()
        self.stop()

    def _pid(self):
        return int((self._folder / "mosquitto.pid").read_text())

    def _client(self, name="", stack=None):
        client = Client(CallbackAPIVersion.VERSION2, name, clean_session=not name)
        client.reconnect_delay_set(0.1, 0.1)
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        (stack or self._stack).callback(client.loop_stop)
        (stack or self._stack).callback(client.disconnect)
        return client


def websocket_listener(certificates=None):
    """Its address, and its lines of mosquitto.conf."""
    port = free_port()
    lines = f"listener {port} 127.0.0.1\nprotocol websockets\nsocket_domain ipv4\n"
    lines += "allow_anonymous true\n"
    if certificates:
        lines += f"certfile {certificates}/server.pem\nkeyfile {certificates}/server.key\n"
    return (
        f"{'wss' if certificates else 'ws'}://127.0.0.1:{port}/mqtt",
        lines,
    )


@pytest.fixture
def start_mosquitto(tmp_path_factory):
    with ExitStack() as stack:

        def start(settings=""):
            broker = Mosquitto(tmp_path_factory.mktemp("mosquitto"), settings)
            stack.enter_context(closing(broker)).start()
            return broker

        yield start


@pytest.fixture
def mosquitto(start_mosquitto):
    return start_mosquitto()


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A folder with ca.pem, and with NAME.pem and NAME.key for `server`, `client` and
    `elsewhere`, which is a server of another name. locked.key is the client's, encrypted."""
    folder, authority = tmp_path_factory.mktemp("certificates"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    names = {"server": "127.0.0.1", "client": "client.example", "elsewhere": "other.example"}
    for stem, name in names.items():
        issued = authority.issue_cert(name)
        issued.cert_chain_pems[0].write_to_path(folder / f"{stem}.pem")
        issued.private_key_pem.write_to_path(folder / f"{stem}.key")
    key = serialization.load_pem_private_key((folder / "client.key").read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    locked = key.private_bytes(*form, serialization.BestAvailableEncryption(b"dummy-phrase"))
    (folder / "locked.key").write_bytes(locked)
    return folder
