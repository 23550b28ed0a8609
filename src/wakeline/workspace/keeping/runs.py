"""The runs of a workspace's batch analytics, and how far each schedule has got."""

from datetime import datetime
from pathlib import Path
from typing import Literal

from wakeline.store.database import Database
from wakeline.workspace.status import CountsStatus, Problem, Report

FORMAT_VERSION = 1
RUNS_FILE = "runs.sqlite"
# For each analytic. Skips have room of their own, so that they push out no run that happened.
MOST_RUNS = 1_000
# Why a run failed through no fault of its own.
CUT_OFF = "The server ended during this run."
STOPPED = "It was stopped."

_TABLES = (
    "TABLE IF NOT EXISTS runs (id INTEGER PRIMARY KEY AUTOINCREMENT,"
    " analytic TEXT NOT NULL, state TEXT NOT NULL, json TEXT NOT NULL)",
    "INDEX IF NOT EXISTS runs_by_analytic ON runs (analytic, id, state)",
    # Every run that was due by `reached` has been started or skipped.
    "TABLE IF NOT EXISTS schedules (analytic TEXT PRIMARY KEY, json TEXT, reached INTEGER)",
)
_TRIM = """
    DELETE FROM runs WHERE id IN (
        SELECT id FROM runs WHERE analytic = ? AND (state = 'skipped') = ?
        ORDER BY id DESC LIMIT -1 OFFSET ?)"""


class Run(Report):
    id: int
    analytic: str
    scheduled: datetime
    """When it was due or asked for. This is its `run_time`."""
    started: datetime | None = None
    ended: datetime | None = None
    """Unknown for a run that a crash of the server cut off."""
    state: Literal["running", "succeeded", "failed", "skipped"]
    cause: str | None = None
    """Why it ran, if not simply by its schedule, or why it was skipped."""
    is_rerun: bool = False
    """Whether the user chose its time."""
    problem: Problem | None = None
    """Why it failed."""
    counts: CountsStatus | None = None


Runs = list[Run]


class RunHistory:
    """Safe to share between threads."""

    def __init__(self, path: Path) -> None:
        self._database = Database(path, FORMAT_VERSION)
        self.transaction = self._database.transaction
        with self.transaction():
            for table in _TABLES:
                self._database.run(f"CREATE {table}")

    def close(self) -> None:
        self._database.close()

    def list(self, analytic: str, limit: int) -> Runs:
        """Newest first."""
        return self._select("analytic = ?", analytic, limit=limit)

    def successes(self, analytic: str, limit: int) -> Runs:
        return self._select("analytic = ? AND state = 'succeeded'", analytic, limit=limit)

    def last_finished(self, analytic: str) -> Run | None:
        """The newest that succeeded or failed by itself."""
        where = (
            "analytic = ? AND (state = 'succeeded' OR state = 'failed'"
            " AND json_extract(json, '$.problem.message') NOT IN (?, ?))"
        )
        return next(iter(self._select(where, analytic, CUT_OFF, STOPPED, limit=1)), None)

    def unfinished(self) -> Runs:
        return self._select("state = ?", "running", limit=-1)

    def add(self, run: Run) -> Run:
        """The run with its id."""
        statement = "INSERT INTO runs (analytic, state, json) VALUES (?, ?, ?) RETURNING id"
        ((number,),) = self._database.run(statement, run.analytic, run.state, run.model_dump_json())
        self._database.run(_TRIM, run.analytic, run.state == "skipped", MOST_RUNS)
        return run.model_copy(update={"id": number})

    def update(self, run: Run) -> None:
        statement = "UPDATE runs SET state = ?, json = ? WHERE id = ?"
        self._database.run(statement, run.state, run.model_dump_json(), run.id)

    def reached(self, analytic: str, schedule: str) -> int | None:
        """None unless this is the schedule that the analytic was last on."""
        query = "SELECT reached FROM schedules WHERE analytic = ? AND json = ?"
        return next((time for (time,) in self._database.run(query, analytic, schedule)), None)

    def set_reached(self, analytic: str, schedule: str, time: int) -> None:
        self._database.run("REPLACE INTO schedules VALUES (?, ?, ?)", analytic, schedule, time)

    def step_back(self, analytic: str, before: int) -> None:
        statement = "UPDATE schedules SET reached = min(reached, ?) WHERE analytic = ?"
        self._database.run(statement, before - 1, analytic)

    def drop_schedule(self, analytic: str) -> None:
        self._database.run("DELETE FROM schedules WHERE analytic = ?", analytic)

    def forget(self, analytic: str) -> None:
        with self.transaction():
            self._database.run("DELETE FROM runs WHERE analytic = ?", analytic)
            self.drop_schedule(analytic)

    def _select(self, where: str, *values: str, limit: int) -> Runs:
        query = f"SELECT id, json FROM runs WHERE {where} ORDER BY id DESC LIMIT ?"
        found = self._database.run(query, *values, limit)
        return [Run.model_validate_json(text).model_copy(update={"id": n}) for n, text in found]
