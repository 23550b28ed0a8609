"""Runs one track operator: turns rows and passing time into track events, and orders the results.

There are two kinds of time. TIME is event time, and the latest TIME of a track is its watermark: a
row before that is late. NOW is processing time, the analytic's clock when a row reaches the step.

Invariants:

- Timers are worked out from the rows' NOW, never from when a batch runs, and a timer's row is
  sorted to where the clock passed it. So no result depends on how rows are cut into batches.
- A late row changes no state, unless the operator `takes_late`. Where corrections follow, the
  runner reports such rows, and those that a timer has overtaken.
- A track's state follows from its own rows, the clock, the downtime and the fences, and from no
  other track's state. Its ids come from the step's name, its id and its watermark. So one saved
  row is all that another runner needs to go on with that track. The exception is `Lulls`, which
  all tracks share while a backlog from a stop is worked off.
- State changes in place, and nothing is undone. After an error, only a new runner that is restored
  from the last commit may go on.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from wakeline.core import heap
from wakeline.core.columns import FEED, HIDDEN, NOW, ORDER, TIME, TRACK
from wakeline.core.errors import ConfigError, RunError
from wakeline.core.frames import frame_of, only, rows_at, series_of, with_series
from wakeline.core.kernel import Flags, Indexes, Ints, frozen, ints
from wakeline.core.rejects import reject
from wakeline.core.schema import Schema
from wakeline.core.spelling import composed
from wakeline.core.units import DAY, MINUTE, NEVER, SECOND
from wakeline.engine.keyed.clock import (
    ACTIVE,
    ENDED,
    FENCES_CHANGED,
    ON_TIME,
    OVERTAKEN,
    UNUSED,
    WAKE_UP,
    EventPlan,
    Looks,
    Lulls,
    Timing,
    note_all_logged,
    note_timers,
    schedule,
    silences,
)
from wakeline.engine.keyed.deques import mark_saved, mark_unsaved
from wakeline.engine.keyed.history import Past
from wakeline.engine.keyed.state import (
    ToolState,
    TrackState,
    copy_tracks,
    drop_tracks,
    finish_loading,
    hand_over,
    load_tracks,
    put_tracks,
    save_tracks,
)
from wakeline.engine.outages import BACKLOG_WAIT, NO_DOWNTIME, Downtime
from wakeline.engine.outcome import BEHIND, Outcome
from wakeline.engine.results import IDENTITY, timer_dates
from wakeline.plugin.operators import TrackOperator
from wakeline.plugin.track_events import DUE, EXPIRY, FENCE_CLOCK, LATE, RETEST, TICK, TrackEvents
from wakeline.store.packed import PackedTable

# On a repeated row: what turns a time of its track into the clock, and when the row arrived.
_LAG = f"{HIDDEN}lag"
_SEEN = f"{HIDDEN}seen"
# Its track event's place in the batch.
_EVENT = f"{HIDDEN}track event"
# Work on every track is done in parts, so that it needs little memory.
_SLOTS_AT_ONCE = 20_000
_BYTES_AT_ONCE = 16 * 2**20
_MANY_SLOTS = 100_000
# A rewrite takes this many records of deques for each track that it would take otherwise.
_RECORDS_REWRITTEN = 16
_NONE = frozen(np.zeros(0, np.int64))


# So many tracks, silent for so long, and whether only those count that came just once.
# A large fleet that is starting looks the same for a while, so the fewer, the longer they get.
_TOO_MANY = (500_000, 20 * SECOND, True)
_WITH_NO_WINDOW = ((100_000, 15 * MINUTE, True), (250_000, DAY, False))
_SAMPLED = 10_000


# For tracks, each at a time of the clock: how far its own time may run, and how far the fences'
# clock may for its timers and for a retest.
Ceilings = Callable[[pl.Series, Ints], tuple[Ints, Ints, Ints]]


class StepClock(NamedTuple):
    # Processing time at the end of the step.
    now: int
    downtime: Downtime
    # Where a recording ends. Rows that were held leave later, but no timer runs beyond it.
    last: int
    # Only in a replay.
    ceilings: Ceilings | None = None


class Standing(NamedTuple):
    """How far some tracks have come. The arrays are of those that the runner knows."""

    is_known: Flags
    latest: Ints
    # How long ago that time arrived, less downtime.
    silence: Ints
    # A row that is later than this finds the state as it would have, had it come on time.
    reach: Ints


class KeyedRunner:
    def __init__(
        self,
        name: str,
        operator: TrackOperator,
        schema: Schema,
        *,
        is_durable: bool,
        grace: int = 0,
        lag: int = 0,
        is_corrected: bool = False,
    ) -> None:
        """Only a durable runner can be saved. `grace` and `lag` are as in `Timing`."""
        self._is_corrected = is_corrected
        self._operator = operator
        self._no_rows = schema.empty()
        self._is_durable = is_durable
        self._timing = Timing(
            window=operator.time_window or NEVER,
            silence=operator.silence,
            grace=grace,
            lag=lag,
            backlog_wait=BACKLOG_WAIT,
            ticks=TICK in operator.wants,
            expiries=EXPIRY in operator.wants and operator.time_window is not None,
            fence_timers=operator.has_fence_timers,
            last=NEVER,
            downtime=NO_DOWNTIME.totals,
            outage_ends=NO_DOWNTIME.ends,
            stopped=-NEVER,
            resumed=-NEVER,
            logged=NO_DOWNTIME.logged,
            held=-NEVER,
            changed=-NEVER,
        )
        self._has_timers = self._timing.ticks or self._timing.expiries
        # A live step may be given timers by a later edit, and needs the rows then.
        keeps_latest = self._has_timers or (
            bool(operator.wants) and (is_durable or is_corrected or bool(operator.broadcasts))
        )
        self._new_state = partial(
            TrackState, name, operator, schema, keeps_latest=keeps_latest, is_durable=is_durable
        )
        self._state = self._new_state()
        # The ids of tracks that were forgotten since the last commit.
        self._gone: list[pl.Series] = []
        # Likewise since the last snapshot.
        self._forgotten: list[pl.Series] = []
        self._ceilings: Ceilings | None = None
        # For the next `Outcome`.
        self._preempted: list[pl.DataFrame] = []
        # After a restore, fences may have been edited: the next step first tests all tracks.
        self._retest_at: int | None = None
        self._lulls = Lulls.none()
        self._now = -NEVER
        # Used again for each batch, since fresh memory costs more than filling it.
        self._fence_clocks = np.empty(0, FENCE_CLOCK)

    def step(self, rows: pl.DataFrame, clock: StepClock, outcome: Outcome) -> pl.DataFrame:
        """Take the rows that have arrived, and fire the timers that the clock has passed."""
        self.set_clock(clock)
        if self._retest_at is not None:
            at, self._retest_at = self._retest_at, None
            edited = self._retest(at, -1, self._edit_dates(at, rows))
            return pl.concat([edited, self.step(rows, clock, outcome)])

        if self._preempted:
            outcome.preempted.setdefault(self._state.name, []).extend(self._preempted)
            self._preempted = []
        results = []
        if rows.height:
            slots, feeds = self._state.slots_of(rows[TRACK]), _feeds_of(rows, clock.downtime)
            looks = self._looks(slots, ints(rows[TIME]), ints(rows[NOW]), feeds)
            results += self._process(rows, looks, outcome)
        return self._finished(results + self._wake(clock.now))

    def set_clock(self, clock: StepClock) -> None:
        """All that a step does if it has no rows, and is not after `next_due`."""
        self._ceilings = clock.ceilings
        self.note_change(clock.downtime.resumed)
        self._now, (totals, ends, _, stopped, resumed, logged) = clock.now, clock.downtime
        self._timing = self._timing._replace(
            last=clock.last,
            downtime=totals,
            outage_ends=ends,
            stopped=stopped,
            resumed=resumed,
            logged=logged,
            held=resumed + BACKLOG_WAIT if resumed - stopped > BACKLOG_WAIT else -NEVER,
        )

    def use_up_logged(self) -> None:
        """The `logged` of the next step's downtime has only the times since this one's."""
        if len(self._timing.logged):
            note_all_logged(self._lulls, self._timing)

    @property
    def next_due(self) -> int:
        if self._retest_at is not None or self._preempted:
            return -NEVER
        return self._state.timers.first_wake

    def retest(self, now: int, order: int) -> pl.DataFrame:
        """Test every track against fences that have changed, after a step up to `now`."""
        if not self._timing.stopped < now <= self._timing.held:
            return self._retest(now, order)
        # The change is news, and what the clock has passed must come before it.
        self._timing = self._timing._replace(held=now - 1)
        timers = self._state.timers
        timers.wake_soon(self._state.where(timers.fence_due < now))
        return pl.concat([self._finished(self._wake(now)), self._retest(now, order)])

    def growth_trouble(self) -> str | None:
        """Says so if tracks pile up, because their ids do not return."""
        state, now, timing = self._state, self._now, self._timing
        has_window = timing.window != NEVER
        limits = [_TOO_MANY, *(() if has_window else _WITH_NO_WINDOW)]
        # The tracks of a count are fences, which may well be visited only once.
        if self._operator.opens_with or len(state.status) < min(most for most, _, _ in limits):
            return None
        every = max(len(state.status) // _SAMPLED, 1)
        sample = state.where(state.status[::every] != UNUSED) * every
        silent = silences(state.clocks, frozen(sample), now, timing)
        is_new = state.clocks.tracks["is_new"][sample]
        for most, wait, only_new in limits:
            gone = np.count_nonzero((silent > wait) & (is_new | (not only_new)))
            if gone * every >= most and 2 * gone > len(sample):
                return (
                    f"This step remembers over {most:,} track ids that have not returned, and each"
                    f" takes memory. {'Shorten its' if has_window else 'Give it a'} `time_window`,"
                    " or check that the feed's `track` is a field that stays the same."
                )
        return None

    def fence_fault(self) -> str | None:
        return self._operator.fence_fault() if self._operator.fence_fault else None

    def open_rows(self) -> pl.DataFrame:
        """Those of its operator, each with its track."""
        assert self._operator.open_rows
        state, latest = self._state, self._state.histories["latest"]
        rows, slots = self._operator.open_rows(
            {**state.arrays, DUE: state.timers.due},
            lambda slots: latest.store.get(latest.positions(slots)),
        )
        is_used = state.status[slots] == ACTIVE
        return with_series(rows.filter(is_used), state.slots.names_of(slots[is_used]).alias(TRACK))

    def known_fences(self) -> pl.DataFrame | None:
        return self._state.pool.fences.known() if self._state.pool else None

    @property
    def has_changes(self) -> bool:
        return bool(self._gone) or bool(self._state.changed.any())

    @property
    def track_count(self) -> int:
        return self._state.slots.used

    @property
    def size(self) -> int:
        deques = self._state.deques
        return self._state.slots.used + (int(deques.lengths.sum()) if deques else 0)

    def rewrite(self, start: int, fewest: int) -> int | None:
        """Have about as many slots saved again as have changed. Returns where to go on."""
        state = self._state
        end = start + max(int(np.count_nonzero(state.changed)), fewest)
        if state.deques:
            records = np.cumsum(state.deques.lengths[start : end - 1])
            end = start + 1 + int(np.searchsorted(records, _RECORDS_REWRITTEN * (end - start)))
            mark_unsaved(state.deques, slice(start, end))
        state.changed[start:end] |= state.status[start:end] != UNUSED
        return end if end < state.slots.capacity else None

    def unsaved(self) -> Iterator[PackedTable]:
        """A row for each track that has changed since the last commit. Of a deque, it has only
        what is new."""
        for number, slots in enumerate(self._in_parts(self._state.where(self._state.changed))):
            yield save_tracks(self._state, slots, () if number else self._gone, is_whole=False)

    def committed(self) -> None:
        if self._state.deques:
            mark_saved(self._state.deques, self._state.where(self._state.changed))
        self._state.changed[:], self._gone = False, []
        self._tidy()

    def restore(self, saved: Iterable[pl.DataFrame], fences: pl.DataFrame | None, now: int) -> None:
        """Go on from saved tables, newest first, last committed when the clock was `now`.

        If they do not fit, raises ConfigError and is left with no tracks.
        """
        try:
            for table in saved:
                self.load(table)
            restored = finish_loading(self._state, fences)
        except ConfigError:
            self._state = self._new_state()
            raise
        self._go_on(restored, now)

    def load(self, table: pl.DataFrame) -> None:
        """One of the saved tables, ahead of a `restore` that is given the rest."""
        load_tracks(self._state, table)
        self._tidy()

    def take_over(self, other: object, now: int) -> bool:
        """As `restore`, but from the runner that this replaces, if that is possible.

        Live rows wait meanwhile, and reading every track from disk takes far longer.
        """
        assert isinstance(other, KeyedRunner)
        own, theirs = self._state, other._state
        is_plain = not any(each.deques or each.shelved for each in (own, theirs))
        if other.has_changes or not is_plain or own.layout != theirs.layout:
            return False
        self._state, other._state = theirs, other._new_state()
        self._go_on(hand_over(theirs, own), now)
        return True

    def _go_on(self, restored: Indexes, now: int) -> None:
        self._state.timers.wake_soon(restored)
        self.note_change(now)
        if RETEST in self._operator.wants:
            self._retest_at = now

    def note_change(self, now: int) -> None:
        """Of any fences, tables or steps that its rows or results meet."""
        if self._is_corrected and self._is_durable and now > self._timing.changed:
            self._timing = self._timing._replace(changed=now)

    @property
    def moved_count(self) -> int:
        return int(np.count_nonzero(self._state.moved)) + sum(map(len, self._forgotten))

    def take_moved(self, since: int = NEVER) -> pl.Series:
        """The distinct tracks that have changed since the last call, or had a row after a time."""
        state, forgotten, self._forgotten = self._state, self._forgotten, []
        is_recent = (state.clocks.tracks["seen"] > since) & (state.status != UNUSED)
        slots = state.where(state.moved | is_recent)
        state.moved[:] = False
        tracks = pl.concat([state.slots.names_of(slots), *forgotten])
        return tracks if len(tracks) == len(slots) else tracks.unique(maintain_order=True)

    def mark_moved(self, tracks: pl.Series) -> None:
        """Have the next `take_moved` give these too."""
        unknown = [tracks.clear()]
        for start in range(0, len(tracks), _SLOTS_AT_ONCE):
            part = tracks.slice(start, _SLOTS_AT_ONCE).unique()
            slots, is_known = self._state.find(part)
            self._state.moved[slots] = True
            unknown.append(part.filter(~is_known))
        self._forgotten.append(pl.concat(unknown).unique())

    def tracks(self) -> pl.Series:
        state = self._state
        return state.slots.names_of(state.where(state.status != UNUSED))

    def standing(self, tracks: pl.Series) -> Standing:
        """Like the next three, it takes distinct tracks, and goes by the last step's clock."""
        slots, is_known = self._state.find(tracks)
        clocks = self._state.clocks.of(slots)
        latest, silence = clocks["latest"], np.maximum(self._silences(slots), 0)
        ended = np.where(clocks["status"] == ENDED, self._timing.window, 0)
        reach = np.maximum(latest + np.maximum(silence, ended), clocks["fired"] - 1)
        return Standing(is_known, latest, silence, reach)

    def copy(self, tracks: pl.Series) -> pl.DataFrame:
        """A row for each of those that it knows."""
        return copy_tracks(self._state, self._state.find(tracks)[0])

    def put(self, copy: pl.DataFrame, fences: pl.DataFrame | None = None) -> None:
        """Take another runner's state for some tracks. `fences` are those that it knew."""
        if copy.height:
            # How a track's rows have arrived is not replayed, and more of a backlog may come.
            known = self._state.find(copy.to_series())[0]
            quiet = self._state.clocks.tracks["quiet"][known]
            slots = put_tracks(self._state, copy, fences)
            self._state.clocks.tracks["quiet"][known] = quiet
            self._state.changed[slots], self._state.moved[slots] = True, False
            self._state.timers.wake_soon(slots)

    def drop(self, tracks: pl.Series) -> None:
        slots, _ = self._state.find(tracks)
        if len(gone := drop_tracks(self._state, slots)) and self._is_durable:
            self._gone.append(gone)

    def hold_back(self, tracks: pl.Series, times: Ints, seen: Ints) -> None:
        """These tracks' last rows were replayed at their own time, but arrived at `seen`.

        Their silence counts from then, so that by now they have come only to `times`.
        """
        slots, is_known = self._state.find(tracks)
        clocks, timing = self._state.clocks.of(slots), self._timing
        excess = clocks["latest"] + self._silences(slots) - times[is_known]
        clocks["arrived"] += np.maximum(excess, 0)
        clocks["seen"] = np.maximum(clocks["seen"], seen[is_known])
        clocks["backlog"], clocks["waited"] = max(timing.backlog_wait, timing.grace), 0
        self._state.clocks.put(slots, clocks)

    def name_tracks_after(self, name: str) -> None:
        """Give new tracks the ids that they got while its step had another name."""
        self._state.salt = name

    def clear(self) -> None:
        """For the next replay."""
        self.drop(self.tracks())
        self._state.changed[:], self._forgotten = False, []
        self._lulls, self._retest_at, self._preempted = Lulls.none(), None, []

    def _tidy(self) -> None:
        """Work on all of many tracks leaves much free memory behind."""
        if self._state.slots.capacity > _MANY_SLOTS:
            heap.trim_now_and_then()

    def _finished(self, results: list[pl.DataFrame]) -> pl.DataFrame:
        if not results:
            return self._operator.schema.empty()
        result = pl.concat(results, how="diagonal")
        if self._has_timers and result[DUE].null_count() < result.height:
            result = _in_clock_order(result)
        return only(result, self._operator.schema.columns)

    def _edit_dates(self, at: int, rows: pl.DataFrame) -> Ints:
        """By slot. An edit during a stop counts from its end, or from a row logged before that."""
        slots = self._state.slots_of(rows[TRACK])
        dates = np.full(len(self._state.status), min(max(at, self._timing.resumed), self._now))
        np.minimum.at(dates, slots, ints(rows[NOW]))
        dates -= self._timing.lag
        return dates.clip(max=self._timing.last, out=dates)

    def _retest(self, now: int, order: int, dates: Ints | None = None) -> pl.DataFrame:
        state, results = self._state, []
        for slots in self._in_parts(state.where(state.status == ACTIVE)):
            had_changed, had_moved = state.changed[slots], state.moved[slots]
            before = ToolState.of(state, slots)
            results += self._visit(slots, FENCES_CHANGED, now, dates)
            # Most tracks have nothing new to save.
            state.changed[slots] &= had_changed | before.differs(ToolState.of(state, slots))
            state.moved[slots] &= had_moved | state.changed[slots]
        if results:
            every = pl.concat(results, how="diagonal")
            results = [every.sort(composed(every[TRACK]), maintain_order=True)]
        return self._finished(results).with_columns(pl.lit(order, pl.Int64).alias(ORDER))

    def _wake(self, now: int) -> list[pl.DataFrame]:
        state = self._state
        return self._visit(state.timers.waking(state.clocks, now, self._timing), WAKE_UP, now)

    def _silences(self, slots: Indexes) -> Ints:
        return silences(self._state.clocks, frozen(slots), self._now, self._timing)

    def _visit(
        self, slots: Indexes, why: int, now: int, dates: Ints | None = None
    ) -> list[pl.DataFrame]:
        """Look at tracks that have no new row."""
        results = []
        for part in self._in_parts(slots) if len(slots) else ():
            times, nows = (frozen(np.full(len(part), value)) for value in (why, now))
            looks = self._looks(part, times, nows, _NONE)
            results += self._process(self._no_rows, looks, Outcome(), dates)
        return results

    def _looks(self, slots: Indexes, times: Ints, nows: Ints, feeds: Ints) -> Looks:
        ceilings = _NONE, _NONE
        if self._ceilings and self._operator.has_timers:
            own, by_timer, by_retest = self._ceilings(self._state.slots.names_of(slots), nows)
            ceilings = own, by_retest if times[0] == FENCES_CHANGED else by_timer
        return Looks(frozen(slots), times, nows, feeds, *map(frozen, ceilings))

    def _process(
        self, rows: pl.DataFrame, looks: Looks, outcome: Outcome, dates: Ints | None = None
    ) -> list[pl.DataFrame]:
        """Plan the events of these looks, and have the operator take them."""
        state, timing, slots = self._state, self._timing, looks.slots
        size = len(slots) * (1 + timing.ticks + timing.expiries)
        if len(self._fence_clocks) < size:
            self._fence_clocks = np.empty(size, FENCE_CLOCK)
        room = EventPlan.empty(size, self._fence_clocks)
        count = schedule(state.clocks, looks, timing, self._lulls, room)
        plan = EventPlan._make(array[:count] for array in room)
        if dates is not None:
            plan.clock["date"] = np.maximum(plan.clock["date"], dates[plan.slot])
        touched = state.distinct(slots)

        results = []
        if count:
            pasts, last_kind = {}, plan.kind.max()
            for name, history in reversed(state.histories.items()):
                if last_kind < LATE and history.can_replace(rows):
                    history.replace(rows, slots, touched)
                else:
                    repeated = (
                        touched if timing.ticks else state.distinct(plan.slot[plan.kind > LATE])
                    )
                    pasts[name] = history.advance(rows, plan, touched, repeated)
            if count > rows.height:
                own, rows = rows, _with_repeats(rows, plan, pasts["latest"], looks.nows)
                if self._is_corrected:
                    rows = with_series(rows, *_identities(own, plan))
            if state.deques:
                counts = np.bincount(np.searchsorted(touched, plan.slot), minlength=len(touched))
                state.deques.reserve(touched, counts)
            events = TrackEvents(
                rows,
                plan.kind,
                plan.slot,
                plan.time,
                plan.clock,
                plan.digest,
                state.arrays,
                *state.timers.for_events,
                lambda back: pasts["recall"].earlier(back),
            )
            if (made := self._apply(events, plan)).height:
                results.append(made)
            if last_kind >= LATE or (self._is_corrected and plan.lag.max() > ON_TIME):
                self._note_late(rows, plan, outcome)

        state.changed[touched] = True
        state.moved[touched] = self._is_corrected
        state.timers.set_wake(state.clocks, touched, timing)
        if len(gone := state.let_go(touched)):
            self._gone += [gone] * self._is_durable
            self._forgotten += [gone] * self._is_corrected
        return results

    def _apply(self, events: TrackEvents, plan: EventPlan) -> pl.DataFrame:
        state, notes_timers = self._state, self._is_corrected and self._timing.ticks
        before = (
            (state.timers.due[plan.slot], state.timers.fence_due[plan.slot])
            if notes_timers
            else None
        )
        results = self._operator.apply(events)
        at = ints(results[_EVENT]) if _EVENT in results else _NONE
        if self._has_timers:
            self._check_due(results, plan, at)
        if self._is_corrected and plan.kind[0] == RETEST:
            self._note_retested(plan.slot[at])
            self._note_preempted(plan, before[0] if before else state.timers.due[plan.slot], at)
        elif before:
            dates = np.full(len(plan.kind), -NEVER)
            if len(at):
                np.maximum.at(dates, at, timer_dates(self._operator, results, plan.time[at]))
            note_timers(state.clocks, plan, *before, dates)
        if self._ceilings and self._operator.has_fence_timers and len(at):
            return self._with_lost_dues(results, plan, at)
        return results

    def _with_lost_dues(self, results: pl.DataFrame, plan: EventPlan, at: Ints) -> pl.DataFrame:
        """A ceiling on the fences' clock makes a slow track's timers look as if its next row had
        fired them. They still have their place among the timers of other steps."""
        dates, clocks = timer_dates(self._operator, results, plan.time[at]), plan.clock[at]
        is_lost = (plan.kind[at] == TICK) & (dates + clocks["lead"] >= clocks["now"])
        dues = pl.Series(dates).set(pl.Series(~is_lost), None)
        return with_series(results, results[DUE].zip_with(results[DUE].is_not_null(), dues))

    def _check_due(self, results: pl.DataFrame, plan: EventPlan, at: Ints) -> None:
        if DUE not in results:
            raise RunError(
                "This tool has timers, but its results do not say when they were due.",
                hint="Its author must return them through `with_due`.",
            )
        if len(at) and not self._operator.has_fence_timers:
            due = ints(results[DUE].fill_null(-NEVER))
            if ((plan.kind[at] == TICK) & (due > plan.time[at])).any():
                raise RunError(
                    "This tool has fired a timer that was not due.",
                    hint="Its author must fire one on a TICK only if `due[slot] < time`.",
                )

    def _note_retested(self, slots: Indexes) -> None:
        """A change of fences that gave a result overtakes a backlog, but no row that is merely on
        its way."""
        clocks = self._state.clocks.of(slots)
        own = clocks["latest"] + self._silences(slots) - BACKLOG_WAIT
        clocks["fired"] = np.maximum(clocks["fired"], own)
        self._state.clocks.put(slots, clocks)

    def _note_preempted(self, plan: EventPlan, due: Ints, at: Ints) -> None:
        """A track whose time lags the clock meets a change before the timers that a batch run
        would fire first. `due` is from before the retest, and `at` the events with a result."""
        state, timing = self._state, self._timing
        latest = state.clocks.tracks["latest"][plan.slot]
        has_changed = state.timers.due[plan.slot] != due
        has_changed[at] = True
        due = np.minimum(due, latest + timing.window)
        if len(at := np.flatnonzero(has_changed & (due < plan.clock["date"]))):
            slots, latest, due = plan.slot[at], latest[at], due[at]
            own = latest + self._silences(slots) - timing.grace
            times = {TIME: latest, DUE: due, NOW: self._now + np.maximum(due - own, 0) + 1}
            names = state.slots.names_of(slots).alias(TRACK)
            self._preempted.append(frame_of([names, *map(pl.Series, times, times.values())]))

    def _in_parts(self, slots: Indexes) -> list[Indexes]:
        """At least one part."""
        size = min(_SLOTS_AT_ONCE, _BYTES_AT_ONCE // self._state.bytes_a_slot)
        return [slots[at : at + size] for at in range(0, len(slots) or 1, size)]

    def _note_late(self, rows: pl.DataFrame, plan: EventPlan, outcome: Outcome) -> None:
        if self._is_corrected:
            at = np.flatnonzero((plan.kind <= LATE) & (plan.lag > ON_TIME))
            if len(at):
                behind = plan.lag[at].clip(max=OVERTAKEN if self._operator.takes_late else NEVER)
                keys = (rows_at(rows[name], at) for name in (TRACK, TIME, NOW, ORDER))
                found = outcome.to_correct.setdefault(self._state.name, [])
                found.append(frame_of([*keys, pl.Series(BEHIND, behind)]))
        is_late = plan.kind == LATE
        if self._operator.takes_late or not is_late.any():
            return
        outcome.late.append(rows[ORDER].filter(is_late))
        if self._operator.alarming is not None and not self._is_corrected:
            reason = "It meets the open condition, but is earlier than its track's latest row."
            missed = reject(self._operator.alarming(rows.filter(is_late)), reason, dropped=False)
            outcome.set_aside(self._state.name.partition("/")[0], missed)


def _feeds_of(rows: pl.DataFrame, downtime: Downtime) -> Ints:
    """Each row's place in the totals of downtime."""
    if not downtime.feeds or FEED not in rows:
        return _NONE
    places = rows[FEED].cast(pl.Enum(downtime.feeds), strict=False).to_physical()
    return ints((places.cast(pl.Int64) + 1).fill_null(0))


def _with_repeats(rows: pl.DataFrame, plan: EventPlan, latest: Past, nows: Ints) -> pl.DataFrame:
    """One row an event. A timer's is its track's latest, stamped as what brought it on."""
    is_row = plan.kind <= LATE
    source = np.where(is_row, latest.batch_start + plan.source, latest.previous)
    each = rows_at(latest.table, source)
    order = ints(rows[ORDER])[plan.source] if rows.height else np.full(len(is_row), NEVER)
    stamps = {_LAG: plan.lag, NOW: nows[plan.source], ORDER: order, _EVENT: np.arange(len(order))}
    return with_series(each, each[NOW].alias(_SEEN), *map(series_of, stamps, stamps.values()))


def _identities(rows: pl.DataFrame, plan: EventPlan) -> Iterator[pl.Series]:
    """By event. A track's latest row is saved without them: a timer's result has its own."""
    for name in IDENTITY:
        unset = series_of(name, np.zeros(len(plan.kind), np.uint64))
        yield rows_at(rows[name], plan.source) if rows.height else unset


def _in_clock_order(result: pl.DataFrame) -> pl.DataFrame:
    """Move each timer's row to when the clock passed it, as if every instant were a batch."""
    fired = pl.max_horizontal(pl.col(DUE) + pl.col(_LAG), _SEEN)
    by_clock = pl.col(DUE).is_not_null() & (fired < pl.col(NOW))
    return result.with_columns(
        pl.when(by_clock).then(fired).otherwise(NOW).alias(NOW),
        pl.when(by_clock).then(NEVER).otherwise(ORDER).alias(ORDER),
        pl.when(by_clock).then(TRACK).alias(DUE),
    ).sort(NOW, DUE, nulls_last=False, maintain_order=True)
