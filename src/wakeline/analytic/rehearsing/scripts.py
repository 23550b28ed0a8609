"""The `tests` of an analytic, as checked lists of actions."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from wakeline.analytic.defining.definition import Definition
from wakeline.analytic.defining.validation import validated
from wakeline.core.component import Options
from wakeline.core.errors import ConfigError, suggest, under
from wakeline.core.units import Duration, to_instant

Row = dict[str, Any]


def _instant(value: object) -> int:
    try:
        return to_instant(datetime.fromisoformat(str(value)))
    except ValueError:
        raise ValueError(f"'{value}' is not a time such as 2026-01-15T12:00:00Z.") from None


class Action(Options):
    at: Annotated[int, BeforeValidator(_instant)] | None = None
    wait: Duration | None = None
    send: dict[str, list[Any]] | None = None
    expect: dict[str, list[Row]] | None = None
    restart: bool | None = None

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("Each action is one of `at`, `wait`, `send`, `expect` and `restart`.")
        return self


def scripts_of(definition: Definition) -> dict[str, list[Action]]:
    scripts = {}
    for name, actions in definition.tests.items():
        with under("tests", name):
            if not isinstance(actions, list):
                raise ConfigError("A test is a list of actions, such as `- send: ...`.")
            scripts[name] = [_action(definition, n, each) for n, each in enumerate(actions)]
            if not any(action.expect for action in scripts[name]):
                raise ConfigError("This test expects nothing.", hint="Add an `expect`.")
    return scripts


def _action(definition: Definition, number: int, written: object) -> Action:
    with under(number):
        data = written if isinstance(written, dict) else {str(written): True}
        action = validated(Action, data, definition.folder)
        _check_names("send", action.send or {}, "feed", definition.feeds)
        _check_names("expect", action.expect or {}, "output", definition.outputs)
        return action


def _check_names(key: str, names: Iterable[str], what: str, known: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            raise ConfigError(f"There is no {what} '{name}'.", key, name, hint=suggest(name, known))
