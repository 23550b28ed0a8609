"""A worker's line to the server. Any thread may use it."""

import logging
import time
from collections.abc import Callable
from queue import SimpleQueue
from threading import Event, Lock

from wakeline.core.logs import RESTATED, item_prefix
from wakeline.workspace.worker import messages
from wakeline.workspace.worker.messages import Assignment, Go, News, Order, Reply

# With no word for this long the server stands still, and so do its feeds.
_SILENCE_S = 3.0


class Link:
    def __init__(self, assignment: Assignment, tell: Callable[[Reply], None]) -> None:
        self.assignment, self.tell = assignment, tell
        self.name = assignment.draft.file.path.stem
        self._go = SimpleQueue[Go | None]()
        self._news, self._heard_at = News(frozenset(), ()), -_SILENCE_S
        # It is to end, be it at the server's word or not.
        self.stop = Event()
        self.is_told_to_stop = self.is_moving = False
        # It has checked the analytic, or has failed to.
        self.has_checked = Event()
        # Takes secrets out of warnings. None is passed on until they are known.
        self.redact: Callable[[str], str] | None = None
        # Shows its log. A batch run sees to that itself.
        self.reporter: logging.Handler | None = None
        self.vitals: Callable[[], messages.Vitals] = messages.Vitals
        self._early: list[Order] = []
        self._handle: Callable[[Order], None] = self._keep
        self._handing = Lock()

    def warn(self, text: str) -> None:
        if not self.redact:
            return
        text = item_prefix() + self.redact(text)
        if (restated := RESTATED.get()) is not None:
            restated.append(text)
        else:
            self.tell(messages.Warned(text))

    def restate(self, topic: str, texts: list[str]) -> None:
        self.tell(messages.Restated(topic, tuple(texts)))

    def wait_for_go(self) -> Go:
        self.has_checked.set()
        self.tell(messages.Ready())
        if (go := self._go.get()) is None:
            raise KeyboardInterrupt
        return go

    def hand_orders_to(self, handle: Callable[[Order], None]) -> None:
        with self._handing:
            self._handle = handle
            for order in self._early:
                handle(order)

    def is_down(self, feed: str) -> bool:
        return feed in self._news.down or time.monotonic() - self._heard_at > _SILENCE_S

    def hear(self, order: Order) -> None:
        """It must not wait, since the process has one thread for all its workers' orders."""
        match order:
            case Go():
                self._go.put(order)
            case messages.Stop():
                self.is_told_to_stop, self.is_moving = True, order.is_moving
                self.interrupt()
            case News():
                self._news, self._heard_at = order, time.monotonic()
        with self._handing:
            self._handle(order)

    def interrupt(self) -> None:
        self.stop.set()
        self._go.put(None)

    def _keep(self, order: Order) -> None:
        if isinstance(order, messages.LoadAgain | messages.Stop):
            self._early.append(order)
