"""What one step of the engine produced, and the running count that a user is shown."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import polars as pl

from wakeline.core.columns import HIDDEN, X
from wakeline.core.errors import RunError
from wakeline.core.rejects import REJECTS, count_dropped
from wakeline.core.schema import Schema
from wakeline.core.units import NEVER
from wakeline.plugin.inputs import Table

# Rejected rows leave through an output of their own, which no user's name can clash with.
REJECTED = "(rejected)"
REJECTED_SCHEMA = Schema({"from": pl.String(), **REJECTS})
# How far a late row is before its track's latest, or one of the codes in `keyed/clock.py`.
BEHIND = f"{HIDDEN}behind"


@dataclass
class Outcome:
    # By output.
    rows: dict[str, pl.DataFrame] = field(default_factory=dict)
    # By input and step, for those who watch.
    passed: dict[str, pl.DataFrame] = field(default_factory=dict)
    rejects: list[pl.DataFrame] = field(default_factory=list)
    # The ORDER of rows that some step found late.
    late: list[pl.Series] = field(default_factory=list)
    # The rows that are too late to correct, each part with the feed or step that gave it.
    too_late: list[tuple[str, pl.DataFrame]] = field(default_factory=list)
    # Whether a replay has replaced the state of some tracks, which may have corrected no result.
    was_replayed: bool = False

    # The rest is for corrections.
    # By runner, the TRACK, TIME, NOW, ORDER and BEHIND of the rows that call for one.
    to_correct: dict[str, list[pl.DataFrame]] = field(default_factory=dict)
    # By runner, the tracks that a change of fences reached before a timer that is dated earlier.
    # Each has its latest TIME, that timer's DUE, and as NOW when its own time will pass that.
    preempted: dict[str, list[pl.DataFrame]] = field(default_factory=dict)
    # By the log of a segment's entry, the rows that came, with the corrections from above.
    entered: dict[str, pl.DataFrame] = field(default_factory=dict)
    # By point in a segment, its results, without corrections.
    made: dict[str, pl.DataFrame] = field(default_factory=dict)
    # By broadcast runner, the changes that it took.
    changes: dict[str, pl.DataFrame] = field(default_factory=dict)

    def set_aside(self, origin: str, rejects: pl.DataFrame) -> None:
        if rejects.height:
            self.rejects.append(rejects.select(pl.lit(origin).alias("from"), pl.all()))

    @property
    def dropped(self) -> int:
        return sum(map(count_dropped, self.rejects))

    @property
    def late_rows(self) -> int:
        if not self.late:
            return 0
        # Timers' rows have no number of their own.
        order = np.concatenate([each.to_numpy() for each in self.late])
        return len(np.unique(order[order != NEVER])) + int((order == NEVER).sum())

    def by_output(self) -> dict[str, pl.DataFrame]:
        """Rows for each output that has any, rejected rows included."""
        rejected = {REJECTED: pl.concat(self.rejects)} if self.rejects else {}
        return {name: rows for name, rows in self.rows.items() if rows.height} | rejected


@dataclass
class Counts:
    """What became of the rows of one run."""

    read: int = 0
    rejected: int = 0
    without_position: int = 0
    late: int = 0
    too_late: int = field(default=0, kw_only=True)
    by_output: Counter[str] = field(default_factory=Counter)
    # Good rows outside their source's period. They do not count as read.
    passed_over: int = field(default=0, compare=False, repr=False)

    @property
    def is_all_rejected(self) -> bool:
        return 0 < self.read + self.passed_over <= self.rejected

    @property
    def written(self) -> int:
        return self.by_output.total()

    def add(self, other: Self) -> None:
        self.read += other.read
        self.rejected += other.rejected
        self.without_position += other.without_position
        self.late += other.late
        self.too_late += other.too_late
        self.passed_over += other.passed_over
        self.by_output.update(other.by_output)

    def add_read(self, table: Table) -> None:
        self.read += table.rows.height
        if table.rejects.height:
            self.read += int(table.rejects["dropped"].sum())
        self.passed_over += table.passed_over
        if table.schema.has("position"):
            self.without_position += table.rows[X].null_count()

    def add_outcome(self, outcome: Outcome) -> None:
        self.rejected += outcome.dropped
        self.late += outcome.late_rows
        self.too_late += sum(rows.height for _, rows in outcome.too_late)
        self.by_output.update({name: rows.height for name, rows in outcome.rows.items()})

    def __str__(self) -> str:
        too_late = f" ({self.too_late:,} too late to correct)" if self.too_late else ""
        return (
            f"{self.read:,} read, {self.rejected:,} rejected, "
            f"{self.without_position:,} without position, {self.late:,} late{too_late}, "
            f"{self.written:,} written"
        )


def require_good_rows(read: Table | Counts, *key: str, hint: Callable[[], str]) -> None:
    """An input with nothing but bad rows is a mistake, and must not pass for an empty one."""
    if read.is_all_rejected:
        raise RunError("Every row was rejected.", *key, hint=hint())
