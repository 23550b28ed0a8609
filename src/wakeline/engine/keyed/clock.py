"""Each track's own time: which rows are late, how far its timers have run, and when it expires.

A track's watermark is `latest`, the event time of its latest row. While no row comes, its time runs
on from there with processing time (`now`), less the downtime of its feed and less `grace`. A timer
fires once either a row or that silence has passed it. docs/time.md has the rules as users see them.

A track is ACTIVE from its first row until its window has passed. It is then ENDED for one more
window, and after that UNUSED, when its slot is given up.

A row that is before a timer which has fired is *overtaken*. It is taken like any other, and a
correction follows. So is a backlog from before a change of fences, tables or steps. In the replay,
*ceilings* keep a track's time from passing its next row.
"""

from typing import NamedTuple

import numpy as np

from wakeline.core.digest import mix
from wakeline.core.kernel import (
    Codes,
    Digests,
    Indexes,
    Ints,
    Record,
    Records,
    frozen,
    inline,
    kernel,
    prefetch_ahead,
)
from wakeline.core.units import DAY, MINUTE, NEVER
from wakeline.engine.keyed.arrays import grown
from wakeline.plugin.track_events import EXPIRY, FIRST, LATE, NEXT, RETEST, TICK

UNUSED = 0
ACTIVE = 1
ENDED = 2  # only its latest time is kept, so that a late row stays late

# The fields' names are a stored format. Where saved state lacks one, it is zero.
_USUAL = [
    ("latest", np.int64),  # its watermark: the time of its latest row
    ("arrived", np.int64),  # when that time first arrived, less all downtime before
    ("downtime", np.int64),  # that downtime
    ("seen", np.int64),  # when its last row arrived, even one that repeated the time
    ("digest", np.uint64),
    ("repeats", np.int32),  # rows so far that repeated the latest time
    ("status", np.int8),
    ("is_new", np.bool_),  # whether all its rows have had one time
    ("feed", np.int16),  # whose downtime counts for it, as a place in `Timing.downtime`
]
_OF_DELAYS = [
    ("latency", np.int64),  # about how late its rows come
    ("backlog", np.int64),  # how long after `seen` more of a backlog may still come
    ("waited", np.int64),  # how long that wait had gone on by `seen`
    ("fired", np.int64),  # rows before this time are overtaken
]
_QUIET = ("quiet", np.int64)  # when it fell silent before the last change, as an event time
_HELD_UP = ("held_up", np.int64)  # how much of an outage lies after its latest row
TRACK_CLOCK = np.dtype([*_USUAL, *_OF_DELAYS, _QUIET, _HELD_UP], align=True)
# In memory a clock has two parts. See `Clocks`.
_TRACK = np.dtype([*_USUAL, _QUIET, ("delay", np.int32)])
_DELAY = np.dtype([*_OF_DELAYS, _HELD_UP])
_NO_DELAY = 0

# Stand in for a row's time where there is no row.
WAKE_UP = -NEVER
FENCES_CHANGED = -NEVER - 1

# In place of how far a row is behind its track's latest.
OVERTAKEN = 0
MAYBE_OVERTAKEN = -1  # by an expiry that has been forgotten
ON_TIME = -2
_REPEATING = -3
# A parked track that is polled sends one time for days. That is no backlog.
_MOST_REPEATS = 8
# A row from less than this before a change was merely on its way.
_ON_ITS_WAY = MINUTE

# Rows that are further behind the clock are a recording. Today's fences are no concern of theirs.
RECORDED = 2 * DAY

_MOST_LULLS = 64


