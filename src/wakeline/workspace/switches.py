"""Which items the user has stopped. All others run."""

from pathlib import Path

from wakeline.core.folders import Kind
from wakeline.store.database import Database

FORMAT_VERSION = 1


class Switches:
    def __init__(self, path: Path) -> None:
        self._database = Database(path, FORMAT_VERSION)
        self._database.run("CREATE TABLE IF NOT EXISTS stopped (kind, name, UNIQUE (kind, name))")
        self._stopped = set(self._database.run("SELECT kind, name FROM stopped"))

    def close(self) -> None:
        self._database.close()

    def is_stopped(self, kind: Kind, name: str) -> bool:
        return (kind, name) in self._stopped

    def stop(self, kind: Kind, name: str) -> None:
        self._database.run("INSERT OR IGNORE INTO stopped VALUES (?, ?)", kind, name)
        self._stopped.add((kind, name))

    def start(self, kind: Kind, name: str) -> None:
        self._database.run("DELETE FROM stopped WHERE kind = ? AND name = ?", kind, name)
        self._stopped.discard((kind, name))
