"""Runs broadcast state: the rows of a feed that a step looks at, such as fences or other tracks.

Every track of the step sees the same state, which has the latest row for each id. The tool holds it
in a form that it can search. The engine works out its changes, applies them and saves them.

Invariants:

- A step's own row meets exactly the changes that arrived before it, by NOW and then ORDER, wherever
  the batches are cut.
- A change is a row with a RANK. An id keeps its rank from when it appears until it is gone, and
  saved changes replace each other by rank.
- A row's window does not run while its feed is down.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import polars as pl

from wakeline.core.columns import END_TIME, FEED, ID, NOW, ORDER, TIME, TRACK, X
from wakeline.core.frames import rows_at, with_series
from wakeline.core.kernel import Flags, Indexes, Ints, frozen, ints, kernel
from wakeline.core.pairing import previous_alike
from wakeline.core.schema import conform, fitted
from wakeline.core.spelling import respelled
from wakeline.core.units import NEVER
from wakeline.engine.outages import Downtime
from wakeline.plugin.operators import ARRIVED, AS_OF, GONE, RANK, Broadcast

# Runs the operator on rows, with the clock at a time.
Work = Callable[[pl.DataFrame, int], pl.DataFrame]
# Tests every track again, at a time and an ORDER.
Retest = Callable[[int, int], pl.DataFrame]

_FEWEST_CHANGES_A_TURN = 256


class BroadcastRunner:
    def __init__(self, broadcast: Broadcast, *, is_durable: bool) -> None:
        self._is_durable = is_durable
        self.broadcast = broadcast
        self._state = broadcast.state
        self._no_changes = self._state.current
        self._next_rank = 0
        # No row's window passes before this.
        self._first_expiry = -NEVER
        self._unsaved: list[pl.DataFrame] = []

    def news(self, rows: pl.DataFrame, gone: pl.DataFrame | None) -> pl.DataFrame:
        """A feed's rows and the ids that its snapshots left out, as one table in order."""
        parts = []
        if rows.height:
            identity = pl.col(TRACK if self.broadcast.by_track else ID).alias(ID)
            parts.append(rows.with_columns(identity, pl.lit(False).alias(GONE)))
        if gone is not None:
            parts.append(gone.with_columns(pl.lit(True).alias(GONE), pl.lit(NEVER).alias(ORDER)))
        if not parts:
            return self._no_changes
        news = pl.concat(conform(part, self._no_changes.schema) for part in parts)
        return news if _is_in_turn(news) else news.sort(NOW, ORDER, maintain_order=True)

    def take(self, news: pl.DataFrame, now: int, downtime: Downtime) -> pl.DataFrame:
        """The changes that the news and the passing time make, in order."""
        window = self.broadcast.window
        if news.is_empty() and not (window and now > self._first_expiry):
            return self._no_changes

        current, down = self._state.current, _downtime_of_rows(downtime, news)
        news = news if self.broadcast.by_track else _with_withdrawals(news, current)
        expiry = pl.col(ARRIVED) + down + (window or NEVER)
        new = self._newer(news.with_columns(respelled(news[ID], current[ID])), current)
        new = new.with_columns((pl.col(NOW) - down).alias(ARRIVED))
        affected = pl.col(ID).is_in(new[ID].implode()) | (expiry < now)
        before = current.filter(affected)

        changes = pl.concat([before, _in_order(new, before, expiry, now) if window else new])
        changes = self._ranked(changes, before.height)
        if window:
            left = pl.concat([current.filter(~affected), changes.filter(~pl.col(GONE))])
            self._first_expiry = left.select(expiry.min().fill_null(NEVER)).item()
        return changes

    def apply(self, changes: pl.DataFrame) -> bool:
        """Returns whether they made a difference."""
        if self._is_durable:
            self._unsaved.append(changes)
        return self._state.apply(changes)

    @property
    def next_due(self) -> int:
        return self._first_expiry if self.broadcast.window else NEVER

    @property
    def has_changes(self) -> bool:
        return bool(self._unsaved)

    @property
    def size(self) -> int:
        return self._state.current.height

    def rewrite(self, start: int, fewest: int) -> None:
        """Have every row saved again, at once."""
        self._unsaved = [*self._unsaved, self._state.current]

    def unsaved(self) -> Iterator[pl.DataFrame]:
        yield pl.concat(self._unsaved).unique(RANK, keep="last")

    def committed(self) -> None:
        self._unsaved = []

    def restore(self, saved: Iterable[pl.DataFrame]) -> None:
        """From saved tables, newest first."""
        tables = [fitted(each, self._no_changes.schema).reverse() for each in saved]
        rows = pl.concat(tables).unique(RANK, keep="first").filter(~pl.col(GONE))
        if rows.height:
            self._state.apply(rows)
            self._next_rank = self._state.current[RANK][-1] + 1

    def _newer(self, rows: pl.DataFrame, current: pl.DataFrame) -> pl.DataFrame:
        """Rows with an id all count. Of a track's, those that are late or nowhere do not."""
        if not self.broadcast.by_track:
            return rows
        if self.broadcast.needs_position:
            rows = rows.filter(pl.col(X).is_not_null() | pl.col(GONE))
        ids, times = (pl.concat([current[name], rows[name]]) for name in (ID, TIME))
        is_timed = frozen(times.is_not_null().to_numpy())
        in_order = _are_latest(previous_alike(ids), ints(times.fill_null(-NEVER)), is_timed)
        kept = in_order[current.height :]
        return rows if kept.all() else rows.filter(kept)

    def _ranked(self, changes: pl.DataFrame, known: int) -> pl.DataFrame:
        """Less the first `known`, which are in force. An end repeats the row that it ends."""
        ranks, source = np.empty((2, changes.height), np.int64)
        ranks[:known] = ints(changes[RANK].head(known))
        is_gone = frozen(changes[GONE].to_numpy())
        _rank(previous_alike(changes[ID]), is_gone, known, self._next_rank, ranks, source)
        self._next_rank += changes.height
        if not is_gone.any():
            return with_series(changes.slice(known), pl.Series(RANK, ranks[known:]))
        counts = known + np.flatnonzero(source[known:] >= 0)
        own = rows_at(changes[GONE, NOW, ORDER], counts)
        return with_series(rows_at(changes, source[counts]), *own, pl.Series(RANK, ranks[counts]))


