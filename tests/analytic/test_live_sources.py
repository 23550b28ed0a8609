"""A source is loaded again beside the live loop."""

import json
import threading
from contextlib import closing
from random import Random

import polars as pl
import pytest

from tests.serving import eventually
from wakeline.analytic.config.definition import Definition
from wakeline.analytic.planning import live_sources
from wakeline.analytic.planning.live_sources import Refresher
from wakeline.analytic.planning.plan import Plan
from wakeline.analytic.planning.saved_editions import SavedEditions
from wakeline.core.alarms import Alarms
from wakeline.core.location import Location
from wakeline.core.pairing import places_among
from wakeline.core.units import NEVER
from wakeline.store.state import StateStore
from wakeline.workspace import fence_file
from wakeline.workspace.errors import ConflictError

FIELDS = {"id": "text", "lon": "float", "lat": "float"}
VANS = {"type": "http", "track": "id", "x": "lon", "y": "lat", "fields": FIELDS}
BOW_TIE = "POLYGON((0 50, 1 51, 1 50, 0 51, 0 50))"


def box(west):
    return f"POLYGON(({west} 50, {west + 1} 50, {west + 1} 51, {west} 51, {west} 50))"


def write(file, **shapes):
    file.write_text("name,shape\n" + "".join(f'{n},"{each}"\n' for n, each in shapes.items()))


class Site:
    def __init__(self, file):
        write(file, gate=box(1), depot=box(10), port=box(20))
        self.file, self.now, self.alarms = file, 100, Alarms()
        zones = {"type": "file", "path": file, "id": "name", "geometry": "shape"}
        steps = {"visits": {"tool": "geofence", "with": "zones"}}
        inputs = {"feeds": {"vans": VANS}, "sources": {"zones": zones}}
        self.plan = Plan(
            Definition({**inputs, "steps": steps, "outputs": {"o": {"type": "stdout"}}})
        )
        self.plan.graph(self.plan.feed_schemas())
        self.refresher = Refresher(self.plan, self.alarms, lambda: None, lambda: self.now)

    def edit(self, latest, **shapes):
        write(self.file, **shapes)
        self.refresher.note_edit("zones", latest)
        self.refresher.confirm((confirmed := threading.Event()).set)
        return confirmed

    def adopted(self, now):
        eventually(lambda: self.refresher.load_edited(now))
        self.refresher.adopt(self.plan.feed_schemas())
        return self.plan.tables["zones"].rows["name"].to_list()


@pytest.fixture
def site(tmp_path):
    before, site = set(threading.enumerate()), Site(tmp_path / "zones.csv")
    with closing(site.refresher):
        site.refresher.start()
        yield site
    assert set(threading.enumerate()) <= before


@pytest.fixture
def may_load(monkeypatch):
    load, event = Plan.load, threading.Event()
    monkeypatch.setattr(Plan, "load", lambda *given: event.wait(30) and load(*given))
    return event


def test_rows_pass_while_an_edit_is_loaded_and_it_counts_from_before_its_reply(site, may_load):
    confirmed = site.edit(500, yard=box(30))
    assert site.refresher.next_edit() == 500
    assert not site.refresher.load_edited(300)
    assert not confirmed.is_set()
    site.now = 320
    may_load.set()
    eventually(lambda: site.refresher.next_edit() and confirmed.is_set())
    assert site.refresher.next_edit() == 320
    # Rows from before then may still be waiting.
    assert not site.refresher.load_edited(319)
    assert site.plan.tables["zones"].rows.height == 3
    assert site.adopted(320) == ["yard"]
    assert site.refresher.next_edit() == NEVER


def test_rows_wait_from_the_time_that_was_promised(site, may_load):
    site.edit(500, yard=box(30))
    site.now = 900
    assert not site.refresher.load_edited(500)
    assert site.refresher.next_edit() == 500
    may_load.set()
    assert site.adopted(500) == ["yard"]


