"""Runs a gather operator live: each step of time is a *window*, which leaves and is then corrected.

- The rows themselves are stored, and a window is worked out from them as a batch run would. So any
  statistic can lose a row, and an edit of the step applies to the whole of an open window.
- The logs only grow. Of rows with one RESULT and TIME the last counts, unless it is a retraction.
- A correction compares only the groups that its rows belong to with what was sent. So an edit
  alone corrects nothing.
- A window is noted as pending until the commit that has its results. Work on it may take many
  steps, and starts over after a crash. Windows that are on time never wait for corrections.
- Nothing saved is a time of the clock.
"""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple, cast

import numpy as np
import polars as pl

from wakeline.core.columns import (
    HIDDEN,
    NOW,
    ORDER,
    RECEIVED,
    REPLACED,
    RESULT,
    RETRACTED,
    REVISION,
    TIME,
)
from wakeline.core.digest import digest_texts
from wakeline.core.frames import frame_of, only, repeated, with_series
from wakeline.core.kernel import Flags, Ints, ints
from wakeline.core.schema import Schema, column_as_text, conform
from wakeline.core.spill import size_of
from wakeline.core.units import NEVER, SECOND
from wakeline.engine.carried_groups import REVISED
from wakeline.engine.gathering import Gatherer, finished
from wakeline.engine.graph import stamped
from wakeline.engine.outages import BACKLOG_WAIT, Downtime
from wakeline.engine.outcome import Outcome
from wakeline.engine.results import differences
from wakeline.engine.sorting import joined
from wakeline.plugin.operators import GatherOperator
from wakeline.store.windows import FULL_CHUNK, Chunk, WindowLog, WindowStore

_BATCH, _GROUP = f"{HIDDEN}batch", f"{HIDDEN}group"
# A retraction names these. The order of chunks holds only among rows of one hour.
_VERSION = (RESULT, TIME)
_RETRACTS = pl.col(REVISION).is_in([RETRACTED, REPLACED]).fill_null(False)

# A window waits until its late rows pause, so that a backlog corrects it once. But no longer.
_PAUSE, _LONGEST_WAIT = BACKLOG_WAIT, 20 * SECOND
# Bytes of rows that each job reads in one step.
_READ_A_STEP = 4 * FULL_CHUNK
# A chunk takes as long as so many bytes more would.
_COST_OF_A_CHUNK = FULL_CHUNK // 16
_MOST_BYTES_CACHED = 64 * 2**20

# Work that is done in parts. It yields the bytes that it has read, and returns rows.
_Work = Generator[int, None, pl.DataFrame]


@dataclass
class _Pending:
    """A window that has rows which its results lack."""

    end: int
    # The first batch with such rows; 0 if the window has yet to leave in the ordinary way.
    since: int
    due: int
    deadline: int


class _Job(NamedTuple):
    # By their starts, in order.
    windows: Mapping[int, _Pending]
    work: _Work
    # The newest chunk that it reads.
    chunk: int


