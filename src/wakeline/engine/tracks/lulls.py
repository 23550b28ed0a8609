"""Stretches in which no row at all was logged, while the analytic was down.

The analytic cannot know when its feed was down as well. It can only have been in such a lull.
"""

from typing import NamedTuple

import numpy as np

from wakeline.core.kernel import Ints, inline

_MOST_LULLS = 64


class Lulls(NamedTuple):
    """In order, each that is longer than all after it."""

    starts: Ints
    ends: Ints
    # One number: how many there are.
    kept: Ints

    @classmethod
    def none(cls) -> "Lulls":
        return cls._make(np.zeros(size, np.int64) for size in (_MOST_LULLS, _MOST_LULLS, 1))


@inline
def end_lull(lulls: Lulls, stopped: int, now: int) -> None:
    """A row was logged at `now`."""
    kept = lulls.kept[0]
    start = max(lulls.ends[kept - 1], stopped) if kept else stopped
    while kept and lulls.ends[kept - 1] - lulls.starts[kept - 1] <= now - start:
        kept -= 1
    kept = min(kept, _MOST_LULLS - 1)
    lulls.starts[kept], lulls.ends[kept], lulls.kept[0] = start, now, kept + 1


@inline
def longest_lull(lulls: Lulls, since: int) -> int:
    longest = 0
    for at in range(lulls.kept[0]):
        longest = max(longest, lulls.ends[at] - max(lulls.starts[at], since))
    return longest
