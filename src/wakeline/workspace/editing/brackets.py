"""Writes a list or mapping anew in brackets, with the comments that were between its entries."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from wakeline.workspace.editing.yaml_tree import Node

_COMMENT = re.compile(r"(?<![^\s,\[{])#.*")


def bracketed(
    text: str, node: Node, spans: Mapping[Any, tuple[int, int]], entries: Sequence[tuple[Any, str]]
) -> str:
    """`spans` hold the old entries. Each new one is the name of its span, if any, and its text.

    The comment after an entry goes where that goes. Those on lines of their own always stay.
    """
    opening, closing = "{}" if node.entries else "[]"
    opening = f"&{node.anchor} {opening}" if node.anchor else opening
    starts = [*(start for start, _ in spans.values()), node.end]
    ends = [node.start, *(end for _, end in spans.values())]
    gaps = [text[end:start].partition("\n") for end, start in zip(ends, starts, strict=True)]
    first, *after = ("".join(f"  {c}" for c in _COMMENT.findall(line)) for line, _, _ in gaps)
    *above, last = (_COMMENT.findall(lines) for _, _, lines in gaps)
    if not any((first, *after, *above, last)):
        return f"{opening}{', '.join(each for _, each in entries)}{closing}"
    above_of, after_of = dict(zip(spans, above, strict=True)), dict(zip(spans, after, strict=True))
    lines = []
    for was, each in entries:
        lines += [*above_of.pop(was, ()), f"{each},{after_of.get(was, '')}"]
    lines += [*(comment for left in above_of.values() for comment in left), *last]
    before = text[text.rfind("\n", 0, node.start) + 1 : node.start]
    margin = " " * (len(before) - len(before.lstrip(" -")))
    return f"\n{margin}  ".join([opening + first, *lines, closing])
