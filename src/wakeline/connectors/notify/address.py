"""An Apprise URL in which a row may name recipients, and change nothing else."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from wakeline.connectors.notify.recipients import Recipient, recipients_of
from wakeline.connectors.notify.service import service_at
from wakeline.connectors.template import Row, Template, UnfitRowError
from wakeline.core.errors import ConfigError
from wakeline.core.schema import Schema

if TYPE_CHECKING:
    from apprise import NotifyBase

# A recipient with a `{{ }}` in it, up to the delimiters on either side.
_SLOT = re.compile(r"((?:[^/,?&={]*\{\{.*?\}\})+[^/,?&=]*)")
_BEFORE_A_SLOT = re.compile(r"[^/]+://(?:[^/?]*/(?:[^?]*[/,])?|[^?]*\?(?:.*&)?to=(?:[^&]*,)?)")
_PHONE = re.compile(r"\+?\(?[0-9][0-9 ().-]{5,24}")
_RECIPIENT = re.compile(
    r"\w[\w.+'-]{0,63}@[\w-]{1,63}(\.[\w-]{1,63}){1,8}|[#@+-]?\w[\w.-]{0,99}", re.ASCII
)
# Two of each kind: a service that takes both in the same way sees them as recipients.
_SAMPLES = (
    ("first@example.com", "second@example.org"),
    ("+12025550101", "+12025550102"),
    ("sample_one", "sample_two"),
    ("100000001", "100000002"),
)
_WHERE = "A field may stand for a recipient: in the path, or after `to=`."


class Address:
    def __init__(self, url: str, schema: Schema | None) -> None:
        parts = _SLOT.split(url)
        self._fixed, self._slots = parts[::2], [Template(slot) for slot in parts[1::2]]
        for number, slot in enumerate(self._slots, 1):
            if not _BEFORE_A_SLOT.fullmatch("x".join(self._fixed[:number])):
                raise ConfigError("A row may not choose this part of the URL.", hint=_WHERE)
            slot.check(schema)
        self._model = self._sample()
        # Whether all rows have the same recipients.
        self.is_fixed = not self._slots
        self._of_model = recipients_of(self._model, ())

    def recipients(self, row: Row) -> list[Recipient]:
        """Raises UnfitRowError."""
        if self.is_fixed:
            return self._of_model
        recipients = [_one_recipient(slot.render(row).strip()) for slot in self._slots]
        service = self._for(recipients)
        if service is None or service.url_identifier != self._model.url_identifier:
            raise UnfitRowError(f"{self._model.service_name} cannot send to {recipients[0]!r}.")
        return recipients_of(service, recipients)

    def _sample(self) -> "NotifyBase":
        is_known = False
        for pair in _SAMPLES if self._slots else _SAMPLES[:1]:
            first, second = (self._for([each] * len(self._slots)) for each in pair)
            if first is not None and second is not None:
                if first.url_identifier == second.url_identifier:
                    return first
                is_known = True
        if is_known:
            raise ConfigError("A row may not choose this part of the URL.", hint=_WHERE)
        raise ConfigError(
            "Apprise cannot use this URL.",
            hint="One for e-mail is mailtos://user:password@example.com?to=someone@example.com.",
        )

    def _for(self, recipients: Sequence[str]) -> "NotifyBase | None":
        filled = [quote(each, safe="") for each in recipients]
        service = service_at("".join(map(str.__add__, self._fixed, [*filled, ""])))
        if service is None or not recipients:
            return service
        # Apprise may drop a recipient and write to the sender instead, or read o'neil@ as neil@.
        url = service.url()  # type: ignore[no-untyped-call]
        kept = f"{unquote(url)} {getattr(service, 'targets', '')}".lower()
        if getattr(service, "invalid_targets", None):
            return None
        return service if all(each.lstrip("#@+").lower() in kept for each in recipients) else None


def _one_recipient(text: str) -> str:
    if _PHONE.fullmatch(text):
        text = re.sub(r"[ ().-]", "", text)
    if not _RECIPIENT.fullmatch(text):
        raise UnfitRowError(
            f"{text!r:.100} is not one recipient." if text else "The row has no recipient."
        )
    return text
