"""A step counts wholly or not at all, wherever the disk fills up or the process ends.

The feed's log, the state and the output's file are real, and a test takes each step itself.
"""

import json
import sqlite3
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import copy
from types import SimpleNamespace

import pytest

from tests.support import eventually
from tests.workspace.support import lines
from wakeline import RunError
from wakeline.analytic.config.definition import Definition
from wakeline.analytic.feeds import EmbeddedFeeds
from wakeline.analytic.live import first_plan
from wakeline.analytic.runner import Runner
from wakeline.analytic.sinks import Destinations
from wakeline.core import clock
from wakeline.core.errors import DiskFullError
from wakeline.core.units import DAY
from wakeline.engine import down_times
from wakeline.engine.flow import Flow
from wakeline.engine.sinks import Outbox
from wakeline.engine.sinks.worker import SinkWorker
from wakeline.plugin.testing.tools import (
    IN_SQUARE,
    OUTSIDE,
    SQUARE,
    VANS,
    as_sent,
    column,
    van,
    zones,
)
from wakeline.store.database import Database
from wakeline.store.feed_log import FeedLog
from wakeline.store.queues import Queue
from wakeline.store.state import STATE_FILE, StateStore
from wakeline.workspace.activity import ActivityLogs, Recorder

STEPS = {
    "once": {"tool": "deduplicate", "from": "vans"},
    "held": {"tool": "delay", "by": "1 min"},
    "visits": {"tool": "geofence", "with": "zones"},
}


MOST_WRITES = 100


class CrashError(Exception):
    """Stands for the end of the process."""


FAILURES = {"full disk": DiskFullError("The disk is full."), "crash": CrashError()}
each_failure = pytest.mark.parametrize("failure", FAILURES.values(), ids=FAILURES)


class Analytic:
    """A van goes in and out of a fence, so that each of its fixes must raise one event."""

    def __init__(self, folder):
        self.folder, self.steps, self.sent, self.ahead_s = folder, STEPS, 0, 0
        self._stack = ExitStack()

    def start(self):
        """What ran before is dropped as it stands."""
        self.close()
        output = {"type": "file", "path": str(self.folder / "events.jsonl")}
        parts = {"feeds": {"vans": {"type": "http", **VANS}}, "outputs": {"events": output}}
        parts |= {"sources": {"zones": zones({"name": "a", "shape": SQUARE})}}
        definition = Definition(parts | {"steps": self.steps})
        self.store = self._stack.enter_context(closing(StateStore(self.folder)))
        self._recorder = Recorder(self.store.database, definition)
        to = Destinations(definition, definition.outputs, self.folder)
        self._runner = self._stack.enter_context(Runner(to, self.store))
        feeds = EmbeddedFeeds(self.folder)
        self._live = self._runner.go_live(first_plan(definition), feeds, watcher=self)
        self._live.start()
        self._feed = feeds.host.hosted["vans"]
        eventually(lambda: not self._feed.is_down, "the feed")
        feeds.subscriptions["vans"].down_times.look()

    def close(self):
        self._stack.close()

    def saving(self, passed, schemas):
        self._recorder.record(passed, schemas)

    def saved(self, passed, schemas):
        pass

    def send(self, number=None, key=None):
        """The next fix, or an earlier one again."""
        second = self.sent if number is None else number
        body = json.dumps(as_sent([van(second, OUTSIDE if second % 2 else IN_SQUARE, v=second)]))
        self._feed.inbox.put([body.encode()], key=key, wait=False)
        self.sent += number is None

    def step(self, later_s=0):
        self.ahead_s += later_s
        while self._live.loop.step():
            pass

    @property
    def written(self):
        return lines(self.folder / "events.jsonl")

    def check(self):
        """Every fix has raised its event once, in the file and for the live map."""
        self.step()
        self.step(later_s=120)
        # A repeat would be late for the fence and raise nothing, but it would be held.
        for number in range(self.sent):
            self.send(number)
        self.step()
        assert not self.store.database.run("SELECT 1 FROM held")
        eventually(lambda: not self._runner.sinks.health["events"]["queued"], "the delivery")
        events = ["found", *(["exit", "enter"] * self.sent)][: self.sent]
        assert column(self.written, "v", "event") == list(enumerate(events))
        assert ActivityLogs(self.store.database).events.read()["event"].to_list() == events
        visits = column(self.written, "visit_id")
        assert visits[1::2] == visits[: self.sent - 1 : 2]


