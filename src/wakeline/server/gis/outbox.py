"""Large replies leave at their client's pace, and those that wait take only so much memory."""

import asyncio
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from wakeline.server.gis.errors import RefusalError

STALL_S = 10.0
MOST_BYTES_HELD = 256 * 2**20
_PIECE = 2**16


class Outbox:
    """For the event loop's thread alone."""

    def __init__(self) -> None:
        self.held = 0

    def paced(self, response: Response) -> Response:
        if len(response.body) <= _PIECE:
            return response
        if self.held > MOST_BYTES_HELD:
            raise RefusalError(429, "Too many replies are waiting to be read. Try again shortly.")
        return _Paced(response, self)


class _Paced(Response):
    def __init__(self, whole: Response, outbox: Outbox) -> None:
        super().__init__(whole.body, whole.status_code, whole.headers)
        self._outbox = outbox

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = len(self.body)
        self._outbox.held += size
        try:
            head = {"status": self.status_code, "headers": self.raw_headers}
            await send({"type": "http.response.start", **head})
            # The server closes the connection of a reply that was left unfinished.
            with suppress(TimeoutError):
                for start in range(0, size, _PIECE):
                    end = start + _PIECE
                    piece = {"body": self.body[start:end], "more_body": end < size}
                    async with asyncio.timeout(STALL_S):
                        await send({"type": "http.response.body", **piece})
        finally:
            self._outbox.held -= size
