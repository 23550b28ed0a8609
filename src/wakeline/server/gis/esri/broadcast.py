"""One reader of a layer's new rows, for all who listen to it."""

import asyncio
from collections import deque
from collections.abc import MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

import polars as pl

from wakeline.core.schema import fitted
from wakeline.server.gis.callers import Caller
from wakeline.server.gis.errors import refusal_of
from wakeline.server.gis.esri.views import View
from wakeline.server.gis.hosting import Hosting, Lane
from wakeline.server.publication import is_public
from wakeline.store.layers import NUMBER, Cursor, Layer, LayerInfo, NoSuchLayerError

# WebSocket close codes.
FORBIDDEN, FAILED, TRY_AGAIN = 1008, 1011, 1013

MOST_ROWS_BEHIND = 100_000
MOST_BYTES_BEHIND = 64 * 2**20
_ROWS_A_READ = 2_000
_POLL_S = 0.1


@dataclass
class Batch:
    """Listeners share it. Those with the same view share its text, while one is sending that."""

    rows: pl.DataFrame
    info: LayerInfo
    size: int
    _frames: MutableMapping[View, asyncio.Task[pl.Series]] = field(
        default_factory=WeakValueDictionary
    )

    def frames(self, view: View, lane: Lane) -> asyncio.Task[pl.Series]:
        if (task := self._frames.get(view)) is None:
            work = partial(view.frames, self.rows, self.info)
            task = self._frames[view] = asyncio.create_task(lane.run(work))
        return task


class Listener:
    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.backlog: deque[Batch] = deque()
        self.has_rows = asyncio.Event()
        # The close code and the reason.
        self.ended: asyncio.Future[tuple[int, str]] = asyncio.Future()

    def offer(self, batch: Batch) -> None:
        rows = sum(each.rows.height for each in self.backlog)
        if rows > MOST_ROWS_BEHIND or sum(each.size for each in self.backlog) > MOST_BYTES_BEHIND:
            self.end(TRY_AGAIN, "The client fell too far behind.")
        elif not self.ended.done():
            self.backlog.append(batch)
            self.has_rows.set()

    def end(self, code: int, reason: str) -> None:
        self.backlog.clear()
        if not self.ended.done():
            self.ended.set_result((code, reason))


class Broadcast:
    """It runs while it has listeners. Each batch is judged by the layer's settings after it."""

    def __init__(self, hosting: Hosting, layer: Layer, cursor: Cursor) -> None:
        self.listeners: set[Listener] = set()
        self._hosting, self._layer, self._cursor = hosting, layer, cursor
        self._task = asyncio.create_task(self._run())

    @classmethod
    def join(
        cls, hosting: Hosting, layer: Layer, cursor: Cursor, listener: Listener
    ) -> "Broadcast":
        """The cursor is where to start if nobody listens yet."""
        key = cursor.identity, layer.is_for_public
        if key not in hosting.broadcasts:
            hosting.broadcasts[key] = cls(hosting, layer, cursor)
        broadcast = hosting.broadcasts[key]
        broadcast.listeners.add(listener)
        return broadcast

    async def _run(self) -> None:
        identity, ending = self._cursor.identity, (FORBIDDEN, "The layer was removed.")
        try:
            with suppress(NoSuchLayerError):
                while self.listeners:
                    await self._pass_on(identity)
        except Exception as error:
            ending = (FAILED, refusal_of(error).message)
        finally:
            del self._hosting.broadcasts[identity, self._layer.is_for_public]
            for listener in self.listeners:
                listener.end(*ending)

    async def _pass_on(self, identity: str) -> None:
        # A burst waits in the layer, and not in memory, until the quickest listener is ready.
        is_wanted = any(len(each.backlog) < 2 for each in self.listeners)
        rows, info, is_open = await self._hosting.reading.run(partial(self._read, is_wanted))
        if info.identity != identity:
            raise NoSuchLayerError("The layer was made anew.")
        batch = Batch(rows, info, int(rows.estimated_size()))
        for listener in self.listeners:
            if not (listener.caller.may_read(info) if listener.caller.token else is_open):
                listener.end(FORBIDDEN, "The token was revoked, or the layer is no longer public.")
            elif rows.height:
                listener.offer(batch)
        if rows.height < _ROWS_A_READ:
            await asyncio.sleep(_POLL_S)

    def _read(self, is_wanted: bool) -> tuple[pl.DataFrame, LayerInfo, bool]:
        """The last is whether the layer is public, which is judged once for all listeners."""
        rows = pl.DataFrame()
        if is_wanted:
            rows, self._cursor = self._layer.changes(self._cursor, _ROWS_A_READ)
        info = self._layer.info()
        # The layer may have gained a field between the two calls.
        rows = fitted(rows, {**info.schema.columns, NUMBER: pl.Int64()})
        return rows, info, is_public(self._hosting.workspace, info)
