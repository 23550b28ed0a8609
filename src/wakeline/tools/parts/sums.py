"""Sums with twice the digits of a float, each held as a high and a low part.

Once rounded they are the same in whatever order they were added up, and they leave enough digits
for a variance of values that are large and close together.
"""

import numpy as np

from wakeline.core.kernel import Floats, Ints, kernel


@kernel
def group_sums(high: Floats, low: Floats, members: Ints, sizes: Ints) -> tuple[Floats, Floats]:
    """The sum of each group. `members` lists the positions in one group after another."""
    highs, lows = np.zeros(len(sizes)), np.zeros(len(sizes))
    end = 0
    for group in range(len(sizes)):
        total, rest = 0.0, 0.0
        start, end = end, end + sizes[group]
        for at in members[start:end]:
            before, total = total, total + high[at]
            added = total - before
            rest += (before - (total - added)) + (high[at] - added) + low[at]
            before, total = total, total + rest
            rest -= total - before
        highs[group], lows[group] = total, rest
    return highs, lows


def product(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    """Dekker's exact product."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    high = a * b
    return high, a_high * b_high - high + a_high * b_low + a_low * b_high + a_low * b_low


def variance(count: Floats, total: tuple[Floats, Floats], squares: tuple[Floats, Floats]) -> Floats:
    """Of a sample, from the sum of its values and that of their squares."""
    first, first_low = product(count, squares[0])
    second, second_low = product(total[0], total[0])
    low = (first_low - second_low) + (count * squares[1] - 2 * total[0] * total[1])
    return np.asarray(np.maximum(first - second + low, 0) / (count * (count - 1)))


def _halves(value: Floats) -> tuple[Floats, Floats]:
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high