class Clocks(NamedTuple):
    """By slot, `tracks` has the fields that all tracks need, and a place in `delays`.

    All share the first of those, until rows come late or a timer fires. The others are given out in
    turn, and take no memory before that.
    """

    tracks: Records
    delays: Records
    # One number: the last place that was given out.
    last_delay: Ints

    @classmethod
    def none(cls) -> "Clocks":
        delays = np.zeros(1, _DELAY)
        delays["fired"] = -NEVER
        return cls(np.zeros(0, _TRACK), delays, np.zeros(1, np.int64))

    def resized(self, size: int) -> "Clocks":
        delays = grown(self.delays[: self.last_delay[0] + 1], size + 1)
        return Clocks(grown(self.tracks, size), delays, self.last_delay)

    def of(self, slots: Indexes) -> Records:
        """As TRACK_CLOCK."""
        whole = np.empty(len(slots), TRACK_CLOCK)
        _join(self, frozen(slots), whole)
        return whole

    def put(self, slots: Indexes, whole: Records) -> None:
        _split(self, frozen(slots), whole)


class Timing(NamedTuple):
    """The operator's settings, and then how the clock stands in this step."""

    window: int
    # How long a silence the operator's own timers measure; 0 if they measure none.
    silence: int
    # How long timers wait for devices that upload in bursts.
    grace: int
    # How long rows were held back above the step.
    lag: int
    backlog_wait: int
    # The events that the operator wants.
    ticks: bool
    expiries: bool
    fence_timers: bool

    # No track's time runs beyond this by itself.
    last: int
    # As `totals`, `ends`, `stopped`, `resumed` and `logged` in `Downtime`.
    downtime: Ints
    outage_ends: Ints
    stopped: int
    resumed: int
    logged: Ints
    # From `stopped` until this time, fences' timers wait for the backlog that the stop has left.
    held: int
    # When fences, tables or steps may last have changed, where corrections follow.
    changed: int


class EventPlan(NamedTuple):
    """Track events, as in `TrackEvents`, before they have their rows."""

    kind: Codes
    slot: Indexes
    time: Ints
    digest: Digests
    # The row that is, or that brought on, the event.
    source: Indexes
    # Added to a time of the track, gives the clock at that time. For a row, how late it is.
    lag: Ints
    clock: Records

    @classmethod
    def empty(cls, size: int, clock: Records) -> "EventPlan":
        kinds = (np.int8, np.int32, np.int64, np.uint64, np.int32, np.int64)
        return cls._make([*(np.empty(size, kind) for kind in kinds), clock])


class Looks(NamedTuple):
    """Rows, or looks at tracks that have none."""

    slots: Indexes
    times: Ints
    nows: Ints
    # Each row's place in `Timing.downtime`. Empty where that is the first for all.
    feeds: Ints
    # How far the track's own time and the fences' clock may run. Empty outside a replay.
    ceilings: Ints
    fence_ceilings: Ints


class Lulls(NamedTuple):
    """Stretches in which no row at all was logged, while the analytic was down.

    The analytic cannot know when its feed was down as well, but it can only have been in a lull.
    They are in order, and each is longer than all after it.
    """

    starts: Ints
    ends: Ints
    # Two numbers: how many there are, and how many of `Timing.logged` have ended one.
    kept: Ints

    @classmethod
    def none(cls) -> "Lulls":
        return cls._make(np.zeros(size, np.int64) for size in (_MOST_LULLS, _MOST_LULLS, 2))


