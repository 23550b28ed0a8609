"""Distances and times that are one for all fences, or that each fence has in a field."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated

import polars as pl
from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from wakeline.core.conversions import MARKERS, as_number
from wakeline.core.units import METRES, MICROSECONDS, parse_distance, parse_duration
from wakeline.geo.shapes import HALF_THE_EARTH
from wakeline.plugin import DAY, ConfigError, Floats, floats, under
from wakeline.tools.shared.reference import ReferenceRows

log = logging.getLogger(__name__)

FENCE = "fence_"

_LONGEST = 36_500 * DAY
_NUMBER = re.compile(r"[-+]?[\d.,]+(?:[eE][-+]?\d+)?")
_NUMBER_AND_UNIT = r"^\s*([\d.,]+)\s*([a-z]+)\s*$"


@dataclass(frozen=True)
class FromField:
    """As in `free min`. A field of durations, or of texts such as `150 m`, needs no unit."""

    field: str
    unit: str
    is_distance: bool

    def __str__(self) -> str:
        return f"{self.field} {self.unit}".strip()

    @property
    def units(self) -> Mapping[str, float]:
        return METRES if self.is_distance else MICROSECONDS


def _or_field(parse: Callable[[object], float], units: Mapping[str, float]) -> PlainValidator:
    def read(value: object) -> float | FromField:
        if not isinstance(value, str | FromField):
            return parse(value)
        text = str(value).strip()
        field, _, unit = text.rpartition(" ")
        is_named = unit in units and field and not _NUMBER.fullmatch(field.strip())
        if is_named:
            return FromField(field.strip(), unit, units is METRES)
        if not text or _NUMBER.match(text):
            return parse(text)
        if not field:
            return FromField(text, "", units is METRES)
        raise ValueError(_neither(text, units))

    return PlainValidator(read)


def _neither(text: str, units: Mapping[str, float]) -> str:
    return (
        f"'{text}' is neither a number and a unit, nor a fence's field and a unit."
        f" The units are {', '.join(units)}."
    )


def _with_own_unit(given: pl.Series, setting: FromField) -> pl.Expr:
    """The amounts of those values that say their unit themselves, and else null."""
    if given.dtype == pl.Duration and not setting.is_distance:
        return pl.lit(given).dt.total_microseconds().cast(pl.Float64)
    if given.dtype != pl.String:
        return pl.lit(None, pl.Float64)
    number, unit = (pl.lit(given).str.extract(_NUMBER_AND_UNIT, part) for part in (1, 2))
    factors = {name: float(factor) for name, factor in setting.units.items()}
    return as_number(number) * unit.replace_strict(factors, default=None, return_dtype=pl.Float64)


def _parse_positive(value: object) -> int:
    if not (amount := parse_duration(value)):
        raise ValueError("This must be more than zero.")
    return amount


_AS_GIVEN = PlainSerializer(lambda value: str(value) if isinstance(value, FromField) else value)
_DURATION = WithJsonSchema({"type": "string", "format": "duration", "x-or-field": True})

FenceDistance = Annotated[
    float | FromField,
    _or_field(parse_distance, METRES),
    _AS_GIVEN,
    WithJsonSchema({"type": "string", "format": "distance", "x-or-field": True}),
]
FenceDuration = Annotated[
    int | FromField, _or_field(parse_duration, MICROSECONDS), _AS_GIVEN, _DURATION
]
PositiveFenceDuration = Annotated[
    int | FromField, _or_field(_parse_positive, MICROSECONDS), _AS_GIVEN, _DURATION
]


class FenceAmounts:
    """What a step's settings come to for each fence, in metres or microseconds.

    An odd value counts as none, since one fence must not stop all the others, and is reported.
    """

    def __init__(self, settings: Mapping[str, float | FromField], fences: ReferenceRows) -> None:
        self._fences = fences
        self._settings = {
            name: self._checked(name, each) if isinstance(each, FromField) else each
            for name, each in settings.items()
        }
        self._faults: dict[str, str] = {}

    @property
    def fault(self) -> str | None:
        """Of the fences as they were last read."""
        return " ".join(filter(None, self._faults.values())) or None

    def of(self, name: str, none: float) -> Floats | float:
        """By fence, or one for all. `none` stands for a null."""
        if not isinstance(setting := self._settings[name], FromField):
            return setting
        is_distance, given = setting.is_distance, self._fences.rows[setting.field]
        amount = _with_own_unit(given, setting)
        if setting.unit and given.dtype != pl.Duration:
            number = pl.lit(given) if given.dtype.is_numeric() else as_number(pl.lit(given))
            amount = (number.cast(pl.Float64) * setting.units[setting.unit]).fill_null(amount)
        fits = amount.is_between(0, HALF_THE_EARTH if is_distance else _LONGEST)
        amounts = pl.select(pl.when(fits).then(amount if is_distance else amount.round()))
        self._report(name, setting, amounts.to_series().is_null() & given.is_not_null())
        return floats(amounts.to_series().fill_null(none))

    def _checked(self, name: str, setting: FromField) -> FromField:
        schema = self._fences.schema
        field = (
            setting.field if setting.field in schema.fields else setting.field.removeprefix(FENCE)
        )
        given = self._fences.rows.get_column(field, default=pl.Series())
        if not pl.select(_with_own_unit(given, setting).is_not_null().any()).item() and (
            given.dtype != pl.Duration or setting.is_distance
        ):
            with under(name):
                if not setting.unit:
                    raise ConfigError(_neither(setting.field, setting.units))
                if schema.type_of(field) != pl.String or field not in schema.convertible:
                    schema.check_number(field)
        return replace(setting, field=field)

    def _report(self, name: str, setting: FromField, is_lost: pl.Series) -> None:
        fences, fault = self._fences, ""
        if is_lost.any():
            given = fences.rows[setting.field]
            text = (
                given.dt.to_string("polars")
                if given.dtype == pl.Duration
                else given.cast(pl.String)
            )
            is_blank = text.str.strip_chars().str.to_lowercase().is_in(MARKERS)
            is_odd = is_lost & ~is_blank & fences.can_match
            if len(odd := is_odd.arg_true()):
                most = "20004 km" if setting.is_distance else "36500 d"
                more = f" In all, {len(odd):,} fences have such a value." if len(odd) > 1 else ""
                unit = f"of {setting.unit}" if setting.unit else "and a unit"
                fault = (
                    f"The fence '{fences.ids[odd[0]]:.60}' of '{fences.name}' has"
                    f" '{text[odd[0]]:.60}' in '{setting.field}', where {name} needs a number"
                    f" {unit}, from 0 to {most}. That fence has no {name}.{more}"
                )
        if fault and fault != self._faults.get(name):
            with under(name):
                log.warning("%s", fault)
        self._faults[name] = fault
