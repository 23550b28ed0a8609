"""Arrays with an entry for each slot, which take memory only as far as they are written."""

import mmap
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LARGE_BYTES = 2**19
_HUGE_BYTES = 2**23


def grown(array: NDArray[Any], size: int, fill: object = 0) -> NDArray[Any]:
    """A longer copy."""
    longer = _zeros((size, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    if fill != 0:
        longer[len(array) :] = fill
    return longer


def _zeros(shape: tuple[int, ...], kind: np.dtype[Any]) -> NDArray[Any]:
    """A large array gets pages of its own. In the heap, each that it outgrew would leave a hole."""
    if (size := prod(shape) * kind.itemsize) < _LARGE_BYTES:
        return np.zeros(shape, kind)
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if size >= _HUGE_BYTES:
        # As NumPy does, where the system has them: slots are visited at random.
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, kind, pages)
