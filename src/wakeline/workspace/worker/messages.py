"""What the server and a worker tell each other, through the pipe of the worker's process.

    server                worker
    Assignment     ->     checks the analytic
                   <-     Ready
    Go             ->     takes up the saved state
    News           ->                               when it changes, and every second
    Wake           ->                               with new rows
                   <-     ProgressReport            every second, or less often at rest
    Stop           ->
                   <-     Stopping, and then Ended

A batch run, and the check of a batch version, go from `Assignment` straight to `Ended`. Each
message goes with its worker's number. The process itself sends a `Pulse`, under the number 0.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import polars as pl

from wakeline.analytic.config.definition import Draft
from wakeline.core.alarms import Alarm
from wakeline.core.schema import Schema
from wakeline.feeds.health import News as News
from wakeline.store.feed_log import Mark, StartPosition
from wakeline.workspace.scheduler import Run
from wakeline.workspace.status import CountsStatus, OutputStatus, Problem, ShardStatus, StepStatus


@dataclass(frozen=True)
class Assignment:
    """With a `run`, one run of a batch analytic. Without, a check, and then a live run."""

    draft: Draft
    # By feed that the server hosts.
    logs: Mapping[str, Path]
    # Those that it will read from their first row on.
    unread: Set[str]
    state_epoch: str | None
    run: Run | None


@dataclass(frozen=True)
class Go:
    starts: Mapping[str, StartPosition]
    # Those of its outputs that an earlier worker raised.
    alarms: Sequence[Alarm]
    # For one that only changes its process: since when no row can have been missed.
    feeds_up_since: int | None = None


@dataclass(frozen=True)
class LoadAgain:
    """It is answered with `Confirmed`, once it holds for every later row."""

    sources: Sequence[str]
    # When it holds at the latest, however long they take to load.
    edited: int


@dataclass(frozen=True)
class TapRequest:
    step: str
    after: int | None


class Wake:
    pass


@dataclass(frozen=True)
class Stop:
    # The same version goes on in another process, and rows wait until it does.
    is_moving: bool


Order = Go | News | Wake | LoadAgain | TapRequest | Stop


class Ready:
    pass


class Confirmed:
    pass


class Stopping:
    """It takes no more rows."""


@dataclass(frozen=True)
class ProgressReport:
    """The first one shows that the analytic has taken up its saved state."""

    counts: CountsStatus
    steps: dict[str, StepStatus]
    outputs: dict[str, OutputStatus]
    alarms: Sequence[Alarm]
    # By feed, what is not asked for again.
    done: Mapping[str, Mark]
    # The analytic's clock, if that is the wall's. A pulse may have a later time.
    now: int | None
    shards: list[ShardStatus]


@dataclass(frozen=True)
class Warned:
    text: str


@dataclass(frozen=True)
class Restated:
    """These warnings take the place of a topic's earlier ones."""

    topic: str
    texts: tuple[str, ...]


@dataclass(frozen=True)
class Tapped:
    """A step's latest rows, and how many since the cursor asked for are not among them."""

    rows: pl.DataFrame
    schema: Schema
    cursor: int
    dropped: int


@dataclass(frozen=True)
class Ended:
    counts: CountsStatus | None = None
    problem: Problem | None = None
    # Whether the analytic itself is wrong, so that another try would end alike.
    is_invalid: bool = False
    # Whether all its threads have ended. One that has not might yet write to an output.
    has_let_go: bool = True
    # Whether it went with its process, through no known fault of its own.
    is_displaced: bool = False


class Vitals(NamedTuple):
    # How long the step in hand has taken.
    step_s: float = 0
    # How long its rows waited at the last step.
    waited_s: float = 0
    # The analytic's clock, if that is the wall's.
    now: int | None = None


@dataclass(frozen=True)
class Pulse:
    # By worker.
    vitals: Mapping[int, Vitals]
    # By the system's id of a thread, its worker.
    threads: Mapping[int, int]
    is_compiling: bool


Reply = Ready | Confirmed | Stopping | ProgressReport | Warned | Restated | Tapped | Ended
