"""Reads what a `Recorder` wrote, from another process and without holding it up."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from wakeline.core.units import SECOND
from wakeline.store.checkpoints import shared_database
from wakeline.workspace.activity import saved
from wakeline.workspace.activity.logs import Logs

_STAY = {"step": pl.String(), "fence_id": pl.String(), "start": pl.Int64()}


class Activity:
    def __init__(self, logs: Logs) -> None:
        self._logs = logs
        # Event numbers count only within one identity.
        self.identity: str = logs.database.run("SELECT value FROM identity")[0][0]
        # By step that raises events, the feeds that its tracks come from.
        self.feeds: dict[str, list[str]] = logs.note("feeds")

    def events(self, after: int, most: int) -> tuple[pl.DataFrame, int]:
        """The newest that follow a number, oldest first and numbered, and the last number."""
        last = self._logs.events.last
        # A number beyond the last is from before a restore.
        rows = self._logs.events.read(max(after if after <= last else 0, last - most))
        return rows.with_columns(number=pl.int_range(last - rows.height, last) + 1), last

    def open_incidents(self) -> pl.DataFrame:
        return self._logs.open_incidents()

    def histories(self, feed: str) -> list[str]:
        """The layers in which the analytic keeps every row of a feed."""
        return [layer for layer, feeds in self._logs.note("histories").items() if feed in feeds]

    def visits(self, feed: str, track: str, deadline: float) -> pl.DataFrame:
        """A track's visits. One that is not open has no `end` if its step does not emit that."""
        steps = [step for step in self._logs.note("geofences") if feed in self.feeds[step]]
        events = self._logs.visits.read().filter(pl.col("step").is_in(steps), track=track)
        ends = pl.col("event").is_in(["exit", "lost"])
        end = pl.col("start") + (pl.col("duration_s") * SECOND).round().cast(pl.Int64)
        visits = events.group_by(*_STAY).agg(pl.last("fence"), end=end.filter(ends).last())

        now = {
            step: saved.open_visits(self._logs.database, step, track, deadline) for step in steps
        }
        stays = [(step, *stay) for step, found in now.items() for stay in found or ()]
        inside = pl.DataFrame(stays, _STAY, orient="row").with_columns(is_open=True)
        unknown = pl.col("step").is_in([step for step, found in now.items() if found is None])
        return visits.join(inside, list(_STAY), "full", coalesce=True).with_columns(
            fence=pl.coalesce("fence", "fence_id"),
            is_open=pl.coalesce("is_open", unknown & pl.col("end").is_null()),
        )


@contextmanager
def activity_of(folder: Path) -> Iterator[Activity | None]:
    """As of one commit, in an analytic's state folder. None if it has never run live."""
    with shared_database(folder) as database:
        database.run("BEGIN")
        logs = Logs(database)
        yield Activity(logs) if logs.exist else None
