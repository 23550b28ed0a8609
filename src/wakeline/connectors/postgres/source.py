"""The `postgres` source."""

from collections.abc import Set
from typing import Self

from pydantic import SecretStr, model_validator

from wakeline.connectors.extras import require
from wakeline.core.connector import Source, Table
from wakeline.core.errors import under
from wakeline.core.schema import Key
from wakeline.formats.records import GEOMETRY, Records
from wakeline.formats.rows import to_table


class PostgresSource(Source):
    """Reads a PostgreSQL table or query, with its PostGIS geometry, in a read-only transaction.

    ```yaml
    zones: {type: postgres, url: "${DATABASE_URL}", table: gis.zones, id: name}
    ```
    """

    kind = "postgres"

    url: SecretStr
    """`postgresql://user:password@host/database`. What it leaves out comes from the `PG`
    environment variables."""
    table: str | None = None
    """A table or view, as `name` or `schema.name`, in its exact case."""
    query: str | None = None
    """One `SELECT`, in place of `table`."""

    @model_validator(mode="after")
    def _reads_one_thing(self) -> Self:
        if bool(self.table) == bool(self.query):
            raise ValueError("Set either 'table' or 'query'.")
        return self

    def records(self, most_rows: int | None = None) -> list[Records]:
        """The rows, not yet keyed."""
        require("psycopg", "postgres", "A postgres source")
        from wakeline.connectors.postgres.connection import read_only
        from wakeline.connectors.postgres.reading import read, select_all

        with under("url"):
            session = read_only(self.url.get_secret_value())
        with under("table" if self.table else "query"), session as connection:
            query = select_all(connection, self.table) if self.table else self.query or ""
            return [read(connection, query, self.table or "query", self.geometry, most_rows)]

    def reading(self, records: Records) -> Self:
        """A PostGIS column that `geometry` names has become the rows' own geometry."""
        is_own = GEOMETRY in records.frame
        return self.model_copy(update={"geometry": None}) if is_own else self

    def load(self, needs: Set[Key]) -> Table:
        [records] = self.records()
        return to_table([records], self.reading(records), needs)