class WindowRunner:
    def __init__(
        self,
        operator: GatherOperator,
        schema: Schema,
        store: WindowStore,
        now: int,
        *,
        lag: int,
        correct_late: int,
    ) -> None:
        """`schema` is that of the rows. A window is due `lag` after its end."""
        assert operator.windows
        self._step, self._operator, self._windows = store.step, operator, operator.windows
        self._store, self._lag, self._correct_late, self._now = store, lag, correct_late, now
        self._taken = _Log(store.taken, {**schema.columns, **REVISED, _BATCH: pl.Int64()})
        self._sent = _Log(store.sent, {**operator.schema.columns, **REVISED, _GROUP: pl.UInt64()})
        self._partials, self._no_results = _Partials(operator), stamped(operator.schema)

        progress, pending = store.noted()
        # Results keep their identity when the step is renamed.
        self._salt: str = progress.get("salt", store.step)
        self._batch: int = progress.get("batch", 0)
        # The end of the latest window that has left. Those that end by `closed` take no more rows.
        self._left: int = progress.get("left", -NEVER)
        self._closed: int = progress.get("closed", -NEVER)

        self._pending: dict[int, _Pending] = {}
        # When the first of them is due.
        self._soonest = NEVER
        # Until then nothing leaves, since rows from while the analytic was stopped may follow.
        self._held_until = -NEVER
        # By whether it corrects.
        self._jobs: dict[bool, _Job] = {}
        self._has_new_pending = False
        self._restore(pending)

    @property
    def has_changes(self) -> bool:
        return self._has_new_pending or bool(self._taken.unsaved or self._sent.unsaved)

    @property
    def is_busy(self) -> bool:
        """Whether it has work to do at once."""
        return (bool(self._jobs) or self._soonest <= self._now) and self._held_until <= self._now

    @property
    def next_due(self) -> int:
        return max(-NEVER if self._jobs else self._soonest, self._held_until)

    @property
    def is_empty(self) -> bool:
        return not (self._pending or self._jobs)

    def step(
        self, rows: pl.DataFrame, now: int, downtime: Downtime, outcome: Outcome, *, is_last: bool
    ) -> pl.DataFrame:
        """The results of the windows that are due, or of all at the last step."""
        if downtime.resumed - downtime.stopped > BACKLOG_WAIT and now > downtime.stopped:
            self._held_until = max(self._held_until, downtime.resumed)
        if rows.height:
            self._take(rows, downtime, outcome)
        results = []
        if is_last or now >= self._held_until:
            for corrects in (False, True):
                results += self._advance(corrects, NEVER if is_last else now)
        before, self._now = self._now, now
        if not results:
            return self._no_results.empty()
        rows = pl.concat(results)
        left = rows[NOW].clip(min(before, now), now).cum_max()
        rows = with_series(rows, left, left.alias(RECEIVED), repeated(ORDER, NEVER, rows.height))
        return rows if self._correct_late else rows.drop(REVISED)

    def save(self) -> None:
        """Inside the step's transaction."""
        if not self.has_changes:
            return
        every = [*self._pending.items()] if self._has_new_pending else []
        every += [each for job in self._jobs.values() for each in job.windows.items()]
        progress = {"salt": self._salt, "batch": self._batch}
        self._store.note(
            progress | {"left": self._left, "closed": self._closed},
            [(s, w.end, w.since) for s, w in every] if self._has_new_pending else None,
        )
        self._taken.save(self._batch, max((job.chunk for job in self._jobs.values()), default=0))
        self._sent.save(self._batch, 0)
        if self._closed > -NEVER:
            first_open = int(self._windows.starts(np.array([self._closed]))[0])
            needed = min([first_open, *self._pending, *(start for start, _ in every)])
            self._store.taken.drop_before(needed)
            self._store.sent.drop_before(needed)

    def committed(self) -> None:
        self._taken.unsaved, self._sent.unsaved, self._has_new_pending = [], [], False

    def _restore(self, saved: Sequence[tuple[int, int, int]]) -> None:
        if not saved:
            return
        old = np.array(saved, np.int64)
        starts = self._windows.starts(old[:, 0])
        fits = (starts == old[:, 0]) & (self._windows.ends(starts) == old[:, 1])
        for (start, end, since), is_same in zip(saved, fits, strict=True):
            found = {start: end} if is_same else self._after_edit(start, end, since)
            for each, its_end in found.items():
                due = self._now if since else its_end + self._lag
                if since < getattr(self._pending.get(each), "since", NEVER):
                    self._pending[each] = _Pending(its_end, since, due, due + _LONGEST_WAIT)
                    self._soonest = min(self._soonest, due)

    def _after_edit(self, start: int, end: int, since: int) -> dict[int, int]:
        """The windows that now have the pending rows of one that had another length."""
        found: dict[int, int] = {}
        for part in self._taken.parts(np.array([start]), np.array([end])):
            rows = self._taken.rows(part)
            rows = rows.filter(pl.col(TIME).is_between(start, end, "left"), pl.col(_BATCH) >= since)
            if rows.height:
                starts = np.unique(self._windows.starts(ints(rows[TIME])))
                found.update(zip(starts.tolist(), self._windows.ends(starts).tolist(), strict=True))
        return found

    def _take(self, rows: pl.DataFrame, downtime: Downtime, outcome: Outcome) -> None:
        times, nows = ints(rows[TIME]), ints(rows[NOW])
        starts, firsts, window = np.unique(
            self._windows.starts(times), return_index=True, return_inverse=True
        )
        lasts = np.zeros(len(starts), np.int64)
        lasts[window] = nows
        self._batch += 1
        if not self._correct_late:
            self._closed = max(self._closed, self._left)
        each = (
            array.tolist() for array in (starts, self._windows.ends(starts), nows[firsts], lasts)
        )
        is_open = np.array([self._note(downtime, *one) for one in zip(*each, strict=True)])
        if not is_open.all():
            refused, rows = rows.filter(~is_open[window]), rows.filter(is_open[window])
            if REVISION in refused:
                refused = refused.filter(pl.col(REVISION).ne_missing(REPLACED))
            if refused.height:
                outcome.too_late.append((self._step, refused))
        if rows.height:
            self._taken.add(with_series(rows, repeated(_BATCH, self._batch, rows.height)))
        if self._correct_late:
            # By the rows, so that a backlog is not too late. One from the future counts as of now.
            latest = int(np.minimum(times, nows).max())
            self._closed = max(self._closed, latest - self._lag - self._correct_late)

    def _note(self, downtime: Downtime, start: int, end: int, first: int, last: int) -> bool:
        """Rows for a window came from `first` to `last`. Returns whether it takes them."""
        due, window = end + self._lag, self._pending.get(start)
        if window is None:
            if end <= self._closed:
                return False
            is_held = downtime.stopped < due and first <= self._held_until
            is_on_time = is_held or (first <= due and self._now < due)
            deadline = max(first, due) + _LONGEST_WAIT
            window = _Pending(end, 0 if is_on_time else self._batch, due, deadline)
            self._pending[start], self._has_new_pending = window, True
        if window.since or (due < last and due < self._held_until):
            limit = max(window.deadline, self._held_until + _LONGEST_WAIT)
            window.due = min(last + _PAUSE, limit)
        self._soonest = min(self._soonest, window.due)
        return True

    def _advance(self, corrects: bool, now: int) -> list[pl.DataFrame]:
        """Some more of the work on the windows that are on time, or on those that are not."""
        if corrects not in self._jobs and now >= self._soonest:
            self._begin(corrects, now)
        if corrects not in self._jobs:
            return []
        job, read = self._jobs[corrects], 0
        try:
            while read < _READ_A_STEP or now == NEVER:
                read += next(job.work)
        except StopIteration as done:
            del self._jobs[corrects]
            self._has_new_pending = True
            return [done.value, *(self._advance(corrects, now) if now == NEVER else ())]
        return []

    def _begin(self, corrects: bool, now: int) -> None:
        busy = {start for job in self._jobs.values() for start in job.windows}
        windows = {
            start: self._pending.pop(start)
            for start, window in sorted(self._pending.items())
            if window.due <= now and bool(window.since) == corrects and start not in busy
        }
        if corrects and windows:
            # Rows in any order would otherwise start a job with each step.
            for window in (each for each in self._pending.values() if each.since):
                window.due = max(window.due, now + _PAUSE)
                window.deadline = max(window.deadline, window.due)
        self._soonest = min((window.due for window in self._pending.values()), default=NEVER)
        if not windows:
            return
        ends = np.array([window.end for window in windows.values()])
        self._left = max(self._left, int(ends.max()))
        parts = self._taken.parts(np.array(list(windows)), ends)
        newest = max((part.number for part in parts if isinstance(part, Chunk)), default=0)
        self._jobs[corrects] = _Job(windows, self._work(windows, parts, corrects), newest)

    def _work(self, windows: Mapping[int, _Pending], parts: list["_Part"], corrects: bool) -> _Work:
        spans = _Spans(np.array(list(windows)), np.array([w.end for w in windows.values()]))
        # Even one that is on time may have left, if the clock or `wait` has changed since.
        old, touched = (yield from self._sent.current(spans)), None
        if corrects or old.height:
            touched = yield from self._touched(windows, spans, parts)
            old = old.filter(pl.col(_GROUP).is_in(self._groups(touched).implode()))
        new = yield from self._results(spans, parts, touched)
        if self._correct_late:
            if corrects or old.height:
                new = differences(old.drop(REVISION), new.drop(REVISION))
            self._sent.add(new := conform(new, self._sent.kinds))
        dues = np.array([window.due for window in windows.values()])
        return with_series(new.drop(_GROUP), pl.Series(NOW, dues[spans.of(ints(new[TIME]))]))

    def _results(self, spans: "_Spans", parts: list["_Part"], groups: pl.DataFrame | None) -> _Work:
        """Of some groups, or of all. Each has a RESULT from its group and its order in that."""
        operator, by = self._operator, list(self._operator.by)
        with closing(Gatherer(replace(operator, keep=lambda kept: kept, vet=None))) as gatherer:
            for kept, size in self._partials.of(self._taken, parts, spans):
                if groups is None:
                    gatherer.add(kept)
                elif kept.height and groups.height:
                    gatherer.add(kept.join(groups, by, "semi", nulls_equal=True))
                yield size
            order = list(dict.fromkeys([self._windows.column, *operator.order, *by]))
            results = joined(finished(operator, gatherer.kept(), order))
        if results.height:
            results = with_series(results, self._groups(results))
            texts = results.select(pl.format("{} {}", _GROUP, pl.int_range(pl.len()).over(_GROUP)))
            results = with_series(results, pl.Series(RESULT, digest_texts(texts.to_series())))
        return conform(results, self._sent.kinds)

    def _touched(
        self, windows: Mapping[int, _Pending], spans: "_Spans", parts: list["_Part"]
    ) -> _Work:
        """The groups that have gained or lost a row."""
        since, found = np.array([window.since for window in windows.values()]), []
        recent = [p for p in parts if not isinstance(p, Chunk) or p.batch >= since.min()]
        for rows, cost in self._taken.read(recent, spans):
            rows = rows.filter(ints(rows[_BATCH]) >= since[spans.of(ints(rows[TIME]))])
            if rows.height and (kept := self._operator.keep(rows)).height:
                found.append(kept.select(self._operator.by).unique())
            yield cost
        return pl.concat(found).unique() if found else pl.DataFrame()

    def _groups(self, rows: pl.DataFrame) -> pl.Series:
        """Digests that stay the same when a field widens."""
        if rows.is_empty():
            return pl.Series(_GROUP, dtype=pl.UInt64)
        ends = pl.Series("end", self._windows.ends(ints(rows[self._windows.column])))
        keys = frame_of([ends, *(_as_text(rows[name]) for name in self._operator.by)])
        texts = keys.select(pl.struct(pl.all()).struct.json_encode()).to_series()
        return pl.Series(_GROUP, digest_texts(self._salt + texts))


