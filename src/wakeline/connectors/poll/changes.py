"""Pages that are found by a cursor. A listing's end with none; a change feed's last one is kept.

Either may end with an empty page that has no cursor. Such a feed is read both ways, from its start
and from the cursor that got that page, until it shows which it is.
"""

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import JsonValue

from wakeline.connectors.poll.page import Page
from wakeline.connectors.poll.paging import asking_for, lead_of
from wakeline.connectors.web import Request, StatusError
from wakeline.core.errors import RunError

if TYPE_CHECKING:
    from wakeline.connectors.poll.feed import PollFeed

_REFUSALS = (400, 404, 410, 422)
_PASSING = (408, 429, 502, 503, 504)
_IF_EXPIRED = (
    "If the saved cursor has expired, run it once with 'resume: false' under 'paging', "
    "which starts again without it."
)


@dataclass
class _Pass:
    """Pages in a row, and the cursor to go on from."""

    cursor: Any = None
    # Whether it is known to be a change feed. Two empty pages may be the middle of a listing.
    is_sure: bool = False
    # Whether it ended as both kinds may.
    is_in_doubt: bool = False
    pages: list[Page] = field(default_factory=list)
    asked: list[Any] = field(default_factory=list)

    @property
    def count(self) -> int:
        return sum(page.count for page in self.pages)


def follow(
    feed: "PollFeed",
    first: Request,
    saved: Any,
    fetch: Callable[[Request, int], Page],
    explained: Callable[[], AbstractContextManager[None]],
) -> tuple[list[Page], JsonValue]:
    """One poll's pages, and what to save with their rows: None if that is unchanged."""
    paging = feed.paging
    assert paging is not None
    # Not the host or the query, where a move or a new key would cost the feed its place.
    origin = hashlib.sha256(repr((urlsplit(first.url).path, paging.path)).encode()).hexdigest()
    kept = saved.get("paging") if isinstance(saved, dict) else None
    kept = kept if kept and kept["origin"] == origin else {}

    def pass_from(cursor: Any, is_sure: bool) -> _Pass:
        return _read(feed, first, _Pass(cursor, is_sure), fetch, explained)

    is_sure = bool(paging.resume or kept.get("is_sure"))
    if kept.get("is_in_doubt") and not is_sure:
        done = _both_ways(kept["cursor"], lambda cursor: pass_from(cursor, False))
    else:
        done = pass_from(kept.get("cursor"), is_sure)
    now = {"origin": origin, "cursor": done.cursor, "is_sure": done.is_sure}
    now |= {"is_in_doubt": True} if done.is_in_doubt else {}
    now = {} if done.cursor is None else now
    return done.pages, None if now == kept else {"paging": now}


def _both_ways(cursor: Any, pass_from: Callable[[Any], _Pass]) -> _Pass:
    """The start comes first, so a row that arrives between the two is not passed over."""
    whole = pass_from(None)
    is_listing = whole.cursor is None and whole.count
    if is_listing or cursor in whole.asked:
        return whole
    try:
        rest = pass_from(cursor)
    except StatusError as error:
        if error.status in _PASSING:
            raise
        # A listing's cursors may be good for one reading only, and must not keep it down.
        is_refused = error.status in _REFUSALS
        return whole if is_refused else _Pass(cursor, is_in_doubt=True, pages=whole.pages)
    if not rest.count and whole.cursor is not None:
        return whole
    # A listing has no more rows after a cursor than it has in all.
    is_sure = rest.count > whole.count > 0
    last = whole.cursor if rest.cursor is None else rest.cursor
    return _Pass(last, is_sure, not is_sure, [*rest.pages, *whole.pages])


def _read(
    feed: "PollFeed",
    first: Request,
    at: _Pass,
    fetch: Callable[[Request, int], Page],
    explained: Callable[[], AbstractContextManager[None]],
) -> _Pass:
    paging = feed.paging
    assert paging is not None
    pages, asked, room = at.pages, at.asked, int(feed.max_size)
    is_resumed = at.cursor is not None
    while True:
        asked.append(cursor := at.cursor)
        try:
            page = fetch(first if cursor is None else asking_for(paging, first, cursor), room)
        except StatusError as error:
            if is_resumed and not pages and error.status in _REFUSALS:
                error.hint = _IF_EXPIRED
            raise
        pages.append(page)
        room -= len(page.body)
        with explained():
            if (lead := lead_of(paging, page)) is None:
                at.cursor = cursor if at.is_sure or not page.count else None
                at.is_in_doubt = not (at.is_sure or page.count)
                return at
            is_repeat = page.count and len(pages) > 1 and page.body == pages[-2].body
            if is_repeat and is_resumed:
                # A server may give the rows at a cursor again, with that cursor.
                pages.pop()
            elif is_repeat or (page.count and lead != cursor and lead in asked):
                raise RunError("Its pages go round in a circle.", hint="Check 'paging'.")
            # Only a change feed gives a cursor back.
            at.is_sure, at.cursor = at.is_sure or lead == cursor, lead
            if lead in asked or not (page.count or len(pages) < 2 or pages[-2].count):
                return at
            if is_resumed and (len(pages) >= paging.max_pages or room < feed.max_size // 2):
                return at  # The rest of a backlog comes with the next poll.
            if len(pages) >= paging.max_pages:
                raise RunError(f"It has over {len(pages):,} pages.", hint="Raise 'max_pages'.")
