"""The earlier states of a segment's tracks, from which a replay can start.

Invariants:

- Snapshots are only added. A void is a row of the log too, and hides those of its track that were
  written before it and have a later mark. So a search goes backwards, and stops at the first fit.
- Each track has a *root*: the mark from which the journal has all its rows. Unless those are all
  that it ever had, its newest snapshot up to that mark is kept, and counts as of that mark.
- A root only moves forward, and never past a snapshot that a row in time may yet need.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wakeline.core.columns import HIDDEN, OWNER
from wakeline.core.frames import frame_of, rows_at, with_series, without
from wakeline.core.kernel import Digests, Flags, Ints, Records, frozen, ints, kernel
from wakeline.core.units import NEVER
from wakeline.engine.keyed.arrays import grown
from wakeline.store.track_log import AT, MARK, Block, Owners, TrackLog, array, in_portions, joined

# Event times: how far a track's rows and timers have come, and how far its rows alone.
REACH = f"{HIDDEN}reach"
LATEST = f"{HIDDEN}latest"
# Whether no step knows the track any more.
GONE = "gone"

# How much a silent track has given up: nothing, all before its latest row, or all but its state.
WHOLE, CUT, BARE = range(3)

# The fields' names are a stored format.
_TRACK = np.dtype(
    [
        ("owner", np.uint64),
        ("latest", np.int64),
        # The marks of its first snapshot that is kept, of its last, and of the last at which
        # `latest` had moved.
        ("born", np.int32),
        ("changed", np.int32),
        ("heard", np.int32),
        ("root", np.int32),
        # Whether it had no state at its root.
        ("is_from_start", np.bool_),
        ("is_gone", np.bool_),
        ("cut", np.int8),
    ],
    align=True,
)
_FIELDS = _TRACK.names or ()
# What one more saved frame costs, in rows, and how many are not worth a rewrite.
_ROWS_A_FRAME, _SLACK_ROWS = 200, 4_000
_BYTES_READ_AT_ONCE = 2**19
# Stands for the REACH that a void lacks.
_VOID = np.iinfo(np.int64).min

_NOBODY = Owners(np.zeros(0, np.uint64))

Places = NDArray[np.intp]
# Gives the time from which each of some tracks awaits correction, or NEVER.
Pending = Callable[[Owners], Ints]


class Snapshots:
    def __init__(self, log: TrackLog, saved: Iterable[pl.DataFrame]) -> None:
        """`saved` is what `unsaved` gave, oldest first."""
        self.log = log
        # In the order of their owners.
        self.tracks: Records = np.zeros(0, _TRACK)
        self._unsaved: list[pl.DataFrame] = []
        # The rows on disk, and those once this transaction is committed.
        self._saved_rows = self._saving_rows = 0
        if frames := list(saved):
            table = pl.concat(frames)
            self._saved_rows = self._saving_rows = table.height + _ROWS_A_FRAME * len(frames)
            newest = _newest_of_each(table)
            self.tracks = np.zeros(len(newest), _TRACK)
            for name in _FIELDS:
                self.tracks[name] = rows_at(table[name], newest).to_numpy()
        self._set_tracks(self.tracks)
        # While roots are sought: the voids that have come since.
        self._voids: list[pl.DataFrame] | None = None
        # Those that a replay has started, until it voids their later snapshots.
        self._replayed = _NOBODY

    def add(self, rows: pl.DataFrame, floor: int | None) -> None:
        """A new track has all its rows from the mark `floor`. With None, it begins here."""
        self.log.add(with_series(rows, rows[MARK].alias(AT)))
        digests, marks = array(rows, OWNER), ints(rows[MARK])
        places, is_known = self.owners.find(digests)
        if not is_known.all():
            owners, first = np.unique(digests[~is_known], return_index=True)
            new = np.zeros(len(owners), _TRACK)
            new["owner"], new["latest"], new["born"] = owners, -NEVER, marks[~is_known][first]
            new["root"] = new["born"] if floor is None else floor
            new["is_from_start"] = floor is not None
            self._insert(new)
            places = self.owners.find(digests)[0]
        latest = ints(rows[LATEST].fill_null(-NEVER) if LATEST in rows else rows[REACH])
        _note(self.tracks, frozen(places), marks, latest, frozen(array(rows, GONE)))
        self._changed(places)

    def void(self, rows: pl.DataFrame) -> None:
        places, is_known = self.owners.find(array(rows, OWNER))
        tracks, marks = self.tracks[places[is_known]], ints(rows[MARK])[is_known]
        # So that it is among its track's marks, and is found and kept with them.
        marks = np.maximum(
            marks, np.where(tracks["is_from_start"], tracks["born"] - 1, tracks["root"])
        )
        self._replayed = _NOBODY
        void = frame_of([pl.Series(OWNER, tracks["owner"].copy()), pl.Series(AT, marks)])
        self.log.add(void)
        if self._voids is not None:
            self._voids.append(void)

    def starts(self, owners: Digests, since: Ints, latest: int) -> list[pl.DataFrame]:
        """Of each track, its newest snapshot before a time and up to a mark, or else its root's."""
        places, is_known = self.owners.find(owners)
        before = np.full(len(self.tracks), NEVER)
        np.minimum.at(before, places[is_known], since[is_known])
        places = np.unique(places[is_known])
        self._replayed = Owners(self.owners.digests[places])
        found = []
        search = self._search(places, before[places], latest)
        for rows in joined(rows for part, _ in search for rows in part):
            roots = self.tracks["root"][self.owners.find(array(rows, OWNER))[0]]
            marks = pl.Series(MARK, np.maximum(ints(rows[MARK]), roots))
            found.append(with_series(without(rows, AT), marks))
        return found

    # --- Trimming.

    def move_roots(self, keep: int, marks: tuple[int, int], pending: Pending) -> Iterator[int]:
        """Over several commits. It pauses with the bytes that it has read.

        Roots move as far as the first mark. Up to the second, all changes have had snapshots.
        """
        mark, settled = marks
        tracks, self._voids = self.tracks, []
        before = np.choose(tracks["cut"], (tracks["latest"] - keep, tracks["latest"] + 1, NEVER))
        before = np.minimum(before, self._spared(self.owners, pending))
        places = np.flatnonzero((tracks["root"] < mark) & (tracks["born"] <= mark))
        for part, size in self._search(places, before[places], mark):
            for rows in part:
                self._take_roots(rows, settled, pending)
            yield size
        self._voids = None

    def needed(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Of some rows of the log."""
        places, is_known = self.owners.find(array(rows, OWNER))
        is_known[is_known] = array(rows, AT)[is_known] >= self.tracks["born"][places[is_known]] - 1
        return rows.filter(is_known)

    def cut(self, chosen: Flags, by: int) -> None:
        if len(places := np.flatnonzero(chosen & (self.tracks["cut"] < BARE))):
            self.tracks["cut"][places] = np.minimum(self.tracks["cut"][places] + by, BARE)
            self._changed(places)

    def forget(self, floor: int, pending: Pending) -> None:
        """The tracks of which nothing but the end is left."""
        tracks = self.tracks
        is_over = (tracks["cut"] == BARE) & tracks["is_gone"] & (tracks["changed"] < floor)
        if (is_over := is_over & (pending(self.owners) == NEVER)).any():
            self._unsaved.append(pl.DataFrame({"owner": tracks["owner"][is_over]}))
            self._set_tracks(tracks[~is_over])

    # --- Saving the tracks.

    @property
    def has_changes(self) -> bool:
        return bool(self._unsaved)

    def unsaved(self) -> tuple[pl.DataFrame, bool]:
        """A frame to save, and whether it takes the place of all before it."""
        is_whole = self._saved_rows > 2 * len(self.tracks) + _SLACK_ROWS
        frames = [_as_frame(self.tracks[:0]), *self._unsaved]
        frame = _as_frame(self.tracks) if is_whole else pl.concat(frames, how="diagonal")
        self._saving_rows = (0 if is_whole else self._saved_rows) + frame.height + _ROWS_A_FRAME
        return frame, is_whole

    def committed(self) -> None:
        self._unsaved, self._saved_rows = [], self._saving_rows

    def _changed(self, places: Places) -> None:
        self._unsaved.append(_as_frame(self.tracks[places]))

    def _set_tracks(self, tracks: Records) -> None:
        self.tracks, self.owners = tracks, Owners(tracks["owner"].copy())
        # The two arrays of which those are the start.
        self._room = self.tracks, self.owners.digests

    def _insert(self, new: Records) -> None:
        count = len(self.tracks) + len(new)
        if count > len(self._room[0]):
            self._room = grown(self.tracks, 2 * count), grown(self.owners.digests, 2 * count)
        self.tracks, self.owners = self._room[0][:count], Owners(self._room[1][:count])
        _merge(self.tracks, self.owners.digests, new)

    def _search(
        self, places: Places, before: Ints, mark: int
    ) -> Iterator[tuple[list[pl.DataFrame], int]]:
        """What `starts` gives, in parts, each with the bytes that were read for it.

        It finds what stood when it began, whatever is committed while it pauses.
        """
        tracks = self.tracks[places]
        owners, roots = Owners(tracks["owner"].copy()), tracks["root"].astype(np.int64)
        roots[tracks["is_from_start"]] = -1
        # The last mark that counts for each; -1 once it is found.
        limits, oldest = np.maximum(roots, mark), tracks["born"].astype(np.int64) - 1

        def choose(rows: pl.DataFrame) -> pl.DataFrame:
            at, is_wanted = owners.find(array(rows, OWNER))
            reach = rows.get_column(REACH, default=rows[AT].clear(rows.height)).fill_null(_VOID)
            given = (frozen(np.where(is_wanted, at, -1)), ints(rows[AT]), ints(reach))
            return rows_at(rows, _newest(*given, limits, frozen(before), frozen(roots)))

        def may_end_some(block: Block) -> bool:
            part = owners.within(block)
            return bool(
                ((limits[part] >= max(block.first, 0)) & (oldest[part] <= block.last)).any()
            )

        until = int(limits.max(initial=0))
        blocks = self.log.blocks_of(owners, int(oldest.min(initial=NEVER)), until)
        for portion in in_portions(filter(may_end_some, reversed(blocks)), _BYTES_READ_AT_ONCE):
            found = self.log.rows(reversed(portion), choose, backwards=True)
            yield found, sum(block.cost for block in portion)

    def _spared(self, owners: Owners, pending: Pending) -> Ints:
        """As `pending`. A device that sends its memory over and over always is, so one that has
        given up all is spared only during a replay."""
        is_bare = self.tracks["cut"][self.owners.find(owners.digests)[0]] == BARE
        return np.where(is_bare & ~self._replayed.find(owners.digests)[1], NEVER, pending(owners))

    def _take_roots(self, rows: pl.DataFrame, settled: int, pending: Pending) -> None:
        """Unless a correction has gone further back since they were sought."""
        rows = rows.select(OWNER, MARK, REACH).sort(OWNER)
        owners, marks = Owners(array(rows, OWNER)), ints(rows[MARK])
        stands = ints(rows[REACH]) < self._spared(owners, pending)
        for void in self._voids or ():
            at, is_found = owners.find(array(void, OWNER))
            stands[at[is_found & (array(void, AT) < marks[at])]] = False
        places, tracks = self.owners.find(owners.digests[stands])[0], self.tracks
        marks, is_at_rest = marks[stands], pending(owners)[stands] == NEVER
        # A track's last snapshot is as true of any later mark.
        is_last = is_at_rest & (tracks["changed"][places] <= marks)
        roots = np.where(is_last, np.maximum(marks, settled), marks)
        moves = (roots > tracks["root"][places]) | tracks["is_from_start"][places]
        if len(places := places[moves]):
            tracks["root"][places], tracks["born"][places] = roots[moves], marks[moves]
            tracks["is_from_start"][places] = False
            self._changed(places)


def _newest_of_each(saved: pl.DataFrame) -> Places:
    """By owner, but for those that are forgotten. Polars' `unique` takes far more memory."""
    owners = array(saved, "owner")
    order = np.argsort(owners, kind="stable")
    owners, is_last = owners[order], saved["latest"].is_not_null().to_numpy()[order]
    is_last[:-1] &= owners[:-1] != owners[1:]
    newest: Places = order[is_last]
    return newest


def _as_frame(tracks: Records) -> pl.DataFrame:
    return frame_of(pl.Series(name, tracks[name].copy()) for name in _FIELDS)


@kernel
def _merge(tracks: Records, owners: Digests, new: Records) -> None:
    """In the order of their owners. The first two have room for the new at their end."""
    old = len(tracks) - len(new) - 1
    for at in range(len(new) - 1, -1, -1):
        while old >= 0 and owners[old] > new[at]["owner"]:
            tracks[old + at + 1], owners[old + at + 1] = tracks[old], owners[old]
            old -= 1
        tracks[old + at + 1], owners[old + at + 1] = new[at], new[at]["owner"]


@kernel
def _note(tracks: Records, places: Ints, marks: Ints, latest: Ints, gone: Flags) -> None:
    for row in range(len(places)):
        track = tracks[places[row]]
        # No step knows the latest time of a track that is gone.
        if latest[row] > track["latest"] and not (gone[row] and track["latest"] > -NEVER):
            track["latest"], track["heard"], track["cut"] = latest[row], marks[row], WHOLE
        if track["is_from_start"]:
            track["born"] = min(track["born"], marks[row])
        track["changed"], track["is_gone"] = marks[row], gone[row]


@kernel
def _newest(
    places: Ints, marks: Ints, reach: Ints, limits: Ints, before: Ints, roots: Ints
) -> Ints:
    """The rows of a block that end their track's search."""
    found, count = np.empty(len(places), np.int64), 0
    for row in range(len(places) - 1, -1, -1):
        track = places[row]
        if track < 0 or marks[row] > limits[track]:
            continue
        if reach[row] == _VOID:
            limits[track] = marks[row]
        elif reach[row] < before[track] or marks[row] <= roots[track]:
            found[count], limits[track] = row, -1
            count += 1
    return found[:count]
