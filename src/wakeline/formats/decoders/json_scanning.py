"""Kernels that find their way through JSON text, and read its plain values.

The text ends in a closing bracket. No word, number or run of blanks reads past that.
"""

import numpy as np

from wakeline.core.kernel import Bytes, Floats, Ints, inline, kernel

# Kinds of value, as bits. A float might not hold a long integer, nor Int64 a huge one.
NULL, TEXT, ESCAPED, TRUTH, INTEGER, LONG, HUGE, FRACTION, OBJECT, ARRAY = (
    1 << bit for bit in range(10)
)
UNFIT = 0
# In place of where a value starts.
ABSENT = -1
# What is noted of each key: where its text lies, its values' kinds, and their bytes.
KEY_START, KEY_END, KINDS, SIZE = range(4)

OPEN_OBJECT, CLOSE_OBJECT, OPEN_ARRAY, CLOSE_ARRAY, COMMA, QUOTE = b'{}[],"'
_BACKSLASH, _SPACE, _COLON = b"\\ :"
_MINUS, _PLUS, _POINT, _ZERO, _NINE, _LOWER_E, _UPPER_E = b"-+.09eE"
_EXACT_DIGITS, _MOST_DIGITS, _MOST_EXPONENT_DIGITS = 15, 18, 2
_DEEPEST = 100
# Python writes NaN.
_WORDS = np.frombuffer(b"null NaN true false ", np.uint8)
_TRUTHS_FROM = len(b"null NaN ")
_IS_BLANK = np.array([byte in b" \t\r\n" for byte in range(256)])
_IS_SIGN = np.array([byte in b'"[]{}' for byte in range(256)])
_ENDS_PLAIN_TEXT = np.array([byte < _SPACE or byte in b'"\\' for byte in range(256)])
# All that a float holds exactly.
_POWERS = np.array([float(10**power) for power in range(23)])


@kernel
def find_members(
    text: Bytes, starts: Ints, first_row: int, keys: Ints, found: Ints, ends: Ints
) -> int:
    """Notes the keys of objects, where their values start, and where each object is followed.

    Returns the row at which `keys` ran out of room, or else their count. -1 if one is malformed.
    Of nested values only the brackets are checked.
    """
    count = 0
    while count < len(keys) and keys[count, KEY_END]:
        count += 1
    # Keys in no order must not cost the square of their number.
    patience = len(text) + len(keys) ** 2
    for row in range(first_row, len(starts)):
        at, key = starts[row], 0
        if at == ABSENT or text[at] != OPEN_OBJECT:
            continue
        at = after_blanks(text, at + 1)
        has_more = text[at] != CLOSE_OBJECT
        while has_more:
            end, tried = 0, 0
            while tried < count and not end:
                key = key if key < count else 0
                end = _after_same(text, at, keys[key, KEY_START], keys[key, KEY_END])
                key, tried = key + (not end), tried + 1
            patience -= tried
            if not end:
                kind, end = _text(text, at)
                if text[at] != QUOTE or kind == UNFIT:
                    return -1
                if count == len(keys):
                    return row
                keys[count, KEY_START], keys[count, KEY_END] = at, end
                key, count = count, count + 1
                for each in range(len(starts)):
                    found[key, each] = ABSENT
            at = after_blanks(text, end)
            if text[at] != _COLON or patience < 0:
                return -1
            at = after_blanks(text, at + 1)
            kind, end = _value(text, at)
            if kind == UNFIT or (found[key, row] != ABSENT and found[key, row] != at):
                return -1
            found[key, row] = at
            keys[key, KINDS] |= kind
            keys[key, SIZE] += end - at
            at, key = after_blanks(text, end), key + 1
            has_more = text[at] == COMMA
            if has_more:
                at = after_blanks(text, at + 1)
        if text[at] != CLOSE_OBJECT:
            return -1
        ends[row] = after_blanks(text, at + 1) if at + 1 < len(text) else at + 1
    return len(starts)


