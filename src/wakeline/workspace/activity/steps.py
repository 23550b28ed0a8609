"""Which steps of an analytic raise events, and what their rows say."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import polars as pl

from wakeline.analytic.definition import Definition
from wakeline.analytic.wiring import Wiring
from wakeline.core.columns import NOW, TIME, TRACK, X, Y
from wakeline.core.schema import as_text, conform
from wakeline.core.tool import Tool
from wakeline.core.units import SECOND
from wakeline.tools.filter_by_geometry import FilterByGeometry
from wakeline.tools.parts.matcher import MOVES
from wakeline.workspace.activity.logs import EVENTS

EventKind = Literal["fence", "incident", "gap"]

_KINDS: dict[str, EventKind] = {
    "geofence": "fence",
    "detect_incidents": "incident",
    "detect_gaps": "gap",
}
_FILTERS = ("filter_by_expression", "filter_by_geometry")
_NAME_FIELDS = ("name", "title", "label")


@dataclass(frozen=True)
class Watched:
    name: str
    tool: Tool
    kind: EventKind
    # The step whose rows count as events: this one, or the last filter that all of them go through.
    shown: str

    def field(self, name: str) -> pl.Expr:
        return pl.col(f"{getattr(self.tool, 'prefix', '')}{name}")

    def events(self, rows: pl.DataFrame) -> pl.DataFrame:
        field = self.field
        if isinstance(self.tool, FilterByGeometry):
            told = {"event": pl.lit(self.tool.relation), "fence": pl.lit(self.tool.with_)}
        elif self.kind == "fence":
            told = {name: field(name) for name in ("event", "cause", "fence_id")}
            told |= {"fence": self._fence_name(rows), "start": field("visit_start").to_physical()}
            told["duration_s"] = field("visit_duration_s")
        else:
            status = field(f"{self.kind}_status")
            rows = rows.filter(status != "Ongoing")
            told = {"event": status.str.to_lowercase()}
            told["duration_s"] = field(f"{self.kind}_duration_s")
        is_filter = isinstance(self.tool, FilterByGeometry)
        events = rows.select(
            step=pl.lit(self.name),
            kind=pl.lit(self.kind),
            track=TRACK,
            time=pl.col(TIME) if is_filter else field("event_time").to_physical(),
            raised=NOW,
            **({"x": pl.col(X), "y": pl.col(Y)} if X in rows else {}),
            **told,
        )
        return conform(events, EVENTS)

    def incident_changes(self, rows: pl.DataFrame, shown: pl.DataFrame) -> pl.DataFrame:
        """An incident is open from its first row that is shown, until the step itself ends it."""
        status, identity = self.field("incident_status"), self.field("incident_id")
        opens = status == "Started"
        if self.shown != self.name:
            opens = identity.is_in(shown.select(identity).to_series().implode())
        lasted = (self.field("incident_duration_s") * SECOND).round().cast(pl.Int64)
        return rows.filter(opens | (status == "Ended")).select(
            step=pl.lit(self.name),
            track=TRACK,
            start=pl.when(status != "Ended").then(pl.col(TIME) - lasted),
        )

    def _fence_name(self, rows: pl.DataFrame) -> pl.Expr:
        start = f"{getattr(self.tool, 'prefix', '')}fence_"
        name = name_field(n.removeprefix(start) for n in rows.columns if n.startswith(start))
        if name is None or rows.schema[start + name].is_nested():
            return self.field("fence_id")
        given = as_text(pl.col(start + name), rows.schema[start + name])
        return pl.when(given != "").then(given).otherwise(self.field("fence_id"))


def name_field(fields: Iterable[str]) -> str | None:
    """The field that a fence is called by."""
    folded = {name.casefold(): name for name in fields}
    plain = (folded[name] for name in _NAME_FIELDS if name in folded)
    return next(plain, None) or next((n for f, n in folded.items() if f.endswith("name")), None)


def watched_steps(definition: Definition, wiring: Wiring) -> list[Watched]:
    def shown(name: str) -> str:
        takers = [step for step, inputs in wiring.inputs_of.items() if name in inputs]
        if len(takers) != 1 or name in wiring.outputs.values():
            return name
        below = definition.steps[takers[0]]
        return shown(takers[0]) if below.kind in _FILTERS and not _kind_of(below) else name

    kinds = {name: _kind_of(tool) for name, tool in definition.steps.items()}
    return [Watched(n, definition.steps[n], kind, shown(n)) for n, kind in kinds.items() if kind]


def _kind_of(tool: Tool) -> EventKind | None:
    if isinstance(tool, FilterByGeometry) and tool.relation in MOVES:
        return "fence"
    return _KINDS.get(tool.kind)
