"""Cuts a file into parts, where its format allows."""

from contextlib import suppress

from wakeline.core.errors import WakelineError
from wakeline.core.reading import InputOptions
from wakeline.formats.decoders.line_parts import line_parts
from wakeline.formats.decoders.parquet_parts import parquet_parts
from wakeline.formats.decoders.parts import File, Part
from wakeline.formats.decoders.payload import HEAD_BYTES

_PACKED = (b"\x1f\x8b", b"PK")
# Bytes in memory for a byte of a file.
_GROWTH, _GROWTH_IF_PACKED = 4, 20


def split(file: File, options: InputOptions, most: int) -> list[Part]:
    """Parts that weigh about `most`. What is wrong with a file shows when it is decoded."""
    head = file.read(0, min(file.size, HEAD_BYTES))
    is_packed = head.startswith(_PACKED)
    parts: list[Part] = []
    if head.startswith(b"PAR1") and options.format in (None, "parquet"):
        parts = parquet_parts(file, most)
    elif not is_packed:
        with suppress(WakelineError):
            parts = line_parts(file, options, most)
    return parts or [Part(file, file.size * (_GROWTH_IF_PACKED if is_packed else _GROWTH))]
