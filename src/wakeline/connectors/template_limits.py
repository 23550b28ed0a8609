"""Jinja's sandbox, with a bound on the time and memory that one row may take.

Work is counted, not timed, so a row has the same fate on any machine. Each value that a template
looks up or makes is charged by its size, which covers all that is linear. What can give or take
far more than it is given is charged beforehand.
"""

import re
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence
from contextvars import ContextVar
from functools import wraps
from itertools import islice
from string import Formatter
from typing import Any

from jinja2 import Template, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

# In characters. A step, or an item of a list, counts as several.
_BUDGET = 1_000_000
_STEP = 10
# A large row may be gone over this often besides.
_PASSES_OVER_ROW, _MOST_FOR_ROW = 10, 100_000_000
_LARGEST_SIZE = 100_000
_MOST_TOKENS = 20_000

# Filters and methods. A size may come from a row, as in `name | center(width)`.
_TAKE_A_SIZE = {"batch", "center", "ljust", "rjust", "round", "slice", "zfill"}
_REPEAT_AN_ARGUMENT = {"expandtabs", "indent", "tojson", "translate", "urlize"}
_QUADRATIC = {"pprint", "striptags", "urlize", "wordwrap"}
# Bytes are of no use in text, and some codecs are very slow.
_GIVE_BYTES = ("encode", "to_bytes")
_PERCENT_SPEC = re.compile(r"%([-+ #.*\d]*)")
_PERCENT_SPEC_AFTER_NAME = re.compile(r"[%)]([-+ #.*\d]*)")
_WIDTH_IN_PIECES = re.compile(r"[\d}]\{|\}\d")


class OverLimitError(Exception):
    pass


class _Budget:
    def __init__(self, row: Mapping[str, Any]) -> None:
        self._left, self._row = _BUDGET, row

    def spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            # Few rows need it, so it is not worked out before.
            row, self._row = self._row, {}
            self._left += min(_PASSES_OVER_ROW * len(str(row)), _MOST_FOR_ROW) if row else 0
        if self._left < 0:
            limit = f"{_BUDGET // _STEP:,} steps or {_BUDGET:,} characters"
            raise OverLimitError(f"it is over the limit of {limit}")

    def spend_on(self, value: object) -> int:
        """Returns its size. A list that holds another many times over pays for each."""
        if isinstance(value, str):
            size = len(value)
        elif isinstance(value, int):
            size = value.bit_length() // 3
        elif isinstance(value, list | tuple | set | dict | MappingView):
            self.spend(_STEP)
            items: Any = value.items() if isinstance(value, dict) else value
            return sum(_STEP + self.spend_on(each) for each in items)
        else:
            size = 0
        self.spend(_STEP + size)
        return size


# Unset while Jinja compiles, which keeps it from working anything out ahead.
_BUDGET_IN_HAND: ContextVar[_Budget] = ContextVar("budget")


class BoundedSandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # They would hide a misspelt or missing field, such as `range`.
        self.globals.clear()
        self.filters = {name: _charging(name, each) for name, each in self.filters.items()}
        self.tests = {name: _charging(name, each) for name, each in self.tests.items()}
        self.filters |= {"_charged": _charged, "_turn": _turn}

    def bounded_parse(self, text: str) -> nodes.Template:
        if next(islice(self.lex(text), _MOST_TOKENS, None), None):
            raise OverLimitError(f"it is over the limit of {_MOST_TOKENS:,} words and signs")
        return self.parse(text)

    def bounded_template(self, tree: nodes.Template) -> Callable[[Mapping[str, Any]], str]:
        """A function that fills it in. Raises OverLimitError."""
        template: Template = self.from_string(_Metering().visit(tree).set_environment(self))

        def render(values: Mapping[str, Any]) -> str:
            token = _BUDGET_IN_HAND.set(_Budget(values))
            try:
                return template.render(values)
            finally:
                _BUDGET_IN_HAND.reset(token)

        return render

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in _GIVE_BYTES and super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        # Filters follow a path such as `attribute="a.b"` through here, for each item.
        _turn(_STEP)
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **named: Any) -> Any:
        # The sandbox has a wrapper of its own round `str.format`.
        method = getattr(function, "__wrapped__", function)
        name, owner = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        given = [*args, *(v for k, v in named.items() if k not in ("_loop_vars", "_block_vars"))]
        if name == "join" and given:
            owner, given = given[0], [owner]
        _prepay(name, owner, given)
        return _charged(super().call(context, function, *args, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            _prepay("%", left, [right])
        elif operator == "**" and isinstance(left, int):
            _check_size(left.bit_length() * right)
        elif operator == "*" and isinstance(left, int) and isinstance(right, int):
            _check_size(left.bit_length() + right.bit_length())
        elif operator == "*":
            for items, count in ((left, right), (right, left)):
                if isinstance(items, str | list | tuple):
                    _check_size(len(items) * count)
        return _charged(super().call_binop(context, operator, left, right))


class _Metering(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
            cost = nodes.Const(sum(map(_written_size, node.find_all(nodes.Node))))
            node.body.insert(0, nodes.ExprStmt(through("_turn", cost), lineno=node.lineno))
            if isinstance(node, nodes.For) and node.test:
                node.test = nodes.And(through("_turn", cost), node.test, lineno=node.lineno)
        holder = node.node if isinstance(node, nodes.Getitem | nodes.Getattr) else None
        super().generic_visit(node)
        if isinstance(node, nodes.Getitem | nodes.Getattr):
            # `row["a"]` costs what that field does, and not the whole row.
            node.node = holder if isinstance(holder, nodes.Name) else node.node
            return through("_charged", node)
        is_read = isinstance(node, nodes.Name) and node.ctx == "load"
        return through("_charged", node) if is_read else node


def through(name: str, node: nodes.Node, *arguments: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=1)


def _written_size(node: nodes.Node) -> int:
    text = node.data if isinstance(node, nodes.TemplateData) else getattr(node, "value", None)
    return 1 + (len(text) if isinstance(text, str) else 0)


def _turn(cost: int) -> bool:
    _BUDGET_IN_HAND.get().spend(_STEP + cost)
    return True


def _charged(value: Any) -> Any:
    _BUDGET_IN_HAND.get().spend_on(value)
    return value


def _charging(name: str, function: Any) -> Any:
    # Jinja hands some filters its context before the value.
    first = int(hasattr(function, "jinja_pass_arg"))
    name = "%" if name == "format" else name

    @wraps(function)
    def charging(*args: Any, **named: Any) -> Any:
        if name == "replace":
            named = dict(sorted(named.items(), key=lambda pair: pair[0] != "old"))
        _prepay(name, args[first], [*args[first + 1 :], *named.values()])
        result = function(*args, **named)
        return _charged(list(result) if isinstance(result, Iterator) else result)

    return charging


def _prepay(name: str, value: Any, arguments: Sequence[Any]) -> None:
    budget = _BUDGET_IN_HAND.get()
    size, given = budget.spend_on(value), sum(map(budget.spend_on, arguments))
    number = max((abs(each) for each in arguments if isinstance(each, int)), default=0)
    if name in _TAKE_A_SIZE:
        _check_size(number)
        budget.spend(number * given if name in ("batch", "slice") else 0)
    if name in _REPEAT_AN_ARGUMENT:
        budget.spend((size + 1) * max(number, given))
    if name in _QUADRATIC or (
        name == "sum" and any(isinstance(a, list | tuple) for a in arguments)
    ):
        budget.spend(size * (size // 1_000 + given))
    if name in ("trim", "strip", "lstrip", "rstrip"):
        budget.spend(size * given // 100)
    if name == "join" and hasattr(value, "__len__"):
        budget.spend(len(value) * given)
    if name == "replace" and arguments:
        budget.spend(str(value).count(str(arguments[0])) * given)
    if name in ("%", "format", "format_map"):
        text = str(value)
        widest = _widest(text, arguments, has_braces=name != "%")
        budget.spend((text.count("%") + text.count("{")) * (widest + given))


def _widest(text: str, arguments: Sequence[Any], *, has_braces: bool) -> int:
    """At least the largest width or precision in a format, where it may be an argument."""
    if has_braces:
        specs = " ".join(spec or "" for _, _, spec, _ in Formatter().parse(text))
    else:
        specs = " ".join(
            (_PERCENT_SPEC_AFTER_NAME if "%(" in text else _PERCENT_SPEC).findall(text)
        )
    if _WIDTH_IN_PIECES.search(specs):
        raise ValueError("a width must be one number")
    specs += str(arguments) if ("{" if has_braces else "*") in specs else ""
    return max(map(int, re.findall(r"\d+", specs)), default=0)


def _check_size(size: object) -> None:
    if isinstance(size, int) and abs(size) > _LARGEST_SIZE:
        raise OverLimitError(f"a size is over the limit of {_LARGEST_SIZE:,}")
