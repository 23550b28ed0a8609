"""The types of the options that say how to ask a web server."""

import json
import re
from collections.abc import Mapping
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, SecretStr

from wakeline.core.location import Location, LocationOption


def _can_be_sent(headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
    for name, value in revealed(headers).items():
        if not re.fullmatch(r"[\w.-]+:[ -~]*", f"{name}:{value}", re.ASCII):
            raise ValueError(f"The header '{name}' has a character that HTTP does not allow.")
    return headers


def revealed(headers: Mapping[str, SecretStr]) -> dict[str, str]:
    return {name: value.get_secret_value().strip() for name, value in headers.items()}


def _on_the_web(location: Location) -> Location:
    try:
        parts = urlsplit(location.text)
        is_valid = location.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("This must be a web address, such as 'https://example.com/data'.")
    return location


def _as_json(value: object) -> object:
    return json.dumps(value, default=str) if isinstance(value, dict | list) else value


WebAddress = Annotated[LocationOption, AfterValidator(_on_the_web)]
Headers = Annotated[dict[str, SecretStr], AfterValidator(_can_be_sent)]
# Text to send, or a mapping or list to send as JSON.
Body = Annotated[SecretStr | None, BeforeValidator(_as_json)]
