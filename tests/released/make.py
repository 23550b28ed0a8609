"""Has the installed Wakeline make a small workspace with some of everything that it stores.

    python -m tests.released.make NEW_FOLDER tests/released/VERSION.tar.xz

Run it once for each release, with libfaketime's clock a year back, so that the workspace is in the
past on any machine. The archive also has `facts.json`, with what the release answered.
"""

import json
import sys
import tarfile
import time
from datetime import UTC, datetime
from pathlib import Path

from tests.outputs.receiver import Receiver
from tests.serving import eventually, served, write_items

YARD = {"type": "Polygon", "coordinates": [[[10, 50], [11, 50], [11, 51], [10, 51], [10, 50]]]}
VANS = "{type: http, token: vans-token, track: id, time: t, x: lon, y: lat, retain: 36500 d}"
ANALYTICS = {
    "watch": """
steps:
  visits: {tool: geofence, from: vans, with: zones}
  speeding: {tool: detect_incidents, from: vans, open: speed > 20, emit: changes}
  once: {tool: deduplicate, from: vans, remember: 36500 d}
  motion: {tool: calculate_motion_statistics, from: once, fields: [distance_m]}
  lagging: {tool: delay, from: vans, by: 1 h}
outputs:
  events: {type: file, from: visits, path: ../data/visits.jsonl}
  incidents: {type: file, from: speeding, path: ../data/incidents.csv}
  history: {type: layer, from: motion, name: history}
  latest: {type: layer, from: vans, name: latest, keep: latest}
  shown: {type: layer, from: lagging, name: shown, keep: latest, public: true}
  hook:
    type: webhook
    from: vans
    url: ${HOOK_URL}
    headers: {Authorization: "Bearer ${WAKELINE_SECRET_HOOK}"}
""",
    "paused": "outputs:\n  copy: {type: file, from: vans, path: ../data/copy.jsonl}\n",
    "report": """
sources:
  stored: {type: layer, name: history, new_rows_only: true}
steps:
  visits: {tool: geofence, with: zones}
outputs:
  log: {type: file, path: ../data/report.jsonl}
""",
}


def make(folder, hook):
    write_items(folder, feeds={"vans": VANS})
    with served(folder, env={"HOOK_URL": hook.url, "WAKELINE_TOKEN": ""}) as server:
        secrets = json.loads((folder / ".wakeline/secrets.json").read_text())
        server.client.headers["Authorization"] = f"Bearer {secrets['token']}"

        def ask(method, path, body=None, **more):
            return server.client.request(method, path, json=body, **more).raise_for_status()

        def get(path):
            return ask("GET", f"/api/{path}").json()

        def send(n, name, lon, speed, **more):
            row = {"id": name, "t": datetime.now(UTC).isoformat(), "lon": lon, "lat": 50.5}
            row |= {"n": n, "speed": speed, "note": "fine", **more}
            server.client.post("/ingest/vans", json=row, headers={"Idempotency-Key": f"row-{n}"})
            return row

        def status(name):
            return get(f"analytics/{name}")["status"]

        ask("PUT", "/api/secrets/HOOK", {"value": "hook-secret"})
        token = ask("POST", "/api/tokens", {"label": "QGIS"}).json()["token"]
        ask("POST", "/api/fences", {"name": "zones"})
        ask("POST", "/api/fences/zones", {"name": "Yard", "geometry": YARD})
        write_items(folder, analytics=ANALYTICS)
        eventually(lambda: [each["state"] for each in get("analytics")].count("running") == 2)

        sent = [send(1, "a", 9.5, 5), send(2, "b", 9.5, 5), send(3, "a", 10.5, 30)]
        sent.append(send(4, "b", 9.6, 5, note="poison"))
        eventually(lambda: status("watch")["outputs"]["hook"]["refused"] == 1)
        eventually(lambda: status("paused")["counts"]["written"] == 4)
        ask("POST", "/api/analytics/paused/stop")
        eventually(lambda: status("paused")["pid"] is None)
        # By then these rows have gone on to a Parquet file, and the next stay in SQLite.
        eventually(lambda: list(folder.glob("layers/history/history/_delta_log/*.json")))
        ask("POST", "/api/analytics/report/start")
        eventually(lambda: get("analytics/report/runs")[0]["state"] == "succeeded")

        hook.answer = lambda request: 503
        sent += [send(5, "b", 9.7, 5), send(6, "a", 10.6, 35)]
        send(7, "b", 9.8, 5, t="soon")
        send(8, "c", 9.8, 5, t="2099-01-01T00:00:00Z")
        eventually(lambda: status("watch")["outputs"]["hook"]["queued"] == 2)
        eventually(lambda: get("analytics/watch/set-aside")["counts"].get("rejected") == 2)
        time.sleep(1)
        paths = (
            *("layers/history/rows", "layers/latest/rows", "analytics/report/runs"),
            *("analytics/watch/set-aside", "feeds/vans/set-aside", "fences/zones", "tokens"),
            *("live/events", "live/incidents", "live/track/visits?feed=vans&track=a"),
        )
        facts = {"main_token": secrets["token"], "read_token": token, "sent": sent}
        facts |= {"delivered": hook.received(), "answers": {path: get(path) for path in paths}}
        # A power cut, so that the files are not left tidy.
        server.process.kill()
    time.sleep(1)
    (folder / "facts.json").write_text(json.dumps(facts, indent=1))


if __name__ == "__main__":
    workspace = Path(sys.argv[1])
    make(workspace, Receiver())
    with tarfile.open(sys.argv[2], "w:xz") as archive:
        archive.add(workspace, "fleet")
