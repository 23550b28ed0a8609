"""Text, numbers and truth values: converting a column, and finding the type that fits it."""

from collections.abc import Mapping

import polars as pl

from wakeline.core.columns import INSTANT
from wakeline.core.schema import as_text
from wakeline.formats.rows.numbers import LONGEST_WHOLE, is_code, plain_digits, to_floats, to_ints
from wakeline.formats.rows.series import ends, is_marker, lost, null_where, sample_of, written

TYPES: Mapping[str, pl.DataType] = {
    "text": pl.String(),
    "int": pl.Int64(),
    "float": pl.Float64(),
    "bool": pl.Boolean(),
    "time": INSTANT,
    "binary": pl.Binary(),
}

_TRUTHS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0"), False),
}
_NOT_A_WORD = r"(?i)^\s*([-+]?\d+([.,]\d+)?|true|false|\d{4}-\d\d-\d\d([T ].*)?)\s*$"


def to_text(column: pl.Series) -> pl.Series:
    kind = column.dtype
    if kind == pl.String:
        return column
    if kind.is_nested():
        wrapped = column.alias("v").to_frame().to_struct().struct.json_encode()
        text = wrapped.str.strip_prefix('{"v":').str.strip_suffix("}")
        return null_where(text, column.is_null()).alias(column.name)
    if kind == pl.Binary:
        return column.bin.encode("hex")
    if isinstance(kind, pl.Duration):
        return column.dt.to_string("iso")
    if isinstance(kind, pl.Datetime):
        return column.dt.to_string("%Y-%m-%dT%H:%M:%S%.f" + ("%:z" if kind.time_zone else ""))
    if kind.is_float() or kind.is_decimal():
        value = pl.lit(column).fill_nan(None) if kind.is_float() else pl.lit(column)
        return pl.select(as_text(value, kind).alias(column.name)).to_series()
    return column.cast(pl.String)


def convert(column: pl.Series, kind: str, mark: str | None = None) -> pl.Series:
    """A column as a type other than `time`. What does not fit is null."""
    if column.dtype == pl.Null:
        return column.cast(TYPES[kind])
    if kind == "text":
        return to_text(column)
    if kind == "binary":
        return column if column.dtype == pl.Binary else to_text(column).cast(pl.Binary)
    if kind == "bool":
        if column.dtype == pl.Boolean:
            return column
        words = to_text(column).str.strip_chars().str.to_lowercase()
        return words.replace_strict(_TRUTHS, default=None, return_dtype=pl.Boolean)
    if not column.dtype.is_numeric():
        column = to_text(column)
    return to_ints(column, mark) if kind == "int" else to_floats(column, mark)


def unfit_for_float(column: pl.Series) -> pl.Series | None:
    """Which values are codes that a float would spoil, if any can be."""
    if column.dtype == pl.String:
        return is_code(column)
    if column.dtype.is_integer() and _has_long_numbers(column):
        return column.cast(pl.Float64).abs() > LONGEST_WHOLE
    return None


def from_text(text: pl.Series, mark: str | None) -> pl.Series:
    """Untyped text as the numbers or truth values that all of it is, or else unchanged."""
    sample = written(sample_of(text))
    if sample.is_empty():
        sample = written(text.drop_nulls().unique())
    if sample.is_empty():
        return text
    if _are_truths(sample):
        return convert(text, "bool") if _are_truths(written(text.drop_nulls().unique())) else text
    if to_floats(sample, mark).has_nulls() or is_code(text).any():
        return text
    if not plain_digits(sample, mark).str.contains("[.eE]").any():
        whole = text.cast(pl.Int64, strict=False)
        if (failed := lost(text, whole)) is None:
            return whole
        rest = plain_digits(written(text.filter(failed)), mark)
        if not rest.cast(pl.Int64, strict=False).has_nulls():
            return to_ints(text, mark)
    numbers = to_floats(text, mark)
    failed = lost(text, numbers)
    return numbers if failed is None or is_marker(text.filter(failed)).all() else text


def has_other_types(text: pl.Series) -> bool:
    """Whether some values would be numbers, truth values or times, were it not for the others."""
    sample = sample_of(text)
    return bool((sample.str.contains(_NOT_A_WORD) & ~is_code(sample)).any())


def widened(column: pl.Series, *, long_as_text: bool) -> pl.Series:
    """A column that its format typed, as the one type of its kind that steps work with."""
    kind = column.dtype
    if kind.is_integer() or (isinstance(kind, pl.Decimal) and kind.scale == 0):
        whole = column.cast(pl.Int64, strict=False)
        too_long = lost(column, whole) is not None or (long_as_text and _has_long_numbers(whole))
        return column.cast(pl.String) if too_long else whole
    if kind.is_numeric():
        return to_floats(column)
    if kind in (pl.Null, pl.Categorical, pl.Enum):
        return column.cast(pl.String)
    return column


def _has_long_numbers(whole: pl.Series) -> bool:
    return any(abs(end) > LONGEST_WHOLE for end in ends(whole))


def is_truth(text: pl.Series) -> pl.Series:
    return text.str.strip_chars().str.to_lowercase().is_in(["true", "false"])


def _are_truths(text: pl.Series) -> bool:
    return is_truth(text).all()
