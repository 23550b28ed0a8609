"""What each of Wakeline's processes does first."""

import atexit
import gc

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


def spare_the_collector() -> None:
    """Imports make many objects that live to the end. Scanning them slows both start and exit."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
