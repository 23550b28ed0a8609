"""Which fields are the track, the time and the position, going by their names and values."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

import polars as pl

from wakeline.core.errors import ConfigError, suggest
from wakeline.formats.rows.degrees import to_coordinates
from wakeline.formats.rows.geometry import looks_like_geometry
from wakeline.formats.rows.times.deriving import looks_like_excel, looks_like_times
from wakeline.formats.rows.values import (
    SAMPLE_SIZE,
    is_unique,
    sample_of,
    to_floats,
    to_text,
    written,
)
from wakeline.formats.rows.wide import dull


class Guess(NamedTuple):
    fields: tuple[str, ...]
    # Whether it is sure enough to be made when nothing needs it.
    is_plain: bool = True


class NotFoundError(ConfigError):
    """No field could be the key."""


def words(name: str) -> list[str]:
    """`# BaseDateTime_UTC` as base, date, time, utc."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return re.findall(r"[^\W_]+", spaced.lower())


def _not_found(what: str, key: str, fields: Iterable[str], setting: str = "") -> NotFoundError:
    hint = f"Set {setting or f'`{key}`'}. {suggest('', fields)}".strip()
    return NotFoundError(f"No field is clearly {what}.", key, hint=hint)


def _undecided(what: str, key: str, choices: Sequence[str], setting: str = "") -> ConfigError:
    *others, last = (f"'{choice}'" for choice in choices)
    return ConfigError(
        f"Either {', '.join(others)} or {last} could be {what}.",
        key,
        hint=f"Set {setting or f'`{key}`'} to say which.",
    )


# The track.

_TRACK_WANTED = "the track id"
_REGISTERED = {"mmsi", "icao24", "icao", "imei", "vin", "deveui"}
_THINGS = {
    *("track", "trajectory", "traj", "vehicle", "veh", "device", "tracker", "asset", "unit"),
    *("vessel", "ship", "boat", "aircraft", "drone", "bus", "truck", "van", "car", "taxi", "cab"),
    *("train", "tram", "bike", "scooter", "trailer", "animal", "individual", "buoy", "object"),
}
# These follow one thing too, but give way to the thing's own id.
_STAND_INS = {
    *("user", "driver", "rider", "courier", "person", "tag", "sensor", "trip", "flight"),
    *("voyage", "callsign", "plate", "registration", "imo", "hex"),
}
_ID_WORDS = {"id", "identifier", "uid", "uuid", "no", "nr", "num", "number", "ref", "serial"}
_TRACK_FILLERS = {"local", "string", "str", "properties", "attributes", "data", "meta", "license"}

_SURE_TRACK, _STAND_IN, _OTHER_ID = range(3)


def guess_track(columns: Mapping[str, pl.Series], *, is_whole: bool) -> Guess:
    """`is_whole` says that these are all the rows, so that a value seen once never repeats."""
    ranks = {
        name: rank for name, column in columns.items() if (rank := _track_rank(column)) is not None
    }
    bare = next((name for name in ranks if words(name) == ["id"]), None)
    numbers_rows = bare is not None and is_unique(columns[bare])
    if bare and numbers_rows:
        repeating = [name for name in ranks if not is_unique(columns[name].drop_nulls())]
        if any(ranks[name] == _SURE_TRACK for name in repeating):
            del ranks[bare]
        elif is_whole and repeating:
            raise _undecided(_TRACK_WANTED, "track", [bare, *repeating])
    if not ranks:
        setting = "`track` to a field, to several or, if each file is one track, to {file_name}"
        raise _not_found(_TRACK_WANTED, "track", columns, setting)
    best = min(ranks.values())
    first, *others = sorted(
        (name for name in ranks if ranks[name] == best),
        key=lambda name: (columns[name].null_count(), name == bare),
    )
    if not all(_same_tracks(columns[first], columns[other]) for other in others):
        raise _undecided(_TRACK_WANTED, "track", [first, *others])
    return Guess(
        (first,), best == _SURE_TRACK and not (first == bare and numbers_rows and is_whole)
    )


def is_better_track(column: pl.Series, track: tuple[str, ...], is_young: bool) -> bool:
    """Once a feed is no longer young, a new `id` more likely numbers its messages."""
    rank, present = _track_rank(column), _track_rank(pl.Series(track[0], dtype=pl.String))
    if rank is None or present is None or rank >= present:
        return False
    return is_young or (rank == _SURE_TRACK and words(column.name) != ["id"])


