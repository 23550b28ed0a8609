"""Reading request bodies within limits of size, time and memory."""

import asyncio
import gzip
import io
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from wakeline.formats.decoders.limits import MAX_MESSAGE_BYTES

MOST_BYTES = MAX_MESSAGE_BYTES
# Of all requests in hand.
MOST_BYTES_HELD = 4 * MAX_MESSAGE_BYTES
SILENCE_S = 30.0
_LONGEST_UPLOAD_S = 600.0
_GZIP = b"\x1f\x8b"
_STEP = 2**16


class Bodies:
    """For the event loop's thread alone."""

    def __init__(self) -> None:
        self._held = 0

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
            if body.startswith(_GZIP):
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
