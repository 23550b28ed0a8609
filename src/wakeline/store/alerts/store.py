"""The file of alerts, and what all who change an alert have in common.

- An alert's status follows from its other columns, and only `settle` sets it.
- A reminder or escalation waits only while its alert is open.
- An alert that is open or acknowledged is kept for ever.
"""

from collections.abc import Mapping
from pathlib import Path
from threading import Lock
from typing import Any, Literal

import orjson
import polars as pl

from wakeline.core.folders import STATE
from wakeline.core.units import DAY
from wakeline.plugin.alerting import AlertRule
from wakeline.store import tables
from wakeline.store.database import Database, Notes

Status = Literal["open", "acknowledged", "cleared", "closed", "withdrawn"]
Happening = Literal[
    "opened", "corrected", "cleared", "reopened", "withdrawn", "orphaned", "escalated",
    "acknowledged", "closed", "noted",
]  # fmt: skip

# Of alerts that are over.
KEPT_FOR = 90 * DAY
MOST_KEPT = 100_000
_DROPPED_AT_ONCE = 2_000
# How long sightings outlast `correct_late`.
SPARE_TIME = DAY

AMONG = "IN (SELECT value FROM json_each(?))"
_ONGOING = """SELECT {}(time) FROM sightings AS others WHERE others.episode = sightings.episode
    AND others.rule = sightings.rule AND others.role = 'ongoing'"""
# Of a sighting: it goes on with its episode, and is neither the first nor the last to do so.
IS_IN_BETWEEN = (
    f"role = 'ongoing' AND time > ({_ONGOING.format('min')}) AND time < ({_ONGOING.format('max')})"
)
HAS_NO_ALERT = """NOT EXISTS (
    SELECT 1 FROM alerts WHERE episode = sightings.episode AND alerts.rule = sightings.rule)"""

_SETTLE = f"""UPDATE alerts SET touched = ?, status = CASE
    WHEN is_withdrawn THEN 'withdrawn'
    WHEN closed IS NOT NULL THEN 'closed'
    WHEN ended IS NOT NULL THEN 'cleared'
    WHEN acknowledged IS NOT NULL THEN 'acknowledged'
    ELSE 'open' END WHERE id {AMONG}"""
_CALL_OFF = f"""UPDATE messages INDEXED BY messages_by_alert SET state = 'cancelled'
    WHERE alert {AMONG} AND state = 'waiting' AND kind IN ('reminder', 'escalation')
    AND (SELECT status FROM alerts WHERE id = alert) != 'open'"""
# One that may yet be corrected stays, or the correction would open it again.
_OUTDATED = f"""SELECT id FROM (
        SELECT id, touched, row_number() OVER (ORDER BY touched DESC) AS place FROM alerts
        WHERE status IN ('cleared', 'closed', 'withdrawn')) AS over
    WHERE touched < ?1 - {KEPT_FOR} OR (place > ?2
        AND id NOT IN (SELECT alert FROM messages WHERE state = 'waiting')
        AND NOT EXISTS (SELECT 1 FROM alerts JOIN sightings USING (episode, rule)
            WHERE alerts.id = over.id AND expires > ?1 + {SPARE_TIME}))"""


def as_json(value: object) -> str:
    return orjson.dumps(value).decode()


def as_searched(text: pl.Expr) -> pl.Expr:
    """Someone on a phone types neither capitals nor accents."""
    plain = text.str.normalize("NFKD").str.replace_all(r"[\u0300-\u036f]", "")
    return plain.str.to_lowercase().str.replace_many(
        ["ß", "ς"], ["ss", "\N{GREEK SMALL LETTER SIGMA}"]
    )


def tested_values(
    why: Mapping[str, Any], fields: Mapping[str, Any], answers: str | None
) -> dict[str, Any]:
    """Of an alert's columns, the values that its rule went by."""
    tested = {name: fields[name] for name in why["tested"] if name in fields}
    return tested | dict(orjson.loads(answers or "{}"))


