"""The transactions in which rows reach a PostgreSQL table.

A batch run is one transaction. In a live run, the transaction that adds rows also records the last
of them in `wakeline_deliveries`, so each row arrives once, whenever the run is killed. It records
the refused rows too, since a crash may keep the news of them from the queue.
"""

import operator
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial, reduce
from typing import NamedTuple

import polars as pl
import psycopg
from psycopg import errors, sql
from psycopg.types.json import Jsonb
from pydantic import JsonValue

from wakeline.connectors.postgres.connection import Connection, explained, said
from wakeline.connectors.postgres.correcting import CANNOT_EDIT, Results, open_results
from wakeline.connectors.postgres.keeping import KeptRows
from wakeline.connectors.postgres.tables import (
    MOST_COLUMNS,
    Destination,
    PostgresTable,
    create_if_missing,
)
from wakeline.connectors.settling import Settling
from wakeline.core.run_context import iso
from wakeline.core.units import to_datetime
from wakeline.plugin import (
    CHANGED,
    RESULT,
    RETRACTED,
    REVISION,
    SEQUENCE,
    Appender,
    ConfigError,
    Delivery,
    NotDelivered,
    RunError,
    Span,
    Writer,
    epochs_of,
    last_of_each_result,
    under,
)
from wakeline.plugin.output import owner_of

_DELIVERIES = "wakeline_deliveries"
_DELIVERY_COLUMNS = """
    identity text, table_name text, sequence bigint, refused jsonb NOT NULL DEFAULT '{}',
    PRIMARY KEY (identity, table_name)"""
# The update takes the row's lock, and so waits for a killed run's commit that is under way.
_CLAIM = """
    INSERT INTO {record} AS saved (identity, table_name) VALUES ({identity}, {table})
    ON CONFLICT (identity, table_name) DO UPDATE SET sequence = saved.sequence
    RETURNING sequence, refused"""
_SAVE = """
    UPDATE {record} SET sequence = greatest(sequence, {sequence}), refused = {refused}
    WHERE identity = {identity} AND table_name = {table}"""
# Earlier epochs tell which of the rows that a restored backup has queued are here already.
_MOST_EPOCHS = 1_000
_FORGET = """
    DELETE FROM {record} WHERE table_name = {table} AND identity IN (
        SELECT identity FROM {record}
        WHERE table_name = {table} AND identity LIKE {epochs} AND identity != {identity}
        ORDER BY sequence DESC OFFSET {most})"""

# Unlike TRUNCATE, this lets readers see the old rows until the commit.
# The lock keeps two runs at once from leaving the rows of both.
_EMPTY = "LOCK TABLE {0} IN SHARE ROW EXCLUSIVE MODE; DELETE FROM {0} WHERE {1}"

_FAULTS_OF_A_ROW = (
    psycopg.DataError,
    psycopg.IntegrityError,
    psycopg.errors.RaiseException,  # A trigger.
    psycopg.errors.ProgramLimitExceeded,  # A value too long for an index.
)


class _DeliveryRecord:
    """How far an output has got, in a table beside its own, so that both change in one commit."""

    def __init__(self, connection: Connection, table: PostgresTable, identity: str) -> None:
        self._connection, name = connection, sql.Identifier(table.schema_name, _DELIVERIES)
        self._names = {"record": name, "identity": identity, "table": table.name}
        create_if_missing(connection, name, _DELIVERY_COLUMNS)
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


class ReplacedPeriod(NamedTuple):
    field: str
    span: Span


