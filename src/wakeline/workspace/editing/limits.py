"""What an item that comes through the API may not do, though one on disk may.

Whoever holds the token runs the workspace. That does not give them the server's files, its
environment or its identity. So a component must be open to the API, variables are secrets in its
connection's settings, and local files lie under `data/`. Each connector declares the rest itself.
"""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any

from wakeline.analytic.config import presets
from wakeline.analytic.config.settings import names_in, texts_in
from wakeline.analytic.config.yaml_file import KeyPath
from wakeline.connectors.local_files import geodatabase_of, parts_of
from wakeline.core.errors import ConfigError, under
from wakeline.core.folders import DATA
from wakeline.core.location import Location
from wakeline.core.redaction import credential_fields, secrecy_at
from wakeline.formats.decoders.packing import side_files
from wakeline.plugin import registry
from wakeline.plugin.component import Component
from wakeline.plugin.connector import Connector, locations_in, on_disk_only
from wakeline.plugin.tool import Tool
from wakeline.workspace.secrets import PREFIX

_CRS_WITH_FILE = re.compile(
    r"(?:init|grids|file|model)\s*=\s*+(?!epsg:\d|esri:\d|@null(?!\S))|PARAMETERFILE|\\u|[/\\]\.\.|"
    r"""["'=]\s*(?:[/~]|\w:\\)""",
    re.IGNORECASE,
)
# A run's time is filled in before the variables are, and so could make one that is not written.
_SPELLS_VARIABLE = re.compile(r"\$\{\w*+\{(previous_)?run_time|\{(previous_)?run_time:[^{}$]*+\$")


def connector_of(section: object, settings: Any) -> type[Connector] | None:
    """Of settings as they are written. None for a step, and for a `type` that there is not."""
    model = model_of(section, settings)
    return model if model and issubclass(model, Connector) else None


def check_written(section: object, settings: Any) -> None:
    """Of settings as they are written, before any variable is read or any user's module loaded."""
    model = model_of(section, settings)
    if model and issubclass(model, Tool) and model.traits.runs_code:
        raise on_disk_only(f"The {model.kind} tool cannot come through the API.", "tool")
    if model and issubclass(model, Connector) and not model.open_to_api:
        noun = str(section).removesuffix("s")
        raise on_disk_only(f"The {model.kind} {noun} cannot come through the API.", "type")
    for key, text in texts_in(settings):
        if _SPELLS_VARIABLE.search(text):
            raise on_disk_only("Through the API, a run's time cannot spell a variable.", *key)
        for name in names_in(text):
            if not name.startswith(PREFIX):
                message = f"Through the API, a variable's name must start with {PREFIX}."
                error = on_disk_only(message, *key)
                error.hint += f" Here, set the secret {name} and write ${{{PREFIX}{name}}}."
                raise error
            if not _takes_variable(section, model, key, text):
                message = "Through the API, a variable may stand only in a connection's settings."
                raise ConfigError(message, *key, hint="Those are its address and its credentials.")


def check_cluster(address: object, saved: Iterable[object]) -> None:
    """A scheduler and its workers can run code on the server, so only its own files name one."""
    if address is not None and address not in saved:
        message = "Through the API, `cluster` may name only a scheduler that a saved analytic has."
        raise on_disk_only(message, "cluster")


def check_built(component: Component, root: Path) -> None:
    """Of a component as it would run, with its variables and its run's time filled in."""
    connector = component if isinstance(component, Connector) else None
    for key, location in connector.local_paths() if connector else locations_in(component):
        with under(*key):
            _check_local(location, root)
    if connector:
        connector.check_for_api()
    check_crs(component)


def check_crs(component: Component) -> None:
    if _CRS_WITH_FILE.search(getattr(component, "crs", None) or ""):
        message = "Through the API, a coordinate system cannot name a file."
        raise ConfigError(message, "crs", hint="Give its code, such as EPSG:25832.")


def lies_in_data(path: Path, root: Path) -> bool:
    """Wherever its links lead. It need not exist."""
    return Path(os.path.realpath(root / DATA)) in Path(os.path.realpath(path)).parents


def _check_local(location: Location, root: Path) -> None:
    text = location.text
    # Further on, where `..` leads would depend on what a wildcard or a run's time stands for.
    climbs = ".." in dropwhile(lambda part: part == "..", Path(text).parts)
    is_odd = climbs or text.startswith("~") or not text.isprintable() or location.scheme
    try:
        if not is_odd and all(lies_in_data(each, root) for each in _touched(location)):
            return
    except OSError as error:
        raise ConfigError(f"This path cannot be used: {error.strerror}.") from None
    raise ConfigError(
        f"Through the API, a local path must lie under the workspace's {DATA}/.",
        hint=f"Paths are relative to the item's file, as in '../{DATA}/zones.geojson'.",
    )


def _touched(location: Location) -> Iterator[Path]:
    """The path itself comes first, so that nothing elsewhere is ever searched."""
    yield location.path
    files: Iterator[Path] = iter([location.path])
    if location.is_glob:
        matches = glob.iglob(location.text, root_dir=location.folder, recursive=True)  # noqa: PTH207
        files = (location.folder / each for each in matches)
    for file in files:
        yield file
        if folder := geodatabase_of(file):
            yield from (folder, *parts_of(folder))
        elif file.parent.is_dir():
            yield from side_files(file, file.suffix.lower()).values()


def _takes_variable(
    section: object, model: type[Component] | None, key: KeyPath, text: str
) -> bool:
    if model is None:
        # It cannot be built, and that is the error to show.
        is_setting = key[:1] not in ((), ("type",), ("preset",))
        return section in registry.CONNECTOR_SECTIONS and is_setting
    if issubclass(model, Connector):
        return model.takes_variable(key, text)
    return secrecy_at(credential_fields(model), key) is not None


def model_of(section: object, settings: Any) -> type[Component] | None:
    for known in registry.CATALOG:
        if known == section and isinstance(settings, dict):
            with suppress(ConfigError):
                kind = settings.get(registry.selector(known))
                return registry.component(known, kind or presets.type_of(settings.get("preset")))
    return None
