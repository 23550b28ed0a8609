"""Whether `wakeline serve` lasts: memory, open files and disk level off, and no row goes missing.

    python benchmarks/soak.py [--minutes 30] [--analytics 30]

Tracks come and go under a `time_window`, and some of their rows come late. One analytic takes all
rows, and the others a twentieth. A webhook keeps failing and coming back, alerts open and clear,
visitors come to a public map and leave, a client never reads its stream, and a scheduled analytic
reads the new rows of a layer each minute. Rows and alerts expire, so they are collected meanwhile.
"""

import argparse
import json
import re
import socket
import sqlite3
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Event, Lock, Thread
from typing import NamedTuple

import numpy as np
import polars as pl
import psutil
import shapely_peer
import workload
from websockets.sync.client import connect

sys.path.append(str(Path(__file__).parent.parent))
from tests.serving import Served, eventually, served, write_items

# The live map keeps 50,000 tracks, which must have come before the middle of the soak.
TRACKS, ROWS_A_TRACK, REQUESTS_A_SECOND = 2_000, 30, 4
LATE_SHARE, LATE_S = 0.01, 15
# The small analytics follow so many of the places in the fleet, through so many fences.
FEW_TRACKS, FEW_FENCES = 100, 500
ALERTING_FENCES = tuple(f"F{number}" for number in range(20))
VISITORS, VISIT_S = 10, 45
UP_S, DOWN_S = 40, 20
SAMPLE_EVERY_S, PATIENCE_S = 10, 180
# A figure has levelled off if its peak in the last third is at most this much over the middle's.
MOST_GROWTH = 1.1
# While analytics move, their old process and the new both count. That must not raise the bar.
PEAK = 0.95
# What takes hardly any room may well double by chance.
LEAST_GROWTH_MB = 0.5
# The defaults are a day, and no limit for a layer.
SETTINGS = {
    "feeds": "1 min",
    "latest": "2 min",
    "history": "5 min",
    "correct_late": "2 min",
    "time_window": "45 s",
}
# Rows are collected once they are this old: all corrected and copied, and none expired.
SETTLED, COLLECT_EVERY_S = timedelta(minutes=3), 60
# The tables of an analytic's state, by what they hold.
TABLES = {
    "journals_mb": ("journal_blocks", "journal_frames", "history_rows"),
    "tracks_mb": ("state",),
    "queues_mb": ("queued",),
    "map_events_mb": ("activity",),
}

Sample = dict[str, float]


class Soak(NamedTuple):
    minutes: float
    analytics: int
    counts: dict[str, int]
    settings: dict[str, str]
    # By figure of a sample, its peak in each third of the time.
    peaks: dict[str, list[float]]
    # The figures that have not levelled off.
    growing: list[str]
    # Why the server gave analytics other processes, in its own words.
    partings: list[str]


