"""A batch run's rows, in one transaction."""

from typing import NamedTuple

import polars as pl
from psycopg import sql

from wakeline.connectors.postgres.connection import explained
from wakeline.connectors.postgres.progress import Progress
from wakeline.connectors.postgres.table import Destination
from wakeline.core.errors import ConfigError, RunError, under
from wakeline.core.occasion import Span, iso
from wakeline.core.output import Writer
from wakeline.core.units import to_datetime

# Unlike TRUNCATE, this lets readers see the old rows until the commit.
# The lock keeps two runs at once from leaving the rows of both.
_EMPTY = "LOCK TABLE {0} IN SHARE ROW EXCLUSIVE MODE; DELETE FROM {0} WHERE {1}"


class Period(NamedTuple):
    field: str
    span: Span


class TableWriter(Writer):
    def __init__(self, destination: Destination, *, replace: bool, period: Period | None) -> None:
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
        except BaseException:
            self.discard()
            raise

    def write(self, rows: pl.DataFrame) -> None:
        if self._period:
            _check_within(rows, self._period)
        with under("table"), explained():
            self._table.insert(self._connection, rows)

    def finish(self) -> None:
        # A connection that was lost meanwhile must show before another output is published.
        with under("table"), explained():
            self._connection.execute("SELECT")
            if self.ticket and not self._replaces:
                progress = Progress(self._connection, self._table, self.ticket.identity)
                if progress.claim()[0] == self.ticket.number:
                    self._connection.rollback()
                else:
                    progress.save(self.ticket.number, {})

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


def _check_within(rows: pl.DataFrame, period: Period) -> None:
    """A row outside the period would be there twice after a rerun, or be lost to the next run."""
    field, (start, end) = period
    times = rows[field].dt.epoch("us")
    if not times.is_between(start, end, closed="left").fill_null(False).all():
        raise RunError(
            f"Some rows have a '{field}' outside the period from {iso(start)} to {iso(end)}.",
            "write",
            hint="Make time bins fit the period, or filter those rows out.",
        )
