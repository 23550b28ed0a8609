"""How new a layer's rows may be, so that it is not public before they have waited out a delay.

A row that had waited long enough when it was stored stays old enough, whatever the clock does. So
the newest row is noted for each length of wait.
"""

from itertools import pairwise
from typing import NamedTuple, Self, cast

import polars as pl
from pydantic import BaseModel

from wakeline.core.clock import wall_time
from wakeline.core.columns import NOW, RECEIVED, TIME
from wakeline.core.units import NEVER

_MOST_WAITS = 8


class Newest(NamedTuple):
    waited: int
    at: int


class Freshness(BaseModel, frozen=True, defer_build=True):
    """By when rows were received, and by their own times. The shortest wait comes first."""

    received: tuple[Newest, ...] = ()
    time: tuple[Newest, ...] = ()

    @classmethod
    def of(cls, rows: pl.DataFrame) -> Self:
        if rows.is_empty():
            return cls()
        received = _newest(rows, RECEIVED) or (Newest(0, wall_time()),)
        return cls(received=received, time=_newest(rows, TIME))

    @classmethod
    def unknown(cls, latest: int | None) -> Self:
        """Of a layer from before this was noted, by its rows' own times."""
        newest = () if latest is None else (Newest(0, latest),)
        return cls(received=newest, time=newest)

    def joined(self, other: "Freshness") -> "Freshness":
        # A replay's clock may be ahead, and so may this machine's have been.
        now = wall_time()
        received = [Newest(waited, min(at, now)) for waited, at in self.received + other.received]
        return Freshness(received=_thinned(received), time=_thinned([*self.time, *other.time]))

    def old_enough_at(self, by_receipt: int, by_time: int) -> int:
        lags = ((self.received, by_receipt), (self.time, by_time))
        due = (at + lag for noted, lag in lags for waited, at in noted if waited < lag)
        return max(due, default=-NEVER)


def _newest(rows: pl.DataFrame, column: str) -> tuple[Newest, ...]:
    if column not in rows or not (stamps := rows[column]).count():
        return ()
    waited = cast(int, (rows[NOW] - stamps).min()) if NOW in rows else 0
    return (Newest(max(waited, 0), cast(int, stamps.max())),)


def _thinned(noted: list[Newest]) -> tuple[Newest, ...]:
    kept: list[Newest] = []
    for each in sorted(noted, key=lambda each: (each.waited, -each.at)):
        if not kept or each.at > kept[-1].at:
            kept.append(each)
    while len(kept) > _MOST_WAITS:
        gaps = [longer.waited - shorter.waited for shorter, longer in pairwise(kept)]
        at = gaps.index(min(gaps))
        kept[at : at + 2] = [Newest(kept[at].waited, kept[at + 1].at)]
    return tuple(kept)
