"""On shards, some of which are lost, a live analytic gives what it gives in one process."""

from contextlib import closing, contextmanager
from dataclasses import replace
from random import Random
from threading import Event

import polars as pl
import pytest

import wakeline
from tests.scale.nearby import Nearby, use_shards
from tests.scale.support import ACROSS_TRACKS, BY_TRACK, KEYS, STREETS, ZONES, fleet
from tests.support import eventually
from wakeline.analytic import testing
from wakeline.analytic.config.definition import Definition
from wakeline.analytic.planning.plan import Plan
from wakeline.analytic.runner import Runner
from wakeline.analytic.sinks import MemorySinks
from wakeline.analytic.testing import ScriptedRun
from wakeline.core.columns import RECEIVED, TIME
from wakeline.core.errors import ConfigError
from wakeline.core.units import SECOND, to_instant
from wakeline.engine import checkpoint, inflow
from wakeline.engine.down_times import DownTimes
from wakeline.engine.inflow import Streams
from wakeline.engine.live import LiveLoop
from wakeline.engine.shards import hosts
from wakeline.engine.shards.hosts import Shards
from wakeline.engine.shards.runner import ShardedRunner
from wakeline.plugin.testing.corrections import Trial
from wakeline.plugin.testing.tools import (
    NEIGHBOUR,
    SQUARE,
    START,
    VANS,
    Live,
    as_sent,
    column,
    van,
    zones,
)
from wakeline.store.state import StateStore

LIVE = "motion fenced gaps incidents entering before fewer smooth once later sorted served present"
STEPS = {name: BY_TRACK[name] for name in LIVE.split()} | {
    **ACROSS_TRACKS,
    "both": {"tool": "merge", "from": ["entering", "fewer"]},
    "late_gaps": {"tool": "detect_gaps", "from": "later", "after": "40 s"},
    "crowded": {"tool": "detect_incidents", "from": "present", "open": "count > 2"},
    "rings": {"tool": "create_buffers", "distance": "200 m"},
}
# Each row is also a fence, which has every track tested again.
MEETINGS = {"rings": STEPS["rings"], "met": {"tool": "geofence", "with": "rings", "prefix": "m_"}}


def replayed(folder, rows, steps):
    """The counts, and each step's rows as text."""
    folder.mkdir()
    rows.write_parquet(folder / "vans.parquet")
    steps = {name: {"from": "vans", **each} for name, each in steps.items()}
    looked_at = {each.get("with") for each in steps.values()}
    counts = wakeline.run(
        {
            "feeds": {
                "vans": {"type": "replay", "path": folder / "vans.parquet", "speed": "max", **KEYS}
            },
            "sources": {
                n: s for n, s in (("zones", ZONES), ("streets", STREETS)) if n in looked_at
            },
            "steps": steps,
            "outputs": {n: {"type": "file", "from": n, "path": folder / f"{n}.csv"} for n in steps},
        },
        state=folder,
    )
    return counts, {name: (folder / f"{name}.csv").read_text().splitlines() for name in steps}


