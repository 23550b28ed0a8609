"""A warning counts from before an analytic was made, and until its file is emptied."""

import json
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tests.serving import eventually, served, write_items
from tests.workspace.support import lines

TIMED = {"id": "name", "time": "onset", "end_time": "ends"}
NOW = datetime.now(UTC)


def warnings(*names, ends=NOW + timedelta(days=1)):
    """All are over one place."""
    shape = {"type": "Polygon", "coordinates": [[[0, 0], [2, 0], [2, 2], [0, 2], [0, 0]]]}
    times = {"onset": (NOW - timedelta(days=1)).isoformat(), "ends": ends.isoformat()}
    each = ({"name": name, "headline": f"storm {name}", **times} for name in names)
    features = [{"type": "Feature", "geometry": shape, "properties": p} for p in each]
    return json.dumps({"type": "FeatureCollection", "features": features})


class Service(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.reply.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def service():
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.reply = warnings("polled", "withdrawn")
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_warnings_count_from_before_the_start_and_until_their_file_is_emptied(tmp_path, service):
    def status(kind, name):
        return server.client.get(f"/api/{kind}/{name}").json()["status"]

    def events(name, count):
        path = folder / "data" / f"{name}.jsonl"
        eventually(lambda: len(lines(path)) >= count, f"{count} events from {name}")
        return [(row["event"], row["said"]) for row in lines(path)]

    def send():
        row = {"id": "crew", "t": datetime.now(UTC).isoformat(), "lon": 1, "lat": 1}
        server.client.post("/ingest/vans", json=[row]).raise_for_status()

    def upload(text):
        server.client.put("/api/data/w.geojson?replace=true", content=text).raise_for_status()

    def kept(name):
        return status("feeds", name)["feeds"][name]["kept_rows"]

    folder, url = tmp_path / "workspace", f"http://127.0.0.1:{service.server_port}"
    poll = {"type": "poll", "url": url, "every": "1 s", "snapshot": True, **TIMED}
    feeds = {
        "vans": {"type": "http", "track": "id", "time": "t", "x": "lon", "y": "lat"},
        "pushed": {"type": "http", "format": "geojson", **TIMED},
        "polled": poll,
        "trimmed": poll | {"retain": "1 s"},
    }
    steps, outputs = {}, {}
    for name in ("pushed", "polled", "trimmed", "filed"):
        steps[f"in_{name}"] = {"tool": "geofence", "from": "vans", "with": name}
        steps[f"of_{name}"] = {"tool": "calculate_field", "fields": {"said": "fence_headline"}}
        outputs[name] = {"type": "file", "from": f"of_{name}", "path": f"../data/{name}.jsonl"}
    sources = {"filed": {"type": "file", "path": "../data/w.geojson", **TIMED}}
    write_items(folder, feeds=feeds, sources=sources)

    with served(folder) as server:
        eventually(lambda: kept("polled") == 2, "the first reply")
        service.reply = warnings("polled", "later")
        upload(warnings("filed"))
        for text in (warnings("pushed", "over"), warnings("over", ends=NOW)):
            server.client.post("/ingest/pushed", content=text).raise_for_status()
        eventually(lambda: kept("polled") == 3, "the second reply")
        eventually(lambda: kept("trimmed") == 0, "the log to be trimmed")
        settings = {"steps": steps, "outputs": outputs}
        server.client.put("/api/analytics/new", json={"settings": settings}).raise_for_status()
        send()
        assert events("pushed", 1) == [("found", "storm pushed")]
        both = [("found", "storm later"), ("found", "storm polled")]
        assert sorted(events("polled", 2)) == sorted(events("trimmed", 2)) == both

        upload(warnings())
        assert events("filed", 2) == [("found", "storm filed"), ("lost", "storm filed")]
        server.client.post("/api/analytics/new/stop").raise_for_status()
        eventually(lambda: status("analytics", "new")["pid"] is None)
        server.client.post("/api/analytics/new/start?fresh=true").raise_for_status()
        send()
        assert events("pushed", 2) == [("found", "storm pushed")] * 2
        assert not status("analytics", "new")["alarms"]
