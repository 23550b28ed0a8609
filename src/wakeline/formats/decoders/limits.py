"""How large and how deep the data may be."""

from wakeline.core.errors import RunError
from wakeline.formats.decoders.payload import Payload

_MIB = 2**20

# One feed message, as sent and again once unpacked.
MAX_MESSAGE_BYTES = 64 * _MIB
# A gzip or zip file, unpacked.
MAX_UNPACKED_BYTES = 4096 * _MIB
# Real data shrinks some 5 to 50 times, and a decompression bomb a thousand times.
MAX_PACKING_RATIO = 200
# Levels of JSON or XML. orjson and libxml2 stop just beyond this.
MAX_NESTING = 250
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"
# Fields of a record, once flattened.
MAX_FIELDS = 5_000
# Every record gets every field, so a few bytes of empty records could fill the memory.
_CELLS_A_BYTE = 10
_CELLS_ALWAYS_ALLOWED = 5_000_000
_MOST_CELLS_IN_MESSAGE = 100_000_000


def unpacked_limit(packed_bytes: int) -> int:
    """The size that a packed file may grow to."""
    return min(max(packed_bytes * MAX_PACKING_RATIO, MAX_MESSAGE_BYTES), MAX_UNPACKED_BYTES)


def check_cells(cells: int, payload: Payload) -> None:
    """`cells` is records times fields."""
    most = max(payload.size * _CELLS_A_BYTE, _CELLS_ALWAYS_ALLOWED)
    if payload.is_message:
        most = min(most, _MOST_CELLS_IN_MESSAGE)
    if cells > most:
        raise RunError(
            f"{payload} would make a table of over {most:,} cells, most of them empty.",
            hint="Every record gets the fields of all the others, and so does an empty line.",
        )


def size_text(size: int) -> str:
    return f"{size // _MIB:,} MiB"
