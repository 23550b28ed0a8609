"""Takes secrets out of messages, which may quote any setting."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from wakeline.analytic.defining.yaml_file import MOST_BYTES, YamlFile
from wakeline.core.errors import ConfigError
from wakeline.core.folders import Kind, item_files
from wakeline.workspace.editing.credentials import MASK, credentials_in, masked_lines
from wakeline.workspace.keeping.runs import Run
from wakeline.workspace.status import ItemStatus
from wakeline.workspace.workspace import Workspace

Scrub = Callable[[str], str]

_MESSAGES = ("message", "hint", "cause", "warnings")
# Masking a shorter one would garble messages, and so give it away.
_SHORTEST = 4
_WORD = re.compile(r"\w+")


def scrubbing(secrets: Iterable[str]) -> Scrub:
    forms = {form for each in secrets for form in (each.strip(), unquote(each))}
    long = sorted((each for each in forms if len(each) >= _SHORTEST), key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, long)) or "(?!)")
    return lambda text: pattern.sub(MASK, text)


def literals_in(kind: Kind, file: YamlFile) -> list[str]:
    return [secret for each in credentials_in(kind, file) for secret in each.secrets]


def scrubber(workspace: Workspace, kind: Kind, name: str) -> Scrub:
    """For the credentials that are written in an item's file, which is read only if need be."""

    @cache
    def scrub() -> Scrub:
        with suppress(KeyError, OSError):
            path = item_files(workspace.root, kind)[name]
            return scrubbing(_saved_literals(kind, path, path.stat().st_mtime_ns))
        return str

    return lambda text: text and scrub()(text)


def scrubbed_status(workspace: Workspace, status: ItemStatus) -> ItemStatus:
    scrub = scrubber(workspace, status.kind, status.name)
    return ItemStatus.model_validate(_scrubbed(status.model_dump(), scrub))


def scrubbed_runs(workspace: Workspace, name: str, runs: list[Run]) -> list[Run]:
    scrub = scrubber(workspace, "analytics", name)
    return [Run.model_validate(_scrubbed(run.model_dump(), scrub)) for run in runs]


def _scrubbed(data: Any, scrub: Scrub, name: str = "") -> Any:
    if isinstance(data, dict):
        return {key: _scrubbed(value, scrub, key) for key, value in data.items()}
    if isinstance(data, list):
        return [_scrubbed(each, scrub, name) for each in data]
    return scrub(data) if isinstance(data, str) and name in _MESSAGES else data


@lru_cache(maxsize=256)
def _saved_literals(kind: Kind, path: Path, changed: int) -> list[str]:
    try:
        return literals_in(kind, YamlFile(path))
    except ConfigError:
        # The parser's complaint may quote a password that it took for a tag or an alias.
        with path.open(errors="replace") as file:
            text = file.read(MOST_BYTES)
        return list({*_WORD.findall(text)} - {*_WORD.findall(masked_lines(text))})
