"""Sorts in memory while the rows fit, and else by way of runs on disk."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing

import polars as pl

from wakeline.core.room import buffer_bytes, size_of
from wakeline.engine.sorting.frames import count_before, in_order
from wakeline.engine.sorting.runs import MOST_RUNS_MERGED, Run, SpillFile

Frames = Generator[pl.DataFrame, None, None]

# A round of a merge reads this share of the buffer.
_ROUNDS_A_BUFFER = 4


class Sorter:
    """Ties stay in the order in which they were added. With no keys, all rows do."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._held: list[pl.DataFrame] = []
        self._size = 0
        self._file: SpillFile | None = None
        self._runs: list[Run] = []

    def add(self, rows: pl.DataFrame) -> None:
        if rows.height:
            if self._size >= buffer_bytes():
                self._spill()
            self._held.append(rows)
            self._size += size_of(rows)

    def release(self, until: int) -> Frames:
        """The rows up to a value of the one key, unless they are too few to be worth a sort."""
        if self._runs or not self._held:
            return
        due = sum(int((rows[self._keys[0]] <= until).sum()) for rows in self._held)
        if due * 2 >= sum(map(len, self._held)):
            rows = in_order(self._take_held(), self._keys)
            self.add(rows.slice(due))
            yield rows.head(due)

    def drain(self) -> Frames:
        """All rows that are left, in frames that each fit in memory."""
        with closing(self):
            if self._runs:
                self._spill()
                yield from merged(self._runs)
            elif self._held:
                yield in_order(self._take_held(), self._keys)

    def close(self) -> None:
        self._held, self._runs = [], []
        if self._file:
            self._file.close()

    def _take_held(self) -> pl.DataFrame:
        held, self._held, self._size = self._held, [], 0
        return joined(held)

    def _spill(self) -> None:
        self._file = self._file or SpillFile()
        self._runs.append(self._file.write([in_order(self._take_held(), self._keys)], self._keys))


def joined(frames: Iterable[pl.DataFrame]) -> pl.DataFrame:
    frames = list(frames)
    return pl.concat(frames, how="vertical_relaxed") if frames else pl.DataFrame()


def merged(runs: Sequence[Run]) -> Frames:
    """The rows of runs that have the same keys, in order. Of ties, an earlier run's come first."""
    runs = [run for run in runs if run.blocks]
    with ExitStack() as stack:
        while len(runs) > MOST_RUNS_MERGED:
            file, keys = stack.enter_context(closing(SpillFile())), runs[0].firsts.columns
            starts = range(0, len(runs), MOST_RUNS_MERGED)
            runs = [file.write(_merged(runs[at : at + MOST_RUNS_MERGED]), keys) for at in starts]
        yield from _merged(runs)


def _merged(runs: Sequence[Run]) -> Frames:
    """Blocks are read in the order of their first rows. What comes before the next may leave."""
    blocks = [(run, block) for run in runs for block in run.blocks]
    firsts = joined(run.firsts for run in runs)
    keys = firsts.columns
    turns = list(range(len(blocks)))
    if keys:
        turns = firsts.select(pl.arg_sort_by(keys, maintain_order=True)).to_series().to_list()

    waiting: dict[int, pl.DataFrame] = {}
    fresh, most = 0, buffer_bytes() // _ROUNDS_A_BUFFER
    for number in turns:
        run, block = blocks[number]
        if fresh >= most:
            fresh, due, bound = 0, [], firsts.slice(number, 1)
            for each in sorted(waiting):
                rows = waiting.pop(each)
                count = count_before(rows, bound, or_equal=each < number) if keys else len(rows)
                due.append(rows.head(count))
                if count < rows.height:
                    waiting[each] = rows.slice(count)
            yield in_order(joined(due), keys)
        waiting[number] = run.read(block)
        fresh += block.size
    if waiting:
        yield in_order(joined(waiting[each] for each in sorted(waiting)), keys)
