"""Puts the journal's rows in the order, and at the times of the clock, at which they are replayed.

A row's *place* is a mark and a time of the clock. It decides which fences, tables, outages and
version of the analytic the row meets.

- A row that came on time keeps the place at which it arrived, so it meets what it met then.
- A late row is placed at its own time, between its neighbours. That is noted in the journal, and it
  stays there in every later replay. A correction from a segment above is placed as it was there.
- So the clock may run further between two rows than their own times do. Ceilings keep a track's
  timers from firing for that reason.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl

from wakeline.core.columns import (
    HIDDEN,
    NOW,
    ORDER,
    OWNER,
    REPLACED,
    RESULT,
    RETRACTED,
    REVISION,
    TIME,
)
from wakeline.core.digest import digest_texts
from wakeline.core.frames import frame_of, has_value, repeated, rows_at, starts_run, with_series
from wakeline.core.kernel import Digests, Ints, frozen, inline, ints, kernel
from wakeline.core.units import NEVER
from wakeline.engine.corrections.journal import MARK, PLACE, SINCE
from wakeline.engine.keyed.clock import RECORDED
from wakeline.engine.outages import BACKLOG_WAIT
from wakeline.engine.results import MET, TIE

# The PLACE of a late row until it has one. That of a row that came on time is null.
UNPLACED = -NEVER
# The REVISION of a record that gives a row its place, and has none of its fields.
PLACED = "placed"

# Which of the segment's entries a row came by, and its number among that entry's rows.
ENTRY, ROW = f"{HIDDEN}entry", f"{HIDDEN}row"
# The ORDER by which it is sorted among the changes that came at the same instant.
TURN = f"{HIDDEN}turn"
UNTIL = f"{HIDDEN}until"
_STAMPS = (NOW, ORDER, MARK, PLACE)
_AT = f"{HIDDEN}in time order"
_SAME = [ENTRY, OWNER, RESULT]


def keys_of(entries: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """What places each of the rows that were read, in the order in which they were written."""
    parts = []
    for number, rows in enumerate(entries):
        size = rows.height
        time = rows[TIME] if TIME in rows else repeated(TIME, 0, size)
        own = [rows[name] for name in (OWNER, RESULT, *_STAMPS, REVISION, TIE, MET)]
        numbers = repeated(ENTRY, number, size), pl.Series(ROW, np.arange(size))
        parts.append(frame_of([*own, time, *numbers]))
    return pl.concat(parts)


def in_force(keys: pl.DataFrame) -> pl.DataFrame:
    """One for each row that has not been retracted: its latest values, at its latest place.

    It keeps its REVISION until its place has been noted after that.
    """
    revision = pl.col(REVISION)
    if keys[REVISION].null_count() == keys.height:
        return keys
    is_revised = keys[RESULT].is_in(keys[RESULT].filter(keys[REVISION].is_not_null()).implode())
    revised = keys.filter(is_revised)
    values = revised.filter(revision.ne_missing(PLACED)).unique(_SAME, keep="last")
    values = values.filter(~revision.is_in([RETRACTED, REPLACED]).fill_null(False))
    places = revised.filter(revision.is_null() | (revision == PLACED))
    places = places.unique([*_SAME, TIME], keep="last").select(*_SAME, TIME, ROW, *_STAMPS)
    values = values.join(places, [*_SAME, TIME], "left", suffix=" before")
    has_place = pl.col(f"{MARK} before").is_not_null()
    values = values.with_columns(
        pl.when(has_place).then(f"{name} before").otherwise(name).alias(name) for name in _STAMPS
    )
    is_settled = (pl.col(f"{ROW} before") > pl.col(ROW)).fill_null(False)
    values = values.with_columns(pl.when(~is_settled).then(REVISION).alias(REVISION))
    return pl.concat([keys.filter(~is_revised), values.select(keys.columns)])


class _Rows(NamedTuple):
    """By owner and then by time."""

    owners: Digests
    times: Ints
    # Its MET, or else its time.
    met: Ints
    nows: Ints
    orders: Ints
    # How long its entry's rows were held back.
    lags: Ints
    # The mark from which its owner is replayed.
    starts: Ints
    # These three are changed.
    marks: Ints
    places: Ints
    turns: Ints


class Placed:
    """The rows of one replay."""

    def __init__(
        self, keys: pl.DataFrame, starts: Ints, lags: Sequence[int], marks: pl.DataFrame
    ) -> None:
        """`starts` has the mark from which each row's owner is replayed. `lags` are by entry."""
        keys = with_series(keys, pl.Series("start", starts))
        # The rest are in the snapshots.
        keys = keys.filter((pl.col(MARK) >= pl.col("start")) | (pl.col(PLACE) == UNPLACED))
        keys = keys.sort(OWNER, TIME, TIE, NOW, ORDER, ENTRY, ROW, nulls_last=True)
        before = ints(keys[MARK]), ints(keys[PLACE].fill_null(keys[NOW]))
        rows = _Rows(
            frozen(keys[OWNER].to_numpy()),
            ints(keys[TIME]),
            ints(keys[MET].fill_null(keys[TIME])),
            ints(keys[NOW]),
            ints(keys[ORDER]),
            frozen(np.array(lags)[ints(keys[ENTRY])]),
            ints(keys["start"]),
            before[0].copy(),
            before[1].copy(),
            ints(keys[ORDER]).copy(),
        )
        _place(rows, ints(marks["number"]), ints(marks["clock"]))
        self._rows = rows
        # Those that had no place, with the PLACE that says so.
        self.late = keys.with_row_index(_AT).filter(pl.col(PLACE) == UNPLACED)
        placed = pl.Series(MARK, rows.marks), pl.Series(PLACE, rows.places)
        keys = with_series(keys, *placed, pl.Series(TURN, rows.turns))
        # What the journal must be told. A later replay may read an edit, and not the row before it.
        has_moved = (rows.marks != before[0]) | (rows.places != before[1])
        self.moved = keys.filter(has_moved | has_value(keys[REVISION]))
        self.in_order = keys.sort(MARK, PLACE, TURN, maintain_order=True)

    def first_marks(self) -> tuple[Digests, Ints]:
        """Each owner that has rows, and the mark of its first."""
        rows = self._rows
        first = starts_run(rows.owners)
        return rows.owners[first], rows.marks[first]

    def holes(self, fewest: int, paused: int) -> pl.DataFrame:
        """Of the tracks with so many new late rows, the last of which came after `paused`: OWNER,
        that row's NOW, its time as SINCE, and the next row's as UNTIL."""
        late = self.late.filter(pl.col(REVISION).is_null(), pl.len().over(OWNER) >= fewest)
        last = late.filter(pl.col(NOW) > paused).sort(NOW, ORDER).unique(OWNER, keep="last")
        rows, at = self._rows, ints(last[_AT])
        after = np.minimum(at + 1, len(rows.times) - 1)
        until = rows.times[np.where(rows.owners[after] == rows.owners[at], after, at)]
        holes = frame_of([last[OWNER], last[NOW], last[TIME].alias(SINCE), pl.Series(UNTIL, until)])
        # After a track's latest row there is none.
        return holes.filter(pl.col(UNTIL) > pl.col(SINCE))

    def moved_ends(self) -> pl.DataFrame:
        """OWNER, TIME and NOW of the tracks whose latest row is placed before its arrival."""
        rows = self._rows
        # A row that repeats the latest time restarts no timer.
        is_new = starts_run(rows.owners) | starts_run(rows.times)
        owners, at = rows.owners[is_new], np.flatnonzero(is_new)
        at = at[starts_run(owners[::-1])[::-1]]
        at = at[rows.places[at] < rows.nows[at]]
        return pl.DataFrame({OWNER: rows.owners[at], TIME: rows.times[at], NOW: rows.nows[at]})

    def ceilings(self, ends: pl.DataFrame, grace: int, present: int) -> "Ceilings":
        """`ends` are the `moved_ends`, with NOW put off by the downtime since."""
        rows = self._rows
        kept = frozen(ends[OWNER].to_numpy()), ints(ends[TIME]), ints(ends[NOW])
        places, marks = frozen(rows.places), frozen(rows.marks)
        return Ceilings(rows.owners, rows.times, rows.nows, places, marks, *kept, grace, present)


