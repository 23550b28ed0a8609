"""Fences that arrive on a feed or are edited, and tracks near other tracks."""

import math
import random
from unittest import mock

import pytest
import shapely

from tests.tools.oracle import metres, place
from wakeline import ConfigError
from wakeline.engine import batch as batch_run
from wakeline.engine import broadcast
from wakeline.engine.inflow import Streams
from wakeline.plugin.testing.tools import (
    IN_NEIGHBOUR,
    IN_SQUARE,
    NEIGHBOUR,
    SQUARE,
    VANS,
    Live,
    assert_agree,
    batch,
    column,
    in_bursts,
    iso,
    play,
    random_rows,
    van,
    zones,
)
from wakeline.tools.shared.reference import changing

HAZARDS = {"type": "http", "id": "name", "geometry": "shape", "time": "none"}
TYPED = {"hazards": {**HAZARDS, "fields": {"name": "text", "shape": "text", "level": "int"}}}
VISITS = {"visits": {"tool": "geofence", "with": "hazards"}}


def neighbours(arrivals, within, window):
    """Each row with the other tracks whose latest position is near, and how near."""
    latest = {}
    for now, row in arrivals:
        latest = {name: (at, each) for name, (at, each) in latest.items() if now - at <= window}
        others = [
            (each["id"], metres(row, each))
            for _, each in latest.values()
            if place(row) and each["id"] != row["id"] and row["t"] - each["t"] <= window
        ]
        yield row, [(name, distance) for name, distance in others if distance <= within]
        if place(row) and row["t"] >= latest.get(row["id"], (0, row))[1]["t"]:
            latest[row["id"]] = (now, row)


def events(live):
    return column(live.take(), "event", "cause", "fence_id")


@pytest.fixture
def small_turns(monkeypatch):
    monkeypatch.setattr(broadcast, "_FEWEST_CHANGES_A_TURN", 5)
    monkeypatch.setattr(changing, "_FEWEST_SWEPT", 1)


@pytest.mark.usefixtures("small_turns")
@pytest.mark.parametrize("window", [math.inf, 60])
def test_tracks_near_other_tracks_equal_the_oracle(window, monkeypatch):
    rng = random.Random(3)
    rows = sorted(random_rows(rng), key=lambda row: row["t"])
    near = {"from": "vans", "with": "vans"} | ({"with_window": "60 s"} if window == 60 else {})
    pairs = {"step": {"tool": "join_features", "relation": "near", "distance": "900 m", **near}}
    nearest = {"step": {"tool": "calculate_distance", "within": "900 m", **near}}

    def expected(arrivals):
        found = list(neighbours(arrivals, 900, window))
        joined = [row | {"join_id": name} for row, others in found for name, _ in others]
        least = [min((metres for _, metres in others), default=None) for _, others in found]
        return joined, [{"nearest_distance_m": metres} for metres in least]

    in_time, late = [(row["t"], row) for row in rows], in_bursts(rows, rng)
    for steps, wanted in zip((pairs, nearest), expected(in_time), strict=True):
        whole = batch(steps, rows)
        assert_agree(whole, wanted)
        monkeypatch.setattr(batch_run, "BATCH_ROWS", 9)
        assert batch(steps, rows) == whole
    assert_agree(play(Live(pairs), late, late[-1][0], rng), expected(late)[0])


