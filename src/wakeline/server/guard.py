"""The one place where roles are enforced: on every route, before anything is read."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from anyio import CancelScope
from fastapi.routing import RouteContext, iter_route_contexts
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.routing import WebSocketRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wakeline.connectors.http.routes import offered_token, unauthorised
from wakeline.server.access import People, Rule, of_server, rule_of
from wakeline.server.auditing import Audited
from wakeline.server.errors import refusal
from wakeline.workspace.editing.destinations import MAY_REDIRECT
from wakeline.workspace.people.roles import ANYONE, MAIN, Caller

_Objection = Callable[[], HTTPException | None]

_INGEST = re.compile("/ingest/[^/]+")
_LOOK_EVERY_S = 0.1
_ENDED = "The token was revoked or has expired, or its role has changed."


class Guard:
    """Holds each request to its route's rule, for as long as it lasts, and audits it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._routes: list[tuple[re.Pattern[str], set[str] | None, str, Rule]] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Rows wait for nothing. That route checks its own tokens.
        if scope["type"] == "lifespan" or _INGEST.fullmatch(scope["path"]):
            return await self._app(scope, receive, send)
        connection, method = HTTPConnection(scope), scope.get("method", "WEBSOCKET")
        people, token = of_server(connection, People), offered_token(connection)
        action, rule = self._match(scope, method)
        caller = connection.state.caller = people.identify(token) or ANYONE
        MAY_REDIRECT.set(caller.has("admin"))
        app = self._app if rule.admits(caller) else refusal(connection, _denial(caller, rule))
        is_reading = method in ("GET", "HEAD", "OPTIONS", "WEBSOCKET")
        if caller not in (ANYONE, MAIN):
            objection = partial(_objection, people, token, caller)
            if is_reading:
                app = _While(app, objection)
            else:
                receive = partial(_receive_unless, objection, receive)
        if rule.is_audited and not is_reading and caller is not ANYONE:
            app = Audited(app, people, caller, action)
        return await app(scope, receive, send)

    def _match(self, scope: Scope, method: str) -> tuple[str, Rule]:
        """The name and the rule of the route that will answer."""
        self._routes = self._routes or [
            (each.path_regex, _methods(each), each.name or "", rule_of(each))
            for each in iter_route_contexts(scope["app"].routes)
        ]
        for pattern, methods, name, rule in self._routes:
            if (methods is None or method in methods) and pattern.match(scope["path"]):
                return name, rule
        # Only those with a token learn which paths the API has.
        return "", Rule("reader" if scope["path"].startswith("/api/") else "anyone", False)


def _methods(route: RouteContext) -> set[str] | None:
    if isinstance(route.original_route, WebSocketRoute):
        return {"WEBSOCKET"}
    methods = route.methods
    return methods | {"HEAD"} if methods and "GET" in methods else methods


def _denial(caller: Caller, rule: Rule) -> HTTPException:
    if caller is ANYONE:
        return unauthorised()
    if caller.is_for_metrics:
        return HTTPException(403, "This token can only read /metrics.")
    if caller.role == "reader":
        hint = " Issue one for metrics." if rule.takes_metrics_token else ""
        return HTTPException(403, f"A read token can only read layers.{hint}")
    return HTTPException(403, f"This needs the role {rule.role}, and yours is {caller.role}.")


def _objection(people: People, token: str, caller: Caller) -> HTTPException | None:
    """None while the token stands for what it did when the request began."""
    if (now := people.identify(token)) == caller:
        return None
    return HTTPException(403, "Your role has just changed. Try again.") if now else unauthorised()


async def _receive_unless(objection: _Objection, receive: Receive) -> Message:
    """A body may take minutes to come. Once it is whole, the change is seen through."""
    message = await receive()
    if message["type"] == "http.request" and (error := objection()):
        raise error
    return message


class _While:
    """Cuts off a stream or download as soon as its caller is no longer who they were."""

    def __init__(self, app: ASGIApp, objection: _Objection) -> None:
        self._app, self._objection = app, objection

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        cut, loop, last_sent = CancelScope(), asyncio.get_running_loop(), ""

        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            timer = loop.call_later(_LOOK_EVERY_S, look)
            if self._objection():
                cut.cancel()

        async def send_if_allowed(message: Message) -> None:
            nonlocal last_sent
            if self._objection():
                cut.cancel()
                return await asyncio.sleep(0)
            last_sent = message["type"]
            return await send(message)

        timer = loop.call_later(_LOOK_EVERY_S, look)
        try:
            with cut:
                await self._app(scope, receive, send_if_allowed)
        finally:
            timer.cancel()
        # The server closes the connection of a reply that was left unfinished.
        if cut.cancel_called and not last_sent:
            await refusal(HTTPConnection(scope), self._objection() or unauthorised())(
                scope, receive, send
            )
        elif cut.cancel_called and last_sent in ("websocket.accept", "websocket.send"):
            with suppress(OSError, RuntimeError, TimeoutError):
                async with asyncio.timeout(1):
                    await send({"type": "websocket.close", "code": 1008, "reason": _ENDED})
