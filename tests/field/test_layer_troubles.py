"""Layers with damaged files, rows that are too old or have no position, and idle readers."""

import json
import socket
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl
import pytest

import wakeline
from tests.server.gis.support import TRACKED, service, store, vans
from tests.serving import eventually, served, write_items
from tests.support import shared, unavailable
from tests.workspace.support import lines

FEED = {"type": "http", "track": "id", "time": "t", "x": "lon", "y": "lat"}


def fix(n, age=timedelta(), **more):
    time = (datetime.now(UTC) - age).isoformat()
    return {"n": n, "id": "a", "t": time, "lon": 10.5, "lat": 50.5, **more}


def layer(name, feed, **settings):
    return {"type": "layer", "from": feed, "name": name, **settings}


def get(server, path, **parameters):
    return server.client.get(f"/api/{path}", params=parameters).json()


def damage(server):
    alarms = get(server, "status")["alarms"]
    return {each["item"]: each["cause"] for each in alarms if each["trouble"] == "file_damaged"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("troubles") / "workspace"
    feeds = {name: FEED | {"sample": [fix(0, name="x")]} for name in ("vans", "ships")}
    outputs = {
        "now": layer("now", "ships", keep="latest"),
        "day": layer("day", "ships", retain="1 d"),
    }
    write_items(folder, feeds=feeds, analytics={"ships": {"outputs": outputs}})
    store(folder, "wide", vans(10_000).with_columns(note=pl.lit("x" * 400)), TRACKED)
    for name in ("cut", "empty"):
        store(folder, name, vans(1), TRACKED)
    for name in ("short", "garbled", "missing"):
        for first in (0, 100):
            store(folder, name, vans(100, first), TRACKED)
    for name, size in (("cut", 20_000), ("empty", 0)):
        file = folder / "layers" / name / "layer.sqlite"
        (folder / f"{name}.backup").write_bytes(whole := file.read_bytes())
        file.write_bytes(whole[:size])
    with served(folder) as running:
        yield running
        assert "Traceback" not in running.log
        assert "A request failed" not in running.log


def test_a_damaged_database_stops_no_other_output_and_its_rows_wait(server):
    outputs = {name: layer(name, "vans") for name in ("cut", "empty")}
    outputs["copy"] = {"type": "file", "from": "vans", "path": "../data/copy.jsonl"}
    reply = server.client.put("/api/analytics/vans", json={"settings": {"outputs": outputs}})
    reply.raise_for_status()
    server.client.post("/ingest/vans", json=[fix(1), fix(2)]).raise_for_status()
    eventually(lambda: len(lines(server.folder / "data/copy.jsonl")) == 2, "the other output")

    def is_waiting(name):
        output = get(server, "analytics/vans")["status"]["outputs"].get(name, {})
        return output.get("queued") == 2 and "layer.sqlite" in (output["cause"] or "")

    for name in ("cut", "empty"):
        eventually(lambda name=name: is_waiting(name), "its rows to be queued")
        assert "layer.sqlite" in eventually(lambda name=name: damage(server).get(f"layers/{name}"))
        assert "layer.sqlite" in get(server, f"layers/{name}/rows")["error"]["message"]

    backup = (server.folder / "cut.backup").read_bytes()
    (server.folder / "layers/cut/layer.sqlite").write_bytes(backup)
    server.client.delete("/api/layers/empty").raise_for_status()
    eventually(lambda: [get(server, f"layers/{n}").get("rows") for n in ("cut", "empty")] == [3, 2])
    eventually(lambda: not {"layers/cut", "layers/empty"} & damage(server).keys())


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("short", lambda file: file.write_bytes(file.read_bytes()[:500])),
        ("garbled", lambda file: file.write_bytes(file.read_bytes()[:-300] + bytes(300))),
        ("missing", Path.unlink),
    ],
)
def test_a_damaged_file_of_rows_is_named_and_never_passed_over(server, name, spoil):
    file = max((server.folder / "layers" / name).glob("history/*.parquet"), key=first_number)
    whole = file.read_bytes()
    spoil(file)
    for path, status in (
        (f"/api/layers/{name}/rows?limit=1000", 424),
        (f"/api/layers/{name}/rows?order=lon", 424),
        (f"/api/layers/{name}/download", 424),
        (f"{service(name)}/query?where=lon>0&returnCountOnly=true&f=json", 503),
        (f"/ogc/collections/{name}/items?limit=1000", 503),
    ):
        reply = server.client.get(path)
        assert (reply.status_code, file.name in reply.text) == (status, True), path
        assert status == 424 or str(server.folder) not in reply.text
    assert file.name in get(server, f"layers/{name}")["damage"]
    assert file.name in eventually(lambda: damage(server).get(f"layers/{name}"), "the alarm")
    with pytest.raises(wakeline.RunError, match=file.name):
        wakeline.run(reading(server.folder, name))

    if name == "short":
        assert server.client.delete(f"/api/layers/{name}/damaged").json() == {"rows": 100}
    else:
        file.write_bytes(whole)
    rows = get(server, f"layers/{name}/rows", limit=1000)["features"]
    assert len(rows) == (100 if name == "short" else 200)
    eventually(lambda: f"layers/{name}" not in damage(server), "the alarm's end")


