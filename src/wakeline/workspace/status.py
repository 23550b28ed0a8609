"""What a workspace tells of its items. These models are the API's, with their docstrings."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from wakeline.core.alarms import Alarm
from wakeline.core.errors import WakelineError
from wakeline.core.folders import Kind
from wakeline.core.units import to_datetime

if TYPE_CHECKING:
    from wakeline.feeds.health import FeedHealth

ItemState = Literal[
    "starting", "running", "restarting", "scheduled", "ready", "ended", "stopped", "invalid"
]


class Report(BaseModel):
    model_config = ConfigDict(
        use_attribute_docstrings=True, json_schema_serialization_defaults_required=True
    )


class Problem(Report):
    """What is wrong, where, and what may help."""

    message: str
    hint: str = ""
    key: list[str | int] = []
    """The path to the setting, such as `["steps", "visits", "with"]`."""
    place: str = ""
    """The file and line."""

    @classmethod
    def of(cls, error: WakelineError) -> Self:
        return cls(message=error.message, hint=error.hint, key=list(error.key), place=error.place)

    def __str__(self) -> str:
        error = WakelineError(self.message, *self.key, hint=self.hint)
        error.place = self.place
        return str(error)


class AlarmStatus(Report):
    trouble: str
    item: str
    cause: str
    since: datetime

    @classmethod
    def of_all(cls, alarms: Iterable[Alarm]) -> list[Self]:
        return [
            cls(trouble=a.trouble, item=a.item, cause=a.cause, since=to_datetime(a.since))
            for a in list(alarms)
        ]


class FeedStatus(Report):
    """`accepted` is since the server started, and `rejected` in the life of the feed's log."""

    connection: str
    """`connected`, `connecting`, `down`, `log_full`, `disk_full`, `ended` or `stopped`."""
    cause: str | None = None
    last_row: datetime | None = None
    accepted: int = 0
    rejected: int = 0
    rate: float = 0
    """Rows a second, lately."""
    kept_rows: int = 0
    kept_bytes: int = 0

    @classmethod
    def of(cls, health: "FeedHealth") -> Self:
        return cls(
            connection=health.state,
            cause=health.cause or None,
            last_row=to_datetime(health.last_row) if health.last_row else None,
            accepted=health.accepted,
            rejected=health.rejected,
            rate=health.rate,
            kept_rows=health.kept_rows,
            kept_bytes=health.kept_bytes,
        )


class StepStatus(Report):
    """Of an input or a step. The counts are since the analytic's process started."""

    rows: int = 0
    """How many rows it has passed on."""
    rate: float = 0
    """Rows a second, lately."""
    lag_s: float | None = None
    """How long after their receipt its latest rows left it."""


class OutputStatus(Report):
    rows: int = 0
    """How many rows it was given since the analytic's process started."""
    rate: float = 0
    queued: int = 0
    refused: int = 0
    cause: str | None = None
    """Why rows are not being delivered."""

    @classmethod
    def of(cls, health: Mapping[str, Any], rows: int, rate: float = 0) -> Self:
        queued, refused, cause = (health[n] for n in ("queued", "undelivered", "last_error"))
        return cls(rows=rows, rate=rate, queued=queued, refused=refused, cause=cause)


class ShardStatus(Report):
    """One worker's part of the tracks. Its counts are since tracks last moved."""

    worker: str
    tracks: int
    """In the step that has most."""
    rows: int
    """A row counts once for each step that follows its track."""
    busy_s: float
    memory_bytes: int
    """Of the worker's whole process."""


class CountsStatus(Report):
    read: int = 0
    rejected: int = 0
    without_position: int = 0
    late: int = 0
    too_late: int = 0
    """Of the late rows, those that were too late to correct the record."""
    written: int = 0

    @classmethod
    def of(cls, counts: object) -> Self:
        return cls.model_validate(counts, from_attributes=True)


class ItemStatus(Report):
    kind: Kind
    name: str
    state: ItemState
    """`ready` is a source, or a batch analytic that waits to be started."""
    type: str | None = None
    """A feed's or source's type. Of an analytic, `live` or `batch`."""
    summary: str | None = None
    problem: Problem | None = None
    """Why the file is not what runs, or why the process last ended."""
    is_outdated: bool = False
    """Whether an earlier version of the file is what runs."""
    warnings: list[str] = []
    alarms: list[AlarmStatus] = []
    uses: list[str] = []
    """The workspace's feeds and sources that an analytic names."""
    used_by: list[str] = []
    """The analytics that name a feed or source."""
    feeds: dict[str, FeedStatus] = {}
    """A feed itself, or an analytic's feeds."""

    pid: int | None = None
    """Of the process that it runs in, which other analytics may share."""
    worker: str | None = None
    """Is another each time that it starts. Its counts and a tap's cursor then begin anew."""
    restarts: int = 0
    lag_s: float | None = None
    """How far a live analytic is behind its feeds."""
    counts: CountsStatus | None = None
    steps: dict[str, StepStatus] = {}
    outputs: dict[str, OutputStatus] = {}
    shards: list[ShardStatus] = []
    """Of a live analytic with a `cluster`. There are none while its rows wait for workers."""
    expired_on_arrival: dict[str, int] = {}
    """By layer that it writes, the rows that were already older than `retain` when they came."""
    next_run: datetime | None = None
