"""Refuses text that would take far more memory than its size suggests, before it is parsed."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from wakeline.core.errors import WakelineError
from wakeline.formats.decoders.json_text import SIGNS
from wakeline.formats.decoders.payload import (
    HEAD_BYTES,
    MAX_FIELDS,
    MAX_NAME,
    MAX_UNREADABLE,
    Payload,
    TooLargeError,
    check_cells,
    too_many_unreadable,
)
from wakeline.formats.records import Records
from wakeline.plugin.inputs import InputOptions

Decode = Callable[[Payload, InputOptions], Records]

# By decoder, the bytes that real data spends at the least on what each of these signs stands for.
_FEWEST_BYTES = {
    "json": {b"{": 16, b"[": 8, b"\n": 6, b",": 2},
    "xml": {b"<": 7, b"/>": 7, b"=": 10, b"&": 8},
    "kml": {b"<": 7, b"/>": 7, b"=": 10, b"&": 4},
    "delimited": {b"\n": 16},
    "nmea": {b"\n": 16},
    "form": {b"\n": 16, b"&": 4},
}
# What any text may fall short by.
_ALLOWANCE = 4 * 2**20
_NEVER_TOO_DENSE = 2**17
_COUNTED_AT_ONCE = 2**18
# Of a larger document, the start shows how wide its table is.
_WORTH_A_TRIAL = 4 * 2**20
_WIDE = 50
_ONE_LONG_RECORD = re.compile(rb'\s*\[(?:(?:"[^"\\]*+"|[^][{",]*+)\s*+,\s*+){%d}' % MAX_FIELDS)
_LONG_NAMESPACE = re.compile(
    rb"""xmlns[^="'<>]{0,99}=\s*(?:"[^"]{%d}|'[^']{%d})""" % (MAX_NAME, MAX_NAME)
)


def screen(decoder: str, payload: Payload, options: InputOptions, decode: Decode) -> None:
    if payload.size <= _NEVER_TOO_DENSE or decoder not in _FEWEST_BYTES:
        return
    text = payload.read()
    if _is_too_dense(text, _FEWEST_BYTES[decoder]):
        raise TooLargeError(
            f"{payload} has too many lines, records or values for its size: most are nearly empty.",
            hint="If that is right, send it in parts of up to 250 KB.",
        )
    if decoder == "json" and _ONE_LONG_RECORD.match(payload.head):
        raise TooLargeError(f"{payload} has more than {MAX_FIELDS:,} fields.")
    if decoder in ("xml", "kml") and _LONG_NAMESPACE.search(text):
        raise TooLargeError(f"{payload} has a namespace of over {MAX_NAME:,} characters.")
    if decoder in ("json", "xml") and len(text) > _WORTH_A_TRIAL:
        _try_out(_json_start if decoder == "json" else _xml_start, payload, options, decode)


def _is_too_dense(text: bytes, fewest_bytes: Mapping[bytes, int]) -> bool:
    room, uncounted = len(text) + _ALLOWANCE, dict(fewest_bytes)
    # No byte is part of two signs, so the rest may be unable to fill the room.
    while uncounted and 0 <= room < max(uncounted.values()) * len(text):
        sign = max(uncounted, key=uncounted.__getitem__)
        room -= uncounted.pop(sign) * _count(text, sign)
    return room < 0


def _count(text: bytes, sign: bytes) -> int:
    """Several times as fast as `bytes.count`. A line may end in a return alone."""
    if len(sign) > 1:
        return text.count(sign)
    data, signs = np.frombuffer(text, np.uint8), b"\n\r" if sign == b"\n" else sign
    pieces = [data[at : at + _COUNTED_AT_ONCE] for at in range(0, len(data), _COUNTED_AT_ONCE)]
    counts = (sum(np.count_nonzero(piece == s) for piece in pieces) for s in signs if s in text)
    return int(max(counts, default=0))


def _try_out(
    mended: Callable[[bytes], bytes], whole: Payload, options: InputOptions, decode: Decode
) -> None:
    def start(size: int, options: InputOptions) -> Records:
        return decode(replace(whole, data=mended(whole.head[:size])), options)

    # Half, since later records may be longer.
    times = whole.size // HEAD_BYTES // 2
    try:
        records = start(HEAD_BYTES, options)
        rows, fields = records.frame.shape
        # An object that keeps gaining keys will stay one field.
        if fields > _WIDE and start(HEAD_BYTES // 2, options).frame.width < fields:
            fields = start(HEAD_BYTES, options.model_copy(update={"flatten": False})).frame.width
    except TooLargeError:
        raise
    except WakelineError:
        # The start alone may well lack what the settings name.
        return
    check_cells(rows * fields * times, whole)
    if not rows and records.rejects.height * times > MAX_UNREADABLE:
        raise too_many_unreadable(whole)


def _json_start(head: bytes) -> bytes:
    """Up to the last object or array that ends in it, with what is open there closed."""
    closers, end, lacking = bytearray(), head.rfind(b"\n") + 1, b""
    for found in SIGNS.finditer(head):
        if found[1] in (b"[", b"{"):
            closers += b"]" if found[1] == b"[" else b"}"
        elif found[1]:
            del closers[-1:]
            end, lacking = found.end(), bytes(closers[::-1])
    return head[:end] + lacking


def _xml_start(head: bytes) -> bytes:
    from lxml import etree

    parser = etree.XMLParser(recover=True, resolve_entities=False, no_network=True)
    try:
        root = etree.fromstring(head[: head.rfind(b">") + 1].lstrip(), parser)
    except etree.XMLSyntaxError:
        return b""
    return b"" if root is None else etree.tostring(root)
