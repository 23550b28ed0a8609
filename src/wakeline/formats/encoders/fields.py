"""The columns that an output shows, and their names."""

from collections.abc import Callable, Collection, Container
from itertools import count

import polars as pl

from wakeline.core.frames import frame_of
from wakeline.core.schema import Schema
from wakeline.geo.encode import to_wkt


def fields_of(rows: pl.DataFrame, schema: Schema) -> list[pl.Series]:
    return [rows.get_column(name) for name in schema.fields]


def fields_with_wkt(rows: pl.DataFrame, schema: Schema) -> pl.DataFrame:
    """The user's fields, and the geometry as text where they do not spell it out."""
    fields = fields_of(rows, schema)
    if schema.has("position") and not schema.geometry_in_fields:
        fields.append(to_wkt(rows).alias(free_name("geometry", schema.fields)))
    return frame_of(fields)


def free_name(wanted: str, taken: Container[str]) -> str:
    """`wanted`, or else the first of `wanted_1`, `wanted_2` and so on that is not taken."""
    if wanted not in taken:
        return wanted
    return next(name for n in count(1) if (name := f"{wanted}_{n}") not in taken)


def distinct_names(
    names: Collection[str], longest: int | None = None, clean: Callable[[str], str] = str
) -> dict[str, str]:
    """A name for each field, of up to `longest` bytes, that is unique whatever its case."""

    def shortened(name: str, ending: str = "") -> str:
        room = longest and longest - len(ending)
        return clean(name.encode()[:room].decode(errors="ignore") + ending) or "field"

    chosen: dict[str, str] = {}
    taken: set[str] = set()
    # Names that fit come first, so that no shortened name takes one of theirs.
    for name in sorted(names, key=lambda name: shortened(name) != name):
        if shortened(name).lower() not in taken:
            chosen[name] = shortened(name)
            taken.add(chosen[name].lower())
    for name in names:
        if name not in chosen:
            numbered = (shortened(name, f"_{n}") for n in count(1))
            chosen[name] = next(each for each in numbered if each.lower() not in taken)
            taken.add(chosen[name].lower())
    return {name: chosen[name] for name in names}


def convert(fields: pl.DataFrame, rule: Callable[[pl.Expr, pl.DataType], pl.Expr]) -> pl.DataFrame:
    """Apply a rule to each column by position, since Polars reads some names as patterns."""
    changes = []
    for number, (name, kind) in enumerate(zip(fields.columns, fields.dtypes, strict=True)):
        if (changed := rule(value := pl.nth(number), kind)) is not value:
            changes.append(changed.alias(name))
    return fields.with_columns(changes) if changes else fields
