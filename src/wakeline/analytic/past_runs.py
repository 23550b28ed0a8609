"""The times of an analytic's successful runs. They are kept with its state."""

from contextlib import closing
from pathlib import Path

from wakeline.core.occasion import Occasion
from wakeline.store.checkpoints import FORMAT_VERSION, STATE_FILE
from wakeline.store.database import Database

_TABLE = "CREATE TABLE IF NOT EXISTS successes (run_time INTEGER PRIMARY KEY)"
_AROUND = """
    SELECT max(run_time) FILTER (WHERE run_time < ?1), count(*) FILTER (WHERE run_time >= ?1)
    FROM successes"""
_TRIM = """
    DELETE FROM successes
    WHERE run_time <= (SELECT run_time FROM successes ORDER BY run_time DESC LIMIT 1 OFFSET ?)"""
# A rerun is told the run before it, as long as that is among these.
_MOST_KEPT = 10_000


def occasion_at(run_time: int, folder: Path, *, is_rerun: bool) -> Occasion:
    """It waits for no run, and makes no folder."""
    path = folder / STATE_FILE
    with closing(Database(path if path.exists() else None, FORMAT_VERSION)) as database:
        has_any = database.run("SELECT 1 FROM sqlite_master WHERE name = 'successes'")
        ((previous, later),) = database.run(_AROUND, run_time) if has_any else [(None, 0)]
    return Occasion(run_time, previous, is_rerun or later > 0)


def record_success(database: Database, occasion: Occasion) -> None:
    """Inside a transaction. A rerun changes nothing for the runs to come."""
    if occasion.is_rerun:
        return
    database.run(_TABLE)
    # A run that knew of none before it was the first, or was started afresh.
    database.run(_TRIM, 0 if occasion.previous_run_time is None else _MOST_KEPT)
    database.run("REPLACE INTO successes VALUES (?)", occasion.run_time)
