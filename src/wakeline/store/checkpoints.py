"""What a live analytic needs to resume, but for its output queues, which share the database."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import polars as pl
from filelock import FileLock, Timeout

from wakeline.core.errors import RunError
from wakeline.core.folders import STATE, root_of
from wakeline.store import held_rows, key_set
from wakeline.store.database import Database, from_blob, to_blob, to_blobs
from wakeline.store.notes import KeepsNotes

FORMAT_VERSION = 2
STATE_FILE = "state.sqlite"

_TABLES = (
    "TABLE IF NOT EXISTS identity (value TEXT NOT NULL)",
    "TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, json TEXT NOT NULL)",
    # Under each name, tables in which later rows replace earlier ones.
    "TABLE IF NOT EXISTS state"
    " (number INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL, arrow BLOB NOT NULL)",
    "INDEX IF NOT EXISTS state_by_name ON state (name, number)",
    *held_rows.TABLES,
    *key_set.TABLES,
)


def state_folder(file: Path, root: str | Path | None) -> Path:
    """Of the analytic in a file. Analytics that share a root each have a folder of their own."""
    if root is None and file.parent.resolve().name == "analytics":
        root = root_of(file.parent) / STATE / "analytics"
    return Path(root or file.parent / STATE) / file.stem


@contextmanager
def shared_database(folder: Path) -> Iterator[Database]:
    """The state, without the lock that a running analytic holds. Where there is none, a blank."""
    path = folder / STATE_FILE
    with closing(Database(path if path.exists() else None, FORMAT_VERSION)) as database:
        yield database


class Checkpoints(KeepsNotes):
    def __init__(self, folder: Path | None) -> None:
        """Only one process at a time may open a folder. With none, nothing is kept."""
        with ExitStack() as held:
            self.database = Database(folder / STATE_FILE if folder else None, FORMAT_VERSION)
            held.callback(self.database.close)
            if folder:
                held.enter_context(_only_process(folder))
            with self.database.transaction():
                for table in _TABLES:
                    self.database.run(f"CREATE {table}")
                if not self.database.run("SELECT 1 FROM identity"):
                    self.database.run("INSERT INTO identity VALUES (?)", secrets.token_hex(8))
            # Tells this state from every other, for as long as its folder lasts.
            self.identity: str = self.database.run("SELECT value FROM identity")[0][0]
            self._held = held.pop_all()

    def close(self) -> None:
        self._held.close()

    def start_afresh(self) -> None:
        """Forget cursors and state. Rows that are queued for outputs will still be delivered."""
        with self.database.transaction():
            for table in ("notes", "state", "held", "keys"):
                self.database.run(f"DELETE FROM {table}")

    def state_names(self) -> list[str]:
        return [name for (name,) in self.database.run("SELECT DISTINCT name FROM state")]

    def state(self, name: str) -> Iterator[pl.DataFrame]:
        return saved_tables(self.database, name)

    def whole_state(self, name: str) -> pl.DataFrame | None:
        tables = list(self.state(name))
        return pl.concat(reversed(tables)) if tables else None

    def add_state(self, name: str, table: pl.DataFrame) -> None:
        for _, blob in to_blobs(table):
            self.database.run("INSERT INTO state (name, arrow) VALUES (?, ?)", name, blob)

    def last_state_number(self) -> int:
        return int(self.database.run("SELECT coalesce(max(number), 0) FROM state")[0][0])

    def drop_state(self, name: str) -> None:
        self.database.run("DELETE FROM state WHERE name = ?", name)

    def drop_oldest(self, name: str, until: int, most: int) -> None:
        oldest = "SELECT number FROM state WHERE name = ? AND number <= ? ORDER BY number LIMIT ?"
        self.database.run(f"DELETE FROM state WHERE number IN ({oldest})", name, until, most)

    def move_times(self, step: int, moved: Callable[[pl.DataFrame], pl.DataFrame]) -> None:
        """Inside a transaction. `moved` gives a table of state or of held rows with the step."""
        run = self.database.run
        run("UPDATE keys SET seen = seen + ?", step)
        run("UPDATE held SET first = first + ?1, last = last + ?1", step)
        for table in ("state", "held"):
            for (number,) in run(f"SELECT number FROM {table}"):
                ((blob,),) = run(f"SELECT arrow FROM {table} WHERE number = ?", number)
                blob = to_blob(moved(from_blob(blob)))
                run(f"UPDATE {table} SET arrow = ? WHERE number = ?", blob, number)


def saved_tables(database: Database, name: str) -> Iterator[pl.DataFrame]:
    """The tables of state under a name, newest first."""
    query = "SELECT number FROM state WHERE name = ? ORDER BY number DESC"
    for (number,) in database.run(query, name):
        ((blob,),) = database.run("SELECT arrow FROM state WHERE number = ?", number)
        yield from_blob(blob)


def _only_process(folder: Path) -> ExitStack:
    held = ExitStack()
    try:
        held.enter_context(FileLock(folder / "lock", timeout=0, thread_local=False))
    except Timeout:
        raise RunError(
            f"Another process is using the state in '{folder}'.",
            hint="Stop it, or give this one a folder of its own with --state.",
        ) from None
    return held
