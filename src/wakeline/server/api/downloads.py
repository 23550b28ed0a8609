"""A layer's rows as a file, sent while it is being written."""

import asyncio
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import BoundedSemaphore
from typing import Literal
from urllib.parse import quote

from starlette.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from wakeline.core.errors import ConfigError
from wakeline.core.schema import conform
from wakeline.formats.encoders import encoder_for
from wakeline.store.layers import Layer, Query
from wakeline.workspace.editing.bounds import one_of

Format = Literal["csv", "geojson", "parquet"]

MOST_AT_ONCE = 3
STALL_S = 30.0

_MEDIA_TYPES: dict[Format, str] = {
    "csv": "text/csv",
    "geojson": "application/geo+json",
    "parquet": "application/vnd.apache.parquet",
}
_ROWS_AT_ONCE = 20_000
_CHUNK_BYTES = 2**18
# Each holds one of the layer's files in memory.
_DOWNLOADS = BoundedSemaphore(MOST_AT_ONCE)


class Download(StreamingResponse):
    """Gives up its rows and its file as soon as its client has left, or has stopped reading."""

    def __init__(self, layer: Layer, query: Query, ending: Format) -> None:
        self._chunks = _encoded(layer, query, ending)
        # What is wrong with the request shows now, while it can still be refused.
        chunks = chain([next(self._chunks, b"")], self._chunks)
        saved_as = f"attachment; filename*=UTF-8''{quote(layer.name)}.{ending}"
        super().__init__(chunks, 200, {"Content-Disposition": saved_as}, _MEDIA_TYPES[ending])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(STALL_S):
                await send(message)

        # The server closes the connection of a reply that was left unfinished.
        with closing(self._chunks), suppress(TimeoutError):
            await super().__call__(scope, receive, send_in_time)


def _encoded(layer: Layer, query: Query, ending: Format) -> Generator[bytes, None, None]:
    schema, kind = layer.info().schema, encoder_for(f".{ending}")
    if kind.needs_geometry and not schema.has("position"):
        raise ConfigError(f"{kind.title} needs positions, and this layer has none.", "format")
    with (
        one_of(_DOWNLOADS, "downloads", wait_s=0),
        TemporaryDirectory(prefix="wakeline-") as folder,
        closing(kind(Path(folder, f"rows.{ending}"), schema)) as encoder,
    ):
        encoder.start()
        for batch in layer.batches(query):
            for rows in conform(batch, schema.columns).iter_slices(_ROWS_AT_ONCE):
                encoder.write(rows)
                # Text is only ever added to. Parquet is whole only at its end.
                yield from _taken(encoder.path) if ending != "parquet" else ()
        encoder.finish()
        yield from _taken(encoder.path)


def _taken(path: Path) -> Iterator[bytes]:
    with path.open("r+b") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
        file.truncate(0)