def _track_rank(column: pl.Series) -> int | None:
    name = [word for word in words(column.name) if word not in _TRACK_FILLERS]
    if not name or column.dtype.is_nested() or column.dtype in (pl.Boolean, pl.Datetime):
        return None
    if len(column) and column.null_count() == len(column):
        return None
    if name == ["id"] or _REGISTERED & {name[-1], "".join(name[-2:])}:
        return _SURE_TRACK
    if name[-1].endswith("id") and name[-1][:-2] in _THINGS | _STAND_INS:
        name = [*name[:-1], name[-1][:-2], "id"]
    says_id = len(name) > 1 and name[-1] in _ID_WORDS
    if not says_id and len(name) > 1 and name[-1] in ("name", "label") and name[-2] in _THINGS:
        return _STAND_IN
    if not says_id and (len(name) > 1 or _is_measure(column)):
        return None
    subject = name[-2] if says_id else name[0]
    # An OBJECTID numbers the rows of a GIS table, and a `unit` may be km/h.
    if (subject, says_id) == ("unit", False) or (subject == "object" and is_unique(column)):
        return None
    if subject in _THINGS:
        return _SURE_TRACK
    if subject in _STAND_INS:
        return _STAND_IN
    return _OTHER_ID if name[-1] == "id" else None


def _is_measure(column: pl.Series) -> bool:
    """Whether a field such as `track` holds a heading. Tracks numbered 1, 2, 3 are not one."""
    if words(column.name) != ["track"]:
        return False
    numbers = to_floats(to_text(sample_of(column))).drop_nulls()
    if numbers.is_empty():
        return column.is_empty()
    if (numbers != numbers.round()).any():
        return True
    is_numbering = (numbers == 1).any() and (numbers <= min(numbers.n_unique(), 99)).all()
    return not is_numbering and (numbers.abs() <= 360).sum() * 2 > len(numbers)


def _same_tracks(one: pl.Series, other: pl.Series) -> bool:
    """Whether it makes no difference which of two fields is taken."""
    pairs = pl.DataFrame([one, other]).drop_nulls()
    distinct = pairs.unique()
    if (to_text(distinct[one.name]) == to_text(distinct[other.name])).all():
        return not pairs.is_empty()
    return 1 < len(distinct) < len(pairs) and all(map(is_unique, distinct))


# The time.

_TIME_WANTED = "the time"
_TIME_WORDS = {"time", "timestamp", "datetime", "stamp", "ts", "t", "dt", "tst", "epoch", "when"}
_DATE_WORDS = {"date", "day", "datum", "fecha"}
_TIME_FILLERS = {
    *("utc", "gmt", "z", "iso", "unix", "s", "ms", "millis", "at", "on", "of", "base", "gps"),
    *("event", "position", "fix", "location", "properties", "attributes", "meta", "data"),
}
_CLOCK_FILLERS = {"utc", "gmt", "local", "gps", "fix", "of", "day", "hhmm", "hhmmss"}
_OBSERVED = {"recorded", "observed", "reported", "measured", "seen", "published", "pub", "utc"}
_BOOKKEEPING = {"created", "updated", "modified", "edited", "received", "server", "local"}
_NEVER = {"eta", "etd", "end", "until", "expires", "expiry", "due", "birth", "dob", "scheduled"}
_CALENDAR = [
    {"year", "yr", "yyyy"},
    {"month", "mon", "mo"},
    {"day", "dy", "dd"},
    {"hour", "hr", "hh"},
    {"minute", "min", "mn"},
    {"second", "sec", "ss"},
]
_CLOCK = r"(?i)^\d\d?[:h]\d\d(:\d\d([.,]\d+)?)?\s?([ap]\.? ?m\.?)?\s?(Z|UTC|[+-]\d\d:?\d\d)?$"

_SURE_TIME, _NAMED, _DATE_ALONE, _UNNAMED, _OF_THE_RECORD = range(5)


