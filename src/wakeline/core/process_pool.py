"""Child processes that each serve one caller at a time, and wait a while for the next."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Lock, Timer

from wakeline.core.errors import RunError

Process = subprocess.Popen[bytes]


class ProcessPool:
    """Any thread may use it."""

    def __init__(self, start: Callable[[], Process], kept_s: float) -> None:
        self._start, self._kept_s = start, kept_s
        self._running: set[Process] = set()
        # Each with the timer that will end it.
        self._idle: dict[Process, Timer] = {}
        self._lock, self._is_closed = Lock(), False

    @contextmanager
    def lend(self) -> Iterator[Process]:
        """An error inside ends the process, since part of a call may be left in its pipes."""
        process = self._take()
        try:
            yield process
        except BaseException:
            self._end(process)
            raise
        if self._kept_s:
            with self._lock:
                self._idle[process] = after(self._kept_s, lambda: self._retire(process))
        else:
            self._end(process)

    def end_idle(self) -> None:
        for process in list(self._idle):
            self._retire(process)

    def close(self) -> None:
        """Calls that are under way fail, and so do later ones."""
        with self._lock:
            self._is_closed = True
        for process in list(self._running):
            process.kill()

    def _take(self) -> Process:
        with self._lock:
            if self._is_closed:
                raise RunError("Wakeline is stopping.")
            while self._idle:
                process, retiring = self._idle.popitem()
                retiring.cancel()
                if process.poll() is None:
                    return process
                self._end(process)
            self._running.add(process := self._start())
        return process

    def _retire(self, process: Process) -> None:
        with self._lock:
            if self._idle.pop(process, None):
                self._end(process)

    def _end(self, process: Process) -> None:
        with suppress(OSError), process:
            process.kill()
        self._running.discard(process)


def after(seconds: float | None, act: Callable[[], None]) -> Timer:
    """With no `seconds`, it never acts."""
    timer = Timer(seconds or 0, act)
    timer.daemon = True
    if seconds:
        timer.start()
    return timer
