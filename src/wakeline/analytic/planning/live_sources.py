"""Sources that change while a live analytic runs.

`Refresher` loads a source again and builds the steps with it, on a thread of its own: every
`refresh`, and when one of its files has changed. Meanwhile rows meet the source as it was.

Each change has a place in time among the rows: when it was ready, or else the latest time that was
promised for it, from which on rows wait. A source that cannot be loaded, or that the steps cannot
be built with, leaves the old rows in use and raises an alarm.
"""

import os
import time
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Event, Lock, Thread

from wakeline.analytic.planning.loading_apart import load_apart
from wakeline.analytic.planning.plan import Plan
from wakeline.analytic.planning.saved_editions import Editions
from wakeline.connectors.local_files import Stamps, is_one_of_several, stamps_at
from wakeline.core.alarms import Alarms
from wakeline.core.errors import WakelineError
from wakeline.core.location import Location
from wakeline.core.schema import Schema
from wakeline.core.side_process import LARGE_BYTES, SideProcesses
from wakeline.core.units import NEVER, SECOND
from wakeline.plugin.inputs import Table

_LOOK_EVERY_S = 0.2
# Until a look finds a change. There is still time to see the file keep still, and to load it.
_AT_REST_EVERY_S = 0.5
# Looking takes no more than this share of the time, however many files a glob matches.
_MOST_SPENT_LOOKING = 0.05
# A file that has changed more lately may still be being written.
_STILL_S = 0.5
# A change counts this long after the looks that find it, however busy the machine. Later rows
# wait for it to be loaded, but not for a disk that hangs.
_COUNTS_AFTER_S = 1.1
_LONGEST_WAIT_S = 10.0
# For how long rows may pass while an upload is loaded, and while any large file is.
_LOAD_S, _LARGE_LOAD_S = 5.0, 30.0
# A thread may hang on a disk or a server.
_CLOSING_S = 2.0
# A Shapefile or a geodatabase is uploaded part by part, and rows wait for the rest.
_BETWEEN_PARTS_S = 1.0
_ALL_PARTS_S = 10.0
# Of one source that is refreshed, while the analytic is behind. Each takes memory.
_MOST_WAITING = 50
_BLANK_BYTES = 4096
_OF_LINES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")


def longest_load_s(files: Stamps) -> float:
    return _LARGE_LOAD_S if _are_large(files) else _LOAD_S


def _are_large(files: Stamps) -> bool:
    return sum(size for _, size, _ in files.values()) > LARGE_BYTES


class _Files:
    """A source's local files."""

    def __init__(self, location: Location, loaded: Stamps) -> None:
        self._location = location
        # As they were at the last load, be it one that failed.
        self.loaded = self.seen = loaded
        self._seen_since = time.monotonic()
        self.loading = Lock()
        # By the monotonic clock, until when rows may meet what is loaded.
        self.good_until = self._seen_since + _COUNTS_AFTER_S

    @property
    def has_parts(self) -> bool:
        return any(map(is_one_of_several, self.seen))

    @property
    def overdue_s(self) -> float:
        """For how long rows have had to wait, if that is over 0."""
        return time.monotonic() - self.good_until - _LARGE_LOAD_S * _are_large(self.seen)

    def look(self) -> float:
        """For how long they have been still."""
        if (stamps := stamps_at(self._location)) != self.seen:
            self._seen_since, self.seen = time.monotonic(), stamps
        return time.monotonic() - self._seen_since


@dataclass(eq=False)
class _Edit:
    time: int
    source: str
    # The plan with its rows, or why there are none. Parts are loaded only when their time has come.
    found: Plan | str | None = None
    # Until then it is being loaded, and `time` may yet be brought forward.
    has_place: Event = field(default_factory=Event)


