"""The fields that a live analytic's sources have had. A file of warnings has none on a calm day."""

import hashlib
import logging
import os
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import polars as pl

from wakeline.analytic.defining.definition import Definition
from wakeline.core.connector import Source, Table
from wakeline.core.errors import RunError
from wakeline.core.location import Location
from wakeline.core.schema import Schema, conform
from wakeline.store import schemas
from wakeline.store.checkpoints import state_folder
from wakeline.store.database import Database
from wakeline.store.notes import Notes
from wakeline.store.schemas import StoredSchema

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# Beside the analytics' states, since it holds for them all, and also after a fresh start.
_FILE = "source_fields.sqlite"
# In these, a field is there only while some record has it.
_SPARSE = ("json", "jsonl", "xml")
_WITHOUT_EFFECT = ("summary", "refresh")


class SourceFields:
    def __init__(self, definition: Definition, state: Path | None = None) -> None:
        """`state` is the analytic's state folder, if not the usual one."""
        self._definition = definition
        folder = state or (state_folder(definition.path, None) if definition.path else None)
        self._path = folder.parent / _FILE if folder else None
        self._known: dict[str, Schema] = {}
        if definition.is_live and self._path and self._path.exists():
            with suppress(RunError), closing(Database(self._path, FORMAT_VERSION)) as database:
                for name, source in definition.sources.items():
                    if digest := Notes(database).note(self._key(source)):
                        self._known[name] = StoredSchema.load(database, str(digest)).schema
        self._saved = dict(self._known)

    def completed(self, name: str, table: Table) -> Table:
        """With nulls for the fields that it had before, and lacks."""
        if not (known := self._known.get(name)):
            return table
        if table.rows.is_empty() and table.schema.fields.keys() <= known.fields.keys():
            return replace(table, rows=known.empty(), schema=known)
        has = table.schema.fields
        file = self._definition.sources[name].reads() if name in self._definition.sources else None
        is_sparse = file is not None and str(file).lower().endswith(_SPARSE)
        if known.fields.keys() - has.keys() and (has.keys() - known.fields.keys() or not is_sparse):
            # A column was renamed or removed. Steps that use it must refuse that, with an alarm.
            return table
        lost = {n: kind for n, kind in known.fields.items() if has.get(n, pl.Null) == pl.Null}
        if missing := ", ".join(f"'{each}'" for each in lost if each not in has):
            log.warning("The source '%s' no longer has %s, which is taken as null.", name, missing)
        if not lost:
            return table
        schema = table.schema.with_columns(lost).inheriting(known, {n: n for n in lost})
        rows = conform(table.rows, {**table.rows.schema, **lost})
        return replace(table, rows=rows, schema=schema)

    def keep(self, tables: dict[str, Table], *, on_disk: bool) -> None:
        """Once they are in use."""
        sources = self._definition.sources
        self._known |= {n: t.schema for n, t in tables.items() if n in sources and t.rows.height}
        if not (on_disk and self._path) or self._known == self._saved:
            return
        # The next call tries again.
        with suppress(RunError), closing(Database(self._path, FORMAT_VERSION)) as database:
            with database.transaction():
                database.run(f"CREATE {schemas.TABLE}")
                database.run("CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, json TEXT)")
                for name, schema in self._known.items():
                    (stored := StoredSchema.of(schema)).save(database)
                    Notes(database).set_note(self._key(sources[name]), stored.digest)
            self._saved = dict(self._known)

    def _key(self, source: Source) -> str:
        """Other settings make another source. A digest, since one may hold a secret."""
        given = source.model_fields_set - {*_WITHOUT_EFFECT}
        settings = [(key, self._spelt(each)) for key, each in source if key in given]
        return hashlib.sha256(repr((source.kind, settings)).encode()).hexdigest()

    def _spelt(self, setting: object) -> object:
        """The same after the workspace has moved."""
        if isinstance(setting, Location) and setting.scheme is None:
            return os.path.relpath(setting.path.resolve(), self._definition.folder.resolve())
        return setting
