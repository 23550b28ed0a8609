"""A parsed expression: constants, fields, lookups, and calls of functions and operators."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from wakeline.expr.lookups import Lookup, Place, Previous


@dataclass(frozen=True)
class Constant:
    value: int | float | str | bool | None


@dataclass(frozen=True)
class Field:
    name: str
    quoted: bool = False


@dataclass(frozen=True)
class Call:
    name: str
    arguments: tuple["Node", ...]


Node = Constant | Field | Call | Previous | Place


def lookups_in(node: Node) -> Iterator[Lookup]:
    if isinstance(node, Previous | Place):
        yield node
    elif isinstance(node, Call):
        for argument in node.arguments:
            yield from lookups_in(argument)


def moves_in(node: Node) -> list[Place]:
    """Arrivals and departures, of which a row must make one for a condition to hold."""
    match node:
        case Place(relation="enter" | "exit"):
            return [node]
        case Call("AND", parts):
            return next(filter(None, map(moves_in, parts)), [])
        case Call("OR", parts) if all(found := [moves_in(part) for part in parts]):
            return [move for each in found for move in each]
    return []


def as_holding(node: Node) -> Node:
    """Read each arrival and departure as the state that it leads to."""
    match node:
        case Place(relation="enter"):
            return Place("intersects", node.fences)
        case Place(relation="exit"):
            return Call("NOT", (Place("intersects", node.fences),))
        case Call():
            return replace(node, arguments=tuple(map(as_holding, node.arguments)))
    return node
