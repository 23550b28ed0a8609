"""An analytic's state: what it needs to go on where it was. Its output queues share the file.

A step's state is kept under a name: the step's own, or that with a slash and a label. It takes one
of three forms: frames of a checkpoint, held rows, or keys. `engine/checkpoint.py` says what is
written when.
"""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import polars as pl
from filelock import FileLock, Timeout
from pydantic import JsonValue

from wakeline.core.errors import RunError
from wakeline.core.folders import STATE, root_of
from wakeline.core.units import NEVER
from wakeline.store import tables
from wakeline.store.database import Database, Notes, from_blob, to_blob, to_blobs
from wakeline.store.packed import PackedTable, frame_in

STATE_FILE = "state.sqlite"
# The name of a note. See `saved_clock`.
CLOCK = "clock"
# Another: by each feed of the analytic, what the workspace calls it.
SHARED_FEEDS = "shared feeds"
KEYS = pl.Schema({"key": pl.String(), "seen": pl.Int64()})
SPELLS = pl.Schema({**KEYS, "first": pl.Int64(), "latest": pl.Int64()})
# Besides one for each that is added. No single step pays for a whole day's keys.
_FORGOTTEN_A_STEP = 10_000
_FORGOTTEN_AFRESH = (
    *("notes", "state", "held", "keys", "windows"),
    *("journal_marks", "journal_logs", "journal_blocks", "journal_frames"),
    *("history", "history_rows", "carried_rows"),
    *("too_late", "too_late_origins"),
)


def state_folder(file: Path, root: str | Path | None) -> Path:
    """Of the analytic in a file. Analytics that share a root each have a folder of their own."""
    if root is None and file.parent.resolve().name == "analytics":
        root = root_of(file.parent) / STATE / "analytics"
    return Path(root or file.parent / STATE) / file.stem


@contextmanager
def shared_database(folder: Path) -> Iterator[Database]:
    """Visits the state, without the lock that a running analytic holds. With none, it is blank."""
    path = folder / STATE_FILE
    found = path if path.exists() else None
    with closing(Database(found, tables.STATE, is_visitor=bool(found))) as database:
        yield database


class StateStore(Notes):
    def __init__(self, folder: Path | None) -> None:
        """Only one process at a time may open a folder. With none, nothing is kept."""
        path = folder / STATE_FILE if folder else None
        with ExitStack() as held:
            # A file that another process is using must not be migrated, so the lock comes first.
            database = Database(path, tables.STATE, is_visitor=bool(path and path.exists()))
            held.callback(database.close)
            if folder:
                held.enter_context(_only_process(folder))
            super().__init__(database)
            with database.transaction():
                if not identity_of(database):
                    database.run("INSERT INTO identity VALUES (?)", secrets.token_hex(8))
            self.identity = identity_of(database)
            self._held = held.pop_all()

    def close(self) -> None:
        self._held.close()

    def start_afresh(self) -> None:
        """Forget cursors and state. Rows that are queued for outputs will still be delivered."""
        with self.database.transaction():
            for table in _FORGOTTEN_AFRESH:
                self.database.run(f"DELETE FROM {table}")

    def state_names(self) -> list[str]:
        return [name for (name,) in self.database.run("SELECT DISTINCT name FROM state")]

    def state(self, name: str) -> Iterator[pl.DataFrame]:
        return saved_tables(self.database, name)

    def whole_state(self, name: str) -> pl.DataFrame | None:
        parts = list(self.state(name))
        return pl.concat(reversed(parts)) if parts else None

    def add_state(self, name: str, table: pl.DataFrame | PackedTable) -> None:
        self.add_blobs(name, blobs_of(table))

    def add_blobs(self, name: str, blobs: Iterable[bytes]) -> None:
        for blob in blobs:
            self.database.run("INSERT INTO state (name, arrow) VALUES (?, ?)", name, blob)

    def rename_state(self, name: str, new: str) -> None:
        self.database.run("UPDATE state SET name = ? WHERE name = ?", new, name)

    def last_state_number(self) -> int:
        return int(self.database.run("SELECT coalesce(max(number), 0) FROM state")[0][0])

    def drop_state(self, name: str) -> None:
        self.database.run("DELETE FROM state WHERE name = ?", name)

    def drop_oldest(self, name: str, until: int, most: int) -> None:
        oldest = "SELECT number FROM state WHERE name = ? AND number <= ? ORDER BY number LIMIT ?"
        self.database.run(f"DELETE FROM state WHERE number IN ({oldest})", name, until, most)

    def shift_clock(self, step: int) -> None:
        """Inside a transaction. Adds a step to every saved time of the analytic's clock."""
        if not (step and (clock := saved_clock(self))):
            return
        spans = [[feed, start + step, end + step] for feed, start, end in clock.get("outages", ())]
        self.set_note(CLOCK, {**clock, "now": clock["now"] + step, "outages": spans})
        run, times = self.database.run, tables.CLOCK_TIMES
        for table, columns in times.columns.items():
            run(f"UPDATE {table} SET " + ", ".join(f"{c} = {c} + ?1" for c in columns), step)
        for table in times.frames_in:
            for (number,) in run(f"SELECT number FROM {table}"):
                ((blob,),) = run(f"SELECT arrow FROM {table} WHERE number = ?", number)
                blob = to_blob(clock_shifted(frame_in(blob), step))
                run(f"UPDATE {table} SET arrow = ? WHERE number = ?", blob, number)


