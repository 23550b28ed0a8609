"""What each of Wakeline's processes does first."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000
_ALLOCATIONS_WHILE_LIVE = 5_000

# Whether settings take descriptions from their docstrings, for which their source is parsed. A
# command that shows none unsets this before its imports, and starts 60 ms sooner.
describes_settings = True


def spare_the_collector() -> None:
    """Imports make many objects that live to the end. Scanning them slows both start and exit."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def keep_pauses_short() -> None:
    """Once rows may come. The collector stops all threads, for longer the more it has to scan.

    Left as it was at the start, it would also let garbage pile up for days.
    """
    if gc.get_threshold()[0] > _ALLOCATIONS_WHILE_LIVE:
        gc.collect(1)
        # The middle generation soon follows, or all that the first rows load would pile up there.
        gc.set_threshold(_ALLOCATIONS_WHILE_LIVE, 1, 100)


@contextmanager
def importing() -> Iterator[None]:
    """Round a process's main imports, whose objects the collector then never scans."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
