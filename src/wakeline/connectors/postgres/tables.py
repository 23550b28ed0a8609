"""The table of a `postgres` output: made or widened to fit the rows, and filled through COPY."""

import logging
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BytesIO
from typing import Self

import polars as pl
from psycopg import IsolationLevel, errors, sql
from pydantic import SecretStr

from wakeline.connectors.postgres.connection import Connection, connect, said, table_name
from wakeline.core.schema import as_text, free_name
from wakeline.formats.encoders.fields import as_cell
from wakeline.geo.encode import to_wkb
from wakeline.plugin import (
    HIDDEN,
    NONE,
    RADIUS,
    SHAPE,
    ConfigError,
    Schema,
    Z,
    is_hidden,
    under,
)
from wakeline.plugin.keeping import Keeping

log = logging.getLogger(__name__)

_FLOATS = ("float4", "float8")
_ROWS_AT_ONCE = 2**15
_STAGING_TABLE = sql.Identifier("pg_temp", "wakeline_rows")
POSITION_IN_BATCH = f"{HIDDEN}position"
_SHAPE_TYPE = "SELECT {gis}.postgis_typmod_type({modifier}), {gis}.postgis_typmod_srid({modifier})"

MOST_COLUMNS = 1_600
_LONGEST_NAME = 63
_SYSTEM_COLUMNS = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")
_SPATIAL = ("geometry", "geography")
# The comment on a column that may widen with its field. Any other is the user's to change.
_DERIVED = "Derived by Wakeline as "
# On one that may widen should its field turn out to be derived, as a source's does by an odd cell.
_ADDED = "Added by Wakeline as "

_LIST_COLUMNS = f"""
    SELECT attname, typname, atttypmod, attgenerated <> '',
           col_description(attrelid, attnum) = '{_DERIVED}' || format_type(atttypid, NULL),
           col_description(attrelid, attnum) = '{_ADDED}' || format_type(atttypid, NULL)
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
    WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
_FIND_SCHEMA = """
    SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid = to_regclass(%s)"""
_AMONG = "SELECT FROM pg_attribute WHERE attrelid = to_regclass(%s) AND attname = ANY(%s)"
_IS_INDEXED = """
    SELECT FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[0]
    WHERE indrelid = to_regclass(%s) AND attname = %s AND indisvalid"""
_FIND_POSTGIS = """
    SELECT nspname FROM pg_extension JOIN pg_namespace n ON n.oid = extnamespace
    WHERE extname = 'postgis'"""
# A commit that the server may still lose would lose rows that have left their queue.
_SETTINGS = """
    SELECT set_config('lock_timeout', %s, true),
           CASE current_setting('synchronous_commit')
               WHEN 'off' THEN set_config('synchronous_commit', 'local', true) END"""


@dataclass(frozen=True)
class _ShapeColumn:
    name: str
    # The schema that has PostGIS.
    postgis: str
    # Such as "MultiPolygonZ"; None where the column takes anything.
    kind: str | None
    srid: int

    @classmethod
    def described(cls, connection: Connection, name: str, postgis: str, modifier: int) -> Self:
        if modifier < 0:
            return cls(name, postgis, None, 0)
        query = sql.SQL(_SHAPE_TYPE).format(gis=sql.Identifier(postgis), modifier=modifier)
        [(kind, srid)] = connection.execute(query)
        return cls(name, postgis, kind, srid)

    def conversion(self, *, has_z: bool) -> sql.Composable | None:
        """What makes the rows' geometry fit this column; None where it does as it is."""
        if self.kind is None:
            return None
        fitted = "{shape}"
        if self.srid not in (0, 4326):
            fitted = f"{{gis}}.ST_Transform({fitted}, {self.srid})"
        if self.kind.startswith("Multi"):
            fitted = f"{{gis}}.ST_Multi({fitted})"
        if self.kind.endswith("Z"):
            fitted = f"{{gis}}.ST_Force3D({fitted})"
        elif has_z:
            fitted = f"{{gis}}.ST_Force2D({fitted})"
        names = {"gis": sql.Identifier(self.postgis), "shape": sql.Identifier(self.name)}
        return None if fitted == "{shape}" else sql.SQL(fitted).format(**names)


