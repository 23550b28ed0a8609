"""The workers of a Dask scheduler, as something that calls functions."""

import asyncio
import logging
import os
import pickle
import platform
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from importlib.metadata import version
from pathlib import Path
from threading import Thread
from typing import Any

from wakeline.core.errors import CURRENT_KEY, ConfigError, RunError, WakelineError
from wakeline.core.logs import Said, say_again

CONNECT_S = 10
# A cluster may be starting its workers, or replacing one.
WITHOUT_WORKERS_S = 60
# For what takes a scheduler or worker no time.
ANSWER_S = 10
_LOOK_EVERY_S = 1
# Rows pass between them in these libraries' own forms.
_SAME_EVERYWHERE = ("wakeline", "polars")

_SAID: ContextVar[Said | None] = ContextVar("said", default=None)


class Workers:
    def __init__(self, address: str, *, is_direct: bool = False) -> None:
        """With `is_direct`, data goes to the workers without passing the scheduler."""
        from distributed import Client

        # A client that fails to connect would leave a loop of its own running.
        self._address, (loop, self._stop_loop) = address, _running_loop()
        options = {"timeout": CONNECT_S, "set_as_default": False, "direct_to_workers": is_direct}
        try:
            self._client = Client(address, loop, **options)
        except Exception as error:
            self._stop_loop()
            if not (address.startswith(("tls:", "wss:")) and isinstance(error, TypeError)):
                raise no_scheduler(address) from None
            hint = "Name the certificates in Dask's own configuration."
            raise ConfigError(f"Dask cannot use '{address}': {error}.", hint=hint) from None

    def names(self) -> dict[str, str]:
        """By its address, what to call each worker that is there now."""
        client = self._client
        with self._explained():
            if not (scheduler := client.scheduler) or client.status != "running":
                raise ConnectionError
            found = client.sync(scheduler.identity, callback_timeout=ANSWER_S)["workers"]
        names = {address: str(each["name"]) for address, each in found.items()}
        return {at: at if name == at else f"'{name}' at {at}" for at, name in names.items()}

    def count_threads(self) -> int:
        """Waits a while for a first worker."""
        deadline = time.monotonic() + WITHOUT_WORKERS_S
        with self._explained():
            while not (threads := self._client.nthreads()):
                if time.monotonic() > deadline:
                    raise RunError(f"The cluster at {self._address} has no workers.")
                time.sleep(_LOOK_EVERY_S)
        return int(sum(threads.values()))

    def check_versions(self, plugins: Collection[str]) -> None:
        for address, name in self.names().items():
            # A worker that has just died has no say.
            with suppress(OSError):
                if refusal := self.refusal(address, name, plugins):
                    raise RunError(refusal)

    def refusal(self, address: str, name: str, plugins: Collection[str]) -> str | None:
        """Why a worker cannot be used, given the packages of the plugins that it needs.

        It is asked with Python's own functions, since it may lack all of ours. Raises OSError if
        it does not answer.
        """
        for package in ("Python", *_SAME_EVERYWHERE, *plugins):
            call = (platform.python_version,) if package == "Python" else (version, package)
            own, theirs = call[0](*call[1:]), self._ask_one(address, *call)
            places = 2 if package == "Python" else None
            if str(theirs).split(".")[:places] != own.split(".")[:places]:
                has = f"{package} {theirs}" if isinstance(theirs, str) else f"no {package}"
                return (
                    f"The worker {name} has {has}, and this machine has {own}. "
                    "Install the same versions on every worker."
                )
        return None

    def blind_to(self, path: Path) -> str | None:
        """A worker that does not find a path, if any."""
        with self._explained():
            answers = self._client.run(os.path.exists, str(path), on_error="return")
        return next((worker for worker, found in answers.items() if found is False), None)

    def spread(self, jobs: Sequence[Callable[[], Any]]) -> Iterator[Any]:
        with self._explained():
            for future in self._client.map(
                attempt, [*map(packed, jobs)], pure=False, key="wakeline"
            ):
                result, said = unpacked(self._result(future))
                say_again(said)
                if isinstance(result, WakelineError):
                    raise result
                yield result

    def start_actor(self, address: str, kind: type, *arguments: object) -> Any:
        """A future, whose result must be taken while `receiving`."""
        # Ahead of the tasks of batch runs, since it needs a free thread to start.
        return self._client.submit(
            kind, *arguments, actor=True, workers=[address], pure=False, priority=1
        )

    def receiving(self) -> AbstractContextManager[None]:
        """An actor talks through the client that is current when it arrives."""
        current: AbstractContextManager[None] = self._client.as_current()
        return current

    def close(self) -> None:
        with suppress(OSError):
            self._client.close()
        self._stop_loop()

    def _ask_one(self, address: str, function: Callable[..., object], *arguments: object) -> object:
        answers = self._client.run(
            function, *arguments, workers=[address], on_error="return", callback_timeout=ANSWER_S
        )
        if isinstance(answer := answers[address], OSError):
            raise answer
        return answer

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


def _running_loop() -> tuple[Any, Callable[[], None]]:
    """An event loop on a thread of its own, and what stops it."""
    from tornado.ioloop import IOLoop

    started, stop = Future[Any](), asyncio.Event()

    async def run() -> None:
        started.set_result(IOLoop.current())
        await stop.wait()

    Thread(target=asyncio.run, args=(run(),), name="dask", daemon=True).start()
    return started.result(), partial(started.result().add_callback, stop.set)


def no_scheduler(address: str) -> RunError:
    hint = "Check the address, and that `dask scheduler` is running there."
    return RunError(f"No Dask scheduler answers at {address}.", hint=hint)


def packed(value: object) -> bytes:
    """As bytes, so that Dask's logs and dashboard show nothing of what is in it."""
    import cloudpickle

    # The newest protocol keeps arrays read-only, as kernels were compiled for.
    sent: bytes = cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return sent


def unpacked(reply: bytes) -> tuple[Any, Said]:
    """Of `attempt`: a result or a WakelineError, and what was logged."""
    result, said = pickle.loads(reply)
    return result, said


class _Listener(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if (said := _SAID.get()) is not None:
            said.append((CURRENT_KEY.get(), record.levelno, record.getMessage()))


_LISTENER = _Listener()


def attempt(job: bytes, *arguments: object) -> bytes:
    """On a worker. Errors and warnings go back to the client, which knows what to mask in them."""
    ours = logging.getLogger("wakeline")
    if _LISTENER not in ours.handlers:
        ours.addHandler(_LISTENER)
        ours.setLevel(logging.INFO)
        ours.propagate = False
    said: Said = []
    token = _SAID.set(said)
    try:
        result = pickle.loads(job)(*arguments)
    except WakelineError as error:
        result = error
    except (OSError, ImportError) as error:
        result = RunError(f"The worker on {platform.node()} failed: {error}.")
    finally:
        _SAID.reset(token)
    return packed((result, said))
