"""An analytic's alarms, as the server has them, and the outputs that they go to.

They are those of its worker, of its feeds and of the server, and those that only show from outside,
such as that it has no worker.

- The server sends them, since the worker may be the trouble. For that reason too, their queues are
  in a state of their own, `alarms/state.sqlite`.
- An alarm ends only when its trouble is known to be over. A new worker, or a new server, is given
  time to find it again, so a restart neither ends nor repeats it.

Not thread-safe.
"""

import copy
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from wakeline.analytic.config.definition import Definition, Draft
from wakeline.analytic.config.settings import Variables
from wakeline.analytic.config.wiring import ALARMS
from wakeline.core.alarms import Alarm, Alarms, Trouble, Troubles
from wakeline.core.clock import wall_time
from wakeline.core.errors import DamagedFileError, RunError, WakelineError, under, unexpected
from wakeline.core.folders import LAYERS, STATE
from wakeline.core.logs import speaking_for
from wakeline.engine.shards.hosts import CLUSTER_DOWN
from wakeline.engine.sinks import ALARM_SCHEMA, Outbox
from wakeline.feeds.host import FeedHost
from wakeline.plugin.output import SEQUENCE, Output
from wakeline.store.queues import Queue, QueuedRows, Queues
from wakeline.store.state import StateStore, holders, identity_of, shared_database
from wakeline.store.too_late import TooLate
from wakeline.workspace.deploy.deployment import Deployment
from wakeline.workspace.deploy.version import Version
from wakeline.workspace.deploy.worker import Worker
from wakeline.workspace.scheduler import RunHistory
from wakeline.workspace.status import OutputStatus

log = logging.getLogger(__name__)

_AlarmKey = tuple[Trouble, str]
_Causes = dict[_AlarmKey, str]

# A live analytic is down once it has not started, or not finished a step, for this long.
PATIENCE_S = 60.0
# A run hangs once it has cost a later one its turn, and has lasted this long and unusually long.
RUN_PATIENCE_S = 600.0
_TIMES_THE_USUAL = 3
# A moment of trouble, as between two edits, is none.
_MOMENT_S = 1.5
# So long does it take a new worker, and a new server, to find again what is still wrong.
_WORKER_SETTLES_S = 3.0
_SERVER_SETTLES_S = 10.0
# One that kept failing is up once it has worked for this long.
_PROVEN_S = 30.0
_QUEUES_EVERY_S = 2.0
_RETRY_S = 30.0
_ROWS_AT_ONCE = 1_000

_OF_FEEDS: tuple[Trouble, ...] = ("feed_down", "key_field_gone")
_OF_OUTPUTS: tuple[Trouble, ...] = ("output_stuck", "rows_refused")
_FROM_OUTSIDE: tuple[Trouble, ...] = ("analytic_down", "run_failed")
_DOWN: _AlarmKey = "analytic_down", ""