@kernel
def schedule(clocks: Clocks, looks: Looks, timing: Timing, lulls: Lulls, out: EventPlan) -> int:
    """Turn rows into events, putting before each the timers it shows to have passed."""
    count = 0
    if timing.window == NEVER and not timing.ticks and looks.times[0] > WAKE_UP:
        # Nothing happens between a track's rows, and a loop without all that is twice as fast.
        for row in range(len(looks.slots)):
            prefetch_ahead(clocks.tracks, looks.slots, row)
            count = _add_row(out, row, clocks, looks, row, timing)
        return count
    for row in range(len(looks.slots)):
        slot, time, now = looks.slots[row], looks.times[row], looks.nows[row]
        prefetch_ahead(clocks.tracks, looks.slots, row)
        track = clocks.tracks[slot]
        if time > WAKE_UP and timing.stopped < now <= timing.resumed:
            _note_logged(lulls, timing, now)
        feed = _feed(track, timing)
        downtime = _downtime(timing, feed, now)
        silence = now - downtime - timing.grace - track["arrived"]
        lag = track["arrived"] + timing.downtime[feed] + timing.grace - track["latest"]

        if track["status"] == ACTIVE:
            if time == FENCES_CHANGED:
                clock = _set_clock(out.clock[count], clocks, track, timing, lag, now, now, WAKE_UP)
                if len(looks.ceilings):
                    clock["now"] = min(clock["now"], looks.fence_ceilings[row])
                by_clock = clock["now"] if clock["earliest"] < clock["now"] else -NEVER
                out.lag[count] = lag
                count = _add(out, count, RETEST, track, slot, row, max(by_clock, track["latest"]))
                continue
            ceiling = looks.ceilings[row] if len(looks.ceilings) else NEVER
            waited = min(silence, min(timing.last, ceiling) - track["latest"])
            by_clock = track["latest"] + (max(waited, 0) if now > track["seen"] else 0)
            outage = _outage(track, timing, lulls, downtime, now)
            held_up = _delay(clocks, track)["held_up"]
            if time > track["latest"]:
                left = _held_up(track, time, now, outage, held_up)
                delay = _own_delay(clocks, track) if left else _delay(clocks, track)
                delay["held_up"] = left
            expiry = track["latest"] + timing.window
            excused, heard = _excused(track, time, outage, held_up, timing.window), time
            if timing.silence:
                heard -= _excused(track, time, outage, held_up, timing.silence)
            ticked = max(min(heard, expiry + excused), min(by_clock, expiry))
            has_ticked = ticked > track["latest"] or (timing.fence_timers and now > track["seen"])
            if timing.ticks and has_ticked:
                if timing.fence_timers:
                    until, by_row = min(now, expiry + lag), min(time, expiry + excused)
                    clock = _set_clock(
                        out.clock[count], clocks, track, timing, lag, now, until, by_row
                    )
                    if len(looks.ceilings):
                        clock["now"] = min(clock["now"], looks.fence_ceilings[row])
                out.lag[count] = lag
                count = _add(out, count, TICK, track, slot, row, ticked)
            if max(time - excused, by_clock) > expiry:
                track["status"] = ENDED
                if timing.expiries:
                    out.lag[count] = lag
                    count = _add(out, count, EXPIRY, track, slot, row, expiry)
        if track["status"] == ENDED and silence > 2 * timing.window:
            track["status"] = UNUSED
        if time > WAKE_UP:
            count = _add_row(out, count, clocks, looks, row, timing)
    return count


@inline
def _add_row(
    out: EventPlan, count: int, clocks: Clocks, looks: Looks, row: int, timing: Timing
) -> int:
    track, time, now = clocks.tracks[looks.slots[row]], looks.times[row], looks.nows[row]
    if track["seen"] < min(timing.changed, now) and track["status"] != UNUSED:
        downtime = _downtime(timing, _feed(track, timing), now)
        _note_change(track, timing, min(timing.changed, now), downtime)
    out.lag[count] = _lateness(clocks, track, timing, time, now)
    kind = _take_row(clocks, track, timing, time, now, looks.feeds[row] if len(looks.feeds) else 0)
    if timing.fence_timers:
        _set_clock(out.clock[count], clocks, track, timing, 0, now, now, time)
    return _add(out, count, kind, track, looks.slots[row], row, time)


@inline
def _note_change(track: Record, timing: Timing, changed: int, downtime: int) -> None:
    """At a track's first row since. Its backlog is what it measured after it was last heard from.

    So rows that were always old, as in a recording, are none. Nor are those that an outage held up.
    """
    heard = track["seen"] - timing.lag
    was_on_time = heard - track["latest"] <= _ON_ITS_WAY
    if was_on_time or track["quiet"] == NEVER:
        silence = changed - track["seen"] - (downtime - track["downtime"])
        since = track["latest"] + 1 if was_on_time else heard
        track["quiet"] = since if silence > _ON_ITS_WAY else NEVER


