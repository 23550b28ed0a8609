"""The URLs in `to`: the service that each stands for, and whom a row may name in it."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from wakeline.connectors.template import Row, Template, UnfitRowError
from wakeline.core.redaction import diverted
from wakeline.plugin import ConfigError, Schema

if TYPE_CHECKING:
    from apprise import NotifyBase


# Where Apprise's services list their recipients.
_LISTS = ("targets", "channels")
_COPIES = ("cc", "bcc")

LOGGERS = (
    *("apprise", "urllib3.connection", "urllib3.connectionpool", "urllib3.util.retry"),
    *("requests_oauthlib.oauth1_auth", "oauthlib.oauth1.rfc5849"),
)
_SMTP_OVER_TLS = 465
# Up to the first `@` that a host follows. Digits before a path or query are a port.
_MAIL_LOGIN = re.compile(
    r"(mailtos?://)([^:/?\[]+):(?!\d+[/?])(.*?)(?=@(?:[\w.-]*|\[[\w:.]+\])(?::\d+)?(?:[/?]|$))",
    re.IGNORECASE,
)

# A recipient with a `{{ }}` in it, up to the delimiters on either side.
SLOT = re.compile(r"((?:[^/,?&={]*\{\{.*?\}\})+[^/,?&=]*)")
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


@dataclass(frozen=True, eq=False)
class Recipient:
    service: "NotifyBase"
    # A digest, as a target may be a secret. It outlasts a change of the URL's server or password.
    key: str
    # The service's list that it is on, and its entry there. None if it is the URL as a whole.
    listed_in: str | None = None
    entry: Any = None
    mailbox: str | None = None

    @property
    def is_copied(self) -> bool:
        return self.listed_in in _COPIES


def _recipients_of(service: "NotifyBase", chosen: Sequence[str]) -> list[Recipient]:
    """`chosen` are those that a row named."""

    def key(*parts: object) -> str:
        text = repr((str(service.service_name), *parts))
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

    if hasattr(service, "smtp_host"):
        lists = vars(service)
        places = [("targets", each, each[1]) for each in lists["targets"]]
        places += [(name, (False, each), each) for name in _COPIES for each in sorted(lists[name])]
        found: dict[str, Recipient] = {}
        for name, entry, box in places:
            found.setdefault(box.lower(), Recipient(service, key(box.lower()), name, entry, box))
        if found:
            return list(found.values())
    for name in _LISTS:
        entries = vars(service).get(name)
        # A service's length is its number of requests. Several targets of one request stay one.
        if isinstance(entries, list) and len(entries) == len(service) and all(entries):
            return [Recipient(service, key(each), name, each) for each in entries]
    return [Recipient(service, key(service.url_id(), *chosen))]  # type: ignore[no-untyped-call]


@contextmanager
def addressed_to(first: Recipient, copied: Sequence[Recipient]) -> Iterator["NotifyBase"]:
    """Their service, less its other recipients. A copy of it would forget its login and pace."""
    lists: dict[str, object] = {first.listed_in: [first.entry]} if first.listed_in else {}
    if first.mailbox:
        lists = {name: {c.mailbox for c in copied if c.listed_in == name} for name in _COPIES}
        lists["targets"] = [first.entry]
    attributes = vars(first.service)
    before = {name: attributes[name] for name in lists}
    attributes.update(lists)
    try:
        yield first.service
    finally:
        attributes.update(before)


def _service_at(url: str) -> "NotifyBase | None":
    from apprise import Apprise

    # A password from a variable is not escaped, and Apprise would cut it short at a colon.
    if login := _MAIL_LOGIN.match(url):
        user, password = (quote(each, safe="%") for each in login.group(2, 3))
        url = f"{login[1]}{user}:{password}{url[login.end() :]}"
    with diverted(*LOGGERS):
        service = Apprise.instantiate(url)
    # Apprise would wait there for a greeting in plain text, which never comes.
    is_mail = service is not None and hasattr(service, "smtp_host")
    if is_mail and vars(service)["port"] == _SMTP_OVER_TLS and not re.search("[?&]mode=", url):
        vars(service).update(secure_mode="ssl", secure=True)
    return service


class AppriseUrl:
    """One of `to`, in which a row may name recipients."""

    def __init__(self, url: str, schema: Schema | None) -> None:
        parts = SLOT.split(url)
        self._fixed, self._slots = parts[::2], [Template(slot) for slot in parts[1::2]]
        for number, slot in enumerate(self._slots, 1):
            if not _BEFORE_A_SLOT.fullmatch("x".join(self._fixed[:number])):
                raise ConfigError("A row may not choose this part of the URL.", hint=_WHERE)
            slot.check(schema)
        self._model = self._sample()
        if hasattr(self._model, "smtp_host") and not (self._model.password or "").isascii():
            raise ConfigError("A password for mail can only have ASCII characters.")
        # Whether all rows have the same recipients.
        self.is_fixed = not self._slots
        self._of_model = _recipients_of(self._model, ())

    def recipients(self, row: Row) -> list[Recipient]:
        """Raises UnfitRowError."""
        if self.is_fixed:
            return self._of_model
        recipients = [_one_recipient(slot.render(row).strip()) for slot in self._slots]
        service = self._for(recipients)
        if service is None or service.url_identifier != self._model.url_identifier:
            raise UnfitRowError(f"{self._model.service_name} cannot send to {recipients[0]!r}.")
        return _recipients_of(service, recipients)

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
            hint="One for e-mail is mailtos://user:password@example.com?to=someone@example.com."
            " For a webhook, write jsons:// in place of https://, or json:// for http://.",
        )

    def _for(self, recipients: Sequence[str]) -> "NotifyBase | None":
        filled = [quote(each, safe="") for each in recipients]
        service = _service_at("".join(map(str.__add__, self._fixed, [*filled, ""])))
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
