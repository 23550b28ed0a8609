"""A connection to RabbitMQ and its one channel, through pika.

Pika's blocking adapter would wait for each confirm in turn, and without end for a frozen broker.
"""

import ssl
import time
from collections.abc import Callable
from threading import Event
from typing import Any

import pika
from pika.adapters.select_connection import IOLoop, SelectConnection
from pika.channel import Channel
from pika.credentials import ExternalCredentials, PlainCredentials

from wakeline.connectors.options import Certificates
from wakeline.connectors.rabbitmq.options import RabbitmqOptions
from wakeline.plugin import SECOND, RunError

POLL_S = 0.1
_CLOSE_S = 1.0


class RefusedError(RunError):
    """The broker has closed the channel or the connection, and said why."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(f"RabbitMQ says: {text.rstrip('.')}.")
        self.code = code


class Connection:
    """It has no thread: it reads, writes and keeps up its heartbeat only when it is asked to."""

    channel: Channel

    def __init__(self, options: RabbitmqOptions, stop: Event | None = None) -> None:
        self._options, self._stop = options, stop or Event()
        self.timeout_s = options.timeout / SECOND
        # Why the channel is gone, if it is.
        self.failure: RunError | None = None
        # Why the broker takes no messages, while it is short of memory or disk.
        self.blocked_for = ""
        self._link: SelectConnection | None = None
        self._has_opened = self._has_ended = False

    def open(self, heartbeat_s: int) -> None:
        parameters = self._parameters(heartbeat_s)
        self._loop = IOLoop()
        self._loop.activate_poller()
        self._link = link = SelectConnection(
            parameters, None, self._on_end, self._on_end, self._loop
        )
        link.add_on_connection_blocked_callback(self._on_block)
        link.add_on_connection_unblocked_callback(self._on_block)
        self.wait_until(lambda: link.is_open)
        self._has_opened = True
        self.open_channel()

    def open_channel(self) -> None:
        """Also after the broker has closed the last one."""
        if not (self._link and self._link.is_open):
            raise self.failure or RunError("The connection to RabbitMQ was lost.")
        self.failure, self.channel = None, self._link.channel()
        self.channel.add_on_close_callback(self._on_channel_end)
        self.wait_until(lambda: self.channel.is_open)

    def ask(self, method: Callable[..., object], *arguments: object, **options: object) -> Any:
        """Call one of the channel's methods, and give the broker's answer."""
        self.check()
        answers: list[Any] = []
        method(*arguments, **options, callback=answers.append)
        self.wait_until(lambda: answers)
        return answers[0].method

    def poll(self, wait_s: float) -> None:
        """Send what waits, and handle what has arrived or arrives within `wait_s`."""
        if not self._link:
            return
        timer = self._loop.call_later(wait_s, lambda: None)
        self._loop.poll()
        self._loop.remove_timeout(timer)
        self._loop.process_timeouts()

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def wait_until(self, is_answered: Callable[[], object]) -> None:
        deadline = time.monotonic() + self.timeout_s
        while not is_answered():
            self.check()
            if time.monotonic() > deadline or self._stop.is_set():
                if self.blocked_for:
                    raise RunError(f"RabbitMQ takes no messages for now: it is {self.blocked_for}.")
                raise RunError("RabbitMQ does not answer.")
            self.poll(POLL_S)

    def close(self) -> None:
        if not (link := self._link):
            return
        if not (link.is_closed or link.is_closing):
            link.close()
        self._wait_for_end()
        if not self._has_ended and self._has_opened:
            # Pika has no public way to hang up on a broker that does not answer.
            link._terminate_stream(ConnectionAbortedError())
            self._wait_for_end()
        self._link = None
        self._loop.close()

    def _wait_for_end(self) -> None:
        deadline = time.monotonic() + _CLOSE_S
        while not self._has_ended and time.monotonic() < deadline:
            self.poll(POLL_S)

    def _parameters(self, heartbeat_s: int) -> pika.ConnectionParameters:
        options, address = self._options, self._options.address
        tls = options.tls or Certificates()
        credentials: Any = ExternalCredentials()
        username, password = options.login
        if username:
            credentials = PlainCredentials(username, password)
        elif not tls.certificate:
            credentials = PlainCredentials("guest", "guest")
        parameters = pika.ConnectionParameters(
            address.host,
            address.port,
            address.virtual_host,
            credentials,
            heartbeat=heartbeat_s,
            socket_timeout=self.timeout_s,
            stack_timeout=None,
            client_properties={"connection_name": "Wakeline"},
            tcp_options={"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10},
        )
        if address.is_encrypted:
            parameters.ssl_options = pika.SSLOptions(tls.context(), address.host)
        return parameters

    def _on_block(self, _: object, frame: Any) -> None:
        self.blocked_for = getattr(frame.method, "reason", "")

    def _on_channel_end(self, _: object, error: BaseException) -> None:
        self.failure = self.failure or self._explained(error)

    def _on_end(self, _: object, error: BaseException) -> None:
        self._has_ended = True
        self._on_channel_end(_, error)

    def _explained(self, error: Any) -> RunError:
        cause = _first_cause(error)
        if text := getattr(cause, "reply_text", None):
            return RefusedError(cause.reply_code, text)
        if self._has_opened:
            return RunError("The connection to RabbitMQ was lost.")
        host = self._options.address.host
        if isinstance(cause, ssl.SSLCertVerificationError):
            why = cause.verify_message.rstrip(".")
            return RunError(f"Cannot connect to {host}: its certificate is not trusted ({why}).")
        if isinstance(cause, OSError) and not isinstance(
            cause, ssl.SSLError | ConnectionResetError
        ):
            return RunError(f"Cannot connect to {host}: {cause.strerror or cause}.")
        if "Timeout" in type(cause).__name__:
            return RunError(f"Cannot connect to {host}: timed out.")
        return RunError(
            f"{host} hung up before it accepted the connection.",
            hint="It may want amqps:// or amqp://, another port, or a client certificate.",
        )


def _first_cause(error: Any) -> Any:
    """Pika wraps an error in several of its own, each in another way."""
    held = (*error.args, *getattr(error, "exceptions", ()), getattr(error, "exception", None))
    inner = [each for each in (error.__cause__, *held) if isinstance(each, BaseException)]
    return _first_cause(inner[-1]) if inner else error
