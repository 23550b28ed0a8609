"""What a sample of a feed or source shows."""

from typing import Any, Self

import polars as pl
from pydantic import Field

from wakeline.analytic.inspecting.inspection import Inspection
from wakeline.analytic.inspecting.inspection_yaml import format_settings, key_settings
from wakeline.core.columns import is_hidden
from wakeline.core.schema import type_name
from wakeline.formats.rows.values import to_text
from wakeline.server.api.models import Rows
from wakeline.workspace.editing.proposal import Proposal
from wakeline.workspace.editing.sampling import Origin, Sampled
from wakeline.workspace.status import Problem, Report

_MOST_REJECTS = 100
_MOST_EXAMPLES = 3


class Reject(Report):
    item: str | None = None
    """In a preview, the input or step that set it aside."""
    place: str | None
    reason: str
    record: str | None
    dropped: bool
    """False where only a value was lost, and the row flowed on."""

    @classmethod
    def among(cls, rejects: pl.DataFrame, proposal: Proposal) -> list[Self]:
        first = rejects.head(_MOST_REJECTS).rename({"from": "item"}, strict=False)
        found = [cls(**row) for row in first.iter_rows(named=True)]
        for each in found:
            # It names the file, which a secret may have chosen.
            each.place = each.place and proposal.scrub(each.place)
        return found


class Column(Report):
    """A field as the data has it, before `fields` renames, retypes or drops it."""

    name: str
    renamed: str
    type: str
    """The type that it gets, or `drop`."""
    values: list[str | None]
    """The first values, as they are written."""
    lost: int
    """How many of the sample's values do not fit that type, and become null."""
    losses: list[str]
    """What is wrong with the first few of those."""


class Sample(Report):
    origin: Origin
    """Where the data came from. With `none`, none came: paste some, or list the `fields`."""
    rows: Rows | None
    """As steps would get them."""
    columns: list[Column] = Field(default=[])
    derived: dict[str, Any] = Field(default={})
    """Settings that were derived, ready to be saved: format options and key fields."""
    rejects: list[Reject] = Field(default=[])
    problems: list[Problem] = Field(default=[])
    """What must be set before the data can be read in full."""
    questions: list[Problem] = Field(default=[])
    """Why a key field was not derived. The data can be read without it."""

    @classmethod
    def of(cls, sampled: Sampled, most_rows: int, proposal: Proposal) -> Self:
        table, found = sampled.table, sampled.inspection
        if table is None:
            return cls(origin=sampled.origin, rows=None)
        rows = Rows.holding(table.rows.head(most_rows), table.schema, table.rows.height)
        if found is None:
            return cls(origin=sampled.origin, rows=rows)
        columns = _columns(found, most_rows, is_feed=proposal.kind == "feeds")
        types = {each.renamed: each.type for each in columns if each.type != "drop"}
        for field in rows.fields:
            field.type = types.get(field.name, field.type)
        derived = {**format_settings(found), **key_settings(found)}
        if pattern := found.layout.guessed_time_format():
            derived["time_format"] = pattern
        return cls(
            origin=sampled.origin,
            rows=rows,
            columns=columns,
            derived={key: _short(value) for key, value in derived.items()},
            rejects=Reject.among(table.rejects, proposal),
            problems=[Problem.of(proposal.explain(each)) for each in found.errors.values()],
            questions=[Problem.of(proposal.explain(each)) for each in found.questions.values()],
        )


def _short(value: object) -> object:
    return value[0] if isinstance(value, tuple) and len(value) == 1 else value


def _columns(found: Inspection, most_rows: int, *, is_feed: bool) -> list[Column]:
    options, kinds = found.layout.options, found.table.schema.fields
    reasons = found.table.rejects.filter(~pl.col("dropped"))["reason"]
    heads = [part.frame.head(most_rows) for part in found.parts[:most_rows]]
    texts = [pl.DataFrame([to_text(c) for c in head if not is_hidden(c.name)]) for head in heads]
    columns = []
    for raw in pl.concat(texts, how="diagonal").head(most_rows):
        name, setting = options.name_of(raw.name), options.fields.get(raw.name)
        derived = type_name(kinds[name]) if name in kinds else "drop"
        # A feed cannot know that no fraction will follow.
        derived = "float" if is_feed and derived == "int" else derived
        losses = reasons.filter(reasons.str.contains(f"' in '{name}' ", literal=True))
        column = Column(
            name=raw.name,
            renamed=name,
            type=(setting and setting.type) or derived,
            values=raw.to_list(),
            lost=losses.len(),
            losses=losses.unique(maintain_order=True).head(_MOST_EXAMPLES).to_list(),
        )
        columns.append(column)
    return columns
