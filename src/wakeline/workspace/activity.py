"""What live analytics have noticed lately, kept for the map whatever their outputs are.

A `Recorder` writes bounded logs in the analytic's own database, inside each commit. So the
logs never disagree with the state. The server reads them as an `Activity`, from another process.

The logs only grow at their end. A correction is one more row, and readers let the last row of each
result count. Rows of earlier releases have no result, and are never corrected.

Each tool says what its rows mean, and where its saved state has what is open (`Tool.raises`).
"""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

import polars as pl

from wakeline.analytic.config.definition import Definition
from wakeline.analytic.config.wiring import Wiring
from wakeline.core.columns import ADDED, CHANGED, NOW, RESULT, RETRACTED, REVISION, TRACK, X, Y
from wakeline.core.frames import frame_of, only, with_series
from wakeline.core.schema import Schema, conform
from wakeline.core.units import SECOND
from wakeline.engine.keyed.state import saved_records
from wakeline.engine.saved_steps import latest_steps
from wakeline.expr.tree import ANSWERS
from wakeline.formats.encoders.fields import as_summary
from wakeline.plugin.events import Events, IncidentColumns, OpenRecords
from wakeline.plugin.inputs import Recording
from wakeline.store.database import Database, Notes, from_blobs, schema_message, to_blobs
from wakeline.store.state import identity_of, saved_tables, shared_database

_MOST_EVENTS = 2_000
# Of one commit, so that a backlog does not push all that is current out of the log.
_MOST_LATE_EVENTS = 500
_MOST_VISIT_EVENTS = 100_000
_MOST_SHOWN_ROWS = 20_000
_MOST_FEED_ROWS = 50_000

# Reading a table costs about as much as reading a few thousand rows, so small ones are joined.
_SMALL_ROWS = 2_000
_MOST_SMALL_TABLES = 32
# Of a log: its last large table. Then its first and last tables, and how many follow that one.
_SETTLED = """SELECT ifnull(
    (SELECT last FROM activity WHERE name = ?1 AND height >= ?2 ORDER BY last DESC LIMIT 1), 0)"""
_EXTENT = f"""SELECT ifnull(min(last), 0), ifnull(max(last), 0), total(last > ({_SETTLED}))
    FROM activity WHERE name = ?1"""

_TEXT, _INSTANT, _FLOAT = pl.String(), pl.Int64(), pl.Float64()
_EVENT = {"step": _TEXT, "track": _TEXT, "event": _TEXT, "cause": _TEXT, "time": _INSTANT}
_VISIT = {"fence_id": _TEXT, "fence": _TEXT, "start": _INSTANT, "duration_s": _FLOAT}
_CORRECTABLE = {"result": pl.UInt64(), "revision": _TEXT}
_VISIT_EVENTS = _EVENT | _VISIT | _CORRECTABLE
# The rule as it then was, and as a JSON object the fields that it tested.
_WHY = {"rule": _TEXT, "values": _TEXT}
EVENTS = _VISIT_EVENTS | _WHY | {"kind": _TEXT, "raised": _INSTANT, "x": _FLOAT, "y": _FLOAT}
# A later row replaces an earlier one of its step and track. With no start, none is open.
_INCIDENT = {"step": _TEXT, "track": _TEXT, "start": _INSTANT}
_INCIDENTS = _INCIDENT | {"is_late": pl.Boolean()} | _WHY
_SAME_RESULT = ["step", "result"]
_IS_RETRACTED = pl.col("revision").eq_missing(RETRACTED)

_MOST_INCIDENT_TABLES = 32

# Where the visits are in a state that was saved before its notes said so.
_UNNOTED_VISITS = OpenRecords("visits", None, "phase", when_open=(3, 4))
_FROM_HIDDEN = {
    "track": TRACK,
    "raised": NOW,
    "x": X,
    "y": Y,
    "result": RESULT,
    "revision": REVISION,
}
_STAY = {"step": pl.String(), "fence_id": pl.String(), "start": pl.Int64()}