class AlarmMonitor:
    """Judges one analytic from outside."""

    def __init__(
        self,
        deployment: Deployment,
        folder: Path,
        feeds: FeedHost,
        runs: RunHistory,
        redact: Callable[[str], str],
    ) -> None:
        """`redact` takes out of a cause the credentials that are written in the items' files."""
        self.deployment, self._folder, self._feeds, self._runs = deployment, folder, feeds, runs
        self._redact = redact
        # Each is in the log already, from where it arose.
        self.alarms = Alarms(is_logged=False)
        self.outputs = AlarmOutputs(folder, self.alarms)
        self._began = self._worked_at = self._well_at = time.monotonic()
        # Those that were on when the server last ended, until they have been judged.
        self._restored: _Causes | None = None
        # What its worker last reported, and what those before that one left behind.
        self._reported: _Causes = {}
        self._inherited: _Causes = {}
        self._reporter: Worker | None = None
        # When those began that its worker can date from before a restart.
        self._since: dict[_AlarmKey, int] = {}
        # Of a batch analytic: the outputs whose rows a run has left undelivered.
        self.backlog: dict[str, OutputStatus] = {}
        self._too_late: Troubles = {}
        self._queues_at = 0.0

    def review(self, of_server: Iterable[Alarm]) -> None:
        """Start and end alarms, so that they say what is wrong now."""
        deployment, active = self.deployment, _causes(self.alarms.active.values())
        if self._restored is None:
            self._restore(active)
        if deployment.is_stopped:
            self._restored, self._reported, self._inherited, found = {}, {}, {}, _Causes()
            self._worked_at = self._well_at = time.monotonic()
        else:
            version = deployment.current
            found = {**self._of_feeds(version, active), **_causes(of_server)}
            if self.outputs.damage:
                found["file_damaged", ALARMS] = self.outputs.damage
            if version and not version.definition.is_live:
                self._reported, self._inherited = {}, {}
                found |= self._of_runs(version)
            else:
                self.backlog = {}
                found |= self._of_worker()
            found |= self._down(version, active)
            if self._restored and time.monotonic() - self._began < _SERVER_SETTLES_S:
                # Nothing else is known yet of those that are not found again.
                self._restored = {k: c for k, c in self._restored.items() if k not in found}
                found |= self._restored
        self._keep(found, active)
        deployment.output_alarms = [a for k, a in self._others() if k[0] in _OF_OUTPUTS]

    def _others(self) -> list[tuple[_AlarmKey, Alarm]]:
        """All but the alarms that the alarm outputs raise and end for themselves."""
        active, own = list(self.alarms.active.items()), self.outputs.names
        return [(key, a) for key, a in active if not (key[0] in _OF_OUTPUTS and key[1] in own)]

    def _keep(self, found: _Causes, active: _Causes) -> None:
        """Have exactly the alarms that were found."""
        for key, _ in self._others():
            if key not in found:
                self.alarms.end(*key)
        for key, cause in found.items():
            self.alarms.start(*key, active.get(key) or self._redact(cause), self._since.get(key))
        if CLUSTER_DOWN in found:
            self.alarms.explain(*CLUSTER_DOWN, self._redact(found[CLUSTER_DOWN]))
        if _DOWN in found.keys() - active.keys():
            log.error("[%s] analytic down: %s", self.deployment.name, self._redact(found[_DOWN]))

    def _restore(self, active: _Causes) -> None:
        """Sort the alarms from before the server's start by who has to find them again."""
        judged_at_once = (*_FROM_OUTSIDE, *_OF_OUTPUTS, "feed_down")
        self._restored = {k: cause for k, cause in active.items() if k[0] not in judged_at_once}
        not_its_own = (*_FROM_OUTSIDE, *_OF_FEEDS, "clock_stepped")
        self._inherited = {
            (trouble, item): alarm.cause
            for (trouble, item), alarm in self._others()
            if trouble not in not_its_own and not item.startswith(f"{LAYERS}/")
        }

    def _of_feeds(self, version: Version | None, active: _Causes) -> _Causes:
        if version is None or version.has_ended:
            return {}
        shared_name = version.definition.shared_name
        news = self._feeds.news({shared_name(name): key for name, key in version.hosted.items()})
        # A feed that is connecting again has not recovered yet.
        found = {k: cause for k, cause in active.items() if k[0] in _OF_FEEDS and k[1] in news.down}
        for name in version.waits_for:
            if (feed := self._feeds.hosted.get(version.hosted[name])) and not feed.is_on:
                found["feed_down", shared_name(name)] = "It is stopped."
        return found | _causes(news.alarms)

    def _of_worker(self) -> _Causes:
        live = self.deployment.running
        if live and live.started and (progress := live.progress):
            if live is not self._reporter:
                self._reporter, self._inherited = live, self._inherited | self._reported
            self._reported = _causes(progress.alarms)
            self._since = {
                (a.trouble, a.item): a.since for a in progress.alarms if a.trouble == "late_rows"
            }
            if time.monotonic() - live.started > _WORKER_SETTLES_S:
                # It takes longer to know that a cluster is still down.
                waits = live.version.definition.cluster and not progress.shards
                self._inherited = {
                    k: c for k, c in self._inherited.items() if waits and k == CLUSTER_DOWN
                }
        return self._inherited | self._reported

    def _down(self, version: Version | None, active: _Causes) -> _Causes:
        """`analytic_down` starts once its cause has lasted, and ends once it has worked a while."""
        now, deployment, live = time.monotonic(), self.deployment, self.deployment.running
        is_live = version and version.definition.is_live and not version.has_ended
        if live or not is_live:
            self._worked_at = now
        if cause := self._why_down(version, now):
            is_lasting = now - self._well_at >= _MOMENT_S or _DOWN in active
            return {_DOWN: cause} if is_lasting else {}
        self._well_at = now
        if _DOWN not in active or not version:
            return {}
        if not is_live:
            return {_DOWN: active[_DOWN]} if deployment.candidate else {}
        steady_s = _PROVEN_S if version.failures and deployment.failure else _WORKER_SETTLES_S
        is_up = live and live.started and now - live.started >= steady_s
        return {} if is_up else {_DOWN: active[_DOWN]}

    def _why_down(self, version: Version | None, now: float) -> str | None:
        deployment = self.deployment
        if live := deployment.running:
            problem = deployment.latest.problem if deployment.latest else None
            if problem and (feed := self._misread(live.version)):
                cause = f"An earlier version runs, with the old settings of the feed '{feed}'."
                return f"{cause} {problem}"
            idle_s = live.idle_s
            return (
                f"It hangs: no step has ended for {idle_s:.0f} s." if idle_s > PATIENCE_S else None
            )
        if version is None or version.is_invalid:
            return f"It is not valid. {version.problem if version else deployment.file_problem}"
        if version.problem and version.failures > 1:
            return f"It keeps failing. {version.problem}"
        if now - self._worked_at > PATIENCE_S:
            warnings = deployment.candidate.warnings if deployment.candidate else ()
            said = version.problem or (warnings[-1] if warnings else "")
            return f"It has not started in {PATIENCE_S:.0f} s. {said}".strip()
        return None

    def _misread(self, version: Version) -> str | None:
        """A feed that logs its rows in another form than this version reads."""
        for name, key in version.hosted.items():
            feed = self._feeds.hosted.get(key)
            if feed and feed.reads_otherwise(version.definition.feeds[name]):
                return name
        return None

    def _of_runs(self, version: Version) -> _Causes:
        name, run, found = self.deployment.name, self.deployment.run, _Causes()
        if (last := self._runs.last_finished(name)) and last.problem:
            found["run_failed", ""] = f"The run of {last.scheduled:%FT%TZ} failed. {last.problem}"
        elif run and run.age_s > RUN_PATIENCE_S and self._is_overdue(run):
            found["run_failed", ""] = "A run does not end, and those that are due are skipped."
        # A run has its rows in hand.
        if run:
            self._queues_at = 0.0
        elif time.monotonic() >= self._queues_at:
            self._queues_at = time.monotonic() + _QUEUES_EVERY_S
            if waiting := _left_in(self._folder):
                named = version.definition.outputs
                self.backlog = {n: each for n, each in waiting.outputs.items() if n in named}
                self._too_late = waiting.too_late
        found |= self._too_late
        for output, left in self.backlog.items():
            if left.queued:
                cause = f"Rows that wait for the next run: {left.queued:,}. {left.cause or ''}"
                found["output_stuck", output] = cause.strip()
            # As in a live analytic, it is over once the output takes rows again.
            if left.refused and not (last and last.state == "succeeded"):
                found["rows_refused", output] = f"Rows that were refused: {left.refused:,}."
        return found

    def _is_overdue(self, run: Worker) -> bool:
        name = self.deployment.name
        took = self._runs.recent_durations_s(name)
        is_unusual = not took or run.age_s > _TIMES_THE_USUAL * max(took)
        return is_unusual and self._runs.list(name, 1)[0].state == "skipped"


