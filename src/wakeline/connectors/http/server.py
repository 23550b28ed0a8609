"""Uvicorn, in a thread of its own."""

import asyncio
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from threading import Thread
from typing import Any, cast

import h11
import uvicorn
from starlette.applications import Starlette
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from wakeline.connectors.http.routes import Ingest, offered_token
from wakeline.connectors.http.shortcut import as_bytes, small_request

if sys.platform == "win32":
    from asyncio import run
else:
    from uvloop import run

_MOST_CONNECTIONS = 1_000
# The places past these are kept for senders of rows, and for those with a token.
_CROWD = 850
REQUEST_HEAD_S = 30.0
_KEEP_ALIVE_S = 75
# Many clients send a head and its body apart.
_BODY_FOLLOWS_S = 0.1
_FINISH_S = 5
_UNREAD_MS = 60_000
# Clients send no more than a filter over a WebSocket.
_MOST_MESSAGE_BYTES = 2**20
_ALWAYS_ANSWERED = ("/ingest/", "/healthz")
_CROWDED = PlainTextResponse(
    "The server is busy. Try again shortly.", 503, {"Connection": "close", "Retry-After": "5"}
)


class _Protocol(H11Protocol):
    """Uvicorn would keep a place for ever for a connection that never finishes asking."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Or a client that stops reading would keep its place for as long as it liked.
        if hasattr(socket, "TCP_USER_TIMEOUT") and (link := transport.get_extra_info("socket")):
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MS)
        self._await_request()
        self._make_room()

    def data_received(self, data: bytes) -> None:
        # Any byte ends Uvicorn's own wait for the next request, also one of a refused body.
        if self.timeout_keep_alive_task:
            self._await_request()
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._set_deadline(None)
        super().connection_lost(exc)

    def handle_websocket_upgrade(self, event: h11.Request) -> None:
        self._set_deadline(None)
        super().handle_websocket_upgrade(event)

    def _make_room(self) -> None:
        """A browser keeps six connections open after a page has loaded, and can do without."""
        if (excess := len(self.connections) - _CROWD) > 0:
            idle = (
                each for each in self.connections if isinstance(each, _Protocol) and each.is_spare
            )
            for each in list(islice(idle, excess)):
                self.connections.discard(each)
                each.transport.close()

    @property
    def is_spare(self) -> bool:
        is_idle = self.timeout_keep_alive_task and not self.transport.get_write_buffer_size()
        return bool(is_idle) and _is_visitor(self.cycle.scope)

    def _await_request(self) -> None:
        self._set_deadline(self.loop.call_later(REQUEST_HEAD_S, self._close_if_still, self.cycle))

    def _set_deadline(self, timer: asyncio.TimerHandle | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = timer

    def _close_if_still(self, cycle: object) -> None:
        if self.cycle is cycle:
            self.transport.close()


class _ShortcutProtocol(_Protocol):
    """Answers small requests to /ingest itself. Uvicorn gets all other bytes, as they came."""

    # Bytes that neither has taken yet: a request short of its body, or those behind a message.
    _unread = b""
    # Whether a message is on its way to the disk.
    _owes_reply = False
    _keeps_alive = True
    # When it answered the last request, unless that was Uvicorn's.
    _answered_at: float | None = None
    _body_wait: asyncio.TimerHandle | None = None

    def __init__(self, ingest: Ingest, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._ingest = ingest

    def data_received(self, data: bytes) -> None:
        self._unread += data
        if self._owes_reply:
            self.flow.pause_reading()
        elif not self._take_shortcut():
            self._hand_on()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting_for_body()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        if self._owes_reply:
            self._keeps_alive = False
            return
        if self._unread:
            self._hand_on()
        super().shutdown()

    def _take_shortcut(self) -> bool:
        if self._answered_at is None and (
            self.conn.their_state is not h11.IDLE or self.conn.trailing_data[0]
        ):
            return False
        if len(self.connections) >= _MOST_CONNECTIONS or self.flow.write_paused:
            return False
        if not (request := small_request(data := self._unread)):
            return False
        head, start, end, self._keeps_alive = request
        if len(data) < end:
            self._body_wait = self._body_wait or self.loop.call_later(
                _BODY_FOLLOWS_S, self._hand_on
            )
            # Or its own wait for a request might end meanwhile.
            self._leave_uvicorn()
            return True
        if not self._ingest.takes(head, data[start:end], self._answer):
            return False
        self._stop_waiting_for_body()
        self._leave_uvicorn()
        self._owes_reply, self._unread = True, data[end:]
        return True

    def _answer(self, reply: Response) -> None:
        self._owes_reply = False
        if self.transport.is_closing():
            return
        self.transport.write(as_bytes(reply, self._keeps_alive, *self.server_state.default_headers))
        self._answered_at = self.loop.time()
        if not self._keeps_alive:
            self.transport.close()
        elif self._unread:
            self.flow.resume_reading()
            self.data_received(b"")

    def _leave_uvicorn(self) -> None:
        if self._answered_at is None:
            self._unset_keepalive_if_required()
            self._answered_at = self.loop.time()
            self._close_if_idle()

    def _hand_on(self) -> None:
        self._stop_waiting_for_body()
        if self._answered_at is not None:
            self._answered_at = None
            self._await_request()
        data, self._unread = self._unread, b""
        super().data_received(data)

    def _stop_waiting_for_body(self) -> None:
        if self._body_wait:
            self._body_wait.cancel()
            self._body_wait = None

    def _close_if_idle(self) -> None:
        """One timer serves many requests, as setting one for each would be slow."""
        assert self._answered_at is not None
        left = self._answered_at + _KEEP_ALIVE_S - self.loop.time()
        if left > 0 or self._owes_reply or self._unread:
            self._set_deadline(self.loop.call_later(max(left, 0.5), self._close_if_idle))
        else:
            self.transport.close()


def _is_visitor(scope: Any) -> bool:
    is_looking = scope.get("method") == "GET" and not scope["path"].startswith(_ALWAYS_ANSWERED)
    return is_looking and not offered_token(HTTPConnection(scope))


@contextmanager
def serving(app: Starlette, sock: socket.socket) -> Iterator[None]:
    """The socket already listens, so connections wait their turn while the thread starts.

    The app has its `Ingest` in `state.ingest`.
    """

    async def admitting(scope: Scope, receive: Receive, send: Send) -> None:
        is_refused = len(server.server_state.connections) > _CROWD and _is_visitor(scope)
        await (_CROWDED if is_refused else app)(scope, receive, send)

    config = uvicorn.Config(
        admitting,
        http=cast(Any, partial(_ShortcutProtocol, app.state.ingest)),
        ws="websockets-sansio",
        ws_max_size=_MOST_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        lifespan="off",
        # Its logs would show `?token=`.
        access_log=False,
        log_config=None,
        log_level="critical",
        proxy_headers=False,
        server_header=False,
        limit_concurrency=_MOST_CONNECTIONS,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_FINISH_S,
    )
    config.load()
    server = uvicorn.Server(config)

    thread = Thread(target=lambda: run(server.serve([sock])), name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