@dataclass(frozen=True)
class PostgresTable:
    """A table that is ready for the rows."""

    schema_name: str
    name: str
    # By field, its column's name and type.
    columns: Mapping[str, tuple[str, str]]
    shape: _ShapeColumn | None
    # The fields that it cannot have columns for.
    no_room: tuple[str, ...] = ()

    @property
    def identifier(self) -> sql.Identifier:
        return sql.Identifier(self.schema_name, self.name)

    @property
    def names(self) -> list[sql.Identifier]:
        """Of the columns that the rows fill, with the geometry's last."""
        names = [name for name, _ in self.columns.values()]
        return [*map(sql.Identifier, [*names, self.shape.name] if self.shape else names)]

    def with_columns(self, hidden: Mapping[str, str]) -> Self:
        """Also for these hidden columns of the rows, given their types."""
        added = {name: (name, kind) for name, kind in hidden.items()}
        return replace(self, columns={**self.columns, **added})

    def assignments(self) -> sql.Composable:
        """For an UPDATE from staged rows."""
        return listed(*(sql.SQL("{0} = s.{0}").format(name) for name in self.names))

    def insert(self, connection: Connection, rows: pl.DataFrame) -> None:
        if self._conversion(rows) is None:
            self._copy(connection, self.identifier, rows)
            return
        # COPY calls no functions.
        with self.staged(connection, rows) as staged:
            move = sql.SQL("INSERT INTO {0} ({1}) SELECT {1} FROM {2}")
            connection.execute(move.format(self.identifier, listed(*self.names), staged))

    @contextmanager
    def staged(self, connection: Connection, rows: pl.DataFrame) -> Iterator[sql.Composable]:
        """The rows as a relation `s`, with the table's names and types, and POSITION_IN_BATCH."""
        table = self.with_columns({POSITION_IN_BATCH: "int8"})
        values: list[sql.Composable] = [*table.names]
        columns = [
            sql.SQL("NULL::{} AS {}").format(sql.SQL(kind), sql.Identifier(name))
            if is_hidden(name)
            else sql.Identifier(name)
            for name, kind in table.columns.values()
        ]
        if self.shape and (conversion := self._conversion(rows)):
            gis = sql.Identifier(self.shape.postgis)
            columns.append(sql.SQL("NULL::{}.geometry AS {}").format(gis, values[-1]))
            values[-1] = sql.SQL("{} AS {}").format(conversion, values[-1])
        elif self.shape:
            columns.append(sql.Identifier(self.shape.name))
        stage = sql.SQL("CREATE TABLE {} AS SELECT {} FROM {} WITH NO DATA")
        connection.execute(stage.format(_STAGING_TABLE, listed(*columns), self.identifier))
        table._copy(connection, _STAGING_TABLE, rows.with_row_index(POSITION_IN_BATCH))
        # Else the planner takes a few rows for thousands, and scans the table that they join.
        connection.execute(
            sql.SQL("ANALYZE {} ({})").format(_STAGING_TABLE, sql.Identifier(POSITION_IN_BATCH))
        )
        yield sql.SQL("(SELECT {} FROM {}) s").format(listed(*values), _STAGING_TABLE)
        # After an error, the rollback drops it.
        connection.execute(sql.SQL("DROP TABLE {}").format(_STAGING_TABLE))

    def _conversion(self, rows: pl.DataFrame) -> sql.Composable | None:
        return self.shape.conversion(has_z=Z in rows) if self.shape else None

    def _copy(self, connection: Connection, into: sql.Identifier, rows: pl.DataFrame) -> None:
        statement = sql.SQL("COPY {} ({}) FROM STDIN (FORMAT csv)")
        with connection.cursor().copy(statement.format(into, listed(*self.names))) as copy:
            for part in rows.iter_slices(_ROWS_AT_ONCE):
                copy.write(self._csv(part))

    def _csv(self, rows: pl.DataFrame) -> bytes:
        # By position, since Polars reads some names as patterns.
        cells = [
            _as_copy_value(pl.nth(rows.get_column_index(field)), rows.schema[field], kind)
            for field, (_, kind) in self.columns.items()
        ]
        if self.shape:
            cells.append(_with_srid(pl.lit(to_wkb(rows)).bin.encode("hex")))
        text = BytesIO()
        numbered = rows.select(cell.alias(str(n)) for n, cell in enumerate(cells))
        # Quotes tell empty text from null, and `\.` from the end of the data.
        numbered.write_csv(text, include_header=False, quote_style="non_numeric")
        return text.getvalue()


