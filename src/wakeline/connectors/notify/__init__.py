"""The `notify` output: messages to people, through Apprise.

- Each recipient is sent to, and can fail, by itself, so that one's trouble is no other's.
- A row may name recipients, and change nothing else in a URL.
- A message that is old, retracts or corrects says so in its first line, whatever its templates.
- A digest is one row in the queue, so it is delivered like any other message.
- Apprise answers only yes or no, so the cause of a failure is read from its log.
"""

import netrc
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import unquote

from pydantic import Field, SecretStr

from wakeline.connectors.notify.appender import NotifyAppender
from wakeline.connectors.notify.digest import CONTENTS, DIGEST_SCHEMA, MB, TableDigest
from wakeline.connectors.notify.recipients import SLOT, AppriseUrl
from wakeline.connectors.template import Template
from wakeline.core.errors import NoSuchFieldError
from wakeline.plugin import (
    Address,
    Appender,
    ConfigError,
    Delivery,
    MessageTemplate,
    OneOrMore,
    Output,
    Schema,
    on_disk_only,
    require,
    under,
)
from wakeline.plugin.output import Digest, Occasion

_NAMES_A_FILE = re.compile(
    r"[?&;][^=&;]*(file|templ|pgp|path|cert|attach|pem|tlsca)", re.IGNORECASE
)
_IS_LOCAL = re.compile(r"\s*(syslog|dbus|glib|gnome|kde|qt|macosx|windows|blink1):", re.IGNORECASE)
_EVERY_FIELD = "{% for name, value in row | items %}{{ name }}: {{ value }}\n{% endfor %}"
_DIGEST_SUBJECT = "{{ analytic }}: {{ period }}"
_OF_A_DIGEST = ("attach", "max_rows", "max_attached_mb", "send_empty")


class NotifyOutput(Output):
    """Sends a message for each row, at least once: e-mail, SMS, Slack, Teams and all else that
    Apprise knows. With `digest`, it sends one for a whole batch run.

    A message about something that happened over 15 minutes ago says so in its first line. So does
    one that retracts or changes an earlier message.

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
    open_to_api = True
    messages_people = True
    at_least_once = True

    to: Address[OneOrMore[SecretStr]] = Field(min_length=1)
    """One or more Apprise URLs. `{{ field }}` may stand for one recipient, in the path or
    after `to=`."""
    subject: str = ""
    """A template for the subject or title. It becomes one line."""
    body: MessageTemplate | None = None
    """A template for the message, which is plain text. By default each field on a line."""
    digest: bool = False
    """Sends one message for a batch run, with its rows as a table below `body`. The templates then
    have the fields `analytic`, `period`, `count` and `run_time`."""
    attach: OneOrMore[str] = ()
    """The `file` or `map` outputs whose files go with a digest."""
    max_rows: int = Field(default=500, ge=0, le=10_000)
    """The most rows that a digest shows."""
    max_attached_mb: float = Field(default=7, gt=0, le=100)
    """The most that a digest's files may come to. One that does not fit is zipped, or else named
    and left out."""
    send_empty: bool | None = None
    """Whether a run with no rows sends a digest. By default it does, but not with
    `new_rows_only`."""

    @property
    def is_digest(self) -> bool:
        return self.digest

    @property
    def attaches(self) -> Sequence[str]:
        return self.attach

    def new_digest(self, schema: Schema, occasion: Occasion) -> Digest:
        is_incremental = occasion.run_context.carries_state
        return TableDigest(
            schema,
            occasion,
            max_rows=self.max_rows,
            max_bytes=int(self.max_attached_mb * MB),
            send_empty=not is_incremental if self.send_empty is None else self.send_empty,
            shows_revision=is_incremental and self.corrected_by == "all",
        )

    def check_for_api(self) -> None:
        for url in (unquote(each.get_secret_value()) for each in self.to):
            if _NAMES_A_FILE.search(url) or _IS_LOCAL.match(url):
                message = (
                    "Through the API, an address cannot name a file or the server's own desktop."
                )
                raise on_disk_only(message, "to")
            # Apprise would sign in with these by itself.
            if any(host == "default" or host.lower() in url.lower() for host in _netrc_hosts()):
                message = (
                    "Through the API, an item cannot use a login from the server's own .netrc."
                )
                raise on_disk_only(message, "to")

    def check(self, schema: Schema, *, live: bool) -> None:
        if self.digest and live and CONTENTS not in schema.columns:
            raise ConfigError("Only the rows of a batch run make a digest.", "digest")
        self._compiled(self.sent_schema(DIGEST_SCHEMA if self.digest else schema))

    def check_without_fields(self) -> None:
        self._compiled(None)

    @property
    def recipient_fields(self) -> list[str]:
        """Those that stand for recipients in `to`."""
        slots = (slot for url in self.to for slot in SLOT.findall(url.get_secret_value()))
        return sorted({name for slot in slots for name in Template(slot).fields})

    def appender(self, schema: Schema, delivery: Delivery) -> Appender:
        addresses, templates = self._compiled(schema)
        return NotifyAppender(schema, addresses, *templates)

    def _compiled(self, schema: Schema | None) -> tuple[list[AppriseUrl], list[Template]]:
        require("apprise", "notify", "Sending messages")
        addresses, templates = [], []
        for position, url in enumerate(self.to):
            with under("to", position) if len(self.to) > 1 else under("to"):
                if self.digest and "{{" in url.get_secret_value():
                    raise ConfigError("A digest has many rows, so none can name its recipient.")
                addresses.append(AppriseUrl(url.get_secret_value().strip(), schema))
        texts = {"subject": self.subject, "body": self.body or _EVERY_FIELD}
        if self.digest:
            texts = {"subject": self.subject or _DIGEST_SUBJECT, "body": self.body or ""}
        for key in () if self.digest else _OF_A_DIGEST:
            if getattr(self, key) != NotifyOutput.model_fields[key].default:
                raise ConfigError("Only a digest takes this.", key, hint="Set `digest: true`.")
        for key, text in texts.items():
            with under(key):
                templates.append(Template(text))
                try:
                    templates[-1].check(schema)
                except NoSuchFieldError as error:
                    if self.digest:
                        error.hint = f"A digest has {', '.join(DIGEST_SCHEMA.fields)}."
                    raise
        return addresses, templates


def _netrc_hosts() -> Iterator[str]:
    for name in (os.environ["NETRC"],) if "NETRC" in os.environ else ("~/.netrc", "~/_netrc"):
        with suppress(OSError, UnicodeError, netrc.NetrcParseError):
            # pathlib raises for a user with no home.
            yield from netrc.netrc(os.path.expanduser(name)).hosts  # noqa: PTH111
