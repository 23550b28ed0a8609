"""Loads a live analytic's sources again, each on a thread of its own."""

from collections.abc import Callable
from contextvars import copy_context
from threading import Event, Thread

from wakeline.analytic.plan import Plan
from wakeline.core.alarms import Alarms
from wakeline.core.connector import Table
from wakeline.core.errors import WakelineError
from wakeline.core.schema import Schema
from wakeline.core.units import SECOND


class Refresher:
    def __init__(self, plan: Plan, alarms: Alarms, wake: Callable[[], None]) -> None:
        self._plan, self._alarms, self._wake = plan, alarms, wake
        self._stop = Event()
        self._loaded: dict[str, Table] = {}
        # By source, what has its thread load it without waiting.
        self._asked: dict[str, Event] = {}
        for name, source in plan.definition.sources.items():
            if source.refresh:
                self._follow(name, source.refresh / SECOND)

    @property
    def has_news(self) -> bool:
        return bool(self._loaded)

    def close(self) -> None:
        self._stop.set()
        for asked in self._asked.values():
            asked.set()

    def load_now(self, name: str) -> None:
        if name not in self._asked:
            self._follow(name, None)
        self._asked[name].set()

    def adopt(self, feeds: dict[str, Schema]) -> dict[str, Table]:
        """Put into the plan the sources that have changed, if the steps still work with them."""
        adopted = {}
        for name in list(self._loaded):
            new, old = self._loaded.pop(name), self._plan.tables[name]
            if not (new.schema == old.schema and new.rows.equals(old.rows)):
                try:
                    self._plan.replace(name, new)
                    self._plan.graph(feeds)
                except WakelineError as error:
                    self._plan.replace(name, old)
                    self._failed(name, error.message)
                    continue
                adopted[name] = new
            self._alarms.end("refresh_failed", name)
        return adopted

    def _follow(self, name: str, every_s: float | None) -> None:
        self._asked[name] = Event()
        arguments = (self._keep_loading, name, every_s)
        Thread(target=copy_context().run, args=arguments, daemon=True).start()

    def _keep_loading(self, name: str, every_s: float | None) -> None:
        while True:
            self._asked[name].wait(every_s)
            self._asked[name].clear()
            if self._stop.is_set():
                return
            try:
                table = self._plan.load(name)
            except Exception as error:
                is_ours = isinstance(error, WakelineError)
                self._failed(name, getattr(error, "message", "") if is_ours else repr(type(error)))
                continue
            if table.is_all_rejected:
                self._failed(name, f"Every row was rejected: {table.rejects['reason'][0]}")
            else:
                self._loaded[name] = table
                self._wake()

    def _failed(self, name: str, cause: str) -> None:
        cause = self._plan.definition.variables.mask(cause)
        self._alarms.start("refresh_failed", name, f"{cause} The rows from before stay in use.")