def _as_text(keys: pl.Series) -> pl.Series:
    if keys.dtype == pl.Binary:
        return keys.bin.encode("hex")
    keys = keys.to_physical() if keys.dtype == pl.Duration else keys
    return column_as_text(keys)


class _Spans(NamedTuple):
    """Some windows, in order."""

    starts: Ints
    ends: Ints

    def of(self, times: Ints) -> Ints:
        """For each time, the last window that starts by then."""
        return np.searchsorted(self.starts, times, "right") - 1

    def overlap(self, firsts: Ints, lasts: Ints) -> Flags:
        at = self.of(lasts)
        return (at >= 0) & (firsts < self.ends[at])

    def within(self, rows: pl.DataFrame) -> pl.DataFrame:
        is_in = self.overlap(times := ints(rows[TIME]), times)
        return rows if is_in.all() else rows.filter(is_in)


# A chunk on disk, or rows that have yet to be committed.
_Part = Chunk | pl.DataFrame


@dataclass
class _Log:
    """A log on disk, and what this step adds to it."""

    disk: WindowLog
    kinds: Mapping[str, pl.DataType]
    unsaved: list[pl.DataFrame] = field(default_factory=list)

    def add(self, rows: pl.DataFrame) -> None:
        if rows.height:
            self.unsaved.append(conform(rows, self.kinds))

    def save(self, batch: int, in_use: int) -> None:
        for rows in self.unsaved:
            self.disk.add(rows, batch, in_use)

    def parts(self, starts: Ints, ends: Ints) -> list[_Part]:
        """Those that may have rows of these windows, newest first."""
        chunks = self.disk.chunks(int(starts[0]), int(ends[-1]))
        _, firsts, lasts, *_ = np.array(chunks, np.int64).reshape(-1, len(Chunk._fields)).T
        wanted = np.flatnonzero(_Spans(starts, ends).overlap(firsts, lasts))
        return [*reversed(self.unsaved), *(chunks[at] for at in wanted)]

    def rows(self, part: _Part) -> pl.DataFrame:
        """A value that does not fit its field after an edit is null."""
        rows = self.disk.rows(part.number) if isinstance(part, Chunk) else part
        for name, kind in rows.schema.items():
            if (wanted := self.kinds.get(name, kind)) != kind:
                try:
                    conform(rows, {name: wanted})
                except pl.exceptions.PolarsError:
                    is_plain = not (kind.is_nested() or wanted.is_nested())
                    fitted = pl.col(name).cast(wanted, strict=False) if is_plain else pl.lit(None)
                    rows = rows.with_columns(fitted.alias(name))
        return conform(rows, self.kinds)

    def read(self, parts: Iterable[_Part], spans: _Spans) -> Iterator[tuple[pl.DataFrame, int]]:
        """The windows' rows, with what they cost. Small parts are put together, in their order."""
        frames: list[pl.DataFrame] = []
        cost = 0
        for part in parts:
            frames.append(self.rows(part))
            cost += _COST_OF_A_CHUNK + (part.size if isinstance(part, Chunk) else 0)
            if cost >= FULL_CHUNK:
                yield spans.within(pl.concat(reversed(frames))), cost
                frames, cost = [], 0
        if frames:
            yield spans.within(pl.concat(reversed(frames))), cost

    def current(self, spans: _Spans) -> _Work:
        frames = [pl.DataFrame(schema=dict(self.kinds))]
        for rows, cost in self.read(self.parts(*spans), spans):
            frames.append(rows)
            yield cost
        return _in_force(pl.concat(reversed(frames)))


