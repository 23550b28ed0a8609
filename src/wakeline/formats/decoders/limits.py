"""How large and how deep the data may be."""

from collections.abc import Collection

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
_CELLS_ALLOWED_IF_SCREENED = 10_000_000
_MOST_CELLS_IN_MESSAGE = MAX_MESSAGE_BYTES // 2

# These hold only where a payload is screened.
# Characters in a name that is repeated for each record.
MAX_NAME = 1_000
_NAMED_A_BYTE, _ALWAYS_NAMED = 50, 4 * _MIB
# Records that cannot be read. Each is judged and kept by itself.
MAX_UNREADABLE = 50_000
_ALWAYS_UNPACKED, _MOST_UNPACKED_FOR_SAMPLE = 16 * _MIB, 128 * _MIB


class TooLargeError(RunError):
    pass


def unpacked_limit(payload: Payload) -> int:
    """The size that gzip or zip may grow to."""
    least, most = MAX_MESSAGE_BYTES, MAX_UNPACKED_BYTES
    if payload.is_screened:
        least = _ALWAYS_UNPACKED
        most = MAX_MESSAGE_BYTES if payload.is_message else _MOST_UNPACKED_FOR_SAMPLE
    return min(max(payload.size * MAX_PACKING_RATIO, least), most)


def check_cells(cells: int, payload: Payload, *, is_packed: bool = False) -> None:
    """`cells` is records times fields."""
    most = max(payload.size * _CELLS_A_BYTE, _CELLS_ALWAYS_ALLOWED)
    if payload.is_screened and not is_packed:
        most = min(most, max(payload.size // 2, _CELLS_ALLOWED_IF_SCREENED))
    if payload.is_message:
        most = min(most, _MOST_CELLS_IN_MESSAGE)
    if cells > most:
        raise TooLargeError(
            f"{payload} would make a table of over {most:,} cells, most of them empty.",
            hint="Every record gets the fields of all the others, and so does an empty line.",
        )


def check_names(names: Collection[str], records: int, payload: Payload) -> None:
    """A record that is rejected is kept with the names of all its fields."""
    if not payload.is_screened:
        return
    if max(map(len, names), default=0) > MAX_NAME:
        raise TooLargeError(f"{payload} has a name of over {MAX_NAME:,} characters.")
    if sum(map(len, names)) * records > max(payload.size, _ALWAYS_NAMED) * _NAMED_A_BYTE:
        raise TooLargeError(f"{payload} has too many records for the length of its fields' names.")


def too_many_unreadable(payload: Payload) -> TooLargeError:
    return TooLargeError(f"{payload} has more than {MAX_UNREADABLE:,} records that cannot be read.")


def size_text(size: int) -> str:
    return f"{size // _MIB:,} MiB"
