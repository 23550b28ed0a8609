"""`wakeline test`: plays each test of an analytic and compares what came with what it expects."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from wakeline.analytic.defining.definition import Definition
from wakeline.analytic.planning.plan import Plan
from wakeline.analytic.rehearsing.comparison import differences
from wakeline.analytic.rehearsing.rehearsal import Rehearsal
from wakeline.analytic.rehearsing.scripts import Action, Row, scripts_of
from wakeline.analytic.reporting import reporting
from wakeline.core.clock import wall_time
from wakeline.core.errors import ConfigError
from wakeline.core.occasion import Occasion
from wakeline.core.schema import conform
from wakeline.engine.outcome import REJECTED
from wakeline.geo.encode import to_wkt


@dataclass(frozen=True)
class Verdict:
    name: str
    # Lines that explain the first `expect` that failed; none if the test passed.
    failure: list[str]


def run_tests(path: Path) -> Iterator[Verdict]:
    definition = Definition(path, offline=True)
    with reporting(definition):
        scripts = scripts_of(definition)

        @cache
        def plan_at(run_time: int | None) -> Plan:
            if run_time is None:
                return Plan(definition, with_recordings=False)
            timed = Definition(definition.origin, offline=True, occasion=Occasion(run_time))
            return Plan(timed, with_recordings=False)

        for name, actions in scripts.items():
            # A batch analytic runs at the test's first `at`.
            failure = _play(plan_at(None if definition.is_live else actions[0].at), name, actions)
            yield Verdict(name, [definition.variables.mask(line) for line in failure])


def _play(plan: Plan, name: str, actions: list[Action]) -> list[str]:
    start = wall_time() if actions[0].at is None else actions[0].at
    with closing(Rehearsal(plan, start)) as rehearsal:
        for number, action in enumerate(actions):
            if action.at is not None:
                if action.at < rehearsal.now:
                    hint = "Begin the test with its earliest `at`."
                    raise ConfigError("The clock cannot go back.", "tests", name, number, hint=hint)
                rehearsal.move_to(action.at)
            elif action.wait is not None:
                rehearsal.move_to(rehearsal.now + action.wait)
            elif action.send:
                rehearsal.send(action.send)
            elif action.restart:
                rehearsal.restart()
            failure = []
            for output, expected in (action.expect or {}).items():
                if lines := _compare(rehearsal, output, expected):
                    place = plan.definition.place_of(("tests", name, number, "expect", output))
                    failure += [f"{place}: output '{output}'", *(f"  {line}" for line in lines)]
            if failure:
                return failure + _rejections(rehearsal)
    return []


def _compare(rehearsal: Rehearsal, output: str, expected: list[Row]) -> list[str]:
    rows, schema = rehearsal.take(output), rehearsal.schemas.get(output)
    if schema is None:
        return differences(expected, [], [])
    rows = conform(rows, schema.columns)
    shown = conform(rows, schema.fields)
    if schema.has("position") and not schema.geometry_in_fields and "geometry" not in shown:
        shown = shown.with_columns(to_wkt(rows).alias("geometry"))
    return differences(expected, shown.to_dicts(), shown.columns)


def _rejections(rehearsal: Rehearsal) -> list[str]:
    """A rejected row is often why an expected one did not come."""
    rejects = rehearsal.take(REJECTED).head(3).select("from", "reason", "record")
    return [f"'{origin}' set aside {record}: {reason}" for origin, reason, record in rejects.rows()]