class Ceilings(NamedTuple):
    """A track's time does not pass its next row. After its last, it goes only as far as the silence
    since that arrived has taken it by the present."""

    owners: Digests
    times: Ints
    arrivals: Ints
    places: Ints
    marks: Ints
    end_owners: Digests
    end_times: Ints
    end_arrivals: Ints
    grace: int
    present: int

    def at(self, mark: int, tracks: pl.Series, nows: Ints) -> tuple[Ints, Ints, Ints]:
        """Rows from `mark` on are still to come, even where the clock went back for them."""
        return _ceilings(self, frozen(digest_texts(tracks)), nows, mark)


@cache
def compiling() -> Future[None]:
    """On a new machine this module's kernels take seconds, which no live row should wait for."""

    def call_each() -> None:
        none, owners = frozen(np.zeros(0, np.int64)), frozen(np.zeros(0, np.uint64))
        changed, marks = np.zeros(0, np.int64), frozen(np.zeros(1, np.int64))
        rows = _Rows(owners, none, none, none, none, none, none, changed, changed, changed)
        _place(rows, marks, marks)
        _ceilings(
            Ceilings(owners, none, none, none, none, owners, none, none, 0, 0), owners, none, 0
        )

    thread = ThreadPoolExecutor(1, "compiling")
    future = thread.submit(call_each)
    thread.shutdown(wait=False)
    return future


