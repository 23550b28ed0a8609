from collections.abc import Callable
from functools import partial
from typing import Self

import polars as pl
from pydantic import PrivateAttr

from wakeline.connectors.file import FileSource
from wakeline.connectors.file.bucket import SCHEMES, Bucket
from wakeline.connectors.file.output import UPLOAD_TIMEOUT
from wakeline.connectors.file.storage import StorageOptions
from wakeline.connectors.file.writer import BucketWriter, LocalWriter
from wakeline.connectors.map.page import Page, check_size
from wakeline.core.component import FieldName
from wakeline.core.errors import ConfigError, under
from wakeline.core.location import Location, LocationOption
from wakeline.core.occasion import Occasion
from wakeline.core.output import Appender, Delivery, Output, Writer
from wakeline.core.schema import Schema

# What the batch tools and `geofence` have to say, the most telling first.
_TELLING = ("gi_bin", "density_per_km2", "cluster_id", "event")


class MapOutput(Output):
    """Writes one HTML file that shows the rows on a map. Batch only.

    It has pan, zoom, a legend and pop-ups, and it needs no network, so there is no basemap. It
    holds at most 200,000 rows and 100 MB. A run replaces the file, whole or not at all.

    ```yaml
    picture: {type: map, path: hot_spots.html, title: Harsh braking, context: districts.geojson}
    ```
    """

    kind = "map"
    needs = frozenset({"position"})

    path: LocationOption
    """A local path, or an `s3://` or `az://` address. It ends in `.html`."""
    title: str | None = None
    """The heading. By default the name of the file."""
    colour_by: FieldName | None = None
    """The field that sets the colours at first; a reader can choose another. By default the main
    result of the step, or else the track."""
    context: LocationOption | None = None
    """A file of shapes to draw in grey behind the rows, such as coasts or districts."""
    storage: StorageOptions | None = None
    """The endpoint and credentials for `s3://` or `az://`."""

    _is_appended_to: bool = PrivateAttr(default=False)

    def across_runs(self, as_of: Callable[[Occasion], Self] | None, occasion: Occasion) -> Self:
        told = self.model_copy()
        told._is_appended_to = True
        return told

    def writes(self) -> Location:
        return self.path

    def check(self, schema: Schema, *, live: bool) -> None:
        if live or self._is_appended_to:
            raise _only_whole()
        is_page = str(self.path).lower().endswith((".html", ".htm"))
        if not is_page or self.path.scheme not in (None, *SCHEMES):
            message = "A map needs a local path, or an s3:// or az:// address, that ends in .html."
            raise ConfigError(message, "path")
        if not schema.has("position"):
            hint = "Take its rows `from` a step whose rows have, or set 'x' and 'y' on the input."
            raise ConfigError("A map needs geometry, and these rows have none.", hint=hint)
        self._coloured(schema)

    def writer(self, schema: Schema) -> Writer:
        name = str(self.path).replace("\\", "/").rpartition("/")[2].rpartition(".")[0]
        page = partial(
            Page,
            schema=schema,
            heading=self.title or name.replace("_", " "),
            coloured=self._coloured(schema),
            context=self._context_rows(),
        )
        if self.path.scheme is None:
            return LocalWriter(self.path, page)
        with under("path"):
            bucket = Bucket(self.path, self.storage or StorageOptions(), UPLOAD_TIMEOUT)
            bucket.check_writable()
        return BucketWriter(self.path, bucket, page)

    def appender(self, schema: Schema, delivery: Delivery) -> Appender:
        raise _only_whole()

    def _coloured(self, schema: Schema) -> str | None:
        if self.colour_by is not None:
            with under("colour_by"):
                schema.type_of(self.colour_by)
            return self.colour_by
        is_stop = "stop_id" in schema.fields
        usual = (*_TELLING, *(["duration_s"] if is_stop else []), *schema.keys.track, "count")
        return next((name for name in usual if name in schema.fields), None)

    def _context_rows(self) -> pl.DataFrame | None:
        if self.context is None:
            return None
        with under("context"):
            rows = FileSource(path=self.context, storage=self.storage).load({"position"}).rows
            check_size(rows.height, rows.estimated_size())
        return rows


def _only_whole() -> ConfigError:
    return ConfigError(
        "A map is written whole, so a live analytic or one with `new_rows_only` cannot add to it.",
        hint="Write them to a layer, and make the map in a batch analytic on a schedule.",
    )
