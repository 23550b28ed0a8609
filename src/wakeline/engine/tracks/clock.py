"""Each track's own time: which rows are late, how far timers have run, and when it expires."""

from typing import NamedTuple

import numpy as np

from wakeline.core.digest import mix
from wakeline.core.kernel import Codes, Digests, Indexes, Ints, Record, Records, inline, kernel
from wakeline.core.moments import EXPIRY, FIRST, LATE, NEXT, RETEST, TICK
from wakeline.core.units import NEVER
from wakeline.geo.prefetch import prefetch_ahead

UNUSED = 0
ACTIVE = 1
ENDED = 2  # only its latest time is kept, so that a late row stays late

TRACK_CLOCK = np.dtype(
    [
        ("latest", np.int64),  # the time of its latest row
        ("arrived", np.int64),  # when that time first arrived, less all downtime before
        ("downtime", np.int64),  # that downtime
        ("seen", np.int64),  # when its last row arrived, even one that repeated the time
        ("digest", np.uint64),
        ("repeats", np.int32),  # rows so far that repeated the latest time
        ("status", np.int8),
    ],
    align=True,
)

# Stand in for a row's time where there is no row.
WAKE_UP = -NEVER
FENCES_CHANGED = -NEVER - 1


class Timing(NamedTuple):
    window: int
    # The clock minus this is the time that counts towards silence.
    downtime: int
    grace: int
    # No track's time runs beyond this by itself.
    last: int
    ticks: bool
    expiries: bool
    excuses_outages: bool


class Schedule(NamedTuple):
    """Moments, as in `core.moments.Moments`."""

    kind: Codes
    slot: Indexes
    time: Ints
    digest: Digests
    # The row that is, or that brought on, the moment.
    source: Indexes
    # Added to a time of the track, gives the clock at that time. Not set for rows.
    lag: Ints

    @classmethod
    def empty(cls, size: int) -> "Schedule":
        kinds = (np.int8, np.int32, np.int64, np.uint64, np.int32, np.int64)
        return cls._make(np.empty(size, kind) for kind in kinds)


@kernel
def schedule(
    clocks: Records, slots: Indexes, times: Ints, nows: Ints, timing: Timing, out: Schedule
) -> int:
    """Turn rows into moments, putting before each the timers it shows to have passed."""
    count = 0
    for row in range(len(slots)):
        slot, time, now = slots[row], times[row], nows[row]
        prefetch_ahead(clocks, slots, row)
        track = clocks[slot]
        silence = now - timing.downtime - timing.grace - track["arrived"]

        if track["status"] == ACTIVE:
            waited = min(silence, timing.last - track["latest"])
            by_clock = track["latest"] + (max(waited, 0) if now > track["seen"] else 0)
            reached = max(time, by_clock)
            expiry = track["latest"] + timing.window
            if time == FENCES_CHANGED:
                count = _add_timer(out, count, RETEST, clocks, slot, row, reached, timing)
                continue
            ticked = max(time - _excused(track, time, timing), by_clock)
            if timing.ticks and ticked > track["latest"]:
                count = _add_timer(out, count, TICK, clocks, slot, row, min(ticked, expiry), timing)
            if reached > expiry:
                track["status"] = ENDED
                if timing.expiries:
                    count = _add_timer(out, count, EXPIRY, clocks, slot, row, expiry, timing)
        if track["status"] == ENDED and silence > 2 * timing.window:
            track["status"] = UNUSED
        if time <= WAKE_UP:
            continue

        known = track["status"] != UNUSED
        if known and time < track["latest"]:
            kind = LATE
        else:
            kind = NEXT if track["status"] == ACTIVE else FIRST
            track["repeats"] = track["repeats"] + 1 if known and time == track["latest"] else 0
            if kind == FIRST or time > track["latest"]:
                track["latest"], track["arrived"] = time, now - timing.downtime
                track["downtime"] = timing.downtime
            track["seen"], track["status"] = now, ACTIVE
        count = _add(out, count, kind, clocks, slot, row, time)
    return count


@inline
def _excused(track: Record, time: int, timing: Timing) -> int:
    """The downtime between a track's rows. A feed that sends rows from within it lost none."""
    outage: int = timing.downtime - track["downtime"]
    return outage if timing.excuses_outages and time - track["latest"] >= outage else 0


@inline
def _add(
    out: Schedule, count: int, kind: int, clocks: Records, slot: int, row: int, time: int
) -> int:
    track = clocks[slot]
    out.kind[count], out.slot[count], out.source[count], out.time[count] = kind, slot, row, time
    out.digest[count] = mix(mix(track["digest"], track["latest"]), track["repeats"])
    return count + 1


@inline
def _add_timer(
    out: Schedule,
    count: int,
    kind: int,
    clocks: Records,
    slot: int,
    row: int,
    time: int,
    timing: Timing,
) -> int:
    track = clocks[slot]
    out.lag[count] = track["arrived"] + timing.downtime + timing.grace - track["latest"]
    return _add(out, count, kind, clocks, slot, row, time)


def wake_times(clocks: Records, due: Ints, window: int) -> Ints:
    """When each track next needs a look with no row, on a clock less downtime and grace."""
    active = np.minimum(due - clocks["latest"], window)
    wait = np.where(clocks["status"] == ACTIVE, active, 2 * window)
    return np.where(clocks["status"] == UNUSED, NEVER, clocks["arrived"] + wait)
