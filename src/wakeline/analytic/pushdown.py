"""Which of a source's fields and times an analytic can tell from all of them."""

from collections.abc import Set

from wakeline.analytic.definition import Definition
from wakeline.analytic.wiring import Wiring
from wakeline.core.connector import Wanted


def wanted_of(name: str, definition: Definition, wiring: Wiring) -> Wanted:
    return Wanted(wiring.needs[name], _fields(name, definition, wiring), definition.spans.get(name))


def _fields(name: str, definition: Definition, wiring: Wiring) -> Set[str] | None:
    tools = definition.steps
    looked_up = {each.name for tool in tools.values() for each in tool.references}
    if name in looked_up or name in wiring.ends:
        return None
    fields: set[str] = set()
    for step, inputs in wiring.inputs_of.items():
        if name in inputs:
            if (reads := tools[step].reads) is None:
                return None
            fields |= reads
    return fields
