"""The journal against plain lists of all that it was given, and its bounds."""

import random
from collections import defaultdict
from contextlib import closing, suppress

import polars as pl
import pytest

from wakeline.core.columns import NOW, TIME, TRACK
from wakeline.core.digest import digest_texts
from wakeline.core.errors import DiskFullError
from wakeline.core.units import DAY, HOUR, MINUTE, NEVER, SECOND
from wakeline.engine.checkpoint import start_steps
from wakeline.engine.corrections import journal as journal_module
from wakeline.engine.corrections.journal import (
    GONE,
    LATEST,
    MARK,
    OWNER,
    PLACE,
    REACH,
    SINCE,
    Journal,
)
from wakeline.engine.saved_steps import SavedStep
from wakeline.store import track_log
from wakeline.store.state import StateStore

START = 1_768_478_400 * SECOND


def owned(names, **columns):
    names = pl.Series(TRACK, names, pl.String)
    owners = pl.Series(OWNER, digest_texts(names))
    return pl.DataFrame([names, owners, *(pl.Series(n, c, pl.Int64) for n, c in columns.items())])


class Kept:
    """A journal and its commits, with a mark after each step. A track's state is its last row."""

    def __init__(self, store, keep=HOUR):
        self.store, self.keep, self.now, self.count = store, keep, START, 0
        self.segment, self.log, self.latest, self.is_gone = "vans", "vans<vans", {}, False
        self.restart()
        self.journal.add_mark(self.now, 0)

    def restart(self):
        self.journal = Journal(self.store, self.keep)

    def step(self, names, times, *, fails=False, **fields):
        numbers, self.count = range(self.count, self.count + len(names)), self.count + len(names)
        rows = owned(names, **{TIME: times, NOW: [self.now] * len(names)}, n=numbers)
        self.journal.append(self.log, rows.with_columns(id=TRACK, **fields))
        for name, time in zip(names, times, strict=True):
            self.latest[name] = max(self.latest.get(name, -NEVER), time)
        self.snapshot({n: self.latest[n] for n in names}, self.journal.add_mark(self.now, 0))
        self.commit(fails=fails)

    def snapshot(self, times, mark):
        rows = owned(list(times), **{REACH: [*times.values()], LATEST: [*times.values()]})
        state = {"step/state": pl.struct(latest=LATEST), MARK: pl.lit(mark, pl.Int64)}
        self.journal.add_snapshots(self.segment, rows.with_columns(**state, **{GONE: self.is_gone}))

    def commit(self, *, fails=False):
        with suppress(DiskFullError), self.store.database.transaction():
            self.store.set_note("clock", {"now": self.now})
            self.journal.save(self.now)
            if fails:
                raise DiskFullError("The disk is full.")
        if fails:
            self.commit()
        else:
            self.journal.committed()

    def wait(self, span):
        self.now += span
        self.journal.add_mark(self.now, 0)
        while self.journal.has_changes:
            self.commit()

    def read(self, name, mark=0, after=-1, until=NEVER):
        return filter(len, self.journal.read(self.log, owned([name])[OWNER], mark, after, until))

    def values(self, name, column="n", mark=0):
        return [value for rows in self.read(name, mark) for value in rows[column]]

    def start(self, name, since, latest=NEVER):
        """A mark and a reach."""
        found = self.journal.starts(self.segment, owned([name], **{SINCE: [since]}), latest)
        return found[0].select(MARK, REACH).row(0) if found else (0, -NEVER)

    @property
    def size(self):
        return self.store.database.run("SELECT total(size) FROM journal_blocks")[0][0]


@pytest.fixture
def store():
    with closing(StateStore(None)) as store:
        yield store


@pytest.fixture
def small_runs(monkeypatch):
    monkeypatch.setattr(track_log, "RUN_BYTES", 60_000)
    monkeypatch.setattr(track_log, "WORTH_A_THREAD", 50_000)
    monkeypatch.setattr(track_log, "_BLOCKS_A_RUN", 4)
    monkeypatch.setattr(track_log, "_WORTH_PACKING", 20)


