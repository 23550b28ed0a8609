"""What a feed keeps across restarts. Fields go by the data's own names, which no edit changes."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError

from wakeline.core.errors import ConfigError
from wakeline.formats.rows.layout import Layout


class _Saved(BaseModel):
    model_config = ConfigDict(defer_build=True)

    version: Literal[1]
    types: dict[str, Literal["text", "int", "float", "bool", "time", "binary", "null"]]
    # Only the keys that were derived, so that one can be taken out of the settings again.
    keys: dict[Literal["track", "time", "x", "y", "z", "geometry"], list[str]]
    time_formats: dict[str, str]
    decimals: dict[str, str]
    has_geometry: bool
    has_heights: bool
    derived: list[str] | None = None
    mixed: list[str] = []
    is_tentative: bool = False
    is_young: bool = False


def save(layout: Layout) -> JsonValue:
    options = layout.options
    in_data = {setting.rename: name for name, setting in options.fields.items()}

    def by_own_name(values: dict[str, str]) -> JsonValue:
        return {in_data.get(name, name): value for name, value in values.items()}

    keys: dict[str, JsonValue] = {}
    for setting in ("track", "time", "x", "y", "z", "geometry"):
        if (value := getattr(layout.keys, setting)) and not getattr(options, setting):
            names = [value] if isinstance(value, str) else value
            keys[setting] = [in_data.get(name, name) for name in names]
    return {
        "version": 1,
        "types": by_own_name(layout.types),
        "keys": keys,
        "time_formats": by_own_name(layout.time_formats),
        "decimals": by_own_name(layout.decimals),
        "has_geometry": layout.has_geometry,
        "has_heights": layout.has_heights,
        "derived": [in_data.get(name, name) for name in sorted(layout.derived)],
        "mixed": [in_data.get(name, name) for name in sorted(layout.mixed)],
        "is_tentative": layout.is_tentative,
        "is_young": layout.is_young,
    }


def restore(layout: Layout, saved: JsonValue) -> None:
    """Take over what was derived before, wherever the settings do not now say otherwise."""
    try:
        old = _Saved.model_validate(saved)
    except ValidationError:
        message = "The feed's saved schema is from another version of Wakeline."
        raise ConfigError(message, hint="Run with --fresh to derive it anew.") from None
    options = layout.options
    dropped = {name for name, setting in options.fields.items() if setting.type == "drop"}
    layout.types = {options.name_of(n): kind for n, kind in old.types.items() if n not in dropped}
    layout.time_formats = {options.name_of(name): each for name, each in old.time_formats.items()}
    layout.decimals = {options.name_of(name): mark for name, mark in old.decimals.items()}
    layout.derived = set(map(options.name_of, old.types if old.derived is None else old.derived))
    layout.mixed = set(map(options.name_of, old.mixed))
    layout.has_geometry |= old.has_geometry
    layout.has_heights = old.has_heights
    layout.is_tentative, layout.is_young = old.is_tentative, old.is_young

    def derived(setting: str) -> tuple[str, ...]:
        names = next((names for key, names in old.keys.items() if key == setting), [])
        return () if dropped & set(names) else tuple(map(options.name_of, names))

    keys = layout.keys
    keys = replace(keys, track=keys.track or derived("track"))
    if not options.time:
        keys = replace(keys, time=derived("time"))
    if not (options.x or options.geometry):
        if derived("x") and derived("y"):
            height = keys.z or next(iter(derived("z")), None)
            keys = replace(keys, x=derived("x")[0], y=derived("y")[0], z=height)
        elif derived("geometry"):
            keys = replace(keys, geometry=derived("geometry")[0])
    layout.keys = keys
