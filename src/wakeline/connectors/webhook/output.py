"""The `webhook` output."""

import re

import httpx
from pydantic import Field, SecretStr, field_validator

from wakeline.connectors.secret_parts import secrets_in_message
from wakeline.connectors.template import Escape, Template
from wakeline.connectors.webhook.appender import WebhookAppender
from wakeline.connectors.webhook.endpoint import Endpoint
from wakeline.core.errors import under
from wakeline.core.output import Appender, Delivery, Output
from wakeline.core.schema import Schema
from wakeline.core.units import SECOND, PositiveDuration, quantity

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")
_ESCAPES: dict[str, Escape] = {
    "json": "json",
    "xml": "markup",
    "html": "markup",
    "x-www-form-urlencoded": "url",
}


class WebhookOutput(Output):
    """Posts rows to a web address, in order and at least once. Each has an `event_id`.

    ```yaml
    outputs:
      alerts:
        type: webhook
        url: ${ALERT_URL}
        body: '{"text": "{{ name }} is speeding", "speed": {{ speed_kn }}}'
    ```
    """

    kind = "webhook"
    at_least_once = True

    url: SecretStr
    """The `http://` or `https://` address. It is never shown, as its path may be the secret."""
    headers: dict[str, SecretStr] = Field(default={})
    """HTTP headers, such as `Authorization`. `Content-Type` is `application/json` unless set."""
    body: str | None = None
    """A template for one request a row. Values are escaped to suit the `Content-Type`. Without it,
    a request holds a JSON array of up to 500 rows."""
    timeout: PositiveDuration = quantity("10 s")
    """How long to wait for the connection, and then for the answer."""

    @field_validator("url")
    @classmethod
    def _is_web_address(cls, url: SecretStr) -> SecretStr:
        text = url.get_secret_value().strip()
        try:
            parsed = httpx.URL(text)
            is_valid = parsed.scheme in ("http", "https") and parsed.host.encode("idna") != b""
        except (httpx.InvalidURL, UnicodeError):
            is_valid = False
        if not is_valid or not 0 < (parsed.port or 80) < 2**16:
            raise ValueError("This must be an http:// or https:// address.")
        if "{{" in text:
            raise ValueError("The address is the same for all rows. Only 'body' is a template.")
        return SecretStr(text)

    @field_validator("headers")
    @classmethod
    def _can_be_sent(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        for name, value in headers.items():
            text = value.get_secret_value().strip()
            if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(text)):
                raise ValueError(f"The header {name!r} has a character that HTTP cannot carry.")
        return headers

    def check(self, schema: Schema, *, live: bool) -> None:
        self._check_body(self.sent_schema(schema))

    def check_without_fields(self) -> None:
        self._check_body(None)

    def _check_body(self, sent: Schema | None) -> None:
        with under("body"):
            if template := self._template():
                template.check(sent)

    def appender(self, schema: Schema, delivery: Delivery) -> Appender:
        body = self.body or ""
        secrets = [body[start:end] for start, end in secrets_in_message(body)]
        endpoint = Endpoint(
            self.url.get_secret_value(), self._headers(), self.timeout / SECOND, secrets
        )
        return WebhookAppender(endpoint, schema, self._template())

    def _headers(self) -> httpx.Headers:
        headers = httpx.Headers({"User-Agent": "wakeline", "Content-Type": "application/json"})
        headers.update({name: v.get_secret_value().strip() for name, v in self.headers.items()})
        return headers

    def _template(self) -> Template | None:
        if self.body is None:
            return None
        media_type = self._headers()["Content-Type"].partition(";")[0].strip().lower()
        return Template(self.body, _ESCAPES.get(re.split("[/+]", media_type)[-1], "none"))