def records_of(moved: pl.DataFrame, entry: int) -> pl.DataFrame:
    """For the journal, the places that rows of an entry have been given."""
    records = moved.filter(pl.col(ENTRY) == entry).select(OWNER, RESULT, TIME, *_STAMPS)
    return records.with_columns(pl.lit(PLACED).alias(REVISION))


def numbered(keys: pl.DataFrame, changes: dict[str, pl.DataFrame]) -> Ints:
    """A new ORDER for rows in their places. The changes get one too, so that they keep their turn.

    A row that came by several entries has the same in each.
    """
    order = ints(keys[ORDER])
    is_new = starts_run(order) | (order == NEVER) | starts_run(keys[OWNER].to_numpy())
    odd: Ints = 2 * np.cumsum(is_new) - 1
    if changes:
        places, after = _instants(keys[PLACE], keys[TURN]), np.append(odd - 1, 2 * len(odd))
        for name, each in changes.items():
            before = places.search_sorted(_instants(each[NOW], each[ORDER])).to_numpy()
            changes[name] = with_series(each, pl.Series(ORDER, after[before]))
    return odd


def taken(rows: pl.DataFrame, keys: pl.DataFrame, order: Ints, entry: int) -> pl.DataFrame:
    """Those of an entry's rows that these keys stand for, stamped with their places."""
    own = ints(keys[ENTRY]) == entry
    stamps = pl.Series(NOW, ints(keys[PLACE])[own]), pl.Series(ORDER, order[own])
    return with_series(rows_at(rows, ints(keys[ROW])[own]), *stamps)


def _instants(nows: pl.Series, orders: pl.Series) -> pl.Series:
    scale = pl.Series([NEVER], dtype=pl.Int128)
    return nows.cast(pl.Int128) * (scale + scale) + orders.cast(pl.Int128)


@inline
def _find_late(rows: _Rows) -> None:
    """Put right which rows are UNPLACED. A step sees only some rows, and one at a time."""
    count = len(rows.owners)
    # Of the owner's later rows: the first place, and the first to arrive.
    mark, place, order = NEVER, NEVER, NEVER
    # Whether the next is late though it came in order.
    begins_backlog = False
    for at in range(count - 1, -1, -1):
        if at + 1 == count or rows.owners[at + 1] != rows.owners[at]:
            mark, place, order, begins_backlog = NEVER, NEVER, NEVER, False
        now, is_in_order = rows.nows[at], rows.orders[at] < order
        is_first = not rows.starts[at] and (at == 0 or rows.owners[at - 1] != rows.owners[at])
        is_with_it = begins_backlog and rows.nows[at + 1] - now <= 2 * BACKLOG_WAIT
        is_with_it = is_with_it and now - rows.lags[at] - rows.times[at] > 2 * BACKLOG_WAIT
        if is_first and is_in_order and rows.places[at] == UNPLACED:
            # A step that forgets tracks doubts any first row that is slow.
            rows.places[at] = now
        elif (rows.marks[at], rows.places[at]) > (mark, place):
            # No step with state saw it.
            rows.places[at] = UNPLACED
        elif is_with_it and is_in_order and not is_first and rows.places[at] == now:
            rows.places[at] = UNPLACED
        if rows.places[at] != UNPLACED:
            mark, place = rows.marks[at], rows.places[at]
        begins_backlog = is_in_order and rows.places[at] == UNPLACED
        order = min(order, rows.orders[at])


