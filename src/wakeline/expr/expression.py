"""An expression as the rest of Wakeline sees it."""

from typing import Annotated

import polars as pl
from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from wakeline.core.errors import ConfigError
from wakeline.core.occasion import Span
from wakeline.core.schema import Schema
from wakeline.expr.bounds import span_of
from wakeline.expr.lookups import Lookup, Place, RunTimes
from wakeline.expr.translate import derived_from, to_condition, to_value
from wakeline.expr.tree import Node, as_holding, lookups_in, moves_in


class Expression:
    """SQL over one row. Its syntax is checked at once, its fields and types against a schema.

    With `holding`, `entered(x)` is read as `inside(x)`, and `exited(x)` as `NOT inside(x)`.
    """

    def __init__(self, text: str) -> None:
        # sqlglot is slow to import, and many jobs have no expression.
        from wakeline.expr.parse import parse

        self.text = text
        self._tree = parse(text)

    def __repr__(self) -> str:
        return f"Expression({self.text!r})"

    def __str__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and other.text == self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def lookups(self, holding: bool = False) -> tuple[Lookup, ...]:
        """The columns that the caller must add to the rows, each once, in order of use."""
        return tuple(dict.fromkeys(lookups_in(self._read(holding))))

    def moves(self) -> list[Place]:
        """A row that meets it has made one of these. None, if it need not have moved."""
        return moves_in(self._tree)

    def value(self, schema: Schema, times: RunTimes | None = None) -> pl.Expr:
        """One value for each row."""
        return to_value(self._tree, schema, times)

    def derived_from(self, schema: Schema, times: RunTimes | None = None) -> frozenset[str]:
        """The fields of `Schema.derived` whose types decide that of the value."""
        return derived_from(self._tree, schema, times) if schema.derived else frozenset()

    def condition(
        self, schema: Schema, holding: bool = False, times: RunTimes | None = None
    ) -> pl.Expr:
        """True, false or null for each row."""
        return to_condition(self._read(holding), schema, times)

    def span(self, field: str, schema: Schema, times: RunTimes) -> Span:
        """Outside it, a field of times makes the condition fail."""
        return span_of(self._tree, field, schema, times)

    def _read(self, holding: bool) -> Node:
        return as_holding(self._tree) if holding else self._tree


def _from_setting(value: object) -> Expression:
    if isinstance(value, Expression):
        return value
    if not isinstance(value, str | int | float):
        raise ValueError('This must be an expression, such as "speed > 20".')
    try:
        return Expression(str(value))
    except ConfigError as error:
        raise ValueError(f"{error.message} {error.hint}".strip()) from None


ExpressionOption = Annotated[
    Expression,
    PlainValidator(_from_setting),
    PlainSerializer(str, return_type=str),
    WithJsonSchema({"type": "string", "format": "expression"}),
]