def stranded_rows(root: Path, analytics: Set[str]) -> Troubles:
    """Rows that wait in the state of an analytic whose file was renamed or removed."""
    found = _Causes()
    for folder in (root / STATE / "analytics").glob("*/"):
        left = None if folder.name in analytics else _left_in(folder)
        if left and (left.has_held_rows or any(each.queued for each in left.outputs.values())):
            found["rows_stranded", f"analytics/{folder.name}"] = (
                "Its file is gone, and rows are still held or queued in its state. Put the "
                f"file back under that name until they have left, or remove '{folder}'."
            )
    return found


class _Backlog(NamedTuple):
    # Those with rows that are queued or were refused.
    outputs: dict[str, OutputStatus]
    has_held_rows: bool
    too_late: Troubles


def _left_in(folder: Path) -> _Backlog | None:
    """What waits in a state that no worker reports on. None if that cannot be read."""
    with suppress(RunError), shared_database(folder) as state:
        outputs = {}
        for queue in Queues(state).all():
            status, refused = queue.status(), queue.count_undelivered()
            if status.queued or refused:
                left = OutputStatus(queued=status.queued, refused=refused, cause=status.error)
                outputs[queue.output] = left
        return _Backlog(outputs, bool(holders(state)), TooLate(state).troubles(wall_time()))
    return None


def _causes(alarms: Iterable[Alarm]) -> _Causes:
    return {(each.trouble, each.item): each.cause for each in list(alarms)}


