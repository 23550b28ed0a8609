"""The one host of feeds. `wakeline serve` shares it, and `wakeline run` embeds it in its analytic.

- A feed has one log. Only its host appends to that, and trims it.
- A log lets go of a row once every started subscriber has committed it, and it is past `retain`.
- Senders are held back when even the quickest started subscriber is `max_backlog` behind.
- A feed is opened switched off, so that its subscribers are placed before it accepts a row.

An embedded host has an `Owner`, the one analytic that it serves. All that differs follows from it:

|                        | Shared                           | With an owner |
|------------------------|----------------------------------|---------------|
| Rows are kept          | for `retain`, for new analytics  | only until they are committed |
| Rejected rows are kept | by the log, once for all         | by the analytic, with its steps' |
| Alarms are             | the feed's, passed on as news    | the analytic's |
| Needed keys are fixed  | by the first rows                | at each start |
| A new analytic         | is placed in the log             | has the feed start afresh |
| A wrong setting        | stops the feed                   | stops the analytic |
"""

import hashlib
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any, Protocol

from wakeline.core.alarms import Alarm, Alarms
from wakeline.core.clock import surely_past, wall_time
from wakeline.core.columns import RECEIVED
from wakeline.core.errors import DiskFullError, RunError, WakelineError, under
from wakeline.core.schema import Key, Schema
from wakeline.core.units import DAY, NEVER
from wakeline.engine.holding import too_early
from wakeline.feeds.decoding import Labels, all_rejected, as_records
from wakeline.feeds.health import FeedHealth, FeedMonitor, News, Rate
from wakeline.feeds.ingest import LogInbox, LogWriter
from wakeline.feeds.pace import PACE
from wakeline.feeds.producers import Producer, Pump, Receiver
from wakeline.feeds.reader import LogReader, open_reader
from wakeline.feeds.subscription import Subscription, Upstream
from wakeline.plugin.inputs import Feed, GeneratedFeed, Recording, Table
from wakeline.plugin.receiving import Inbox, ReceivingFeed
from wakeline.store.database import Notes
from wakeline.store.dead_letters import FeedRejects
from wakeline.store.feed_log import (
    BATCH_ROWS,
    CURSOR,
    GONE,
    NEEDS,
    ORIGIN,
    REJECTED,
    REPLY,
    REPLY_REJECTS,
    SCHEMA,
    FeedKeys,
    FeedLog,
    Mark,
    StartPosition,
    Subscribers,
    log_path,
)
from wakeline.store.state import cursor_note

logger = logging.getLogger(__name__)

_BATCHES_TRIMMED_AT_ONCE = 50
_TRIMS_APART_S = 0.1
# The owner's name among a feed's subscribers.
_OWNER = ""
_SKIPPED = "It still waited in the log when the analytic started afresh."


class FeedFile(Protocol):
    """The file that defines a feed. It knows where each setting is, and which values are secret."""

    @property
    def redact(self) -> Callable[[str], str]: ...

    def place_of(self, key: tuple[str | int, ...]) -> str: ...

    def explaining(self) -> AbstractContextManager[None]: ...


@dataclass(frozen=True)
class FeedSpec:
    """A feed as the host should run it."""

    feed: Feed | Recording
    file: FeedFile
    # What all of its analytics need. A key that only some need must not cost the others a row.
    needs: Set[Key]
    is_on: bool


@dataclass(frozen=True)
class Owner:
    """The analytic that a host is embedded in."""

    # Of its state. A feed's client id at a broker comes from it.
    identity: str
    state: Notes
    alarms: Alarms


