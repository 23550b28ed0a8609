"""Finding or making the table that an output writes to, with a column for each field."""

import logging
import zlib
from dataclasses import dataclass

import polars as pl
from psycopg import IsolationLevel, errors, sql
from pydantic import SecretStr

from wakeline.connectors.postgres.connection import Connection, connect, said, table_name
from wakeline.connectors.postgres.copying import ShapeColumn, Table
from wakeline.connectors.postgres.values import column_type
from wakeline.core.columns import RADIUS, SHAPE, Z
from wakeline.core.errors import ConfigError, under
from wakeline.core.reading import NONE
from wakeline.core.schema import Schema
from wakeline.formats.encoders.fields import free_name

log = logging.getLogger(__name__)

MOST_COLUMNS = 1_600
_LONGEST_NAME = 63
_SYSTEM_COLUMNS = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")
_SPATIAL = ("geometry", "geography")
# The comment on a column that may widen with its field. Any other is the user's to change.
_DERIVED = "Derived by Wakeline as "

_COLUMNS = f"""
    SELECT attname, typname, atttypmod, attgenerated <> '',
           col_description(attrelid, attnum) = '{_DERIVED}' || format_type(atttypid, NULL)
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
    WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
_SCHEMA = """
    SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid = to_regclass(%s)"""
_POSTGIS = """
    SELECT nspname FROM pg_extension JOIN pg_namespace n ON n.oid = extnamespace
    WHERE extname = 'postgis'"""
# A commit that the server may still lose would lose rows that have left their queue.
_SETTINGS = """
    SELECT set_config('lock_timeout', %s, true),
           CASE current_setting('synchronous_commit')
               WHEN 'off' THEN set_config('synchronous_commit', 'local', true) END"""


@dataclass(frozen=True)
class _Existing:
    kind: str
    modifier: int
    is_generated: bool
    may_widen: bool | None


@dataclass(frozen=True)
class Destination:
    url: SecretStr
    table: str
    geometry: str | None
    timeout: int
    schema: Schema

    def connect(self) -> Connection:
        with under("url"):
            connection = connect(self.url.get_secret_value())
        connection.isolation_level = IsolationLevel.READ_COMMITTED
        # Behind a pooler, a prepared statement does not outlive its transaction.
        connection.prepare_threshold = None
        return connection

    def begin(self, connection: Connection) -> None:
        connection.execute(_SETTINGS, [str(min(self.timeout // 1000 or 1, 2**31 - 1))])
        # So that a row breaks a constraint when it is written, not at the commit.
        connection.execute("SET CONSTRAINTS ALL IMMEDIATE")

    def prepare(self, connection: Connection, *, live: bool = False) -> Table:
        """Create whatever is missing, within the open transaction."""
        name = sql.Identifier(*table_name(self.table))
        create_if_missing(connection, name, "")
        text = name.as_string(connection)
        existing = _columns(connection, text)
        shape = self._shape_column(existing)
        columns = self._field_columns(existing, shape)
        no_room: tuple[str, ...] = ()
        if live:
            # A field that no row has had yet gets its column once its type is known.
            untyped = {field for field, kind in self.schema.fields.items() if kind == pl.Null}
            columns = {f: c for f, c in columns.items() if c in existing or f not in untyped}
            if len({*existing, *columns.values()}) >= MOST_COLUMNS:
                no_room = tuple(
                    field for field, column in columns.items() if column not in existing
                )
                columns = {field: column for field, column in columns.items() if column in existing}
        wanted = {column: column_type(self.schema.fields[f]) for f, column in columns.items()}
        postgis = _postgis_schema(connection) if shape else ""
        if shape:
            wanted[shape] = f"{sql.Identifier(postgis).as_string()}.{self._shape_type()}"
        added = [
            sql.SQL("ADD IF NOT EXISTS {} {}").format(sql.Identifier(column), sql.SQL(kind))
            for column, kind in wanted.items()
            if column not in existing
        ]
        if added:
            connection.execute(sql.SQL("ALTER TABLE {} {}").format(name, sql.SQL(", ").join(added)))
        # A column that was derived also widens to a type that is set later.
        marked = {column for column, each in existing.items() if each.may_widen}
        derived = [c for field, c in columns.items() if field in self.schema.derived or c in marked]
        for column in derived:
            if column not in existing:
                _mark(connection, name, column, wanted[column])
            elif _is_outgrown(existing[column], wanted[column]):
                _widen(connection, name, column, wanted[column])
        if added or derived:
            existing = _columns(connection, text)
        [(home,)] = connection.execute(_SCHEMA, [text])
        return Table(
            home,
            table_name(self.table)[-1],
            {
                field: (column, existing[column].kind)
                for field, column in columns.items()
                if not existing[column].is_generated
            },
            ShapeColumn.described(connection, shape, postgis, existing[shape].modifier)
            if shape and not existing[shape].is_generated
            else None,
            no_room,
        )

    def _shape_column(self, existing: dict[str, _Existing]) -> str | None:
        if self.geometry == NONE or not self.schema.has("position"):
            return None
        if self.geometry is None:
            spatial = (name for name, column in existing.items() if column.kind in _SPATIAL)
            return next(spatial, free_name("geom", {*existing, *self.schema.fields}))
        if self.geometry in existing and existing[self.geometry].kind not in _SPATIAL:
            raise ConfigError(f"The column '{self.geometry}' is not a PostGIS geometry.")
        return _storable(self.geometry)

    def _shape_type(self) -> str:
        if Z in self.schema.columns:
            return "geometry"  # No narrower type takes rows both with and without a height.
        is_point = not {SHAPE, RADIUS} & self.schema.columns.keys()
        return f"geometry({'Point' if is_point else 'Geometry'}, 4326)"

    def _field_columns(self, existing: dict[str, _Existing], shape: str | None) -> dict[str, str]:
        fields = self.schema.fields
        # A table that was made without quotes has its names in lower case.
        spare = {name.lower(): name for name in existing if name not in fields}
        columns = {}
        for field in fields:
            column = _storable(field)
            if column not in existing:
                column = spare.pop(column.lower(), column)
            if column != shape:
                columns[field] = column
            elif field != self.schema.keys.geometry:
                columns[field] = _storable(free_name(column, {column, *fields}))
        return columns


def create_if_missing(connection: Connection, name: sql.Identifier, columns: str) -> None:
    """Needs no right to create tables where the table exists."""
    text = name.as_string(connection)
    if connection.execute(_SCHEMA, [text]).fetchone() is None:
        # IF NOT EXISTS alone fails when two sessions create the table at once.
        connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [text])
        create = sql.SQL("CREATE TABLE IF NOT EXISTS {} ({})")
        connection.execute(create.format(name, sql.SQL(columns)))


def _is_outgrown(column: _Existing, wanted: str) -> bool:
    is_wider = column.kind == "int8" if wanted == "double precision" else wanted == "text"
    return bool(column.may_widen) and column.kind != "text" and is_wider


def _widen(connection: Connection, table: sql.Identifier, column: str, kind: str) -> None:
    change = sql.SQL("ALTER TABLE {0} ALTER {1} TYPE {2} USING {1}::{2}")
    try:
        with connection.transaction():
            connection.execute(change.format(table, sql.Identifier(column), sql.SQL(kind)))
            _mark(connection, table, column, kind)
    except (
        errors.FeatureNotSupported,
        errors.InsufficientPrivilege,
        errors.UndefinedFunction,
    ) as error:
        # As under a view. The rows that do not fit are then refused one by one.
        log.warning("The column '%s' cannot become %s: %s", column, kind, said(error))


def _mark(connection: Connection, table: sql.Identifier, column: str, kind: str) -> None:
    spelled = "timestamp with time zone" if kind == "timestamptz" else kind
    comment = sql.SQL("COMMENT ON COLUMN {}.{} IS {}")
    connection.execute(comment.format(table, sql.Identifier(column), _DERIVED + spelled))


def _columns(connection: Connection, table: str) -> dict[str, _Existing]:
    return {name: _Existing(*rest) for name, *rest in connection.execute(_COLUMNS, [table])}


def _postgis_schema(connection: Connection) -> str:
    found = connection.execute(_POSTGIS).fetchone()
    if found is None:
        raise ConfigError(
            "This database has no PostGIS for the rows' geometry.",
            hint="Run 'CREATE EXTENSION postgis' in it, or set 'geometry: none'.",
        )
    return str(found[0])


def _storable(name: str) -> str:
    """A column name that depends on no other field, and so stays when fields are added."""
    name = name.replace("\0", "")
    if name in _SYSTEM_COLUMNS or not name:
        return f"{name}_"
    if len(name.encode()) <= _LONGEST_NAME:
        return name
    ending = f"_{zlib.crc32(name.encode()):08x}"
    return name.encode()[: _LONGEST_NAME - len(ending)].decode(errors="ignore") + ending
