"""Rejected records on their way back to a feed."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from wakeline.store.database import Database

_MOST_AT_ONCE = 10_000

_TABLES = (
    "TABLE IF NOT EXISTS mailbox (number INTEGER PRIMARY KEY, feed TEXT, record TEXT)",
    # What was ever handed back, so that nothing is twice.
    "TABLE IF NOT EXISTS handed_back (key TEXT PRIMARY KEY) WITHOUT ROWID",
)


class Mailbox:
    def __init__(self, database: Database) -> None:
        self._database = database
        for table in _TABLES:
            database.run(f"CREATE {table}")

    def post(self, records: Iterable[tuple[str, str, str]]) -> int:
        """Each is a key, a feed and a record. Returns how many had a new key."""
        run, count = self._database.run, 0
        with self._database.transaction():
            for key, feed, record in records:
                if not run("SELECT 1 FROM handed_back WHERE key = ?", key):
                    run("INSERT INTO handed_back VALUES (?)", key)
                    run("INSERT INTO mailbox (feed, record) VALUES (?, ?)", feed, record)
                    count += 1
        return count

    def mark(self, keys: Iterable[str]) -> None:
        """These went back through another mailbox."""
        with self._database.transaction():
            for key in keys:
                self._database.run("INSERT OR IGNORE INTO handed_back VALUES (?)", key)

    def handed_back(self) -> list[str]:
        return [key for (key,) in self._database.run("SELECT key FROM handed_back")]

    @contextmanager
    def take(self) -> Iterator[Mapping[str, list[str]]]:
        """The oldest records, by feed. They are removed when the block ends without an error."""
        found = self.oldest()
        by_feed: dict[str, list[str]] = {}
        for _, feed, record in found:
            by_feed.setdefault(feed, []).append(record)
        yield by_feed
        if found:
            self.remove(found[-1][0])

    def oldest(self) -> list[tuple[int, str, str]]:
        """Each is a number, a feed and a record."""
        query = "SELECT number, feed, record FROM mailbox ORDER BY number LIMIT ?"
        return self._database.run(query, _MOST_AT_ONCE)

    def remove(self, through: int) -> None:
        self._database.run("DELETE FROM mailbox WHERE number <= ?", through)
