"""Notices that a feed's records have stopped having key fields that can be used."""

from collections.abc import Set

import polars as pl

from wakeline.core.schema import Schema
from wakeline.core.units import MINUTE

# A record with no key field at all may be a greeting or a heartbeat, unless nothing else comes.
_MOST_STRANGERS = 10
_MOST_TRACKS_AHEAD = 1_000
_AHEAD_UNTIL = 10 * MINUTE
_UNREADABLE = "Their key fields are empty, or cannot be read."


class KeyWatch:
    def __init__(self) -> None:
        # What the latest records lacked, in a sentence; "" if nothing.
        self.trouble = ""
        self._strangers = 0
        self._has_lost_position = False
        # Why the latest records that had their key fields gave no row.
        self._reason = _UNREADABLE
        # By track: how many rows in a row were dated too far ahead, when the last was, and why.
        self._ahead: dict[str, tuple[int, int, str]] = {}

    @property
    def track_trouble(self) -> str:
        """Unlike `trouble`, it leaves the other tracks' rows and timers as they are."""
        for track, (count, _, reason) in self._ahead.items():
            if count >= _MOST_STRANGERS:
                return f"The rows of the track {track!r:.60} are rejected. {reason}"
        return ""

    def saw_times(self, timely: pl.Series, early: pl.DataFrame | None, received: int) -> None:
        """Before `saw`: the tracks of rows that passed, and `track` and `reason` of the others."""
        self._reason = _UNREADABLE if early is None else early["reason"][-1]
        if early is None and not self._ahead:
            return
        ahead = {t: each for t, each in self._ahead.items() if received - each[1] < _AHEAD_UNTIL}
        if early is not None:
            tracks = early.group_by("track", maintain_order=True).agg(pl.len(), pl.last("reason"))
            for track, count, reason in tracks.head(_MOST_TRACKS_AHEAD).iter_rows():
                if track in ahead or len(ahead) < _MOST_TRACKS_AHEAD:
                    ahead[track] = count + ahead.get(track, (0,))[0], received, reason
        mended = set(timely.filter(timely.is_in(list(ahead))).unique()) if ahead else set()
        self._ahead = {track: each for track, each in ahead.items() if track not in mended}

    def saw(
        self, fields: Set[str], records: int, rows: int, before: Schema | None, after: Schema
    ) -> None:
        """Records with these fields gave this many rows, and perhaps changed the schema."""
        keys = after.keys
        needed = [name for name in (*keys.track, *keys.time, keys.id) if name]
        placing = [name for name in (keys.x, keys.y, keys.geometry) if name]
        missing = next((name for name in needed if name not in fields), None)
        if missing and fields.isdisjoint(needed + placing):
            self.saw_strangers(records, f"They have no '{missing}'.")
            return
        unplaced = next((name for name in placing if name not in fields), None)
        # Rows may come without a position, but not with new fields in its place.
        has_gained = before is not None and len(before.columns) < len(after.columns)
        self._has_lost_position = bool(unplaced) and (has_gained or self._has_lost_position)
        if missing:
            self.trouble = f"Its rows have no '{missing}', and are rejected."
        elif self._has_lost_position:
            self.trouble = f"Its rows have no '{unplaced}', and so no position."
        elif rows:
            self.trouble, self._strangers = "", 0
        else:
            self.saw_strangers(records, self._reason)

    def saw_strangers(self, count: int, reason: str) -> None:
        self._strangers += count
        if self._strangers >= _MOST_STRANGERS:
            self.trouble = f"All its messages are rejected. {reason}"
