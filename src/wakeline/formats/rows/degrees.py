"""Coordinates as people write them: `50.1N`, `8.2°`, `W 73° 58' 30"`."""

import re
from collections.abc import Mapping

import polars as pl

from wakeline.formats.rows.numbers import to_floats
from wakeline.formats.rows.series import lost

_NUMBER = r"\d+(?:[.,]\d+)?"
_ANGLE = (
    rf"^\s*(?<before>[NSEW-])?\s*(?<degrees>{_NUMBER})\s*"
    rf"(?:[°º]\s*(?:(?<minutes>{_NUMBER})\s*['\u{{2032}}\u{{2019}}]\s*"
    rf"(?:(?<seconds>{_NUMBER})\s*(?:''|[\u{{22}}\u{{2033}}\u{{201d}}])\s*)?)?)?"
    r"(?<after>[NSEW])?\s*$"
)
# By axis: what loggers call a field that holds only the hemisphere, and the negative one.
_HEMISPHERES = {
    "x": (re.compile(r"(?i)e[\W_]?w|.*lo?ng?.*(dir|hem|ref|ew)[a-z]*"), ["W", "WEST"]),
    "y": (re.compile(r"(?i)n[\W_]?s|.*lat.*(dir|hem|ref|ns)[a-z]*"), ["S", "SOUTH"]),
}


def names_hemisphere(name: str) -> bool:
    return any(look.fullmatch(name) for look, _ in _HEMISPHERES.values())


def in_hemisphere(angles: pl.Series, axis: str, columns: Mapping[str, pl.Series]) -> pl.Series:
    """Negative where a field such as `N/S` says so, whether or not they have a sign already."""
    look, negative = _HEMISPHERES[axis]
    for name in filter(look.fullmatch, columns):
        if columns[name].dtype == pl.String:
            is_negative = columns[name].str.strip_chars().str.to_uppercase().is_in(negative)
            return (-angles.abs()).zip_with(is_negative.fill_null(False), angles)
    return angles


def to_coordinates(column: pl.Series, mark: str | None) -> pl.Series:
    """Floats, from plain numbers or from angles with their signs and hemispheres."""
    numbers = to_floats(column, mark)
    if column.dtype != pl.String or (failed := lost(column, numbers)) is None:
        return numbers
    parts = column.filter(failed).str.extract_groups(_ANGLE).struct.unnest()
    degrees, minutes, seconds = (
        pl.col(name).str.replace(",", ".").cast(pl.Float64, strict=False)
        for name in ("degrees", "minutes", "seconds")
    )
    size = degrees + minutes.fill_null(0) / 60 + seconds.fill_null(0) / 3600
    is_negative = pl.any_horizontal(pl.col("before", "after").is_in(["S", "W", "-"]))
    angles = parts.select(pl.when(is_negative).then(-size).otherwise(size)).to_series()
    return numbers.scatter(failed.arg_true(), angles)
