"""What the listener answers."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping

from pydantic import JsonValue, SecretStr
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from wakeline.connectors.http.bodies import Bodies
from wakeline.connectors.http.feed import HttpFeed
from wakeline.connectors.http.tokens import matches
from wakeline.core.errors import DiskFullError, WakelineError
from wakeline.core.receiving import Inbox, OverloadedError, Receipt

log = logging.getLogger(__name__)

Endpoint = Callable[[Request], Awaitable[JSONResponse]]

INGEST = "/ingest/{name}"

_RETRY_AFTER_S = {429: 1, 503: 5, 507: 30}


def application(
    feeds: Mapping[str, tuple[HttpFeed, Inbox]], token: SecretStr, status: Callable[[], JsonValue]
) -> Starlette:
    async def report(request: Request) -> JSONResponse:
        _authorise(request, token)
        return JSONResponse(await asyncio.to_thread(status))

    routes = [
        Route(INGEST, ingesting(feeds.get, feeds.keys, token), methods=["POST"]),
        Route("/api/status", _guarded(report)),
        Route("/healthz", health),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})
    # A sender that does not follow redirects could take one for success.
    app.router.redirect_slashes = False
    return app


async def health(request: Request) -> JSONResponse:
    return JSONResponse({"status": "ok"})


def ingesting(
    find: Callable[[str], tuple[HttpFeed, Inbox | None] | None],
    names: Callable[[], Iterable[str]],
    token: SecretStr,
) -> Endpoint:
    """The endpoint of INGEST. `find` gives a stopped feed with no inbox, and must not block."""
    bodies = Bodies()

    async def ingest(request: Request) -> JSONResponse:
        feed, inbox = find(request.path_params["name"]) or (None, None)
        # Only someone with the main token learns which feeds there are.
        _authorise(request, token, feed.token if feed else None)
        if feed is None:
            raise HTTPException(404, f"There is no such feed. There are: {', '.join(names())}.")
        if inbox is None:
            raise HTTPException(503, "The feed is not running.")
        key = request.headers.get("Idempotency-Key") or None
        async with bodies.of(request) as body:
            if not body or body.isspace():
                raise HTTPException(400, "The body is empty.")
            receipt = await inbox.offer(body, key)
        return _counted(receipt, inbox)

    return _guarded(ingest)


def offered_token(connection: HTTPConnection) -> str:
    scheme, _, value = connection.headers.get("Authorization", "").partition(" ")
    is_bearer = scheme.lower() == "bearer"
    return value.strip() if is_bearer else connection.query_params.get("token", "")


def unauthorised() -> HTTPException:
    message = "The token is missing or wrong. Send `Authorization: Bearer TOKEN`."
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def _authorise(request: Request, *tokens: SecretStr | None) -> None:
    offered = offered_token(request)
    if not any(matches(offered, token) for token in tokens):
        raise unauthorised()


def _counted(receipt: Receipt, inbox: Inbox) -> JSONResponse:
    counts = {"accepted": receipt.accepted, "rejected": receipt.rejected}
    if receipt.rejected and not receipt.accepted:
        error = "No row could be accepted. The reasons are kept with the rejected rows."
        return JSONResponse({**counts, "error": error}, 422)
    if inbox.is_dry_run:
        error = "This is a dry run: the rows were read, but are not kept."
        return JSONResponse({**counts, "error": error}, 503)
    return JSONResponse(counts)


def _guarded(endpoint: Endpoint) -> Endpoint:
    """Whatever goes wrong on this side, the sender is told to try again."""

    async def guarded(request: Request) -> JSONResponse:
        try:
            return await endpoint(request)
        except HTTPException as error:
            refused = error
        except OverloadedError as error:
            refused = HTTPException(429, error.message)
        except DiskFullError:
            refused = HTTPException(507, "The disk is full. Nothing was taken.")
        except asyncio.CancelledError:
            refused = HTTPException(503, "Wakeline is stopping.")
        except Exception as error:
            cause = error.message if isinstance(error, WakelineError) else type(error).__name__
            log.error("A request failed: %s", cause)
            refused = HTTPException(503, "The request failed. Wakeline's log says why.")
        return await _refusal(request, refused)

    return guarded


async def _refusal(request: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, HTTPException)
    headers = dict(error.headers or {})
    if seconds := _RETRY_AFTER_S.get(error.status_code):
        headers["Retry-After"] = str(seconds)
    return JSONResponse({"error": error.detail}, error.status_code, headers)
