"""`wakeline run`: configures the runner for an analytic's file and the command's options.

What is one to a process is set up here: messages on standard error, signals, the port, and
following the system's clock.
"""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from pydantic import JsonValue

from wakeline.analytic.config.definition import Definition, Draft
from wakeline.analytic.config.schedule import first_missed
from wakeline.analytic.config.wiring import Wiring
from wakeline.analytic.past_runs import (
    half_published,
    record_first_run,
    record_success,
    run_context_at,
)
from wakeline.analytic.periods import Periods, Redo
from wakeline.analytic.planning.plan import Plan
from wakeline.analytic.runner import Runner
from wakeline.analytic.sinks import Destinations
from wakeline.analytic.terminal import Reporter, reporting, stop_on_signal
from wakeline.connectors.stdout import StdoutOutput
from wakeline.core.clock import wall_time
from wakeline.core.errors import ConfigError, WakelineError, under
from wakeline.core.folders import LAYERS, root_of
from wakeline.core.location import Location
from wakeline.core.run_context import RunContext, iso, parse_time
from wakeline.core.units import to_datetime
from wakeline.engine.graph import after_rename
from wakeline.engine.outcome import Counts
from wakeline.plugin.inputs import Pieces, Wanted
from wakeline.plugin.output import Output, StillQueuedError
from wakeline.store.state import STATE_FILE, StateStore, shared_database, state_folder

if TYPE_CHECKING:
    from wakeline.analytic.feeds import EmbeddedFeeds
    from wakeline.analytic.live import LiveRun

log = logging.getLogger(__name__)

_CURSORS = "cursors of sources"


def run(
    analytic: str | Path | Mapping[str, Any] | Draft,
    *,
    state: str | Path | None = None,
    fresh: bool = False,
    dry_run: bool = False,
    port: int | None = None,
    host: str = "127.0.0.1",
    cluster: str | None = None,
    at: datetime | str | None = None,
    rerun: bool = False,
) -> Counts:
    """Run an analytic, given as a YAML file or as the same in a mapping, and count its rows.

    A batch analytic runs to its end. Its run time is `at`, else now; later runs take no notice of
    a `rerun`. A live one runs until it is interrupted or its feeds end, and listens on `host` and
    `port` for its `http` feeds. Both use the workers of the Dask scheduler at `cluster`, and go on
    from the state in the folder `state`, unless `fresh`. With `dry_run`, outputs only print and
    nothing is saved. Raises `ConfigError` or `RunError`.
    """
    given = Draft.from_disk(Path(analytic)) if isinstance(analytic, str | Path) else analytic
    kept_in = state_folder(given.file.path if isinstance(given, Draft) else Path("analytic"), state)
    with under("--at"):
        time = wall_time() if at is None else parse_time(at)
    cut_off = None if fresh or dry_run or rerun else half_published(kept_in)
    if cut_off is not None and cut_off < time and _is_plain_batch(Definition(given)):
        # Else this run would cover that one's period again, for the outputs that have it.
        log.warning("The run of %s was cut off as it wrote, so it is finished first.", iso(cut_off))
        with suppress(StillQueuedError):
            run(given, state=state, cluster=cluster, at=to_datetime(cut_off))
    run_context = (
        RunContext(time, None, rerun) if fresh else run_context_at(time, kept_in, is_rerun=rerun)
    )
    definition = Definition(given, run_context=run_context)
    with ExitStack() as stack:
        reporter = stack.enter_context(reporting(definition))
        _check_call(definition, {"port": port, "at": at}, rerun=rerun)
        if cluster is not None:
            definition.check_cluster(cluster, "Leave out --cluster.")
        cluster = cluster or definition.cluster
        if dry_run:
            scratch = Path(stack.enter_context(TemporaryDirectory(prefix="wakeline-")))
            printers = {
                name: StdoutOutput(corrections=output.corrected_by)
                for name, output in definition.outputs.items()
            }
            to = Destinations(definition, printers, scratch, is_dry_run=True)
        else:
            to = Destinations(definition, starting_outputs(definition), kept_in)
        if definition.is_live:
            runner = _run_live(to, reporter, cluster, fresh=fresh, host=host, port=port)
        elif definition.growing:
            runner = _run_incremental(to, reporter, kept_in, fresh=fresh)
        else:
            runner = _run_batch(to, reporter, cluster, fresh=fresh)
        reporter.end_progress()
        if summary := runner.sinks.summary():
            reporter.say(summary)
        reporter.say(str(runner.counts))
    return runner.counts


