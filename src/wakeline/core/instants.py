"""The times that an expression can hold."""

from datetime import datetime

import polars as pl

from wakeline.core.columns import INSTANT
from wakeline.core.units import DAY, to_instant

# Beyond these, Polars panics and Python has no datetime.
_TOO_EARLY = to_instant(datetime.fromisoformat("0001-01-01")) - 1
_TOO_LATE = to_instant(datetime.fromisoformat("9999-12-31")) + DAY
WIDEST_SPAN = _TOO_LATE - _TOO_EARLY


def instant(microseconds: pl.Expr) -> pl.Expr:
    """A time, or null outside the years 1 to 9999."""
    ends = [_TOO_EARLY, _TOO_LATE]
    return microseconds.clip(*ends).replace(ends, None).cast(INSTANT)
