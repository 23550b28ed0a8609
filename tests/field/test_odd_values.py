"""Feeds with no `fields`, whose senders do not keep to one type, one spelling or a few keys."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.crash.process import Process
from tests.servers import free_port
from tests.serving import TOKEN, eventually, served, write_items
from tests.workspace.support import VANS, lines, van

FIRSTS = ["N/A", "", "fast", True, [1, 2], {"kn": 3}, "12"]
UPLINKS = lines(Path(__file__).with_name("lorawan_uplinks.jsonl"))
DEPOT = "POLYGON ((10 50, 10.01 50, 10.01 50.01, 10 50.01, 10 50))"
TRACKERS = {
    "feeds": {"trackers": {"type": "http"}},
    "sources": {"zones": {"type": "inline", "rows": [{"name": "Depot", "wkt": DEPOT}]}},
    "steps": {"seen": {"tool": "filter_by_geometry", "from": "trackers", "with": "zones"}},
}


def where(feed, condition):
    return {"tool": "filter_by_expression", "from": feed, "where": condition}


def file(name, origin=None):
    return {"type": "file", "from": origin or name.partition(".")[0], "path": f"../data/{name}"}


FEEDS = [*(f"odd{n}" for n in range(len(FIRSTS))), "vans", "trucks", "parcels", "typo", "tagged"]
WATCH = {
    "feeds": TRACKERS["feeds"],
    "sources": TRACKERS["sources"],
    "steps": {
        **TRACKERS["steps"],
        **{f"fast{n}": where(f"odd{n}", "speed > 20") for n in range(len(FIRSTS))},
        "fleet": {"tool": "merge", "from": ["vans", "trucks"]},
        "heavy": where("fleet", "load > 5"),
        "never": where("typo", "speeed > 20"),
    },
    "outputs": {
        **{f"out{n}": file(f"fast{n}.jsonl") for n in range(len(FIRSTS))},
        **{f"{n}_out": file(f"{n}.jsonl") for n in ("heavy", "never", "seen", "parcels", "tagged")},
        "table": file("parcels.csv"),
        "history": {"type": "layer", "from": "parcels", "name": "parcels"},
    },
}


def workspace(folder, **kinds):
    (folder / "data").mkdir(parents=True)
    write_items(folder, **kinds)
    return folder


def send(server, feed, *rows):
    for row in rows:
        assert server.client.post(f"/ingest/{feed}", json=row).json()["accepted"] == 1


def written(server, name, count):
    path = server.folder / "data" / f"{name}.jsonl"
    eventually(lambda: len(lines(path)) >= count, f"{count} rows in {name}")
    return lines(path)


def alarms(server, trouble):
    items = server.client.get("/api/status").json()["items"]
    found = (alarm for item in items for alarm in item["alarms"])
    return {alarm["item"]: alarm["cause"] for alarm in found if alarm["trouble"] == trouble}


def wait_until_running(server):
    def states():
        return {item["state"] for item in server.client.get("/api/status").json()["items"]}

    eventually(lambda: states() == {"running"}, "all items to run")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Restarted once its feeds have had their first rows."""
    folder = tmp_path_factory.mktemp("odd") / "workspace"
    workspace(folder, feeds=dict.fromkeys(FEEDS, VANS), analytics={"watch": WATCH})
    with served(folder) as first:
        wait_until_running(first)
        for number, value in enumerate(FIRSTS):
            send(first, f"odd{number}", van(0, speed=value))
        send(first, "typo", van(0, speed=30))
        send(first, "parcels", van(0, postcode=10115, serial=7, kg=1001))
        written(first, "parcels", 1)
        eventually(lambda: "never" in alarms(first, "field_missing"), "the alarm")
    with served(folder) as second:
        wait_until_running(second)
        yield second


def test_numbers_alert_whatever_the_first_value_was(server):
    for number in range(len(FIRSTS)):
        send(server, f"odd{number}", van(1, speed=9), van(2, speed=100), van(3, speed=20.5))
    for number in range(len(FIRSTS)):
        assert [row["speed"] for row in written(server, f"fast{number}", 2)] == [100, 20.5]


def test_merged_feeds_may_differ_and_a_value_of_no_use_is_an_alarm_while_it_lasts(server):
    send(server, "vans", van(0, load=9, door=1))
    send(server, "trucks", van(0, name="b", load="full", door="rear"))
    assert "'full'" in eventually(lambda: alarms(server, "field_unfit").get("heavy"), "the alarm")
    send(server, "trucks", van(1, name="b", load=12, door="side"))
    rows = written(server, "heavy", 2)
    assert [(row["load"], row["door"]) for row in rows] == [(9, 1), (12, "side")]
    eventually(lambda: "heavy" not in alarms(server, "field_unfit"), "the alarm to end")


def test_what_was_sent_is_what_is_stored(server):
    serial = 1234567890123456789
    send(server, "parcels", van(1, postcode="01067", serial=serial, kg=2.5))
    send(server, "parcels", van(2, postcode=20095, serial=8, kg=3))
    sent = [("10115", "7", "1001"), ("01067", str(serial), "2.5"), ("20095", "8", "3")]

    def values(rows):
        return [tuple(str(row[name]) for name in ("postcode", "serial", "kg")) for row in rows]

    def table(text):
        return values(csv.DictReader(text.splitlines()))

    def downloaded():
        return table(server.client.get("/api/layers/parcels/download").text)

    assert values(written(server, "parcels", 3)) == sent
    path = server.folder / "data/parcels.csv"
    eventually(lambda: len(table(path.read_text())) == len(downloaded()) == 3, "all three rows")
    assert table(path.read_text()) == downloaded() == sent


