"""An analytic's outputs with `from: alarms`. The server sends to them, since the analytic's own
process may be the trouble. For that reason too, their queues are in a state of their own."""

import copy
import logging
import time
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from wakeline.analytic.defining.definition import Definition
from wakeline.analytic.defining.draft import Draft
from wakeline.analytic.defining.variables import Variables
from wakeline.analytic.defining.wiring import ALARMS
from wakeline.core.alarms import Alarm, Alarms
from wakeline.core.clock import wall_time
from wakeline.core.errors import RunError, WakelineError, under, unexpected
from wakeline.core.output import SEQUENCE, Output
from wakeline.engine.delivery import ALARM_SCHEMA, Outbox
from wakeline.store.checkpoints import Checkpoints, shared_database
from wakeline.store.queues import Batch, Queue, Queues
from wakeline.workspace.status import OutputStatus

log = logging.getLogger(__name__)

_RETRY_S = 30.0
_ROWS_AT_ONCE = 1_000


class AlarmOutputs:
    def __init__(self, folder: Path, alarms: Alarms) -> None:
        """`folder` is that of the analytic's own state."""
        self._folder, self._alarms = folder, alarms
        self._draft: Draft | None = None
        self._left_out: Collection[str] = ()
        self._settings: dict[str, object] = {}
        self._variables = Variables({})
        self._opened = ExitStack()
        self._outbox: Outbox | None = None
        self._retry_at: float | None = None
        self._rows = Counter[str]()
        alarms.listeners.append(self._count)

    @property
    def names(self) -> Collection[str]:
        return self._settings.keys()

    @property
    def statuses(self) -> dict[str, OutputStatus]:
        with suppress(RunError):
            return {
                name: OutputStatus.of(health, self._rows[name])
                for name, health in (self._outbox.health if self._outbox else {}).items()
            }
        return {}

    def use(self, draft: Draft | None, left_out: Collection[str] = ()) -> None:
        """The outputs of this version from now on. The rest of it need not be valid."""
        if draft is self._draft and left_out == self._left_out:
            return
        self._draft, self._left_out = draft, left_out
        self._variables, settings = Variables(draft.environment if draft else {}), {}
        for name, written in _alarm_settings(draft).items() if draft else ():
            with suppress(WakelineError):
                if name not in left_out:
                    settings[name] = self._variables.fill(written)
        if settings != self._settings:
            self._settings = settings
            self._open()

    def tend(self) -> None:
        if self._retry_at is not None and time.monotonic() >= self._retry_at:
            self._open()
        try:
            if self._outbox:
                self._outbox.deliver(wall_time())
        except Exception as error:
            if self._retry_at is None:
                self._failed(error)

    def close(self) -> None:
        """What cannot be delivered within a moment stays queued."""
        outbox, self._outbox = self._outbox, None
        with self._opened, suppress(Exception):
            if outbox:
                outbox.finish(is_final=False)

    def _open(self) -> None:
        """One output that cannot work keeps no alarm from the others."""
        self._opened.close()
        self._outbox = self._retry_at = None
        names = list(self._settings)
        while names:
            try:
                return self._start(names)
            except Exception as error:
                self._opened.close()
                names = [name for name in names if name not in self._failed(error)]
        return None

    def _start(self, names: list[str]) -> None:
        assert self._draft
        path, outputs = self._draft.file.path, {n: _built(self._draft, n) for n in names}
        for name, output in outputs.items():
            with under("outputs", name):
                output.check(ALARM_SCHEMA, live=True)
                output.starting(path, outputs.values())
        store = self._opened.enter_context(closing(self._store(names)))
        outbox = Outbox(outputs, store, self._folder, self._alarms, self._variables.mask)
        self._opened.callback(outbox.close)
        outbox.route_alarms(names, path.stem)
        outbox.open(dict.fromkeys(names, ALARM_SCHEMA))
        self._outbox = outbox

    def _store(self, names: list[str]) -> Checkpoints:
        try:
            store = Checkpoints(self._folder / ALARMS)
        except RunError as error:
            log.error("%s Alarms are sent all the same, and a restart may repeat them.", error)
            return Checkpoints(None)
        # That state may be just what is wrong.
        with suppress(RunError):
            _take_over(self._folder, store, names)
        return store

    def _failed(self, error: Exception) -> Collection[str]:
        """Returns the outputs that are to blame."""
        key = error.key if isinstance(error, WakelineError) else ()
        cause = error.message if isinstance(error, WakelineError) else unexpected(error)
        blamed = [name for name in self.names if key[:2] == ("outputs", name)] or self.names
        for name in blamed:
            self._alarms.start("output_stuck", name, self._variables.mask_error(cause, key))
        self._retry_at = time.monotonic() + _RETRY_S
        return blamed

    def _count(self, alarm: Alarm, has_started: bool) -> None:
        self._rows.update(list(self.names))


def _alarm_settings(draft: Draft) -> dict[str, Mapping[str, object]]:
    data = draft.file.data if isinstance(draft.file.data, dict) else {}
    sections = {name: each for name, each in data.items() if isinstance(each, dict)}
    outputs = sections.pop("outputs", {})
    named = [sections.get(each, {}) for each in ("feeds", "sources", "steps")]
    if any(ALARMS in each for each in (*named, *draft.shelf.values())):
        return {}
    return {n: o for n, o in outputs.items() if isinstance(o, dict) and o.get("from") == ALARMS}


def _built(draft: Draft, name: str) -> Output:
    file = copy.copy(draft.file)
    file.data = {"outputs": {name: draft.file.data["outputs"][name]}}
    return Definition(replace(draft, file=file, shelf={})).outputs[name]


def _take_over(folder: Path, store: Checkpoints, names: Collection[str]) -> None:
    """What the analytic's own process has queued and announced, as under `wakeline run`."""
    with shared_database(folder) as theirs:
        if not theirs.has_table("alarms"):
            return
        ((identity,),) = theirs.run("SELECT value FROM identity")
        for queue in Queues(theirs).all():
            if queue.output in names:
                _move(queue, Queues(store.database).of(queue.output, identity))
        if announced := theirs.run("SELECT trouble, item, cause, since FROM alarms"):
            with store.database.transaction():
                store.database.run(
                    "CREATE TABLE IF NOT EXISTS alarms (trouble, item, cause, since)"
                )
                for alarm in announced:
                    store.database.run("INSERT INTO alarms VALUES (?, ?, ?, ?)", *alarm)
            theirs.run("DELETE FROM alarms")


def _move(old: Queue, new: Queue) -> None:
    """The rows keep their ids."""
    for refused in old.undelivered():
        new.advance(new.standing().delivered, new.mark(), refused)
    if old.count_undelivered():
        old.database.run("DELETE FROM undelivered WHERE output = ?", old.output)
    while batch := old.read(old.standing().delivered, _ROWS_AT_ONCE):
        with new.database.transaction():
            new.put(Batch(batch.rows.drop(SEQUENCE), batch.stored))
        old.advance(batch.rows[SEQUENCE][-1] + 1, old.mark())
