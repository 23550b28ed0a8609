"""What MQTT and RabbitMQ share: how a broker is reached, and a name that depends on the track."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Self

from pydantic import SecretStr, field_validator, model_validator

from wakeline.connectors.options import Certificates
from wakeline.plugin import Address, ConfigError, Identity, Options, Schema, SecretAddress

TRACK_PLACE = "{track}"


@dataclass(frozen=True)
class BrokerAddress(ABC):
    # How the addresses start that are encrypted, in words.
    encrypted_schemes: ClassVar[str]

    host: str
    port: int
    is_encrypted: bool
    username: str
    password: str = field(repr=False)

    @classmethod
    @abstractmethod
    def parse(cls, url: SecretStr) -> Self:
        """Raises a ValueError that quotes none of it."""


class BrokerOptions(Options):
    """A subclass declares again those settings that have no description here."""

    address_type: ClassVar[type[BrokerAddress]]

    url: Address[SecretAddress]
    username: Identity[str | None] = None
    password: SecretStr | None = None
    """The user's password."""
    tls: Certificates | None = None

    @property
    def login(self) -> tuple[str, str]:
        """The user and the password, each from its own setting or else from the address."""
        address = self.address_type.parse(self.url)
        password = self.password.get_secret_value() if self.password else address.password
        return self.username or address.username, password

    @field_validator("url")
    @classmethod
    def _is_an_address(cls, url: SecretStr) -> SecretStr:
        cls.address_type.parse(url)
        return url

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        address = self.address_type.parse(self.url)
        if self.tls and not address.is_encrypted:
            raise ValueError(f"'tls' needs a 'url' that starts with {address.encrypted_schemes}.")
        if self.password and not (self.username or address.username):
            raise ValueError("A 'password' needs its 'username'.")
        return self


def check_track_place(template: str, setting: str, schema: Schema) -> None:
    if TRACK_PLACE in template and not schema.has("track"):
        raise ConfigError(
            f"These rows have no track to put in place of {TRACK_PLACE}.",
            setting,
            hint="Set 'track' on their feed or source.",
        )
