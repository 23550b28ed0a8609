"""Sorting one frame, and finding a place in a sorted one."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from wakeline.core.columns import TIME, TRACK, X, Y, is_hidden
from wakeline.core.kernel import Ints

# By field, the hidden column that has the same values, and the field's type.
Twins = Mapping[str, tuple[str, pl.DataType]]

_WORD_BITS = 64


def in_order(rows: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """Ties stay as they are, and nulls come first."""
    if not keys or rows.height < 2:
        return rows
    if not _is_one_number(rows, keys):
        return rows.sort(keys, maintain_order=True)
    if rows[keys[0]].is_sorted():
        return rows
    slim, twins = without_twins(rows)
    return with_twins(slim.rechunk().gather(_places(rows[keys[0]].to_numpy())), twins)


def count_before(rows: pl.DataFrame, bound: pl.DataFrame, *, or_equal: bool) -> int:
    """How many sorted rows come before the one row of keys in `bound`."""
    if _is_one_number(rows, bound.columns) and (value := bound.item()) is not None:
        numbers = rows[bound.columns[0]].to_numpy()
        return int(np.searchsorted(numbers, value, side="right" if or_equal else "left"))
    before = pl.lit(or_equal)
    for key in reversed(bound.get_columns()):
        own, other = pl.col(key.name), pl.lit(key).first()
        is_less = (own < other).fill_null(own.is_null() & other.is_not_null())
        before = is_less | (own.eq_missing(other) & before)
    return int(rows.select(before.sum()).item())


def without_twins(rows: pl.DataFrame) -> tuple[pl.DataFrame, Twins]:
    """Blank the fields that a key column repeats. Of bare positions, that is half of each row."""
    keys = [rows[name] for name in (TRACK, TIME, X, Y) if name in rows]
    twins = {}
    for field in rows:
        if is_hidden(field.name) or field.dtype not in (pl.String, pl.Float64, pl.Datetime):
            continue
        values = field.to_physical()
        for key in keys:
            if key.dtype == values.dtype and key[0] == values[0] and key.equals(values):
                twins[field.name] = key.name, field.dtype
                break
    return rows.with_columns(pl.lit(None).alias(name) for name in twins), twins


def with_twins(rows: pl.DataFrame, twins: Twins) -> pl.DataFrame:
    filled = {name: rows[key].cast(kind).alias(name) for name, (key, kind) in twins.items()}
    return pl.DataFrame([filled.get(column.name, column) for column in rows])


def _is_one_number(rows: pl.DataFrame, keys: Sequence[str]) -> bool:
    return len(keys) == 1 and rows[keys[0]].dtype == pl.Int64 and not rows[keys[0]].has_nulls()


def _places(numbers: Ints) -> pl.Series:
    """A stable argsort. With each row's place in its low bits, a plain sort is one, and faster."""
    least, bits = int(numbers.min()), (len(numbers) - 1).bit_length()
    above = (numbers - least).view(np.uint64)
    excess = max((int(numbers.max()) - least).bit_length() + bits - _WORD_BITS, 0)
    packed = above >> np.uint64(excess)
    packed <<= np.uint64(bits)
    packed |= np.arange(len(numbers), dtype=np.uint64)
    packed.sort()
    places = (packed & np.uint64(2**bits - 1)).astype(np.uint32)
    if excess:
        # All but their last bits are in order, which a merge sort is quick to finish.
        places = places[np.argsort(above[places], kind="stable")]
    return pl.Series(places)
