"""The workspace's status, for Prometheus."""

from collections.abc import Iterator, Mapping

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from starlette.responses import PlainTextResponse

from wakeline.server.access import CurrentWorkspace, layer_infos, needs
from wakeline.workspace.status import ItemStatus
from wakeline.workspace.workspace import Workspace

router = APIRouter(tags=["status"], dependencies=[needs("viewer", takes_metrics_token=True)])

# A name that ends in _total is a counter.
_HELP = {
    "item_state": "1 for the state that an item is in.",
    "item_problem": "Whether an item is invalid or has failed.",
    "item_alarms": "Alarms that have not ended.",
    "alarm": "1 for each alarm that has not ended. Those of the server have no kind or name.",
    "feed_connected": "Whether rows can arrive.",
    "feed_accepted_rows_total": "Rows that a feed has accepted.",
    "feed_rejected_rows_total": "Rows that a feed has rejected.",
    "feed_last_row_timestamp_seconds": "When a feed last accepted a row.",
    "feed_kept_bytes": "The size of a feed's log.",
    "analytic_restarts_total": "How often an analytic was started again after a failure.",
    "analytic_lag_seconds": "How far an analytic is behind its feeds.",
    "analytic_rows_total": "What became of an analytic's rows.",
    "step_rows_total": "Rows that an input or step has passed on.",
    "step_lag_seconds": "How long after their receipt rows left a step.",
    "shard_tracks": "Tracks on a shard, in the step that has most.",
    "shard_rows_total": "Rows that a shard has been sent, once for each step that follows tracks.",
    "shard_busy_seconds_total": "How long a shard has worked.",
    "shard_memory_bytes": "The memory of a shard's worker.",
    "output_rows_total": "Rows that an output was given.",
    "output_queued_rows": "Rows that wait to be delivered.",
    "output_refused_rows": "Rows that were refused for good.",
    "layer_rows": "Rows in a layer.",
    "layer_bytes": "The size of a layer.",
    "layer_expired_on_arrival_rows_total": "Rows that were older than `retain` when they came.",
}

Sample = tuple[str, Mapping[str, str], float | None]


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(workspace: CurrentWorkspace) -> PlainTextResponse:
    """Counts, lags and queues in Prometheus' text format."""
    return PlainTextResponse(generate_latest(_Collector(workspace)), media_type=CONTENT_TYPE_LATEST)


class _Collector:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def collect(self) -> list[Metric]:
        families = {
            name: Metric(
                f"wakeline_{name.removesuffix('_total')}",
                text,
                "counter" if name.endswith("_total") else "gauge",
            )
            for name, text in _HELP.items()
        }
        for name, labels, value in self._samples():
            if value is not None:
                families[name].add_sample(f"wakeline_{name}", dict(labels), value)
        return list(families.values())

    def _samples(self) -> Iterator[Sample]:
        for status in self._workspace.statuses():
            yield from _of_item(status)
        for trouble, item in list(self._workspace.alarms.active):
            yield "alarm", {"kind": "", "name": "", "alarm": trouble, "item": item}, 1
        for info in layer_infos(self._workspace):
            yield "layer_rows", {"layer": info.name}, info.rows
            yield "layer_bytes", {"layer": info.name}, info.bytes
            expired = info.expired_on_arrival
            yield "layer_expired_on_arrival_rows_total", {"layer": info.name}, expired


def _of_item(status: ItemStatus) -> Iterator[Sample]:
    item = {"kind": status.kind, "name": status.name}
    yield "item_state", {**item, "state": status.state}, 1
    yield "item_problem", item, status.problem is not None
    yield "item_alarms", item, len(status.alarms)
    for alarm in status.alarms:
        yield "alarm", {**item, "alarm": alarm.trouble, "item": alarm.item}, 1
    analytic = {"analytic": status.name if status.kind == "analytics" else ""}
    for name, feed in status.feeds.items():
        # A workspace's feed counts once, however many read it.
        if name in status.uses:
            continue
        labels = {**analytic, "feed": name}
        yield "feed_connected", labels, feed.connection == "connected"
        yield "feed_accepted_rows_total", labels, feed.accepted
        yield "feed_rejected_rows_total", labels, feed.rejected
        last_row = feed.last_row.timestamp() if feed.last_row else None
        yield "feed_last_row_timestamp_seconds", labels, last_row
        yield "feed_kept_bytes", labels, feed.kept_bytes
    if status.kind == "analytics":
        yield "analytic_restarts_total", analytic, status.restarts
        yield "analytic_lag_seconds", analytic, status.lag_s
    for fate, count in status.counts or ():
        yield "analytic_rows_total", {**analytic, "fate": fate}, count
    for name, step in status.steps.items():
        yield "step_rows_total", {**analytic, "step": name}, step.rows
        yield "step_lag_seconds", {**analytic, "step": name}, step.lag_s
    for number, shard in enumerate(status.shards):
        labels = {**analytic, "shard": str(number), "worker": shard.worker}
        yield "shard_tracks", labels, shard.tracks
        yield "shard_rows_total", labels, shard.rows
        yield "shard_busy_seconds_total", labels, shard.busy_s
        yield "shard_memory_bytes", labels, shard.memory_bytes
    for name, output in status.outputs.items():
        labels = {**analytic, "output": name}
        yield "output_rows_total", labels, output.rows
        yield "output_queued_rows", labels, output.queued
        yield "output_refused_rows", labels, output.refused
