"""On real Dask workers, with real tracks, a live analytic gives what it gives on one machine."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager

import polars as pl
import pytest

import wakeline
from tests.analytic.test_real_data import RUNS
from tests.scale.dask_cluster import DaskCluster
from tests.servers import closed_port
from tests.serving import eventually, served, write_items
from tests.support import shared, unavailable
from wakeline.core.errors import RunError
from wakeline.engine import inflow
from wakeline.engine.cluster import actors, workers
from wakeline.engine.live import LiveLoop
from wakeline.engine.shards import hosts

STEPS = {
    "motion": {"tool": "calculate_motion_statistics", "from": "fleet", "fields": ["speed_mps"]},
    "fast": {"tool": "detect_incidents", "open": "speed_mps > 10", "time_window": "10 min"},
    "visits": {"tool": "geofence", "from": "fleet", "with": "zones", "dwell_after": "20 min"},
    "present": {"tool": "count_occupancy"},
    "later": {"tool": "delay", "from": "fleet", "by": "1 min"},
    "gaps": {"tool": "detect_gaps", "after": "5 min"},
}
RESULTS = ("fast", "visits", "present", "gaps")


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with closing(DaskCluster(tmp_path_factory.mktemp("dask"))) as cluster:
        cluster.start_scheduler()
        yield cluster


def replay(name, folder, speed="max"):
    tracks, keys, fences, _ = RUNS[name][0]
    path = str(shared(f"data/tracks/{tracks}"))
    return {
        "feeds": {"fleet": {"type": "replay", "speed": speed, "path": path, **keys}},
        "sources": {"zones": {"type": "file", "path": str(shared(f"data/fences/{fences}"))}},
        "steps": STEPS,
        "outputs": {
            f"to_{n}": {"type": "file", "from": n, "path": str(folder / f"{n}.csv")}
            for n in RESULTS
        },
    }


def written(folder, names=RESULTS):
    files = {name: folder / f"{name}.csv" for name in names}
    return {n: file.read_text().splitlines() if file.exists() else [] for n, file in files.items()}


def on_one_machine(name, folder):
    wakeline.run(replay(name, folder), state=folder)
    assert all(len(lines) > 10 for lines in written(folder).values())
    return written(folder)


def test_workers_are_added_hang_and_die(dask, tmp_path, monkeypatch, capsys):
    for name in "abc":
        dask.add_worker(name)
    expected = on_one_machine("ships", tmp_path / "one")
    dask.wait_for(*"abc")
    dask.send("c", signal.SIGSTOP)
    for module, name, value in (
        (inflow, "REPLAY_ROWS", 1_000),
        (actors, "_LONGEST_START_S", 1),
        (hosts, "SETTLING_S", 0.2),
        (hosts, "_MOST_SPENT_MOVING", 1_000),
    ):
        monkeypatch.setattr(module, name, value)

    def have(shards, *names):
        def has_them():
            return {host.name[1] for host in shards._cluster.hosts} == {*names} and shards.can_move

        eventually(has_them, f"the workers {names}")

    def add(shards):
        dask.send("c", signal.SIGCONT)
        have(shards, *"abc")

    def hang(_):
        monkeypatch.setattr(actors, "PATIENCE_S", 3)
        dask.send("b", signal.SIGSTOP)

    mishaps = {
        0: lambda shards: have(shards, *"ab"),
        3_000: add,
        5_000: lambda _: dask.send("a"),
        7_000: hang,
    }
    step, counts = LiveLoop.step, []

    def with_mishaps(loop, *arguments):
        if mishaps and loop.counts.read >= min(mishaps):
            mishaps.pop(min(mishaps))(loop._shards)
        if loop.counts.read and (count := len(loop._shards.health)):
            counts.append(count)
        return step(loop, *arguments)

    monkeypatch.setattr(LiveLoop, "step", with_mishaps)
    try:
        wakeline.run(replay("ships", tmp_path / "many"), state=tmp_path, cluster=dask.address)
    finally:
        for name in "bc":
            dask.send(name)
    assert written(tmp_path / "many") == expected
    assert (counts[0], max(counts), counts[-1]) == (2, 3, 1)
    said = capsys.readouterr().err
    assert "'later' holds rows back on disk, so it runs on this machine." in said
    assert "has not answered for 3 s" in said


def test_under_a_server_rows_wait_for_workers_and_outlast_the_coordinator(dask, tmp_path):
    tracks, keys, fences, _ = RUNS["ships"][0]
    rows = pl.read_csv(shared(f"data/tracks/{tracks}"), infer_schema=False)
    parts = iter(rows.select(*keys.values()).sort(keys["time"]).iter_slices(rows.height // 3 + 1))
    folder, compared = tmp_path / "office", RESULTS[:3]

    def analytic(name, **settings):
        files = {
            n: {"type": "file", "from": n, "path": f"../data/{name}/{n}.csv"} for n in compared
        }
        # With timers, a restart would show in the order.
        timeless = {"fast": {"time_window": None}, "visits": {"dwell_after": None}}
        steps = {n: STEPS[n] | timeless.get(n, {}) for n in ("motion", *compared)}
        outputs = {f"to_{n}": each for n, each in files.items()}
        return {"start": "earliest", "steps": steps, "outputs": outputs, **settings}

    write_items(
        folder,
        feeds={"fleet": {"type": "http", **keys}},
        sources={"zones": {"type": "file", "path": str(shared(f"data/fences/{fences}"))}},
        analytics={"here": analytic("here"), "there": analytic("there", cluster=dask.address)},
    )
    (old := tmp_path / "old" / "wakeline-0.0.1.dist-info").mkdir(parents=True)
    (old / "METADATA").write_text("Metadata-Version: 2.1\nName: wakeline\nVersion: 0.0.1\n")
    dask.add_worker("old", variables={"PYTHONPATH": str(old.parent)})

    with served(folder) as server:

        def status(name="there"):
            return server.client.get(f"/api/analytics/{name}").json()["status"]

        def alarms():
            return {each["trouble"]: each["cause"] for each in status()["alarms"]}

        def send():
            eventually(lambda: {status(n)["state"] for n in ("here", "there")} == {"running"})
            headers = {"Content-Type": "application/json"}
            reply = server.client.post(
                "/ingest/fleet", content=next(parts).write_json(), headers=headers
            )
            reply.raise_for_status()

        dask.wait_for("old")
        send()
        assert [*eventually(alarms, "an alarm")] == ["cluster_down"]
        assert "'old' at tcp://" in alarms()["cluster_down"]
        assert "has wakeline 0.0.1, and this machine has" in alarms()["cluster_down"]

        for name in "de":
            dask.add_worker(name)
        eventually(lambda: [each["tracks"] > 0 for each in status()["shards"]] == [True, True])
        eventually(lambda: [*alarms()] == ["worker_refused"], "only the worker's alarm")
        metrics = server.client.get("/metrics").text
        assert metrics.count('wakeline_shard_tracks{analytic="there",shard=') == 2

        send()
        os.kill(pid := status()["pid"], signal.SIGKILL)
        eventually(lambda: status()["pid"] not in (None, pid) and status()["shards"])
        send()

        def results(name):
            return written(folder / "data" / name, compared)

        eventually(lambda: (status("here")["counts"] or {}).get("read") == rows.height)
        eventually(lambda: not any(each["queued"] for each in status("here")["outputs"].values()))
        eventually(lambda: results("there") == results("here"), "the same results")
        assert all(len(lines) > 10 for lines in results("there").values())

        def saving(address):
            settings = analytic("there", cluster=address, summary="Edited.")
            return server.client.put("/api/analytics/there", json={"settings": settings})

        assert saving(dask.address).is_success
        assert "may name only a scheduler that a saved" in saving("tcp://127.0.0.1:1").text
        assert "Traceback" not in server.log


def test_trying_a_scheduler_again_and_again_leaves_nothing_behind(monkeypatch):
    monkeypatch.setattr(workers, "CONNECT_S", 0.01)
    before = threading.active_count()
    with closed_port() as port:
        for _ in range(10):
            with pytest.raises(RunError, match="No Dask scheduler answers"):
                workers.Workers(f"tcp://127.0.0.1:{port}")
    eventually(lambda: threading.active_count() < before + 3, "their threads to end")


@contextmanager
def network(*names):
    """A network namespace for each host, on one switch. Gives what runs a command on one, its
    address, and what plugs it in or cuts it off with no word to anyone."""
    if not shutil.which("ip") or os.geteuid():
        pytest.skip("Network namespaces need root, and iproute2.")
    prefix = f"wakeline-{secrets.token_hex(3)}-"

    def ip(space, *arguments):
        subprocess.run(["ip", "-n", prefix + space, *arguments], check=True)

    def plug(name, *, is_in):
        ip("switch", "link", "set", name, *(("master", "switch") if is_in else ("nomaster",)))

    with ExitStack() as stack:
        for name in ("switch", *names):
            if subprocess.run(["ip", "netns", "add", prefix + name], check=False).returncode:
                unavailable("No network namespace can be made here")
            stack.callback(subprocess.run, ["ip", "netns", "delete", prefix + name], check=True)
        ip("switch", "link", "add", "switch", "up", "type", "bridge")
        addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}
        for name, address in addresses.items():
            peer = "peer", "name", "cable", "netns", prefix + name
            ip("switch", "link", "add", "name", name, "up", "type", "veth", *peer)
            ip(name, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip(name, "link", "set", link, "up")
            plug(name, is_in=True)
        yield (lambda name: ("ip", "netns", "exec", prefix + name)), addresses, plug


@pytest.mark.long
def test_partitions_heal_and_state_moves_between_a_cluster_and_one_machine(tmp_path):
    expected, folder = on_one_machine("aircraft", tmp_path / "one"), tmp_path / "many"
    file, log = tmp_path / "aircraft.yaml", tmp_path / "log.txt"
    with ExitStack() as stack:
        on, addresses, plug = stack.enter_context(network("office", "first", "second"))
        dask = stack.enter_context(closing(DaskCluster(tmp_path, addresses["first"])))
        dask.start_scheduler(within=on("first"))
        for name in ("first", "second"):
            dask.add_worker(name, host=addresses[name], within=on(name))
        dask.wait_for("first", "second")

        def start(*options, speed=60):
            file.write_text(json.dumps(replay("aircraft", folder, speed)))
            command = [*on("office"), sys.executable, "-m", "wakeline", "run", file, *options]
            with log.open("a") as said:
                process = subprocess.Popen(command, stderr=said)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        @contextmanager
        def leading_to(words, *, goes_on=True):
            before = log.read_text().count(words) if log.exists() else 0
            yield
            eventually(lambda: not words or log.read_text().count(words) > before, f"'{words}'")
            rows = len(written(folder)["visits"])
            eventually(lambda: not goes_on or len(written(folder)["visits"]) > rows, "more rows")

        with leading_to("Tracks are on 2 shards"):
            process = start("--cluster", dask.address)
        with leading_to("Tracks are on one shard: 'first'"):
            plug("second", is_in=False)
        with leading_to("Tracks are on 2 shards"):
            plug("second", is_in=True)
        with leading_to("cluster down", goes_on=False):
            plug("office", is_in=False)
        with leading_to("Recovered from cluster down"):
            plug("office", is_in=True)
        for options in ((), ("--cluster", dask.address)):
            process.kill()
            assert process.wait() == -signal.SIGKILL
            with leading_to("2 shards" if options else ""):
                process = start(*options)
        with leading_to("Tracks are on one shard: 'second'"):
            dask.send("first")
        process.terminate()
        assert process.wait() == 0
        assert start("--cluster", dask.address, speed="max").wait() == 0
    assert written(folder) == expected
    assert "Traceback" not in log.read_text()