class Refresher:
    def __init__(
        self,
        plan: Plan,
        alarms: Alarms,
        wake: Callable[[], None],
        clock: Callable[[], int] | None = None,
    ) -> None:
        """With a `clock`, rows that wait meet a file as it was when they came."""
        self._plan, self._alarms, self._wake, self._clock = plan, alarms, wake, clock
        self._stop = Event()
        self._threads: list[Thread] = []
        self._apart, self._to_load = SideProcesses(), SimpleQueue[_Edit | None]()
        # By source, the plan with its new rows.
        self._loaded: dict[str, Plan] = {}
        # Oldest first: those just heard of, and those that wait for their time.
        self._noted, self._edits = deque[_Edit](), deque[_Edit]()
        # By source, from when the rows count that are in use, and those that are loaded.
        self._since: dict[str, int] = {}
        self._loaded_for: dict[str, int] = {}
        self._unconfirmed = deque[Callable[[], None]]()
        self._files = {
            name: _Files(location, stamps)
            for name, stamps in plan.sources.stamps.items()
            if (location := plan.definition.sources[name].reads())
        }

    def start(self) -> None:
        if self._plan.definition.sources:
            self._begin(self._keep_loading_edits)
        for name, source in self._plan.definition.sources.items():
            if name in self._files:
                self._begin(self._keep_looking, name)
            if source.refresh:
                self._begin(self._keep_loading, name, source.refresh / SECOND)

    def close(self) -> None:
        self._stop.set()
        self._to_load.put(None)
        self._apart.close()
        deadline = time.monotonic() + _CLOSING_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    @property
    def is_behind(self) -> bool:
        """Whether rows must wait, since a file may have changed and is not loaded yet."""
        overdue = (each.overdue_s for each in self._files.values())
        return bool(self._clock) and any(0 < each < _LONGEST_WAIT_S for each in overdue)

    @property
    def has_waiting(self) -> bool:
        return bool(self._edits or self._loaded_for)

    @property
    def editions(self) -> Editions:
        """Of each source that can change: the one in use, and those that wait for their time."""
        plan, sources = self._plan, self._plan.definition.sources
        changing = (
            n for n in sources if n in plan.tables and (n in self._files or sources[n].refresh)
        )
        found = {name: {self._since.get(name, 0): plan.tables[name]} for name in changing}
        waiting = [(e.time, e.source, e.found) for e in self._edits.copy() if e.has_place.is_set()]
        waiting += ((at, name, self._loaded.get(name)) for name, at in self._loaded_for.items())
        for since, name, revised in waiting:
            if name in found and isinstance(revised, Plan):
                found[name][since] = revised.tables[name]
        return found

    def go_back_to(self, editions: Editions, now: int, feeds: Mapping[str, Schema]) -> None:
        """Before the graph is built, with the clock where an earlier run left it."""
        assert self._clock
        for name, saved in editions.items():
            since = max([min(saved), *(at for at in saved if at <= now)])
            later = {min(at, self._clock()): each for at, each in saved.items() if at > since}
            later[self._clock()] = self._plan.tables[name]
            with suppress(WakelineError):
                (revised := self._plan.revised(name, saved[since])).try_out(feeds)
                self._plan.become(revised)
                self._since[name] = since
                for at, table in later.items():
                    self._wait_for(at, name, self._plan.revised(name, table))

    def note_edit(self, name: str, time: int) -> None:
        """It counts once it is loaded, and from `time` at the latest."""
        self._noted.append(_Edit(time, name))

    def confirm(self, tell: Callable[[], None]) -> None:
        """`tell` is called once every step to come heeds the edits noted so far."""
        self._unconfirmed.append(tell)

    def next_edit(self) -> int:
        """Before each step. Rows that came before this time meet the sources as they were, and
        no later row does."""
        waiting = len(self._unconfirmed)
        while self._noted:
            self._queue(self._noted[0])
            self._noted.popleft()
        edits = self._edits.copy()
        if all(each.has_place.is_set() for each in edits):
            for _ in range(waiting):
                self._unconfirmed.popleft()()
        return min((each.time for each in edits), default=NEVER)

    def load_changed(self) -> None:
        """Before the first step: files may have been replaced since the plan was made."""
        for name, files in self._files.items():
            files.good_until = time.monotonic() + _COUNTS_AFTER_S
            files.look()
            if files.seen != files.loaded:
                self._take(name, self._load_with_parts(name))

    def load_edited(self, now: int) -> bool:
        """Wait for what counts by `now`. Returns whether there is anything to adopt."""
        while self.next_edit() <= now:
            edits = self._edits.copy()
            name = next(each.source for each in edits if each.time <= now)
            # A source's edits keep their order.
            edit = next(each for each in edits if each.source == name)
            if not edit.has_place.wait(_LOOK_EVERY_S):
                break
            self._take(name, edit.found or self._load_with_parts(name))
            if name in self._loaded:
                self._loaded_for[name] = edit.time
            self._edits.remove(edit)
        return bool(self._loaded)

    def adopt(self, feeds: dict[str, Schema]) -> dict[str, tuple[Table, Table]]:
        """Put into the plan the sources that have changed, if the steps still work with them.
        Returns each as it was and as it is."""
        plan, adopted = self._plan, {}
        for name in list(self._loaded):
            revised, since = self._loaded.pop(name), self._loaded_for.pop(name, None)
            old, new = plan.tables[name], revised.tables[name]
            if _differ(old, new):
                revised = revised if plan.can_become(revised) else plan.revised(name, new)
                try:
                    revised.try_out(feeds)
                except WakelineError as error:
                    # Built again, so that the warnings are those of the rows in use.
                    with suppress(WakelineError):
                        plan.revised(name, old).try_out(feeds)
                    self._failed(name, _explained(error))
                    continue
                plan.become(revised)
                adopted[name] = old, new
                self._since[name] = self._since.get(name, 0) + 1 if since is None else since
            self._alarms.end("refresh_failed", name)
        return adopted

    def _begin(self, work: Callable[..., None], *arguments: object) -> None:
        self._threads.append(
            Thread(target=copy_context().run, args=(work, *arguments), daemon=True)
        )
        self._threads[-1].start()

    def _keep_loading_edits(self) -> None:
        while (edit := self._to_load.get()) and not self._stop.is_set():
            try:
                edit.found = self._load_whole(edit.source)
            finally:
                self._place(edit)
                self._wake()

    def _place(self, edit: _Edit) -> None:
        if self._clock:
            edit.time = min(edit.time, self._clock())
        edit.has_place.set()

    def _keep_loading(self, name: str, every_s: float) -> None:
        files = self._files.get(name)
        while not self._stop.wait(every_s):
            if files is None:
                self._take_in_turn(name, self._load(name))
            elif files.look() >= _STILL_S and ("refresh_failed", name) in self._alarms.active:
                # Only a failure that was not the files' own can pass while they stay the same.
                self._load_still(name)

    def _keep_looking(self, name: str) -> None:
        files, pause, cost = self._files[name], _LOOK_EVERY_S, 0.0
        while not self._stop.wait(
            max(pause, _AT_REST_EVERY_S) if files.seen == files.loaded else pause
        ):
            began, looked_at, was = time.thread_time(), time.monotonic(), files.seen
            still_s = files.look()
            # The cheaper of two looks, since one may have paid for collecting garbage.
            before, cost = cost, time.thread_time() - began
            pause = max(_LOOK_EVERY_S, min(before, cost) / _MOST_SPENT_LOOKING)
            edits = [*self._noted.copy(), *self._edits.copy()]
            is_announced = any(each.source == name and not each.found for each in edits)
            if still_s >= _STILL_S and files.seen != files.loaded and not is_announced:
                self._load_still(name)
            is_being_written = was not in (files.loaded, files.seen)
            if files.seen == files.loaded or is_being_written or is_announced:
                files.good_until = looked_at + 2 * pause + _COUNTS_AFTER_S

    def _load_still(self, name: str) -> None:
        files = self._files[name]
        with files.loading:
            overdue = round(max(files.overdue_s, 0) * SECOND)
            stamps, noticed = files.seen, self._clock() - overdue if self._clock else None
            found = self._load(name)
            files.look()
            if files.seen != stamps:
                return
            files.loaded = stamps
            if isinstance(found, Plan) and (cut := self._cut_off(name, found.tables[name], stamps)):
                found = f"'{cut.name}' ends in the middle of a row."
            if isinstance(found, Plan) and noticed is not None:
                self._wait_for(noticed, name, found)
            else:
                self._take(name, found)

    def _take_in_turn(self, name: str, found: Plan | str) -> None:
        """Rows that still wait came before this refresh."""
        waiting = [each.found for each in self._edits.copy() if each.source == name]
        last = waiting[-1] if waiting else self._loaded.get(name, self._plan)
        if not (self._clock and isinstance(found, Plan) and isinstance(last, Plan)):
            self._take(name, found)
        elif _differ(last.tables[name], found.tables[name]):
            if len(waiting) < _MOST_WAITING:
                self._wait_for(self._clock(), name, found)
        elif not waiting:
            self._take(name, found)

    def _wait_for(self, time: int, name: str, revised: Plan) -> None:
        self._place(edit := _Edit(time, name, revised))
        self._edits.append(edit)
        self._wake()

    def _queue(self, edit: _Edit) -> None:
        """It is loaded at once, since the next upload may replace it before its rows are due."""
        self._edits.append(edit)
        if files := self._files.get(edit.source):
            files.look()
        if files and files.has_parts:
            self._place(edit)
        else:
            self._to_load.put(edit)

    def _load_with_parts(self, name: str) -> Plan | str:
        """On the loop's thread, so rows wait for all of them."""
        files, deadline = self._files[name], time.monotonic() + _ALL_PARTS_S
        while files.look() < _BETWEEN_PARTS_S and files.has_parts:
            if time.monotonic() > deadline or self._stop.wait(_LOOK_EVERY_S):
                break
            # The next part is sent only once this one has been confirmed.
            self.next_edit()
        return self._load_whole(name)

    def _load_whole(self, name: str) -> Plan | str:
        """Files that nobody is writing."""
        if not (files := self._files.get(name)):
            return self._load(name)
        with files.loading:
            files.look()
            files.loaded = files.seen
            return self._load(name)

    def _load(self, name: str) -> Plan | str:
        """The plan with its rows, or why there are none."""
        seen = self._files[name].seen if name in self._files else {}
        if seen and all(_is_blank(path, size) for path, (_, size, _) in seen.items()):
            return f"'{min(seen).name}' is empty."
        old = self._plan.tables[name]
        try:
            table = self._plan.load(
                name, partial(load_apart, self._apart, old) if _are_large(seen) else None
            )
        except Exception as error:
            return _explained(error) if isinstance(error, WakelineError) else repr(type(error))
        if table.is_all_rejected:
            return f"Every row was rejected: {table.rejects['reason'][0]}"
        revised = self._plan.revised(name, table)
        # What fails here fails again in `adopt`, which reports it.
        with suppress(Exception):
            if _differ(old, table):
                _build_ahead(revised, revised.feeds_built_with)
        return revised

    def _cut_off(self, name: str, table: Table, stamps: Stamps) -> Path | None:
        """A file whose writer has paused or died, as far as a file of lines can show it."""
        if table.rejects.height > self._plan.tables[name].rejects.height:
            return next(filter(_lacks_last_line_end, stamps), None)
        return None

    def _take(self, name: str, found: Plan | str) -> None:
        if isinstance(found, str):
            self._failed(name, found)
        else:
            self._loaded[name] = found
            self._wake()

    def _failed(self, name: str, cause: str) -> None:
        if self._stop.is_set():
            return
        cause = self._plan.definition.redact(cause)
        self._alarms.start("refresh_failed", name, f"{cause} The rows from before stay in use.")


def _build_ahead(plan: Plan, feeds: Mapping[str, Schema]) -> None:
    """With the hashes by which the loop will record what has changed, for corrections."""
    for _, context in plan.try_out(feeds).built.values():
        for each in context.referenced.values():
            _ = each.table.hashes


def _differ(old: Table, new: Table) -> bool:
    return new.schema != old.schema or not new.hashes.equals(old.hashes)


def _explained(error: WakelineError) -> str:
    return f"{error.message} {error.hint}".strip()


def _is_blank(path: Path, size: int) -> bool:
    """As a writer leaves it that had nothing to write but a line end, or a byte order mark."""
    try:
        return size <= _BLANK_BYTES and not path.read_bytes().removeprefix(BOM_UTF8).strip()
    except OSError:
        return not size


def _lacks_last_line_end(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return path.suffix.lower() in _OF_LINES and file.read(1) not in b"\r\n"
    except OSError:
        return False