class Webhook(ThreadingHTTPServer):
    """While it is down, it answers 503 or hangs up, by turns."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Delivery)
        self.refused, self.messages, self.flaps = 0, 0, True
        # By event id: how often it came, and what it said.
        self.times, self.events = Counter[str](), dict[str, tuple]()
        Thread(target=self.serve_forever, daemon=True).start()

    def standing(self) -> list[tuple]:
        """The crossings that it was told of, less those that were taken back."""
        net = Counter[tuple]()
        for *crossing, cause, revision in list(self.events.values()):
            if cause == "moved" and revision != "changed":
                net[tuple(crossing)] += -1 if revision == "retracted" else 1
        return sorted(crossing for crossing, count in net.items() for _ in range(abs(count)))


class _Delivery(BaseHTTPRequestHandler):
    server: Webhook

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_down = self.server.flaps and time.monotonic() % (UP_S + DOWN_S) > UP_S
        self.server.refused += is_down
        if not is_down and self.path == "/people":
            self.server.messages += 1
        elif not is_down:
            for row in body:
                said = int(row["n"]), row["fence_id"], row["event"], row["cause"], row["revision"]
                self.server.times[row["event_id"]] += 1
                self.server.events[row["event_id"]] = said
        if not is_down or self.server.refused % 2:
            self.send_response(503 if is_down else 204)
            self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


class Fleet:
    """Each place in it has a new track every ROWS_A_TRACK seconds, and not all at once."""

    def __init__(self) -> None:
        self._rng, self.made, self.late = np.random.default_rng(1), [], 0
        self._held = defaultdict[int, list[pl.DataFrame]](list)
        corners = (workload.WEST, workload.SOUTH), (workload.EAST, workload.NORTH)
        self._places = self._rng.uniform(*corners, (TRACKS, 2))
        self._began_ms = time.time_ns() // 1_000_000

    def next_rows(self) -> pl.DataFrame:
        size = TRACKS // REQUESTS_A_SECOND
        numbers = len(self.made) * size + np.arange(size)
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
        self.made.append(rows)
        is_late = self._rng.random(size) < LATE_SHARE
        self.late += int(is_late.sum())
        self._held[len(self.made) + LATE_S * REQUESTS_A_SECOND].append(rows.filter(is_late))
        return pl.concat([rows.filter(~is_late), *self._held.pop(len(self.made), [])])

    def held_rows(self) -> pl.DataFrame:
        return pl.concat(rows for parts in self._held.values() for rows in parts)


def few(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.filter(pl.col("n") % TRACKS < FEW_TRACKS)


def send(server: Served, rows: pl.DataFrame) -> None:
    for feed, sent in (("vans", rows), ("few", few(rows))):
        if sent.height:
            server.client.post(f"/ingest/{feed}", content=sent.write_ndjson()).raise_for_status()


def write_workspace(folder: Path, webhook: Webhook, analytics: int) -> None:
    (folder / "data").mkdir(parents=True)
    fences = workload.fences(np.random.default_rng(1), 2_000)
    (folder / "data" / "fences.geojson").write_text(json.dumps(fences))
    fences["features"] = fences["features"][:FEW_FENCES]
    (folder / "data" / "some.geojson").write_text(json.dumps(fences))
    vans = {"type": "http", "track": "id", "time": "t", "x": "lon", "y": "lat"}
    vans["retain"] = SETTINGS["feeds"]
    window, corrected = ({name: SETTINGS[name]} for name in ("time_window", "correct_late"))
    layer = {"type": "layer", "retain": SETTINGS["history"]}
    latest = {"type": "layer", "from": "vans", "name": "latest", "keep": "latest", "public": True}
    receiver = f"127.0.0.1:{webhook.server_port}"
    hook = {"type": "webhook", "from": "visits", "url": f"http://{receiver}", "corrections": "all"}
    live = {
        "steps": {
            "motion": {"tool": "calculate_motion_statistics", "from": "vans", **window},
            "visits": {"tool": "geofence", "with": "fences", **window},
            "grave": {
                "tool": "filter_by_expression",
                "where": f"fence_id IN {ALERTING_FENCES}",
            },
        },
        "outputs": {
            "history": {**layer, "from": "vans", "name": "history"},
            "latest": {**latest, "retain": SETTINGS["latest"]},
            "events": {**layer, "from": "visits", "name": "events"},
            "hook": hook,
            "inbox": {"type": "alert", "from": "visits"},
            "people": {"type": "alert", "from": "grave", "to": f"json://{receiver}/people"},
        },
    }
    small = {
        f"small_{number}": {
            "steps": {"visits": {"tool": "geofence", "from": "few", "with": "some", **window}},
            "outputs": {"events": {**layer, "name": f"small_{number}"}},
            **corrected,
        }
        for number in range(analytics - 1)
    }
    scheduled = {
        "schedule": {"every": "1 min"},
        "sources": {"new": {"type": "layer", "name": "history", "new_rows_only": True}},
        "outputs": {"copy": {**layer, "name": "copy", "write": "append"}},
    }
    write_items(
        folder,
        feeds={"vans": vans, "few": vans},
        sources={
            name: {"type": "file", "path": f"../data/{name}.geojson", "id": "name"}
            for name in ("fences", "some")
        },
        analytics={"live": live | corrected, "scheduled": scheduled, **small},
        maps={"vans": {"public": True, "layers": ["latest"], "panels": [{"type": "count"}]}},
    )


class Visitor(Thread):
    """Looks at the public map for a while, and leaves."""

    def __init__(self, server: Served) -> None:
        super().__init__(daemon=True)
        self._address, self.updates = f"ws://127.0.0.1:{server.port}/maps/vans/stream", 0
        self.start()

    def run(self) -> None:
        with connect(self._address, proxy=None, max_size=None) as stream:
            stream.send("")
            leaves = time.monotonic() + VISIT_S
            while time.monotonic() < leaves:
                self.updates += isinstance(stream.recv(), bytes)


class Ledger:
    """All the rows that the layers have held, and all the alerts that there have been."""

    def __init__(self, workspace: Path) -> None:
        self._workspace, self._lock, self._closed = workspace, Lock(), Event()
        self._rows = defaultdict[str, list[pl.DataFrame]](list)
        self._collected_until = datetime.now(UTC) - SETTLED
        # By id: its output, its visit and its status.
        self._alerts = dict[int, tuple[str, str, str]]()
        Thread(target=self._collect, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed.set()

    def rows(self, layer: str) -> pl.DataFrame:
        with self._lock:
            return pl.concat([*self._rows[layer], self._uncollected(layer)], how="diagonal_relaxed")

    def alerts(self) -> pl.DataFrame:
        with self._lock:
            self._note_alerts()
            alerts = list(self._alerts.values())
        return pl.DataFrame(alerts, ["output", "visit", "status"], orient="row")

    def _collect(self) -> None:
        while not self._closed.wait(COLLECT_EVERY_S):
            with self._lock:
                until = datetime.now(UTC) - SETTLED
                for log in self._workspace.glob("layers/*/history/_delta_log"):
                    layer = log.parent.parent.name
                    self._rows[layer].append(self._uncollected(layer).filter(pl.col("t") < until))
                self._collected_until = until
                self._note_alerts()

    def _uncollected(self, layer: str) -> pl.DataFrame:
        rows = pl.scan_delta(str(self._workspace / "layers" / layer / "history"))
        counted = pl.col("^(t|n|fence_id|event|cause|visit_id)$")
        return rows.filter(pl.col("t") >= self._collected_until).select(counted).collect()

    def _note_alerts(self) -> None:
        query = "SELECT a.id, output, episode, status FROM alerts a JOIN rules ON rules.id = rule"
        with read_only(self._workspace / ".wakeline" / "alerts.sqlite") as database:
            self._alerts |= {row[0]: row[1:] for row in database.execute(query)}


def read_only(file: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True))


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


def live_statuses(server: Served) -> list[dict]:
    items = server.client.get("/api/status").json()["items"]
    return [each for each in items if each["kind"] == "analytics" and each["name"] != "scheduled"]


def kind_of(file: Path) -> str:
    """Given its path within the workspace."""
    top, folder, *_ = *file.parts, ""
    if top == "layers":
        return "layer_lists_mb" if ".sqlite" in file.name else "layer_rows_mb"
    if file.name.endswith("-wal"):
        return "write_ahead_mb"
    kinds = {"analytics": "spare_mb", "feeds": "feed_logs_mb", "alerts.sqlite": "alerts_mb"}
    return kinds.get(folder, "other_mb")


def disk(workspace: Path) -> Sample:
    """Every byte under `.wakeline/` and `layers/` is of one kind."""
    sizes = defaultdict[str, float](float)
    for file in (*workspace.glob(".wakeline/**/*"), *workspace.glob("layers/**/*")):
        with suppress(FileNotFoundError):
            sizes[kind_of(file.relative_to(workspace))] += file.stat().st_size / 1e6
    sizes["state_mb"] = sum(size for kind, size in sizes.items() if not kind.startswith("layer"))
    for file in workspace.glob(".wakeline/analytics/*/state.sqlite"):
        with read_only(file) as database:
            present = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
            for kind, tables in TABLES.items():
                for table in present.intersection(tables):
                    ((size,),) = database.execute(f"SELECT total(length(arrow)) / 1e6 FROM {table}")
                    sizes[kind] += size
                    sizes["spare_mb"] -= size
    return sizes


def sample(server: Served) -> Sample:
    statuses = live_statuses(server)
    assert not any(each["restarts"] for each in statuses), statuses
    pids = {each["pid"] for each in statuses if each["pid"]}
    processes = [psutil.Process(pid) for pid in (server.process.pid, *pids)]
    own, *others = (each.memory_info().rss / 1e6 for each in processes)
    return {
        "server_mb": own,
        "analytics_mb": sum(others),
        "processes": len(others),
        "open_files": sum(each.num_fds() for each in processes),
        "threads": sum(each.num_threads() for each in processes),
        **disk(server.folder),
    }


def drive(server: Served, fleet: Fleet, seconds: float) -> tuple[list[Sample], int]:
    """Gives the samples, and how many visitors the map had."""
    samples, clients, visitors, began = [], [], [], time.monotonic()
    for number in range(round(seconds * REQUESTS_A_SECOND)):
        second = number / REQUESTS_A_SECOND
        time.sleep(max(began + second - time.monotonic(), 0))
        send(server, fleet.next_rows())
        if second % 60 == 59:
            clients.append(stalled_client(server))
        if second % 60 == 15:
            visitors += [Visitor(server) for _ in range(VISITORS)]
        if second % SAMPLE_EVERY_S == 0:
            # As a console that is left open does.
            server.client.get("/api/live/tracks").raise_for_status()
            samples.append(sample(server))
            shown = (f"{name}={value:.0f}" for name, value in sorted(samples[-1].items()))
            print(f"{second:.0f} s:", *shown, file=sys.stderr)
    send(server, fleet.held_rows())
    for client in clients:
        client.close()
    assert all(each.updates > 1 for each in visitors), "a visitor's map stood still"
    return samples, len(visitors)


def account(
    server: Served, made: pl.DataFrame, webhook: Webhook, ledger: Ledger, analytics: int
) -> dict[str, int]:
    """Every row was in both layers once, and each analytic's events are the peer's."""
    stored = ledger.rows

    def peers(rows: pl.DataFrame, fences: str) -> list[tuple]:
        found, _ = shapely_peer.follow(rows, server.folder / "data" / f"{fences}.geojson")
        numbers = rows["n"].to_list()
        return sorted((numbers[row], fence, event) for row, fence, event in found)

    def crossings(layer: str) -> list[tuple]:
        moved = stored(layer).filter(cause="moved")
        return sorted(moved.select(pl.col("n").cast(int), "fence_id", "event").rows())

    def settle(layer: str, expected: list[tuple]) -> None:
        eventually(lambda: crossings(layer) == expected, f"the events of {layer}", PATIENCE_S)

    def has_alerts(output: str, is_wanted: pl.Expr) -> bool:
        """Whether each visit has had one, which is open for as long as the visit is."""
        visits = stored("events").filter(is_wanted).group_by(visit="visit_id")
        has_ended = pl.col("event").is_in(["exit", "lost"]).any()
        due = visits.agg(status=has_ended.replace_strict({True: "cleared", False: "open"}))
        alerts = ledger.alerts().filter(output=output).remove(status="withdrawn")
        return alerts["visit", "status"].sort("visit").equals(due.sort("visit"))

    expected, of_few = peers(made, "fences"), peers(few(made), "some")
    is_grave = pl.col("fence_id").is_in(ALERTING_FENCES)
    settle("events", expected)
    for number in range(analytics - 1):
        settle(f"small_{number}", of_few)
    for layer in ("history", "copy"):
        eventually(lambda layer=layer: stored(layer).height >= made.height, layer, PATIENCE_S)
        assert stored(layer)["n"].sort().equals(made["n"]), f"the rows of {layer}"
    eventually(lambda: webhook.standing() == expected, "the webhook's events", PATIENCE_S)
    for output, is_wanted in (("inbox", pl.lit(True)), ("people", is_grave)):
        eventually(partial(has_alerts, output, is_wanted), f"the alerts of {output}", PATIENCE_S)
    alerts = ledger.alerts()
    standing = alerts.remove(status="withdrawn")
    runs = server.client.get("/api/analytics/scheduled/runs").json()
    return {
        "events": len(expected),
        "corrections": sum(bool(revision) for *_, revision in webhook.events.values()),
        "repeats": webhook.times.total() - len(webhook.times),
        "alerts": standing.filter(output="inbox").height,
        "grave_alerts": standing.filter(output="people").height,
        "withdrawn": alerts.height - standing.height,
        "messages": webhook.messages,
        "runs": sum(run["state"] == "succeeded" for run in runs),
    }


def figures(minutes: float = 30, analytics: int = 30) -> Soak:
    with tempfile.TemporaryDirectory() as scratch, Webhook() as webhook:
        folder = Path(scratch, "workspace")
        write_workspace(folder, webhook, analytics)
        with served(folder) as server, closing(Ledger(folder)) as ledger:

            def running() -> int:
                return sum(each["state"] == "running" for each in live_statuses(server))

            eventually(lambda: running() == analytics, "the analytics", PATIENCE_S)
            fleet = Fleet()
            samples, visitors = drive(server, fleet, minutes * 60)
            webhook.flaps, made = False, pl.concat(fleet.made)
            counts = account(server, made, webhook, ledger, analytics)
            partings = sorted({*re.findall(r"\] (.*) It gets a process", server.log)})
        webhook.shutdown()
    counts |= {"rows": made.height, "late": fleet.late, "tracks": made["id"].n_unique()}
    peaks = {
        each.name: [
            float(np.quantile(third, PEAK, method="lower"))
            for third in np.array_split(each.to_numpy(), 3)
        ]
        for each in pl.DataFrame(samples, infer_schema_length=None).fill_null(0)
    }
    growing = [
        name
        for name, (_, middle, last) in peaks.items()
        if last > max(middle * MOST_GROWTH, middle + LEAST_GROWTH_MB * name.endswith("_mb"))
    ]
    counts["visitors"] = visitors
    return Soak(minutes, analytics, counts, SETTINGS, peaks, growing, partings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--analytics", type=int, default=30)
    soak = figures(**vars(parser.parse_args()))
    print(json.dumps(soak._asdict()))
    if soak.growing:
        sys.exit(f"Still growing: {', '.join(soak.growing)}")


if __name__ == "__main__":
    main()
