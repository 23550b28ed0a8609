"""Compiled loops: the `kernel` decorator, its cache, their arrays, and aids to their speed."""

import hashlib
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numba
import numpy as np
import polars as pl
from filelock import FileLock
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
from numba.extending import intrinsic
from numpy.typing import NDArray

from wakeline.core.cache import cache_root

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Indexes = NDArray[np.int32]
Flags = NDArray[np.bool_]
Codes = NDArray[np.int8]
Bytes = NDArray[np.uint8]
Digests = NDArray[np.uint64]
# A structured array, whose records a kernel reads and writes by field name.
Records = NDArray[Any]
Record = Any

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
A = TypeVar("A", bound=NDArray[Any])

_PACKAGE = Path(__file__).parent.parent

# How many steps before its use memory is asked for.
AHEAD = 16
# For another process that compiles the same kernel, and may hang.
_LONGEST_WAIT_S = 20
# Nothing calls a kernel from C, and that way in would be a tenth of the compiling.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


@cache
def _digest_of(folder: Path) -> bytes:
    """Of the files in a folder that kernels may take helpers or constants from."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.py")):
        source = path.read_bytes()
        if b"@kernel" in source or b"@inline" in source or path.name == "units.py":
            digest.update(source)
    return digest.digest()


@cache
def _cache_folder(own: Path) -> str:
    """A folder named by the source that the kernels of a file may be built from.

    Numba's own check misses an edit to a helper or a constant in another file.
    """
    # No built-in tool imports another, so an edit to one need not compile them all again.
    beside = own.parent / "shared" if own.parent == _PACKAGE / "tools" else own.parent
    digest = hashlib.sha256(f"{numba.__version__} {numba.config.BOUNDSCHECK}".encode())
    for each in (beside, _PACKAGE / "core", _PACKAGE / "plugin", _PACKAGE / "geo"):
        digest.update(_digest_of(each))
    if own.is_file():
        digest.update(own.read_bytes())
    folder = cache_root() / f"kernels-{digest.hexdigest()[:16]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return tempfile.mkdtemp(prefix="wakeline-")
    return str(folder)


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Spares a process all compiling that another has done, or is doing."""

    def __init__(self, function: Callable[..., Any], folder: str) -> None:
        super().__init__(function)
        name = f"{function.__module__}.{self._impl.filename_base}"
        self._index = Path(folder, f"{name}.nbi")
        if Path(function.__code__.co_filename).is_file():
            # The folder stands for the source, so it does not matter where that is installed.
            self._cache_file = IndexDataCacheFile(folder, name, source_stamp=None)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba would set up its whole compiler first, which slows every start."""
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)

    def in_turn(self, load_or_compile: Callable[[Any], T], sig: Any) -> T:
        """Of analytics that start together, one compiles a kernel and the others then load it."""
        with global_compiler_lock, ExitStack() as turn:
            if not self._index.exists():
                with suppress(OSError):
                    lock = FileLock(f"{self._index}.lock", _LONGEST_WAIT_S, is_singleton=True)
                    turn.enter_context(lock)
            return load_or_compile(sig)


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a loop on its first call, and keep the result on disk.

    It may use helpers and constants from its own folder, and from `core`, `plugin` and `geo`.
    """
    folder = _cache_folder(Path(function.__code__.co_filename))
    # The setting is global, and other Numba code in the process keeps its own cache.
    theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, folder
    try:
        compiled = numba.njit(nogil=True, **_OPTIONS)(function)
        compiled._cache = _QuickCache(function, folder)
        compiled.compile = partial(compiled._cache.in_turn, compiled.compile)
    finally:
        numba.config.CACHE_DIR = theirs
    return cast(Callable[P, R], compiled)


def inline(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a helper that only kernels call. It may not allocate arrays."""
    # With no reference counting, passing arrays to it costs nothing.
    options = {"_nrt": False, "forceinline": True, "no_cpython_wrapper": True}
    helper = numba.njit(**options, **_OPTIONS)(function)
    helper.get_call_template = partial(_once_for_all_constants, helper.get_call_template)
    return cast(Callable[P, R], helper)


def _once_for_all_constants(compile_call: Callable[..., T], given: Any, named: Any) -> T:
    """Numba would compile a helper anew for each number or flag that is written in a call."""
    constants = (types.IntegerLiteral, types.BooleanLiteral)
    return compile_call(
        tuple(each.literal_type if isinstance(each, constants) else each for each in given), named
    )


def frozen(array: A) -> A:
    """A contiguous, read-only view: Numba compiles once more for each other kind of array."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return cast(A, view)


def floats(column: pl.Series) -> Floats:
    """A column for a kernel, with NaN for null."""
    return frozen(column.cast(pl.Float64).to_numpy())


def ints(column: pl.Series) -> Ints:
    """A column with no nulls, for a kernel."""
    return frozen(column.cast(pl.Int64).to_numpy())


@inline
def exact_sum(a: float, b: float) -> tuple[float, float]:
    """Knuth's: the rounded sum, and what it lacks."""
    high = a + b
    added = high - a
    return high, (a - (high - added)) + (b - added)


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


def in_parts(work: Callable[[slice], T], count: int, at_once: int) -> Sequence[T]:
    """What `work` gives for each slice of `count` things, in order."""
    parts = [slice(start, min(start + at_once, count)) for start in range(0, count, at_once)]
    if len(parts) < 2:
        return [work(part) for part in parts]
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(work, parts))
