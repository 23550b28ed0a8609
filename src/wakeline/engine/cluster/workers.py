"""The workers of a Dask scheduler, as something that calls functions."""

import logging
import os
import pickle
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.metadata import version
from pathlib import Path
from typing import Any

from wakeline.core.errors import CURRENT_KEY, ConfigError, RunError, WakelineError, under

CONNECT_S = 10
# A cluster may be starting its workers, or replacing one.
WITHOUT_WORKERS_S = 60
_LOOK_EVERY_S = 1
# Rows pass between them in these libraries' own forms.
_SAME_EVERYWHERE = ("wakeline", "polars")

log = logging.getLogger(__name__)

# What a task has logged: the setting that it was about, its level and its text.
Said = list[tuple[tuple[str | int, ...], int, str]]
_SAID: ContextVar[Said | None] = ContextVar("said", default=None)


class Workers:
    def __init__(self, address: str) -> None:
        from distributed import Client

        self._address = address
        try:
            # Given no address, Dask would start a cluster of its own.
            if not address.strip():
                raise ValueError
            self._client = Client(address, timeout=CONNECT_S, set_as_default=False)
        except (ValueError, TypeError):
            hint = "Write it as tcp://HOST:8786."
            raise ConfigError(f"'{address}' is not a scheduler's address.", hint=hint) from None
        except (OSError, RuntimeError):
            hint = "Check the address, and that `dask scheduler` is running there."
            raise RunError(f"No Dask scheduler answers at {address}.", hint=hint) from None

    def count_threads(self) -> int:
        """Waits a while for a first worker."""
        deadline = time.monotonic() + WITHOUT_WORKERS_S
        with self._explained():
            while not (threads := self._client.nthreads()):
                if time.monotonic() > deadline:
                    raise RunError(f"The cluster at {self._address} has no workers.")
                time.sleep(_LOOK_EVERY_S)
        return int(sum(threads.values()))

    def check_versions(self) -> None:
        """With Python's own functions, since a worker may lack all of ours."""
        asked = {"Python": self._ask(platform.python_version)}
        asked |= {name: self._ask(version, name) for name in _SAME_EVERYWHERE}
        for name, answers in asked.items():
            own = version(name) if name in _SAME_EVERYWHERE else platform.python_version()
            places = 2 if name == "Python" else None
            for worker, theirs in answers.items():
                if str(theirs).split(".")[:places] != own.split(".")[:places]:
                    has = f"{name} {theirs}" if isinstance(theirs, str) else f"no {name}"
                    message = f"The worker {worker} has {has}, and this machine has {own}."
                    raise RunError(message, hint="Install the same versions on every worker.")

    def blind_to(self, path: Path) -> str | None:
        """A worker that does not find a path, if any."""
        answers = self._ask(os.path.exists, str(path))
        return next((worker for worker, found in answers.items() if found is False), None)

    def spread(self, jobs: Sequence[Callable[[], Any]]) -> Iterator[Any]:
        from distributed.protocol.pickle import dumps

        with self._explained():
            # As bytes, so that Dask's logs and dashboard show nothing of what is in them.
            sent = [dumps(job) for job in jobs]
            for future in self._client.map(_attempt, sent, pure=False, key="wakeline"):
                result, said = pickle.loads(self._result(future))
                for key, level, text in said:
                    with under(*key):
                        log.log(level, "%s", text)
                if isinstance(result, WakelineError):
                    raise result
                yield result

    def close(self) -> None:
        with suppress(OSError):
            self._client.close()

    def _ask(self, function: Callable[..., object], *arguments: object) -> dict[str, object]:
        with self._explained():
            answers = self._client.run(function, *arguments, on_error="return")
        # A worker that has just died has no say.
        return {worker: each for worker, each in answers.items() if not isinstance(each, OSError)}

    def _result(self, future: Any) -> bytes:
        while True:
            try:
                return bytes(future.result(timeout=_LOOK_EVERY_S))
            except TimeoutError:
                self.count_threads()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from distributed import KilledWorker

        try:
            yield
        except KilledWorker:
            hint = "They may be short of memory: give each about 2 GB a thread."
            raise RunError("Several workers died at the same task.", hint=hint) from None
        except (OSError, CancelledError):
            raise RunError(f"The scheduler at {self._address} was lost during the run.") from None


class _Listener(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if (said := _SAID.get()) is not None:
            said.append((CURRENT_KEY.get(), record.levelno, record.getMessage()))


_LISTENER = _Listener()


def _attempt(job: bytes) -> bytes:
    """On a worker. Errors and warnings go back to the client, which knows what to mask in them."""
    ours = logging.getLogger("wakeline")
    ours.addHandler(_LISTENER)
    ours.setLevel(logging.INFO)
    ours.propagate = False
    said: Said = []
    token = _SAID.set(said)
    try:
        result = pickle.loads(job)()
    except WakelineError as error:
        result = error
    except (OSError, ImportError) as error:
        result = RunError(f"The worker on {platform.node()} failed: {error}.")
    finally:
        _SAID.reset(token)
    return pickle.dumps((result, said))
