"""What a replay meets besides its own rows: the steps, their fences and tables, and the outages.

An *era* is the life of one built graph. A start, an edited source or a new field begins one.
`Past` records each era and what changed within it, and a `Cursor` goes through that again.

Invariants:

- A replay meets every change at the mark and the time of the clock at which the live flow did. Its
  tracks go from one era to the next as they did live, by a restore and a retest.
- Rows that a step looks at are recorded as the step took them. So a correction is judged against
  what was known at the time, and corrects nothing that other tracks made of this one.
- A segment whose past cannot be run again as it was begins anew. See `lineage.py`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from wakeline.core.columns import NOW, STAMPS
from wakeline.core.kernel import Ints, frozen, ints
from wakeline.core.run_context import RunContext
from wakeline.core.schema import fitted
from wakeline.core.units import NEVER
from wakeline.engine.corrections.history import Changes, Edition, Editions, Entry, History
from wakeline.engine.corrections.journal import Journal
from wakeline.engine.corrections.lineage import Lineage, lineages_of
from wakeline.engine.corrections.versions import (
    Version,
    Versions,
    renamed_point,
    renamed_runner,
    renames_since,
)
from wakeline.engine.flow import Arrivals, Flow
from wakeline.engine.graph import step_of
from wakeline.engine.outages import Downtime, Outages
from wakeline.engine.outcome import Outcome
from wakeline.engine.saved_steps import latest_steps
from wakeline.engine.segments import Segment, segments_of, sent_log
from wakeline.plugin.operators import TrackOperator
from wakeline.plugin.tool import Context
from wakeline.store.state import StateStore

# The series of the history. The last three have more after their names.
_ERAS, _VERSIONS, _OUTAGES, _FLOOR = "eras", "versions", "outages", "floor"
_TABLE, _CHANGES, _LOGGED = "table ", "changes ", "logged "

# How often it is trimmed in each `correct_late`.
_TURNS = 16
# For what is older than twice `correct_late`, which only tracks that have been silent can need.
MOST_OLD_BYTES = 256 * 2**20
_FLOWS_CACHED = 4
# In one stretch. A step that tests its tracks again takes some 10 ms for each instant.
_MOST_CHANGES, _MOST_RETESTS = 25_000, 10


class Stretch(NamedTuple):
    """A span of the clock in which the steps were the same."""

    flow: Flow
    # With no rows.
    arrivals: Arrivals
    # By each of the segment's entries and exits, the point that it was in this flow.
    points: Mapping[str, str]
    # Rows from this mark on belong to a later stretch.
    before_mark: int
    # Whether it reaches as far as was asked.
    is_final: bool


class Past:
    def __init__(self, store: StateStore, journal: Journal) -> None:
        self._store, self._journal = store, journal
        self.history, self._versions = History(store.database), Versions(store.database)
        self._editions: dict[str, Editions] = {}
        self._changes: dict[str, Changes] = {}
        self._flows: dict[tuple[int, str], Flow] = {}
        self._described: dict[int, Version] = {}
        self._lineages: dict[str, Lineage] = {}
        self._next_trimming = -NEVER
        # Whether only tables have changed between the last two builds.
        self.has_same_steps = False
        floor = self.history.base(_FLOOR)
        # No replay can begin before this mark.
        self.floor: int = floor.facts if floor else 0

    def begin(self, flow: Flow, now: int, outages: Outages) -> set[str]:
        """After each build, and its mark. Returns the segments whose past cannot be replayed."""
        self._live, self._outages, self._now, history = flow, outages, now, self.history
        self._last_outages: Entry | None = None
        self.has_same_steps = False
        if not flow.segments:
            history.keep_only(set())
            self._editions, self._changes, self._lineages = {}, {}, {}
            return set()
        self._today = flow.graph, latest_steps(self._store.database)
        version, tables = self._versions.of(*self._today)
        last, at = history.base(_VERSIONS), (self._journal.mark, now)
        before = self.version(last.number) if last else {}
        begun = self._trace_segments(version)
        version["segments"] = [asdict(each) for each in self._lineages.values()]
        version["changes"] = self._series_of(flow)
        is_edited = any(version[part] != before.get(part) for part in ("ids", "steps"))

        self._changes, self.has_same_steps = {}, version == before
        for name, series in version["changes"].items():
            if series not in self._changes:
                broadcast = flow.broadcast_runners[name].broadcast
                current, by_track = broadcast.state.current, broadcast.by_track
                self._changes[series] = Changes(history, series, current, by_track=by_track)
                if is_edited or series not in before["changes"].values():
                    self._changes[series].add_base(current, at)
        self._recorded = {series: name for name, series in version["changes"].items()}
        if not (last and self.has_same_steps):
            last = history.add(_VERSIONS, at, version)
        era = {
            "version": last.number,
            "tables": {
                name: self.editions(name).add(each.rows.drop(STAMPS, strict=False), at, each.hashes)
                for name, each in tables.items()
            },
            "run": asdict(next(iter(flow.graph.built.values()))[1].run_context),
            "outages": outages.saved_at(now),
        }
        self._era: Entry | None = history.add(_ERAS, at, era)
        return begun

    def note(self, arrivals: Arrivals, outcome: Outcome) -> None:
        """After each live batch."""
        history, before, self._now = self.history, self._now, max(self._now, arrivals.now)
        at = self._journal.mark, self._now
        if era := self._era:
            # Tracks meet edited fences in an era's first batch, so a replay must end one there too.
            first = {"lasted": self._now - era.now, "had_rows": bool(arrivals.rows)}
            history.amend(era, era.now, era.facts | first)
            self._era = None
        for series, name in self._recorded.items():
            if name in outcome.changes:
                (changes := self._changes[series]).add(outcome.changes[name], at)
                if changes.needs_base:
                    changes.add_base(self._live.broadcast_runners[name].broadcast.state.current, at)
        if self._outages.has_spans:
            self._note_outages(at)
            self._note_logged(arrivals.downtime, outcome, before, at)
        if self._now >= self._next_trimming:
            self._next_trimming = self._now + max(self._live.graph.correct_late // _TURNS, 1)
            self._trim()

    @property
    def logs(self) -> Set[str]:
        """In the journal, what was sent from points that are no exits any more."""
        earlier = (each for lineage in self._lineages.values() for each in lineage.earlier.values())
        return {sent_log(point) for points in earlier for point, _ in points}

    def earlier_exits(self, segment: Segment, point: str) -> list[tuple[str, int]]:
        """The points that an exit's outputs read before it was there, each until a mark."""
        return [(each, mark) for each, mark in self._lineages[segment.name].earlier.get(point, ())]

    def since(self, segment: Segment, mark: int, clock: int) -> "Cursor":
        """From the moment at which a mark was taken."""
        kept: dict[tuple[str, str], dict[str, Any]] = {}
        for step, (_, context) in self._live.graph.built.items():
            kept |= {(step, name): dict(each) for name, each in _kept_in(context)}
        return Cursor(self, self._lineages[segment.name], mark, clock, kept)

    def save(self) -> None:
        self._versions.save()
        self.history.save()

    def committed(self) -> None:
        self._versions.committed()
        self.history.committed()

    # --- For cursors.

    def version(self, number: int) -> Version:
        if number not in self._described:
            self._described[number] = next(self.history.entries(_VERSIONS, number - 1)).facts
        return self._described[number]

    def editions(self, table: str) -> Editions:
        if table not in self._editions:
            self._editions[table] = Editions(self.history, _TABLE + table)
        return self._editions[table]

    def lineage_in(self, era: Entry, id_: str) -> Lineage | None:
        """Under today's names."""
        version = self.version(era.facts["version"])
        found = (Lineage(**each) for each in version["segments"] if each["id"] == id_)
        return next((each.renamed(self.renames(version)) for each in found), None)

    def renames(self, version: Version) -> dict[str, str]:
        return renames_since(version, self._today[1])

    def flow_of(
        self,
        era: Entry,
        lineage: Lineage,
        tables: dict[str, Edition],
        kept: dict[tuple[str, str], dict[str, Any]],
    ) -> Flow:
        """`tables` has the editions that were read last, and gets this era's."""
        if flow := self._flows.get((era.number, lineage.id)):
            return flow
        facts = era.facts
        version = self.version(facts["version"])

        def table(name: str) -> pl.DataFrame:
            tables[name] = self.editions(name).read(facts["tables"][name], tables.get(name))
            return tables[name].rows

        graph = self._versions.graph(version, table, RunContext(**facts["run"]), self._today, kept)
        steps = {*lineage.steps}
        segment = next(e for e in segments_of(graph) if {node.point for node in e.nodes} == steps)
        flow = Flow(graph, is_live=version["is_live"], segment=segment)
        # A track's ids come from the name of the step in which it was first seen.
        for old in version["states"]:
            if runner := flow.own_runners.get(renamed_runner(old, self.renames(version))):
                runner.name_tracks_after(old)
        # Broadcast state cannot go back, and so serves one replay.
        if not flow.broadcast_runners:
            self._flows = dict(
                [*self._flows.items(), ((era.number, lineage.id), flow)][-_FLOWS_CACHED:]
            )
        return flow

    # --- Recording.

    def _trace_segments(self, version: Version) -> set[str]:
        flow, steps = self._live, self._today[1]
        version["is_live"], version["states"] = flow.is_live, [*flow.keyed_runners]
        numbers = [each.number for each in self.history.entries(_VERSIONS)]
        earlier = [
            (each, renames_since(each, steps), self._versions.can_build(each, self._today))
            for each in map(self.version, numbers)
        ]
        marks = self._journal.marks["number"]
        lineages, moved = lineages_of(flow, version, earlier, (marks[0], marks[-1]))
        self._journal.rename(moved)
        self._lineages = {each.name: each for each in lineages}
        known = {each["id"] for then, _, _ in earlier for each in then["segments"]}
        return {each.name for each in lineages if each.id not in known}

    def _series_of(self, flow: Flow) -> dict[str, str]:
        """By broadcast runner. Those of one step that take the same rows have the same changes."""
        series = {}
        for name in (name for segment in flow.segments for name in segment.broadcasts):
            each, step = flow.broadcast_runners[name].broadcast, step_of(name.partition("/")[0])
            series[name] = (
                f"{_CHANGES}{self._today[1][step].id} {each.needs_position} {each.origin}"
            )
        return series

    def _note_outages(self, at: tuple[int, int]) -> None:
        """An entry is amended for as long as only the ends of its outages move."""
        saved, last = self._outages.saved_at(at[1]), self._last_outages

        def starts(facts: Any, now: int) -> list[tuple[str, int]]:
            return [(feed, now + start) for feed, start, _ in facts["outages"]]

        if last and starts(last.facts, last.now) == starts(saved, at[1]):
            self._last_outages = self.history.amend(last, at[1], saved)
        else:
            self._last_outages = self.history.add(_OUTAGES, at, saved)

    def _note_logged(
        self, felt: Mapping[str, Downtime], outcome: Outcome, before: int, at: tuple[int, int]
    ) -> None:
        """When rows were logged during a stop decides which holes in any track are excused."""
        for segment, node in ((e, node) for e in self._live.segments for node in e.nodes):
            if isinstance(node.operator, TrackOperator):
                name, point = f"{node.step}/{node.operator.label}", node.inputs[0]
                rows = outcome.entered.get(segment.log_of(point), outcome.made.get(point))
                if rows is not None and name in felt and before <= felt[name].resumed:
                    is_in = rows[NOW].is_between(felt[name].stopped, felt[name].resumed, "right")
                    if len(times := rows[NOW].filter(is_in).unique().sort()):
                        self.history.add(_LOGGED + name, at, rows=times.to_frame())

    def _trim(self) -> None:
        history, marks = self.history, self._journal.marks
        mark, old = marks["number"][0], self._now - 2 * self._live.graph.correct_late
        if history.size_before(old) > MOST_OLD_BYTES:
            floor = int(ints(marks["number"].filter(marks["clock"] <= old)).max(initial=mark))
            if floor > self.floor:
                self.floor, at = floor, (self._journal.mark, self._now)
                history.cut(_FLOOR, history.add(_FLOOR, at, floor).number)
        last = history.last_before(max(mark, self.floor))
        if not (era := history.base(_ERAS, number=last)):
            return
        facts = era.facts
        history.cut(_ERAS, era.number)
        history.cut(_VERSIONS, facts["version"])
        versions = [self.version(each.number) for each in history.entries(_VERSIONS)]
        used = {series for each in versions for series in each["changes"].values()}
        used |= {_TABLE + name for each in versions for name in each["tables"]}
        for name in history.names() - {_ERAS, _VERSIONS, _FLOOR}:
            if name.startswith(_LOGGED):
                history.cut(name, era.number)
            elif name != _OUTAGES and name not in used:
                history.cut(name)
                self._editions.pop(name.removeprefix(_TABLE), None)
            elif base := self._first_needed(name, facts["tables"], last, max(mark, self.floor)):
                history.cut(name, base.number)

    def _first_needed(
        self, name: str, tables: Mapping[str, int], last: int, mark: int
    ) -> Entry | None:
        if name.startswith(_TABLE):
            return self.history.base(name, number=tables.get(name.removeprefix(_TABLE), 0))
        marks = self._journal.marks
        clock = marks["clock"][min(marks["number"].search_sorted(mark), marks.height - 1)]
        return self.history.base(name, number=last, now=clock)


