"""What the listener answers: `/ingest`, the status and the health check.

A sender is told of success only once its rows are on disk. Bodies are read within limits of size,
time and memory.
"""

import asyncio
import gzip
import io
import logging
import zlib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import lru_cache, partial

from pydantic import JsonValue, SecretStr
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from wakeline.connectors.http import trackers
from wakeline.connectors.http.heads import Head, password_in, token_in
from wakeline.connectors.http.tokens import matches
from wakeline.core.errors import DiskFullError
from wakeline.formats.decoders.packing import GZIP
from wakeline.formats.decoders.payload import MAX_MESSAGE_BYTES
from wakeline.plugin import Feed, Inbox, WakelineError
from wakeline.plugin.receiving import OverloadedError, Receipt

log = logging.getLogger(__name__)

MOST_BYTES = MAX_MESSAGE_BYTES
# Of all requests in hand.
MOST_BYTES_HELD = 4 * MAX_MESSAGE_BYTES
SILENCE_S = 30.0
_LONGEST_UPLOAD_S = 600.0
_STEP = 2**16

INGEST = "/ingest/{name}"

# Is given the reply to a request, in a later turn of the event loop.
Send = Callable[[JSONResponse], None]

_RETRY_AFTER_S = {429: 1, 503: 5, 507: 30}


class _Bodies:
    """Counts the bytes of all requests in hand. Not thread-safe."""

    def __init__(self) -> None:
        self._held = 0

    def is_ready(self, body: bytes) -> bool:
        """Whether a body that is whole is within the limits, with no need to unpack it."""
        return len(body) <= min(MOST_BYTES, MOST_BYTES_HELD - self._held) and body[:2] != GZIP

    @asynccontextmanager
    async def of(self, request: Request) -> AsyncIterator[bytes]:
        """The body as it was sent, which counts as held while inside."""
        if request.headers.get("Content-Encoding", "").lower() not in ("", "gzip", "identity"):
            raise HTTPException(415, "Send the body as it is, or packed with gzip.")
        _check_size(int(request.headers.get("Content-Length", 0)))
        chunks, size = [], 0
        try:
            async for chunk in chunks_of(request):
                size += len(chunk)
                self._held += len(chunk)
                _check_size(size)
                if self._held > MOST_BYTES_HELD:
                    raise HTTPException(429, "Too many large requests are in hand.")
                chunks.append(chunk)
            body = b"".join(chunks)
            chunks.clear()
            if body.startswith(GZIP):
                await asyncio.to_thread(_check_unpacked_size, body)
            yield body
        finally:
            self._held -= size


async def chunks_of(request: Request) -> AsyncIterator[bytes]:
    """The body as it arrives, unless its sender stalls."""
    stream, clock = request.stream(), asyncio.get_running_loop().time
    deadline = clock() + _LONGEST_UPLOAD_S
    while True:
        try:
            async with asyncio.timeout_at(min(clock() + SILENCE_S, deadline)):
                chunk = await anext(stream, None)
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, "The body did not arrive.", {"Connection": "close"}) from None
        if chunk is None:
            return
        yield chunk


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        limit = f"{MOST_BYTES:,} bytes, as sent or unpacked"
        raise HTTPException(413, f"The body is over the limit of {limit}. Send it in parts.")


def _check_unpacked_size(body: bytes) -> None:
    """Keeps nothing. Damage is left for the decoder, which rejects it with a reason."""
    size = 0
    with suppress(OSError, EOFError, zlib.error), gzip.open(io.BytesIO(body)) as file:
        while piece := file.read(_STEP):
            size += len(piece)
            _check_size(size)


def application(
    feeds: Mapping[str, tuple[Feed, Inbox]], token: SecretStr, status: Callable[[], JsonValue]
) -> Starlette:
    async def report(request: Request) -> JSONResponse:
        try:
            if not matches(offered_token(request), token):
                raise unauthorised()
            return JSONResponse(await asyncio.to_thread(status))
        except (Exception, asyncio.CancelledError) as error:
            return _refusal(error)

    ingest = Ingest(feeds.get, feeds.keys, token)
    routes = [
        Route(INGEST, ingest.endpoint, methods=["GET", "POST"]),
        Route("/api/status", report),
        Route("/healthz", health),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refusing})
    app.state.ingest = ingest
    # A sender that does not follow redirects could take one for success.
    app.router.redirect_slashes = False
    return app


async def health(request: Request) -> JSONResponse:
    return JSONResponse({"status": "ok"})


