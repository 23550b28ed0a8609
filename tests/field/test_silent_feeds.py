"""A busy feed that stops, but for strays, is down. A few silent vehicles give their gaps."""

import time
from datetime import UTC, datetime

from tests.serving import eventually, served, write_items
from tests.workspace.support import VANS, lines

FLEETS = {"busy": 50, "small": 3}


def watching(feed):
    files = {name: f"../data/{feed}_{name}.jsonl" for name in ("gaps", "alarms")}
    return {
        "steps": {"gaps": {"tool": "detect_gaps", "from": feed, "after": "4 s"}},
        "outputs": {f"{n}_out": {"type": "file", "from": n, "path": p} for n, p in files.items()},
    }


def test_a_sender_that_dies_raises_an_alarm_and_no_gaps(tmp_path):
    folder = tmp_path / "fleet"
    analytics = {f"{name}_watch": watching(name) for name in FLEETS}
    write_items(folder, feeds=dict.fromkeys(FLEETS, VANS), analytics=analytics)

    def send(seconds, **fleets):
        for _ in range(seconds * 2):
            fix = {"t": datetime.now(UTC).isoformat(), "lon": 10, "lat": 50}
            for feed, size in fleets.items():
                rows = [{"id": f"van-{n}", **fix} for n in range(size)]
                server.client.post(f"/ingest/{feed}", json=rows).raise_for_status()
            time.sleep(0.5)

    def until_running():
        def states():
            return {each["state"] for each in server.client.get("/api/analytics").json()}

        eventually(lambda: states() == {"running"})

    def gaps(feed):
        return [row["id"] for row in lines(folder / "data" / f"{feed}_gaps.jsonl")]

    def alarms(feed):
        rows = lines(folder / "data" / f"{feed}_alarms.jsonl")
        return [(row["alarm"], row["item"], row["status"]) for row in rows]

    with served(folder) as server:
        until_running()
        send(5, **FLEETS)
        # One van still gets through.
        eventually(lambda: send(1, busy=1) or (alarms("busy") and len(gaps("small")) == 3))
        assert (alarms("small"), gaps("busy")) == ([], [])
        server.process.kill()

    with served(folder) as server:
        until_running()
        for back in (1, 10, 20, 30):
            send(1, busy=back)
        assert (alarms("busy"), gaps("busy")) == ([("feed_down", "busy", "Started")], [])
        eventually(lambda: send(1, busy=49) or (gaps("busy") and len(alarms("busy")) > 1))
        assert (alarms("busy")[1:], gaps("busy")) == ([("feed_down", "busy", "Ended")], ["van-49"])
