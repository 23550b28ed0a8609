"""From settings as they are written to checked models.

`Variables` fills in each `${NAME}`. `validated` then builds the model, and puts Pydantic's
complaints into a user's words.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from wakeline.analytic.config.yaml_file import KeyPath
from wakeline.core.errors import ConfigError, suggest, under
from wakeline.core.redaction import Redactor

Model = TypeVar("Model", bound=BaseModel)

VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)\}")
_EXPECTED = {
    "dict_type": "a mapping, such as `{name: value}`",
    "model_type": "a mapping, such as `{name: value}`",
    "list_type": "a list, such as `[a, b]`",
    "tuple_type": "a list, such as `[a, b]`",
    "string_type": "text",
}


class UnsetVariableError(ConfigError):
    pass


def scalars_in(data: Any, key: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    """Each value but null at any depth of some settings, with its key."""
    if isinstance(data, dict | list):
        for name, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from scalars_in(value, (*key, name))
    elif data is not None:
        yield key, data


def texts_in(data: Any, key: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    return ((at, value) for at, value in scalars_in(data, key) if isinstance(value, str))


def names_in(data: Any) -> list[str]:
    """The variables that a text names, or the texts in some settings."""
    found = (each for _, text in texts_in(data) for each in VARIABLE.findall(text))
    return [name for is_escaped, name in found if not is_escaped]


class Variables:
    """Its `redactor` knows each value that it has filled in."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self.redactor = Redactor()

    def fill(self, data: Any) -> Any:
        """A copy with every variable replaced. `$${NAME}` stands for the text `${NAME}`."""
        if isinstance(data, str):
            return VARIABLE.sub(self._value, data)
        if not isinstance(data, dict | list):
            return data
        filled = {}
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            with under(key):
                filled[key] = self.fill(value)
        return filled if isinstance(data, dict) else list(filled.values())

    def _value(self, found: re.Match[str]) -> str:
        is_escaped, name = found.groups()
        if is_escaped:
            return found[0][1:]
        if name not in self._environment:
            raise UnsetVariableError(f"The environment variable {name} is not set.")
        value = self._environment[name]
        self.redactor.add_variable(name, value)
        return value


def validated(model: type[Model], data: Mapping[str, Any], folder: Path) -> Model:
    try:
        return model.model_validate(data, context={"folder": folder})
    except ValidationError as failure:
        # A misspelt key also makes the right one missing, and is the better thing to report.
        problems = sorted(failure.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise _explained(problems, model, data) from None


def _explained(problems: list[ErrorDetails], model: type[BaseModel], data: Any) -> ConfigError:
    problem = problems[0]
    kind, key, value = problem["type"], _written_part(problem["loc"], data), problem["input"]
    if kind == "extra_forbidden":
        name = str(problem["loc"][-1])
        known = _keys_at(model, problem["loc"][:-1])
        return ConfigError(f"There is no setting '{name}'.", *key, hint=suggest(name, known))
    if kind == "missing":
        missing = problem["loc"][-1]
        return ConfigError(f"The setting '{missing}' is missing.", *key, missing)
    if kind == "value_error":
        return ConfigError(str(problem["ctx"]["error"]), *key)
    alternatives = [each for each in problems if _written_part(each["loc"], data) == key]
    if kind == "literal_error" and len(alternatives) == 1:
        choices = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return ConfigError(f"'{value}' is not a choice.", *key, hint=suggest(str(value), choices))
    if value is None:
        return ConfigError("This has no value.", *key, hint="Give it one, or leave the key out.")
    if kind in _EXPECTED and len(alternatives) == 1:
        hint = "Put quotes around it." if kind == "string_type" else ""
        return ConfigError(f"This must be {_EXPECTED[kind]}.", *key, hint=hint)
    if plain := in_plain_words(problem):
        return ConfigError(plain, *key)
    wanted = [each["msg"].removeprefix("Input should be ") for each in alternatives]
    lead = "This must be " if problem["msg"].startswith("Input should be ") else ""
    return ConfigError(f"{lead}{', or '.join(wanted).replace(' after validation', '')}.", *key)


def in_plain_words(problem: ErrorDetails) -> str | None:
    """For the complaints in which Pydantic speaks of strings, tuples and patterns."""
    kind, limits = problem["type"], problem.get("ctx", {})
    unit = "characters" if kind.startswith("string") else "values"
    if kind in ("string_too_short", "too_short"):
        least = limits["min_length"]
        return "This cannot be empty." if least == 1 else f"This needs at least {least} {unit}."
    if kind in ("string_too_long", "too_long"):
        return f"This can have at most {limits['max_length']:,} {unit}."
    if kind == "string_pattern_mismatch":
        return f"This must have the form `{limits['pattern']}`."
    return None


def _written_part(location: Iterable[str | int], data: Any) -> list[str | int]:
    """A location less the parts that name alternatives and shorthands rather than keys."""
    key = []
    for part in location:
        is_key = isinstance(data, Mapping) and part in data
        if is_key or (isinstance(data, list) and isinstance(part, int) and part < len(data)):
            key.append(part)
            data = data[part]
    return key


def _keys_at(model: type[BaseModel], location: Iterable[str | int]) -> list[str]:
    for part in location:
        fields = {field.alias or name: field for name, field in model.model_fields.items()}
        if isinstance(part, str) and part in fields:
            model = _model_in(fields[part].annotation) or model
    return [field.alias or name for name, field in model.model_fields.items()]


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
