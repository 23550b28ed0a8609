"""Time, restarts and edits in a live analytic."""

import random

import numpy as np
import polars as pl
import pytest

from wakeline import ConfigError
from wakeline.core.columns import NOW, TIME, TRACK
from wakeline.engine import checkpoint, saved_tables
from wakeline.engine.keyed import runner
from wakeline.engine.keyed.row_store import RowStore
from wakeline.engine.keyed.slots import Slots
from wakeline.plugin.testing.tools import (
    IN_NEIGHBOUR,
    IN_SQUARE,
    NEIGHBOUR,
    OUTSIDE,
    SQUARE,
    Live,
    column,
    van,
    zones,
)

ALARM = {"tool": "detect_incidents", "open": "v > 5"}
BEFORE = {"before": {"tool": "calculate_field", "fields": {"was": "prev(t)"}}}


def test_slots_stay_one_to_one_as_tracks_come_and_go():
    rng, slots, known = random.Random(1), Slots(), {}
    for _ in range(60):
        # Of 10 to 14 bytes, since those up to 12 are hashed in another way.
        names = [f"track no {number**2 // 9}" for number in rng.choices(range(900), k=150)]
        chunks = [pl.Series(["cut off", *names[:50]])[1:], pl.Series(names[50:])]
        assigned, new = slots.assign(pl.concat(chunks))
        assert {names[row] for row in new} == set(names) - known.keys()
        assert all(
            known.setdefault(n, slot) == slot for n, slot in zip(names, assigned, strict=True)
        )
        assert len(set(known.values())) == len(known)
        assert slots.names_of(assigned).to_list() == names
        slots.release(np.array([known.pop(n) for n in rng.sample(sorted(known), 70)], np.int32))
    assert slots.capacity <= 1024


def test_a_row_store_returns_the_last_rows_put():
    rng, store, kept = np.random.default_rng(1), RowStore({"v": pl.Int64()}), [None] * 50
    store.resize(50)
    for turn in range(400):
        positions = rng.choice(50, 10, replace=False)
        store.put(positions, pl.DataFrame({"v": positions * 1000 + turn}))
        store.clear(positions[:1])
        for number, position in enumerate(positions):
            kept[position] = position * 1000 + turn if number else None
        assert store.get(np.arange(50))["v"].to_list() == kept


def test_downtime_is_not_silence():
    live = Live({"alarm": ALARM | {"time_window": "5 min"}}).send(van(0, v=9))
    live.at(200).restart(down_for=10_000).take()
    assert live.at(10_300).take() == []
    assert column(live.at(10_301).take(), "incident_status", "event_time") == [("Ended", 300)]


def test_a_late_row_stays_late_for_one_more_window():
    live = Live({"before": BEFORE["before"] | {"time_window": "1 min"}}, now=100).send(van(100))
    live.at(220).restart().send(van(50), van(60)).at(221).restart().send(van(50), van(60))
    assert column(live.take(), "was") == [None, None, None, None, 50]


def test_a_late_alarm_is_kept_with_the_rejected_rows():
    live = Live({"alarm": ALARM}, now=20).send(van(20, v=0), van(10, v=9), van(11, v=1))
    assert live.take() == []
    assert column(live.take("(rejected)"), "from", "dropped") == [("alarm", False)]


def test_a_row_dated_ahead_is_held_until_its_time_and_not_overtaken():
    live = Live(BEFORE).send(van(61), van(601), van(5)).at(10).restart().send(van(65))
    assert column(live.take(), "t") == [5]
    assert "max_future" in live.take("(rejected)")[0]["reason"]
    assert column(live.at(65).take(), "t", "was") == [(61, 5), (65, 61)]


