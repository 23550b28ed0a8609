"""One poll: all of its pages, or an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event
from typing import TYPE_CHECKING
from urllib.parse import quote

import httpx
from pydantic import JsonValue

from wakeline.connectors.download import TooLargeError
from wakeline.connectors.poll import last_poll
from wakeline.connectors.poll.changes import follow
from wakeline.connectors.poll.page import Page, examined
from wakeline.connectors.poll.paging import first_request, next_request
from wakeline.connectors.poll.polled import Answer
from wakeline.connectors.poll.signing import Signer
from wakeline.connectors.web import FORM, Request, header_time
from wakeline.connectors.web_options import revealed
from wakeline.core.clock import wall_time
from wakeline.core.errors import RunError, WakelineError

if TYPE_CHECKING:
    from wakeline.connectors.poll.feed import PollFeed

_BODY_TYPES = {"{": "application/json", "[": "application/json", "<": "application/xml"}


class Poller:
    def __init__(self, feed: "PollFeed", signer: Signer, stop: Event) -> None:
        self._feed, self._signer, self._stop = feed, signer, stop
        # Asks only for a change since the last reply. A failure ends this object, and it with it.
        self._conditions: dict[str, str] = {}

    def ask(self, cursor: JsonValue) -> Answer:
        feed, began = self._feed, wall_time()
        since = cursor.get("last_poll") if isinstance(cursor, dict) else None
        request = self._request(max(since - feed.overlap, 0) if isinstance(since, int) else 0)
        if feed.may_resume:
            pages, cursor = follow(feed, request, cursor, self._page, self._explained)
        else:
            pages = self._pages(request)
            cursor = {"last_poll": began} if feed.uses_last_poll else None
        # "Not modified" speaks of one address, and of none of the pages behind it.
        is_same_each_time = request.method == "GET" and not (feed.paging or feed.uses_last_poll)
        if is_same_each_time and pages[0].reply.status_code != httpx.codes.NOT_MODIFIED:
            self._conditions = _conditions(pages[0].reply.headers)

        filled = [page for page in pages if page.body.strip()]
        messages = [page.body for page in filled]
        if not feed.snapshot:
            return Answer(messages, cursor, "rows" if messages else None)
        # A page with no body ends numbered pages. Where a link promised one, it is missing.
        is_cut = not filled or (filled != pages and not (feed.paging and feed.paging.is_numbered))
        return Answer(messages, cursor, None if is_cut else "snapshot")

    def _request(self, since: int) -> Request:
        feed, text = self._feed, self._feed.body_text
        kind = _BODY_TYPES.get(text.lstrip()[:1])
        headers = httpx.Headers(({"Content-Type": kind} if kind else FORM) if text else None)
        headers.update({**self._conditions, **revealed(feed.headers)})
        is_form = headers.get("Content-Type", "").startswith(FORM["Content-Type"])
        body = last_poll.filled(text, since, quote if is_form else str).encode()
        url = last_poll.filled(feed.url.text, since, quote)
        return Request(url, feed.method or ("POST" if body else "GET"), headers, body or None)

    def _pages(self, first: Request) -> list[Page]:
        paging = self._feed.paging
        if paging is None:
            return [self._page(first, self._feed.max_size)]
        pages, room = [], int(self._feed.max_size)
        request: Request | None = first_request(paging, first)
        asked = set()
        while request:
            asked.add((request.url, request.body))
            pages.append(page := self._page(request, room))
            room -= len(page.body)
            with self._explained():
                request = next_request(paging, first, pages)
                is_repeat = request and (request.url, request.body) in asked
                if is_repeat and not page.count:
                    break  # Some servers end on an empty page with an unchanged cursor.
                if is_repeat or (page.count and len(pages) > 1 and page.body == pages[-2].body):
                    raise RunError("Its pages go round in a circle.", hint="Check 'paging'.")
                if request and len(pages) >= paging.max_pages:
                    raise RunError(f"It has over {len(pages):,} pages.", hint="Raise 'max_pages'.")
        return pages

    def _page(self, request: Request, room: int) -> Page:
        feed = self._feed
        if feed.paging and self._stop.is_set():
            raise RunError("The feed stopped within a poll.")
        try:
            reply, body = self._signer.send(request, room)
        except TooLargeError:
            message = f"The reply of '{feed.url}' is over {feed.max_size.human_readable()}."
            raise RunError(message, hint="Raise 'max_size', or ask for less.") from None
        with self._explained():
            # Where a reply ends fences or moves the time on, an odd one must not pass for data.
            return examined(reply, body, feed, strict=feed.snapshot or feed.uses_last_poll)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except WakelineError as error:
            message = f"The reply of '{self._feed.url}' cannot be used. {error.message}"
            raise RunError(self._signer.masked(message), hint=error.hint) from None


def _conditions(headers: httpx.Headers) -> dict[str, str]:
    if (tag := headers.get("ETag", "")) and tag.isascii():
        return {"If-None-Match": tag}
    modified, now = header_time(headers, "Last-Modified"), header_time(headers, "Date")
    # Within the second of a change, there may be another that would have the same date.
    if modified is not None and now is not None and modified < now:
        return {"If-Modified-Since": headers["Last-Modified"]}
    return {}
