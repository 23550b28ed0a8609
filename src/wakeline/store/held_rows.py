"""The rows that a step holds back, in runs that are sorted by when they are due."""

from typing import NamedTuple

import polars as pl

from wakeline.store.database import Database, from_blob, to_blobs
from wakeline.store.notes import KeepsNotes

TABLES = (
    "TABLE IF NOT EXISTS held (number INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL,"
    " first INTEGER NOT NULL, last INTEGER NOT NULL, count INTEGER NOT NULL,"
    " lag INTEGER NOT NULL, arrow BLOB NOT NULL)",
    "INDEX IF NOT EXISTS held_by_time ON held (name, first, last, count, lag)",
)


class Run(NamedTuple):
    number: int
    first: int
    last: int


class HeldRows(KeepsNotes):
    def __init__(self, database: Database, name: str) -> None:
        self.database, self.name = database, name

    @property
    def is_empty(self) -> bool:
        return not self.database.run("SELECT 1 FROM held WHERE name = ? LIMIT 1", self.name)

    def begun(self, now: int) -> list[Run]:
        """The runs that have a row due by `now`, oldest first."""
        query = "SELECT number, first, last FROM held WHERE name = ? AND first <= ?"
        return sorted(map(Run._make, self.database.run(query, self.name, now)))

    def next_start(self, after: int) -> int | None:
        query = "SELECT min(first) FROM held WHERE name = ? AND first > ?"
        start: int | None = self.database.run(query, self.name, after)[0][0]
        return start

    def time_of_row(self, number: int, after: int, until: int) -> int | None:
        """About when so many rows are due, of the runs that start between two times."""
        query = """
            SELECT first FROM (
                SELECT first, sum(count) OVER (ORDER BY first) AS total
                FROM held WHERE name = ? AND first > ? AND first < ?
            ) WHERE total >= ? LIMIT 1"""
        found = self.database.run(query, self.name, after, until, number)
        return found[0][0] if found else None

    def rows(self, number: int) -> pl.DataFrame:
        query = "SELECT arrow FROM held WHERE number = ?"
        return from_blob(self.database.run(query, number)[0][0])

    def add(self, rows: pl.DataFrame, due: str, lag: int) -> None:
        """`lag` is how long the step holds rows."""
        statement = "INSERT INTO held VALUES (NULL, ?, ?, ?, ?, ?, ?)"
        for part, blob in to_blobs(rows):
            first, last = part[due][0], part[due][-1]
            self.database.run(statement, self.name, first, last, len(part), lag, blob)

    def last_held_longer(self, lag: int) -> int | None:
        query = "SELECT max(last) FROM held WHERE name = ? AND lag > ?"
        last: int | None = self.database.run(query, self.name, lag)[0][0]
        return last

    @property
    def is_paused(self) -> bool:
        """Whether the clock has gone on without their step, so that none of the rows has left."""
        return bool(self.note(_pause_note(self.name)))

    def pause(self, due: str, now: int) -> None:
        """Remove the rows that were due by `now`, as the clock will not tell them apart."""
        for run in () if self.is_paused else self.begun(now):
            ((lag,),) = self.database.run("SELECT lag FROM held WHERE number = ?", run.number)
            self.add(self.rows(run.number).filter(pl.col(due) > now), due, lag)
            self.remove(run.number)
        self.set_note(_pause_note(self.name), True)

    def unpause(self) -> None:
        self.database.run("DELETE FROM notes WHERE name = ?", _pause_note(self.name))

    def rename(self, name: str) -> None:
        if name != self.name:
            self.database.run("UPDATE held SET name = ? WHERE name = ?", name, self.name)
            statement = "UPDATE OR REPLACE notes SET name = ? WHERE name = ?"
            self.database.run(statement, _pause_note(name), _pause_note(self.name))

    def clear(self) -> None:
        self.database.run("DELETE FROM held WHERE name = ?", self.name)
        self.unpause()

    def remove(self, number: int) -> None:
        self.database.run("DELETE FROM held WHERE number = ?", number)


def holders(database: Database) -> list[str]:
    return [name for (name,) in database.run("SELECT DISTINCT name FROM held")]


def _pause_note(name: str) -> str:
    return f"pause of {name}"
