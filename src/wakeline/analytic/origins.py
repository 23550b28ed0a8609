"""Traces a frame function's results to the rows that it was given, and so to their index."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from wakeline.core.columns import HIDDEN
from wakeline.core.connector import Table

# Int64: the frame's number in the high bits, and the row's position in it in the low ones.
ORIGIN = f"{HIDDEN}origin"
_ROWS_A_FRAME = 2**40


def is_pandas(frame: Any) -> bool:
    return hasattr(frame, "iloc")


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
        return (
            table.set_axis(self._positions).reindex(range(len(self._index))).set_axis(self._index)
        )

    def _is_unchanged(self, field: str) -> bool:
        if self._read is None or field not in self._results or field not in self._read.rows:
            return field in self._results
        before = self._read.rows
        rows = before[ORIGIN].search_sorted(self._results[ORIGIN])
        return before[field].gather(rows).equals(self._results[field])