@pytest.mark.parametrize(
    ("steps", "rows", "losses"), [(STEPS, 400, 0.001), (MEETINGS, 30, 0.02)], ids=["all", "fences"]
)
def test_every_step_gives_the_same_rows_in_the_same_order(
    steps, rows, losses, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(inflow, "REPLAY_ROWS", rows // 4)
    monkeypatch.setattr(checkpoint, "_SLACK_ROWS", 0)
    vans = fleet(2, rows, tracks=[1 / 12] * 12, seconds=rows * 2)
    counts, expected = replayed(tmp_path / "one", vans, steps)
    use_shards(monkeypatch, cluster := Nearby(3, losses, seed=1))
    assert replayed(tmp_path / "shards", vans, steps) == (counts, expected)
    assert cluster.lost
    assert all(len(lines) > 1 for lines in expected.values())
    said = capsys.readouterr().err
    staying = {name for name in steps if f"'{name}' needs the rows of all tracks" in said}
    assert staying == steps.keys() & {"once", "first_of_job", "near", "present"}


def test_late_rows_are_corrected_through_crashes_and_losses(monkeypatch):
    use_shards(monkeypatch, cluster := Nearby(2, 0.002))
    steps = {name: BY_TRACK[name] for name in ("motion", "fenced")}
    chance = Random(3)
    rows = [
        van(t, chance.choice([9.99, 10.005]), id=track)
        for track in "abcd"
        for t in range(0, 400, 50)
    ]
    record = Trial(steps, {"zones": ZONES}).check_at_random(rows, chance)
    assert record.rows
    assert cluster.lost


class Scripted:
    def __init__(self, steps, fences=None):
        self.run = ScriptedRun(self.plan(steps, fences), to_instant(START))

    @staticmethod
    def plan(steps, fences=None):
        return Plan(
            Definition(
                {
                    "feeds": {"vans": {"type": "http", **VANS}},
                    "sources": {"zones": fences} if fences else {},
                    "steps": steps,
                    "outputs": {"out": {"type": "stdout"}},
                }
            )
        )

    def send(self, seconds, *rows):
        self.run.move_to(to_instant(START) + seconds * SECOND)
        self.run.send({"vans": as_sent(rows)})
        return self.run.take("out")

    def close(self):
        self.run.close()


def test_state_moves_to_shards_and_back_through_an_edit_of_the_fences(monkeypatch):
    steps = {"visits": {"tool": "geofence", "with": "zones"}}
    square = zones({"name": "square", "shape": SQUARE, "depot": "North"})
    with closing(Scripted(steps, square)) as live:
        found = live.send(0, *(van(0, 10.005, id=each) for each in "abcdef"))
        with monkeypatch.context() as patch:
            use_shards(patch, Nearby(3))
            live.run.restart()
            left = live.send(10, van(10, 9.99, id="a"), van(10, 9.99, id="b"))
        live.run.plan = live.plan(steps, zones({"name": "next", "shape": NEIGHBOUR, "depot": ""}))
        live.run.restart()
        lost = live.send(20, van(20, 9.99, id="a"))
    ended = pl.concat(each["id", "event", "visit_id", "fence_depot"] for each in (left, lost))
    assert ended["event"].to_list() == ["exit"] * 2 + ["lost"] * 4
    assert ended["id", "visit_id", "fence_depot"].equals(found["id", "visit_id", "fence_depot"])


def test_state_that_no_longer_fits_is_refused_on_shards_too(monkeypatch):
    use_shards(monkeypatch, Nearby(2))
    with closing(Scripted({"motion": {"tool": "calculate_motion_statistics"}})) as live:
        live.send(0, *(van(0, id=each) for each in "abcdef"))
        live.run.plan = live.plan({"motion": {"tool": "calculate_motion_statistics", "history": 9}})
        with pytest.raises(ConfigError, match="no longer fits"):
            live.run.restart()


def test_an_edit_of_a_source_reads_no_track_from_disk(monkeypatch):
    use_shards(monkeypatch, Nearby(2))
    with closing(Scripted({"visits": {"tool": "geofence", "with": "zones"}}, ZONES)) as live:
        live.send(0, *(van(0, 10.005, id=each) for each in "abcdef"))
        monkeypatch.setattr(ShardedRunner, "restore", lambda *_: pytest.fail("It was restored."))
        live.run.loop.rebuild()
        assert live.send(10, van(10, 9.99, id="c"))["event"].to_list() == ["exit"]


def test_rows_of_other_shards_show_that_a_feed_was_up_while_the_analytic_was_not(monkeypatch):
    use_shards(monkeypatch, Nearby(8))
    live = Live({"gaps": {"tool": "detect_gaps", "after": "1 min"}})
    live.send(*(van(0, id=each) for each in "abcd")).at(10)
    steady = [van(t, id="a") for t in range(20, 600, 20)]
    waiting, take = [*steady, *(van(590, id=each) for each in "bcd")], testing._SentRows.take

    def take_logged(stream, now):
        stream.send(as_sent(waiting))
        waiting.clear()
        table = take(stream, now)
        return table and replace(table, rows=table.rows.with_columns(pl.col(TIME).alias(RECEIVED)))

    monkeypatch.setattr(testing._SentRows, "take", take_logged)
    assert sorted(column(live.restart(down_for=590).take(), "id", "gap_status")) == [
        (each, status) for each in "bcd" for status in ("Ended", "Started")
    ]


def test_fences_that_change_while_there_is_no_worker_keep_their_time_through_a_restart(tmp_path):
    file, store, clock = tmp_path / "zones.csv", StateStore(None), [to_instant(START)]
    fences = {"type": "file", "path": file, "id": "name", "geometry": "shape"}

    @contextmanager
    def started(hosts):
        plan = Scripted.plan({"visits": {"tool": "geofence", "with": "zones"}}, fences)
        with Runner(MemorySinks(), store) as runner:
            feeds, shards = testing._ScriptedFeeds(), Shards(Nearby(hosts))
            live = runner.go_live(plan, feeds, clock=lambda: clock[0], cluster=shards)
            live.start()
            yield live, plan

    file.write_text(f'name,shape\nold,"{SQUARE}"\n')
    with started(1) as (live, _):
        live.loop.step()
        live.loop.save_clock()
    clock[0] += 60 * SECOND
    with started(0) as (live, _):
        file.write_text(f'name,shape\nnew,"{NEIGHBOUR}"\n')
        live.refresher.start()
        live.refresher.note_edit("zones", edited := clock[0])
        live.refresher.confirm((is_loaded := Event()).set)
        eventually(lambda: live.refresher.next_edit() and is_loaded.is_set())
        (stop := Event()).set()
        live.work(stop)
    clock[0] += 60 * SECOND
    with closing(store), started(1) as (live, plan):
        assert plan.tables["zones"].rows["name"].to_list() == ["old"]
        assert live.refresher.next_edit() == edited


def test_a_restart_takes_no_wait_for_workers_for_downtime(monkeypatch):
    clock, steps = [to_instant(START)], {"gaps": {"tool": "detect_gaps", "after": "1 min"}}
    monkeypatch.setattr(hosts, "SETTLING_S", 0)

    @contextmanager
    def started(cluster):
        plan, sinks = Scripted.plan(steps), MemorySinks()
        feed = testing._SentRows(plan.definition.feeds["vans"], {"track", "time"}, None)
        down_times = DownTimes(lambda: False, lambda: clock[0])
        fed = Streams({"vans": feed}, {"vans": None}, lambda: clock[0], store, {"vans": down_times})
        with Runner(sinks, store) as runner:
            runner._resume(plan, store)
        loop = LiveLoop(plan.graph, fed, sinks, store, shards=Shards(cluster))

        def pass_time(seconds):
            for _ in range(seconds):
                clock[0] += SECOND
                down_times.look()
                while loop.step():
                    pass
            return sinks.take("out")

        yield feed, pass_time
        loop.save_clock()

    with closing(StateStore(None)) as store:
        with started(cluster := Nearby(1)) as (feed, pass_time):
            feed.send(as_sent([van(1)]))
            pass_time(10)
            cluster.hosts = []
            assert pass_time(40).is_empty()
        clock[0] += 600 * SECOND
        with started(Nearby(2)) as (_, pass_time):
            # It has been silent for some 50 s, and the stop does not count.
            assert pass_time(8).is_empty()
            assert pass_time(8)["gap_status"].to_list() == ["Started"]