def first_number(file):
    return pl.read_parquet(file)["n"].min()


def reading(folder, name):
    source, output = {"type": "layer", "name": name}, {"type": "file", "path": "read.csv"}
    file = folder / "reading.yaml"
    file.write_text(json.dumps({"sources": {"rows": source}, "outputs": {"out": output}}))
    return file


def test_a_row_with_no_position_leaves_the_last_one(server):
    def shown(n):
        found = get(server, "layers/now/rows", track="b").get("features")
        return found and found[0]["properties"]["n"] == n and found[0]

    server.client.post("/ingest/ships", json=fix(1, id="b")).raise_for_status()
    eventually(lambda: shown(1))
    named = fix(2, id="b", lon=None, lat=None, name="Freja")
    server.client.post("/ingest/ships", json=named).raise_for_status()
    ship = eventually(lambda: shown(2))
    assert ship["geometry"]["coordinates"] == [10.5, 50.5]
    assert (ship["properties"]["lon"], ship["properties"]["name"]) == (10.5, "Freja")


def test_no_ship_of_a_real_ais_stream_loses_its_position(server):
    source = {"type": "file", "path": str(shared("data/formats/nmea/dma_stream.nmea"))}
    outputs = {
        keep: {"type": "layer", "name": f"ais_{keep}", "keep": keep, "write": "replace"}
        for keep in ("all", "latest")
    }
    file = server.folder / "ais.yaml"
    file.write_text(json.dumps({"sources": {"ais": source}, "outputs": outputs}))
    wakeline.run(file)

    def positions(name):
        rows = get(server, f"layers/{name}/rows", limit=10_000)["features"]
        return {row["properties"]["mmsi"] for row in rows if row["geometry"]}

    assert len(positions("ais_latest")) > 1_400
    assert positions("ais_latest") == positions("ais_all")


def test_rows_that_are_past_retain_on_arrival_are_counted(server):
    old = timedelta(days=2)
    rows = [fix(3, old, id="c"), fix(4, old, id="d"), fix(5)]
    server.client.post("/ingest/ships", json=rows).raise_for_status()
    eventually(lambda: get(server, "analytics/ships")["status"]["expired_on_arrival"] == {"day": 2})
    assert get(server, "layers/day")["expired_on_arrival"] == 2
    assert 'expired_on_arrival_rows_total{layer="day"} 2' in server.client.get("/metrics").text


def test_a_longer_retain_counts_while_its_analytic_is_stopped(server):
    eventually(lambda: get(server, "layers/day").get("retain_s") == 86_400)
    server.client.post("/api/analytics/ships/stop").raise_for_status()
    eventually(lambda: get(server, "analytics/ships")["status"]["pid"] is None)
    settings = get(server, "analytics/ships")["settings"]
    settings["outputs"]["day"]["retain"] = "2 d"
    server.client.put("/api/analytics/ships", json={"settings": settings}).raise_for_status()
    assert get(server, "layers/day")["retain_s"] == 2 * 86_400


def megabytes(server, measure):
    status = Path(f"/proc/{server.process.pid}/status")
    if not status.exists():
        unavailable("memory is measured on Linux")
    return int(status.read_text().partition(f"{measure}:")[2].split()[0]) / 1024


def test_replies_that_nobody_reads_take_little_memory(server):
    path = "/api/layers/wide/rows?limit=10000"
    whole = server.client.get(path).content
    assert len(whole) > 5 * 2**20
    before = megabytes(server, "VmHWM")
    with ExitStack() as stack:
        links = [stack.enter_context(socket.socket()) for _ in range(80)]
        for link in links:
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            link.connect(("127.0.0.1", server.port))
            link.sendall(f"GET {path}&token={server.token} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        assert {link.recv(12) for link in links} == {b"HTTP/1.1 200"}
        assert server.client.get(path).content == whole
    assert megabytes(server, "VmHWM") - before < 250
