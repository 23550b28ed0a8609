"""Saves the state of a flow's steps with each commit, and restores it, also after an edit.

A live batch ends in one commit (`LiveLoop._commit` in `engine/live.py`):

1. Begin a transaction on the analytic's state.
2. Save the feeds' cursors and the clock.
3. Save the state that the batch has changed, `Checkpointer.save`.
4. Queue the batch's rows for their outputs, `Outbox.enqueue`, and save the journal.
5. Commit. Only now does the batch count.
6. Forget what was unsaved: `Checkpointer.committed`.
7. Wake the sink workers: `Outbox.deliver`.
8. Let the feeds' logs drop the rows that were read.

Invariants:

- Cursors, clock, state and queued rows on disk are always of the same batch. A crash before 5
  repeats the batch, and nothing of it has left. A crash after 5 finds its rows in the queues.
- Steps 1 to 5 may be repeated, as on a full disk. So `save` forgets nothing; only `committed` does.
- A checkpoint is incremental. Each commit appends a frame of the tracks that changed, and a later
  row replaces an earlier one of its track. Once most on disk is out of date, all tracks are written
  again, a few with each commit, and the older frames are dropped. No commit waits for a snapshot.
- State is dropped only when its step is gone from the file, and only by the first commit after
  that. It follows a step that is renamed. An edit that would lose held rows is refused.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Protocol

import polars as pl

from wakeline.core.errors import ConfigError
from wakeline.engine.corrections.journal import rename_in_journal
from wakeline.engine.flow import Flow
from wakeline.engine.holding import HELD, HoldRunner
from wakeline.engine.once import OnceRunner
from wakeline.engine.saved_steps import (
    COMMITTED,
    STARTING,
    Steps,
    committed_steps,
    latest_steps,
    noted_steps,
    renamed_state,
    renames_between,
)
from wakeline.engine.saved_tables import Encoded, cost_of, encoded
from wakeline.engine.windows import WindowRunner
from wakeline.plugin.track_events import DUE
from wakeline.store.packed import PackedTable
from wakeline.store.state import (
    CLOCK,
    HeldRows,
    KeysOnDisk,
    StateStore,
    holders,
    key_owners,
    saved_clock,
)
from wakeline.store.windows import WindowStore, window_owners

log = logging.getLogger(__name__)

# After the name of a step's state: the fences that its tracks were last tested against.
_FENCES = " fences"

# Small state is not worth rewriting at every other step. But each frame slows a restore.
_SLACK_ROWS = 1_000
_ROWS_RESTORED_AT_ONCE = 20_000
_FEWEST_REWRITTEN = 250
_DROPPED_A_STEP = 8


# Runners that write their own state.
_OnDisk = HoldRunner | OnceRunner | WindowRunner


class _Incremental(Protocol):
    """State that lives in memory, and is saved as frames. Nothing but frames passes through here,
    so its tracks need not be in this process."""

    @property
    def has_changes(self) -> bool: ...

    @property
    def size(self) -> int:
        """The rows of a whole copy."""

    def rewrite(self, start: int, fewest: int) -> int | None:
        """Count some more rows as unsaved. Returns where to go on, or None after the last."""

    def unsaved(self) -> Iterator[pl.DataFrame | PackedTable | Encoded]: ...

    def committed(self) -> None: ...


@dataclass(frozen=True)
class _Compaction:
    """How the frames on disk under one name stand."""

    # The rows on disk; during a rewrite, only those since it began.
    rows: int = 0
    # During a rewrite, the last frame from before it, and how far it has come.
    obsolete: int | None = None
    reached: int = 0
    # Frames up to this one are no longer needed.
    garbage: int = 0


class Checkpointer:
    def __init__(
        self,
        flow: Flow,
        store: StateStore,
        now: int,
        downtime: dict[str, int],
        before: "Checkpointer | None" = None,
    ) -> None:
        """Restores the flow's state, as committed when the clock was `now`.

        `downtime` is by the name of a state. One that inherits another's gains an entry there.
        `before` is that of the flow which this one replaces, if it has just what is on disk.
        """
        self._store, self._keyed_runners = store, flow.keyed_runners
        self._in_memory: dict[str, _Incremental] = {**flow.broadcast_runners, **flow.keyed_runners}
        self._on_disk: list[_OnDisk] = [*flow.holders.values(), *flow.once_runners.values()]
        self._on_disk += flow.window_runners.values()
        self._compactions = dict.fromkeys(self._in_memory, _Compaction())
        self._if_committed: dict[str, _Compaction] = {}

        saved = set(store.state_names())
        orphans = _OrphanedState(flow, store, saved, now)
        for name, other in orphans.inherited.items():
            downtime[name] = downtime.get(other, 0)
        for name in self._in_memory:
            try:
                if name in orphans.inherited:
                    flow.broadcast_runners[name].restore(store.state(orphans.inherited[name]))
                    flow.broadcast_runners[name].rewrite(0, 0)
                elif name in saved and name in flow.broadcast_runners:
                    flow.broadcast_runners[name].restore(self._read(name))
                elif name in saved and not (before and self._take_over(name, before, now)):
                    fences = store.whole_state(name + _FENCES)
                    flow.keyed_runners[name].restore(self._read(name), fences, now)
            except ConfigError as error:
                orphans.add_unfit(name, error)
                self._compactions[name] = _Compaction()
        # Until the first commit. A count is saved even with no rows, so that it is opened once.
        self._opened = flow.open_counts(saved, now)
        self._orphans: _OrphanedState | None = orphans

    @property
    def has_changes(self) -> bool:
        return any(each.has_changes for each in self._everything)

    def save(self) -> None:
        """Inside the step's transaction, which may be rolled back and tried again."""
        if self._orphans:
            self._orphans.drop()
            _commit_steps(self._store)
            for name, runner in self._keyed_runners.items():
                self._store.drop_state(name + _FENCES)
                if (fences := runner.known_fences()) is not None:
                    self._store.add_state(name + _FENCES, fences)
        for each in self._on_disk:
            each.save()
        changed = (name for name, state in self._in_memory.items() if state.has_changes)
        self._if_committed = {name: self._append(name) for name in {*changed, *self._opened}}

    def committed(self) -> None:
        self._compactions |= self._if_committed
        self._orphans, self._opened = None, []
        for each in self._everything:
            each.committed()

    @property
    def _everything(self) -> list[_Incremental | _OnDisk]:
        return [*self._in_memory.values(), *self._on_disk]

    def _take_over(self, name: str, before: "Checkpointer", now: int) -> bool:
        old = before._keyed_runners.get(name)
        if not (old and self._keyed_runners[name].take_over(old, now)):
            return False
        self._compactions[name] = before._compactions[name]
        return True

    def _append(self, name: str) -> _Compaction:
        store, state, disk = self._store, self._in_memory[name], self._compactions[name]
        if disk.garbage:
            store.drop_oldest(name, disk.garbage, _DROPPED_A_STEP)
        if disk.obsolete is None and disk.rows > 2 * state.size + _SLACK_ROWS:
            disk = replace(disk, rows=0, obsolete=store.last_state_number(), reached=0)
        is_rewriting = disk.obsolete is not None
        reached = state.rewrite(disk.reached, _FEWEST_REWRITTEN) if is_rewriting else None
        rows = disk.rows
        for table in map(encoded, state.unsaved()):
            store.add_blobs(name, table.blobs)
            rows += table.cost
        if reached is not None:
            return replace(disk, rows=rows, reached=reached)
        return _Compaction(rows, garbage=disk.obsolete or disk.garbage)

    def _read(self, name: str) -> Iterator[pl.DataFrame]:
        """Newest first, with small frames put together. An edit may have changed the columns."""
        waiting: list[pl.DataFrame] = []
        rows = 0
        for frame in self._store.state(name):
            if waiting and (
                frame.schema != waiting[0].schema or sum(map(len, waiting)) > _ROWS_RESTORED_AT_ONCE
            ):
                yield pl.concat(reversed(waiting))
                waiting = []
            waiting.append(frame)
            rows += cost_of(frame)
        self._compactions[name] = _Compaction(rows)
        yield pl.concat(reversed(waiting))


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


