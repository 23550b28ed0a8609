"""Answers of the fence index: columns whose first is the row, and whose second is the fence."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wakeline.core.kernel import Floats, Indexes, Ints

# Rows taken at a time, so that their candidates stay in the processor's cache.
_BLOCK = 16_384

Columns = tuple[NDArray[Any], ...]


class Pairs(NamedTuple):
    row: Indexes
    fence: Indexes


class Near(NamedTuple):
    row: Indexes
    fence: Indexes
    distance: Floats


def in_blocks(find: Callable[..., Columns], *columns: NDArray[Any], threads: int = 1) -> Columns:
    """What `find` gives for a block of rows at a time. Its first column is the row."""

    def block(start: int) -> Columns:
        row, *rest = find(*(column[start : start + _BLOCK] for column in columns))
        return row + start, *rest

    # The first goes alone, since it may have to build a grid.
    first, starts = block(0), range(_BLOCK, len(columns[0]), _BLOCK)
    if threads == 1 or len(starts) < threads:
        return joined([first, *map(block, starts)])
    with ThreadPoolExecutor(threads) as pool:
        return joined([first, *pool.map(block, starts)])


def joined(blocks: Iterable[Columns]) -> Columns:
    return tuple(np.concatenate(parts) for parts in zip(*blocks, strict=True))


def within_reach(row: Indexes, fence: Indexes, gap: Floats, *, metres: float) -> Near:
    """Each pair within reach once, in order, with its least gap."""
    close = np.flatnonzero(gap <= metres)
    key = pair_key(row.take(close), fence.take(close))
    order = np.argsort(key, kind="stable")
    key, gap = key.take(order), gap.take(close.take(order))
    first = np.flatnonzero(np.diff(key, prepend=-1))
    least = gap if len(first) == len(key) else np.minimum.reduceat(gap, first)
    return Near(*row_and_fence(key.take(first)), np.maximum(least, 0.0))


def pair_key(row: Ints | Indexes, fence: Indexes) -> Ints:
    return row.astype(np.int64) << 32 | fence


def row_and_fence(key: Ints) -> tuple[Indexes, Indexes]:
    return (key >> 32).astype(np.int32), (key & 0xFFFFFFFF).astype(np.int32)