@kernel
def _place(rows: _Rows, numbers: Ints, clocks: Ints) -> None:
    """`numbers` and `clocks` are those of the marks."""
    count = len(rows.owners)
    # The first mark is from before the clock began.
    began = clocks[min(int(np.searchsorted(clocks, -NEVER, "right")), len(clocks) - 1)]

    _find_late(rows)
    mark, place = 0, 0
    in_backlog = False
    for at in range(count):
        time, now, is_first = rows.times[at], rows.nows[at], True
        if at and rows.owners[at - 1] == rows.owners[at]:
            mark, place, is_first = rows.marks[at - 1], rows.places[at - 1], False
        else:
            mark = max(rows.starts[at], numbers[0])
            place = max(clocks[np.searchsorted(numbers, mark)], began)
        latency = now - rows.lags[at] - time
        # The rest of a backlog is in order, but it is as late as the row that it began with.
        passed = now - rows.nows[at - 1]
        goes_on = in_backlog and not is_first and 0 <= passed <= 2 * BACKLOG_WAIT
        goes_on = goes_on and rows.orders[at] > rows.orders[at - 1] and latency > BACKLOG_WAIT
        goes_on = goes_on and rows.places[at] == now and time - rows.times[at - 1] > 2 * passed
        in_backlog = goes_on or rows.places[at] == UNPLACED
        if in_backlog:
            latency = now - rows.lags[at] - rows.met[at]
            is_recorded = latency > RECORDED and now - latency < place
            rows.places[at] = min(max(now if is_recorded else now - latency, place), now)
            # In an incremental run the clock goes back, and so a row arrives at its own time.
            came = clocks[min(np.searchsorted(numbers, rows.marks[at]), len(numbers) - 1)]
            if rows.places[at] < max(now, came):
                earlier = max(np.searchsorted(clocks, rows.places[at]) - 1, 0)
                rows.marks[at] = min(rows.marks[at], numbers[earlier])
            rows.marks[at] = max(rows.marks[at], mark)
        if not is_first and rows.places[at] == place != now:
            rows.turns[at] = rows.turns[at - 1]

    for at in range(count - 2, -1, -1):
        after = rows.marks[at + 1], rows.places[at + 1], rows.turns[at + 1]
        is_after = (rows.marks[at], rows.places[at], rows.turns[at]) > after
        if is_after and rows.owners[at + 1] == rows.owners[at]:
            rows.marks[at], rows.places[at], rows.turns[at] = after


@kernel
def _ceilings(of: Ceilings, owners: Digests, nows: Ints, mark: int) -> tuple[Ints, Ints, Ints]:
    own, by_fences = np.full(len(nows), NEVER, np.int64), np.full(len(nows), NEVER, np.int64)
    by_retest = np.full(len(nows), NEVER, np.int64)
    for at in range(len(nows)):
        owner, now, low, high = owners[at], nows[at], 0, len(of.owners)
        while low < high:
            middle = (low + high) // 2
            is_past = of.places[middle] < now and of.marks[middle] < mark
            if of.owners[middle] < owner or (of.owners[middle] == owner and is_past):
                low = middle + 1
            else:
                high = middle
        if low < len(of.owners) and of.owners[low] == owner:
            own[at] = by_fences[at] = of.times[low]
            # A row that was on time was tested by the clock then, and must be so again.
            if low and of.owners[low - 1] == owner and of.places[low - 1] < of.arrivals[low - 1]:
                by_retest[at] = of.times[low]
            continue
        end = np.searchsorted(of.end_owners, owner)
        if end < len(of.end_owners) and of.end_owners[end] == owner:
            silence = max(now, of.present) - of.end_arrivals[end] - of.grace
            own[at] = of.end_times[end] + max(silence, 0)
            by_fences[at] = of.end_times[end] if silence < BACKLOG_WAIT else NEVER
    return own, by_fences, by_retest
