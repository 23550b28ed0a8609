"""Where the live loop's rows and its processing time come from: a replay, or open feeds."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import numpy as np
import polars as pl

from wakeline.core.clock import doubt
from wakeline.core.columns import NOW, RECEIVED
from wakeline.core.errors import under
from wakeline.core.frames import series_of, with_series, without
from wakeline.core.kernel import ints
from wakeline.core.schema import Schema
from wakeline.core.units import NEVER, SECOND
from wakeline.engine.down_times import DownTimes
from wakeline.engine.flow import Arrivals
from wakeline.engine.holding import EarlyRows
from wakeline.engine.outcome import Counts, Outcome
from wakeline.engine.timeline import BEGINNING, in_time_order, with_clock
from wakeline.plugin.inputs import Stream, Table
from wakeline.store.state import StateStore, cursor_note, saved_clock

REPLAY_ROWS = 20_000
# In the saved clock: for how long after it the analytic still ran, with all its feeds up.
UP_FOR = "up for"


class Inflow(ABC):
    # Whether time goes on while the analytic is stopped.
    is_real_time: bool

    @property
    @abstractmethod
    def schemas(self) -> dict[str, Schema]:
        """Of the feeds whose fields are known by now."""

    @property
    @abstractmethod
    def ended(self) -> bool: ...

    @property
    def progress(self) -> tuple[int, int] | None:
        """Rows done and rows in all, where there is an end."""
        return None

    @property
    def down(self) -> list[str]:
        """The feeds on which nothing could arrive during the last `take`."""
        return []

    @property
    def up_until(self) -> int:
        """All feeds have been up from the last `take` until then."""
        return -NEVER

    @property
    def has_changes(self) -> bool:
        return False

    @property
    def next_due(self) -> int:
        """It has no rows before this time, but for those that a log has yet to get."""
        return -NEVER

    def has_rows(self, until: int) -> bool:
        """Whether a log has some that wait."""
        return False

    @abstractmethod
    def wall_time(self) -> int:
        """How far the clock would be if no row had to wait."""

    @abstractmethod
    def take(self, until: int, outcome: Outcome, counts: Counts) -> Arrivals:
        """Some or all of what arrived by `until`. Never waits, and the clock never falls."""

    def take_up(self, store: StateStore) -> None:  # noqa: B027
        """Go on from the saved clock."""

    def save(self, store: StateStore) -> None:  # noqa: B027
        """Note, inside the step's transaction, that all rows taken are dealt with."""

    def committed(self) -> None:  # noqa: B027
        """That transaction is on disk."""


class Replays(Inflow):
    """Recorded rows in time order. Their times are both the clock and the cursor."""

    is_real_time = False

    def __init__(self, tables: Mapping[str, Table], pace: float, until: int | None) -> None:
        self._tables, self._pace = tables, pace
        self._timeline = _Timeline(tables)
        self._is_new = until is None
        self._now = BEGINNING if until is None else until
        self._timeline.take(self._now)
        self._started: tuple[float, int] | None = None

    @property
    def schemas(self) -> dict[str, Schema]:
        return {name: table.schema for name, table in self._tables.items()}

    @property
    def ended(self) -> bool:
        return self._timeline.horizon(1) is None

    @property
    def progress(self) -> tuple[int, int]:
        return self._timeline.progress

    def take(self, until: int, outcome: Outcome, counts: Counts) -> Arrivals:
        if self._is_new:
            for name, table in self._tables.items():
                outcome.set_aside(name, table.rejects)
                counts.add_read(Table(table.rows.clear(), table.schema, table.rejects))
        if (horizon := self._timeline.horizon(REPLAY_ROWS)) is not None:
            self._now = min(horizon, until)
        self._is_new = False
        rows = self._timeline.take(self._now)
        for name, each in rows.items():
            counts.add_read(Table(each, self._tables[name].schema))
        return Arrivals(self._now, rows, is_last=self.ended)

    def wall_time(self) -> int:
        if self._started is None:
            first = self._timeline.horizon(1) if self._now == BEGINNING else self._now
            self._started = time.monotonic(), first or 0
        if self._pace == float("inf"):
            return NEVER
        started, origin = self._started
        return origin + round((time.monotonic() - started) * self._pace * SECOND)


