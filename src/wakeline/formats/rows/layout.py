"""All that is settled about one input: its keys, types and formats.

A key is as set, as the format fixes it, or as guessed. A feed keeps its layout from message to
message and across restarts, by the data's own field names, which no edit changes.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple, Protocol, Self

import polars as pl
from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError

from wakeline.core.columns import is_hidden
from wakeline.core.errors import ConfigError, suggest
from wakeline.core.schema import Key, KeyFields
from wakeline.core.units import METRES, parse_distance
from wakeline.formats.rows.batch import FILE_FIELD, Batch
from wakeline.formats.rows.guess import (
    Guess,
    NotFoundError,
    guess_position,
    guess_time,
    guess_track,
    words,
)
from wakeline.formats.rows.times.patterns import EXCEL, given_format, is_day_first, shown
from wakeline.plugin.inputs import FILE_NAME, NONE, InputOptions
from wakeline.plugin.receiving import ReceivingFeed

log = logging.getLogger(__name__)


class Radius(NamedTuple):
    # With no field, every row has this radius; with one, it is the field's unit.
    metres: float
    field: str | None = None


def given_radius(options: InputOptions) -> Radius | None:
    if options.radius is None:
        return None
    try:
        return Radius(parse_distance(options.radius))
    except ValueError as error:
        field, _, unit = options.radius.strip().rpartition(" ")
        if field and unit in METRES and not field.lstrip("+-").replace(".", "").isdecimal():
            return Radius(METRES[unit], field.strip())
        hint = "Write a distance such as `500 m`, or a field and its unit such as `size m`."
        raise ConfigError(str(error), "radius", hint=hint) from None


def given_keys(options: InputOptions) -> KeyFields:
    if bool(options.x) != bool(options.y):
        raise ConfigError("`x` and `y` must be set together.", "x" if options.x else "y")
    if options.x and options.geometry:
        raise ConfigError("Set either `geometry`, or `x` and `y`.", "geometry")
    if options.x and options.x == options.y:
        raise ConfigError(f"'{options.x}' cannot be both `x` and `y`.", "y")
    return KeyFields(
        track=tuple(FILE_FIELD if name == FILE_NAME else name for name in options.track),
        time=() if options.time == (NONE,) else options.time,
        end_time=options.end_time,
        id=options.id,
        x=options.x,
        y=options.y,
        z=options.z,
        geometry=None if options.geometry == NONE else options.geometry,
    )


def named_fields(keys: KeyFields, options: InputOptions) -> Iterator[tuple[str, str]]:
    """Each setting that names a field, with that field."""
    for setting in ("id", "track", "time", "end_time", "x", "y", "z", "geometry"):
        value = getattr(keys, setting)
        yield from (
            (setting, name) for name in ((value,) if isinstance(value, str) else value or ())
        )
    if (radius := given_radius(options)) and radius.field:
        yield "radius", radius.field


def attached_fields(options: InputOptions) -> list[str]:
    """Those that a feed takes from beside a message, as from its topic."""
    names = options.attached_fields if isinstance(options, ReceivingFeed) else ()
    return list(map(options.name_of, names))


def check_names(batch: Batch, options: InputOptions, *, is_whole: bool) -> None:
    """Refuse a field name that the data lacks. A mere sample may lack one that has a type."""
    in_data = [name for name in batch.original.columns if not is_hidden(name)]
    typed = {options.name_of(name) for name, setting in options.fields.items() if setting.type}
    typed.update(attached_fields(options))
    for name in options.fields if is_whole else ():
        if name not in in_data:
            hint = suggest(name, in_data)
            raise ConfigError(f"There is no field '{name}'.", "fields", name, hint=hint)
    for setting, name in named_fields(given_keys(options), options):
        if name in batch.columns or (name in typed and not is_whole):
            continue
        hint = suggest(name, batch.columns)
        if name in options.fields:
            new = options.name_of(name)
            hint = "`fields` drops it." if new == name else f"`fields` renames it to '{new}'."
        raise ConfigError(f"There is no field '{name}'.", setting, hint=hint)


def _has_position(keys: KeyFields) -> bool:
    return bool(keys.x or keys.geometry)


def places_rows(options: InputOptions) -> bool:
    """Whether a setting takes for granted that the rows have a position."""
    return bool(options.radius or options.crs or options.z or options.degrees)


def derive_keys(
    keys: KeyFields, batch: Batch, options: InputOptions, needs: Set[Key], *, live: bool
) -> KeyFields:
    """Fill in the keys that are not yet known."""

    def choose(key: Key, fixed: tuple[str, ...], guess: Callable[[], Guess]) -> tuple[str, ...]:
        named = tuple(batch.fixed_keys.get(setting, "") for setting in fixed)
        is_fixed = all(name in batch.columns for name in named)
        try:
            fields, is_plain = Guess(named) if is_fixed else guess()
        except ConfigError as error:
            by_receipt = live and key == "time" and isinstance(error, NotFoundError)
            if key in needs and not by_receipt:
                raise
            return ()
        is_start = key == "time" and "end_time" in batch.fixed_keys
        if key in needs or (is_fixed and (key == "position" or is_start)):
            return fields
        return fields if is_plain and not any(batch.columns[n].has_nulls() for n in fields) else ()

    if (own := batch.fixed_keys.get("id")) in batch.columns and not (keys.id or options.track):
        if live and "track" in needs:
            raise ConfigError("These rows are fences, not tracks.", "id", hint=f"Set `id: {own}`.")
        keys = replace(keys, id=own)
    if (end := batch.fixed_keys.get("end_time", "")) in batch.columns and not keys.end_time:
        keys = replace(keys, end_time=(end,))
    if options.geometry == NONE:
        if "position" in needs or options.radius:
            raise ConfigError("A position is needed here, but `geometry` is none.", "geometry")
    elif not (_has_position(keys) or batch.has_geometry):
        needs = {*needs, "position"} if places_rows(options) else needs
        match choose("position", ("x", "y"), partial(guess_position, batch.columns)):
            case (x, y):
                keys = replace(keys, x=x, y=y, z=keys.z or _height(batch, x))
            case (geometry,):
                keys = replace(keys, geometry=geometry)
    if options.time == (NONE,):
        if "time" in needs and not live:
            raise ConfigError("A time is needed here, but `time` is none.", "time")
    elif not keys.time:
        others = {name: c for name, c in batch.columns.items() if name not in keys.end_time}
        guess = partial(guess_time, others, has_format=options.time_format is not None)
        keys = replace(keys, time=choose("time", ("time",), guess))
    if not keys.track and ("track" in needs or (not keys.id and (keys.time or live))):
        guess = partial(guess_track, batch.columns, is_whole=not live)
        track, attached = choose("track", ("track",), guess), attached_fields(options)
        if track and track[0] in attached:
            # In `owntracks/{user}/{device}`, every user may have a `phone`.
            track = tuple(attached[: attached.index(track[0]) + 1])
        keys = replace(keys, track=track)
    return keys


def _height(batch: Batch, x: str) -> str | None:
    """An `altitude` is as often in feet as in metres, so only a `z` beside `x` is taken."""
    name = batch.fixed_keys.get("z") or {"x": "z", "X": "Z"}.get(x)
    return name if name in batch.columns else None


# The type of a feed's field while it has had only `N/A` and the like.
NO_TYPE = "null"

_ZONE_WORD = re.compile(r"local|lokal|[ecmp][sd]t|ces?t|mes?z|ees?t|[bij]st|ae[sd]t")


@dataclass
class Longitudes:
    """What an input's longitudes have shown so far."""

    run_to_360: bool = False
    # How many lay within ±180, and how many from there to 360.
    within: int = 0
    beyond: int = 0
    # The ends of those within.
    west: float = 180
    east: float = -180
    # The ends of those beyond.
    least: float = 360
    most: float = 180
    # How many positions are no place either way, and whether a y is past a pole.
    unplaced: int = 0
    passes_pole: bool = False
    # Whether some lie so near 181 that it is a place, and not what AIS sends for "no fix".
    are_near_181: bool = False

    def joined(self, other: Self) -> Self:
        return replace(
            self,
            within=self.within + other.within,
            beyond=self.beyond + other.beyond,
            west=min(self.west, other.west),
            east=max(self.east, other.east),
            least=min(self.least, other.least),
            most=max(self.most, other.most),
            unplaced=self.unplaced + other.unplaced,
            passes_pole=self.passes_pole or other.passes_pole,
            are_near_181=self.are_near_181 or other.are_near_181,
        )

    def note(self, count: int, west: float, east: float) -> None:
        if count:
            self.within += count
            self.west, self.east = min(self.west, west), max(self.east, east)


