"""Stands in for a keyed runner whose tracks are on shards. Its methods are those of `KeyedRunner`.

Each splits what it is given by track, has the shards work at once, and joins their replies. Any of
them may raise ShardLostError, and this runner is then of no more use.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar

import numpy as np
import polars as pl

from wakeline.core.columns import NOW, TRACK
from wakeline.core.digest import digest_texts
from wakeline.core.errors import ConfigError
from wakeline.core.frames import rows_at
from wakeline.core.kernel import Ints, frozen, ints
from wakeline.core.units import NEVER
from wakeline.engine.broadcast import BroadcastRunner
from wakeline.engine.keyed.runner import Standing, StepClock
from wakeline.engine.outcome import Outcome
from wakeline.engine.saved_tables import Encoded
from wakeline.engine.shards.hosts import Shards
from wakeline.engine.shards.numbering import Numbering
from wakeline.engine.shards.shard import Follower, Key, Recipe, Shard, Status, Unsaved
from wakeline.plugin.inputs import Table
from wakeline.plugin.operators import TrackOperator
from wakeline.plugin.tool import Context

T = TypeVar("T")
Work = Callable[[Follower], T]


class ShardedRunner:
    def __init__(
        self,
        name: str,
        operator: TrackOperator,
        recipe: Recipe,
        broadcasts: Sequence[BroadcastRunner],
        shards: Shards,
    ) -> None:
        """The shards make their runners at the first call, once `broadcasts` are restored."""
        self._key, self._operator, self._recipe = Key(shards.build, name), operator, recipe
        self._broadcasts, self._shards = broadcasts, shards
        # By shard.
        self._statuses: list[Status] = []
        # What is unsaved comes with the last reply before a commit, which spares a call.
        self._unsaved: dict[int, Unsaved] = {}
        self._is_rewriting = False

    def step(
        self,
        rows: pl.DataFrame,
        changing: Sequence[tuple[BroadcastRunner, pl.DataFrame]],
        clock: StepClock,
        outcome: Outcome,
    ) -> pl.DataFrame:
        """With the changes of broadcast state that have come between the rows."""
        self._build()
        numbering = Numbering(rows, [changes for _, changes in changing])
        numbers = (self._broadcasts.index(runner) for runner, _ in changing)
        changes = dict(zip(numbers, numbering.changes, strict=True))
        shares, logged = self._split(numbering.rows, rows[TRACK]), _logged(rows, clock)
        told = clock._replace(downtime=clock.downtime._replace(logged=logged))
        work: dict[int, Work[tuple[pl.DataFrame, Outcome]]] = {}
        for number, status in enumerate(self._statuses):
            if number in shares or changes or len(logged) or status.next_due < clock.now:
                own = shares[number] if number in shares else rows.clear()
                work[number] = methodcaller("step", own, changes, told)
                self._shards.rows[number] += own.height
            else:
                self._defer(number, "set_clock", clock)
        replies = (self._ask if self._is_rewriting else self._ask_with_unsaved)(work).values()

        for runner, each in changing:
            runner.apply(each)
        for _, noted in replies:
            outcome.rejects += noted.rejects
            outcome.late += map(numbering.orders, noted.late)
            for name, late in noted.to_correct.items():
                outcome.to_correct.setdefault(name, []).extend(map(numbering.restored, late))
            for name, held in noted.preempted.items():
                outcome.preempted.setdefault(name, []).extend(held)
        results = [each for each, _ in replies if each.height]
        return numbering.merged(results) if results else self._operator.schema.empty()

    # --- What the shards have said of themselves.

    @property
    def next_due(self) -> int:
        return min((each.next_due for each in self._statuses), default=NEVER)

    @property
    def has_changes(self) -> bool:
        return any(each.has_changes for each in self._statuses)

    @property
    def size(self) -> int:
        return sum(each.size for each in self._statuses)

    @property
    def moved_count(self) -> int:
        return sum(each.moved_count for each in self._statuses)

    def growth_trouble(self) -> str | None:
        return next(filter(None, (each.growth_trouble for each in self._statuses)), None)

    def fence_fault(self) -> str | None:
        """One that goes by the rows must show in all of them."""
        faults = [each.fence_fault for each in self._statuses if each.track_count]
        own = self._operator.fence_fault
        return faults[0] if faults and all(faults) else own() if own else None

    # --- Saving and restoring.

    def rewrite(self, start: int, fewest: int) -> int | None:
        ends = self._ask_with_unsaved(self._to_all(_calling("rewrite", start, fewest))).values()
        end: int | None = min((each for each in ends if each is not None), default=None)
        self._is_rewriting = end is not None
        return end

    def unsaved(self) -> Iterator[Encoded]:
        replies, self._unsaved = self._unsaved, {}
        changed = (number for number, each in enumerate(self._statuses) if each.has_changes)
        replies |= self._ask({n: Follower.unsaved for n in changed if n not in replies})
        while replies:
            yield from (table for each in replies.values() for table in each.tables)
            replies = self._ask(
                {n: Follower.more_unsaved for n, e in replies.items() if e.has_more}
            )

    def committed(self) -> None:
        for number, status in enumerate(self._statuses):
            if status.has_changes:
                self._statuses[number] = status._replace(has_changes=False)
                self._defer(number, "committed")

    def known_fences(self) -> pl.DataFrame | None:
        """Each shard also knows the fences that have vanished from round its own tracks."""
        known = [e for e in self._ask_all("known_fences") if e is not None]
        return pl.concat(known).unique(known[0].columns[0], maintain_order=True) if known else None

    def restore(self, saved: Iterable[pl.DataFrame], fences: pl.DataFrame | None, now: int) -> None:
        self._build()
        try:
            for table in saved:
                shares = self._split(table, table.to_series())
                self._ask({number: _calling("load", each) for number, each in shares.items()})
            self._ask_all("restore", (), fences, now)
        except ConfigError:
            self._statuses = []
            raise

    def take_over(self, other: object, now: int) -> bool:
        assert isinstance(other, ShardedRunner)
        if other.has_changes or not other._statuses:
            return False
        self._build()
        job = methodcaller("take_over", self._key, other._key, now)
        # Only the operators decide this, so all shards agree.
        return all(self._noted(self._shards.ask(self._to_all(job), is_timed=False)).values())

    # --- For corrections, and tables of what is open.

    def note_change(self, now: int) -> None:
        self._build()
        for number in range(len(self._statuses)):
            self._defer(number, "note_change", now)

    def take_moved(self, since: int = NEVER) -> pl.Series:
        moved: list[pl.Series] = self._ask_all("take_moved", since)
        return pl.concat(moved)

    def mark_moved(self, tracks: pl.Series) -> None:
        self._tell_of("mark_moved", tracks)

    def drop(self, tracks: pl.Series) -> None:
        self._tell_of("drop", tracks)

    def put(self, copy: pl.DataFrame, fences: pl.DataFrame | None = None) -> None:
        shares = self._split(copy, copy.to_series())
        self._ask({number: _calling("put", each, fences) for number, each in shares.items()})

    def standing(self, tracks: pl.Series) -> Standing:
        places = self._places(tracks) or {0: np.zeros(0, np.int64)}
        work = {number: _calling("standing", rows_at(tracks, at)) for number, at in places.items()}
        own = Standing._make(map(np.concatenate, zip(*self._ask(work).values(), strict=True)))
        at = np.concatenate([*places.values()])
        order = np.argsort(at[own.is_known])
        return Standing(own.is_known[np.argsort(at)], *(each[order] for each in own[1:]))

    def copy(self, tracks: pl.Series) -> pl.DataFrame:
        places = self._places(tracks) or {0: np.zeros(0, np.int64)}
        work = {n: partial(Follower.copy, tracks=rows_at(tracks, at)) for n, at in places.items()}
        replies = self._ask(work)
        at = np.concatenate([places[number][known] for number, (_, known) in replies.items()])
        return rows_at(pl.concat(rows for rows, _ in replies.values()), np.argsort(at))

    def open_rows(self) -> pl.DataFrame:
        parts: list[pl.DataFrame] = self._ask_all("open_rows")
        rows, date = pl.concat(parts), self._operator.dated_by
        return rows.sort(date, maintain_order=True) if date else rows

    # --- Asking.

    def _build(self) -> None:
        if self._statuses:
            return
        shards, context = self._shards, self._recipe.context
        everywhere = range(shards.count)
        tables = {name: each.table.rows for name, each in context.referenced.items()}
        job = methodcaller(
            "build",
            self._key,
            replace(self._recipe, context=_portable(context, has_tables=False)),
            shards.unsent(self._key.name.partition("/")[0], tables),
            [each.broadcast.state.current for each in self._broadcasts],
        )
        # What is amiss with a step has been said here already.
        replies = shards.ask(dict.fromkeys(everywhere, job), is_timed=False, is_heard=False)
        self._statuses = shards.statuses[self._key] = [*replies.values()]

    def _places(self, tracks: pl.Series) -> dict[int, Ints]:
        """By shard that has any of these, where they are."""
        self._build()
        if tracks.is_empty():
            return {}
        owners = (digest_texts(tracks) % np.uint64(len(self._statuses))).astype(np.uint16)
        order, counts = np.argsort(owners, kind="stable"), np.bincount(owners)
        return {n: at for n, at in enumerate(np.split(order, np.cumsum(counts))) if len(at)}

    def _split(self, rows: pl.DataFrame, tracks: pl.Series) -> dict[int, pl.DataFrame]:
        places = self._places(tracks)
        if len(places) == 1:
            return dict.fromkeys(places, rows)
        return {number: rows_at(rows, at) for number, at in places.items()}

    def _tell_of(self, method: str, tracks: pl.Series) -> None:
        places = self._places(tracks).items()
        self._ask({number: _calling(method, rows_at(tracks, at)) for number, at in places})

    def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        self._build()
        return [*self._ask(self._to_all(_calling(method, *arguments))).values()]

    def _ask(self, work: Mapping[int, Work[T]]) -> dict[int, T]:
        jobs = {number: methodcaller("call", self._key, each) for number, each in work.items()}
        return self._noted(self._shards.ask(jobs)) if jobs else {}

    def _ask_with_unsaved(self, work: Mapping[int, Work[T]]) -> dict[int, T]:
        replies = self._ask({number: partial(_with_unsaved, each) for number, each in work.items()})
        self._unsaved |= {number: unsaved for number, (_, unsaved) in replies.items()}
        return {number: result for number, (result, _) in replies.items()}

    def _noted(self, replies: Mapping[int, tuple[T, Status]]) -> dict[int, T]:
        for number, (_, status) in replies.items():
            self._statuses[number] = status
            self._unsaved.pop(number, None)
        return {number: result for number, (result, _) in replies.items()}

    def _defer(self, number: int, method: str, *arguments: object) -> None:
        job = partial(Shard.call, key=self._key, work=_calling(method, *arguments))
        self._shards.defer(number, (self._key, method), job)

    def _to_all(self, job: T) -> dict[int, T]:
        return dict.fromkeys(range(len(self._statuses)), job)


def _calling(method: str, *arguments: object) -> Work[Any]:
    """A method of the shard's keyed runner."""
    return partial(_on_runner, methodcaller(method, *arguments))


def _on_runner(call: Callable[[object], T], follower: Follower) -> T:
    return call(follower.runner)


def _with_unsaved(work: Work[T], follower: Follower) -> tuple[T, Unsaved]:
    return work(follower), follower.unsaved()


def _logged(rows: pl.DataFrame, clock: StepClock) -> Ints:
    """When those were logged that came while the analytic was down."""
    nows, downtime = ints(rows[NOW]), clock.downtime
    return frozen(np.unique(nows[(downtime.stopped < nows) & (nows <= downtime.resumed)]))


def _portable(context: Context, *, has_tables: bool = True) -> Context:
    """Without what its step keeps between builds."""
    referenced = {
        name: replace(
            each,
            table=Table(each.table.rows if has_tables else pl.DataFrame(), each.table.schema),
            kept={},
            joined_by=[replace(step, context=_portable(step.context)) for step in each.joined_by],
        )
        for name, each in context.referenced.items()
    }
    return replace(context, referenced=referenced)
