"""The entry point of a workers' process, and all in it that is the whole process's and not one
analytic's: signals, standard error, the log's handlers, the clock, and the way that it ends.

This module is imported before the process ignores Ctrl-C, so it loads the rest late.
"""

import faulthandler
import io
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from threading import Lock, local
from typing import TYPE_CHECKING

from wakeline.core import alarms, clock, logs
from wakeline.core.startup import importing, spare_the_collector
from wakeline.workspace.worker import memory

if TYPE_CHECKING:
    from wakeline.workspace.worker.crew import Crew

# A thread that computes keeps one that has a row to pass on waiting this long, at each of its calls
# to the system. Python's own is 5 ms.
_SWITCH_INTERVAL_S = 0.001
# Each analytic has some twenty open, and many systems start a process with room for 256 or 1,024.
_OPEN_FILES = 10_000


def main(pipe: Connection, last_words: Connection, is_shared: bool) -> None:
    """If it crashes, `last_words` gets the traceback of the thread that did."""
    # Ctrl-C reaches every process in the terminal, and the server decides who stops when.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        _set_up_files(pipe, last_words)
    if is_shared:
        memory.be_thrifty()
    spare_the_collector()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    clock.inherit()
    with importing():
        from wakeline.workspace.worker.crew import Crew

    crew = Crew(pipe, is_shared=is_shared)
    sys.stderr = _Labelled(lambda: f"[{link.name}] " if (link := crew.current) else "")
    log = logging.getLogger("wakeline")
    log.setLevel(logging.INFO)
    # Other handlers would not mask secrets.
    log.propagate = False
    log.addHandler(_Log(crew))
    logs.ON_RESTATED.append(crew.restate)
    crew.work()


def _set_up_files(pipe: Connection, last_words: Connection) -> None:
    import resource

    # The server learns of a process's death when the pipe closes. A program that a `python` step
    # has started would hold it open.
    for each in (pipe, last_words):
        os.set_inheritable(each.fileno(), False)
    os.register_at_fork(after_in_child=pipe.close)
    faulthandler.enable(last_words.fileno(), all_threads=False)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


class _Labelled(io.TextIOBase):
    """Workers share the server's standard error, so each line says whose it is."""

    def __init__(self, label: Callable[[], str]) -> None:
        self._label, self._stream = label, sys.stderr
        self._begun, self._lock = local(), Lock()

    def write(self, text: str) -> int:
        *lines, self._begun.text = (getattr(self._begun, "text", "") + text).split("\n")
        with self._lock:
            self._stream.write("".join(f"{self._label()}{line}\n" for line in lines))
            self._stream.flush()
        return len(text)


class _Log(logging.Handler):
    """Shows each record as its own worker's, and passes warnings on for that one's status."""

    def __init__(self, crew: "Crew") -> None:
        super().__init__()
        self._crew, self._pid = crew, os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        if not (link := self._crew.current):
            text = logs.heading(record) + self._crew.redact(record.getMessage())
            print(logs.printable(text), file=sys.stderr)
            return
        if link.reporter:
            link.reporter.handle(record)
        # Alarms have their own place in the status, and a fork of this process has no pipe.
        is_warning = record.levelno >= logging.WARNING and record.name != alarms.__name__
        if is_warning and not logs.is_event(record) and os.getpid() == self._pid:
            link.warn(record.getMessage())
