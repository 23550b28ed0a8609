"""Reading a value out of a reply, and putting one into a request, such as a cursor or a token."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import quote, unquote_plus

from wakeline.connectors.web import WebRequest


def value_at(path: str, value: Any) -> Any:
    """What lies at a dotted path in JSON; None if nothing does."""
    while path and isinstance(value, dict):
        # A key may itself hold a dot, as `@odata.nextLink` does.
        key = max((key for key in value if f"{path}.".startswith(f"{key}.")), key=len, default="")
        value, path = value.get(key), path[len(key) + 1 :]
    return None if path else value


def likely_path(path: str, value: Any) -> str | None:
    """The path to a link or cursor, of which one that the JSON lacks is a misspelling.

    No letter may stand for another: a last page has `prev_token` where others have `next_token`.
    """
    found = dict(_members(value, path.count(".") + 1))
    if path in found:
        return None
    letters = _letters(path)
    for name, member in found.items():
        if member and type(member) in (str, int):
            theirs = _letters(name)
            if (letters - theirs).total() + (theirs - letters).total() <= 1:
                return name
    return None


def _members(value: Any, levels: int, above: str = "") -> Iterator[tuple[str, Any]]:
    for key, member in value.items() if levels and isinstance(value, dict) else ():
        yield above + key, member
        yield from _members(member, levels - 1, f"{above}{key}.")


def _letters(name: str) -> Counter[str]:
    return Counter(filter(str.isalnum, name.casefold()))


def with_value(request: WebRequest, name: str, value: Any, *, in_body: bool) -> WebRequest:
    """As a parameter of the address, or at a dotted path in the JSON body."""
    if in_body:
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


def complaint_in(body: bytes) -> str:
    """What a JSON reply says under `error`, as JSON-RPC has it beside a status of 200."""
    try:
        error = value_at("error", json.loads(body))
    except (ValueError, RecursionError):
        return ""
    return str(value_at("message", error) or error or "")
