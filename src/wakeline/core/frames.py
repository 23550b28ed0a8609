"""Plain changes to frames, done directly.

`with_columns`, `drop`, `gather` and the like plan a query, which takes longer than the work on a
few thousand rows does. A live step makes hundreds of such calls, so that even Polars' checks of
their arguments count. This is the one module that goes round those, to the objects that they wrap.
"""

from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray
from polars._plr import PyDataFrame, PySeries
from polars.datatypes import numpy_type_to_constructor

T = TypeVar("T", pl.DataFrame, pl.Series)

# Rows. Polars hands the columns of a frame to other threads, however short they are.
WORTH_THREADS = 2_000


def series_of(name: str, values: NDArray[Any], *, nan_to_null: bool = False) -> pl.Series:
    """`pl.Series` of a flat array, whose checks take ten times as long as the making."""
    if (make := _maker_of(values.dtype)) is None:
        return pl.Series(name, values)
    if not (values.flags.c_contiguous and values.flags.aligned):
        values = values.copy()
    return pl.Series._from_pyseries(make(name, values, nan_to_null))


@cache
def _maker_of(kind: np.dtype[Any]) -> Callable[..., Any] | None:
    if not (kind.kind in "biuf" and kind.isnative):
        return None
    return numpy_type_to_constructor(np.empty(0, kind), np.dtype(kind.name).type)


def from_arrow(array: Any) -> pl.Series:
    """Of text or bytes. `pl.Series` would import `pyarrow.compute`, which slows every start."""
    return pl.Series._from_pyseries(PySeries.from_arrow("", array))


def frame_of(columns: Iterable[pl.Series]) -> pl.DataFrame:
    """Of named columns that are equally long."""
    return pl.DataFrame._from_pydf(PyDataFrame([each._s for each in columns]))


def only(rows: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
    names = list(names)
    return rows._from_pydf(rows._df.select(names)) if names else pl.DataFrame()


def with_series(rows: pl.DataFrame, *columns: pl.Series) -> pl.DataFrame:
    """Each takes the place of the column of its name, or else goes at the end."""
    inner, new = rows._df.clone(), []
    names = inner.columns()
    for column in columns:
        if (name := column._s.name()) in names:
            inner.replace_column(names.index(name), column._s)
        else:
            new.append(column._s)
    if new:
        inner.hstack_mut(new)
    return rows._from_pydf(inner)


def without(rows: pl.DataFrame, name: str) -> pl.DataFrame:
    rows = rows.clone()
    rows.drop_in_place(name)
    return rows


def rows_at(rows: T, positions: NDArray[np.integer[Any]]) -> T:
    if len(rows) == len(positions) == 1 and not positions[0]:
        return rows.clone()
    at = series_of("", positions.astype(np.uint32))._s
    if isinstance(rows, pl.Series):
        return rows._from_pyseries(rows._s.gather_with_series(at))
    inner = rows._df
    if len(positions) >= WORTH_THREADS:
        return rows._from_pydf(inner.gather_with_series(at))
    # One call for all columns. It may copy them first, so not for a long frame.
    if 0 < inner.height() < WORTH_THREADS and inner.width() > 1:
        return rows._from_pydf(inner.to_struct("", []).gather_with_series(at).struct_unnest())
    return rows._from_pydf(PyDataFrame([c.gather_with_series(at) for c in inner.get_columns()]))


def repeated(name: str, value: int, length: int) -> pl.Series:
    return series_of(name, np.full(length, value, np.int64))


def null_where(column: pl.Series, is_null: NDArray[np.bool_]) -> pl.Series:
    return _null(column.name, column.dtype).zip_with(series_of("", is_null), column)


def nulls(name: str, kind: pl.DataType, length: int) -> pl.Series:
    return _null(name, kind).new_from_index(0, length)


@lru_cache(maxsize=4096)
def _null(name: str, kind: pl.DataType) -> pl.Series:
    return _null("", kind).alias(name) if name else pl.Series(dtype=kind).clear(1)


def lists_of(values: pl.Series, counts: NDArray[np.integer[Any]]) -> pl.Series:
    """The values in turn, in lists of these lengths. In place of an empty list there is null."""
    owners = pl.Series("owner", np.repeat(np.arange(len(counts)), counts)).set_sorted()
    lists = frame_of([owners, values]).group_by("owner", maintain_order=True).agg(values.name)
    own = pl.Series(np.cumsum(counts > 0, dtype=np.uint32) - 1)
    return lists[values.name].rechunk()[own.set(pl.Series(counts == 0), None)]


def starts_run(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether each differs from the one before it. The first does."""
    flags = np.empty(len(values), np.bool_)
    flags[:1], flags[1:] = True, values[1:] != values[:-1]
    return flags


def has_value(column: pl.Series) -> NDArray[np.bool_]:
    if (missing := column.null_count()) in (0, len(column)):
        return np.full(len(column), not missing)
    # NumPy shows null as NaN.
    if column.dtype == pl.Float64 and (is_nan := np.isnan(column.to_numpy())).sum() == missing:
        found: NDArray[np.bool_] = ~is_nan
        return found
    return column.is_not_null().to_numpy()
