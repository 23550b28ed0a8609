"""Quantities such as `15 min`, and the option types that hold them."""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from wakeline.core.errors import suggest

# Inside the engine, every time and duration is a whole number of microseconds.
SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
# Beyond any real time, and small enough that sums of a few cannot overflow.
NEVER = 2**60

MICROSECONDS = {"ms": 1_000, "s": SECOND, "min": MINUTE, "h": HOUR, "d": DAY}
METRES = {"m": 1.0, "km": 1000.0, "ft": 0.3048, "mi": 1609.344, "nmi": 1852.0}
METRES_A_SECOND = {
    "m/s": 1.0,
    "mps": 1.0,
    "km/h": 1 / 3.6,
    "kmh": 1 / 3.6,
    "mph": 0.44704,
    "kn": 1852 / 3600,
}

_LONGEST_DAYS = 36_500
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_QUANTITY = re.compile(r"([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\d\s.,]\S*)?")
_LONG_NAMES = {
    **dict.fromkeys(("sec", "second"), "s"),
    **dict.fromkeys(("m", "min", "minute"), "min"),
    **dict.fromkeys(("hr", "hour"), "h"),
    **dict.fromkeys(("meter", "metre"), "m"),
    **dict.fromkeys(("foot", "feet"), "ft"),
    **dict.fromkeys(("knot", "kt"), "kn"),
    "day": "d",
    "mile": "mi",
    "nm": "nmi",
    "kph": "km/h",
}


def _parse(value: object, units: Mapping[str, float], example: str) -> float:
    match = _QUANTITY.fullmatch(str(value).strip())
    if match is None:
        raise ValueError(f"'{value}' is not a number and a unit, such as '{example}'.")
    number, unit = match.groups()
    if unit is None:
        raise ValueError(f"{number} needs a unit ({', '.join(units)}), as in '{example}'.")
    if unit not in units:
        meant = _LONG_NAMES.get(unit.lower().removesuffix("s"))
        hint = f"Did you mean '{meant}'?" if meant in units else suggest(unit, units)
        raise ValueError(f"'{unit}' is not a unit that fits here. {hint}")
    amount = float(number) * units[unit]
    if amount < 0 or not math.isfinite(amount):
        raise ValueError(f"'{value}' must be finite and not negative.")
    return amount


def parse_duration(value: object) -> int:
    """Microseconds in a text such as `15 min`, or in a `timedelta`."""
    if isinstance(value, timedelta):
        value = f"{value.total_seconds()} s"
    amount = _parse(value, MICROSECONDS, "15 min")
    if amount > _LONGEST_DAYS * DAY:
        raise ValueError(f"'{value}' is longer than the limit of {_LONGEST_DAYS} d.")
    return round(amount)


def parse_distance(value: object) -> float:
    """Metres in a text such as `500 ft`."""
    return _parse(value, METRES, "20 m")


def parse_speed(value: object) -> float:
    """Metres a second in a text such as `30 kn`."""
    return _parse(value, METRES_A_SECOND, "30 kn")


def _above_zero(amount: int) -> int:
    if amount == 0:
        raise ValueError("This must be more than zero.")
    return amount


def _written_as(kind: str) -> WithJsonSchema:
    return WithJsonSchema({"type": "string", "format": kind})


Duration = Annotated[int, BeforeValidator(parse_duration), _written_as("duration")]
PositiveDuration = Annotated[Duration, AfterValidator(_above_zero)]
Distance = Annotated[float, BeforeValidator(parse_distance), _written_as("distance")]
Speed = Annotated[float, BeforeValidator(parse_speed), _written_as("speed")]


def quantity(text: str) -> Any:
    """An option's default as a user writes it, which is how the reference shows it."""
    return text


def to_instant(moment: datetime) -> int:
    """Microseconds since 1970. A time with no offset is UTC."""
    aware = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (aware - _EPOCH) // timedelta(microseconds=1)


def to_datetime(instant: int) -> datetime:
    return _EPOCH + timedelta(microseconds=instant)
