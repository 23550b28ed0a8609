"""Which rows open, clear, correct and withdraw an alert."""

import json
import random
import shutil
from contextlib import closing

import pytest

import wakeline
from tests.alerts.support import (
    FAST,
    INSIDE,
    OUTSIDE,
    SILENT,
    SPEEDING,
    VISITS,
    Watch,
    alerts_in,
    only,
)
from tests.support import eventually
from wakeline.core.clock import wall_time
from wakeline.core.units import DAY, SECOND
from wakeline.plugin.testing.tools import SQUARE, VANS, zones
from wakeline.store.alerts import store
from wakeline.store.alerts.inbox import Choice
from wakeline.workspace.alerts import AlertDesk

DWELLS = {"visits": {**VISITS["visits"], "dwell_after": "60 s"}}


def history(alert):
    return [each["what"] for each in alert["history"]]


def test_a_visit_is_one_alert(watch):
    watch.run(DWELLS, title="{{ id }} is in {{ fence_name }}")
    watch.send((0, OUTSIDE), (10, INSIDE))
    watch.wait(100)
    assert watch.seen == [("a is in Yard", "open")]
    watch.send((120, OUTSIDE), (130, INSIDE))
    assert [status for _, status in watch.seen] == ["cleared", "open"]
    first = watch.alerts[0]
    assert (first["ended"] - first["began"], first["x"]) == (110 * SECOND, INSIDE)


def test_an_incident_is_one_alert_however_many_rows_it_has(watch):
    watch.run(SPEEDING)
    watch.send(*((t, OUTSIDE + t / 1e4, "a", 60 + t) for t in range(50)))
    watch.send((50, 11.0, "a", 70))
    (alert,) = watch.alerts
    assert (alert["title"], json.loads(alert["json"])["v"]) == ("a: speeding", 60)
    assert alert["latest"]["x"] == 11.0
    watch.answer("closed")
    watch.send((51, 11.0, "a", 70))
    watch.send((52, 11.0, "a", 0))
    assert watch.seen == [("a: speeding", "closed")]
    assert watch.store.run("SELECT count(*) FROM sightings") == [(4,)]


@pytest.mark.parametrize("below", [{}, only("gap_status = 'Started'")])
def test_a_gap_is_one_alert(watch, below):
    watch.run(SILENT | below).send((0,))
    watch.wait(150)
    assert watch.seen == [("a has fallen silent", "open")]
    watch.send((160,))
    assert watch.seen == [("a has fallen silent", "cleared")]


def test_any_other_row_is_an_alert_of_its_own(watch):
    watch.run(FAST).send((0, OUTSIDE, "a", 60), (1, OUTSIDE, "a", 60), (2, OUTSIDE, "a", 0))
    assert watch.seen == [("a: fast", "open")] * 2


@pytest.mark.parametrize(
    ("steps", "while_inside", "afterwards"),
    [
        (DWELLS | only("event = 'dwell'"), ["open"], ["cleared"]),
        (DWELLS | only("event = 'dwell'") | {"few": {"tool": "select_fields", "keep": ["id"]}},
         ["open"], ["cleared"]),
        ({"visits": {**DWELLS["visits"], "events": ["dwell", "exit", "lost"]}},
         ["open"], ["cleared"]),
        ({"visits": {**DWELLS["visits"], "events": ["dwell"]}}, ["open"], ["cleared"]),
        (DWELLS | only("fence_name = 'Other'"), [], []),
        # Here it is leaving that the user wants to hear of.
        (DWELLS | only("event = 'exit'"), [], ["open", "open"]),
        ({"visits": {**VISITS["visits"], "events": ["exit"]}}, [], ["open", "open"]),
        ({"visits": {**VISITS["visits"], "events": ["enter", "exit"]}} | only("event = 'exit'"),
         [], ["open", "open"]),
    ],
)  # fmt: skip
def test_an_end_clears_whatever_is_left_out(watch, steps, while_inside, afterwards):
    watch.run(steps).send((0, INSIDE), (1, INSIDE, "brief"), (5, OUTSIDE, "brief"), (70, INSIDE))
    assert [a["status"] for a in watch.alerts if a["track"] == "a"] == while_inside
    watch.send((80, OUTSIDE))
    assert [status for _, status in watch.seen] == afterwards


