"""The `notify` output."""

from pydantic import Field, SecretStr

from wakeline.connectors.extras import require
from wakeline.connectors.notify.address import Address
from wakeline.connectors.notify.messenger import Messenger
from wakeline.connectors.template import Template
from wakeline.core.component import OneOrMore
from wakeline.core.errors import under
from wakeline.core.output import Appender, Delivery, Output
from wakeline.core.schema import Schema

_EVERY_FIELD = "{% for name, value in row | items %}{{ name }}: {{ value }}\n{% endfor %}"


class NotifyOutput(Output):
    """Sends a message for each row, at least once: e-mail, SMS, Slack, Teams and all else that
    Apprise knows.

    ```yaml
    outputs:
      customers:
        type: notify
        to: "mailtos://dispatch:${SMTP_PASSWORD}@example.com?to={{ customer_email }}"
        subject: Your delivery is near
        body: "Van {{ van }} has just entered your area."
    ```
    """

    kind = "notify"
    at_least_once = True

    to: OneOrMore[SecretStr] = Field(min_length=1)
    """One or more Apprise URLs. `{{ field }}` may stand for one recipient, in the path or
    after `to=`."""
    subject: str = ""
    """A template for the subject or title. It becomes one line."""
    body: str | None = None
    """A template for the message, which is plain text. By default each field on a line."""

    def check(self, schema: Schema, *, live: bool) -> None:
        self._messenger(self.sent_schema(schema))

    def check_without_fields(self) -> None:
        self._messenger_parts(None)

    def appender(self, schema: Schema, delivery: Delivery) -> Appender:
        return self._messenger(schema)

    def _messenger(self, schema: Schema) -> Appender:
        addresses, templates = self._messenger_parts(schema)
        return Messenger(schema, addresses, *templates)

    def _messenger_parts(self, schema: Schema | None) -> tuple[list[Address], list[Template]]:
        require("apprise", "notify", "Sending messages")
        addresses, templates = [], []
        for position, url in enumerate(self.to):
            with under("to", position) if len(self.to) > 1 else under("to"):
                addresses.append(Address(url.get_secret_value().strip(), schema))
        for key, text in (("subject", self.subject), ("body", self.body or _EVERY_FIELD)):
            with under(key):
                templates.append(Template(text))
                templates[-1].check(schema)
        return addresses, templates