@kernel
def find_objects(text: Bytes, at: int, starts: Ints) -> tuple[int, int]:
    """Notes where an array's objects start, from the one at or after `at`, as far as there is room.

    Returns how many, and the place of the comma or bracket after the last. -1 for anything else.
    """
    for count in range(len(starts)):
        starts[count] = at = after_blanks(text, at)
        kind, end = _nested(text, at) if text[at] == OPEN_OBJECT else (UNFIT, at)
        if kind == UNFIT:
            return -1, at
        at = after_blanks(text, end)
        if text[at] != COMMA:
            return count + 1 if text[at] == CLOSE_ARRAY else -1, at
        at += 1
    return len(starts), at - 1


@kernel
def join_values(text: Bytes, starts: Ints, into: Bytes) -> int:
    """Copies values, each with a comma. What is absent is null. Returns the bytes filled."""
    size = 0
    for start in starts:
        if start == ABSENT:
            for at in range(4):
                into[size + at] = _WORDS[at]
            size += 4
        else:
            for at in range(start, _value(text, start)[1]):
                into[size] = text[at]
                size += 1
        into[size] = COMMA
        size += 1
    return size


@kernel
def join_texts(text: Bytes, starts: Ints, into: Bytes, ends: Ints) -> None:
    """Copies texts that have no escapes, less their quotes, and notes their ends. Null is empty."""
    size = 0
    for row, start in enumerate(starts):
        if start != ABSENT and text[start] == QUOTE:
            at = start + 1
            while text[np.uint64(at)] != QUOTE:
                into[np.uint64(size)] = text[np.uint64(at)]
                at, size = at + 1, size + 1
        ends[row] = size


@kernel
def read_numbers(text: Bytes, starts: Ints, wholes: Ints, floats: Floats) -> None:
    """Both ways. A float is NaN where there is no number, or a hard one."""
    for row in range(len(starts)):
        at = starts[row]
        if at == ABSENT or text[at] > _NINE:
            wholes[row], floats[row] = 0, np.nan
        else:
            wholes[row], floats[row] = number_at(text, at)


@inline
def after_blanks(text: Bytes, at: int) -> int:
    while _IS_BLANK[text[np.uint64(at)]]:
        at += 1
    return at


@inline
def _after_same(text: Bytes, at: int, start: int, end: int) -> int:
    """0 unless the text at `at` is as that from `start` to `end`."""
    if at + end - start >= len(text):
        return 0
    for offset in range(end - start):
        if text[np.uint64(at + offset)] != text[np.uint64(start + offset)]:
            return 0
    return at + end - start


@inline
def _value(text: Bytes, at: int) -> tuple[int, int]:
    """Its kind, and where it ends, which is before the text does."""
    first = text[at]
    if first == QUOTE:
        return _text(text, at)
    if first <= _NINE:
        return number_kind(text, at)
    if first in (OPEN_OBJECT, OPEN_ARRAY):
        return _nested(text, at)
    word = 0
    while word < len(_WORDS):
        length = 0
        while _WORDS[word + length] != _SPACE and text[at + length] == _WORDS[word + length]:
            length += 1
        if _WORDS[word + length] == _SPACE:
            return TRUTH if word >= _TRUTHS_FROM else NULL, at + length
        while _WORDS[word] != _SPACE:
            word += 1
        word += 1
    return UNFIT, at


@inline
def _text(text: Bytes, at: int) -> tuple[int, int]:
    kind, last = TEXT, len(text) - 1
    at += 1
    while at < last:
        byte = text[np.uint64(at)]
        at += 1
        if _ENDS_PLAIN_TEXT[byte]:
            if byte != _BACKSLASH:
                return kind if byte == QUOTE else UNFIT, at
            kind, at = ESCAPED, at + 1
    return UNFIT, last


