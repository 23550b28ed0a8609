"""A workspace's items as their files have them."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from wakeline.analytic.defining.draft import Draft, Shelf
from wakeline.analytic.defining.yaml_file import YamlFile
from wakeline.core.errors import ConfigError, WakelineError, suggest, unexpected
from wakeline.core.folders import KINDS, Kind, item_files
from wakeline.workspace.errors import NoSuchItemError
from wakeline.workspace.inputs import InputItem
from wakeline.workspace.keeping.keeper import Keeper
from wakeline.workspace.keeping.version import Version

log = logging.getLogger(__name__)

# Of each item's file, what changes when it is written.
Stamps = dict[Path, tuple[int, int, int]]


def stamps_of(root: Path) -> Stamps:
    stamps = {}
    for kind in KINDS:
        for path in item_files(root, kind).values():
            try:
                found = path.stat()
            except OSError:
                continue
            stamps[path] = found.st_mtime_ns, found.st_size, found.st_ino
    return stamps


class Items:
    def __init__(self, root: Path, make_keeper: Callable[[str], Keeper]) -> None:
        self._root, self._make_keeper = root, make_keeper
        self.feeds: dict[str, InputItem] = {}
        self.sources: dict[str, InputItem] = {}
        self.analytics: dict[str, Keeper] = {}
        # Those whose files are gone, until their processes are too.
        self.leaving: dict[str, Keeper] = {}
        self.stamps: Stamps = {}

    def names(self, kind: Kind) -> list[str]:
        return list(getattr(self, kind))

    def require(self, kind: Kind, name: str) -> None:
        if name not in (names := self.names(kind)):
            message = f"There is no {kind.removesuffix('s')} '{name}'."
            raise NoSuchItemError(message, hint=suggest(name, names))

    @property
    def shelf(self) -> Shelf:
        return {
            "feeds": {name: item.shelved for name, item in self.feeds.items()},
            "sources": {name: item.shelved for name, item in self.sources.items()},
        }

    def read(self, environment: Mapping[str, str], secrets: Mapping[str, str]) -> None:
        """One item's mistake touches no other, but for the analytics that name it."""
        self.stamps = stamps_of(self._root)
        self.feeds = self._inputs("feeds", self.feeds, environment)
        self.sources = self._inputs("sources", self.sources, environment)
        before, self.analytics, shelf = self.analytics, {}, self.shelf
        # Those that were there keep the names of their `http` feeds.
        files = item_files(self._root, "analytics")
        for name in sorted(files, key=lambda name: not (name in before and before[name].sound)):
            keeper = before.pop(name, None) or self.leaving.pop(name, None)
            keeper = keeper or self._make_keeper(name)
            try:
                version = Version(Draft(YamlFile(files[name]), shelf, environment), secrets)
                self._check_addresses(version)
                keeper.propose(version)
            except WakelineError as error:
                keeper.propose(error)
            except Exception as error:
                keeper.propose(ConfigError(unexpected(error)))
            self.analytics[name] = keeper
        self.analytics = dict(sorted(self.analytics.items()))
        for keeper in before.values():
            keeper.stop()
        self.leaving |= before

    def _inputs(
        self, kind: Kind, before: Mapping[str, InputItem], environment: Mapping[str, str]
    ) -> dict[str, InputItem]:
        items = {}
        for name, path in item_files(self._root, kind).items():
            item = items[name] = before.get(name) or InputItem(kind)
            known = item.problem
            item.read(path, environment)
            if item.error and item.problem != known:
                log.error("%s", item.error)
        return items

    def _check_addresses(self, version: Version) -> None:
        """Only one feed can be at /ingest/NAME."""
        taken = dict.fromkeys(self.feeds, "The workspace")
        for other in self.analytics.values():
            for each in other.versions:
                taken |= dict.fromkeys(each.pushed, f"The analytic '{other.name}'")
        for name in version.pushed & taken.keys():
            with version.definition.explaining():
                raise ConfigError(
                    f"{taken[name]} also has a feed called '{name}', for /ingest/{name}.",
                    "feeds",
                    name,
                    hint="Rename one, or keep it in feeds/ and name it with `from`.",
                )
