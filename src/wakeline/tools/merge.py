from collections.abc import Mapping, Sequence
from dataclasses import fields

import polars as pl
from pydantic import Field

from wakeline.core.columns import FEED, ID, TIME, TRACK
from wakeline.core.errors import ConfigError
from wakeline.core.operators import MergeOperator, Operator
from wakeline.core.schema import KeyFields, Schema, common_type, type_name
from wakeline.core.tool import Context, Tool


class Merge(Tool):
    """Makes one stream of several, in order of arrival, or of time in a batch analytic.

    A field that an input lacks is null on its rows. Rows with the same track id are one track,
    whichever input they came from. A field whose type differs gets one that holds all its values.

    ```yaml
    fleet: {tool: merge, from: [vans, trucks]}
    ```
    """

    kind = "merge"
    group = "Flow"
    passes_rows = True

    from_: tuple[str, ...] = Field(alias="from", min_length=2)
    """The inputs or steps to merge."""

    def build(self, context: Context) -> Sequence[Operator]:
        schemas = list(context.inputs.values())
        names = dict.fromkeys(name for schema in schemas for name in schema.columns)
        # No row may lack these, so they last only if every input has them.
        partial = [key for key in (TRACK, TIME, ID) if any(key not in s.columns for s in schemas)]
        columns = {name: _common_type(name, context.inputs) for name in names}
        if context.live:
            columns[FEED] = pl.String()

        first, *others = (schema.keys for schema in schemas)
        shared = {
            key.name: getattr(first, key.name)
            for key in fields(KeyFields)
            if all(getattr(other, key.name) == getattr(first, key.name) for other in others)
        }
        if "crs" not in shared:
            shared |= {"x": None, "y": None, "geometry": None}
        own = {name for schema in schemas for name in schema.fields.keys() - schema.computed}
        computed = frozenset(name for schema in schemas for name in schema.computed) - own
        differing = frozenset(
            name
            for schema in schemas
            for name, kind in schema.fields.items()
            if kind not in (columns[name], pl.Null)
        )
        derived = differing.union(*(schema.derived for schema in schemas))
        mixed = differing.union(*(schema.mixed for schema in schemas))
        merged = Schema(columns, KeyFields(**shared), computed, derived, mixed)
        return [MergeOperator(merged.without(partial))]


def _common_type(name: str, inputs: Mapping[str, Schema]) -> pl.DataType:
    kinds = {origin: each.columns[name] for origin, each in inputs.items() if name in each.columns}
    if (common := common_type(kinds.values())) is not None:
        return common
    found = ", ".join(f"{type_name(kind)} in '{origin}'" for origin, kind in kinds.items())
    raise ConfigError(
        f"The field '{name}' is {found}.",
        "from",
        hint="Give it one type under each input's `fields`, or rename it in one.",
    )