def _in_force(rows: pl.DataFrame, retracted: pl.DataFrame | None = None) -> pl.DataFrame:
    """`retracted` has the retractions that came after these rows."""
    if retracted is not None and retracted.height:
        rows = rows.join(retracted, _VERSION, "anti", maintain_order="left")
    if rows[REVISION].null_count() == rows.height:
        return rows
    return rows.filter(
        pl.struct(_VERSION).is_last_distinct() | pl.col(RESULT).is_null(), ~_RETRACTS
    )


class _Cached(NamedTuple):
    # How many later retractions were applied. They are only ever added to.
    retracted: int
    kept: pl.DataFrame
    # The chunk's own.
    retractions: pl.DataFrame


class _Partials:
    """What the operator keeps of stored rows. That of full chunks is cached where it is small, so
    one late row does not have a whole day read again."""

    def __init__(self, operator: GatherOperator) -> None:
        self._keep = operator.keep
        self._cache: dict[int, _Cached] = {}
        self._size = 0

    def of(
        self, log: _Log, parts: list[_Part], spans: _Spans
    ) -> Iterator[tuple[pl.DataFrame, int]]:
        """Kept rows, each with the bytes that were read for them."""
        later = pl.DataFrame(schema={RESULT: pl.UInt64, TIME: pl.Int64})
        for is_cached, some in groupby(parts, lambda part: self._is_worth_caching(part, spans)):
            if is_cached:
                for chunk in cast(Iterator[Chunk], some):
                    found, cost = self._cached(log, chunk, later)
                    later = _with(later, found.retractions)
                    yield found.kept, cost
                continue
            for rows, cost in log.read(some, spans):
                kept, later = self._kept(_in_force(rows, later)), _with(later, _retractions(rows))
                yield kept, cost

    def _is_worth_caching(self, chunk: _Part, spans: _Spans) -> bool:
        if not isinstance(chunk, Chunk) or chunk.size < FULL_CHUNK:
            return False
        first, last = spans.of(np.array([chunk.first, chunk.last]))
        return bool(first == last and chunk.last < spans.ends[last])

    def _cached(self, log: _Log, chunk: Chunk, later: pl.DataFrame) -> tuple[_Cached, int]:
        later = later.filter(pl.col(TIME).is_between(chunk.first, chunk.last))
        found = self._cache.get(chunk.number)
        if found and found.retracted == later.height:
            return found, _COST_OF_A_CHUNK + size_of(found.kept)
        rows = log.rows(chunk)
        found = _Cached(later.height, self._kept(_in_force(rows, later)), _retractions(rows))
        self._forget(chunk.number)
        if (size := _size_of(found)) * 4 < chunk.size:
            self._cache[chunk.number], self._size = found, self._size + size
            while self._size > _MOST_BYTES_CACHED:
                self._forget(min(self._cache))
        return found, chunk.size

    def _forget(self, number: int) -> None:
        if number in self._cache:
            self._size -= _size_of(self._cache.pop(number))

    def _kept(self, rows: pl.DataFrame) -> pl.DataFrame:
        return self._keep(rows) if rows.height else pl.DataFrame()


def _retractions(rows: pl.DataFrame) -> pl.DataFrame:
    has_any = rows[REVISION].null_count() < rows.height
    return only(rows.filter(_RETRACTS) if has_any else rows.clear(), _VERSION)


def _with(rows: pl.DataFrame, more: pl.DataFrame) -> pl.DataFrame:
    return rows.vstack(more) if more.height else rows


def _size_of(cached: _Cached) -> int:
    return size_of(cached.kept) + size_of(cached.retractions)
