"""The field or fields that say when a row was observed."""

from collections.abc import Mapping
from itertools import takewhile

import polars as pl

from wakeline.formats.rows.guess.choice import Guess, not_found, undecided, words
from wakeline.formats.rows.series import sample_of, written
from wakeline.formats.rows.time_formats import looks_like_times
from wakeline.formats.rows.values import to_text

_WHAT = "the time"
_TIME_WORDS = {"time", "timestamp", "datetime", "stamp", "ts", "t", "dt", "tst", "epoch", "when"}
_DATE_WORDS = {"date", "day", "datum", "fecha"}
_FILLERS = {
    *("utc", "gmt", "z", "iso", "unix", "s", "ms", "millis", "at", "on", "of", "base", "gps"),
    *("event", "position", "fix", "location", "properties", "attributes", "meta", "data"),
}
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

_SURE, _NAMED, _DATE_ALONE, _UNNAMED, _OF_THE_RECORD = range(5)


def guess_time(columns: Mapping[str, pl.Series], *, has_format: bool) -> Guess:
    """`has_format` says that `time_format` is set, so that values may look like anything."""
    ranks: dict[tuple[str, ...], int] = {}
    for name, column in columns.items():
        rank = _rank(words(name))
        if rank is None or (len(column) and column.null_count() == len(column)):
            continue
        is_named = rank != _UNNAMED
        by_name_alone = rank in (_SURE, _DATE_ALONE) and (has_format or column.is_empty())
        if by_name_alone or ((is_named or not _is_number(column)) and looks_like_times(column)):
            ranks[name,] = rank
    clocks = [name for name, column in columns.items() if _matches(column, _CLOCK)]
    ranks = {fields: rank for fields, rank in ranks.items() if fields[0] not in clocks}
    for (name,), rank in list(ranks.items()):
        if clocks and _has_no_clock(columns[name]):
            del ranks[name,]
            alike = [clock for clock in clocks if _subject(clock) == _subject(name)]
            rank = _NAMED if rank == _DATE_ALONE else rank
            ranks.update({(name, clock): rank for clock in alike or clocks})
        elif rank == _DATE_ALONE and _has_no_clock(columns[name]) and _clock_in_numbers(columns):
            raise not_found(_WHAT, "time", columns, "`time` to several fields, and `time_format`,")
    if calendar := _calendar(columns, clocks):
        ranks[calendar] = _NAMED
    if not ranks:
        raise not_found(_WHAT, "time", columns)
    best = min(ranks.values())
    first, *others = (fields for fields, rank in ranks.items() if rank == best)
    if not all(len(other) == 1 and columns[other[0]].equals(columns[first[0]]) for other in others):
        raise undecided(_WHAT, "time", [" and ".join(each) for each in (first, *others)])
    return Guess(first, best <= _DATE_ALONE)


def is_clearly_time(name: str) -> bool:
    """Whether a name can hardly mean another time than that of the row itself."""
    said = set(words(name))
    rest = said - _OBSERVED
    is_observed = bool(rest and said & _OBSERVED) and rest <= {"at", "on", *_TIME_WORDS}
    return is_observed or _rank(words(name)) == _SURE


def is_better_time(name: str, time: tuple[str, ...]) -> bool:
    """By the names alone. An empty `time` is that of receipt."""
    if any(map(is_clearly_time, time)):
        return False
    rank = _rank(words(name))
    if rank not in (_SURE, _NAMED, _OF_THE_RECORD):
        return False
    return is_clearly_time(name) or all(rank < (_rank(words(each)) or 0) for each in time)


def _rank(name: list[str]) -> int | None:
    said = set(name)
    if said & _NEVER:
        return None
    if said & _BOOKKEEPING:
        return _OF_THE_RECORD
    if not said - _FILLERS - _TIME_WORDS - _DATE_WORDS and said & (_TIME_WORDS | _DATE_WORDS):
        return _SURE if said & _TIME_WORDS else _DATE_ALONE
    if said & (_TIME_WORDS | _OBSERVED) or "".join(name).endswith(("time", "timestamp")):
        return _NAMED
    return _DATE_ALONE if said & _DATE_WORDS else _UNNAMED


def _subject(name: str) -> set[str]:
    """What `start_date` and `start_time` have in common."""
    return set(words(name)) - _TIME_WORDS - _DATE_WORDS - _FILLERS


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
    named = {"time", *_CALENDAR[3]}
    return any(_is_number(c) for name, c in columns.items() if "".join(words(name)) in named)


def _has_no_clock(column: pl.Series) -> bool:
    sample = written(to_text(sample_of(column)))
    past_midnight = sample.str.replace(r"[T ]00:00(:00)?(Z|\+00:00)?$", "")
    return not sample.is_empty() and not past_midnight.str.contains(r":|\d{9}|T\d{4}").any()


def _is_number(column: pl.Series) -> bool:
    return column.dtype.is_numeric() or _matches(column, r"^\d+(\.\d+)?$")


def _matches(column: pl.Series, look: str) -> bool:
    """Whether most values of a text column look a certain way."""
    if column.dtype not in (pl.String, pl.Time):
        return False
    sample = written(to_text(sample_of(column)))
    return sample.str.contains(look).sum() * 2 > len(sample)