class _OrphanedState:
    """Saved state that no step has taken up: its step was removed, or is not built yet."""

    def __init__(self, flow: Flow, store: StateStore, saved: Set[str], now: int) -> None:
        """Refuses an edit that would lose held rows, and says what else is dropped."""
        self._store, self._now, self._steps = store, now, latest_steps(store.database)
        # Until a feed has shown its fields, the steps below it are not in the graph.
        unbuilt = {n for n, step in self._steps.items() if step.is_fed} - flow.graph.steps.keys()
        held = set(holders(store.database)) - flow.holders.keys()
        self._paused = {name for name in held if _step_of(name) in unbuilt}
        self._held = held - self._paused
        refuse_losing(self._held)
        self._keys = set(key_owners(store.database)) - flow.once_runners.keys() - unbuilt
        self._windows = set(window_owners(store.database)) - flow.window_runners.keys() - unbuilt

        # A new broadcast state starts from a saved one of the same feed, its own step's if it can.
        self.inherited = {
            name: other
            for name, each in flow.broadcast_runners.items()
            for other in sorted(saved, key=lambda other: _step_of(other) == _step_of(name))
            if name not in saved and other.endswith(f" with {each.broadcast.origin}")
        }
        used = flow.broadcast_runners.keys() | flow.keyed_runners.keys()
        self._state = [
            name
            for name in sorted(saved)
            if not used & {name, name.removesuffix(_FENCES)}
            and not name.endswith(f"/{HELD}")
            and _step_of(name) not in unbuilt
        ]
        for name in self._state:
            if not name.endswith(_FENCES) and name not in self.inherited.values():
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
        for name in self._windows:
            WindowStore(database, name).clear()


