"""Runs a function in a process of its own.

On a thread, parsing a large file holds Python's lock for seconds, and live rows wait for that. Nor
can a thread be ended if it takes too long.
"""

import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any, TypeVar

from wakeline.core.errors import RunError, WakelineError
from wakeline.core.process_pool import Process, ProcessPool, after
from wakeline.core.startup import spare_the_collector

T = TypeVar("T")

# A process takes a second to start, which a smaller file is not worth.
LARGE_BYTES = 2 * 2**20


class SideProcesses:
    def __init__(
        self, work: str = "Reading the file", *, longest_s: float | None = None, kept_s: float = 0
    ) -> None:
        """`work` begins the errors. For `kept_s` after a call, its process waits for another."""
        self._work, self._longest_s = work, longest_s
        self._pool = ProcessPool(_start, kept_s)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """What it logs is logged here, and its errors are raised here."""
        level = logging.getLogger("wakeline").getEffectiveLevel()
        result: T
        with self._pool.lend() as process, self._watching(process):
            assert process.stdin
            assert process.stdout
            pickle.dump(pickle.dumps((function, arguments, level)), process.stdin)
            process.stdin.flush()
            said, result, failure = pickle.load(process.stdout)
        for record in said:
            logging.getLogger(record.name).handle(record)
        if failure:
            kind, facts = failure
            # Each kind is made with other arguments.
            error = kind.__new__(kind)
            vars(error).update(facts)
            raise error
        return result

    def close(self) -> None:
        self._pool.close()

    @contextmanager
    def _watching(self, process: Process) -> Iterator[None]:
        is_late = Event()

        def cut_off() -> None:
            is_late.set()
            process.kill()

        limit = after(self._longest_s, cut_off)
        try:
            yield
        except (OSError, EOFError, pickle.UnpicklingError):
            if is_late.is_set():
                raise RunError(f"{self._work} took more than {self._longest_s:g} s.") from None
            raise RunError(f"{self._work} ended early. It may have run out of memory.") from None
        finally:
            limit.cancel()


def _start() -> Process:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        # Ctrl-C is for the caller.
        process_group=0,
    )


def _serve() -> None:
    spare_the_collector()
    replies = os.fdopen(os.dup(1), "wb")
    # Whatever a library prints must not get into the reply.
    os.dup2(2, 1)
    log, said = logging.getLogger("wakeline"), SimpleQueue[logging.LogRecord]()
    log.addHandler(QueueHandler(said))
    calls = SimpleQueue[bytes]()
    Thread(target=_listen, args=[calls], daemon=True).start()
    while True:
        function, arguments, level = pickle.loads(calls.get())
        log.setLevel(level)
        result = failure = None
        try:
            result = function(*arguments)
        except Exception as error:
            # The words of any other may hold a secret.
            told = error if isinstance(error, WakelineError) else RunError(repr(type(error)))
            failure = type(told), vars(told)
        with suppress(BrokenPipeError):
            pickle.dump(([said.get() for _ in range(said.qsize())], result, failure), replies)
            replies.flush()


def _listen(calls: SimpleQueue[bytes]) -> None:
    """The process ends with its caller, even in the middle of a call."""
    try:
        while True:
            calls.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


if __name__ == "__main__":
    _serve()
