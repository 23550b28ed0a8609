"""Runs a call of `native.py` in a process apart, with bounds on its memory and its time.

A small file can make a library crash, or ask for all the memory there is, as a sheet with one cell
in its far corner does. That then costs one file, and not the server.
"""

import atexit
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from wakeline.core.errors import RunError
from wakeline.core.process_pool import Process, ProcessPool
from wakeline.formats.decoders import native
from wakeline.formats.decoders.payload import MAX_MESSAGE_BYTES, Payload, TooLargeError, size_text

T = TypeVar("T")

_MIB = 2**20
_MEMORY, _MEMORY_IF_SCREENED, _MEMORY_A_BYTE = 2048 * _MIB, 768 * _MIB, 200
_MOST_MEMORY_IF_SCREENED = 2048 * _MIB
_SECONDS, _SECONDS_A_MIB = 60, 10
_REPLY_A_BYTE = 50
# A process is kept this long for the next file of a glob, or the next message.
_IDLE_S = 5
# It gets no secrets and none of GDAL's settings, only what Python needs to start.
_INHERITED = ("PATH", "PYTHON", "LD_", "DYLD_", "SYSTEMROOT", "CONDA", "HOME", "TMP", "TEMP")
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    # No such kind of proxy exists, so a request fails before it is made.
    "GDAL_HTTP_PROXY": "none://none",
    "GML_DOWNLOAD_SCHEMA": "NO",
    "GML_REGISTRY": os.devnull,
    # Types are derived as for any XML, which keeps the zeros of `007`.
    "GML_FIELDTYPES": "ALWAYS_STRING",
    # Its faster index needs ids in order, which an editor's files lack.
    "OSM_USE_CUSTOM_INDEXING": "NO",
}


class LibraryError(Exception):
    """The name of what a library raised, and its words."""


def call(payload: Payload, driver: str | None, function: Callable[..., T], *arguments: Any) -> T:
    """`driver` is the only one that GDAL may use."""
    size = payload.whole_size
    memory, seconds = _MEMORY + _MEMORY_A_BYTE * size, _SECONDS + _SECONDS_A_MIB * size // _MIB
    largest = memory
    if payload.is_screened:
        memory = min(_MEMORY_IF_SCREENED + _MEMORY_A_BYTE * size, _MOST_MEMORY_IF_SCREENED)
        largest = max(MAX_MESSAGE_BYTES, _REPLY_A_BYTE * size)
    began = time.monotonic()
    result: T
    try:
        with _POOL.lend() as process:
            assert process.stdin
            assert process.stdout
            pickle.dump((function.__name__, arguments, driver, memory, seconds), process.stdin)
            process.stdin.flush()
            if (length := int.from_bytes(process.stdout.read(8))) > largest:
                raise TooLargeError(f"{payload} would make a table of over {size_text(largest)}.")
            result, failure = pickle.loads(process.stdout.read(length))
            if failure and "MemoryError" in failure[0]:
                raise EOFError
    except (EOFError, pickle.UnpicklingError, BrokenPipeError):
        if time.monotonic() - began >= seconds:
            raise RunError(f"{payload} was not read within its limit of {seconds} s.") from None
        raise TooLargeError(
            f"{payload} is damaged, or needs more than its limit of {size_text(memory)} of memory.",
            hint="" if driver else "Delete any cells that lie far from the table.",
        ) from None
    if failure:
        raise LibraryError(*failure)
    return result


def _start() -> Process:
    inherited = {key: value for key, value in os.environ.items() if key.startswith(_INHERITED)}
    return subprocess.Popen(
        # With -P, this folder's json.py and xml.py do not hide Python's own.
        [sys.executable, "-P", native.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=inherited | _ENVIRONMENT,
        start_new_session=True,
    )


_POOL = ProcessPool(_start, _IDLE_S)
atexit.register(_POOL.end_idle)
