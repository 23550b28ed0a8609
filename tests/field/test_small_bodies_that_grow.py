"""A small body that stands for a huge table is refused, and takes little of the server."""

import re
from collections import namedtuple
from pathlib import Path

import pytest

from tests.formats.decoders.bombs import BOMBS
from tests.server.api.conftest import site  # noqa: F401
from tests.server.api.support import DRIVE, VANS, draft, ok
from tests.server.in_process import client_of
from tests.serving import eventually, served, write_items
from tests.support import unavailable

MOST_GROWTH_KB = 500_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bodies") / "workspace"
    write_items(folder, feeds={"vans": VANS})
    with served(folder) as running:
        eventually(lambda: running.client.post("/ingest/vans", json=DRIVE).status_code == 200)
        yield running


@pytest.fixture
def api(server):
    process = Path("/proc", str(server.process.pid))
    if not process.exists():
        unavailable("A process's peak memory is read from /proc.")

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1])

    # Starts the peak anew.
    (process / "clear_refs").write_text("5")
    before = peak()
    yield server.client
    assert peak() - before < MOST_GROWTH_KB


@pytest.mark.parametrize("name", BOMBS)
def test_a_feed_refuses_it_and_says_why(api, name):
    def newest_reason():
        rows = ok(api.get("/api/feeds/vans/set-aside"))["rows"]
        return max(rows, key=lambda row: row["time"])["reason"]

    make, said = BOMBS[name]
    reply = api.post("/ingest/vans", content=make())
    assert (reply.status_code, reply.json()["accepted"]) == (422, 0)
    eventually(lambda: re.search(said, newest_reason()), said)
    assert api.post("/ingest/vans", json=DRIVE).json()["accepted"] == len(DRIVE)


@pytest.mark.parametrize("name", ["empty lines of JSON", "long lists", "a text in a dictionary"])
def test_so_do_samples_and_previews(api, site, name):  # noqa: F811
    make, said = BOMBS[name]
    site.body = make()
    ok(api.put("/api/data/upload?replace=true", content=site.body))
    upload = {"type": "file", "path": "../data/upload"}
    for reply in (
        draft(api, "sample", "sources", upload),
        draft(api, "sample", "sources", {"type": "file", "path": site.url}, fresh=True),
        draft(
            api, "sample", "feeds", {"type": "poll", "url": site.url, "every": "1 h"}, fresh=True
        ),
        draft(api, "preview", "analytics", {"sources": {"a": upload}}),
    ):
        assert said in reply.text


def test_an_upload_that_finds_no_room_is_answered_507(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(0))
    with client_of(tmp_path) as client:
        assert client.put("/api/data/zones.csv", content=b"a,b\n").status_code == 507
    assert not list(tmp_path.rglob("*zones*"))
