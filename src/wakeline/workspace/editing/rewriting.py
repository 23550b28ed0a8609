"""Writes settings into a YAML text. What they leave as it was stays so, to the character."""

import json
import re
from contextlib import suppress
from typing import Any

from wakeline.analytic.defining.yaml_file import MOST_BYTES, KeyPath, YamlFile
from wakeline.core.errors import ConfigError
from wakeline.workspace.editing.brackets import bracketed
from wakeline.workspace.editing.yaml_tree import MERGE, Node, flow, in_place_of, spliced, tree_of

_INDENT = 2
# A second pass mends the aliases of what the first has changed.
_PASSES = 3


def rewritten(file: YamlFile, settings: dict[str, Any]) -> YamlFile:
    if len(compact := json.dumps(settings, ensure_ascii=False, separators=(",", ":"))) > MOST_BYTES:
        # Refused as any text of that size is, before the slow work of laying it out.
        return YamlFile(file.path, compact)
    # An edit that removes an anchor works once its aliases are written out.
    for has_aliases in (True, False):
        with suppress(ConfigError):
            current = file if has_aliases else _without_aliases(file)
            for _ in range(_PASSES):
                if is_same(current.data, settings):
                    return current
                text = _Rewriter(current.text).whole(current.data, settings)
                current = YamlFile(file.path, text)
    # Layouts that cannot be followed keep their comments, at the top.
    comments = re.findall(r"^[ \t]*(#.*\n)", file.text, re.MULTILINE)
    return YamlFile(file.path, "".join(comments) + _block(settings, 0))


def is_same(old: Any, new: Any, key: KeyPath = ()) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        has_same_keys = list(old) == list(new) if _order_counts(key) else old.keys() == new.keys()
        return has_same_keys and all(is_same(old[name], new[name], (*key, name)) for name in old)
    if isinstance(old, list) and isinstance(new, list):
        pairs = enumerate(zip(old, new, strict=False))
        return len(old) == len(new) and all(is_same(a, b, (*key, n)) for n, (a, b) in pairs)
    return bool(old == new) and isinstance(old, bool) == isinstance(new, bool)


def _without_aliases(file: YamlFile) -> YamlFile:
    values: dict[int, Any] = {}
    changes = []

    def visit(node: Node, value: Any) -> None:
        values[id(node)] = value
        if node.target:
            changes.append(in_place_of(node, values.get(id(node.target))))
        for number, item in enumerate(node.items or ()):
            visit(item, value[number] if value else None)
        for name, (_, each) in (node.entries or {}).items():
            visit(each, value.get(name) if value else None)

    if root := tree_of(file.text):
        visit(root, file.data)
    return YamlFile(file.path, spliced(file.text, changes))


def _order_counts(key: KeyPath) -> bool:
    """`from` defaults to what is above, and a calculated field may use the one before it."""
    is_calculation = key[:1] == ("steps",) and key[2:] == ("fields",)
    return is_calculation or key in (("feeds",), ("sources",), ("steps",))


