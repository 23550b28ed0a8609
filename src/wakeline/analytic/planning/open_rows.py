"""What the graph needs for outputs that keep only the latest rows, or only what is open.

- Steps above such an output mark their events in hidden columns, which no step can rename or drop.
  So do those above a step that goes by the events' own times.
- With `keep: open`, the rows that end something go round the steps that may leave rows out. So a
  filter chooses what the table shows, and keeps nothing from leaving it. So they do for alerts.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from wakeline.analytic.config.definition import Definition
from wakeline.analytic.config.wiring import Wiring
from wakeline.core.columns import is_hidden
from wakeline.core.errors import ConfigError, under
from wakeline.engine.graph import Graph, OpenTable, Step, part_of
from wakeline.expr.expression import Expression
from wakeline.plugin.alerting import AlertingOutput, AlertRule
from wakeline.plugin.events import ENDS
from wakeline.plugin.keeping import KeepingOutput
from wakeline.plugin.operators import (
    HoldOperator,
    MergeOperator,
    Operator,
    RowOperator,
    TakingWithheld,
)
from wakeline.plugin.output import BARE_END
from wakeline.plugin.tool import Context, Tool, Traits

_STATELESS = (RowOperator, MergeOperator, HoldOperator)
_IS_END = pl.col(ENDS).fill_null(False)


class _Detour(NamedTuple):
    """A step that no user wrote."""

    tool: Tool
    inputs: Sequence[str]


class OpenRows:
    def __init__(self, definition: Definition, wiring: Wiring) -> None:
        self._definition, self._wiring = definition, wiring
        # The steps that must mark their events.
        self.marking: set[str] = set()
        for name, tool in definition.steps.items():
            if tool.by_event_time:
                self._mark_from(name)
        # By name, each after those that it reads.
        self._detours: dict[str, _Detour] = {}
        # By output with `keep: open` or alerts, the steps whose visits or incidents it holds.
        self._opening = defaultdict[str, set[str]](set)
        # By output, the input, step or detour that it takes.
        self.outputs = dict(wiring.outputs)
        for name, origin in wiring.outputs.items():
            output = definition.outputs[name]
            if isinstance(output, AlertingOutput):
                self._lead_to_alerts(name, origin, output.rule)
            if not isinstance(output, KeepingOutput) or output.keep == "all":
                continue
            self._mark_from(origin)
            if output.keep == "open":
                with under("outputs", name):
                    self._check_runs(output, origin)
                if (ends := self._having_ends(origin, name)) != {origin}:
                    self.outputs[name] = self._rejoined(origin, ends)

    def with_detours(self, graph: Graph) -> Graph:
        """It also tells the outputs what to expect of this graph's corrections."""
        schemas, steps, built = dict(graph.schemas), dict(graph.steps), dict(graph.built)
        for name, (tool, inputs) in self._detours.items():
            if inputs[0] in schemas:
                known = {each: schemas[each] for each in inputs if each in schemas}
                context = replace(built[inputs[0]][1], inputs=known, referenced={})
                built[name], steps[name] = (
                    (tool, context),
                    Step(list(known), tool.operators(context)),
                )
                schemas[name] = steps[name].operators[-1].schema
        self._tell_outputs(graph)
        tables = {n: self._table(n, each, graph) for n, each in self._opening.items() if each}
        return replace(graph, schemas=schemas, steps=steps, built=built, open_tables=tables)

    def _table(self, name: str, opening: Set[str], graph: Graph) -> OpenTable:
        output = self._definition.outputs[name]
        destination, choice = f"{output.kind} {output.dataset}", ""
        if isinstance(output, AlertingOutput) and (schema := graph.schemas.get(output.rule.origin)):
            choice = self._choice_of_visits(output.rule, schema.keys.track)
        return OpenTable(_digest(destination), opening, choice and _digest(choice))

    def _choice_of_visits(self, rule: AlertRule, track: Sequence[str]) -> str:
        """Its filters, if they go by track, fence and event alone. State has only a visit's latest
        row, by which no other filter could judge its start."""
        known = {*track, *(f"{each.visits.prefix}event" for each in rule.events if each.visits)}
        steps = (each.step for each in rule.conditions if each.step not in rule.episodic)
        filters = [getattr(self._definition.steps[step], "where", None) for step in steps]
        is_plain = all(isinstance(each, Expression) and not each.lookups() for each in filters)
        return "".join(map(str, filters)) if is_plain and _tests_only(rule, known) else ""

    def _lead_to_alerts(self, name: str, origin: str, rule: AlertRule) -> None:
        self._mark_from(origin)
        for step in rule.episodic:
            events = self._definition.steps[step].raises
            assert events
            if not (events.visits and events.visits.gives_only_ends):
                self._opening[name].add(step)
        # Where other rows are merged in, a correction with no marks would pass for one of those.
        # Steps as they were before they marked have no detour, so theirs do not get through.
        is_mixed = rule.episodic and not rule.is_all_episodic
        if rule.is_filtered or rule.withholding or is_mixed:
            self.outputs[name] = part_of(origin, "with bare ends")
            giving = sorted({*rule.ends_from, *rule.withholding})
            ends = {part_of(step, "bare ends"): step for step in giving}
            self._detours |= {each: _Detour(_BareEnds(), [step]) for each, step in ends.items()}
            self._detours[self.outputs[name]] = _Detour(_WithBareEnds(), [origin, *ends])

    def _mark_from(self, name: str) -> None:
        self.marking |= {n for n, tool in self._wiring.tools_above(name).items() if tool.raises}

    def _tell_outputs(self, graph: Graph) -> None:
        """Latest positions need no earlier rows if no correction can lead back to one."""
        correctable, unsteady = set[str](), set[str]()
        for name, step in graph.steps.items():
            has_state = not all(isinstance(each, _STATELESS) for each in step.operators)
            built = graph.built.get(name)
            if has_state or (built and built[0].references) or correctable & {*step.inputs}:
                correctable.add(name)
                if not (built and _keeps_keys(*built) and unsteady.isdisjoint(step.inputs)):
                    unsteady.add(name)
        for name, origin in self.outputs.items():
            if isinstance(output := self._definition.outputs[name], KeepingOutput):
                is_final = origin in graph.schemas and origin not in unsteady
                output.expect(final_keys=is_final, opened_by=self._opening[name])
            elif isinstance(output, AlertingOutput):
                rule, has_bare_ends = output.rule, origin in self._detours
                come_last = has_bare_ends and self._definition.is_live and _keeps_order(graph, rule)
                by_chance = rule.is_filtered and self._is_blind_to_events(graph, rule)
                output.follow(
                    replace(rule, ends_come_last=come_last, ends_pass_by_chance=by_chance)
                )

    def _is_blind_to_events(self, graph: Graph, rule: AlertRule) -> bool:
        """Whether rows are chosen only by what they had before their step, and by their fence."""
        tools = self._wiring.tools_above(rule.origin)
        own = {name for step in rule.episodic for name in self._wiring.tools_above(step)}
        traits = (tool.traits for name, tool in tools.items() if name not in own)
        steps = (graph.steps[name] for name in rule.episodic & graph.steps.keys())
        known = {name for step in steps for name in graph.schemas[step.inputs[0]].columns}
        return (
            all(each.only_filters or each.passes_rows for each in traits)
            and not any(each.visits and each.visits.left_out for each in rule.events)
            and _tests_only(rule, known)
        )

    def _having_ends(self, name: str, output: str) -> Set[str]:
        """The lowest steps, from this one up, that give every row which ends something."""
        tool, setting = self._definition.steps.get(name), ("outputs", output, "keep")
        if tool and tool.raises and tool.raises.open_records and (episodes := tool.raises.episodes):
            if fault := episodes.fault:
                message = f"'{output}' has `keep: open`. {fault.message}"
                raise ConfigError(message, "steps", name, *fault.key, hint=fault.hint)
            self._opening[output].add(name)
            return {name}
        if not tool or tool.raises or tool.traits.timers or tool.gathers:
            raise ConfigError(
                f"The rows of '{name}' begin and end no visit or incident, so none is open.",
                *setting,
                hint="Take the rows of a `geofence` or `detect_incidents` step, or use `latest`.",
            )
        inputs = set(self._wiring.inputs_of[name])
        above = {step for each in sorted(inputs) for step in self._having_ends(each, output)}
        if above == inputs and tool.traits.passes_rows and not tool.traits.only_filters:
            return {name}
        if tool.traits.holds_rows:
            raise ConfigError(
                f"A step above '{name}' may leave out the row that ends a visit or incident,"
                " which would then stay open for ever.",
                *setting,
                hint=f"Move '{name}' up, to just below '{min(above)}'.",
            )
        return above

    def _check_runs(self, output: KeepingOutput, origin: str) -> None:
        definition, origins = self._definition, self._wiring.origins(origin)
        if output.write == "append" and not origins.isdisjoint(definition.spans):
            raise ConfigError(
                "What is open at the end of a `period` would stay open for ever.",
                "write",
                hint="Use `write: replace`, or read the source with `new_rows_only`.",
            )
        if output.write == "replace" and definition.growing:
            raise ConfigError(
                "With `new_rows_only`, this would drop what an earlier run has opened.",
                "write",
                hint="Use `write: append`.",
            )

    def _rejoined(self, origin: str, having_ends: Set[str]) -> str:
        others, rejoined = part_of(origin, "no ends"), part_of(origin, "with ends")
        ends = {part_of(step, "ends"): step for step in sorted(having_ends)}
        self._detours[others] = _Detour(_WithoutEnds(), [origin])
        self._detours |= {name: _Detour(_OnlyEnds(), [step]) for name, step in ends.items()}
        self._detours[rejoined] = _Detour(_Rejoin(), [others, *ends])
        return rejoined


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _tests_only(rule: AlertRule, fields: Set[str]) -> bool:
    """Besides those of the fence."""
    of_fences = tuple(f"{each.visits.prefix}fence_" for each in rule.events if each.visits)
    return all(name in fields or name.startswith(of_fences) for name in rule.tested)


