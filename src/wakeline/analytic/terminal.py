"""A run's dealings with its process: standard error and signals.

Both are one to a process, so the runner touches neither. Whoever starts a run sets them up.
"""

import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from wakeline.analytic.config.definition import Definition
from wakeline.core import alarms
from wakeline.core.logs import heading, is_event, printable

if TYPE_CHECKING:
    from rich.progress import Progress

# Shorter runs show no progress.
_QUIET_S = 1.0
# Where there is no terminal to draw a bar on.
_LINE_EVERY_S = 10.0
_MOST_REMEMBERED = 1_000


class Reporter(logging.Handler):
    def __init__(self, definition: Definition | None) -> None:
        """With no analytic, it is only fit to show progress."""
        super().__init__()
        self._redact = definition.redact if definition else str
        # Rows on the terminal show progress enough, and would tear a bar apart.
        outputs = definition.outputs.values() if definition else ()
        prints_rows = any(each.prints_to_stdout for each in outputs)
        self._shows_progress = not (prints_rows and sys.stdout.isatty())
        self._draws = sys.stderr.isatty()
        self._next_at = time.monotonic() + (_QUIET_S if self._draws else _LINE_EVERY_S)
        self._bar: Progress | None = None
        self._said: set[str] = set()

    def say(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        text = f"{heading(record)}{self._redact(record.getMessage())}"
        # A graph is built, and a source loaded, many times over. Trouble that returns is news.
        if record.name == alarms.__name__ or len(self._said) > _MOST_REMEMBERED:
            self._said.clear()
        if text not in self._said or is_event(record):
            self._said.add(text)
            self.say(text)

    def progress(self, done: int, total: int | None) -> None:
        if not self._shows_progress or time.monotonic() < self._next_at:
            return
        if not self._draws:
            self.say(f"{done:,} of {total:,} rows" if total else f"Rows so far: {done:,}")
            self._next_at = time.monotonic() + _LINE_EVERY_S * (1 if total else 6)
            return
        self._bar = self._bar or _new_bar()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)

    def end_progress(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


@contextmanager
def reporting(definition: Definition) -> Iterator[Reporter]:
    """Show the package's log while inside, and give errors their file and line."""
    log, reporter = logging.getLogger("wakeline"), Reporter(definition)
    level, propagate = log.level, log.propagate
    log.setLevel(level or logging.INFO)
    # Other handlers would not mask secrets.
    log.propagate = False
    log.addHandler(reporter)
    try:
        with definition.explaining():
            yield reporter
    finally:
        reporter.end_progress()
        log.removeHandler(reporter)
        log.setLevel(level)
        log.propagate = propagate


def _new_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    columns = (BarColumn(), "{task.completed:,.0f} rows", TimeRemainingColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("")
    bar.start()
    return bar


@contextmanager
def stop_on_signal(given: threading.Event | None = None) -> Iterator[threading.Event]:
    """Ctrl-C, or a request to end, lets the step in hand finish. A second one does not wait."""
    stop = given or threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def on_signal(*_: object) -> None:
        restore()
        # The code that was interrupted may hold the event's lock.
        threading.Thread(target=stop.set, daemon=True).start()

    for number in numbers:
        signal.signal(number, on_signal)
    try:
        yield stop
    finally:
        restore()
