"""Tells a radio tracker's uplink, which lists the gateways that heard it, from a list of fixes."""

import re
from collections.abc import Iterator
from typing import Any

_DEEPEST = 3
_DEVICE = re.compile(r"(end)?(dev|device)(ids?|eui|addr|name|info)?|eui|hardwareserial")
# What network servers call the list.
_GATEWAYS = {"rxmetadata", "rxinfo", "gateways", "hotspots", "gws", "lrr", "receptions"}


def is_uplink(document: Any) -> bool:
    """A gateway has a place and a time of its own, so its list would pass for the records."""
    if type(document) is not dict:
        return False
    members = list(_members(document, 0))
    has_gateways = any(name in _GATEWAYS and type(value) is list for name, value in members)
    return has_gateways and any(_DEVICE.fullmatch(name) for name, _ in members)


def _members(document: dict[str, Any], depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        yield key.lower().replace("_", ""), value
        if type(value) is dict and depth < _DEEPEST:
            yield from _members(value, depth + 1)
