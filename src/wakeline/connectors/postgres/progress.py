"""How far each output has got, in a table beside its own, so that both change in one commit."""

from contextlib import suppress

from psycopg import errors, sql
from psycopg.types.json import Jsonb

from wakeline.connectors.postgres.connection import Connection
from wakeline.connectors.postgres.copying import Table
from wakeline.connectors.postgres.table import create_if_missing
from wakeline.core.output import epochs_of

_NAME = "wakeline_deliveries"
_COLUMNS = """
    identity text, table_name text, sequence bigint, refused jsonb NOT NULL DEFAULT '{}',
    PRIMARY KEY (identity, table_name)"""
# The update takes the row's lock, and so waits for a killed run's commit that is under way.
_CLAIM = """
    INSERT INTO {progress} AS saved (identity, table_name) VALUES ({identity}, {table})
    ON CONFLICT (identity, table_name) DO UPDATE SET sequence = saved.sequence
    RETURNING sequence, refused"""
_SAVE = """
    UPDATE {progress} SET sequence = greatest(sequence, {sequence}), refused = {refused}
    WHERE identity = {identity} AND table_name = {table}"""
# Earlier epochs tell which of the rows that a restored backup has queued are here already.
_MOST_EPOCHS = 1_000
_FORGET = """
    DELETE FROM {progress} WHERE table_name = {table} AND identity IN (
        SELECT identity FROM {progress}
        WHERE table_name = {table} AND identity LIKE {epochs} AND identity != {identity}
        ORDER BY sequence DESC OFFSET {most})"""


class Progress:
    def __init__(self, connection: Connection, table: Table, identity: str) -> None:
        self._connection, name = connection, sql.Identifier(table.schema_name, _NAME)
        self._names = {"progress": name, "identity": identity, "table": table.name}
        create_if_missing(connection, name, _COLUMNS)
        forget = sql.SQL(_FORGET).format(
            epochs=epochs_of(identity), most=_MOST_EPOCHS, **self._names
        )
        # A role that may not delete only leaves some small rows behind.
        with suppress(errors.InsufficientPrivilege), connection.transaction():
            connection.execute(forget)

    def claim(self) -> tuple[int | None, dict[int, str]]:
        """The last sequence number that was saved, and by theirs why rows were refused."""
        [(done, refused)] = self._connection.execute(sql.SQL(_CLAIM).format(**self._names))
        return done, {int(number): reason for number, reason in refused.items()}

    def save(self, sequence: int, refused: dict[int, str]) -> None:
        values = {"sequence": sequence, "refused": Jsonb(refused), **self._names}
        self._connection.execute(sql.SQL(_SAVE).format(**values))