class _Rewriter:
    def __init__(self, text: str) -> None:
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._text = text.replace("\r\n", "\n").removesuffix("\n") + "\n" if text else ""

    def whole(self, old: Any, new: dict[str, Any]) -> str:
        root = tree_of(self._text)
        if root is None:
            text = self._text + _block(new, 0)
        elif root.entries and not root.is_flow:
            text = spliced(self._text, [self._mapping(root, old, new, (), 0)])
        else:
            text = spliced(self._text, [self._inline(root, old, new, ())])
        return text.replace("\n", self._newline)

    def _mapping(
        self, node: Node, old: dict[str, Any], new: dict[str, Any], key: KeyPath, top: int
    ) -> tuple[int, int, str]:
        """A block mapping whose lines start at `top`. Each entry has the comments above it."""
        assert node.entries
        first = next(iter(node.entries.values()))[0]
        indent = first.start - self._line_start(first.start)
        # Those above a file's first entry are about the file.
        start = position = top if key else self._line_start(first.start)
        written = {}
        for name, (key_node, value) in node.entries.items():
            line, end = self._line_start(key_node.start), self._line_end(value.end)
            written[name] = self._text[position:line]
            if name in new:
                change = self._value(key_node, value, old[name], new[name], (*key, name), indent)
                written[name] += self._text[line : change[0]] + change[2]
                written[name] += self._text[change[1] : end]
            elif name == MERGE and old.keys() <= new.keys():
                written[name] += self._text[line:end]
            elif not written[name].strip():
                del written[name]
            position = end
        written |= {name: _block({name: new[name]}, indent) for name in _added(node, old, new)}
        return start, position, "".join(written[name] for name in _ordered(written, new, key))

    def _value(
        self, key_node: Node, node: Node, old: Any, new: Any, key: KeyPath, indent: int
    ) -> tuple[int, int, str]:
        """The change to the value of an entry in a block mapping."""
        if is_same(old, new, key):
            return node.end, node.end, ""
        below, end = self._line_end(key_node.end), self._line_end(node.end)
        is_block = bool(node.entries or node.items) and not node.is_flow
        if is_block and new and node.entries and isinstance(new, dict):
            return self._mapping(node, old, new, key, below)
        if is_block and new and node.items and isinstance(new, list):
            return below, end, self._sequence(node.items, old, new, below)
        if is_block or (not old and new and isinstance(new, dict)) or node.start == node.end:
            line = self._line_start(key_node.start)
            head, _, rest = _block({key[-1]: new}, indent).partition("\n")
            comments = "".join(re.findall(r"[ \t]+#[^\n\"']*$", self._text[line:end], re.MULTILINE))
            return line, end, f"{head}{comments}\n{rest}"
        return self._inline(node, old, new, key)

    def _sequence(self, items: list[Node], old: list[Any], new: list[Any], top: int) -> str:
        """A block sequence. Items that stay keep their lines, and one that changes its own."""
        ends = [self._line_end(item.end) for item in items]
        spans = dict(enumerate(zip([top, *ends], ends, strict=False)))
        dash = re.search(r"^ *-", self._text[top:], re.MULTILINE)
        lines = []
        for value, was in zip(new, _origins(old, new), strict=True):
            if was is None:
                lines.append(f"{dash[0] if dash else '-'} {flow(value)}\n")
            else:
                start, end, text = self._inline(items[was], old[was], value, ())
                first, last = spans[was]
                lines.append(self._text[first:start] + text + self._text[end:last])
        return "".join(lines)

    def _inline(self, node: Node, old: Any, new: Any, key: KeyPath) -> tuple[int, int, str]:
        """The change to a value that is not laid out anew in lines."""
        if is_same(old, new, key):
            return node.start, node.end, self._text[node.start : node.end]
        # By the name or number of each entry: where it starts, and its value.
        parts: dict[Any, tuple[int, Node]]
        # The entries to be: the one of those that each was, if any, and its own name or number.
        wanted: list[tuple[Any, Any]]
        if node.items and isinstance(new, list):
            parts = {number: (each.start, each) for number, each in enumerate(node.items)}
            wanted = [(was, number) for number, was in enumerate(_origins(old, new))]
        elif node.entries and isinstance(new, dict):
            parts = {name: (each.start, value) for name, (each, value) in node.entries.items()}
            names = dict.fromkeys([*(name for name in parts if name in new), *new])
            wanted = [(n if n in parts else None, n) for n in _ordered(names, new, key)]
        else:
            return in_place_of(node, new)

        def change(was: Any, name: Any) -> tuple[int, int, str]:
            return self._inline(parts[was][1], old[was], new[name], (*key, name))

        def entry(was: Any, name: Any) -> str:
            if was is None or not node.is_flow or parts[was][1].start == parts[was][1].end:
                return flow({name: new[name]} if node.entries else [new[name]])[1:-1]
            start, _, text = change(was, name)
            return self._text[parts[was][0] : start] + text

        is_whole = all(each.start < each.end for _, each in parts.values())
        if is_whole and [was for was, _ in wanted] == list(parts):
            changes = [change(*each) for each in wanted]
            shifted = [(start - node.start, end - node.start, each) for start, end, each in changes]
            return node.start, node.end, spliced(self._text[node.start : node.end], shifted)
        spans = {name: (start, each.end) for name, (start, each) in parts.items()}
        entries = [(was, entry(was, name)) for was, name in wanted]
        return node.start, node.end, bracketed(self._text, node, spans, entries)

    def _line_start(self, position: int) -> int:
        return self._text.rfind("\n", 0, position) + 1

    def _line_end(self, position: int) -> int:
        return self._text.index("\n", position) + 1


def _origins(old: list[Any], new: list[Any]) -> list[int | None]:
    """For each new item, the old one that is equal, or else that had its place and is gone."""
    unused: dict[str, list[int]] = {}
    for number, value in enumerate(old):
        unused.setdefault(flow(value), []).append(number)
    kept = [same.pop(0) if (same := unused.get(flow(value))) else None for value in new]
    free = set(range(len(old))) - set(kept)
    return [number if was is None and number in free else was for number, was in enumerate(kept)]


def _added(node: Node, old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """The keys that neither the mapping nor a merge that stays has as they should be."""
    merged = old if old.keys() <= new.keys() else {}
    lacking = [name for name in new if name not in (node.entries or ())]
    return [name for name in lacking if name not in merged or not is_same(old[name], new[name])]


def _ordered(names: Any, new: dict[str, Any], key: KeyPath) -> list[str]:
    """In the file's order, unless the order has a meaning."""
    if not _order_counts(key):
        return list(names)
    wanted = (name for name in new if name in names)
    return [next(wanted) if name in new else name for name in names]


def _block(mapping: dict[Any, Any], indent: int) -> str:
    lines, margin = [], " " * indent
    for name, value in mapping.items():
        head = f"{margin}{flow(name)}:"
        if isinstance(value, dict) and value:
            lines.append(f"{head}\n{_block(value, indent + _INDENT)}")
        elif isinstance(value, list) and any(isinstance(each, dict | list) for each in value):
            lines += [f"{head}\n", *(f"{margin}{' ' * _INDENT}- {flow(each)}\n" for each in value)]
        else:
            lines.append(f"{head} {flow(value)}\n")
    return "".join(lines)