class Ingest:
    """What answers INGEST. For one event loop."""

    def __init__(
        self,
        find: Callable[[str], tuple[Feed, Inbox | None] | None],
        names: Callable[[], Iterable[str]],
        token: SecretStr,
    ) -> None:
        """`find` gives a stopped feed with no inbox, and must not block."""
        self._find, self._names, self._token = find, names, token
        self._bodies = _Bodies()

    async def endpoint(self, request: Request) -> JSONResponse:
        name, query = request.path_params["name"], request.scope["query_string"]
        head = Head(request.method, name, query, request.headers)
        try:
            admitted = self._admitted(head)
            async with self._bodies.of(request) as body:
                reply = asyncio.Future[JSONResponse]()
                _offer(head, body, admitted, reply.set_result)
                return await asyncio.shield(reply)
        except (Exception, asyncio.CancelledError) as error:
            return _refusal(error, head)

    def takes(self, head: Head, body: bytes, send: Send) -> bool:
        """For a request that is whole. If not, nothing was done, and it is for `endpoint`."""
        if not self._bodies.is_ready(body):
            return False
        try:
            _offer(head, body, self._admitted(head), send)
        except Exception:
            return False
        return True

    def _admitted(self, head: Head) -> tuple[Feed, Inbox, str]:
        """With the token that opened it."""
        feed, inbox = self._find(head.feed) or (None, None)
        # Only someone with the main token learns which feeds there are.
        accepted = _accepted_token(head, self._token, feed.ingest_token if feed else None)
        if feed is None:
            names = ", ".join(self._names())
            raise HTTPException(404, f"There is no such feed. There are: {names}.")
        if inbox is None:
            raise HTTPException(503, "The feed is not running.")
        return feed, inbox, accepted


def _offer(head: Head, body: bytes, admitted: tuple[Feed, Inbox, str], send: Send) -> None:
    feed, inbox, token = admitted
    message = trackers.message_of(head, body, token, has_format=feed.format not in (None, "form"))
    if head.method == "HEAD" or (head.method == "GET" and not message):
        refusal = "Send a row in the query of a GET, or rows in the body of a POST."
        raise HTTPException(405, refusal, {"Allow": "GET, POST"})
    answer = partial(_reply, send, head, message, inbox.is_dry_run)
    if message is trackers.NO_ROWS or (not message and trackers.is_owntracks(head)):
        asyncio.get_running_loop().call_soon(answer, Receipt(0, 0))
    elif message:
        inbox.offer(message, head.headers.get("idempotency-key") or None, answer)
    else:
        raise HTTPException(400, "The body is empty.")


def _reply(
    send: Send, head: Head, message: bytes, is_dry_run: bool, result: Receipt | BaseException
) -> None:
    if not isinstance(result, Receipt):
        return send(_refusal(result, head))
    is_refused = result.rejected > 0 and not trackers.sends_again(head, message)
    is_owntracks = trackers.is_owntracks(head)
    return send(_counted(result.accepted, result.rejected, is_refused, is_dry_run, is_owntracks))


def offered_token(connection: HTTPConnection) -> str:
    return token_in(connection.headers.get("Authorization", ""), connection.scope["query_string"])


def unauthorised() -> HTTPException:
    message = "The token is missing or wrong. Send `Authorization: Bearer TOKEN`."
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def _accepted_token(head: Head, main: SecretStr, own: SecretStr | None) -> str:
    """Only here may it be a password, as a browser that knows one sends it unasked."""
    authorization = head.headers.get("authorization", "")
    if matches(offered := token_in(authorization, head.query), own, main):
        return offered
    if matches(offered := password_in(authorization), own, main):
        return offered
    # Some apps send their password only when they are asked for it.
    challenges = {"WWW-Authenticate": 'Basic realm="ingest", Bearer'}
    raise HTTPException(401, unauthorised().detail, challenges)


@lru_cache(64)
def _counted(
    accepted: int, rejected: int, is_refused: bool, is_dry_run: bool, is_owntracks: bool
) -> JSONResponse:
    counts: dict[str, JsonValue] = {"accepted": accepted, "rejected": rejected}
    if rejected and not accepted:
        counts["error"] = "No row could be accepted. The reasons are kept with the rejected rows."
        if is_refused:
            return JSONResponse(counts, 422)
    if is_dry_run:
        error = "This is a dry run: the rows were read, but are not kept."
        return JSONResponse({**counts, "error": error}, 503)
    # OwnTracks reads the reply as a list of messages for the phone.
    return JSONResponse([] if is_owntracks else counts, headers={"Cache-Control": "no-store"})


def _as_http(error: BaseException) -> HTTPException:
    """Whatever goes wrong on this side, the sender is told to try again."""
    match error:
        case HTTPException():
            return error
        case OverloadedError():
            return HTTPException(429, error.message)
        case DiskFullError():
            return HTTPException(507, "The disk is full. Nothing was taken.")
        case asyncio.CancelledError():
            return HTTPException(503, "Wakeline is stopping.")
    cause = error.message if isinstance(error, WakelineError) else type(error).__name__
    log.error("A request failed: %s", cause)
    return HTTPException(503, "The request failed. Wakeline's log says why.")


def _refusal(cause: BaseException, head: Head | None = None) -> JSONResponse:
    error = _as_http(cause)
    headers = dict(error.headers or {})
    if seconds := _RETRY_AFTER_S.get(error.status_code):
        headers["Retry-After"] = str(seconds)
    # OwnTracks for iOS drops a position on any 4xx.
    is_dropped = error.status_code in (408, 429) and head and trackers.is_owntracks(head)
    return JSONResponse({"error": error.detail}, 503 if is_dropped else error.status_code, headers)


async def _refusing(request: Request, error: Exception) -> JSONResponse:
    return _refusal(error)
