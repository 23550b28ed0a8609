import json
import logging
import random
import subprocess
import sys
import time
from contextlib import closing
from threading import Event

import polars as pl
import pytest

from tests.engine.sinks.support import Memory, fill_disk
from tests.support import ROOT, eventually
from wakeline.connectors.file import FileOutput
from wakeline.connectors.webhook import WebhookOutput
from wakeline.core import retry
from wakeline.core.errors import ConfigError, DiskFullError, RunError
from wakeline.engine.sinks import outbox, timing
from wakeline.plugin.output import EVENT_ID, SEQUENCE, NotDelivered
from wakeline.plugin.testing.outputs import NOON, SCHEMA, OutputRun, make_rows
from wakeline.store import queues
from wakeline.store.queues import REASON
from wakeline.store.state import StateStore

WIDER = SCHEMA.with_columns({"extra": pl.String()})


@pytest.fixture
def out():
    return Memory()


@pytest.fixture
def run(tmp_path, out):
    with OutputRun(tmp_path, {"out": out}) as run:
        yield run


def test_rows_of_a_step_that_is_rolled_back_leave_no_trace(run, out):
    with pytest.raises(DiskFullError), run.store.database.transaction():  # noqa: PT012
        run.outbox.enqueue({"out": make_rows([7, 8])})
        run.outbox.deliver(NOON)
        raise DiskFullError("No room.")
    run.send(make_rows([0, 1]))
    run.finish()
    assert [(row["n"], row[SEQUENCE]) for row in out.rows()] == [(0, 0), (1, 1)]


def test_the_next_step_waits_a_moment_for_an_idle_output_and_not_for_a_busy_one(
    tmp_path, out, monkeypatch
):
    asked, answer = Event(), Event()
    out.hooks[:] = [lambda rows: asked.set(), lambda rows: answer.wait(30)]
    monkeypatch.setattr(timing, "IDLE", 600)
    with OutputRun(tmp_path, {"out": out}, clock=lambda: NOON) as run:
        is_idle = run.outbox._workers["out"].is_idle
        assert is_idle.wait(30)
        run.send(make_rows([0]))
        assert asked.wait(30)
        monkeypatch.setattr(timing, "HEAD_START", 600)
        run.send(make_rows([1]))
        assert out.numbers() == []
        answer.set()
        assert is_idle.wait(30)
        run.send(make_rows([2]))
        assert out.numbers() == [0, 1, 2]


def test_event_ids_differ_between_outputs_states_and_fresh_starts(tmp_path, out):
    for folder in "ab":
        with OutputRun(tmp_path / folder, {"out": out, "other": out}) as run:
            run.send(make_rows([0]))
            run.store.start_afresh()
            run.restart()
            run.send(make_rows([0]))
            run.finish()
    assert len({row[EVENT_ID] for row in out.rows()}) == 8


def test_a_partly_taken_batch_goes_on_where_it_stopped_also_after_a_restart(run, out):
    offered = []

    def take_three(rows):
        offered.append(rows["n"][0])
        if rows["n"][0] == 0:
            raise NotDelivered("Partly.", taken=3, refused={1: "No."})
        raise RunError("Down.")

    out.hooks.append(take_three)
    run.send(make_rows(range(5)))
    run.until_failing()
    run.restart()
    out.recover()
    run.finish()
    assert (offered.count(0), out.numbers()) == (1, [3, 4])
    assert [(row["n"], row[REASON]) for row in run.undelivered()] == [(1, "No.")]


def test_a_long_queue_is_read_in_parts_and_its_room_given_back(run, out, monkeypatch):
    monkeypatch.setattr(queues, "_MOST_ROWS_A_PART", 700)
    monkeypatch.setattr(queues, "_FREE_PAGES_KEPT", 10)
    out.fail(RunError("Down."))
    run.send(make_rows(range(20_000)))
    assert run.queue().read(0, 1000).rows.height == 1400
    ((full,),) = run.store.database.run("PRAGMA page_count")
    out.recover()
    run.finish()
    assert out.numbers() == list(range(20_000))
    assert run.store.database.run("PRAGMA page_count")[0][0] < full / 4


