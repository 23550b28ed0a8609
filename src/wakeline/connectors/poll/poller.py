"""One poll: all of its pages, or an error.

Pages that are found by a cursor are of two kinds. A listing ends with a page that has no cursor,
and the next poll starts at its first page. A change feed's last cursor is kept for the next poll.

Either may end with an empty page that has no cursor. Such a server is read both ways, from its
start and from the cursor that got that page, until it shows which kind it is.

A snapshot may lack a row by accident: one slips between two pages, or lines of no stated length are
cut. There, only what two readings in a row lack has ended.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import httpx
import polars as pl
from pydantic import JsonValue

from wakeline.connectors.download import TooLargeError
from wakeline.connectors.options import revealed
from wakeline.connectors.poll.auth import Authenticator
from wakeline.connectors.poll.options import Paging, PollOptions, with_times
from wakeline.connectors.poll.values import complaint_in, likely_path, value_at, with_value
from wakeline.connectors.poll.weather_alerts import WeatherAlerts
from wakeline.connectors.polling import PollResult, with_parameters
from wakeline.connectors.web import FORM, StatusError, WebClient, WebRequest, header_time
from wakeline.core.clock import wall_time
from wakeline.core.errors import ChoiceError
from wakeline.formats.decoders import decode
from wakeline.formats.decoders.payload import IS_SAMPLING
from wakeline.formats.records import NUMBER
from wakeline.plugin import MINUTE, NEVER, Inbox, RunError, WakelineError

# The default `overlap` is the shorter of these, which bounds how much a reply grows by it.
_OVERLAP, _OVERLAP_POLLS = MINUTE, 10
_CURSOR_REFUSALS = (400, 404, 410, 422)
_TRANSIENT = (408, 429, 502, 503, 504)
_IF_EXPIRED = (
    "If the saved cursor has expired, run it once with 'resume: false' under 'paging', "
    "which starts again without it."
)

_TWO_JSON_LINES = re.compile(rb"\}\s*\{")
_BODY_TYPES = {"{": "application/json", "[": "application/json", "<": "application/xml"}


@dataclass(frozen=True, repr=False)
class _ReplyPage:
    """One page of a reply, which is looked at before any row of the poll counts."""

    reply: httpx.Response
    body: bytes
    # Its records, readable or not.
    count: int = 0
    # Of a snapshot, a hash of each record's id.
    ids: pl.Series = field(default_factory=lambda: pl.Series(dtype=pl.UInt64))
    # Whether it would look whole if it were cut at a line's end.
    may_be_cut: bool = False


@dataclass
class _Pass:
    """Pages in a row, and the cursor to go on from."""

    cursor: Any = None
    # Whether it is known to be a change feed. Two empty pages may be the middle of a listing.
    is_sure: bool = False
    # Whether it ended as both kinds may.
    is_in_doubt: bool = False
    pages: list[_ReplyPage] = field(default_factory=list)
    asked: list[Any] = field(default_factory=list)

    @property
    def count(self) -> int:
        return sum(page.count for page in self.pages)


class Poller:
    def __init__(self, feed: PollOptions, web: WebClient, inbox: Inbox) -> None:
        self._feed, self._inbox = feed, inbox
        self._authenticator = Authenticator(feed, web)
        self._alerts = WeatherAlerts(self._beside_alerts)
        # Asks only for a change since the last reply. A failure ends this object, and it with it.
        self._conditions: dict[str, str] = {}
        # The ids of the last snapshot, and a later reading that still waits for its second.
        self._ids: pl.Series | None = None
        self._unconfirmed: list[_ReplyPage] = []

    def close(self) -> None:
        self._alerts.close()

    def ask(self, cursor: JsonValue) -> PollResult:
        feed, began = self._feed, wall_time()
        saved: dict[str, Any] = cursor if isinstance(cursor, dict) else {}
        times = self._times(saved)
        request, news = self._request(times), dict[str, Any]()
        if feed.uses_last_poll:
            news = {"last_poll": began, "since": times["last_poll"]}
        if feed.paging and feed.may_resume:
            pages, news["paging"] = self._follow_cursor(feed.paging, request, saved.get("paging"))
        else:
            pages = self._pages(request)
        if feed.snapshot and not feed.weather_alerts:
            pages = self._confirmed(pages, request)
        if feed.weather_alerts and pages[0].body.strip():
            with self._explained():
                fences, news["alerts"] = self._alerts.fences(pages[0].body, saved.get("alerts"))
            pages = [replace(pages[0], body=fences)]
        cursor = None if all(saved.get(name, {}) == news[name] for name in news) else saved | news
        # "Not modified" speaks of one address, and of none of the pages or zones behind it.
        is_one_of_many = feed.paging or feed.weather_alerts
        is_same_each_time = request.method == "GET" and not (is_one_of_many or feed.uses_last_poll)
        if is_same_each_time and pages[-1].reply.status_code != httpx.codes.NOT_MODIFIED:
            self._conditions = {} if self._unconfirmed else _conditions(pages[-1].reply.headers)

        messages = [page.body for page in pages if page.body.strip()]
        if not (feed.snapshot and messages):
            return PollResult(messages, cursor, "rows" if messages else None)
        is_part = self._unconfirmed or self._lacks_a_page(pages)
        return PollResult(messages, cursor, "part" if is_part else "snapshot")

    def _lacks_a_page(self, pages: Sequence[_ReplyPage]) -> bool:
        """A page with no body ends numbered pages. Where a link promised one, it is missing."""
        paging = self._feed.paging
        is_enough = any if paging and paging.is_numbered else all
        return not is_enough(page.body.strip() for page in pages)

    def _confirmed(self, pages: list[_ReplyPage], request: WebRequest) -> list[_ReplyPage]:
        """A snapshot's pages, with those of another reading that have ids which they lack."""
        is_in_doubt = len(pages) > 1 or pages[0].may_be_cut
        earlier, self._unconfirmed = self._unconfirmed, []
        if self._lacks_a_page(pages):
            # It ends nothing, but brings fences that a later one may end.
            self._ids = None if _ids_of(pages).len() else self._ids
            return pages
        if is_in_doubt and (self._ids is None or _has_more(self._ids, _ids_of(pages))):
            if not earlier:
                earlier, pages = pages, self._read_again(request)
            if not pages:
                # As with a server that allows one reading a poll. The next poll is the second.
                self._unconfirmed, self._ids = earlier, None
                return earlier
            ids = _ids_of(pages)
            pages = [*(page for page in earlier if _has_more(page.ids, ids)), *pages]
        self._ids = _ids_of(pages)
        return pages

    def _read_again(self, request: WebRequest) -> list[_ReplyPage]:
        """None at all unless they are whole."""
        try:
            pages = self._pages(request)
        except RunError:
            return []
        return [] if self._lacks_a_page(pages) else pages

    def _times(self, saved: dict[str, Any]) -> dict[str, int]:
        feed = self._feed
        times = {name: max(saved[name] - (feed.overlap or 0), 0) for name in feed.times}
        if feed.uses_last_poll and feed.overlap is None and self._inbox.drops_repeats:
            back = times["last_poll"] - min(_OVERLAP, _OVERLAP_POLLS * feed.every)
            # Rows from before the previous reply's start would not be known for repeats.
            times["last_poll"] = min(max(back, saved.get("since", NEVER)), times["last_poll"])
        return times

    def _request(self, times: dict[str, int]) -> WebRequest:
        feed, text = self._feed, self._feed.body_text
        kind = _BODY_TYPES.get(text.lstrip()[:1])
        headers = httpx.Headers(({"Content-Type": kind} if kind else FORM) if text else None)
        headers.update({**self._conditions, **revealed(feed.headers)})
        is_form = headers.get("Content-Type", "").startswith(FORM["Content-Type"])
        body = with_times(text, times, quote if is_form else str).encode()
        url = with_parameters(with_times(feed.url.text, times, quote), feed.parameters)
        return WebRequest(url, feed.method or ("POST" if body else "GET"), headers, body or None)

    def _beside_alerts(self, path: str) -> bytes:
        """From the feed's own server, whichever one an alert names."""
        own = urlsplit(self._feed.url.text)
        url = own._replace(path=f"{own.path.rpartition('/alerts')[0]}/{path}", query="").geturl()
        request = WebRequest(url, headers=revealed(self._feed.headers))
        return self._authenticator.send(request, self._feed.max_size)[1]

    def _pages(self, first: WebRequest) -> list[_ReplyPage]:
        paging = self._feed.paging
        if paging is None:
            return [self._page(first, self._feed.max_size)]
        pages, room = [], int(self._feed.max_size)
        request: WebRequest | None = _first_request(paging, first)
        asked = set()
        while request:
            asked.add((request.url, request.body))
            pages.append(page := self._page(request, room))
            room -= len(page.body)
            with self._explained():
                request = _next_request(paging, first, pages)
                is_repeat = request and (request.url, request.body) in asked
                if is_repeat and not page.count:
                    break  # Some servers end on an empty page with an unchanged cursor.
                if is_repeat or (page.count and len(pages) > 1 and page.body == pages[-2].body):
                    raise _circle()
                if request and len(pages) >= paging.max_pages:
                    raise _too_many(pages)
        return pages

    def _follow_cursor(
        self, paging: Paging, first: WebRequest, saved: Any
    ) -> tuple[list[_ReplyPage], JsonValue]:
        """One poll's pages, and what to save with their rows."""
        kept = saved or {}
        is_sure = bool(paging.resume or kept.get("is_sure"))

        def pass_from(cursor: Any) -> _Pass:
            return self._read_pass(paging, first, _Pass(cursor, is_sure))

        if kept.get("is_in_doubt") and not is_sure:
            done = _both_ways(kept["cursor"], pass_from)
        else:
            done = pass_from(kept.get("cursor"))
        now = {"origin": self._feed.origin, "cursor": done.cursor, "is_sure": done.is_sure}
        now |= {"is_in_doubt": True} if done.is_in_doubt else {}
        return done.pages, {} if done.cursor is None else now

    def _read_pass(self, paging: Paging, first: WebRequest, at: _Pass) -> _Pass:
        pages, asked, room = at.pages, at.asked, int(self._feed.max_size)
        is_resumed = at.cursor is not None
        while True:
            asked.append(cursor := at.cursor)
            request = first if cursor is None else _asking_for(paging, first, cursor)
            try:
                page = self._page(request, room)
            except StatusError as error:
                if is_resumed and not pages and error.status in _CURSOR_REFUSALS:
                    error.hint = _IF_EXPIRED
                raise
            pages.append(page)
            room -= len(page.body)
            with self._explained():
                if (lead := _next_of(paging, page)) is None:
                    at.cursor = cursor if at.is_sure or not page.count else None
                    at.is_in_doubt = not (at.is_sure or page.count)
                    return at
                is_repeat = page.count and len(pages) > 1 and page.body == pages[-2].body
                if is_repeat and is_resumed:
                    # A server may give the rows at a cursor again, with that cursor.
                    pages.pop()
                elif is_repeat or (page.count and lead != cursor and lead in asked):
                    raise _circle()
                if _is_last(paging, page) and not (at.is_sure or lead == cursor):
                    # A listing's last page may have a cursor too, so both kinds may end like this.
                    at.cursor, at.is_in_doubt = lead, True
                    return at
                # Only a change feed gives a cursor back.
                at.is_sure, at.cursor = at.is_sure or lead == cursor, lead
                if lead in asked or _is_last(paging, page):
                    return at
                if not (page.count or len(pages) < 2 or pages[-2].count):
                    return at
                if is_resumed and (
                    len(pages) >= paging.max_pages or room < self._feed.max_size // 2
                ):
                    return at  # The rest of a backlog comes with the next poll.
                if len(pages) >= paging.max_pages:
                    raise _too_many(pages)

    def _page(self, request: WebRequest, room: int) -> _ReplyPage:
        feed = self._feed
        if feed.paging and self._inbox.stop.is_set():
            raise RunError("The feed stopped within a poll.")
        try:
            reply, body = self._authenticator.send(request, room)
        except TooLargeError:
            message = f"The reply of '{feed.url}' is over {feed.max_size.human_readable()}."
            raise RunError(message, hint="Raise 'max_size', or ask for less.") from None
        with self._explained():
            # Where a reply ends fences or moves the time on, an odd one must not pass for data.
            strict = feed.snapshot or feed.uses_last_poll
            try:
                return _examined(reply, body, feed, strict=strict)
            except WakelineError as error:
                if said := self._authenticator.redact(complaint_in(body)):
                    raise RunError(f"It is an error reply, not data: {said[:300]}") from None
                # It is data, and whoever looks at the sample will say how to read it.
                if isinstance(error, ChoiceError) and IS_SAMPLING.get():
                    return _ReplyPage(reply, body)
                raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except WakelineError as error:
            message = f"The reply of '{self._feed.url}' cannot be used. {error.message}"
            raise RunError(self._authenticator.redact(message), hint=error.hint) from None


