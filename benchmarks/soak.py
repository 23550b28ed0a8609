"""Whether `wakeline serve` lasts: memory, open files and state level off, and no row goes missing.

    python benchmarks/soak.py [--minutes 30]

Tracks come and go under a `time_window`, a map client never reads its stream, a webhook keeps
failing and coming back, and a scheduled analytic reads the new rows of a layer each minute.
"""

import argparse
import json
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import NamedTuple

import numpy as np
import polars as pl
import psutil
import shapely_peer
import workload

sys.path.append(str(Path(__file__).parent.parent))
from tests.serving import Served, eventually, served, write_items

TRACKS, ROWS_A_TRACK, REQUESTS_A_SECOND = 2_000, 60, 4
UP_S, DOWN_S = 40, 20
SAMPLE_EVERY_S = 10
# A figure has levelled off if its peak in the last third is at most this much over the middle's.
MOST_GROWTH = 1.1


class Sample(NamedTuple):
    second: float
    server_mb: float
    analytic_mb: float
    open_files: int
    state_mb: float


class Soak(NamedTuple):
    minutes: float
    rows: int
    tracks: int
    events: int
    refused_posts: int
    repeated_events: int
    runs: int
    stalled_clients: int
    # By figure of a Sample, its peak in each third of the time.
    peaks: dict[str, list[float]]


class Webhook(ThreadingHTTPServer):
    """While it is down, it answers 503 or hangs up, by turns."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Delivery)
        self.got, self.refused, self.flaps = Counter[tuple[str, str, str]](), 0, True
        Thread(target=self.serve_forever, daemon=True).start()


class _Delivery(BaseHTTPRequestHandler):
    server: Webhook

    def do_POST(self) -> None:
        rows = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_down = self.server.flaps and time.monotonic() % (UP_S + DOWN_S) > UP_S
        self.server.refused += is_down
        if not is_down:
            self.server.got.update((row["event_id"], row["visit_id"], row["event"]) for row in rows)
        if not is_down or self.server.refused % 2:
            self.send_response(503 if is_down else 204)
            self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


class Fleet:
    """Each place in it has a new track every ROWS_A_TRACK seconds, and not all at once."""

    def __init__(self) -> None:
        self._rng, self.sent = np.random.default_rng(1), []
        corners = (workload.WEST, workload.SOUTH), (workload.EAST, workload.NORTH)
        self._places = self._rng.uniform(*corners, (TRACKS, 2))
        self._began_ms = time.time_ns() // 1_000_000

    def next_request(self) -> bytes:
        size = TRACKS // REQUESTS_A_SECOND
        numbers = len(self.sent) * size + np.arange(size)
        second, place = np.divmod(numbers, TRACKS)
        self._places[place] += self._rng.normal(0, 0.0013, (size, 2))
        track = (second + place) // ROWS_A_TRACK * TRACKS + place
        rows = pl.DataFrame(self._places[place].round(6), ["lon", "lat"]).select(
            id="V" + pl.Series(track).cast(pl.String),
            t=pl.Series(self._began_ms + second * 1000).cast(pl.Datetime("ms", "UTC")),
            lon="lon",
            lat="lat",
            n=pl.Series(numbers),
        )
        self.sent.append(rows)
        return rows.write_ndjson().encode()


def write_workspace(folder: Path, webhook: Webhook) -> None:
    (folder / "data").mkdir(parents=True)
    fences = workload.fences(np.random.default_rng(1), 2_000)
    (folder / "data" / "fences.geojson").write_text(json.dumps(fences))
    vans = {"type": "http", "track": "id", "time": "t", "x": "lon", "y": "lat", "retain": "1 min"}
    window = {"time_window": "45 s"}
    latest = {"type": "layer", "from": "vans", "name": "latest", "keep": "latest"}
    live = {
        "steps": {
            "motion": {"tool": "calculate_motion_statistics", "from": "vans", **window},
            "visits": {"tool": "geofence", "with": "fences", **window},
        },
        "outputs": {
            "history": {"type": "layer", "from": "vans", "name": "history"},
            "latest": {**latest, "retain": "2 min"},
            "events": {"type": "layer", "name": "events"},
            "alerts": {"type": "webhook", "url": f"http://127.0.0.1:{webhook.server_port}"},
        },
    }
    scheduled = {
        "schedule": {"every": "1 min"},
        "sources": {"new": {"type": "layer", "name": "history", "new_rows_only": True}},
        "outputs": {"copy": {"type": "layer", "name": "copy", "write": "append"}},
    }
    write_items(
        folder,
        feeds={"vans": vans},
        sources={"fences": {"type": "file", "path": "../data/fences.geojson", "id": "name"}},
        analytics={"live": live, "scheduled": scheduled},
    )


def stalled_client(server: Served) -> socket.socket:
    """Subscribes to a layer's stream, and reads no more than the handshake."""
    client = socket.create_connection(("127.0.0.1", server.port))
    client.sendall(
        f"GET /rest/services/history/StreamServer/subscribe?token={server.token} HTTP/1.1\r\n"
        "Host: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: c2l4dGVlbi1sZXR0ZXJzIQ==\r\n\r\n".encode()
    )
    assert client.recv(12) == b"HTTP/1.1 101"
    return client


