"""A graph in a form that can be sent to a worker, which builds its own."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from uuid import uuid4

import polars as pl

from wakeline.core.connector import Table
from wakeline.core.errors import under
from wakeline.core.schema import Schema
from wakeline.core.tool import Context, Tool
from wakeline.engine.graph import Graph, Step
from wakeline.engine.sorting import Run, SpillFile


def new_file(folder: Path) -> closing[SpillFile]:
    """No two attempts at a task write the same file, so one that was cut short does no harm."""
    return closing(SpillFile(folder / uuid4().hex))


def shared(frames: Iterable[pl.DataFrame], keys: Sequence[str], folder: Path) -> Run:
    with new_file(folder) as file:
        return file.write(frames, keys)


@dataclass(frozen=True)
class Recipe:
    schemas: Mapping[str, Schema]
    # In these the rows that are looked up are left out.
    steps: Mapping[str, tuple[Tool, Context]]
    # Those rows, by step and reference.
    looked_up: Mapping[tuple[str, str], Run]
    outputs: Mapping[str, str]
    run_time: int
    folder: Path

    def graph(self) -> Graph:
        steps = {}
        for name, (tool, context) in self.steps.items():
            referenced = {}
            for key, each in context.referenced.items():
                rows = pl.concat([each.table.rows, *self.looked_up[name, key]], rechunk=True)
                referenced[key] = replace(each, table=Table(rows, each.table.schema))
            with under("steps", name):
                operators = tool.build(replace(context, referenced=referenced))
            steps[name] = Step(list(context.inputs), operators)
        return Graph(self.schemas, steps, self.outputs)


def recipe_of(graph: Graph, run_time: int, folder: Path) -> Recipe:
    steps, looked_up = {}, {}
    for name, (tool, context) in graph.built.items():
        emptied = {}
        for key, each in context.referenced.items():
            looked_up[name, key] = shared([each.table.rows], [], folder)
            emptied[key] = replace(each, table=Table(each.table.rows.clear(), each.table.schema))
        steps[name] = tool, replace(context, referenced=emptied, folder=context.folder.absolute())
    return Recipe(graph.schemas, steps, looked_up, graph.outputs, run_time, folder)
