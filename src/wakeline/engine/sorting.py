"""A stable sort of more rows than fit in memory: sorted runs on disk, merged block by block."""

import io
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import polars as pl

from wakeline.core.columns import TIME, TRACK, X, Y, is_hidden
from wakeline.core.errors import RunError
from wakeline.core.kernel import Ints
from wakeline.core.spill import SCRATCH, buffer_bytes, scratch_folder, size_of

# By field, the hidden column that has the same values, and the field's type.
_Twins = Mapping[str, tuple[str, pl.DataType]]

Frames = Generator[pl.DataFrame, None, None]

_WORD_BITS = 64
# A merge holds a block of each of its runs.
MOST_RUNS_MERGED = 128
_FEWEST_ROWS_A_BLOCK = 4
# A round of a merge reads this share of the buffer.
_ROUNDS_A_BUFFER = 4


class Block(NamedTuple):
    offset: int
    length: int
    # Once it is read.
    size: int
    twins: _Twins


@dataclass(frozen=True)
class SortedRun:
    """It can be sent to another process if its file has a name."""

    file: Path | IO[bytes]
    blocks: Sequence[Block]
    # The keys of each block's first row.
    firsts: pl.DataFrame

    def read(self, block: Block) -> pl.DataFrame:
        try:
            if isinstance(self.file, Path):
                with self.file.open("rb") as file:
                    data = _bytes_of(block, file)
            else:
                data = _bytes_of(block, self.file)
        except OSError as error:
            raise RunError(f"Rows that were put on disk cannot be read back: {error}.") from None
        return _with_twins(pl.read_ipc(data), block.twins)

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return map(self.read, self.blocks)


class SpillFile:
    """With no path it has no name, so it is gone once it is closed or its process is killed."""

    def __init__(self, path: Path | None = None) -> None:
        self._path, self._folder = path, path.parent if path else scratch_folder()
        with self._explained():
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file: IO[bytes] = (
                path.open("xb") if path else tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            )

    def write(self, frames: Iterable[pl.DataFrame], keys: Sequence[str]) -> SortedRun:
        """`frames` are in the order of `keys`."""
        blocks, firsts = [], [pl.DataFrame()]
        for rows in filter(len, frames):
            a_row = size_of(rows) // rows.height + 1
            height = max(buffer_bytes() // MOST_RUNS_MERGED // a_row, _FEWEST_ROWS_A_BLOCK)
            slim, twins = _without_twins(rows)
            for part in slim.iter_slices(height):
                blocks.append(Block(*self._add(part), part.height * a_row, twins))
            firsts.append(rows.select(keys).gather_every(height))
        return SortedRun(
            self._path or self._file, blocks, pl.concat(firsts, how="diagonal_relaxed")
        )

    def close(self) -> None:
        with suppress(OSError):  # All that counts was flushed.
            self._file.close()

    def _add(self, rows: pl.DataFrame) -> tuple[int, int]:
        data = io.BytesIO()
        rows.write_ipc(data, compat_level=pl.CompatLevel.newest())
        with self._explained():
            offset = self._file.seek(0, io.SEEK_END)
            length = self._file.write(data.getbuffer())
            self._file.flush()
        return offset, length

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Rows that outgrow memory cannot be kept in '{self._folder}': {error.strerror}.",
                hint=f"Make room there, or set {SCRATCH} to a folder on a larger disk.",
            ) from None


def _bytes_of(block: Block, file: IO[bytes]) -> bytes:
    file.seek(block.offset)
    return file.read(block.length)


class Sorter:
    """Ties stay in the order in which they were added. With no keys, all rows do."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._held: list[pl.DataFrame] = []
        # Of all but the last of those.
        self._size = 0
        self._file: SpillFile | None = None
        self._runs: list[SortedRun] = []

    def add(self, rows: pl.DataFrame) -> None:
        if rows.height:
            # Only now, since rows that come in order are released before the next are added.
            self._size += size_of(self._held[-1]) if self._held else 0
            if self._size >= buffer_bytes():
                self._spill()
            self._held.append(rows)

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


def merged(runs: Sequence[SortedRun]) -> Frames:
    """The rows of runs that have the same keys, in order. Of ties, an earlier run's come first."""
    runs = [run for run in runs if run.blocks]
    with ExitStack() as stack:
        while len(runs) > MOST_RUNS_MERGED:
            file, keys = stack.enter_context(closing(SpillFile())), runs[0].firsts.columns
            starts = range(0, len(runs), MOST_RUNS_MERGED)
            runs = [file.write(_merged(runs[at : at + MOST_RUNS_MERGED]), keys) for at in starts]
        yield from _merged(runs)


def _merged(runs: Sequence[SortedRun]) -> Frames:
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
                count = _count_before(rows, bound, or_equal=each < number) if keys else len(rows)
                due.append(rows.head(count))
                if count < rows.height:
                    waiting[each] = rows.slice(count)
            yield in_order(joined(due), keys)
        waiting[number] = run.read(block)
        fresh += block.size
    if waiting:
        yield in_order(joined(waiting[each] for each in sorted(waiting)), keys)


def in_order(rows: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """Ties stay as they are, and nulls come first."""
    if not keys or rows.height < 2:
        return rows
    if not _is_one_number(rows, keys):
        return rows.sort(keys, maintain_order=True)
    if rows[keys[0]].is_sorted():
        return rows
    slim, twins = _without_twins(rows)
    return _with_twins(slim.rechunk().gather(_places(rows[keys[0]].to_numpy())), twins)


def _count_before(rows: pl.DataFrame, bound: pl.DataFrame, *, or_equal: bool) -> int:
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


def _without_twins(rows: pl.DataFrame) -> tuple[pl.DataFrame, _Twins]:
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


def _with_twins(rows: pl.DataFrame, twins: _Twins) -> pl.DataFrame:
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