def test_state_that_is_rewritten_bit_by_bit_stays_whole_and_small(monkeypatch):
    for name, value in {"_SLACK_ROWS": 0, "_FEWEST_REWRITTEN": 9}.items():
        monkeypatch.setattr(checkpoint, name, value)
    monkeypatch.setattr(saved_tables, "_ROWS_A_TABLE", 0)
    monkeypatch.setattr(runner, "_SLOTS_AT_ONCE", 4)
    rng, last = random.Random(1), {}
    live = Live({"before": BEFORE["before"] | {"time_window": "6 s"}})
    for t in range(90):
        names = rng.sample("abcdefghijklmnopqrstuvwxyz", 4)
        rows = live.at(t).send(*(van(t, id=name) for name in names)).take()
        assert column(rows, "was") == [last[n] if t - last.get(n, -9) <= 6 else None for n in names]
        last |= dict.fromkeys(names, t)
        if t < 60 and rng.random() < 0.1:
            live.restart()
    assert sum(map(len, live.saved("before/was: prev(t, 1)"))) < 200


def test_an_edit_keeps_state_that_still_fits():
    sources = {"zones": zones({"name": "a", "shape": SQUARE})}
    live = Live({"visits": {"tool": "geofence", "with": "zones"}}, sources).send(van(0, IN_SQUARE))
    edited = {
        "tagged": {"tool": "calculate_field", "fields": {"tag": "'new'"}},
        "visits": {"tool": "geofence", "with": "zones", "dwell_after": "1 min"},
    }
    live.edit(edited, sources).at(61).restart()
    assert column(live.take(), "event", "t") == [("found", 0), ("dwell", 0)]


def test_state_that_no_longer_fits_is_refused_by_name():
    live = Live({"motion": {"tool": "calculate_motion_statistics"}}).send(van(0))
    with pytest.raises(ConfigError, match=r"steps\.motion: The saved state of this step no longer"):
        live.edit({"motion": {"tool": "calculate_motion_statistics", "history": 9}})


def test_state_of_a_removed_step_is_dropped_aloud(caplog):
    Live({"alarm": ALARM}).send(van(0)).edit(BEFORE)
    assert "'alarm/incidents' belongs to no step" in caplog.text


def test_a_field_that_appears_later_reaches_the_output_and_state_goes_on():
    live = Live(BEFORE, now=10).send(van(0)).send(van(10, fuel=0.5))
    assert column(live.take(), "was", "fuel") == [(None, None), (0, 0.5)]


def test_a_feed_with_no_fields_learns_them_from_its_first_rows_and_keeps_them():
    live = Live({"alarm": ALARM}, now=10, fields={}).restart().send(van(0, v=9)).restart()
    assert column(live.send(van(10, v=0.5)).take(), "incident_status", "v") == [
        ("Started", 9),
        ("Ended", 0.5),
    ]


def test_a_gained_field_that_a_step_would_overwrite_is_renamed_for_good():
    live = Live({"alarm": ALARM}, now=10).send(van(0, v=9, incident_id="theirs", fuel=1))
    rows = live.restart().send(van(1, v=9, incident_id="again")).take()
    assert column(rows, "vans_incident_id", "fuel") == [("theirs", 1), ("again", None)]


@pytest.mark.parametrize(("before", "after"), [(60, 600), (600, 60)])
def test_an_edited_gap_counts_for_tracks_that_are_known(before, after):
    live = Live({"gaps": {"tool": "detect_gaps", "after": f"{before} s"}}).send(van(0))
    live.at(30).edit({"gaps": {"tool": "detect_gaps", "after": f"{after} s"}})
    assert column(live.at(1000).take(), "event_time") == [after]


def test_a_throttle_counts_a_timers_row_at_its_own_time():
    steps = {
        "visits": {"tool": "geofence", "with": "zones", "dwell_after": "30 min"},
        "calm": {"tool": "control_event_volume", "per": "1 min"},
    }
    live = Live(steps, {"zones": zones({"name": "a", "shape": SQUARE})}).send(van(0, IN_SQUARE))
    assert column(live.at(2000).take(), "event") == ["found", "dwell"]


def test_a_field_that_the_first_rows_lack_is_null_until_it_comes(caplog):
    steps = {"low": {"tool": "detect_incidents", "open": "fuel < 10 AND prev(fuel) >= 10"}}
    live = Live(steps, now=10, fields={}).send(van(0, fuel=None)).restart().send(van(1))
    assert "No row has had 'fuel' yet" in caplog.text
    rows = live.send(van(2, fuel=12)).restart().send(van(3, fuel=9.5)).take()
    assert column(rows, "incident_status", "fuel") == [("Started", 9.5)]


