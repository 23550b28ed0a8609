import json

import polars as pl
import pytest
import typer
from typer.testing import CliRunner

from tests.outputs.receiver import receiver  # noqa: F401
from wakeline.analytic.dead_letter import rejected
from wakeline.analytic.dead_letter.rejected import RejectedOutput, RejectedRows
from wakeline.cli.dead_letter import rejected_command, resend_command
from wakeline.core.alarms import Alarms
from wakeline.core.errors import ConfigError, RunError
from wakeline.engine.outcome import REJECTED, REJECTED_SCHEMA
from wakeline.plugin.testing.outputs import (
    OutputRun,
    make_rows,
    quick_retries,  # noqa: F401
)

app = typer.Typer()
app.command("rejected")(rejected_command)
app.command("resend")(resend_command)

ANALYTIC = """
feeds: {vans: {type: http}}
outputs: {out: {type: webhook, url: "${HOOK}"}}
"""


@pytest.fixture
def peer(receiver):  # noqa: F811
    return receiver


@pytest.fixture
def call(tmp_path, peer, monkeypatch):
    (tmp_path / "fleet.yaml").write_text(ANALYTIC)
    monkeypatch.setenv("HOOK", peer.url)

    def call(command, *options):
        arguments = [command, str(tmp_path / "fleet.yaml"), *options]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        if command == "rejected":
            return [json.loads(line) for line in result.stdout.splitlines()]
        return result.stderr.strip()

    return call


@pytest.fixture
def folder(tmp_path):
    return tmp_path / ".wakeline" / "fleet"


@pytest.fixture
def run(folder, peer):
    """Rows 1 and 2 are undelivered."""
    with OutputRun(folder, {"out": peer.output()}) as run:
        run.send(make_rows(range(4), {1: "poison", 2: "poison"}))
        run.until_delivered()
        yield run


@pytest.fixture
def reject(folder):
    """Rejects records in a running analytic, which it returns."""
    output = RejectedOutput(rows=RejectedRows(folder, str))
    with OutputRun(folder, {REJECTED: output}, REJECTED_SCHEMA) as run:

        def reject(*records, origin="vans", reason="No time.", dropped=True):
            rows = [(origin, "row 1", reason, record, dropped) for record in records]
            table = pl.DataFrame(rows, dict(REJECTED_SCHEMA.columns), orient="row")
            with run.store.database.transaction():
                run.outbox.enqueue({REJECTED: table})
            run.until_delivered(REJECTED)
            return run

        yield reject


def test_undelivered_and_queued_rows_are_listed_while_it_runs(run, peer, call, monkeypatch):
    monkeypatch.delenv("HOOK")
    peer.answer = lambda _: 503
    run.send(make_rows([4]))
    run.until(lambda: run.queue().status().error)
    listed = call("rejected")
    assert [
        (row["status"], json.loads(row["record"])["n"], row["reason"][21:24]) for row in listed
    ] == [
        ("undelivered", 1, "422"),
        ("undelivered", 2, "422"),
        ("queued", 4, "503"),
    ]
    assert call("rejected", "--status", "queued") == listed[2:]
    assert call("rejected", "--reason", "unprocessable") == listed[:2]
    assert call("rejected", "--id", listed[1]["id"]) == listed[1:2]
    assert call("rejected", "--item", "vans") == []


def test_a_running_analytic_sends_a_chosen_row_again_under_its_event_id(run, peer, call):
    first, second = call("rejected")
    peer.answer = lambda _: 200
    assert call("resend", "--id", second["id"]).startswith("Queued again: 1.")
    run.until_delivered()
    assert [(row["n"], row["event_id"]) for row in peer.received()[2:]] == [(2, second["id"])]
    assert call("rejected") == [first]


def test_the_rows_of_a_stopped_analytic_are_sent_at_once(run, peer, call):
    run.stop()
    ids = [row["id"] for row in call("rejected")]
    with pytest.raises(RunError, match="0 delivered, 2 refused"):
        call("resend")
    peer.answer = lambda _: 200
    assert call("resend") == "2 delivered, 0 refused, 0 still queued."
    assert [row["event_id"] for row in peer.received()[2:]] == ids
    assert call("resend") == "There is nothing to send."


def test_a_misspelt_output_is_named(run, call):
    with pytest.raises(ConfigError, match="Did you mean 'out'"):
        call("resend", "--item", "outt")


def test_an_analytic_that_never_ran_has_nothing_and_gets_no_state(call, folder):
    assert (call("rejected"), call("resend")) == ([], "There is nothing to send.")
    assert not folder.exists()


def test_dropped_records_go_back_to_their_feed_once_each(reject, call):
    reject("a", "a", "b")
    reject("kept", dropped=False)
    outbox = reject("late", origin="speeding").outbox
    assert call("resend", "--rejected").startswith("Handed back: 3.")
    assert call("resend", "--rejected").startswith("There is nothing to hand back.")
    assert [row["status"] for row in call("rejected")] == [*["resent"] * 3, "nulled", "rejected"]
    with pytest.raises(RunError), outbox.take_resends():
        raise RunError("The feed's log is full.")
    with outbox.take_resends() as resends:
        assert resends == {"vans": ["a", "a", "b"]}
    with outbox.take_resends() as resends:
        assert resends == {}


def test_each_reason_is_logged_once(reject, caplog):
    for reason in ("'x' is not a time.", "'y' is not a time.", "No track."):
        reject("a", "b", reason=reason)
    assert caplog.messages == [
        "Set aside a row from 'vans', row 1: 'x' is not a time.",
        "Set aside a row from 'vans', row 1: No track.",
    ]


def test_the_file_of_rejected_rows_is_rotated(reject, call, folder, monkeypatch):
    monkeypatch.setattr(rejected, "MOST_BYTES", 1000)
    older = folder / rejected.OLDER_FILE
    for text in ("a" * 1000, "b" * 1000):
        reject(text).until(lambda text=text: older.exists() and text in older.read_text())
    reject("c")
    assert [row["record"][0] for row in call("rejected")] == ["b", "c"]
    said = CliRunner().invoke(app, ["rejected", str(folder.parents[1] / "fleet.yaml")]).stderr
    assert "deleted for want of room: 1." in said
    RejectedRows(folder, str).review(alarms := Alarms())
    assert "1 in all" in alarms.active["rows_dropped", REJECTED].cause


def test_a_line_that_is_still_being_written_is_not_listed(reject, call, folder):
    reject("a")
    with (folder / rejected.FILE).open("a") as file:
        file.write('{"from":"va')
    assert [row["record"] for row in call("rejected")] == ["a"]
