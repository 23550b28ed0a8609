"""A workspace in the test's own process. Its analytics run in theirs."""

import json
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from tests.serving import eventually, write_items
from wakeline.workspace.workspace import Workspace

START = datetime(2026, 1, 15, 12, tzinfo=UTC)
VANS = {"type": "http", "track": "id", "time": "t", "x": "lon", "y": "lat"}
DEPOT = {
    "type": "inline",
    "id": "name",
    "geometry": "shape",
    "rows": [{"name": "depot", "shape": "POLYGON((10 50, 11 50, 11 51, 10 51, 10 50))"}],
}
OUTSIDE, INSIDE = 9.5, 10.5


def van(second, lon=OUTSIDE, name="a", **more):
    when = (START + timedelta(seconds=second)).isoformat()
    return {"id": name, "t": when, "lon": lon, "lat": 50.5, "n": second, **more}


def copying(name, feed="vans", **more):
    """An analytic that writes a feed's rows to a file."""
    output = {"type": "file", "from": feed, "path": f"../data/{name}.jsonl"}
    return {"outputs": {"out": output}, **more}


def visiting(name, **step):
    visits = {"tool": "geofence", "from": "vans", "with": "zones", **step}
    return {"steps": {"visits": visits}, **copying(name, "visits")}


def lines(path):
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text[: text.rfind("\n") + 1].splitlines()]


class Running:
    def __init__(self, workspace):
        self.workspace, self.root = workspace, workspace.root

    def save(self, **kinds):
        write_items(self.root, **kinds)
        self.workspace.reload()

    def send(self, *rows, feed="vans"):
        _, inbox = self.workspace.receiver(feed)
        return inbox.put([json.dumps(rows).encode()], wait=False)

    def status(self, name, kind="analytics"):
        return self.workspace.status(kind, name)

    def until(self, name, state="running", **wanted):
        def status():
            found = self.status(name)
            fits = all(test(getattr(found, key)) for key, test in wanted.items())
            return found if fits and found.state == state else None

        try:
            return eventually(status, f"'{name}' to be {state}")
        except AssertionError:
            print(self.status(name))
            raise

    def written(self, name, count, field="n"):
        path = self.root / "data" / f"{name}.jsonl"
        eventually(lambda: len(lines(path)) >= count, f"{count} rows from '{name}'")
        return [row[field] for row in lines(path)]


@contextmanager
def running(root, clock=lambda: time.time_ns() // 1000, **kinds):
    (root / "data").mkdir(parents=True, exist_ok=True)
    write_items(root, **kinds)
    with Workspace(root, clock) as workspace:
        yield Running(workspace)