@pytest.mark.parametrize("below", [{}, {"later": {"tool": "delay", "by": "5 s"}}])
def test_ends_that_the_step_does_not_emit_clear_it_and_reach_nothing_else(watch, tmp_path, below):
    steps = {"visits": {**VISITS["visits"], "events": ["enter"], "time_window": "1 h"}} | below
    outputs = {"out": {"type": "alert"}, "log": {"type": "file", "path": "log.jsonl"}}
    watch.run(steps, more={"outputs": outputs})
    watch.send((0,), (0, OUTSIDE, "b"), (10, INSIDE), (10, INSIDE, "b"))
    watch.send((40,))
    assert [status for _, status in watch.seen] == ["cleared", "open"]
    watch.send_late((30,))
    assert watch.alerts[0]["ended"] == watch.start + 30 * SECOND
    watch.wait(3_700)
    assert [bool(each["history"][-1]["note"]) for each in watch.alerts] == [False, True]
    assert [status for _, status in watch.seen] == ["cleared"] * 2
    watch.stop()
    logged = (tmp_path / "analytics/log.jsonl").read_text().splitlines()
    assert [json.loads(each)["event"] for each in logged] == ["enter"] * 2


@pytest.mark.parametrize(
    ("below", "status"),
    [
        (only("v > 90 AND fence_name = 'Yard'"), "cleared"),
        (only("v > 90 AND event = 'exit'"), "open"),
        (only("visit_duration_s > 5"), "open"),
        ({"more": {"tool": "calculate_field", "fields": {"out": "event = 'exit'"}}} | only("out"),
         "open"),
    ],
)  # fmt: skip
def test_an_end_stays_open_only_if_it_was_picked_out_as_one(watch, below, status):
    watch.run(VISITS | below).send((0,), (10, INSIDE), (20, OUTSIDE, "a", 99))
    assert watch.seen == [("a left Yard", status)]


