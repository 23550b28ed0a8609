"""Corrections at the edge of `correct_late`, once the journal has been trimmed."""

from random import Random

import pytest

from tests.corrections.test_changes import DEPOT, VISITS, ZERO, Analytic
from wakeline.core.units import SECOND
from wakeline.engine import checkpoint
from wakeline.engine.corrections import journal, snapshots
from wakeline.plugin.testing.tools import IN_SQUARE, OUTSIDE, batch, column, van, zones
from wakeline.store import track_log

SOURCES = {"zones": zones(DEPOT)}
DAYS = 2 * 86_400
SHOWN = "id", "event", "event_time", "visit_id"


def drive(rng, times, name="a"):
    return [van(t, rng.choice([IN_SQUARE, OUTSIDE]), id=name) for t in times]


def stored(live):
    live.corrections()
    return sorted(column(live.tables["out"].values(), *SHOWN))


def oldest_mark(live):
    return live.run.store.database.run("SELECT min(number) FROM journal_marks")[0][0]


@pytest.mark.parametrize("window", [{}, {"time_window": "4 min"}])
def test_a_track_that_was_silent_for_days_is_corrected_by_its_own_time(window):
    rng, steps = Random(1), {"visits": VISITS | {"dwell_after": "150 s"} | window}
    live = Analytic(sources=SOURCES, steps=steps, correct_late="10 min")
    before = [*drive(rng, range(0, 2_400, 120)), van(2_400, IN_SQUARE)]
    others = drive(rng, range(3_000, DAYS, 40_000), "b")
    live.drive(*before, *others).at(DAYS).edit()
    assert oldest_mark(live) > 1
    # Exactly `correct_late` before its latest, and then what it logged while it was offline.
    backlog = [van(1_800, IN_SQUARE), van(1_860), *drive(rng, range(2_460, 3_000, 120))]
    live.send(*backlog)
    everything = sorted([*before, *others, *backlog], key=lambda row: row["t"])
    assert stored(live) == sorted(
        column(batch(steps, [*everything, van(DAYS, id="c")], SOURCES), *SHOWN)
    )
    assert live.too_late == 0


def test_rows_that_keep_coming_almost_too_late_are_all_corrected():
    rng, steps = Random(2), {"visits": VISITS}
    live = Analytic(sources=SOURCES, steps=steps, correct_late="10 min")
    rows = drive(rng, range(0, 3_000, 100))
    for row in sorted(rows, key=lambda row: row["t"] + (row["t"] % 400 == 100) * 690):
        live.at(row["t"] + (row["t"] % 400 == 100) * 690).send(row)
    assert stored(live) == sorted(column(batch(steps, rows, SOURCES), *SHOWN))
    assert (live.too_late, oldest_mark(live) > 10) == (0, True)


def test_the_state_levels_off_while_ids_come_and_go(monkeypatch):
    # As where each commit adds far more than the least that it trims.
    for name in ("LEAST_ROOM", "_BYTES_TRIMMED_A_COMMIT"):
        monkeypatch.setattr(journal, name, 0)
    monkeypatch.setattr(track_log, "_LEAST_BYTES", 0)
    monkeypatch.setattr(checkpoint, "_SLACK_ROWS", 0)
    monkeypatch.setattr(snapshots, "_SLACK_ROWS", 0)
    rng, steps, sizes = Random(3), {"visits": VISITS | {"time_window": "5 min"}}, []
    live = Analytic(sources=SOURCES, steps=steps, correct_late="8 min")
    for turn in range(54):
        times = range(120 * turn - 90, 120 * turn + 1, 30)
        names = [f"{place} {(turn + place) // 2}" for place in range(40)]
        live.run.now = ZERO + 120 * turn * SECOND
        live.send(*(row for name in names for row in drive(rng, times, name)))
        sizes.append(live.run.store.database.usage()[0])
    assert max(sizes[36:]) < 1.1 * max(sizes[:36])
