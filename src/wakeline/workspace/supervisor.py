"""Makes what runs agree with the items' files, and with what the user has started and stopped.

- An analytic has its place in a feed before that feed is switched on, so it misses no row.
- `arrange` may be repeated at any time. If it fails, as on a full disk, the next `tend` repeats it.
- Trouble with one item holds up no other.

Not thread-safe: `Workspace` holds the lock. Only `_wake_subscribers` runs on the feeds' threads.
"""

import logging
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from wakeline.core.alarms import Alarms
from wakeline.core.clock import wall_time
from wakeline.core.errors import WakelineError, unexpected
from wakeline.core.folders import KINDS, STATE, Kind
from wakeline.core.schema import Key
from wakeline.feeds.host import FeedHost, FeedSpec
from wakeline.plugin.inputs import Feed, Recording
from wakeline.workspace.alerts import AlertDesk
from wakeline.workspace.credentials import saved_redactor
from wakeline.workspace.deploy.alarms import AlarmMonitor, stranded_rows
from wakeline.workspace.deploy.deployment import Deployment
from wakeline.workspace.deploy.pool import Pool
from wakeline.workspace.errors import ConflictError
from wakeline.workspace.feeds import BrokenFeeds
from wakeline.workspace.items import Items
from wakeline.workspace.renaming import Renaming, finish_renaming
from wakeline.workspace.scheduler import Run, RunHistory, Scheduler
from wakeline.workspace.switches import Switches

log = logging.getLogger(__name__)

TRIM_EVERY_S = 5.0
_RATE_EVERY_S = 1.0


