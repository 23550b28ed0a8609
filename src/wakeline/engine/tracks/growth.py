"""Notices that a step's tracks pile up, because their ids do not return."""

import numpy as np

from wakeline.core.kernel import Records
from wakeline.core.units import DAY, MINUTE, NEVER, SECOND
from wakeline.engine.tracks.clock import UNUSED, Timing, silences

# So many tracks, silent for so long, and whether only those count that came just once.
# A large fleet that is starting looks the same for a while, so the fewer, the longer they get.
_TOO_MANY = (500_000, 20 * SECOND, True)
_WITH_NO_WINDOW = ((100_000, 15 * MINUTE, True), (250_000, DAY, False))
_SAMPLED = 10_000


def growth_trouble(clocks: Records, now: int, timing: Timing) -> str | None:
    has_window = timing.window != NEVER
    limits = [_TOO_MANY, *(() if has_window else _WITH_NO_WINDOW)]
    if len(clocks) < min(most for most, _, _ in limits):
        return None
    every = max(len(clocks) // _SAMPLED, 1)
    sample = clocks[::every]
    sample = sample[sample["status"] != UNUSED]
    silent = silences(sample, now, timing)
    for most, wait, only_new in limits:
        gone = np.count_nonzero((silent > wait) & (sample["is_new"] | (not only_new)))
        if gone * every >= most and 2 * gone > len(sample):
            return (
                f"This step remembers over {most:,} track ids that have not returned, and each "
                f"takes memory. {'Shorten its' if has_window else 'Give it a'} `time_window`, or "
                "check that the feed's `track` is a field that stays the same."
            )
    return None