def _examined(
    reply: httpx.Response, body: bytes, options: PollOptions, *, strict: bool
) -> _ReplyPage:
    """Raises for a page that is not data. If `strict`, so is one with none of the key fields."""
    if not body.strip():
        return _ReplyPage(reply, body)
    records = decode(body, options)
    fields = {options.name_of(name) for name in records.frame.columns if name != NUMBER}
    unreadable = records.rejects.filter("dropped")
    if records.frame.is_empty() and unreadable.height:
        raise RunError(f"None of its records can be read. {unreadable['reason'][0]}")

    keys = [options.id] if options.id else options.track
    lacking = [name for name in keys if name not in fields]
    # Any text passes for delimited.
    is_text = records.derived.get("format", options.format) == "delimited"
    if is_text and records.frame.is_empty() and (lacking if keys else len(fields) < 2):
        raise RunError("It is text in no known format.")
    if lacking and records.frame.height and strict:
        raise RunError(f"Its records have no '{lacking[0]}'.")
    page = _ReplyPage(reply, body, records.frame.height + unreadable.height)
    if not options.snapshot:
        return page
    if "Content-Length" not in reply.headers:
        is_lines = is_text or page.count == 1 or _TWO_JSON_LINES.search(body)
        page = replace(page, may_be_cut=bool(is_lines))
    if records.frame.is_empty():
        return page
    names = [name for name in records.frame.columns if options.name_of(name) in keys]
    return replace(page, ids=records.frame[sorted(names)].hash_rows())