def listed(*parts: sql.Composable) -> sql.Composable:
    return sql.SQL(", ").join(parts)


def _with_srid(wkb: pl.Expr) -> pl.Expr:
    """Little-endian WKB in hexadecimal, extended by a flag in its type and 4326 behind that."""
    return pl.concat_str(wkb.str.head(8), pl.lit("20e6100000"), wkb.str.slice(10))


@dataclass(frozen=True)
class _ExistingColumn:
    kind: str
    modifier: int
    is_generated: bool
    may_widen: bool | None
    was_added: bool | None


@dataclass(frozen=True)
class Destination:
    """Finds or makes the table that an output writes to, with a column for each field."""

    url: SecretStr
    table: str
    geometry: str | None
    timeout: int
    schema: Schema
    keeping: Keeping | None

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

    def prepare(self, connection: Connection, *, live: bool = False) -> PostgresTable:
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
        wanted = {column: _column_type(self.schema.fields[f]) for f, column in columns.items()}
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
        for column in sorted({*columns.values()} - {*derived, *existing}):
            if wanted[column] in ("bigint", "double precision", "boolean", "timestamptz"):
                _mark(connection, name, column, wanted[column], _ADDED)
        for column in derived:
            if column not in existing:
                _mark(connection, name, column, wanted[column])
            elif _is_outgrown(existing[column], wanted[column]):
                _widen(connection, name, column, wanted[column])
        if added or derived:
            existing = _columns(connection, text)
        [(home,)] = connection.execute(_FIND_SCHEMA, [text])
        return PostgresTable(
            home,
            table_name(self.table)[-1],
            {
                field: (column, existing[column].kind)
                for field, column in columns.items()
                if not existing[column].is_generated
            },
            _ShapeColumn.described(connection, shape, postgis, existing[shape].modifier)
            if shape and not existing[shape].is_generated
            else None,
            no_room,
        )

    def _shape_column(self, existing: dict[str, _ExistingColumn]) -> str | None:
        if self.geometry == NONE or not self.schema.has("position"):
            return None
        if self.geometry is None:
            spatial = (name for name, column in existing.items() if column.kind in _SPATIAL)
            return next(spatial, free_name("geom", {*existing, *self.schema.fields}))
        if self.geometry in existing and existing[self.geometry].kind not in _SPATIAL:
            raise ConfigError(f"The column '{self.geometry}' is not a PostGIS geometry.")
        return _column_name(self.geometry)

    def _shape_type(self) -> str:
        if Z in self.schema.columns:
            return "geometry"  # No narrower type takes rows both with and without a height.
        is_point = not {SHAPE, RADIUS} & self.schema.columns.keys()
        return f"geometry({'Point' if is_point else 'Geometry'}, 4326)"

    def _field_columns(
        self, existing: dict[str, _ExistingColumn], shape: str | None
    ) -> dict[str, str]:
        fields = self.schema.fields
        # A table that was made without quotes has its names in lower case.
        spare = {name.lower(): name for name in existing if name not in fields}
        columns = {}
        for field in fields:
            column = _column_name(field)
            if column not in existing:
                column = spare.pop(column.lower(), column)
            if column != shape:
                columns[field] = column
            elif field != self.schema.keys.geometry:
                columns[field] = _column_name(free_name(column, {column, *fields}))
        return columns


def create_if_missing(connection: Connection, name: sql.Identifier, columns: str) -> None:
    """Needs no right to create tables where the table exists."""
    text = name.as_string(connection)
    if connection.execute(_FIND_SCHEMA, [text]).fetchone() is None:
        # IF NOT EXISTS alone fails when two sessions create the table at once.
        connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [text])
        create = sql.SQL("CREATE TABLE IF NOT EXISTS {} ({})")
        connection.execute(create.format(name, sql.SQL(columns)))