def test_the_wait_that_a_destination_asks_for_is_kept(run, out, monkeypatch):
    attempts = []
    out.fail(NotDelivered("Busy.", retry_after=600))
    out.hooks.insert(0, attempts.append)
    run.send(make_rows([0]))
    run.until_failing()
    run.send(make_rows([1]))
    assert run.outbox.finish(is_final=True, patience=0.3) == 2
    assert len(attempts) == 1


def test_back_off_doubles_with_jitter_up_to_a_limit(monkeypatch):
    monkeypatch.undo()
    assert all(2 <= retry.OUTPUTS.wait_s(4) <= 4 for _ in range(50))
    assert all(15 <= retry.OUTPUTS.wait_s(10**6) <= 30 for _ in range(50))
    assert retry.OUTPUTS.wait_s(1) != retry.OUTPUTS.wait_s(1)


def test_an_output_hears_the_time_only_once_it_has_the_rows_up_to_then(run, out):
    out.fail(RunError("Down."))
    run.send(make_rows(range(2500)))
    run.until_failing()
    out.recover()
    run.until(lambda: any(isinstance(call, tuple) for call in out.calls))
    run.finish()
    assert [len(call) for call in out.calls[:3]] == [1000, 1000, 500]
    assert out.calls[3] == (run.now, False)
    assert out.calls[-1] == (run.now, True)


@pytest.mark.parametrize("error", [ConfigError("No such table."), BrokenPipeError()])
def test_what_no_retry_can_cure_stops_the_analytic_and_loses_nothing(run, out, error):
    out.fail(error)
    with pytest.raises(type(error)):  # noqa: PT012
        run.send(make_rows([0]))
        run.until(lambda: False)
    assert getattr(error, "key", ("outputs", "out")) == ("outputs", "out")
    assert run.queue().status().queued == 1