@inline
def _lateness(clocks: Clocks, track: Record, timing: Timing, time: int, now: int) -> int:
    """As far as that shows before the operator has said which timers fire."""
    if track["status"] == UNUSED:
        return MAYBE_OVERTAKEN if now - timing.lag - time > timing.window else ON_TIME
    if time < track["latest"]:
        return int(track["latest"] - time)
    if time == track["latest"] and track["repeats"] >= _MOST_REPEATS:
        return _REPEATING
    has_expired = track["status"] == ENDED and time <= track["latest"] + timing.window
    is_backlog = track["quiet"] <= time < min(timing.changed, now) - timing.lag - _ON_ITS_WAY
    has_fired = time < _delay(clocks, track)["fired"]
    return OVERTAKEN if has_expired or is_backlog or has_fired else ON_TIME


@inline
def _take_row(clocks: Clocks, track: Record, timing: Timing, time: int, now: int, feed: int) -> int:
    known = track["status"] != UNUSED
    if known and time < track["latest"]:
        return LATE
    kind = NEXT if track["status"] == ACTIVE else FIRST
    track["repeats"] = track["repeats"] + 1 if known and time == track["latest"] else 0
    if not known:
        track["quiet"] = NEVER
    if track["delay"] != _NO_DELAY:
        delay = _delay(clocks, track)
        if not known:
            delay["fired"] = -NEVER
        if kind == FIRST:
            delay["latency"], delay["backlog"], delay["waited"], delay["held_up"] = 0, 0, 0, 0
        passed = max(now - track["seen"], 0)
        delay["waited"] = delay["waited"] + passed if passed <= delay["backlog"] else 0
        delay["backlog"] = max(delay["backlog"] - passed, 0)
    if kind == FIRST or time > track["latest"]:
        downtime = _downtime(timing, feed, now)
        track["latest"], track["arrived"], track["downtime"] = time, now - downtime, downtime
        track["feed"], track["is_new"] = feed, not known
        _note_latency(clocks, track, timing, now - timing.lag - time)
    track["seen"], track["status"] = now, ACTIVE
    return kind


@inline
def _note_latency(clocks: Clocks, track: Record, timing: Timing, latency: int) -> None:
    """A backlog's rows come ever less late. Those that are all as late are merely slow."""
    delay = _delay(clocks, track)
    if latency <= timing.backlog_wait:
        delay["latency"], delay["backlog"], delay["waited"] = 0, 0, 0
    elif abs(latency - delay["latency"]) > timing.backlog_wait:
        delay = _own_delay(clocks, track)
        delay["latency"], delay["backlog"] = latency, max(timing.backlog_wait, timing.grace)


@inline
def _backlog_end(clocks: Clocks, track: Record, timing: Timing) -> int:
    """Rows renew the wait only to twice its length, since catching up may take hours."""
    delay = _delay(clocks, track)
    left = 2 * max(timing.backlog_wait, timing.grace) - delay["waited"]
    return int(track["seen"] + max(min(delay["backlog"], left), 0))


@inline
def _delay(clocks: Clocks, track: Record) -> Record:
    """To read, or to set fields back to what they are with no delay."""
    return clocks.delays[track["delay"]]


@inline
def _own_delay(clocks: Clocks, track: Record) -> Record:
    if track["delay"] == _NO_DELAY:
        clocks.last_delay[0] += 1
        track["delay"] = clocks.last_delay[0]
        _delay(clocks, track)["fired"] = -NEVER
    return _delay(clocks, track)


@inline
def _feed(track: Record, timing: Timing) -> int:
    """A batch run that goes on from a live one knows no feeds."""
    return track["feed"] if track["feed"] < len(timing.downtime) else 0


