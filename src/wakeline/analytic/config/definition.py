"""An analytic's items, each checked on its own. Nothing here reads data or connects."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

from wakeline.analytic.config import presets
from wakeline.analytic.config.schedule import checked_schedule, first_missed
from wakeline.analytic.config.settings import UnsetVariableError, Variables, validated
from wakeline.analytic.config.yaml_file import KeyPath, YamlFile
from wakeline.analytic.schedule import span_before
from wakeline.core.clock import wall_time
from wakeline.core.errors import CURRENT_KEY, ConfigError, WakelineError, suggest, under
from wakeline.core.folders import Kind, item_files, root_of
from wakeline.core.options import Options
from wakeline.core.run_context import PLACEHOLDER, RunContext, Span
from wakeline.core.units import Duration, quantity
from wakeline.plugin.alerting import AlertingOutput
from wakeline.plugin.component import Component
from wakeline.plugin.inputs import Feed, GrowingSource, Recording, Source
from wakeline.plugin.output import Output
from wakeline.plugin.registry import Section, component, selector
from wakeline.plugin.tool import Tool

# By kind and name. A file that cannot be read matters only to those who name it.
SharedInputs = Mapping[Kind, Mapping[str, YamlFile | ConfigError]]

_NAME = re.compile(r"\w[\w .-]*")
_SCHEDULER = re.compile(r"(?!https?:)(\w+://)?([\w.-]+|\[[\da-fA-F:.]+\]):(?P<port>\d{1,5})(/\S*)?")
# What takes the place of an item whose secrets are not set, and the settings that it keeps.
_OFFLINE_ITEMS = {
    "feeds": ("http", tuple(Feed.model_fields)),
    "outputs": ("stdout", ("from", "corrections")),
}
# The settings of sources and outputs in which a run's time may stand.
_ADDRESSES = ("path", "url")


@dataclass(frozen=True)
class Draft:
    """All that an analytic is made from, as it was at one moment.

    It can be pickled, so that another process runs just what was checked.
    """

    file: YamlFile
    # The workspace's feeds and sources.
    shared_inputs: SharedInputs = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)

    @classmethod
    def from_disk(cls, path: Path) -> Self:
        file = YamlFile(path)
        if path.parent.resolve().name != "analytics":
            return cls(file)
        root = root_of(path.parent)
        kinds: tuple[Kind, ...] = ("feeds", "sources")
        return cls(
            file, {k: {n: read_yaml(p) for n, p in item_files(root, k).items()} for k in kinds}
        )


def read_yaml(path: Path) -> YamlFile | ConfigError:
    try:
        return YamlFile(path)
    except ConfigError as error:
        return error


class _Sections(Options):
    summary: str | None = None
    start: Literal["latest", "last_known", "earliest"] | None = None
    correct_late: Duration = quantity("24 h")
    schedule: Any = None
    cluster: str | None = None
    aliases: dict[str, str] | None = None
    feeds: dict[str, Any] | None = None
    sources: dict[str, Any] | None = None
    steps: dict[str, Any] | None = None
    outputs: dict[str, Any] | None = None
    tests: dict[str, Any] | None = None


class Definition:
    """An analytic's feeds, sources, steps and outputs as components, with variables filled in."""

    def __init__(
        self,
        analytic: str | Path | Mapping[str, Any] | Draft,
        *,
        offline: bool = False,
        run_context: RunContext | None = None,
    ) -> None:
        """From a YAML file, or from the same as a mapping, whose paths are relative to here.

        If `offline`, nothing will connect or send, so feeds and outputs need no secrets.
        """
        self._offline = offline
        self.run_context = run_context or RunContext(wall_time())
        given = Draft.from_disk(Path(analytic)) if isinstance(analytic, str | Path) else analytic
        # Enough to make this again in another process.
        self.origin = given
        draft = given if isinstance(given, Draft) else None
        self.variables = Variables(draft.environment if draft else os.environ)
        # Takes its variables' values and its credentials out of a text.
        self.redact = self.variables.redactor.redact
        self._file = draft.file if draft else None
        self.path = self._file.path if self._file else None
        self.folder = self.path.parent if self.path else Path()
        self.name = self.path.stem if self.path else "analytic"
        # The files of the workspace's feeds and sources that it names, by its own name for each.
        self.borrowed: dict[tuple[Kind, str], YamlFile] = {}
        # The settings in which a run's time stands.
        self._dated: list[KeyPath] = []
        data = self._file.data if self._file else given

        with self.explaining():
            if not isinstance(data, Mapping):
                raise ConfigError("An analytic is a mapping of feeds, sources, steps and outputs.")
            sections = validated(_Sections, data, self.folder)
            self.summary, self.start = sections.summary, sections.start
            self.correct_late = sections.correct_late
            self.schedule = checked_schedule(sections.schedule, is_live=bool(sections.feeds))
            self.time_zone = self.schedule.time_zone if self.schedule else "UTC"
            self.feeds: dict[str, Feed | Recording] = self._items("feeds", sections.feeds)
            self.sources: dict[str, Source] = self._items("sources", sections.sources)
            self.steps: dict[str, Tool] = self._items("steps", sections.steps)
            # With `${NAME}` still in place of each variable.
            self.written_steps = sections.steps or {}
            self.outputs: dict[str, Output] = self._items("outputs", sections.outputs)
            self.tests = sections.tests or {}
            self.aliases = sections.aliases or {}
            self._borrow(draft.shared_inputs if draft else {})
            self._check_times()
            with under("cluster"):
                self.cluster: str | None = self.variables.fill(sections.cluster)
                if self.cluster is not None:
                    self.check_cluster(self.cluster, "Leave out `cluster`.")
            if self.growing:
                self._make_incremental(sections.outputs or {})
        written = [data, *(file.data for file in self.borrowed.values())]
        # Whether a later run will need to know that this one succeeded.
        self.looks_back = bool(self.schedule) or "previous_run_time" in repr(written).lower()

    @property
    def is_live(self) -> bool:
        return bool(self.feeds)

    @property
    def inputs(self) -> dict[str, Feed | Source]:
        return {**self.feeds, **self.sources}

    @property
    def uses(self) -> dict[tuple[Kind, str], YamlFile]:
        """`borrowed`, by the workspace's names."""
        return {(kind, self.shared_name(n)): file for (kind, n), file in self.borrowed.items()}

    def shared_name(self, name: str) -> str:
        """What the workspace calls an input that this has borrowed. Any other name stays."""
        is_borrowed = any(name == each for _, each in self.borrowed)
        return self.aliases.get(name, name) if is_borrowed else name

    @property
    def growing(self) -> dict[str, GrowingSource]:
        """The sources with `new_rows_only`."""
        sources = self.sources.items()
        return {n: s for n, s in sources if isinstance(s, GrowingSource) and s.new_rows_only}

    @cached_property
    def catches_up_from(self) -> int | None:
        """The first missed run whose `period` this one covers too. Where outputs only hold the
        latest result, none: a week's report must not turn into a fortnight's."""
        adds_up = any(
            each.adds_up for each in self.outputs.values() if not self.is_for_alarms(each)
        )
        return first_missed(self.schedule, self.run_context) if adds_up else None

    @cached_property
    def spans(self) -> dict[str, Span]:
        """By source with a `period`, the key times of the rows that count."""
        last = self.run_context.run_time
        first = self.catches_up_from or last
        return {
            name: Span(
                span_before(first, source.period, self.time_zone).start,
                span_before(last, source.period, self.time_zone).end,
            )
            for name, source in self.sources.items()
            if source.period
        }

    def tool(self, settings: Mapping[str, Any]) -> Tool:
        """A step as an earlier version of the file had it."""
        tool = self._item("steps", settings, self.folder)
        assert isinstance(tool, Tool)
        return tool

    def check_cluster(self, address: str, remedy: str) -> None:
        if not ((found := _SCHEDULER.fullmatch(address)) and 0 < int(found["port"]) < 2**16):
            hint = "Write it as tcp://HOST:8786."
            raise ConfigError(f"'{address}' is not a scheduler's address.", hint=hint)
        if self.growing:
            message = "With `new_rows_only`, the state of tracks stays on this machine."
            raise ConfigError(message, hint=remedy)

    def is_for_alarms(self, output: Output) -> bool:
        return output.from_ == "alarms" and "alarms" not in {*self.inputs, *self.steps}

    def in_workspace(self, name: str) -> str:
        """What the workspace calls a feed or source."""
        is_shared = any(name == each for _, each in self.borrowed)
        return self.shared_name(name) if is_shared else f"{self.name}/{name}"

    def key_of(self, name: str) -> tuple[str, str]:
        """Where an input or step is written."""
        section = "feeds" if name in self.feeds else "sources" if name in self.sources else "steps"
        return section, name

    def is_dated(self, key: KeyPath) -> bool:
        """Whether a run's time stands in the source or output that a key belongs to."""
        return any(each[:2] == key[:2] for each in self._dated)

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
                self.variables.redactor.redact_error(text, error.key)
                for text in (error.message, error.hint)
            )
            error.args = (error.message,)
            raise

    def _check_times(self) -> None:
        """Periods, run times and `new_rows_only` have no meaning in a live analytic."""
        periods = {n: (*self.key_of(n), "period") for n, s in self.inputs.items() if _period(s)}
        if both := periods.keys() & self.growing.keys():
            message = "`new_rows_only` reads each stored row once, whatever its own time."
            raise ConfigError(message, *periods[min(both)], hint="Leave out one of the two.")
        if not self.is_live:
            return
        checked_schedule(self.schedule, is_live=True)
        if keys := [*periods.values(), *(("sources", n, "new_rows_only") for n in self.growing)]:
            raise ConfigError("This works only in a batch analytic, which has no feed.", *keys[0])
        if self._dated:
            key = self._dated[0]
            hint = "For a file a day, use `roll: 1 d`." if key[::2] == ("outputs", "path") else ""
            raise ConfigError("Only a batch analytic has a run time.", *key, hint=hint)

    def _make_incremental(self, written: Mapping[str, Any]) -> None:
        self.run_context = replace(self.run_context, carries_state=True)
        for name, output in self.outputs.items():
            is_dated = self.is_dated(("outputs", name))
            as_of: Any = partial(self._item, "outputs", written[name], self.folder)
            self.outputs[name] = output.across_runs(as_of if is_dated else None, self.run_context)

    def _borrow(self, shared_inputs: SharedInputs) -> None:
        """Take in the workspace's feeds and sources that steps and outputs name."""
        named = [name for tool in self.steps.values() for name in tool.from_]
        named += [output.from_ for output in self.outputs.values() if output.from_]
        named += [each.name for tool in self.steps.values() for each in tool.references]
        for name in named:
            shared = self.aliases.get(name, name)
            kinds = [kind for kind, files in shared_inputs.items() if shared in files]
            if name in self.inputs or name in self.steps or not (kinds or name in self.aliases):
                continue
            if not kinds:
                message = f"The workspace has no feed or source called '{shared}'."
                known = [each for files in shared_inputs.values() for each in files]
                raise ConfigError(message, "aliases", name, hint=suggest(shared, known))
            # A feed keeps one place for each analytic.
            if (kinds[0], shared) in self.uses:
                alias = next(each for each, meant in self.aliases.items() if meant == shared)
                message = f"This analytic has two names for '{shared}'."
                raise ConfigError(message, "aliases", alias, hint=f"Write '{alias}' everywhere.")
            if len(kinds) > 1:
                message = f"The workspace has both a feed and a source called '{shared}'."
                raise ConfigError(message, hint="Rename one of them.")
            if isinstance(file := shared_inputs[kinds[0]][shared], ConfigError):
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

    def _item(
        self,
        section: Section,
        settings: object,
        folder: Path,
        run_context: RunContext | None = None,
    ) -> Component:
        if isinstance(settings, Component):
            return settings
        key = selector(section)
        if not isinstance(settings, Mapping):
            raise ConfigError(f"This must be a mapping, such as `{{{key}: ...}}`.")
        has_preset = "preset" in settings
        if has_preset and section != "feeds":
            raise ConfigError("Only a feed can have a preset.", "preset")
        if settings.get(key) is None and not has_preset:
            other = "type" if key == "tool" else "tool"
            hint = f"Write `{key}` in place of `{other}`." if other in settings else ""
            raise ConfigError(f"The setting '{key}' is missing.", hint=hint)
        if section == "feeds" and presets.is_meant(settings.get(key)):
            hint = f"Write `preset: {settings[key]}` in place of `{key}`."
            raise ConfigError(f"'{settings[key]}' is a preset, not a type of feed.", key, hint=hint)
        try:
            dates = self._dates(settings, run_context) if section in ("sources", "outputs") else {}
            filled = presets.expanded(self.variables.fill({**settings, **dates}))
        except UnsetVariableError:
            if not self._offline or section not in _OFFLINE_ITEMS:
                raise
            kind, kept = _OFFLINE_ITEMS[section]
            if section == "outputs" and _makes_alerts(settings[key]):
                kind = settings[key]
            settings = presets.expanded(settings)
            filled = self.variables.fill(
                {n: settings[n] for n in kept if n in settings} | {key: kind}
            )
        item = validated(component(section, filled.pop(key)), filled, folder)
        self.variables.redactor.add_credentials(item)
        return item

    def _dates(self, settings: Mapping[str, Any], run_context: RunContext | None) -> dict[str, str]:
        """The settings in which a run's time stands, as they are for this run or another."""
        dates = {}
        for key in _ADDRESSES:
            if isinstance(text := settings.get(key), str) and PLACEHOLDER.search(text):
                with under(key):
                    is_url = key == "url" or bool(re.match("https?:", self.variables.fill(text)))
                    dates[key] = (run_context or self.run_context).fill(
                        text, self.time_zone, is_url=is_url
                    )
                    if run_context is None:
                        self._dated.append(CURRENT_KEY.get()[-3:])
        return dates


def _makes_alerts(kind: str) -> bool:
    """Such an output needs no address, and no other takes its rows in the same way."""
    return "${" not in str(kind) and issubclass(component("outputs", kind), AlertingOutput)


def _period(item: Feed | Source) -> int | None:
    return item.period if isinstance(item, Source) else None
