"""An analytic as the engine sees it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from wakeline.core.columns import STAMPS
from wakeline.core.operators import HoldOperator, Operator, RowOperator, TrackOperator
from wakeline.core.schema import Schema
from wakeline.core.tool import Context, Tool


@dataclass(frozen=True)
class Step:
    inputs: Sequence[str]
    operators: Sequence[Operator]
    # How long the feeds above it hold timers back.
    grace: int = 0

    @property
    def followed(self) -> list[str]:
        """The inputs and steps whose rows it looks at as they come."""
        looking = (each for each in self.operators if isinstance(each, RowOperator | TrackOperator))
        return [following.origin for each in looking for following in each.followings]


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

    def inputs_of(self, name: str) -> set[str]:
        """The feeds and sources whose rows reach a step."""
        return self._above.get(name, ({name}, 0))[0]

    def lag_of(self, name: str) -> int:
        """About how long rows have been held back once they leave a step."""
        return self._above.get(name, ({name}, 0))[1]

    def in_turn(self, inputs: Iterable[str]) -> list[str]:
        """At one instant, fences come before the rows that are tested against them."""
        followed = (name for step in self.steps.values() for name in step.followed)
        looked_at = {each for name in followed for each in self.inputs_of(name)}
        return sorted(inputs, key=lambda name: name not in looked_at)

    @cached_property
    def _above(self) -> dict[str, tuple[set[str], int]]:
        found: dict[str, tuple[set[str], int]] = {}
        for name, step in self.steps.items():
            above = [found.get(each, ({each}, 0)) for each in step.inputs]
            own = sum(each.lag for each in step.operators if isinstance(each, HoldOperator))
            inputs = {each for names, _ in above for each in names}
            found[name] = inputs, own + max(lag for _, lag in above)
        return found


def stamped(schema: Schema) -> Schema:
    """An input's schema once the engine has taken in its rows."""
    return schema.with_columns(dict.fromkeys(STAMPS, pl.Int64()))