@pytest.mark.usefixtures("small_turns")
@pytest.mark.parametrize("seed", range(2))
def test_visits_follow_fences_that_come_move_and_grow_old(seed, monkeypatch):
    """After every row and change, the open visits are the fences that each track is in."""
    rng = random.Random(seed)
    rows = [row for row in random_rows(rng) if row["lon"] and row["t"] < 600]
    boxes = [shapely.box(west, 49.99, west + 0.012, 50.02) for west in (9.985, 10, 10.015, 10.03)]
    changes = [
        {"name": rng.choice("pqrst"), "t": t + 5, "shape": rng.choice(boxes).wkt}
        for t in range(0, 600, 20)
    ]
    steps = {"visits": {"tool": "geofence", "with": "hazards", "with_window": "72 s"}}
    fields = {"name": "text", "shape": "text", "t": "time"}
    live = Live(steps, feeds={"hazards": {**HAZARDS, "time": "t", "fields": fields}})

    fences, places, visits, seen = {}, {}, set(), []
    for each in sorted(rows + changes, key=lambda each: each["t"]):
        live.at(each["t"])
        if "name" in each:
            fences[each["name"]] = each
            live.send_to("hazards", each | {"t": iso(each["t"])})
        else:
            places[each["id"]] = place(each)
            live.send(each)
        if rng.random() < 0.2:
            live.restart()
        seen += (news := live.take())
        for event in news:
            visit = event["id"], event["fence_id"]
            assert (visit in visits) == (event["event"] in ("exit", "lost"))
            visits ^= {visit}
        assert visits == {
            (track, name)
            for track, place in places.items()
            for name, fence in fences.items()
            if each["t"] - fence["t"] <= 72 and shapely.from_wkt(fence["shape"]).intersects(place)
        }

    recorded = [each | {"t": iso(each["t"])} for each in changes]
    monkeypatch.setattr(batch_run, "BATCH_ROWS", 11)
    assert batch(steps, rows, {"hazards": zones(*recorded, time="t")}) == seen


@pytest.mark.usefixtures("small_turns")
@pytest.mark.parametrize("seed", range(2))
def test_incidents_follow_two_feeds_of_fences_that_come_move_and_end(seed, monkeypatch):
    """After every row and change, a track has an incident if its position meets the condition."""
    rng = random.Random(seed)
    rows = [row for row in random_rows(rng) if row["lon"] and row["t"] < 600]
    boxes = [shapely.box(west, 49.99, west + 0.012, 50.02) for west in (9.985, 10, 10.015, 10.03)]
    changes = [
        {"name": rng.choice("pqr"), "t": t, "until": t + rng.choice([12, 47, 152])}
        | {"shape": rng.choice(boxes).wkt, "feed": rng.choice(["hazards", "hazards", "shelters"])}
        for t in range(5, max(row["t"] for row in rows), 20)
    ]
    condition = "NOT inside(shelters) AND inside(hazards) AND near(hazards, '10 m')"
    steps = {"exposed": {"tool": "detect_incidents", "open": condition, "emit": "changes"}}
    keys = {"time": "t", "end_time": "until"}
    feed = {**HAZARDS, **keys, "fields": {"name": "text", "shape": "text", "t": "time"}}
    feed["fields"]["until"] = "time"
    live = Live(steps, feeds={"hazards": feed, "shelters": feed})

    def sent(change):
        return change | {"t": iso(change["t"]), "until": iso(change["until"])}

    def is_in(feed, place, now):
        in_force = (f for f in fences.values() if f["feed"] == feed and now <= f["until"])
        return any(shapely.from_wkt(each["shape"]).intersects(place) for each in in_force)

    fences, places, exposed, seen = {}, {}, set(), []
    for each in sorted(rows + changes, key=lambda each: each["t"]):
        live.at(now := each["t"])
        if "name" in each:
            fences[each["feed"], each["name"]] = each
            live.send_to(each["feed"], sent(each))
        else:
            places[each["id"]] = place(each)
            live.send(each)
        if rng.random() < 0.2:
            live.restart()
        seen += (news := live.take())
        for event in news:
            assert (event["id"] in exposed) == (event["incident_status"] == "Ended")
            exposed ^= {event["id"]}
        assert exposed == {
            track
            for track, place in places.items()
            if is_in("hazards", place, now) and not is_in("shelters", place, now)
        }

    assert len(seen) > 10
    recorded = {
        name: zones(*(sent(each) for each in changes if each["feed"] == name), **keys)
        for name in ("hazards", "shelters")
    }
    monkeypatch.setattr(batch_run, "BATCH_ROWS", 11)
    assert batch(steps, rows, recorded) == seen


