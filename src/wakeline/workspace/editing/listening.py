"""Takes a few messages from a feed as a dry run does, so that none is acknowledged."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import wait
from itertools import filterfalse
from threading import Event
from typing import Literal

from pydantic import JsonValue

from wakeline.core.errors import RunError
from wakeline.plugin.receiving import Answer, Inbox, Receipt, ReceivingFeed
from wakeline.workspace.editing.bounds import SAMPLE_BYTES, in_background, no_answer

_MOST_MESSAGES = 500
# After the first message, how long to wait for more.
_LINGER_S = 1.0
_POLL_S = 0.02


class _SampleInbox(Inbox):
    def __init__(self, feed: ReceivingFeed) -> None:
        self.identity, self.is_dry_run, self.stop = secrets.token_hex(7), True, Event()
        self.messages: list[bytes] = []
        # Why the feed itself last refused a message.
        self.refusal = ""
        self.is_connected = False
        self._feed, self._room = feed, SAMPLE_BYTES
        self._cursor: JsonValue = None

    @property
    def cursor(self) -> JsonValue:
        return self._cursor

    def put(
        self,
        messages: Sequence[bytes],
        *,
        cursor: JsonValue = None,
        key: str | None = None,
        reply: Literal["rows", "snapshot", "part"] | None = None,
        wait: bool = True,
        refusals: Sequence[tuple[bytes, str]] = (),
        ended: Sequence[str] = (),
    ) -> Receipt:
        self._cursor = self._cursor if cursor is None else cursor
        self.refusal = refusals[0][1] if refusals else self.refusal
        for message in filterfalse(self._feed.ignores, messages):
            if self._room > 0 and len(self.messages) < _MOST_MESSAGES:
                self.messages.append(message)
                self._room -= len(message)
        is_full = self._room <= 0 or len(self.messages) >= _MOST_MESSAGES
        if is_full or (self._feed.is_polled and self.is_connected):
            self.stop.set()
        return Receipt(len(messages), 0)

    def offer(self, message: bytes, key: str | None, answer: Answer) -> None:
        asyncio.get_running_loop().call_soon(answer, self.put([message]))

    def reject(self, record: bytes, reason: str) -> None:
        pass

    def connected(self) -> None:
        self.is_connected = True


def messages_of(feed: ReceivingFeed, seconds: float, *, only_connect: bool = False) -> list[bytes]:
    """What comes within `seconds`. Raises if it cannot connect in that time."""
    inbox = _SampleInbox(feed)
    receiving = in_background(lambda: feed.for_sampling().receive(inbox), seconds)
    deadline = time.monotonic() + seconds
    while not wait([receiving], _POLL_S).done and time.monotonic() < deadline:
        if only_connect and inbox.is_connected:
            break
        if inbox.messages or inbox.refusal:
            deadline = min(deadline, time.monotonic() + _LINGER_S)
    # Stopping may make it raise, which is no failure.
    has_ended = receiving.done()
    inbox.stop.set()
    if has_ended and not inbox.messages and not (only_connect and inbox.is_connected):
        receiving.result()
    if not inbox.is_connected and not inbox.messages:
        raise no_answer(seconds)
    # So that a port is free again for the feed that is saved next.
    wait([receiving], _LINGER_S)
    if inbox.refusal and not (inbox.messages or only_connect):
        raise RunError(inbox.refusal)
    return list(inbox.messages)
