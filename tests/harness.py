"""Runs small analytics on the real engine, with times as seconds after START."""

from contextlib import closing
from datetime import UTC, datetime, timedelta

import polars as pl

from wakeline.analytic.defining.definition import Definition
from wakeline.analytic.planning.plan import Plan
from wakeline.analytic.rehearsing.rehearsal import Rehearsal
from wakeline.core.units import SECOND, to_instant

START = datetime(2026, 1, 15, 12, tzinfo=UTC)
FIELDS = {"id": "text", "t": "time", "lon": "float", "lat": "float", "v": "float", "job": "text"}
VANS = {"track": "id", "time": "t", "x": "lon", "y": "lat", "fields": FIELDS}

SQUARE = "POLYGON ((10 50, 10.01 50, 10.01 50.01, 10 50.01, 10 50))"
NEIGHBOUR = "POLYGON ((10.01 50, 10.02 50, 10.02 50.01, 10.01 50.01, 10.01 50))"
OUTSIDE, IN_SQUARE, IN_NEIGHBOUR = 9.99, 10.005, 10.015


def iso(seconds):
    return None if seconds is None else (START + timedelta(seconds=seconds)).isoformat()


def van(t, lon=OUTSIDE, lat=50.005, **fields):
    return {"id": "a", "t": t, "lon": lon, "lat": lat, "v": None, "job": None, **fields}


def as_sent(rows):
    return [{**row, "t": iso(row["t"])} for row in rows]


def zones(*rows, **settings):
    """An inline source of fences, each a mapping with a `name` and a `shape`."""
    return {"type": "inline", "id": "name", "geometry": "shape", "rows": list(rows), **settings}


def plain(frame):
    """Rows as dicts of their fields, with times in seconds."""
    if frame.is_empty():
        return []
    frame = frame.select(pl.exclude("^_wl_.*$"))
    seconds = (pl.col(pl.Datetime) - START).dt.total_microseconds() / SECOND
    return frame.with_columns(seconds).to_dicts()


def column(rows, *names):
    return [row[names[0]] if len(names) == 1 else tuple(row[n] for n in names) for row in rows]


def _plan(**analytic):
    return Plan(Definition({**analytic, "outputs": {"out": {"type": "stdout"}}}))


class Live:
    def __init__(self, steps, sources=None, now=0, feeds=None, **feed):
        self._feeds = {"vans": {"type": "http", **VANS, **feed}, **(feeds or {})}
        plan = _plan(feeds=self._feeds, sources=sources, steps=steps)
        self._rehearsal = Rehearsal(plan, to_instant(START) + now * SECOND)

    def at(self, seconds):
        self._rehearsal.move_to(to_instant(START) + round(seconds * SECOND))
        return self

    def send(self, *rows):
        self._rehearsal.send({"vans": as_sent(rows)})
        return self

    def send_to(self, feed, *rows):
        self._rehearsal.send({feed: list(rows)})
        return self

    def restart(self, down_for=0):
        self._rehearsal.restart(down_for * SECOND)
        return self

    def edit(self, steps, sources=None):
        self._rehearsal.plan = _plan(feeds=self._feeds, sources=sources, steps=steps)
        return self.restart()

    @property
    def store(self):
        return self._rehearsal.store

    @property
    def troubles(self):
        return self._rehearsal._live.troubles

    def saved(self, name):
        return self.store.state(name)

    def take(self, output="out"):
        return plain(self._rehearsal.take(output))


def batch(steps, rows, sources=None, **settings):
    vans = {"type": "inline", "rows": as_sent(rows), **VANS, **settings}
    plan = _plan(sources={"vans": vans, **(sources or {})}, steps=steps)
    with closing(Rehearsal(plan, 0)) as run:
        return plain(run.take("out"))
