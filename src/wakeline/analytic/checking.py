"""`wakeline check`: all that `run` checks before it starts, and the fields after each step."""

from collections.abc import Iterator
from pathlib import Path

from wakeline.analytic.config.definition import Definition
from wakeline.analytic.planning.plan import Plan
from wakeline.analytic.resuming import check_resumable
from wakeline.analytic.terminal import reporting
from wakeline.analytic.testing import scripts_of
from wakeline.core.schema import Schema, type_name
from wakeline.plugin.registry import warn_of_broken_plugins
from wakeline.store.state import state_folder


def check(path: Path) -> Iterator[str]:
    """The lines of the report. Raises ConfigError or RunError."""
    definition = Definition(path)
    with reporting(definition):
        warn_of_broken_plugins()
        scripts_of(definition)
        if definition.cluster:
            from wakeline.analytic.cluster import require_dask

            require_dask()
        plan = Plan(definition, is_glance=True)
        schemas = dict(plan.graph(plan.feed_schemas()).schemas)
        check_resumable(plan, state_folder(path, None))
        items = {**definition.inputs, **definition.steps}
        schemas |= {name: plan.schema_of(name) for name in items if name not in plan.flowing}

    for name, item in items.items():
        yield f"{name} ({item.kind})"
        if name not in schemas:
            yield "  Its fields show when rows arrive. Give the feed `fields` or a `sample`."
            continue
        if rows := plan.sources.glanced.get(name):
            yield f"  About {rows:,} rows. Later rows may widen the types of the first:"
        elif table := plan.tables.get(name):
            rejected = int(table.rejects["dropped"].sum())
            count = "1 row" if table.rows.height == 1 else f"{table.rows.height:,} rows"
            yield f"  {count}" + (f", {rejected:,} rejected" if rejected else "")
        yield from _described(schemas[name])
    unchecked = "" if schemas.keys() >= items.keys() else ", as far as its fields are known"
    yield f"{path} is a valid {'live' if definition.is_live else 'batch'} analytic{unchecked}."


def _described(schema: Schema) -> Iterator[str]:
    keys = schema.keys
    roles = {getattr(keys, role): role for role in ("id", "x", "y", "z", "geometry")}
    for role in ("track", "time", "end_time"):
        roles |= dict.fromkeys(getattr(keys, role), role)
    width = max(map(len, schema.fields), default=0)
    for name, kind in schema.fields.items():
        role = f"({roles[name]})" if name in roles else ""
        yield f"  {name:{width}}  {type_name(kind):5}  {role}".rstrip()