def guess_time(columns: Mapping[str, pl.Series], *, has_format: bool) -> Guess:
    """`has_format` says that `time_format` is set, so that values may look like anything."""
    ranks: dict[tuple[str, ...], float] = {}
    passed_over = dull(columns)
    for name, column in columns.items():
        rank = _time_rank(words(name))
        if rank is None or (len(column) and column.null_count() == len(column)):
            continue
        is_named = rank != _UNNAMED
        if not is_named and name in passed_over:
            continue
        by_name_alone = rank in (_SURE_TIME, _DATE_ALONE) and (has_format or column.is_empty())
        if by_name_alone or ((is_named or not _is_number(column)) and looks_like_times(column)):
            ranks[name,] = rank
        elif is_named and looks_like_excel(column):
            # Other numbers may look the same, so they give way to times that leave no doubt.
            ranks[name,] = rank + (0.5 if rank == _SURE_TIME else _OF_THE_RECORD + 1)
    clocks = [n for n in columns if n not in passed_over and _matches(columns[n], _CLOCK)]
    ranks = {fields: rank for fields, rank in ranks.items() if fields[0] not in clocks}
    for (name,), place in list(ranks.items()):
        is_date = _time_rank(words(name)) == _DATE_ALONE
        if clocks and _has_no_clock(columns[name]):
            del ranks[name,]
            alike = [clock for clock in clocks if _subject(clock) == _subject(name)]
            ranks.update({(name, clock): _NAMED if is_date else place for clock in alike or clocks})
        elif is_date and _has_no_clock(columns[name]) and _clock_in_numbers(columns):
            raise _not_found(
                _TIME_WANTED, "time", columns, "`time` to the fields of the date and the clock"
            )
    if calendar := _calendar(columns, clocks):
        ranks[calendar] = _NAMED
    if not ranks:
        raise _not_found(_TIME_WANTED, "time", columns)
    best = min(ranks.values())
    first, *others = (fields for fields, rank in ranks.items() if rank == best)
    if not all(len(other) == 1 and columns[other[0]].equals(columns[first[0]]) for other in others):
        raise _undecided(_TIME_WANTED, "time", [" and ".join(each) for each in (first, *others)])
    return Guess(first, best <= _DATE_ALONE)


def is_clearly_time(name: str) -> bool:
    """Whether a name can hardly mean another time than that of the row itself."""
    said = set(words(name))
    rest = said - _OBSERVED
    is_observed = bool(rest and said & _OBSERVED) and rest <= {"at", "on", *_TIME_WORDS}
    return is_observed or _time_rank(words(name)) == _SURE_TIME


def is_better_time(name: str, time: tuple[str, ...]) -> bool:
    """By the names alone. An empty `time` is that of receipt."""
    if any(map(is_clearly_time, time)):
        return False
    rank = _time_rank(words(name))
    if rank not in (_SURE_TIME, _NAMED, _OF_THE_RECORD):
        return False
    return is_clearly_time(name) or all(rank < (_time_rank(words(each)) or 0) for each in time)


def _time_rank(name: list[str]) -> int | None:
    said = set(name)
    if said & _NEVER:
        return None
    if said & _BOOKKEEPING:
        return _OF_THE_RECORD
    if not said - _TIME_FILLERS - _TIME_WORDS - _DATE_WORDS and said & (_TIME_WORDS | _DATE_WORDS):
        return _SURE_TIME if said & _TIME_WORDS else _DATE_ALONE
    if said & (_TIME_WORDS | _OBSERVED) or "".join(name).endswith(("time", "timestamp")):
        return _NAMED
    return _DATE_ALONE if said & _DATE_WORDS else _UNNAMED


def _subject(name: str) -> set[str]:
    """What `start_date` and `start_time` have in common."""
    return set(words(name)) - _TIME_WORDS - _DATE_WORDS - _TIME_FILLERS


def _calendar(columns: Mapping[str, pl.Series], clocks: list[str]) -> tuple[str, ...]:
    """Year, month and day, and as much of the time of day as there is."""
    by_word = {"".join(words(name)): name for name in columns}
    found = (next((by_word[w] for w in sorted(part) if w in by_word), "") for part in _CALENDAR)
    parts = tuple(takewhile(bool, found))
    if len(parts) == 3 and len(clocks) == 1:
        return (*parts, *clocks)
    return parts if len(parts) >= 3 else ()


def _clock_in_numbers(columns: Mapping[str, pl.Series]) -> bool:
    """Whether a field such as `hour` or `time` holds what a date alone would leave out."""
    named = {"time", "uhrzeit", "zeit", "heure", "hora", "ora", "tijd", "tid", *_CALENDAR[3]}
    bare = {name: "".join(w for w in words(name) if w not in _CLOCK_FILLERS) for name in columns}
    return any(_is_number(columns[name]) for name in columns if bare[name] in named)


def _has_no_clock(column: pl.Series) -> bool:
    sample = written(to_text(sample_of(column)))
    past_midnight = sample.str.replace(r"[T ]00:00(:00)?(Z|\+00:00)?$", "")
    clocks = past_midnight.str.contains(r":|\d{9}|T\d{4}|^\d{5}[.,]0*[1-9]").sum()
    # Some cells in a sheet's column of dates may have one, which their format hides.
    is_date = _time_rank(words(column.name)) == _DATE_ALONE
    return clocks * 2 < len(sample) and (is_date or not clocks)


def _is_number(column: pl.Series) -> bool:
    return column.dtype.is_numeric() or _matches(column, r"^\d+([.,]\d+)?$")


def _matches(column: pl.Series, look: str) -> bool:
    """Whether most values of a text column look a certain way."""
    if column.dtype not in (pl.String, pl.Time):
        return False
    sample = written(to_text(sample_of(column)))
    return sample.str.contains(look).sum() * 2 > len(sample)


