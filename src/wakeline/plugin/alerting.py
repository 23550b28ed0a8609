"""What an output that makes alerts is told of the steps above it.

Its rows have the marks of `Events`. The row that ends a visit, incident or gap reaches it whatever
the step is set to emit, and whatever the steps between leave out: if need be once more, with no
fields, as a BARE_END. That comes again behind any correction that may open an alert.
"""

from abc import ABC
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl
from pydantic import PrivateAttr

from wakeline.core.errors import ConfigError
from wakeline.core.schema import Schema
from wakeline.plugin.events import ENDS, Events
from wakeline.plugin.output import FreshStart, Output


class Condition(NamedTuple):
    """A step that decides which rows go on."""

    step: str
    tool: str
    # Its settings, with no secret in them.
    text: str


@dataclass(frozen=True)
class AlertRule:
    analytic: str
    output: str
    # The names of all the analytic's outputs.
    outputs: Collection[str]
    # The input or step whose rows it takes.
    origin: str
    # Whether each row passes once, and the steps remember it. A plain batch run begins anew.
    keeps_state: bool
    conditions: Sequence[Condition]
    # The fields that those test.
    tested: Sequence[str]
    # As the workspace calls them: the feeds of its tracks, and the sets of fences that decide.
    feeds: Sequence[str]
    fences: Sequence[str]
    # Of the nearest steps above that raise any.
    events: Sequence[Events]
    # The steps whose visits, incidents or gaps it follows, and the lowest that give all their ends.
    episodic: Set[str]
    ends_from: Set[str]
    # Those of the former that are set not to emit some of their ends.
    withholding: Set[str]
    # Whether all its rows are of those.
    is_all_episodic: bool
    # Whether the user has picked out ends, as in "a van has left", so that one may open an alert.
    ends_are_news: bool
    # Whether an end is sure to follow any row that opens an alert, so that none need be kept ready.
    ends_come_last: bool = False
    # Whether filters cannot tell an end from other rows. One that passes then clears its own alert.
    ends_pass_by_chance: bool = False

    @property
    def is_filtered(self) -> bool:
        """Whether steps may leave out some rows of a visit, incident or gap."""
        return bool(self.ends_from) and self.ends_from != {self.origin}


class AlertingOutput(Output, ABC):
    corrects_in_place = keeps_rows_apart = True

    _rule: AlertRule | None = PrivateAttr(default=None)

    @property
    def rule(self) -> AlertRule:
        if self._rule is None:
            hint = "Send alarms to a `notify` or `webhook` output."
            raise ConfigError("An alert is made of the rows of a step or input.", "from", hint=hint)
        return self._rule

    def follow(self, rule: AlertRule) -> None:
        self._rule = rule

    @property
    def adds_up(self) -> bool:
        return True

    def check(self, schema: Schema, *, live: bool) -> None:
        super().check(schema, live=live)
        if self.rule.episodic and self.corrected_by != "all":
            raise ConfigError(
                "An alert that a late row ends would stay open.",
                "corrections",
                hint="Remove `corrections`, or set `correct_late: 0 s` on the analytic.",
            )

    def admits(self, rows: pl.DataFrame) -> pl.Series | None:
        return None if self.corrected_by == "all" else super().admits(rows)

    def fresh_start(self, schema: Schema) -> FreshStart | None:
        """An end that belongs to nothing says that the steps will never end what they opened."""
        if not (self.rule.episodic and self.rule.keeps_state and ENDS in schema.columns):
            return None
        end = schema.empty().clear(1).with_columns(pl.lit(True).alias(ENDS))
        return FreshStart(self.rule.episodic, end)