def live_status(server: Served) -> dict:
    return next(i for i in server.client.get("/api/status").json()["items"] if i["name"] == "live")


def sample(server: Served, second: float) -> Sample:
    status = live_status(server)
    assert not status["restarts"], status
    processes = [psutil.Process(pid) for pid in (server.process.pid, status["pid"])]
    state = 0
    for file in (server.folder / ".wakeline").rglob("*"):
        with suppress(FileNotFoundError):
            state += file.stat().st_size
    memory = (each.memory_info().rss / 1e6 for each in processes)
    return Sample(second, *memory, sum(each.num_fds() for each in processes), state / 1e6)


def drive(server: Served, fleet: Fleet, seconds: float) -> tuple[list[Sample], int]:
    """Gives the samples, and how many stalled clients there were: a new one each minute."""
    samples, clients, began = [], [], time.monotonic()
    for number in range(round(seconds * REQUESTS_A_SECOND)):
        second = number / REQUESTS_A_SECOND
        time.sleep(max(began + second - time.monotonic(), 0))
        server.client.post("/ingest/vans", content=fleet.next_request()).raise_for_status()
        if second % 60 == 59:
            clients.append(stalled_client(server))
        if second % SAMPLE_EVERY_S == 0:
            # As a console that is left open does.
            server.client.get("/api/live/tracks").raise_for_status()
            samples.append(sample(server, second))
            print(*(f"{value:8.0f}" for value in samples[-1]), file=sys.stderr)
    for client in clients:
        client.close()
    return samples, len(clients)


def account(server: Served, sent: pl.DataFrame, webhook: Webhook) -> int:
    """Every row is in both layers once, and every event is the peer's and has been delivered."""

    def stored(layer: str, rows: int | None = None) -> pl.DataFrame:
        table = str(server.folder / "layers" / layer / "history")
        if rows:
            eventually(lambda: pl.read_delta(table, columns=["n"]).height >= rows, layer, 300)
        return pl.read_delta(table)

    for layer in ("history", "copy"):
        assert stored(layer, sent.height)["n"].sort().equals(sent["n"]), f"rows of {layer}"

    def all_delivered() -> bool:
        events = stored("events")
        have_ended = events["event"].is_in(["exit", "lost"]).sum() * 2 == events.height
        return have_ended and len(webhook.got) >= events.height

    eventually(all_delivered, "every visit to end and be delivered", 300)
    events = stored("events")
    assert sorted(key[1:] for key in webhook.got) == sorted(events["visit_id", "event"].rows())
    moved = events.filter(cause="moved").select(pl.col("n").cast(int), "fence_id", "event")
    expected, _ = shapely_peer.follow(sent.drop("n"), server.folder / "data" / "fences.geojson")
    assert sorted(moved.rows()) == sorted(expected), "the events are not the peer's"
    return events.height


def figures(minutes: float = 30) -> Soak:
    with tempfile.TemporaryDirectory() as scratch, Webhook() as webhook:
        folder = Path(scratch, "workspace")
        write_workspace(folder, webhook)
        with served(folder) as server:
            eventually(lambda: live_status(server)["state"] == "running")
            fleet = Fleet()
            samples, clients = drive(server, fleet, minutes * 60)
            webhook.flaps, sent = False, pl.concat(fleet.sent)
            events = account(server, sent, webhook)
            runs = server.client.get("/api/analytics/scheduled/runs").json()
        webhook.shutdown()
    thirds = np.array_split(np.array(samples), 3)
    peaks = {
        name: [float(third[:, at].max()) for third in thirds]
        for at, name in enumerate(Sample._fields)
        if at
    }
    succeeded = sum(run["state"] == "succeeded" for run in runs)
    repeats = webhook.got.total() - len(webhook.got)
    counts = sent.height, sent["id"].n_unique(), events, webhook.refused, repeats, succeeded
    return Soak(minutes, *counts, clients, peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    soak = figures(parser.parse_args().minutes)
    print(json.dumps(soak._asdict()))
    if growing := [name for name, peak in soak.peaks.items() if peak[2] > peak[1] * MOST_GROWTH]:
        sys.exit(f"Still growing: {', '.join(growing)}")


if __name__ == "__main__":
    main()
