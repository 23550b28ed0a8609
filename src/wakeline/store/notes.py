"""Small named values that a store keeps beside its rows."""

import json

from pydantic import JsonValue

from wakeline.store.database import Database


class KeepsNotes:
    """For a store whose database has a table `notes`, of `name` and `json`."""

    database: Database

    def note(self, name: str) -> JsonValue:
        found = self.database.run("SELECT json FROM notes WHERE name = ?", name)
        value: JsonValue = json.loads(found[0][0]) if found else None
        return value

    def set_note(self, name: str, value: object) -> None:
        self.database.run("REPLACE INTO notes VALUES (?, ?)", name, json.dumps(value))


class Notes(KeepsNotes):
    """For one who has only the database."""

    def __init__(self, database: Database) -> None:
        self.database = database
