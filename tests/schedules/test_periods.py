"""`period`, run times in paths and URLs, and `replace_period`."""

from datetime import timedelta

import psycopg
import pytest

from wakeline.analytic.config.definition import Definition
from wakeline.analytic.config.wiring import Wiring
from wakeline.analytic.testing import run_tests
from wakeline.core.columns import TIME
from wakeline.core.errors import ConfigError, RunError
from wakeline.core.run_context import RunContext, parse_time
from wakeline.plugin.testing.tools import START, VANS, as_sent, column, van

DAY = 86_400
CUT_OFFS = [
    "wakeline.analytic.periods.record_success",
    "wakeline.connectors.layer.LayerBatchWriter.publish",
]
DAILY = {"at": "00:30", "time_zone": "Europe/Berlin"}


def days(*numbers, v=0, period="1 d"):
    """A row at noon, so many days after 15 January."""
    rows = as_sent([van(n * DAY, v=v + n) for n in numbers])
    return {"rows": {"type": "inline", "rows": rows, "period": period, **VANS}}


def after_day(number):
    return START + timedelta(days=number, hours=11.5)


def test_each_run_writes_its_own_period_to_its_own_path(folder):
    steps = {"times": {"tool": "calculate_field", "fields": {"before": "previous_run_time()"}}}
    outputs = {"out": {"type": "file", "path": "../{run_time:%Y/%m-%d}.jsonl"}}
    folder.write(schedule=DAILY, sources=days(*range(9)), steps=steps, outputs=outputs)

    def run(day, **options):
        folder.run(after_day(day), **options)
        return column(folder.rows(f"2026/01-{16 + day}.jsonl"), "v", "before")

    assert run(0) == [(0, None)]
    assert run(1) == [(1, "2026-01-15T23:30:00Z")]
    # A report stays one day's, however many were missed.
    assert run(5) == [(5, "2026-01-16T23:30:00Z")]
    assert run(1) == [(1, "2026-01-15T23:30:00Z")]
    assert run(3, rerun=True) == [(3, "2026-01-16T23:30:00Z")]
    assert run(8, rerun=True) == [(8, "2026-01-20T23:30:00Z")]
    folder.run(after_day(6), dry_run=True)
    assert run(7) == [(7, "2026-01-20T23:30:00Z")]
    assert run(8, fresh=True) == [(8, None)]


def test_alerts_of_missed_periods_are_sent_once(folder, receiver, impatient):
    outputs = {"out": {"type": "webhook", "url": receiver.url + "?from={previous_run_time}"}}
    folder.write(schedule=DAILY, sources=days(*range(9)), outputs=outputs)
    folder.run(after_day(0))
    folder.run(after_day(3))
    assert receiver.requests[-1].path.endswith("?from=2026-01-15T23:30:00Z")
    receiver.go_down()
    with pytest.raises(RunError, match="1 still queued"):
        folder.run(after_day(4))
    receiver.come_up()
    folder.run(after_day(5))
    assert column(receiver.received(), "v") == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("cut_off", CUT_OFFS)
def test_a_run_that_is_cut_off_as_it_publishes_adds_no_row_twice(
    folder, postgis, receiver, monkeypatch, cut_off
):
    def die(*_):
        raise KeyboardInterrupt

    table = f"cut_{len(cut_off)}"
    outputs = {
        "table": {"type": "postgres", "url": postgis, "table": table, "write": "append"},
        "layer": {"type": "layer", "name": "days", "write": "append"},
        "hook": {"type": "webhook", "url": receiver.url},
    }
    folder.write(schedule=DAILY, sources=days(*range(9)), outputs=outputs)
    folder.run(after_day(0))
    with monkeypatch.context() as patch:
        patch.setattr(cut_off, die)
        with pytest.raises(KeyboardInterrupt):
            folder.run(after_day(1))
    folder.run(after_day(3))
    with psycopg.connect(postgis) as connection:
        in_table = [v for (v,) in connection.execute(f"SELECT v FROM {table} ORDER BY t")]
    sent = column(receiver.received(), "v")
    assert in_table == sent == folder.layer("days")["v"].to_list() == [0, 1, 2, 3]


def test_a_rerun_corrects_its_period_in_a_table(folder, postgis):
    table = {"type": "postgres", "url": postgis, "table": "days", "write": "replace_period"}

    def run(day, v, steps=None):
        sources = days(*range(9), v=v)
        folder.write(schedule=DAILY, sources=sources, steps=steps, outputs={"out": table})
        folder.run(after_day(day))

    def values():
        with psycopg.connect(postgis) as connection:
            return [v for (v,) in connection.execute("SELECT v FROM days ORDER BY t")]

    run(0, 0)
    run(3, 0)
    run(2, 100)
    assert values() == [0, 1, 102, 3]
    run(1, 0, {"none": {"tool": "filter_by_expression", "where": "v < 0"}})
    assert values() == [0, 102, 3]
    moved = {"tool": "calculate_field", "fields": {"t": "t - INTERVAL '1' DAY"}}
    with pytest.raises((ConfigError, RunError), match="period"):
        run(3, 0, {"moved": moved})
    assert values() == [0, 102, 3]


