"""A live run's table, which gets each row once, whenever the run is killed.

The transaction that adds rows also records the last of them, in a table beside theirs. It records
the refused rows too, since a crash may keep the news of them from the queue.
"""

import operator
from functools import reduce

import polars as pl
import psycopg
from pydantic import JsonValue

from wakeline.connectors.postgres.connection import Connection, explained, said
from wakeline.connectors.postgres.copying import Table
from wakeline.connectors.postgres.progress import Progress
from wakeline.connectors.postgres.table import MOST_COLUMNS, Destination
from wakeline.core.errors import ConfigError, RunError
from wakeline.core.output import SEQUENCE, Appender, NotDelivered

_FAULTS_OF_A_ROW = (
    psycopg.DataError,
    psycopg.IntegrityError,
    psycopg.errors.RaiseException,  # A trigger.
    psycopg.errors.ProgramLimitExceeded,  # A value too long for an index.
)


class TableAppender(Appender):
    def __init__(self, destination: Destination, identity: str) -> None:
        self._destination, self._identity = destination, identity
        self._session: tuple[Connection, Table, Progress] | None = None

    def append(self, rows: pl.DataFrame, after: JsonValue) -> None:
        if rows.is_empty():
            return
        try:
            with explained():
                reasons = self._commit(*self._connected(), rows)
        except (ConfigError, RunError) as error:
            self.close()
            # A missing right is mended in the database, while the rows wait.
            raise RunError(error.message, hint=error.hint) from None
        at = rows[SEQUENCE].is_in(list(reasons)).arg_true()
        if refused := dict(zip(at, map(reasons.__getitem__, rows[SEQUENCE][at]), strict=True)):
            raise NotDelivered(refused[at[0]], taken=rows.height, refused=refused)

    def close(self) -> None:
        if self._session:
            self._session[0].close()
        self._session = None

    def _connected(self) -> tuple[Connection, Table, Progress]:
        if self._session is None:
            connection = self._destination.connect()
            try:
                self._destination.begin(connection)
                table = self._destination.prepare(connection, live=True)
                progress = Progress(connection, table, self._identity)
                connection.commit()
            except BaseException:
                connection.close()
                raise
            self._session = connection, table, progress
        return self._session

    def _commit(
        self, connection: Connection, table: Table, progress: Progress, rows: pl.DataFrame
    ) -> dict[int, str]:
        """Add the rows that are new. Gives, by sequence number, why some are refused."""
        self._destination.begin(connection)
        done, saved = progress.claim()
        first, last = rows[SEQUENCE][0], rows[SEQUENCE][-1]
        refused = {number: reason for number, reason in saved.items() if number >= first}
        new = rows if done is None or done < first else rows.filter(pl.col(SEQUENCE) > done)
        if table.no_room:
            beyond = reduce(operator.or_, (new[field].is_not_null() for field in table.no_room))
            reason = f"The row has more fields than a table's {MOST_COLUMNS:,} columns."
            refused |= dict.fromkeys(new[SEQUENCE].filter(beyond), reason)
            new = new.filter(~beyond)
        if not new.is_empty():
            refused |= _insert_what_fits(connection, table, new)
        progress.save(last, refused)
        connection.commit()
        return refused


def _insert_what_fits(connection: Connection, table: Table, rows: pl.DataFrame) -> dict[int, str]:
    try:
        with connection.transaction():
            table.insert(connection, rows)
    except psycopg.Error as error:
        if not _is_fault_of_a_row(error):
            raise
        if rows.height == 1:
            return {rows[SEQUENCE].item(): said(error)}
        half = rows.height // 2
        refused = _insert_what_fits(connection, table, rows[:half])
        return refused | _insert_what_fits(connection, table, rows[half:])
    return {}


def _is_fault_of_a_row(error: psycopg.Error) -> bool:
    # PostGIS has no error code of its own for a position that it cannot project.
    is_unprojectable = (error.diag.message_primary or "").startswith("transform: ")
    return isinstance(error, _FAULTS_OF_A_ROW) or is_unprojectable