def _kept_in(context: Context) -> Iterator[tuple[str, dict[str, Any]]]:
    for each in context.referenced.values():
        yield each.name, each.kept
        for step in each.joined_by:
            yield from _kept_in(step.context)


class Cursor:
    """Goes through one segment's past, and on into what is recorded meanwhile."""

    def __init__(
        self,
        past: Past,
        lineage: Lineage,
        mark: int,
        clock: int,
        kept: dict[tuple[str, str], dict[str, Any]],
    ) -> None:
        self._past, self._history, self._lineage, self._kept = past, past.history, lineage, kept
        self._tables: dict[str, Edition] = {}
        # These are of the era that it is in.
        self._era: Entry
        self._flow: Flow
        self._points: Mapping[str, str]
        self._outages: Outages
        self._readers: list[_ChangeReader]
        # Until it has passed the era's first batch: when that ended, and whether it had rows.
        self._first: tuple[int, bool] | None
        self._now, self._is_over = clock, False
        last = self._history.last_before(mark)
        era = self._history.base(_ERAS, number=last)
        if era and "lasted" in era.facts and past.lineage_in(era, lineage.id):
            self._enter(era, last, clock)
        else:
            # Nothing has happened to the segment's tracks before its first batch.
            first = next(self._eras_after(era.number if era else 0))
            self._enter(first, first.number, first.now)

    def advance(self, until: int, before_mark: int) -> Stretch:
        """Up to a time, and up to when a mark was taken. It may stop short of them."""
        following = next(self._eras_after(self._era.number), None)
        if self._is_over and following and following.mark < before_mark:
            self._enter(following, following.number, following.now)
            following = next(self._eras_after(self._era.number), None)
        is_ending = (
            following is not None and following.mark < before_mark and following.now <= until
        )
        end = following.now if following and is_ending else until
        marks = min(before_mark, following.mark) if following else before_mark
        numbers = following.number if following else NEVER

        self._read_outages(numbers)
        now, is_first = self._outages.horizon(self._now, end), self._first is not None
        if self._first and self._era.mark < before_mark:
            now, had_rows = min(now, self._first[0]), self._first[1]
            marks, self._first = marks if had_rows else self._era.mark, None
        for each in self._readers:
            now = each.reach(now, marks, numbers)
        changes = {name: rows for each in self._readers for name, rows in each.take(now).items()}
        self._outages.pass_time(min(self._now, now), now)
        self._now = max(self._now, now)

        is_whole = now == end and not (is_first and self._first is None)
        self._is_over = is_whole and is_ending
        felt = {
            name: each._replace(logged=self._logged_for(name, numbers))
            for name, each in self._outages.felt.items()
        }
        arrivals = Arrivals(now, {}, downtime=felt, changes=changes)
        return Stretch(self._flow, arrivals, self._points, marks, is_whole and not is_ending)

    def _eras_after(self, number: int) -> Iterator[Entry]:
        """One that had no batch changed no track."""
        for each in self._history.entries(_ERAS, number):
            if "lasted" in each.facts and self._past.lineage_in(each, self._lineage.id):
                yield each

    def _enter(self, era: Entry, last: int, clock: int) -> None:
        """As of the history's entry `last`, and a time."""
        past, history, facts = self._past, self._history, era.facts
        version, then = past.version(facts["version"]), past.lineage_in(era, self._lineage.id)
        assert then
        renames = past.renames(version)
        self._era, self._now, self._is_over = era, clock, False
        self._points = self._lineage.points_in(then, era.mark)
        self._flow = flow = past.flow_of(era, then, self._tables, self._kept)
        is_start = last == era.number
        self._first = (era.now + facts["lasted"], facts["had_rows"]) if is_start else None

        runners = defaultdict[str, list[str]](list)
        for old, series in version["changes"].items():
            point, _, label = old.partition("/")
            if (name := f"{renamed_point(point, renames)}/{label}") in flow.broadcast_runners:
                runners[series].append(name)
        self._readers = [
            _ChangeReader(history, s, flow, n, last, clock) for s, n in runners.items()
        ]

        base = history.base(_OUTAGES, number=last, now=clock)
        start, saved = (
            (base, base.facts) if base and base.number > era.number else (era, facts["outages"])
        )
        saved["downtime"] = {
            renamed_runner(n, renames): each for n, each in saved["downtime"].items()
        }
        self._outages, self._outages_read = Outages.of(saved, start.now), start.number
        # No feed can be down in a run that is not live.
        no_feeds = dict.fromkeys(flow.listeners(), (frozenset[str](), 0))
        self._outages.listen(flow.listeners() if flow.is_live else no_feeds)
        following = next(self._eras_after(era.number), None)
        self._read_outages(following.number if following else NEVER)
        self._outages.pass_time(start.now, clock)
        self._old_names = {renamed_runner(old, renames): old for old in version["states"]}
        # By runner: the last entry that was read, and the times in all of them.
        self._logged: dict[str, tuple[int, Ints]] = {}

    def _read_outages(self, before: int) -> None:
        """The last entry is read again, since it may have been amended."""
        for entry in self._history.entries(_OUTAGES, self._outages_read - 1, before):
            self._outages.learn(entry.facts, entry.now)
            self._outages_read = entry.number

    def _logged_for(self, name: str, before: int) -> Ints:
        """With NEVER at the end."""
        last, times = self._logged.get(name, (self._era.number, np.array([NEVER])))
        if name in self._old_names and self._outages.has_spans:
            entries = [*self._history.entries(_LOGGED + self._old_names[name], last, before)]
            if entries:
                new = (ints(self._history.rows(each)[NOW]) for each in entries)
                times = np.concatenate([times[:-1], *new, times[-1:]])
                self._logged[name] = entries[-1].number, times
        return frozen(times)