class ArrowLog:
    """Rows in Arrow tables, numbered from 1. A table is known by the number of its last row."""

    def __init__(self, database: Database, name: str, kinds: dict[str, pl.DataType] | None) -> None:
        """With no `kinds`, rows may have any columns, and are read back to where those changed."""
        self._run, self._name, self._kinds = database.run, name, kinds

    @property
    def last(self) -> int:
        query = "SELECT ifnull(max(last), 0) FROM activity WHERE name = ?"
        return int(self._run(query, self._name)[0][0])

    @property
    def tables(self) -> int:
        return int(self._run("SELECT count(*) FROM activity WHERE name = ?", self._name)[0][0])

    def read(self, after: int = 0) -> pl.DataFrame:
        """The rows that follow a number, as far as they are kept."""
        query = "SELECT last, arrow FROM activity WHERE name = ? AND last > ? ORDER BY last"
        if not (found := self._run(query, self._name, after)):
            return pl.DataFrame(schema=self._kinds)
        runs = groupby((blob for _, blob in found), schema_message)
        tables = [from_blobs(list(run)) for _, run in runs]
        if self._kinds:
            tables = [conform(each, self._kinds) for each in tables]
        else:
            tables = [*takewhile(lambda t: t.schema == tables[-1].schema, tables[::-1])][::-1]
        return pl.concat(tables).tail(found[-1][0] - after)

    def append(self, rows: pl.DataFrame) -> None:
        self._write(only(rows, self._kinds) if self._kinds else rows, self.last)

    def replace(self, rows: pl.DataFrame) -> None:
        self._run("DELETE FROM activity WHERE name = ?", self._name)
        self.append(rows)

    def rename_steps(self, renames: dict[str, str]) -> None:
        """The rows keep their numbers."""
        rows, last = self.read().with_columns(pl.col("step").replace(renames)), self.last
        self._run("DELETE FROM activity WHERE name = ?", self._name)
        self._write(rows, last - rows.height)

    def add_and_trim(self, rows: pl.DataFrame, most: int) -> None:
        """Keep about the last `most` rows, in few tables."""
        name, rows = self._name, rows.tail(most) if rows.height > most else rows
        ((first, last, small),) = self._run(_EXTENT, name, _SMALL_ROWS)
        last = self._write(only(rows, self._kinds) if self._kinds else rows, last)
        if first <= last - most:
            self._run("DELETE FROM activity WHERE name = ? AND last <= ?", name, last - most)
        if small >= _MOST_SMALL_TABLES and rows.height < _SMALL_ROWS:
            ((settled,),) = self._run(_SETTLED, name, _SMALL_ROWS)
            joined = self.read(settled).rechunk()
            self._run("DELETE FROM activity WHERE name = ? AND last > ?", name, settled)
            self._write(joined, last - joined.height, is_compressed=joined.height >= _SMALL_ROWS)

    def _write(self, rows: pl.DataFrame, last: int, *, is_compressed: bool = False) -> int:
        """After the row with this number. Returns that of the last."""
        insert = "INSERT INTO activity VALUES (?, ?, ?, ?)"
        for part, blob in to_blobs(rows, is_compressed=is_compressed) if rows.height else ():
            last += part.height
            self._run(insert, self._name, last, part.height, blob)
        return last