class AlarmOutputs:
    """An analytic's outputs with `from: alarms`."""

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
        # What is wrong with their state, while alarms are sent from memory.
        self.damage: str | None = None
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
        with self._opened, suppress(Exception), speaking_for(self._folder.name):
            if outbox:
                outbox.finish(is_final=False)

    def _open(self) -> None:
        """One output that cannot work keeps no alarm from the others."""
        self._opened.close()
        self._outbox = self._retry_at = self.damage = None
        names = list(self._settings)
        while names:
            try:
                with speaking_for(self._folder.name):
                    return self._start(names)
            except Exception as error:
                self._opened.close()
                names = [name for name in names if name not in self._failed(error)]
        return None

    def _start(self, names: list[str]) -> None:
        assert self._draft
        path, outputs = self._draft.file.path, {n: _built(self._draft, n) for n in names}
        for name, output in outputs.items():
            self._variables.redactor.add_credentials(output)
            with under("outputs", name):
                output.check(ALARM_SCHEMA, live=True)
                output.starting(path, outputs.values())
        store = self._opened.enter_context(closing(self._store(names)))
        outbox = Outbox(outputs, store, self._folder, self._alarms, self._variables.redactor.redact)
        self._opened.callback(outbox.close)
        outbox.route_alarms(names, path.stem)
        outbox.open(dict.fromkeys(names, ALARM_SCHEMA))
        self._outbox = outbox

    def _store(self, names: list[str]) -> StateStore:
        try:
            store = _whole_state(self._folder / ALARMS)
        except RunError as error:
            cause = f"{error} Alarms are sent all the same, and a restart may repeat them."
            log.error("%s", cause)
            self.damage = cause if isinstance(error, DamagedFileError) else None
            return StateStore(None)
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
            self._alarms.start(
                "output_stuck", name, self._variables.redactor.redact_error(cause, key)
            )
        self._retry_at = time.monotonic() + _RETRY_S
        return blamed

    def _count(self, alarm: Alarm, has_started: bool) -> None:
        self._rows.update(list(self.names))


def _whole_state(folder: Path) -> StateStore:
    """It is small, and damage that showed only later would keep every alarm from its outputs."""
    with ExitStack() as opened:
        store = opened.enter_context(closing(StateStore(folder)))
        if store.database.run("PRAGMA quick_check(1)") != [("ok",)]:
            raise DamagedFileError(store.database.path, "it fails SQLite's check")
        opened.pop_all()
    return store


def _alarm_settings(draft: Draft) -> dict[str, Mapping[str, object]]:
    data = draft.file.data if isinstance(draft.file.data, dict) else {}
    sections = {name: each for name, each in data.items() if isinstance(each, dict)}
    outputs = sections.pop("outputs", {})
    named = [sections.get(each, {}) for each in ("feeds", "sources", "steps")]
    if any(ALARMS in each for each in (*named, *draft.shared_inputs.values())):
        return {}
    return {n: o for n, o in outputs.items() if isinstance(o, dict) and o.get("from") == ALARMS}


def _built(draft: Draft, name: str) -> Output:
    file = copy.copy(draft.file)
    file.data = {"outputs": {name: draft.file.data["outputs"][name]}}
    return Definition(replace(draft, file=file, shared_inputs={})).outputs[name]


def _take_over(folder: Path, store: StateStore, names: Collection[str]) -> None:
    """What the analytic itself has queued and announced, as under `wakeline run`."""
    with shared_database(folder) as theirs:
        identity = identity_of(theirs)
        for queue in Queues(theirs).all():
            if queue.output in names:
                _move(queue, Queues(store.database).of(queue.output, identity))
        if announced := theirs.run("SELECT trouble, item, cause, since FROM alarms"):
            with store.database.transaction():
                for alarm in announced:
                    store.database.run("INSERT INTO alarms VALUES (?, ?, ?, ?)", *alarm)
            theirs.run("DELETE FROM alarms")


def _move(old: Queue, new: Queue) -> None:
    """The rows keep their ids."""
    for refused in old.undelivered():
        new.advance(new.status().delivered, new.mark(), refused)
    if old.count_undelivered():
        old.database.run("DELETE FROM undelivered WHERE output = ?", old.output)
    while batch := old.read(old.status().delivered, _ROWS_AT_ONCE):
        with new.database.transaction():
            new.put(QueuedRows(batch.rows.drop(SEQUENCE), batch.stored))
        old.advance(batch.rows[SEQUENCE][-1] + 1, old.mark())
