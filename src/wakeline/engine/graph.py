"""An analytic as the engine sees it: a graph of steps, each a list of operators.

A batch run cuts the graph into stages where steps gather their rows. What follows a cut runs once
all before it has.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import polars as pl

from wakeline.core.columns import STAMPS
from wakeline.core.schema import Schema
from wakeline.engine.timeline import runs_by_time
from wakeline.plugin.operators import (
    GatherOperator,
    HoldOperator,
    Operator,
    RowOperator,
    TakingWithheld,
    TrackOperator,
    Withholding,
)
from wakeline.plugin.tool import Context, Tool

Saved = TypeVar("Saved")

# No name of a user's has this in it.
_MARK = ":"


@dataclass(frozen=True)
class Step:
    inputs: Sequence[str]
    operators: Sequence[Operator]
    # How long the feeds and shelves above it hold timers back.
    grace: int = 0

    @property
    def followed(self) -> list[str]:
        """The inputs and steps whose rows it looks at as they come."""
        looking = (each for each in self.operators if isinstance(each, RowOperator | TrackOperator))
        return [broadcast.origin for each in looking for broadcast in each.broadcasts]


@dataclass(frozen=True)
class Node:
    """One operator of a step. Rows flow between *points*: inputs, and the results of nodes."""

    # That of a step's last operator has the step's name.
    point: str
    step: str
    operator: Operator
    inputs: Sequence[str]
    # Whether it may change a row's track or time.
    rekeys: bool
    # Whether its step looks at other rows, such as fences.
    looks_up: bool


class OpenTable(NamedTuple):
    """Of an output with `keep: open`."""

    # A digest of where it writes.
    destination: str
    # The steps whose visits or incidents it holds.
    steps: Set[str]
    # A digest of an `alert` output's filters, if those can judge the visits that are going on.
    choice: str = ""


class SavedTools(Protocol):
    """Gives a step's tool a form that can be saved, and that has no secret in it."""

    def saved(self, tool: Tool, step: str) -> dict[str, Any]: ...

    def tool(self, saved: Mapping[str, Any], step: str) -> Tool | None:
        """None if it cannot be had again. `step` is its name today."""


@dataclass(frozen=True)
class Graph:
    # Of every input and step.
    schemas: Mapping[str, Schema]
    # Each after those it reads. They hold state, so a graph serves one engine.
    steps: Mapping[str, Step]
    # By output, the input or step that it takes.
    outputs: Mapping[str, str]
    # By step, all that another process needs to build it again.
    built: Mapping[str, tuple[Tool, Context]] = field(default_factory=dict)
    # How far before its track's latest a row may be, and still correct the results. 0: never.
    correct_late: int = 0
    # Where it corrects.
    tools: SavedTools | None = None
    # By output, what tells its results from those of others that write to the same table.
    salts: Mapping[str, str] = field(default_factory=dict)
    # By step or source, the name that the ids of visits and incidents are made of, if not its own.
    earlier_names: Mapping[str, str] = field(default_factory=dict)
    # By output.
    open_tables: Mapping[str, OpenTable] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> list[Node]:
        """Each after those it reads."""
        return [node for name in self.steps for node in self._nodes_of(name)]

    def schema_at(self, point: str) -> Schema:
        return self.schemas[point] if point in self.schemas else self._inner_schemas[point]

    @cached_property
    def watched(self) -> set[str]:
        """The steps whose rows are events, such as those that the live map shows."""
        found: set[str] = set()
        for name, (tool, _) in self.built.items():
            selects = tool.traits.only_filters and not tool.traits.throttles
            if name in self.steps and (
                tool.raises or (selects and found.issuperset(self.steps[name].inputs))
            ):
                found.add(name)
        return found

    @cached_property
    def counts(self) -> list[tuple[str, str, str]]:
        """Each step that counts visits, the name of its state, and the step that has the visits."""
        return [
            (name, f"{name}/{each.label}", each.opens_with)
            for name, step in self.steps.items()
            for each in step.operators
            if isinstance(each, TrackOperator) and each.opens_with
        ]

    def inputs_of(self, name: str) -> set[str]:
        """The feeds and sources whose rows reach a step."""
        return self._above.get(name, ({name}, 0))[0]

    def lag_of(self, name: str) -> int:
        """About how long rows have been held back once they leave a step."""
        return self._above.get(name, ({name}, 0))[1]

    def in_turn(self, inputs: Iterable[str]) -> list[str]:
        """At one instant, fences come before the rows that are tested against them."""
        return sorted(inputs, key=lambda name: name not in self._looked_at)

    def _nodes_of(self, name: str) -> Iterator[Node]:
        step, rekeys, looks_up = self.steps[name], False, False
        if built := self.built.get(name) or self.built.get(step_of(name)):
            tool, schema = built[0], built[1].schema
            rekeys = tool.may_change_track(schema) or not tool.overwrites.isdisjoint(
                schema.keys.time
            )
            looks_up = bool(tool.references)
        operators = step.operators or [RowOperator(self.schemas[name], lambda rows: rows)]
        inputs = step.inputs
        if isinstance(operators[0], TakingWithheld):
            inputs = [self._before_withholding(each) for each in inputs]
        for number, operator in enumerate(operators):
            point = name if number == len(operators) - 1 else f"{name}{_MARK}{number}"
            says_so = isinstance(operator, RowOperator) and operator.rekeys
            yield Node(point, name, operator, inputs, rekeys or says_so, looks_up)
            inputs = [point]

    def _before_withholding(self, name: str) -> str:
        *_, last = self._nodes_of(name)
        return last.inputs[0] if isinstance(last.operator, Withholding) else name

    @cached_property
    def _inner_schemas(self) -> dict[str, Schema]:
        return {node.point: node.operator.schema for node in self.nodes}

    @cached_property
    def _looked_at(self) -> set[str]:
        followed = (name for step in self.steps.values() for name in step.followed)
        return {each for name in followed for each in self.inputs_of(name)}

    @cached_property
    def _above(self) -> dict[str, tuple[set[str], int]]:
        found: dict[str, tuple[set[str], int]] = {}
        for node in self.nodes:
            above = [found.get(each, ({each}, 0)) for each in node.inputs]
            own = node.operator.lag if isinstance(node.operator, HoldOperator) else 0
            if isinstance(node.operator, GatherOperator) and node.operator.windows:
                own = node.operator.windows.wait
            inputs = {each for names, _ in above for each in names}
            found[node.point] = inputs, own + max(lag for _, lag in above)
        return found


