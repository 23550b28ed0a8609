"""Layers that a running analytic writes, and feeds that read them."""

import json
from datetime import UTC, datetime, timedelta
from itertools import count

from websockets.sync.client import connect

from tests.server.gis.support import TRACKED, numbers, query, service, store, vans
from tests.serving import eventually, write_items
from tests.support import PATIENCE_S

NEWER = {"van": "secret", "lon": 33.25, "lat": 44.75}


def row(n, age, **values):
    at = (datetime.now(UTC) - age).isoformat()
    return {"n": n, "van": "a", "at": at, "lon": 10.0, "lat": 50.0, **values}


def test_a_delayed_public_layer_gives_away_nothing_newer(server, client, public):
    old = timedelta(hours=2)
    analytic = {
        "steps": {"later": {"tool": "delay", "from": "lagged", "by": "1 h", "since": "time"}},
        "outputs": {
            "now": {"type": "layer", "from": "lagged", "name": "present"},
            "all": {"type": "layer", "name": "delayed", "public": True},
            "latest": {"type": "layer", "name": "last", "public": True, "keep": "latest"},
        },
    }
    feed = {"type": "http", **TRACKED, "sample": [row(0, old)]}
    write_items(server.folder, feeds={"lagged": feed}, analytics={"lagging": analytic})
    eventually(lambda: all(public.get(service(n)).is_success for n in ("delayed", "last")))
    url = f"ws://127.0.0.1:{server.port}{service('delayed', 'StreamServer')}/subscribe"
    with connect(url, proxy=None) as stream:
        rows = [row(1, timedelta(), **NEWER), row(2, old), row(3, timedelta(), lon=33.25)]
        client.post("/ingest/lagged", json=rows).raise_for_status()
        eventually(lambda: query(client, "present", returnCountOnly=True) == {"count": 3})
        client.post("/ingest/lagged", json=[row(4, old, van="b")]).raise_for_status()
        frames = [stream.recv(PATIENCE_S) for _ in range(2)]
    assert [json.loads(each)["attributes"]["n"] for each in frames] == [2, 4]

    an_hour_ago = (datetime.now(UTC) - timedelta(hours=1)).timestamp() * 1000
    shown = [public.get(path).text for path in ("/rest/services", "/ogc/collections", "/ogc/api")]
    for name in ("delayed", "last"):
        eventually(lambda name=name: numbers(public, name) == [2, 4])
        assert query(public, name, returnIdsOnly=True)["objectIds"] == [1, 2]
        assert query(public, name, returnExtentOnly=True)["extent"]["xmax"] == 10
        assert public.get(f"/ogc/collections/{name}/items").json()["numberMatched"] == 2
        for rest in ("FeatureServer/0", "StreamServer"):
            described = public.get(service(name, rest)).json()
            assert described["timeInfo"]["timeExtent"][1] < an_hour_ago
            assert described["extent"]["xmax"] == 10
        assert public.get(f"/api/layers/{name}").status_code == 401
    assert not any(word in text for word in ("33.25", "44.75", "present") for text in shown)
    assert public.get(service("present")).status_code == 401


def test_wakelines_own_feeds_read_layers(server, client):
    store(server.folder, "origin", vans(5), TRACKED)
    shared = {"token": "${WAKELINE_TOKEN}", "where": "van <> 'vv1'"}
    feeds = {
        "polled": {
            "type": "feature_layer",
            "url": server.url + service("origin"),
            "every": "1 s",
            "new_rows_by": "objectid",
            **shared,
        },
        "streamed": {
            "type": "stream_layer",
            "url": server.url + service("origin", "StreamServer"),
            **shared,
        },
    }
    outputs = {name: {"type": "layer", "from": name, "name": name} for name in feeds}
    write_items(server.folder, analytics={"copying": {"feeds": feeds, "outputs": outputs}})
    batches = count(1)

    def copied(name):
        found = query(client, name, outFields="n").get("features", [])
        return [each["attributes"]["n"] for each in found]

    def has_subscribed():
        # A stream keeps nothing for those who are not yet listening.
        store(server.folder, "origin", vans(5, first=10 * next(batches)), TRACKED)
        return copied("streamed") and copied("polled")

    eventually(has_subscribed)
    store(server.folder, "origin", vans(4, first=10_000), TRACKED)
    for name in feeds:
        eventually(lambda name=name: copied(name)[-3:] == [10_000, 10_002, 10_003], name)
        assert len(set(copied(name))) == len(copied(name))
    client.post("/api/analytics/copying/stop").raise_for_status()
