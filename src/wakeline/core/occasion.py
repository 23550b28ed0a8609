"""The times that belong to one run of an analytic."""

from dataclasses import dataclass
from typing import NamedTuple


class Span(NamedTuple):
    """From `start` until just before `end`."""

    start: int
    end: int


@dataclass(frozen=True)
class Occasion:
    """When a run was scheduled, or else started, and the same of the last that succeeded."""

    run_time: int
    previous_run_time: int | None = None
