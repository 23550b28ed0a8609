"""Every component, built in or installed, by the name that users write.

- No list names the built-in components. They are found in the text of `tools/` and `connectors/`,
  by the line `kind = "name"` in their classes.
- A plugin names each of its components in the entry point group `wakeline.components`.
- A component is imported when it is first used, and no other is imported with it.
- A broken plugin costs no other component. A built-in one keeps its name, and a name that two
  plugins take goes to neither.
"""

import inspect
import keyword
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal

from wakeline.core.errors import ConfigError, suggest
from wakeline.plugin.component import Component
from wakeline.plugin.inputs import GeneratedFeed, Recording, Source
from wakeline.plugin.output import Output
from wakeline.plugin.receiving import ReceivingFeed
from wakeline.plugin.tool import Tool

Section = Literal["feeds", "sources", "steps", "outputs"]
SECTIONS: tuple[Section, ...] = ("feeds", "sources", "steps", "outputs")
CONNECTOR_SECTIONS: tuple[Section, ...] = ("feeds", "sources", "outputs")
ENTRY_POINT_GROUP = "wakeline.components"

# The first that fits counts, since a recording is loaded as a source is.
_BASES: Mapping[type[Component], Section] = {
    ReceivingFeed: "feeds",
    GeneratedFeed: "feeds",
    Recording: "feeds",
    Source: "sources",
    Tool: "steps",
    Output: "outputs",
}
_PACKAGE = Path(__file__).parent.parent
_KIND = re.compile(r'\n    kind = "(\w+)"\n')
# A built-in connector's class is named for its section, as `KafkaFeed` is.
_CLASS = re.compile(r"\nclass (\w+?(Feed|Source|Output)?)\(")
_ENDINGS: Mapping[str, Section] = {"Feed": "feeds", "Source": "sources", "Output": "outputs"}
# A tool is also the function `wakeline.<kind>`, which must not hide these or a subpackage.
_OTHER_FUNCTIONS = ("run", "to_geopandas")

log = logging.getLogger(__name__)


def _scan() -> dict[Section, dict[str, str]]:
    """Importing all the modules, to look at their classes, would slow every start."""
    found: dict[Section, dict[str, str]] = {section: {} for section in SECTIONS}
    for folder in ("tools", "connectors"):
        for path in (_PACKAGE / folder).rglob("*.py"):
            text = path.read_text("utf-8")
            for kind in _KIND.finditer(text):
                name, ending = _CLASS.findall(text, 0, kind.start())[-1]
                module = ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts)
                if folder == "tools" or ending:
                    section = "steps" if folder == "tools" else _ENDINGS[ending]
                    found[section][kind[1]] = f"{module.removesuffix('.__init__')}:{name}"
    return {section: dict(sorted(places.items())) for section, places in found.items()}


# By section and kind, where each built-in class is.
CATALOG = _scan()


@dataclass(frozen=True)
class Plugin:
    """One entry point of an installed package."""

    package: str
    entry_point: str
    # Both None if it did not load.
    model: type[Component] | None = None
    section: Section | None = None
    # Why it cannot be used, if it cannot.
    cause: str | None = None

    @property
    def problem(self) -> str:
        where = f"'{self.entry_point}' of the package '{self.package}'"
        return f"The plugin {where} cannot be used: {self.cause}."


def selector(section: Section) -> str:
    """The key that names an item's component."""
    return "tool" if section == "steps" else "type"


def component(section: Section, kind: object) -> type[Component]:
    """Raises ConfigError if there is none, or if its plugin is broken."""
    if isinstance(kind, str) and (model := find(section, kind)):
        return model
    hint = suggest(str(kind), kinds(section))
    if section == "feeds" and kind in kinds("sources"):
        hint = "Move it under `sources`, or play a file as a feed with `type: replay`."
    elif section == "sources" and kind in kinds("feeds"):
        hint = "Move it under `feeds`, or load a file with `type: file`."
    raise ConfigError(f"'{kind}' is not a {_noun(section)}.", selector(section), hint=hint)


