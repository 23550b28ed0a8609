"""A workspace's feeds and sources, each as its file last made sense."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from wakeline.analytic.defining.definition import Definition
from wakeline.analytic.defining.draft import Draft
from wakeline.analytic.defining.yaml_file import YamlFile
from wakeline.core.connector import Feed, Source
from wakeline.core.errors import ConfigError, WakelineError, under, unexpected
from wakeline.core.folders import Kind
from wakeline.core.receiving import ReceivingFeed
from wakeline.formats.rows import FeedReader
from wakeline.workspace.status import Problem


@dataclass(frozen=True)
class CheckedInput:
    file: YamlFile
    component: Feed | Source
    # Of an analytic that does nothing but name it. It explains errors and masks secrets.
    definition: Definition


def check_input(kind: Kind, file: YamlFile, environment: Mapping[str, str]) -> CheckedInput:
    """As an analytic that names it would see it. Raises ConfigError."""
    name = file.path.stem
    naming = json.dumps({"outputs": {"out": {"type": "stdout", "from": name}}}, ensure_ascii=False)
    definition = Definition(Draft(YamlFile(file.path, naming), {kind: {name: file}}, environment))
    component = definition.inputs[name]
    if isinstance(component, ReceivingFeed):
        with definition.explaining(), under(kind, name):
            FeedReader(component, frozenset())
    return CheckedInput(file, component, definition)


class InputItem:
    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self.checked: CheckedInput | None = None
        self.error: ConfigError | None = None
        # The file of its `sample`, while that may be what is wrong.
        self.awaited: Path | None = None

    def read(self, path: Path, environment: Mapping[str, str]) -> None:
        """An edit that is not valid changes nothing but the error."""
        self.awaited = None
        try:
            file = YamlFile(path)
            if isinstance(file.data, dict) and isinstance(sample := file.data.get("sample"), str):
                self.awaited = path.parent / sample
            self.checked = check_input(self._kind, file, environment)
            self.error = self.awaited = None
        except WakelineError as error:
            self.error = ConfigError(error.message, *error.key, hint=error.hint)
            self.error.place = error.place
        except Exception as error:
            self.error = ConfigError(unexpected(error))

    def fall_back_on(self, kept: Draft) -> None:
        with suppress(WakelineError):
            self.checked = check_input(self._kind, kept.file, kept.environment)

    @property
    def shelved(self) -> YamlFile | ConfigError:
        """What an analytic that names it gets."""
        found = self.checked.file if self.checked else self.error
        assert found is not None
        return found

    @property
    def problem(self) -> Problem | None:
        return Problem.of(self.error) if self.error else None
