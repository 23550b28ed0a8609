"""The keys that a step has seen, each with when it last came."""

import orjson
import polars as pl

from wakeline.store.database import Database

TABLES = (
    "TABLE IF NOT EXISTS keys (name TEXT, key TEXT, seen INTEGER NOT NULL,"
    " PRIMARY KEY (name, key)) WITHOUT ROWID",
    "INDEX IF NOT EXISTS keys_by_age ON keys (name, seen)",
)
KEYS = pl.Schema({"key": pl.String(), "seen": pl.Int64()})
# Besides one for each that is added. No single step pays for a whole day's keys.
_FORGOTTEN_A_STEP = 10_000


class KeysInMemory:
    """For a batch run."""

    def __init__(self) -> None:
        self._keys = pl.DataFrame(schema=KEYS)

    def find(self, keys: pl.Series) -> pl.DataFrame:
        return self._keys.join(keys.to_frame("key"), on="key")

    def put(self, keys: pl.DataFrame, forget_before: int) -> None:
        old, new = (each.filter(pl.col("seen") >= forget_before) for each in (self._keys, keys))
        self._keys = pl.concat([old.join(new, on="key", how="anti"), new])


class KeysOnDisk:
    """Keys cross into SQLite and back as one JSON text, so that Python touches none of them."""

    def __init__(self, database: Database, name: str) -> None:
        self._database, self._name = database, name

    def find(self, keys: pl.Series) -> pl.DataFrame:
        query = """
            SELECT json_group_array(json_array(asked.key, seen))
            FROM json_each(?) AS asked CROSS JOIN keys ON name = ? AND keys.key = asked.value"""
        ((found,),) = self._database.run(query, _as_json(keys), self._name)
        pairs = pl.Series([found]).str.json_decode(pl.List(pl.List(pl.Int64)))[0]
        return pl.DataFrame({"key": keys.gather(pairs.list.get(0)), "seen": pairs.list.get(1)})

    def put(self, keys: pl.DataFrame, forget_before: int) -> None:
        """Inside the step's transaction."""
        self._database.run(
            "REPLACE INTO keys SELECT ?, json_extract(value, '$.key'),"
            " json_extract(value, '$.seen') FROM json_each(?)",
            self._name,
            keys.sort("key").write_json(),
        )
        self._database.run(
            "DELETE FROM keys WHERE name = ?1 AND key IN"
            " (SELECT key FROM keys WHERE name = ?1 AND seen < ?2 LIMIT ?3)",
            self._name,
            forget_before,
            keys.height + _FORGOTTEN_A_STEP,
        )

    def rename(self, name: str) -> None:
        self._database.run("UPDATE OR REPLACE keys SET name = ? WHERE name = ?", name, self._name)

    def clear(self) -> None:
        self._database.run("DELETE FROM keys WHERE name = ?", self._name)


def key_owners(database: Database) -> list[str]:
    """It skips from name to name, where DISTINCT could read millions of keys."""
    names = [""]
    while name := database.run("SELECT min(name) FROM keys WHERE name > ?", names[-1])[0][0]:
        names.append(name)
    return names[1:]


def _as_json(keys: pl.Series) -> str:
    return orjson.dumps(keys.to_list()).decode()
