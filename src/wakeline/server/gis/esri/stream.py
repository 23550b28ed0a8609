"""One client's WebSocket to a StreamServer."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

import orjson
from starlette.websockets import WebSocket, WebSocketDisconnect

from wakeline.core.errors import ConfigError
from wakeline.server.gis.asking import reply
from wakeline.server.gis.callers import Caller
from wakeline.server.gis.errors import RefusalError, refusal_of
from wakeline.server.gis.esri.broadcast import FAILED, TRY_AGAIN, Broadcast, Listener
from wakeline.server.gis.esri.views import View
from wakeline.server.gis.hosting import Hosting, Lanes
from wakeline.server.gis.parameters import Parameters
from wakeline.server.outbox import STALL_S
from wakeline.store.layers import Cursor, Layer

MOST_LISTENERS = 250
MOST_PUBLIC_LISTENERS = 200
# Between these, ingest and the other listeners get their turn.
_FRAMES_A_TURN = 32
_BETWEEN_FILTERS_S = 0.1
_CLOSING_S = 1.0
_LONGEST_REASON = 120
# Starlette raises the second on a socket that is already closed.
_GONE = (WebSocketDisconnect, RuntimeError, OSError)


def error_object(refusal: RefusalError) -> dict[str, Any]:
    return {"code": refusal.esri_code, "message": refusal.message, "details": []}


async def subscribe(socket: WebSocket) -> None:
    hosting = Hosting.of(socket)
    parameters = Parameters(socket.query_params.multi_items())
    view = View.asked(parameters)
    try:
        caller = hosting.identify(socket, parameters)
        lane = hosting.lanes(caller).descriptions
        lane.check_room()
        opening = partial(_open, caller, socket.path_params["name"], view)
        layer, cursor = await lane.run(opening)
        _check_room(hosting, caller)
    except Exception as error:
        refusal = refusal_of(error)
        with suppress(*_GONE):
            denial = reply({"error": error_object(refusal)}, status=refusal.status)
            await socket.send_denial_response(denial)
        return
    listener = Listener(caller)
    broadcast = Broadcast.join(hosting, layer, cursor, listener)
    try:
        await _Session(socket, hosting.lanes(caller), layer, listener, view).run()
    finally:
        broadcast.listeners.discard(listener)


def _open(caller: Caller, name: str, view: View) -> tuple[Layer, Cursor]:
    layer, info = caller.open(name)
    view.plan(info)
    return layer, layer.changes(None)[1]


def _check_room(hosting: Hosting, caller: Caller) -> None:
    """The public cannot take every place."""
    listeners = sum(len(each.listeners) for each in hosting.broadcasts.values())
    if listeners >= (MOST_LISTENERS if caller.token else MOST_PUBLIC_LISTENERS):
        raise RefusalError(429, "Too many clients are listening. Try again later.")


class _Session:
    def __init__(
        self, socket: WebSocket, lanes: Lanes, layer: Layer, listener: Listener, view: View
    ) -> None:
        self._socket, self._lanes, self._layer = socket, lanes, layer
        self._listener, self._view = listener, view
        # No feature of an old filter may follow the answer to a new one.
        self._sending = asyncio.Lock()

    async def run(self) -> None:
        with suppress(*_GONE, TimeoutError):
            await self._socket.accept()
            jobs = (self._send_rows, self._take_filters)
            tasks = [asyncio.create_task(self._ending_after(job)) for job in jobs]
            try:
                code, reason = await self._listener.ended
            finally:
                for task in tasks:
                    task.cancel()
            async with asyncio.timeout(_CLOSING_S):
                short = reason.encode()[:_LONGEST_REASON].decode(errors="ignore")
                await self._socket.close(code, short)

    async def _ending_after(self, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        try:
            await job()
        except TimeoutError:
            self._listener.end(TRY_AGAIN, "The client stopped reading.")
        except _GONE:
            self._listener.end(FAILED, "")
        except Exception as error:
            self._listener.end(FAILED, refusal_of(error).message)

    async def _send_rows(self) -> None:
        listener = self._listener
        while await listener.has_rows.wait():
            listener.has_rows.clear()
            while listener.backlog:
                async with self._sending:
                    await self._send_batch()

    async def _send_batch(self) -> None:
        if not self._listener.backlog:
            return
        encoding = self._listener.backlog.popleft().frames(self._view, self._lanes.streams)
        # One listener's leaving must not cancel what others wait for.
        frames = await asyncio.shield(encoding)
        for start in range(0, len(frames), _FRAMES_A_TURN):
            await self._send(frames.slice(start, _FRAMES_A_TURN).to_list())
            await asyncio.sleep(0)

    async def _send(self, frames: list[str]) -> None:
        async with asyncio.timeout(STALL_S):
            for frame in frames:
                await self._socket.send_text(frame)

    async def _take_filters(self) -> None:
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            view, answer = self._view, dict[str, Any]()
            text = message.get("text") or message.get("bytes") or ""
            try:
                view = await self._lanes.descriptions.run(partial(self._checked, text))
                answer["filter"] = view.filter
            except ConfigError as error:
                # With no `filter` in the answer, ArcGIS clients go on showing nothing.
                answer["error"] = error_object(refusal_of(error))
            async with self._sending:
                self._view = view
                await self._send([orjson.dumps(answer).decode()])
            await asyncio.sleep(_BETWEEN_FILTERS_S)
        raise WebSocketDisconnect

    def _checked(self, message: str | bytes) -> View:
        view = self._view.changed(message)
        view.plan(self._layer.info())
        return view