class ActivityLogs(Notes):
    def __init__(self, database: Database) -> None:
        super().__init__(database, "activity_notes")
        self.events = ArrowLog(database, "events", EVENTS)
        self.visits = ArrowLog(database, "visits", _VISIT_EVENTS)
        self.incidents = ArrowLog(database, "incidents", _INCIDENTS)
        # The rows of incidents that have passed the filter below their step.
        self.shown = ArrowLog(database, "shown", _INCIDENT | _CORRECTABLE)

    def feed(self, name: str) -> ArrowLog:
        """The rows of a feed that the analytic plays for itself, and the server has no log of."""
        return ArrowLog(self.database, f"feed/{name}", None)

    @property
    def exist(self) -> bool:
        """Whether a run has been recorded."""
        return self.note("run") is not None

    def note(self, name: str) -> Any:
        return super().note(name)

    def follow_steps(self, names: dict[str, str]) -> None:
        """Given each step's name by its id. The rows of a renamed step take its new name."""
        before = self.note("steps") or {}
        if renames := {old: names[id] for id, old in before.items() if names.get(id, old) != old}:
            for each in (self.events, self.visits, self.incidents, self.shown):
                each.rename_steps(renames)
        self.set_note("steps", names)

    def open_incidents(self) -> pl.DataFrame:
        rows = self.incidents.read().with_columns(
            pl.col("is_late").any().over(*_INCIDENT),
            pl.col(*_WHY).first(ignore_nulls=True).over(*_INCIDENT),
        )
        latest = rows.unique(["step", "track"], keep="last", maintain_order=True)
        return latest.drop_nulls("start")


class Recorder:
    """It keeps nothing in memory, so a commit that fails can simply be tried again."""

    def __init__(self, database: Database, definition: Definition) -> None:
        self._logs = ActivityLogs(database)
        self._definition, self._wiring = definition, Wiring(definition)
        self._steps = _watched_steps(definition, self._wiring)
        self._run = secrets.token_hex(8)
        self._played = [
            name
            for name, feed in definition.feeds.items()
            if ("feeds", name) not in definition.borrowed
            and (isinstance(feed, Recording) or feed.has_end)
        ]

    def record(self, passed: Mapping[str, pl.DataFrame], _: Mapping[str, Schema]) -> None:
        """Inside the step's transaction, with the rows that left each step."""
        logs = self._logs
        if logs.note("run") != self._run:
            self._begin()
        for name in self._played:
            if (rows := passed.get(name)) is not None and rows.height and X in rows:
                logs.feed(name).add_and_trim(_thinned(rows), _MOST_FEED_ROWS)
        events, visits, incidents = [], [], list[pl.DataFrame]()
        for step in self._steps:
            if (rows := passed.get(step.name)) is None:
                continue
            shown = passed.get(step.shown, rows.clear())
            if rows.is_empty() and shown.is_empty():
                continue
            raised = step.events(rows)
            events.append(raised if shown is rows else step.events(shown))
            if step.has_visits:
                visits.append(raised)
            elif incident := step.raises.incident:
                incidents += self._incident_changes(step, incident, rows, shown)

        if any(map(len, events)):
            joined = pl.concat(events)
            in_order = joined.sort("raised", maintain_order=True) if events[1:] else joined
            if in_order["revision"].null_count() < in_order.height:
                in_order = _news(in_order, _standing(logs.events.read()))
            logs.events.add_and_trim(in_order, _MOST_EVENTS)
        if visits:
            logs.visits.add_and_trim(pl.concat(visits), _MOST_VISIT_EVENTS)
        if any(map(len, incidents)):
            logs.incidents.append(pl.concat(incidents))
            if logs.incidents.tables > _MOST_INCIDENT_TABLES:
                logs.incidents.replace(logs.open_incidents())

    def _incident_changes(
        self,
        step: "_WatchedStep",
        incident: IncidentColumns,
        rows: pl.DataFrame,
        shown: pl.DataFrame,
    ) -> Iterator[pl.DataFrame]:
        """A correction may be of any of a track's incidents, so its state says which is open."""
        logs, is_filtered = self._logs, step.shown != step.name
        if is_filtered and shown.height and RESULT in shown:
            logs.shown.add_and_trim(step.incident_rows(incident, shown), _MOST_SHOWN_ROWS)
        live = rows.filter(pl.col(REVISION).is_null()) if REVISION in rows else rows
        yield (changes := step.incident_changes(incident, live, shown))

        corrected = [
            r[TRACK].filter(r[REVISION].is_not_null()) for r in (rows, shown) if REVISION in r
        ]
        if not any(map(len, corrected)) or not (records := step.raises.open_records):
            return
        tracks, names = pl.concat(corrected).unique().to_frame("track"), list(_INCIDENT)
        truth = _saved_incidents(logs.database, step.name, records, tracks)
        before = pl.concat([logs.open_incidents(), changes])
        if is_filtered:
            logged = logs.shown.read()
            forgotten = before.select(names).join(logged, names, "anti")
            known = pl.concat([_standing(logged).select(names), forgotten])
            truth = truth.join(known, names, "semi")
        yield conform(tracks.with_columns(step=pl.lit(step.name)), _INCIDENTS)
        standing = rows.filter(pl.col(REVISION).ne_missing(RETRACTED)) if REVISION in rows else rows
        starts = step.incident_changes(incident, standing, shown).unique(names, keep="first")
        yield _marked(truth, before, is_late=True).update(starts.drop("is_late"), on=names)

    def _begin(self) -> None:
        """Since the last run, the state may have been dropped, edited or run on unrecorded."""
        logs, still_open = self._logs, [pl.DataFrame(schema=_INCIDENTS)]
        logs.follow_steps({step.id: name for name, step in latest_steps(logs.database).items()})
        for step in self._steps:
            if step.raises.incident and (records := step.raises.open_records):
                truth = _saved_incidents(logs.database, step.name, records)
                if step.shown != step.name:
                    truth = truth.join(logs.open_incidents(), list(_INCIDENT), "semi")
                still_open.append(_marked(truth, logs.open_incidents(), is_late=False))
        logs.incidents.replace(pl.concat(still_open))
        logs.set_note("feeds", {step.name: self._feeds_of(step.name) for step in self._steps})
        visiting = {s.name: s.raises.open_records for s in self._steps if s.has_visits}
        logs.set_note("geofences", list(visiting))
        logs.set_note("open visits", {name: asdict(r) for name, r in visiting.items() if r})
        logs.set_note("fence sets", {name: self._fences_of(name) for name in visiting})
        logs.set_note("histories", self._histories())
        for name in set(logs.note("played") or ()).difference(self._played):
            logs.feed(name).replace(pl.DataFrame())
        logs.set_note("played", self._played)
        logs.set_note("run", self._run)

    def _feeds_of(self, name: str) -> list[str]:
        feeds = self._wiring.origins(name) & self._definition.feeds.keys()
        return list(map(self._definition.in_workspace, sorted(feeds)))

    def _fences_of(self, name: str) -> str | None:
        references = self._definition.steps[name].references
        return self._definition.in_workspace(references[0].name) if references else None

    def _histories(self) -> dict[str, list[str]]:
        """By layer that gets every row of some feeds, and keeps them all: those feeds."""
        found = {}
        for name, origin in self._wiring.outputs.items():
            layer = self._definition.outputs[name].layer
            above = self._wiring.tools_above(origin).values()
            if layer and layer.keeps_all_rows and all(tool.traits.passes_rows for tool in above):
                found[layer.name] = self._feeds_of(origin)
        return found


