"""What stops and edits do to tracks' timers, visits and incidents."""

from dataclasses import replace
from functools import partial
from unicodedata import normalize

import polars as pl
import pytest

from wakeline.analytic import testing
from wakeline.core.columns import RECEIVED
from wakeline.core.units import DAY, SECOND
from wakeline.plugin.testing.tools import (
    IN_NEIGHBOUR,
    IN_SQUARE,
    NEIGHBOUR,
    SQUARE,
    Live,
    column,
    iso,
    van,
    zones,
)
from wakeline.plugin.testing.vans import as_sent

GAPS = {"gaps": {"tool": "detect_gaps", "after": "1 min"}}
DEPOT = {"zones": zones({"name": "depot", "shape": SQUARE})}
VISITS = {"visits": {"tool": "geofence", "with": "zones"}}


def test_a_row_from_just_before_the_end_of_an_outage_is_no_gap():
    live = Live(GAPS).send(van(0)).at(10).restart(down_for=3600).send(van(3580))
    assert live.take() == []


@pytest.mark.parametrize("skew", [0, -7200])
def test_rows_that_a_sender_had_no_room_for_in_an_outage_are_no_gap(skew):
    # Each reports every 50 s, and the outage is from 45 s to 3645 s.
    during = range(50, 3645, 50)
    kept = {
        "none": [],
        "first": during[:1],
        "first two": during[:2],
        "first half": during[:36],
        "last three": during[-3:],
        "last half": during[36:],
        "all": during,
        "silent": [*during[:10], *during[20:]],
    }

    def rows(*times):
        return [van(time + skew, id=track) for track in kept for time in times]

    live = Live(GAPS).send(*rows(0)).at(45).restart(down_for=3600)
    live.send(*(van(time + skew, id=track) for track, times in kept.items() for time in times))
    live.at(3650).restart().send(*rows(3650))
    assert column(live.take(), "id", "gap_status", "event_time") == [
        ("silent", "Started", 560 + skew),
        ("silent", "Ended", 1050 + skew),
    ]
    # The outage excuses no later hole.
    live.at(3700).send(*rows(3715))
    assert sorted(column(live.take(), "gap_status")) == ["Ended"] * 8 + ["Started"] * 8


def test_silence_after_an_outage_counts_whatever_was_kept():
    live = Live(GAPS).send(van(0)).at(5).restart(down_for=3600).send(van(10), van(20))
    assert live.at(3664).take() == []
    assert column(live.at(3666).take(), "gap_status") == ["Started"]


def test_a_buffered_row_ends_no_gap_before_its_start():
    live = Live(GAPS).send(van(0)).at(100).send(van(10), van(20))
    assert column(live.take(), "gap_status", "event_time") == [("Started", 60), ("Ended", 60)]


def test_rows_that_were_lost_in_an_outage_end_no_time_window():
    steps = {"visits": VISITS["visits"] | {"time_window": "5 min"}}
    live = Live(steps, DEPOT).send(van(0, IN_SQUARE), van(0, IN_SQUARE, id="b"))
    live.at(10).restart(down_for=3600).take()
    live.send(van(3610, IN_SQUARE), *(van(time, IN_SQUARE, id="b") for time in (400, 800)))
    assert column(live.take(), "id", "event") == [("b", "lost"), ("b", "found")]


def test_a_fence_that_began_in_a_stop_waits_for_the_backlog():
    flood = {"name": "flood", "shape": SQUARE, "since": iso(600), "until": iso(1200)}
    live = Live(VISITS, {"zones": zones(flood, time="since", end_time="until")})
    live.send(van(0, IN_SQUARE), van(0, IN_SQUARE, id="b")).at(10).restart(down_for=3600)
    live.at(3612).restart().send(van(300)).at(3620)
    assert column(live.take(), "id", "event", "event_time") == [
        ("b", "found", 600),
        ("b", "lost", 1200),
    ]


def test_fences_edited_during_a_stop_are_dated_at_its_end():
    steps = {"visits": VISITS["visits"] | {"dwell_after": "1 min"}}
    live = Live(steps, {"zones": zones({"name": "far", "shape": NEIGHBOUR})})
    live.send(van(0, IN_SQUARE)).at(10)
    live.restart = partial(live.restart, down_for=3600)
    live.edit(steps, DEPOT).at(3671)
    assert column(live.take(), "event", "event_time") == [("found", 3610), ("dwell", 3670)]


def test_an_incident_goes_on_from_state_that_knows_nothing_of_its_fences():
    steps = {"in": {"tool": "detect_incidents", "open": "inside(zones)", "emit": "changes"}}
    live = Live({"in": steps["in"] | {"open": f"lon = {IN_SQUARE}"}})
    live.send(van(0, IN_SQUARE), van(0, IN_NEIGHBOUR, id="b")).take()
    assert live.at(10).edit(steps, DEPOT).take() == []
    live.at(20).edit(steps, {"zones": zones({"name": "next", "shape": NEIGHBOUR})})
    assert column(live.take(), "id", "incident_status") == [("a", "Ended"), ("b", "Started")]


def test_a_visit_survives_another_spelling_of_its_fence_and_its_track():
    def spelled(form):
        return {"zones": zones({"name": normalize(form, "Orléans"), "shape": SQUARE})}

    live = Live(VISITS, spelled("NFD")).send(van(0, IN_SQUARE, id=normalize("NFD", "Zoë")))
    live.at(10).edit(VISITS, spelled("NFC")).send(van(10, id=normalize("NFC", "Zoë")))
    found, left = live.take()
    assert (found["event"], left["event"], left["visit_id"]) == ("found", "exit", found["visit_id"])


def test_rows_logged_across_a_step_back_of_the_clock_show_no_gap(monkeypatch):
    live = Live(GAPS).send(van(0)).at(10)
    waiting, take = [van(9), van(10)], testing._SentRows.take

    def take_logged(stream, now):
        """The first has the time of the old clock, which was a day ahead."""
        stream.send(as_sent(waiting))
        waiting.clear()
        if table := take(stream, now):
            received = pl.Series(RECEIVED, [now + DAY, now - 100 * SECOND])
            return replace(table, rows=table.rows.with_columns(received))
        return None

    monkeypatch.setattr(testing._SentRows, "take", take_logged)
    assert live.restart(down_for=100).take() == []
    assert column(live.at(171).take(), "gap_status", "event_time") == [("Started", 70)]
