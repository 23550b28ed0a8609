"""The C library's heap, which keeps for itself most of what is freed."""

import ctypes
import time
from contextlib import suppress

_TRIM_EVERY_S = 1.0
_M_ARENA_MAX = -8

_trimmed_at = 0.0


def share() -> None:
    """Before there are threads. With one arena, what one thread has freed serves the next."""
    _ask_glibc("mallopt", _M_ARENA_MAX, 1)


def trim() -> None:
    """Return what is free to the system. It takes a millisecond or two."""
    _ask_glibc("malloc_trim", 0)


def trim_now_and_then() -> None:
    global _trimmed_at
    if (now := time.monotonic()) - _trimmed_at > _TRIM_EVERY_S:
        _trimmed_at = now
        trim()


def _ask_glibc(function: str, *arguments: int) -> None:
    """With another library, nothing happens."""
    with suppress(AttributeError, OSError, TypeError):
        getattr(ctypes.CDLL(None), function)(*arguments)
