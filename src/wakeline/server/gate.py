"""What a request to the API must pass before any of it is parsed."""

import orjson
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wakeline.connectors.http.bodies import chunks_of
from wakeline.server.access import needs_any_token, needs_main_token
from wakeline.server.errors import refusal

MOST_BYTES = 8 * 2**20
MOST_LEVELS = 50

_HEADERS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]


class Gate:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith("/api/"):
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        is_reading = request.method in ("GET", "HEAD")
        is_upload = request.method == "PUT" and scope["path"].startswith("/api/data/")
        try:
            await (needs_any_token if is_reading else needs_main_token)(request)
            if not is_reading and not is_upload:
                receive = _replaying(await _checked_body(request), receive)
                # It is JSON, though `curl -d` calls it a form.
                MutableHeaders(scope=scope)["Content-Type"] = "application/json"
        except HTTPException as error:
            return await refusal(request, error)(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        return await self._app(scope, receive, send_with_headers)


async def _checked_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"The body is over the limit of {MOST_BYTES >> 20} MiB.")
    if int(request.headers.get("Content-Length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in chunks_of(request):
        body += chunk
        if len(body) > MOST_BYTES:
            raise too_large
    try:
        # Stricter than the parser behind it, which lets NaN and half a surrogate pair through.
        level = [orjson.loads(body)] if body else []
    except orjson.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise HTTPException(400, f"The body is not JSON: {error.msg}, at {where}.") from None
    for _ in range(MOST_LEVELS):
        nested = (each for each in level if isinstance(each, dict | list))
        level = [v for each in nested for v in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise HTTPException(422, f"The body is nested more than {MOST_LEVELS} levels deep.")
    return bytes(body)


def _replaying(body: bytes, receive: Receive) -> Receive:
    waiting: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return waiting.pop() if waiting else await receive()

    return replay
