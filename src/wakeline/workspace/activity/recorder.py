"""Writes down the events of each engine step, in that step's own commit."""

import secrets
from collections.abc import Mapping

import polars as pl

from wakeline.analytic.defining.definition import Definition
from wakeline.analytic.defining.wiring import Wiring
from wakeline.core.schema import Schema
from wakeline.engine.saved_steps import latest_steps
from wakeline.store.database import Database
from wakeline.workspace.activity import saved
from wakeline.workspace.activity.logs import INCIDENTS, MOST_EVENTS, MOST_VISIT_EVENTS, Logs
from wakeline.workspace.activity.steps import watched_steps

_MOST_INCIDENT_TABLES = 32


class Recorder:
    """It keeps nothing in memory, so a commit that fails can simply be tried again."""

    def __init__(self, database: Database, definition: Definition) -> None:
        self._logs = Logs(database)
        self._definition, self._wiring = definition, Wiring(definition)
        self._steps = watched_steps(definition, self._wiring)
        self._run = secrets.token_hex(8)

    def record(self, passed: Mapping[str, pl.DataFrame], _: Mapping[str, Schema]) -> None:
        """Inside the step's transaction, with the rows that left each step."""
        logs = self._logs
        if not logs.exist:
            logs.create()
        if logs.note("run") != self._run:
            self._begin()
        events, visits, incidents = [], [], []
        for step in self._steps:
            if (rows := passed.get(step.name)) is None or rows.is_empty():
                continue
            shown, raised = passed.get(step.shown, rows.clear()), step.events(rows)
            events.append(raised if shown is rows else step.events(shown))
            if step.tool.kind == "geofence":
                visits.append(raised)
            elif step.kind == "incident":
                incidents.append(step.incident_changes(rows, shown))

        if any(map(len, events)):
            joined = pl.concat(events)
            in_order = joined.sort("raised", maintain_order=True) if events[1:] else joined
            logs.events.add_and_trim(in_order, MOST_EVENTS)
        if visits:
            logs.visits.add_and_trim(pl.concat(visits), MOST_VISIT_EVENTS)
        if any(map(len, incidents)):
            logs.incidents.append(pl.concat(incidents))
            if logs.incidents.tables > _MOST_INCIDENT_TABLES:
                logs.incidents.replace(logs.open_incidents())

    def _begin(self) -> None:
        """Since the last run, the state may have been dropped, edited or run on unrecorded."""
        logs, still_open = self._logs, [pl.DataFrame(schema=INCIDENTS)]
        logs.follow_steps({step.id: name for name, step in latest_steps(logs.database).items()})
        for step in (each for each in self._steps if each.kind == "incident"):
            truth = saved.open_incidents(logs.database, step.name)
            if step.shown != step.name:
                truth = truth.join(logs.open_incidents(), list(INCIDENTS), "semi")
            still_open.append(truth)
        logs.incidents.replace(pl.concat(still_open))
        logs.set_note("feeds", {step.name: self._feeds_of(step.name) for step in self._steps})
        logs.set_note("geofences", [s.name for s in self._steps if s.tool.kind == "geofence"])
        logs.set_note("histories", self._histories())
        logs.set_note("run", self._run)

    def _feeds_of(self, name: str) -> list[str]:
        """By the names that the workspace knows them by."""
        definition = self._definition
        return [
            feed if ("feeds", feed) in definition.borrowed else f"{definition.name}/{feed}"
            for feed in sorted(self._wiring.origins(name) & definition.feeds.keys())
        ]

    def _histories(self) -> dict[str, list[str]]:
        """By layer that gets every row of some feeds, and keeps them all: those feeds."""
        steps, found = self._definition.steps, {}
        for name, origin in self._wiring.outputs.items():
            settings = dict(self._definition.outputs[name])
            above = self._wiring.upstream([origin]) & steps.keys()
            is_layer = self._definition.outputs[name].kind == "layer"
            if is_layer and settings["keep"] == "all" and all(steps[s].passes_rows for s in above):
                found[settings["name"] or name] = self._feeds_of(origin)
        return found