class PeriodicTasks:
    """Work that the server does again and again. One task that fails holds up no other."""

    def __init__(self) -> None:
        self._errors: dict[Hashable, str] = {}

    @contextmanager
    def isolated(self, task: Hashable) -> Iterator[None]:
        """An error inside is logged, unless it is the one that this task last had."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, WakelineError) else unexpected(error)
            if cause != self._errors.get(task):
                log.error("%s", cause)
            self._errors[task] = cause
        else:
            self._errors.pop(task, None)

    def has_failed(self, task: Hashable) -> bool:
        return task in self._errors


class Supervisor:
    def __init__(
        self,
        root: Path,
        switches: Switches,
        runs: RunHistory,
        alarms: Alarms,
        clock: Callable[[], int],
        changed: Callable[[], None],
    ) -> None:
        """`alarms` are the server's own. `changed` is called, from any thread, when it is worth
        tending at once."""
        self._root, self._switches, self._runs = root, switches, runs
        self.alarms, self._tasks = alarms, PeriodicTasks()
        self.feeds = FeedHost(root / STATE / "feeds", self._wake_subscribers)
        self.pool = Pool(self.feeds, changed)
        self.broken_feeds = BrokenFeeds()
        self.alerts = AlertDesk(root)
        self.scheduler = Scheduler(runs, self._launch, clock)
        self.items = Items(root, self._new_deployment)
        self.monitors: dict[str, AlarmMonitor] = {}
        # By feed, the deployments whose live workers read it.
        self._subscribed: Mapping[str, list[Deployment]] = {}
        # By analytic, what the scheduler was last told.
        self._schedules: dict[str, object] = {}
        self._arranged_for: object = None
        self._trim_at = self._rate_at = 0.0

    def close(self) -> None:
        """The alarms that are on stay so, for the next start."""
        self.scheduler.is_closing = True
        for deployment in self.items.deployments:
            deployment.stop()
        for deployment in self.items.deployments:
            with self._tasks.isolated(("analytics", deployment.name)):
                deployment.join()
        self.pool.close()
        with ThreadPoolExecutor() as threads:
            for monitor in self.monitors.values():
                threads.submit(monitor.outputs.close)
            threads.submit(self.alerts.close)
        self.feeds.arrange({})

    # What the user asks for.

    def read_files(self, environment: Mapping[str, str], secrets: Mapping[str, str]) -> None:
        finish_renaming(self._root, self._switches, self._runs)
        self.items.read(environment, secrets)
        for name, deployment in self.items.analytics.items():
            # Its file was gone for a moment.
            if deployment.is_stopped and not self._switches.is_stopped("analytics", name):
                deployment.start()
        self.arrange()
        for deployment in self.items.analytics.values():
            if (version := deployment.latest) and version.definition.path:
                for output in version.definition.outputs.values():
                    output.redefined(version.definition.path)

    def start(self, kind: Kind, name: str, *, fresh: bool) -> None:
        deployment = self._switchable(kind, name)
        self._switches.start(kind, name)
        if deployment:
            deployment.start()
        elif (feed := self.feeds.hosted.get(name)) and feed.error:
            # So that it is switched on anew.
            feed.switch(on=False)
        if deployment and fresh:
            if deployment.run:
                raise ConflictError(f"'{name}' is running.", hint="Stop it first.")
            deployment.start_fresh()
            deployment.state_epoch = self._switches.new_state_epoch(name)
        self.arrange()
        if deployment and deployment.in_force and not deployment.in_force.runs_by_itself:
            self.run_now(name, None)

    def stop(self, kind: Kind, name: str) -> None:
        deployment = self._switchable(kind, name)
        self._switches.stop(kind, name)
        if deployment:
            deployment.stop()
        self.arrange()

    def run_now(self, name: str, at: int | None) -> Run:
        deployment = self.items.deployment(name)
        if deployment.latest is None:
            raise ConflictError(f"The analytic is not valid. {deployment.file_problem}")
        definition = deployment.latest.definition
        if definition.is_live or deployment.live:
            raise ConflictError("A live analytic has no runs.", hint="Start it instead.")
        adds_up = definition.spans and any(each.adds_up for each in definition.outputs.values())
        return self.scheduler.run_now(name, at, definition.schedule if adds_up else None)

    def forget(self, kind: Kind, name: str) -> None:
        if name in self.items.names(kind):
            raise ConflictError(f"'{name}' still has a file.")
        self._switches.forget(kind, name)
        if kind == "feeds":
            self.feeds.delete(name)
        elif kind == "analytics":
            if deployment := self.items.leaving.pop(name, None):
                deployment.join()
            self.review_alarms()
            self.feeds.unsubscribe(name)
            self._runs.forget(name)
            shutil.rmtree(self.items.state_folder(name), ignore_errors=True)

    def begin_renaming(self, renaming: Renaming) -> None:
        """Lets go of all that the item has open. `read_files` does the rest."""
        kind, old, new = renaming.kind, renaming.old, renaming.new
        deployment = self.items.deployment(old) if kind == "analytics" else None
        users = [each for name, each in self.items.analytics.items() if name in renaming.texts]
        for each in [deployment] if deployment else users:
            if each.run:
                raise ConflictError(f"'{each.name}' is in a run.", hint="Wait until it has ended.")
        # What an item that was removed on disk has left under the new name.
        self.forget(kind, new)
        for feed in self.feeds.hosted.values() if deployment else ():
            if place := feed.subscribers.places.get(old):
                feed.subscribers.place(new, place)
        renaming.begin(self._root)
        if deployment:
            deployment.stop()
            deployment.join()
            del self.items.analytics[old]
            if monitor := self.monitors.pop(old, None):
                monitor.outputs.close()
            for feed in self.feeds.hosted.values():
                feed.subscribers.remove(old)
        elif kind == "feeds":
            del self.items.feeds[old]
        # Their workers have the log open, and no version that names the old item can run again.
        for user in users:
            user.stop()
        for user in users:
            user.join()
            user.latest = user.last_good = None
        # Until its feeds are open again, their senders are told to try again.
        self.broken_feeds = BrokenFeeds(self.broken_feeds.known, None)
        self.feeds.arrange(self._feed_specs())

    def _switchable(self, kind: Kind, name: str) -> Deployment | None:
        self.items.require(kind, name)
        if kind == "sources":
            raise ConflictError(
                "A source does not run. It is loaded by the analytics that name it."
            )
        return self.items.analytics[name] if kind == "analytics" else None

    # Which feeds and schedules are on.

    def arrange(self) -> None:
        self._arranged_for = None
        specs = self._feed_specs()
        self._stop_misreading(specs)
        self.feeds.arrange(specs)
        self.broken_feeds = BrokenFeeds.among(self.items, self.feeds)
        self._switch_feeds(specs)
        self._set_schedules()
        self._arranged_for = self._versions()
        with self._tasks.isolated("last good"):
            self.items.keep_last_good()

    def _versions(self) -> object:
        """What `arrange` goes by, as far as it changes without being told to."""
        deployments = self.items.analytics.values()
        return [(each.versions, each.in_force, each.last_good) for each in deployments]

    def _feed_specs(self) -> dict[str, FeedSpec]:
        needs: dict[str, list[Set[Key]]] = defaultdict(list)
        specs = {}
        for deployment in self.items.analytics.values():
            for version in deployment.versions:
                definition, is_on = version.definition, not deployment.is_stopped
                for name, key in version.hosted.items():
                    needs[key].append(version.needs[name])
                    if ("feeds", name) not in definition.borrowed:
                        own = definition.feeds[name]
                        specs[key] = FeedSpec(own, definition, version.needs[name], is_on)
        for name, item in self.items.feeds.items():
            if item.checked and isinstance(feed := item.checked.component, Feed | Recording):
                common = frozenset.intersection(*map(frozenset, needs[name] or [set()]))
                is_on = not self._switches.is_stopped("feeds", name)
                specs[name] = FeedSpec(feed, item.checked.definition, common, is_on)
        return specs

    def _stop_misreading(self, specs: Mapping[str, FeedSpec]) -> None:
        """Before a shared feed logs rows in another form. The next workers go on from there."""
        for name in self.items.feeds.keys() & specs.keys():
            if (feed := self.feeds.hosted.get(name)) and feed.reads_otherwise(specs[name].feed):
                for deployment in self._subscribed.get(name, ()):
                    deployment.stop_reading()

    def _switch_feeds(self, specs: Mapping[str, FeedSpec]) -> None:
        analytics = self.items.analytics
        started = {name for name, each in analytics.items() if not each.is_stopped}
        for name in started:
            analytics[name].subscribe()
        for key, feed in self.feeds.hosted.items():
            # Rows wait for these, whether or not their workers are up.
            feed.started = started
            for name in feed.subscribers.places.keys() & analytics.keys():
                if analytics[name].latest and not analytics[name].may_read(key):
                    feed.subscribers.remove(name)
            # One that has lost its address to another is down, and not silent.
            is_pushed = isinstance(feed.feed, Feed) and feed.feed.is_pushed
            has_lost = is_pushed and self.feeds.pushed[feed.name] is not feed
            feed.switch(on=specs[key].is_on and not has_lost)

    def _set_schedules(self) -> None:
        for name in self._schedules.keys() - self.items.analytics.keys():
            self.scheduler.pause(name)
            del self._schedules[name]
        for name, deployment in self.items.analytics.items():
            version = deployment.in_force
            # A file that is not valid at the server's start keeps its place in its schedule.
            if version is None and not deployment.is_stopped:
                continue
            # A live version that it replaces has the state until it has ended.
            is_held = deployment.is_stopped or deployment.live
            schedule = version.definition.schedule if version and not is_held else None
            if self._schedules.get(name, ()) != schedule:
                self.scheduler.set(name, schedule)
                self._schedules[name] = schedule

    # Periodic tasks.

    def tend(self) -> None:
        """About twice a second, and whenever `changed` was called."""
        items = self.items
        with self._tasks.isolated("pool"):
            self.pool.tend()
        for deployment in items.deployments:
            with self._tasks.isolated(("analytics", deployment.name)):
                deployment.tend()
        items.leaving = {name: each for name, each in items.leaving.items() if each.workers}
        self._note_subscriptions()
        items.reconsider()
        if self._versions() != self._arranged_for:
            with self._tasks.isolated("arrange"):
                self.arrange()
        with self._tasks.isolated("schedules"):
            self.scheduler.tick()
        with self._tasks.isolated("alerts"):
            self.alerts.follow({n: d.current for n, d in items.analytics.items() if d.current})
            self.alerts.review()
        self.review_alarms()
        now = time.monotonic()
        if now >= self._rate_at:
            self._rate_at = now + _RATE_EVERY_S
            for feed in self.feeds.hosted.values():
                feed.note_rate()
        if now >= self._trim_at:
            self._trim_at = now + TRIM_EVERY_S
            self._tidy_disk()

    def review_alarms(self) -> None:
        """Bring each analytic's alarms up to date, and have them sent."""
        for name in self.monitors.keys() - self.items.analytics.keys():
            # Its file is gone, which ends its alarms.
            with self._tasks.isolated(("alarms", name)), closing(self.monitors[name].outputs):
                self.monitors.pop(name).review(())
        for name, deployment in self.items.analytics.items():
            with self._tasks.isolated(("alarms", name)):
                monitor = self._monitor_of(deployment)
                monitor.outputs.use(*self.items.alarm_outputs(name))
                monitor.review([*self.alarms.active.values(), *self.alerts.alarms.get(name, ())])
                monitor.outputs.tend()

    def _tidy_disk(self) -> None:
        deployments = self.items.deployments
        with self._tasks.isolated("stranded rows"):
            known = {each.name for each in deployments}
            self.alarms.keep(["rows_stranded"], stranded_rows(self._root, known))
        reading = {each.name for each in deployments if each.workers or not each.is_stopped}
        for key, feed in self.feeds.hosted.items():
            with self._tasks.isolated(("feeds", key)):
                feed.trim(wall_time(), reading)
        if self.feeds.errors or self._tasks.has_failed("last good"):
            # The disk may have room again, or a file may have been mended.
            self._arranged_for = None

    def _note_subscriptions(self) -> None:
        subscribed = defaultdict(list)
        for deployment in self.items.analytics.values():
            for key in deployment.live.version.hosted.values() if deployment.live else ():
                subscribed[key].append(deployment)
        self._subscribed = subscribed

    def _wake_subscribers(self, feed: str) -> None:
        for deployment in self._subscribed.get(feed, ()):
            if live := deployment.live:
                live.wake()

    def _monitor_of(self, deployment: Deployment) -> AlarmMonitor:
        name = deployment.name
        if monitor := self.monitors.get(name):
            if monitor.deployment is deployment:
                return monitor
            monitor.outputs.close()
        folder, redact = self.items.state_folder(name), partial(self._redact, name)
        self.monitors[name] = AlarmMonitor(deployment, folder, self.feeds, self._runs, redact)
        return self.monitors[name]

    def _redact(self, analytic: str, text: str) -> str:
        """An analytic's trouble may quote its own file, or that of a feed or source."""
        for kind in KINDS:
            for name in [analytic] if kind == "analytics" else self.items.names(kind):
                text = saved_redactor(self._root, kind, name)(text)
        return text

    def _new_deployment(self, name: str) -> Deployment:
        spawn, is_stopped = self.pool.start, self._switches.is_stopped("analytics", name)
        deployment = Deployment(name, self.feeds, self.scheduler, spawn, is_stopped=is_stopped)
        deployment.state_epoch = self._switches.state_epochs.get(name)
        return deployment

    def _launch(self, name: str, run_time: int) -> None:
        run = self.scheduler.running(name)
        assert run is not None
        self.items.analytics[name].launch(run)
