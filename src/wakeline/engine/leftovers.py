"""Saved state that an edit has left with no step."""

import logging
from collections.abc import Set

from wakeline.core.errors import ConfigError
from wakeline.engine.early_rows import HELD
from wakeline.engine.flow import Flow
from wakeline.store.checkpoints import Checkpoints
from wakeline.store.held_rows import HeldRows, holders

log = logging.getLogger(__name__)

# After the name of a step's state: the fences that its tracks were last tested against.
FENCES = " fences"


class Leftovers:
    def __init__(self, flow: Flow, store: Checkpoints, saved: Set[str]) -> None:
        """Refuses an edit that would lose held rows, and says what else is dropped."""
        self._store, self._key_sets = store, list(flow.key_sets)
        self._held = set(holders(store.database)) - flow.holders.keys()
        # Those with a slash are only fences that waited for a step's rows.
        if orphans := [name for name in self._held if "/" not in name]:
            raise ConfigError(
                f"The step '{min(orphans)}' is gone, but the saved state has rows that it holds.",
                hint="Keep it until they have left, or start afresh (--fresh, or the console).",
            )

        # By new board, a saved one with the rows that its feed has sent; its own step's if it can.
        self.inherited = {
            name: other
            for name, each in flow.updates.items()
            for other in sorted(saved, key=lambda other: other.split("/")[0] == name.split("/")[0])
            if name not in saved and other.endswith(f" with {each.following.origin}")
        }
        used = flow.updates.keys() | flow.followers.keys()
        self._state = [
            name
            for name in sorted(saved)
            if not used & {name, name.removesuffix(FENCES)} and not name.endswith(f"/{HELD}")
        ]
        for name in self._state:
            if not name.endswith(FENCES) and name not in self.inherited.values():
                log.warning("The saved state '%s' belongs to no step now, and is dropped.", name)

    def drop(self) -> None:
        """Inside the first transaction."""
        for name in self._state:
            self._store.drop_state(name)
        for name in self._held:
            HeldRows(self._store.database, name).clear()
        self._store.drop_keys(but=self._key_sets)