@dataclass(frozen=True)
class _WatchedStep:
    name: str
    raises: Events
    # The step whose rows count as events: this one, or the last filter that all of them go through.
    shown: str

    @property
    def has_visits(self) -> bool:
        return self.raises.kind == "fence" and self.raises.open_records is not None

    def events(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Put together from whole columns, since alerts wait for this and queries take longer."""
        if not self.raises.is_event:
            return self._described(rows)
        events = self._described(rows.filter(is_event := self.raises.is_event(rows)))
        if REVISION not in rows:
            return events
        # A row that has changed may have been an event before.
        others = rows.filter(~is_event & (rows[REVISION] == CHANGED))
        gone = others.select(result=RESULT).with_columns(
            step=pl.lit(self.name), revision=pl.lit(RETRACTED)
        )
        return pl.concat([conform(gone, EVENTS), events])

    def _described(self, rows: pl.DataFrame) -> pl.DataFrame:
        told: dict[str, pl.Series | str] = {"step": self.name, "kind": self.raises.kind}
        told |= {name: rows[hidden] for name, hidden in _FROM_HIDDEN.items() if hidden in rows}
        told |= self.raises.describe(rows)
        told |= self._why(rows)
        return frame_of(_column(name, told.get(name), rows.height) for name in EVENTS)

    def _why(self, rows: pl.DataFrame) -> dict[str, pl.Series | str]:
        if not (self.raises.rule and rows.height):
            return {}
        values = None
        if tested := [name for name in self.raises.tested if name in rows]:
            values = as_summary(only(rows, tested))
        if self.raises.incident and ANSWERS in rows and (answers := rows[ANSWERS]).count():
            # Two JSON objects make one.
            both = answers if values is None else values.str.head(-1) + "," + answers.str.slice(1)
            values = both if values is None else both.fill_null(values)
        return {"rule": self.raises.rule} | ({} if values is None else {"values": values})

    def incident_rows(self, incident: IncidentColumns, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.select(
            step=pl.lit(self.name),
            track=TRACK,
            start=incident.start,
            result=RESULT,
            revision=REVISION if REVISION in rows else pl.lit(None, _TEXT),
        )

    def incident_changes(
        self, incident: IncidentColumns, rows: pl.DataFrame, shown: pl.DataFrame
    ) -> pl.DataFrame:
        """An incident is open from its first row that is shown, until the step itself ends it."""
        opens = incident.has_started
        if self.shown != self.name:
            opens = incident.id.is_in(shown.select(incident.id).to_series().implode())
        rows = rows.filter(opens | incident.has_ended)
        changes = rows.select(
            step=pl.lit(self.name),
            track=TRACK,
            start=pl.when(~incident.has_ended).then(incident.start),
            is_late=False,
        )
        why = self._why(rows)
        return with_series(changes, *(_column(n, why.get(n), changes.height) for n in _WHY))


def _thinned(rows: pl.DataFrame) -> pl.DataFrame:
    """A replay at full speed is not slowed for a map that could not follow it."""
    if REVISION in rows:
        rows = rows.filter(rows[REVISION].is_null())
    if rows.height <= _SMALL_ROWS:
        return rows
    return rows.filter(rows[TRACK].is_last_distinct()) if TRACK in rows else rows.tail(_SMALL_ROWS)


def _marked(incidents: pl.DataFrame, before: pl.DataFrame, *, is_late: bool) -> pl.DataFrame:
    """Those that were open before keep their mark, and their cause."""
    names = list(_INCIDENT)
    marked = incidents.join(before.unique(names), names, "left", maintain_order="left")
    return marked.with_columns(pl.col("is_late").fill_null(is_late))


def _last_words(rows: pl.DataFrame) -> pl.DataFrame:
    """The last row of each result."""
    if not rows["revision"].count():
        return rows
    return rows.filter(pl.col("result").is_null() | pl.struct(_SAME_RESULT).is_last_distinct())


def _standing(rows: pl.DataFrame) -> pl.DataFrame:
    return _last_words(rows).filter(~_IS_RETRACTED)


def _told() -> pl.Expr:
    """What a user is told of an event. A change of any other field does not make it late."""
    return pl.struct(*_EVENT, *_VISIT)


def _news(events: pl.DataFrame, listed: pl.DataFrame) -> pl.DataFrame:
    """Without the corrections that make no difference to what is listed."""
    before = listed.select(*_SAME_RESULT, was=_told(), first_raised="raised")
    revision, is_listed = pl.col("revision"), pl.col("first_raised").is_not_null()
    oldest = listed.filter(revision.is_null())["time"].min()
    is_recent = (pl.col("time") >= pl.lit(oldest, _INSTANT)).fill_null(True)
    is_new = revision.is_not_null() & ~is_listed & ~_IS_RETRACTED
    is_new &= revision.ne_missing(CHANGED) | is_recent
    return (
        events.join(before, _SAME_RESULT, "left", maintain_order="left")
        .filter(
            revision.is_null()
            | (is_listed & (_IS_RETRACTED | _told().ne_missing(pl.col("was"))))
            | (is_new & (is_new.cum_sum(reverse=True) <= _MOST_LATE_EVENTS))
        )
        # One that has changed keeps its place.
        .with_columns(raised=pl.coalesce("first_raised", "raised"))
    )


def newest_events(events: pl.DataFrame, most: int) -> pl.DataFrame:
    """Oldest first. Late ones take at most half of the room from those that were on time."""
    is_late = pl.col("is_late")
    room = max(most - (~events["is_late"]).sum(), most // 2)
    events = events.sort("raised", maintain_order=True)
    return events.filter(~is_late | (is_late.cum_sum(reverse=True) <= room)).tail(most)


def _column(name: str, value: pl.Series | str | None, height: int) -> pl.Series:
    if not isinstance(value, pl.Series):
        return _constant(name, value).new_from_index(0, height)
    return (value if value.dtype == EVENTS[name] else value.cast(EVENTS[name])).alias(name)


@lru_cache
def _constant(name: str, value: str | None) -> pl.Series:
    return pl.Series(name, [value], EVENTS[name])


def _watched_steps(definition: Definition, wiring: Wiring) -> list[_WatchedStep]:
    def shown(name: str) -> str:
        takers = [step for step, inputs in wiring.inputs_of.items() if name in inputs]
        if len(takers) != 1 or name in wiring.outputs.values():
            return name
        below = definition.steps[takers[0]]
        selects = below.traits.only_filters and not below.traits.throttles
        return shown(takers[0]) if selects and not below.raises else name

    def redacted(raises: Events) -> Events:
        return replace(raises, rule=raises.rule and definition.redact(raises.rule))

    steps = ((name, tool.raises) for name, tool in definition.steps.items())
    return [_WatchedStep(name, redacted(raises), shown(name)) for name, raises in steps if raises]


class Activity:
    """Reads what a `Recorder` wrote, without holding it up."""

    def __init__(self, logs: ActivityLogs) -> None:
        self._logs = logs
        # Event numbers count only within one identity.
        self.identity: str = identity_of(logs.database)
        # Differs each time that the analytic starts.
        self.run: str = logs.note("run")
        # By step that raises events, the feeds that its tracks come from.
        self.feeds: dict[str, list[str]] = logs.note("feeds")

    @property
    def played(self) -> dict[str, ArrowLog]:
        """By feed that it plays for itself, the latest rows."""
        return {name: self._logs.feed(name) for name in self._logs.note("played") or ()}

    def events(self, after: int, most: int, words: Sequence[str] = ()) -> tuple[pl.DataFrame, int]:
        """The newest that follow a number, with `id` and `is_late`, and the last number.

        Each has all of the `words`, which are in lower case, in its track, fence or step.
        """
        rows, last = self._since(after)
        text = pl.concat_str("track", "fence", "step", separator=" ", ignore_nulls=True)
        has_words = (text.str.to_lowercase().str.contains(each, literal=True) for each in words)
        rows = rows.filter(~_IS_RETRACTED, *has_words)
        rows = rows.with_columns(is_late=pl.col("revision").is_not_null())
        return newest_events(rows, most), last

    def retracted(self, after: int) -> list[str]:
        """The ids of the events that were retracted since a number."""
        return self._since(after)[0].filter(_IS_RETRACTED)["id"].to_list()

    def _since(self, after: int) -> tuple[pl.DataFrame, int]:
        """An event keeps its id when it is corrected, and when its step is renamed."""
        last = self._logs.events.last
        # A number beyond the last is from before a restore.
        rows = self._logs.events.read(after if after <= last else 0)
        ids = {name: id for id, name in (self._logs.note("steps") or {}).items()}
        result = pl.format("{}.{}", pl.col("step").replace(ids), "result")
        number = (pl.int_range(last - rows.height, last) + 1).cast(_TEXT)
        return _last_words(rows.with_columns(id=pl.coalesce(result, number))), last

    def open_incidents(self) -> pl.DataFrame:
        return self._logs.open_incidents()

    def histories(self, feed: str) -> list[str]:
        """The layers in which the analytic keeps every row of a feed."""
        return [layer for layer, feeds in self._logs.note("histories").items() if feed in feeds]

    def visits(self, feed: str, track: str, deadline: float) -> pl.DataFrame:
        """A track's visits. One that is not open has no `end` if its step does not emit that."""
        steps = [step for step in self._logs.note("geofences") if feed in self.feeds[step]]
        events = self._logs.visits.read().filter(pl.col("step").is_in(steps), track=track)
        ends = pl.col("event").is_in(["exit", "lost"])
        end = pl.col("start") + (pl.col("duration_s") * SECOND).round().cast(pl.Int64)
        revision = pl.col("revision")
        differs = _told().ne_missing(_told().first()) | revision.first().eq_missing(ADDED)
        is_late = revision.is_not_null() & differs.over(_SAME_RESULT)
        # An end that was retracted leaves no event behind, but its visit has changed.
        events = events.with_columns(is_late=(is_late | _IS_RETRACTED).any().over(*_STAY))
        visits = (
            _standing(events)
            .group_by(*_STAY)
            .agg(pl.last("fence", "is_late"), end=end.filter(ends).last())
        )

        database, noted = self._logs.database, self._logs.note("open visits") or {}
        records = {
            step: OpenRecords(**noted[step]) if step in noted else _UNNOTED_VISITS for step in steps
        }
        now = {
            step: _saved_visits(database, step, records[step], track, deadline) for step in steps
        }
        stays = [(step, *stay) for step, found in now.items() for stay in found or ()]
        inside = pl.DataFrame(stays, _STAY, orient="row").with_columns(is_open=True)
        unknown = pl.col("step").is_in([step for step, found in now.items() if found is None])
        sets = self._logs.note("fence sets") or {}
        return visits.join(inside, list(_STAY), "full", coalesce=True).with_columns(
            fence=pl.coalesce("fence", "fence_id"),
            fence_set=pl.col("step").replace_strict(sets, default=None, return_dtype=_TEXT),
            is_late=pl.col("is_late").fill_null(False),
            is_open=pl.coalesce("is_open", unknown & pl.col("end").is_null()),
        )


@contextmanager
def activity_of(folder: Path) -> Iterator[Activity | None]:
    """As of one commit, in an analytic's state folder. None if it has never run live."""
    with shared_database(folder) as database, database.reading():
        logs = ActivityLogs(database)
        yield Activity(logs) if logs.exist else None


def _open_in(saved: pl.DataFrame, records: OpenRecords) -> pl.DataFrame:
    """Of tracks as the keyed runner saves them: the open records, with `track` and `start`."""
    found = saved_records(saved, records.array)
    found = found.filter(pl.col(records.field).is_in(records.when_open))
    return found.with_columns(start=records.start)


def _saved_incidents(
    database: Database, step: str, records: OpenRecords, tracks: pl.DataFrame | None = None
) -> pl.DataFrame:
    """Of all tracks, or of these."""
    found, seen = [pl.DataFrame(schema=_INCIDENT)], pl.DataFrame(schema={"track": pl.String()})
    for table in saved_tables(database, f"{step}/{records.label}"):
        if tracks is not None:
            table = table.join(tracks, "track", "semi", maintain_order="left")
        # Tables come newest first, and only a track's newest row counts.
        newest = table.unique("track", keep="last", maintain_order=True).join(seen, "track", "anti")
        seen = pl.concat([seen, newest.select("track")])
        opened = _open_in(newest, records)
        found.append(opened.select(step=pl.repeat(step, pl.len()), track="track", start="start"))
        if tracks is not None and seen.height == tracks.height:
            break
    return pl.concat(reversed(found))


def _saved_visits(
    database: Database, step: str, records: OpenRecords, track: str, deadline: float
) -> list[tuple[str, int]] | None:
    """The fence and start of each that is open. None if the track was not found in time."""
    for table in saved_tables(database, f"{step}/{records.label}"):
        if (own := table.filter(pl.col("track") == track)).height:
            return _open_in(own.tail(1), records).select("fence", "start").rows()
        if time.monotonic() > deadline:
            return None
    return []
