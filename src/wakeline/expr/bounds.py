"""The times that a condition can be true for, as far as its plain comparisons tell."""

from bisect import bisect_left
from collections.abc import Iterator

import polars as pl

from wakeline.core.columns import INSTANT
from wakeline.core.occasion import Span
from wakeline.core.schema import Schema
from wakeline.core.units import DAY
from wakeline.expr.lookups import RunTimes
from wakeline.expr.translate import to_condition
from wakeline.expr.tree import Call, Constant, Field, Node

_COMPARISONS = ("<", "<=", ">", ">=")
# From the year 1 to the year 9999.
ALL_TIME = Span(-719_162 * DAY, 2_932_896 * DAY)


def span_of(tree: Node, field: str, schema: Schema, times: RunTimes) -> Span:
    start, end = ALL_TIME
    for comparison in _comparisons(tree):
        condition = to_condition(comparison, schema, times)
        if set(condition.meta.root_names()) == {field}:
            own = _where_true(condition, field)
            start, end = max(start, own.start), min(end, own.end)
    return Span(start, max(start, end))


def _comparisons(node: Node) -> Iterator[Call]:
    """Those that must hold, and have a bare field on one side and none on the other."""
    match node:
        case Call("AND", parts):
            for part in parts:
                yield from _comparisons(part)
        case Call("BETWEEN", (value, low, high)):
            yield from _comparisons(Call(">=", (value, low)))
            yield from _comparisons(Call("<=", (value, high)))
        case Call(name, (Field(), other) | (other, Field())):
            if name in _COMPARISONS and _is_constant(other):
                yield node


def _is_constant(node: Node) -> bool:
    if isinstance(node, Call):
        return all(map(_is_constant, node.arguments))
    return isinstance(node, Constant)


def _where_true(comparison: pl.Expr, field: str) -> Span:
    """By trying it, so that the other side is read exactly as the filter will read it."""

    def holds(time: int) -> bool:
        return bool(pl.Series(field, [time]).cast(INSTANT).to_frame().select(comparison).item())

    at_start, every = holds(ALL_TIME.start), range(*ALL_TIME)
    turn = ALL_TIME.start + bisect_left(every, True, key=lambda time: holds(time) != at_start)
    return Span(ALL_TIME.start, turn) if at_start else Span(turn, ALL_TIME.end)
