"""`wakeline serve`: a workspace behind a port, with all the routes that it answers."""

import logging
import re
import socket
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib.metadata import version
from pathlib import Path
from threading import Event
from typing import Any, cast
from urllib.parse import urlencode

from fastapi import APIRouter, FastAPI
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.routing import Route

from wakeline.analytic.terminal import stop_on_signal
from wakeline.connectors.http import bound, url_of
from wakeline.connectors.http.routes import INGEST, Ingest, health
from wakeline.connectors.http.server import serving
from wakeline.core.logs import heading, printable
from wakeline.core.startup import keep_pauses_short
from wakeline.plugin.inputs import Feed
from wakeline.plugin.receiving import Inbox
from wakeline.server import basemap, console, gis, metrics
from wakeline.server.access import needs, public
from wakeline.server.api import (
    alerts,
    components,
    credentials,
    data,
    dead_letter,
    drafts,
    fences,
    items,
    layers,
    live,
    maps,
    people,
    session,
    trials,
)
from wakeline.server.errors import FAILURES, HANDLERS
from wakeline.server.gate import Gate
from wakeline.server.guard import Guard
from wakeline.workspace.editing.bounds import IS_TRIAL
from wakeline.workspace.people.settings import settings_or_defaults
from wakeline.workspace.workspace import Workspace

# Each says which role it needs.
_ROUTERS = (
    *(session.router, people.router, layers.reading),
    *(each.router for each in (components, credentials, data, drafts, layers, live, fences)),
    *(items.analytics, dead_letter.router, metrics.router),
    alerts.router,
    *(basemap.router, basemap.showing),
    maps.router,
    trials.router,
    # Last, since its /api/{kind} would take in the others.
    items.router,
)
_LOOK_EVERY_S = 0.5
# A server listens there, but no browser opens it.
_ANY_HOST = re.compile(r"(?<=//)(0\.0\.0\.0|\[::\])(?=:)")


def _default_greeting(url: str, workspace: Workspace) -> str:
    lines = [
        f"Serving {workspace.root} at {url}",
        f"The token is in {workspace.secrets.token_hint}.",
    ]
    # Anything else may be a log.
    if sys.stderr.isatty():
        lines.append(f"To sign in, open {signing_in(url, workspace)}")
    return "\n".join(lines)


def signing_in(url: str, workspace: Workspace) -> str:
    """The address that signs in with the main token."""
    query = urlencode({"token": workspace.secrets.token.get_secret_value()})
    return f"{_ANY_HOST.sub('localhost', url)}/?{query}"


def serve(
    root: Path,
    host: str,
    port: int,
    greeting: Callable[[str, Workspace], str] = _default_greeting,
    opening: Callable[[Workspace, Event], None] | None = None,
) -> None:
    """`opening` is called once it serves, and must return when its event is set."""
    with closing(Workspace(root)) as workspace, bound(host, port) as sock, stop_on_signal() as stop:
        log = logging.getLogger("wakeline")
        log.setLevel(logging.INFO)
        log.addHandler(_Log(workspace.redact))
        # Other handlers would not mask secrets.
        log.propagate = False
        url = url_of(host, sock)

        def address() -> str:
            """Never from a request, whose `Host` anyone can write."""
            given = settings_or_defaults(workspace.root, workspace.environment()).address
            return given or _ANY_HOST.sub(socket.gethostname(), url)

        workspace.alerts.address = address
        workspace.start()
        # So that a mistake in workspace.yaml shows now.
        address()
        with serving(application(workspace), sock):
            keep_pauses_short()
            print(greeting(url, workspace), file=sys.stderr, flush=True)
            if opening:
                opening(workspace, stop)
            # A signal may reach another thread, and its handler then waits for this one to run.
            while not stop.wait(_LOOK_EVERY_S):
                pass


class _Log(logging.Handler):
    def __init__(self, redact: Callable[[str], str]) -> None:
        super().__init__()
        self._redact = redact

    def emit(self, record: logging.LogRecord) -> None:
        # What an unsaved item has to say goes to its sender. Its secrets are unknown here.
        if IS_TRIAL.get():
            return
        # Indented, so that a user's text cannot pass for an entry of its own.
        text = self._redact(record.getMessage()).rstrip().replace("\n", "\n  ")
        print(printable(f"{heading(record)}{text}"), file=sys.stderr)


