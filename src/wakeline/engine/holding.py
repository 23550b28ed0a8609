"""Runs a hold operator: keeps its rows on disk, and lets each go when it is due."""

import polars as pl

from wakeline.core.clock import wall_time
from wakeline.core.columns import NOW, ORDER, TIME, TRACK
from wakeline.core.errors import ConfigError
from wakeline.core.moments import DUE
from wakeline.core.operators import HoldOperator
from wakeline.core.schema import fitted
from wakeline.core.units import NEVER
from wakeline.store.held_rows import HeldRows

_ROWS_A_RUN = 10_000
_MOST_ROWS_A_STEP = 100_000
_MOST_ROWS_CACHED = 200_000


class Holder:
    """A run on disk never changes. Its rows that were due by the last commit have left."""

    def __init__(self, operator: HoldOperator, store: HeldRows, now: int) -> None:
        self._operator, self._store, self._is_paused = operator, store, store.is_paused
        self._now = -NEVER if self._is_paused else now
        self._kinds = {**operator.schema.columns, DUE: pl.Int64()}
        # Of the runs that have begun to leave: when their next row is due, and some of their rows.
        self._next_due: dict[int, int] = {}
        self._cache: dict[int, pl.DataFrame] = {}
        self._soonest = -NEVER
        # After an edit that shortens the wait, new rows must not overtake those held from before.
        self._not_before = store.last_held_longer(operator.lag) or -NEVER
        # What this step has done, until it is committed.
        self._added = pl.DataFrame(schema=self._kinds)
        self._emptied: list[int] = []
        self._has_resumed = False

        self._shown = self._added.select([TRACK, TIME, DUE] if operator.sorts else [DUE])
        runs = store.begun(NEVER)
        # Reading one run now shows an edit that held rows do not fit.
        for run in runs if operator.sorts else runs[:1]:
            self._show(self._left_of(run.number))

    @property
    def has_changes(self) -> bool:
        return bool(self._emptied) or not self._added.is_empty()

    @property
    def is_empty(self) -> bool:
        return self._store.is_empty

    def horizon(self, until: int) -> int:
        """How far the clock may go in one step, so that a backlog leaves in parts."""
        if until < self._soonest:
            return until
        return self._store.time_of_row(_MOST_ROWS_A_STEP, self._now, until) or until

    def step(self, rows: pl.DataFrame, now: int, *, is_last: bool, doubt: int = 0) -> pl.DataFrame:
        """The rows that are due by `now`, or all at the last step, stamped with when they were."""
        now = NEVER if is_last else now
        leaving = self._released(now) if now >= self._soonest else []
        if rows.height:
            due = self._operator.due(rows, self._shown).alias(DUE)
            if doubt and not self._operator.sorts:
                # By a clock that may be ahead, a row may only look overdue.
                due = (due + doubt).clip(upper_bound=wall_time() + self._operator.lag).clip(due)
            rows = rows.with_columns(pl.max_horizontal(due, NOW, self._not_before))
            self._added = rows.filter(pl.col(DUE) > now).sort(DUE, maintain_order=True)
            self._soonest = min(self._soonest, self._added[DUE][0] if len(self._added) else NEVER)
            self._show(self._added)
            leaving.append(rows.filter(pl.col(DUE) <= now))
        self._now, self._has_resumed = self._now if is_last else now, self._is_paused
        if not leaving:
            return self._operator.schema.empty()
        if self._operator.sorts:
            self._shown = self._shown.filter(pl.col(DUE) > now)
        rows = pl.concat(leaving).sort(DUE, ORDER, maintain_order=True)
        if self._operator.sorts:
            rows = rows.sort(DUE, TIME, maintain_order=True).with_columns(rows[ORDER])
        return rows.with_columns(pl.col(DUE).alias(NOW)).drop(DUE)

    def save(self) -> None:
        """Inside the step's transaction."""
        if self._has_resumed:
            self._store.unpause()
        for number in self._emptied:
            self._store.remove(number)
        for run in self._added.iter_slices(_ROWS_A_RUN):
            self._store.add(run, DUE, self._operator.lag)

    def committed(self) -> None:
        self._added, self._emptied = self._added.clear(), []
        if self._has_resumed:
            self._is_paused = self._has_resumed = False

    def _show(self, held: pl.DataFrame) -> None:
        if self._operator.sorts:
            shown = pl.concat([self._shown, held.select(self._shown.columns)])
            self._shown = shown.rechunk() if shown.n_chunks() > 32 else shown

    def _released(self, now: int) -> list[pl.DataFrame]:
        leaving = []
        for run in self._store.begun(now):
            if self._next_due.get(run.number, run.first) > now:
                continue
            rows = self._cache.pop(run.number, None)
            rows = self._left_of(run.number) if rows is None else rows
            count = int((rows[DUE] <= now).sum())
            leaving.append(rows.head(count))
            if run.last <= now:
                self._emptied.append(run.number)
                self._next_due.pop(run.number, None)
                continue
            self._next_due[run.number] = rows[DUE][count]
            if sum(map(len, self._cache.values())) < _MOST_ROWS_CACHED:
                self._cache[run.number] = rows.slice(count)
        self._soonest = min([self._store.next_start(now) or NEVER, *self._next_due.values()])
        return leaving

    def _left_of(self, number: int) -> pl.DataFrame:
        try:
            return fitted(self._store.rows(number), self._kinds).filter(pl.col(DUE) > self._now)
        except ConfigError as error:
            message = f"The rows that this step holds no longer fit: {error.message}."
            raise ConfigError(message, hint="Undo the edit until they have left.") from None