def _keeps_order(graph: Graph, rule: AlertRule) -> bool:
    """Whether the steps on the way to an alert hold no row back, and leave each with its track."""
    above = {rule.origin}
    for node in reversed(graph.nodes):
        if node.point in above and node.step not in rule.episodic:
            if node.rekeys or not isinstance(node.operator, RowOperator | MergeOperator):
                return False
            above.update(node.inputs)
    return rule.origin in graph.schemas


def _keeps_keys(tool: Tool, context: Context) -> bool:
    traits, keys = tool.traits, context.schema.keys
    fields = {*keys.track, *keys.time, keys.x, keys.y, keys.z, keys.geometry}
    is_trusted = traits.passes_rows and (traits.keeps_keys or traits.scope == "row")
    return is_trusted and fields.isdisjoint(tool.overwrites)


class _WithoutEnds(Tool):
    kind = "without_ends"
    traits = Traits("row", only_filters=True)

    def build(self, context: Context) -> Sequence[Operator]:
        return [RowOperator(context.schema, lambda rows: rows.filter(~_IS_END))]


class _OnlyEnds(Tool):
    """Without their fields, which may have other types further down."""

    kind = "only_ends"
    traits = Traits("row")

    def build(self, context: Context) -> Sequence[Operator]:
        schema = context.schema.renamed({n: n for n in context.schema.columns if is_hidden(n)})
        return [RowOperator(schema, lambda rows: rows.filter(_IS_END))]


class _Rejoin(Tool):
    kind = "rejoin"
    traits = Traits("row", passes_rows=True)

    def build(self, context: Context) -> Sequence[Operator]:
        return [MergeOperator(context.schema)]


class _BareEnds(_OnlyEnds):
    kind = "bare_ends"

    def build(self, context: Context) -> Sequence[Operator]:
        (ends,), bare = super().build(context), pl.lit(True).alias(BARE_END)
        schema = ends.schema.with_columns({BARE_END: pl.Boolean()})
        return [TakingWithheld(schema, lambda rows: rows.filter(_IS_END).with_columns(bare))]


class _WithBareEnds(_Rejoin):
    kind = "with_bare_ends"

    def build(self, context: Context) -> Sequence[Operator]:
        return [MergeOperator(context.schema.with_columns({BARE_END: pl.Boolean()}))]


# By kind. They have no settings.
DETOUR_TOOLS = {
    each.kind: each for each in (_WithoutEnds, _OnlyEnds, _Rejoin, _BareEnds, _WithBareEnds)
}