def test_an_output_that_hangs_holds_up_neither_another_nor_the_stop(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(timing, "AT_STOP", 0.1)
    hanging, working, released = Memory(), Memory(), Event()
    hanging.hooks.append(lambda _: released.wait())
    with OutputRun(tmp_path, {"out": hanging, "working": working}) as run:
        run.send(make_rows(range(3)))
        run.until_delivered("working")
        assert run.outbox.finish(is_final=False) == 3
    released.set()
    assert working.numbers() == [0, 1, 2]
    assert "still queued for the next run: 3" in caplog.text


def test_only_a_working_output_with_a_long_queue_is_behind(run, out, monkeypatch):
    monkeypatch.setattr(outbox, "LONG_QUEUE", 5)
    released = Event()
    out.fail(RunError("Down."))
    out.hooks.insert(0, lambda _: released.wait())
    run.send(make_rows(range(5)))
    assert not run.outbox.is_behind
    run.send(make_rows([5]))
    assert run.outbox.is_behind
    released.set()
    run.until_failing()
    assert not run.outbox.is_behind


def test_queued_rows_keep_their_fields_through_an_edit(run, out):
    out.fail(RunError("Down."))
    run.send(make_rows([0]))
    run.outbox.open({"out": WIDER})
    run.send(make_rows([1]).with_columns(extra=pl.lit("more")))
    run.schema = SCHEMA.without(["note"])
    run.restart()
    run.send(make_rows([2]).drop("note"))
    out.recover()
    run.finish()
    found = [(row.get("note"), row.get("extra")) for row in out.rows()]
    assert found == [("fine", None), ("fine", "more"), (None, None)]


def test_queued_rows_that_an_edited_output_cannot_send_are_set_aside(run, out):
    out.fail(RunError("Down."))
    run.send(make_rows([0]))
    run.outputs = {"out": WebhookOutput(url="http://127.0.0.1:1", body="{{ extra }}")}
    run.schema = WIDER.without(["note"])
    run.restart()
    assert run.finish() == 0
    assert "edited after this row was queued" in run.undelivered()[0][REASON]


def test_the_rows_of_a_removed_output_wait_for_its_return(run, out, caplog):
    out.fail(RunError("Down."))
    run.send(make_rows([0, 1]))
    run.outputs = {"other": Memory()}
    run.restart()
    assert "no output 'out' any more. Its rows (2) are kept" in caplog.text
    out.recover()
    run.outputs = {"out": out}
    run.restart()
    run.finish()
    assert out.numbers() == [0, 1]


def test_a_full_disk_neither_stops_nor_repeats_what_is_queued(run, out, monkeypatch):
    out.fail(RunError("Down."))
    run.send(make_rows(range(2500)))
    with monkeypatch.context() as patch:
        fill_disk(run, patch)
        out.recover()
        run.until(lambda: len(out.rows()) == 2500)
        assert list(run.alarms.active) == [("disk_full", "")]
    assert run.finish() == 0
    assert (out.numbers(), run.alarms.active) == (list(range(2500)), {})


def test_errors_and_reasons_are_masked_before_they_are_kept(tmp_path, out, caplog):
    caplog.set_level(logging.DEBUG)

    def mask(text):
        return text.replace("hunter2", "${KEY}")

    with OutputRun(tmp_path, {"out": out}, mask=mask) as run:
        out.fail(RunError("hunter2 is down."))
        run.send(make_rows([0]))
        assert run.until_failing() == "${KEY} is down."
        out.fail(NotDelivered("", taken=1, refused={0: "hunter2 said no."}))
        run.finish()
        assert run.undelivered()[0][REASON] == "${KEY} said no."
    assert "hunter2" not in caplog.text


def test_a_file_that_could_never_be_written_is_refused_at_the_start(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(RunError, match="Cannot write"):
        OutputRun(tmp_path / "state", {"out": FileOutput(path=tmp_path / "taken" / "rows.csv")})


# All rows are alike, so that nothing but the mark can tell a repeat from a new row.
_SENDS_UNTIL_KILLED = """
import sys
from pathlib import Path
from wakeline.plugin.testing.outputs import OutputRun, make_rows
from wakeline.connectors.file import FileOutput

folder, rows = Path(sys.argv[1]), make_rows([1] * 50)
run = OutputRun(folder / "state", {"out": FileOutput(path=folder / "rows.jsonl")})
while True:
    run.send(rows)
"""


def test_a_file_has_each_row_once_through_kills(tmp_path):
    file, chance = tmp_path / "rows.jsonl", random.Random(1)
    file.touch()
    for _ in range(3):
        size = file.stat().st_size
        command = [sys.executable, "-c", _SENDS_UNTIL_KILLED, tmp_path]
        with subprocess.Popen(command, cwd=ROOT) as process:
            try:
                eventually(lambda: file.stat().st_size > size)  # noqa: B023
                time.sleep(chance.random() / 10)
            finally:
                process.kill()
    with OutputRun(tmp_path / "state", {"out": FileOutput(path=file)}) as run:
        assert run.finish() == 0
        committed = run.queue().status().enqueued
    assert [json.loads(line)["n"] for line in file.read_text().splitlines()] == [1] * committed


def test_only_the_end_of_a_queue_is_noted_without_a_sync(tmp_path):
    with closing(StateStore(tmp_path)) as store:
        queue = queues.Queues(store.database).of("out", store.identity)
        with store.database.transaction():
            queue.put(queues.QueuedRows(make_rows([0, 1]), queues.StoredSchema.of(SCHEMA)))
        assert not queue.advance_to_end(1, None)
        assert queue.status().delivered == 0
        assert queue.advance_to_end(2, None)
        assert queue.status().queued == 0
        # The next commit is synced again.
        assert store.database.run("PRAGMA synchronous") == [(2,)]
