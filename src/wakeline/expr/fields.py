"""A column of any Polars type as a value of the language."""

import polars as pl

from wakeline.core.errors import NoSuchFieldError, suggest
from wakeline.core.instants import WIDEST_SPAN, instant
from wakeline.core.schema import Schema
from wakeline.core.units import DAY
from wakeline.expr.arithmetic import to_seconds
from wakeline.expr.tree import Field
from wakeline.expr.values import Kind, Value, constant, finite


def type_of(field: Field, schema: Schema) -> pl.DataType:
    """The type of a field. Hidden columns are not fields, and so cannot be reached."""
    name, fields = field.name, schema.fields
    if name in fields:
        return fields[name]
    hint = suggest(name, fields)
    begun = [each for each in fields if each.startswith(name) and not each.isidentifier()]
    if any(each.casefold() == name.casefold() for each in fields):
        hint += " Names are case-sensitive."
    elif field.quoted:
        hint += f" Double quotes name a field; text goes in single quotes: {name!r}."
    elif name.startswith(("\N{LEFT SINGLE QUOTATION MARK}", "\N{LEFT DOUBLE QUOTATION MARK}")):
        hint = "Use straight quotes: 'text' and \"a field\"."
    elif begun:
        hint = f'A name with spaces or signs goes in double quotes: "{begun[0]}".'
    raise NoSuchFieldError(name, hint.strip())


def read_column(name: str, dtype: pl.DataType, label: str) -> Value:
    if dtype == pl.Null:
        return constant(None, Kind.NULL, label)
    # Polars would take such a name for a pattern.
    odd = name == "*" or (name.startswith("^") and name.endswith("$"))
    expr, kind = _standardise(pl.col(f"^{pl.escape_regex(name)}$" if odd else name), dtype)
    return Value(expr, kind, label, is_plain=True)


def _standardise(column: pl.Expr, dtype: pl.DataType) -> tuple[pl.Expr, Kind]:
    match dtype:
        case pl.Boolean():
            return column, Kind.BOOL
        case pl.String() | pl.Categorical() | pl.Enum() | pl.Time():
            return column.cast(pl.String), Kind.TEXT
        case pl.UInt64() | pl.Int128() | pl.UInt128() | pl.Decimal(scale=0):
            return column.cast(pl.Int128, strict=False), Kind.WIDE_INT
        case _ if dtype.is_integer():
            return column.cast(pl.Int64), Kind.INT
        case pl.Float64():
            return finite(column), Kind.FLOAT
        case _ if dtype.is_numeric():
            # By way of its digits, since a Float32 of 0.1 would widen to more than 0.1.
            return finite(column.cast(pl.String).cast(pl.Float64)), Kind.FLOAT
        case pl.Date():
            days = column.to_physical().cast(pl.Int64)
            return instant(days.clip(-WIDEST_SPAN // DAY, WIDEST_SPAN // DAY) * DAY), Kind.TIME
        case pl.Datetime(time_unit=unit):
            return instant(_microseconds(column, unit)), Kind.TIME
        case pl.Duration(time_unit=unit):
            return to_seconds(_microseconds(column, unit)), Kind.SECONDS
    return column, Kind.OTHER


def _microseconds(column: pl.Expr, unit: str) -> pl.Expr:
    ticks = column.to_physical()
    if unit == "ms":
        return (ticks.cast(pl.Int128) * 1_000).cast(pl.Int64, strict=False)
    return ticks // 1_000 if unit == "ns" else ticks
