"""Words a row's message, and keeps count of the recipients who have had it."""

import time
from collections import Counter
from collections.abc import Mapping

import polars as pl
from pydantic import JsonValue

from wakeline.connectors.notify.digest import CONTENTS, QueuedDigest
from wakeline.connectors.notify.recipients import AppriseUrl, Recipient
from wakeline.connectors.notify.sending import Message, SendFailure, send_message
from wakeline.connectors.template import Row, Template, UnfitRowError, template_rows
from wakeline.core.units import to_datetime
from wakeline.plugin import (
    CHANGED,
    MINUTE,
    RECIPIENT,
    RETRACTED,
    REVISION,
    SENT,
    SERVED,
    Appender,
    NotDelivered,
    PartlyDelivered,
    Schema,
    occurred,
)

# A server that hangs is then left alone this many times as long, so that the others get a turn.
_PAUSE_FACTOR = 10
_LONGEST_PAUSE_S = 60.0
_REMOVED = "The recipient for whom this message waited is no longer in `to`."

_LATE_AFTER = 15 * MINUTE
# What a first line says of a correction, and how it goes on if the row is old.
_NOTICES = {
    RETRACTED: ("Retracted: this no longer holds.", " It was about what happened {}."),
    CHANGED: ("Changed: this corrects an earlier message.", " It happened {}."),
}
_ON_FIRST_NEWS = ("", "Late: this happened {}.")
_ON_CHANGED_DIGEST = "Changed: this replaces an earlier message about the same period."


def _notice(row: pl.DataFrame) -> str:
    notice, if_old = _NOTICES.get(row[REVISION].item(), _ON_FIRST_NEWS)
    time = occurred(row).item()
    if time is None or (age := row[SENT].item() - time) <= _LATE_AFTER:
        return notice
    hours, minutes = divmod(age // MINUTE, 60)
    days, hours = divmod(hours, 24)
    parts = {"d": days, "h": hours, "min": 0 if days else minutes}
    ago = " ".join(f"{count} {unit}" for unit, count in parts.items() if count)
    return notice + if_old.format(f"{ago} ago, at {to_datetime(time):%Y-%m-%d %H:%M} UTC")


# By key, each with the URL that it is of. A failure stands for one that the row does not name.
_Recipients = Mapping[str, tuple[AppriseUrl, Recipient | SendFailure]]


class NotifyAppender(Appender):
    # Progress is saved after each, so that a crash repeats one message at most.
    most_rows = 1

    def __init__(
        self, schema: Schema, addresses: list[AppriseUrl], subject: Template, body: Template
    ) -> None:
        self._schema, self._addresses, self._subject, self._body = schema, addresses, subject, body
        # The URLs whose server has failed: until when each is left alone, and why.
        self._paused: dict[AppriseUrl, tuple[float, SendFailure]] = {}

    def append(self, rows: pl.DataFrame, after: JsonValue) -> None:
        (row,) = template_rows(rows, self._schema)
        everyone = self._recipients(row)
        served = set((rows[SERVED][0] or "").split() if SERVED in rows else ())
        awaited: str = rows[RECIPIENT][0] if RECIPIENT in rows else ""
        owed = [awaited] if awaited in everyone else [k for k in everyone if k not in served]
        if awaited and not owed:
            raise PartlyDelivered(served, {}, {awaited: _REMOVED})

        behind = [key for key in owed if key in self.deferred and key != awaited]
        failures = self._send({key: everyone[key] for key in owed if key not in behind}, row, rows)
        transient = {key: each for key, each in failures.items() if not each.is_final}
        # Then no later row could go out either, and this one may as well keep its place.
        is_outage = len(transient) == len(everyone) and all(
            everyone[key][0].is_fixed or each.is_of_server for key, each in transient.items()
        )
        if is_outage or awaited in transient:
            raise NotDelivered(next(iter(transient.values())).cause)
        if failures or behind:
            deferred = dict.fromkeys(behind) | {key: each.cause for key, each in transient.items()}
            refused = {key: each.cause for key, each in failures.items() if each.is_final}
            raise PartlyDelivered(served | everyone.keys(), deferred, refused)

    def _recipients(self, row: Row) -> _Recipients:
        found: dict[str, tuple[AppriseUrl, Recipient | SendFailure]] = {}
        repeats = Counter[str]()
        for number, address in enumerate(self._addresses):
            try:
                for each in address.recipients(row):
                    repeats[each.key] += 1
                    found[f"{each.key}.{repeats[each.key]}"] = address, each
            except UnfitRowError as error:
                found[f"url.{number}"] = address, SendFailure(str(error), is_final=True)
        return found

    def _send(
        self, recipients: _Recipients, row: Row, frame: pl.DataFrame
    ) -> dict[str, SendFailure]:
        try:
            message = self._message(row, frame)
        except UnfitRowError as error:
            return dict.fromkeys(recipients, SendFailure(str(error), is_final=True))
        failures = {
            key: each for key, (_, each) in recipients.items() if isinstance(each, SendFailure)
        }
        for address in self._addresses:
            keys = {
                each: key
                for key, (its, each) in recipients.items()
                if its is address and isinstance(each, Recipient)
            }
            failed = self._send_through(address, list(keys), message)
            failures |= {keys[each]: failure for each, failure in failed.items()}
        return failures

    def _message(self, row: Row, frame: pl.DataFrame) -> Message:
        subject, body = " ".join(self._subject.render(row).split()), self._body.render(row).strip()
        if CONTENTS in frame:
            if (digest := QueuedDigest.of(frame)).contents.is_changed:
                return Message(f"Changed: {subject}", body, _ON_CHANGED_DIGEST, digest)
            return Message(subject, body, "", digest)
        if not (body := body or subject):
            raise UnfitRowError("The message is empty.")
        if subject and (revision := frame[REVISION].item()) in _NOTICES:
            subject = f"{revision.capitalize()}: {subject}"
        return Message(subject, body, _notice(frame))

    def _send_through(
        self, address: AppriseUrl, recipients: list[Recipient], message: Message
    ) -> dict[Recipient, SendFailure]:
        failures: dict[Recipient, SendFailure] = {}
        if address in self._paused and time.monotonic() < self._paused[address][0]:
            return dict.fromkeys(recipients, self._paused[address][1])
        while recipients:
            first, *others = recipients
            recipients, began = [each for each in others if not each.is_copied], time.monotonic()
            failures |= send_message(first, [each for each in others if each.is_copied], message)
            if (failure := failures.get(first)) and failure.is_of_server:
                if len(self._addresses) > 1:
                    now = time.monotonic()
                    pause = min((now - began) * _PAUSE_FACTOR, _LONGEST_PAUSE_S)
                    self._paused[address] = now + pause, failure
                return failures | dict.fromkeys(recipients, failure)
        return failures
