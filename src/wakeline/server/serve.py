"""`wakeline serve`: a workspace behind a port, until it is told to stop."""

import logging
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from threading import Event

from wakeline.analytic.runs.signals import stop_on_signal
from wakeline.connectors.http import bound, url_of
from wakeline.connectors.http.server import serving
from wakeline.core.logs import heading
from wakeline.core.text import printable
from wakeline.server.app import application
from wakeline.workspace.editing.bounds import IS_TRIAL
from wakeline.workspace.workspace import Workspace

_LOOK_EVERY_S = 0.5


def where_the_token_is(url: str, workspace: Workspace) -> str:
    return f"Serving {workspace.root} at {url}\nThe token is in {workspace.secrets.token_hint}."


def serve(
    root: Path,
    host: str,
    port: int,
    greeting: Callable[[str, Workspace], str] = where_the_token_is,
    opening: Callable[[Workspace, Event], None] | None = None,
) -> None:
    """`opening` is called once it serves, and must return when its event is set."""
    with closing(Workspace(root)) as workspace, bound(host, port) as sock, stop_on_signal() as stop:
        log = logging.getLogger("wakeline")
        log.setLevel(logging.INFO)
        log.addHandler(_Log(workspace.mask))
        # Other handlers would not mask secrets.
        log.propagate = False
        workspace.start()
        with serving(application(workspace), sock):
            print(greeting(url_of(host, sock), workspace), file=sys.stderr, flush=True)
            if opening:
                opening(workspace, stop)
            # A signal may reach another thread, and its handler then waits for this one to run.
            while not stop.wait(_LOOK_EVERY_S):
                pass


class _Log(logging.Handler):
    def __init__(self, mask: Callable[[str], str]) -> None:
        super().__init__()
        self._mask = mask

    def emit(self, record: logging.LogRecord) -> None:
        # What an unsaved item has to say goes to its sender, and `mask` does not know its secrets.
        if IS_TRIAL.get():
            return
        # Indented, so that a user's text cannot pass for an entry of its own.
        text = self._mask(record.getMessage()).rstrip().replace("\n", "\n  ")
        print(printable(f"{heading(record)}{text}"), file=sys.stderr)
