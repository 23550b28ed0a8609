"""Tracks' clocks: the short loop against the general one, and their two parts in memory."""

import numpy as np
import pytest

from wakeline.core.kernel import frozen
from wakeline.core.units import DAY, MINUTE, NEVER, SECOND
from wakeline.engine.keyed.clock import (
    TRACK_CLOCK,
    Clocks,
    EventPlan,
    Looks,
    Lulls,
    Timing,
    schedule,
)
from wakeline.engine.outages import BACKLOG_WAIT, NO_DOWNTIME
from wakeline.plugin.track_events import FENCE_CLOCK, LATE

START, ROWS = 20_000 * DAY, 500


def planned(window, seed):
    rng, none = np.random.default_rng(seed), frozen(np.zeros(0, np.int64))
    nows = START + np.cumsum(rng.choice([0, SECOND, 5 * MINUTE], ROWS))
    times = nows - rng.choice([0, 0, SECOND, 30 * MINUTE], ROWS)
    slots = rng.integers(0, 8, ROWS).astype(np.int32)
    looks = Looks(frozen(slots), frozen(times), frozen(nows), none, none, none)
    stopped, resumed, changed = map(int, nows[[100, 200, 300]])
    timing = Timing(
        *(window, 0, 0, 0, BACKLOG_WAIT, False, False, False, NEVER),
        *(NO_DOWNTIME.totals, NO_DOWNTIME.ends, stopped, resumed, NO_DOWNTIME.logged),
        held=-NEVER,
        changed=changed,
    )
    clocks, plan = Clocks.none().resized(8), EventPlan.empty(ROWS, np.empty(ROWS, FENCE_CLOCK))
    assert schedule(clocks, looks, timing, Lulls.none(), plan) == ROWS
    assert LATE in plan.kind
    return [each.tolist() for each in (clocks.of(np.arange(8, dtype=np.int32)), *plan[:-1])]


@pytest.mark.parametrize("seed", range(5))
def test_no_window_is_as_one_that_never_runs_out(seed):
    assert planned(NEVER, seed) == planned(1_000 * DAY, seed)


def test_a_clock_comes_back_as_it_was_put_and_only_a_delay_takes_room():
    rng, slots = np.random.default_rng(1), np.arange(40, dtype=np.int32)
    whole = np.zeros(40, TRACK_CLOCK)
    for name in TRACK_CLOCK.names:
        whole[name] = rng.integers(1, 100, 40)
    delays = ["latency", "backlog", "waited", "fired", "held_up"]
    for slot, name in enumerate(delays):
        whole[name][slots != slot] = -NEVER if name == "fired" else 0
    clocks = Clocks.none().resized(40)
    clocks.put(slots, whole)
    assert clocks.resized(100).of(slots).tolist() == whole.tolist()
    assert clocks.last_delay[0] == len(delays)
    clocks.put(slots, whole[::-1].copy())
    assert clocks.of(slots).tolist() == whole[::-1].tolist()
