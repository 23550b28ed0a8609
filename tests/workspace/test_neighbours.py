"""Analytics that share a process, of which one does harm. The others must lose nothing by it."""

import os
import signal
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Event, Thread
from unittest.mock import patch

import psutil
import pytest

from tests.serving import eventually
from tests.workspace.support import DEPOT, VANS, copying, lines, running, van, visiting
from wakeline.workspace.deploy import pool, worker

INNOCENT = ("a", "b", "c")
# On an idle machine it is a few seconds at most. `-s` shows it.
LONGEST_PAUSE_S = 30


@pytest.fixture(autouse=True)
def harmful_filter(monkeypatch):
    """No built-in tool does such things, and no other may share a process."""
    planted = str(Path(__file__).parent / "harm")
    monkeypatch.setenv("PYTHONPATH", planted, prepend=os.pathsep)


class Street:
    """A row every 50 ms, and the longest that each innocent analytic has let one wait."""

    def __init__(self, run):
        self.run, self.sent, self.pause_s = run, [], 0
        self._done, self._harms = Event(), iter(())
        self._sender = Thread(target=self._keep_sending)
        self._sender.start()

    def harm(self, how, rows=1):
        self._harms = iter([how] * rows)

    def pids(self, *names):
        return {self.run.until(name).pid for name in names}

    def finish(self):
        self._done.set()
        self._sender.join()

    def _keep_sending(self):
        while not self._done.wait(0.05):
            self.run.send(van(len(self.sent), harm=next(self._harms, "none")))
            self.sent.append(time.monotonic())
            files = (self.run.root / "data" / f"{name}.jsonl" for name in INNOCENT)
            if had := min(len(lines(file)) for file in files):
                waited_s = time.monotonic() - self.sent[min(had, len(self.sent) - 1)]
                self.pause_s = max(self.pause_s, waited_s)


@contextmanager
def street(root):
    steps = {"harm": {"tool": "filter_by_expression", "from": "vans", "where": "n >= 0"}}
    analytics = {name: copying(name) for name in INNOCENT}
    analytics["bad"] = {"steps": steps, **copying("bad", "harm")}
    with ExitStack() as undo, running(root, feeds={"vans": VANS}, analytics=analytics) as run:
        it = Street(run)
        try:
            for name in analytics:
                run.written(name, 3)
            assert len(it.pids(*analytics)) == 1
            it.pause_s = 0
            yield it
            for name in INNOCENT:
                run.written(name, len(it.sent) + 2)
        finally:
            it.finish()
        for name in INNOCENT:
            assert run.written(name, len(it.sent)) == list(range(len(it.sent)))
            status = run.until(name)
            assert (status.restarts, status.problem, status.alarms) == (0, None, [])
            assert status.warnings == []
        print(f"The others' rows waited {it.pause_s:.1f} s at most.")
        assert it.pause_s < LONGEST_PAUSE_S
        # One that hangs would be given its time to stop.
        undo.enter_context(patch.object(worker, "STOP_PATIENCE_S", 0))


def is_apart(it):
    statuses = [it.run.status(name) for name in (*INNOCENT, "bad")]
    *others, bad = (each.pid for each in statuses)
    return all(each.state == "running" for each in statuses[:-1]) and bad and bad not in others


@pytest.mark.parametrize(
    "how",
    [
        "hold the lock",
        *(
            pytest.param(each, marks=pytest.mark.long)
            for each in ("wait", "spin", "sleep with the lock", "exit")
        ),
    ],
)
def test_one_that_hangs_or_ends_the_process_is_left_alone(tmp_path, how):
    with street(tmp_path) as it:
        (pid,) = it.pids("bad")
        it.harm(how)
        eventually(lambda: is_apart(it) and pid not in it.pids(*INNOCENT))
        if how in ("hold the lock", "wait", "spin"):
            assert len(it.pids(*INNOCENT)) == 1


@pytest.mark.long
def test_one_that_is_busy_is_left_alone_only_once_rows_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_STEADY_S", 600)
    with street(tmp_path) as it:
        before, ends = it.pids(*INNOCENT, "bad"), len(it.sent) + 120
        it.harm("work", rows=120)
        it.run.written("bad", ends)
        assert it.pids(*INNOCENT, "bad") == before
        it.harm("toil", rows=10_000)
        eventually(lambda: is_apart(it))


