"""Which steps the saved state belongs to, and how it follows one that is renamed."""

import logging
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from wakeline.engine.inflow import saved_clock
from wakeline.store import held_rows, key_set
from wakeline.store.checkpoints import Checkpoints
from wakeline.store.database import Database
from wakeline.store.notes import Notes

log = logging.getLogger(__name__)

# Notes: the steps as of the last commit, and those of a version that has yet to commit.
_COMMITTED, _STARTING = "steps", "starting steps"


@dataclass(frozen=True)
class SavedStep:
    tool: str
    # What it takes rows from, and then what it looks at.
    inputs: list[str]
    # Digests of its other settings, and of those among them that are not numbers.
    settings: str
    wording: str
    # Whether a feed's rows reach it, so that it may have to wait for their fields.
    is_fed: bool
    # Outlasts its name.
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    # Whether it has made no commit under this name.
    is_renamed: bool = False

    def among(self, renames: Mapping[str, str]) -> "SavedStep":
        return replace(self, inputs=[renames.get(name, name) for name in self.inputs])


Steps = Mapping[str, SavedStep]


def committed_steps(database: Database) -> Steps:
    return _load(database, _COMMITTED)


def latest_steps(database: Database) -> Steps:
    return _load(database, _STARTING) or _load(database, _COMMITTED)


def renames_between(before: Steps, after: Steps) -> dict[str, str]:
    """By step that is gone, the new one that is plainly the same.

    That is the only one with its tool, inputs and settings, or else with other numbers in those.
    A step with another condition is about something else, and must not end the old one's incidents.
    """
    renames: dict[str, str] = {}

    def pairs(likeness: Callable[[SavedStep], str]) -> dict[str, str]:
        alike: dict[object, tuple[list[str], list[str]]] = {}
        gone = {n: s.among(renames) for n, s in before.items() if n not in {*after, *renames}}
        new = {n: s for n, s in after.items() if n not in {*before, *renames.values()}}
        for side, steps in enumerate((gone, new)):
            for name, step in steps.items():
                key = step.tool, tuple(step.inputs), likeness(step)
                alike.setdefault(key, ([], []))[side].append(name)
        return {old[0]: now[0] for old, now in alike.values() if len(old) == len(now) == 1}

    # Each pair may show that the steps below it have the same inputs.
    while found := pairs(lambda step: step.settings) or pairs(lambda step: step.wording):
        renames |= found
    return renames


def start_steps(store: Checkpoints, steps: Steps) -> None:
    """Inside a transaction. If this version then fails to start, the last one renames back."""
    before = committed_steps(store.database)
    if renames := renames_between(before, steps):
        _move_state(store, renames)
        before = {
            renames.get(name, name): replace(
                step.among(renames), is_renamed=step.is_renamed or name in renames
            )
            for name, step in before.items()
        }
        _save(store, _COMMITTED, before)
    known = {
        name: replace(step, id=before[name].id, is_renamed=before[name].is_renamed)
        for name, step in steps.items()
        if name in before
    }
    _save(store, _STARTING, {**steps, **known})
    for old, new in renames.items():
        log.info("The step '%s' goes on from the state of '%s'.", new, old)


def commit_steps(store: Checkpoints) -> None:
    """Inside the transaction that drops the state of the steps that are gone."""
    if store.note(_STARTING) is not None:
        steps = _load(store.database, _STARTING)
        _save(store, _COMMITTED, {n: replace(s, is_renamed=False) for n, s in steps.items()})
        store.set_note(_STARTING, None)


def _move_state(store: Checkpoints, renames: Mapping[str, str]) -> None:
    for name in store.state_names():
        if (new := _state_name(name, renames)) != name:
            store.database.run("UPDATE state SET name = ? WHERE name = ?", new, name)
    for name in held_rows.holders(store.database):
        # A step, and maybe the fences that wait for its rows.
        new = "/".join(renames.get(part, part) for part in name.split("/"))
        held_rows.HeldRows(store.database, name).rename(new)
    for old, new in renames.items():
        key_set.KeysOnDisk(store.database, old).rename(new)
    if clock := saved_clock(store):
        downtime = {_state_name(n, renames): each for n, each in clock.get("downtime", {}).items()}
        store.set_note("clock", clock | {"downtime": downtime})


def _state_name(name: str, renames: Mapping[str, str]) -> str:
    """A label may name a step whose rows are looked at, as in `inside(boats) with boats`."""
    step, _, label = name.partition("/")
    for old, new in renames.items():
        named = re.escape(old)
        looked_at = rf"(?<= with ){named}$|(?<=\()(?<!prev\(){named}(?=[,)])"
        label = re.sub(looked_at, new, label)
    return f"{renames.get(step, step)}/{label}"


def _load(database: Database, note: str) -> dict[str, SavedStep]:
    noted: Any = Notes(database).note(note) or {}
    return {name: SavedStep(**step) for name, step in noted.items()}


def _save(store: Checkpoints, note: str, steps: Steps) -> None:
    store.set_note(note, {name: asdict(step) for name, step in steps.items()})
