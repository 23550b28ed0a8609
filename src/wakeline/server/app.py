"""All that `wakeline serve` answers."""

from functools import partial
from importlib.metadata import version
from typing import Any, cast

from fastapi import APIRouter, Depends, FastAPI
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.routing import Route

from wakeline.connectors.http import HttpFeed
from wakeline.connectors.http.routes import INGEST, health, ingesting
from wakeline.core.receiving import Inbox
from wakeline.server import console, gis, metrics
from wakeline.server.access import needs_main_token
from wakeline.server.api import (
    components,
    credentials,
    data,
    drafts,
    fences,
    items,
    layers,
    live,
    running,
    set_aside,
)
from wakeline.server.description import completed
from wakeline.server.errors import FAILURES, HANDLERS
from wakeline.server.gate import Gate
from wakeline.workspace.workspace import Workspace

# `items` comes last, since its /api/{kind} would take in the others.
_UNDER_THE_MAIN_TOKEN = (
    *(components, credentials, data, drafts, layers, live, fences, running, set_aside, items),
    metrics,
)


def application(workspace: Workspace) -> FastAPI:
    app = _described()
    app.state.workspace = workspace
    ingest = ingesting(partial(_receiver, workspace), workspace.feed_names, workspace.secrets.token)
    # First, and a plain route: rows must not wait for FastAPI to find and solve anything.
    app.router.routes.insert(0, Route(INGEST, ingest, methods=["POST"]))
    app.add_route("/healthz", health, include_in_schema=False)
    app.add_middleware(Gate)
    console.mount(app)
    return app


def openapi() -> dict[str, Any]:
    """What /openapi.json serves. It needs no workspace."""
    return completed(_described().openapi())


def _receiver(workspace: Workspace, name: str) -> tuple[HttpFeed, Inbox | None] | None:
    if workspace.is_unknowable(name):
        # A sender that is refused its token, or told of no such feed, drops its rows.
        raise HTTPException(503, "The feed is not running.")
    return workspace.receiver(name)


def _described() -> FastAPI:
    app = FastAPI(
        title="Wakeline",
        version=version("wakeline"),
        openapi_url=None,
        exception_handlers=cast(Any, HANDLERS),
        generate_unique_id_function=_operation_id,
        # A sender that does not follow redirects could take one for success.
        redirect_slashes=False,
    )
    own = APIRouter()

    @own.get("/openapi.json", include_in_schema=False)
    def description() -> JSONResponse:
        return JSONResponse(completed(app.openapi()))

    app.include_router(layers.reading, responses=FAILURES)
    for router in (own, *(module.router for module in _UNDER_THE_MAIN_TOKEN)):
        app.include_router(router, dependencies=[Depends(needs_main_token)], responses=FAILURES)
    app.include_router(gis.router, include_in_schema=False)
    return app


def _operation_id(route: APIRoute) -> str:
    return route.name
