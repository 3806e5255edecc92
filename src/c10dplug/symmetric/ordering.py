"""A memory fence for Python, whose loads and stores another process may otherwise see out of order."""

from __future__ import annotations

import ctypes
import functools
import platform
from collections.abc import Callable

from c10dplug.errors import PluginError

# These move a load before an earlier store, and nothing else, which signals can bear.
_KEEP_ORDER = "x86_64", "amd64", "s390x"
_SEQUENTIALLY_CONSISTENT = 5


@functools.cache
def fence_for(machine: str = platform.machine()) -> Callable[[], object]:
    if machine.lower() in _KEEP_ORDER:
        return tuple  # The cheapest call there is.
    try:
        fence = ctypes.PyDLL("libatomic.so.1").atomic_thread_fence
    except (OSError, AttributeError) as error:
        raise PluginError(f"symmetric memory needs GCC's libatomic on {machine}, for its fences: {error}") from None
    fence.restype = None
    return functools.partial(fence, _SEQUENTIALLY_CONSISTENT)
