"""The system's clock is set while Wakeline runs, or while it is stopped."""

import time
from datetime import UTC, datetime

import httpx
import pytest

from tests.clock import DAY_S, SystemClock
from tests.crash.process import Process
from tests.servers import free_port
from tests.serving import TOKEN, eventually, served, write_items
from tests.workspace.support import VANS, lines, van

DELAY_S = 6
STEPS = {
    "lagging": {"tool": "delay", "from": "vans", "by": f"{DELAY_S} s"},
    "silent": {"tool": "detect_gaps", "from": "vans", "after": f"{DELAY_S} s"},
}


def files(folder):
    return {
        name: {"type": "file", "from": name, "path": f"{folder}/{name}.jsonl"}
        for name in ("vans", "lagging", "silent")
    }


WATCH = {
    "steps": STEPS,
    "outputs": {
        **{f"{name}_file": each for name, each in files("../data").items()},
        "recent": {"type": "layer", "from": "vans", "name": "recent", "retain": "1 h"},
        "shown": {"type": "layer", "from": "lagging", "name": "shown", "public": True},
    },
}
TICK = {
    "schedule": {"every": "6 s"},
    "sources": {"one": {"type": "inline", "rows": [{"n": 1}]}},
    "steps": {"when": {"tool": "calculate_field", "fields": {"before": "previous_run_time()"}}},
    "outputs": {"out": {"type": "file", "path": "../data/tick.jsonl"}},
}


class Fleet:
    """Each van reports once, at the true time unless its clock is set too."""

    def __init__(self, folder):
        self._folder, self._sent = folder, {}

    def send(self, client, name, ahead_s=0):
        self._sent[name] = time.monotonic()
        at = datetime.fromtimestamp(time.time() + ahead_s, UTC).isoformat()
        reply = client.post("/ingest/vans", json={"id": name, "t": at, "lon": 10.5, "lat": 50.5})
        assert reply.json() == {"accepted": 1, "rejected": 0}
        eventually(lambda: name in self._ids("vans"), f"'{name}' to be read")

    def wait_for(self, name):
        """Its delayed row and its gap come, and neither early."""

        def have_come():
            seen = [name in self._ids(output) for output in ("lagging", "silent")]
            assert not any(seen) or time.monotonic() - self._sent[name] >= DELAY_S
            return all(seen)

        eventually(have_come, f"the delayed row and the gap of '{name}'")

    def _ids(self, output):
        return [row["id"] for row in lines(self._folder / f"{output}.jsonl")]


def alarms(server):
    return [each["trouble"] for each in server.client.get("/api/status").json()["alarms"]]


def status(server, name):
    return server.client.get(f"/api/analytics/{name}").json()["status"]


def runs(server):
    found = server.client.get("/api/analytics/tick/runs").json()
    return [datetime.fromisoformat(each["scheduled"]).timestamp() for each in found]


def previous_run(folder):
    before = lines(folder / "data/tick.jsonl")[0]["before"]
    return datetime.fromisoformat(before).timestamp() if before else 0


def stored(server):
    found = server.client.get("/api/layers/recent/rows").json()["features"]
    return [each["properties"]["id"] for each in found]


def shown(server):
    reply = httpx.get(f"{server.url}/ogc/collections/shown/items", trust_env=False).json()
    return [each["properties"]["id"] for each in reply.get("features", ())]


@pytest.fixture
def folder(tmp_path):
    write_items(tmp_path / "fleet", feeds={"vans": VANS}, analytics={"watch": WATCH, "tick": TICK})
    return tmp_path / "fleet"


@pytest.mark.long
def test_a_step_that_is_taken_back_changes_nothing(folder, tmp_path):
    clock, fleet = SystemClock(tmp_path), Fleet(folder / "data")
    with served(folder, env=clock.env) as server:
        fleet.send(server.client, "before")
        clock.set(DAY_S)
        eventually(lambda: "clock_stepped" in alarms(server), "the alarm")
        fleet.send(server.client, "ahead")
        fleet.wait_for("ahead")
        server.process.kill()
    with served(folder, env=clock.env) as server:
        fleet.send(server.client, "restarted")
        clock.set(-DAY_S)
        fleet.wait_for("restarted")
        fleet.send(server.client, "behind")
        clock.set(0)
        eventually(lambda: not alarms(server), "the alarm's end")
        back = time.time()
        fleet.wait_for("behind")
        eventually(lambda: max(runs(server)) > back, "another run")
        assert all(abs(each - back) < 3600 for each in runs(server))
        assert stored(server) == ["before", "ahead", "restarted", "behind"]


