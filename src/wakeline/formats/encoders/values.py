"""Values of any type, in the few types that a text format has."""

import polars as pl

# A float holds every decimal of up to this many digits.
FLOAT_DIGITS = 15


def as_json_value(value: pl.Expr, kind: pl.DataType) -> pl.Expr:
    """A number, text or truth value, or lists and objects of those."""
    match kind:
        case pl.Datetime():
            utc = value.dt.convert_time_zone("UTC") if kind.time_zone else value
            return utc.dt.replace_time_zone(None).dt.to_string("%Y-%m-%dT%H:%M:%S%.fZ")
        case pl.Time():
            return value.dt.to_string("%H:%M:%S%.f")
        case pl.Duration():
            return value.dt.to_string("iso")
        case pl.Binary():
            return value.bin.encode("hex")
        case pl.Decimal() if kind.precision <= FLOAT_DIGITS:
            return value.cast(pl.Float64)
        case pl.Decimal() | pl.Date() | pl.Categorical() | pl.Enum() | pl.Null():
            return value.cast(pl.String)
        case pl.List():
            return value.list.eval(as_json_value(pl.element(), _instance(kind.inner)))
        case pl.Array():
            return as_json_value(value.arr.to_list(), pl.List(kind.inner))
        case pl.Map():
            entry = pl.Struct({"key": kind.key, "value": kind.value})
            return as_json_value(value.map.entries(), pl.List(entry))
        case pl.Struct() if kind.fields:
            return value.struct.with_fields(
                as_json_value(pl.field(each.name), _instance(each.dtype)) for each in kind.fields
            )
        case pl.BaseExtension():
            return as_json_value(value.ext.storage(), _instance(kind.ext_storage()))
    return value


def as_cell(value: pl.Expr, kind: pl.DataType) -> pl.Expr:
    """A number, text or truth value. Lists and objects become JSON text."""
    if isinstance(kind, pl.BaseExtension):
        return as_cell(value.ext.storage(), _instance(kind.ext_storage()))
    plain = as_json_value(value, kind)
    if not kind.is_nested():
        return plain
    # Polars encodes only objects, so the value is wrapped in one and cut out again.
    wrapped = pl.struct(plain.alias("v")).struct.json_encode()
    return pl.when(value.is_not_null()).then(wrapped.str.slice(len('{"v":')).str.head(-1))


def _instance(kind: pl.DataType | type[pl.DataType] | pl.datatypes.DataTypeClass) -> pl.DataType:
    return kind if isinstance(kind, pl.DataType) else kind()