class Disk:
    """Fails a chosen write of the transactions on a file.

    The end of a transaction counts as a write. Those of an output's thread do not count.
    """

    def __init__(self, monkeypatch):
        self._file, self._inside = None, threading.local()
        run, transaction = Database.run, Database.transaction

        def failing_run(database, statement, *values):
            if statement.startswith(("INSERT", "REPLACE", "UPDATE", "DELETE")):
                self._attempt(statement)
            return run(database, statement, *values)

        @contextmanager
        def failing_transaction(database):
            with transaction(database):
                is_output = isinstance(threading.current_thread(), SinkWorker)
                self._inside.counts = database.path.name == self._file and not is_output
                try:
                    yield
                    self._attempt("COMMIT")
                finally:
                    self._inside.counts = False

        monkeypatch.setattr(Database, "run", failing_run)
        monkeypatch.setattr(Database, "transaction", failing_transaction)

    @contextmanager
    def failing(self, number, failure, file=STATE_FILE):
        """Gives a list that then has the statement which failed, if there were so many."""
        self._left, self._failure, self._failed, self._file = number, failure, [], file
        try:
            with suppress(type(failure)):
                yield self._failed
        finally:
            self._file = None

    def _attempt(self, statement):
        if getattr(self._inside, "counts", False):
            self._left -= 1
            if self._left == -1:
                self._failed.append(statement)
                raise copy(self._failure)


@pytest.fixture
def disk(monkeypatch):
    return Disk(monkeypatch)


@pytest.fixture
def analytic(tmp_path, monkeypatch, disk):
    with closing(Analytic(tmp_path)) as made:

        def ahead(nanoseconds):
            return lambda: nanoseconds() + made.ahead_s * 10**9

        monkeypatch.setattr(clock, "time", SimpleNamespace(time_ns=ahead(time.time_ns)))
        monkeypatch.setattr(clock, "_uptime_ns", ahead(time.monotonic_ns))
        # The test's leaps are no sign that the machine slept.
        monkeypatch.setattr(down_times, "_STANDSTILL", DAY)
        made.start()
        made.send()
        made.step()
        yield made


@contextmanager
def failing(owner, method, failure):
    def fail(*_, **__):
        raise failure

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, fail)
        yield


def lacking(statements, *parts):
    return [part for part in parts if not any(part in statement for statement in statements)]


def test_a_row_that_misses_the_log_is_not_acknowledged_and_counts_once_later(analytic, disk):
    statements = []
    for number in range(MOST_WRITES):
        before = analytic.sent
        with disk.failing(number, FAILURES["full disk"], "vans.sqlite") as failed:
            analytic.send(key=f"fix {number}")
        if not failed:
            break
        statements += failed
        assert analytic.sent == before
        analytic.start()
        analytic.step()
        assert analytic.store.database.run("SELECT count(*) FROM keys") == [(before,)]
        analytic.send(key=f"fix {number}")
    assert not lacking(statements, "entries", "keys", "COMMIT")
    analytic.check()


def test_a_crash_halfway_through_the_steps_repeats_them(analytic):
    step = Flow.step

    def step_and_crash(*arguments):
        step(*arguments)
        raise CrashError

    analytic.send()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CrashError):  # noqa: PT012
        patch.setattr(Flow, "step", step_and_crash)
        analytic.step(later_s=61)
    assert analytic.written == []
    analytic.start()
    analytic.check()


def test_after_a_crash_no_timer_fires_while_the_row_that_cancels_it_waits(analytic, disk):
    analytic.step(later_s=61)
    analytic.steps = {"gaps": {"tool": "detect_gaps", "after": "1 min"}}
    analytic.start()
    analytic.send()
    analytic.step()
    analytic.ahead_s += 50
    analytic.send()
    with disk.failing(0, CrashError()) as failed:
        analytic.step(later_s=50)
    assert failed
    analytic.start()
    analytic.step(later_s=200)
    eventually(lambda: analytic.written[1:], "the gap")
    assert column(analytic.written[1:], "v", "gap_status") == [(2, "Started")]


