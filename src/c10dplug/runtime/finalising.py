"""Helper threads that are still inside a library when Python finalises.

Before 3.14, Python ends a thread that then asks for the GIL by unwinding its stack. In a call through pybind11 that
reaches ``std::terminate``, and the process dies of SIGABRT in place of its own status.
"""

from __future__ import annotations

import ctypes
import functools
import signal
import sys

LONGEST_SECONDS = 60


class _Deadline:
    """It starts when Python clears its modules, so exit handlers can take as long as they like."""

    def __init__(self) -> None:
        self._start = functools.partial(signal.alarm, LONGEST_SECONDS)

    def __del__(self) -> None:
        self._start()


_deadlines: list[_Deadline] = []


def park_late_threads() -> None:
    """Have such a thread sleep until the process has gone, as Python 3.14 does. For an exit handler only."""
    if sys.platform == "linux" and sys.version_info < (3, 14):
        set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
        set_terminate(ctypes.CDLL(None).pause)
        _deadlines.append(_Deadline())  # The main thread can reach std::terminate too, in a library's destructor.