def starting_outputs(definition: Definition) -> Mapping[str, Output]:
    """Told that a run begins, and so ready to be written to."""
    outputs = Wiring(definition).destinations
    for name, output in outputs.items():
        with under("outputs", name):
            output.starting(definition.path, outputs.values())
    if definition.path and (layers := root_of(definition.folder) / LAYERS).is_dir():
        from wakeline.connectors.layer import give_up_other_layers

        give_up_other_layers(layers, definition.path, outputs.values())
    return outputs


def _run_batch(to: Destinations, reporter: Reporter, address: str | None, *, fresh: bool) -> Runner:
    _note_schedule(to.definition, to.folder)
    periods = Periods(to.definition, to.folder, fresh=fresh)
    to = replace(to, outputs=periods.covering(to.outputs), tickets=periods.tickets)
    to = replace(to, periods=periods.digested, fresh=fresh)
    with ExitStack() as stack:
        if address is not None:
            from wakeline.analytic.cluster import DaskCluster

            shared = to.definition.folder if to.is_dry_run else to.folder
            # A digest must see the rows of its files, so those are written here.
            unattached = {n: each for n, each in to.outputs.items() if n not in to.attached}
            to = replace(to, cluster=DaskCluster(address, to.definition, unattached, shared, stack))
        redone, failures = Counts(), []
        for redo in periods.redos(to.outputs, to.cluster):
            try:
                redone.add(_run_again(redo, to, reporter))
            except WakelineError as error:
                # One period of the past must not cost every later one.
                failures.append(error)
        runner = stack.enter_context(Runner(to, progress=reporter.progress))
        runner.counts.add(redone)
        for job in periods.jobs(to.cluster):
            runner.run(job)
        if idle := periods.owed_nothing():
            # They may have rows queued from an earlier run.
            runner.open_outputs(idle)
        try:
            runner.finish()
        except StillQueuedError:
            # The next run sends these rows, and must not work them out again.
            periods.record()
            raise
        periods.record()
    if failures:
        raise failures[0]
    return runner


def _run_again(redo: Redo, to: Destinations, reporter: Reporter) -> Counts:
    start, end = map(iso, redo.period.own)
    log.warning("The rows from %s to %s have changed, so that period is run again.", start, end)
    periods = dict.fromkeys(redo.outputs, redo.period.whole)
    with TemporaryDirectory(prefix="wakeline-") as scratch:
        moved = {n: _moved(redo.outputs[n], Path(scratch, n)) for n in redo.only_attached}
        again = Destinations(redo.definition, redo.outputs | moved, to.folder, periods=periods)
        with Runner(again, progress=reporter.progress) as runner:
            runner.run(redo.job())
            runner.finish()
    redo.record()
    return runner.counts


def _moved(output: Output, folder: Path) -> Output:
    """The same output, with its file in another folder."""
    file = output.writes()
    assert file
    there = Location(file.path.name, folder)
    return output.model_copy(update={key: there for key, value in output if value == file})


def _run_incremental(to: Destinations, reporter: Reporter, kept_in: Path, *, fresh: bool) -> Runner:
    """With `new_rows_only`. A run that fails or is killed before its commit has not happened."""
    definition, sources = to.definition, to.definition.growing
    if to.is_dry_run and not fresh and (kept_in / STATE_FILE).exists():
        # It works on a copy of the state, and so shows what the next run would do.
        with shared_database(kept_in) as real:
            real.run("VACUUM INTO ?", str(to.folder / STATE_FILE))
    with (
        closing(StateStore(to.folder)) as state,
        Runner(to, state, fresh=fresh, progress=reporter.progress) as runner,
    ):
        noted = None if fresh else state.note(_CURSORS)
        # If a source was more than renamed, it can tell that the cursor is another's.
        cursors = after_rename(noted if isinstance(noted, dict) else {}, sources.keys())
        reached: dict[str, JsonValue] = {}

        def new_rows(name: str, wanted: Wanted) -> Pieces:
            pieces, reached[name] = sources[name].since(cursors.get(name), wanted)
            return pieces

        def save_cursors() -> None:
            state.set_note(_CURSORS, reached)
            record_success(state.database, definition.run_context)

        plan = Plan(definition, given={name: partial(new_rows, name) for name in sources})
        runner.run(replace(plan.job(), save_cursors=save_cursors))
        runner.finish()
    return runner


