"""An analytic with a `cluster`: what goes to the workers, and what stays on this machine."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from wakeline.analytic.config.definition import Definition
from wakeline.connectors.local_files import StagingFolder, writing
from wakeline.core.columns import TRACK
from wakeline.core.errors import RunError, under
from wakeline.core.extras import require
from wakeline.core.location import Location
from wakeline.core.schema import Schema
from wakeline.core.spill import SCRATCH, scratch_folder
from wakeline.engine.batch import Emit
from wakeline.engine.cluster.actors import ActorCluster, Plugins
from wakeline.engine.cluster.tasks import ShuffleRun, recipe_of, write_outputs
from wakeline.engine.cluster.workers import Workers
from wakeline.engine.graph import Graph, stages_of, step_of
from wakeline.engine.outcome import REJECTED, Counts
from wakeline.engine.shards.hosts import Shards
from wakeline.engine.sorting import SortedRun, merged
from wakeline.plugin.inputs import Pieces, Table
from wakeline.plugin.operators import (
    GatherOperator,
    OnceOperator,
    TrackOperator,
)
from wakeline.plugin.output import Output
from wakeline.plugin.registry import package_of

log = logging.getLogger(__name__)


class DaskCluster:
    """For a batch run."""

    def __init__(
        self,
        address: str,
        definition: Definition,
        outputs: Mapping[str, Output],
        folder: Path,
        stack: ExitStack,
    ) -> None:
        """`folder` is shared with the workers, unless the environment names another.

        `stack` clears it, once the workers have been let go.
        """
        require_dask()
        # Those that a worker writes, and the rows that wait for them.
        self.outputs = {name: each for name, each in outputs.items() if each.written_by_worker}
        self._schemas: dict[str, Schema] = {}
        self._waiting = defaultdict[str, list[SortedRun]](list)
        parent = scratch_folder(folder)
        with writing(Location(str(parent))):
            shared = StagingFolder(parent, "shuffle")
        stack.callback(shared.remove)
        self._folder = shared.folder
        self._workers = Workers(address)
        stack.callback(self._workers.close)
        self._threads = self._workers.count_threads()
        self._workers.check_versions(_plugins_of(definition))
        hint = f"Set {SCRATCH} to a folder that every machine has, under the same path."
        self._check_seen(shared.folder, parent, hint)
        for name, output in self.outputs.items():
            if (location := output.writes()) and location.scheme is None:
                with under("outputs", name, "path"):
                    self._check_output(location)

    def run(
        self,
        graph: Graph,
        inputs: Mapping[str, Table | Pieces],
        emit: Emit,
        counts: Counts,
        run_time: int,
    ) -> dict[str, Counts]:
        """As `run_batch`. The rows of `outputs` wait for `publish`."""
        parts = self._threads
        if step := _needing_all_rows(graph):
            log.info("'%s' needs the rows of all tracks, so one worker runs the steps.", step)
            parts = 1
        recipe = recipe_of(graph, run_time, self._folder)
        run = ShuffleRun(recipe, self.spread, parts, counts)
        by_input = run.run(graph, inputs)
        for name in (REJECTED, *graph.outputs):
            if name in self.outputs:
                self._schemas[name] = graph.schemas[graph.outputs[name]]
                self._waiting[name] += run.runs[name]
                continue
            for rows in filter(len, merged(run.runs[name])):
                emit({name: rows})
        return by_input

    def spread(self, jobs: Sequence[Callable[[], Any]]) -> Iterator[Any]:
        return self._workers.spread(jobs)

    def publish(self) -> None:
        outputs = {n: (self.outputs[n].portable(), schema) for n, schema in self._schemas.items()}
        list(self.spread([partial(write_outputs, outputs, self._waiting)]))

    def _check_output(self, location: Location) -> None:
        """A worker would gladly write to the same path on a disk of its own."""
        path = location.path.resolve()
        with writing(location):
            mark = StagingFolder(path.parent, path.name)
        try:
            hint = "Write to a folder that every machine has, or to s3:// or az://."
            self._check_seen(mark.folder, path.parent, hint)
        finally:
            mark.remove()

    def _check_seen(self, mark: Path, folder: Path, hint: str) -> None:
        if worker := self._workers.blind_to(mark):
            raise RunError(f"The worker {worker} does not see the folder '{folder}'.", hint=hint)


def shards_on(address: str, definition: Definition, stack: ExitStack) -> Shards:
    """For a live run. The scheduler need not be there yet."""
    require_dask()
    modules = {type(tool).__module__ for tool in definition.steps.values()} - {"__main__"}
    cluster = ActorCluster(address, Plugins(_plugins_of(definition), sorted(modules)))
    stack.callback(cluster.close)
    return Shards(cluster)


def require_dask() -> None:
    require("distributed", "cluster", "A cluster")


def _plugins_of(definition: Definition) -> list[str]:
    return sorted({*filter(None, (package_of(type(each)) for each in definition.steps.values()))})


def _needing_all_rows(graph: Graph) -> str | None:
    """The first step that would be wrong if each part saw only its own tracks."""
    first = stages_of(graph)[0]
    gathers = {first.graph.outputs[name]: each for name, each in first.handed_on.items() if each}
    # The steps whose rows may have gone over to another track.
    regrouped: set[str] = set()
    for name, step in first.graph.steps.items():
        tool, schema = graph.built[step_of(name)][0], first.graph.schemas[step.inputs[0]]
        track = set(schema.keys.track)
        if tool.may_change_track(schema) or regrouped.intersection(step.inputs):
            regrouped.add(name)
        if step.followed:
            return step_of(name)
        for operator in (*step.operators, gathers.get(name)):
            match operator:
                case OnceOperator(key=key):
                    named = set(key.meta.root_names())
                    is_by_track = schema.has("track") and (TRACK in named or set() < track <= named)
                    is_safe = is_by_track and name not in regrouped
                case TrackOperator():
                    is_safe = name not in regrouped
                case GatherOperator(by=by):
                    is_safe = name not in regrouped or TRACK not in by
                case _:
                    is_safe = True
            if not is_safe:
                return step_of(name)
    return None
