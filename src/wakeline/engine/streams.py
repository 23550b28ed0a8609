"""The inputs of a batch run as streams of frames in clock order, and those as batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import accumulate

import polars as pl

from wakeline.core.columns import NOW, TIME, X, Y
from wakeline.core.connector import Pieces, Table
from wakeline.core.errors import RunError
from wakeline.core.frames import with_series
from wakeline.core.room import buffer_bytes, rows_within
from wakeline.core.units import NEVER
from wakeline.engine.ahead import ahead
from wakeline.engine.flow import Arrivals
from wakeline.engine.sorting import Frames, Sorter
from wakeline.engine.timeline import BEGINNING, with_clock

# Rows of one instant are kept in one batch, unless they would fill this many.
_MOST_BATCHES_TIED = 4
_BATCHES_A_BUFFER = 4


def rows_of(pieces: Pieces, on_read: Callable[[Table], None], *, by_time: bool) -> Frames:
    """A source's rows. They go to disk only if much of a later piece may be earlier."""

    def read() -> Iterator[pl.DataFrame]:
        for load in pieces.loaders:
            table = load()
            on_read(table)
            yield table.rows

    if not (by_time and pieces.schema.has("time")):
        yield from ahead(read())
        return
    starts = pieces.starts or [BEGINNING] * len(pieces.loaders)
    # The earliest time in each piece and all that follow it.
    floors = list(accumulate(reversed(starts), min, initial=NEVER))[::-1]
    with closing(Sorter([TIME])) as sorter, closing(ahead(read())) as frames:
        for number, rows in enumerate(frames):
            if rows.height and rows[TIME].to_numpy().min() < floors[number]:
                raise RunError("A file has changed during the run, or its statistics are wrong.")
            sorter.add(rows)
            yield from sorter.release(floors[number + 1])
        yield from sorter.drain()


def clocked(
    frames: Iterable[pl.DataFrame], run_time: int, *, by_time: bool
) -> Iterator[pl.DataFrame]:
    """What an earlier stage hands on. Results get a clock, and other rows keep theirs."""
    with closing(Sorter([NOW])) as sorter:
        for rows in frames:
            if NOW not in rows:
                yield with_clock(rows, run_time, by_time=by_time)
            elif by_time and TIME in rows and (rows[NOW] == BEGINNING).any():
                # Their clock stood still, and now they meet other rows.
                sorter.add(with_clock(rows, run_time, by_time=True))
            else:
                yield rows
        yield from sorter.drain()


def in_batches(streams: Mapping[str, Iterable[pl.DataFrame]], size: int) -> Iterator[Arrivals]:
    """At one instant, the rows of an earlier stream come first."""
    cut = {name: _cut(frames, size) for name, frames in streams.items()}
    heads: dict[str, pl.DataFrame] = {}
    while True:
        found = {name: heads[name] if name in heads else next(cut[name], None) for name in cut}
        heads = {name: rows for name, rows in found.items() if rows is not None}
        if not heads:
            return
        leader = min(heads, key=lambda name: heads[name][NOW][-1])
        now, taken = heads[leader][NOW][-1], {}
        for name, rows in list(heads.items()):
            # The leader may have more rows at this instant, which those after it must wait for.
            count = rows[NOW].search_sorted(now, "left" if leader in taken else "right")
            if count:
                taken[name], heads[name] = _for_kernels(rows.head(count)), rows.slice(count)
            if count == rows.height:
                del heads[name]
        yield Arrivals(now, taken)


def _for_kernels(rows: pl.DataFrame) -> pl.DataFrame:
    """What kernels read is put in one piece here, or else every step would do it again."""
    return with_series(rows, *(rows[name].rechunk() for name in (TIME, NOW, X, Y) if name in rows))


def _cut(frames: Iterable[pl.DataFrame], most_rows: int) -> Iterator[pl.DataFrame]:
    """Frames of at most about so many rows, or fewer large ones. They end as the clock moves."""
    rest: pl.DataFrame | None = None
    for frame in filter(len, frames):
        rest = frame if rest is None else pl.concat([rest, frame], how="vertical_relaxed")
        size = min(most_rows, rows_within(rest, buffer_bytes() // _BATCHES_A_BUFFER))
        most = size * _MOST_BATCHES_TIED
        while rest.height > size:
            clock = rest[NOW]
            end = min(clock.search_sorted(clock[size - 1], "right"), most)
            if end == rest.height:
                break
            yield rest.head(end)
            rest = rest.slice(end)
    if rest is not None:
        yield rest
