"""A running workspace: what the HTTP server and the commands talk to.

Any thread may use it. One lock guards the `Supervisor`, which does the work, and a thread tends
that. What ingest asks for takes no lock, so that no sender waits for an edit or a slow worker.
"""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from threading import Event, RLock, Thread
from typing import Self

import polars as pl
from filelock import FileLock, Timeout

from wakeline.analytic.config.definition import Draft
from wakeline.analytic.config.yaml_file import YamlFile
from wakeline.analytic.planning.live_sources import longest_load_s
from wakeline.analytic.schedule import Schedule
from wakeline.connectors.local_files import Stamps, parts_of, stamps_of
from wakeline.core import heap
from wakeline.core.alarms import Alarms
from wakeline.core.clock import wall_time
from wakeline.core.errors import ConfigError, RunError, suggest
from wakeline.core.folders import DATA, KINDS, LAYERS, STATE, Kind
from wakeline.core.schema import Schema
from wakeline.core.units import SECOND
from wakeline.engine.clock_steps import ClockKeeper
from wakeline.feeds.host import HostedFeed
from wakeline.plugin.inputs import Feed
from wakeline.plugin.receiving import Inbox
from wakeline.store.layers import Layers
from wakeline.store.state import STATE_FILE
from wakeline.workspace.errors import ConflictError, NoSuchItemError
from wakeline.workspace.renaming import Renaming
from wakeline.workspace.reports import status_of
from wakeline.workspace.scheduler import RUNS_FILE, Run, RunHistory
from wakeline.workspace.secrets import Secrets
from wakeline.workspace.status import ItemStatus
from wakeline.workspace.supervisor import PeriodicTasks, Supervisor
from wakeline.workspace.switches import Switches
from wakeline.workspace.worker.messages import Tapped

_TEND_EVERY_S = 0.5
_MAINTAIN_EVERY_S = 3.0
_TRIM_EVERY_S = 30.0


