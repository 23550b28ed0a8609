"""Works some tracks of one segment out again, and finds how their results differ from those sent.

1. Choose each track's snapshot from before its earliest late row.
2. Read its rows, and what was sent of it, since then.
3. Place the rows, and run them through a second flow that meets each change where the live one did.
4. Catch up with the rows that have come meanwhile.
5. Compare the results, replace the tracks' live state, and bring the journal up to date.

Invariants:

- Live batches run wherever a generator yields. Nothing is changed outside the second flow before 5,
  which does not yield. So a replay can be dropped at any time, and its tracks still wait.
- An entry's MARK is before that of a snapshot of its track just if the snapshot has its effect.
- With no new late row, the results are those that were sent.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl

from wakeline.core.columns import ADDED, NOW, ORDER, OWNER, RESULT, RETRACTED, REVISION, TIME, TRACK
from wakeline.core.digest import digest_texts
from wakeline.core.errors import ConfigError
from wakeline.core.frames import frame_of, repeated, rows_at, with_series
from wakeline.core.kernel import Digests, Flags, Ints, ints
from wakeline.core.schema import common_type, conform
from wakeline.core.units import NEVER
from wakeline.engine.corrections.journal import GONE, LATEST, MARK, PLACE, REACH, SINCE, Journal
from wakeline.engine.corrections.past import Cursor, Past
from wakeline.engine.corrections.placing import (
    ENTRY,
    ROW,
    TURN,
    UNPLACED,
    UNTIL,
    Ceilings,
    Placed,
    in_force,
    keys_of,
    numbered,
    records_of,
    taken,
)
from wakeline.engine.flow import Flow
from wakeline.engine.graph import step_of
from wakeline.engine.keyed.clock import RECORDED
from wakeline.engine.outages import BACKLOG_WAIT
from wakeline.engine.outcome import Outcome
from wakeline.engine.results import (
    IDENTITY,
    MET,
    TIE,
    differences,
    identified,
    places_in,
    with_known_identities,
)
from wakeline.engine.segments import Segment, sent_log
from wakeline.plugin.events import EPISODE
from wakeline.plugin.operators import TrackOperator
from wakeline.plugin.output import BARE_END
from wakeline.plugin.track_events import DUE

T = TypeVar("T")
Work = Generator[None, None, T]

# Of several tracks, and of one. A track that needs more is not corrected.
MOST_ROWS = 400_000
_MOST_ROWS_OF_ONE = 3_000_000
# So many late rows are a backlog, and more of it may be on its way.
_BACKLOG_ROWS = 3
_ROWS_A_BATCH = 25_000
# The last round of catching up lets no live batch in.
ROUNDS_THAT_YIELD = 3
# Snapshots are taken again, each further from the next by a third of its age.
_THINNING = 3
_FEWEST_SNAPSHOTS = 16
_LOGGED = {**IDENTITY, **dict.fromkeys((MARK, PLACE, TIE, MET), pl.Int64()), REVISION: pl.String()}


class TooManyRowsError(Exception):
    """Try again with fewer tracks."""


class Present(NamedTuple):
    """Where the live flow stands."""

    now: int
    # Whether its clock has ended.
    is_last: bool
    # A backlog that had a row after this time may be going on.
    paused: int = NEVER


class Correction(NamedTuple):
    # By exit.
    rows: dict[str, pl.DataFrame]
    # By entry, late rows from before all snapshots.
    too_late: list[tuple[str, pl.DataFrame]]
    # As `late_tracks` gives them, the rows that came meanwhile, and are late by the new state.
    still_late: list[pl.DataFrame]
    rows_read: int
    # Likewise, the tracks to replay once more at a later NOW, or else with their next row.
    deferred: Sequence[pl.DataFrame] = ()


def snapshots_of(
    flow: Flow, segment: Segment, tracks: pl.Series, at: tuple[int, int]
) -> pl.DataFrame:
    """Of distinct tracks, at a mark and the clock."""
    count, states = len(tracks), []
    latest, reach = np.full(count, -NEVER), np.full(count, -NEVER)
    for name in segment.states:
        runner = flow.keyed_runners[name]
        own = runner.standing(tracks)
        latest[own.is_known] = np.maximum(latest[own.is_known], own.latest)
        reach[own.is_known] = np.maximum(reach[own.is_known], own.reach)
        state = runner.copy(tracks).to_struct(name)
        if not own.is_known.all():
            places = pl.Series(np.cumsum(own.is_known) - 1).set(pl.Series(~own.is_known), None)
            state = state.gather(places)
        states.append(state)
    is_gone = latest == -NEVER
    latest[is_gone] = reach[is_gone] = at[1] - segment.lag
    keys = {OWNER: digest_texts(tracks), REACH: reach, LATEST: latest, GONE: is_gone}
    return frame_of([*map(pl.Series, keys, keys.values()), repeated(MARK, at[0], count), *states])


def late_tracks(found: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """OWNER, TRACK, SINCE and NOW, from frames of `Outcome.to_correct`."""
    rows = pl.concat(found)
    owners = pl.Series(OWNER, digest_texts(rows[TRACK]))
    return frame_of([owners, rows[TRACK], rows[TIME].alias(SINCE), rows[NOW]])


class Replay:
    def __init__(
        self,
        segment: Segment,
        late: pl.DataFrame,
        live: Flow,
        sources: tuple[Journal, Past],
        present: Callable[[], Present],
    ) -> None:
        """`late` has OWNER, TRACK and SINCE, once for each track."""
        self._segment, self._late, self._live = segment, late.sort(OWNER), live
        (self._journal, self._past), self._present = sources, present
        self._owners: Digests = self._late[OWNER].to_numpy()
        self._tracks = self._late[TRACK].drop_nulls()
        self._marks = self._journal.marks
        # By owner: the mark that it starts from, and how far its snapshot there has come.
        self._starts, self._reach = np.zeros(late.height, np.int64), np.full(late.height, -NEVER)
        self._rows_read, self._position = 0, 0
        # The clock, the journal's position and its mark, as far as the replay has come.
        self._caught_up = 0, 0, 0
        self._is_cut_short = False
        # Where more of a backlog may yet come. See `Placed.holes`.
        self._holes = pl.DataFrame()
        self._flow: Flow | None = None
        self._now = -NEVER
        self._ceilings: Ceilings
        # The last mark that was passed.
        self._mark = 0
        # By exit: what was sent, and what is made now.
        self._sent = defaultdict[str, list[pl.DataFrame]](list)
        self._made = defaultdict[str, list[pl.DataFrame]](list)
        self._snapshots: list[pl.DataFrame] = []
        self._still_late: list[pl.DataFrame] = []
        self._preempted: list[pl.DataFrame] = []

    def go_on_with(self, live: Flow) -> None:
        """The live flow has been built again, of the same steps."""
        self._live = live

    def run(self) -> Work[Correction]:
        present, mark = self._present(), self._journal.mark
        saved = self._choose_snapshots()
        entries = yield from self._read()
        self._caught_up = present.now, self._position, mark
        keys = in_force(keys_of(entries))
        lags = [self._live.lag_of(point) for point in self._segment.entries]
        if self._is_cut_short:
            late = keys.filter(pl.col(PLACE) == UNPLACED)
            return self._give_up(np.ones(1, np.bool_), entries, late)
        placed = Placed(keys, self._starts[self._places_of(keys)], lags, self._marks)
        self._holes = placed.holes(_BACKLOG_ROWS, present.paused)
        ends = self._arrivals_of(placed.moved_ends())
        grace = min(self._live.graph.steps[node.step].grace for node in self._segment.nodes)
        self._ceilings = placed.ceilings(ends, grace, self._present().now)
        yield

        # With no snapshot, nothing happens before a track's first row.
        owners, firsts = placed.first_marks()
        begins, at = self._starts.copy(), np.searchsorted(self._owners, owners)
        begins[at] = np.where(self._reach[at] == -NEVER, firsts, begins[at])
        is_begun = self._reach != -NEVER
        is_begun[at] = True
        if (is_lost := is_begun & (begins < self._past.floor)).any():
            return self._give_up(is_lost, entries, placed.late)
        first = int(begins[is_begun].min(initial=self._marks["number"][-1]))
        cuts = self._marks_to_snapshot(first)
        cursor = yield from self._replay(entries, placed.in_order, saved, first, cuts, present)
        yield from self._catch_up(cursor)

        corrections = {point: self._compare(point, cuts) for point in self._segment.exits}
        self._replace_state(ends)
        for number, point in enumerate(self._segment.entries):
            self._journal.append(self._segment.log_of(point), records_of(placed.moved, number))
        is_too_late = ints(placed.late[TIME]) < self._reach[self._places_of(placed.late)]
        return Correction(
            {point: rows for point, rows in corrections.items() if rows.height},
            self._too_late(entries, placed.late.filter(is_too_late)),
            self._still_late,
            self._rows_read,
            self._deferred(ends, grace),
        )

    # --- Reading.

    def _choose_snapshots(self) -> dict[int, list[pl.DataFrame]]:
        """Returns them by the mark at which they are taken up."""
        oldest, latest = self._marks["number"][0], self._latest_start()
        if not self._segment.states:
            self._starts[:] = latest
            return {}
        saved = defaultdict[int, list[pl.DataFrame]](list)
        for rows in self._journal.starts(self._segment.name, self._late[OWNER, SINCE], latest):
            at = self._places_of(rows)
            self._starts[at], self._reach[at] = ints(rows[MARK]), ints(rows[REACH])
            # No row is too late for a track that is forgotten, whose reach is only a guess.
            self._reach[at[rows[GONE].to_numpy()]] = 1 - NEVER
            rows = with_series(rows, rows[MARK].clip(oldest))
            for (mark,), part in rows.partition_by(MARK, as_dict=True).items():
                saved[mark].append(part)
        return saved

    def _latest_start(self) -> int:
        """A row that is corrected from above must be read, even if no step with state saw it."""
        if not self._segment.takes_corrections:
            return self._journal.mark
        since = int(ints(self._late[SINCE]).min())
        is_before = ints(self._marks["watermark"]) < since
        if self._present().now - since < RECORDED + self._segment.lag:
            is_before &= ints(self._marks["clock"]) < since
        numbers = ints(self._marks["number"])
        return int(numbers[is_before].max(initial=numbers[0]))

    def _read(self) -> Work[list[pl.DataFrame]]:
        """What has been written since the last call. Returns the rows, by entry."""
        after, self._position = self._position, self._journal.position
        entries = []
        for point in self._segment.entries:
            parts = yield from self._read_log(self._segment.log_of(point), after)
            entries.append(_joined(parts, self._live.graph.schema_at(point).columns))
            self._rows_read += entries[-1].height
        for point in self._segment.exits:
            for was, mark in () if after else self._past.earlier_exits(self._segment, point):
                parts = yield from self._read_log(sent_log(was), after)
                is_older = pl.col(MARK).fill_null(0) < mark
                self._sent[point] += [e.filter(is_older) if MARK in e else e for e in parts]
            self._sent[point] += yield from self._read_log(sent_log(point), after)
        return entries

    def _read_log(self, log: str, after: int) -> Work[list[pl.DataFrame]]:
        # One track that goes far back must not have the others' rows read from there.
        ages = np.log2(self._journal.mark - self._starts + 8).astype(np.int64) // 2 * (not after)
        parts, count = [], 0
        for age in np.unique(ages):
            owners, mark = pl.Series(self._owners[ages == age]), self._starts[ages == age].min()
            for rows in self._journal.read(log, owners, int(mark), after, self._position):
                parts += [rows] if rows.height else []
                count += rows.height
                if count > MOST_ROWS and len(self._owners) > 1 and not after:
                    raise TooManyRowsError
                if count > _MOST_ROWS_OF_ONE and not after:
                    self._is_cut_short = True
                    return parts
                yield
        return parts

    def _places_of(self, rows: pl.DataFrame) -> Ints:
        return np.searchsorted(self._owners, rows[OWNER].to_numpy())

    def _arrivals_of(self, ends: pl.DataFrame) -> pl.DataFrame:
        """An outage since a row arrived is no silence, and the live steps know how long it was."""
        if ends.is_empty() or not self._segment.states:
            return ends.clear().with_columns(pl.lit(None, pl.String).alias(TRACK))
        tracks = rows_at(self._late[TRACK], self._places_of(ends))
        arrivals, now = ints(ends[NOW]).copy(), self._present().now
        for name in self._segment.states:
            own = self._live.keyed_runners[name].standing(tracks)
            at = np.flatnonzero(own.is_known)
            is_same = own.latest == ints(ends[TIME])[at]
            at = at[is_same]
            arrivals[at] = np.maximum(arrivals[at], now - own.silence[is_same])
        return with_series(ends, tracks, pl.Series(NOW, arrivals))

    # --- Running.

    def _marks_to_snapshot(self, first: int) -> list[int]:
        """Rising. With none, a track whose rows are often late would be replayed from ever further
        back."""
        if not self._segment.states:
            return []
        marks = self._marks.filter(pl.col("number") > first)
        numbers, clocks = ints(marks["number"]), ints(marks["clock"])
        widest, chosen = self._live.graph.correct_late // _FEWEST_SNAPSHOTS, []
        at = len(numbers) - 1
        while at >= 0 and clocks[at] > -NEVER:
            chosen.append(int(numbers[at]))
            gap = min((clocks[-1] - clocks[at]) // _THINNING, widest)
            at = min(at, int(np.searchsorted(clocks, clocks[at] - gap, "right"))) - 1
        return chosen[::-1]

    def _replay(
        self,
        entries: Sequence[pl.DataFrame],
        keys: pl.DataFrame,
        saved: Mapping[int, Sequence[pl.DataFrame]],
        first: int,
        cuts: Sequence[int],
        present: Present,
    ) -> Work[Cursor]:
        """As far as the live flow was when the rows were read."""
        clocks = dict(zip(self._marks["number"], self._marks["clock"], strict=True))
        first = max(first, min(clocks))
        cursor = self._past.since(self._segment, first, clocks[first])
        marks, done = ints(keys[MARK]), 0
        for mark in sorted({first, *saved, *cuts}):
            end = int(np.searchsorted(marks, mark))
            yield from self._play(
                cursor, entries, keys[done:end], Present(clocks[mark], False), mark
            )
            done, self._mark = end, mark
            if mark in cuts:
                self._snapshot(mark)
            self._take_up(saved.get(mark, ()))
        yield from self._play(cursor, entries, keys[done:], present, max(clocks) + 1)
        return cursor

    def _catch_up(self, cursor: Cursor) -> Work[None]:
        """Rows are taken as they were live. Those that are late wait for the next replay."""
        for number in range(ROUNDS_THAT_YIELD + 1):
            present = self._present()
            if (present.now, self._journal.position, self._journal.mark) == self._caught_up:
                return
            yield from self._in_round(number, self._next_round(cursor, present))

    def _in_round(self, number: int, work: Work[T]) -> Work[T]:
        while True:
            try:
                next(work)
            except StopIteration as end:
                value: T = end.value
                return value
            if number < ROUNDS_THAT_YIELD:
                yield

    def _next_round(self, cursor: Cursor, present: Present) -> Work[None]:
        mark = self._journal.mark
        entries = yield from self._read()
        keys = keys_of(entries).filter(pl.col(REVISION).is_null())
        keys = with_series(keys, keys[NOW].alias(PLACE), keys[ORDER].alias(TURN))
        keys = keys.sort(MARK, PLACE, TURN, maintain_order=True)
        yield from self._play(cursor, entries, keys, present, NEVER, is_live=True)
        self._caught_up = present.now, self._position, mark

    def _play(
        self,
        cursor: Cursor,
        entries: Sequence[pl.DataFrame],
        keys: pl.DataFrame,
        until: Present,
        before_mark: int,
        *,
        is_live: bool = False,
    ) -> Work[None]:
        """These rows, and all else up to a time or a mark."""
        marks, places = ints(keys[MARK]), np.maximum.accumulate(ints(keys[PLACE]))
        done, is_over = 0, False
        while not is_over:
            stop = until.now
            if done + _ROWS_A_BATCH < keys.height:
                stop = min(stop, int(places[done + _ROWS_A_BATCH]))
            flow, arrivals, points, stretch_mark, is_final = cursor.advance(stop, before_mark)
            self._go_over_to(flow)
            is_over, end = is_final and stop == until.now, keys.height
            if not is_over:
                end = int(np.searchsorted(places, arrivals.now, "right"))
                end = max(min(end, int(np.searchsorted(marks, stretch_mark))), done)
            part, changes = keys[done:end], dict(arrivals.changes)
            order, rows = numbered(part, changes), {}
            for number, point in enumerate(self._segment.entries):
                if (was := points.get(point)) and part.height:
                    kinds = identified(flow.graph.schema_at(was)).columns
                    rows[was] = alike([taken(entries[number], part, order, number)], kinds)
            is_last, ceilings = is_over and until.is_last, partial(self._ceilings.at, stretch_mark)
            arrivals = replace(arrivals, rows=rows, changes=changes, is_last=is_last)
            flow.step(replace(arrivals, ceilings=ceilings), outcome := Outcome())
            self._note(points, outcome, (order, marks[done:end]), is_live=is_live)
            done, self._now = end, arrivals.now
            yield

    def _note(
        self, points: Mapping[str, str], outcome: Outcome, own: tuple[Ints, Ints], *, is_live: bool
    ) -> None:
        """`own` has the ORDER and MARK of the batch's rows."""
        for point in self._segment.exits:
            if point in points and (rows := outcome.made[points[point]]).height:
                marks = np.full(rows.height, self._mark)
                if not self._segment.states:
                    # With no state, the next replay may start at any mark.
                    marks = own[1][np.searchsorted(own[0], ints(rows[ORDER]))]
                self._made[point].append(with_series(rows, pl.Series(MARK, marks)))
        self._preempted += (rows for each in outcome.preempted.values() for rows in each)
        if is_live:
            self._still_late += map(late_tracks, outcome.to_correct.values())

    def _go_over_to(self, flow: Flow) -> None:
        """The tracks meet another version of the steps as they did live: by a restart."""
        if flow is self._flow:
            return
        for name, runner in flow.own_runners.items():
            runner.clear()
            if self._flow and (old := self._flow.own_runners.get(name)):
                with suppress(ConfigError):
                    runner.restore([old.copy(old.tracks())], old.known_fences(), self._now)
                runner.mark_moved(old.take_moved())
        if self._flow:
            flow.open_counts({name for _, name, _ in self._flow.graph.counts}, self._now)
        self._flow = flow

    def _take_up(self, snapshots: Iterable[pl.DataFrame]) -> None:
        assert self._flow
        for rows in snapshots:
            for name, runner in self._flow.own_runners.items():
                if name in rows:
                    # State that no longer fitted a renamed step was dropped live as well.
                    with suppress(ConfigError):
                        runner.put(rows[name].drop_nulls().struct.unnest())

    def _snapshot(self, mark: int) -> None:
        assert self._flow
        moved = [runner.take_moved() for runner in self._flow.own_runners.values()]
        if moved and len(tracks := pl.concat(moved).unique()):
            segment = self._flow.segments[0]
            self._snapshots.append(snapshots_of(self._flow, segment, tracks, (mark, self._now)))

    # --- Finishing.

    def _compare(self, point: str, cuts: Sequence[int]) -> pl.DataFrame:
        """Returns the corrections, and has the journal note what counts as sent from now on."""
        kinds = {**self._live.graph.schema_at(point).columns, **IDENTITY, MARK: pl.Int64()}
        old = alike(self._sent[point], {**kinds, REVISION: pl.String()})
        old = _latest(old).filter(pl.col(REVISION).is_null()).drop(REVISION)
        old, new = self._compared(old), self._compared(_latest(alike(self._made[point], kinds)))
        known = with_known_identities(old.drop(MARK), new.drop(MARK))
        new = self._certain(old, with_series(new, known[RESULT]))
        places, own = places_in(old, new), {node.point for node in self._segment.nodes}
        goes_on = any(
            point in each.inputs and each.point not in own for each in self._live.graph.nodes
        )
        corrections = differences(old.drop(MARK), new.drop(MARK), places, with_ties=goes_on)

        spans = [ints(each[MARK]) for each in (old, new)]
        if self._segment.states or self._segment.key is not None:
            spans = [np.searchsorted(cuts, each, "right") for each in spans]
        is_news = new[RESULT].is_in(corrections[RESULT].implode()).to_numpy(writable=True)
        is_news[places >= 0] |= spans[0][places[places >= 0]] != spans[1][places >= 0]
        retracted = corrections.filter(pl.col(REVISION) == RETRACTED).select(*IDENTITY, REVISION)
        self._journal.append(sent_log(point), retracted)
        self._journal.append(sent_log(point), new.filter(is_news))
        if goes_on:
            corrections = with_series(corrections, self._met(point, corrections))
        if BARE_END in new and EPISODE in new:
            corrections = pl.concat([corrections, _ends_again(corrections, new)], how="diagonal")
        # They leave now, after all that has left at this instant.
        now, order = (
            repeated(name, value, corrections.height)
            for name, value in ((NOW, self._present().now), (ORDER, NEVER))
        )
        return with_series(corrections.drop(OWNER), now, order)

    def _met(self, point: str, corrections: pl.DataFrame) -> pl.Series:
        return (corrections[NOW] - self._live.lag_of(point)).alias(MET)

    def _compared(self, results: pl.DataFrame) -> pl.DataFrame:
        """Those that come after their track's snapshot."""
        return results.filter(ints(results[MARK]) >= self._starts[self._places_of(results)])

    def _certain(self, old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
        """Less the results that would be added round a hole. They wait for the next replay."""
        if self._holes.is_empty() or TIME not in new:
            return new
        holes = new.select(OWNER, TIME).join(self._holes, OWNER, "left", maintain_order="left")
        is_doubted = holes.select(pl.col(TIME).is_between(SINCE, UNTIL).fill_null(False))[TIME]
        is_doubted &= ~new[RESULT].is_in(old[RESULT].implode())
        if (holes := holes.filter(is_doubted).unique(OWNER)).height:
            tracks = rows_at(self._late[TRACK], self._places_of(holes))
            self._still_late.append(with_series(holes[OWNER, SINCE, NOW], tracks))
        return new.filter(~is_doubted)

    def _replace_state(self, ends: pl.DataFrame) -> None:
        assert self._flow
        segment, now = self._segment, self._present().now
        for name in segment.states:
            runner, live = self._flow.own_runners[name], self._live.keyed_runners[name]
            if ends.height:
                arrivals = ints(ends[NOW])
                runner.hold_back(ends[TRACK], ints(ends[TIME]) + now - arrivals, arrivals)
            live.drop(self._tracks.filter(~runner.standing(self._tracks).is_known))
            live.put(runner.copy(self._tracks), runner.known_fences())
            live.mark_moved(runner.take_moved())
        if segment.states:
            starts = np.where(self._reach == -NEVER, -1, self._starts)
            self._journal.void(segment.name, pl.DataFrame({OWNER: self._owners, MARK: starts}))
        for rows in self._snapshots:
            self._journal.add_snapshots(segment.name, rows)

    def _deferred(self, ends: pl.DataFrame, grace: int) -> list[pl.DataFrame]:
        """Of the `moved_ends`, those whose ceilings have held back a timer that the live steps
        cannot fire any more, each with when its ceiling will have lifted."""
        waits = []
        if self._preempted:
            held = pl.concat(self._preempted)
            held = with_series(held, pl.Series(OWNER, digest_texts(held[TRACK])))
            waits.append(
                ends.join(held[OWNER, DUE], OWNER).with_columns(pl.col(DUE) - pl.col(TIME))
            )
        operators = (node.operator for node in self._segment.nodes)
        if any(isinstance(each, TrackOperator) and each.has_fence_timers for each in operators):
            waits.append(with_series(ends, repeated(DUE, BACKLOG_WAIT, ends.height)))
        lifted = (pl.col(NOW) + pl.col(DUE) + grace + 1).alias(NOW)
        later = (each.select(OWNER, TRACK, pl.col(TIME).alias(SINCE), lifted) for each in waits)
        return [each.filter(pl.col(NOW) > self._ceilings.present) for each in later]

    def _give_up(
        self, is_lost: Flags, entries: Sequence[pl.DataFrame], late: pl.DataFrame
    ) -> Correction:
        """Some tracks cannot be replayed. The others wait for another replay."""
        late = late.filter(is_lost[self._places_of(late)])
        for number, point in enumerate(self._segment.entries):
            stays = records_of(with_series(late, late[NOW].alias(PLACE)), number)
            self._journal.append(self._segment.log_of(point), stays)
        others = self._late.filter(~is_lost)[OWNER, TRACK, SINCE]
        others = with_series(others, repeated(NOW, self._present().now, others.height))
        waiting = [others] if others.height else []
        return Correction({}, self._too_late(entries, late), waiting, self._rows_read)

    def _too_late(
        self, entries: Sequence[pl.DataFrame], late: pl.DataFrame
    ) -> list[tuple[str, pl.DataFrame]]:
        return [
            (step_of(point), rows_at(entries[number], ints(own[ROW])))
            for number, point in enumerate(self._segment.entries)
            if (own := late.filter(pl.col(ENTRY) == number)).height
        ]


def _ends_again(corrections: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
    """A late row may open an alert whose end passed weeks ago, and was then of no interest."""
    opening = corrections.filter(pl.col(BARE_END).is_null(), pl.col(REVISION) != RETRACTED)
    ends = results.filter(pl.col(BARE_END), pl.col(EPISODE).is_in(opening[EPISODE].implode()))
    return ends.drop(MARK).with_columns(pl.lit(ADDED).alias(REVISION))


def _joined(parts: Sequence[pl.DataFrame], today: Mapping[str, pl.DataType]) -> pl.DataFrame:
    """Steps as they were may need columns that today's do not."""
    kinds = {**today, **_LOGGED}
    for name, kind in {each for part in parts for each in part.schema.items()}:
        known = kinds.setdefault(name, kind)
        kinds[name] = common_type([known, kind]) or known
    return alike(parts, kinds)


def alike(parts: Sequence[pl.DataFrame], kinds: Mapping[str, pl.DataType]) -> pl.DataFrame:
    rows = [_as_far_as_fits(part, kinds) for part in parts] or [pl.DataFrame(schema=dict(kinds))]
    return pl.concat(rows, rechunk=True)


def _as_far_as_fits(rows: pl.DataFrame, kinds: Mapping[str, pl.DataType]) -> pl.DataFrame:
    """An edit may have given a field a type that cannot hold its other values. Those are null."""
    with suppress(pl.exceptions.PolarsError):
        return conform(rows, kinds)
    for name in (name for name, kind in rows.schema.items() if kinds.get(name, kind) != kind):
        column, rows = rows[name], rows.drop(name)
        with suppress(pl.exceptions.PolarsError):
            rows = with_series(rows, column.cast(kinds[name], strict=False))
    return conform(rows, kinds)


def _latest(results: pl.DataFrame) -> pl.DataFrame:
    is_last = results[RESULT].is_last_distinct()
    return results if is_last.all() else results.filter(is_last)
