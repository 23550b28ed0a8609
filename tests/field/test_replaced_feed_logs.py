"""A feed with no `fields` gets a new log, which has yet to show them. What is below goes on."""

from datetime import UTC, datetime

from tests.serving import eventually, served, write_items
from tests.workspace.support import DEPOT, INSIDE, OUTSIDE, VANS, lines


def analytic(feed):
    steps = {
        "visits": {"tool": "geofence", "from": feed, "with": "zones", "dwell_after": "6 s"},
        "fast": {"tool": "detect_incidents", "from": feed, "open": "speed > 20", "emit": "changes"},
        "once": {"tool": "deduplicate", "from": feed},
        "lagging": {"tool": "delay", "by": "6 s"},
    }
    outputs = {s: {"type": "file", "from": s, "path": f"../data/{feed}.{s}.jsonl"} for s in steps}
    return {"steps": steps, "outputs": outputs}


def fix(lon, **fields):
    return {"id": "a", "t": datetime.now(UTC).isoformat(), "lon": lon, "lat": 50.5, **fields}


def test_visits_timers_keys_and_held_rows_outlast_the_log(tmp_path):
    folder, feeds = tmp_path / "fleet", ("removed", "moved")
    write_items(
        folder,
        feeds={"removed": VANS},
        sources={"zones": DEPOT},
        analytics={
            "one": analytic("removed"),
            "two": {"feeds": {"moved": VANS}} | analytic("moved"),
        },
    )

    def written(feed, step, count):
        path = folder / f"data/{feed}.{step}.jsonl"
        eventually(lambda: len(lines(path)) >= count, f"{count} rows in {path.name}")
        return lines(path)

    with served(folder) as server:
        eventually(lambda: all(a["pid"] for a in server.client.get("/api/analytics").json()))
        first = fix(INSIDE, speed=30, postcode="01067", driver="Ann")
        for feed in feeds:
            server.client.post(f"/ingest/{feed}", json=first).raise_for_status()
        for feed in feeds:
            written(feed, "once", 1)
    for file in folder.glob(".wakeline/feeds/removed.sqlite*"):
        file.unlink()
    write_items(folder, feeds={"moved": VANS}, analytics={"two": analytic("moved")})

    with served(folder) as server:
        for feed in feeds:
            assert [row["driver"] for row in written(feed, "lagging", 1)] == ["Ann"]
            assert [row["event"] for row in written(feed, "visits", 2)] == ["found", "dwell"]
            # The new log begins with fewer fields, and with a number where there was text.
            for row in (fix(INSIDE, postcode=10115), first, fix(OUTSIDE, speed=0)):
                server.client.post(f"/ingest/{feed}", json=row).raise_for_status()
        for feed in feeds:
            visits, incidents = written(feed, "visits", 3), written(feed, "fast", 2)
            assert [row["event"] for row in visits] == ["found", "dwell", "exit"]
            assert [row["incident_status"] for row in incidents] == ["Started", "Ended"]
            assert len({row["visit_id"] for row in visits}) == 1
            assert len({row["incident_id"] for row in incidents}) == 1
            codes = [row["postcode"] for row in written(feed, "once", 3)]
            assert [code and str(code) for code in codes] == ["01067", "10115", None]