class FeedHost:
    """A feed's key is its name, or ANALYTIC/NAME for an analytic's own feed under a server.

    Any thread may read `hosted` and `pushed`. One at a time may call the methods that change them.
    """

    def __init__(
        self, folder: Path | None, wake: Callable[[str], None], owner: Owner | None = None
    ) -> None:
        """With no `folder`, nothing is kept. `wake` is given a feed's key after each commit."""
        self._folder, self._wake, self._owner = folder, wake, owner
        self.hosted: Mapping[str, HostedFeed] = {}
        # By the NAME of /ingest/NAME.
        self.pushed: Mapping[str, HostedFeed] = {}
        # By key, why a feed could not be opened or changed.
        self.errors: dict[str, WakelineError] = {}

    def arrange(self, specs: Mapping[str, FeedSpec]) -> None:
        """Open, change and close feeds, so as to have these. None is switched on."""
        before, hosted, errors = self.hosted, {}, {}
        for key, spec in specs.items():
            feed = before.get(key)
            try:
                feed = feed or self._open(key)
                feed.configure(spec)
            except WakelineError as error:
                errors[key] = error
            if feed and feed.feed:
                hosted[key] = feed
            elif feed:
                feed.close()
        self.hosted, self.errors = hosted, errors
        # The workspace's own come last, and so win.
        ranked = sorted(hosted, key=lambda key: ("/" not in key, specs[key].is_on))
        self.pushed = {hosted[key].name: hosted[key] for key in ranked if hosted[key].is_pushed}
        for key in before.keys() - hosted.keys():
            before[key].close()

    def close(self) -> None:
        self.arrange({})

    def path_of(self, key: str) -> Path:
        """Of a feed's log, for a subscriber in another process."""
        assert self._folder
        return log_path(self._folder, key)

    def news(self, keys: Mapping[str, str]) -> News:
        """For a subscriber in another process, which has its own name for each key."""
        feeds = {name: self.hosted.get(key) for name, key in keys.items()}
        down = {name for name, feed in feeds.items() if feed is None or feed.is_down}
        alarms = [
            replace(alarm, cause=feed.redact(alarm.cause))
            for feed in filter(None, feeds.values())
            for alarm in list(feed.alarms.active.values())
        ]
        gone = "It is gone from the workspace, or cannot be opened."
        alarms += [Alarm("feed_down", n, gone, wall_time()) for n, f in feeds.items() if f is None]
        return News(down, alarms)

    def delete(self, name: str) -> None:
        """The log of a feed that is closed."""
        for ending in ("", "-wal", "-shm"):
            Path(f"{self.path_of(name)}{ending}").unlink(missing_ok=True)

    def unsubscribe(self, analytic: str) -> None:
        """Forget its places in the shared feeds, and delete its own feeds' logs."""
        for feed in self.hosted.values():
            feed.subscribers.remove(analytic)
        shutil.rmtree(self.path_of(f"{analytic}/any").parent, ignore_errors=True)

    def _open(self, key: str) -> "HostedFeed":
        path = self.path_of(key) if self._folder else None
        return HostedFeed(key.rpartition("/")[2], path, partial(self._wake, key), self._owner)


