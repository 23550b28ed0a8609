"""The credentials that are written out in an item's file. `core/redaction.py` says which they are.

- A reply shows a mask in place of each, also where the item is invalid.
- A mask that is sent back restores its credential only under the same key and to the same server.
- One that comes through the API is saved as a variable, and never in the item's file.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from wakeline.analytic.config import presets
from wakeline.analytic.config.settings import Variables, names_in, texts_in
from wakeline.analytic.config.yaml_edit import YamlNode, in_place_of, is_same, spliced, tree_of
from wakeline.analytic.config.yaml_file import MOST_BYTES, KeyPath, YamlFile
from wakeline.core.errors import ConfigError
from wakeline.core.folders import Kind, item_files
from wakeline.core.options import field_settings
from wakeline.core.redaction import (
    FILE_MASK,
    CredentialFields,
    Redactor,
    Secrecy,
    TextRange,
    credential_fields,
    is_secret_setting,
    masked_lines,
    secrecy_at,
    secrets_in_setting,
)
from wakeline.core.run_context import PLACEHOLDER
from wakeline.plugin import registry
from wakeline.plugin.component import Component
from wakeline.plugin.connector import Connector
from wakeline.plugin.inputs import InputOptions
from wakeline.workspace.secrets import PREFIX

# These hold the user's own names and rows, and connect to nothing. Only what is declared counts.
_SECTIONS_OF_DATA = ("tests", "schedule", "summary")
_SETTINGS_OF_DATA = ("fields", "rows", "sample", "rename", "summary", "query", "where", "paging")
# Where a run's time may stand.
_DATED = (("url",), ("to",))
_VERBATIM = re.compile(r"[!-&(-~]{1,1000}")
_MOST_IN_PLACE = 20
_WORD = re.compile(r"\w+")


# Finding them


@dataclass(frozen=True)
class Credential:
    """A setting of which all or part is secret."""

    key: KeyPath
    node: YamlNode
    ranges: list[TextRange]

    @property
    def text(self) -> str:
        return self.node.text or ""

    @property
    def secrets(self) -> list[str]:
        return [self.text[start:end] for start, end in self.ranges]

    @property
    def masked(self) -> str:
        return self.replaced([FILE_MASK] * len(self.ranges))

    def replaced(self, replacements: list[str]) -> str:
        text, pairs = self.text, zip(self.ranges, replacements, strict=True)
        return spliced(text, ((a, b, new) for (a, b), new in pairs))


def credentials_in(kind: Kind, file: YamlFile) -> list[Credential]:
    """One that is used again through an alias is there for each use."""
    if (root := tree_of(file.text)) is None:
        return []
    if kind != "analytics":
        return list(_in_component(kind, (), root))
    return [
        credential
        for section, items in root.children().items()
        if section not in _SECTIONS_OF_DATA
        for name, component in items.children().items()
        for credential in _in_component(section, (section, name), component)
    ]


def literals_in(kind: Kind, file: YamlFile) -> list[str]:
    return [secret for each in credentials_in(kind, file) for secret in each.secrets]


def _in_component(section: object, place: KeyPath, component: YamlNode) -> Iterator[Credential]:
    declared, names_fields = _declared(section, component)
    of_data = {*_SETTINGS_OF_DATA, *names_fields}
    settings = dict(_scalars(component, (), {path[0] for path in declared}))
    for key, node in settings.items():
        text, secrecy = node.text or "", secrecy_at(declared, key)
        if not secrecy and (section == "steps" or (key and key[0] in of_data)):
            continue
        # A setting that has slipped out of its component is known by its own name.
        own_key, has_password = key or place[-1:], (*key[:-1], "password") in settings
        # What is filled in later cannot move into a variable, so only its parts can.
        is_filled_in = names_in(text) or (own_key[:1] in _DATED and PLACEHOLDER.search(text))
        if not is_filled_in and is_secret_setting(own_key, text, secrecy, has_password):
            ranges = [(0, len(text))]
        else:
            ranges = secrets_in_setting(own_key, text, secrecy)
        if literal := [(a, b) for a, b in ranges if text[a:b].strip() and not names_in(text[a:b])]:
            yield Credential((*place, *key), node, literal)


def _declared(section: object, component: YamlNode) -> tuple[CredentialFields, set[str]]:
    """Its credentials, and the settings that name fields, though they may be called `key`."""
    named = component.children().get("tool" if section == "steps" else "type")
    preset = component.children().get("preset")
    try:
        model = _model(section, named and named.text, preset and preset.text)
    except ConfigError:
        # A broken plugin cannot say which of its own settings are secret, so all are.
        own = component.children().keys() - {"type", "tool", "from", *InputOptions.model_fields}
        return {(str(name),): Secrecy.WHOLE for name in own}, set()
    return (credential_fields(model), field_settings(model)) if model else ({}, set())


def _model(section: object, kind: object, preset: object) -> type[Component] | None:
    """Also of a connector that stands in the wrong section, or in one that is misspelt."""
    sections: tuple[registry.Section, ...]
    sections = ("steps",) if section == "steps" else registry.CONNECTOR_SECTIONS
    kind = presets.type_of(preset) if kind in (None, "", "null", "~") else kind
    for known in sorted(sections, key=lambda each: each != section):
        if isinstance(kind, str) and (model := registry.find(known, kind)):
            return model
    return None


def _scalars(
    node: YamlNode, key: KeyPath, declared: set[str]
) -> Iterator[tuple[KeyPath, YamlNode]]:
    if node.text and node.text not in ("null", "~"):
        yield key, node
    for name, child in node.children().items():
        if key or name not in _SETTINGS_OF_DATA or name in declared:
            yield from _scalars(child, (*key, name), declared)


# Taking them out of the file, and putting them back


def masked(kind: Kind, file: YamlFile) -> YamlFile:
    """The file as the API may show it."""
    return _replaced(file, [(c, [FILE_MASK] * len(c.ranges)) for c in credentials_in(kind, file)])


def unmasked(kind: Kind, file: YamlFile, saved: YamlFile | None) -> tuple[YamlFile, set[KeyPath]]:
    """The file with the saved credentials in place of their masks, and the keys of those.

    One comes back only under its own key, in a connection that is just as it was.
    """
    masks = [each for each in credentials_in(kind, file) if FILE_MASK in " ".join(each.secrets)]
    if not masks:
        return file, set()
    originals = {each.key: each for each in credentials_in(kind, saved)} if saved else {}
    shown = masked(kind, saved).data if saved else {}
    for mask in masks:
        is_known = mask.key in originals and originals[mask.key].masked == mask.text
        is_known = is_known and len(originals[mask.key].ranges) == len(mask.ranges)
        before, after = (_connection(kind, each, mask.key) for each in (shown, file.data))
        if not is_known or not is_same(before, after):
            raise _refusal(file, mask.key)
    restored = _replaced(file, [(each, originals[each.key].secrets) for each in masks])
    # An alias must not carry one to any other key.
    wanted = dict(texts_in(file.data)) | {each.key: originals[each.key].text for each in masks}
    for key, text in texts_in(restored.data):
        if wanted.get(key) != text:
            raise _refusal(file, key)
    return restored, {each.key for each in masks}


def with_variables(
    kind: Kind, file: YamlFile, kept: set[KeyPath], taken: Mapping[str, str]
) -> tuple[YamlFile, dict[str, str]]:
    """The file with a variable for each credential but those `kept`, and the variables' values."""
    values: dict[str, str] = {}

    def variable(key: KeyPath, secret: str) -> str:
        value, known = Variables({}).fill(secret), {**taken, **values}
        # Never one that holds something else, which another item or the running version may use.
        name = next(n for n in _variable_names(file.path.stem, key) if known.get(n, value) == value)
        values[name] = value
        return f"${{{name}}}"

    new = {id(each.node): each for each in credentials_in(kind, file) if each.key not in kept}
    changes = [(c, [variable(c.key, s) for s in c.secrets]) for c in new.values()]
    return _replaced(file, changes), values


