"""The `postgres` output."""

from typing import TYPE_CHECKING

import polars as pl
from pydantic import Field, SecretStr

from wakeline.connectors.extras import require
from wakeline.core.errors import ConfigError, under
from wakeline.core.output import Appender, Delivery, TableOutput, Writer
from wakeline.core.reading import NONE
from wakeline.core.schema import Schema
from wakeline.core.units import PositiveDuration, quantity

if TYPE_CHECKING:
    from wakeline.connectors.postgres.table import Destination


class PostgresOutput(TableOutput):
    """Writes rows to a PostgreSQL table, with their geometry in a PostGIS column.

    The table is created if it is missing, and gains a column for each new field. In a live run
    each row is there once, also after a crash. A batch run is one transaction.

    ```yaml
    history: {type: postgres, url: "${DATABASE_URL}", table: fleet.visits}
    ```
    """

    kind = "postgres"

    url: SecretStr
    """`postgresql://user:password@host/database`. What it leaves out comes from the `PG`
    environment variables."""
    table: str = Field(min_length=1)
    """The table, as `name` or `schema.name`, in its exact case."""
    geometry: str | None = None
    """The PostGIS column, or `none` to write only fields. By default the table's first, else a
    new one called `geom`."""
    timeout: PositiveDuration = quantity("60 s")
    """How long to wait for a lock that another session holds."""

    def check(self, schema: Schema, *, live: bool) -> None:
        require("psycopg", "postgres", "A postgres output")
        from wakeline.connectors.postgres.connection import parse

        with under("url"):
            parse(self.url.get_secret_value())
        super().check(schema, live=live)
        if self.write == "replace_period":
            _time_field(schema)
        if not schema.fields and (self.geometry == NONE or not schema.has("position")):
            raise ConfigError("These rows have no field to write.")

    def writer(self, schema: Schema) -> Writer:
        from wakeline.connectors.postgres.writer import Period, TableWriter

        period = None
        if self.write == "replace_period":
            assert self._span, "it was not told its period"
            period = Period(_time_field(schema), self._span)
        return TableWriter(self._destination(schema), replace=self.write != "append", period=period)

    def appender(self, schema: Schema, delivery: Delivery) -> Appender:
        from wakeline.connectors.postgres.appender import TableAppender

        return TableAppender(self._destination(schema), delivery.identity)

    def _destination(self, schema: Schema) -> "Destination":
        from wakeline.connectors.postgres.table import Destination

        return Destination(self.url, self.table, self.geometry, self.timeout, schema)


def _time_field(schema: Schema) -> str:
    """The field by which the table's rows belong to a period."""
    names = schema.keys.time
    if len(names) != 1 or not isinstance(schema.fields.get(names[0]), pl.Datetime):
        raise ConfigError(
            "A table's rows belong to a period by their key time, which is not one field of these.",
            "write",
            hint="Keep the time field in the rows, or write to a layer.",
        )
    return names[0]