def _step_of(name: str) -> str:
    return name.partition("/")[0]


def start_steps(store: StateStore, steps: Steps) -> None:
    """Inside a transaction, before the state is restored. Each renamed step gets its old state.

    If this version then fails to start, the last one renames it back.
    """
    before = committed_steps(store.database)
    if renames := renames_between(before, steps):
        _rename_state(store, renames)
        before = {
            renames.get(name, name): replace(
                step.among(renames), is_renamed=step.is_renamed or name in renames
            )
            for name, step in before.items()
        }
        _save(store, COMMITTED, before)
    known = {
        name: replace(step, id=before[name].id, is_renamed=before[name].is_renamed)
        for name, step in steps.items()
        if name in before
    }
    _save(store, STARTING, {**steps, **known})
    for old, new in renames.items():
        log.info("The step '%s' goes on from the state of '%s'.", new, old)


def _commit_steps(store: StateStore) -> None:
    """Inside the transaction that drops the state of the steps that are gone."""
    if store.note(STARTING) is not None:
        steps = noted_steps(store.database, STARTING)
        _save(store, COMMITTED, {n: replace(s, is_renamed=False) for n, s in steps.items()})
        store.set_note(STARTING, None)


def _rename_state(store: StateStore, renames: Mapping[str, str]) -> None:
    for name in store.state_names():
        if (new := renamed_state(name, renames)) != name:
            store.rename_state(name, new)
    for name in holders(store.database):
        # A step, and maybe the fences that wait for its rows.
        new = "/".join(renames.get(part, part) for part in name.split("/"))
        HeldRows(store.database, name).rename(new)
    for old, new in renames.items():
        KeysOnDisk(store.database, old).rename(new)
        WindowStore(store.database, old).rename(new)
    runner = partial(renamed_state, renames=renames)
    rename_in_journal(store.database, lambda step: renames.get(step, step), runner)
    if clock := saved_clock(store):
        downtime = {
            renamed_state(n, renames): each for n, each in clock.get("downtime", {}).items()
        }
        store.set_note(CLOCK, clock | {"downtime": downtime})


def _save(store: StateStore, note: str, steps: Steps) -> None:
    store.set_note(note, {name: asdict(step) for name, step in steps.items()})