@kernel
def _are_latest(previous: Indexes, times: Ints, is_timed: Flags) -> Flags:
    """Which rows have no later time before them with their id."""
    latest, flags = times.copy(), np.empty(len(times), np.bool_)
    for row in range(len(times)):
        if previous[row] >= 0:
            latest[row] = max(times[row], latest[previous[row]])
        flags[row] = latest[row] == times[row] or not is_timed[row]
    return flags


@kernel
def _rank(
    previous: Indexes, is_gone: Flags, known: int, next_rank: int, ranks: Ints, source: Ints
) -> None:
    """Fill in the ranks, and the row whose values each has: -1 for an end of nothing."""
    for row in range(len(ranks)):
        before = previous[row]
        goes_on = before >= 0 and not is_gone[before]
        source[row] = row if not is_gone[row] else before if goes_on else -1
        if row >= known:
            ranks[row] = ranks[before] if goes_on else next_rank + row


def _is_in_turn(rows: pl.DataFrame) -> bool:
    now, order = ints(rows[NOW]), ints(rows[ORDER])
    return bool(((now[1:] > now[:-1]) | ((now[1:] == now[:-1]) & (order[1:] >= order[:-1]))).all())


def _with_withdrawals(news: pl.DataFrame, current: pl.DataFrame) -> pl.DataFrame:
    """A row that has no shape and ends as it begins, as a cancelled alert's does, takes away the
    fence with its id."""
    if not {X, TIME, END_TIME} <= {*news.columns} or not news[X].has_nulls():
        return news
    withdraws = (news[X].is_null() & (news[END_TIME] == news[TIME])).fill_null(False)
    return news.with_columns(news[GONE] | withdraws)


def _downtime_of_rows(downtime: Downtime, rows: pl.DataFrame) -> pl.Expr:
    """Below a merge, that of each row's own feed."""
    any_feed, *totals = downtime.totals.tolist()
    if FEED not in rows or not totals:
        return pl.lit(any_feed, pl.Int64)
    by_feed = dict(zip(downtime.feeds, totals, strict=True))
    return pl.col(FEED).replace_strict(by_feed, default=any_feed, return_dtype=pl.Int64)


def _in_order(new: pl.DataFrame, before: pl.DataFrame, expiry: pl.Expr, now: int) -> pl.DataFrame:
    """The new changes, and an end for each row whose window passes before the next for its id."""
    replaced = pl.col(NOW).shift(-1).over(ID).fill_null(now)
    ends = pl.concat([before, new]).filter(~pl.col(GONE) & (expiry < replaced))
    ends = ends.with_columns(
        expiry.alias(NOW), pl.lit(NEVER, pl.Int64).alias(ORDER), pl.lit(True).alias(GONE)
    )
    return pl.concat([new, ends.sort(ID)]).sort(NOW, ORDER, maintain_order=True)


