"""The recipients of an Apprise URL, so that each can be sent to, and can fail, by itself."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from apprise import NotifyBase

# Where Apprise's services list their recipients.
_LISTS = ("targets", "channels")
_COPIES = ("cc", "bcc")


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


def recipients_of(service: "NotifyBase", chosen: Sequence[str]) -> list[Recipient]:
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
