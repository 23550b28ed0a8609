"""Reads what an analytic has set aside or not yet delivered, also while it runs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from wakeline.analytic.set_aside.rejected import FILE, KEPT_SCHEMA, OLDER_FILE
from wakeline.core.columns import INSTANT
from wakeline.core.errors import ConfigError, RunError
from wakeline.core.output import SEQUENCE
from wakeline.core.schema import Schema, conform
from wakeline.engine.outcome import REJECTED
from wakeline.formats.encoders import json_lines
from wakeline.store.checkpoints import shared_database, state_folder
from wakeline.store.database import Database
from wakeline.store.mailbox import Mailbox
from wakeline.store.queues import REASON, REFUSED_AT, ROW_ID, Batch, Queue, Queues

LISTING = Schema(
    {
        **dict.fromkeys(("status", "item", "id", "place"), pl.String()),
        "time": INSTANT,
        **dict.fromkeys(("reason", "record"), pl.String()),
    }
)

_BYTES_AT_ONCE = 8 * 2**20
_ROWS_AT_ONCE = 10_000


@dataclass(frozen=True)
class Choice:
    """Which rows a command is about. What is left empty narrows nothing."""

    items: Sequence[str] = ()
    ids: Sequence[str] = ()
    reason: str = ""
    statuses: Sequence[str] = ()

    def has_item(self, name: str) -> bool:
        return not self.items or name in self.items

    def has_status(self, status: str) -> bool:
        return not self.statuses or status in self.statuses

    def test(self, row_id: str = "id", reason: str = "reason") -> pl.Expr:
        words = pl.col(reason).fill_null("").str.to_lowercase()
        fits = words.str.contains(self.reason.lower(), literal=True)
        return fits & pl.col(row_id).is_in(list(self.ids)) if self.ids else fits

    def among(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Of rows with the columns of LISTING."""
        chosen = rows.filter(self.test())
        return (
            chosen.filter(pl.col("status").is_in(list(self.statuses))) if self.statuses else chosen
        )


def find_state(file: Path, root: Path | None) -> Path:
    """Found without reading the analytic, so that listing needs none of its secrets."""
    folder = state_folder(file, root)
    if not folder.is_dir() and not file.is_file():
        raise ConfigError(f"There is no file '{file}'.")
    return folder


def chosen_queues(database: Database, choice: Choice) -> list[Queue]:
    queues = Queues(database).all()
    return [each for each in queues if each.output != REJECTED and choice.has_item(each.output)]


def listing(folder: Path, choice: Choice) -> Iterator[pl.DataFrame]:
    """Parts with the columns of LISTING."""
    with shared_database(folder) as database:
        for part in _parts(folder, database, choice):
            chosen = choice.among(conform(part, LISTING.columns))
            if chosen.height:
                yield chosen


def rejected(folder: Path, database: Database, choice: Choice) -> Iterator[pl.DataFrame]:
    """The chosen items' rejected rows and values, oldest first."""
    status = status_of_rejects(Mailbox(database))
    for name in (OLDER_FILE, FILE):
        for rows in _read(folder / name):
            part = rows.with_columns(status=status, item="from")
            yield part.filter(pl.col("item").is_in(list(choice.items))) if choice.items else part


def status_of_rejects(mailbox: Mailbox) -> pl.Expr:
    handed_back = pl.Series(mailbox.handed_back(), dtype=pl.String).implode()
    return (
        pl.when(~pl.col("dropped"))
        .then(pl.lit("nulled"))
        .when(pl.col("id").is_in(handed_back))
        .then(pl.lit("resent"))
        .otherwise(pl.lit("rejected"))
    )


def _parts(folder: Path, database: Database, choice: Choice) -> Iterator[pl.DataFrame]:
    yield from rejected(folder, database, choice)
    for queue in chosen_queues(database, choice):
        for batch in queue.undelivered() if choice.has_status("undelivered") else ():
            yield _shown(batch, queue, "undelivered", pl.col(REASON), pl.col(REFUSED_AT))
        standing = queue.standing()
        position = standing.delivered
        while choice.has_status("queued") and position < standing.enqueued:
            if (waiting := queue.read(position, _ROWS_AT_ONCE)) is None:
                break
            position = waiting.rows[SEQUENCE][-1] + 1
            yield _shown(waiting, queue, "queued", pl.lit(standing.error), pl.lit(None))


def _shown(batch: Batch, queue: Queue, status: str, reason: pl.Expr, time: pl.Expr) -> pl.DataFrame:
    records = json_lines(batch.rows, batch.stored.schema).decode().split("\n")[:-1]
    return batch.rows.select(
        pl.Series("record", records),
        status=pl.lit(status),
        item=pl.lit(queue.output),
        id=ROW_ID,
        time=time,
        reason=reason,
    )


def _read(path: Path) -> Iterator[pl.DataFrame]:
    try:
        with suppress(FileNotFoundError), path.open("rb") as file:
            while lines := file.readlines(_BYTES_AT_ONCE):
                # The last line may still be being written.
                if whole := b"".join(lines).rpartition(b"\n")[0].strip():
                    yield pl.read_ndjson(whole, schema=dict(KEPT_SCHEMA.columns))
                if not lines[-1].endswith(b"\n"):
                    return
    except OSError as error:
        raise RunError(f"Cannot read '{path}': {error.strerror}.") from None
    except pl.exceptions.PolarsError:
        raise RunError(f"'{path}' has a line that is not a rejected row.") from None
