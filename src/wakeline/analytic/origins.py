"""Traces a frame function's results to the rows that it was given, for their index and types."""

from collections.abc import Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from wakeline.core.columns import HIDDEN
from wakeline.core.connector import Table

# Int64: the frame's number in the high bits, and the row's position in it in the low ones.
ORIGIN = f"{HIDDEN}origin"
_ROWS_A_FRAME = 2**40
_EXACT_IN_A_FLOAT = 2**53


def is_pandas(frame: Any) -> bool:
    return hasattr(frame, "iloc")


def to_pandas(fields: pl.DataFrame) -> Any:
    """pandas makes floats of whole numbers with nulls, which long ones must not be."""
    table = fields.to_pandas()
    for column in fields:
        if column.dtype.is_integer() and column.has_nulls() and _is_long(column.drop_nulls()):
            numbers = column.fill_null(0).to_pandas().astype("Int64")
            table[column.name] = numbers.mask(column.is_null().to_numpy())
    return table


def _is_long(numbers: Any) -> bool:
    return bool(((numbers > _EXACT_IN_A_FLOAT) | (numbers < -_EXACT_IN_A_FLOAT)).any())


def numbered(table: Table, frame: int) -> Table:
    """The rows of a frame, each with its ORIGIN."""
    dropped = table.rejects.filter("dropped")["place"].str.extract(r"(\d+)$").cast(pl.Int64) - 1
    kept = np.delete(np.arange(table.rows.height + len(dropped)), dropped.to_numpy())
    rows = table.rows.with_columns(pl.Series(ORIGIN, kept + frame * _ROWS_A_FRAME))
    return replace(table, rows=rows, schema=table.schema.with_columns({ORIGIN: pl.Int64()}))


class Origins:
    def __init__(self, given: Sequence[Any], results: pl.DataFrame, read: Table | None) -> None:
        """`read` is a lone frame as the tool got it."""
        self._given, self._results, self._read = given, results, read
        # Of all frames in a row. None if there is no index to keep, as for a summary.
        self._index: Any = None
        if ORIGIN in results and all(map(is_pandas, given)):
            first, *others = (each.index for each in given)
            self._index = first.append(others) if others else first
            frames, rows = np.divmod(results[ORIGIN].to_numpy(), _ROWS_A_FRAME)
            self._positions = np.cumsum([0, *map(len, given)])[frames] + rows

    def restored(self, table: Any, retyped: Set[str]) -> Any:
        """The results, with each column that only passed through as it was given."""
        frame, read = self._given[0], self._read
        if len(self._given) > 1:
            return self._with_common_types(table, retyped)
        if read is None or ORIGIN not in self._results or self._results[ORIGIN].has_nulls():
            return table
        if not (is_pandas(frame) or isinstance(frame, pl.DataFrame)):
            return table
        keys, positions = read.schema.keys, self._results[ORIGIN].to_numpy()
        # The keys come back as they were understood.
        parsed = {keys.x, keys.y, keys.z, keys.geometry, *keys.time, *keys.end_time, *retyped}
        for name in set(frame.columns) & set(table.columns) & set(read.schema.fields):
            given = frame[name]
            if name in parsed and (name in retyped or not _is_zoned(given.dtype)):
                continue
            if table[name].dtype == given.dtype and given.dtype != object:
                continue
            if given.dtype == "geometry" or not self._is_unchanged(name, check_dtypes=True):
                continue
            if is_pandas(frame) and is_pandas(table):
                table[name] = given.take(positions).set_axis(table.index)
            elif not is_pandas(table):
                table = table.with_columns(given.gather(positions))
        return table

    def _with_common_types(self, table: Any, retyped: Set[str]) -> Any:
        """Merged frames keep a type of numbers or truth values on which they agree."""
        for name in set(table.columns) - retyped if self._index is not None else ():
            kind, *others = {each[name].dtype for each in self._given if name in each} or {None}
            if not others and str(kind).startswith(("Int", "Float", "boolean")):
                table[name] = table[name].astype(kind)
        return table

    def indexed(self, table: Any) -> Any:
        """The results in pandas, each with the label of its row."""
        if self._index is None:
            return table
        # A level was read as a field. As both, pandas could not group or sort by it.
        levels = [
            str(name)
            for name in self._index.names
            if name is not None and name not in self._given[0] and self._is_unchanged(str(name))
        ]
        return table.drop(columns=levels).set_axis(self._index.take(self._positions))

    def with_gaps(self, table: Any, rejected: int) -> Any:
        """Where labels repeat, pandas matches them by position or else gives a rejected row the
        value of its namesake. So there a rejected row keeps its place, with no values."""
        if self._index is None or self._index.is_unique:
            return table
        if not len(table) == len(np.unique(self._positions)) == len(self._index) - rejected:
            return table
        whole = table.select_dtypes("int64").items()
        table = table.astype({name: "Int64" for name, values in whole if _is_long(values)})
        return (
            table.set_axis(self._positions).reindex(range(len(self._index))).set_axis(self._index)
        )

    def _is_unchanged(self, field: str, *, check_dtypes: bool = False) -> bool:
        if self._read is None or field not in self._results or field not in self._read.rows:
            return field in self._results
        before = self._read.rows
        rows = before[ORIGIN].search_sorted(self._results[ORIGIN])
        return before[field].gather(rows).equals(self._results[field], check_dtypes=check_dtypes)


def _is_zoned(kind: Any) -> bool:
    return bool(getattr(kind, "tz", None) or getattr(kind, "time_zone", None))
