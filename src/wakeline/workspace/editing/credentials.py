"""Finds the credentials that are written out in an item.

It goes by names and not by the components' types, so that it also works on an invalid item.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from wakeline.analytic.defining.variables import names_in
from wakeline.analytic.defining.yaml_file import KeyPath, YamlFile
from wakeline.connectors.secret_parts import (
    SECRET_PARAMETER,
    SECRET_WORD,
    Span,
    secrets_in_address,
    secrets_in_message,
)
from wakeline.core.folders import Kind
from wakeline.core.occasion import PLACEHOLDER
from wakeline.workspace.editing.yaml_tree import Node, tree_of

MASK = "********"

_SECRET_KEY = re.compile(rf"(?!.*_url$).*(?:{SECRET_WORD})", re.IGNORECASE)
_HARMLESS_HEADER = re.compile(r"accept(-\w+)?|content-type|user-agent|cache-control", re.IGNORECASE)
# These hold the user's own names and rows, and connect to nothing.
_SECTIONS_OF_DATA = ("steps", "tests", "schedule", "summary")
_SETTINGS_OF_DATA = ("fields", "rows", "sample", "rename", "summary", "query", "where", "paging")
_MESSAGES = ("body", "send")
_TELLING_LINE = re.compile(
    rf"(?:{SECRET_WORD}|auth|headers|url|path|\bto\b|body|send)[\w\"' -]{{0,40}}[:=]|://",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Credential:
    """A setting of which all or part is secret."""

    key: KeyPath
    node: Node
    spans: list[Span]

    @property
    def text(self) -> str:
        return self.node.text or ""

    @property
    def secrets(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]

    @property
    def masked(self) -> str:
        return self.replaced([MASK] * len(self.spans))

    def replaced(self, stand_ins: list[str]) -> str:
        text = self.text
        for (start, end), stand_in in reversed(list(zip(self.spans, stand_ins, strict=True))):
            text = text[:start] + stand_in + text[end:]
        return text


def credentials_in(kind: Kind, file: YamlFile) -> list[Credential]:
    """One that is used again through an alias is there for each use."""
    if (root := tree_of(file.text)) is None:
        return []
    components: dict[KeyPath, Node] = {(): root}
    if kind == "analytics":
        sections = {n: each for n, each in root.children().items() if n not in _SECTIONS_OF_DATA}
        components = {(s, n): c for s, each in sections.items() for n, c in each.children().items()}
    found = []
    for place, component in components.items():
        settings = component.children()
        type_name = settings["type"].text if "type" in settings else None
        scalars = dict(_scalars(component, ()))
        for key, node in scalars.items():
            has_password = (*key[:-1], "password") in scalars
            # A setting that has slipped out of its component is known by its own name.
            spans = _spans(key or place[-1:], node.text or "", type_name, has_password=has_password)
            if spans := [each for each in spans if _is_literal(node, each)]:
                found.append(Credential((*place, *key), node, spans))
    return found


def masked_lines(text: str) -> str:
    """For a text that is not YAML: masks all after any word that may lead to a credential."""
    lines, depth = [], None
    for line in text.split("\n"):
        indent = len(line) - len(line.lstrip())
        is_below = depth is not None and (indent > depth or line.lstrip()[:1] in ("", "-"))
        if is_below:
            line = line[:indent] + MASK if line.strip() else line
        elif found := _TELLING_LINE.search(line):
            rest, depth = line[found.end() :], indent
            line = f"{line[: found.end()]} {MASK}" if rest.strip() else line
        else:
            depth = None
        lines.append(line)
    return "\n".join(lines)


def _scalars(node: Node, key: KeyPath) -> Iterator[tuple[KeyPath, Node]]:
    if node.text and node.text not in ("null", "~"):
        yield key, node
    for name, child in node.children().items():
        if key or name not in _SETTINGS_OF_DATA:
            yield from _scalars(child, (*key, name))


def _is_literal(node: Node, span: Span) -> bool:
    text = (node.text or "")[slice(*span)]
    return bool(text.strip()) and not names_in(text)


def _spans(key: KeyPath, text: str, type_name: str | None, *, has_password: bool) -> list[Span]:
    names = [part for part in key if isinstance(part, str)] or [""]
    setting, name = names[0], names[-1]
    if setting == "headers":
        is_secret = not _HARMLESS_HEADER.fullmatch(name)
    elif setting in _MESSAGES and type_name not in ("webhook", "notify"):
        is_secret = len(key) == 1 or any(map(SECRET_PARAMETER.match, names[1:]))
    elif setting == "body":
        return secrets_in_message(text)
    elif setting == "subject":
        return []
    elif name == "username":
        # Some brokers and APIs take a token as the user.
        is_secret = not has_password
    elif names == ["tls", "key"]:
        is_secret = "PRIVATE KEY" in text
    elif setting == "to" or (setting == "url" and type_name == "webhook"):
        # Any part of these addresses may be the secret.
        is_secret = not PLACEHOLDER.search(text)
    else:
        is_secret = bool(_SECRET_KEY.match(name))
    if is_secret and not names_in(text):
        return [(0, len(text))]
    if setting in _MESSAGES and (spans := secrets_in_message(text)):
        return spans
    return secrets_in_address(text) if "://" in text or name == "url" else []
