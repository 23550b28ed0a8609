"""What the MQTT feed and output share: how to reach a broker, and what may stand in a topic."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from string import punctuation
from typing import Annotated, Literal, Self
from urllib.parse import quote, unquote, urlsplit

from pydantic import BeforeValidator, SecretStr

from wakeline.connectors.brokers import TRACK_PLACE, BrokerAddress, BrokerOptions
from wakeline.connectors.options import Certificates
from wakeline.plugin import Address, Identity, PositiveDuration, SecretAddress, quantity

LONGEST_TOPIC_BYTES = 65_535

# Control characters and non-characters, for which a broker may hang up.
_FORBIDDEN = r"\x00-\x1f\x7f-\x9f\ufdd0-\ufdef" + "".join(
    chr(plane << 16 | low) for plane in range(17) for low in (0xFFFE, 0xFFFF)
)
_NOT_PLAIN_TEXT = re.compile(rf"[%/+#{_FORBIDDEN}]|^\$")
_FILTER = re.compile(r"(?:(?:\+|[^/+#]*)/)*(?:[+#]|[^/+#]*)")

# Braces round a GUID are part of the topic.
_NAMED = re.compile(r"\{(?![\dA-Fa-f-]{36}\})([^{}/]*)\}")

_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}


@dataclass(frozen=True)
class _MqttAddress(BrokerAddress):
    encrypted_schemes = "mqtts:// or wss://"

    # Of a WebSocket, with its query.
    path: str | None = field(repr=False)

    @classmethod
    def parse(cls, url: SecretStr) -> Self:
        try:
            parts = urlsplit(url.get_secret_value())
            port = parts.port or _PORTS[parts.scheme]
            # An unescaped / or # in a password would have part of it taken for the host.
            rest = parts.path.strip("/") or parts.query or parts.fragment
            path = None
            if parts.scheme in ("ws", "wss"):
                path = (parts.path or "/mqtt") + (parts.query and f"?{parts.query}")
                path, rest = quote(path, punctuation), parts.fragment or "@" * ("@" in path)
            if parts.scheme in _PORTS and parts.hostname and not rest:
                user = unquote(parts.username or ""), unquote(parts.password or "")
                return cls(parts.hostname, port, parts.scheme in ("mqtts", "wss"), *user, path)
        except (KeyError, ValueError):  # Their text quotes the address.
            pass
        raise ValueError("This is not an address such as 'mqtts://host' or 'wss://host/mqtt'.")


class MqttOptions(BrokerOptions):
    address_type = _MqttAddress

    url: Address[SecretAddress]
    """`mqtt://host:1883`, or `mqtts://host:8883` to encrypt and to verify the broker. Over a
    WebSocket, `ws://host/mqtt` or `wss://host/mqtt`."""
    username: Identity[str | None] = None
    """The user to sign in as."""
    tls: Certificates | None = None
    """`{ca, certificate, key}`, for an `mqtts` or `wss` address."""
    version: Annotated[Literal["5", "3.1.1"], BeforeValidator(str)] = "5"
    """The version of MQTT to speak."""
    timeout: PositiveDuration = quantity("10 s")
    """How long the broker may take to answer before it counts as down."""

    @property
    def address(self) -> _MqttAddress:
        return _MqttAddress.parse(self.url)


def checked_filter(text: str) -> str:
    names = names_in([_checked(text)])
    levels = [level for level in unshared(text).split("/") if _NAMED.fullmatch(level)]
    if len(levels) < len(_NAMED.findall(text)) or not all(names):
        raise ValueError("A name in braces must be a whole level: 'fleet/{van}/gps'.")
    if len(names) < len(levels):
        raise ValueError("Each level in braces needs a name of its own.")
    if not _FILTER.fullmatch(as_filter(text)):
        raise ValueError("'+' must be a whole level, and '#' the whole last one: 'fleet/+/gps/#'.")
    return text


def as_filter(topic: str) -> str:
    return _NAMED.sub("+", topic)


def names_in(topics: Sequence[str]) -> list[str]:
    return list({name.strip(): 0 for topic in topics for name in _NAMED.findall(topic)})


def named_levels(patterns: Sequence[str], topic: str) -> dict[str, str]:
    """What stands for each name in a topic, by the first pattern that fits and has the name."""
    found, levels = dict[str, str](), topic.split("/")
    for pattern in patterns:
        wanted = unshared(pattern).removesuffix("/#").split("/")
        pairs = list(zip(wanted, levels, strict=False))
        if len(pairs) == len(wanted) and (len(pairs) == len(levels) or pattern.endswith("/#")):
            named = [(_NAMED.fullmatch(each), each, level) for each, level in pairs]
            if all(name or each in ("+", level) for name, each, level in named):
                found = {name[1].strip(): level for name, _, level in named if name} | found
    return found


def checked_template(text: str) -> str:
    if re.search("[+#]", _checked(text)):
        raise ValueError("A topic to publish to cannot hold the wildcards '+' and '#'.")
    if re.search("[{}]", text.replace(TRACK_PLACE, "")):
        raise ValueError(f"Only {TRACK_PLACE} can stand in a topic.")
    return text


def for_track(template: str, track: str) -> str:
    """The topic of a track. Its id stays within one level, and no two ids share a topic."""
    return template.replace(TRACK_PLACE, _NOT_PLAIN_TEXT.sub(lambda m: quote(m[0], ""), track))


def unshared(topic_filter: str) -> str:
    """The same messages, without taking them from the members of a shared subscription."""
    return re.sub(r"^\$(share/[^/]+|queue)/", "", topic_filter)


def _checked(text: str) -> str:
    if not 0 < len(text.encode()) <= LONGEST_TOPIC_BYTES or re.search(f"[{_FORBIDDEN}]", text):
        raise ValueError("A topic has 1 to 65,535 bytes, and no control characters.")
    return text
