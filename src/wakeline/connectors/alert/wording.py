"""What the messages about alerts say."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import orjson

from wakeline.connectors.template import Template, UnfitRowError, as_text
from wakeline.core.durations import roughly
from wakeline.core.units import MINUTE, SECOND, to_datetime
from wakeline.plugin import CHANGED, RETRACTED
from wakeline.store.alerts.messages import Message
from wakeline.store.alerts.store import tested_values

# What a `body` calls the address of its alert.
LINK = "alert_link"

_MOST_LISTED = 20
# `notify` has words for these.
_REVISIONS = {"withdrawal": RETRACTED, "correction": CHANGED}
_HEADINGS = {"reminder": "Reminder", "escalation": "Unanswered"}


class Text(NamedTuple):
    subject: str
    body: str
    revision: str | None = None
    # When it happened, if the message is to say that it comes late.
    time: int | None = None


class Wording:
    def __init__(self, body: str | None) -> None:
        self._body = Template(body) if body else None

    def of_one(self, message: Message, now: int, inbox: str | None) -> Text:
        title, body = message.title, self._body_of(message, inbox and f"{inbox}/{message.alert}")
        if heading := _HEADINGS.get(message.kind):
            waited = _about(now - message.unanswered_since)
            return Text(f"{heading}: {title}", f"Nobody has answered in {waited}.\n{body}")
        if message.ended is not None and message.kind != "withdrawal":
            body += f"\nIt was over at {_clock(message.ended)}."
        return Text(title, body, _REVISIONS.get(message.kind), message.began)

    def of_many(self, messages: Sequence[Message], inbox: str | None) -> Text:
        """Reminders or escalations that are due together."""
        lines = [f"{each.title}, since {_clock(each.began)}" for each in messages[:_MOST_LISTED]]
        if more := len(messages) - len(lines):
            lines.append(f"And {more:,} more, in the inbox.")
        subject = f"{_HEADINGS[messages[0].kind]}: {len(messages):,} alerts are open"
        return Text(subject, "\n".join([*lines, *filter(None, [inbox])]))

    def _body_of(self, message: Message, link: str | None) -> str:
        fields, why = orjson.loads(message.json), orjson.loads(message.why)
        # The template may have been edited since the alert opened, and name another field.
        with suppress(UnfitRowError):
            if self._body:
                return self._body.render({LINK: link} | fields)
        lines = [message.title, f"When: {_clock(message.began)}"]
        if message.x is not None and message.y is not None:
            age = message.began - (message.located or message.began)
            old = f", as of {_about(age)} before" if age >= MINUTE else ""
            lines.append(f"Where: {message.y:.5f}, {message.x:.5f}{old}")
        lines += [f"Rule: {each['step']} ({each['text']})" for each in why["conditions"]]
        values = tested_values(why, fields, message.answers)
        lines += [f"{name}: {as_text(value)}" for name, value in values.items()]
        return "\n".join([*lines, *filter(None, [link])])


def _about(duration: int) -> str:
    return roughly(duration - duration % (MINUTE if duration >= 2 * MINUTE else SECOND))


def _clock(time: int) -> str:
    return f"{to_datetime(time):%Y-%m-%d %H:%M} UTC"
