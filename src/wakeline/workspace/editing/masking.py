"""Keeps credentials out of replies, and out of the files that the API writes."""

import re
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from wakeline.analytic.defining.variables import Variables
from wakeline.analytic.defining.yaml_file import KeyPath, YamlFile
from wakeline.core.errors import ConfigError
from wakeline.core.folders import Kind
from wakeline.workspace.editing.credentials import MASK, Credential, credentials_in
from wakeline.workspace.editing.limits import CONNECTION_KEYS, texts_in
from wakeline.workspace.editing.rewriting import is_same
from wakeline.workspace.editing.yaml_tree import in_place_of, spliced
from wakeline.workspace.secrets import PREFIX

_VERBATIM = re.compile(r"[!-&(-~]{1,1000}")
_MOST_IN_PLACE = 20


def masked(kind: Kind, file: YamlFile) -> YamlFile:
    return _with(file, [(c, [MASK] * len(c.spans)) for c in credentials_in(kind, file)])


def unmasked(kind: Kind, file: YamlFile, saved: YamlFile | None) -> tuple[YamlFile, set[KeyPath]]:
    """The file with the saved credentials in place of their masks, and the keys of those.

    One comes back only under its own key, in a connection that is just as it was.
    """
    masks = [each for each in credentials_in(kind, file) if MASK in " ".join(each.secrets)]
    if not masks:
        return file, set()
    originals = {each.key: each for each in credentials_in(kind, saved)} if saved else {}
    shown = masked(kind, saved).data if saved else {}
    for mask in masks:
        place = mask.key[:2] if kind == "analytics" else ()
        is_known = mask.key in originals and originals[mask.key].masked == mask.text
        is_known = is_known and len(originals[mask.key].spans) == len(mask.spans)
        if not is_known or not is_same(_connection(shown, place), _connection(file.data, place)):
            raise _refusal(file, mask.key)
    restored = _with(file, [(each, originals[each.key].secrets) for each in masks])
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
        name = next(n for n in _names(file.path.stem, key) if known.get(n, value) == value)
        values[name] = value
        return f"${{{name}}}"

    new = {id(each.node): each for each in credentials_in(kind, file) if each.key not in kept}
    changes = [(c, [variable(c.key, s) for s in c.secrets]) for c in new.values()]
    return _with(file, changes), values


def _names(item: str, key: KeyPath) -> Iterator[str]:
    parts = key[1:] if key[0] in ("feeds", "sources", "outputs") else key
    words = re.findall(r"[A-Z0-9]+", " ".join(map(str, (item, *parts))).upper())
    name = PREFIX + "_".join(words)[:150]
    yield name
    yield from (f"{name}_{number}" for number in count(2))


def _with(file: YamlFile, values: list[tuple[Credential, list[str]]]) -> YamlFile:
    changes = {each.node.start: _change(file.text, each, stand_ins) for each, stand_ins in values}
    return YamlFile(file.path, spliced(file.text, changes.values())) if changes else file


def _change(text: str, credential: Credential, stand_ins: list[str]) -> tuple[int, int, str]:
    """A block, or a text in single quotes, keeps its layout where YAML escapes nothing in it."""
    node, value = credential.node, credential.text
    written = text[node.start : node.end]
    is_verbatim = written.startswith(("|", ">", "'")) and all(
        _VERBATIM.fullmatch(each) for each in (*credential.secrets, *stand_ins)
    )
    places = []
    for start, end in credential.spans if is_verbatim and len(stand_ins) <= _MOST_IN_PLACE else ():
        pattern = re.compile(f"(?={re.escape(value[start:end])})")
        in_value, in_file = ([m.start() for m in pattern.finditer(t)] for t in (value, written))
        if len(in_value) == len(in_file):
            place = in_file[in_value.index(start)]
            places.append((place, place + end - start))
    if len(places) < len(stand_ins):
        return in_place_of(node, credential.replaced(stand_ins))
    changes = [(*place, each) for place, each in zip(places, stand_ins, strict=True)]
    return node.start, node.end, spliced(written, changes)


def _connection(data: Any, place: KeyPath) -> dict[str, Any]:
    for part in place:
        data = data.get(part) if isinstance(data, dict) else None
    settings = data if isinstance(data, dict) else {}
    return {key: value for key, value in settings.items() if key in (*CONNECTION_KEYS, "type")}


def _refusal(file: YamlFile, key: KeyPath) -> ConfigError:
    error = ConfigError(
        "A masked credential stays only where it was, and only while its connection is unchanged.",
        *key,
        hint="Enter the credential again.",
    )
    error.place = file.place_of(key)
    return error
