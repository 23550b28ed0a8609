"""Hosts for a live analytic's shards: an actor on each of a Dask scheduler's workers.

The scheduler says which workers there are, and lets go of the actors when their client has gone.
It waits five minutes for a worker that hangs, which is too long for alerts. So each actor is also
asked for its memory every second, and is given up if it does not answer.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from importlib import import_module
from threading import Event, Thread
from typing import Any, NamedTuple, TypeVar

import psutil

from wakeline.core.alarms import Troubles
from wakeline.core.errors import RunError, WakelineError, unexpected
from wakeline.core.logs import EVENT, Said
from wakeline.engine.cluster.workers import Workers, attempt, no_scheduler, packed, unpacked
from wakeline.engine.shards.hosts import CLUSTER_DOWN, Job, ShardLostError
from wakeline.engine.shards.shard import Shard

log = logging.getLogger(__name__)

T = TypeVar("T")

# A worker or scheduler that has not answered for this long is lost.
PATIENCE_S = 10.0
# Having no worker is an alarm after this long. Dask may be starting one again.
ALARM_AFTER_S = 5.0
LOOK_EVERY_S = 1.0
# No feed takes rows before the start. So that waits only so long for a scheduler, and then for
# the workers that it has.
_FIRST_LOOK_S, _LONGEST_START_S = 2.0, 15.0
_WAIT_S = 0.25
# How Dask tells of a lost worker, connection or client.
_LOST = (OSError, RuntimeError, CancelledError, RunError)
# They log a traceback for each such loss, which the alarms put in words.
_NOISY = ("distributed", "distributed.client", "tornado.application", "asyncio")


class Plugins(NamedTuple):
    """What a worker needs for an analytic's steps."""

    packages: Collection[str] = ()
    modules: Collection[str] = ()


class ShardActor:
    """On a worker. Dask has one thread there for all actors, so each brings its own."""

    def __init__(self, modules: Collection[str]) -> None:
        for each in modules:
            import_module(each)
        self._shard, self._thread = Shard(), ThreadPoolExecutor(1, "shard")

    async def work(self, job: bytes) -> bytes:
        return await asyncio.wrap_future(self._thread.submit(_do, job, self._shard))

    async def memory(self) -> int:
        return int(psutil.Process().memory_info().rss)


def _do(job: bytes, shard: Shard) -> bytes:
    """No failure of the job may pass for one of the connection."""
    try:
        return attempt(job, shard)
    except Exception as error:
        return packed((RunError(f"On a worker: {unexpected(error)}"), []))


class ActorHost:
    """One actor, from when its worker is first seen until it is lost. It has a thread."""

    def __init__(self, workers: Workers, address: str, name: str, plugins: Plugins) -> None:
        self._workers, self.address, self.name, self._plugins = workers, address, name, plugins
        self.memory = 0
        self.refusal: str | None = None
        self._actor: Any = None
        self._cause, self._is_over = "", Event()
        _begin(self._attend)

    @property
    def is_over(self) -> bool:
        return self._is_over.is_set()

    @property
    def is_ready(self) -> bool:
        return self._actor is not None and not self.is_over

    def end(self, cause: str = "") -> None:
        """With no `cause`, it is merely not needed any more."""
        if cause and self.is_ready:
            log.warning("The worker %s %s.", self.name, cause, extra=EVENT)
        self._cause = self._cause or cause
        self._is_over.set()

    def send(self, job: Job[T], limit_s: float | None) -> Callable[[], tuple[T, Said]]:
        sent, reply, actor = packed(job), None, self._actor
        with suppress(*_LOST):
            reply = None if self.is_over else actor.work(sent)
        return partial(self._result, reply, time.monotonic(), limit_s)

    def _result(self, reply: Any, began: float, limit_s: float | None) -> tuple[Any, Said]:
        try:
            answer = self._awaited(reply, began + limit_s if limit_s else None)
        except TimeoutError:
            self.end(f"has not finished a batch in {limit_s:.0f} s")
        except _LOST:
            self.end("was lost")
        else:
            result, said = unpacked(answer)
            if isinstance(result, WakelineError):
                raise result
            return result, said
        raise ShardLostError(f"The worker {self.name} {self._cause}.")

    def _awaited(self, future: Any, deadline: float | None = None) -> Any:
        while future is not None and not self.is_over:
            with suppress(TimeoutError):
                return future.result(_WAIT_S)
            if deadline and time.monotonic() > deadline:
                raise TimeoutError
        raise ConnectionError

    def _attend(self) -> None:
        future = None
        try:
            self.refusal = self._workers.refusal(self.address, self.name, self._plugins.packages)
            if not self.refusal:
                future = self._workers.start_actor(self.address, ShardActor, self._plugins.modules)
                with self._workers.receiving():
                    actor = self._awaited(future)
                self._keep_asking(actor)
        except ImportError as error:
            self.refusal = f"The worker {self.name} cannot load a plugin: {error}."
        except TimeoutError:
            self.end(f"has not answered for {PATIENCE_S:.0f} s")
        except Exception:
            self.end("was lost")
        finally:
            if future is not None:
                # The worker's memory is free once Dask has no future for its actor.
                with suppress(Exception):
                    future.cancel()

    def _keep_asking(self, actor: Any) -> None:
        while not self.is_over:
            self.memory = self._awaited(actor.memory(), time.monotonic() + PATIENCE_S)
            if self._actor is None:
                self._actor = actor
            self._is_over.wait(LOOK_EVERY_S)


