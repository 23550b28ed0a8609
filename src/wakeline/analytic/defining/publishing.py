"""Which layers an analytic's file makes public, and how far their rows must lag."""

from graphlib import CycleError
from pathlib import Path
from typing import Any

from wakeline.analytic.catalog import component
from wakeline.analytic.defining.validation import validated
from wakeline.analytic.defining.variables import Variables
from wakeline.analytic.defining.yaml_file import YamlFile
from wakeline.connectors.layer import LayerOutput
from wakeline.core.errors import ConfigError, under
from wakeline.core.folders import Kind, item_files, root_of
from wakeline.tools.delay import Delay, Lag, lags_below

_INPUTS: tuple[Kind, ...] = ("feeds", "sources")
_PUBLISHING = ("name", "from", "public")


def layer_outputs(file: YamlFile) -> dict[str, dict[str, Any]]:
    """By name, as they are written."""
    return {n: each for n, each in _section(file, "outputs").items() if each.get("type") == "layer"}


def asked_of(layer: str, file: YamlFile, variables: Variables) -> set[Lag | None]:
    """For each way by which rows reach a layer, their lag; None if it is not to be public.

    It reads only what bears on that, so that a mistake elsewhere takes no public map down.
    Raises ConfigError if it cannot tell.
    """
    outputs = []
    for name, written in layer_outputs(file).items():
        if str(variables.fill(written.get("name"))) == layer:
            settings = {key: each for key, each in written.items() if key in _PUBLISHING}
            with under("outputs", name):
                outputs.append(validated(LayerOutput, variables.fill(settings), file.path.parent))
    if not all(output.public for output in outputs):
        return {None}
    if not outputs:
        return set()

    inputs_of, delays = dict[str, list[str]](), dict[str, Delay]()
    own = [name for kind in _INPUTS for name in _section(file, kind)]
    last = own[0] if own else ""
    for name, written in _section(file, "steps").items():
        with under("steps", name):
            origins = variables.fill(written.get("from")) or last
            inputs_of[name] = [*map(str, origins)] if isinstance(origins, list) else [str(origins)]
            if component("steps", variables.fill(written.get("tool"))) is Delay:
                settings = {key: each for key, each in written.items() if key != "tool"}
                delays[name] = validated(Delay, variables.fill(settings), file.path.parent)
        last = name
    ends = [output.from_ or last for output in outputs]
    for name in {*ends}.union(*inputs_of.values()) - {*own, *inputs_of, "", "alarms"}:
        if not _is_shelved(name, root_of(file.path.parent)):
            raise ConfigError(f"There is no feed, source or step '{name}'.")
    try:
        lags = lags_below(inputs_of, delays)
    except CycleError:
        raise ConfigError("Some steps wait for each other.") from None
    return {lag for name in ends for lag in lags.get(name, {Lag()})}


def _section(file: YamlFile, name: str) -> dict[str, dict[str, Any]]:
    items = (file.data.get(name) or {}) if isinstance(file.data, dict) else None
    if not isinstance(items, dict) or not all(isinstance(each, dict) for each in items.values()):
        raise ConfigError("This must be a mapping of names to settings.", name)
    return items


def _is_shelved(name: str, root: Path) -> bool:
    return any(name in item_files(root, kind) for kind in _INPUTS)
