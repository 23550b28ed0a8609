"""Which items the user has stopped, and which analytics were started afresh."""

import secrets
from pathlib import Path

from wakeline.core.folders import Kind
from wakeline.store.database import Database

FORMAT_VERSION = 1


class Switches:
    def __init__(self, path: Path) -> None:
        self._database = Database(path, FORMAT_VERSION)
        self._database.run("CREATE TABLE IF NOT EXISTS stopped (kind, name, UNIQUE (kind, name))")
        self._database.run("CREATE TABLE IF NOT EXISTS lives (analytic PRIMARY KEY, life)")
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

    def life_of(self, analytic: str) -> str | None:
        """Stands for its latest fresh start. State from any other life is to be dropped."""
        found = self._database.run("SELECT life FROM lives WHERE analytic = ?", analytic)
        return next((life for (life,) in found), None)

    def renew(self, analytic: str) -> None:
        self._database.run("REPLACE INTO lives VALUES (?, ?)", analytic, secrets.token_hex(8))

    def forget(self, kind: Kind, name: str) -> None:
        self.start(kind, name)
        if kind == "analytics":
            self._database.run("DELETE FROM lives WHERE analytic = ?", name)
