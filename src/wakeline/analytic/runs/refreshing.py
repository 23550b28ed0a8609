"""Loads a live analytic's sources again, each on a thread of its own."""

from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from threading import Event, Thread

from wakeline.analytic.planning.plan import Plan
from wakeline.core.alarms import Alarms
from wakeline.core.connector import Table
from wakeline.core.errors import WakelineError
from wakeline.core.schema import Schema
from wakeline.core.units import NEVER, SECOND


class Refresher:
    def __init__(self, plan: Plan, alarms: Alarms, wake: Callable[[], None]) -> None:
        self._plan, self._alarms, self._wake = plan, alarms, wake
        self._stop = Event()
        self._loaded: dict[str, Table] = {}
        # The sources that have been edited, each with the time, oldest first.
        self._edits = deque[tuple[int, str]]()
        for name, source in plan.definition.sources.items():
            if source.refresh:
                arguments = (self._keep_loading, name, source.refresh / SECOND)
                Thread(target=copy_context().run, args=arguments, daemon=True).start()

    def close(self) -> None:
        self._stop.set()

    def note_edit(self, name: str, time: int) -> None:
        self._edits.append((time, name))

    @property
    def next_edit(self) -> int:
        """Rows that came before this time meet the sources as they were, and no later row does."""
        return self._edits[0][0] if self._edits else NEVER

    def load_edited(self, now: int) -> bool:
        """Load what was edited by `now`. Returns whether there is anything to adopt."""
        names = set()
        while self.next_edit <= now:
            names.add(self._edits.popleft()[1])
        for name in names:
            self._load(name)
        return bool(self._loaded)

    def adopt(self, feeds: dict[str, Schema]) -> dict[str, Table]:
        """Put into the plan the sources that have changed, if the steps still work with them."""
        adopted = {}
        for name in list(self._loaded):
            new, old = self._loaded.pop(name), self._plan.tables[name]
            if not (new.schema == old.schema and new.rows.equals(old.rows)):
                try:
                    self._plan.replace(name, new)
                    self._plan.try_out(feeds)
                except WakelineError as error:
                    self._plan.replace(name, old)
                    self._failed(name, error.message)
                    continue
                adopted[name] = new
            self._alarms.end("refresh_failed", name)
        return adopted

    def _keep_loading(self, name: str, every_s: float) -> None:
        while not self._stop.wait(every_s):
            self._load(name)

    def _load(self, name: str) -> None:
        try:
            table = self._plan.load(name)
        except Exception as error:
            is_ours = isinstance(error, WakelineError)
            self._failed(name, getattr(error, "message", "") if is_ours else repr(type(error)))
            return
        if table.is_all_rejected:
            self._failed(name, f"Every row was rejected: {table.rejects['reason'][0]}")
        else:
            self._loaded[name] = table
            self._wake()

    def _failed(self, name: str, cause: str) -> None:
        cause = self._plan.definition.variables.mask(cause)
        self._alarms.start("refresh_failed", name, f"{cause} The rows from before stay in use.")
