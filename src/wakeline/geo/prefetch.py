"""Lets a kernel ask for memory some steps before it reads it."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from wakeline.core.kernel import Indexes, inline

# How many steps before its use memory is asked for.
AHEAD = 16


@inline
def prefetch_ahead(array: NDArray[Any], indexes: Indexes, step: int) -> None:
    """For a loop that reads `array[indexes[step]]`."""
    prefetch(array, indexes[min(step + AHEAD, len(indexes) - 1)])


@inline
def prefetch(array: NDArray[Any], index: int) -> None:
    """Start loading a row of an array into the cache. An index out of range does no harm."""
    _prefetch(array.ctypes.data + index * array.strides[0])


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(_typing: Any, address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer, number = cgutils.voidptr_t, cgutils.int32_t
        kind = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [pointer, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        reading, keep_close, data = number(0), number(3), number(1)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), reading, keep_close, data])

    return types.void(types.int64), generate