def test_edits_that_wait_for_a_backlog_count_in_turn(site):
    for site.now, name in ((200, "yard"), (300, "quay")):
        confirmed = site.edit(NEVER - 1, **{name: box(30)})
        eventually(lambda done=confirmed: site.refresher.next_edit() and done.is_set())
    assert [site.adopted(200), site.adopted(300)] == [["yard"], ["quay"]]


def test_editions_that_a_backlog_has_yet_to_meet_outlast_a_restart(site):
    for site.now, name in ((200, "yard"), (300, "quay")):
        confirmed = site.edit(NEVER - 1, **{name: box(30)})
        eventually(lambda done=confirmed: site.refresher.next_edit() and done.is_set())
    with closing(StateStore(None)) as store:
        SavedEditions(store).keep_only(site.refresher.editions)
        for clock, due in ((150, [(200, "yard"), (300, "quay")]), (250, [(300, "quay")])):
            again = Site(site.file.with_name("again.csv"))
            again.now, plan = 400, again.plan
            editions = SavedEditions(store).read(plan.tables)
            again.refresher.go_back_to(editions, clock, plan.feed_schemas())
            first = plan.tables["zones"].rows["name"].to_list()
            assert first == (["gate", "depot", "port"] if clock < 200 else ["yard"])
            for time, name in due:
                assert (again.refresher.next_edit(), again.adopted(time)) == (time, [name])
            # What the file has now counts from the restart.
            assert again.adopted(400) == ["gate", "depot", "port"]


def test_a_refresh_counts_only_for_the_rows_that_come_after_it(site):
    for site.now, name in ((200, "yard"), (250, "yard"), (300, "quay")):
        write(other := site.file.with_name("other.csv"), **{name: box(30)})
        table = site.plan.definition.sources["zones"].model_copy(
            update={"path": Location(str(other))}
        )
        site.refresher._take_in_turn("zones", site.plan.revised("zones", table.load(set())))
    assert not site.refresher.load_edited(199)
    assert site.adopted(200) == ["yard"]
    assert (site.refresher.next_edit(), site.adopted(300)) == (300, ["quay"])


def test_another_process_loads_a_large_file_just_the_same(site, monkeypatch, caplog):
    monkeypatch.setattr(live_sources, "LARGE_BYTES", 0)
    site.edit(500, port=box(20), bow=BOW_TIE, gate=box(1), depot=box(11), none="?")
    site.adopted(500)
    assert "Repaired the geometry of 'bow'" in caplog.text
    found, wanted = site.plan.tables["zones"], site.plan.load("zones")
    assert found.schema == wanted.schema
    assert found.rows.equals(wanted.rows)
    assert found.rejects.equals(wanted.rejects)


def test_another_process_edits_a_large_file_of_fences(tmp_path, monkeypatch):
    monkeypatch.setattr(fence_file, "LARGE_BYTES", 0)
    (path := tmp_path / "zones.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    drawn = {"type": "Polygon", "coordinates": [[[1, 50], [2, 50], [2, 51], [1, 50]]]}
    added = (file := fence_file.FenceFile(path, "id")).add("yard", drawn)
    with pytest.raises(ConflictError, match="version: Someone else has changed"):
        file.delete(added.id, "earlier")
    assert [each["geometry"] for each in json.loads(path.read_text())["features"]] == [drawn]


def test_each_row_is_paired_with_its_like_while_there_is_one():
    rng = Random(1)
    for _ in range(200):
        old, new = ([rng.randrange(3) for _ in range(rng.randrange(6))] for _ in range(2))
        places = places_among(*(pl.Series(each, dtype=pl.UInt64) for each in (old, new))).to_list()
        pairs = [(at, value) for at, value in zip(places, new, strict=True) if at is not None]
        assert all(old[at] == value for at, value in pairs)
        assert (
            len(dict(pairs)) == len(pairs) == sum(min(old.count(n), new.count(n)) for n in range(3))
        )
