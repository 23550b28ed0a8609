"""What the routes of one server share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from starlette.requests import HTTPConnection

from wakeline.server.gis.callers import Caller, StandIns, identify
from wakeline.server.gis.errors import RefusalError
from wakeline.server.gis.parameters import Parameters
from wakeline.server.outbox import Outbox
from wakeline.workspace.workspace import Workspace

if TYPE_CHECKING:
    from wakeline.server.gis.esri.broadcast import Broadcast

Result = TypeVar("Result")

MOST_WAITING = 128


class Lane:
    """A few threads of its own, so that no amount of reading takes the ones that ingest needs."""

    def __init__(self, name: str, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, f"gis-{name}")
        self._in_hand = 0

    async def run(self, work: Callable[[], Result]) -> Result:
        self._in_hand += 1
        try:
            return await asyncio.wrap_future(self._pool.submit(work))
        finally:
            self._in_hand -= 1

    def check_room(self) -> None:
        if self._in_hand >= MOST_WAITING:
            raise RefusalError(429, "Too many requests are waiting. Try again shortly.")


class Lanes:
    """All that one kind of caller can use up."""

    def __init__(self, threads: int) -> None:
        self.descriptions = Lane("describe", threads)
        self.queries = Lane("query", threads)
        self.streams = Lane("stream", threads)
        self.outbox = Outbox()


class Hosting:
    """For the event loop's thread, but for `stand_ins`."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.stand_ins = StandIns()
        self.reading = Lane("changes", 2)
        # By layer, and whether it is for the public.
        self.broadcasts: dict[tuple[str, bool], Broadcast] = {}
        # Apart, so that the public cannot keep those with a token waiting.
        self._private, self._public = Lanes(2), Lanes(1)

    @classmethod
    def of(cls, connection: HTTPConnection) -> "Hosting":
        state = connection.app.state
        if not hasattr(state, "gis"):
            state.gis = cls(state.workspace)
        hosting: Hosting = state.gis
        return hosting

    def lanes(self, caller: Caller) -> Lanes:
        return self._private if caller.token else self._public

    def identify(self, connection: HTTPConnection, parameters: Parameters) -> Caller:
        return identify(connection, parameters, self.workspace, self.stand_ins)
