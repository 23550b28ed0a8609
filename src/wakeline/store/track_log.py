"""An append-only log of rows in an analytic's state, which is quick to read by track.

Each row has OWNER, the digest of its track, and AT, a number that mostly rises as rows are added.

Invariants:

- A commit appends one *open* block, as it came. Small open blocks are merged. Once they are large
  together they are *sealed* as one run: sorted by track, cut into blocks, and compressed. So one
  track is read from one block of each run, and recent rows from the last runs alone.
- Another thread makes a large run, and a later commit puts it in the place of its open blocks.
  Rows that are many enough by themselves are never open, and so are written only once.
- A track's rows are in the order of their writing: by `place`, and then as they are in the block.
- A block that is old is trimmed where it is. If some of its rows stay, it is *carried*.
- A step of the clock changes no block. Each notes how far the clock had been moved when it was
  written, and the rest is added when it is read.
- `save` may be rolled back and repeated. Only `committed` forgets.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from enum import IntEnum
from functools import reduce
from itertools import groupby, takewhile
from typing import Any, NamedTuple, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wakeline.core.columns import HIDDEN, ID, NOW, OWNER, RECEIVED, TIME, TRACK, X, Y, Z
from wakeline.core.frames import frame_of, repeated
from wakeline.core.kernel import Digests, Flags
from wakeline.core.units import NEVER
from wakeline.store.database import Database, from_blobs, schema_message, to_blob
from wakeline.store.state import clock_shifted

AT = f"{HIDDEN}at"
# The number of one of the journal's marks.
MARK = f"{HIDDEN}mark"

# Uncompressed.
RUN_BYTES = 12 * 2**20
_BLOCKS_A_RUN = 32
# Rows that are such a part of a run make one by themselves. Fewer do beside another log's run, as
# the analytic is then catching up.
_ADDS_A_RUN, _SMALLER_WHEN_BUSY = 6, 4
WORTH_A_THREAD = 2**20
_PLACES_A_RUN = 2**20
_BITS_BELOW_A_BUCKET = 48
# So many open blocks in a row that are smaller than one of these sizes become one.
_MERGED_AT_ONCE = 16
_SMALL_BYTES = (256 * 2**10, 16 * 2**10)
# What a block costs to read, however small it is.
_LEAST_BYTES = 32 * 2**10

# These mostly repeat another column, or one number. Then a column of no type is kept, whose name
# says which.
_COPIES = (TRACK, ID, TIME, X, Y, Z, RECEIVED, NOW)
_CONSTANTS = (AT, MARK, RECEIVED, NOW)
_COPY, _CONSTANT = f"{HIDDEN}copy ", f"{HIDDEN}constant "
_SAME_AT = f"{_CONSTANT}{AT} "
_WORTH_PACKING = 1_000

# Kept, since a new thread would have to ask the system for all its memory.
_THREADS = ThreadPoolExecutor(thread_name_prefix="journal")


class Stage(IntEnum):
    OPEN = 0
    SEALED = 1
    CARRIED = 2


class Block(NamedTuple):
    place: int
    stage: int
    # The range of its rows' buckets, and of their AT.
    low: int
    high: int
    first: int
    last: int
    # The clock, less all its steps, when the last row was added or the block was carried.
    written: int
    size: int

    @property
    def cost(self) -> int:
        return self.size + _LEAST_BYTES


_BLOCK = ", ".join(Block._fields)
Choose = Callable[[pl.DataFrame], pl.DataFrame]


class _Encoded(NamedTuple):
    block: Block
    blob: bytes


# Its blocks have yet to be given their place and time.
Run = Future[list[_Encoded]]


class _Sealing(NamedTuple):
    """Open blocks, and the run that will take their place."""

    blocks: list[Block]
    place: int
    run: Run


class Owners:
    """Some tracks, in the order in which runs have them."""

    def __init__(self, digests: Digests) -> None:
        """They must be sorted and distinct."""
        self.digests = digests

    def find(self, digests: Digests) -> tuple[NDArray[np.intp], Flags]:
        """Each one's place among them, and whether it has one."""
        if not len(self.digests):
            return np.zeros(len(digests), np.intp), np.zeros(len(digests), np.bool_)
        places = np.minimum(self.digests.searchsorted(digests), len(self.digests) - 1)
        return places, self.digests[places] == digests

    def among(self, digests: Digests) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Which of these are theirs, and the place of each such one. Quick if few are."""
        is_used = np.zeros(2 ** (64 - _BITS_BELOW_A_BUCKET), np.bool_)
        is_used[_buckets(self.digests)] = True
        (likely,) = is_used[_buckets(digests)].nonzero()
        places, is_theirs = self.find(digests[likely])
        return likely[is_theirs], places[is_theirs]

    def within(self, block: Block) -> slice:
        """Those that a block may have."""
        first = np.uint64(block.low << _BITS_BELOW_A_BUCKET)
        last = np.uint64((block.high + 1 << _BITS_BELOW_A_BUCKET) - 1)
        return slice(self.digests.searchsorted(first), self.digests.searchsorted(last, "right"))

    @property
    def limits(self) -> tuple[int, int]:
        low, high = _buckets(self.digests[[0, -1]]).tolist() if len(self.digests) else (1, -1)
        return low, high


class TrackLog:
    def __init__(self, database: Database, number: int, shift: int) -> None:
        """`shift` is the sum of the clock's steps. It must not change while this object lives."""
        self._run, self.number, self.shift = database.run, number, shift
        self._added: list[pl.DataFrame] = []
        # Of rows that come before those.
        self._added_run: Run | None = None
        query = "SELECT coalesce(max(place), 0) FROM journal_blocks WHERE log = ?"
        self._last_place: int = self._run(query, number)[0][0]
        # The open blocks, but for those that are being sealed.
        self._open = self._blocks("stage = ?", Stage.OPEN)
        self._sealing: _Sealing | None = None
        # What they were at the last commit, for a transaction that is rolled back.
        self._committed: tuple[list[Block], _Sealing | None] = self._open, None
        # By place, the rows of large open blocks, which would take long to read again.
        self._at_hand: dict[int, pl.DataFrame] = {}

    @property
    def has_changes(self) -> bool:
        return bool(self._added or self._added_run)

    @property
    def is_busy(self) -> bool:
        """Whether this commit adds a whole run."""
        return self._added_run is not None

    def add(self, rows: pl.DataFrame, *, is_busy: bool = False) -> None:
        least = RUN_BYTES // (_ADDS_A_RUN * (_SMALLER_WHEN_BUSY if is_busy else 1))
        if not self.has_changes and rows.estimated_size() >= least:
            self._added_run = _THREADS.submit(_as_run, [rows])
        elif rows.height:
            self._added.append(rows)

    def blocks_of(self, owners: Owners, since: int = -NEVER, until: int = NEVER) -> list[Block]:
        """In order, those that may have such rows."""
        condition = "high >= ? AND low <= ? AND last >= ? AND first <= ?"
        return self._blocks(condition, *owners.limits, since, until)

    def rows(
        self, blocks: Iterable[Block], choose: Choose | None = None, *, backwards: bool = False
    ) -> list[pl.DataFrame]:
        """In few frames, of which `backwards` gives and chooses from the last first.

        An open block may be gone after the next commit. Any other is as it is by then.
        `choose` must go by no time of the clock.
        """
        found: list[tuple[pl.DataFrame, int]] = []
        for is_at_hand, some in groupby(blocks, lambda block: block.place in self._at_hand):
            if is_at_hand:
                found += ((rows, 0) for rows in joined(self._at_hand[each.place] for each in some))
                continue
            query = "SELECT arrow, shift FROM journal_blocks WHERE log = ? AND place = ?"
            stored = [row for each in some for row in self._run(query, self.number, each.place)]
            for (_, shift), alike in groupby(stored, lambda row: (schema_message(row[0]), row[1])):
                found.append((from_blobs([blob for blob, _ in alike]), self.shift - shift))
        chosen = (
            (_unpacked(rows, choose), step) for rows, step in found[:: -1 if backwards else 1]
        )
        return [clock_shifted(rows, step) if step else rows for rows, step in chosen if rows.height]

    def save(self, now: int, seal_before: int) -> int:
        """Inside a transaction. Returns about how many bytes were added.

        Open blocks are sealed, however small, once one of them was written before `seal_before`.
        """
        self._open, self._sealing = self._committed
        if self._sealing and self._sealing.run.done():
            self._finish_sealing()
        if self._open and self._open[0].written + self.shift < seal_before:
            self._seal()
        size = 0
        if self._added_run:
            self._seal()
            self._finish_sealing()
            size = self._insert_run(self._added_run, self._reserve(), now - self.shift)
        if not self._added:
            return size
        size += sum(self._append(rows, now - self.shift) for rows in joined(self._added))
        if sum(block.size for block in self._open) >= RUN_BYTES:
            self._seal()
        for small in _SMALL_BYTES:
            if len(tail := _smaller_tail(self._open, small)) >= _MERGED_AT_ONCE:
                self._merge(tail)
        return size

    def committed(self) -> None:
        self._committed, self._added, self._added_run = (self._open, self._sealing), [], None
        if self._at_hand:
            places = {block.place for block in self._open}
            self._at_hand = {n: rows for n, rows in self._at_hand.items() if n in places}

    def written_before(self, time: int) -> list[Block]:
        """Of those that are not open."""
        return self._blocks("stage > ? AND written < ?", Stage.OPEN, time - self.shift)

    def carried(self) -> list[Block]:
        return self._blocks("stage = ?", Stage.CARRIED)

    def size(self, stage: Stage) -> int:
        query = "SELECT total(size) FROM journal_blocks WHERE log = ? AND stage = ?"
        return int(self._run(query, self.number, stage)[0][0])

    def extent(self) -> tuple[int, int] | None:
        """The least and the greatest AT."""
        query = "SELECT min(first), max(last) FROM journal_blocks WHERE log = ?"
        ((first, last),) = self._run(query, self.number)
        return None if first is None else (first, last)

    def trim(self, block: Block, keep: Choose, now: int) -> None:
        """Inside a transaction."""
        kept = self.rows([block], keep)
        self._remove([block])
        for rows in kept:
            self._insert(_encoded(_packed(rows), block.place, Stage.CARRIED, now - self.shift))

    def _blocks(self, condition: str, *values: int) -> list[Block]:
        query = f"SELECT {_BLOCK} FROM journal_blocks WHERE log = ? AND {condition} ORDER BY place"
        return list(map(Block._make, self._run(query, self.number, *values)))

    def _append(self, rows: pl.DataFrame, written: int) -> int:
        size = 0
        for part in rows.iter_slices(_rows_in(rows, RUN_BYTES)):
            self._last_place += 1
            encoded = _encoded(_packed(part), self._last_place, Stage.OPEN, written)
            self._insert(encoded)
            self._open, size = [*self._open, encoded.block], size + encoded.block.size
            if encoded.block.size >= max(_SMALL_BYTES):
                self._at_hand[self._last_place] = part
        return size

    def _merge(self, tail: Sequence[Block]) -> None:
        if len(merged := joined(self.rows(tail))) > 1:
            self._seal()
            return
        self._remove(tail)
        self._open = self._open[: -len(tail)]
        # As old as its first part, so that it is sealed in time.
        self._append(merged[0], tail[0].written)

    def _seal(self) -> None:
        self._finish_sealing()
        blocks, self._open = self._open, []
        if not blocks:
            return
        run = _THREADS.submit(_as_run, self.rows(blocks))
        self._sealing = _Sealing(blocks, self._reserve(), run)
        # So many pile up only if processes end before their thread has.
        if not WORTH_A_THREAD <= sum(block.size for block in blocks) < 2 * RUN_BYTES:
            self._finish_sealing()

    def _finish_sealing(self) -> None:
        if self._sealing:
            (blocks, place, run), self._sealing = self._sealing, None
            self._remove(blocks)
            self._insert_run(run, place, blocks[-1].written)

    def _reserve(self) -> int:
        """The first of enough places for a run."""
        self._last_place += _PLACES_A_RUN
        return self._last_place - _PLACES_A_RUN + 1

    def _insert_run(self, run: Run, first_place: int, written: int) -> int:
        for place, (block, blob) in enumerate(run.result(), first_place):
            self._insert(_Encoded(block._replace(place=place, written=written), blob))
        return sum(block.size for block, _ in run.result())

    def _insert(self, encoded: _Encoded) -> None:
        statement = (
            f"INSERT INTO journal_blocks (log, shift, {_BLOCK}, arrow)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        )
        self._run(statement, self.number, self.shift, *encoded.block, encoded.blob)

    def _remove(self, blocks: Iterable[Block]) -> None:
        statement = "DELETE FROM journal_blocks WHERE log = ? AND place = ?"
        for block in blocks:
            self._run(statement, self.number, block.place)


def log_numbers(database: Database) -> set[int]:
    """Of all logs that have blocks."""
    numbers, query = [0], "SELECT min(log) FROM journal_blocks WHERE log > ?"
    while number := database.run(query, numbers[-1])[0][0]:
        numbers.append(number)
    return set(numbers[1:])


def most_sealed(database: Database, span: int) -> int:
    """The most bytes of sealed blocks that were written within any such span of the clock."""
    query = """
        SELECT total(size) OVER (ORDER BY written + logs.shift RANGE ? PRECEDING)
        FROM journal_logs AS logs CROSS JOIN journal_blocks ON log = number WHERE stage = ?
        ORDER BY 1 DESC LIMIT 1"""
    return next((int(size) for (size,) in database.run(query, span, Stage.SEALED)), 0)


def drop_some(database: Database, log: int) -> None:
    """Some blocks of a log that is no longer needed."""
    some = "SELECT rowid FROM journal_blocks WHERE log = ? LIMIT ?"
    database.run(f"DELETE FROM journal_blocks WHERE rowid IN ({some})", log, _BLOCKS_A_RUN)


def array(rows: pl.DataFrame, name: str) -> NDArray[Any]:
    return rows.get_column(name).to_numpy()


def joined(frames: Iterable[pl.DataFrame]) -> list[pl.DataFrame]:
    """In order, as few frames as their types allow. A column that some lack is null there."""
    if len(frames := list(filter(len, frames))) < 2:
        return frames
    # Comparing their types here would take longer than all the rest.
    with suppress(pl.exceptions.SchemaError, pl.exceptions.ShapeError):
        return [reduce(pl.DataFrame.vstack, frames)]
    groups: list[list[pl.DataFrame]] = []
    kinds: dict[str, pl.DataType] = {}
    for rows in frames:
        own = dict(zip(rows.columns, rows.dtypes, strict=True))
        if not groups or any(kinds.get(name, kind) != kind for name, kind in own.items()):
            groups.append([])
            kinds = {}
        groups[-1].append(rows)
        kinds |= own
    return [each[0] if len(each) == 1 else pl.concat(each, how="diagonal") for each in groups]


def in_portions(blocks: Iterable[Block], size: int) -> Iterator[list[Block]]:
    """Each costs about so many bytes to read. Open blocks do not last, so are all in one."""
    portion: list[Block] = []
    cost = 0
    for block in blocks:
        is_with_open = bool(portion) and block.stage == portion[-1].stage == Stage.OPEN
        if cost >= size and not is_with_open:
            yield portion
            portion, cost = [], 0
        portion.append(block)
        cost += block.cost
    if portion:
        yield portion


def _as_run(frames: Sequence[pl.DataFrame]) -> list[_Encoded]:
    run: list[_Encoded] = []
    for rows in map(_packed, joined(frames)):
        order = pl.Series(np.argsort(_buckets(array(rows, OWNER)), kind="stable"), dtype=pl.UInt32)
        rows = frame_of(column.rechunk()[order] for column in rows.get_columns())
        for part in rows.iter_slices(_rows_in(rows, RUN_BYTES // _BLOCKS_A_RUN)):
            run.append(_encoded(part, 0, Stage.SEALED, 0))
    return run


def _rows_in(rows: pl.DataFrame, size: int) -> int:
    """How many go in each of equal parts, of no more than about so many bytes."""
    return -(-rows.height // (1 + int(rows.estimated_size()) // size))


def _encoded(packed: pl.DataFrame, place: int, stage: Stage, written: int) -> _Encoded:
    blob = to_blob(packed, is_compressed=stage != Stage.OPEN)
    owners = packed.get_column(OWNER)
    same = [int(name.split(" ")[2]) for name in packed.columns if name.startswith(_SAME_AT)]
    first, last = (same[0], same[0]) if same else _extremes(packed.get_column(AT))
    low, high = (each >> _BITS_BELOW_A_BUCKET for each in _extremes(owners))
    block = Block(place, stage, low, high, first, last, written, len(blob))
    return _Encoded(block, blob)


def _extremes(numbers: pl.Series) -> tuple[int, int]:
    return cast(int, numbers.min()), cast(int, numbers.max())


def _buckets(digests: Digests) -> NDArray[np.uint16]:
    """As many bits as NumPy sorts by radix."""
    return (digests >> np.uint64(_BITS_BELOW_A_BUCKET)).astype(np.uint16)


def _smaller_tail(blocks: Sequence[Block], size: int) -> list[Block]:
    return list(takewhile(lambda block: block.size < size, reversed(blocks)))[::-1]


def _packed(rows: pl.DataFrame) -> pl.DataFrame:
    if rows.height < _WORTH_PACKING:
        return rows
    columns, originals = rows.get_columns(), list[pl.Series]()
    for at, column in sorted(enumerate(columns), key=lambda each: each[1].name in _COPIES):
        if name := _short_for(column, originals):
            columns[at] = _nulls(rows.height).alias(name)
        else:
            originals.append(_plain(column))
    return frame_of(columns)


def _short_for(column: pl.Series, originals: Iterable[pl.Series]) -> str | None:
    name, kind = column.name, column.dtype
    is_number = name in _CONSTANTS and kind == pl.Int64 and not column.has_nulls()
    if is_number and column[0] == column[-1] and (column.to_numpy() == column[0]).all():
        return f"{_CONSTANT}{name} {column[0]}"
    for other in originals if name in _COPIES else ():
        if other.dtype == kind and other[-1] == column[-1] and other.equals(column):
            return f"{_COPY}{name} {other.name}"
    return None


def _unpacked(rows: pl.DataFrame, choose: Choose | None = None) -> pl.DataFrame:
    """Copies are made last, since they would be copied once more for what is chosen."""
    rows = rows.clone()
    for name in rows.columns:
        if name.startswith(_CONSTANT):
            _, own, value = name.split(" ")
            rows.replace_column(rows.get_column_index(name), repeated(own, int(value), rows.height))
    rows = choose(rows) if choose else rows
    for name in rows.columns:
        if name.startswith(_COPY):
            _, own, original = name.split(" ", 2)
            rows.replace_column(rows.get_column_index(name), _plain(rows[original]).alias(own))
    return rows


def _plain(column: pl.Series) -> pl.Series:
    return column.cast(pl.Int64) if column.dtype == pl.Datetime else column


def _nulls(length: int) -> pl.Series:
    return pl.Series([None]).new_from_index(0, length)