class _Timeline:
    """Cuts loaded rows into batches in time order."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self._rows = {
            name: with_clock(in_time_order(table.rows), 0, by_time=True)
            for name, table in tables.items()
        }
        self._times = {name: ints(rows[NOW]) for name, rows in self._rows.items()}
        self._taken = dict.fromkeys(tables, 0)

    @property
    def progress(self) -> tuple[int, int]:
        return sum(self._taken.values()), sum(map(len, self._times.values()))

    def horizon(self, rows: int) -> int | None:
        """The time by which no input has had much over `rows` more; None at the end."""
        left = [times[self._taken[name] :] for name, times in self._times.items()]
        full = [int(times[rows - 1]) for times in left if len(times) >= rows]
        ends = [int(times[-1]) for times in left if len(times)]
        return min(full) if full else max(ends, default=None)

    def take(self, until: int) -> dict[str, pl.DataFrame]:
        """The rows not yet taken, up to and including a time."""
        batch = {}
        for name, times in self._times.items():
            start, end = self._taken[name], int(np.searchsorted(times, until, side="right"))
            if end > start:
                batch[name] = self._rows[name].slice(start, end - start)
                self._taken[name] = end
        return batch


class Streams(Inflow):
    """Feeds that deliver as things happen."""

    is_real_time = True

    def __init__(
        self,
        streams: Mapping[str, Stream],
        max_future: Mapping[str, int | None],
        clock: Callable[[], int],
        store: StateStore,
        down_times: Mapping[str, DownTimes] | None = None,
    ) -> None:
        self._streams, self._clock, self._down_times = streams, clock, down_times or {}
        self._max_future = max_future
        self._down: list[str] = []
        self._has_taken = False
        self.take_up(store)
        if up_for := saved_clock(store).get(UP_FOR):
            for each in self._down_times.values():
                each.was_up_until(self._now + up_for)

    def take_up(self, store: StateStore) -> None:
        self._early = {n: EarlyRows(n, self._max_future[n], store) for n in self._streams}
        self._now: int = saved_clock(store).get("now", BEGINNING)

    @property
    def schemas(self) -> dict[str, Schema]:
        return {name: each.schema for name, each in self._streams.items() if each.schema}

    @property
    def ended(self) -> bool:
        return all(each.ended and self._early[n].is_empty for n, each in self._streams.items())

    @property
    def down(self) -> list[str]:
        return self._down

    @property
    def up_until(self) -> int:
        known = self._down_times
        return min(known[name].up_until if name in known else -NEVER for name in self._streams)

    @property
    def has_changes(self) -> bool:
        return self._has_taken or any(each.has_changes for each in self._early.values())

    @property
    def next_due(self) -> int:
        # A feed with no log makes its rows when it is asked.
        if self._streams.keys() - self._down_times.keys():
            return -NEVER
        return min((each.next_due for each in self._early.values()), default=NEVER)

    def has_rows(self, until: int) -> bool:
        return any(each.horizon(until) is not None for each in self._streams.values())

    def wall_time(self) -> int:
        return max(self._now, self._clock())

    def take(self, until: int, outcome: Outcome, counts: Counts) -> Arrivals:
        # Each feed is up or down for the whole of a step.
        states = {name: each.after(self._now) for name, each in self._down_times.items()}
        until = min([until, *(change for _, change in states.values() if change is not None)])
        # A timer must not fire while the row that would cancel it waits in a log.
        waiting = [each.horizon(until) for each in self._streams.values()]
        before, until = self._now, min([until, *(each for each in waiting if each is not None)])
        self._now, self._down = max(before, until), []
        arrivals = Arrivals(self._now, {}, doubt=doubt())
        for name, stream in self._streams.items():
            with under("feeds", name):
                table = stream.take(self._now)
            rows = None
            if table:
                self._has_taken = True
                counts.add_read(table)
                outcome.set_aside(name, table.rejects)
                rows = self._stamped(table.rows, before) if table.rows.height else None
                if table.gone is not None and table.gone.height:
                    arrivals.gone[name] = self._stamped(table.gone, before)
            if name in states and states[name][0]:
                self._down.append(name)
            if stream.schema:
                rows = self._early[name].admit(rows, stream.schema, self._now, outcome)
                if rows is not None:
                    arrivals.rows[name] = rows
        return arrivals

    def committed(self) -> None:
        self._has_taken = False
        for name, stream in self._streams.items():
            self._early[name].has_changes = False
            stream.committed()

    def _stamped(self, rows: pl.DataFrame, before: int) -> pl.DataFrame:
        """A row that was still on its way to the log reaches the steps a moment late."""
        if RECEIVED in rows:
            # One that was logged before the clock went back was received by now at the latest.
            received = np.minimum(rows[RECEIVED].cast(pl.Int64).to_numpy(), self._now)
            rows = without(rows, RECEIVED)
        else:
            received = np.full(rows.height, self._now, np.int64)
        # And no later than the rows after it, or processing time would fall within the batch.
        now = np.maximum(np.minimum.accumulate(received[::-1])[::-1], before)
        return with_series(rows, series_of(RECEIVED, received), series_of(NOW, now))

    def save(self, store: StateStore) -> None:
        for name, stream in self._streams.items():
            store.set_note(cursor_note(name), stream.cursor)
            self._early[name].save(store)
