"""What all feeds that poll share: when to ask, and what a failure means."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Literal, Self
from urllib.parse import parse_qs, quote, urlencode, urlsplit

from pydantic import JsonValue, PrivateAttr, model_validator

from wakeline.core import retry
from wakeline.plugin import (
    SECOND,
    ConfigError,
    Identity,
    Inbox,
    PositiveDuration,
    ReceivingFeed,
    RunError,
    quantity,
)

_SLACK_S = 1.0

Parameters = Identity[dict[str, str]]


def with_parameters(url: str, parameters: Mapping[str, str]) -> str:
    parts = urlsplit(url)
    present = parse_qs(parts.query, keep_blank_values=True)
    if not (new := {name: value for name, value in parameters.items() if name not in present}):
        return url
    added = urlencode(new, safe=",", quote_via=quote)
    return parts._replace(query=f"{parts.query}&{added}".lstrip("&")).geturl()


@dataclass(frozen=True)
class PollResult:
    """All that one poll brought."""

    messages: Sequence[bytes] = ()
    cursor: JsonValue = None
    # See `Inbox.put`. None where it is not to be compared with other replies.
    reply: Literal["rows", "snapshot", "part"] | None = None


# Polls once, going on from a cursor.
Ask = Callable[[JsonValue], PollResult]


class PolledFeed(ReceivingFeed, ABC):
    is_polled = True

    every: PositiveDuration
    """From the start of one poll to the start of the next."""
    snapshot: bool = False
    """Whether each reply holds all rows, so that a fence which one leaves out has ended. It needs
    `id` or `track`."""
    timeout: PositiveDuration = quantity("60 s")
    """How long the server may stay silent."""

    # By the monotonic clock. It outlasts the `receive` that the server turned away.
    _not_before: float = PrivateAttr(0.0)
    _overdue_at: float = PrivateAttr(math.inf)

    @model_validator(mode="after")
    def _snapshot_has_ids(self) -> Self:
        if self.snapshot and not (self.id or self.track):
            raise ValueError("A 'snapshot' needs 'id', to tell which rows a reply has left out.")
        return self

    @property
    def sends_snapshots(self) -> bool:
        return self.snapshot

    def receive(self, inbox: Inbox) -> None:
        from wakeline.connectors.web import StatusError

        # Saved before the first request, so that an outage at the start loses nothing.
        if (cursor := self.first_cursor(inbox.cursor)) != inbox.cursor:
            inbox.put([], cursor=cursor)
        with self.session(inbox) as ask:
            due, took = self._not_before, 0.0
            while not inbox.stop.wait(max(due - time.monotonic(), 0)):
                began = time.monotonic()
                due = began + self.every / SECOND
                # A server that is always slow must not slow the timers down.
                self._overdue_at = began + 2 * took + _SLACK_S
                try:
                    answer = ask(inbox.cursor)
                except StatusError as error:
                    if error.retry_after is not None:
                        self._not_before = retry.not_before(error.retry_after)
                    elif error.status == HTTPStatus.TOO_MANY_REQUESTS:
                        self._not_before = due
                    raise
                except ConfigError as error:
                    # What a server answers today may be mended tomorrow, and stops no analytic.
                    raise RunError(error.message, hint=error.hint) from None
                inbox.connected()
                if answer.messages or answer.cursor is not None:
                    inbox.put(answer.messages, cursor=answer.cursor, reply=answer.reply)
                self._overdue_at, took = math.inf, time.monotonic() - began

    def is_overdue(self) -> bool:
        """Whether the poll in hand takes much longer than the last one did."""
        return time.monotonic() > self._overdue_at

    @abstractmethod
    def first_cursor(self, saved: JsonValue) -> JsonValue:
        """The cursor to go on from: the saved one, or that of a new analytic."""

    @abstractmethod
    def session(self, inbox: Inbox) -> AbstractContextManager[Ask]:
        """Holds a connection open, and gives the function that polls over it."""
