"""The quick way with small messages gives what the general decoder does, or nothing."""

import json
import random
from copy import copy
from urllib.parse import urlencode

import pytest

from wakeline.connectors.http import HttpFeed
from wakeline.feeds.decoding import MessageDecoder
from wakeline.feeds.messages import SENDER, RawMessage
from wakeline.plugin.receiving import Message

NOW = 1_768_478_400
TRIALS = 120
KEYS = {"track": "id", "time": "t", "x": "lon", "y": "lat"}
ODD = [
    *(None, "", " ", "x", " x", "x\n", "N", "S", "W", "N/A", "#REF!", "true", "TRUE", True, False),
    *(0, 1, -1, 0.0, -0.0, 2.5, 7.0, 181, 91.5, 1e300, 10**15, 2**53 + 1, 2**63, 10**30, NOW),
    *("0", "-0", "007", "7.0", "1.10", "1,234", "1,5", "+5", "1e3", "nan", "1.2E+15", "٣", "5\n6"),
    *("2026-01-15T12:00:60Z", "2026-02-30T12:00:00Z", "2026-01-15T24:00:00Z", "2026-01-15"),
    *("2026-01-15 11:00:00.123456789+05:30", "2025-10-26T02:30:00", "2099-01-01T00:00:00Z"),
    *(NOW * 1000, NOW + 0.25, NOW * 10**9, 2 * NOW, "Feature", [], [1, 2], [{"lat": 1}], {}),
    *({"a": 1}, {"": 1}, {"1": {"lat": 1, "lon": 2}}, {"type": "Point", "coordinates": [1, 2]}),
]
STRANGE_NAMES = ["new", "Lat", " lat", "state_battery", "ns", "lat_min", "_wl_x", "", "km/h", "v"]


class WithTopic(HttpFeed):
    @property
    def attached_fields(self):
        return ("id",)


def iso(rng):
    return f"2026-01-15T11:{rng.randrange(60):02}:07{rng.choice(['Z', '.25Z', '+01:00'])}"


def van(rng):
    row = {"id": f"van {rng.randrange(9)}", "t": iso(rng), "lon": rng.uniform(-180, 180)}
    row |= {"lat": rng.choice([50, rng.uniform(-90, 90)]), "speed": rng.choice([3, 2.5, None])}
    row |= {"count": rng.randrange(600), "on": rng.random() < 0.9, "never": None}
    row |= rng.choice([{}] * 9 + [{"lat": None}, {"lon": None}, {"lon": 0, "lat": 0.0}])
    return row | ({"note": "é", "seen": iso(rng)} if rng.random() < 0.5 else {})


def nested(rng):
    row = van(rng) | {"id": rng.randrange(9), "t": NOW - rng.choice([1, 0.5])}
    return row | {"state": {"battery": rng.randrange(100), "gps": {"fix": "3D"}}}


def tracker(rng):
    return van(rng) | {"t": (NOW - rng.randrange(99)) * 1000}


def lettered(rng):
    row = van(rng)
    return {"lat": row.pop("lat"), "a": "-", "lon": row.pop("lon"), "b": "W", **row} | {"a": "x"}


def widened(rng):
    speed = rng.choice([3, 61.0, -0.0, 1e-7, rng.uniform(0, 99), None] * 8 + ["61.30", "fast"])
    return van(rng) | {"speed": speed}


def as_json(row):
    return json.dumps(row).encode()


def as_query(row):
    texts = {name: json.dumps(v) if type(v) is bool else v for name, v in row.items()}
    return b"?" + urlencode({name: "" if v is None else v for name, v in texts.items()}).encode()


def with_topic(row):
    return Message(as_json({n: v for n, v in row.items() if n != "id"}), {"id": str(row.get("id"))})


FIELDS = {"speed": {"rename": "v"}, "on": "bool", "note": "drop", "count": {"type": "float"}}
CASES = {
    "flat": (HttpFeed(**KEYS), van, as_json),
    "derived keys": (HttpFeed(), van, as_json),
    "nested": (HttpFeed(**KEYS, z="count"), nested, as_json),
    "queries": (HttpFeed(**KEYS), tracker, as_query),
    "queries with ISO times": (HttpFeed(**KEYS, has_fix="on"), van, as_query),
    "settings": (HttpFeed(**KEYS, fields=FIELDS, has_fix="on"), van, as_json),
    "time of receipt": (HttpFeed(**KEYS | {"time": "none"}), van, as_json),
    "local times": (
        HttpFeed(**KEYS, time_zone="Europe/Berlin"),
        lambda rng: van(rng) | {"t": iso(rng)[:19]},
        as_json,
    ),
    "hemispheres": (HttpFeed(**KEYS), lettered, as_json),
    "numbers in a field of text": (HttpFeed(**KEYS), widened, as_json),
    "topics": (WithTopic(**KEYS), van, with_topic),
}
NEVER_PLAIN = {
    "minutes": (HttpFeed(**KEYS, degrees="ddmm"), van, as_json),
    "missing": (HttpFeed(**KEYS, fields={"count": {"missing": 511}}), van, as_json),
    "projected": (HttpFeed(**KEYS, crs="EPSG:3857"), van, as_json),
}


def spoil(rng, row):
    name = rng.choice([*row, *row, rng.choice(STRANGE_NAMES)])
    if rng.random() < 0.1:
        row.pop(name, None)
    else:
        row[name] = rng.choice(ODD)


@pytest.mark.parametrize("case", [*CASES, *NEVER_PLAIN])
def test_plain_messages_give_the_rows_of_the_general_decoder(case):
    feed, make, write = (CASES | NEVER_PLAIN)[case]
    rng, received, needs = random.Random(case), NOW * 10**6, {"track", "time", "position"}
    decoder, quick = MessageDecoder(feed, needs, None), 0
    decoder.read([RawMessage(0, write(van(rng))) for _ in range(60 * (make is widened))], received)
    for _ in range(3):
        decoder.read([RawMessage(0, write(make(rng))) for _ in range(60)], received)
    saved, layout = decoder.saved, decoder._reader._layout
    for _ in range(TRIALS if case in CASES else 5):
        rows = [make(rng) for _ in range(rng.choice([1, 1, 3]))]
        if rng.random() < 0.9:
            spoil(rng, rng.choice(rows))
        messages = list(map(write, rows))
        if write is as_json and rng.random() < 0.3:
            messages[:2] = [rng.choice([b"\n", b"\r\n"]).join(messages[:2]) + b"\n"]
        seen = copy(layout.longitudes)
        if not (plain := decoder.read_plain(messages, received)):
            continue
        seen, layout.longitudes = layout.longitudes, seen
        batch = decoder.read([RawMessage(*each) for each in enumerate(messages)], received)
        general, quick = decoder.rows_of(batch, received), quick + 1
        assert (batch.rejects, decoder.saved, layout.longitudes) == ([], saved, seen), messages
        assert plain[0].schema == general.drop(SENDER).schema
        assert repr(plain[0].rows()) == repr(general.drop(SENDER).rows()), messages
        assert plain[1] == general[SENDER].unique_counts().to_list()
    assert quick > TRIALS / 10 if case in CASES else not quick