class Whole(Protocol):
    """The source of which a batch is only a piece. To ask may cost a reading of all of it."""

    def may_have_commas(self) -> bool:
        """In its values. This is the one quick question."""

    def samples(self) -> Mapping[str, pl.Series]: ...

    def untyped(self) -> set[str]: ...

    def longitudes(self, layout: "Layout", own: Longitudes) -> Longitudes: ...

    def confirm(self, layout: "Layout", error: ConfigError) -> None:
        """Raises if what is wrong with the piece is wrong with the source."""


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
    longitudes: Longitudes = field(default_factory=Longitudes)
    # Of a feed's fields, as in `Schema`.
    derived: set[str] = field(default_factory=set)
    mixed: set[str] = field(default_factory=set)
    # Of a feed: whether its keys come of a message with no position, such as a greeting, and
    # whether it has had only a few rows.
    is_tentative: bool = False
    is_young: bool = False
    # Whether a step goes by the rows' times, so that each must have one.
    needs_time: bool = False
    # Of a feed of alerts: what it remembers of the latest, as JSON.
    alerts: str = ""
    # Of a piece: its source, whether it is read only to answer for that, and whether it has
    # shown a fault that the source has not.
    whole: Whole | None = None
    is_trial: bool = False
    is_odd: bool = False
    said: set[str] = field(default_factory=set)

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
        return self.has_geometry and not _has_position(self.keys) and not self.options.geometry

    def required_types(self) -> dict[str, str]:
        """The types that `fields` gives, and those that follow from being a key."""
        keys = self.keys
        measures = (keys.x, keys.y, keys.z, self.radius.field if self.radius else None)
        by_role: dict[str | None, str] = {
            **dict.fromkeys(attached_fields(self.options), "text"),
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

    def complain_of_most(self, error: ConfigError) -> None:
        """Of a fault in most rows. Those of a piece may be only a few of its source's."""
        if self.whole:
            self.whole.confirm(self, error)
            self.is_odd = True
        else:
            self.complain(error)

    def say_once(self, level: int, topic: str, message: str) -> None:
        if topic not in self.said and not self.is_trial:
            self.said.add(topic)
            log.log(level, "%s", message)

    def guessed_time_format(self) -> str | None:
        """The derived format of the key time, unless its values could mean nothing else."""
        pattern = self.time_formats.get(" ".join(self.keys.time), "")
        is_guess = is_day_first(pattern) is not None or pattern.startswith(("%Y%", "epoch_", EXCEL))
        return shown(pattern) if is_guess else None

    def announce(self) -> None:
        """Say what was derived, in the words of the settings that would change it."""
        given, parts = given_keys(self.options), []
        for setting in ("track", "time", "end_time", "x", "y", "z", "geometry"):
            if (value := getattr(self.keys, setting)) and not getattr(given, setting):
                names = [value] if isinstance(value, str) else value
                parts.append(f"{setting}: {names[0] if len(names) == 1 else _listed(names)}")
        if pattern := self.guessed_time_format():
            parts.append(f"time_format: {pattern}")
        if self.live and not self.keys.time:
            parts.append("time: that of receipt")
        if "," in self.decimals.values() and not self.options.decimal:
            parts.append("decimal: ','")
            self.said.add("decimal")
        if parts:
            log.info("Derived %s.", ", ".join(parts))
        self._warn_of_local_times()

    def _warn_of_local_times(self) -> None:
        """A name such as `Time (EST)` says what the values leave out."""
        name = " ".join(self.keys.time)
        pattern = self.time_format or self.time_formats.get(name, "")
        is_wall_clock = pattern == EXCEL or ("%" in pattern and not re.search("%[#+Z]", pattern))
        is_local = any(map(_ZONE_WORD.fullmatch, words(name))) or re.search(
            r"(UTC|GMT) ?[+-]", name
        )
        if is_wall_clock and is_local and "time_zone" not in self.options.model_fields_set:
            log.warning(
                "'%s' seems to hold local times, but is read as UTC. Set `time_zone`.", name
            )


def _listed(names: list[str]) -> str:
    return f"[{', '.join(names)}]"


class _SavedLayout(BaseModel):
    model_config = ConfigDict(defer_build=True)

    version: Literal[1]
    types: dict[str, Literal["text", "int", "float", "bool", "time", "binary", "null"]]
    # Only the keys that were derived, so that one can be taken out of the settings again.
    keys: dict[Literal["id", "track", "time", "end_time", "x", "y", "z", "geometry"], list[str]]
    time_formats: dict[str, str]
    decimals: dict[str, str]
    has_geometry: bool
    has_heights: bool
    derived: list[str] | None = None
    mixed: list[str] = []
    is_tentative: bool = False
    is_young: bool = False
    runs_to_360: bool = False
    alerts: str = ""


def save_layout(layout: Layout) -> JsonValue:
    options = layout.options
    in_data = {setting.rename: name for name, setting in options.fields.items()}

    def by_own_name(values: dict[str, str]) -> JsonValue:
        return {in_data.get(name, name): value for name, value in values.items()}

    keys: dict[str, JsonValue] = {}
    for setting in ("id", "track", "time", "end_time", "x", "y", "z", "geometry"):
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
        "runs_to_360": layout.longitudes.run_to_360,
        "alerts": layout.alerts,
    }


def restore_layout(layout: Layout, saved: JsonValue) -> None:
    """Take over what was derived before, wherever the settings do not now say otherwise."""
    try:
        old = _SavedLayout.model_validate(saved)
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
    layout.longitudes.run_to_360 = old.runs_to_360
    layout.alerts = old.alerts
    layout.is_tentative, layout.is_young = old.is_tentative, old.is_young

    def derived(setting: str) -> tuple[str, ...]:
        names = next((names for key, names in old.keys.items() if key == setting), [])
        return () if dropped & set(names) else tuple(map(options.name_of, names))

    keys = layout.keys
    keys = replace(keys, track=keys.track or derived("track"))
    keys = replace(keys, end_time=keys.end_time or derived("end_time"))
    keys = replace(keys, id=keys.id or next(iter(derived("id")), None))
    if not options.time:
        keys = replace(keys, time=derived("time"))
    if not (options.x or options.geometry):
        if derived("x") and derived("y"):
            height = keys.z or next(iter(derived("z")), None)
            keys = replace(keys, x=derived("x")[0], y=derived("y")[0], z=height)
        elif derived("geometry"):
            keys = replace(keys, geometry=derived("geometry")[0])
    layout.keys = keys
