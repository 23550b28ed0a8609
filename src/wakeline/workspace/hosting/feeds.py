"""Keeps the feeds that the server runs in line with what its items ask for."""

import shutil
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

from wakeline.analytic.defining.definition import Definition
from wakeline.connectors.http import HttpFeed
from wakeline.core.alarms import Alarm
from wakeline.core.clock import wall_time
from wakeline.core.connector import Feed, Recording
from wakeline.core.errors import WakelineError
from wakeline.core.schema import Key
from wakeline.workspace.hosting.hosted_feed import HostedFeed
from wakeline.workspace.keeping.messages import News
from wakeline.workspace.status import Problem


@dataclass(frozen=True)
class Wish:
    feed: Feed | Recording
    definition: Definition
    # What all of its analytics need. A key that only some need must not cost the others a row.
    needs: Set[Key]
    is_on: bool


class Feeds:
    """A feed goes by its name, or by ANALYTIC/NAME if it is an analytic's own."""

    def __init__(self, folder: Path, wake: Callable[[str], None]) -> None:
        self._folder, self._wake = folder, wake
        # Replaced, never changed, so that any thread may read them.
        self.hosted: Mapping[str, HostedFeed] = {}
        self.pushed: Mapping[str, HostedFeed] = {}
        # Of those that could not be opened or changed.
        self.problems: dict[str, Problem] = {}

    def path_of(self, key: str) -> Path:
        *owner, name = (quote(part, safe="") for part in key.split("/"))
        return self._folder.joinpath(*owner, f"{name}.sqlite")

    def arrange(self, wishes: Mapping[str, Wish]) -> None:
        """Open, change and close feeds. New ones stay off, so that readers can be placed."""
        before, hosted, self.problems = self.hosted, {}, {}
        for key, wish in wishes.items():
            feed = before.get(key)
            try:
                name = key.rpartition("/")[2]
                feed = feed or HostedFeed(name, self.path_of(key), partial(self._wake, key))
                feed.configure(wish.feed, wish.definition, wish.needs)
            except WakelineError as error:
                self.problems[key] = Problem.of(error)
            if feed and feed.feed:
                hosted[key] = feed
            elif feed:
                feed.close()
        self.hosted = hosted
        # The workspace's own come last, and so win.
        ranked = sorted(hosted, key=lambda key: ("/" not in key, wishes[key].is_on))
        self.pushed = {
            hosted[key].name: hosted[key]
            for key in ranked
            if isinstance(hosted[key].feed, HttpFeed)
        }
        for key in before.keys() - hosted.keys():
            before[key].close()

    def delete(self, name: str) -> None:
        """The log of a feed that is closed."""
        for ending in ("", "-wal", "-shm"):
            Path(f"{self.path_of(name)}{ending}").unlink(missing_ok=True)

    def forget_reader(self, analytic: str) -> None:
        """Its places in the workspace's feeds, and its own feeds' logs."""
        for feed in self.hosted.values():
            feed.readers.remove(analytic)
        shutil.rmtree(self.path_of(f"{analytic}/any").parent, ignore_errors=True)

    def news(self, names: Mapping[str, str]) -> News:
        """For an analytic, which has its own names for the feeds."""
        feeds = {name: self.hosted.get(key) for name, key in names.items()}
        down = {name for name, feed in feeds.items() if feed is None or feed.is_down}
        alarms = [
            replace(alarm, cause=feed.mask(alarm.cause))
            for feed in filter(None, feeds.values())
            for alarm in list(feed.alarms.active.values())
        ]
        gone = "It is gone from the workspace, or cannot be opened."
        alarms += [Alarm("feed_down", n, gone, wall_time()) for n, f in feeds.items() if f is None]
        return News(down, alarms)