@pytest.mark.long
def test_one_that_stays_busy_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_STEADY_S", 4)
    with street(tmp_path) as it:
        it.harm("work", rows=10_000)
        eventually(lambda: is_apart(it))


def test_a_crash_is_laid_to_the_one_that_crashed(tmp_path):
    with street(tmp_path) as it:
        it.harm("crash")
        eventually(lambda: it.run.status("bad").restarts)
        assert "Segmentation fault" in it.run.status("bad").problem.message
        assert len(it.pids(*INNOCENT)) == 1
        eventually(lambda: is_apart(it))


def test_one_that_leaks_ends_up_alone(tmp_path, monkeypatch):
    with street(tmp_path) as it:
        (pid,) = it.pids("bad")
        monkeypatch.setattr(pool, "MOST_MEMORY", psutil.Process(pid).memory_info().rss + 10**8)
        it.harm("leak", rows=10_000)
        eventually(lambda: is_apart(it))
        eventually(lambda: not psutil.pid_exists(pid), "the memory to be given back")


def test_an_error_disturbs_nobody_unless_a_thread_stays_behind(tmp_path, capfd):
    with street(tmp_path) as it:
        before = [it.run.status(name).worker for name in INNOCENT]
        (pid,) = it.pids("bad")
        it.harm("raise")
        eventually(lambda: it.run.status("bad").restarts)
        assert "ZeroDivisionError" in it.run.status("bad").problem.message
        it.run.until("bad", counts=lambda counts: counts and counts.read)
        assert [it.run.status(name).worker for name in INNOCENT] == before

        it.harm("leave a thread")
        it.run.until("bad", warnings=lambda warnings: "I am still here." in warnings)
        assert not any(it.run.status(name).warnings for name in INNOCENT)
        it.run.workspace.stop_item("analytics", "bad")
        it.run.until("bad", "stopped", pid=lambda now: now is None)
        assert not psutil.pid_exists(pid)
    said = [line for line in capfd.readouterr().err.splitlines() if "still here" in line]
    assert said == ["[bad] warning: I am still here."]


@pytest.mark.long
def test_after_a_stray_kill_nobody_has_failed_and_they_come_together_again(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_CALM", 10)
    with street(tmp_path) as it:
        (pid,) = it.pids("bad")
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: pid not in (pids := it.pids(*INNOCENT, "bad")) and len(pids) == 3)
        assert it.run.status("bad").restarts == 0
        monkeypatch.setattr(pool, "CALM_S", 0)
        eventually(lambda: len(it.pids(*INNOCENT, "bad")) == 1)


def test_the_time_without_a_process_counts_as_silence_for_the_innocent(tmp_path):
    gaps = {"tool": "detect_gaps", "from": "vans", "after": "1 s"}
    analytics = {"a": {"steps": {"gaps": gaps}, **copying("a", "gaps")}, "b": copying("b")}
    with running(tmp_path, feeds={"vans": VANS}, analytics=analytics) as run:
        pid = run.until("a").pid
        run.until("b")
        run.send(van(0, name="first"))
        run.written("b", 1)
        os.kill(pid, signal.SIGSTOP)
        run.send(van(1))
        time.sleep(1.2)
        run.send(van(9))
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: "a" in run.written("a", 1, "id"))


def test_an_edit_leaves_nothing_behind_and_disturbs_no_other(tmp_path):
    def edit(margin):
        before = run.until("a").worker
        run.save(analytics={"a": visiting("a", exit_margin=f"{margin} m")})
        assert run.until("a", worker=lambda now: now != before).pid == process.pid

    items = {"feeds": {"vans": VANS}, "sources": {"zones": DEPOT}}
    with running(tmp_path, **items, analytics={"a": visiting("a"), "b": copying("b")}) as run:
        run.send(van(1))
        run.written("b", 1)
        process, other = psutil.Process(run.until("a").pid), run.until("b").worker
        for margin in range(1, 5):
            edit(margin)
        assert run.until("b").worker == other
        for name in "ab":
            run.workspace.stop_item("analytics", name)
            run.until(name, "stopped", pid=lambda pid: pid is None)
        assert not [each.path for each in process.open_files() if str(tmp_path) in each.path]
