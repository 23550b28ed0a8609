"""What corrections need: recent rows and results by track, earlier states, and who is waiting.

A *mark* is a numbered moment at which tracks are snapshot. Logs have the rows that entered or left
a segment. Each append has a *position*, which rises and begins with the current mark's number.

Invariants:

- Changes are saved with the step's commit. Snapshots and logs are read as of the last commit.
- A track keeps a snapshot from over `correct_late` before its latest row, and all rows since then.
  That goes by its own time, so a silent track keeps its last day.
- What outlasts `correct_late` on the clock may take as much disk as the busiest such period did.
  Beyond that, the tracks that have held most for longest are cut to their latest row, and then to
  their state alone. So are those that have been silent for a month.
- It takes no more than four fifths of the disk that is left for it, or else reaches less far.
- Trimming takes a bounded share of each commit, and spares what a pending track needs, unless that
  has been cut to its state.
"""

import json
import logging
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from wakeline.core.columns import HIDDEN, OWNER, TRACK
from wakeline.core.frames import only, repeated, rows_at, with_series, without
from wakeline.core.kernel import Digests, Ints, ints
from wakeline.core.units import DAY, HOUR, MINUTE, NEVER
from wakeline.engine.corrections.snapshots import BARE, GONE, LATEST, REACH, Snapshots
from wakeline.store.database import Database, from_blob, to_blobs
from wakeline.store.state import StateStore
from wakeline.store.track_log import (
    AT,
    MARK,
    Owners,
    Stage,
    TrackLog,
    array,
    drop_some,
    in_portions,
    log_numbers,
    most_sealed,
)

__all__ = ["GONE", "LATEST", "MARK", "OWNER", "PLACE", "REACH", "SINCE", "Journal"]

logger = logging.getLogger(__name__)

# The event time from which a track awaits correction.
SINCE = f"{HIDDEN}since"
# A row's place among the changes that its steps met: a time of the clock.
PLACE = f"{HIDDEN}place"

_MARKS = pl.Schema(dict.fromkeys(("number", "clock", "watermark"), pl.Int64()))
_PENDING = pl.Schema({OWNER: pl.UInt64(), TRACK: pl.String(), SINCE: pl.Int64()})
_POSITIONS_A_MARK = 2**32
_NOTE, _NOTED = "journal", ("floor", "settled", "peak", "bare")

# How often it is trimmed in each `correct_late`.
TURNS = 16
_LONGEST_SILENCE = 30 * DAY
# For silent tracks. Each keeps `correct_late`, so under an hour as many fit in less.
LEAST_ROOM, _LEAST_SHARE = 16 * 2**20, 1 / 16
_TIMES_THE_FREE_DISK = 4
_LOOKS_AT_THE_DISK = _SHORTEST_SPAN = MINUTE
# Besides as much as the commit adds.
_BYTES_TRIMMED_A_COMMIT = 2**20
# The rows of a track that falls silent are read several times over, so trimming may fall behind.
# It then does that much again for each turn that it has taken.
_MOST_HASTE = 8
_BYTES_READ_AT_ONCE = 4 * 2**20
_MOST_PENDING_FRAMES = 64


@dataclass
class _Segment:
    snapshots: Snapshots
    # By runner, the name that its column has on disk. That outlasts a rename.
    columns: dict[str, str]
    pending: pl.DataFrame
    # The frames of `pending` on disk, and those to be added. With None, all are to be replaced.
    frames: int = 0
    added: list[pl.DataFrame] | None = field(default_factory=list)


