"""All that is settled about one input. A feed keeps it from message to message."""

import logging
import re
from dataclasses import dataclass, field
from functools import cached_property

from wakeline.core.errors import ConfigError
from wakeline.core.reading import InputOptions
from wakeline.core.schema import KeyFields
from wakeline.formats.rows.guess.choice import words
from wakeline.formats.rows.keys import Radius, given_keys, given_radius, has_position
from wakeline.formats.rows.time_formats import shown
from wakeline.formats.rows.time_patterns import given_format, is_day_first

log = logging.getLogger(__name__)

# The type of a feed's field while it has had only `N/A` and the like.
NO_TYPE = "null"

_ZONE_WORD = re.compile(r"local|lokal|[ecmp][sd]t|ces?t|mes?z|ees?t|[bij]st|ae[sd]t")


@dataclass
class Layout:
    options: InputOptions
    keys: KeyFields
    live: bool = False
    # Whether the format has a geometry of its own, and whether a feed's geometry has heights.
    has_geometry: bool = False
    has_heights: bool = False
    # By field: a feed's types, the derived time formats, and the decimal marks.
    types: dict[str, str] = field(default_factory=dict)
    time_formats: dict[str, str] = field(default_factory=dict)
    decimals: dict[str, str] = field(default_factory=dict)
    # Of a feed's fields, as in `Schema`.
    derived: set[str] = field(default_factory=set)
    mixed: set[str] = field(default_factory=set)
    # Of a feed: whether its keys come of a message with no position, such as a greeting, and
    # whether it has had only a few rows.
    is_tentative: bool = False
    is_young: bool = False
    _said: set[str] = field(default_factory=set)

    @cached_property
    def given_types(self) -> dict[str, str]:
        return {
            self.options.name_of(name): setting.type
            for name, setting in self.options.fields.items()
            if setting.type and setting.type != "drop"
        }

    @cached_property
    def time_format(self) -> str | None:
        return given_format(self.options.time_format) if self.options.time_format else None

    @cached_property
    def radius(self) -> Radius | None:
        return given_radius(self.options)

    @property
    def uses_own_geometry(self) -> bool:
        return self.has_geometry and not has_position(self.keys) and not self.options.geometry

    def required_types(self) -> dict[str, str]:
        """The types that `fields` gives, and those that follow from being a key."""
        keys = self.keys
        measures = (keys.x, keys.y, keys.z, self.radius.field if self.radius else None)
        by_role: dict[str | None, str] = {
            **dict.fromkeys((*keys.track, keys.id if self.live else None), "text"),
            **dict.fromkeys(measures, "float"),
            **{names[0]: "time" for names in (keys.time, keys.end_time) if len(names) == 1},
        }
        return {name: kind for name, kind in by_role.items() if name} | self.given_types

    def complain(self, error: ConfigError) -> None:
        """A source stops. A feed says it once, and goes on."""
        if not self.live:
            raise error
        self.say_once(logging.ERROR, f"{error.key}", f"{error.message} {error.hint}".strip())

    def say_once(self, level: int, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.log(level, "%s", message)

    def guessed_time_format(self) -> str | None:
        """The derived format of the key time, unless its values could mean nothing else."""
        pattern = self.time_formats.get(" ".join(self.keys.time), "")
        is_guess = is_day_first(pattern) is not None or pattern.startswith(("%Y%", "epoch_"))
        return shown(pattern) if is_guess else None

    def announce(self) -> None:
        """Say what was derived, in the words of the settings that would change it."""
        given, parts = given_keys(self.options), []
        for setting in ("track", "time", "x", "y", "z", "geometry"):
            if (value := getattr(self.keys, setting)) and not getattr(given, setting):
                names = [value] if isinstance(value, str) else value
                parts.append(f"{setting}: {names[0] if len(names) == 1 else _listed(names)}")
        if pattern := self.guessed_time_format():
            parts.append(f"time_format: {pattern}")
        if self.live and not self.keys.time:
            parts.append("time: that of receipt")
        if "," in self.decimals.values() and not self.options.decimal:
            parts.append("decimal: ','")
        if parts:
            log.info("Derived %s.", ", ".join(parts))
        self._warn_of_local_times()

    def _warn_of_local_times(self) -> None:
        """A name such as `Time (EST)` says what the values leave out."""
        name = " ".join(self.keys.time)
        pattern = self.time_format or self.time_formats.get(name, "")
        is_wall_clock = "%" in pattern and not re.search("%[#+Z]", pattern)
        is_local = any(map(_ZONE_WORD.fullmatch, words(name))) or re.search(
            r"(UTC|GMT) ?[+-]", name
        )
        if is_wall_clock and is_local and "time_zone" not in self.options.model_fields_set:
            log.warning(
                "'%s' seems to hold local times, but is read as UTC. Set `time_zone`.", name
            )


def _listed(names: list[str]) -> str:
    return f"[{', '.join(names)}]"
