"""An analytic's items, each checked on its own."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from wakeline.analytic.catalog import Section, component, selector
from wakeline.analytic.draft import Draft, Shelf
from wakeline.analytic.validation import validated
from wakeline.analytic.variables import UnsetVariableError, Variables
from wakeline.analytic.yaml_file import KeyPath, YamlFile
from wakeline.core.component import Component, Options
from wakeline.core.connector import Feed, Recording, Source
from wakeline.core.errors import ConfigError, WakelineError, under
from wakeline.core.folders import Kind
from wakeline.core.occasion import Occasion
from wakeline.core.output import Output
from wakeline.core.tool import Tool
from wakeline.core.units import wall_time

_NAME = re.compile(r"\w[\w .-]*")
# What takes the place of an item whose secrets are not set, and the settings that it keeps.
_STAND_INS = {"feeds": ("http", tuple(Feed.model_fields)), "outputs": ("stdout", ("from",))}


class _Sections(Options):
    summary: str | None = None
    start: Literal["latest", "earliest"] | None = None
    feeds: dict[str, Any] | None = None
    sources: dict[str, Any] | None = None
    steps: dict[str, Any] | None = None
    outputs: dict[str, Any] | None = None
    tests: dict[str, Any] | None = None


class Definition:
    def __init__(
        self,
        analytic: str | Path | Mapping[str, Any] | Draft,
        *,
        offline: bool = False,
        occasion: Occasion | None = None,
    ) -> None:
        """From a YAML file, or from the same as a mapping, whose paths are relative to here.

        If `offline`, nothing will connect or send, so feeds and outputs need no secrets.
        """
        self._offline = offline
        self.occasion = occasion or Occasion(wall_time())
        given = Draft.from_disk(Path(analytic)) if isinstance(analytic, str | Path) else analytic
        # Enough to make this again in another process.
        self.origin = given
        draft = given if isinstance(given, Draft) else None
        self.variables = Variables(draft.environment if draft else os.environ)
        self._file = draft.file if draft else None
        self.path = self._file.path if self._file else None
        self.folder = self.path.parent if self.path else Path()
        self.name = self.path.stem if self.path else "analytic"
        # The files of the workspace's feeds and sources that it names.
        self.borrowed: dict[tuple[Kind, str], YamlFile] = {}
        data = self._file.data if self._file else given

        with self.explaining():
            if not isinstance(data, Mapping):
                raise ConfigError("An analytic is a mapping of feeds, sources, steps and outputs.")
            sections = validated(_Sections, data, self.folder)
            self.summary, self.start = sections.summary, sections.start
            self.feeds: dict[str, Feed | Recording] = self._items("feeds", sections.feeds)
            self.sources: dict[str, Source] = self._items("sources", sections.sources)
            self.steps: dict[str, Tool] = self._items("steps", sections.steps)
            self.outputs: dict[str, Output] = self._items("outputs", sections.outputs)
            self.tests = sections.tests or {}
            self._borrow(draft.shelf if draft else {})

    @property
    def is_live(self) -> bool:
        return bool(self.feeds)

    @property
    def inputs(self) -> dict[str, Feed | Source]:
        return {**self.feeds, **self.sources}

    def key_of(self, name: str) -> tuple[str, str]:
        """Where an input or step is written."""
        section = "feeds" if name in self.feeds else "sources" if name in self.sources else "steps"
        return section, name

    def place_of(self, key: KeyPath) -> str:
        for where, file in self.borrowed.items():
            if key[:2] == where:
                return file.place_of(key[2:])
        return self._file.place_of(key) if self._file else ""

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Give errors from inside their file and line, and take secrets out of them."""
        try:
            yield
        except WakelineError as error:
            error.place = error.place or self.place_of(error.key)
            error.message, error.hint = (
                self.variables.mask_error(text, error.key) for text in (error.message, error.hint)
            )
            error.args = (error.message,)
            raise

    def _borrow(self, shelf: Shelf) -> None:
        """Take in the workspace's feeds and sources that steps and outputs name."""
        named = [name for tool in self.steps.values() for name in tool.from_]
        named += [output.from_ for output in self.outputs.values() if output.from_]
        named += [each.name for tool in self.steps.values() for each in tool.references]
        for name in named:
            kinds = [kind for kind, files in shelf.items() if name in files]
            if not kinds or name in self.inputs or name in self.steps:
                continue
            if len(kinds) > 1:
                message = f"The workspace has both a feed and a source called '{name}'."
                raise ConfigError(message, hint="Rename one of them.")
            if isinstance(file := shelf[kinds[0]][name], ConfigError):
                raise file
            section: Section = "feeds" if kinds[0] == "feeds" else "sources"
            self.borrowed[kinds[0], name] = file
            with under(section, name):
                getattr(self, section)[name] = self._item(section, file.data, file.path.parent)

    def _items(self, section: Section, items: Mapping[str, Any] | None) -> dict[str, Any]:
        checked = {}
        for name, settings in (items or {}).items():
            with under(section, name):
                if not _NAME.fullmatch(name):
                    raise ConfigError("A name has only letters, digits, spaces and `_`, `-`, `.`.")
                checked[name] = self._item(section, settings, self.folder)
        return checked

    def _item(self, section: Section, settings: object, folder: Path) -> Component:
        if isinstance(settings, Component):
            return settings
        key = selector(section)
        if not isinstance(settings, Mapping):
            raise ConfigError(f"This must be a mapping, such as `{{{key}: ...}}`.")
        if settings.get(key) is None:
            other = "type" if key == "tool" else "tool"
            hint = f"Write `{key}` in place of `{other}`." if other in settings else ""
            raise ConfigError(f"The setting '{key}' is missing.", hint=hint)
        try:
            filled = self.variables.fill(dict(settings))
        except UnsetVariableError:
            if not self._offline or section not in _STAND_INS:
                raise
            kind, kept = _STAND_INS[section]
            filled = self.variables.fill(
                {n: settings[n] for n in kept if n in settings} | {key: kind}
            )
        return validated(component(section, filled.pop(key)), filled, folder)