class PostgresWriter(Writer):
    def __init__(
        self, destination: Destination, *, replace: bool, period: ReplacedPeriod | None
    ) -> None:
        """With a `period`, only the rows within it are replaced."""
        self._period, self._replaces = period, replace
        self._connection = destination.connect()
        try:
            with under("table"), explained():
                destination.begin(self._connection)
                self._table = destination.prepare(self._connection)
                if replace:
                    empty = sql.SQL(_EMPTY).format(self._table.identifier, self._replaced())
                    self._connection.execute(empty)
                keeping = self._keeping = destination.keeping
                self._kept = keeping and KeptRows(self._connection, self._table, keeping)
        except BaseException:
            self.discard()
            raise

    def write(self, rows: pl.DataFrame) -> None:
        if self._period:
            _check_within(rows, self._period)
        with under("table"), explained():
            if self._kept and self._keeping:
                self._kept.apply(self._keeping.keyed(rows))
            else:
                self._table.insert(self._connection, rows)

    def finish(self) -> None:
        # A connection that was lost meanwhile must show before another output is published.
        with under("table"), explained():
            self._connection.execute("SELECT")
            if self.ticket and not self._replaces:
                record = _DeliveryRecord(self._connection, self._table, self.ticket.identity)
                if record.claim()[0] == self.ticket.number:
                    self._connection.rollback()
                else:
                    record.save(self.ticket.number, {})

    def publish(self) -> None:
        with under("table"), explained():
            self._connection.commit()
        self._connection.close()

    def discard(self) -> None:
        self._connection.close()

    def _replaced(self) -> sql.Composable:
        if self._period is None:
            return sql.SQL("true")
        field, span = self._period
        column, kind = self._table.columns.get(field, (field, "generated"))
        if kind not in ("timestamptz", "timestamp"):
            raise ConfigError(f"The column '{column}' is {kind}, so it cannot tell a row's period.")
        # Text with an offset of zero is read as the rows' own times are, by either type.
        start, end = (to_datetime(time).isoformat() for time in span)
        return sql.SQL("{0} >= {1} AND {0} < {2}").format(sql.Identifier(column), start, end)


def _check_within(rows: pl.DataFrame, period: ReplacedPeriod) -> None:
    """A row outside the period would be there twice after a rerun, or be lost to the next run."""
    field, (start, end) = period
    times = rows[field].dt.epoch("us")
    if not times.is_between(start, end, closed="left").fill_null(False).all():
        raise RunError(
            f"Some rows have a '{field}' outside the period from {iso(start)} to {iso(end)}.",
            "write",
            hint="Make time bins fit the period, or filter those rows out.",
        )