def test_a_row_in_time_finds_a_snapshot_before_it_and_all_rows_since(store, small_runs):
    rng, kept, written = random.Random(1), Kept(store), defaultdict(list)
    # Some devices' clocks are years behind.
    behind = {f"van {n}": rng.choice([0, 0, 900 * DAY]) for n in range(12)}
    for step in range(130):
        kept.now += rng.choice([SECOND, MINUTE, 8 * MINUTE]) if step != 80 else 2 * DAY
        heard = list(behind)[: 12 if step < 40 or step > 110 else 8]
        names = rng.choices(heard, k=rng.choice([1, 1, 5, 150]))
        times = [kept.now - behind[n] - rng.choice([0, 0, rng.randrange(HOUR)]) for n in names]
        for row, name in enumerate(names):
            written[name].append((kept.journal.mark, kept.count + row))
        kept.step(names, times, fails=rng.random() < 0.1)
        if rng.random() < 0.05:
            kept.restart()
        name = rng.choice(list(written))
        since = kept.latest[name] - rng.choice([HOUR, rng.randrange(HOUR)])
        mark, reach = kept.start(name, since)
        assert reach < since
        assert kept.values(name, mark=mark) == [n for at, n in written[name] if at >= mark]
        assert not mark or mark in kept.journal.marks["number"]
    kept.wait(2 * HOUR)
    assert sum(len(kept.values(name)) for name in written) < kept.count / 3