@inline
def _downtime(timing: Timing, feed: int, now: int) -> int:
    """By `now`. Within a step, an outage comes first if at all."""
    return int(timing.downtime[feed] - max(timing.outage_ends[feed] - now, 0))


@inline
def _outage(track: Record, timing: Timing, lulls: Lulls, downtime: int, now: int) -> int:
    """How long since the track's latest row its rows may have been lost."""
    outage: int = downtime - track["downtime"]
    if timing.stopped < now <= timing.resumed:
        since = max(timing.stopped, track["seen"])
        outage = max(outage - (now - since), 0) + _longest_lull(lulls, since)
    return outage


@kernel
def note_all_logged(lulls: Lulls, timing: Timing) -> None:
    _note_logged(lulls, timing, timing.logged[-1])
    lulls.kept[1] = 0


@inline
def _note_logged(lulls: Lulls, timing: Timing, now: int) -> None:
    if not len(timing.logged):
        _end_lull(lulls, timing.stopped, now)
    while lulls.kept[1] < len(timing.logged) and timing.logged[lulls.kept[1]] <= now:
        _end_lull(lulls, timing.stopped, timing.logged[lulls.kept[1]])
        lulls.kept[1] += 1


@inline
def _end_lull(lulls: Lulls, stopped: int, now: int) -> None:
    """A row was logged at `now`."""
    kept = lulls.kept[0]
    start = max(lulls.ends[kept - 1], stopped) if kept else stopped
    while kept and lulls.ends[kept - 1] - lulls.starts[kept - 1] <= now - start:
        kept -= 1
    kept = min(kept, _MOST_LULLS - 1)
    lulls.starts[kept], lulls.ends[kept], lulls.kept[0] = start, now, kept + 1


@inline
def _longest_lull(lulls: Lulls, since: int) -> int:
    longest = 0
    for at in range(lulls.kept[0]):
        longest = max(longest, lulls.ends[at] - max(lulls.starts[at], since))
    return longest


@inline
def _excused(track: Record, time: int, outage: int, held_up: int, limit: int) -> int:
    """How much of the hole before a row may be rows that were lost.

    A sender with too little room for an outage keeps its first rows or its last, so the hole
    reaches one end of it. A hole between two rows that it kept is the track's own.
    """
    hole: int = max(time, track["latest"]) - track["latest"]
    return min(hole, outage + held_up if hole + limit >= outage + held_up else outage)


@inline
def _held_up(track: Record, time: int, now: int, outage: int, held_up: int) -> int:
    """How much of an outage lies after this row. The sender's clock need not be right for that."""
    hole: int = time - track["latest"]
    if hole >= outage + held_up:
        return 0
    away: int = now - track["arrived"] - track["downtime"] if outage else 0
    return min(max(held_up + away - hole, 0), outage + held_up)


@inline
def _set_clock(
    clock: Record,
    clocks: Clocks,
    track: Record,
    timing: Timing,
    lag: int,
    now: int,
    until: int,
    row: int,
) -> Record:
    behind = timing.lag + timing.grace
    held = timing.held if now > timing.stopped else -NEVER
    clock["now"] = min(until - behind, timing.last)
    clock["known"] = track["seen"] - behind
    clock["earliest"] = max(_backlog_end(clocks, track, timing), held) - behind
    clock["lead"], clock["row"] = lag - behind, row
    clock["date"] = max(min(now - timing.lag, timing.last), track["latest"])
    return clock


@inline
def _add(
    out: EventPlan, count: int, kind: int, track: Record, slot: int, row: int, time: int
) -> int:
    out.kind[count], out.slot[count], out.source[count], out.time[count] = kind, slot, row, time
    out.digest[count] = mix(mix(track["digest"], track["latest"]), track["repeats"])
    return count + 1


