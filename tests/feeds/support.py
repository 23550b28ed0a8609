"""A stand-in for the engine: it opens a feed's stream, takes rows and commits the cursor."""

import json
from typing import Any

from pydantic import SecretStr

from tests.support import eventually
from wakeline.core.alarms import Alarms
from wakeline.core.clock import wall_time
from wakeline.core.columns import TRACK
from wakeline.core.receiving import ReceivingFeed
from wakeline.engine.intake import open_stream, supervisor, trouble

KEYS = {"track": "id", "time": "t", "x": "lon", "y": "lat"}


def row(track, **fields):
    return {"id": str(track), "t": "2026-01-15T12:00:00Z", "lon": 9.5, "lat": 53.5, **fields}


def message(track, **fields):
    return json.dumps(row(track, **fields)).encode()


def hurry(monkeypatch):
    """Shorten the pauses between attempts, and the patience of alarms."""
    monkeypatch.setattr(supervisor, "FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(supervisor, "LONGEST_PAUSE_S", 0.05)
    monkeypatch.setattr(supervisor, "REVIEW_EVERY_S", 0.01)
    monkeypatch.setattr(trouble, "PATIENCE_S", 0.1)
    monkeypatch.setattr(trouble, "STEADY_S", 0.1)
    monkeypatch.setattr(trouble, "DISK_RETRY_S", 0.01)


class Consumer:
    def __init__(self, folder, name="vans"):
        self.folder, self.name = folder, name
        self.stream = self.cursor = None
        self.tables = []
        # (trouble, whether it started), in order.
        self.alarms = []

    def open(self, feed, needs=("track",), start=True):
        self.close()
        alarms = Alarms()
        alarms.listeners.append(lambda alarm, started: self.alarms.append((alarm.trouble, started)))
        self.stream = open_stream(
            self.name,
            feed,
            set(needs),
            self.cursor,
            folder=self.folder,
            # Differs from test to test, so that they may share a broker.
            identity=str(self.folder),
            alarms=alarms,
            wake=lambda: None,
        )
        self.cursor = json.loads(json.dumps(self.stream.cursor))
        if start:
            self.stream.start()
        return self.stream

    def close(self):
        if self.stream:
            self.stream.close()
            self.stream = None

    def step(self):
        """Take one batch, and commit it."""
        if table := self.stream.take(wall_time()):
            self.tables.append(table)
            self.cursor = json.loads(json.dumps(self.stream.cursor))
            self.stream.committed()
        return table

    @property
    def tracks(self):
        return [track for each in self.tables if each.rows.height for track in each.rows[TRACK]]

    @property
    def rejects(self):
        return [reject for each in self.tables for reject in each.rejects.to_dicts()]

    def until(self, condition, what="the condition"):
        def stepped():
            self.step()
            return condition()

        return eventually(stepped, what)

    def until_track(self, track):
        """The tracks of all rows so far, once this one is among them."""
        self.until(lambda: str(track) in self.tracks, f"a row of '{track}'")
        return self.tracks

    def until_connected(self):
        eventually(lambda: not self.stream.is_down, "the feed to connect")


class Feed(ReceivingFeed):
    kind = "test"
    password: SecretStr | None = None
    script: Any = None

    def receive(self, inbox):
        if self.script:
            self.script(inbox)
        inbox.connected()
        inbox.stop.wait()


def connect(run, feed):
    run.open(feed)
    run.until_connected()


def until_said(caplog, text):
    eventually(lambda: text in caplog.text, f"'{text}' in the log")