@inline
def _nested(text: Bytes, start: int) -> tuple[int, int]:
    at, depth, last = start, 0, len(text) - 1
    while at < last:
        byte = text[np.uint64(at)]
        if not _IS_SIGN[byte]:
            at += 1
        elif byte == QUOTE:
            kind, at = _text(text, at)
            if kind == UNFIT:
                break
        else:
            at, depth = at + 1, depth + (1 if byte in (OPEN_OBJECT, OPEN_ARRAY) else -1)
            if depth == 0:
                return OBJECT if text[start] == OPEN_OBJECT else ARRAY, at
            if depth > _DEEPEST:
                break
    return UNFIT, last


@inline
def number_kind(text: Bytes, start: int) -> tuple[int, int]:
    """Its kind, and where it ends."""
    first = start + int(text[start] == _MINUS)
    at = _after_digits(text, first)
    digits = at - first
    if digits == 0 or (digits > 1 and text[first] == _ZERO):
        return UNFIT, at
    kind = INTEGER if digits <= _EXACT_DIGITS else LONG if digits <= _MOST_DIGITS else HUGE
    if text[at] == _POINT:
        point, at, kind = at, _after_digits(text, at + 1), HUGE if kind == HUGE else FRACTION
        if at == point + 1:
            return UNFIT, at
    if text[at] == _LOWER_E or text[at] == _UPPER_E:
        exponent = at + 1 + int(text[at + 1] == _MINUS or text[at + 1] == _PLUS)
        at = _after_digits(text, exponent)
        if at == exponent:
            return UNFIT, at
        kind = HUGE if kind == HUGE or at - exponent > _MOST_EXPONENT_DIGITS else FRACTION
    return kind, at


@inline
def _after_digits(text: Bytes, at: int) -> int:
    while _ZERO <= text[np.uint64(at)] <= _NINE:
        at += 1
    return at


@inline
def number_at(text: Bytes, at: int) -> tuple[int, float]:
    """Of a number that is not huge: its value if it is whole, and the nearest float, or NaN."""
    sign = -1 if text[at] == _MINUS else 1
    at += sign < 0
    digits, power, rest, weight, is_whole = 0, 0, 0.0, 0.1, True
    while True:
        byte = text[np.uint64(at)]
        if byte == _POINT:
            is_whole = False
        elif not _ZERO <= byte <= _NINE:
            break
        elif digits < 10 ** (_MOST_DIGITS - 1):
            digits, power = digits * 10 + (byte - _ZERO), power - (not is_whole)
        else:
            rest, weight = rest + (byte - _ZERO) * weight, weight / 10
        at += 1
    if text[at] == _LOWER_E or text[at] == _UPPER_E:
        exponent, is_down = 0, text[at + 1] == _MINUS
        at += 1 + int(is_down or text[at + 1] == _PLUS)
        while _ZERO <= text[at] <= _NINE:
            exponent, at = exponent * 10 + (text[at] - _ZERO), at + 1
        power += -exponent if is_down else exponent
    elif is_whole:
        return sign * digits, float(sign * digits)
    return 0, sign * _scaled(digits, rest, power)


@inline
def _scaled(digits: int, rest: float, power: int) -> float:
    """The float nearest to (digits + rest) * 10 ** power, or NaN if that is too close to call."""
    high = float(digits)
    if abs(power) >= len(_POWERS):
        return np.nan
    scale = float(_POWERS[abs(power)])
    if digits <= 2**53:
        # Both are exact, so there is one rounding.
        return high * scale if power >= 0 else high / scale
    if power > 0:
        return np.nan
    rough = high / scale
    product, error = _exact_product(rough, scale)
    lack = ((high - product) - error + (digits - int(high) + rest)) / scale
    doubt = rough * 2.0**-90
    below, above = rough + (lack - doubt), rough + (lack + doubt)
    return below if below == above else np.nan


@inline
def _exact_product(a: float, b: float) -> tuple[float, float]:
    """The rounded product, and what it lacks."""
    a_high, b_high, product = _upper_half(a), _upper_half(b), a * b
    a_low, b_low = a - a_high, b - b_high
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


@inline
def _upper_half(value: float) -> float:
    scaled = value * (2**27 + 1)
    return scaled - (scaled - value)