class _ChangeReader:
    """Gives some broadcast runners their state as of one moment, and then the changes since."""

    def __init__(
        self, history: History, series: str, flow: Flow, names: list[str], last: int, clock: int
    ) -> None:
        self._history, self._series, self._names = history, series, names
        runners = [flow.broadcast_runners[name] for name in names]
        self._waiting = runners[0].broadcast.state.current
        self._is_slow = flow.retests_on(names)
        base = history.base(series, number=last)
        assert base, "A series begins with a base, before its first era."
        frames = [
            history.rows(each) for each in (base, *history.entries(series, base.number, last + 1))
        ]
        for runner in runners:
            runner.restore(reversed(frames))
        self._last = last

    def reach(self, until: int, before_mark: int, before: int) -> int:
        """How far the next stretch may go."""
        parts, count = [self._waiting], self._waiting.height
        entries = self._history.entries(self._series, self._last, before)
        most = _MOST_RETESTS if self._is_slow else NEVER

        def needs_more() -> bool:
            """All changes of one instant go together."""
            if not count:
                return True
            first, latest = next(each for each in parts if each.height)[NOW][0], parts[-1][NOW][-1]
            return latest <= until and (
                latest == first or (count < _MOST_CHANGES and len(parts) <= most)
            )

        while needs_more() and (entry := next(entries, None)) and entry.mark < before_mark:
            self._last = entry.number
            if not entry.is_base:
                parts.append(fitted(self._history.rows(entry), self._waiting.schema))
                count += parts[-1].height
        has_all = needs_more()
        self._waiting = pl.concat(parts)
        instants = self._waiting[NOW].unique().sort()
        # The last instant may have more changes in the next entry.
        whole = min(len(instants) - (not has_all), most)
        if whole < len(instants) and instants[whole] <= until:
            return int(instants[whole - 1])
        return until

    def take(self, now: int) -> dict[str, pl.DataFrame]:
        is_due = self._waiting[NOW] <= now
        due, self._waiting = self._waiting.filter(is_due), self._waiting.filter(~is_due)
        return dict.fromkeys(self._names, due) if due.height else {}
