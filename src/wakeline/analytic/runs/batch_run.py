"""Runs a batch analytic, so that its outputs get every row or stay as they were."""

import secrets
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from wakeline.analytic.planning.plan import Plan
from wakeline.analytic.runs.past_runs import begin_publishing
from wakeline.analytic.runs.setup import Setup
from wakeline.analytic.set_aside.rejected import RejectedRows
from wakeline.core.errors import RunError
from wakeline.core.output import Ticket, Writer
from wakeline.core.schema import Schema
from wakeline.engine.batch import blaming, publish, run_batch, write
from wakeline.engine.outcome import REJECTED, Counts
from wakeline.store.checkpoints import Checkpoints

if TYPE_CHECKING:
    from wakeline.analytic.runs.cluster_run import Cluster


def run_to_end(setup: Setup) -> Counts:
    if setup.cluster is None:
        return _run(setup, None)
    from wakeline.analytic.runs.cluster_run import Cluster

    with ExitStack() as stack:
        return _run(setup, Cluster(setup, setup.cluster, stack))


def _run(setup: Setup, cluster: "Cluster | None") -> Counts:
    plan = Plan(setup.definition, cluster=cluster)
    graph, counts, at_start = plan.graph({}), Counts(), plan.set_aside()
    rejected = setup.rejected
    writers: dict[str, Writer] = {REJECTED: rejected}
    with ExitStack() as on_failure:
        on_failure.callback(rejected.discard)
        counts.add_outcome(at_start)
        write(writers, at_start.by_output())
        for name, table in plan.tables.items():
            if table.is_all_rejected:
                _fail(rejected, "sources", name)

        for name, origin in graph.outputs.items():
            if not (cluster and name in cluster.files):
                with blaming(name):
                    writers[name] = _writer(setup, name, graph.schemas[origin])
                on_failure.callback(writers[name].discard)
        run = cluster.run if cluster else partial(run_batch, progress=setup.reporter.progress)
        if all_rejected := run(graph, plan.batch_inputs, writers, counts, plan.run_time):
            _fail(rejected, "sources", all_rejected[0])
        if counts.rejected > at_start.dropped and counts.is_all_rejected:
            _fail(rejected)
        if setup.definition.looks_back and not setup.definition.occasion.is_rerun:
            _hand_out_tickets(setup, writers)
        publish(writers, partial(cluster.publish, graph) if cluster else None)
        on_failure.pop_all()
    return counts


def _hand_out_tickets(setup: Setup, writers: Mapping[str, Writer]) -> None:
    """Outputs are published one by one, so a run that is cut off then must be finished later."""
    if adding := [
        name for name, output in setup.outputs.items() if output.adds_up and name in writers
    ]:
        with closing(Checkpoints(setup.folder)) as store:
            number = begin_publishing(store.database, setup.definition.occasion.run_time)
        for name in adding:
            writers[name].ticket = Ticket(f"runs of {store.identity}/{name}", number)


def _writer(setup: Setup, name: str, schema: Schema) -> Writer:
    output = setup.outputs[name]
    if writer := output.writer(schema):
        return writer
    from wakeline.engine.delivery import batch_writer

    mask = setup.definition.variables.mask
    return batch_writer(name, output, schema, setup.folder, secrets.token_hex(8), mask)


def _fail(rejected: RejectedRows, *key: str) -> NoReturn:
    publish({REJECTED: rejected})
    raise RunError("Every row was rejected.", *key, hint=rejected.summary() or "")
