"""Loads the native core."""

from __future__ import annotations

import ctypes
import functools
import shlex
import sys
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from c10dplug_shm import build

BUILD_COMMAND = f"{shlex.quote(sys.executable)} -m {__package__}"

_MESSAGE = c_int64, c_void_p, c_void_p, c_size_t, c_int, c_int, c_char_p, c_int
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "table_bytes": (c_size_t, c_int),
    "open": (c_int, c_void_p, c_int, c_int, c_void_p, c_size_t, c_char_p, c_int),
    "abort": (None, c_void_p),
    "close": (None, c_void_p),
    "collective": (c_int64, c_void_p, c_char_p, c_int),
    "send": _MESSAGE,
    "recv": _MESSAGE,
    "flush": (None, c_void_p),
    "wait_collective": (c_int, c_void_p, c_int64, c_int),
    "wait_message": (c_int, c_void_p, c_int64, c_int),
    "explain": (None, c_void_p, c_void_p, c_void_p),
}


class UnusableCore(RuntimeError):
    pass


class Library(NamedTuple):
    """The same functions twice. Beside a busy thread, getting the GIL back would take milliseconds."""

    waiting: Any  # Lets go of the GIL.
    quick: Any  # Keeps it, for calls that never wait.


@functools.cache
def load() -> Library:
    advice = f"Build it, with a C compiler: {BUILD_COMMAND}"
    if not build.LIBRARY.exists():
        raise UnusableCore(f"its native core is not built. {advice}")
    try:
        library = Library(ctypes.CDLL(str(build.LIBRARY)), ctypes.PyDLL(str(build.LIBRARY)))
        library.quick.plugshm_version.restype = c_char_p
    except (OSError, AttributeError) as error:
        raise UnusableCore(f"its native core cannot be loaded ({error}). {advice}") from error
    if version(library) != build.version():
        raise UnusableCore(f"its native core was built from other sources than those beside it. {advice}")
    for functions in library:
        for name, (result, *parameters) in _SIGNATURES.items():
            function = getattr(functions, f"plugshm_{name}")
            function.restype, function.argtypes = result, parameters
    return library


def version(library: Library) -> str:
    return library.quick.plugshm_version().decode()
