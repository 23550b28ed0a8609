"""Operators: the six things that a step can be made of.

A tool gives the functions and declares the state. The engine keeps that state, orders the rows,
runs the timers and commits. So no operator does I/O, reads a clock or saves anything, and no result
may depend on where the rows were cut into batches.

Rows that a step looks at may change while it runs: fences on a feed, or other tracks. Every track
sees the same ones, so they are *broadcast state*.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import polars as pl

from wakeline.core.columns import HIDDEN
from wakeline.core.kernel import Indexes, Ints, Records
from wakeline.core.schema import Schema
from wakeline.plugin.deques import Deques
from wakeline.plugin.pool import Pool
from wakeline.plugin.shelf import Shelf
from wakeline.plugin.track_events import TICK, TrackEvents

# A change of broadcast state is a row of the reference with an ID and these.
RANK = f"{HIDDEN}rank"  # one for each id from when it appears until it is gone; they only rise
GONE = f"{HIDDEN}gone"
ARRIVED = f"{HIDDEN}arrived"  # the clock, less all downtime before
CHANGE_COLUMNS = {RANK: pl.Int64(), GONE: pl.Boolean(), ARRIVED: pl.Int64()}

# On a step's own rows: how many of the previewed changes came before the row.
AS_OF = f"{HIDDEN}as_of"


class BroadcastState(Protocol):
    """A tool's copy of the latest row for each id. The engine changes it and saves it."""

    @property
    def current(self) -> pl.DataFrame:
        """The changes that are in force, by rank."""

    def preview(self, changes: pl.DataFrame) -> None:
        """Until the next `apply`, judge each row by the changes that came before it."""

    def apply(self, changes: pl.DataFrame) -> bool:
        """Returns whether they made any difference but for their time of arrival."""


@dataclass(frozen=True)
class Broadcast:
    """Has the engine keep broadcast state up to date with the rows of an input or step."""

    # Names the saved state within its step.
    label: str
    origin: str
    state: BroadcastState
    # Whether rows are told apart by their TRACK rather than their ID.
    by_track: bool
    # How long a row counts if no other replaces it.
    window: int | None
    # Whether a track's row with no position leaves its last one in force.
    needs_position: bool
    # The rows that the tool searches, where it joins those that arrive to others first.
    joined: BroadcastState | None = None
    # How many changes to preview next, where more than one for each id do not slow the search.
    changes_a_turn: Callable[[], int] = lambda: 0


@dataclass(frozen=True)
class RowOperator:
    """Treats each row on its own.

    Attributes:
        distinct_by: As in `TrackOperator`. A hidden one need not be in the schema.
        rekeys: Whether it may change a row's TRACK or TIME. The engine knows that already of a
            tool that `overwrites` a key field, or that `may_change_track`.
    """

    schema: Schema
    apply: Callable[[pl.DataFrame], pl.DataFrame]
    broadcast: Broadcast | None = None
    distinct_by: Sequence[str] = ()
    rekeys: bool = False

    @property
    def broadcasts(self) -> Sequence[Broadcast]:
        return (self.broadcast,) if self.broadcast else ()


class Withholding(RowOperator):
    """The last of a step. It drops the ends that the step gives only for alerts."""


class TakingWithheld(RowOperator):
    """The first of a step. It gets its input's rows as they were before any `Withholding`."""


@dataclass(frozen=True)
class MergeOperator:
    """Makes one stream of a step's inputs. The engine keeps the rows in order of arrival."""

    schema: Schema


@dataclass(frozen=True)
class Recall:
    """Columns of a track's earlier rows that the engine keeps for `TrackEvents.earlier`."""

    columns: Sequence[str]
    depth: int = 1
    # Whether rows with no position are passed over.
    positioned: bool = False
    # Whether rows need them, and not only the events that repeat a row which is passed over. If
    # not, the depth is 1.
    for_rows: bool = True
    # Whether rows are passed over in which the first of the columns is null.
    skips_nulls: bool = False


LatestRows = Callable[[Indexes], pl.DataFrame]


