"""The processes that have an analytic's shards, and when to change them.

- A track's shard follows from its digest and the number of hosts. So with other hosts, every
  shard starts over from the last commit.
- A host that is lost is never asked again, so what it does afterwards counts for nothing.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import polars as pl

from wakeline.core.alarms import Trouble, Troubles
from wakeline.core.errors import WakelineError
from wakeline.core.logs import EVENT, Said, say_again
from wakeline.engine.graph import Graph
from wakeline.engine.shards.shard import Key, Shard, Status
from wakeline.plugin.operators import (
    Broadcast,
    GatherOperator,
    HoldOperator,
    OnceOperator,
    Operator,
    RowOperator,
    TrackOperator,
)

log = logging.getLogger(__name__)

T = TypeVar("T")
Job = Callable[[Shard], T]

CLUSTER_DOWN: tuple[Trouble, str] = "cluster_down", ""
CLUSTER_TROUBLES: tuple[Trouble, ...] = ("cluster_down", "worker_refused")

# A batch that takes longer hangs. It gets twice as long at each try, in case it is only slow.
LONGEST_STEP_S = 60.0
# Workers that are started together come one by one.
SETTLING_S = 2.0
# Rows wait while tracks move, so moving to more hosts takes at most this share of the time.
_MOST_SPENT_MOVING = 0.1
# So many losses with no batch between them are an alarm.
_LOSSES_IN_A_ROW = 3


class ShardLostError(Exception):
    """The live loop goes back to its last commit, and waits until there are hosts."""


class Host(Protocol):
    name: str
    # Of its whole process, in bytes.
    memory: int

    def send(self, job: Job[T], limit_s: float | None) -> Callable[[], tuple[T, Said]]:
        """Gives what waits for the result. That raises the job's WakelineError, or
        ShardLostError."""


class Cluster(Protocol):
    @property
    def hosts(self) -> Sequence[Host]:
        """Those that could take a shard now."""

    @property
    def troubles(self) -> Troubles: ...


class ShardHealth(NamedTuple):
    worker: str
    # In the step that has most.
    tracks: int
    # Each counts once for every step that it has passed.
    rows: int
    busy_s: float
    memory_bytes: int


class Shards:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._hosts: Sequence[Host] = ()
        self.build = 0
        # By runner of this build, and shard.
        self.statuses: dict[Key, list[Status]] = {}
        # By shard, calls that need no reply, and so go with its next.
        self._deferred: list[dict[Hashable, Job[Any]]] = []
        # By step and what it looks at, the rows that the shards have.
        self._tables: dict[tuple[str, str], pl.DataFrame] = {}
        self.rows, self._busy_s = Counter[int](), list[float]()
        self._told: set[str] = set()
        self._are_working, self._losses = False, list[str]()
        # By the monotonic clock.
        self.heard_at = self._grown_at = self._may_move_at = self._settled_at = 0.0
        self._offered = cluster.hosts

    @property
    def count(self) -> int:
        if not self._hosts:
            raise ShardLostError
        return len(self._hosts)

    @property
    def health(self) -> list[ShardHealth]:
        """Any thread may ask."""
        statuses = [*self.statuses.values()]
        hosts = self._hosts if self._are_working and not self._lacks_host else ()
        return [
            ShardHealth(
                host.name,
                max((each[number].track_count for each in statuses if each[number:]), default=0),
                self.rows[number],
                busy_s,
                host.memory,
            )
            for number, (host, busy_s) in enumerate(zip(hosts, self._busy_s, strict=False))
        ]

    @property
    def troubles(self) -> Troubles:
        troubles = dict(self._cluster.troubles)
        if len(self._losses) >= _LOSSES_IN_A_ROW:
            cause = f"Shards keep being lost, perhaps for want of memory. {self._losses[-1]}"
            troubles.setdefault(CLUSTER_DOWN, cause)
        return troubles

    @property
    def must_move(self) -> bool:
        """Whether the next build should have other hosts."""
        has_more = len(self._cluster.hosts) > len(self._hosts)
        may_grow = has_more and self.can_move and time.monotonic() >= self._may_move_at
        return may_grow or self._lacks_host

    @property
    def can_move(self) -> bool:
        """Whether there are hosts, and no new one has come lately."""
        offered, now = self._cluster.hosts, time.monotonic()
        if any(each not in self._offered for each in offered):
            self._settled_at = now + SETTLING_S
        self._offered = offered
        return bool(offered) and now >= self._settled_at

    def move(self) -> None:
        """To the hosts that there are now. They start with no tracks."""
        before, self._hosts = self._hosts, self._cluster.hosts
        self.statuses, self._tables, self._are_working = {}, {}, False
        self._deferred = [{} for _ in self._hosts]
        self.rows, self._busy_s = Counter(), [0.0] * len(self._hosts)
        self._grown_at = time.monotonic() if 0 < len(before) < len(self._hosts) else 0.0
        self._defer_to_all(partial(Shard.keep_only, build=None))
        if self._hosts and self._hosts != before:
            names = ", ".join(each.name for each in self._hosts)
            log.info("Tracks are on %s: %s.", _counted(len(self._hosts)), names, extra=EVENT)

    def begin(self, graph: Graph) -> None:
        """Before each build. The runners of the last one are there until `settle`."""
        self.build, self.statuses = self.build + 1, {}
        for name in [each for each in graph.built if each not in self._told]:
            self._told.add(name)
            is_global = graph.built[name][0].traits.scope == "global"
            causes = (_staying(each, is_global=is_global) for each in graph.steps[name].operators)
            if why := next(filter(None, causes), None):
                log.info("'%s' %s, so it runs on this machine.", name, why)

    def settle(self) -> None:
        """Once a build's state is restored."""
        self._are_working = True
        self._defer_to_all(partial(Shard.keep_only, build=self.build))
        if self._grown_at:
            took_s, self._grown_at = time.monotonic() - self._grown_at, 0.0
            self._may_move_at = time.monotonic() + took_s / _MOST_SPENT_MOVING

    def note_batch(self) -> None:
        """One has come to its end."""
        self._losses = []

    def unsent(self, step: str, tables: Mapping[str, pl.DataFrame]) -> dict[str, pl.DataFrame]:
        """Of what a step looks at, all that the shards lack. An edit changes one table of many."""
        new = {n: t for n, t in tables.items() if not _is_same(t, self._tables.get((step, n)))}
        self._tables |= {(step, name): rows for name, rows in tables.items()}
        return new

    def defer(self, number: int, topic: Hashable, job: Job[Any]) -> None:
        """It takes the place of one with that topic which has yet to be sent."""
        self._deferred[number][topic] = job

    def ask(
        self, jobs: Mapping[int, Job[T]], *, is_timed: bool = True, is_heard: bool = True
    ) -> dict[int, T]:
        """By shard. They work at the same time. With `is_heard`, what they log is logged here."""
        limit_s = LONGEST_STEP_S * 2 ** len(self._losses) if is_timed else None
        replies = {}
        for number, job in jobs.items():
            first, self._deferred[number] = [*self._deferred[number].values()], {}
            replies[number] = self._hosts[number].send(partial(_timed, first, job), limit_s)
        results, said, errors = {}, Said(), list[Exception]()
        # All are waited for, or a later call might overtake this one.
        for number, reply in replies.items():
            try:
                (results[number], took_s), own = reply()
            except ShardLostError as error:
                errors.insert(0, error)
            except WakelineError as error:
                errors.append(error)
            else:
                said += (each for each in own if is_heard and each not in said)
                self._busy_s[number] += took_s
        self.heard_at = time.monotonic()
        say_again(said)
        if errors and isinstance(errors[0], ShardLostError):
            self._are_working = False
            self._losses.append(str(errors[0]))
        if errors:
            raise errors[0]
        return results

    @property
    def _lacks_host(self) -> bool:
        offered = self._cluster.hosts
        return any(each not in offered for each in self._hosts)

    def _defer_to_all(self, job: Job[None]) -> None:
        for number in range(len(self._hosts)):
            self.defer(number, object(), job)


def _staying(operator: Operator, *, is_global: bool) -> str | None:
    """Why an operator that keeps something is on no shard."""
    match operator:
        case HoldOperator():
            return "holds rows back on disk"
        case OnceOperator() | GatherOperator() | RowOperator(broadcast=Broadcast(by_track=True)):
            return "needs the rows of all tracks"
        case TrackOperator() if is_global:
            return "needs the rows of all tracks"
    return None


def _timed(first: Sequence[Job[Any]], job: Job[T], shard: Shard) -> tuple[T, float]:
    began = time.perf_counter()
    for each in first:
        each(shard)
    return job(shard), time.perf_counter() - began


def _is_same(rows: pl.DataFrame, other: pl.DataFrame | None) -> bool:
    return other is not None and (
        rows is other or (rows.schema == other.schema and rows.equals(other))
    )


def _counted(shards: int) -> str:
    return "one shard" if shards == 1 else f"{shards} shards"
