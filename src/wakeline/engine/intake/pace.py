"""Learns a feed's pace, to tell an outage that no connection shows from tracks that fall silent.

A feed is busy if, at its latest rows, many tracks had another report to come, and those were a good
part of its recent tracks. A fleet that goes off duty one by one leaves few of them at the end.
"""

import time
from collections.abc import Callable
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from wakeline.store.feed_log import FeedLog

PACE = "pace"
# Up to this many tracks may well fall silent together.
SMALL_FLEET = 10
# A track has a pace after this many reports, over this long. Anything shorter is a burst.
_FEWEST_REPORTS, _BURST_S = 3, 3.0
# A track is recent for this many of its intervals, and a pause for this many of its lengths.
_RECENT = 5
_LEAST_SHARE = 1 / 3
_MOST_TRACKS, _MOST_PAUSES = 500, 50
_LONGEST_INTERVAL_S, _LONGEST_PAUSE_S = 3600.0, 600.0
_LEEWAY, _SLACK_S = 1.25, 0.5
_LEARN_EVERY_S, _SAVE_EVERY_S = 1.0, 10.0

_TRACKS = pl.Schema(
    {
        "track": pl.String(),
        "reports": pl.UInt32(),
        **dict.fromkeys(("first", "last", "interval"), pl.Float64()),
    }
)


class _Pause(NamedTuple):
    length: float
    # How long before the latest rows it ended.
    age: float
    was_outage: bool


class _Busy(NamedTuple):
    # The seconds of silence after which timers stop, and after which it is trouble.
    overdue: float
    stopped: float


class Pace:
    def __init__(self, log: FeedLog, clock: Callable[[], float] = time.monotonic) -> None:
        self._log, self._clock, self._lock = log, clock, Lock()
        noted: Any = log.note(PACE) or {}
        saved = log.frame(PACE) if noted else None
        # A sample of the tracks. Their times are seconds in which the feed was not down.
        self._tracks = pl.DataFrame(schema=_TRACKS) if saved is None else saved
        self._now: float = noted.get("now", 0.0)
        self._pauses = [_Pause(*each) for each in noted.get("pauses", ())]
        self._has_stopped: bool = noted.get("has_stopped", False)
        self._unlearnt: list[tuple[float, pl.Series]] = []
        self._busy = self._judge(self._now)
        # Rows have come since the feed was last able to take none.
        self._is_flowing = False
        self._heard_at = self._learnt_at = self._saved_at = clock()
        self._saved = self._state

    @property
    def is_overdue(self) -> bool:
        busy, silence = self._busy, self._clock() - self._heard_at
        return busy is not None and (silence > busy.overdue or not self._is_flowing)

    def heard(self, tracks: pl.Series) -> None:
        """Rows of these tracks have reached the log."""
        with self._lock:
            now, was_outage = self._clock(), self.is_overdue
            silence = now - self._heard_at
            pauses = [each._replace(age=each.age + silence) for each in self._pauses]
            if self._is_flowing and silence > _SLACK_S / 2:
                pauses.append(_Pause(silence, 0, was_outage))
            self._pauses = [p for p in pauses[-_MOST_PAUSES:] if p.age <= _RECENT * p.length]
            self._now += min(silence, self._busy.overdue) if self._busy else silence
            self._unlearnt.append((self._now, tracks))
            self._heard_at, self._is_flowing, self._has_stopped = now, True, False

    def interrupt(self) -> None:
        """The feed can take no rows, so its senders are not to blame for the silence so far."""
        with self._lock:
            self._heard_at, self._is_flowing = self._clock(), False

    def review(self) -> str:
        """From one thread, several times a second. Says why the feed is down, or else ""."""
        with self._lock:
            now, until, arrivals = self._clock(), self._now, self._unlearnt
            is_due = now - self._heard_at > _SLACK_S / 2 or now - self._learnt_at > _LEARN_EVERY_S
            self._unlearnt = [] if is_due else arrivals
        if is_due and arrivals:
            self._tracks, self._learnt_at = _learnt(self._tracks, arrivals), now
            self._busy = self._judge(until)
        with self._lock:
            if self._busy and self._clock() - self._heard_at > self._busy.stopped:
                self._has_stopped = True
            if not self._has_stopped:
                return ""
        return "It was busy, and all its tracks fell silent at once. Its sender may have stopped."

    def save(self) -> None:
        """Now and then, so that a feed whose sender does not outlast a restart is down too."""
        state, now = self._state, self._clock()
        is_stale = self._busy and state != self._saved and now - self._saved_at > _SAVE_EVERY_S
        if not is_stale and state[:2] == self._saved[:2]:
            return
        noted = {"now": self._tracks["last"].max() or 0.0, "pauses": self._pauses}
        with self._log.database.unsynced(), self._log.database.transaction():
            self._log.set_note(PACE, {**noted, "has_stopped": state[1]})
            self._log.set_frame(PACE, self._tracks)
        self._saved, self._saved_at = state, now

    @property
    def _state(self) -> tuple[bool, bool, float]:
        return self._busy is not None, self._has_stopped, self._now

    def _judge(self, now: float) -> _Busy | None:
        if self._tracks.height <= SMALL_FLEET:
            return None
        recent = self._tracks.filter(
            pl.col("reports") >= _FEWEST_REPORTS,
            pl.col("last") - pl.col("first") >= _BURST_S,
            _is_recent(now),
        )
        intervals = recent["interval"].to_numpy()
        waits = recent["last"].to_numpy() + intervals - now
        waits = np.sort(waits[waits >= 0])
        if len(waits) <= SMALL_FLEET or len(waits) < _LEAST_SHARE * recent.height:
            return None
        # By then more than a small fleet has missed a report.
        overdue = max(waits[SMALL_FLEET], _LEEWAY * self._usual_pause) + _SLACK_S
        return _Busy(float(overdue), float(max(overdue, 2 * np.median(intervals))))

    @property
    def _usual_pause(self) -> float:
        """Of a sender that posts in bursts: one that recurs, or the one before this burst."""
        pauses = self._pauses
        lengths = sorted(each.length for each in pauses if each.length <= _LONGEST_PAUSE_S)
        latest = [each.length for each in pauses if each.age < _BURST_S and not each.was_outage]
        return max([*lengths[-2:-1], *latest], default=0.0)