def add_indexed_columns(
    connection: Connection, table: PostgresTable, kinds: Mapping[str, str], *, is_sparse: bool
) -> None:
    """Unless it has them, and an index on the first. If `is_sparse`, that leaves out nulls."""
    first, name = next(iter(kinds)), table.identifier.as_string(connection)
    has_all = len(connection.execute(_AMONG, [name, [*kinds]]).fetchall()) == len(kinds)
    if has_all and connection.execute(_IS_INDEXED, [name, first]).fetchone() is not None:
        return
    added = ", ".join(f"ADD IF NOT EXISTS {column} {kind}" for column, kind in kinds.items())
    connection.execute(sql.SQL("ALTER TABLE {} {}").format(table.identifier, sql.SQL(added)))
    # Asked again under the lock, since another analytic may write the same table.
    if connection.execute(_IS_INDEXED, [name, first]).fetchone() is None:
        index = f"({first})" + f" WHERE {first} IS NOT NULL" * is_sparse
        connection.execute(
            sql.SQL("CREATE INDEX ON {} {}").format(table.identifier, sql.SQL(index))
        )


def _is_outgrown(column: _ExistingColumn, wanted: str) -> bool:
    is_wider = column.kind == "int8" if wanted == "double precision" else wanted == "text"
    return bool(column.may_widen or column.was_added) and column.kind != "text" and is_wider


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


def _mark(
    connection: Connection, table: sql.Identifier, column: str, kind: str, mark: str = _DERIVED
) -> None:
    spelled = "timestamp with time zone" if kind == "timestamptz" else kind
    comment = sql.SQL("COMMENT ON COLUMN {}.{} IS {}")
    connection.execute(comment.format(table, sql.Identifier(column), mark + spelled))


def _columns(connection: Connection, table: str) -> dict[str, _ExistingColumn]:
    return {
        name: _ExistingColumn(*rest) for name, *rest in connection.execute(_LIST_COLUMNS, [table])
    }


def _postgis_schema(connection: Connection) -> str:
    found = connection.execute(_FIND_POSTGIS).fetchone()
    if found is None:
        raise ConfigError(
            "This database has no PostGIS for the rows' geometry.",
            hint="Run 'CREATE EXTENSION postgis' in it, or set 'geometry: none'.",
        )
    return str(found[0])


def _column_name(name: str) -> str:
    """A column name that depends on no other field, and so stays when fields are added."""
    name = name.replace("\0", "")
    if name in _SYSTEM_COLUMNS or not name:
        return f"{name}_"
    if len(name.encode()) <= _LONGEST_NAME:
        return name
    ending = f"_{zlib.crc32(name.encode()):08x}"
    return name.encode()[: _LONGEST_NAME - len(ending)].decode(errors="ignore") + ending


def _column_type(kind: pl.DataType) -> str:
    if isinstance(kind, pl.Decimal | pl.UInt64 | pl.Int128 | pl.UInt128):
        return "numeric"
    if kind.is_numeric():
        return "bigint" if kind.is_integer() else "double precision"
    if kind.is_nested():
        return "jsonb"
    plain = {
        "Boolean": "boolean",
        "Datetime": "timestamptz",
        "Date": "date",
        "Time": "time",
        "Duration": "interval",
        "Binary": "bytea",
    }
    return plain.get(kind.base_type().__name__, "text")


def _as_copy_value(value: pl.Expr, kind: pl.DataType, column_kind: str) -> pl.Expr:
    if kind.is_float() and column_kind not in _FLOATS:
        return as_text(value, kind)  # A feed's 70.0 is meant for an integer column too.
    if kind == pl.Binary and column_kind == "bytea":
        return "\\x" + value.bin.encode("hex")
    if kind == pl.Duration and column_kind == "interval":
        return value.dt.total_microseconds().cast(pl.String) + " microseconds"
    return as_cell(value, kind)
