"""The tracks, events and incidents of a whole workspace, for those who watch it."""

import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from threading import Lock
from typing import NamedTuple

import polars as pl

from wakeline.core.columns import TIME, TRACK, X, Y
from wakeline.core.errors import RunError
from wakeline.core.folders import item_files
from wakeline.store.layers import Order, Query
from wakeline.workspace.activity.reading import Activity, activity_of
from wakeline.workspace.activity.tracks import Tracks
from wakeline.workspace.errors import NoSuchItemError
from wakeline.workspace.hosting.hosted_feed import HostedFeed
from wakeline.workspace.workspace import Workspace

_PATIENCE_S = 1.5
_PATH = {TIME: pl.Int64(), X: pl.Float64(), Y: pl.Float64()}


class FeedNews(NamedTuple):
    name: str
    # Whether the positions replace all that the watcher has.
    is_whole: bool
    tracks: int
    has_ids: bool
    positions: pl.DataFrame


class History(NamedTuple):
    # TIME, X and Y, oldest first.
    path: pl.DataFrame
    layer: str | None
    has_more: bool


class Overview:
    """Thread-safe. It has no thread, so it costs nothing while nobody asks."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._turn = workspace, Lock()
        self._tracks: dict[str, Tracks] = {}
        # Versions count only within one life of the server.
        self._life, self._version = secrets.token_hex(4), 0

    def news(self, cursor: str) -> tuple[list[FeedNews], str]:
        """The positions that follow a cursor. All, after one that this server did not give."""
        life, _, number = cursor.partition(".")
        after = int(number[:18]) if life == self._life and number.isdecimal() else 0
        with self._turn:
            known = {name: self._current(name) for name in self._workspace.feed_names()}
            self._tracks = {name: tracks for name, tracks in known.items() if tracks}
            news = [
                FeedNews(name, after < it.first_version, it.count, it.has_ids, it.positions(after))
                for name, it in self._tracks.items()
            ]
            return news, f"{self._life}.{self._version}"

    def latest_row(self, feed: str, track: str) -> pl.DataFrame:
        with self._turn:
            if (tracks := self._current(feed)) is None:
                raise _no_feed(feed)
            self._tracks[feed] = tracks
            return tracks.latest_row(track)

    def activities(self) -> Iterator[tuple[str, Activity]]:
        """By analytic. One whose state cannot be read says so in its own status."""
        for name in item_files(self._workspace.root, "analytics"):
            with (
                suppress(RunError, NoSuchItemError),
                activity_of(self._workspace.state_folder(name)) as activity,
            ):
                if activity:
                    yield name, activity

    def visits(self, feed: str, track: str) -> Iterator[pl.DataFrame]:
        deadline = time.monotonic() + _PATIENCE_S
        for name, activity in self.activities():
            yield activity.visits(feed, track, deadline).with_columns(analytic=pl.lit(name))

    def history(self, feed: str, track: str, most: int) -> History:
        """The latest positions: from a layer that has them, then from the feed's log."""
        if (hosted := self._workspace.feed(feed)) is None:
            raise _no_feed(feed)
        layer, stored = self._stored(feed, track, most + 1)
        # A layer may be behind the log, as it is after a `delay`.
        logged, has_more = _logged(hosted, track, most + 1, stored[TIME].first())
        path = pl.concat([stored, logged]).unique(TIME, maintain_order=True).sort(TIME)
        return History(path.tail(most), layer, has_more or path.height > most)

    def _stored(self, feed: str, track: str, most: int) -> tuple[str | None, pl.DataFrame]:
        """Newest first."""
        query = Query(
            where=pl.col(X).is_not_null(),
            tracks=[track],
            fields=(),
            order=[Order(TIME, descending=True)],
            limit=most,
            deadline=time.monotonic() + _PATIENCE_S,
        )
        for name in [name for _, each in self.activities() for name in each.histories(feed)]:
            with suppress(RunError):
                layer = self._workspace.layers.open(name)
                has_paths = layer and {TRACK, *_PATH} <= layer.info().schema.columns.keys()
                if layer and has_paths and (rows := layer.select(query)).height:
                    return name, rows.select(*_PATH).drop_nulls()
        return None, pl.DataFrame(schema=_PATH)

    def _current(self, name: str) -> Tracks | None:
        if (feed := self._workspace.feed(name)) is None:
            return None
        self._version += 1
        tracks = self._tracks.get(name)
        # A feed that is edited has its log closed, maybe just now.
        with suppress(RunError):
            if not (tracks and tracks.follows(feed)):
                return Tracks(feed, self._version)
            tracks.catch_up(self._version)
        return tracks


def _no_feed(name: str) -> NoSuchItemError:
    hint = "An analytic's own feed is not on the map if it ends. Make it the workspace's."
    message = f"The server keeps no rows of a feed '{name}'."
    return NoSuchItemError(message, hint=hint if "/" in name else "")


def _logged(feed: HostedFeed, track: str, most: int, since: object) -> tuple[pl.DataFrame, bool]:
    """A track's positions back to a time, and whether time ran out before they were all read."""
    parts, deadline = [pl.DataFrame(schema=_PATH)], time.monotonic() + _PATIENCE_S
    for table in feed.backwards():
        if {TRACK, *_PATH} <= set(table.rows.columns):
            parts.append(table.rows.filter(pl.col(TRACK) == track).select(*_PATH).drop_nulls())
        if sum(map(len, parts)) >= most or (since is not None and (parts[-1][TIME] <= since).any()):
            break
        if time.monotonic() > deadline:
            return pl.concat(parts), True
    return pl.concat(parts), False
