"""Where in a YAML text each value is written, so that one can be changed and the rest left."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from ruamel.yaml import YAML, events

from wakeline.analytic.defining.yaml_file import joined_pairs

MERGE = "<<"

# Text that means the same with no quotes, also within brackets.
_PLAIN = re.compile(r"(?:[^\W\d]|\.\.?/|\d[\d.]* [a-z])[\w ./*()+=<>'-]*(?<! )")
_NOT_TEXT = ("true", "false", "null")


@dataclass
class Node:
    start: int
    end: int
    # Of a scalar.
    text: str | None = None
    # Of a mapping: by name, its key and its value.
    entries: dict[str, tuple["Node", "Node"]] | None = None
    # Of a sequence.
    items: list["Node"] | None = None
    is_flow: bool = False
    anchor: str | None = None
    # Of an alias.
    target: "Node | None" = field(default=None, repr=False)

    def children(self) -> dict[str | int, "Node"]:
        """As they are read: through aliases and merges."""
        node = self.target or self
        own: dict[str | int, Node] = dict(enumerate(node.items or ()))
        own |= {name: value for name, (_, value) in (node.entries or {}).items()}
        if merged := own.pop(MERGE, None):
            for base in (merged.target or merged).items or [merged]:
                own |= {name: each for name, each in base.children().items() if name not in own}
        return {name: each.target or each for name, each in own.items()}


@lru_cache(maxsize=4)
def tree_of(text: str) -> Node | None:
    """Of a text that `YamlFile` has read, and so held to its limits."""
    stream = iter(YAML(typ="safe", pure=True).parse(text))
    first = next((each for each in stream if isinstance(each, events.NodeEvent)), None)
    return _node(first, stream, text, {}) if first else None


def spliced(text: str, changes: Iterable[tuple[int, int, str]]) -> str:
    """Each change is a start, an end, and what takes their place. They must not overlap."""
    parts, position = [], 0
    for start, end, new in sorted(changes):
        parts += [text[position:start], new]
        position = end
    return "".join([*parts, text[position:]])


def in_place_of(node: Node, value: object) -> tuple[int, int, str]:
    return node.start, node.end, f"{f'&{node.anchor} ' if node.anchor else ''}{flow(value)}"


def flow(value: object) -> str:
    """A value on one line."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{flow(key)}: {flow(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(flow, value))}]"
    if isinstance(value, str) and _PLAIN.fullmatch(value) and value.lower() not in _NOT_TEXT:
        return value
    quoted = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", _escaped, quoted)


def _escaped(found: re.Match[str]) -> str:
    return f"\\u{ord(found[0]):04x}"


def _node(
    event: events.NodeEvent, stream: Iterator[events.Event], text: str, anchors: dict[str, Node]
) -> Node:
    node = Node(event.start_mark.index, event.end_mark.index)
    if isinstance(event, events.AliasEvent):
        node.target = anchors[event.anchor]
        return node
    if event.anchor:
        node.anchor, anchors[event.anchor] = event.anchor, node
    if isinstance(event, events.ScalarEvent):
        node.text = joined_pairs(event.value)
        node.end = node.start + len(text[node.start : node.end].rstrip())
        return node
    assert isinstance(event, events.CollectionStartEvent)
    inner = []
    while isinstance(following := next(stream), events.NodeEvent):
        inner.append(_node(following, stream, text, anchors))
        if len(inner) > 1 and inner[-1].start == inner[-1].end and not event.flow_style:
            # A value that is left out is placed at whatever comes next.
            colon = re.match(r"[ \t]*:", text[inner[-2].end : inner[-2].end + 80])
            inner[-1].start = inner[-1].end = inner[-2].end + (colon.end() if colon else 0)
    node.is_flow = bool(event.flow_style)
    node.end = following.end_mark.index if node.is_flow else inner[-1].end
    if isinstance(event, events.SequenceStartEvent):
        node.items = inner
    else:
        pairs = zip(inner[::2], inner[1::2], strict=True)
        node.entries = {(key.target or key).text or "": (key, value) for key, value in pairs}
    return node
