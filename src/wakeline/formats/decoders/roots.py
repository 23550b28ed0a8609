"""Tells an envelope with records inside from a record that happens to hold a list."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from wakeline.core.errors import ConfigError, RunError
from wakeline.core.reading import NONE, InputOptions
from wakeline.formats.decoders.payload import Payload

# The `root` that says: the document itself is the record.
WHOLE = "."
# How far down records are looked for.
DEEPEST_ROOT = 8

_MOST_IDS = 20
_LONGEST_ID = 1_000
_POSITION = re.compile(
    r"(?:^|_)(?:lat|latitude|lon|long|lng|longitude|x|y|geometry|coordinates|wkt)$", re.IGNORECASE
)
_IDENTITY = re.compile(r"(?!request)(?:(?:\w*_)?id|mmsi|imei|(?-i:\w*[a-z]I[dD]))", re.IGNORECASE)
_TIME = re.compile(r"time|date|^ts?$", re.IGNORECASE)
_COMPLAINTS = {"error", "errors", "message", "detail", "exception", "fault"}
_REPLY_WORDS = _COMPLAINTS | {
    *("code", "status", "statuscode", "success", "ok", "reason", "title", "type", "path"),
    *("details", "description", "errordescription", "errorcode", "documentationurl"),
    *("timestamp", "requestid", "hostid", "resource", "data", "instance"),
}


def choose_root(
    outside: Any, lists: Mapping[str, list[Any]], payload: Payload, options: InputOptions
) -> str:
    """The path to the records, given a document's lists and all that lies outside them."""
    filled = [path for path, records in lists.items() if records]
    keyed = [path for path in filled if has_position(lists[path][0], options)]
    if has_position(outside, options):
        likely = [WHOLE] if has_identity(outside, options) else [WHOLE, *keyed]
    elif keyed or not has_identity(outside, options):
        likely = keyed or filled or list(lists)[:1] or [WHOLE]
    else:
        likely = [WHOLE]
    if len(likely) > 1:
        choices = ", ".join(f"'{path}'" for path in likely[:10])
        meaning = f" ('{WHOLE}' is the whole document as one record)" if WHOLE in likely else ""
        message = f"{payload} has records in more than one place."
        raise ConfigError(message, "root", hint=f"Set `root` to one of {choices}{meaning}.")
    inner = positions_within(lists[likely[0]][0], options) if likely[0] in filled else None
    return f"{likely[0]}.{inner}" if inner else likely[0]


def positions_within(record: Any, options: InputOptions) -> str | None:
    """The one list of timed positions in a record that has no position: a vehicle's history."""
    if type(record) is not dict or options.geometry == NONE or has_position(record, options):
        return None
    lists = [
        name
        for name, items in record.items()
        if type(items) is list
        and items
        and has_position(items[0], options)
        and any(map(_TIME.search, _names(items[0])))
    ]
    return lists[0] if len(lists) == 1 else None


def with_owner(records: list[Any], owner: dict[str, Any], options: InputOptions) -> list[Any]:
    """Records with the ids and key fields that are written once, on the object around them."""
    if not records or type(records[0]) is not dict:
        return records
    # Around records that have ids of their own, a bare `id` is that of the reply.
    others = ("id",) if has_identity(records[0], options) else ()
    shared = owners_keys(owner, options, others)
    if not shared:
        return records
    return [shared | record if type(record) is dict else record for record in records]


def owners_keys(
    owner: dict[str, Any], options: InputOptions, left_out: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Its key fields and first ids. Each is copied to every record, so they are few and short."""
    keys = (*options.track, *options.time)
    plain = {
        name: value
        for name, value in owner.items()
        if type(value) in (str, int, float) and len(str(value)) <= _LONGEST_ID
    }
    ids = [name for name in plain if _IDENTITY.fullmatch(name) and name.lower() not in left_out]
    del ids[_MOST_IDS:]
    return {name: plain[name] for name in plain if name in ids or options.name_of(name) in keys}


def refuse_error_reply(document: Any, payload: Payload, options: InputOptions) -> None:
    """A server's complaint must not pass for one row, or for none."""
    if type(document) is not dict or not 0 < len(document) <= len(_REPLY_WORDS):
        return
    words = {key.lower().replace("_", ""): value for key, value in document.items()}
    complaint = next((words[word] for word in sorted(_COMPLAINTS) if words.get(word)), None)
    if not complaint or not words.keys() <= _REPLY_WORDS or words.get("data") is not None:
        return
    if not has_position(document, options) and not has_identity(document, options):
        raise RunError(f"{payload} is an error reply, not data: {str(complaint)[:300]}")


def has_identity(record: dict[str, Any], options: InputOptions) -> bool:
    return any(name in options.track or _IDENTITY.fullmatch(name) for name in record)


def has_position(record: Any, options: InputOptions) -> bool:
    names = set(_names(record))
    named = {options.x, options.y, options.geometry} - {None, "none"}
    named |= {name for name, field in options.fields.items() if field.rename in named}
    return bool(names & named) or (not named and any(map(_POSITION.search, names)))


def _names(value: Any, prefix: str = "", depth: int = 0) -> Iterator[str]:
    """The names that flattening would give, and those of the objects on the way."""
    if type(value) is list and not prefix:
        yield from (f"column_{number}" for number in range(1, len(value) + 1))
    elif type(value) is dict and depth < DEEPEST_ROOT:
        for key, inner in value.items():
            yield prefix + key
            yield from _names(inner, f"{prefix}{key}_", depth + 1)
