"""From one page of a reply to the request for the next."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote, unquote_plus, urljoin

from wakeline.connectors.poll.options import Paging
from wakeline.connectors.poll.page import Page
from wakeline.connectors.web import Request
from wakeline.core.errors import RunError


def first_request(paging: Paging, request: Request) -> Request:
    if paging.is_numbered:
        return asking_for(paging, request, _first_number(paging))
    return request


def next_request(paging: Paging, first: Request, pages: Sequence[Page]) -> Request | None:
    """None after the last page."""
    last = pages[-1]
    if paging.is_numbered:
        if last.count < (paging.size or 1):
            return None
        passed = len(pages) if paging.by == "page" else sum(page.count for page in pages)
        return asking_for(paging, first, _first_number(paging) + passed)
    if (lead := lead_of(paging, last)) is None:
        return None
    if paging.by == "cursor":
        return asking_for(paging, first, lead)
    try:
        return replace(first, url=urljoin(str(last.reply.url), lead), home=first.url)
    except (TypeError, ValueError):
        raise RunError("Its link to the next page is not an address.") from None


def lead_of(paging: Paging, page: Page) -> Any:
    """A page's link or cursor; None if it has none."""
    lead = _at(paging.path, page) if paging.path else page.reply.links.get("next", {}).get("url")
    return None if lead is False or lead == "" else lead


def _first_number(paging: Paging) -> int:
    return int(paging.by == "page") if paging.first is None else paging.first


def _at(path: str, page: Page) -> Any:
    try:
        value = json.loads(page.body.strip() or b"null")
    except ValueError:
        raise RunError(f"It is not one JSON document, in which to find '{path}'.") from None
    while path and isinstance(value, dict):
        # A key may itself hold a dot, as `@odata.nextLink` does.
        key = max((key for key in value if f"{path}.".startswith(f"{key}.")), key=len, default="")
        value, path = value.get(key), path[len(key) + 1 :]
    return None if path else value


def asking_for(paging: Paging, request: Request, value: Any) -> Request:
    name = paging.parameter or paging.by
    if paging.in_body:
        body = holder = json.loads(request.body or b"")
        *parents, key = name.split(".")
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[key] = value
        return replace(request, body=json.dumps(body).encode())
    # The other parameters stay as they were written, since they may be signed.
    address, _, query = request.url.partition("#")[0].partition("?")
    kept = [each for each in query.split("&") if each and unquote_plus(each.split("=")[0]) != name]
    added = f"{quote(name, safe='$[]')}={quote(str(value), safe='')}"
    return replace(request, url=f"{address}?{'&'.join([*kept, added])}")
