"""Pages that are found by a cursor. A listing's end with none; a change feed's last one is kept."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager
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
_IF_EXPIRED = (
    "If the saved cursor has expired, run it once with 'resume: false' under 'paging', "
    "which starts again without it."
)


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
    # Only a change feed gives a cursor back. Two empty pages may be the middle of a listing.
    cursor, is_sure = kept.get("cursor"), kept.get("is_sure", False)
    pages, asked, room = list[Page](), [], int(feed.max_size)
    while True:
        asked.append(cursor)
        try:
            page = fetch(first if cursor is None else asking_for(paging, first, cursor), room)
        except StatusError as error:
            if kept and not pages and error.status in _REFUSALS:
                error.hint = _IF_EXPIRED
            raise
        pages.append(page)
        room -= len(page.body)
        with explained():
            if (lead := lead_of(paging, page)) is None:
                is_unanswered = len(pages) == 1 and not page.body.strip()
                cursor = cursor if is_sure or is_unanswered else None
                break
            is_repeat = page.count and len(pages) > 1 and page.body == pages[-2].body
            if is_repeat and kept:
                # A server may give the rows at a cursor again, with that cursor.
                pages.pop()
            elif is_repeat or (page.count and lead != cursor and lead in asked):
                raise RunError("Its pages go round in a circle.", hint="Check 'paging'.")
            is_sure, cursor = is_sure or lead == cursor, lead
            if lead in asked or not (page.count or len(pages) < 2 or pages[-2].count):
                break
            if kept and (len(pages) >= paging.max_pages or room < feed.max_size // 2):
                break  # The rest of a backlog comes with the next poll.
            if len(pages) >= paging.max_pages:
                raise RunError(f"It has over {len(pages):,} pages.", hint="Raise 'max_pages'.")
    now = {} if cursor is None else {"origin": origin, "cursor": cursor, "is_sure": is_sure}
    return pages, None if now == kept else {"paging": now}