def among_changes(
    rows: pl.DataFrame,
    changed: Sequence[tuple[BroadcastRunner, pl.DataFrame]],
    now: int,
    work: Work,
    retest: Retest | None,
    *,
    is_numbered: bool = False,
) -> pl.DataFrame:
    """The results of rows that meet these changes.

    With `is_numbered`, ORDER counts the changes and all rows, of which these are only some.
    """
    if not changed:
        return work(rows, now)
    if retest:
        return pl.concat(_one_at_a_time(rows, changed, now, work, retest, is_numbered=is_numbered))
    ((runner, changes),) = changed
    return pl.concat(_in_previews(rows, changes, now, runner, work))


def _in_previews(
    rows: pl.DataFrame, changes: pl.DataFrame, now: int, runner: BroadcastRunner, work: Work
) -> Iterator[pl.DataFrame]:
    """For an operator that only looks: it sees many changes at once, each row as of its turn."""
    as_of, state = changes_before(rows, changes), runner.broadcast.state
    start, done, wanted = 0, 0, runner.broadcast.changes_a_turn
    while start < changes.height:
        # About one version of each id a turn, so that a row meets few that are not its own.
        size = max(state.current.height, _FEWEST_CHANGES_A_TURN, wanted())
        turn = changes.slice(start, size)
        is_last = start + size >= changes.height
        end = rows.height if is_last else int(np.searchsorted(as_of, start + size, side="right"))
        if end > done:
            state.preview(turn)
            part = rows[done:end].with_columns(pl.Series(AS_OF, as_of[done:end] - start))
            yield work(part, part[NOW][-1])
        runner.apply(turn)
        start, done = start + size, end
    yield work(rows.clear(), now)


def _one_at_a_time(
    rows: pl.DataFrame,
    changed: Sequence[tuple[BroadcastRunner, pl.DataFrame]],
    now: int,
    work: Work,
    retest: Retest,
    *,
    is_numbered: bool,
) -> Iterator[pl.DataFrame]:
    """For an operator that retests its tracks. Ids that arrive together change together."""
    every = in_turn([changes for _, changes in changed])
    rows_before = np.searchsorted(changes_before(rows, every), np.arange(every.height), "right")
    all_before = ints(every[ORDER]) - np.arange(every.height) if is_numbered else rows_before
    turns = every.with_columns(rows=pl.Series(all_before)).with_columns(
        version=pl.col(ID).cum_count().over(NOW, "rows", "runner", ID)
    )
    together = turns.select(pl.struct(NOW, "rows", "version").rle_id()).to_series()
    owner, change = ints(every["runner"]), ints(every["change"])
    done = 0
    for turn in np.split(np.arange(every.height), np.flatnonzero(np.diff(together)) + 1):
        at, end = every[NOW][int(turn[0])], int(rows_before[turn[0]])
        yield work(rows[done:end], at)
        differs = [
            runner.apply(changes[own])
            for number, (runner, changes) in enumerate(changed)
            if len(own := change[turn][owner[turn] == number])
        ]
        if any(differs):
            yield retest(at, every[ORDER][int(turn[-1])])
        done = end
    yield work(rows[done:], now)


def in_turn(changed: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """The NOW, ORDER and ID of each "change" of each "runner", in order."""
    return pl.concat(
        changes.select(NOW, ORDER, ID, runner=number).with_row_index("change")
        for number, changes in enumerate(changed)
    ).sort(NOW, ORDER, maintain_order=True)


def changes_before(rows: pl.DataFrame, changes: pl.DataFrame) -> Ints:
    """For each row, how many changes came before it. A row's own change comes before it."""
    stamps = (
        (each if _is_in_turn(each) else each[NOW, ORDER].sort(NOW, ORDER))[name]
        for each in (rows, changes)
        for name in (NOW, ORDER)
    )
    return frozen(_count_before(*map(ints, stamps)))


@kernel
def _count_before(now: Ints, order: Ints, their_now: Ints, their_order: Ints) -> Ints:
    counts, count = np.empty(len(now), np.int64), 0
    for row in range(len(now)):
        stamp = now[row], order[row]
        while count < len(their_now) and (their_now[count], their_order[count]) <= stamp:
            count += 1
        counts[row] = count
    return counts