@each_failure
def test_each_write_of_the_transaction_may_fail(analytic, disk, failure):
    """After a full disk the same process goes on, and so must keep what the step had made."""
    statements = []
    for number in range(MOST_WRITES):
        # In one step, this fix is held, and the one before it leaves and raises its event.
        analytic.ahead_s += 61
        analytic.send()
        with disk.failing(number, failure) as failed:
            analytic.step()
        if not failed:
            break
        # Now and then a step also tidies up, after its commit.
        assert len(analytic.written) <= number or "COMMIT" in statements
        statements += failed
        if isinstance(failure, CrashError):
            analytic.start()
        analytic.step()
    tables = ("notes", "held", "keys", "state", "queued", "activity")
    assert not lacking(
        statements, *(f"INTO {name}" for name in tables), "DELETE FROM held", "COMMIT"
    )
    analytic.check()


@pytest.mark.long
def test_each_write_may_fail_that_carries_state_over_an_edit(analytic, disk):
    statements = []
    for number in range(MOST_WRITES):
        # Each edit renames every step, and drops the state of one.
        analytic.steps = {f"{name} {number}": step for name, step in STEPS.items()}
        with disk.failing(number, CrashError()) as failed:
            analytic.start()
        statements += failed
        analytic.steps = {"spare": STEPS["once"] | {"key": "v"}} | analytic.steps
        analytic.start()
        analytic.ahead_s += 61
        # Out and in again, so that each start has the same writes to make.
        analytic.send()
        analytic.send()
        analytic.step()
        if not failed:
            break
    moved = ("UPDATE state", "UPDATE held", "UPDATE OR REPLACE keys")
    assert not lacking(statements, *moved, "DELETE FROM keys", "DELETE FROM activity")
    analytic.check()


@pytest.mark.parametrize(("owner", "method"), [(Outbox, "deliver"), (FeedLog, "trim")])
def test_a_crash_after_the_transaction_repeats_nothing(analytic, owner, method):
    analytic.send()
    with failing(owner, method, CrashError()), pytest.raises(CrashError):
        analytic.step(later_s=61)
    analytic.start()
    analytic.check()


def test_a_log_that_has_no_room_to_be_trimmed_is_not_read_again(analytic):
    analytic.send()
    with failing(FeedLog, "trim", FAILURES["full disk"]):
        analytic.step(later_s=61)
    analytic.start()
    analytic.check()


@each_failure
def test_rows_that_were_delivered_but_not_noted_are_not_written_again(analytic, failure):
    analytic.step(later_s=61)
    eventually(lambda: not analytic._runner.sinks.health["events"]["queued"], "the first event")
    analytic.send()
    analytic.step()
    with failing(Queue, "advance", failure), suppress(CrashError):
        analytic.step(later_s=61)
        eventually(lambda: len(analytic.written) == 2, "the second event")
        analytic.close()
    analytic.start()
    analytic.check()


def test_state_from_a_newer_release_is_refused(tmp_path):
    StateStore(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / STATE_FILE)) as database:
        database.execute("PRAGMA user_version = 1000")
    with pytest.raises(RunError, match="newer Wakeline"):
        StateStore(tmp_path)


def test_one_turn_takes_the_rows_behind_a_feeds_brief_outages(analytic, monkeypatch):
    @contextmanager
    def only_turn():
        stop.set()
        yield 1

    monkeypatch.setattr("wakeline.analytic.live._CATCHING_UP_S", 600)
    live, stop = analytic._live, threading.Event()
    times = live._feeds.subscriptions["vans"].down_times
    monkeypatch.setattr(clock.time, "monotonic", time.monotonic, raising=False)
    for _ in range(3):
        analytic.send()
        for is_down in (True, False):
            analytic.ahead_s += 1
            monkeypatch.setattr(times, "_is_down", lambda is_down=is_down: is_down)
            times.look()
    analytic.ahead_s += 1
    live.work(stop, pace=SimpleNamespace(turn=only_turn, rest_s=lambda: 0))
    assert live.loop.counts.read == analytic.sent
