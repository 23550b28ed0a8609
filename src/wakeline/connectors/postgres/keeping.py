"""A table with `keep: latest` or `keep: open`.

`latest.upserts` picks one row for each key of a batch. Hidden columns hold what it takes to weigh
that against the table's row, so runs and analytics can share a table, and a repeat changes nothing.
"""

import polars as pl
from psycopg import errors, sql

from wakeline.connectors.postgres.connection import Connection
from wakeline.connectors.postgres.tables import PostgresTable, add_indexed_columns, listed
from wakeline.plugin import HIDDEN, NEVER, RESULT, REVISION, ConfigError
from wakeline.plugin.events import TIE
from wakeline.plugin.keeping import DATED, ENDED, KEY, SENDER, Keeping
from wakeline.store.layers import latest
from wakeline.store.layers.columns import PLACED, UP_TO

_KEPT_BY = f"{HIDDEN}kept_by"  # the setting that made the row's key
STORED_COLUMNS = {
    KEY: "text",
    DATED: "int8",
    TIE: "int8",
    PLACED: "int8",
    SENDER: "text",
    _KEPT_BY: "text",
}
_IS_SETTLED = f"{HIDDEN}is_settled"
_STAGED = {**STORED_COLUMNS, UP_TO: "int8", ENDED: "bool", _IS_SETTLED: "bool"}

# Of the staged row `s` and the table's row `t`. A row that someone else has added has no date.
_WINS = f"""coalesce(
    (t.{DATED}, t.{TIE}) <= (s.{UP_TO}, CASE WHEN s.{_IS_SETTLED} THEN {NEVER} ELSE s.{TIE} END),
    true)"""
_MOVES = f"""CASE
    WHEN s.{_IS_SETTLED} THEN {_WINS}
    WHEN {_WINS} OR t.{PLACED} IS DISTINCT FROM t.{DATED}
        THEN s.{PLACED} >= coalesce(t.{PLACED}, {-NEVER}) END"""
_UPSERT = f"""
    DELETE FROM {{table}} t USING {{staged}}
    WHERE t.{KEY} = s.{KEY} AND s.{ENDED} AND coalesce(t.{DATED} <= s.{UP_TO}, true);
    UPDATE {{table}} t SET {{assignments}} FROM {{staged}}
    WHERE t.{KEY} = s.{KEY} AND NOT s.{ENDED} AND ({_WINS} OR {_MOVES});
    INSERT INTO {{table}} ({{names}}) SELECT {{names}} FROM {{staged}}
    WHERE NOT s.{ENDED} AND NOT EXISTS (SELECT FROM {{table}} t WHERE t.{KEY} = s.{KEY})"""
_ADOPT = f"""
    UPDATE {{table}} t SET {KEY} = s.{KEY} FROM {{staged}}
    WHERE t.{KEY} IS NULL AND {{same_fields}}"""
_HAS_TWINS = f"""
    SELECT FROM {{table}} WHERE {KEY} IS NULL AND ({{fields}}) IS NOT NULL
    GROUP BY {{fields}} HAVING count(*) > 1 LIMIT 1"""
# Only `keep: all` fills RESULT, which a table need not have. Keys find such a row only by adoption.
_OTHER_SETTING = f"""
    SELECT coalesce({_KEPT_BY}, 'keep: all') FROM {{table}} t
    WHERE {_KEPT_BY} != {{setting}}
       OR {KEY} IS NULL AND NOT {{adopts}} AND to_jsonb(t.*) ->> '{RESULT}' IS NOT NULL
    LIMIT 1"""


class KeptRows:
    """All of it is inside a transaction."""

    def __init__(self, connection: Connection, table: PostgresTable, keeping: Keeping) -> None:
        self._connection, self._keys = connection, keeping.schema.keys
        self._setting = keeping.setting
        self._table = table.with_columns(STORED_COLUMNS)
        try:
            add_indexed_columns(connection, table, STORED_COLUMNS, is_sparse=False)
        except errors.InsufficientPrivilege:
            columns = ", ".join(f"ADD {name} {kind}" for name, kind in STORED_COLUMNS.items())
            name = table.identifier.as_string(connection)
            raise ConfigError(
                f"'keep: {keeping.keep}' needs columns of its own, and this role may not add them.",
                hint=f"As the owner, run: ALTER TABLE {name} {columns};"
                f" CREATE INDEX ON {name} ({KEY})",
            ) from None
        # By these, a row that was there before becomes its key's.
        fields = self._keys.track if keeping.is_by_track else keeping.key
        known = [table.columns[field][0] for field in fields if field in table.columns]
        self._key_columns = [*map(sql.Identifier, known)] if len(known) == len(fields) else []
        other = sql.SQL(_OTHER_SETTING).format(
            table=table.identifier, setting=self._setting, adopts=bool(self._key_columns)
        )
        if found := connection.execute(other).fetchone():
            raise ConfigError(
                f"The table has rows of '{found[0]}', which '{self._setting}' would never replace.",
                hint="Empty it, write to another, or put the setting back.",
            )
        twins = sql.SQL(_HAS_TWINS).format(
            table=table.identifier, fields=listed(*self._key_columns)
        )
        if self._key_columns and connection.execute(twins).fetchone() is not None:
            raise ConfigError(
                f"The table has several rows with one {', '.join(known)}, which it would keep.",
                hint="Empty it, or write to another.",
            )

    def apply(self, rows: pl.DataFrame) -> None:
        """Keyed or settled rows."""
        if (rows := latest.upserts(rows, self._keys)).is_empty():
            return
        rows = rows.with_columns(
            *(pl.lit(None).alias(name) for name in (PLACED, SENDER) if name not in rows),
            latest.HAS_ENDED,
            pl.lit(self._setting).alias(_KEPT_BY),
            pl.col(REVISION).is_not_null().alias(_IS_SETTLED),
        )
        connection, table = self._connection, self._table
        # Else two writers could each add a row for one key.
        name = table.identifier.as_string(connection)
        connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [name])
        with table.with_columns(_STAGED).staged(connection, rows) as staged:
            parts = {"table": table.identifier, "staged": staged}
            if self._key_columns:
                equal = (sql.SQL("t.{0} = s.{0}").format(name) for name in self._key_columns)
                same_fields = sql.SQL(" AND ").join(equal)
                connection.execute(sql.SQL(_ADOPT).format(same_fields=same_fields, **parts))
            parts |= {"names": listed(*table.names), "assignments": self._assignments()}
            connection.execute(sql.SQL(_UPSERT).format(**parts))

    def drop_rows_of(self, owner: str) -> None:
        statement = sql.SQL(f"DELETE FROM {{}} WHERE {SENDER} = {{}}")
        self._connection.execute(statement.format(self._table.identifier, owner))

    def _assignments(self) -> sql.Composable:
        table, placing = self._table, {PLACED, *latest.position_fields(self._keys)}
        columns = {name: field in placing for field, (name, _) in table.columns.items()}
        columns |= {table.shape.name: True} if table.shape else {}
        return listed(
            *(
                sql.SQL("{0} = CASE WHEN {1} THEN s.{0} ELSE t.{0} END").format(
                    sql.Identifier(name), sql.SQL(_MOVES if is_position else _WINS)
                )
                for name, is_position in columns.items()
            )
        )
