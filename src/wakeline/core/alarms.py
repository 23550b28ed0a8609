"""Trouble with the analytic itself, as opposed to events among its tracks."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from threading import Lock
from typing import Literal

from wakeline.core.clock import wall_time

log = logging.getLogger(__name__)

Trouble = Literal[
    "analytic_down",
    "run_failed",
    "feed_down",
    "cluster_down",
    "worker_refused",
    "key_field_gone",
    "field_missing",
    "field_unfit",
    "refresh_failed",
    "fences_unusable",
    "many_tracks",
    "late_rows",
    "step_failing",
    "output_stuck",
    "recipient_stuck",
    "rows_refused",
    "rows_dropped",
    "rows_stranded",
    "disk_full",
    "file_damaged",
    "clock_stepped",
]
# The cause of each trouble that an item has now.
Troubles = Mapping[tuple[Trouble, str], str]


@dataclass(frozen=True)
class Alarm:
    trouble: Trouble
    # The feed, source, step or output; "" for the analytic or its machine.
    item: str
    cause: str
    since: int


class Alarms:
    """Any thread may report at any time. Only a change reaches the log and the listeners."""

    def __init__(self, *, is_logged: bool = True) -> None:
        self._lock, self._is_logged = Lock(), is_logged
        # A full disk is one alarm, however many parts cannot write.
        self._out_of_room: set[str] = set()
        self.active: dict[tuple[Trouble, str], Alarm] = {}
        # Each is told of an alarm and whether it has started or ended, and must not block.
        self.listeners: list[Callable[[Alarm, bool], None]] = []

    def start(self, trouble: Trouble, item: str, cause: str, since: int | None = None) -> None:
        with self._lock:
            if trouble == "disk_full":
                self._out_of_room.add(item)
                item = ""
            if (trouble, item) not in self.active:
                alarm = Alarm(trouble, item, cause, since or wall_time())
                self.active[trouble, item] = alarm
                self._tell(alarm, True)

    def explain(self, trouble: Trouble, item: str, cause: str) -> None:
        """One that is on has another cause by now. Listeners hear of that with its end."""
        with self._lock:
            if (alarm := self.active.get((trouble, item))) and alarm.cause != cause:
                self.active[trouble, item] = replace(alarm, cause=cause)
                if self._is_logged:
                    log.error("%s: %s", _title(alarm), cause)

    def end(self, trouble: Trouble, item: str) -> None:
        with self._lock:
            if trouble == "disk_full":
                self._out_of_room.discard(item)
                if self._out_of_room:
                    return
                item = ""
            if alarm := self.active.pop((trouble, item), None):
                self._tell(alarm, False)

    def keep(self, kinds: Collection[Trouble], found: Troubles) -> None:
        """Of these kinds, have exactly the alarms that were found."""
        for (trouble, item), cause in found.items():
            self.start(trouble, item, cause)
        for trouble, item in list(self.active):
            if trouble in kinds and (trouble, item) not in found:
                self.end(trouble, item)

    def withdraw(self) -> None:
        """End them all, since their item has stopped. The log claims no recovery."""
        with self._lock:
            self._out_of_room.clear()
            while self.active:
                _, alarm = self.active.popitem()
                for listener in self.listeners:
                    listener(alarm, False)

    def _tell(self, alarm: Alarm, has_started: bool) -> None:
        if self._is_logged and has_started:
            log.error("%s: %s", _title(alarm), alarm.cause)
        elif self._is_logged:
            log.info("Recovered from %s.", _title(alarm))
        for listener in self.listeners:
            listener(alarm, has_started)


def _title(alarm: Alarm) -> str:
    return alarm.trouble.replace("_", " ") + (f" ({alarm.item})" if alarm.item else "")
