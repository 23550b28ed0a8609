"""Rows into a table, through COPY."""

from collections.abc import Mapping
from dataclasses import dataclass
from io import BytesIO
from typing import Self

import polars as pl
from psycopg import sql

from wakeline.connectors.postgres.connection import Connection
from wakeline.connectors.postgres.values import copied
from wakeline.core.columns import Z
from wakeline.geo.encode import to_wkb

_ROWS_AT_ONCE = 2**15
_STAGE = sql.Identifier("pg_temp", "wakeline_rows")
_TYPE = "SELECT {gis}.postgis_typmod_type({modifier}), {gis}.postgis_typmod_srid({modifier})"


@dataclass(frozen=True)
class ShapeColumn:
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
        query = sql.SQL(_TYPE).format(gis=sql.Identifier(postgis), modifier=modifier)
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
class Table:
    schema_name: str
    name: str
    # By field, its column's name and type.
    columns: Mapping[str, tuple[str, str]]
    shape: ShapeColumn | None
    # The fields that it cannot have columns for.
    no_room: tuple[str, ...] = ()

    @property
    def identifier(self) -> sql.Identifier:
        return sql.Identifier(self.schema_name, self.name)

    def insert(self, connection: Connection, rows: pl.DataFrame) -> None:
        conversion = self.shape.conversion(has_z=Z in rows) if self.shape else None
        if self.shape is None or conversion is None:
            self._copy(connection, self.identifier, rows)
            return
        # COPY calls no functions, so the rows pass through a table that takes any geometry.
        fields = self._names()[:-1]
        any_shape = sql.SQL("NULL::{}.geometry AS {}").format(
            sql.Identifier(self.shape.postgis), sql.Identifier(self.shape.name)
        )
        stage = sql.SQL("CREATE TABLE {} AS SELECT {} FROM {} WITH NO DATA")
        connection.execute(stage.format(_STAGE, _listed(*fields, any_shape), self.identifier))
        self._copy(connection, _STAGE, rows)
        move = sql.SQL("INSERT INTO {0} ({1}) SELECT {2} FROM {3}; DROP TABLE {3}")
        columns, values = _listed(*self._names()), _listed(*fields, conversion)
        connection.execute(move.format(self.identifier, columns, values, _STAGE))

    def _names(self) -> list[sql.Identifier]:
        names = [name for name, _ in self.columns.values()]
        return [*map(sql.Identifier, [*names, self.shape.name] if self.shape else names)]

    def _copy(self, connection: Connection, into: sql.Identifier, rows: pl.DataFrame) -> None:
        statement = sql.SQL("COPY {} ({}) FROM STDIN (FORMAT csv)")
        with connection.cursor().copy(statement.format(into, _listed(*self._names()))) as copy:
            for part in rows.iter_slices(_ROWS_AT_ONCE):
                copy.write(self._csv(part))

    def _csv(self, rows: pl.DataFrame) -> bytes:
        # By position, since Polars reads some names as patterns.
        cells = [
            copied(pl.nth(rows.get_column_index(field)), rows.schema[field], kind)
            for field, (_, kind) in self.columns.items()
        ]
        if self.shape:
            cells.append(_with_srid(pl.lit(to_wkb(rows)).bin.encode("hex")))
        text = BytesIO()
        numbered = rows.select(cell.alias(str(n)) for n, cell in enumerate(cells))
        # Quotes tell empty text from null, and `\.` from the end of the data.
        numbered.write_csv(text, include_header=False, quote_style="non_numeric")
        return text.getvalue()


def _listed(*parts: sql.Composable) -> sql.Composable:
    return sql.SQL(", ").join(parts)


def _with_srid(wkb: pl.Expr) -> pl.Expr:
    """Little-endian WKB in hexadecimal, extended by a flag in its type and 4326 behind that."""
    return pl.concat_str(wkb.str.head(8), pl.lit("20e6100000"), wkb.str.slice(10))
