"""Configures the runner for a live analytic in a worker, whose feeds are the server's."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event, Lock, Thread

import polars as pl

from wakeline.analytic.config.definition import Definition
from wakeline.analytic.feeds import ServerFeeds, logged_schemas
from wakeline.analytic.live import LiveRun, first_plan
from wakeline.analytic.pace import Pace
from wakeline.analytic.planning.plan import Plan
from wakeline.analytic.resuming import check_resumable, with_earlier_fields
from wakeline.analytic.run import starting_outputs
from wakeline.analytic.runner import Runner
from wakeline.analytic.sinks import Destinations
from wakeline.analytic.terminal import stop_on_signal
from wakeline.core.clock import wall_time
from wakeline.core.columns import RECEIVED, REVISION
from wakeline.core.errors import RunError
from wakeline.core.schema import Schema, conform, free_name
from wakeline.core.units import SECOND
from wakeline.engine.outcome import REJECTED, Counts
from wakeline.engine.schema_drift import SchemaDrift
from wakeline.feeds.health import LossAlarm, Rate
from wakeline.plugin.output import REVISION_FIELD
from wakeline.store.database import Notes
from wakeline.store.state import StateStore, shared_database, state_folder
from wakeline.workspace.activity import Recorder
from wakeline.workspace.status import CountsStatus, OutputStatus, ShardStatus, StepStatus
from wakeline.workspace.worker import messages
from wakeline.workspace.worker.link import Link
from wakeline.workspace.worker.state_epoch import begin_state_epoch, is_from_earlier_epoch

TAPPED_ROWS = 200
_REPORT_EVERY_S = 0.9
# With nothing new to say.
_AT_REST_EVERY_S = 5.5
# Each such step saves the clock. After a crash, the time since then counts as downtime.
_IDLE_S = 3.0
_PACE = Pace()


def run_live(link: Link, definition: Definition) -> Counts:
    """Until it is told to go, an earlier version may be running, and the state is that one's."""
    folder = state_folder(link.assignment.draft.file.path, None)
    plan = first_plan(definition, stop=link.stop)
    _try_out(link, plan, folder)
    go = link.wait_for_go()
    begin_state_epoch(folder, link.assignment.state_epoch)
    # The server sends to the outputs for alarms itself.
    outputs = {n: o for n, o in starting_outputs(definition).items() if n in plan.wiring.outputs}
    feeds = ServerFeeds(link.assignment.logs, go.starts, link.is_down)
    with ExitStack() as stack:
        state = stack.enter_context(closing(StateStore(folder)))
        runner = stack.enter_context(Runner(Destinations(definition, outputs, folder), state))
        runner.alarms.active |= {(a.trouble, a.item): a for a in go.alarms if a.item in outputs}
        attendant = _Attendant(link, definition, state, runner, feeds)
        live = runner.go_live(plan, feeds, watcher=attendant, cluster=definition.cluster)
        if go.feeds_up_since is not None and go.feeds_up_since <= live.loop.now:
            live.carry_on()
        with stop_on_signal(link.stop) as stop:
            live.start()
            attendant.attend(live, stack)
            live.work(stop, idle_s=_IDLE_S, pace=_PACE)
            attendant.report()
            runner.finish(stop, is_moving=link.is_moving)
        if not (live.loop.has_ended or link.is_told_to_stop):
            raise RunError("Its process was told to end, but not by the server.")
    return runner.counts


def _try_out(link: Link, plan: Plan, folder: Path) -> None:
    """Raises what would stop the steps from being built, given the feeds' fields by now."""
    logged = logged_schemas(plan, link.assignment.logs)
    schemas = plan.feed_schemas() | {
        n: s for n, s in logged.items() if n not in link.assignment.unread
    }
    drift = None
    if not is_from_earlier_epoch(folder, link.assignment.state_epoch):
        check_resumable(plan, folder)
        schemas = with_earlier_fields(plan, schemas, folder)
        with shared_database(folder) as database, suppress(RunError):
            drift = Notes(database).note("fields")
    SchemaDrift(drift).graph(plan.graph, schemas, schemas)