class Journal:
    def __init__(self, store: StateStore, keep: int) -> None:
        """`keep` is `correct_late`. It must be made again after a step of the clock."""
        self._store, self._run, self._keep = store, store.database.run, keep
        # How far back it reaches: as far as `keep`, unless the disk is short.
        self._span = keep
        marks = self._run("SELECT number, clock, watermark FROM journal_marks ORDER BY number")
        self.marks = pl.DataFrame(marks, _MARKS, orient="row")
        self._new_marks: list[tuple[int, int, int]] = []
        # The current mark's number; 0 before the first.
        self.mark: int = marks[-1][0] if marks else 0

        self._logs: dict[str, TrackLog] = {}
        self._segments: dict[str, _Segment] = {}
        for number, name, shift, columns in self._run("SELECT * FROM journal_logs"):
            log = TrackLog(store.database, number, shift)
            if columns is None:
                self._logs[name] = log
                continue
            pending = list(self._frames(log, "pending"))
            self._segments[name] = _Segment(
                Snapshots(log, self._frames(log, "tracks")),
                json.loads(columns),
                pl.concat(pending or [pl.DataFrame(schema=_PENDING)], rechunk=True),
                len(pending),
            )
        self._has_new_names = False
        # The numbers of logs that are gone, whose blocks are still being removed.
        self._dropped = log_numbers(store.database) - {log.number for log in self._all_logs}
        ends = (extent[1] for log in self._logs.values() if (extent := log.extent()))
        self.position = max([self.mark * _POSITIONS_A_MARK, *ends])

        noted: Any = store.note(_NOTE) or dict.fromkeys(_NOTED, 0)
        # Marks: before which the rows of tracks with no snapshot are dropped, and before which
        # every change of state has had its snapshot.
        self._floor: int = noted["floor"]
        self._settled: int = noted["settled"]
        # In bytes: the most that one span has had sealed, and what tracks hold that cannot be cut.
        self._peak: int = noted["peak"]
        self._bare: int = noted["bare"]
        self._trimming: Iterator[int] | None = None
        self._now = self._next_trimming = self._next_look = -NEVER
        self._is_saving = False

    # --- Marks.

    def add_mark(self, clock: int, watermark: int) -> int:
        self.mark += 1
        self.position = self.mark * _POSITIONS_A_MARK
        self._new_marks.append((self.mark, clock, watermark))
        new = pl.DataFrame(self._new_marks[-1:], _MARKS, orient="row")
        self.marks = pl.concat([self.marks, new], rechunk=True)
        return self.mark

    @property
    def oldest(self) -> int:
        """No replay begins before this time on the clock."""
        return int(self.marks["clock"][0]) if self.marks.height else -NEVER

    # --- Logs.

    def append(self, log: str, rows: pl.DataFrame) -> None:
        if rows.height:
            if log not in self._logs:
                self._logs[log] = self._new_log()
            self.position += 1
            rows = with_series(rows, repeated(AT, self.position, rows.height))
            self._logs[log].add(rows, is_busy=any(each.is_busy for each in self._logs.values()))

    def read(
        self, log: str, owners: pl.Series, mark: int, after: int, until: int
    ) -> Iterator[pl.DataFrame]:
        """These tracks' rows that were written since a mark, at positions in (after, until].

        Each track's are in the order of their writing. There may be commits between the frames,
        and some frames are empty, so that the wait for one is short.
        """
        if (source := self._logs.get(log)) is None:
            return
        wanted = Owners(np.unique(owners.to_numpy()))
        since = np.maximum(
            self._first_kept(wanted.digests), max(mark * _POSITIONS_A_MARK, after + 1)
        )

        def choose(rows: pl.DataFrame) -> pl.DataFrame:
            chosen, places = wanted.among(array(rows, OWNER))
            at = array(rows, AT)[chosen]
            return rows_at(rows, chosen[(at >= since[places]) & (at <= until)])

        blocks = source.blocks_of(wanted, int(since.min(initial=NEVER)), until)
        blocks = [each for each in blocks if (since[wanted.within(each)] <= each.last).any()]
        # The next commit may merge or seal these.
        newest = source.rows((each for each in blocks if each.stage == Stage.OPEN), choose)
        older, found = (each for each in blocks if each.stage != Stage.OPEN), list[pl.DataFrame]()
        for number, portion in enumerate(in_portions(older, _BYTES_READ_AT_ONCE)):
            if number:
                yield from ((without(rows, AT) for rows in found) if found else [pl.DataFrame()])
            found = source.rows(portion, choose)
        yield from (without(rows, AT) for rows in (*found, *newest))

    # --- Snapshots.

    def add_snapshots(self, segment: str, rows: pl.DataFrame) -> None:
        """With OWNER, MARK, REACH, LATEST, GONE, and a column for each runner, under its name.

        Those that come before the segment's first rows are of tracks that were under way.
        """
        if not rows.height:
            return
        own = self._segment(segment)
        for name in rows.columns:
            if "/" in name and name not in own.columns:
                own.columns[name], self._has_new_names = f"state {secrets.token_hex(4)}", True
        has_rows = any(name.startswith(f"{segment}<") for name in self._logs)
        own.snapshots.add(rows.rename(own.columns, strict=False), self._floor if has_rows else None)

    def void(self, segment: str, rows: pl.DataFrame) -> None:
        """The snapshots of each OWNER after its MARK no longer count."""
        self._segment(segment).snapshots.void(rows)

    def starts(self, segment: str, wanted: pl.DataFrame, latest: int) -> list[pl.DataFrame]:
        """For each OWNER, its newest snapshot whose REACH is before SINCE, up to a mark.

        Failing that it is its oldest. A track that has all its rows in the journal then has none.
        """
        own = self._segment(segment)
        names = {stored: name for name, stored in own.columns.items()}
        found = own.snapshots.starts(array(wanted, OWNER), ints(wanted[SINCE]), latest)
        return [rows.rename(names, strict=False) for rows in found]

    # --- The tracks that await correction.

    def pending(self, segment: str) -> pl.DataFrame:
        """OWNER, TRACK and SINCE. A track may be there several times."""
        own = self._segments.get(segment)
        return own.pending if own else pl.DataFrame(schema=_PENDING)

    def add_pending(self, segment: str, rows: pl.DataFrame) -> None:
        if not rows.height:
            return
        own, rows = self._segment(segment), only(rows, _PENDING)
        own.pending, own.frames = own.pending.vstack(rows), own.frames + 1
        if own.added is not None:
            own.added.append(rows)
        if own.frames > _MOST_PENDING_FRAMES:
            each = own.pending.group_by(OWNER, maintain_order=True)
            self.set_pending(segment, each.agg(pl.first(TRACK), pl.min(SINCE)))

    def set_pending(self, segment: str, rows: pl.DataFrame) -> None:
        own = self._segment(segment)
        own.pending, own.added, own.frames = only(rows, _PENDING), None, 1

    # --- Dropping and saving.

    def keep_only(self, names: Set[str]) -> None:
        self.clear({*self._logs, *self._segments} - names)

    def rename(self, names: Mapping[str, str]) -> None:
        """Of logs and segments. Any that had one of the new names is dropped."""
        self.clear(set(names.values()) - names.keys())
        self._logs = {names.get(name, name): each for name, each in self._logs.items()}
        self._segments = {names.get(name, name): each for name, each in self._segments.items()}
        self._has_new_names |= bool(names)

    def clear(self, names: Iterable[str]) -> None:
        """Of logs and segments."""
        for name in names:
            if log := self._logs.pop(name, None):
                self._drop(log)
            if segment := self._segments.pop(name, None):
                self._drop(segment.snapshots.log)

    @property
    def has_changes(self) -> bool:
        return (
            bool(self._new_marks or self._dropped or self._trimming or self._has_new_names)
            or any(log.has_changes for log in self._all_logs)
            or any(each.added != [] for each in self._segments.values())
        )

    def save(self, now: int) -> None:
        """Inside the step's transaction, which may be rolled back and tried again."""
        if self._is_saving:
            self._trimming, self._next_trimming = None, -NEVER
        self._is_saving, self._now = True, max(self._now, now)
        for mark in self._new_marks:
            self._run("INSERT INTO journal_marks VALUES (?, ?, ?)", *mark)
        if self._has_new_names:
            self._save_names()
        if self._dropped:
            drop_some(self._store.database, min(self._dropped))
        added = sum(log.save(self._now, self._now - self._turn) for log in self._all_logs)
        self._go_on_trimming(_BYTES_TRIMMED_A_COMMIT + added)
        for each in self._segments.values():
            log = each.snapshots.log
            if each.snapshots.has_changes:
                self._save_frame(log, "tracks", *each.snapshots.unsaved())
            if each.added is None:
                self._save_frame(log, "pending", each.pending, replaces=True)
            elif each.added:
                self._save_frame(log, "pending", pl.concat(each.added), replaces=False)

    def committed(self) -> None:
        for log in self._all_logs:
            log.committed()
        for each in self._segments.values():
            each.snapshots.committed()
            each.added = []
        if self._dropped:
            self._dropped &= log_numbers(self._store.database)
        self._new_marks, self._has_new_names, self._is_saving = [], False, False

    @property
    def _all_logs(self) -> list[TrackLog]:
        return [*self._logs.values(), *(each.log for each in self._snapshots)]

    @property
    def _snapshots(self) -> list[Snapshots]:
        return [each.snapshots for each in self._segments.values()]

    def _new_log(self) -> TrackLog:
        self._has_new_names = True
        return TrackLog(self._store.database, 1 + secrets.randbits(46), 0)

    def _drop(self, log: TrackLog) -> None:
        self._dropped.add(log.number)
        self._has_new_names, self._trimming = True, None

    def _segment(self, name: str) -> _Segment:
        if name not in self._segments:
            snapshots = Snapshots(self._new_log(), ())
            self._segments[name] = _Segment(snapshots, {}, pl.DataFrame(schema=_PENDING))
        return self._segments[name]

    def _save_names(self) -> None:
        self._run("DELETE FROM journal_logs")
        statement = "INSERT INTO journal_logs VALUES (?, ?, ?, ?)"
        for name, log in self._logs.items():
            self._run(statement, log.number, name, log.shift, None)
        for name, each in self._segments.items():
            log = each.snapshots.log
            self._run(statement, log.number, name, log.shift, json.dumps(each.columns))
        self._run("DELETE FROM journal_frames WHERE log NOT IN (SELECT number FROM journal_logs)")

    def _frames(self, log: TrackLog, kind: str) -> Iterator[pl.DataFrame]:
        query = "SELECT arrow FROM journal_frames WHERE log = ? AND kind = ? ORDER BY number"
        return (from_blob(blob) for (blob,) in self._run(query, log.number, kind))

    def _save_frame(self, log: TrackLog, kind: str, rows: pl.DataFrame, replaces: bool) -> None:
        if replaces:
            self._run("DELETE FROM journal_frames WHERE log = ? AND kind = ?", log.number, kind)
        for _, blob in to_blobs(rows):
            self._run("INSERT INTO journal_frames VALUES (NULL, ?, ?, ?)", log.number, kind, blob)

    # --- Trimming.

    def _go_on_trimming(self, room: int) -> None:
        if not self._trimming and self._now >= self._next_look:
            self._next_look = self._now + _LOOKS_AT_THE_DISK
            self._fit_the_disk()
        if not self._trimming and self._now >= self._next_trimming:
            self._next_trimming, self._trimming = self._now + self._turn, self._trim()
        room *= min(max(2 + (self._now - self._next_trimming) // self._turn, 1), _MOST_HASTE)
        for size in self._trimming or ():
            if (room := room - size) <= 0:
                return
        self._trimming = None

    @property
    def _turn(self) -> int:
        return max(self._span // TURNS, 1)

    def _fit_the_disk(self) -> None:
        """Alerts come before corrections, so the journal reaches less far rather than fill it."""
        used, free = self._store.database.usage()
        if used > _TIMES_THE_FREE_DISK * free:
            used = sum(log.size(stage) for log in self._all_logs for stage in Stage)
        if used > max(_TIMES_THE_FREE_DISK * free, LEAST_ROOM):
            if self._span == self._keep:
                logger.warning("The disk is filling up, so corrections reach less far back.")
            reach = min(self._span, self._now - self.oldest)
            self._span = min(max(reach * 3 // 4, _SHORTEST_SPAN), self._keep)
            self._peak, self._next_trimming = min(self._peak, used // 2), -NEVER
        elif used < (_TIMES_THE_FREE_DISK - 1) * free:
            self._span = self._keep

    def _trim(self) -> Iterator[int]:
        """Goes on over several commits. It pauses with the bytes that it has read."""
        now, span = self._now, self._span
        # By then, tracks that keep coming need none of a block's rows.
        expiry, mark = now - span - 2 * self._turn, self._mark_at(now - span)
        # After a stop, a mark is old before the tracks that came with it have had a snapshot.
        self._floor = max(self._floor, min(mark, self._settled))
        if self.marks.height:
            self._settled = self._mark_at(self.marks["clock"][-1] - self._keep // TURNS)
            self._save_note()
        if any(log.written_before(expiry) for log in self._all_logs):
            yield from self._trim_logs(expiry, mark)
        self._trim_marks(mark)

    def _trim_logs(self, expiry: int, mark: int) -> Iterator[int]:
        # Were all that is sealed to count, slow trimming would make more room, and so more work.
        self._peak = max(self._peak, most_sealed(self._store.database, self._now - expiry))
        carried = sum(log.size(Stage.CARRIED) for log in self._all_logs)
        least = int(LEAST_ROOM * min(max(self._keep / HOUR, _LEAST_SHARE), 1))
        self._bare, room = min(self._bare, carried), max(self._peak, least)
        if is_crowded := carried - self._bare > room:
            yield from self._evict(room // 2)
        self._save_note()
        last_heard = self._mark_at(self._now - self._keep - _LONGEST_SILENCE)
        for each in list(self._segments.values()):
            pending, snapshots = partial(_pending_since, each), each.snapshots
            snapshots.cut(snapshots.tracks["heard"] <= last_heard, BARE)
            yield from snapshots.move_roots(self._span, (mark, self._floor), pending)
            snapshots.forget(self._floor, pending)

        def needed(rows: pl.DataFrame) -> pl.DataFrame:
            return rows.filter(array(rows, AT) >= self._first_kept(array(rows, OWNER)))

        keepers = [(log, needed) for log in self._logs.values()]
        for log, keep in [*keepers, *((each.log, each.needed) for each in self._snapshots)]:
            blocks = {*log.written_before(expiry), *(log.carried() if is_crowded else ())}
            for block in sorted(blocks):
                log.trim(block, keep, self._now)
                yield block.cost

    def _save_note(self) -> None:
        noted = self._floor, self._settled, self._peak, self._bare
        self._store.set_note(_NOTE, dict(zip(_NOTED, noted, strict=True)))

    def _evict(self, room: int) -> Iterator[int]:
        """Cuts the tracks that have held most for longest, until the rest fit the room."""
        each = [snapshots.tracks for snapshots in self._snapshots]
        if not sum(map(len, each)):
            return
        tracks = np.concatenate(each)
        digests, places = np.unique(tracks["owner"], return_inverse=True)
        owners, held, heard = Owners(digests), np.zeros(len(digests)), np.zeros(len(digests))
        np.maximum.at(heard, places, tracks["heard"])
        can_give = np.bincount(places, tracks["cut"] < BARE) > 0
        for log in self._all_logs:
            for block in log.carried():
                for rows in log.rows([block]):
                    at, is_known = owners.find(array(rows, OWNER))
                    np.add.at(held, at[is_known], block.size / len(at))
                yield block.cost
        self._bare, held = int(held[~can_give].sum()), held * can_give
        order = np.argsort(held * (self.mark + 1 - heard))
        victims = Owners(np.sort(digests[order[held[order].cumsum() > room]]))
        for snapshots in self._snapshots:
            snapshots.cut(victims.find(snapshots.owners.digests)[1], 1)

    def _trim_marks(self, mark: int) -> None:
        rows = (extent[0] for log in self._logs.values() if (extent := log.extent()))
        roots = (each.tracks["root"][~each.tracks["is_from_start"]] for each in self._snapshots)
        oldest = min(
            [mark, *(first // _POSITIONS_A_MARK for first in rows)]
            + [int(each.min()) for each in roots if len(each)]
        )
        if self.marks.height and self.marks["number"][0] < oldest:
            self._run("DELETE FROM journal_marks WHERE number < ?", oldest)
            self.marks = self.marks.filter(pl.col("number") >= oldest)

    def _mark_at(self, clock: int) -> int:
        """The last mark up to this time, or 0."""
        old = array(self.marks, "number")[array(self.marks, "clock") <= clock]
        return int(old.max(initial=0))

    def _first_kept(self, owners: Digests) -> Ints:
        """The position from which each track has all its rows."""
        roots = np.full(len(owners), NEVER)
        for each in self._snapshots:
            places, is_known = each.owners.find(owners)
            roots[is_known] = np.minimum(roots[is_known], each.tracks["root"][places[is_known]])
        first: Ints = np.where(roots == NEVER, self._floor, roots) * _POSITIONS_A_MARK
        return first


def _pending_since(segment: _Segment, owners: Owners) -> Ints:
    since = np.full(len(owners.digests), NEVER)
    places, is_known = owners.find(array(segment.pending, OWNER))
    np.minimum.at(since, places[is_known], array(segment.pending, SINCE)[is_known])
    return since


def rename_in_journal(
    database: Database, step: Callable[[str], str], runner: Callable[[str], str]
) -> None:
    """Given the new name of any step, and of any runner."""
    found = database.run("SELECT number, name, columns FROM journal_logs")
    for number, name, text in found:
        new = re.sub(r"(?<![^<])[^<>:]+", lambda part: step(part[0]), name)
        columns = json.loads(text) if text else {}
        # A step that is long gone may have had the new name.
        renamed = {runner(old): stored for old, stored in columns.items() if runner(old) != old}
        columns = {old: stored for old, stored in columns.items() if runner(old) == old} | renamed
        statement = "UPDATE journal_logs SET name = ?, columns = ? WHERE number = ?"
        database.run(statement, new, text and json.dumps(columns), number)