def _variable_names(item: str, key: KeyPath) -> Iterator[str]:
    parts = key[1:] if key[0] in ("feeds", "sources", "outputs") else key
    words = re.findall(r"[A-Z0-9]+", " ".join(map(str, (item, *parts))).upper())
    name = PREFIX + "_".join(words)[:150]
    yield name
    yield from (f"{name}_{number}" for number in count(2))


def _replaced(file: YamlFile, values: list[tuple[Credential, list[str]]]) -> YamlFile:
    changes = {
        each.node.start: _splice(file.text, each, replacements) for each, replacements in values
    }
    return YamlFile(file.path, spliced(file.text, changes.values())) if changes else file


def _splice(text: str, credential: Credential, replacements: list[str]) -> tuple[int, int, str]:
    """A block, or a text in single quotes, keeps its layout where YAML escapes nothing in it."""
    node, value = credential.node, credential.text
    written = text[node.start : node.end]
    is_verbatim = written.startswith(("|", ">", "'")) and all(
        _VERBATIM.fullmatch(each) for each in (*credential.secrets, *replacements)
    )
    places = []
    for start, end in (
        credential.ranges if is_verbatim and len(replacements) <= _MOST_IN_PLACE else ()
    ):
        pattern = re.compile(f"(?={re.escape(value[start:end])})")
        in_value, in_file = ([m.start() for m in pattern.finditer(t)] for t in (value, written))
        if len(in_value) == len(in_file):
            place = in_file[in_value.index(start)]
            places.append((place, place + end - start))
    if len(places) < len(replacements):
        return in_place_of(node, credential.replaced(replacements))
    changes = [(*place, each) for place, each in zip(places, replacements, strict=True)]
    return node.start, node.end, spliced(written, changes)


