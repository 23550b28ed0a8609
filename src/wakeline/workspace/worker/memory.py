"""Keeps a process of many analytics small. Its libraries' defaults suit one with a few threads."""

import gc
import os
import sqlite3
from contextlib import closing

from wakeline.core import heap

# For the page caches of all its files together. Each would fill 2 MB of its own.
_SQLITE_BYTES = 12 * 2**20
# Polars' allocator, which would keep some of every size for each of hundreds of threads.
_JEMALLOC = "_RJEM_MALLOC_CONF"


def be_thrifty() -> None:
    """Before there are threads, and before Polars is imported."""
    os.environ[_JEMALLOC] = ",".join(filter(None, [os.environ.get(_JEMALLOC), "tcache_max:1024"]))
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(f"PRAGMA soft_heap_limit = {_SQLITE_BYTES}")
    heap.share()


def give_back(*, has_garbage: bool) -> None:
    """Return what is free to the system. A process at rest would not get round to it."""
    if has_garbage:
        gc.collect()
    heap.trim()