def _ids_of(pages: Sequence[_ReplyPage]) -> pl.Series:
    return pl.concat([page.ids for page in pages])


def _has_more(ids: pl.Series, than: pl.Series) -> bool:
    return not ids.is_in(than.implode()).all()


def _first_request(paging: Paging, request: WebRequest) -> WebRequest:
    if paging.is_numbered:
        return _asking_for(paging, request, _first_number(paging))
    return request


def _next_request(
    paging: Paging, first: WebRequest, pages: Sequence[_ReplyPage]
) -> WebRequest | None:
    """None after the last page."""
    last = pages[-1]
    if _is_last(paging, last) or (paging.is_numbered and not last.count):
        return None
    if paging.is_numbered:
        passed = len(pages) if paging.by == "page" else sum(page.count for page in pages)
        return _asking_for(paging, first, _first_number(paging) + passed)
    if (lead := _next_of(paging, last)) is None:
        return None
    if paging.by == "cursor":
        return _asking_for(paging, first, lead)
    try:
        return replace(first, url=urljoin(str(last.reply.url), lead), home=first.url)
    except (TypeError, ValueError):
        raise RunError("Its link to the next page is not an address.") from None


def _next_of(paging: Paging, page: _ReplyPage) -> Any:
    """A page's link or cursor; None if it has none."""
    lead = _at(paging.path, page) if paging.path else page.reply.links.get("next", {}).get("url")
    # It would pass for the last page, and the rest would never be read.
    if lead is None and paging.path and (meant := likely_path(paging.path, _json(page))):
        raise RunError(f"It has no '{paging.path}'.", hint=f"Did you mean '{meant}'?")
    return None if lead is False or lead == "" else lead


