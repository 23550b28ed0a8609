"""The status of each item, from what the supervisor knows. The models are in `status.py`."""

from collections.abc import Mapping

from wakeline.core.clock import wall_time
from wakeline.core.errors import WakelineError
from wakeline.core.folders import Kind
from wakeline.core.units import SECOND, to_datetime
from wakeline.workspace.deploy.deployment import Deployment
from wakeline.workspace.deploy.version import Version
from wakeline.workspace.status import AlarmStatus, FeedStatus, ItemState, ItemStatus, Problem
from wakeline.workspace.supervisor import Supervisor

# An idle analytic's clock is reported about this often, so less is no lag.
_REPORTING_S = 4.5


def status_of(
    supervisor: Supervisor, kind: Kind, name: str, expired: Mapping[str, int]
) -> ItemStatus:
    """`expired` has, by layer, the rows that were past `retain` when they came."""
    if kind != "analytics":
        return _of_input(supervisor, kind, name)
    deployment = supervisor.items.analytics[name]
    status = _of_analytic(supervisor, deployment)
    outputs = deployment.in_force.definition.outputs.values() if deployment.in_force else ()
    layers = (each.layer.name for each in outputs if each.layer)
    status.expired_on_arrival = {layer: expired[layer] for layer in layers if expired.get(layer)}
    return status


def _of_input(supervisor: Supervisor, kind: Kind, name: str) -> ItemStatus:
    item = (supervisor.items.feeds if kind == "feeds" else supervisor.items.sources)[name]
    component = item.checked.component if item.checked else None
    status = ItemStatus(
        kind=kind,
        name=name,
        state="ready" if component and kind == "sources" else "invalid",
        type=component.kind if component else None,
        summary=component.summary if component else None,
        problem=item.problem,
        is_outdated=bool(component and item.problem),
        used_by=[
            deployment.name
            for deployment in supervisor.items.analytics.values()
            if any((kind, name) in each.definition.uses for each in deployment.versions)
        ],
    )
    if kind == "feeds":
        status.problem = status.problem or _problem(supervisor.feeds.errors.get(name))
        if feed := supervisor.feeds.hosted.get(name):
            status.feeds = {name: FeedStatus.of(feed.health)}
            has_ended = status.feeds[name].connection == "ended"
            status.state = "ended" if has_ended else "running" if feed.is_on else "stopped"
            status.is_outdated = status.problem is not None
            status.problem = status.problem or _problem(feed.error)
            status.alarms = AlarmStatus.of_all(supervisor.feeds.news({name: name}).alarms)
    return status


def _of_analytic(supervisor: Supervisor, deployment: Deployment) -> ItemStatus:
    latest = deployment.latest
    status = ItemStatus(
        kind="analytics",
        name=deployment.name,
        state=_state(deployment),
        problem=deployment.file_problem or (latest.problem if latest else None),
        restarts=deployment.restarts,
    )
    if monitor := supervisor.monitors.get(deployment.name):
        # Those of the server are shown once, and not with each analytic.
        active = list(monitor.alarms.active.items())
        own = (alarm for key, alarm in active if key not in supervisor.alarms.active)
        status.alarms = AlarmStatus.of_all(own)
        status.outputs = monitor.backlog | monitor.outputs.statuses
    if version := deployment.current:
        status.is_outdated = version is not latest and status.problem is not None
        _add_version(status, supervisor, version)
        _add_worker(status, deployment)
    return status


def _add_version(status: ItemStatus, supervisor: Supervisor, version: Version) -> None:
    definition, feeds, scheduler = version.definition, supervisor.feeds, supervisor.scheduler
    status.type, status.summary = "live" if definition.is_live else "batch", definition.summary
    status.uses = [used for _, used in definition.uses]
    status.warnings = scheduler.warnings(status.name, definition.schedule)
    if (due := scheduler.next_run(status.name)) is not None:
        status.next_run = to_datetime(due)
    for name, key in version.hosted.items():
        if feed := feeds.hosted.get(key):
            status.feeds[definition.shared_name(name)] = FeedStatus.of(feed.health)
        status.problem = status.problem or _problem(feed.error if feed else feeds.errors.get(key))


def _add_worker(status: ItemStatus, deployment: Deployment) -> None:
    live = deployment.live
    if deployment.failure and deployment.failure != status.problem:
        status.warnings.append(f"It was restarted. {deployment.failure.message}")
    if worker := live or deployment.run or deployment.candidate:
        status.pid, status.worker = worker.pid, worker.id
        status.warnings += worker.warnings
    if live and (progress := live.progress):
        status.counts, status.steps = progress.counts, progress.steps
        status.shards = progress.shards
        status.outputs = progress.outputs | status.outputs
        if (now := live.vitals.now or progress.now) is not None:
            behind_s = (wall_time() - now) / SECOND
            status.lag_s = behind_s if behind_s > _REPORTING_S else 0


def _state(deployment: Deployment) -> ItemState:
    """In the API's words, which tell of the version too and not of a hand-over."""
    version = deployment.in_force
    if deployment.run or (deployment.running and not deployment.is_stopped):
        return "running"
    if deployment.is_stopped:
        return "stopped"
    if version is None or (version.is_invalid and not deployment.workers):
        return "invalid"
    if not version.definition.is_live:
        return "scheduled" if version.definition.schedule else "ready"
    if version.has_ended:
        return "ended"
    return "restarting" if version.problem else "starting"


def _problem(error: WakelineError | None) -> Problem | None:
    return Problem.of(error) if error else None