# The position.

_POSITION_WANTED = "the position"
# Words for x and for y, the clearest first.
_AXES = [
    (
        {"longitude", "lon", "long", "lng", "longitud", "längengrad"},
        {"latitude", "lat", "latitud", "breitengrad"},
    ),
    ({"x", "easting", "xcoord"}, {"y", "northing", "ycoord"}),
]
_POSITION_FILLERS = {
    "dd",
    "deg",
    "degrees",
    "decimal",
    "wgs84",
    "gps",
    "coord",
    "coordinate",
    "point",
}
# As in `Lat (°N)` and `LONGITUDE E/W`.
_SIDE = re.compile(r"(?i)([°(\[]|deg(rees)?[\W_]?)\s*([nsew]|north|south|east|west)\W*$|[ne]/[sw]$")
_GEOMETRY_NAMES = {"geometry", "geom", "wkt", "wkb", "shape"}
# Both numbers in one field. Which comes first differs from one program to the next.
_BOTH = r"^(geo:|[\[(])?-?\d+\.\d+°?, ?-?\d+\.\d+°?(, ?[-\d.]+)?[\])]?$"
# Two pairs of fields that are this close, in degrees, tell of one position.
_ROUNDING = 1e-3


def guess_position(columns: Mapping[str, pl.Series]) -> Guess:
    """One field of geometry, or else x and y."""
    passed_over = dull(columns)
    shapes = [n for n in columns if n not in passed_over and looks_like_geometry(columns[n])]
    named = [name for name in shapes if _GEOMETRY_NAMES & set(words(name))]
    if named:
        shapes = named
    elif pairs := _pairs(columns):
        first, *others = sorted(pairs, key=lambda pair: columns[pair[0]].null_count())
        if not all(_agree(columns, first, other) for other in others):
            raise _undecided(
                _POSITION_WANTED, "x", [" and ".join(pair) for pair in pairs], "`x` and `y`"
            )
        return Guess(first)
    if len(shapes) > 1:
        raise _undecided(_POSITION_WANTED, "geometry", shapes)
    if not shapes:
        for name, column in columns.items():
            if to_text(column.drop_nulls().head(20)).str.contains(_BOTH).any():
                setting = (
                    f"`x: {name}_2` and `y: {name}_1` if '{name}' has the latitude first, and the "
                    "other way round if it has the longitude first"
                )
                raise _not_found(_POSITION_WANTED, "x", (), setting)
        raise _not_found(_POSITION_WANTED, "x", columns, "`x` and `y`, or `geometry`")
    return Guess((shapes[0],))


def names_longitude(name: str) -> bool:
    return bool(_AXES[0][0] & set(words(name)))


def seem_swapped(x: str, y: str) -> bool:
    """Whether the names alone say that x is a latitude and y a longitude."""
    longitudes, latitudes = _AXES[0]
    return bool(latitudes & set(words(x)) and longitudes & set(words(y))) and not names_longitude(x)


def _pairs(columns: Mapping[str, pl.Series]) -> list[tuple[str, str]]:
    """Fields whose names differ only in the axis. `lon` and `lat` beat `home_lon`, `home_lat`."""
    for x_words, y_words in _AXES:
        xs, ys = _by_subject(columns, x_words), _by_subject(columns, y_words)
        subjects = [subject for subject in xs if subject in ys]
        if () in subjects:
            subjects = [()]
        if subjects:
            return [(x, y) for each in subjects for x, y in zip(xs[each], ys[each], strict=False)]
    return []


def _by_subject(
    columns: Mapping[str, pl.Series], axis: set[str]
) -> dict[tuple[str, ...], list[str]]:
    found: dict[tuple[str, ...], list[str]] = {}
    for name, column in columns.items():
        said = words(_SIDE.sub("", name).replace("dddmm", "ddmm"))
        if axis & set(said) and _holds_numbers(column):
            subject = tuple(word for word in said if word not in axis | _POSITION_FILLERS)
            found.setdefault(subject, []).append(name)
    return found


def _holds_numbers(column: pl.Series) -> bool:
    sample = written(to_text(sample_of(column)))
    return to_coordinates(sample, ",").null_count() * 2 <= len(sample)


def _agree(columns: Mapping[str, pl.Series], one: tuple[str, str], other: tuple[str, str]) -> bool:
    def numbers(name: str) -> pl.Series:
        return to_floats(to_text(columns[name].head(SAMPLE_SIZE)))

    gaps = [(numbers(a) - numbers(b)).abs().drop_nulls() for a, b in zip(one, other, strict=True)]
    return all(not gap.is_empty() and (gap < _ROUNDING).all() for gap in gaps)