def test_a_change_that_two_lookups_see_is_one_change():
    ring = {"tool": "detect_incidents", "open": "near(hazards, '1 km') AND NOT inside(hazards)"}
    live = Live({"ring": ring}, feeds=TYPED).send(van(0, IN_SQUARE), van(0, IN_NEIGHBOUR, id="b"))
    live.at(10).send_to("hazards", {"name": "f", "shape": SQUARE})
    assert column(live.take(), "id", "incident_status", "event_time") == [("b", "Started", 10)]


def test_a_fence_that_is_issued_again_leaves_a_slow_track_inside():
    fields = {"name": "text", "shape": "text", "t": "time", "until": "time"}
    feeds = {"hazards": {**HAZARDS, "time": "t", "end_time": "until", "fields": fields}}
    exposed = {"tool": "detect_incidents", "open": "inside(hazards)", "emit": "changes"}
    for steps in (VISITS, {"exposed": exposed}):
        live = Live(steps, feeds=feeds, now=1000).send(van(0, IN_SQUARE))
        for now in (1100, 1200, 1300):
            live.at(now).send(van(now - 1000 - now // 10, IN_SQUARE))
            fence = {"name": "f", "shape": SQUARE, "t": iso(now), "until": iso(now + 150)}
            live.send_to("hazards", fence).restart()
        live.at(1460).send(van(1310, IN_SQUARE)).at(3000)
        assert column(live.take(), "event_time") == [1100, 1450]


def test_a_row_with_no_position_leaves_an_incident_its_last_known_one():
    steps = {"exposed": {"tool": "detect_incidents", "open": "inside(hazards) AND v > 5"}}
    live = Live(steps, feeds=TYPED, now=10).send(van(0, IN_SQUARE), van(10, None, None, v=9))
    live.at(20).restart().send_to("hazards", {"name": "f", "shape": SQUARE})
    assert column(live.take(), "t", "incident_status") == [(10, "Started")]


def test_the_window_of_a_merged_track_goes_by_its_own_feed():
    near = {"tool": "join_features", "relation": "near", "distance": "1 km", "with_window": "1 min"}
    steps = {
        "others": {"tool": "merge", "from": ["buses", "trams"]},
        "near": {**near, "from": "vans", "with": "others"},
    }
    live = Live(steps, feeds={key: {"type": "http", **VANS} for key in ["buses", "trams"]})
    live.send_to("buses", van(iso(0), id="bus")).send_to("trams", van(iso(0), id="tram"))
    with mock.patch.object(Streams, "down", ["trams"]):
        live.at(100).send(van(30))
    assert column(live.take(), "join_id") == ["tram"]


def test_tracks_are_followed_before_a_feed_of_fences_shows_its_fields():
    live = Live(VISITS, feeds={"hazards": HAZARDS}).send(van(0, IN_SQUARE))
    live.send_to("hazards", {"name": "flood", "shape": SQUARE, "level": 3})
    assert column(live.take(), "event", "cause", "fence_level") == [("found", "fence_changed", 3)]


def test_a_fence_that_grows_old_is_lost_with_its_fields():
    steps = {"visits": VISITS["visits"] | {"with_window": "1 min"}}
    live = Live(steps, feeds=TYPED).send_to("hazards", {"name": "f", "shape": SQUARE, "level": 3})
    live.send(van(0, IN_SQUARE)).at(30).restart(down_for=1000).take()
    assert live.at(1060).take() == []
    assert column(live.at(1061).take(), "event", "fence_level") == [("lost", 3)]


def test_a_point_on_a_feed_of_fences_is_never_entered():
    live = Live(VISITS, feeds=TYPED).send_to("hazards", {"name": "f", "shape": "POINT (10 50)"})
    assert live.send(van(0, 10, 50)).take() == []


def test_a_circle_around_another_track_is_a_fence():
    steps = {
        "circles": {"tool": "create_buffers", "distance": "100 m"},
        "visits": {"tool": "geofence", "from": "vans", "with": "circles"},
    }
    live = Live(steps).send(van(0, 10), van(0, 10.1, id="b")).at(10).send(van(10, 10.001, id="b"))
    assert column(live.take(), "id", "event", "fence_id") == [
        ("a", "found", "b"),
        ("b", "enter", "a"),
    ]


def test_fences_edited_during_a_stop_raise_no_false_move():
    steps = {"visits": {"tool": "geofence", "with": "zones"}}
    before = zones({"name": "old", "shape": SQUARE}, {"name": "same", "shape": NEIGHBOUR})
    after = zones({"name": "same", "shape": NEIGHBOUR}, {"name": "new", "shape": SQUARE})
    live = Live(steps, {"zones": before}).send(van(0, IN_SQUARE), van(0, IN_NEIGHBOUR, id="b"))
    live.take()
    live.at(10).edit(steps, {"zones": after}).send(
        van(10, IN_SQUARE), van(10, IN_NEIGHBOUR, id="b")
    )
    assert column(live.take(), "event", "cause", "fence_name") == [
        ("lost", "fence_changed", "old"),
        ("found", "fence_changed", "new"),
    ]


def test_a_step_may_move_from_a_source_of_fences_to_a_feed():
    steps = {"visits": {"tool": "geofence", "with": "zones"}}
    live = Live(steps, {"zones": zones({"name": "old", "shape": SQUARE})}, feeds=TYPED)
    live.send(van(0, IN_SQUARE)).take()
    live.edit(VISITS).send_to("hazards", {"name": "new", "shape": SQUARE})
    assert events(live) == [("lost", "fence_changed", "old"), ("found", "fence_changed", "new")]


def test_refreshed_fences_need_an_id():
    source = zones({"name": "a", "shape": SQUARE}, refresh="1 min", id=None)
    with pytest.raises(ConfigError, match="row numbers cannot tell"):
        Live({"visits": {"tool": "geofence", "with": "zones"}}, {"zones": source})


def test_a_summary_of_the_tracks_nearby():
    near = {"with": "vans", "relation": "near", "distance": "1 km", "summarize": {"v": "sum"}}
    rows = [van(0, id="b", v=2), van(1, id="c", v=3), van(2, v=9)]
    summed = batch({"step": {"tool": "join_features", **near}}, rows)
    assert column(summed, "id", "join_count", "sum_v") == [("c", 1, 2), ("a", 2, 5)]


def test_an_edited_step_keeps_the_fences_that_its_feed_has_sent():
    def near(distance):
        return {"step": {"tool": "filter_by_expression", "where": f"near(hazards, '{distance}')"}}

    live = Live(near("100 m"), feeds=TYPED).send_to("hazards", {"name": "f", "shape": SQUARE})
    assert len(live.edit(near("2 km")).restart().send(van(0)).take()) == 1


def test_a_filter_may_not_hide_a_fences_update():
    steps = {
        "severe": {"tool": "filter_by_expression", "from": "hazards", "where": "level > 2"},
        "visits": {"tool": "geofence", "from": "vans", "with": "severe"},
    }
    with pytest.raises(ConfigError, match="the old one would stay in force"):
        Live(steps, feeds=TYPED)


@pytest.mark.parametrize("others", ["vans", "held"])
def test_rows_that_were_held_meet_the_tracks_of_their_own_time(others):
    rng = random.Random(5)
    rows = sorted(random_rows(rng), key=lambda row: row["t"])[:40]
    near = {"tool": "join_features", "with": others, "relation": "near", "distance": "900 m"}
    steps = {"held": {"tool": "delay", "by": "45 s"}, "near": near}
    expected = batch(steps, rows)
    assert expected
    assert play(Live(steps), [(row["t"], row) for row in rows], 2000, rng) == expected
