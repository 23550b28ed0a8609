"""The first rows of a source, however large it is."""

import re
import time
from collections.abc import Set
from dataclasses import replace

from wakeline.analytic.inspecting.inspection import first_records
from wakeline.connectors.download import TooLargeError
from wakeline.connectors.feature_layer import FeatureLayerSource
from wakeline.connectors.file import FileSource
from wakeline.connectors.file.local import local_files
from wakeline.connectors.inline import InlineSource
from wakeline.connectors.postgres import PostgresSource
from wakeline.core.connector import Pieces, Recording, Source, Table, Wanted
from wakeline.core.errors import under
from wakeline.core.reading import InputOptions
from wakeline.core.schema import Key
from wakeline.formats.decoders import from_rows
from wakeline.formats.records import Records
from wakeline.formats.rows import to_table
from wakeline.workspace.editing.bounds import Recent, within

MOST_ROWS = 100_000
_WAIT_S = 20
_QUICK_S = 0.1
_LARGEST_READ_WHOLE = 128 * 2**20
# Of these only the start is read.
_LINES = re.compile(r"\.(csv|tsv|txt|jsonl|ndjson|nmea)(\.gz)?$", re.IGNORECASE)
# These say what records mean, and not how to get them.
_MEANINGS = (
    *("summary", "fields", "x", "y", "z", "radius", "crs", "sample"),
    *("time", "end_time", "time_format", "time_zone", "track", "id", "max_future"),
)

_TABLES = Recent[Table](30)
_RECORDS = Recent[list[Records]](300)


def forget_samples() -> None:
    _TABLES.clear()


def first_rows(source: Source, needs: Set[Key], *, may_reuse: bool = False) -> Table:
    if may_reuse and (table := _TABLES.get((source, needs))):
        return table
    began = time.monotonic()
    table = within(_WAIT_S, lambda: _load(source, needs, may_reuse))
    # What is quick to read is never shown stale.
    if time.monotonic() - began > _QUICK_S:
        _TABLES.put((source, needs), table)
    return table


def as_pieces(table: Table) -> Pieces:
    return Pieces(table.schema, [lambda: table], table.rows.height)


def records_of(source: Source, *, may_reuse: bool) -> tuple[list[Records], InputOptions] | None:
    """Untyped records, and how to read them. None for a source that only has typed rows."""
    if isinstance(source, InlineSource):
        return [from_rows(source.rows, source)], source
    if isinstance(source, FileSource) and not source.path.scheme:
        return None if _is_read_by_ranges(source) else (first_records(source)[0], source)
    if not isinstance(source, FileSource | FeatureLayerSource | PostgresSource):
        return None
    key = {name: value for name, value in source if name not in _MEANINGS}
    if not (may_reuse and (parts := _RECORDS.get(key))):
        parts = (
            source.records(MOST_ROWS) if isinstance(source, PostgresSource) else source.records()
        )
        _RECORDS.put(key, parts)
    return parts, source.reading(parts[0]) if isinstance(source, PostgresSource) else source


def _is_read_by_ranges(source: FileSource) -> bool:
    """Of local files. Raises for a large one that could only be read whole."""
    with under("path"):
        first = local_files(source.path)[0]
    if first.stat().st_size <= _LARGEST_READ_WHOLE or _LINES.search(first.name):
        return False
    if first.suffix.lower().endswith("parquet"):
        return True
    raise TooLargeError(f"'{first.name}' is too large to sample.", "path", hint="Paste some of it.")


def _load(source: Source, needs: Set[Key], may_reuse: bool) -> Table:
    needs = {*needs, "time"} if isinstance(source, Recording) else needs
    if found := records_of(source, may_reuse=may_reuse):
        return to_table(*found, needs)
    pieces = source.pieces(Wanted(needs, is_glance=True))
    if pieces is None:
        return source.load(needs)
    table = pieces.loaders[0]() if pieces.loaders else Table(pieces.schema.empty(), pieces.schema)
    return replace(table, rows=table.rows.head(MOST_ROWS))
