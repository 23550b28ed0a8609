"""The records that the geofence loop reads and writes."""

from typing import NamedTuple

import numpy as np

from wakeline.core.kernel import Codes, Digests, Indexes, Ints, Record, Records, inline

EVENT_NAMES = ("enter", "exit", "found", "lost", "dwell")
ENTER, EXIT, FOUND, LOST, DWELL = range(5)
CAUSE_NAMES = ("moved", "crossed", "first_seen", "fence_changed", "expired", "timer")
MOVED, CROSSED, FIRST_SEEN, FENCE_CHANGED, EXPIRED, TIMER = range(6)

# A track has a stay in each fence that its position is in. Only some stays are visits.
IGNORED = 0  # the fence has ended, or does not match the row
WAITING = 1  # the fence has not begun
UNCONFIRMED = 2
VISITING = 3
DWELLING = 4  # a visit whose `dwell` has fired

STAY = [("start", np.int64), ("id", np.uint64), ("phase", np.int8), ("cause", np.int8)]
TRACK_STATE = np.dtype(
    [
        # The clock may run ahead of a track's rows. A stay that it ended by then stays ended.
        ("judged", np.int64),
        ("located", np.bool_),
    ],
    align=True,
)
FENCE = np.dtype([("start", np.int64), ("end", np.int64), ("digest", np.uint64)])

# A fence that a moment's position is in, or within the exit margin of. By moment, then fence.
HIT = np.dtype(
    [("moment", np.int32), ("fence", np.int32), ("inside", np.bool_), ("matches", np.bool_)],
    align=True,
)
# One end of a stretch in which a leg is in a fence. By moment, then time.
PASSAGE = np.dtype(
    [
        ("time", np.int64),
        ("start", np.int64),
        ("moment", np.int32),
        ("fence", np.int32),
        ("event", np.int8),
        ("is_last", np.bool_),
        ("counts", np.bool_),
    ],
    align=True,
)
EVENT = np.dtype(
    [
        ("time", np.int64),
        ("start", np.int64),
        ("until", np.int64),
        ("due", np.int64),
        ("id", np.uint64),
        ("moment", np.int32),
        ("fence", np.int32),
        ("event", np.int8),
        ("cause", np.int8),
    ],
    align=True,
)


class Rules(NamedTuple):
    confirm_after: int
    dwell_after: int
    # One bit for each event to emit.
    wanted: int


class Work(NamedTuple):
    """All that one batch is worked out from."""

    kinds: Codes
    slots: Indexes
    times: Ints
    clocks: Records
    digests: Digests
    row_times: Ints
    hits: Records
    passages: Records
    fences: Records
    tracks: Records
    due: Ints
    fence_due: Ints
    stays: Records
    first: Indexes
    free: Indexes
    events: Records
    # One number: how many of `events` are filled.
    emitted: Ints


@inline
def emit(
    work: Work,
    rules: Rules,
    moment: int,
    stay: Record,
    event: int,
    cause: int,
    time: int,
    due: int,
) -> None:
    if not rules.wanted >> event & 1:
        return
    out = work.events[work.emitted[0]]
    work.emitted[0] += 1
    out["moment"], out["event"], out["cause"], out["due"] = moment, event, cause, due
    out["fence"], out["start"], out["id"] = stay["fence"], stay["start"], stay["id"]
    out["time"] = max(time, out["start"])
    until = work.row_times[moment] if cause == EXPIRED else time
    out["until"] = max(until, out["start"])
