"""Local days, and the steps of time that `every` names."""

from abc import ABC
from dataclasses import dataclass
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
from pydantic import field_validator

from wakeline.core.kernel import Ints, ints
from wakeline.core.reading import TimeZone
from wakeline.core.tool import BatchTool
from wakeline.core.units import DAY, SECOND, PositiveDuration
from wakeline.tools.parts.results import ComputingTool

# Days are numbered from 1 January 1970.
_A_MONDAY = 4
_DAYS_PYTHON_KNOWS = (-719_000, 2_932_000)


def midnights(days: Ints, zone: str) -> Ints:
    """The first instant of each local day."""
    each, back = np.unique(days, return_inverse=True)
    start = datetime(1970, 1, 1, tzinfo=ZoneInfo(zone))
    offsets = [
        ((start + timedelta(day)).utcoffset() or timedelta()) // timedelta(microseconds=1)
        for day in np.clip(each, *_DAYS_PYTHON_KNOWS).tolist()
    ]
    return (each * DAY - np.array(offsets, np.int64))[back]


def local_days(times: Ints, zone: str) -> tuple[Ints, Ints]:
    """Days in order, and for each time the position of its own among them."""
    in_utc = ints(pl.Series(times // DAY).unique())
    days = np.unique(np.concatenate([in_utc - 1, in_utc, in_utc + 1]))
    return days, np.searchsorted(midnights(days, zone), times, side="right") - 1


@dataclass(frozen=True)
class TimeSteps:
    every: int
    zone: str

    def starts(self, times: Ints) -> Ints:
        """The start of the step that each time is in."""
        days, day = local_days(times, self.zone)
        if self.every >= DAY:
            return midnights(days - (days - _A_MONDAY) % (self.every // DAY), self.zone)[day]
        return times - (times - midnights(days, self.zone)[day]) % self.every

    def ends(self, starts: Ints) -> Ints:
        days, day = local_days(starts, self.zone)
        latest = midnights(days + max(self.every // DAY, 1), self.zone)[day]
        return latest if self.every >= DAY else np.minimum(starts + self.every, latest)


class SteppingTool(ComputingTool, BatchTool, ABC):
    every: PositiveDuration | None = None
    """Treats each step of time on its own. Steps are counted from each midnight. Whole days are
    calendar days, and `7 d` starts on Monday."""
    time_zone: TimeZone = "UTC"
    """Whose midnight `every` counts from, such as `Europe/Berlin`."""

    @field_validator("every")
    @classmethod
    def _fits_days(cls, every: int | None) -> int | None:
        if every and every < SECOND:
            raise ValueError("Steps this short would be billions of bins. Use 1 s or more.")
        if every and every > DAY and every % DAY:
            raise ValueError("A step of over 24 h must be a whole number of days.")
        return every

    @property
    def steps(self) -> TimeSteps | None:
        return TimeSteps(self.every, self.time_zone) if self.every else None