def test_a_misspelt_field_is_an_alarm_until_it_comes(server):
    cause = eventually(lambda: alarms(server, "field_missing").get("never"), "the alarm")
    assert "'speeed'" in cause
    assert "Did you mean 'speed'?" in cause
    send(server, "typo", van(1, speeed=30))
    assert written(server, "never", 1)[0]["n"] == 1
    eventually(lambda: "never" not in alarms(server, "field_missing"), "the alarm to end")


def test_thousands_of_keys_widen_no_feed_and_are_kept(server):
    tags = [{f"{letter}{n}": n for n in range(3_000)} for letter in "ab"]
    send(server, "tagged", van(0, tags={"a7": 1}))
    reply = server.client.post("/ingest/tagged", json=[van(1, tags=tags[0]), van(2, tags=tags[1])])
    assert reply.json()["accepted"] == 2
    send(server, "tagged", van(3, **tags[1], fuel=3))
    _, nested, _, flat = written(server, "tagged", 4)
    assert (nested["tags_a7"], json.loads(nested["tags"])) == (7, tags[0])
    assert list(flat) == [*van(0), "tags_a7", "tags", "fuel"]
    (kept,) = server.client.get("/api/feeds/tagged/set-aside").json()["rows"]
    assert "at most 1,000 fields" in kept["reason"]
    assert json.loads(kept["record"])["b2999"] == 2999


def test_a_gateway_is_not_taken_for_the_tracker(server):
    replies = [server.client.post("/ingest/trackers", json=each).json() for each in UPLINKS]
    assert [reply["accepted"] for reply in replies[1:]] == [1, 1, 1]
    (row,) = written(server, "seen", 1)
    assert row["uplink_message_decoded_payload_longitude"] == 10.005
    assert row["received_at"].startswith("2026-01-15T12:01:00")


def wakeline(folder, command, analytic):
    (folder / "analytic.yaml").write_text(json.dumps(analytic))
    arguments = [sys.executable, "-m", "wakeline", command, "analytic.yaml"]
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_a_test_reads_a_message_as_a_post_does(tmp_path):
    batch = {"device_id": "van1", "fixes": [van(0, 10.005) | {"lat": 50.005}]}
    fix = {"end_device_ids_device_id": "van1", "uplink_message_decoded_payload_longitude": 10.005}
    tests = {
        "uplinks": [*({"send": {"trackers": [u]}} for u in UPLINKS), {"expect": {"out": [fix]}}],
        "envelope": [{"send": {"trackers": [batch]}}, {"expect": {"out": [{"lon": 10.005}]}}],
    }
    wakeline(tmp_path, "test", TRACKERS | {"outputs": {"out": {"type": "stdout"}}, "tests": tests})


def test_a_spreadsheets_errors_are_kept_with_the_rejected_rows(tmp_path):
    errors = ["#REF!", "#VALUE!", "#DIV/0!", "#N/A"]
    rows = [*(f"10.{n},50,{n}" for n in range(9)), *(f"{e},50,1" for e in errors), "10,50,#REF!"]
    (tmp_path / "stops.csv").write_text("\n".join(["lon,lat,kg", *rows]))
    analytic = {
        "sources": {"stops": {"type": "file", "path": "stops.csv", "x": "lon", "y": "lat"}},
        "steps": {"loaded": where("stops", "kg > 7")},
        "outputs": {"out": {"type": "file", "path": "out.jsonl"}},
    }
    wakeline(tmp_path, "run", analytic)
    (kept,) = tmp_path.rglob("rejected.jsonl")
    named = [*(f"'{error}' in 'lon'" for error in errors), "'#REF!' in 'kg'"]
    assert [row["reason"].partition(" is not")[0] for row in lines(kept)] == named
    assert [row["kg"] for row in lines(tmp_path / "out.jsonl")] == [8]


def test_one_word_among_a_files_numbers_stops_no_run(tmp_path):
    (tmp_path / "vans.csv").write_text("van,speed\na,fast\nb,9\nc,100\n")
    analytic = {
        "sources": {"vans": {"type": "file", "path": "vans.csv"}},
        "steps": {"fast": where("vans", "speed > 20")},
        "outputs": {"out": {"type": "file", "path": "out.jsonl"}},
    }
    assert "Where 'speed' is not a number" in wakeline(tmp_path, "run", analytic).stderr
    assert [row["van"] for row in lines(tmp_path / "out.jsonl")] == ["c"]


def test_a_run_goes_on_through_odd_values_and_a_kill(tmp_path):
    analytic, out, port = tmp_path / "watch.yaml", tmp_path / "out.jsonl", free_port()
    steps = {"rising": where("vans", "speed > prev(speed)")}
    outputs = {"out": {"type": "file", "path": "out.jsonl"}}
    analytic.write_text(json.dumps({"feeds": {"vans": VANS}, "steps": steps, "outputs": outputs}))
    process = Process(analytic, ["--port", str(port)], {"WAKELINE_TOKEN": TOKEN})

    def is_sent(row):
        try:
            url = f"http://127.0.0.1:{port}/ingest/vans"
            headers = {"Authorization": f"Bearer {TOKEN}"}
            return httpx.post(url, json=row, headers=headers, trust_env=False).raise_for_status()
        except httpx.ConnectError:
            return False

    try:
        for start, speeds, count in [(0, [5, 9], 1), (2, [10, "fast", 9, 100], 3)]:
            process.start()
            for second, speed in enumerate(speeds, start):
                process.run_until(lambda row=van(second, speed=speed): is_sent(row))  # noqa: B008
            process.run_until(lambda count=count: len(lines(out)) >= count)
            process.kill_after(0)
    finally:
        process.close()
    assert [row["speed"] for row in lines(out)] == [9, 10, 100]