def _first_number(paging: Paging) -> int:
    return int(paging.by == "page") if paging.first is None else paging.first


def _is_last(paging: Paging, page: _ReplyPage) -> bool:
    """Whether a page says that no more is to be had now, though it may have a cursor."""
    is_short = page.count < (paging.size or 0)
    return is_short or bool(paging.has_more and _at(paging.has_more, page) is False)


def _at(path: str, page: _ReplyPage) -> Any:
    try:
        return value_at(path, _json(page))
    except ValueError:
        raise RunError(f"It is not one JSON document, in which to find '{path}'.") from None


def _json(page: _ReplyPage) -> Any:
    return json.loads(page.body.strip() or b"null")


def _asking_for(paging: Paging, request: WebRequest, value: Any) -> WebRequest:
    return with_value(request, paging.parameter or paging.by, value, in_body=paging.in_body)


def _both_ways(cursor: Any, pass_from: Callable[[Any], _Pass]) -> _Pass:
    """The start comes first, so a row that arrives between the two is not passed over."""
    whole = pass_from(None)
    is_listing = whole.cursor is None and whole.count
    if is_listing or cursor in whole.asked:
        return whole
    try:
        rest = pass_from(cursor)
    except StatusError as error:
        if error.status in _TRANSIENT:
            raise
        # A listing's cursors may be good for one reading only, and must not keep it down.
        is_refused = error.status in _CURSOR_REFUSALS
        return whole if is_refused else _Pass(cursor, is_in_doubt=True, pages=whole.pages)
    if not rest.count and whole.cursor is not None:
        return whole
    # A listing has no more rows after a cursor than it has in all.
    is_sure = rest.count > whole.count > 0
    last = whole.cursor if rest.cursor is None else rest.cursor
    return _Pass(last, is_sure, not is_sure, [*rest.pages, *whole.pages])


def _conditions(headers: httpx.Headers) -> dict[str, str]:
    if (tag := headers.get("ETag", "")) and tag.isascii():
        return {"If-None-Match": tag}
    modified, now = header_time(headers, "Last-Modified"), header_time(headers, "Date")
    # Within the second of a change, there may be another that would have the same date.
    if modified is not None and now is not None and modified < now:
        return {"If-Modified-Since": headers["Last-Modified"]}
    return {}


def _circle() -> RunError:
    return RunError("Its pages go round in a circle.", hint="Check 'paging'.")


def _too_many(pages: Sequence[_ReplyPage]) -> RunError:
    return RunError(f"It has over {len(pages):,} pages.", hint="Raise 'max_pages'.")