@dataclass(frozen=True)
class TrackOperator:
    """Follows each track. It declares its state, and the engine keeps it.

    Attributes:
        label: Names the saved state within its step.
        apply: Makes each result from a row of `TrackEvents.rows`, hidden columns included, in
            order. If it wants TICK or EXPIRY, it gives its results through `with_due`.
        arrays: By name, what each track has one of.
        optional_arrays: Those of them that saved state may lack. They are then zero.
        lacking_arrays: Where saved state lacks any, gives those that it can work out from the saved
            ones, such as after a change of their format.
        broadcasts: Only an operator that wants RETEST may have more than one.
        wants: The track events that it wants besides rows: EXPIRY, TICK, RETEST.
        silence: The silence that its timers measure, if any. Rows that were lost in an outage
            are no silence.
        has_fence_timers: Whether some of its timers run on the fences' clock.
        alarming: Of late rows, those to keep with the rejected rows where no correction follows.
        fence_fault: Says what is wrong with the fields of its fences, if anything is. That
            raises an alarm.
        last_warning: Likewise once the input has ended, for the log. It needs a `shelf`.
        distinct_by: The columns that tell apart the results of one row or timer, such as the event
            and the fence. With none, their order does. A correction that changes one of these
            retracts the result and adds another.
        dated_by: The field that has the time of a timer's result. By default that is its DUE.
        takes_late: Whether a late row may change its state, as it may a sum. Such a row is not
            counted as late, and is never too late.
        open_rows: Gives the results that stand for the visits, incidents or gaps which are open
            now, and their slots. It is given its `arrays` with its timers under DUE, and a way from
            slots to the tracks' latest rows.
        opens_with: The step whose `open_rows` its own step takes first, if it has no saved state.
    """

    label: str
    schema: Schema
    apply: Callable[[TrackEvents], pl.DataFrame]
    time_window: int | None

    arrays: Mapping[str, np.dtype[Any]] = field(default_factory=dict)
    optional_arrays: frozenset[str] = frozenset()
    pool: Pool | None = None
    deques: Deques | None = None
    recall: Recall | None = None
    shelf: Shelf | None = None
    broadcasts: Sequence[Broadcast] = ()

    wants: frozenset[int] = frozenset()
    silence: int = 0
    has_fence_timers: bool = False
    alarming: Callable[[pl.DataFrame], pl.DataFrame] | None = None
    fence_fault: Callable[[], str | None] | None = None
    last_warning: Callable[[], str | None] | None = None

    distinct_by: Sequence[str] = ()
    dated_by: str | None = None
    takes_late: bool = False
    open_rows: (
        Callable[[Mapping[str, Records], LatestRows], tuple[pl.DataFrame, Indexes]] | None
    ) = None
    opens_with: str | None = None
    lacking_arrays: Callable[[Mapping[str, pl.Series]], Mapping[str, Records]] = lambda _: {}

    @property
    def has_timers(self) -> bool:
        return TICK in self.wants or bool(self.time_window)


@dataclass(frozen=True)
class HoldOperator:
    """Holds rows back, unchanged. The engine keeps them on disk until they are due."""

    schema: Schema
    # When each row leaves, given also the TRACK, TIME and DUE of the rows that are being held.
    due: Callable[[pl.DataFrame, pl.DataFrame], pl.Series]
    # About how much later than they came its rows leave.
    lag: int
    # Whether rows that are due together leave in time order. Only then is `due` shown held rows.
    sorts: bool = False


@dataclass(frozen=True)
class OnceOperator:
    """Passes the first row of each key. The engine keeps the keys on disk."""

    schema: Schema
    # Text. A row whose key is null always passes.
    key: pl.Expr
    # How long after it last came a key is forgotten.
    remember: int


# Puts any number of rows in the order of some columns. It takes them all before it gives any.
Sort = Callable[[Iterable[pl.DataFrame], Sequence[str]], Iterator[pl.DataFrame]]


@dataclass(frozen=True)
class Windows:
    """The steps of time of a gather operator. With them it also runs live, and is corrected.

    Its results must then have the columns of `by`, and a TIME within their step.
    """

    # From rows' times to the starts of their steps, and from those to the steps' ends.
    starts: Callable[[Ints], Ints]
    ends: Callable[[Ints], Ints]
    # The column of `by` that has those starts.
    column: str
    # How long after its end a step leaves.
    wait: int


@dataclass(frozen=True)
class GatherOperator:
    """Answers once it has seen all rows: those of a batch run, or of one of its `windows`.

    The engine keeps what `keep` returns, on disk or on other machines if need be.
    """

    # Without the columns that the engine stamps rows with.
    schema: Schema
    # From a batch to as little as will do: the columns that are needed, or partial sums.
    keep: Callable[[pl.DataFrame], pl.DataFrame]
    # Kept rows that agree in these columns are finished together. With none, all rows are.
    by: Sequence[str]
    # From one or more whole groups of kept rows to their results. Within a track, kept rows are
    # in the order in which they came. It is not called with no rows: see `seed`.
    finish: Callable[[pl.DataFrame], pl.DataFrame]
    # Columns that put the results in one order, however the work was split.
    order: Sequence[str]
    # Makes fewer kept rows of many, to the same effect.
    shrink: Callable[[pl.DataFrame], pl.DataFrame] | None = None
    # Refuses settings that are absurd for rows like these, of which it reads only the keys.
    vet: Callable[[pl.DataFrame], None] | None = None
    # In place of `finish` in runs that carry their state. From whole groups and the latest time
    # of any row, to the results that are final and the kept rows that wait for a later run.
    carry: Callable[[pl.DataFrame, int], tuple[pl.DataFrame, pl.DataFrame]] | None = None
    # From the kept rows of a few whole groups that outgrow memory, to few rows that `finish` takes
    # in their place. Without it, each group must fit.
    condense: Callable[[Iterable[pl.DataFrame], Sort], pl.DataFrame] | None = None
    windows: Windows | None = None
    # Kept before any row comes, for a tool that has results even if none does. `finish` may be
    # given it several times.
    seed: pl.DataFrame | None = None


Operator = (
    RowOperator | MergeOperator | TrackOperator | HoldOperator | OnceOperator | GatherOperator
)
