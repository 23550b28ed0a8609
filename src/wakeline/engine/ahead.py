"""Lets one part of a batch run work on while the next is busy."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

Item = TypeVar("Item")


def ahead(items: Iterator[Item]) -> Generator[Item, None, None]:
    """The same items, each made in another thread while the one before is used."""
    context = copy_context()

    def advance() -> Item | None:
        return context.run(lambda: next(items, None))

    try:
        with ThreadPoolExecutor(1) as thread:
            coming = thread.submit(advance)
            while (item := coming.result()) is not None:
                coming = thread.submit(advance)
                yield item
    finally:
        if isinstance(items, Generator):
            context.run(items.close)
