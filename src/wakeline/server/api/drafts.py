"""Trying an item out before it is saved."""

from datetime import datetime
from itertools import islice
from typing import Any

from fastapi import APIRouter
from pydantic import Field

from wakeline.analytic.defining.validation import validated
from wakeline.core.clock import wall_time
from wakeline.core.errors import WakelineError, under
from wakeline.core.folders import Kind
from wakeline.core.schedule import Schedule
from wakeline.core.units import to_datetime, to_instant
from wakeline.server.access import CurrentWorkspace
from wakeline.server.api.items import Content
from wakeline.server.api.models import Asking, Moment, Rows, Shape
from wakeline.server.api.samples import Reject, Sample
from wakeline.workspace.editing import checking, files, previewing, sampling
from wakeline.workspace.editing.proposal import Proposal
from wakeline.workspace.status import Problem, Report
from wakeline.workspace.workspace import Workspace

router = APIRouter(prefix="/api", tags=["drafts"])


class Unsaved(Content):
    kind: Kind
    name: str = "unsaved"
    """Under the name of a saved item, its masked credentials and its feeds' rows are used."""

    def proposed(self, workspace: Workspace) -> Proposal:
        return files.propose(workspace, self.kind, self.name, self.text, self.settings)


class Converted(Report):
    text: str
    settings: dict[str, Any]


class Validation(Report):
    problems: list[Problem]
    """With none, it can be saved."""
    warnings: list[Problem]
    shapes: dict[str, Shape]
    """By input and step, as far as they are known: also of those before a broken one."""
    is_live: bool


class Connection(Report):
    is_connected: bool
    problem: Problem | None = None


class Sampling(Unsaved):
    pasted: str | None = None
    """Data to read in place of what the item would connect to."""
    rows: int = Field(default=50, ge=1, le=1_000)
    """The most rows to show."""
    wait_s: float = Field(default=10, gt=0, le=60)
    """How long to wait for data."""
    fresh: bool = False
    """Whether to fetch data anew. By default what came in the last five minutes is read again."""


class Previewing(Unsaved):
    send: dict[str, list[Any]] = Field(default={})
    """By feed or source, rows to use. By default a feed's recent rows, or else its `sample`, and
    the first of a source's."""
    rows: int = Field(default=100, ge=1, le=1_000)
    """The most rows to show of each step."""


class Preview(Report):
    steps: dict[str, Rows]
    """By input and step."""
    outputs: dict[str, str]
    """By output, the input or step whose rows it would get."""
    rejects: list[Reject]
    warnings: list[str]


class Scheduling(Asking):
    schedule: dict[str, Any]
    analytic: str | None = None
    """The analytic whose past runs are held against the schedule."""
    after: Moment | None = None
    """By default now."""
    count: int = Field(default=5, ge=1, le=100)


class NextRuns(Report):
    runs: list[datetime]
    warnings: list[str]


@router.post("/drafts/convert")
def convert(workspace: CurrentWorkspace, unsaved: Unsaved) -> Converted:
    """YAML to settings, or settings into YAML that keeps its comments. They need not be valid."""
    file = files.written(workspace, unsaved.kind, unsaved.name, unsaved.text, unsaved.settings)
    return Converted(text=file.text, settings=file.data)


@router.post("/drafts/validate")
def validate(workspace: CurrentWorkspace, unsaved: Unsaved) -> Validation:
    """All that saving checks, and the fields after each input and step."""
    try:
        found = checking.check(workspace, unsaved.proposed(workspace), may_reuse=True)
    except WakelineError as error:
        found = checking.Findings(problems=[error])
    return Validation(
        problems=[Problem.of(each) for each in found.problems],
        warnings=[Problem.of(each) for each in found.warnings],
        shapes={name: Shape.of(schema) for name, schema in found.schemas.items()},
        is_live=found.is_live,
    )


@router.post("/drafts/connect")
def connect(workspace: CurrentWorkspace, unsaved: Sampling) -> Connection:
    """Whether a feed or source can be reached. Nothing is acknowledged."""
    try:
        sampling.connect(workspace, unsaved.proposed(workspace), unsaved.wait_s)
    except WakelineError as error:
        return Connection(is_connected=False, problem=Problem.of(error))
    return Connection(is_connected=True)


@router.post("/drafts/sample")
def sample(workspace: CurrentWorkspace, unsaved: Sampling) -> Sample:
    """Read a little of a feed or source, and derive what its settings leave out."""
    proposal = unsaved.proposed(workspace)
    found = sampling.sample(
        workspace, proposal, unsaved.pasted, unsaved.wait_s, fresh=unsaved.fresh
    )
    return Sample.of(found, unsaved.rows, proposal)


@router.post("/drafts/preview")
def preview(workspace: CurrentWorkspace, unsaved: Previewing) -> Preview:
    """Run an analytic on a few rows, with empty state. Nothing is sent or stored."""
    proposal = unsaved.proposed(workspace)
    found = previewing.preview(workspace, proposal, unsaved.send, unsaved.rows)
    return Preview(
        steps={name: Rows.holding(*each) for name, each in found.steps.items()},
        outputs=found.outputs,
        rejects=Reject.among(found.rejects, proposal),
        warnings=found.warnings,
    )


@router.post("/schedules/next")
def next_runs(workspace: CurrentWorkspace, asked: Scheduling) -> NextRuns:
    with under("schedule"):
        schedule = validated(Schedule, asked.schedule, workspace.root)
    times = schedule.after(to_instant(asked.after) if asked.after else wall_time())
    return NextRuns(
        runs=[to_datetime(each) for each in islice(times, asked.count)],
        warnings=workspace.schedule_warnings(asked.analytic or "", schedule),
    )