class AlertStore:
    """It is opened at first use, so a file that is damaged stops nothing else."""

    def __init__(self, root: Path) -> None:
        self.path = root / STATE / "alerts.sqlite"
        self._database: Database | None = None
        self._lock = Lock()

    @property
    def database(self) -> Database:
        with self._lock:
            self._database = self._database or Database(self.path, tables.ALERTS)
            return self._database

    def close(self) -> None:
        if self._database:
            self._database.close()

    def run(self, statement: str, *values: object) -> list[Any]:
        return self.database.run(statement, *values)

    @property
    def inbox(self) -> str | None:
        """The address of the console's page, for messages to link to. A server notes it."""
        noted = Notes(self.database).note("inbox")
        return str(noted) if noted else None

    @inbox.setter
    def inbox(self, address: str) -> None:
        Notes(self.database).set_note("inbox", address)

    def rule_id(self, rule: AlertRule, title: str) -> int:
        """A new output with the title or the step of one that is gone has only been renamed."""
        query = "SELECT id, output, title, origin FROM rules WHERE analytic = ?"
        for number, *settings in self.run(query, rule.analytic):
            if settings == [rule.output, title, rule.origin]:
                return int(number)
        with self.database.transaction():
            likeness = {
                number: (output == rule.output, title == its_title, origin == rule.origin)
                for number, output, its_title, origin in self.run(query, rule.analytic)
                if output == rule.output or output not in rule.outputs
            }
            found = max(likeness, key=likeness.__getitem__, default=None)
            if found is None or not any(likeness[found]):
                found = self.run("SELECT ifnull(max(id), 0) + 1 FROM rules")[0][0]
            self.run(
                "INSERT INTO rules VALUES (?1, ?2, ?3, ?4, ?5, NULL) ON CONFLICT (id) DO UPDATE"
                " SET state = iif(output = ?3, state, NULL), output = ?3, title = ?4, origin = ?5",
                *(found, rule.analytic, rule.output, title, rule.origin),
            )
        return int(found)

    def rename_analytic(self, old: str, new: str) -> None:
        """May be repeated. What a deleted analytic left under the new name keeps its alerts."""
        if not self.path.exists():
            return
        with self.database.transaction():
            self.run(
                "UPDATE rules SET output = output || ' (' || id || ')' WHERE analytic = ?"
                " AND output IN (SELECT output FROM rules WHERE analytic = ?)",
                *(new, old),
            )
            self.run("UPDATE rules SET analytic = ? WHERE analytic = ?", new, old)

    def add_history(
        self, ids: list[int], now: int, what: Happening, who: str | None = None, note: str = ""
    ) -> None:
        statement = "INSERT INTO history SELECT NULL, value, ?, ?, ?, ? FROM json_each(?)"
        self.run(statement, now, what, who, note or None, as_json(ids))

    def settle(self, ids: list[int], now: int) -> None:
        """After any change to these alerts, in the same transaction."""
        self.run(_SETTLE, now, as_json(ids))
        self.run(_CALL_OFF, as_json(ids))

    def prune(self, now: int) -> None:
        outdated = [number for (number,) in self.run(_OUTDATED, now, MOST_KEPT)]
        for start in range(0, len(outdated), _DROPPED_AT_ONCE):
            with self.database.transaction():
                # A correction may have opened one again since.
                gone = self.run(
                    f"DELETE FROM alerts WHERE id {AMONG}"
                    " AND status NOT IN ('open', 'acknowledged') RETURNING id, episode, rule",
                    as_json(outdated[start : start + _DROPPED_AT_ONCE]),
                )
                for table in ("history", "messages"):
                    ids = as_json([number for number, *_ in gone])
                    self.run(f"DELETE FROM {table} WHERE alert {AMONG}", ids)
                self.database.run_many(
                    "DELETE FROM sightings WHERE episode = ? AND rule = ?", (e[1:] for e in gone)
                )
        self.run("DELETE FROM deliveries WHERE at < ?", now - KEPT_FOR)
        expired = f"expires < ? AND ({IS_IN_BETWEEN} OR {HAS_NO_ALERT})"
        self.run(f"DELETE FROM sightings WHERE {expired}", now)