class HostedFeed:
    """One feed: its log, the producer that fills it, and its subscribers."""

    def __init__(
        self, name: str, path: Path | None, wake: Callable[[], None], owner: Owner | None
    ) -> None:
        self.name, self._wake, self._owner = name, wake, owner
        with ExitStack() as opened:
            self.log = self._view = FeedLog(path)
            opened.callback(self.log.database.close)
            if not owner:
                # With a connection of its own, looking at rows holds up no sender.
                self._view = FeedLog(path, is_writer=False)
                opened.callback(self._view.database.close)
            self.subscribers = Subscribers(None if owner else self.log)
            self._opened = opened.pop_all()
        # The analytics that are started, whether or not their processes are up.
        self.started: Set[str] = frozenset()
        self.rejects = FeedRejects(self._view)
        self.alarms = owner.alarms if owner else Alarms()
        self.is_on = False
        self._rate, self._viewing = Rate(), Lock()
        self._subscription: Subscription | None = None
        # What the owner has committed.
        self._acknowledged, self._trim_at = Mark(), 0.0
        # These come with the first `configure`. The host shows no feed that lacks them.
        self.feed: Feed | Recording | None = None
        self.producer: Producer
        self._spec: FeedSpec
        self._reader: LogReader

    # Settings, and the switch.

    def configure(self, spec: FeedSpec) -> None:
        """Leaves it on or off."""
        feed, self._spec = spec.feed, spec
        noted: Any = self.log.note(NEEDS)
        # Other analytics rely on the keys that the logged rows have.
        is_settled = not self._owner and noted is not None and self.log.note(SCHEMA) is not None
        needs = noted if is_settled else sorted(spec.needs)
        # By the settings alone. What a connector has noted since, such as a wait, is no edit.
        is_same = type(feed) is type(self.feed) and dict(feed) == dict(self.feed or ())
        if is_same and (needs == noted or not isinstance(feed, ReceivingFeed)):
            return
        was_on = self.is_on
        # A pushed feed has no connection to lose, so it refuses no sender meanwhile.
        stays_pushed = self.is_pushed and type(feed) is type(self.feed)
        if not (is_same or stays_pushed):
            self.switch(on=False)
        with spec.file.explaining(), under("feeds", self.name):
            self._adopt(feed, needs)
        self.switch(on=was_on)

    def reads_otherwise(self, feed: Feed | Recording) -> bool:
        """Whether rows would be logged in another form under these settings."""
        return self.feed is not None and _form(feed) != _form(self.feed)

    def switch(self, *, on: bool) -> None:
        if on == self.is_on:
            return
        self.is_on = on
        if on:
            self.producer.start()
            return
        self.producer.stop()
        # An owner's alarms stay on, for its next start to end.
        if not self._owner:
            self.alarms.withdraw()

    def close(self) -> None:
        self.switch(on=False)
        with suppress(RunError):
            self.subscribers.save()
            self.log.trim(self._acknowledged)
        self._opened.close()

    def _adopt(self, feed: Feed | Recording, needs: list[Key]) -> None:
        log, origin = self.log, [feed.kind, str(feed.reads() or "")]
        with log.database.transaction():
            if log.note(ORIGIN) not in (None, origin):
                log.set_note(CURSOR, None)
                log.set_frame(REPLY, None)
            log.set_note(ORIGIN, list(origin))
            log.set_note(NEEDS, list(needs))
        if isinstance(feed, GeneratedFeed | Recording):
            self.producer = Pump(self.name, feed, log, self._wake)
        elif isinstance(feed, ReceivingFeed) and (receiver := self._receiver):
            receiver.change(feed, {*needs})
        elif isinstance(feed, ReceivingFeed):
            self.producer = self._new_receiver(feed, {*needs})
        self._reader, self.feed = open_reader(self._view, feed, frozenset()), feed

    def _new_receiver(self, feed: ReceivingFeed, needs: Set[Key]) -> Receiver:
        name, log, owner = self.name, self.log, self._owner
        identity = str(log.identity)
        if owner:
            identity = hashlib.sha256(f"{owner.identity}/{name}".encode()).hexdigest()
            if owner.state.note(cursor_note(name)) is None:
                _start_afresh(name, log, feed)
        monitor = FeedMonitor(name, log, self.alarms, self._is_full)
        inbox = LogInbox(name, LogWriter(log, feed, needs), monitor, identity[:14], self._wake)
        return Receiver(name, feed, inbox, monitor, self._note_down_time)

    @property
    def _receiver(self) -> Receiver | None:
        return self.producer if self.feed and isinstance(self.producer, Receiver) else None

    # Subscribers, and what the log keeps for them.

    def place(self, analytic: str, *, earliest: bool, anew: bool = False) -> None:
        """Fix where an analytic starts, unless that has been done."""
        if analytic in self.subscribers.places and not anew:
            return
        cursor = self.log.note(CURSOR) if isinstance(self.feed, Recording) else None
        played = cursor if isinstance(cursor, int) else None
        start = StartPosition(self.log.start) if earliest else StartPosition(self.log.end, played)
        self.subscribers.place(analytic, start)

    def subscribe(self) -> Subscription:
        """The owner's subscription. Its commits trim the log."""
        assert self._owner
        assert self.feed
        self.started = {_OWNER}
        self.place(_OWNER, earliest=True)
        upstream = Upstream(
            self.log.start,
            lambda: self.is_down,
            keeps_rejects=False,
            acknowledge=self._acknowledge,
            check=self._raise_if_fatal,
        )
        reader = open_reader(self.log, self.feed, self._spec.needs)
        self._subscription = Subscription(self.name, reader, upstream, self._owner.state)
        return self._subscription

    def trim(self, now: int, waited_for: Set[str]) -> None:
        """Let go of the rows that these subscribers have committed, and that are past `retain`."""
        log, is_replay = self.log, isinstance(self.feed, Recording)
        # Each analytic plays a replay for itself, and so reads none of its log.
        committed = min(() if is_replay else self.subscribers.marks(waited_for), default=log.end)
        # Even deleting takes room. The next call tries again.
        with suppress(DiskFullError):
            self.subscribers.save()
            for _ in range(_BATCHES_TRIMMED_AT_ONCE):
                if log.start >= committed or not (old := self._next_expired(now)):
                    break
                through = min(old, committed)
                if not self._owner:
                    self.rejects.keep(through.entry, now)
                log.trim(through)
        if not self._owner:
            self._review_dropped_rejects(now)

    def drain_resends(self) -> None:
        """Read the rejected records that were handed back, without waiting for the next review."""
        if receiver := self._receiver:
            receiver.inbox.drain_resends()

    def _next_expired(self, now: int) -> Mark | None:
        """The end of the log's first batch of rows that no new analytic may ask for."""
        if self._owner:
            return self.log.end
        retain = self.feed.retain if isinstance(self.feed, Feed) else DAY
        return self.log.next_batch(self.log.start, surely_past(now) - retain)

    def _review_dropped_rejects(self, now: int) -> None:
        if cause := self.rejects.dropped.cause(now):
            self.alarms.start("rows_dropped", self.name, cause)
        elif not (self._receiver and self._receiver.monitor.losses.is_on):
            self.alarms.end("rows_dropped", self.name)

    def _is_full(self) -> bool:
        """By the quickest subscriber, so that one which is stuck holds back nobody's senders."""
        end, feed = self.log.end, self.feed
        quickest = max(self.subscribers.marks(self.started), default=end)
        # What was let go of while it was stopped waits for nobody.
        backlog = end.size - max(quickest, self.log.start).size
        return isinstance(feed, ReceivingFeed) and backlog >= feed.max_backlog

    def _acknowledge(self, mark: Mark) -> None:
        self.subscribers.advance(_OWNER, mark)
        # Senders and outputs wait for a trim, so steps that follow each other closely share one.
        is_flowing, self._acknowledged = mark != self._acknowledged, mark
        if not is_flowing or time.monotonic() >= self._trim_at:
            self._trim_at = time.monotonic() + _TRIMS_APART_S
            self.trim(wall_time(), self.started)

    def _note_down_time(self) -> None:
        if self._subscription:
            self._subscription.down_times.look()

    def _raise_if_fatal(self) -> None:
        if fatal := self.producer.fatal:
            raise fatal

    # How it is doing. Any thread may ask.

    @property
    def is_pushed(self) -> bool:
        return isinstance(self.feed, Feed) and self.feed.is_pushed

    @property
    def inbox(self) -> Inbox | None:
        """None while it takes no messages."""
        receiver = self._receiver
        return receiver.inbox if self.is_on and receiver else None

    @property
    def is_down(self) -> bool:
        return self.producer.is_down

    @property
    def health(self) -> FeedHealth:
        found, start = self.producer.health, max(self.log.start, self._acknowledged)
        end = self.log.end
        return replace(
            found,
            cause=self.redact(found.cause),
            rejected=self.log.rejected,
            kept_rows=end.rows - start.rows,
            kept_bytes=end.size - start.size,
            rate=self._rate.a_second,
        )

    @property
    def error(self) -> WakelineError | None:
        """What has stopped it, with its place in the file."""
        if not (self.is_on and (fatal := self.producer.fatal)):
            return None
        error = WakelineError(self.redact(fatal.message), hint=self.redact(fatal.hint))
        error.place = self._spec.file.place_of(("feeds", self.name, *fatal.key))
        return error

    def redact(self, text: str) -> str:
        return self._spec.file.redact(text)

    def note_rate(self) -> None:
        """About once a second."""
        self._rate.note(self.log.end.rows)

    # The rows that it keeps, for the live map and for samples. Any thread may look.

    @property
    def schema(self) -> Schema | None:
        with self._viewing:
            self._reader.refresh()
            return self._reader.schema

    @property
    def last(self) -> int:
        """The cursor after all rows so far."""
        return self.log.end.entry

    def recent(self, most_rows: int) -> Table:
        end = self.log.end
        table = self._between(self._view.batch_before(end, most_rows), end)
        return Table(table.rows.tail(most_rows), table.schema, table.rejects.tail(most_rows))

    def after(self, cursor: int, most_rows: int) -> tuple[Table, int]:
        """The rows since a cursor, or about the newest `most_rows` of them, and the next cursor."""
        end = self.log.end
        start = min(self._view.mark_at(cursor), end)
        if end.rows - start.rows > most_rows:
            start = max(start, self._view.batch_before(end, most_rows))
        return self._between(start, end), end.entry

    def in_force(self) -> Table | None:
        """The latest row for each id or track. It reads the whole log."""
        with self._viewing:
            return self._reader.in_force(0, self.log.end)

    def backwards(self) -> Iterator[Table]:
        """All that is kept, the newest batch first."""
        end = self.log.end
        while (start := self._view.batch_before(end, BATCH_ROWS)) < end:
            yield self._between(start, end)
            end = start

    def _between(self, start: Mark, end: Mark) -> Table:
        with self._viewing:
            table = self._reader.between(start, end)
        if not isinstance(self.feed, ReceivingFeed):
            return table
        # Logged by an earlier release, or before an edit. No analytic takes them either.
        is_early = too_early(table.rows, table.rows[RECEIVED], self.feed.max_future)
        return table if is_early is None else replace(table, rows=table.rows.filter(~is_early))