def _connection(kind: Kind, data: Any, key: KeyPath) -> dict[str, Any]:
    """The settings that say where the credential at a key goes. All, where no connector says."""
    section, place = (key[0], key[:2]) if kind == "analytics" else (kind, ())
    for part in place:
        data = data.get(part) if isinstance(data, dict) else None
    settings = data if isinstance(data, dict) else {}
    with suppress(ConfigError):
        model = _model(section, settings.get("type"), settings.get("preset"))
        if model and issubclass(model, Connector):
            names = {"type", "preset", *model.connection_settings()}
            return {name: value for name, value in settings.items() if name in names}
    return settings


def _refusal(file: YamlFile, key: KeyPath) -> ConfigError:
    error = ConfigError(
        "A masked credential stays only where it was, and only while its connection is unchanged.",
        *key,
        hint="Enter the credential again.",
    )
    error.place = file.place_of(key)
    return error


# Taking them out of messages


def saved_redactor(root: Path, kind: Kind, name: str) -> Callable[[str], str]:
    """Takes the credentials in an item's file out of messages. It is read only if need be."""

    @cache
    def redactor() -> Redactor:
        found = Redactor(mask=FILE_MASK)
        with suppress(KeyError, OSError):
            path = item_files(root, kind)[name]
            found.add_guesses(_saved_literals(kind, path, path.stat().st_mtime_ns))
        return found

    return lambda text: text and redactor().redact(text)


@lru_cache(maxsize=256)
def _saved_literals(kind: Kind, path: Path, changed: int) -> list[str]:
    try:
        return literals_in(kind, YamlFile(path))
    except ConfigError:
        # The parser's complaint may quote a password that it took for a tag or an alias.
        with path.open(errors="replace") as file:
            text = file.read(MOST_BYTES)
        return list({*_WORD.findall(text)} - {*_WORD.findall(masked_lines(text))})