class _Attendant:
    """Watches the run for the server, and carries out its orders."""

    def __init__(
        self,
        link: Link,
        definition: Definition,
        state: StateStore,
        runner: Runner,
        feeds: ServerFeeds,
    ) -> None:
        self._link, self._redact, self._runner, self._feeds = link, definition.redact, runner, feeds
        self._meter = _Meter([*definition.inputs, *definition.steps])
        self._recorder = Recorder(state.database, definition)
        self._rates = defaultdict[str, Rate](Rate)
        self._live: LiveRun
        self._losses: list[LossAlarm] = []
        self._reported_at, self._is_at_rest, self._told = 0.0, False, object()
        self._is_due, self._is_done = Event(), False

    def saving(self, passed: Mapping[str, pl.DataFrame], schemas: Mapping[str, Schema]) -> None:
        self._recorder.record(passed, schemas)

    def saved(self, passed: Mapping[str, pl.DataFrame], schemas: Mapping[str, Schema]) -> None:
        self._meter.add(passed, schemas)

    def attend(self, live: LiveRun, stack: ExitStack) -> None:
        self._live = live
        self._link.vitals = self._vitals
        for name, stream in self._feeds.subscriptions.items():
            if stream.missed:
                cause = f"Missed {stream.missed:,} row(s) of '{name}', which were past its `retain`"
                self._losses.append(LossAlarm(self._runner.alarms, name))
                self._losses[-1].report(f"{cause} while this was stopped.")
        self._link.hand_orders_to(self._obey)
        self.report()
        reporter = Thread(target=self._keep_reporting, daemon=True)
        reporter.start()
        stack.callback(reporter.join)
        stack.callback(self._end_reports)

    def report(self) -> None:
        live, redact = self._live, self._redact
        self._reported_at, self._told = time.monotonic(), self._gist()
        for loss in self._losses:
            loss.review()
        counts, outputs = live.loop.totals, {}
        for name, health in self._runner.sinks.health.items():
            rows = counts.by_output[name]
            self._rates[name].note(rows)
            outputs[name] = OutputStatus.of(health, rows, self._rates[name].a_second)
        del outputs[REJECTED]
        alarms = list(self._runner.alarms.active.values())
        progress = messages.ProgressReport(
            CountsStatus.of(counts),
            self._meter.statuses(is_real_time=live.is_real_time),
            outputs,
            [replace(a, cause=redact(a.cause)) for a in alarms],
            {name: stream.done for name, stream in self._feeds.subscriptions.items()},
            live.loop.now if live.is_real_time else None,
            [ShardStatus(**each._asdict()) for each in live.shards.health] if live.shards else [],
        )
        flows = any(each.rate for each in progress.steps.values())
        self._is_at_rest = not (flows or any(e.rate or e.queued for e in outputs.values()))
        self._link.tell(progress)

    def _vitals(self) -> messages.Vitals:
        """At each pulse of the process, which it must not hold up. So a report, which reads the
        state, is left to another thread."""
        live, now = self._live, time.monotonic()
        has_news = not self._is_at_rest or self._gist() != self._told
        if now - self._reported_at > (_REPORT_EVERY_S if has_news else _AT_REST_EVERY_S):
            self._is_due.set()
        # A signal wakes nobody.
        if self._link.stop.is_set():
            live.wake.set()
        # Moving many tracks is one long step.
        step_s = now - max(live.stepping_since or now, live.shards.heard_at if live.shards else 0)
        return messages.Vitals(step_s, live.waited_s, live.loop.now if live.is_real_time else None)

    def _gist(self) -> object:
        counts = self._live.loop.counts
        workers = [each.worker for each in self._live.shards.health] if self._live.shards else []
        alarms = [*self._runner.alarms.active]
        return counts.read, counts.rejected, dict(counts.by_output), alarms, workers

    def _end_reports(self) -> None:
        self._is_done = True
        self._is_due.set()

    def _keep_reporting(self) -> None:
        while self._is_due.wait():
            self._is_due.clear()
            if self._is_done:
                return
            # Counts may change while they are read, and a full disk may refuse even a query.
            with _PACE.turn(), suppress(RunError, RuntimeError):
                self.report()

    def _obey(self, order: messages.Order) -> None:
        live = self._live
        match order:
            case messages.News():
                for stream in self._feeds.subscriptions.values():
                    stream.down_times.look()
                return
            case messages.LoadAgain(sources=sources):
                edited = order.edited if live.is_real_time else live.loop.now
                for source in sources:
                    live.refresher.note_edit(source, edited)
                live.refresher.confirm(partial(self._link.tell, messages.Confirmed()))
            case messages.TapRequest(step=step, after=after):
                self._link.tell(self._meter.tap(step, after))
                return
            case messages.Stop():
                self._link.tell(messages.Stopping())
        if not live.wake.is_set():
            live.wake.set()


class _StepMeter:
    def __init__(self) -> None:
        self.rows, self.rate, self.schema = 0, Rate(), Schema({})
        self.lag: int | None = None
        self.has_corrections = False
        self.latest, self.kept = deque[pl.DataFrame](), 0

    def add(self, rows: pl.DataFrame, now: int) -> None:
        self.rows += rows.height
        self.has_corrections |= REVISION in rows and rows[REVISION].count() > 0
        self.lag = now - (rows[RECEIVED][-1] or now)
        self.latest.append(rows[-TAPPED_ROWS:])
        self.kept += self.latest[-1].height
        while self.kept - self.latest[0].height >= TAPPED_ROWS:
            self.kept -= self.latest.popleft().height


class _Meter:
    """Counts the rows that pass each step, and keeps the last few for whoever taps it."""

    def __init__(self, names: list[str]) -> None:
        self._steps, self._lock = {name: _StepMeter() for name in names}, Lock()

    def add(self, passed: Mapping[str, pl.DataFrame], schemas: Mapping[str, Schema]) -> None:
        now = wall_time()
        with self._lock:
            for name in schemas.keys() & self._steps.keys():
                self._steps[name].schema = schemas[name]
                if name in passed and passed[name].height:
                    self._steps[name].add(passed[name], now)

    def statuses(self, *, is_real_time: bool) -> dict[str, StepStatus]:
        """About once a second."""
        statuses = {}
        for name, step in self._steps.items():
            step.rate.note(step.rows)
            lag_s = step.lag / SECOND if is_real_time and step.lag is not None else None
            statuses[name] = StepStatus(rows=step.rows, rate=step.rate.a_second, lag_s=lag_s)
        return statuses

    def tap(self, name: str, after: int | None) -> messages.Tapped:
        step = self._steps[name]
        with self._lock:
            frames, total, schema = list(step.latest), step.rows, step.schema
        # A cursor from before a restart lies beyond the end.
        new = min(total, TAPPED_ROWS) if after is None or after > total else total - after
        if step.has_corrections:
            # Or a retraction would look like one more result.
            field = free_name(REVISION_FIELD, schema.columns)
            schema = replace(schema, columns={field: pl.String(), **schema.columns})
            frames = [each.rename({REVISION: field}, strict=False) for each in frames]
        rows = pl.concat([schema.empty(), *(conform(each, schema.columns) for each in frames)])
        rows = rows.tail(min(new, TAPPED_ROWS)).rechunk()
        return messages.Tapped(rows, schema, total, new - rows.height)
