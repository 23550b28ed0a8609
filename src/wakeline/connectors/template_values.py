"""How a template calculates with a row's values: text that spells a number is one, and null passes.

Text that the template itself spells out stays text, as in `"-" * 20`.
"""

import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import partial, wraps
from itertools import pairwise
from typing import Any

from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from wakeline.connectors.template_limits import BoundedSandbox, through
from wakeline.core.conversions import MARKERS

# What `as_number` takes, with its decimal comma.
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?|\d+,(\d{1,2}|\d{4,}))", re.ASCII)
_LONGEST_NUMBER = 100
_PERCENT_SPEC = re.compile(r"%(?:\(([^()]*)\))?[-+ #.\d]*+([a-zA-Z%])")
_ORDERS = {"lt": operator.lt, "lteq": operator.le, "gt": operator.gt, "gteq": operator.ge}
# Jinja's tests, such as `is ge(5)` or `select(">", 5)`, by the comparison that they make.
_TESTS = {
    "lt": ("<", "lt", "lessthan"),
    "lteq": ("<=", "le"),
    "gt": (">", "gt", "greaterthan"),
    "gteq": (">=", "ge"),
    "eq": ("==", "eq", "equalto"),
    "ne": ("!=", "ne"),
    "in": ("in",),
}


class _Written(str):
    """Text of the template's own."""


class _Formatted(str):
    """An argument of `str.format`, which is a number where its place asks for one."""

    def __format__(self, spec: str) -> str:
        if not spec.endswith((*"deEfFgGn%,_",)):
            return format(str(self), spec)
        return "" if (number := _number(str(self))) is None else format(number, spec)


class ConvertingSandbox(BoundedSandbox):
    intercepted_binops = frozenset(("+", "-", "*", "/", "//", "%", "**"))
    intercepted_unops = frozenset(("+", "-"))

    def __init__(self, text_of: Callable[[object], str], **options: Any) -> None:
        super().__init__(**options)
        self._text_of = text_of
        filters: dict[str, Any] = self.filters
        tests: dict[str, Any] = self.tests
        filters |= {name: _of_number(filters[name]) for name in ("abs", "round", "filesizeformat")}
        filters |= {name: _casting(filters[name]) for name in ("int", "float")}
        filters |= {name: _of_numbers(filters[name]) for name in ("sum", "min", "max")}
        filters |= {"format": _formatting(filters["format"])}
        filters |= {"_written": _Written, "_compared": _compared}
        tests |= {name: _of_number(tests[name]) for name in ("odd", "even", "divisibleby")}
        tests |= {name: partial(_holds, sign) for sign, names in _TESTS.items() for name in names}

    def bounded_template(self, tree: nodes.Template) -> Callable[[Mapping[str, Any]], str]:
        return super().bounded_template(_Converting().visit(tree))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, _Written):
            return _Written(super().call_binop(context, operator, *_for_percent(left, right)))
        if operator == "+" and _are_joined(left, right):
            texts = (
                each if isinstance(each, str) else self._text_of(each) for each in (left, right)
            )
            joined = super().call_binop(context, operator, *texts)
            return _Written(joined) if _Written in (type(left), type(right)) else joined
        if operator != "*" or not isinstance(left, _Written):
            left = _number(left)
        if operator != "*" or not isinstance(right, _Written):
            right = _number(right)
        if left is None or right is None:
            return None
        result = super().call_binop(context, operator, left, right)
        return _Written(result) if isinstance(result, str) else result

    def call_unop(self, context: Context, operator: str, arg: Any) -> Any:
        number = _number(arg)
        return None if number is None else super().call_unop(context, operator, number)

    def call(self, context: Context, function: Any, /, *args: Any, **named: Any) -> Any:
        if getattr(function, "__name__", "") == "format":
            args = tuple(map(_for_braces, args))
            named = {name: _for_braces(value) for name, value in named.items()}
        return super().call(context, function, *args, **named)


class _Converting(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.Compare):
            signs = nodes.Const(" ".join(each.op for each in node.ops))
            return through("_compared", signs, node.expr, *(each.expr for each in node.ops))
        if isinstance(node, nodes.Add | nodes.Mul | nodes.Mod):
            node.left, node.right = _marked(node.left), _marked(node.right)
        elif isinstance(node, nodes.Assign):
            node.node = _marked(node.node)
        return node


