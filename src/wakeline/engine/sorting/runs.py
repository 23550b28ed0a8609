"""Sorted rows on disk, in blocks that can be read one at a time."""

import io
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import polars as pl

from wakeline.core.errors import RunError
from wakeline.core.room import SCRATCH, buffer_bytes, scratch_folder, size_of
from wakeline.engine.sorting.frames import Twins, with_twins, without_twins

# A merge holds a block of each of its runs.
MOST_RUNS_MERGED = 128
_FEWEST_ROWS_A_BLOCK = 4


class Block(NamedTuple):
    offset: int
    length: int
    # Once it is read.
    size: int
    twins: Twins


@dataclass(frozen=True)
class Run:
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
        return with_twins(pl.read_ipc(data), block.twins)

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

    def write(self, frames: Iterable[pl.DataFrame], keys: Sequence[str]) -> Run:
        """`frames` are in the order of `keys`."""
        blocks, firsts = [], [pl.DataFrame()]
        for rows in filter(len, frames):
            a_row = size_of(rows) // rows.height + 1
            height = max(buffer_bytes() // MOST_RUNS_MERGED // a_row, _FEWEST_ROWS_A_BLOCK)
            slim, twins = without_twins(rows)
            for part in slim.iter_slices(height):
                blocks.append(Block(*self._add(part), part.height * a_row, twins))
            firsts.append(rows.select(keys).gather_every(height))
        return Run(self._path or self._file, blocks, pl.concat(firsts, how="diagonal_relaxed"))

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
