"""Keeps the journal of a flow, and replays the tracks that have had late rows.

Invariants:

- A track waits from its first late row until the commit that has its corrections. So a crash, or an
  edit of the steps, only loses work.
- One replay runs at a time, a slice before each batch. At most one ends before a batch, so each
  reads a journal that is all committed.
- A track's correction is due once its late rows have paused, or else well within 30 s.
- A row that is too late is left out of the journal, and so are its results.
"""

import time
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from wakeline.core.columns import NOW, ORDER, OWNER, REVISION, TIME, TRACK
from wakeline.core.digest import digest_texts
from wakeline.core.frames import frame_of, repeated, series_of, with_series
from wakeline.core.kernel import ints
from wakeline.core.units import MINUTE, NEVER, SECOND
from wakeline.engine.corrections.journal import MARK, PLACE, SINCE, Journal
from wakeline.engine.corrections.past import Past
from wakeline.engine.corrections.placing import UNPLACED, compiling
from wakeline.engine.corrections.repeats import KeyReplay
from wakeline.engine.corrections.replay import (
    MOST_ROWS,
    Correction,
    Present,
    Replay,
    TooManyRowsError,
    Work,
    late_tracks,
    snapshots_of,
)
from wakeline.engine.flow import Arrivals, Flow
from wakeline.engine.graph import step_of
from wakeline.engine.outages import Outages
from wakeline.engine.outcome import BEHIND, Outcome
from wakeline.engine.segments import Segment, sent_log
from wakeline.store.state import StateStore

# A backlog comes in parts. A correction after each would be wrong about the time between them.
PAUSE = 10 * SECOND
LONGEST_WAIT = 20 * SECOND
# Tracks that are due this soon are taken along.
_ALONG = 8 * SECOND
# How long live rows wait for a replay.
SLICE_S = 0.1
_FIRST_TRACKS = 2_000
_MOST_TRACKS = 20_000
# The share of the most rows that the next replay aims at.
_FILLED = 0.7

# A snapshot takes as much room as a dozen rows, and saves a replay the rows before it.
_ROWS_A_SNAPSHOT = 64
_SHORTEST_SPAN = 10 * SECOND
_FEWEST_MARKS = 48
_SNAPSHOTS_A_BATCH = 12_500

_FIRST, _LAST, _BACK = "first", "last", "back"
_QUEUE = pl.Schema({_BACK: pl.Int64(), OWNER: pl.UInt64()})
_WAITING = pl.Schema(
    {OWNER: pl.UInt64(), TRACK: pl.String(), **dict.fromkeys((SINCE, _FIRST, _LAST), pl.Int64())}
)
_DEFERRED = pl.Schema({OWNER: pl.UInt64(), TRACK: pl.String(), SINCE: pl.Int64(), NOW: pl.Int64()})
_MOST_FRAMES = 64


