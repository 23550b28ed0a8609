"""Reading one layer."""

from collections.abc import Iterator
from copy import copy
from pathlib import Path
from typing import Self

import polars as pl

from wakeline.core.errors import DiskFullError, RunError
from wakeline.store.layers import folders, selecting
from wakeline.store.layers.manifest import Manifest
from wakeline.store.layers.query import Box, Cursor, LayerInfo, Query
from wakeline.store.layers.scan import Scan
from wakeline.store.layers.snapshot import Snapshot

_ALL = Query()


class Layer:
    """Thread-safe. Each call sees one moment of the layer, with all that any process has stored.

    A call raises NoSuchLayerError while the layer is removed, and NoSuchFieldError for an unknown
    name in `fields` or `order`.
    """

    def __init__(self, folder: Path) -> None:
        self.name = folder.name
        self.manifest = Manifest(folder)
        self.is_for_public = False

    def for_public(self) -> Self:
        """As it is shown without a token: with only the fields that its writers write."""
        layer = copy(self)
        layer.is_for_public = True
        return layer

    def info(self) -> LayerInfo:
        """Reads no file of rows."""
        return self._snapshot().info

    def select(self, query: Query = _ALL) -> pl.DataFrame:
        """Fields, hidden key columns and NUMBER; by NUMBER, unless the query has an order."""
        return selecting.select(self._scan(query))

    def count(self, query: Query = _ALL) -> int:
        """Of all rows that pass, whatever the offset and limit."""
        scan = self._scan(query)
        return sum(map(scan.count, scan.parts))

    def extent(self, query: Query = _ALL) -> Box | None:
        """Of all rows that pass, whatever the offset and limit. None if none has a position."""
        return selecting.extent(self._scan(query))

    def numbers(self, query: Query = _ALL) -> pl.Series:
        """The NUMBER of each row that `select` would give."""
        return selecting.numbers(self._scan(query))

    def batches(self, query: Query = _ALL) -> Iterator[pl.DataFrame]:
        """What `select` would give, in parts that fit in memory. No part is empty."""
        scan = self._scan(query)
        # Before the first part has been passed on.
        scan.check_files()
        return selecting.batches(scan)

    def damage(self) -> RunError | None:
        """What is known to be wrong with its files."""
        try:
            snapshot = self.manifest.snapshot()
        except RunError as error:
            found: RunError | None = None if isinstance(error, DiskFullError) else error
        else:
            found = next(filter(None, (e.damage(snapshot.history) for e in snapshot.files)), None)
        return found if folders.exists(self.manifest.folder) else None

    def changes(
        self, cursor: Cursor | None, most_rows: int = 10_000
    ) -> tuple[pl.DataFrame, Cursor]:
        """The next rows stored after a cursor, oldest first, and the cursor that follows them.

        None starts from now. A cursor from a layer that was removed starts from the new one's first
        row. With `keep: latest`, a caller that lags gets only each track's newest row.
        """
        return selecting.changes(self._snapshot(), cursor, most_rows)

    def _scan(self, query: Query) -> Scan:
        return Scan(self._snapshot(), query)

    def _snapshot(self) -> Snapshot:
        snapshot = self.manifest.snapshot()
        return snapshot.for_public() if self.is_for_public else snapshot
