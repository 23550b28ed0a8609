"""A table of state as the checkpoint stores it, which the process that has the state can make."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from wakeline.engine.keyed.deques import RECORDS
from wakeline.store.packed import PackedTable
from wakeline.store.state import blobs_of

# What one more frame costs to keep and to read, in rows.
_ROWS_A_TABLE = 50


class Encoded(NamedTuple):
    blobs: Sequence[bytes]
    cost: int


def encoded(table: pl.DataFrame | PackedTable | Encoded) -> Encoded:
    return table if isinstance(table, Encoded) else Encoded(blobs_of(table), cost_of(table))


def cost_of(table: pl.DataFrame | PackedTable) -> int:
    """In rows. Each record of a deque counts as one, as it does in the size of its state."""
    lists = (table.columns if isinstance(table, PackedTable) else table.to_dict()).get(RECORDS)
    records = int(lists.list.len().sum()) if isinstance(lists, pl.Series) else 0
    return table.height + records + _ROWS_A_TABLE