@dataclass
class _Tracks:
    """How the tracks of one segment stand."""

    segment: Segment
    # Those that await a replay, with when their first and last late rows came.
    waiting: list[pl.DataFrame] = field(default_factory=list)
    # None that is not in the queue is due before this.
    due: int = NEVER
    # The owners that are due, in the order in which they are replayed, each with a measure of how
    # far back. Tracks that differ in that are not replayed together.
    queue: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_QUEUE))
    # After a replay that did, those that have come due meanwhile and do not are next.
    went_far_back: bool = False
    # How many are tried in one replay, of those that go far back and of those that do not.
    at_once: dict[bool, int] = field(default_factory=dict)
    # Those that begin to wait at a later NOW, or with their next row. See `Outcome.preempted`.
    deferred: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_DEFERRED))
    # Since the last snapshots.
    rows: int = 0
    to_snapshot: pl.Series = field(default_factory=lambda: pl.Series(dtype=pl.String))
    # Whether they were under way before the journal began.
    needs_start: bool = False

    def wait(self, late: pl.DataFrame) -> None:
        """Given OWNER, TRACK, SINCE and NOW."""
        times = (late[NOW].alias(name) for name in (_FIRST, _LAST))
        self.waiting.append(frame_of([*late[OWNER, TRACK, SINCE], *times]))
        self.due = min(self.due, int(ints(late[NOW]).min()) + PAUSE)
        if len(self.waiting) > _MOST_FRAMES:
            self.all_waiting()

    @property
    def deferred_until(self) -> int:
        return int(ints(self.deferred[NOW]).min()) if self.deferred.height else NEVER

    def take_up(self, is_due: pl.Series, now: int) -> None:
        """Have some of the deferred ones wait."""
        if is_due.any():
            self.wait(self.deferred.filter(is_due).with_columns(pl.lit(now, pl.Int64).alias(NOW)))
            self.deferred = self.deferred.filter(~is_due)

    def all_waiting(self) -> pl.DataFrame:
        """Once for each track."""
        rows = pl.concat(self.waiting or [pl.DataFrame(schema=_WAITING)]).group_by(OWNER)
        self.waiting = [rows.agg(pl.first(TRACK), pl.min(SINCE, _FIRST), pl.max(_LAST))]
        return self.waiting[0]

    def take_due(self, now: int) -> pl.DataFrame | None:
        """The tracks for the next replay."""
        if self.queue.is_empty() and self.due > now:
            return None
        waiting = self.all_waiting()
        due = np.minimum(ints(waiting[_LAST]) + PAUSE, ints(waiting[_FIRST]) + LONGEST_WAIT)
        is_queued = waiting[OWNER].is_in(self.queue[OWNER].implode()).to_numpy()
        if (self.queue.is_empty() or self.went_far_back) and (due[~is_queued] <= now).any():
            is_ready = ~is_queued & (due - _ALONG <= now)
            since = ints(waiting[SINCE])
            back = np.log2((since.max() - since[is_ready]) // MINUTE + 4).astype(np.int64) // 2 - 1
            new = frame_of([pl.Series(_BACK, back), waiting[OWNER].filter(is_ready)])
            near, far = (new.filter(each).sort(_BACK, OWNER) for each in (back == 0, back > 0))
            self.queue, is_queued = pl.concat([near, self.queue, far]), is_queued | is_ready
        self.due = int(due[~is_queued].min(initial=NEVER))
        if self.queue.is_empty():
            return None
        next_ones = self.queue.head(self.at_once.get(bool(self.queue[_BACK][0]), _FIRST_TRACKS))
        back = ints(next_ones[_BACK])
        owners = next_ones[OWNER].head(int(np.cumprod(back == back[0]).sum()))
        self.queue, self.went_far_back = self.queue.slice(len(owners)), bool(back[0])
        is_taken = waiting[OWNER].is_in(owners.implode())
        self.waiting = [waiting.filter(~is_taken)]
        return waiting.filter(is_taken)

    def put_back(self, late: pl.DataFrame) -> None:
        """They are next, fewer at a time."""
        self.waiting.append(late)
        back = repeated(_BACK, int(self.went_far_back), late.height)
        self.queue = pl.concat([frame_of([back, late[OWNER].sort()]), self.queue])
        self.at_once[self.went_far_back] = max(late.height // 4, 1)


class Corrector:
    def __init__(self, store: StateStore) -> None:
        """It must be made again after a step of the clock."""
        self._store = store
        # Of SLICE_S. The rows of other analytics may wait for it too.
        self.share = 1.0
        self._sources: tuple[Journal, Past] | None = None
        self._flow: Flow | None = None
        self._tracks: list[_Tracks] = []
        self._replay: tuple[_Tracks, pl.DataFrame, Work[Correction]] | None = None
        self._running: Replay
        self._present = Present(-NEVER, False)
        self._has_stepped = False
        # An upload that goes on after a restart has later rows, so those until then have paused.
        self._restored_at = -NEVER
        # The latest time of any row that a segment has taken from another.
        self._watermark = -NEVER

    def begin(self, flow: Flow, now: int, outages: Outages) -> None:
        """After each build, once the state is restored."""
        if self._sources is None:
            self._restored_at = now
            journal = Journal(self._store, flow.graph.correct_late)
            self._sources = journal, Past(self._store, journal)
        (journal, past), before, self._flow = self._sources, self._flow, flow
        known = {each.segment.name: each for each in self._tracks}
        self._present, self._has_stepped = Present(now, False), False
        if flow.segments:
            if before is None and journal.mark:
                # Rows since the last mark were no further ahead of the clock than this.
                self._watermark = max(journal.marks["watermark"][-1], now + MINUTE)
            journal.add_mark(now, self._watermark)
        new = past.begin(flow, now, outages)
        journal.keep_only({name for each in flow.segments for name in each.names} | past.logs)
        if self._replay and past.has_same_steps:
            # Else a long replay would never end while fences are edited.
            self._running.go_on_with(flow)
        elif self._replay:
            self._replay[0].put_back(self._replay[1])
            self._replay = None

        self._tracks = []
        for segment in flow.segments:
            tracks = known.get(segment.name)
            if segment.name in new:
                journal.clear(segment.names)
                has_state = any(flow.keyed_runners[name].size for name in segment.states)
                tracks = _Tracks(segment, needs_start=has_state)
            elif tracks is None:
                tracks = _Tracks(segment)
                if (pending := journal.pending(segment.name)).height:
                    tracks.wait(with_series(pending, repeated(NOW, now - _ALONG, len(pending))))
            tracks.segment = segment
            for name in segment.states:
                # What has changed since the last snapshots is not saved.
                old = before.keyed_runners.get(name) if before else None
                runner, since = flow.keyed_runners[name], now - flow.graph.correct_late
                runner.mark_moved(old.take_moved() if old else runner.take_moved(since))
            self._tracks.append(tracks)

    @property
    def due(self) -> int:
        """When there is next work to do."""
        if self._replay or any(each.queue.height for each in self._tracks):
            return -NEVER
        return min((min(each.due, each.deferred_until) for each in self._tracks), default=NEVER)

    @property
    def is_waiting(self) -> bool:
        """Not counting what is deferred, which may be so for hours."""
        return self.due == -NEVER or any(each.due != NEVER for each in self._tracks)

    def work(self, now: int, outcome: Outcome, *, at_once: bool = False) -> dict[str, pl.DataFrame]:
        """Before a batch, with the clock where the last one left it. Returns its `corrections`.

        With `at_once`, every waiting track is due, and a replay is run to its end.
        """
        # The first batch after a build tests the tracks against the fences as they are now.
        if not (self._tracks and self._has_stepped):
            return {}
        paused = NEVER if at_once else max(now - PAUSE, self._restored_at)
        self._present = self._present._replace(now=now, paused=paused)
        for tracks in self._tracks:
            if tracks.deferred_until <= now:
                tracks.take_up(tracks.deferred[NOW] <= now, now - _ALONG)
        corrections = self._replay_some(outcome, at_once=at_once)
        self._mark()
        return corrections

    def note(self, arrivals: Arrivals, outcome: Outcome) -> None:
        """After a batch."""
        self._present, self._has_stepped = Present(arrivals.now, arrivals.is_last), True
        if self._tracks:
            self._past.note(arrivals, outcome)
        for tracks in self._tracks:
            if not tracks.needs_start:
                self._note(tracks, outcome)

    @property
    def has_changes(self) -> bool:
        return self._journal.has_changes

    def save(self, now: int) -> None:
        """Inside the batch's transaction, which may be rolled back and tried again."""
        self._journal.save(now)
        self._past.save()

    def committed(self) -> None:
        self._journal.committed()
        self._past.committed()

    @property
    def _journal(self) -> Journal:
        assert self._sources
        return self._sources[0]

    @property
    def _past(self) -> Past:
        assert self._sources
        return self._sources[1]

    def _note(self, tracks: _Tracks, outcome: Outcome) -> None:
        assert self._flow
        segment = tracks.segment
        runners = segment.states if segment.key is None else [segment.nodes[0].step]
        found = [rows for name in runners for rows in outcome.to_correct.get(name, ())]
        late, too_late = None, None
        if found:
            late = pl.concat(found)
            if (is_too_late := late[BEHIND] > self._flow.graph.correct_late).any():
                too_late = late.filter(is_too_late)
                late = late.join(too_late, [TRACK, TIME, ORDER], "anti")
            self._await(tracks, late_tracks([late]))
        if found := [rows for name in runners for rows in outcome.preempted.get(name, ())]:
            tracks.deferred = pl.concat([tracks.deferred, held := late_tracks(found)])
            self._journal.add_pending(segment.name, held)

        for point in segment.entries:
            if (rows := outcome.entered.get(segment.log_of(point))) is None:
                continue
            if tracks.deferred.height:
                has_row = tracks.deferred[OWNER].is_in(rows[OWNER].implode())
                tracks.take_up(has_row, self._present.now)
            if too_late is not None and (is_out := _is_among(rows, too_late)).any():
                outcome.too_late.append((step_of(point), rows.filter(is_out)))
                rows = rows.filter(~is_out)
            is_late = None if late is None else _is_among(rows, late)
            if REVISION in rows:
                is_edit = rows[REVISION].is_not_null()
                is_late = is_edit if is_late is None else is_late | is_edit
                self._await(tracks, _edited_tracks(rows.filter(is_edit)))
            if is_late is not None:
                rows = with_series(rows, repeated(PLACE, UNPLACED, len(rows)).set(~is_late, None))
            if segment.takes_corrections and TIME in rows:
                self._watermark = int(ints(rows[TIME]).max(initial=self._watermark))
            tracks.rows += rows.height
            self._append(segment.log_of(point), rows)

        for point in segment.exits:
            rows = outcome.made[point]
            if too_late is not None and rows.height:
                rows = rows.filter(~_is_among(rows, too_late))
            self._append(sent_log(point), rows)

    def _append(self, log: str, rows: pl.DataFrame) -> None:
        if rows.height:
            mark = repeated(MARK, self._journal.mark, rows.height)
            self._journal.append(log, with_series(rows, mark))

    def _await(self, tracks: _Tracks, late: pl.DataFrame) -> None:
        if late.height:
            compiling()
            tracks.wait(late)
            self._journal.add_pending(tracks.segment.name, late)

    def _mark(self) -> None:
        """Take a mark, if some segment's tracks are worth a snapshot."""
        assert self._flow
        flow, journal, now = self._flow, self._journal, self._present.now
        last = journal.marks["clock"][-1]
        if now - last < _SHORTEST_SPAN and not any(
            each.needs_start or len(each.to_snapshot) for each in self._tracks
        ):
            return
        longest = max(flow.graph.correct_late // _FEWEST_MARKS, _SHORTEST_SPAN)
        is_time, is_wanted = now // longest != last // longest, last == -NEVER
        for tracks in self._tracks:
            runners = [flow.keyed_runners[name] for name in tracks.segment.states]
            moved = max((each.moved_count for each in runners), default=0)
            is_worth_it = is_time or tracks.rows >= _ROWS_A_SNAPSHOT * max(moved, 1)
            if tracks.needs_start or (is_worth_it and (moved or tracks.rows)):
                since = -NEVER if tracks.needs_start else NEVER
                for runner in runners:
                    tracks.to_snapshot = _united(tracks.to_snapshot, runner.take_moved(since))
                tracks.rows, is_wanted = 0, True
            is_wanted |= bool(len(tracks.to_snapshot))
        if not is_wanted:
            return
        mark = journal.add_mark(now, self._watermark)
        for tracks in self._tracks:
            while len(names := tracks.to_snapshot.head(_SNAPSHOTS_A_BATCH)):
                rows = snapshots_of(flow, tracks.segment, names, (mark, now))
                journal.add_snapshots(tracks.segment.name, rows)
                tracks.to_snapshot = tracks.to_snapshot.slice(len(names))
                if not tracks.needs_start:
                    break
            tracks.needs_start = False

    def _replay_some(self, outcome: Outcome, *, at_once: bool) -> dict[str, pl.DataFrame]:
        slice_s = SLICE_S * self.share
        deadline, due = time.monotonic() + slice_s, NEVER - 1 if at_once else self._present.now
        try:
            if self.is_waiting and self.due <= due:
                compiling().result(None if at_once else slice_s)
        except TimeoutError:
            return {}
        while replay := self._replay or self._next_replay(due):
            tracks, late, work = self._replay = replay
            try:
                next(work)
            except TooManyRowsError:
                self._replay = None
                tracks.put_back(late)
            except StopIteration as end:
                self._replay = None
                return self._finish(tracks, late, end.value, outcome)
            if not at_once and time.monotonic() > deadline:
                break
        return {}

    def _next_replay(self, now: int) -> tuple[_Tracks, pl.DataFrame, Work[Correction]] | None:
        assert self._flow
        for number, tracks in enumerate(self._tracks):
            if (late := tracks.take_due(now)) is not None:
                # The segments take turns.
                self._tracks = self._tracks[number + 1 :] + self._tracks[: number + 1]
                kind = Replay if tracks.segment.key is None else KeyReplay
                replay = self._running = kind(
                    tracks.segment,
                    late,
                    self._flow,
                    (self._journal, self._past),
                    lambda: self._present,
                )
                return tracks, late, replay.run()
        return None

    def _finish(
        self, tracks: _Tracks, late: pl.DataFrame, correction: Correction, outcome: Outcome
    ) -> dict[str, pl.DataFrame]:
        for rows in correction.still_late:
            tracks.wait(rows)
        tracks.deferred = pl.concat([tracks.deferred, *correction.deferred]).unique()
        pending = (each[OWNER, TRACK, SINCE] for each in (*tracks.waiting, tracks.deferred))
        self._journal.set_pending(tracks.segment.name, pl.concat(pending))
        fitting = int(_FILLED * MOST_ROWS * late.height / (correction.rows_read + 1))
        tracks.at_once[tracks.went_far_back] = min(max(fitting, 1), _MOST_TRACKS)
        outcome.too_late += correction.too_late
        outcome.was_replayed = True
        return correction.rows


def _united(tracks: pl.Series, more: pl.Series) -> pl.Series:
    """Each is distinct. Steps mostly have the same, and a set of them all takes much memory."""
    if tracks.is_empty() or tracks.equals(more):
        return more
    return pl.concat([tracks, more]).unique(maintain_order=True)


def _is_among(rows: pl.DataFrame, late: pl.DataFrame) -> pl.Series:
    """Whether each is one of these late rows, or a result of one. A timer's has no ORDER."""
    is_row = ints(late[ORDER]) != NEVER
    is_among = np.isin(ints(rows[ORDER]), ints(late[ORDER])[is_row])
    # Results of one row may have gone over to several tracks.
    owners = rows[OWNER].to_numpy()[is_among]
    is_among[is_among] = np.isin(owners, digest_texts(late[TRACK])[is_row])
    return series_of("", is_among)


def _edited_tracks(rows: pl.DataFrame) -> pl.DataFrame:
    since = rows[TIME] if TIME in rows else rows[NOW].clip(upper_bound=0)
    tracks = rows[TRACK] if TRACK in rows else pl.Series(dtype=pl.String).clear(rows.height)
    # The segment above has waited already.
    came = rows[NOW] - LONGEST_WAIT
    return frame_of([rows[OWNER], tracks.alias(TRACK), since.alias(SINCE), came])