def after_rename(saved: Mapping[str, Saved], names: Set[str]) -> dict[str, Saved]:
    """What was saved under these names. If one name is new and one is gone, it was renamed."""
    new, gone = names - saved.keys(), saved.keys() - names
    kept = {name: each for name, each in saved.items() if name in names}
    return kept | {min(new): saved[min(gone)]} if len(new) == len(gone) == 1 else kept


def stamped(schema: Schema) -> Schema:
    """An input's schema once the engine has taken in its rows."""
    return schema.with_columns(dict.fromkeys(STAMPS, pl.Int64()))


@dataclass(frozen=True)
class Stage:
    # Its outputs are the analytic's, and the rows that later stages wait for.
    graph: Graph
    # By such an output, which a later stage has as an input: what gathers its rows, or None if
    # they go on as they are.
    handed_on: Mapping[str, GatherOperator | None]

    @property
    def is_by_time(self) -> bool:
        return runs_by_time(self.graph.schemas[name] for name in self.inputs)

    @property
    def inputs(self) -> list[str]:
        return [name for name in self.graph.schemas if name not in self.graph.steps]


def step_of(name: str) -> str:
    """The user's step that a part belongs to."""
    return name.partition(_MARK)[0]


def is_users(name: str) -> bool:
    """Whether it names one of the user's inputs or steps, and not a part of one."""
    return _MARK not in name


def part_of(step: str, label: str) -> str:
    return f"{step}{_MARK}{label}"


def stages_of(graph: Graph) -> list[Stage]:
    """The first takes every source. Each of the others comes after those that it waits for."""
    steps, schemas = {}, dict(graph.schemas)
    # By their results: the rows that are gathered, and by what.
    gathers: dict[str, tuple[str, GatherOperator]] = {}
    for name, step in graph.steps.items():
        inputs, operators = step.inputs, list[Operator]()
        for number, operator in enumerate(step.operators):
            if not isinstance(operator, GatherOperator):
                operators.append(operator)
                continue
            before, results = f"{name}{_MARK}{number}", f"{name}{_MARK}results {number}"
            steps[before] = replace(step, inputs=inputs, operators=operators)
            schemas[before] = operators[-1].schema if operators else schemas[inputs[0]]
            schemas[results], gathers[results] = stamped(operator.schema), (before, operator)
            inputs, operators = [results], []
        steps[name] = replace(step, inputs=inputs, operators=operators)

    homes = _homes(steps, {name: before for name, (before, _) in gathers.items()})
    stages = []
    for home in sorted({(0, ""), *homes.values()}):
        own = {name for name in schemas if homes.get(name, (0, "")) == home}
        parts = {name: step for name, step in steps.items() if name in own}
        taken = {each for step in parts.values() for each in _read_by(step)}
        gathered = {name: pair for name, pair in gathers.items() if pair[0] in own}
        crossing = {_on_its_way(name, other): name for name, other in _crossings(steps, homes, own)}
        outputs = {output: name for output, name in graph.outputs.items() if name in own}
        outputs |= crossing | {name: before for name, (before, _) in gathered.items()}
        # Rows from an earlier stage come in under a name of their own, and then take their old one.
        borrowed = {name: _on_its_way(name, home) for name in schemas if name in taken - own}
        columns = {new: schemas[name] for name, new in borrowed.items()}
        columns |= {name: schemas[name] for name in schemas if name in own or name in borrowed}
        parts = {name: Step([new], []) for name, new in borrowed.items()} | parts
        handed_on = {name: operator for name, (_, operator) in gathered.items()}
        part = replace(graph, schemas=columns, steps=parts, outputs=outputs)
        stages.append(Stage(part, dict.fromkeys(crossing) | handed_on))
    return stages


# How many gathers lie above a stage, and a name that tells it from others with as many.
_Home = tuple[int, str]


def _homes(steps: Mapping[str, Step], gathered_from: Mapping[str, str]) -> dict[str, _Home]:
    """Results that never meet have stages of their own, and so their own clocks."""
    homes: dict[str, _Home] = defaultdict(lambda: (0, ""))
    for name, step in steps.items():
        for each in gathered_from.keys() & step.inputs:
            homes[each] = homes[gathered_from[each]][0] + 1, each
        above = [homes[each] for each in _read_by(step)]
        homes[name] = home = max(above)
        met = {each for each in above if each[0] == home[0]}
        homes.update({other: home for other, each in homes.items() if each in met})
    return homes


def _crossings(
    steps: Mapping[str, Step], homes: Mapping[str, _Home], own: set[str]
) -> Iterator[tuple[str, _Home]]:
    for name, step in steps.items():
        if name not in own:
            yield from ((each, homes[name]) for each in _read_by(step) if each in own)


def _read_by(step: Step) -> list[str]:
    return [*step.inputs, *step.followed]


def _on_its_way(name: str, to: _Home) -> str:
    return f"{name}{_MARK}for {to[1]}"
