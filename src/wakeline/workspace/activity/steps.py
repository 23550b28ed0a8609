"""Which steps of an analytic raise events, and what their rows say."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import polars as pl

from wakeline.analytic.defining.definition import Definition
from wakeline.analytic.defining.wiring import Wiring
from wakeline.core.columns import NOW, TIME, TRACK, X, Y
from wakeline.core.frames import frame_of
from wakeline.core.schema import as_text
from wakeline.core.tool import Tool
from wakeline.core.units import SECOND
from wakeline.tools.filter_by_expression import FilterByExpression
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

    def field(self, name: str) -> str:
        return f"{getattr(self.tool, 'prefix', '')}{name}"

    def events(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Put together from whole columns, since alerts wait for this and queries take longer."""
        told: dict[str, pl.Series | str] = {"step": self.name, "kind": self.kind}
        copied = {"track": TRACK, "raised": NOW, "x": X, "y": Y, "time": self.field("event_time")}
        if move := _move_of(self.tool):
            told["event"], told["fence"] = move
            copied["time"] = TIME
        elif self.kind == "fence":
            told["fence"] = self._fence_names(rows)
            copied |= {name: self.field(name) for name in ("event", "cause", "fence_id")}
            copied |= {name: self.field(f"visit_{name}") for name in ("start", "duration_s")}
        else:
            status = self.field(f"{self.kind}_status")
            rows = rows.filter(rows[status] != "Ongoing")
            told["event"] = rows[status].str.to_lowercase()
            copied["duration_s"] = self.field(f"{self.kind}_duration_s")
        told |= {name: rows[field].to_physical() for name, field in copied.items() if field in rows}
        return frame_of(_column(name, told.get(name), rows.height) for name in EVENTS)

    def incident_changes(self, rows: pl.DataFrame, shown: pl.DataFrame) -> pl.DataFrame:
        """An incident is open from its first row that is shown, until the step itself ends it."""
        status, identity = (pl.col(self.field(f"incident_{name}")) for name in ("status", "id"))
        opens = status == "Started"
        if self.shown != self.name:
            opens = identity.is_in(shown.select(identity).to_series().implode())
        lasted = (pl.col(self.field("incident_duration_s")) * SECOND).round().cast(pl.Int64)
        return rows.filter(opens | (status == "Ended")).select(
            step=pl.lit(self.name),
            track=TRACK,
            start=pl.when(status != "Ended").then(pl.col(TIME) - lasted),
        )

    def _fence_names(self, rows: pl.DataFrame) -> pl.Series:
        start, ids = self.field("fence_"), rows[self.field("fence_id")]
        name = name_field(n.removeprefix(start) for n in rows.columns if n.startswith(start))
        if name is None or (names := rows[start + name]).dtype.is_nested():
            return ids
        if names.dtype != pl.String:
            names = pl.select(as_text(pl.lit(names), names.dtype)).to_series()
        return ids.zip_with(names.is_null() | (names == ""), names)


def _column(name: str, value: pl.Series | str | None, height: int) -> pl.Series:
    if isinstance(value, pl.Series):
        return value.alias(name)
    return pl.Series(name, [value], EVENTS[name]).new_from_index(0, height)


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


def _move_of(tool: Tool) -> tuple[str, str] | None:
    """Of a filter that passes only rows that enter or leave: the event, and the fences' source."""
    if isinstance(tool, FilterByGeometry) and tool.relation in MOVES:
        return tool.relation, tool.with_
    if isinstance(tool, FilterByExpression) and (moves := tool.where.moves()):
        first, *others = {move.relation for move in moves}
        return "cross" if others else first, " or ".join(sorted({move.fences for move in moves}))
    return None


def _kind_of(tool: Tool) -> EventKind | None:
    return "fence" if _move_of(tool) else _KINDS.get(tool.kind)
