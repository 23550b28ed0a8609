"""What the RabbitMQ feed and output share: how to reach a broker, and what a name may be."""

from dataclasses import dataclass
from typing import Annotated, Self
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, SecretStr

from wakeline.connectors.brokers import BrokerAddress, BrokerOptions
from wakeline.connectors.options import Certificates
from wakeline.plugin import Address, Identity, PositiveDuration, SecretAddress, quantity

LONGEST_NAME_BYTES = 255

_PORTS = {"amqp": 5672, "amqps": 5671}


def _short_enough(name: str) -> str:
    if len(name.encode()) > LONGEST_NAME_BYTES:
        raise ValueError(f"RabbitMQ takes at most {LONGEST_NAME_BYTES} bytes here.")
    return name


# Of a queue or an exchange, or a routing key.
Name = Annotated[str, AfterValidator(_short_enough)]


@dataclass(frozen=True)
class _RabbitmqAddress(BrokerAddress):
    encrypted_schemes = "amqps://"

    virtual_host: str

    @classmethod
    def parse(cls, url: SecretStr) -> Self:
        try:
            parts = urlsplit(url.get_secret_value())
            port = parts.port or _PORTS[parts.scheme]
            # An unescaped / or # in a password would have part of it taken for the host.
            rest = "@" in parts.path or parts.query or parts.fragment
            if parts.scheme in _PORTS and parts.hostname and not rest:
                texts = parts.username or "", parts.password or "", parts.path[1:] or "/"
                return cls(parts.hostname, port, parts.scheme == "amqps", *map(unquote, texts))
        except (KeyError, ValueError):  # Their text quotes the address.
            pass
        raise ValueError("This is not an address such as 'amqp://host' or 'amqps://host/vhost'.")


class RabbitmqOptions(BrokerOptions):
    address_type = _RabbitmqAddress

    url: Address[SecretAddress]
    """`amqp://host:5672`, or `amqps://host:5671` to encrypt and to verify the broker. A path names
    the virtual host."""
    username: Identity[str | None] = None
    """The user to sign in as. By default that of the client certificate, or else `guest`."""
    tls: Certificates | None = None
    """`{ca, certificate, key}`, for an `amqps` address."""
    timeout: PositiveDuration = quantity("10 s")
    """How long the broker may take to answer before it counts as down."""

    @property
    def address(self) -> _RabbitmqAddress:
        return _RabbitmqAddress.parse(self.url)
