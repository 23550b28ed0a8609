"""Keeps on disk the editions of sources that the rows of a backlog have yet to meet.

A file has only its latest edition. So without these, a restart would judge rows that have long
waited, as they do while a cluster is down, by fences that came after them.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from wakeline.core.errors import ConfigError
from wakeline.core.schema import fitted
from wakeline.engine.holding import HELD
from wakeline.plugin.inputs import Table
from wakeline.store.state import StateStore

# By source, and by the time of the clock from which each counts. The first is the one in use.
Editions = Mapping[str, Mapping[int, Table]]


class SavedEditions:
    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._names = {name for name in store.state_names() if _is_edition(name)}

    @property
    def is_empty(self) -> bool:
        return not self._names

    def read(self, today: Mapping[str, Table]) -> Editions:
        """With the fields that the sources have `today` too, since steps may now need those."""
        found = defaultdict[str, dict[int, Table]](dict)
        for name in self._names:
            source, _, time = name.partition("/")[0].partition("@")
            if source in today and (rows := self._store.whole_state(name)) is not None:
                schema = today[source].schema
                schema = schema.with_columns({**rows.schema, **schema.columns})
                with suppress(ConfigError):
                    rows = fitted(rows, schema.columns)
                    found[source][int(time)] = replace(today[source], rows=rows, schema=schema)
        return {source: dict(sorted(each.items())) for source, each in found.items()}

    def keep_only(self, editions: Editions) -> None:
        wanted = {
            f"{source}@{time}/{HELD}": table
            for source, each in editions.items()
            for time, table in each.items()
        }
        if wanted.keys() == self._names:
            return
        with self._store.database.transaction():
            for name in self._names - wanted.keys():
                self._store.drop_state(name)
            for name in wanted.keys() - self._names:
                self._store.add_state(name, wanted[name].rows)
        self._names = {*wanted}


def _is_edition(name: str) -> bool:
    """No name of a user's has an @."""
    return name.endswith(f"/{HELD}") and "@" in name