def test_a_read_is_of_its_positions_whatever_is_committed_meanwhile(store, small_runs, monkeypatch):
    monkeypatch.setattr(journal_module, "_BYTES_READ_AT_ONCE", 1)
    kept, positions = Kept(store), []
    for size in [900] * 6 + [3] * 5:
        kept.step(["a", "b", "c"] * (size // 3), [START] * size)
        positions.append(kept.journal.position)
    found = []
    for rows in kept.read("b", after=positions[0], until=positions[-2]):
        found.extend(rows["n"])
        kept.step(["b"] * 900, [START] * 900)
    assert found == list(range(901, 5412, 3))


def test_a_void_hides_the_later_snapshots_of_its_track_that_came_before_it(store):
    kept = Kept(store)
    for time in (10, 20, 30):
        kept.step(["a", "b", "c"], [time] * 3)
    kept.journal.void("vans", owned(["a", "c"], **{MARK: [2, -1]}))
    kept.commit()
    kept.snapshot({"a": 25}, 3)
    kept.commit()
    assert [kept.start("a", time) for time in (10, 21, 40)] == [(0, -NEVER), (2, 10), (3, 25)]
    assert [kept.start("b", time) for time in (10, 21, 40)] == [(0, -NEVER), (3, 20), (4, 30)]
    assert (kept.start("b", 40, latest=2), kept.start("c", 40)) == ((2, 10), (0, -NEVER))


def test_rows_keep_the_types_that_they_were_written_with(store, small_runs):
    kept, values = Kept(store), [1] * 10 + [2.5] * 10 + ["x"]
    for value in values:
        kept.step(["a"], [START], v=pl.lit(value))
    assert list(map(repr, kept.values("a", "v"))) == list(map(repr, values))


def test_a_track_that_was_under_way_starts_no_earlier_than_its_first_snapshot(store):
    kept = Kept(store)
    kept.snapshot({"old": START}, 1)
    kept.step(["old", "new"], [START + 5] * 2)
    kept.restart()
    assert (kept.start("old", 0), kept.start("new", 0)) == ((1, START), (0, -NEVER))


def test_pending_tracks_outlast_a_restart_and_keep_their_rows(store, small_runs):
    kept = Kept(store)
    kept.step(["a", "b"], [START, START])
    kept.journal.set_pending("vans", owned(["a"], **{SINCE: [START]}))
    for later in range(70):
        kept.journal.add_pending("vans", owned(["a"], **{SINCE: [START + later]}))
    for _ in range(12):
        kept.wait(20 * MINUTE)
        kept.step(["a", "b"], [kept.now] * 2)
    kept.restart()
    pending = kept.journal.pending("vans")
    assert (set(pending[TRACK]), pending[SINCE].min(), pending.height < 10) == ({"a"}, START, True)
    assert (len(kept.values("a")), len(kept.values("b")) < 8) == (13, True)


def test_a_step_of_the_clock_moves_when_rows_came_and_expires_nothing(store, small_runs):
    kept = Kept(store)
    kept.step(["a"] * 3000, list(range(3000)), **{PLACE: pl.lit(-NEVER)})
    kept.step(["a"], [3000], **{PLACE: NOW})
    store.shift_clock(40 * DAY)
    kept.now += 40 * DAY
    kept.restart()
    kept.wait(MINUTE)
    kept.step(["a"], [3001], **{PLACE: NOW})
    assert kept.values("a", TIME) == list(range(3002))
    assert kept.values("a", NOW) == [kept.now - MINUTE] * 3001 + [kept.now]
    assert kept.values("a", PLACE)[-3:] == [-NEVER, kept.now - MINUTE, kept.now]
    assert kept.journal.oldest == START + 40 * DAY


def test_the_journal_follows_renamed_steps(store):
    def steps(*names):
        inputs = zip(names, ("vans", names[0]), strict=True)
        return {n: SavedStep(f"tool {at}", [i], "", "", False) for at, (n, i) in enumerate(inputs)}

    store.set_note("steps", {name: vars(step) for name, step in steps("held", "step").items()})
    kept = Kept(store)
    kept.segment, kept.log = "held:1", "held:1<step"
    kept.step(["a"], [START])
    start_steps(store, steps("delayed", "visits"))
    kept.segment, kept.log = "delayed:1", "delayed:1<visits"
    kept.restart()
    assert kept.values("a") == [0]
    (start,) = kept.journal.starts("delayed:1", owned(["a"], **{SINCE: [NEVER]}), NEVER)
    assert start["visits/state"].to_list() == [{"latest": START}]


@pytest.mark.parametrize("is_fresh", [True, False])
def test_a_journal_that_ends_leaves_nothing(is_fresh, store, small_runs):
    kept = Kept(store)
    kept.step(["a"] * 30_000, list(range(30_000)))
    if is_fresh:
        store.start_afresh()
    else:
        kept.journal.keep_only(set())
        kept.commit()
    kept.restart()
    kept.wait(0)
    assert (kept.size, store.database.run("SELECT * FROM journal_frames")) == (0, [])


def _fleet(kept, turn):
    return [f"van {n}" for n in range(10)] * 20, [kept.now + n for n in range(200)]


def _trips(kept, turn):
    return [f"trip {turn} {n}" for n in range(2)] * 100, [kept.now + n for n in range(200)]


def _same_memory(kept, turn):
    kept.journal.set_pending("vans", owned(["stuck"], **{SINCE: [START]}))
    return ["stuck"] * 200, [START + n for n in range(200)]


def _crawling_clock(kept, turn):
    return ["slow"] * 200, [START + 200 * turn + n for n in range(200)]


@pytest.mark.parametrize("rows", [_fleet, _trips, _same_memory, _crawling_clock])
def test_disk_levels_off(rows, store, monkeypatch):
    monkeypatch.setattr(journal_module, "LEAST_ROOM", 0)
    kept, sizes = Kept(store), []
    kept.is_gone = rows is _trips
    for turn in range(60):
        kept.step(*rows(kept, turn))
        kept.wait(10 * MINUTE)
        sizes.append(kept.size)
    assert max(sizes[35:]) < 1.25 * max(sizes[:35]) < 6 * sizes[6]
    assert kept.journal.marks.height < 70


def test_a_silent_track_keeps_its_rows_for_a_month(store):
    kept = Kept(store)
    for _ in range(30):
        kept.wait(10 * MINUTE)
        kept.step(["a"], [kept.now])
    latest = kept.now
    kept.wait(29 * DAY)
    assert kept.start("a", latest - HOUR)[1] == latest - 70 * MINUTE
    assert kept.values("a", TIME) == list(range(latest - HOUR, latest + 1, 10 * MINUTE))
    kept.wait(2 * DAY)
    kept.wait(2 * HOUR)
    kept.wait(2 * HOUR)
    assert (kept.values("a"), kept.start("a", 0)) == ([], (kept.journal.mark - 2, latest))
    assert kept.journal.oldest == kept.now - 4 * HOUR


def test_a_track_keeps_its_first_rows_through_a_stop_before_its_first_snapshot(store):
    kept = Kept(store)
    kept.journal.append(kept.log, owned(["a"], n=[7]))
    kept.wait(0)
    kept.restart()
    kept.wait(3 * DAY)
    kept.snapshot({"a": START}, kept.journal.mark)
    kept.wait(3 * DAY)
    assert (kept.values("a"), kept.start("a", START)) == ([7], (0, -NEVER))


def test_it_reaches_less_far_rather_than_fill_the_disk(store, small_runs, monkeypatch, caplog):
    kept, disk = Kept(store, DAY), 150_000
    monkeypatch.setattr(journal_module, "LEAST_ROOM", 0)
    monkeypatch.setattr(store.database, "usage", lambda: (kept.size, disk - kept.size))
    monkeypatch.setattr(track_log, "RUN_BYTES", 10_000)
    for turn in range(50):
        kept.step(*_fleet(kept, turn))
        kept.wait(10 * MINUTE)
        assert kept.size < disk
    mark, reach = kept.start("van 1", START)
    assert START < reach < kept.now - HOUR
    assert len(kept.values("van 1", mark=mark)) == 20 * ((kept.now - reach) // (10 * MINUTE))
    assert "The disk is filling up" in caplog.text


def test_tracks_that_fall_silent_keep_what_was_sent_just_before_a_long_stop(store, monkeypatch):
    monkeypatch.setattr(journal_module, "LEAST_ROOM", 0)
    kept = Kept(store)
    kept.step(["a", "b"] * 500, [START + n for n in range(1000)])
    kept.restart()
    for _ in range(3):
        kept.wait(DAY)
    assert len(kept.values("a")) == 500
