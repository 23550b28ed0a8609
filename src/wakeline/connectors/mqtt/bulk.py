"""Messages and their acknowledgements, many to a system call.

Paho spends up to three calls and a dozen objects on each packet, which costs more than all that is
then done with its row. So it is left only the packets that manage the connection.
"""

import struct
from collections.abc import Sequence
from typing import Any

from paho.mqtt.client import PUBACK, PUBLISH, Client, MQTTMessage
from paho.mqtt.enums import MQTTProtocolVersion

from wakeline.formats.decoders.varint import CutOffError, varint

# Its flags, its packet id (0 at QoS 0), its topic and its payload.
Delivery = tuple[int, int, bytes, bytes]
IS_RETAINED, AT_LEAST_ONCE, EXACTLY_ONCE, IS_REPEAT = 1, 2, 4, 8

_BYTES_AT_ONCE = 2**18
_LONGEST_NUMBER = 4
_LAST_ID = 65_535
_PING_ANSWER = b"\xd0\x00"
_ACKNOWLEDGEMENT = struct.Struct(">BBH").pack
# The first byte of a message at QoS 0 or 1. A subscription at QoS 1 brings no other.
_PLAIN = frozenset(PUBLISH | flags for flags in range(16) if not flags & EXACTLY_ONCE)


class BulkClient(Client):
    """Gathers messages in `arrived`, up to `most_arrived`, and must be told to acknowledge them."""

    def __init__(self, *settings: Any, most_arrived: int, **named: Any) -> None:
        super().__init__(*settings, **named)
        self.manual_ack_set(True)
        self.arrived: list[Delivery] = []
        self.arrived_bytes = 0
        # By packet id, the reason code with which the broker has answered a message.
        self.answers: dict[int, int] = {}
        self._most_arrived, self._is_v5 = most_arrived, self.protocol == MQTTProtocolVersion.MQTTv5
        self._unsent, self._last_id = bytearray(), 0
        self._unread, self._for_paho = bytearray(), bytearray()
        # The bytes that `_unread` needs before it can hold a whole packet.
        self._needed = 1
        self.on_message = _keep

    @property
    def has_unread(self) -> bool:
        """Whether a packet may wait that the socket no longer shows."""
        return bool(self._for_paho) or len(self._unread) >= self._needed

    def take(self) -> list[Delivery]:
        taken, self.arrived, self.arrived_bytes = self.arrived, [], 0
        return taken

    def acknowledge(self, messages: Sequence[Delivery]) -> None:
        packets = [_ACKNOWLEDGEMENT(PUBACK, 2, m[1]) for m in messages if m[0] & AT_LEAST_ONCE]
        if packets:
            self._packet_queue(PUBACK, b"".join(packets), 0, 1)
        for packet_id in [each[1] for each in messages if each[0] & EXACTLY_ONCE]:
            self.ack(packet_id, 2)

    def send(self, topic: bytes, payload: bytes, retain: bool) -> int:
        """The packet id of a message at QoS 1, which may wait for others until `flush`."""
        self._last_id = self._last_id % _LAST_ID + 1
        head = len(topic).to_bytes(2) + topic + self._last_id.to_bytes(2) + bytes(self._is_v5)
        unsent, length = self._unsent, len(head) + len(payload)
        unsent.append(PUBLISH | AT_LEAST_ONCE | retain)
        while length > 127:
            unsent.append(length & 127 | 128)
            length >>= 7
        unsent += b"%c%b%b" % (length, head, payload)
        if len(unsent) >= _BYTES_AT_ONCE:
            self.flush()
        return self._last_id

    def flush(self) -> None:
        if self._unsent:
            packets, self._unsent = bytes(self._unsent), bytearray()
            self._packet_queue(PUBLISH, packets, 0, 1)

    def _sock_recv(self, bufsize: int) -> bytes:
        if not self.has_unread:
            if not (data := super()._sock_recv(_BYTES_AT_ONCE)):
                return b""
            self._unread += data
        if not self._for_paho:
            # Paho must know that the broker is alive, since a ping's own answer may be far behind.
            self._for_paho += self._sift() or _PING_ANSWER
        data = bytes(self._for_paho[:bufsize])
        del self._for_paho[:bufsize]
        return data

    def _sift(self) -> bytes:
        """Take the messages and answers that have come, up to any other packet. Returns that."""
        if len(self._unread) < self._needed:
            return b""
        data, at, other = bytes(self._unread), 0, b""
        size, keep, is_v5 = len(data), self.arrived.append, self._is_v5
        self._needed = 1
        for _ in range(self._most_arrived - len(self.arrived)):
            try:
                first, length, body = data[at], data[at + 1], at + 2
                if length > 127:
                    length, body = varint(data, at + 1, _LONGEST_NUMBER)
            except (IndexError, CutOffError):
                self._needed = size - at + 1
                break
            except ValueError:
                other, at = data[at:], size
                break
            if (end := body + length) > size:
                self._needed = end - at
                break
            if first == PUBACK and (length == 2 or (is_v5 and length > 2)):
                code = data[body + 2] if length > 2 else 0
                self.answers[data[body] << 8 | data[body + 1]], at = code, end
                continue
            try:
                start = topic_end = body + 2 + (data[body] << 8 | data[body + 1])
                packet_id = 0
                if first & AT_LEAST_ONCE:
                    packet_id, start = data[start] << 8 | data[start + 1], start + 2
                if is_v5:
                    # Past the properties, of which a feed uses none.
                    start = sum(varint(data, start, _LONGEST_NUMBER)) if data[start] else start + 1
            except (IndexError, ValueError):
                start = end + 1
            # Paho also gets a malformed message, and hangs up.
            if first not in _PLAIN or start > end or topic_end == body + 2:
                other, at = data[at:end], end
                break
            keep((first, packet_id, data[body + 2 : topic_end], data[start:end]))
            at = end
        self.arrived_bytes += at
        del self._unread[:at]
        return other


def _keep(client: Any, _: object, message: MQTTMessage) -> None:
    """A session that another client made may still have messages at QoS 2."""
    flags = PUBLISH | message.dup * IS_REPEAT | message.qos << 1 | message.retain
    try:
        topic = message.topic.encode()
    except UnicodeError:
        topic = b""
    client.arrived.append((flags, message.mid, topic, bytes(message.payload)))
