"""Uses a second core for work that is mostly in kernels, which let other threads run."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def in_parts(work: Callable[[slice], T], count: int, at_once: int) -> Sequence[T]:
    """What `work` gives for each slice of `count` things, in order."""
    parts = [slice(start, min(start + at_once, count)) for start in range(0, count, at_once)]
    if len(parts) < 2:
        return [work(part) for part in parts]
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(work, parts))
