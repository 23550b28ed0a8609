"""A mistake in a file stops nothing that worked, also after a restart, and loses no rows."""

import shutil
import subprocess
import sys

import httpx

from tests.outputs.receiver import receiver  # noqa: F401
from tests.serving import eventually, served, write_items
from tests.workspace.support import DEPOT, INSIDE, OUTSIDE, VANS, copying, lines, van, visiting


def status(server, name, kind="analytics"):
    return server.client.get(f"/api/{kind}/{name}").json()["status"]


def until(server, name, state="running"):
    eventually(lambda: status(server, name)["state"] == state, f"'{name}' to be {state}")


def sent(server, feed, token, *rows):
    headers = {"Authorization": f"Bearer {token}"}
    url = f"{server.url}/ingest/{feed}"
    return httpx.post(url, json=rows or [van(0)], headers=headers, trust_env=False).status_code


def wakeline(*arguments):
    command = [sys.executable, "-m", "wakeline", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_last_good_versions_run_after_a_restart(tmp_path):
    folder, data = tmp_path / "fleet", tmp_path / "fleet" / "data"
    vans, boats = {**VANS, "token": "vans-token"}, {**VANS, "token": "boats-token"}
    own = {**copying("own", "boats"), "feeds": {"boats": boats}}
    write_items(
        folder,
        feeds={"vans": vans, "cut": {**VANS, "token": "cut-token"}},
        sources={"zones": DEPOT},
        analytics={"watch": visiting("watch"), "own": own},
    )
    with served(folder) as server:
        assert sent(server, "vans", "vans-token", van(1, OUTSIDE), van(2, INSIDE)) == 200
        assert sent(server, "cut", "cut-token") == 200
        until(server, "own")
        until(server, "watch")
        eventually(lambda: lines(data / "watch.jsonl"), "the visit")
    kept = list((folder / ".wakeline" / "last_good").rglob("*.json"))
    assert kept
    assert {file.stat().st_mode & 0o777 for file in kept} == {0o600}

    write_items(
        folder,
        feeds={"vans": {**vans, "trak": "id"}, "new": {**VANS, "tokn": "new-token"}},
        sources={"zones": "type: ["},
        analytics={
            "watch": visiting("watch", exit_margn="5 m"),
            # This mistake shows only in the analytic's process.
            "own": {**own, "sources": {"gone": {"type": "file", "path": "../data/gone.csv"}}},
            "never": {**copying("never", "bikes"), "feds": {"bikes": {**VANS, "token": "b"}}},
        },
    )
    (folder / ".wakeline" / "feeds" / "cut.sqlite").write_bytes(b"not a log" * 1000)
    with served(folder) as server:
        assert sent(server, "vans", "vans-token", van(3, OUTSIDE)) == 200
        assert sent(server, "boats", "boats-token", van(4)) == 200
        eventually(lambda: len(lines(data / "watch.jsonl")) == 2, "the visit's end")
        enter, leave = lines(data / "watch.jsonl")
        assert (leave["event"], leave["visit_id"]) == ("exit", enter["visit_id"])
        assert eventually(lambda: lines(data / "own.jsonl"), "the boat")[0]["n"] == 4
        shown = {"feeds/vans": "trak", "sources/zones": "YAML"}
        for item, word in (
            shown | {"analytics/watch": "exit_margn", "analytics/own": "gone"}
        ).items():
            found = status(server, *item.split("/")[::-1])
            assert found["is_outdated"], item
            assert word in str(found["problem"])

        # Senders to a broken feed should try again. A token that is known to be wrong stays so.
        assert sent(server, "cut", "cut-token") == 503
        assert sent(server, "new", "new-token") == 503
        assert sent(server, "bikes", "b") == sent(server, "bikes", server.token) == 503
        assert sent(server, "cut", "wrong") == sent(server, "vans", "wrong") == 401
        assert sent(server, "trams", server.token) == 404
        write_items(folder, analytics={"never": "feeds: {trams: ["})
        eventually(lambda: sent(server, "trams", "any") == 503, "a 503")

        # Stopping and starting is a restart too, and deleting leaves no credential behind.
        server.client.post("/api/analytics/watch/stop").raise_for_status()
        server.client.post("/api/analytics/watch/start").raise_for_status()
        assert sent(server, "vans", "vans-token", van(5, INSIDE)) == 200
        eventually(lambda: len(lines(data / "watch.jsonl")) == 3, "the next visit")
        server.client.delete("/api/analytics/own").raise_for_status()
        assert not any("boats-token" in file.read_text() for file in kept if file.exists())


def test_senders_are_held_back_while_no_reader_is_up(tmp_path):
    waiting = {**copying("a"), "sources": {"gone": {"type": "file", "path": "../data/gone.csv"}}}
    feeds = {"vans": {**VANS, "max_backlog": "1 MB"}}
    write_items(tmp_path / "fleet", feeds=feeds, analytics={"a": waiting})
    with served(tmp_path / "fleet") as server:
        until(server, "a", "invalid")
        rows = [van(n, note=f"{n:0500}") for n in range(1_000)]
        assert 429 in [sent(server, "vans", server.token, *rows) for _ in range(6)]
        server.client.post("/api/analytics/a/stop").raise_for_status()
        eventually(lambda: sent(server, "vans", server.token) == 200, "room")


def test_two_analytics_may_not_write_one_file(tmp_path):
    folder, data = tmp_path / "fleet", tmp_path / "fleet" / "data"

    def writing(path, origin="days", **more):
        return {"outputs": {"out": {"type": "file", "from": origin, "path": path, **more}}}

    days = {"type": "inline", "rows": [van(1)], "time": "t"}
    analytics = {
        "original": copying("log"),
        "daily": writing("../data/day_{run_time:%Y-%m-%d}.csv"),
        "rolled": writing("../data/hours.csv", roll="1 h"),
    }
    write_items(folder, feeds={"vans": VANS}, sources={"days": days}, analytics=analytics)
    with served(folder) as server:
        until(server, "original")
        assert sent(server, "vans", server.token, van(1)) == 200
        eventually(lambda: lines(data / "log.jsonl"), "the first row")
        (data / "soft.jsonl").symlink_to("log.jsonl")
        (data / "hard.jsonl").hardlink_to(data / "log.jsonl")
        for other, settings in [
            ("original", copying("log")),
            ("original", copying("soft")),
            ("original", copying("hard")),
            ("daily", writing("../data/day_2030-02-03.csv")),
            ("daily", writing("../data/day_{previous_run_time:%F}.csv")),
            ("rolled", writing("../data/hours.csv", roll="1 d")),
            ("rolled", writing("../data/hours_{run_time}.csv")),
        ]:
            reply = server.client.put("/api/analytics/copy", json={"settings": settings})
            assert reply.status_code == 422, settings
            assert f"'{other}' also writes" in reply.text
        apart = {"settings": writing("../data/hours_north.csv", roll="1 h")}
        server.client.put("/api/analytics/north", json=apart).raise_for_status()

        # It sorts first, and its file is the older.
        shutil.copy(folder / "analytics" / "original.yaml", folder / "analytics" / "copy.yaml")
        write_items(folder, analytics={"original": {**copying("log"), "summary": "Edited"}})
        until(server, "copy", "invalid")
    refused = wakeline("check", folder / "analytics" / "copy.yaml")
    assert refused.returncode == 2
    assert "'original' also writes" in refused.stderr
    assert wakeline("check", folder / "analytics" / "original.yaml").returncode == 0

    with served(folder) as server:
        until(server, "original")
        assert status(server, "copy")["problem"]["key"] == ["outputs", "out", "path"]
        assert sent(server, "vans", server.token, van(2)) == 200
        eventually(lambda: len(lines(data / "log.jsonl")) == 2, "the second row")
        write_items(folder, analytics={"original": copying("elsewhere")})
        until(server, "copy")


def test_an_analytic_that_runs_but_can_give_no_alert_raises_an_alarm(tmp_path):
    def alarms(name):
        return {each["trouble"]: each["cause"] for each in status(server, name)["alarms"]}

    folder = tmp_path / "fleet"
    step = {"tool": "python", "from": "vans", "function": "own:check"}
    analytics = {
        "watch": visiting("watch"),
        "own": {"steps": {"check": step}, **copying("own", "check")},
    }
    write_items(folder, feeds={"vans": VANS}, sources={"zones": DEPOT}, analytics=analytics)
    code = "def check(rows):\n    assert not (rows['n'] > 1).any(), 'too high'\n    return rows\n"
    (folder / "analytics" / "own.py").write_text(code)
    with served(folder) as server:
        server.client.post("/ingest/vans", json=[van(1, INSIDE)])
        eventually(lambda: lines(folder / "data/own.jsonl") and lines(folder / "data/watch.jsonl"))
        server.client.post("/ingest/vans", json=[van(n) for n in range(2, 12)])
        assert "too high" in eventually(lambda: alarms("own").get("step_failing"))
        server.client.post("/ingest/vans", json=[van(0)])
        eventually(lambda: not alarms("own"), "the alarm's end")

        write_items(folder, feeds={"vans": {**VANS, "track": "vehicle"}})
        eventually(lambda: "old settings" in alarms("watch").get("analytic_down", ""), "the alarm")
        server.client.post("/api/analytics/watch/start?fresh=true")
        eventually(lambda: not alarms("watch"), "the alarm's end")


def test_rows_that_a_rename_leaves_behind_raise_an_alarm(tmp_path, receiver):  # noqa: F811
    def stranded():
        found = server.client.get("/api/status").json()["alarms"]
        found += [a for each in server.client.get("/api/analytics").json() for a in each["alarms"]]
        return {each["item"] for each in found if each["trouble"] == "rows_stranded"}

    def sending(name):
        return {"outputs": {name: {"type": "webhook", "from": "vans", "url": receiver.url}}}

    folder = tmp_path / "fleet"
    write_items(folder, feeds={"vans": VANS}, analytics={"watch": sending("hook")})
    receiver.answer = lambda request: 503
    with served(folder) as server:
        server.client.post("/ingest/vans", json=[van(1)])
        eventually(lambda: receiver.requests, "a first attempt")
        write_items(folder, analytics={"watch": sending("renamed")})
        eventually(lambda: stranded() == {"hook"}, "the output's alarm")
        (folder / "analytics/watch.yaml").rename(folder / "analytics/other.yaml")
        eventually(lambda: stranded() == {"analytics/watch"}, "the analytic's alarm")
        receiver.answer = lambda request: 204
        write_items(folder, analytics={"watch": sending("hook")})
        eventually(lambda: receiver.numbers() == [1] and not stranded(), "the row")