def clock_shifted(
    frame: pl.DataFrame, step: int, names: frozenset[str] = tables.CLOCK_TIMES.frame_columns
) -> pl.DataFrame:
    columns, times = [], tables.CLOCK_TIMES
    for column in frame:
        if column.name in names:
            is_time = (column.abs() < NEVER).cast(pl.Int64)
            columns.append(column + is_time * step)
        elif column.dtype == pl.Struct and column.struct.fields:
            inner = times.struct_fields.get(column.name, times.frame_columns)
            shifted = clock_shifted(column.struct.unnest(), step, inner).to_struct(column.name)
            columns.append(pl.select(pl.when(column.is_not_null()).then(shifted)).to_series())
    return frame.with_columns(columns)


def identity_of(database: Database) -> str:
    """Tells a state from every other, for as long as its folder lasts. Empty for a blank one."""
    return next((value for (value,) in database.run("SELECT value FROM identity")), "")


def saved_clock(state: Notes) -> dict[str, Any]:
    """`now` and the outages at the last commit; empty before the first."""
    note = state.note(CLOCK)
    return note if isinstance(note, dict) else {}


def cursor_note(feed: str) -> str:
    """The name of the note that says how far a feed has been read."""
    return f"cursor of {feed}"


def saved_cursors(state: Notes) -> dict[str, JsonValue]:
    """By feed."""
    return state.notes_under(cursor_note(""))


def blobs_of(table: pl.DataFrame | PackedTable) -> list[bytes]:
    return table.blobs() if isinstance(table, PackedTable) else [b for _, b in to_blobs(table)]


def saved_tables(database: Database, name: str) -> Iterator[pl.DataFrame]:
    """The tables of state under a name, newest first."""
    query = "SELECT number FROM state WHERE name = ? ORDER BY number DESC"
    for (number,) in database.run(query, name):
        ((blob,),) = database.run("SELECT arrow FROM state WHERE number = ?", number)
        yield frame_in(blob)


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


class HeldRun(NamedTuple):
    number: int
    first: int
    last: int


class HeldRows(Notes):
    """The rows that a step holds back, in runs that are sorted by when they are due."""

    def __init__(self, database: Database, name: str) -> None:
        super().__init__(database)
        self.name = name

    @property
    def is_empty(self) -> bool:
        return not self.database.run("SELECT 1 FROM held WHERE name = ? LIMIT 1", self.name)

    def begun(self, now: int) -> list[HeldRun]:
        """The runs that have a row due by `now`, oldest first."""
        query = "SELECT number, first, last FROM held WHERE name = ? AND first <= ?"
        return sorted(map(HeldRun._make, self.database.run(query, self.name, now)))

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


class KeysInMemory:
    """The keys that a step of a batch run has seen, each with when it last came."""

    def __init__(self) -> None:
        self._keys = pl.DataFrame(schema=KEYS)

    def find(self, keys: pl.Series) -> pl.DataFrame:
        return self._keys.join(keys.to_frame("key"), on="key")

    def put(self, keys: pl.DataFrame, forget_before: int) -> None:
        old, new = (each.filter(pl.col("seen") >= forget_before) for each in (self._keys, keys))
        self._keys = pl.concat([old.join(new, on="key", how="anti"), new])


class KeysOnDisk:
    """The same, saved. Keys cross into SQLite and back as one JSON text, not one by one."""

    def __init__(self, database: Database, name: str) -> None:
        self._database, self._name = database, name

    def find(self, keys: pl.Series) -> pl.DataFrame:
        query = """
            SELECT json_group_array(json_array(asked.key, seen, first, latest))
            FROM json_each(?) AS asked CROSS JOIN keys ON name = ? AND keys.key = asked.value"""
        ((found,),) = self._database.run(query, _as_json(keys), self._name)
        lists = pl.Series([found]).str.json_decode(pl.List(pl.List(pl.Int64)))[0]
        places, *times = map(lists.list.get, range(len(SPELLS)))
        return pl.DataFrame([keys.gather(places), *times], SPELLS.names())

    def put(self, keys: pl.DataFrame, forget_before: int) -> None:
        """Inside the step's transaction. They have the columns of KEYS or of SPELLS."""
        values = ", ".join(f"json_extract(value, '$.{name}')" for name in keys.columns)
        self._database.run(
            f"REPLACE INTO keys (name, {', '.join(keys.columns)})"
            f" SELECT ?, {values} FROM json_each(?)",
            self._name,
            keys.sort("key").write_json(),
        )
        self._database.run(
            "DELETE FROM keys WHERE name = ?1 AND key IN"
            " (SELECT key FROM keys WHERE name = ?1 AND seen < ?2 LIMIT ?3)",
            self._name,
            forget_before,
            keys.height + _FORGOTTEN_A_STEP,
        )

    def rename(self, name: str) -> None:
        self._database.run("UPDATE OR REPLACE keys SET name = ? WHERE name = ?", name, self._name)

    def clear(self) -> None:
        self._database.run("DELETE FROM keys WHERE name = ?", self._name)


def key_owners(database: Database) -> list[str]:
    """It skips from name to name, where DISTINCT could read millions of keys."""
    names = [""]
    while name := database.run("SELECT min(name) FROM keys WHERE name > ?", names[-1])[0][0]:
        names.append(name)
    return names[1:]


def _as_json(keys: pl.Series) -> str:
    return orjson.dumps(keys.to_list()).decode()
