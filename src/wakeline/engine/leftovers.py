"""Saved state that no step has taken up: an edit has removed its step, or that is not built yet."""

import logging
from collections.abc import Iterable, Set

from wakeline.core.errors import ConfigError
from wakeline.core.moments import DUE
from wakeline.engine.early_rows import HELD
from wakeline.engine.flow import Flow
from wakeline.engine.saved_steps import commit_steps, latest_steps
from wakeline.store.checkpoints import Checkpoints
from wakeline.store.held_rows import HeldRows, holders
from wakeline.store.key_set import KeysOnDisk, key_owners

log = logging.getLogger(__name__)

# After the name of a step's state: the fences that its tracks were last tested against.
FENCES = " fences"


def refuse_losing(held: Iterable[str]) -> None:
    """Given the names of the held rows that an edit leaves with no step."""
    # Those with a slash are only fences that waited for a step's rows.
    if holding := [name for name in held if "/" not in name]:
        raise ConfigError(
            f"The step '{min(holding)}' is gone, but the saved state has rows that it holds.",
            "steps",
            hint="To rename it, change nothing else in that edit. To remove it, keep it until its"
            " rows have left: set `by: 0 s`, or stop the feed. Or start afresh (--fresh).",
        )


class Leftovers:
    def __init__(self, flow: Flow, store: Checkpoints, saved: Set[str], now: int) -> None:
        """Refuses an edit that would lose held rows, and says what else is dropped."""
        self._store, self._now, self._steps = store, now, latest_steps(store.database)
        # Until a feed has shown its fields, the steps below it are not in the graph.
        unbuilt = {n for n, step in self._steps.items() if step.is_fed} - flow.graph.steps.keys()
        held = set(holders(store.database)) - flow.holders.keys()
        self._paused = {name for name in held if _step_of(name) in unbuilt}
        self._held = held - self._paused
        refuse_losing(self._held)
        self._keys = set(key_owners(store.database)) - flow.key_sets.keys() - unbuilt

        # By new board, a saved one with the rows that its feed has sent; its own step's if it can.
        self.inherited = {
            name: other
            for name, each in flow.updates.items()
            for other in sorted(saved, key=lambda other: _step_of(other) == _step_of(name))
            if name not in saved and other.endswith(f" with {each.following.origin}")
        }
        used = flow.updates.keys() | flow.followers.keys()
        self._state = [
            name
            for name in sorted(saved)
            if not used & {name, name.removesuffix(FENCES)}
            and not name.endswith(f"/{HELD}")
            and _step_of(name) not in unbuilt
        ]
        for name in self._state:
            if not name.endswith(FENCES) and name not in self.inherited.values():
                log.warning("The saved state '%s' belongs to no step now, and is dropped.", name)

    def add_unfit(self, name: str, error: ConfigError) -> None:
        """State that no longer fits its step is refused, unless the step was renamed too."""
        step = _step_of(name)
        if not (step in self._steps and self._steps[step].is_renamed):
            raise ConfigError(
                f"The saved state of this step no longer fits: {error.message}.",
                *("steps", step),
                hint="Undo the edit, rename the step, or start afresh (--fresh, or the console).",
            ) from None
        log.warning("The saved state '%s' no longer fits, and is dropped: %s.", name, error.message)
        self._state.append(name)

    def drop(self) -> None:
        """Inside the first transaction."""
        database = self._store.database
        for name in self._state:
            self._store.drop_state(name)
        for name in self._held:
            HeldRows(database, name).clear()
        for name in self._paused:
            HeldRows(database, name).pause(DUE, self._now)
        for name in self._keys:
            KeysOnDisk(database, name).clear()
        commit_steps(self._store)


def _step_of(name: str) -> str:
    return name.partition("/")[0]
