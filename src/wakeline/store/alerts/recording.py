"""Makes alerts of rows. An *episode* is a visit, an incident, a gap, or any other row by itself.

- The rows that stand are kept as *sightings*, and an alert is worked out from those of its episode.
  So neither their order nor a repeat matters, and a correction only has to swap one.
- An end that has no alert is kept for a while, if a row that opens one may come after it.
- A late row that moves an episode's start gives it another id. Its alert follows, with its answers.
- Rows that are on time are stored, and open and clear their alerts, a batch at a time.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import polars as pl

from wakeline.core.columns import CHANGED, RETRACTED, REVISION
from wakeline.core.units import HOUR, NEVER, SECOND
from wakeline.store.alerts import messages
from wakeline.store.alerts.store import (
    AMONG,
    HAS_NO_ALERT,
    IS_IN_BETWEEN,
    SPARE_TIME,
    AlertStore,
    as_json,
)

# `single` is an episode by itself. An `event` begins one, or is such as `dwell`. A `bare end` may
# open no alert. Of `ongoing` rows, the first and the last are kept, and others until they expire.
Role = Literal["single", "event", "ongoing", "end", "bare end"]
# In place of a revision: the episode was going on before the output came, and later, that a
# correction has ended it, or has done away with it.
FOUND, OVER, GONE = "found", "over", "gone"

# So long after a fresh start, what a step finds going on is what an alert was open for.
_FOUND_AGAIN_WITHIN = HOUR
_UNSEEN = "No new position showed this: a fence changed or ended, or a silent track was forgotten."


class Sighting(NamedTuple):
    episode: str
    role: Role
    result: int | None
    time: int
    track: str | None
    fence_id: str | None
    event: str | None
    # Of the alert, if this is its first row, and the text in which that is searched for.
    title: str | None
    words: str | None
    x: float | None
    y: float | None
    # When the track was there.
    located: int | None
    # The row's fields, a digest of them, and what `prev()` and the like gave for it.
    json: str | None
    digest: int
    answers: str | None


class Opened(NamedTuple):
    id: int
    title: str


class _Course(NamedTuple):
    """Of an episode, and of its alert if it has one."""

    episode: str
    # The number of the sighting that opens it. None if nothing does.
    first: int | None
    ended: int | None
    alert: int | None
    # Whether that alert needs more than its end set.
    is_outdated: int


class _Span(NamedTuple):
    track: str | None
    fence_id: str | None
    began: int
    ended: int | None

    def overlaps(self, other: "_Span") -> bool:
        until, its_end = (NEVER if end is None else end for end in (self.ended, other.ended))
        return self.began <= its_end and other.began <= until


_COLUMNS = ", ".join(Sighting._fields)
_PLACES = ", ".join("?" * len(Sighting._fields))
_OF_EPISODE = "episode = ? AND rule = ?"
_FOUND = f"{_OF_EPISODE} AND +result IS NULL"
_OWN = "FROM sightings WHERE episode = value AND rule = ?1"
# A slow track's next row may be older than the fence that began its incident.
_FIRST = ", ".join(
    f"(SELECT number {_OWN} AND role = '{role}' ORDER BY time, number LIMIT 1)"
    for role in ("event", "single", "ongoing", "end")
)
_COURSES = f"""WITH courses AS MATERIALIZED (SELECT key, value, coalesce({_FIRST}) AS first,
        (SELECT max(time) {_OWN} AND role IN ('end', 'bare end')) AS last FROM json_each(?2))
    SELECT value, first, iif(role = 'end', NULL, last), id, id IS NOT NULL AND (
        first IS NULL OR is_withdrawn OR sightings.json IS NOT alerts.json OR time != began
        OR (ended IS NOT NULL AND (last IS NULL OR role = 'end')))
    FROM courses LEFT JOIN sightings ON number = first
    LEFT JOIN alerts ON alerts.episode = value AND alerts.rule = ?1"""
# The columns of an alert that come of its first row, and those of that sighting.
_SHOWN = "began, title, words, track, fence_id, x, y, located, json, answers"
_SHOWING = _SHOWN.replace("began", "time").replace("json", "sightings.json")
_OPEN = f"""INSERT INTO alerts (id, rule, episode, status, why, can_end, opened, touched,
        unanswered_since, last_told, {_SHOWN})
    SELECT ?1 + key, rule, episode, 'open', ?2, role NOT IN ('single', 'end'), ?3, ?3, ?3, ?3,
        {_SHOWING} FROM json_each(?4) AS firsts CROSS JOIN sightings ON number = value"""
_CLEARED = """INSERT INTO history SELECT NULL, alerts.id, ?1, 'cleared', NULL, (
        SELECT ?2 FROM sightings
        WHERE episode = alerts.episode AND rule = alerts.rule AND role IN ('end', 'bare end')
        AND time = alerts.ended AND sightings.located < time)
    FROM json_each(?3) AS ids CROSS JOIN alerts ON alerts.id = value"""


@dataclass
class Recorder:
    """For one output."""

    store: AlertStore
    rule: int
    # The rule as JSON, for the alerts that open now.
    why: str
    has_recipients: bool
    correct_late: int
    # Whether steps leave rows out, so that after a correction any may turn out to be the first.
    is_filtered: bool

    def last_sequence(self, identity: str) -> int:
        found = self.store.run("SELECT sequence FROM deliveries WHERE identity = ?", identity)
        return int(found[0][0]) if found else -1

    def note_delivery(self, identity: str, sequence: int, now: int) -> None:
        self.store.run("REPLACE INTO deliveries VALUES (?, ?, ?)", identity, sequence, now)

    def follow_state(self, state: str, now: int) -> None:
        """An analytic that was deleted and made again knows nothing of what was open."""
        ((before,),) = self.store.run("SELECT state FROM rules WHERE id = ?", self.rule)
        if before != state:
            self.store.run("UPDATE rules SET state = ? WHERE id = ?", state, self.rule)
            if before:
                self.start_afresh(now)

    def start_afresh(self, now: int) -> None:
        """No end will come for what is open. Nobody knows that it is over, so it stays open."""
        orphans = self.store.run(
            "UPDATE alerts SET orphaned = ? WHERE rule = ? AND can_end AND ended IS NULL"
            " AND NOT is_withdrawn AND orphaned IS NULL RETURNING id",
            *(now, self.rule),
        )
        self.store.add_history([number for (number,) in orphans], now, "orphaned")

    def record(self, rows: pl.DataFrame, now: int) -> list[int]:
        """Inside a transaction. Takes REVISION and the fields of `Sighting`, in that order.

        Returns the ids of the alerts that it opens.
        """
        episodes, corrected = list[str](), list[str]()
        runs = rows.group_by(pl.col(REVISION).is_null().rle_id().alias("run"), maintain_order=True)
        for _, run in runs:
            if run[REVISION][0] is None:
                self._add(run.drop(REVISION).iter_rows(), now)
                self._thin(run.filter(role="ongoing")["episode"].unique())
                episodes += run["episode"].to_list()
            else:
                for revision, *values in run.iter_rows():
                    episodes += (changed := self._apply(revision, Sighting(*values), now))
                    corrected += changed
        self._thin(set(corrected))
        self._follow_moved(corrected)
        self._find_again(episodes, now)

        courses = self._courses(episodes)
        for each in courses:
            if each.is_outdated:
                self._correct(each, now)
        new = [each for each in courses if each.first and not each.alert]
        opened = self._open(new, now)
        ends = {each.alert: each.ended for each in courses if each.first and each.alert}
        ends |= {
            id_: each.ended for id_, each in zip(opened, new, strict=True) if each.ended is not None
        }
        self._end(ends, now)
        self.store.settle([*ends, *(e.alert for e in courses if e.alert and not e.first)], now)
        return opened

    def drop_lone_ends(self, rows: pl.DataFrame) -> None:
        """After `record`, of the same rows. A filter may leave most ends without an alert."""
        episodes = rows.filter(role="bare end")["episode"].to_list()
        self.store.run(
            f"DELETE FROM sightings WHERE episode {AMONG} AND rule = ? AND {HAS_NO_ALERT}",
            *(as_json(episodes), self.rule),
        )

    def titles(self, ids: list[int]) -> list[Opened]:
        found = self.store.run(f"SELECT id, title FROM alerts WHERE id {AMONG}", as_json(ids))
        return [Opened(*each) for each in found]

    # Sightings

    def _apply(self, revision: str, row: Sighting, now: int) -> list[str]:
        """Returns the episodes that it bears on."""
        run, key = self.store.run, (row.episode, self.rule)
        if revision == GONE:
            run(f"DELETE FROM sightings WHERE {_FOUND}", *key)
            return [row.episode]
        if revision == OVER or (revision == FOUND and self._courses([row.episode])[0].first):
            run(f"DELETE FROM sightings WHERE {_FOUND} AND role = 'bare end'", *key)
            self._add([row] if revision == OVER else [], now)
            return [row.episode]
        before = self._take_back(row) if revision in (RETRACTED, CHANGED) else []
        # Other values make no news of a row from before the output came.
        if revision == CHANGED and row.role == "single" and not before:
            return []
        if revision != RETRACTED:
            self._add([row], now)
        if before and row.role in ("end", "bare end"):
            self._keep_found_ended(before[0], row, revision, now)
        return before if revision == RETRACTED else [*before, row.episode]

    def _keep_found_ended(self, episode: str, end: Sighting, revision: str, now: int) -> None:
        """No correction names a row that was FOUND, nor an end from before that."""
        run, key = self.store.run, (episode, self.rule)
        if revision == CHANGED:
            run(f"UPDATE OR REPLACE sightings SET episode = ? WHERE {_FOUND}", end.episode, *key)
        # For so long, it is FOUND again if it does go on.
        elif run(f"SELECT 1 FROM sightings WHERE {_FOUND} AND expires > ?", *key, now + SPARE_TIME):
            self._add([end._replace(role="bare end", result=None)], now)

    def _add(self, rows: Iterable[Sequence[object]], now: int) -> None:
        """Each is a `Sighting`, and takes the place of one that it repeats."""
        expires = now + self.correct_late + SPARE_TIME
        into = f"sightings (rule, expires, {_COLUMNS}) VALUES ({self.rule}, {expires}, {_PLACES})"
        self.store.database.run_many(f"REPLACE INTO {into}", rows)

    def _thin(self, episodes: Iterable[str]) -> None:
        if not self.is_filtered and (among := list(episodes)):
            where = f"episode {AMONG} AND rule = ? AND {IS_IN_BETWEEN}"
            self.store.run(f"DELETE FROM sightings WHERE {where}", as_json(among), self.rule)

    def _take_back(self, row: Sighting) -> list[str]:
        """The episode that had this result. One that was FOUND has none, and goes by its time."""
        run = self.store.run
        gone = run(
            "DELETE FROM sightings WHERE result = ? AND rule = ? RETURNING episode",
            *(row.result, self.rule),
        ) or run(
            "DELETE FROM sightings WHERE result IS NULL AND track = ? AND time = ? AND role = ?"
            " AND fence_id IS ? AND rule = ? RETURNING episode",
            *(row.track, row.time, row.role, row.fence_id, self.rule),
        )
        return [episode for (episode,) in gone]

    def _courses(self, episodes: Iterable[str]) -> list[_Course]:
        """In that order."""
        found = self.store.run(_COURSES, self.rule, as_json([*dict.fromkeys(episodes)]))
        return list(map(_Course._make, found))

    def _first(self, course: _Course) -> Sighting:
        query = f"SELECT {_COLUMNS} FROM sightings WHERE number = ?"
        return Sighting(*self.store.run(query, course.first)[0])

    # Alerts

    def _follow_moved(self, corrected: Sequence[str]) -> None:
        """Gives an alert that has lost its rows to the new episode at the same time and place."""
        courses, run = self._courses(corrected), self.store.run
        lost: dict[tuple[str | None, str | None], dict[int, _Span]] = {}
        for number, *values in run(
            f"SELECT id, {', '.join(_Span._fields)} FROM alerts"
            f" WHERE id {AMONG} AND NOT is_withdrawn",
            as_json([each.alert for each in courses if each.alert and not each.first]),
        ):
            lost.setdefault((values[0], values[1]), {})[number] = _Span(*values)
        for course in (each for each in courses if lost and each.first and not each.alert):
            first = self._first(course)
            span = _Span(first.track, first.fence_id, first.time, course.ended)
            candidates = lost.get((first.track, first.fence_id), {})
            old = next((number for number, each in candidates.items() if each.overlaps(span)), None)
            if old and first.role not in ("single", "end"):
                del candidates[old]
                run("UPDATE alerts SET episode = ? WHERE id = ?", course.episode, old)

    def _find_again(self, episodes: Sequence[str], now: int) -> None:
        """Gives an alert that a fresh start has orphaned to the new episode of its track."""
        run, since = self.store.run, now - _FOUND_AGAIN_WITHIN
        orphans = "SELECT episode FROM alerts WHERE rule = ? AND orphaned > ?"
        if not run(f"{orphans} LIMIT 1", self.rule, since):
            return
        for course in (each for each in self._courses(episodes) if each.first and not each.alert):
            first = self._first(course)
            if first.role in ("single", "end") or first.event == "enter":
                continue
            same = f"{orphans} AND track IS ? AND fence_id IS ? LIMIT 1"
            for (old,) in run(same, self.rule, since, first.track, first.fence_id):
                for table, more in (("sightings", ""), ("alerts", ", orphaned = NULL")):
                    moved = f"{table} SET episode = ?{more} WHERE {_OF_EPISODE}"
                    run(f"UPDATE OR REPLACE {moved}", first.episode, old, self.rule)

    def _open(self, courses: Sequence[_Course], now: int) -> list[int]:
        """Ids follow the clock, so that none is used again after a restore."""
        store = self.store
        ((last,),) = store.run("SELECT ifnull(max(id), 0) FROM alerts")
        start = max(last + 1, now * 1000 // SECOND)
        store.run(_OPEN, start, self.why, now, as_json([each.first for each in courses]))
        ids = list(range(start, start + len(courses)))
        store.add_history(ids, now, "opened")
        if self.has_recipients:
            messages.add(store, ids, "to", "opening", now)
        return ids

    def _end(self, ends: Mapping[int, int | None], now: int) -> None:
        """Given when each alert has ended, if it has."""
        store, over = self.store, [number for number, end in ends.items() if end is not None]
        cleared = store.run(
            f"SELECT id FROM alerts WHERE id {AMONG} AND ended IS NULL", as_json(over)
        )
        store.database.run_many(
            "UPDATE alerts SET ended = ?2, orphaned = NULL"
            " WHERE id = ?1 AND (ended IS NOT ?2 OR orphaned IS NOT NULL)",
            ends.items(),
        )
        store.run(_CLEARED, now, _UNSEEN, as_json([number for (number,) in cleared]))

    def _correct(self, course: _Course, now: int) -> None:
        assert course.alert
        store, alert, ids = self.store, course.alert, [course.alert]
        query = "SELECT title, json, began, ended, is_withdrawn FROM alerts WHERE id = ?"
        ((title, json, began, ended, is_withdrawn),) = store.run(query, alert)
        if not course.first:
            if not is_withdrawn:
                store.run("UPDATE alerts SET is_withdrawn = 1 WHERE id = ?", alert)
                store.add_history(ids, now, "withdrawn")
                messages.take_back(store, alert, now)
            return
        first = self._first(course)
        if (first.json, first.time) != (json, began):
            shown = f"({_SHOWN}) = (SELECT {_SHOWING} FROM sightings WHERE number = ?)"
            store.run(f"UPDATE alerts SET {shown} WHERE id = ?", course.first, alert)
            store.add_history(ids, now, "corrected", note=title if first.title != title else "")
            if first.title != title and not is_withdrawn:
                messages.correct(store, alert, now)
        if is_withdrawn or (ended is not None and course.ended is None):
            anew = "is_withdrawn = 0, unanswered_since = ?1, last_told = ?1"
            store.run(f"UPDATE alerts SET {anew} WHERE id = ?2", now, alert)
            store.add_history(ids, now, "reopened")
            if is_withdrawn and self.has_recipients:
                messages.reinstate(store, alert, now)