@pytest.mark.long
def test_a_step_that_lasts_is_followed(folder, tmp_path):
    clock, fleet = SystemClock(tmp_path, patience="1 s"), Fleet(folder / "data")

    def runs_at(ahead_s):
        return runs(server) and abs(runs(server)[0] - time.time() - ahead_s) < 60

    with served(folder, env=clock.env) as server:
        fleet.send(server.client, "before")
        clock.set(DAY_S)
        fleet.wait_for("before")
        eventually(lambda: runs_at(DAY_S), "a run by the new time")
        eventually(lambda: shown(server) == ["before"], "the public layer")
        fleet.send(server.client, "ahead", DAY_S)
        assert stored(server)[0] == "before"
        server.client.post("/api/analytics/watch/stop")
        eventually(lambda: status(server, "watch")["pid"] is None)
        at = datetime.now(UTC).isoformat()
        server.client.post("/ingest/vans", json={"id": "unread", "t": at, "lon": 1, "lat": 1})

    clock.set(0)
    stepped_back = time.time()
    with served(folder, env=clock.env) as server:
        server.client.post("/api/analytics/watch/start")
        fleet.send(server.client, "back")
        fleet.wait_for("ahead")
        fleet.wait_for("back")
        eventually(lambda: "back" in shown(server), "the public layer")
        eventually(lambda: runs_at(0), "a run by the true time")
        assert stored(server) == ["before", "ahead", "unread", "back"]
        # No run of tomorrow keeps those of today from following one another.
        eventually(lambda: 0 < previous_run(folder) - stepped_back < 3600, "a second run")


def test_a_lone_analytic_follows_steps_too(tmp_path):
    clock, port = SystemClock(tmp_path, patience="1 s"), free_port()
    outputs = {f"{name}_file": each for name, each in files(".").items()}
    write_items(
        tmp_path, lone={"watch": {"feeds": {"vans": VANS}, "steps": STEPS, "outputs": outputs}}
    )
    fleet = Fleet(tmp_path / "lone")
    variables = {**clock.env, "WAKELINE_TOKEN": TOKEN}
    process = Process(tmp_path / "lone/watch.yaml", ["--port", str(port)], variables)
    address = {"base_url": f"http://127.0.0.1:{port}", "params": {"token": TOKEN}}
    process.start()
    try:
        process.run_until(lambda: "Listening" in process.said)
        with httpx.Client(**address, trust_env=False) as client:
            for number, (was_s, ahead_s) in enumerate([(0, DAY_S), (DAY_S, -DAY_S)], 1):
                fleet.send(client, f"van {number}", was_s)
                clock.set(ahead_s)
                process.run_until(lambda n=number: process.said.count("Following the") == n)
                fleet.wait_for(f"van {number}")
            fleet.send(client, "last", -DAY_S)
            fleet.wait_for("last")
        process.stop()
    finally:
        process.close()


def test_a_clock_that_was_wrong_from_the_start(tmp_path):
    clock, folder = SystemClock(tmp_path), tmp_path / "fleet"
    lagging = {"tool": "delay", "from": "vans", "by": "10 min", "since": "time"}
    outputs = {f"{name}_file": files("../data")[name] for name in ("vans", "lagging")}
    analytic = {"steps": {"lagging": lagging}, "outputs": outputs}
    write_items(folder, feeds={"vans": VANS}, analytics={"watch": analytic})

    def is_taken(ahead_s):
        at = datetime.fromtimestamp(time.time() + ahead_s, UTC).isoformat()
        return server.client.post("/ingest/vans", json=van(0, t=at)).status_code == 200

    clock.set(-3600)
    with served(folder, env=clock.env) as server:
        assert not is_taken(0)
        # The rows bear the correction out, so it is not waited for.
        clock.set(0)
        eventually(lambda: is_taken(0), "a row to be taken", patience=60, longest_pause=0)
        # These come while the analytic changes clocks.
        assert all(is_taken(0) for _ in range(50))

    clock.set(DAY_S)
    with served(folder, env=clock.env) as server:
        eventually(lambda: "clock_stepped" in alarms(server), "the alarm")
        assert is_taken(0)
        eventually(lambda: len(lines(folder / "data/vans.jsonl")) == 52)
    assert lines(folder / "data/lagging.jsonl") == []