# Routes


def application(workspace: Workspace) -> FastAPI:
    app = _documented_app()
    app.state.workspace = workspace
    ingest = Ingest(partial(_receiver, workspace), workspace.feed_names, workspace.secrets.token)
    app.state.ingest = ingest
    # First, and a plain route: rows must not wait for FastAPI to find and solve anything.
    endpoint = public(partial(Ingest.endpoint, ingest))
    app.router.routes.insert(0, Route(INGEST, endpoint, methods=["GET", "POST"], name="ingest"))
    app.add_route("/healthz", public(health), include_in_schema=False)
    app.add_middleware(Gate)
    app.add_middleware(Guard)
    console.mount(app)
    return app


def openapi() -> dict[str, Any]:
    """What /openapi.json serves. It needs no workspace."""
    return _completed(_documented_app().openapi())


def _receiver(workspace: Workspace, name: str) -> tuple[Feed, Inbox | None] | None:
    if workspace.is_unknowable(name):
        # A sender that is refused its token, or told of no such feed, drops its rows.
        raise HTTPException(503, "The feed is not running.")
    return workspace.receiver(name)


def _documented_app() -> FastAPI:
    app = FastAPI(
        title="Wakeline",
        version=version("wakeline"),
        openapi_url=None,
        exception_handlers=cast(Any, HANDLERS),
        generate_unique_id_function=_operation_id,
        # A sender that does not follow redirects could take one for success.
        redirect_slashes=False,
    )
    own = APIRouter(dependencies=[needs("viewer")])

    @own.get("/openapi.json", include_in_schema=False)
    def description() -> JSONResponse:
        return JSONResponse(_completed(app.openapi()))

    for router in (own, *_ROUTERS):
        app.include_router(router, responses=FAILURES)
    app.include_router(gis.router, include_in_schema=False)
    return app


def _operation_id(route: APIRoute) -> str:
    return route.name


# What /openapi.json says of tokens, and of the routes that FastAPI does not see


_TEXT = {"type": "string"}


_COUNTS = {"accepted": {"type": "integer"}, "rejected": {"type": "integer"}}


def _reply(description: str, **properties: Any) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"description": description, "content": {"application/json": {"schema": schema}}}


_INGEST = {
    "operationId": "ingest",
    "tags": ["rows"],
    "summary": "Send rows to an `http` feed",
    "description": "The feed's own `token` works here, as does the main token. "
    "A query or a form is one row, and may also come as a GET.",
    "parameters": [
        {"name": "name", "in": "path", "required": True, "schema": _TEXT},
        {
            "name": "Idempotency-Key",
            "in": "header",
            "description": "A request that repeats a key adds nothing.",
            "schema": _TEXT,
        },
    ],
    "requestBody": {
        "description": "Rows in the feed's format, as they are or packed with gzip.",
        "required": False,
        "content": {
            "application/json": {"schema": {}},
            "application/octet-stream": {"schema": {**_TEXT, "format": "binary"}},
        },
    },
    "responses": {
        "200": _reply("The accepted rows are safely on disk.", **_COUNTS),
        "422": _reply("Every row was rejected.", **_COUNTS, error=_TEXT),
        "429": _reply("The server cannot keep up. Send it again after `Retry-After`.", error=_TEXT),
        "4XX": _reply("The request is refused.", error=_TEXT),
        "5XX": _reply("The feed is stopped, or the disk full. Send it again later.", error=_TEXT),
    },
}


_HEALTH = {
    "operationId": "health",
    "tags": ["status"],
    "summary": "Whether the server answers",
    "security": [],
    "responses": {"200": _reply("It does.", status=_TEXT)},
}


def _completed(described: dict[str, Any]) -> dict[str, Any]:
    bearer = {"token": {"type": "http", "scheme": "bearer"}}
    return described | {
        "paths": {INGEST: {"post": _INGEST}, **described["paths"], "/healthz": {"get": _HEALTH}},
        "components": {**described["components"], "securitySchemes": bearer},
        "security": [{"token": []}],
    }
