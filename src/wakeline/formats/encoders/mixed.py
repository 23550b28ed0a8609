"""Fields that have had values of several types. Each value is written as it was sent."""

from collections.abc import Set
from itertools import groupby

import numpy as np
import orjson
import polars as pl

from wakeline.core.frames import frame_of, only, with_series
from wakeline.core.schema import Schema

# Longer whole numbers stay text, since most readers of JSON would lose their last digits.
_BARE = r"^(-?(0|[1-9][0-9]{0,14})(\.[0-9]*[1-9])?(e[-+]?[0-9]{1,2})?|true|false)$"
_LARGEST_WHOLE = 2.0**53


def for_cells(fields: pl.DataFrame, schema: Schema) -> pl.DataFrame:
    """For CSV, where only the `.0` of a whole number is in the way."""
    floats = [fields[name] for name in _among(fields, schema) if fields[name].dtype == pl.Float64]
    return with_series(fields, *map(_without_point_zero, floats)) if floats else fields


def for_json(fields: pl.DataFrame, schema: Schema) -> tuple[pl.DataFrame, set[str]]:
    """The fields, and the names of those among them that are JSON text already."""
    spelled: set[str] = set()
    for name in _among(fields, schema):
        column = fields[name]
        if column.dtype == pl.Float64:
            column = _without_point_zero(column)
            spelled |= {name} if column.dtype == pl.String else set()
        elif column.dtype == pl.String and (is_bare := column.str.contains(_BARE)).any():
            quoted = _members(column.alias("v").to_frame()).str.strip_prefix('"v":')
            column = column.zip_with(is_bare.fill_null(False), quoted)
            spelled.add(name)
        fields = with_series(fields, column)
    return fields, spelled


def objects(fields: pl.DataFrame, spelled: Set[str]) -> pl.Series:
    """Each row as JSON. Polars gives a column one type, so the members are joined here."""
    members = []
    for is_spelled, names in groupby(fields.columns, spelled.__contains__):
        if is_spelled:
            members += [f"{orjson.dumps(n).decode()}:" + fields[n].fill_null("null") for n in names]
        else:
            members.append(_members(only(fields, names)))
    parts = frame_of(each.alias(str(number)) for number, each in enumerate(members))
    return parts.select("{" + pl.concat_str(pl.all(), separator=",") + "}").to_series()


def unquoted(records: pl.Series, mixed: Set[str]) -> pl.Series:
    """Rows as JSON, with numbers and truth values bare again in fields that made them text."""
    if not mixed:
        return records
    names = "|".join(pl.escape_regex(orjson.dumps(name).decode()) for name in sorted(mixed))
    return records.str.replace_all(f'([{{,](?:{names}):)"{_BARE[1:-1]}"', "${1}${2}")


def _among(fields: pl.DataFrame, schema: Schema) -> list[str]:
    return [name for name in schema.mixed if name in fields] if fields.height else []


def _members(fields: pl.DataFrame) -> pl.Series:
    return fields.to_struct().struct.json_encode().str.slice(1).str.strip_suffix("}")


def _without_point_zero(floats: pl.Series) -> pl.Series:
    """As they are if none is whole, as whole numbers if all are, and else as text."""
    values = floats.to_numpy()
    is_whole = (values == np.floor(values)) & (np.abs(values) <= _LARGEST_WHOLE)
    if not (count := np.count_nonzero(is_whole)):
        return floats
    if count == floats.count():
        return floats.cast(pl.Int64)
    text = floats.cast(pl.String).str.strip_suffix(".0")
    return text.zip_with(pl.Series(np.isfinite(values)), text.clear(1))
