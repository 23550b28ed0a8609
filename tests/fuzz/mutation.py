"""Damages a valid input by its structure: members of JSON, tokens of text, bytes of the rest."""

import json
import re

# Far enough that work by the square of the length passes the cap on time.
PUMPED_LENGTH = 60_000

_TOKEN = re.compile(r"(?s)</?[\w:]+>|-?\d+(?:\.\d+)?|%?\w+|.")
_NUMBERS = (0, -1, 1, 13, 24, 60, 91, 181, 9999, 2**31, 2**53 + 1, 2**63, -(2**63), 2**64, 10**40)
_NUMBERS += (0.5, -0.0, 1e-320, 1e18, 1e308, -1e308)
_TEXTS = ("", " ", "\n", "\r", "\t", "\0", "\ufeff", "é", "İ", "²", "٣", "😀", "\\ud800", "\\")
_TEXTS += ("*", "^.*$", "NaN", "inf", "1e999", "null", "9" * 4_400, *"\"'%{}[](),;:.-+/<>&$#")
_VALUES = (None, True, False, [], {}, [[]], [None], [{}], {"": {}}, *_NUMBERS, *_TEXTS)


class Mutator:
    def __init__(self, random, seeds, words=()):
        self._random = random
        self._seeds = seeds
        self._words = words or _TEXTS

    def case(self):
        value = self._random.choice(self._seeds)
        for _ in range(self._random.choice((1, 1, 2, 3))):
            value = self._member(value)
        return value

    def _member(self, holder):
        """The same list or mapping with one member changed. Large members are likelier."""
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        [key] = self._random.choices(keys, [min(len(str(holder[k])), 500) + 2 for k in keys])
        changed = holder.copy()
        changed[key] = self._alike(holder[key])
        return changed

    def _alike(self, value):
        """Another value of the same type."""
        if isinstance(value, bytes):
            return self._bytes(value)
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, dict | list):
            return self._tree(value, is_top=True)
        return self._random.choice(_NUMBERS)

    def _tree(self, value, *, is_top=False):
        random = self._random
        if not is_top and random.random() < 0.15:
            return random.choice((*_VALUES, [value], self._borrowed_member()))
        if not isinstance(value, dict | list):
            return self._alike(value)
        if not value:
            return value
        changed = value.copy()
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        match random.randrange(12):
            case 0:
                del changed[key]
            case 1 if isinstance(value, list):
                changed.insert(key, self._tree(value[key]))
            case 1:
                changed[self._text(key)] = changed.pop(key)
            case 2 if isinstance(value, dict) and isinstance(more := self._borrowed_member(), dict):
                changed |= more
            case _:
                changed[key] = self._tree(value[key])
        return changed

    def _borrowed_member(self):
        value = self._random.choice(self._seeds)
        for _ in range(self._random.randint(1, 4)):
            if value and isinstance(value, dict | list):
                members = list(value.values()) if isinstance(value, dict) else value
                value = self._random.choice(members)
        return None if "b'" in str(value) else value

    def _text(self, text):
        random = self._random
        if text.startswith(("{", "[")) and random.random() < 0.75:
            try:
                return json.dumps(self._tree(json.loads(text), is_top=True))
            except (ValueError, RecursionError):
                pass
        tokens = _TOKEN.findall(text) or [""]
        start = random.randrange(len(tokens))
        end = start + random.choice((1, 1, 1, 2, 3, 8))
        match random.randrange(12):
            case 0:
                tokens[start:end] = []
            case 1:
                tokens[start:] = []
            case 2 if len(text) < PUMPED_LENGTH:
                piece = "".join(tokens[start:end]) or " "
                tokens[start] += piece * (
                    random.choice((100, 100, 5_000, PUMPED_LENGTH)) // len(piece)
                )
            case 3 | 4:
                other = _TOKEN.findall(str(self._borrowed_member())) or [""]
                first = random.randrange(len(other))
                tokens[start:end] = other[first : first + random.choice((1, 1, 3, 8))]
            case 5:
                tokens.insert(start, random.choice(_TEXTS))
            case 6:
                tokens.insert(start, random.choice(self._words))
            case _:
                self._swap_one(tokens)
        return "".join(tokens)

    def _swap_one(self, tokens):
        """A number for a number or a word for a word, which mostly keeps the syntax."""
        random = self._random
        at = random.choice([n for n, token in enumerate(tokens) if token[-1:].isalnum()] or [0])
        if tokens[at][-1:].isdigit():
            tokens[at] = str(random.choice((*_NUMBERS, random.randrange(100))))
        else:
            tokens[at] = random.choice(random.choice((self._words, self._words, _TEXTS, tokens)))

    def _bytes(self, data):
        random = self._random
        if len(data) < 2 or random.random() < 0.05:
            return data[: random.randint(0, len(data))]
        # Most of a database's pages are empty.
        at = random.choice([n for n, byte in enumerate(data) if byte] or [0])
        new = random.choice(
            (random.randbytes(1), bytes([data[at] ^ 1 << random.randrange(8)]), b"\0", b"\xff" * 4)
        )
        return data[:at] + new + data[at + len(new) :]
