"""What `workspace.yaml` says. It is read at each sign-in, so a change needs no restart."""

import logging
import re
import time
from collections.abc import Mapping
from functools import lru_cache
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr

from wakeline.analytic.config.settings import Variables, validated
from wakeline.analytic.config.yaml_file import YamlFile
from wakeline.core.errors import ConfigError
from wakeline.core.folders import SETTINGS
from wakeline.core.options import OneOrMore, Options
from wakeline.core.units import PositiveDuration, quantity
from wakeline.workspace.people.roles import Role

log = logging.getLogger(__name__)


def _secure(url: str) -> str:
    address = urlsplit(url)
    try:
        is_local = address.hostname == "localhost" or ip_address(address.hostname or "").is_loopback
    except ValueError:
        is_local = False
    if not address.hostname or address.scheme not in ("https", "http" if is_local else "https"):
        raise ValueError("This must start with https://, unless it is on this machine.")
    return url


SecureAddress = Annotated[str, AfterValidator(_secure)]


class SignOn(Options):
    """An OpenID Connect provider."""

    issuer: SecureAddress
    client_id: str
    client_secret: SecretStr
    roles: dict[str, Role] = Field(min_length=1)
    """By group."""
    groups_claim: str = "groups"
    scopes: OneOrMore[str] | None = None
    redirect_url: str | None = None
    label: str = "single sign-on"


def _of_console(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", url):
        raise ValueError("This must be such as https://wakeline.example.org.")
    return url.rstrip("/")


class Settings(Options):
    address: Annotated[str, AfterValidator(_of_console)] | None = None
    """Where people open the console. Messages about alerts link to it."""
    sign_on: SignOn | None = None
    session_lasts: PositiveDuration = quantity("24 h")


def settings_or_defaults(root: Path, environment: Mapping[str, str]) -> Settings:
    """A mistake in the file turns sign-on off, but keeps nobody from using a password."""
    try:
        return read_settings(root, environment)
    except ConfigError as error:
        complain(f"Sign-on is off, since the workspace's settings are invalid. {error}")
        return Settings()


def complain(message: str) -> None:
    """Once a minute, since anyone can cause it."""
    _log_once(message, time.monotonic() // 60)


@lru_cache(maxsize=8)
def _log_once(message: str, minute: float) -> None:
    log.error("%s", message)


def read_settings(root: Path, environment: Mapping[str, str]) -> Settings:
    if not (root / SETTINGS).exists():
        return Settings()
    file, variables = YamlFile(root / SETTINGS), Variables(environment)
    try:
        written = file.data or {}
        if isinstance(written, dict):
            # A faulty basemap must keep nobody out.
            written = {key: each for key, each in written.items() if key != "basemap"}
        return validated(Settings, variables.fill(written), root)
    except ConfigError as error:
        error.place = file.place_of(error.key)
        error.message = variables.redactor.redact(error.message)
        raise