def test_rows_that_were_lost_in_an_outage_are_no_gap_but_one_in_a_kept_backlog_is():
    live = Live({"gaps": {"tool": "detect_gaps", "after": "1 min"}}).send(van(0), van(0, id="b"))
    live.at(10).restart(down_for=3600).send(van(3610), van(20, id="b"), van(300, id="b"))
    assert column(live.take(), "id", "gap_status") == [("b", "Started"), ("b", "Ended")]


def test_one_tracks_saved_row_is_all_that_it_needs_to_go_on():
    steps = {"visits": {"tool": "geofence", "with": "zones", "dwell_after": "1 min"}}
    sources = {"zones": zones({"name": "a", "shape": SQUARE})}
    together, alone = Live(steps, sources), Live(steps, sources)
    for live in (together, alone):
        live.send(van(0, IN_SQUARE, id="b"), van(0, IN_SQUARE, id="c")).take()
    own = alone.store.whole_state("visits/visits").filter(track="c")
    alone.store.drop_state("visits/visits")
    alone.store.add_state("visits/visits", own)
    alone.restart()

    both, one = (live.at(90).send(van(90, OUTSIDE, id="c")).take() for live in (together, alone))
    assert column(both, "id", "event") == [("b", "dwell"), ("c", "dwell"), ("c", "exit")]
    assert one == both[1:]


def test_kept_rows_are_whole_where_hidden_columns_share_a_fields_memory():
    count = 40_000
    times = pl.int_range(count, eager=True)
    rows = pl.DataFrame(
        {
            "t": times.cast(pl.Datetime("us", "UTC")),
            "id": times.cast(pl.String),
            TIME: times,
            TRACK: times.cast(pl.String),
            # It differs from the others in one row only.
            NOW: times.clone().scatter(7, None),
        }
    )
    store = RowStore(rows.schema)
    store.resize(count)
    store.put(np.arange(count), rows)
    found = store.get(np.arange(count)[::-1])
    assert found.schema == rows.schema
    assert found.equals(rows.reverse())


def test_an_edit_of_fences_saves_only_the_tracks_that_it_changes():
    steps, a = {"visits": {"tool": "geofence", "with": "zones"}}, {"name": "a", "shape": SQUARE}
    live = Live(steps, {"zones": zones(a, {"name": "b", "shape": NEIGHBOUR})})
    places = {"z": IN_NEIGHBOUR, "stays": IN_SQUARE, "out": OUTSIDE, "moved": IN_NEIGHBOUR}
    live.send(*(van(0, place, id=name) for name, place in places.items())).take()
    live.edit(steps, {"zones": zones(a, {"name": "c", "shape": NEIGHBOUR})}).at(1)
    told = [(name, *each) for name in ("moved", "z") for each in [("lost", "b"), ("found", "c")]]
    assert column(live.take(), "id", "event", "fence_id") == told
    assert next(live.saved("visits/visits"))["track"].to_list() == ["z", "moved"]
    assert live.restart().at(2).take() == []


@pytest.mark.parametrize("together", [1, 2, 4])
def test_a_track_with_no_position_is_retested_at_its_last(together):
    steps, nowhere = {"visits": {"tool": "geofence", "with": "zones"}}, {"lon": None, "lat": None}
    rows = [van(0, **nowhere), van(0, OUTSIDE), van(0, IN_SQUARE), van(0, **nowhere)]
    live = Live(steps, {"zones": zones({"name": "b", "shape": NEIGHBOUR})})
    for at in range(0, 4, together):
        live.send(*rows[at : at + together])
    live.restart().send(van(0, **nowhere, v=7))
    live.edit(steps, {"zones": zones({"name": "a", "shape": SQUARE})}).at(1)
    assert column(live.take(), "event", "v") == [("found", 7)]
