"""The schemas that stored rows had, which outlast an edit of the analytic."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Self

from wakeline.core.schema import KeyFields, Schema
from wakeline.store.database import Database, from_blob, to_blobs

TABLE = "TABLE IF NOT EXISTS schemas (digest TEXT PRIMARY KEY, json TEXT, arrow BLOB)"


@dataclass(frozen=True)
class StoredSchema:
    schema: Schema
    digest: str
    _roles: str
    _no_rows: bytes

    @classmethod
    def of(cls, schema: Schema) -> Self:
        marks = [sorted(schema.derived), sorted(schema.mixed)]
        roles = json.dumps([asdict(schema.keys), sorted(schema.computed), *marks * any(marks)])
        ((_, no_rows),) = to_blobs(schema.empty())
        digest = hashlib.blake2b(roles.encode() + no_rows, digest_size=12).hexdigest()
        return cls(schema, digest, roles, no_rows)

    @classmethod
    def load(cls, database: Database, digest: str) -> Self:
        query = "SELECT json, arrow FROM schemas WHERE digest = ?"
        ((roles, no_rows),) = database.run(query, digest)
        keys, *marks = json.loads(roles)
        keys = {key: tuple(each) if isinstance(each, list) else each for key, each in keys.items()}
        schema = Schema(dict(from_blob(no_rows).schema), KeyFields(**keys), *map(frozenset, marks))
        return cls(schema, digest, roles, no_rows)

    def save(self, database: Database) -> None:
        statement = "INSERT OR IGNORE INTO schemas VALUES (?, ?, ?)"
        database.run(statement, self.digest, self._roles, self._no_rows)