class ActorCluster:
    """Keeps an actor on every worker that is fit for one. A scheduler may come and go."""

    def __init__(self, address: str, plugins: Plugins) -> None:
        self._address, self._plugins = address, plugins
        self._hosts: dict[str, ActorHost] = {}
        self._workers: Workers | None = None
        self._absent: WakelineError | None = no_scheduler(address)
        self._had_hosts_at, self._is_closed = time.monotonic(), Event()
        # It sets the levels as it is imported.
        import_module("distributed")
        self._levels = {name: logging.getLogger(name).level for name in _NOISY}
        for name in _NOISY:
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self._has_looked = Event()
        self._looking = _begin(self._keep_looking)
        self._has_looked.wait(_FIRST_LOOK_S)
        deadline = time.monotonic() + _LONGEST_START_S
        while self._is_placing and time.monotonic() < deadline:
            time.sleep(_WAIT_S / 10)

    @property
    def hosts(self) -> Sequence[ActorHost]:
        return [each for _, each in sorted(self._hosts.items()) if each.is_ready]

    @property
    def _cause(self) -> str | None:
        if self.hosts:
            return None
        if refusals := [each.refusal for each in self._hosts.values() if each.refusal]:
            return f"No worker can be used. {refusals[0]}"
        lacks = "no worker that answers" if self._hosts else "no workers"
        absent = self._absent and f"{self._absent.message} {self._absent.hint}".strip()
        return absent or f"The cluster at {self._address} has {lacks}."

    @property
    def troubles(self) -> Troubles:
        if not (cause := self._cause):
            self._had_hosts_at = time.monotonic()
            refused = (each for each in self._hosts.values() if each.refusal)
            return {("worker_refused", each.address): str(each.refusal) for each in refused}
        patience_s = ALARM_AFTER_S + PATIENCE_S * self._is_placing
        is_lasting = time.monotonic() - self._had_hosts_at >= patience_s
        return {CLUSTER_DOWN: f"{cause} Rows wait in their feeds' logs."} if is_lasting else {}

    def close(self) -> None:
        self._is_closed.set()
        # Dask cannot be stopped while it tries to connect, and there is nothing to let go of then.
        self._looking.join(_FIRST_LOOK_S if self._workers else 0)
        for name, level in self._levels.items():
            logging.getLogger(name).setLevel(level)

    @property
    def _is_placing(self) -> bool:
        return any(not (e.is_ready or e.is_over or e.refusal) for e in self._hosts.values())

    def _keep_looking(self) -> None:
        while not self._is_closed.is_set():
            self._look()
            self._has_looked.set()
            self._is_closed.wait(LOOK_EVERY_S)
        self._leave()

    def _look(self) -> None:
        try:
            self._workers = workers = self._workers or Workers(self._address, is_direct=True)
            names, self._absent = workers.names(), None
        except Exception as error:
            self._absent = (
                error if isinstance(error, WakelineError) else no_scheduler(self._address)
            )
            self._leave("is cut off from this machine, with its scheduler")
            return
        for address in self._hosts.keys() - names.keys():
            self._hosts[address].end("has left the cluster")
        going_on = {address: each for address, each in self._hosts.items() if not each.is_over}
        # Other threads read the old mapping meanwhile.
        self._hosts = {
            address: going_on.get(address) or ActorHost(workers, address, name, self._plugins)
            for address, name in names.items()
        }

    def _leave(self, cause: str = "") -> None:
        hosts, workers, self._hosts, self._workers = self._hosts, self._workers, {}, None
        for each in hosts.values():
            each.end(cause)
        if workers:
            workers.close()


def _begin(work: Callable[[], None]) -> Thread:
    thread = Thread(target=copy_context().run, args=(work,), name="cluster", daemon=True)
    thread.start()
    return thread
