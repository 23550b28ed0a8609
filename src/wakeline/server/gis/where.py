"""A client's `where`, in ArcGIS's dialect, checked as every expression is."""

import re
from dataclasses import replace
from datetime import datetime

import polars as pl

from wakeline.core.clock import wall_time
from wakeline.core.columns import END_TIME, INSTANT
from wakeline.core.errors import ConfigError, under
from wakeline.core.occasion import Span
from wakeline.core.schema import Schema
from wakeline.core.units import NEVER, to_datetime
from wakeline.expr import tree
from wakeline.expr.functions import FUNCTIONS
from wakeline.expr.logic import COMPARISONS
from wakeline.expr.translate import CLOCKS, to_condition
from wakeline.expr.tree import Call, Constant, Node
from wakeline.server.gis.fields import Fields
from wakeline.store.layers import Query

LONGEST_WHERE = 20_000
LONGEST_CONSTANT = 256
# The deadline is checked only between files, so the work and memory for one row are bounded too.
MOST_COST = 1_000
_JOINS = ("||", "concat")
_JOIN_COST = 125
_FUNCTION_COST = 10
_UNBOUNDED = (
    "lpad",
    "rpad",
    "replace",
    "regexp_like",
    "regexp_extract",
    "regexp_replace",
    "strftime",
)

# Quoted text comes first, so that nothing inside it is taken for the others.
_DIALECT = re.compile(
    r"""(?:\bN)?(?P<text>'[^']*')|"[^"]*"|\bCURRENT_(?P<clock>TIMESTAMP|DATE)\b(?:\(\))?""",
    re.IGNORECASE,
)
_TIME_TYPES = (Constant("timestamp"), Constant("date"))


class _EveryColumn(Schema):
    """For a tree whose names were already resolved, some of them to hidden columns."""

    @property
    def fields(self) -> dict[str, pl.DataType]:
        return dict(self.columns)


def condition(text: str | None, fields: Fields, *, lasting: bool = False) -> pl.Expr | None:
    """A `lasting` condition is kept, so it cannot name the present moment."""
    if text is None or text.replace(" ", "") == "1=1":
        return None
    with under("where"):
        if len(text) > LONGEST_WHERE:
            raise ConfigError(f"This is longer than {LONGEST_WHERE:,} characters.")
        now = None if lasting else to_datetime(wall_time())
        standard = _DIALECT.sub(lambda found: _in_standard_sql(found, now), text)
        return checked(parsed(standard), fields)


def parsed(text: str) -> Node:
    """Held to one row's own fields, and to the limit on the work for it."""
    from wakeline.expr.parse import parse  # sqlglot is slow to import

    if _cost(node := parse(text)) > MOST_COST:
        hint = "A list costs least: x IN (1, 2, 3)."
        raise ConfigError("This is too much work for each row.", hint=hint)
    return node


def checked(node: Node, fields: Fields) -> pl.Expr:
    schema = _EveryColumn({each.column: each.kind for each in fields.all}, derived=fields.derived)
    resolved = _resolved(node, fields, schema)
    try:
        return to_condition(resolved, schema, None)
    except ConfigError as error:
        for each in (each for each in fields.all if each.column != each.name):
            error.message = error.message.replace(each.column, each.name)
            error.hint = error.hint.replace(each.column, each.name)
        raise


def during(query: Query, span: Span, fields: Fields) -> Query:
    """A row with an end time counts for as long as it lasts."""
    if fields.end is None:
        return replace(query, span=span)
    lasts = pl.col(END_TIME).fill_null(NEVER) >= span.start
    where = lasts if query.where is None else query.where & lasts
    return replace(query, span=Span(-NEVER, span.end), where=where)


def _in_standard_sql(found: re.Match[str], now: datetime | None) -> str:
    if not found["clock"]:
        return found["text"] or found[0]
    if now is None:
        raise ConfigError(f"{found[0]} cannot be used in a stream's filter.")
    moment = now.date() if found["clock"].upper() == "DATE" else now
    return f"TIMESTAMP '{moment.isoformat()}'"


def _cost(node: Node) -> int:
    if isinstance(node, Constant) and len(str(node.value)) > LONGEST_CONSTANT:
        raise ConfigError(f"Text in quotes may have {LONGEST_CONSTANT} characters.")
    if isinstance(node, Constant | tree.Field):
        return 0
    if not isinstance(node, Call) or node.name in CLOCKS:
        raise ConfigError("Only a row's own fields can be used here.")
    if node.name in _UNBOUNDED:
        raise ConfigError(f"{node.name} cannot be used by a client.")
    own = 1
    if node.name in _JOINS:
        own = _JOIN_COST * len(node.arguments)
    elif node.name in (*FUNCTIONS, "LIKE", "ILIKE", "CAST"):
        own = _FUNCTION_COST * len(node.arguments)
    elif node.name == "IN":
        own += sum(not isinstance(each, Constant) for each in node.arguments)
    return own + sum(map(_cost, node.arguments))


def _resolved(node: Node, fields: Fields, schema: Schema) -> Node:
    match node:
        case tree.Field(name):
            return replace(node, name=fields.named(name).column)
        case Call(name, arguments):
            inner = tuple(_resolved(each, fields, schema) for each in arguments)
            return _as_esri_means_it(Call(name, inner), schema)
    return node


def _as_esri_means_it(call: Call, schema: Schema) -> Call:
    """A truth value is 0 or 1, and a number added to a time is days."""
    match call.arguments:
        case [time, Constant(int() | float()) as days] if call.name in ("+", "-"):
            if _is_time(time, schema):
                span = Call("*", (days, Call("INTERVAL", (Constant("1 day"),))))
                return Call(call.name, (time, span))
        case _ if call.name in (*COMPARISONS, "IN", "BETWEEN"):
            if any(_kind(each, schema) == pl.Boolean for each in call.arguments):
                return Call(call.name, tuple(map(_as_truth, call.arguments)))
    return call


def _as_truth(node: Node) -> Node:
    return (
        Constant(bool(node.value)) if isinstance(node, Constant) and node.value in (0, 1) else node
    )


def _kind(node: Node, schema: Schema) -> pl.DataType | None:
    return schema.columns[node.name] if isinstance(node, tree.Field) else None


def _is_time(node: Node, schema: Schema) -> bool:
    if isinstance(node, Call):
        return node.name == "CAST" and node.arguments[1] in _TIME_TYPES
    return _kind(node, schema) in (INSTANT, pl.Date())
