"""The latest messages that a feed has logged, by which it knows one that a broker sends again."""

import json
from collections.abc import Mapping

from wakeline.store.database import Database

# Several times what a broker may leave unacknowledged.
MOST_DELIVERIES = 5_000


class FeedDeliveries:
    """A digest for each packet id. They share the log's database, and so its commits."""

    def __init__(self, database: Database) -> None:
        self._run = database.run
        self._run("CREATE TABLE IF NOT EXISTS deliveries (so_far INTEGER PRIMARY KEY, json TEXT)")

    def latest(self) -> dict[int, str]:
        found = self._run("SELECT json FROM deliveries ORDER BY so_far")
        return {packet: digest for (text,) in found for packet, digest in json.loads(text)}

    def add(self, deliveries: Mapping[int, str]) -> None:
        ((so_far,),) = self._run("SELECT coalesce(max(so_far), 0) FROM deliveries")
        values = so_far + len(deliveries), json.dumps(list(deliveries.items()))
        self._run("INSERT INTO deliveries VALUES (?, ?)", *values)
        self._run("DELETE FROM deliveries WHERE so_far <= ?", so_far - MOST_DELIVERIES)