@kernel
def note_timers(clocks: Clocks, plan: EventPlan, due: Ints, fence_due: Ints, dates: Ints) -> None:
    """After the operator: note how far timers have fired, and which rows they have overtaken.

    By event, `due` and `fence_due` are its track's from before the batch, and `dates` has the
    latest time of its results. A timer may also fire with no result.
    """
    has_moved = np.zeros(len(clocks.tracks), np.bool_)
    for at in range(len(plan.kind)):
        kind, slot, time = plan.kind[at], plan.slot[at], plan.time[at]
        track, clock = clocks.tracks[slot], plan.clock[at]
        if kind <= NEXT:
            has_moved[slot] = True
            if time < _delay(clocks, track)["fired"] and plan.lag[at] != _REPEATING:
                plan.lag[at] = OVERTAKEN
        elif kind == TICK:
            fired = dates[at] + (dates[at] > -NEVER)
            if not has_moved[slot] and due[at] < time:
                fired = max(fired, time)
            is_due = fence_due[at] != NEVER and max(fence_due[at], clock["earliest"]) < clock["now"]
            if not has_moved[slot] and is_due:
                fired = max(fired, clock["now"])
            if _delay(clocks, track)["fired"] < fired < time + RECORDED:
                _own_delay(clocks, track)["fired"] = fired


@kernel
def wake_times(clocks: Clocks, due: Ints, fence_due: Ints, slots: Indexes, timing: Timing) -> Ints:
    """When each track next needs a look with no row, unless more downtime comes first."""
    times = np.full(len(slots), NEVER, np.int64)
    for at, slot in enumerate(slots):
        track = clocks.tracks[slot]
        since = track["arrived"] + timing.downtime[_feed(track, timing)] + timing.grace
        if track["status"] == ENDED:
            times[at] = since + 2 * timing.window
        elif track["status"] == ACTIVE:
            earliest = max(_backlog_end(clocks, track, timing), timing.held)
            by_fence = max(fence_due[slot] + timing.lag + timing.grace, earliest)
            times[at] = min(since + min(due[slot] - track["latest"], timing.window), by_fence)
    return times


@kernel
def silences(clocks: Clocks, slots: Indexes, now: int, timing: Timing) -> Ints:
    """How long ago each track's watermark last moved, less downtime."""
    lengths = np.empty(len(slots), np.int64)
    for at, slot in enumerate(slots):
        track = clocks.tracks[slot]
        lengths[at] = now - timing.downtime[_feed(track, timing)] - track["arrived"]
    return lengths


@kernel
def _join(clocks: Clocks, slots: Indexes, whole: Records) -> None:
    for at, slot in enumerate(slots):
        prefetch_ahead(clocks.tracks, slots, at)
        _copy_usual(clocks.tracks[slot], whole[at])
        _copy_delay(_delay(clocks, clocks.tracks[slot]), whole[at])


@kernel
def _split(clocks: Clocks, slots: Indexes, whole: Records) -> None:
    for at, slot in enumerate(slots):
        track, given = clocks.tracks[slot], whole[at]
        _copy_usual(given, track)
        is_late = given["latency"] | given["backlog"] | given["waited"] | given["held_up"]
        if is_late or given["fired"] > 1 - NEVER or track["delay"] != _NO_DELAY:
            _copy_delay(given, _own_delay(clocks, track))


@inline
def _copy_usual(old: Record, new: Record) -> None:
    new["latest"], new["arrived"], new["downtime"] = old["latest"], old["arrived"], old["downtime"]
    new["seen"], new["digest"], new["repeats"] = old["seen"], old["digest"], old["repeats"]
    new["status"], new["is_new"], new["feed"] = old["status"], old["is_new"], old["feed"]
    new["quiet"] = old["quiet"]


@inline
def _copy_delay(old: Record, new: Record) -> None:
    new["latency"], new["backlog"], new["waited"] = old["latency"], old["backlog"], old["waited"]
    new["fired"], new["held_up"] = old["fired"], old["held_up"]
