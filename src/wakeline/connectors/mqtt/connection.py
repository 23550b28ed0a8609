"""One connection to a broker. It has no thread: it reads and writes only when it is asked to."""

import hashlib
import math
import secrets
import selectors
import socket
import ssl
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Event
from typing import Any

from paho.mqtt.client import Client, ConnectFlags, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from wakeline.connectors.certificates import Certificates
from wakeline.connectors.mqtt.options import MqttOptions
from wakeline.core.errors import RunError
from wakeline.core.units import SECOND

GLANCE_S = 0.1
# The messages that may be on their way unacknowledged, where MQTT 5 lets a client choose.
WINDOW = 1000
_PARTING_S = 1.0


def new_client_id(identity: str = "") -> str:
    """23 letters and digits, which every broker must accept. Random, unless for an identity."""
    digest = hashlib.sha256(identity.encode()).hexdigest() if identity else secrets.token_hex()
    return f"wakeline{digest[:15]}"


class Connection:
    def __init__(
        self, options: MqttOptions, client_id: str, *, kept_s: int = 0, stop: Event | None = None
    ) -> None:
        """`kept_s` is how long the broker keeps the session after the connection has ended."""
        self._options, self._kept_s, self._stop = options, kept_s, stop or Event()
        self._timeout = options.timeout / SECOND
        self._selector = selectors.DefaultSelector()
        self._accepted: ReasonCode | None = None
        self._parting_words = ""
        self.is_v5 = options.version == "5"
        self.keepalive_s = min(max(math.ceil(self._timeout * 1.5), 5), 65_535)
        self.had_session = False
        # What the broker says that it can take.
        self.limits: Properties | None = None

        self.client = Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=None if self.is_v5 else not kept_s,
            protocol=MQTTProtocolVersion.MQTTv5 if self.is_v5 else MQTTProtocolVersion.MQTTv311,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        self.client.connect_timeout = self._timeout
        self.client.max_inflight_messages = 0
        self.client.on_connect = self._on_connect
        self.client.on_disconnect = self._on_disconnect

    def open(self) -> None:
        options, address = self._options, self._options.address
        if username := options.username or address.username:
            password = options.password.get_secret_value() if options.password else address.password
            self.client.username_pw_set(username, password or None)
        if address.is_encrypted:
            self.client.tls_set_context((options.tls or Certificates()).context())
        try:
            self.client.connect(address.host, address.port, self.keepalive_s, **self._session())
        except (OSError, UnicodeError) as error:
            raise RunError(f"Cannot connect to {address.host}: {_cause(error)}.") from None
        if not isinstance(link := self.client.socket(), socket.socket):
            raise self._lost()
        self._send_at_once(True)
        self._selector.register(link, selectors.EVENT_READ)
        self.wait_until(lambda: self._accepted is not None)

    def exchange(self, wait_s: float) -> None:
        """Send what waits, and handle what has arrived or arrives within `wait_s`."""
        client = self.client
        if not isinstance(link := client.socket(), socket.socket):
            raise self._lost()
        # TLS may hold bytes that the socket no longer shows.
        if wait_s and not (isinstance(link, ssl.SSLSocket) and link.pending()):
            writing = selectors.EVENT_WRITE if client.want_write() else 0
            self._selector.modify(link, selectors.EVENT_READ | writing)
            self._selector.select(wait_s)
        if client.loop_read() or client.loop_write() or client.loop_misc():
            raise self._lost()

    def acknowledge(self, messages: Iterable[MQTTMessage]) -> None:
        """In few packets, where the client would send one for each."""
        self._send_at_once(False)
        for message in messages:
            self.client.ack(message.mid, message.qos)
        self._send_at_once(True)

    def wait_until(self, is_answered: Callable[[], object]) -> None:
        deadline = time.monotonic() + self._timeout
        while not is_answered():
            if time.monotonic() > deadline or self._stop.is_set():
                raise RunError("The MQTT broker does not answer.")
            try:
                self.exchange(GLANCE_S)
            except RunError:
                # A broker may answer and hang up in one breath.
                if not (is_answered() and self._accepted == "Success"):
                    raise

    def close(self) -> None:
        self._selector.close()
        if not isinstance(link := self.client.socket(), socket.socket):
            return
        # Closing with messages unread resets the connection, and the broker may then miss the
        # last acknowledgements. A copy of the socket stays open until the broker has hung up.
        with suppress(OSError), socket.fromfd(link.fileno(), link.family, link.type) as copy:
            self.client.disconnect()
            copy.settimeout(_PARTING_S)
            deadline = time.monotonic() + _PARTING_S
            while self._accepted is not None and time.monotonic() < deadline and copy.recv(2**16):
                pass
        link.close()

    def _send_at_once(self, is_on: bool) -> None:
        """Turning it on also sends what was held back. A lost connection shows elsewhere."""
        if isinstance(link := self.client.socket(), socket.socket):
            with suppress(OSError):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, is_on)

    def _session(self) -> dict[str, Any]:
        if not self.is_v5:
            return {}
        properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        properties.SessionExpiryInterval = self._kept_s
        properties.ReceiveMaximum = WINDOW
        return {"clean_start": not self._kept_s, "properties": properties}

    def _lost(self) -> RunError:
        if self._accepted is None:
            return RunError(
                "The MQTT broker hung up before it accepted the connection.",
                hint="It may want mqtts://, a client certificate, or another 'version'.",
            )
        if self._accepted.is_failure:
            is_old = self._accepted == "Unsupported protocol version" and self.is_v5
            hint = "Try 'version: 3.1.1'." if is_old else ""
            return RunError(f"The MQTT broker refused the connection: {self._accepted}.", hint=hint)
        return RunError(f"The connection to the MQTT broker was lost{self._parting_words}.")

    def _on_connect(
        self, _: Client, __: object, flags: ConnectFlags, reason: ReasonCode, limits: Any
    ) -> None:
        self._accepted, self.had_session, self.limits = reason, flags.session_present, limits

    def _on_disconnect(
        self, _: Client, __: object, flags: Any, reason: ReasonCode, *___: Any
    ) -> None:
        if reason.is_failure and reason != "Unspecified error":
            self._parting_words = f": {reason}"


def _cause(error: OSError | UnicodeError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message.rstrip('.')})"
    return str(getattr(error, "strerror", None) or error)