class PostgresAppender(Appender):
    def __init__(self, destination: Destination, delivery: Delivery, *, in_place: bool) -> None:
        self._destination, self._delivery, self._in_place = destination, delivery, in_place
        self._session: tuple[Connection, PostgresTable, _DeliveryRecord] | None = None
        # Opened with the first row that may be corrected, so that other tables gain no column.
        self._results: Results | None = None
        # In place of that, for a table with one row a key.
        self._kept: KeptRows | None = None
        keeping = destination.keeping
        self._settling = keeping and Settling(keeping, delivery, is_corrected=in_place)

    def append(self, rows: pl.DataFrame, after: JsonValue) -> None:
        if rows.is_empty():
            return
        try:
            with explained():
                # First, so that an edit which the table refuses costs no earlier rows.
                session = self._connected()
                with self._settling.of(rows) if self._settling else nullcontext(rows) as changes:
                    reasons = self._commit(*session, rows, changes)
        except (ConfigError, RunError) as error:
            self.close()
            # A missing right is mended in the database, while the rows wait.
            raise RunError(error.message, hint=error.hint) from None
        at = rows[SEQUENCE].is_in(list(reasons)).arg_true()
        refused = dict(zip(at, map(reasons.__getitem__, rows[SEQUENCE][at]), strict=True))
        NotDelivered.raise_for(refused, rows.height)

    def close(self) -> None:
        if self._session:
            self._session[0].close()
        if self._results:
            self._results.close()
        if self._settling:
            self._settling.close()
        self._session = self._results = None

    def _connected(self) -> tuple[Connection, PostgresTable, _DeliveryRecord]:
        if self._session is None:
            connection = self._destination.connect()
            try:
                self._destination.begin(connection)
                table = self._destination.prepare(connection, live=True)
                record = _DeliveryRecord(connection, table, self._delivery.identity)
                keeping = self._destination.keeping
                self._kept = KeptRows(connection, table, keeping) if keeping else None
                connection.commit()
            except BaseException:
                connection.close()
                raise
            self._session = connection, table, record
        return self._session

    def _commit(
        self,
        connection: Connection,
        table: PostgresTable,
        record: _DeliveryRecord,
        given: pl.DataFrame,
        rows: pl.DataFrame,
    ) -> dict[int, str]:
        """Apply the rows that are new. Gives, by sequence number, why some are refused.

        `rows` are the `given` ones, or for a table with `keep` the changes that those make.
        """
        self._destination.begin(connection)
        if self._in_place and not (self._results or self._kept) and RESULT in rows:
            schema = self._destination.schema
            self._results = open_results(connection, table, schema, self._delivery)
            # Readers wait for as long as the lock of an ALTER is held.
            connection.commit()
            self._destination.begin(connection)
        done, saved = record.claim()
        first, last = given[SEQUENCE][0], given[SEQUENCE][-1]
        refused = {number: reason for number, reason in saved.items() if number >= first}
        if self._kept and (keeping := self._destination.keeping) and keeping.keep == "open":
            starts = given[SEQUENCE].filter(keeping.starts_afresh(keeping.keyed(given)))
            if any(done is None or start > done for start in starts):
                self._kept.drop_rows_of(owner_of(self._delivery.identity))
        is_all_new = done is None or done < first or self._kept
        new = rows if is_all_new else rows.filter(pl.col(SEQUENCE) > done)
        if table.no_room:
            beyond = reduce(operator.or_, (new[field].is_not_null() for field in table.no_room))
            reason = f"The row has more fields than a table's {MOST_COLUMNS:,} columns."
            refused |= dict.fromkeys(new[SEQUENCE].filter(beyond), reason)
            new = new.filter(~beyond)
        refused |= self._apply(connection, table, new)
        record.save(last, refused)
        if self._results:
            self._results.committing()
        connection.commit()
        if self._results:
            self._results.committed()
        return refused

    def _apply(
        self, connection: Connection, table: PostgresTable, rows: pl.DataFrame
    ) -> dict[int, str]:
        if self._kept:
            return _apply_what_fits(connection, self._kept.apply, rows)
        apply = self._results.apply if self._results else partial(table.insert, connection)
        if REVISION not in rows or not rows[REVISION].count():
            return _apply_what_fits(connection, apply, rows)
        cause = "Its rows cannot be found again by this role."
        if self._results:
            # A retracted row may hold a key that a later one needs.
            is_kept = pl.col(REVISION).ne_missing(RETRACTED)
            edits = last_of_each_result(rows).sort(is_kept, maintain_order=True)
            try:
                with connection.transaction():
                    return _apply_what_fits(connection, apply, edits)
            except CANNOT_EDIT as error:
                cause = said(error)
        # A table that only takes new rows must go on taking them.
        is_edit = rows[REVISION].is_in([RETRACTED, CHANGED]).fill_null(False)
        reason = (
            f"The table cannot be corrected. {cause} With 'corrections: added' it is not tried."
        )
        refused = dict.fromkeys(rows[SEQUENCE].filter(is_edit), reason)
        return refused | _apply_what_fits(connection, apply, rows.filter(~is_edit).drop(REVISION))


def _apply_what_fits(
    connection: Connection, apply: Callable[[pl.DataFrame], None], rows: pl.DataFrame
) -> dict[int, str]:
    if rows.is_empty():
        return {}
    try:
        with connection.transaction():
            apply(rows)
    except psycopg.Error as error:
        if not _is_fault_of_a_row(error):
            raise
        if rows.height == 1:
            return {rows[SEQUENCE].item(): said(error)}
        half = rows.height // 2
        refused = _apply_what_fits(connection, apply, rows[:half])
        return refused | _apply_what_fits(connection, apply, rows[half:])
    return {}


def _is_fault_of_a_row(error: psycopg.Error) -> bool:
    # PostGIS has no error code of its own for a position that it cannot project.
    is_unprojectable = (error.diag.message_primary or "").startswith("transform: ")
    return isinstance(error, _FAULTS_OF_A_ROW) or is_unprojectable
