"""`${NAME}`: takes values from the environment, and keeps them out of what is shown."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from wakeline.core.errors import CURRENT_KEY, ConfigError, under

_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)\}")
# Shorter values are masked only where they stand alone, or they would garble every message.
_SHORTEST_MASKED_ANYWHERE = 6


class UnsetVariableError(ConfigError):
    pass


def names_in(text: str) -> list[str]:
    return [name for is_escaped, name in _VARIABLE.findall(text) if not is_escaped]


class Variables:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._names: dict[str, str] = {}
        # By setting, the words in its variables' values.
        self._words: dict[tuple[str | int, ...], dict[str, str]] = defaultdict(dict)

    def fill(self, data: Any) -> Any:
        """A copy with every variable replaced. `$${NAME}` stands for the text `${NAME}`."""
        if isinstance(data, str):
            return _VARIABLE.sub(self._value, data)
        if not isinstance(data, dict | list):
            return data
        filled = {}
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            with under(key):
                filled[key] = self.fill(value)
        return filled if isinstance(data, dict) else list(filled.values())

    def mask(self, text: str) -> str:
        if not self._names:
            return text
        patterns = [
            re.escape(value)
            if len(value) >= _SHORTEST_MASKED_ANYWHERE
            else rf"(?<!\w){re.escape(value)}(?!\w)"
            for value in sorted(self._names, key=len, reverse=True)
        ]
        return re.sub("|".join(patterns), lambda found: f"${{{self._names[found[0]]}}}", text)

    def mask_error(self, text: str, key: tuple[str | int, ...]) -> str:
        """A complaint about a setting may quote any part of it, in any case."""
        text = self.mask(text)
        for word, name in self._words.get(key, {}).items():
            text = re.sub(rf"(?<![\w{{]){word}\b", f"${{{name}}}", text, flags=re.IGNORECASE)
        return text

    def _value(self, found: re.Match[str]) -> str:
        is_escaped, name = found.groups()
        if is_escaped:
            return found[0][1:]
        if name not in self._environment:
            raise UnsetVariableError(f"The environment variable {name} is not set.")
        value = self._environment[name]
        self._words[CURRENT_KEY.get()] |= dict.fromkeys(re.findall(r"\w{3,}", value), name)
        # Messages may show a value quoted or as part of an address.
        for form in (value, value.strip(), repr(value)[1:-1], quote(value, safe="")):
            if form.strip():
                self._names[form] = name
        return value