def _is_recent(now: float) -> pl.Expr:
    return now - pl.col("last") <= (_RECENT * pl.col("interval")).fill_null(_LONGEST_INTERVAL_S)


def _learnt(tracks: pl.DataFrame, arrivals: list[tuple[float, pl.Series]]) -> pl.DataFrame:
    times, batches = zip(*arrivals, strict=True)
    ids = pl.concat(batches)
    sample = pl.concat([tracks["track"], ids.head(_MOST_TRACKS).alias("track")]).implode()
    heard = pl.LazyFrame({"track": ids, "at": np.repeat(times, list(map(len, batches)))})
    heard = (
        heard.filter(pl.col("track").is_in(sample))
        .group_by("track")
        .agg(count=pl.col("at").n_unique(), since=pl.min("at"), until=pl.max("at"))
    )
    gaps = pl.col("count") - pl.col("last").is_null()
    lately = pl.when(gaps > 0).then((pl.col("until") - pl.coalesce("last", "since")) / gaps)
    return (
        tracks.lazy()
        .join(heard, "track", "full", coalesce=True, maintain_order="left_right")
        .select(
            "track",
            reports=pl.sum_horizontal("reports", "count").clip(0, _FEWEST_REPORTS),
            first=pl.coalesce("first", "since"),
            last=pl.coalesce("until", "last"),
            interval=pl.mean_horizontal("interval", lately),
        )
        # New tracks take the places of those that have gone.
        .sort(~_is_recent(times[-1]), maintain_order=True)
        .head(_MOST_TRACKS)
        .cast(_TRACKS)
        .collect()
    )
