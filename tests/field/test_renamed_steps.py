"""A step that is renamed goes on from its state."""

import subprocess
import sys
from datetime import UTC, datetime

from tests.serving import eventually, served, write_items
from tests.workspace.support import DEPOT, INSIDE, OUTSIDE, VANS, lines

STEPS = {
    "visits": {"tool": "geofence", "with": "zones"},
    "fast": {"tool": "detect_incidents", "open": "speed > 20", "emit": "changes"},
    "once": {"tool": "deduplicate"},
    "brief": {"tool": "delay", "by": "5 s"},
    "long": {"tool": "delay", "by": "1 h"},
}


def analytic(ending="", **changed):
    steps = {name: step for name, step in (STEPS | changed).items() if step}
    return {
        "steps": {name + ending: {"from": "vans", **step} for name, step in steps.items()},
        "outputs": {
            name: {"type": "file", "from": name + ending, "path": f"../data/{name}.jsonl"}
            for name in steps
        },
    }


def fix(lon, speed):
    return {"id": "a", "t": datetime.now(UTC).isoformat(), "lon": lon, "lat": 50.5, "speed": speed}


def test_state_follows_a_rename_and_held_rows_are_never_left_without_their_step(tmp_path):
    folder = tmp_path / "fleet"
    write_items(folder, feeds={"vans": VANS}, sources={"zones": DEPOT}, analytics={"a": analytic()})

    def written(step, count):
        path = folder / f"data/{step}.jsonl"
        eventually(lambda: len(lines(path)) >= count, f"{count} rows from '{step}'")
        return lines(path)

    with served(folder) as server:
        client = server.client

        def save(settings):
            return client.put("/api/analytics/a", json={"text": "{}", "settings": settings})

        def shown(path):
            return client.get(f"/api/live/{path}").json()

        def open_incidents():
            return [(each["step"], each["track"]) for each in shown("incidents")["incidents"]]

        eventually(lambda: client.get("/api/analytics/a").json()["status"]["state"] == "running")
        client.post("/ingest/vans", json=(first := fix(INSIDE, 30))).raise_for_status()
        written("once", 1)
        client.post("/api/analytics/a/stop").raise_for_status()
        save(analytic(" 2")).raise_for_status()
        client.post("/api/analytics/a/start").raise_for_status()

        assert [row["speed"] for row in written("brief", 1)] == [30]
        eventually(lambda: open_incidents() == [("fast 2", "a")], "the open incident")
        (visit,) = shown("track/visits?feed=vans&track=a")
        assert (visit["step"], visit["is_open"]) == ("visits 2", True)
        events = shown("events")["events"]
        assert {each["step"]: each["feeds"] for each in events} == {
            "visits 2": ["vans"],
            "fast 2": ["vans"],
        }

        client.post("/ingest/vans", json=[first, fix(OUTSIDE, 0)]).raise_for_status()
        visits, incidents = written("visits", 2), written("fast", 2)
        assert [row["event"] for row in visits] == ["found", "exit"]
        assert [row["incident_status"] for row in incidents] == ["Started", "Ended"]
        assert visits[0]["visit_id"] == visits[1]["visit_id"]
        assert incidents[0]["incident_id"] == incidents[1]["incident_id"]
        assert [row["speed"] for row in written("once", 2)] == [30, 0]

        # Neither of two like steps is plainly the one that is gone.
        before = (folder / "analytics/a.yaml").read_text()
        unclear = analytic(" 2", long=None, one=STEPS["long"], other=STEPS["long"])
        for edit in (unclear, analytic(" 2", long=None)):
            assert (reply := save(edit)).is_client_error
            assert "'long 2' is gone" in reply.text
        assert (folder / "analytics/a.yaml").read_text() == before

    write_items(folder, analytics={"a": unclear})
    command = [sys.executable, "-m", "wakeline", "check", folder / "analytics/a.yaml"]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 2
    assert "'long 2' is gone" in checked.stderr
