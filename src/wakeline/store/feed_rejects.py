"""A shared feed's rejected rows: those in its log, and those that have outlasted `retain`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from wakeline.core.columns import INSTANT
from wakeline.core.rejects import Dropped
from wakeline.store.database import from_blob, to_blobs
from wakeline.store.feed_log import REJECTED, FeedLog
from wakeline.store.mailbox import Mailbox

# Of those that have left the log.
MOST_BYTES = 128 * 2**20
_ENTRIES_AT_ONCE = 2_000
_BYTES_AT_ONCE = 8 * 2**20
_DROPPED = "dropped rejects"

# `through` is the last entry that a part has rows of. A part with only nulled values has no `rows`.
_TABLE = "rejects (number INTEGER PRIMARY KEY, through INTEGER, rows INTEGER, arrow BLOB)"


class FeedRejects:
    def __init__(self, log: FeedLog) -> None:
        self._log, self._run = log, log.database.run
        self._run(f"CREATE TABLE IF NOT EXISTS {_TABLE}")
        self._run("CREATE INDEX IF NOT EXISTS rejects_by_entry ON rejects (through)")
        self.identity, self.mailbox = log.identity, Mailbox(log.database)

    @property
    def dropped(self) -> Dropped:
        noted: Any = self._log.note(_DROPPED)
        return Dropped(*noted or ())

    def parts(self) -> Iterator[pl.DataFrame]:
        """Oldest first, with the columns of REJECTS, `id`, `time` and `entry`."""
        after = 0
        while True:
            # In this order, rows that leave the log meanwhile are not missed.
            logged = self._logged(after, 2**62)
            part = self._kept(after)
            if (part := logged if part is None else part) is None:
                return
            yield part
            after = part["entry"][-1]

    def keep(self, through: int, now: int) -> None:
        """Before the log lets go of its entries up to this one."""
        ((after,),) = self._run("SELECT coalesce(max(through), 0) FROM rejects")
        while (part := self._logged(after, through)) is not None:
            after = part["entry"][-1]
            with self._log.database.transaction():
                for rows, blob in to_blobs(part):
                    values = after, rows["dropped"].sum(), blob
                    self._run("INSERT INTO rejects VALUES (NULL, ?, ?, ?)", *values)
                self._make_room(now)

    def _make_room(self, now: int) -> None:
        """Notes of nulled values go first, since their rows flowed on."""
        ((size,),) = self._run("SELECT total(length(arrow)) FROM rejects")
        while size > MOST_BYTES:
            query = "SELECT number, arrow FROM rejects WHERE number = (SELECT number FROM rejects"
            ((number, blob),) = self._run(f"{query} ORDER BY rows > 0, number LIMIT 1)")
            self._run("DELETE FROM rejects WHERE number = ?", number)
            size -= len(blob)
            ids = from_blob(blob).filter("dropped")["id"]
            if lost := len(set(ids).difference(self.mailbox.handed_back())):
                self._log.set_note(_DROPPED, Dropped(self.dropped.rows + lost, now))

    def _kept(self, after: int) -> pl.DataFrame | None:
        first = "SELECT min(through) FROM rejects WHERE through > ?"
        query = f"SELECT arrow FROM rejects WHERE through = ({first}) ORDER BY number"
        if not (found := self._run(query, after)):
            return None
        rows = pl.concat(from_blob(blob) for (blob,) in found).filter(pl.col("entry") > after)
        return rows if rows.height else None

    def _logged(self, after: int, through: int) -> pl.DataFrame | None:
        chosen = f"FROM entries WHERE label = '{REJECTED}' AND number > ? AND number <= ?"
        query = f"SELECT number, length(arrow) {chosen} ORDER BY number LIMIT {_ENTRIES_AT_ONCE}"
        if not (sizes := self._run(query, after, through)):
            return None
        fitting = int(np.searchsorted(np.cumsum([size for _, size in sizes]), _BYTES_AT_ONCE))
        query = f"SELECT number, received, arrow {chosen} ORDER BY number"
        if not (found := self._run(query, after, sizes[max(fitting - 1, 0)][0])):
            return None
        entries, times, blobs = zip(*found, strict=True)
        frames = list(map(from_blob, blobs))
        heights = list(map(len, frames))
        rows = pl.concat(frames).with_columns(
            pl.Series("entry", np.repeat(entries, heights)),
            pl.Series("time", np.repeat(times, heights)).cast(INSTANT),
        )
        row_id = pl.format(
            f"{self.identity}-{{}}-{{}}", "entry", pl.int_range(pl.len()).over("entry")
        )
        return rows.with_columns(id=row_id).rechunk()
