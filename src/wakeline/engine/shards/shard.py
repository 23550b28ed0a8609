"""One shard: for each track operator of an analytic, a keyed runner with some of the tracks.

It saves nothing, and needs none of the analytic's files. The coordinator sends it all.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import polars as pl

from wakeline.core.kernel import Ints
from wakeline.core.schema import Schema
from wakeline.core.units import NEVER
from wakeline.engine.broadcast import BroadcastRunner, among_changes
from wakeline.engine.keyed.runner import KeyedRunner, StepClock
from wakeline.engine.outcome import Outcome
from wakeline.engine.results import identifying_events
from wakeline.engine.saved_tables import Encoded, encoded
from wakeline.plugin.inputs import Table
from wakeline.plugin.operators import TrackOperator
from wakeline.plugin.tool import Context, Tool
from wakeline.plugin.track_events import RETEST

T = TypeVar("T")

# Of unsaved state in one reply.
_BYTES_AT_ONCE = 32 * 2**20
_TROUBLES_EVERY_S = 1.0


class Key(NamedTuple):
    """Names a runner. The graph is built again for each edit, with new runners."""

    build: int
    name: str


@dataclass(frozen=True)
class Recipe:
    """All that a shard makes a runner of."""

    tool: Tool
    # In it the rows that are looked at are left out.
    context: Context
    label: str
    schema: Schema
    grace: int
    lag: int
    is_corrected: bool


class Status(NamedTuple):
    """A runner's properties, which come with each reply so that no call is needed for them."""

    next_due: int = NEVER
    has_changes: bool = False
    size: int = 0
    track_count: int = 0
    moved_count: int = 0
    growth_trouble: str | None = None
    fence_fault: str | None = None


class Unsaved(NamedTuple):
    tables: Sequence[Encoded]
    has_more: bool


class Follower:
    """A keyed runner, with its own copy of the broadcast state that it looks at."""

    def __init__(self, name: str, operator: TrackOperator, recipe: Recipe) -> None:
        self._retests = RETEST in operator.wants
        self.runner = KeyedRunner(
            name,
            identifying_events(operator) if recipe.is_corrected else operator,
            recipe.schema,
            is_durable=True,
            grace=recipe.grace,
            lag=recipe.lag,
            is_corrected=recipe.is_corrected,
        )
        self.broadcasts = [BroadcastRunner(each, is_durable=False) for each in operator.broadcasts]
        self._unsaved: Iterator[Encoded] = iter(())
        self._troubles: tuple[str | None, str | None] = None, None
        self._troubles_at = 0.0

    @property
    def status(self) -> Status:
        runner = self.runner
        if time.monotonic() >= self._troubles_at:
            self._troubles = runner.growth_trouble(), runner.fence_fault()
            self._troubles_at = time.monotonic() + _TROUBLES_EVERY_S
        counts = runner.size, runner.track_count, runner.moved_count
        return Status(runner.next_due, runner.has_changes, *counts, *self._troubles)

    def step(
        self, rows: pl.DataFrame, changes: Mapping[int, pl.DataFrame], clock: StepClock
    ) -> tuple[pl.DataFrame, Outcome]:
        """`changes` are by the number of their broadcast. All has the ORDER of a `Numbering`."""
        runner, outcome = self.runner, Outcome()
        results = among_changes(
            rows,
            [(self.broadcasts[number], each) for number, each in changes.items()],
            clock.now,
            lambda rows, now: runner.step(rows, clock._replace(now=now), outcome),
            runner.retest if self._retests else None,
            is_numbered=True,
        )
        runner.use_up_logged()
        return results, outcome

    def unsaved(self) -> Unsaved:
        self._unsaved = map(encoded, self.runner.unsaved() if self.runner.has_changes else ())
        return self.more_unsaved()

    def more_unsaved(self) -> Unsaved:
        tables, size = [], 0
        for table in self._unsaved:
            tables.append(table)
            if (size := size + sum(map(len, table.blobs))) > _BYTES_AT_ONCE:
                return Unsaved(tables, has_more=True)
        return Unsaved(tables, has_more=False)

    def copy(self, tracks: pl.Series) -> tuple[pl.DataFrame, Ints]:
        """With where each row's track is among these."""
        return self.runner.copy(tracks), self.runner.standing(tracks).is_known.nonzero()[0]


class Shard:
    def __init__(self) -> None:
        self._followers: dict[Key, Follower] = {}
        # By step and what it looks at: the rows that were sent last, and as in `Referenced`.
        self._tables: dict[tuple[str, str], pl.DataFrame] = {}
        self._kept = defaultdict[tuple[str, str], dict[str, Any]](dict)

    def keep_only(self, build: int | None) -> None:
        self._followers = {key: each for key, each in self._followers.items() if key.build == build}

    def build(
        self,
        key: Key,
        recipe: Recipe,
        tables: Mapping[str, pl.DataFrame],
        in_force: Sequence[pl.DataFrame],
    ) -> Status:
        """`tables` are those of its step that have changed, and `in_force` its broadcast state."""
        step, referenced = key.name.partition("/")[0], {}
        self._tables |= {(step, name): rows for name, rows in tables.items()}
        for name, each in recipe.context.referenced.items():
            table = Table(self._tables[step, name], each.table.schema)
            referenced[name] = replace(each, table=table, kept=self._kept[step, name])
        operators = recipe.tool.operators(replace(recipe.context, referenced=referenced))
        following = {each.label: each for each in operators if isinstance(each, TrackOperator)}
        follower = self._followers[key] = Follower(key.name, following[recipe.label], recipe)
        for runner, rows in zip(follower.broadcasts, in_force, strict=True):
            runner.restore([rows])
        return follower.status

    def call(self, key: Key, work: Callable[[Follower], T]) -> tuple[T, Status]:
        follower = self._followers[key]
        return work(follower), follower.status

    def take_over(self, key: Key, other: Key, now: int) -> tuple[bool, Status]:
        theirs = self._followers[other].runner
        return self.call(key, lambda own: own.runner.take_over(theirs, now))
