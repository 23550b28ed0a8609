"""Saves and restores the state of a live flow's steps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import polars as pl

from wakeline.core.errors import ConfigError
from wakeline.engine.first_seen import FirstSeen
from wakeline.engine.flow import Flow
from wakeline.engine.holding import Holder
from wakeline.engine.leftovers import FENCES, Leftovers
from wakeline.engine.tracks.follower import Follower
from wakeline.engine.updates import Updates
from wakeline.store.checkpoints import Checkpoints

# What one more table costs to keep and to read, in rows.
_ROWS_A_TABLE = 50
# Small state is not worth rewriting at every other step.
_SLACK_ROWS = 20_000
_FEWEST_REWRITTEN = 2_000
_DROPPED_A_STEP = 8


@dataclass(frozen=True)
class _Ledger:
    # The rows on disk; during a rewrite, only those since it began.
    rows: int = 0
    # During a rewrite, the last table from before it, and how far it has come.
    obsolete: int | None = None
    reached: int = 0
    # Tables up to this one are no longer needed.
    garbage: int = 0


class Journal:
    """Each step appends the tracks that it changed. Once most on disk is out of date, all tracks
    are written again, a few with each step, and what came before is dropped."""

    def __init__(self, flow: Flow, store: Checkpoints, now: int, downtime: dict[str, int]) -> None:
        """Restores the flow's state, as committed when the clock was `now`."""
        self._store = store
        self._parts: dict[str, Updates | Follower] = {**flow.updates, **flow.followers}
        self._on_disk: list[Holder | FirstSeen] = [*flow.holders.values(), *flow.key_sets.values()]
        self._ledgers = dict.fromkeys(self._parts, _Ledger())
        self._if_committed: dict[str, _Ledger] = {}
        self._followers = flow.followers

        saved = set(store.state_names())
        leftovers = Leftovers(flow, store, saved, now)
        for name, other in leftovers.inherited.items():
            downtime[name] = downtime.get(other, 0)
        for name, part in self._parts.items():
            try:
                if name in saved:
                    self._restore(name, now)
                elif isinstance(part, Updates) and name in leftovers.inherited:
                    part.restore(store.state(leftovers.inherited[name]))
                    part.rewrite(0, 0)
            except ConfigError as error:
                leftovers.add_unfit(name, error)
                self._ledgers[name] = _Ledger()
        self._leftovers: Leftovers | None = leftovers

    @property
    def has_changes(self) -> bool:
        return any(each.has_changes for each in self._everything)

    def save(self) -> None:
        """Inside the step's transaction, which may be rolled back and tried again."""
        if self._leftovers:
            self._leftovers.drop()
            for name, follower in self._followers.items():
                self._store.drop_state(name + FENCES)
                if (fences := follower.known_fences()) is not None:
                    self._store.add_state(name + FENCES, fences)
        for each in self._on_disk:
            each.save()
        changed = (name for name, part in self._parts.items() if part.has_changes)
        self._if_committed = {name: self._append(name) for name in changed}

    def committed(self) -> None:
        self._ledgers |= self._if_committed
        self._leftovers = None
        for each in self._everything:
            each.committed()

    @property
    def _everything(self) -> list[Updates | Follower | Holder | FirstSeen]:
        return [*self._parts.values(), *self._on_disk]

    def _append(self, name: str) -> _Ledger:
        store, part, ledger = self._store, self._parts[name], self._ledgers[name]
        if ledger.garbage:
            store.drop_oldest(name, ledger.garbage, _DROPPED_A_STEP)
        if ledger.obsolete is None and ledger.rows > 2 * part.size + _SLACK_ROWS:
            ledger = replace(ledger, rows=0, obsolete=store.last_state_number(), reached=0)
        is_rewriting = ledger.obsolete is not None
        reached = part.rewrite(ledger.reached, _FEWEST_REWRITTEN) if is_rewriting else None
        for table in part.unsaved():
            store.add_state(name, table)
            ledger = replace(ledger, rows=ledger.rows + table.height + _ROWS_A_TABLE)
        if reached is not None:
            return replace(ledger, reached=reached)
        return _Ledger(ledger.rows, garbage=ledger.obsolete or ledger.garbage)

    def _restore(self, name: str, now: int) -> None:
        part, saved = self._parts[name], self._read(name)
        if isinstance(part, Updates):
            part.restore(saved)
        else:
            part.restore(saved, self._store.whole_state(name + FENCES), now)

    def _read(self, name: str) -> Iterator[pl.DataFrame]:
        """Newest first, with small tables put together. An edit may have changed the columns."""
        waiting: list[pl.DataFrame] = []
        for table in self._store.state(name):
            if waiting and (
                table.schema != waiting[0].schema or sum(map(len, waiting)) > _SLACK_ROWS
            ):
                yield pl.concat(reversed(waiting))
                waiting = []
            waiting.append(table)
            self._ledgers[name] = _Ledger(self._ledgers[name].rows + table.height + _ROWS_A_TABLE)
        yield pl.concat(reversed(waiting))
