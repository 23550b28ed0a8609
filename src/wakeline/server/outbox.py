"""Large replies leave at their client's pace, and those that wait take only so much memory."""

import asyncio
from contextlib import ExitStack, suppress
from io import BytesIO
from tempfile import TemporaryFile
from typing import IO

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

STALL_S = 10.0
MOST_BYTES_HELD = 2**30
# The rest wait on disk.
_MOST_BYTES_IN_MEMORY = 8 * 2**20
_PIECE = 2**16


class Outbox:
    """For the event loop's thread alone."""

    def __init__(self) -> None:
        self.held = 0
        # Whether the last reply that was to wait on disk could.
        self.has_disk = True

    def paced(self, response: Response) -> Response:
        if len(response.body) <= _PIECE:
            return response
        if self.held > (MOST_BYTES_HELD if self.has_disk else _MOST_BYTES_IN_MEMORY):
            message = "Too many replies are waiting to be read. Try again shortly."
            raise HTTPException(429, message, {"Retry-After": "1"})
        return _Paced(response, self)


class _Paced(Response):
    def __init__(self, whole: Response, outbox: Outbox) -> None:
        super().__init__(whole.body, whole.status_code, whole.headers)
        self._outbox = outbox

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = len(self.body)
        self._outbox.held += size
        try:
            with ExitStack() as stack:
                body = await self._put_away(stack)
                head = {"status": self.status_code, "headers": self.raw_headers}
                await send({"type": "http.response.start", **head})
                # The server closes the connection of a reply that was left unfinished.
                with suppress(TimeoutError):
                    for end in range(_PIECE, size + _PIECE, _PIECE):
                        piece = {"body": body.read(_PIECE), "more_body": end < size}
                        async with asyncio.timeout(STALL_S):
                            await send({"type": "http.response.body", **piece})
        finally:
            self._outbox.held -= size

    async def _put_away(self, stack: ExitStack) -> IO[bytes]:
        body, self.body = self.body, b""
        if self._outbox.held > _MOST_BYTES_IN_MEMORY:
            with suppress(OSError):
                file = stack.enter_context(TemporaryFile(buffering=0))  # noqa: SIM115
                if await asyncio.to_thread(file.write, body) == len(body):
                    file.seek(0)
                    self._outbox.has_disk = True
                    return file
            self._outbox.has_disk = False
        return BytesIO(body)
