"""A layer's rows as a file, sent while it is being written."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal
from urllib.parse import quote

from starlette.responses import StreamingResponse

from wakeline.core.errors import ConfigError
from wakeline.core.schema import conform
from wakeline.formats.encoders import encoder_for
from wakeline.store.layers import Layer, Query

Format = Literal["csv", "geojson", "parquet"]

_MEDIA_TYPES: dict[Format, str] = {
    "csv": "text/csv",
    "geojson": "application/geo+json",
    "parquet": "application/vnd.apache.parquet",
}
_ROWS_AT_ONCE = 50_000
_CHUNK_BYTES = 2**20


def download(layer: Layer, query: Query, ending: Format) -> StreamingResponse:
    chunks = _encoded(layer, query, ending)
    # What is wrong with the request shows now, while it can still be refused.
    first = next(chunks, b"")
    saved_as = f"attachment; filename*=UTF-8''{quote(layer.name)}.{ending}"
    return StreamingResponse(
        chain([first], chunks), 200, {"Content-Disposition": saved_as}, _MEDIA_TYPES[ending]
    )


def _encoded(layer: Layer, query: Query, ending: Format) -> Generator[bytes, None, None]:
    schema, kind = layer.info().schema, encoder_for(f".{ending}")
    if kind.needs_geometry and not schema.has("position"):
        raise ConfigError(f"{kind.title} needs positions, and this layer has none.", "format")
    with (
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
