"""Finding the records in a JSON value: along a path, by their ids, or across its columns."""

from typing import Any

from wakeline.core.errors import ConfigError, suggest
from wakeline.core.reading import InputOptions
from wakeline.formats.decoders.limits import MAX_NAME, TooLargeError
from wakeline.formats.decoders.roots import DEEPEST_ROOT, has_identity, has_position, with_owner
from wakeline.formats.decoders.tabulate import by_position

# The step of a path that stands for every member of an object.
EACH = "*"
# Two alike members may be one record's `pickup` and `dropoff`.
_FEWEST_NAMED_BY_WORDS = 3


def at(path: str, value: Any, options: InputOptions) -> Any:
    """Follow a dotted path. A list on the way gives all that its items lead to."""
    if not path or value is None:
        return value
    if type(value) is list and all(type(item) is dict for item in value):
        holders = [item for item in value if _first_key(path, item) is not None] or value
        return [record for item in holders for record in _listed(at(path, item, options))]
    step, _, rest = path.partition(".")
    if step == EACH and type(value) is dict:
        members = {key: inner for key, inner in value.items() if type(inner) in (dict, list)}
        return _with_ids({key: _listed(at(rest, each, options)) for key, each in members.items()})
    keys = value if type(value) is dict else {}
    if (key := _first_key(path, keys)) is None:
        raise ConfigError(f"The data has no '{step}'.", "root", hint=suggest(step, keys))
    found = at(path[len(key) + 1 :], value[key], options)
    # A feature's `id` is its own, never its collection's.
    return with_owner(found, value, options) if type(found) is list and key != "features" else found


def keyed_path(document: dict[str, Any], options: InputOptions, depth: int = 0) -> str | None:
    """The path to records that are keyed by their ids. Below the top, they need a position."""
    if is_keyed_by_id(document, options):
        is_placed = has_position(_listed(next(filter(None, document.values())))[0], options)
        return EACH if is_placed or not depth else None
    is_record = has_identity(document, options) or has_position(dict.fromkeys(document), options)
    if is_record or depth == DEEPEST_ROOT:
        return None
    paths = [
        f"{key}.{path}"
        for key, value in document.items()
        if type(value) is dict and (path := keyed_path(value, options, depth + 1))
    ]
    return paths[0] if len(paths) == 1 else None


def is_keyed_by_id(value: Any, options: InputOptions) -> bool:
    """Whether an object's members are records, or lists of them, rather than its fields."""
    if type(value) is not dict or not value or not set(map(type, value.values())) <= {dict, list}:
        return False
    firsts = [_listed(member)[0] for member in value.values() if member]
    if set(map(type, firsts)) != {dict} or has_position(dict.fromkeys(value), options):
        return False
    are_numbered = all(any(map(str.isdigit, key)) for key in value)
    are_alike = 2 * len(set(firsts[0]).intersection(*firsts)) >= len(firsts[0])
    if any(has_position(first, options) for first in firsts):
        return are_numbered or (are_alike and len(firsts) >= _FEWEST_NAMED_BY_WORDS)
    return are_numbered and are_alike and len(firsts) > 1


def from_columns(value: Any, options: InputOptions) -> list[dict[str, Any]] | None:
    """The records of an object that holds a column in each member, as pandas writes it."""
    if type(value) is not dict or len(value) < 2:
        return None
    columns = list(value.values())
    first = columns[0]
    if type(first) is dict and first and all(map(str.isdecimal, first)):
        if any(type(column) is not dict or list(column) != list(first) for column in columns):
            return None
        columns = [list(column.values()) for column in columns]
    elif not has_position(dict.fromkeys(value), options):
        return None
    if set(map(type, columns)) != {list} or len(set(map(len, columns))) > 1:
        return None
    return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _first_key(path: str, value: dict[str, Any]) -> str | None:
    """A key may itself hold a dot."""
    return max((key for key in value if f"{path}.".startswith(f"{key}.")), key=len, default=None)


def _listed(value: Any) -> list[Any]:
    if type(value) is list and (not value or type(value[0]) in (dict, list)):
        return value
    return [] if value is None else [value]


def _with_ids(members: dict[str, list[Any]]) -> list[Any]:
    if any(len(key) > MAX_NAME and len(records) > 1 for key, records in members.items()):
        raise TooLargeError(f"Several records share an id of over {MAX_NAME:,} characters.")
    keyed = [
        (key, by_position(record) if type(record) is list else record)
        for key, records in members.items()
        for record in records
    ]
    name = "key" if any(type(record) is dict and "id" in record for _, record in keyed) else "id"
    return [{name: key, **record} if type(record) is dict else record for key, record in keyed]
