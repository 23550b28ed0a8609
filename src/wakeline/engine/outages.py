"""When rows could not arrive. Such time is no silence of the tracks that come on that feed.

An outage is a span of processing time in which a feed, or the whole analytic, was down. Each piece
of state adds up the outages of its inputs as its downtime, and measures silence less that. A step
never holds rows from both before and after the start of an outage: see `Outages.horizon`.
"""

from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from wakeline.core.kernel import Ints, frozen
from wakeline.core.units import NEVER, SECOND

# The feed of an outage in which the analytic itself was down.
EVERY_FEED = ""
# How long the rest of a backlog is waited for, before an old position counts as the last known.
BACKLOG_WAIT = 5 * SECOND

_NO_TIMES = frozen(np.zeros(0, np.int64))

# By piece of state that counts silence: the inputs that break it, and how much later.
Listeners = Mapping[str, tuple[Set[str], int]]


class Downtime(NamedTuple):
    """What one piece of state has felt of outages, by the end of a step."""

    # All the downtime so far: first of any of its inputs, and then of each of `feeds`.
    totals: Ints
    # When each of those last grew.
    ends: Ints
    # A feed keeps its place for the life of the state.
    feeds: tuple[str, ...] = ()
    # The last time that the analytic itself was down.
    stopped: int = -NEVER
    resumed: int = -NEVER
    # For a replay or a shard, which has few of the tracks: when any had a row logged in that stop.
    logged: Ints = _NO_TIMES

    @classmethod
    def of(cls, total: int) -> "Downtime":
        return cls(_array([total]), _array([-NEVER]))


class Outages:
    """Below a delay, an outage is felt that much later, so each is kept until it has been."""

    def __init__(self, saved: dict[str, Any]) -> None:
        # Each is a feed, a start and an end.
        self._spans: list[list[Any]] = saved.get("outages", [])
        # By the name of a piece of state, all the downtime that it has been through.
        self.downtime: dict[str, int] = saved.get("downtime", {})
        self._by_feed: dict[str, int] = dict(saved.get("feed downtime", ()))
        self._listeners: Listeners = {}
        self._lags: set[int] = set()
        self.felt: dict[str, Downtime] = {}

    @property
    def saved(self) -> dict[str, Any]:
        by_feed = [list(each) for each in self._by_feed.items()]
        return {"outages": self._spans, "downtime": self.downtime, "feed downtime": by_feed}

    @property
    def has_spans(self) -> bool:
        return bool(self._spans)

    def saved_at(self, now: int) -> dict[str, Any]:
        """A copy whose times are relative to one of the clock."""
        spans = [[feed, start - now, end - now] for feed, start, end in self._spans]
        return self.saved | {"outages": spans, "downtime": dict(self.downtime)}

    @classmethod
    def of(cls, saved: Mapping[str, Any], now: int) -> "Outages":
        """From `saved_at`."""
        outages = cls({**saved, "outages": []})
        outages.learn(saved, now)
        return outages

    def learn(self, saved: Mapping[str, Any], now: int) -> None:
        """The outages in a later `saved_at`, which may have gone on from those that it knows."""
        for feed, start, end in saved["outages"]:
            others = [span for span in self._spans if span[:2] != [feed, now + start]]
            self._spans = [*others, [feed, now + start, now + end]]

    def listen(self, listeners: Listeners) -> None:
        self._listeners, self.felt = listeners, {}
        self._lags = {lag for _, lag in listeners.values()}
        for feeds, _ in listeners.values():
            for feed in sorted(feeds):
                self._by_feed.setdefault(feed, 0)

    def add(self, feed: str, start: int, end: int) -> None:
        if end <= start:
            return
        for span in self._spans:
            if span[0] == feed and span[2] == start:
                span[2] = end
                return
        self._spans.append([feed, start, end])

    def horizon(self, now: int, until: int) -> int:
        """How far the clock may go in one step: rows from before an outage must not share it."""
        starts = (start + lag for lag in self._lags for _, start, _ in self._spans)
        return min([until, *(start for start in starts if start > now)])

    def pass_time(self, before: int, now: int) -> None:
        if self.felt and not self._spans:
            return
        for feed in self._by_feed:
            self._by_feed[feed] += self._length({feed}, before, now)
        for name, (feeds, lag) in self._listeners.items():
            if length := self._length(feeds, before - lag, now - lag):
                self.downtime[name] = self.downtime.get(name, 0) + length
            totals = (n - self._length({feed}, now - lag, now) for feed, n in self._by_feed.items())
            each = (feeds, *({feed} for feed in self._by_feed))
            stopped, resumed = self._last_stop(now - lag)
            self.felt[name] = Downtime(
                _array([self.downtime.get(name, 0), *totals]),
                _array(self._last_end(some, now - lag) + lag for some in each),
                tuple(self._by_feed),
                stopped + lag,
                resumed + lag,
            )
        oldest = now - max(self._lags, default=0) - BACKLOG_WAIT
        self._spans = [span for span in self._spans if span[2] >= oldest]

    def _begun(self, feeds: Set[str], before: int) -> list[list[int]]:
        felt = (span for span in self._spans if span[0] == EVERY_FEED or span[0] in feeds)
        return sorted(span[1:] for span in felt if span[1] < before)

    def _length(self, feeds: Set[str], start: int, end: int) -> int:
        length = 0
        for first, last in self._begun(feeds, end):
            first, last = max(first, start), min(last, end)
            if last > first:
                length, start = length + last - first, last
        return length

    def _last_end(self, feeds: Set[str], now: int) -> int:
        return max((min(end, now) for _, end in self._begun(feeds, now)), default=-NEVER)

    def _last_stop(self, now: int) -> tuple[int, int]:
        """Stops that follow each other closely count as one."""
        stopped = resumed = -NEVER
        for start, end in self._begun(set(), now):
            stopped = start if start > resumed + BACKLOG_WAIT else stopped
            resumed = max(resumed, end)
        return stopped, resumed


def _array(values: Iterable[int]) -> Ints:
    return frozen(np.fromiter(values, np.int64))


NO_DOWNTIME = Downtime.of(0)
