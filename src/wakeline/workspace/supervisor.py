"""Makes what runs agree with the items. Its caller takes turns at it."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from wakeline.connectors.http import HttpFeed
from wakeline.core.alarms import Alarms
from wakeline.core.clock import wall_time
from wakeline.core.connector import Feed, Recording
from wakeline.core.folders import STATE
from wakeline.core.schema import Key
from wakeline.store.checkpoints import state_folder
from wakeline.workspace.broken_feeds import BrokenFeeds
from wakeline.workspace.chores import Chores
from wakeline.workspace.hosting.feeds import Feeds, Wish
from wakeline.workspace.items import Items
from wakeline.workspace.keeping.keeper import Keeper
from wakeline.workspace.keeping.runs import RunHistory
from wakeline.workspace.keeping.scheduler import Scheduler
from wakeline.workspace.keeping.stranded import stranded_rows
from wakeline.workspace.keeping.watch import Watch
from wakeline.workspace.switches import Switches

TRIM_EVERY_S = 5.0
_RATE_EVERY_S = 1.0


class Supervisor:
    def __init__(
        self,
        root: Path,
        switches: Switches,
        runs: RunHistory,
        alarms: Alarms,
        clock: Callable[[], int],
        changed: Callable[[], None],
        scrub: Callable[[str, str], str],
    ) -> None:
        """`changed` is called, from any thread, when it is worth tending at once. `scrub` takes
        an analytic's name and a message, and leaves out its credentials."""
        self._switches, self._changed, self._chores = switches, changed, Chores()
        self.alarms, self._root, self._runs, self._scrub = alarms, root, runs, scrub
        self.watches: dict[str, Watch] = {}
        self.feeds = Feeds(root / STATE / "feeds", self._wake_readers)
        self.scheduler = Scheduler(runs, self._launch, clock)
        self.items = Items(root, self._new_keeper)
        self.broken_feeds = BrokenFeeds()
        # By feed, the analytics that read it now.
        self._reading: dict[str, list[Keeper]] = {}
        self._schedules: dict[str, object] = {}
        self._arranged_for: object = None
        self._has_kept = True
        self._trim_at = self._rate_at = 0.0

    def read_files(self, environment: Mapping[str, str], secrets: Mapping[str, str]) -> None:
        self.items.read(environment, secrets)
        for name, keeper in self.items.analytics.items():
            keeper.is_stopped = self._switches.is_stopped("analytics", name)
            keeper.life = self._switches.life_of(name)
        self.arrange()

    def arrange(self) -> None:
        """After anything has changed that says which feeds and schedules are on."""
        # If this fails, as on a full disk, the next tending does it again.
        self._arranged_for = None
        for name in self._schedules.keys() - self.items.analytics.keys():
            self.scheduler.pause(name)
            del self._schedules[name]
        keepers, wishes = self.items.analytics.values(), self._wishes()
        for key, wish in wishes.items():
            if (feed := self.feeds.hosted.get(key)) and feed.reads_otherwise(wish.feed):
                # They would misread the next rows. Their successors go on where they stop.
                for keeper in self._reading.get(key, ()):
                    if keeper.live and key in self.items.feeds:
                        keeper.live.process.stop_reading()
        self.feeds.arrange(wishes)
        self.broken_feeds = BrokenFeeds.among(self.items, self.feeds)
        for keeper in keepers:
            if not keeper.is_stopped:
                keeper.place_readers()
            self._schedule(keeper)
        started = {keeper.name for keeper in keepers if not keeper.is_stopped}
        for key, feed in self.feeds.hosted.items():
            # Rows wait for these, whether or not their processes are up.
            feed.reading = started
            for name in list(feed.readers.places):
                reader = self.items.analytics.get(name)
                if reader and reader.latest and not reader.may_read(key):
                    feed.readers.remove(name)
            # One that has lost its address to another is down, and not silent.
            has_lost = isinstance(feed.feed, HttpFeed) and self.feeds.pushed[feed.name] is not feed
            feed.switch(on=wishes[key].is_on and not has_lost)
        self._arranged_for = self._versions()
        self._keep_last_good()

    def tend(self) -> None:
        items = self.items
        for keeper in (*items.leaving.values(), *items.analytics.values()):
            with self._chores.apart(("analytics", keeper.name)):
                keeper.tend()
        items.leaving = {name: keeper for name, keeper in items.leaving.items() if keeper.attempts}
        self._note_who_reads()
        items.reconsider()
        if self._versions() != self._arranged_for:
            with self._chores.apart(self.arrange):
                self.arrange()
        with self._chores.apart(self.scheduler):
            self.scheduler.tick()
        self.watch()
        self._look_after_logs()

    def watch(self) -> None:
        """Bring each analytic's alarms up to date, and have them sent."""
        for name in self.watches.keys() - self.items.analytics.keys():
            # Its file is gone, which ends its alarms.
            with self._chores.apart(("alarms", name)), closing(self.watches[name].outputs):
                self.watches.pop(name).look(())
        for name, keeper in self.items.analytics.items():
            with self._chores.apart(("alarms", name)):
                if not (watch := self.watches.get(name)) or watch.keeper is not keeper:
                    watch = self._new_watch(keeper)
                watch.outputs.use(*self.items.alarm_outputs(name))
                watch.look(self.alarms.active.values())
                watch.outputs.tend()

    def close(self) -> None:
        """The alarms that are on stay so, for the next start."""
        with ThreadPoolExecutor() as threads:
            for watch in self.watches.values():
                threads.submit(watch.outputs.close)

    def _new_watch(self, keeper: Keeper) -> Watch:
        name = keeper.name
        if before := self.watches.get(name):
            before.outputs.close()
        folder = state_folder(self._root / "analytics" / f"{name}.yaml", None)
        scrub = partial(self._scrub, name)
        self.watches[name] = Watch(keeper, folder, self.feeds, self._runs, scrub)
        return self.watches[name]

    def _new_keeper(self, name: str) -> Keeper:
        keeper = Keeper(name, self.feeds, self.scheduler, self._changed)
        keeper.is_stopped = self._switches.is_stopped("analytics", name)
        return keeper

    def _keep_last_good(self) -> None:
        self._has_kept = False
        with self._chores.apart(self.items):
            self.items.keep_last_good()
            self._has_kept = True

    def _versions(self) -> object:
        keepers = self.items.analytics.values()
        return [(each.versions, each.in_force, each.last_good) for each in keepers]

    def _wishes(self) -> dict[str, Wish]:
        needs: dict[str, list[Set[Key]]] = defaultdict(list)
        wishes = {}
        for keeper in self.items.analytics.values():
            for version in keeper.versions:
                for name, key in version.hosted.items():
                    needs[key].append(version.needs[name])
                    if key != name:
                        definition, is_on = version.definition, not keeper.is_stopped
                        own = definition.feeds[name]
                        wishes[key] = Wish(own, definition, version.needs[name], is_on)
        for name, item in self.items.feeds.items():
            if item.checked and isinstance(feed := item.checked.component, Feed | Recording):
                common = frozenset.intersection(*map(frozenset, needs[name] or [set()]))
                is_on = not self._switches.is_stopped("feeds", name)
                wishes[name] = Wish(feed, item.checked.definition, common, is_on)
        return wishes

    def _schedule(self, keeper: Keeper) -> None:
        version = keeper.in_force
        # A file that is not valid at the server's start keeps its place in its schedule.
        if version is None and not keeper.is_stopped:
            return
        # A live version that it replaces has the state until it has stopped.
        is_held = keeper.is_stopped or keeper.live
        schedule = version.definition.schedule if version and not is_held else None
        if self._schedules.get(keeper.name, ()) != schedule:
            self.scheduler.set(keeper.name, schedule)
            self._schedules[keeper.name] = schedule

    def _launch(self, name: str, run_time: int) -> None:
        run = self.scheduler.running(name)
        assert run is not None
        self.items.analytics[name].launch(run)

    def _note_who_reads(self) -> None:
        reading = defaultdict(list)
        for keeper in self.items.analytics.values():
            for key in keeper.live.version.hosted.values() if keeper.live else ():
                reading[key].append(keeper)
        self._reading = dict(reading)

    def _wake_readers(self, key: str) -> None:
        for keeper in self._reading.get(key, ()):
            if live := keeper.live:
                live.process.wake()

    def _look_after_logs(self) -> None:
        now, feeds = time.monotonic(), self.feeds.hosted.values()
        if now >= self._rate_at:
            self._rate_at = now + _RATE_EVERY_S
            for feed in feeds:
                feed.note_rate()
        if now >= self._trim_at:
            self._trim_at = now + TRIM_EVERY_S
            keepers = {**self.items.leaving, **self.items.analytics}.values()
            started = {each.name for each in keepers if each.attempts or not each.is_stopped}
            with self._chores.apart(stranded_rows):
                known = {each.name for each in keepers}
                self.alarms.keep(["rows_stranded"], stranded_rows(self._root, known))
            for key, feed in self.feeds.hosted.items():
                with self._chores.apart(("feeds", key)):
                    feed.trim(wall_time(), started)
            if self.feeds.problems or not self._has_kept:
                # The disk may have room again, or a file may have been mended.
                self._arranged_for = None
