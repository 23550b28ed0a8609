import random

import polars as pl
import pytest

from tests.layers.support import NOON, Live, batch, fixes, layers
from wakeline.core.clock import wall_time
from wakeline.core.columns import X
from wakeline.core.units import HOUR
from wakeline.store.layers import NUMBER, latest


def current(root):
    return layers(root).open("ships").select().select("id", "n", NUMBER).rows()


def test_it_matches_a_row_by_row_rule(tmp_path, monkeypatch):
    monkeypatch.setattr(latest, "_MOST_BLOBS", 5)
    chance = random.Random(1)
    writers = [Live(tmp_path, name, keep="latest") for name in "ab"]
    writers[0].send(fixes([0]).clear())
    layer, rule, numbers = layers(tmp_path).open("ships"), {}, {}
    _, cursor = layer.changes(None)
    for step in range(30):
        ns = range(step * 8, step * 8 + 8)
        tracks = [f"t{chance.randrange(12)}" for _ in ns]
        seconds = [step + chance.randrange(6) for _ in ns]
        chance.choice(writers).send(fixes(ns, track=tracks, second=seconds))
        taken = []
        for n, track, second in zip(ns, tracks, seconds, strict=True):
            if second >= rule.get(track, (0, 0))[0]:
                rule[track] = second, n
                numbers.setdefault(track, len(numbers) + 1)
                taken.append(n)
        streamed, cursor = layer.changes(cursor)
        assert streamed["n"].to_list() == taken
        expected = [(track, n, numbers[track]) for track, (_, n) in rule.items()]
        assert layer.select().select("id", "n", NUMBER).rows() == expected
    assert current(tmp_path) == expected
    assert layer.manifest.snapshot().tail.height < 100


@pytest.mark.parametrize("is_live", [True, False])
def test_a_track_has_its_latest_fields_and_its_latest_position_in_any_order(tmp_path, is_live):
    chance = random.Random(2)
    seconds = chance.sample(range(120), 120)
    rows = [(n, f"t{chance.randrange(9)}", chance.choice([None, None, n / 2])) for n in seconds]
    live = Live(tmp_path, keep="latest")
    for end in range(10, 121, 10):
        ns, tracks, lons = zip(*rows[end - 10 : end], strict=True)
        new = fixes(ns, track=tracks, lon=pl.Series(lons, dtype=pl.Float64))
        live.send(new) if is_live else batch(tmp_path, new[:4], new[4:], keep="latest")
        rule = {}
        for n, track, lon in sorted(rows[:end]):
            lon = rule.get(track, [None] * 3)[2] if lon is None else lon
            rule[track] = track, n, lon, lon
        found = layers(tmp_path).open("ships").select().select("id", "n", "lon", X)
        assert sorted(found.rows()) == sorted(rule.values())


def test_batch_runs_keep_each_tracks_number(tmp_path):
    batch(tmp_path, fixes([5, 6], track=["a", "b"]), fixes([4]), keep="latest")
    batch(tmp_path, fixes([3, 7], track=["a", "b"]), keep="latest")
    assert current(tmp_path) == [("a", 5, 1), ("b", 7, 2)]
    batch(tmp_path, fixes([1, 2], track=["c", "b"]), keep="latest", write="replace")
    assert current(tmp_path) == [("b", 2, 2), ("c", 1, 3)]


def test_silent_tracks_expire(tmp_path):
    now = (wall_time() - NOON) // 1_000_000
    rows = fixes([0, 1], track=["a", "b"], second=[now - 1800, now])
    Live(tmp_path, keep="latest", retain="1 h").send(rows)
    layers(tmp_path).maintain(wall_time() + HOUR * 3 // 4)
    assert current(tmp_path) == [("b", 1, 2)]