class Workspace:
    def __init__(self, root: Path, clock: Callable[[], int] = wall_time) -> None:
        """`clock` is what schedules go by."""
        self.root, self._lock = root.resolve(), RLock()
        self._changed, self._closing = Event(), Event()
        self._threads: list[Thread] = []
        self._seen: Stamps = {}
        self._tasks = PeriodicTasks()
        # Of the server itself. They reach the alarm outputs of every analytic that is not stopped.
        self.alarms = Alarms()
        state = self.root / STATE
        with ExitStack() as held:
            held.enter_context(_only_server(root))
            self._clock = held.enter_context(closing(ClockKeeper(state)))
            self.secrets = Secrets(self.root)
            self.layers = Layers(self.root / LAYERS, self.alarms)
            self.runs = held.enter_context(closing(RunHistory(state / RUNS_FILE)))
            switches = held.enter_context(closing(Switches(state / "workspace.sqlite")))
            self._supervisor = Supervisor(
                self.root, switches, self.runs, self.alarms, clock, self._changed.set
            )
            self._items, self._feeds = self._supervisor.items, self._supervisor.feeds
            self.alerts = self._supervisor.alerts
            self._held = held.pop_all()

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        self.reload()
        with self._lock:
            self._supervisor.review_alarms()
        tasks = (
            (self._tend, self._changed, _TEND_EVERY_S),
            (self._maintain_layers, self._closing, _MAINTAIN_EVERY_S),
            (self.alerts.prune, self._closing, _MAINTAIN_EVERY_S),
            (heap.trim, self._closing, _TRIM_EVERY_S),
        )
        self._threads = [Thread(target=self._repeat, args=each, daemon=True) for each in tasks]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closing.set()
        self._changed.set()
        for thread in self._threads:
            thread.join()
        with self._lock, self._held:
            self._supervisor.close()
            self.layers.close()

    def reload(self) -> None:
        """Take up the files and the secrets as they are now."""
        with self._lock:
            self._supervisor.read_files(self.environment(), self.secrets.variables())
        self._changed.set()

    def environment(self) -> Mapping[str, str]:
        return {**os.environ, **self.secrets.variables()}

    def draft(self, name: str, text: str) -> Draft:
        """An analytic as it would be, if its file held this text."""
        file = YamlFile(self._items.file_of(name), text)
        with self._lock:
            return Draft(file, self._items.shared, self.environment())

    def check_files(self, draft: Draft) -> None:
        """Refuses an analytic that would write a file of another."""
        with self._lock:
            self._items.check_files(draft)

    def statuses(self) -> list[ItemStatus]:
        with self._lock:
            return [self.status(kind, name) for kind in KINDS for name in self._items.names(kind)]

    def status(self, kind: Kind, name: str) -> ItemStatus:
        with self._lock:
            self._items.require(kind, name)
            return status_of(self._supervisor, kind, name, self.layers.expired_on_arrival)

    def start_item(self, kind: Kind, name: str, *, fresh: bool = False) -> None:
        """A batch analytic with no schedule runs once. With `fresh`, an analytic is as new."""
        with self._lock:
            self.reload()
            self._supervisor.start(kind, name, fresh=fresh)
        self._changed.set()

    def stop_item(self, kind: Kind, name: str) -> None:
        """It stays stopped when the server starts again."""
        with self._lock:
            self._supervisor.stop(kind, name)
        self._changed.set()

    def run_now(self, name: str, at: int | None = None) -> Run:
        with self._lock:
            return self._supervisor.run_now(name, at)

    def schedule_warnings(self, name: str, schedule: Schedule | None) -> list[str]:
        with self._lock:
            return self._supervisor.scheduler.warnings(name, schedule)

    def forget(self, kind: Kind, name: str) -> None:
        """Delete all that is kept for an item whose file is gone, but for the layers it wrote."""
        with self._lock:
            self.reload()
            self._supervisor.forget(kind, name)

    def rename(self, renaming: Renaming) -> None:
        with self._lock:
            try:
                self._supervisor.begin_renaming(renaming)
            finally:
                self.reload()

    def has_state(self, analytic: str) -> bool:
        """Or is about to."""
        with self._lock:
            has_workers = bool(self._items.deployment(analytic).workers)
        return has_workers or (self.state_folder(analytic) / STATE_FILE).exists()

    def receiver(self, name: str) -> tuple[Feed, Inbox | None] | None:
        """Of /ingest/NAME. It never blocks."""
        hosted = self._feeds.pushed.get(name)
        feed = hosted.feed if hosted else None
        if hosted and isinstance(feed, Feed):
            return feed, hosted.inbox
        # A sender should try a broken feed again, as it does a stopped one.
        broken = self._supervisor.broken_feeds
        if known := broken.known.get(name):
            return known, None
        return (Feed(), None) if broken.may_include(name) else None

    def is_unknowable(self, name: str) -> bool:
        """Whether /ingest/NAME may be a feed in a file that has never been valid, so that nobody
        can tell which token is right. It never blocks."""
        return name not in self._feeds.pushed and self._supervisor.broken_feeds.may_include(name)

    def feed(self, name: str) -> HostedFeed | None:
        """One of the workspace's, or as ANALYTIC/NAME an analytic's own."""
        return self._feeds.hosted.get(name)

    def feed_names(self) -> list[str]:
        return sorted(self._feeds.hosted)

    def redact(self, text: str) -> str:
        """Without the values of the feeds' variables."""
        for feed in self._feeds.hosted.values():
            text = feed.redact(text)
        return text

    def tap(self, analytic: str, step: str, after: int | None) -> Tapped:
        """No rows while it is stopped or between two versions, which is no fault of the asker."""
        with self._lock:
            deployment = self._items.deployment(analytic)
            live, version = deployment.live, deployment.current
        if version and not version.definition.is_live:
            raise ConflictError("Only a live analytic can be tapped.")
        if live and live.progress:
            if step not in (steps := live.progress.steps):
                raise NoSuchItemError(f"There is no step '{step}'.", hint=suggest(step, steps))
            with suppress(ConflictError):
                return live.tap(step, after)
        return Tapped(pl.DataFrame(), Schema({}), after or 0, 0)

    def state_folder(self, analytic: str) -> Path:
        return self._items.state_folder(analytic)

    def source_changed(self, name: str) -> None:
        """The file of one of the workspace's sources has. See `file_changed`."""
        with self._lock:
            checked = self._items.sources[name].checked if name in self._items.sources else None
        if checked and (location := checked.component.reads()):
            self.file_changed(location.path)

    def file_changed(self, file: Path) -> None:
        """It is whole, and counts for every row that comes after this call has returned.

        Rows go on meeting the old one while it is loaded, for as long as this call waits at most.
        """
        patience = longest_load_s(stamps_of(parts_of(file)))
        counts_by = wall_time() + round(patience * SECOND)
        deadline = time.monotonic() + patience
        with self._lock:
            confirmations = [
                live.load_again(sources, counts_by)
                for deployment in self._items.analytics.values()
                # A worker that is not live yet looks at its files before its first step.
                if (live := deployment.live) and (sources := live.version.sources_in(file))
            ]
        # One that takes longer is in a step whose rows are fixed, and hears before the next.
        for confirmed in confirmations:
            confirmed.wait(deadline - time.monotonic())

    def _tend(self) -> None:
        self._changed.clear()
        # A file that is still being written is left alone until it has been still for a moment.
        before, self._seen = self._seen, self._items.current_stamps()
        with self._lock:
            if step := self._clock.review(self.alarms):
                self._follow_clock(step)
            if self._seen == before and self._seen != self._items.stamps:
                with self._tasks.isolated(self.reload):
                    self.reload()
            self._supervisor.tend()

    def _maintain_layers(self) -> None:
        self.layers.maintain(wall_time())

    def _follow_clock(self, step: int) -> None:
        """A process keeps the clock that it started with, so live analytics start again."""
        deployments = self._items.analytics.values()
        for deployment in deployments:
            deployment.restart()
        # By the old clock, a row that is received by the new one would be dated too far ahead.
        for deployment in deployments:
            deployment.stop_reading()
        self._clock.follow(step)
        self._supervisor.pool.retire()

    def _repeat(self, task: Callable[[], None], called: Event, every_s: float) -> None:
        while not self._closing.is_set():
            with self._tasks.isolated(task):
                task()
            if not self._closing.is_set():
                called.wait(every_s)


def _only_server(root: Path) -> ExitStack:
    if not root.is_dir():
        raise ConfigError(f"There is no folder '{root}'.", hint="Make it: an empty one will do.")
    held = ExitStack()
    try:
        (root / STATE).mkdir(mode=0o700, exist_ok=True)
        for name in (*KINDS, DATA):
            (root / name).mkdir(exist_ok=True)
        held.enter_context(FileLock(root / STATE / "lock", timeout=0, thread_local=False))
    except Timeout:
        raise RunError(f"Another server is using '{root}'.") from None
    except OSError as error:
        raise RunError(f"Cannot write in '{root}': {error.strerror}.") from None
    return held