def find(section: Section, kind: str) -> type[Component] | None:
    """None if nothing has the name. Raises ConfigError if only broken plugins have it."""
    named = _plugins_named(kind) if kind in _entry_points() else []
    plugins = [each for each in named if each.section in (section, None)]
    broken = [each for each in plugins if each.cause]
    model = next((each.model for each in plugins if not each.cause), None)
    if place := CATALOG[section].get(kind):
        model = resolve_name(place)
    if broken and not model:
        problems = " ".join(each.problem for each in broken)
        raise ConfigError(problems, selector(section), hint="Mend or uninstall the package.")
    for each in broken:
        _warn_once(each)
    return model


def kinds(section: Section) -> list[str]:
    """The names that can be used, built-in ones first. It loads every plugin."""
    usable = (each.model for each in _plugins() if each.section == section and not each.cause)
    return [*CATALOG[section], *(model.kind for model in usable if model)]


def package_of(model: type[Component]) -> str | None:
    """The installed package that a plugin's component comes in."""
    named = _plugins_named(model.kind) if model.kind in _entry_points() else []
    return next((each.package for each in named if each.model is model), None)


def broken_plugins() -> list[Plugin]:
    """It loads every plugin."""
    return [each for each in _plugins() if each.cause]


def warn_of_broken_plugins() -> None:
    for each in broken_plugins():
        _warn_once(each)


@cache
def _entry_points() -> dict[str, list[EntryPoint]]:
    """By kind. After a dot, a name may tell `redis.feed` from `redis.output`."""
    found: dict[str, list[EntryPoint]] = {}
    for each in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda e: (e.name, e.value)):
        found.setdefault(each.name.partition(".")[0], []).append(each)
    return found


def _plugins() -> list[Plugin]:
    return [each for kind in _entry_points() for each in _plugins_named(kind)]


@cache
def _plugins_named(kind: str) -> list[Plugin]:
    loaded = [_load(each, kind) for each in _entry_points()[kind]]
    return [replace(each, cause=each.cause or _clash(each, kind, loaded)) for each in loaded]


def _load(entry_point: EntryPoint, kind: str) -> Plugin:
    package = entry_point.dist.name if entry_point.dist else "unknown"
    plugin = Plugin(package, f"{entry_point.name} = {entry_point.value}")
    try:
        model = entry_point.load()
        if cause := _flaw(model, kind):
            return replace(plugin, cause=cause)
        # A model is built at its first use, so a mistake in its types would show only then.
        model.model_json_schema()
    except (Exception, SystemExit) as error:
        words = str(error).strip().partition("\n")[0].removesuffix(".")
        return replace(plugin, cause=f"it failed to load ({type(error).__name__}: {words})")
    return replace(plugin, model=model, section=_section_of(model))


def _section_of(model: type[Component]) -> Section:
    return next(section for base, section in _BASES.items() if issubclass(model, base))


def _flaw(model: object, kind: str) -> str | None:
    """Why an object is not the component that its entry point promises."""
    if not (isinstance(model, type) and issubclass(model, tuple(_BASES))):
        return f"it is not a subclass of {', '.join(base.__name__ for base in _BASES)}"
    if inspect.isabstract(model):
        return f"it lacks {', '.join(sorted(vars(model)['__abstractmethods__']))}"
    if not kind.isidentifier() or keyword.iskeyword(kind) or not kind[0].islower():
        return f"'{kind}' is not a name such as `count_stops`"
    if getattr(model, "kind", None) != kind:
        return f'its class must say `kind = "{kind}"`, as the entry point\'s name does'
    return None


def _clash(plugin: Plugin, kind: str, namesakes: list[Plugin]) -> str | None:
    """Who else has the name of a plugin that loaded."""
    assert plugin.section
    if kind in CATALOG[plugin.section]:
        return f"'{kind}' is a built-in {_noun(plugin.section)}"
    if plugin.section == "steps" and (kind in _OTHER_FUNCTIONS or (_PACKAGE / kind).is_dir()):
        return f"`wakeline.{kind}` exists"
    for other in namesakes:
        if other.section == plugin.section and other.model is not plugin.model:
            return f"the package '{other.package}' also has a {_noun(plugin.section)} '{kind}'"
    return None


@cache
def _warn_once(plugin: Plugin) -> None:
    log.warning("%s", plugin.problem)


def _noun(section: Section) -> str:
    return "tool" if section == "steps" else f"type of {section.removesuffix('s')}"