def _run_live(
    to: Destinations,
    reporter: Reporter,
    cluster: str | None,
    *,
    fresh: bool,
    host: str,
    port: int | None,
) -> Runner:
    from wakeline.analytic.feeds import EmbeddedFeeds
    from wakeline.analytic.live import first_plan
    from wakeline.engine.clock_steps import ClockKeeper

    folder = None if to.is_dry_run else to.folder
    with ExitStack() as stack:
        state = stack.enter_context(closing(StateStore(folder)))
        plan, feeds = first_plan(to.definition, folder), EmbeddedFeeds(folder)
        system_clock = stack.enter_context(closing(ClockKeeper(folder)))
        runner = stack.enter_context(Runner(to, state, fresh=fresh, progress=reporter.progress))
        live = runner.go_live(plan, feeds, cluster=cluster)
        if live.had_ended:
            reporter.say("Every feed had already ended. Run with --fresh to start again.")
        with stop_on_signal() as stop:
            live.start()
            status = partial(_status, to.definition, runner, live, feeds)
            if listening := feeds.listen(host, port, status):
                reporter.say(listening)
            live.work(stop, system_clock)
            runner.finish(stop)
    return runner


def _status(
    definition: Definition, runner: Runner, live: "LiveRun", feeds: "EmbeddedFeeds"
) -> JsonValue:
    """The reply to `/api/status`."""
    alarms = [
        {
            **asdict(each),
            "cause": definition.redact(each.cause),
            "since": to_datetime(each.since).isoformat(),
        }
        for each in list(runner.alarms.active.values())
    ]
    counts = live.loop.totals
    names = "read", "rejected", "without_position", "late", "too_late", "written"
    return {
        "analytic": definition.name,
        "counts": {name: getattr(counts, name) for name in names},
        "feeds": dict(feeds.health),
        "outputs": runner.sinks.health,
        "alarms": list(alarms),
        **({"shards": [each._asdict() for each in live.shards.health]} if live.shards else {}),
    }


def _note_schedule(definition: Definition, folder: Path) -> None:
    """Where runs cover periods: note the first that is tried, and warn of any that were missed."""
    if not definition.spans:
        return
    context = definition.run_context
    is_first = not (context.previous_run_time or context.first_run_time or context.is_rerun)
    if is_first and definition.schedule:
        # If it fails, its period is owed like any other.
        with closing(StateStore(folder)) as store:
            record_first_run(store.database, context.run_time)
    schedule = definition.schedule
    missed = first_missed(schedule, context)
    # A run by hand stands for the last that was due.
    if schedule and missed and missed < schedule.latest(context.run_time):
        remedy = "`wakeline run --at` makes up for each."
        if definition.catches_up_from:
            remedy = "This one covers their periods too."
        log.warning("Runs were missed from %s on. %s", iso(missed), remedy)


def _check_call(definition: Definition, given: Mapping[str, object], *, rerun: bool) -> None:
    refusals = {"port": "A batch analytic listens on no port."}
    if definition.is_live:
        refusals = {"at": "Only a batch analytic has a run time."}
    elif definition.growing and rerun:
        refusals["at"] = "With `new_rows_only` each row is read once, so no run is repeated."
    for option, message in refusals.items():
        if given[option] is not None:
            raise ConfigError(message, hint=f"Leave out --{option}.")


def _is_plain_batch(definition: Definition) -> bool:
    looks_back = definition.looks_back or bool(definition.spans)
    return looks_back and not (definition.is_live or definition.growing)