def _marked(node: Any) -> Any:
    if isinstance(node, nodes.CondExpr):
        node.expr1, node.expr2 = _marked(node.expr1), _marked(node.expr2)
    is_text = isinstance(node, nodes.Const) and isinstance(node.value, str)
    is_made_text = isinstance(node, nodes.Filter) and node.name in ("string", "format")
    is_written = is_text or is_made_text or isinstance(node, nodes.Concat)
    return through("_written", node) if is_written else node


def _number(value: Any) -> Any:
    """Text as the number that it spells, or else null. Anything else as it is."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if len(text) > _LONGEST_NUMBER or not _NUMBER.fullmatch(text):
        return None
    if text.lstrip("+-").isdigit():
        return int(text)
    number = float(text.replace(",", "."))
    return number if math.isfinite(number) else None


def _are_joined(left: Any, right: Any) -> bool:
    """Whether `+` joins them as text."""
    if isinstance(left, _Written) or isinstance(right, _Written):
        return True
    are_texts = isinstance(left, str) and isinstance(right, str)
    return are_texts and any(map(_is_word, (left, right)))


def _is_word(value: Any) -> bool:
    is_other_text = isinstance(value, str) and _number(value) is None
    return is_other_text and value.strip().lower() not in MARKERS


def _compared(signs: str, *values: Any) -> bool:
    pairs = zip(signs.split(), pairwise(values), strict=True)
    return all(_holds(sign, left, right) for sign, (left, right) in pairs)


def _holds(sign: str, left: Any, right: Any) -> bool:
    if sign in ("ne", "notin"):
        return not _holds("eq" if sign == "ne" else "in", left, right)
    if sign == "in":
        if isinstance(right, list | tuple):
            return any(_holds("eq", left, each) for each in right)
        is_text = isinstance(right, str) and isinstance(left, int | float)
        return left is not None and right is not None and (str(left) if is_text else left) in right
    has_number = isinstance(left, int | float) or isinstance(right, int | float)
    if has_number or (sign != "eq" and not (_is_word(left) or _is_word(right))):
        left, right = _number(left), _number(right)
    if sign == "eq":
        return bool(left == right)
    return left is not None and right is not None and bool(_ORDERS[sign](left, right))


def _of_number(function: Any) -> Any:
    def converting(value: Any, *args: Any, **named: Any) -> Any:
        return None if (number := _number(value)) is None else function(number, *args, **named)

    return converting


def _casting(function: Any) -> Any:
    """With no `default`, Jinja gives 0 for what is no number."""

    def converting(value: Any, default: Any = None, *args: Any, **named: Any) -> Any:
        number = value if args or named else _number(value)
        return function(number, default, *args, **named)

    return converting


def _of_numbers(function: Any) -> Any:
    """Nulls are left out, as in SQL. Words are compared as words."""

    @wraps(function)
    def converting(environment: Any, values: Any, *args: Any, **named: Any) -> Any:
        if isinstance(values, list | tuple) and values:
            has_numbers = any(isinstance(each, int | float) for each in values)
            if has_numbers or not any(map(_is_word, values)):
                values = list(map(_number, values))
            if not (values := [each for each in values if each is not None]):
                return None
        return function(environment, values, *args, **named)

    return converting


def _formatting(function: Any) -> Any:
    def converting(text: Any, *args: Any, **named: Any) -> Any:
        text, values = _for_percent(str(text), named or args)
        return function(text, **values) if named else function(text, *values)

    return converting


def _for_percent(text: str, given: Any) -> tuple[str, Any]:
    """A format and its values, such that null leaves its place empty."""
    if "*" in text and re.search(r"%[-+ #.\d]*+\*", text):
        return text, given
    values: Any = dict(given) if isinstance(given, dict) else None
    values = list(given if isinstance(given, tuple) else [given]) if values is None else values
    positions = iter(range(len(values) if isinstance(values, list) else 0))

    def converted(spec: re.Match[str]) -> str:
        name, kind = spec.groups()
        key = None if kind == "%" else next(positions, None) if name is None else name
        if key is None or (name is not None and not (isinstance(given, dict) and name in given)):
            return spec[0]
        values[key] = _number(values[key]) if kind in "dieEfFgG" else values[key]
        if values[key] is not None:
            return spec[0]
        return "%.0s" if name is None else ""

    text = _PERCENT_SPEC.sub(converted, text)
    return text, tuple(values) if isinstance(values, list) else values


def _for_braces(value: Any) -> Any:
    return _Formatted(value or "") if value is None or type(value) is str else value
