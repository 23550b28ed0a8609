"""Lets a step's rows and the changes of its board take turns, in the order they arrived."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import polars as pl

from wakeline.core.board import AS_OF
from wakeline.core.columns import ID, NOW, ORDER
from wakeline.core.kernel import Ints, ints
from wakeline.engine.updates import Updates

Work = Callable[[pl.DataFrame, int], pl.DataFrame]
Retest = Callable[[int, int], pl.DataFrame]

_FEWEST_CHANGES_A_TURN = 256


def in_previews(
    rows: pl.DataFrame, changes: pl.DataFrame, now: int, updates: Updates, work: Work
) -> Iterator[pl.DataFrame]:
    """For an operator that only looks: it sees many changes at once, each row as of its turn."""
    as_of, board = _changes_before(rows, changes), updates.following.board
    start = done = 0
    while start < changes.height:
        # About one version of each id a turn, so that a row meets few that are not its own.
        size = max(board.current.height, _FEWEST_CHANGES_A_TURN)
        turn = changes.slice(start, size)
        is_last = start + size >= changes.height
        end = rows.height if is_last else int(np.searchsorted(as_of, start + size, side="right"))
        if end > done:
            board.preview(turn)
            part = rows[done:end].with_columns(pl.Series(AS_OF, as_of[done:end] - start))
            yield work(part, part[NOW][-1])
        updates.apply(turn)
        start, done = start + size, end
    yield work(rows.clear(), now)


def one_at_a_time(
    rows: pl.DataFrame,
    boards: Sequence[tuple[Updates, pl.DataFrame]],
    now: int,
    work: Work,
    retest: Retest,
) -> Iterator[pl.DataFrame]:
    """For an operator that retests its tracks. Ids that arrive together change together."""
    every = pl.concat(
        changes.select(NOW, ORDER, ID, board=number).with_row_index("change")
        for number, (_, changes) in enumerate(boards)
    ).sort(NOW, ORDER, maintain_order=True)
    rows_before = np.searchsorted(_changes_before(rows, every), np.arange(every.height), "right")
    turns = every.with_columns(rows=pl.Series(rows_before)).with_columns(
        version=pl.col(ID).cum_count().over(NOW, "rows", "board", ID)
    )
    together = turns.select(pl.struct(NOW, "rows", "version").rle_id()).to_series()
    board, change = ints(every["board"]), ints(every["change"])
    done = 0
    for turn in np.split(np.arange(every.height), np.flatnonzero(np.diff(together)) + 1):
        at, end = every[NOW][int(turn[0])], int(rows_before[turn[0]])
        yield work(rows[done:end], at)
        differs = [
            updates.apply(changes[own])
            for number, (updates, changes) in enumerate(boards)
            if len(own := change[turn][board[turn] == number])
        ]
        if any(differs):
            yield retest(at, every[ORDER][int(turn[-1])])
        done = end
    yield work(rows[done:], now)


def _changes_before(rows: pl.DataFrame, changes: pl.DataFrame) -> Ints:
    """For each row, how many changes came before it. A row's own change comes before it."""
    both = pl.concat([changes.select(NOW, ORDER, change=1), rows.select(NOW, ORDER, change=0)])
    counted = both.sort(NOW, ORDER, maintain_order=True).with_columns(
        count=pl.col("change").cum_sum()
    )
    return ints(counted.filter(change=0)["count"])