def test_a_gap_clears_once_its_track_is_forgotten(watch, tmp_path):
    steps = {"silent": {**SILENT["silent"], "time_window": "300 s"}}
    outputs = {"out": {"type": "alert"}, "log": {"type": "file", "path": "log.jsonl"}}
    watch.run(steps, more={"outputs": outputs}).send((0,), (0, OUTSIDE, "b"))
    watch.wait(299)
    assert [status for _, status in watch.seen] == ["open"] * 2
    watch.wait(2)
    assert [status for _, status in watch.seen] == ["cleared"] * 2
    assert "forgotten" in watch.alerts[0]["history"][-1]["note"]
    watch.send_late((290, OUTSIDE, "b"))
    assert [(a["ended"] - watch.start) // SECOND for a in watch.alerts] == [300, 290]
    watch.stop()
    logged = (tmp_path / "analytics/log.jsonl").read_text().splitlines()
    assert [json.loads(each)["gap_status"] for each in logged] == ["Started", "Started", "Ended"]


def test_a_title_is_the_same_for_whole_columns_as_row_by_row(watch):
    plain = " {{ id }}\n{{ job }}/{{ v }} {{fence_name}}"
    outputs = {
        name: {"type": "alert", "title": title}
        for name, title in {"a": plain, "b": "{% if true %}" + plain + "{% endif %}"}.items()
    }
    watch.run(VISITS, more={"outputs": outputs})
    watch.send((0, INSIDE, "Müller  <b>", 7, "045"), (0, INSIDE, "{}", -1))
    titles = sorted(title for title, _ in watch.seen)
    assert titles == ["Müller <b> 045/7 Yard"] * 2 + ["{} /-1 Yard"] * 2
    assert len(watch.inbox.newest(Choice(search="MULLER yard"), 9)) == 2


def test_a_row_that_the_title_does_not_fit_is_an_alert_all_the_same(watch):
    watch.run(VISITS, title="{{ 1 / v }}").send((0, INSIDE))
    assert watch.seen == [("a is inside Yard", "open")]


# Late rows


def test_a_retraction_withdraws_it(watch):
    watch.run(SILENT).send((0,))
    watch.wait(150)
    watch.send_late((90,))
    assert [status for _, status in watch.seen] == ["withdrawn"]
    watch.run({"visits": {**VISITS["visits"], "confirm_after": "20 s"}}, "other")
    watch.send((200, INSIDE, "b"), (230, INSIDE, "b"))
    watch.send_late((215, OUTSIDE, "b"))
    assert watch.seen[1:] == [("b is inside Yard", "withdrawn")]


@pytest.mark.parametrize("steps", [VISITS, SPEEDING, VISITS | only("fence_name = 'Yard'")])
@pytest.mark.parametrize("has_ended", [False, True])
def test_an_earlier_start_corrects_the_same_alert(watch, steps, has_ended):
    watch.run(steps, title="{{ v }}").send((0,), (20, INSIDE, "a", 70), (30, INSIDE, "a", 80))
    watch.answer()
    if has_ended:
        watch.send((40,))
    watch.send_late((10, INSIDE, "a", 60))
    (alert,) = watch.alerts
    assert (alert["title"], alert["began"]) == ("60", watch.start + 10 * SECOND)
    assert alert["status"] == ("cleared" if has_ended else "acknowledged")
    assert history(alert)[-1] == "corrected"
    watch.send((100,))
    assert watch.seen == [("60", "cleared")]


def test_an_end_that_is_retracted_opens_it_again(watch):
    watch.run({"speeding": {**SPEEDING["speeding"], "close": "v = 0 AND prev(v) > 55"}})
    watch.send((30, OUTSIDE, "a", 60), (50, OUTSIDE, "a", 0))
    assert watch.seen == [("a: speeding", "cleared")]
    watch.send_late((40, OUTSIDE, "a", 52))
    assert watch.seen == [("a: speeding", "open")]
    assert history(watch.alerts[0]) == ["opened", "cleared", "reopened"]


def test_a_late_row_opens_an_alert_whose_end_has_passed(watch):
    watch.run(SPEEDING | only("v > 90")).send((0, OUTSIDE, "a", 60), (20,))
    assert watch.seen == []
    watch.send_late((10, OUTSIDE, "a", 99))
    assert watch.seen == [("a: only", "cleared")]


LATER = {"later": {"tool": "delay", "by": "5 s"}}


@pytest.mark.parametrize(
    "steps",
    [
        SPEEDING | only("v > 90"),
        SPEEDING | LATER | only("v > 90"),
        SPEEDING | only("v > 90") | LATER,
        SPEEDING | only("v > 90") | {"once": {"tool": "deduplicate", "key": "v"}},
    ],
)
def test_so_it_does_after_its_track_was_silent_for_days(watch, steps):
    watch.run(steps).send((0, OUTSIDE, "a", 60), (20,))
    watch.wait(4 * DAY // SECOND)
    watch.store.prune(watch.now)
    watch.send_late((10, OUTSIDE, "a", 99))
    watch.wait(31)
    assert [(a["status"], a["ended"]) for a in watch.alerts] == [
        ("cleared", watch.start + 20 * SECOND)
    ]


def test_ends_that_a_filter_leaves_without_an_alert_take_no_room(watch):
    watch.run(VISITS | only("id = 'a'"))
    watch.send(*((t, lon, track) for t, lon in enumerate([INSIDE, OUTSIDE]) for track in "abc"))
    assert watch.seen == [("a is inside Yard", "cleared")]
    assert watch.store.run("SELECT DISTINCT track FROM sightings") == [("a",)]


def test_an_end_that_overtakes_its_start_clears_it(watch):
    watch.run(VISITS | only("event = 'enter'") | LATER).send((0,), (1, INSIDE), (2,))
    watch.wait(10)
    assert watch.seen == [("a entered Yard", "cleared")]


def standing(alerts):
    return sorted(
        (a["track"], a["began"], a["ended"] or 0, a["title"])
        for a in alerts
        if a["status"] != "withdrawn"
    )


@pytest.mark.parametrize(
    "steps",
    [
        VISITS,
        SPEEDING | only("v > 80"),
        VISITS | only("event = 'exit'"),
        VISITS | only("v > 80"),
        VISITS | only("id < 'e' AND fence_name != 'edit 0'"),
        {"visits": {**VISITS["visits"], "events": ["enter"]}},
    ],
)
def test_any_order_ends_as_a_batch_run(watch, tmp_path, steps):
    rng = random.Random(str(steps))
    rows = [
        (t, rng.choice([INSIDE, INSIDE, OUTSIDE]), track, rng.choice([0, 60, 70, 90]))
        for t in range(0, 150, 10)
        for track in "abcdef"
    ]
    batch = tmp_path / "batch"
    batch.mkdir()
    (batch / "vans.json").write_text(json.dumps([watch.row(*each) for each in rows]))
    vans = {"type": "file", "path": "vans.json", **VANS}
    analytic = {
        "sources": {"vans": vans, "zones": zones({"name": "Yard", "shape": SQUARE})},
        "steps": steps,
        "outputs": {"out": {"type": "alert", "title": "{{ v }}"}},
    }
    (batch / "job.yaml").write_text(json.dumps(analytic))
    wakeline.run(batch / "job.yaml")
    expected = standing(alerts_in(batch))
    wakeline.run(batch / "job.yaml")
    assert standing(alerts_in(batch)) == expected != []

    rng.shuffle(rows)
    for start in range(0, len(rows), 30):
        edited = json.loads(json.dumps(steps).replace("edit 0", f"edit {start}"))
        watch.run(edited, f"renamed_{start}", title="{{ v }}")
        watch.send_late(*rows[start : start + 30])
    assert standing(watch.alerts) == expected


# Each opens once


def test_a_restored_state_opens_nothing_again(watch, tmp_path):
    state, copy = tmp_path / ".wakeline/analytics", tmp_path / "copy"
    watch.run(VISITS).send((0,))
    watch.stop()
    shutil.copytree(state, copy)
    watch.run(VISITS).send((10, INSIDE))
    watch.answer()
    watch.stop()
    shutil.rmtree(state)
    copy.rename(state)
    watch.run(VISITS).send((10, INSIDE))
    assert watch.seen == [("a entered Yard", "acknowledged")]


def test_rows_that_come_again_after_a_crash_open_nothing(watch, monkeypatch):
    more = {"correct_late": "0 s"}
    with monkeypatch.context() as patch:
        patch.setattr("wakeline.store.queues.Queue.advance", lambda *_: None)
        patch.setattr("tests.alerts.support.eventually", lambda delivered: delivered())
        watch.run(FAST, more=more).send((0, OUTSIDE, "a", 60))
        eventually(lambda: watch.alerts)
        watch.stop()
    watch.run(FAST, more=more).send((1, OUTSIDE, "b", 60))
    assert [each["track"] for each in watch.alerts] == ["a", "b"]


def test_it_outlasts_edits_and_renames(watch):
    watch.run(VISITS, title="in").send((0,), (20, INSIDE))
    watch.answer()
    watch.run({"stays": {**VISITS["visits"]}}, title="in")
    watch.run({"stays": {**VISITS["visits"], "exit_margin": "5 m"}}, "renamed", title="new")
    watch.send((30, INSIDE))
    assert [(a["title"], a["output"], a["status"]) for a in watch.alerts] == [
        ("in", "renamed", "acknowledged")
    ]
    watch.send_late((10, INSIDE))
    watch.send((100,))
    assert watch.seen == [("new", "cleared")]


def test_an_output_that_is_added_alerts_on_what_is_going_on(watch):
    watch.run(VISITS, None).send((0,), (10, INSIDE))
    assert watch.run(VISITS).seen == [("a entered Yard", "open")]
    watch.run(VISITS).send((20,))
    assert watch.seen == [("a entered Yard", "cleared")]


@pytest.mark.parametrize("between", [{}, LATER])
@pytest.mark.parametrize("also", ["", " AND event = 'enter'"])
def test_a_filter_that_is_widened_alerts_on_what_is_going_on(watch, between, also):
    watch.run(VISITS | between | only(f"id = 'a' AND fence_name = 'Yard'{also}"))
    watch.send(*((t, lon, track) for t, lon in enumerate([OUTSIDE, INSIDE]) for track in "abc"))
    watch.wait(10)
    watch.run(VISITS | between | only(f"id IN ('a', 'b') AND fence_name = 'Yard'{also}")).wait(10)
    assert watch.seen == [("a entered Yard", "open"), ("b entered Yard", "open")]
    watch.send(*((30, OUTSIDE, track) for track in "abc"))
    watch.wait(10)
    assert watch.seen == [("a entered Yard", "cleared"), ("b entered Yard", "cleared")]


@pytest.mark.parametrize("where", ["v > 80", "x() > 10.006"])
@pytest.mark.parametrize("before", [None, "fence_name = 'Other'"])
def test_an_edit_does_not_judge_an_entry_by_a_later_row(watch, where, before):
    watch.run(VISITS | only(before or where)).send((0,), (10, INSIDE), (20, 10.007, "a", 99))
    assert watch.run(VISITS | only(f"{where} AND id != 'b'")).seen == []


@pytest.mark.parametrize(
    "between",
    [
        {},
        LATER,
        {"once": {"tool": "deduplicate", "key": ["id", "event_time", "event"]}},
        LATER | {"once": {"tool": "deduplicate", "key": ["id", "event_time", "event"]}},
    ],
)
def test_a_late_row_meets_the_filter_that_its_neighbours_met(watch, between):
    """The feed lags, so all the rows are dated before the edit."""
    watch.now += 180 * SECOND
    watch.run(VISITS | between | only("id = 'old'"))
    watch.send((0, OUTSIDE, "old"), (0, OUTSIDE, "new"))
    watch.wait(10)
    watch.run(VISITS | between | only("id = 'new'")).wait(10)
    watch.send(*((t, OUTSIDE, track) for t in (10, 13) for track in ("old", "new")))
    watch.wait(10)
    watch.send_late((11, INSIDE, "old"), (11, INSIDE, "new"))
    for _ in range(3):
        watch.wait(31)
    assert watch.seen == [("new entered Yard", "cleared")]


def test_after_a_fresh_start_it_goes_on_or_stays_open(watch):
    watch.run(VISITS).send((0, INSIDE), (1, INSIDE, "b"))
    watch.answer()
    watch.run(VISITS, fresh=True).send((10, INSIDE))
    assert [status for _, status in watch.seen] == ["acknowledged", "open"]
    watch.send((20,), (21, OUTSIDE, "b"))
    assert [status for _, status in watch.seen] == ["cleared", "open"]
    assert history(watch.alerts[1]) == ["opened", "orphaned"]


def test_retention_drops_only_what_is_over(watch, monkeypatch):
    watch.run(VISITS).send(*((0, INSIDE, track) for track in "abcde"))
    watch.answer()
    watch.send((10, OUTSIDE, "c"))
    watch.send((11, OUTSIDE, "d"))
    watch.answer("closed", 4)
    monkeypatch.setattr(store, "MOST_KEPT", 2)
    watch.store.prune(wall_time())
    assert len(watch.alerts) == 5, "a late row would open it again"
    watch.store.prune(wall_time() + DAY)
    assert [each["track"] for each in watch.alerts] == ["a", "b", "d", "e"]
    assert not watch.store.run("SELECT 1 FROM sightings WHERE track = 'c'")
    watch.store.prune(wall_time() + 91 * DAY)
    assert [status for _, status in watch.seen] == ["acknowledged", "open"]
    for table in ("history", "sightings"):
        assert watch.store.run(f"SELECT count(*) FROM {table}") == [(2 + (table == "history"),)]
    watch.send((20,))
    assert watch.seen[0][1] == "cleared"


def test_a_server_prunes_a_flood_as_it_comes(watch, monkeypatch):
    monkeypatch.setattr(store, "MOST_KEPT", 5)
    monkeypatch.setattr("wakeline.workspace.alerts._FEWEST_NEW_ENTRIES", 10)
    watch.run(VISITS, more={"correct_late": "0 s"})
    with closing(AlertDesk(watch.root)) as desk:
        for second in range(0, 40, 2):
            watch.send((second, INSIDE), (second + 1,))
            desk.prune()
    assert 5 <= len(watch.alerts) < 10


def test_a_damaged_store_keeps_the_rows_waiting(tmp_path):
    (tmp_path / ".wakeline").mkdir()
    (damaged := tmp_path / ".wakeline/alerts.sqlite").write_text("not a database" * 20)
    with closing(Watch(tmp_path)) as watch:
        watch.run(VISITS)
        watch._feeds.streams["vans"].send([watch.row(0, INSIDE)])
        watch._loop.step()
        damaged.unlink()
        watch.wait(0)
        assert watch.seen == [("a is inside Yard", "open")]


@pytest.mark.parametrize(
    ("late", "status", "began"), [((10, INSIDE), "acknowledged", 10), ((30,), "withdrawn", 20)]
)
def test_late_rows_correct_what_was_going_on_when_the_output_came(watch, late, status, began):
    steps = {"visits": {**VISITS["visits"], "confirm_after": "15 s"}}
    watch.run(steps, None).send((0,), (20, INSIDE), (40, INSIDE))
    watch.run(steps).answer()
    watch.send_late(late)
    assert [(a["status"], a["began"]) for a in watch.alerts] == [
        (status, watch.start + began * SECOND)
    ]


def test_one_that_was_going_on_and_has_cleared_stays_so_when_its_start_moves(watch):
    watch.run(VISITS, None).send((0,), (20, INSIDE))
    watch.run(VISITS).send((40,))
    watch.send_late((10, INSIDE))
    assert watch.seen == [("a entered Yard", "cleared")]


@pytest.mark.parametrize("below", [{}, only("v > 55")])
@pytest.mark.parametrize("moves_its_start", [False, True])
def test_a_late_row_clears_what_was_going_on_when_the_output_came(watch, below, moves_its_start):
    steps = {"speeding": {**SPEEDING["speeding"], "close": "v = 0 AND prev(v) > 55"}} | below
    watch.run(steps, None).send((0,), (20, OUTSIDE, "a", 60), (60, OUTSIDE, "a", 56))
    watch.send((70, OUTSIDE, "a", 57))
    watch.run(steps).answer()
    watch.send_late((40,), *[(10, OUTSIDE, "a", 60)] * moves_its_start)
    first, second = watch.alerts
    assert (first["status"], first["ended"]) == ("cleared", watch.start + 40 * SECOND)
    assert (second["status"], second["began"]) == ("open", watch.start + 60 * SECOND)
    watch.send_late((30, OUTSIDE, "a", 52))
    assert [status for _, status in watch.seen] == ["acknowledged", "withdrawn"]


@pytest.mark.parametrize("events", [[], ["enter"]])
def test_one_that_was_going_on_ends_when_late_rows_say(watch, events):
    steps = {"visits": {**VISITS["visits"], "events": events, "exit_margin": "2 km"}}
    watch.run(steps, None).send((0, 9.0), (20, INSIDE), (60,))
    watch.run(steps).send_late((40, 9.0))
    assert watch.seen == [("a entered Yard", "cleared")]
    assert events or watch.alerts[0]["ended"] == watch.start + 40 * SECOND


@pytest.mark.parametrize(
    "between", [{}, {"few": {"tool": "select_fields", "keep": ["id", "t", "lon", "lat"]}},
                {"later": {"tool": "delay", "by": "1 s"}}]
)  # fmt: skip
def test_a_correction_of_an_old_visit_opens_nothing_below_a_merge(watch, between):
    steps = FAST | VISITS | between
    steps |= {"both": {"tool": "merge", "from": ["fast", [*steps][-1]]}}
    watch.run(steps, None).send((0,), (20, INSIDE), (40,))
    watch.wait(5)
    watch.run(steps).send_late((10, INSIDE))
    watch.send((100, OUTSIDE, "b", 60))
    watch.wait(5)
    assert [each["track"] for each in watch.alerts] == ["b"]


def test_an_output_that_is_added_alerts_on_tracks_that_are_silent(watch):
    steps = {"silent": {**SILENT["silent"], "time_window": "300 s"}}
    watch.run(steps, None).send((0, OUTSIDE, "forgotten"))
    watch.send(*((200, OUTSIDE, track) for track in ("back", "late", "never")))
    watch.send((390, OUTSIDE, "heard"))
    watch.run(steps)
    assert {(a["status"], a["began"]) for a in watch.alerts} == {
        ("open", watch.start + 300 * SECOND)
    }
    watch.send((400, OUTSIDE, "back"))
    watch.send_late((380, OUTSIDE, "late"), (280, OUTSIDE, "never"), (370, OUTSIDE, "never"))
    statuses = sorted((each["track"], each["status"]) for each in watch.alerts)
    assert statuses == [("back", "cleared"), ("late", "cleared"), ("never", "withdrawn")]