def test_daily_totals_in_a_layer_have_no_hole_and_no_repeat(folder):
    folder.store(*(van(hour * 3600) for hour in range(-12, 6 * 24, 6)))
    folder.write(
        schedule={"at": "02:00"},
        sources={"vans": {"type": "layer", "name": "vans", "period": "1 d"}},
        steps={"cells": {"tool": "aggregate_points", "h3": 5, "every": "1 d"}},
        outputs={"totals": {"type": "layer", "name": "totals", "write": "replace_period"}},
    )
    folder.run("2026-01-16T02:00Z")
    folder.run("2026-01-19T02:00Z")
    folder.store(van(DAY + 1))
    folder.run("2026-01-17T02:00Z", rerun=True)
    folder.run("2026-01-20T02:00Z")
    assert folder.layer("totals").sort(TIME)["count"].to_list() == [4, 5, 4, 4, 4]


def test_the_period_of_a_first_run_that_fails_is_made_up_for(folder):
    outputs = {"days": {"type": "layer", "name": "days", "write": "append"}}
    sources = {"vans": {"type": "layer", "name": "vans", "period": "1 d"}}
    folder.write(schedule=DAILY, sources=sources, outputs=outputs)
    with pytest.raises(RunError, match="no layer 'vans'"):
        folder.run(after_day(1))
    folder.store(*(van(n * DAY, v=n) for n in range(4)))
    folder.run(after_day(2))
    assert folder.layer("days")["v"].to_list() == [1, 2]


def test_a_test_runs_at_its_first_time(folder):
    tests = {"monday": [{"at": after_day(4).isoformat()}, {"expect": {"out": [{"v": 4}]}}]}
    folder.write(schedule=DAILY, sources=days(*range(9)), tests=tests)
    assert [verdict.failure for verdict in run_tests(folder.file)] == [[]]


@pytest.mark.parametrize(
    ("text", "in_path", "in_url"),
    [
        ("{run_time}", "20260118T233000Z", "2026-01-18T23:30:00Z"),
        ("{previous_run_time}", "19700101T000000Z", "1970-01-01T00:00:00Z"),
        ("{run_time:%G-W%V}", "2026-W04", "2026-W04"),
        ("{run_time:%d %H:%M%z}", "19 00:30+0100", "19%2000:30%2B0100"),
        ("{run_time:epoch_s}", "1768779000", "1768779000"),
        ("${run_time}{other}", "${run_time}{other}", "${run_time}{other}"),
    ],
)
def test_spellings(text, in_path, in_url):
    run_context = RunContext(parse_time("2026-01-18T23:30:00Z"))
    spelt = [run_context.fill(text, "Europe/Berlin", is_url=is_url) for is_url in (False, True)]
    assert spelt == [in_path, in_url]


def test_a_source_may_be_dated(folder):
    (folder.root / "2026-01-15.csv").write_text("n\n7\n")
    folder.write(sources={"day": {"type": "file", "path": "../{run_time:%Y-%m-%d}.csv"}})
    folder.run(0)
    assert folder.rows() == [{"n": 7}]


FEEDS = {"feeds": {"vans": {"type": "http"}}}
SWAP = {"outputs": {"t": {"type": "postgres", "url": "", "table": "t", "write": "replace_period"}}}


def file(path):
    return {"outputs": {"out": {"type": "file", "path": path}}}


@pytest.mark.parametrize(
    ("analytic", "message"),
    [
        (FEEDS | {"schedule": DAILY}, "schedule: .*has no schedule"),
        (FEEDS | {"sources": days(0)}, "rows.period: .*only in a batch"),
        (FEEDS | file("{run_time}.csv"), "out.path: Only a batch analytic has a run time"),
        ({"sources": days(0)} | file("{run_time:yyyy}.csv"), "out.path: 'yyyy' is not a pattern"),
        ({"sources": days(0)} | file("{run_time:%Y/../..}/a.csv"), "is not a pattern"),
        ({"sources": days(0, period=None)} | SWAP, "t.write: `replace_period` needs"),
        (
            SWAP
            | {"sources": {"a": days(0)["rows"], "b": days(0, period="2 d")["rows"]}}
            | {"steps": {"both": {"tool": "merge", "from": ["a", "b"]}}},
            "the same `period` on a, b",
        ),
    ],
)
def test_mistakes(analytic, message):
    with pytest.raises(ConfigError, match=message):
        Wiring(Definition(analytic))


def test_a_live_analytic_refuses_a_run_time(folder):
    folder.write(**FEEDS, sources={})
    with pytest.raises(ConfigError, match="Only a batch analytic"):
        folder.run(at=0)
