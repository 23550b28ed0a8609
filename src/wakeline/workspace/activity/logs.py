"""Three bounded logs of Arrow tables, in an analytic's own database."""

import json
from typing import Any

import polars as pl

from wakeline.core.frames import only
from wakeline.store.database import Database, from_blob, to_blobs

FORMAT_VERSION = 1
MOST_EVENTS = 2_000
MOST_VISIT_EVENTS = 100_000

# Reading a table costs about as much as reading a few thousand rows, so small ones are joined.
_SMALL_ROWS = 2_000
_MOST_SMALL_TABLES = 32

_TEXT, _INSTANT, _FLOAT = pl.String(), pl.Int64(), pl.Float64()
_EVENT = {"step": _TEXT, "track": _TEXT, "event": _TEXT, "cause": _TEXT, "time": _INSTANT}
_VISIT = {"fence_id": _TEXT, "fence": _TEXT, "start": _INSTANT, "duration_s": _FLOAT}
VISIT_EVENTS = _EVENT | _VISIT
EVENTS = VISIT_EVENTS | {"kind": _TEXT, "raised": _INSTANT, "x": _FLOAT, "y": _FLOAT}
# A later row replaces an earlier one of its step and track. With no start, none is open.
INCIDENTS = {"step": _TEXT, "track": _TEXT, "start": _INSTANT}

_TABLES = {
    "activity_notes": "(name TEXT PRIMARY KEY, json TEXT NOT NULL)",
    # A log's rows are numbered from 1, and `last` is the number of a table's last row.
    "activity": """(
        name TEXT NOT NULL, last INTEGER NOT NULL, height INTEGER NOT NULL, arrow BLOB NOT NULL,
        PRIMARY KEY (name, last)
    )""",
}


class Logs:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.events = Log(database, "events", EVENTS)
        self.visits = Log(database, "visits", VISIT_EVENTS)
        self.incidents = Log(database, "incidents", INCIDENTS)

    @property
    def exist(self) -> bool:
        query = "SELECT 1 FROM sqlite_master WHERE name = 'activity_notes'"
        return bool(self.database.run(query)) and self.note("version") == FORMAT_VERSION

    def create(self) -> None:
        """Those of another version are only a view of the past, so they make way."""
        for name, columns in _TABLES.items():
            self.database.run(f"DROP TABLE IF EXISTS {name}")
            self.database.run(f"CREATE TABLE {name} {columns}")
        self.set_note("version", FORMAT_VERSION)

    def note(self, name: str) -> Any:
        found = self.database.run("SELECT json FROM activity_notes WHERE name = ?", name)
        return json.loads(found[0][0]) if found else None

    def set_note(self, name: str, value: object) -> None:
        self.database.run("REPLACE INTO activity_notes VALUES (?, ?)", name, json.dumps(value))

    def follow_steps(self, names: dict[str, str]) -> None:
        """Given each step's name by its id. The rows of a renamed step take its new name."""
        before = self.note("steps") or {}
        if renames := {old: names[id] for id, old in before.items() if names.get(id, old) != old}:
            for each in (self.events, self.visits, self.incidents):
                each.rename_steps(renames)
        self.set_note("steps", names)

    def open_incidents(self) -> pl.DataFrame:
        latest = self.incidents.read().unique(["step", "track"], keep="last", maintain_order=True)
        return latest.drop_nulls("start")


class Log:
    def __init__(self, database: Database, name: str, kinds: dict[str, pl.DataType]) -> None:
        self._run, self._name, self._kinds = database.run, name, kinds

    @property
    def last(self) -> int:
        query = "SELECT ifnull(max(last), 0) FROM activity WHERE name = ?"
        return int(self._run(query, self._name)[0][0])

    @property
    def tables(self) -> int:
        return int(self._run("SELECT count(*) FROM activity WHERE name = ?", self._name)[0][0])

    def read(self, after: int = 0) -> pl.DataFrame:
        """The rows that follow a number, as far as they are kept."""
        query = "SELECT last, arrow FROM activity WHERE name = ? AND last > ? ORDER BY last"
        if not (found := self._run(query, self._name, after)):
            return pl.DataFrame(schema=self._kinds)
        return pl.concat(from_blob(blob) for _, blob in found).tail(found[-1][0] - after)

    def append(self, rows: pl.DataFrame) -> None:
        self._write(only(rows, self._kinds), self.last)

    def replace(self, rows: pl.DataFrame) -> None:
        self._run("DELETE FROM activity WHERE name = ?", self._name)
        self.append(rows)

    def rename_steps(self, renames: dict[str, str]) -> None:
        """The rows keep their numbers."""
        rows, last = self.read().with_columns(pl.col("step").replace(renames)), self.last
        self._run("DELETE FROM activity WHERE name = ?", self._name)
        self._write(rows, last - rows.height)

    def add_and_trim(self, rows: pl.DataFrame, most: int) -> None:
        """Keep about the last `most` rows, in few tables."""
        self.append(rows.tail(most))
        name, last = self._name, self.last
        self._run("DELETE FROM activity WHERE name = ? AND last <= ?", name, last - most)
        sizes = self._run("SELECT last, height FROM activity WHERE name = ?", name)
        settled = max((number for number, height in sizes if height >= _SMALL_ROWS), default=0)
        if sum(number > settled for number, _ in sizes) > _MOST_SMALL_TABLES:
            joined = self.read(settled).rechunk()
            self._run("DELETE FROM activity WHERE name = ? AND last > ?", name, settled)
            self._write(joined, last - joined.height)

    def _write(self, rows: pl.DataFrame, last: int) -> None:
        insert = "INSERT INTO activity VALUES (?, ?, ?, ?)"
        for part, blob in to_blobs(rows) if rows.height else ():
            last += part.height
            self._run(insert, self._name, last, part.height, blob)
