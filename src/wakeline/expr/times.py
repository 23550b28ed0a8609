"""Times in Polars: reading them, their parts, and intervals as users write them."""

import re
from collections.abc import Callable
from zoneinfo import available_timezones

import polars as pl

from wakeline.core.columns import INSTANT
from wakeline.core.errors import ConfigError, suggest
from wakeline.core.instants import WIDEST_SPAN, instant
from wakeline.core.units import DAY, HOUR, MINUTE, SECOND

_ISO_TIME = (
    r"^\s*([0-9]{4}-[0-9]{2}-[0-9]{2})"
    r"(?:[T ]([0-9]{2}:[0-9]{2})(:[0-9]{2}(?:\.[0-9]{1,9})?)?"
    r" ?(?:Z|UTC|([-+][0-9]{2})(?::?([0-9]{2}))?)?)?\s*$"
)
_CLOCK_SPAN = re.compile(r"([-+]?)(\d{1,9}):([0-5]\d)(?::([0-5]\d(?:\.\d{1,6})?))?\s*")
_UNIT_SPAN = re.compile(r"([-+]?(?:\d{1,15}(?:\.\d{1,15})?|\.\d{1,15}))\s*([a-z]+)\s*")
_MICROSECONDS = {
    **dict.fromkeys(("ms", "millisecond"), 1_000),
    **dict.fromkeys(("s", "sec", "second"), SECOND),
    **dict.fromkeys(("min", "minute"), MINUTE),
    **dict.fromkeys(("h", "hr", "hour"), HOUR),
    **dict.fromkeys(("d", "day"), DAY),
    "week": 7 * DAY,
}
_MONTHS = {"month": 1, "year": 12}

PARTS: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    "year": lambda time: time.dt.year(),
    "isoyear": lambda time: time.dt.iso_year(),
    "quarter": lambda time: time.dt.quarter(),
    "month": lambda time: time.dt.month(),
    "week": lambda time: time.dt.week(),
    "day": lambda time: time.dt.day(),
    "doy": lambda time: time.dt.ordinal_day(),
    "dow": lambda time: time.dt.weekday() % 7,
    "isodow": lambda time: time.dt.weekday(),
    "hour": lambda time: time.dt.hour(),
    "minute": lambda time: time.dt.minute(),
    "second": lambda time: time.dt.second(),
}
_PERIODS = {
    "year": "1y",
    "quarter": "1q",
    "month": "1mo",
    "week": "1w",
    "day": "1d",
    "hour": "1h",
    "minute": "1m",
    "second": "1s",
}


def to_microseconds(seconds: pl.Expr) -> pl.Expr:
    """Seconds as a whole number that cannot overflow when added to a time."""
    return (seconds * SECOND).clip(-WIDEST_SPAN, WIDEST_SPAN).round().cast(pl.Int64)


def parse_times(text: pl.Expr) -> pl.Expr:
    """ISO 8601, UTC unless it has an offset. Polars would guess a format from the first row."""
    day, clock, seconds, hours, minutes = (pl.field(str(group)) for group in range(1, 6))
    full = pl.concat_str(
        day,
        pl.lit("T"),
        clock.fill_null("00:00"),
        seconds.fill_null(":00"),
        hours.fill_null("+00"),
        minutes.fill_null("00"),
    )
    spelled = text.str.extract_groups(_ISO_TIME).struct.with_fields(full=full).struct.field("full")
    time = spelled.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%z", time_unit="us", strict=False)
    return instant(time.dt.epoch("us"))


def truncate(period: str, time: pl.Expr) -> pl.Expr:
    if period.lower() not in _PERIODS:
        raise ConfigError(f"A time cannot be cut to {period!r}.", hint=suggest(period, _PERIODS))
    return time.dt.truncate(_PERIODS[period.lower()])


def local_time(time: pl.Expr, zone: str) -> pl.Expr:
    """The time that a UTC clock would show if it were set like the clocks in `zone`."""
    try:
        pl.Series([0], dtype=INSTANT).dt.convert_time_zone(zone or "none")
    except pl.exceptions.PolarsError:
        hint = suggest(zone, sorted(available_timezones()))
        raise ConfigError(f"There is no time zone {zone!r}.", hint=hint) from None
    return instant(time.dt.convert_time_zone(zone).dt.replace_time_zone(None).dt.epoch("us"))


def format_time(time: pl.Expr, pattern: str) -> pl.Expr:
    for code in re.findall(r"%.?", pattern, re.DOTALL):
        if not re.fullmatch(r"%[YymdHIMSpjaAbBuwVGFT%]", code):
            hint = "Use codes such as %Y-%m-%d %H:%M:%S."
            raise ConfigError(f"{code!r} is not a code for a part of a time.", hint=hint)
    return time.dt.to_string(pattern) if pattern else time.dt.to_string("%Y").str.head(0)


def parse_interval(text: str) -> tuple[int, int]:
    """The months and microseconds in `15 min`, `1 day 2 hours`, `01:30:00` or `2 months`."""
    months, microseconds, rest = 0.0, 0.0, text.strip().lower()
    while True:
        if match := _CLOCK_SPAN.match(rest):
            sign, hours, minutes, seconds = match.groups("0")
            span = int(hours) * HOUR + int(minutes) * MINUTE + float(seconds) * SECOND
            microseconds += -span if sign == "-" else span
        elif match := _UNIT_SPAN.match(rest):
            unit = match[2] if match[2] in _MICROSECONDS else match[2].removesuffix("s")
            if unit not in _MICROSECONDS and unit not in _MONTHS:
                hint = "Choose from: ms, s, min, h, d, week, month, year."
                raise ConfigError(f"'{match[2]}' is not a unit of time.", hint=hint)
            months += float(match[1]) * _MONTHS.get(unit, 0)
            microseconds += float(match[1]) * _MICROSECONDS.get(unit, 0)
        else:
            hint = "Write INTERVAL '15 min' or INTERVAL '1 day 2 hours'."
            raise ConfigError(f"{text[:60]!r} is not a number and a unit of time.", hint=hint)
        if not (rest := rest[match.end() :]):
            break
    if months and (microseconds or months % 1 or abs(months) > 120_000):
        raise ConfigError(
            "An interval of months must be whole months alone, and at most 10,000 years.",
            hint="Add the rest apart: t + INTERVAL '1 month' + INTERVAL '2 days'.",
        )
    return int(months), round(microseconds)