def _form(feed: Feed | Recording) -> tuple[bool, str]:
    return isinstance(feed, ReceivingFeed), Labels(feed, frozenset()).settings


def _start_afresh(name: str, log: FeedLog, feed: ReceivingFeed) -> None:
    """Forget what an earlier analytic left, but for rows that this one asks for."""
    waiting = log.end.rows - log.start.rows
    # A feed with a cursor reads from the start again. Rows from the log would make those late.
    if waiting and feed.start == "earliest" and log.note(CURSOR) is None:
        return
    with log.database.transaction():
        for note in (SCHEMA, CURSOR, PACE):
            log.set_note(note, None)
        for frame in (REPLY, REPLY_REJECTS):
            log.set_frame(frame, None)
        FeedKeys(log.database).clear()
    if waiting:
        _reject_all(log)
        message = "Skipped %s acknowledged row(s) of '%s'. `wakeline resend --rejected` takes them."
        logger.warning(message, f"{waiting:,}", name)


def _reject_all(log: FeedLog) -> None:
    """Their senders were told that they had arrived, so they are kept as rejected rows."""
    end = log.end
    while log.start < end and (batch := log.next_batch(log.start, NEVER)):
        batch = min(batch, end)
        rejects = [
            rows if label == REJECTED else all_rejected(as_records(label, rows), _SKIPPED)
            for label, rows in log.read(log.start.entry, batch.entry)
            if label != GONE
        ]
        with log.appending([(REJECTED, each) for each in rejects], log.receipt_time()):
            pass
        log.trim(batch)
