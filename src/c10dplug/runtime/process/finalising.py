"""Helper threads that are still inside a library when Python finalises.

Before 3.14, Python ends a thread that then asks for the GIL by unwinding its stack. In a call through pybind11 that
reaches ``std::terminate``, and the process dies of SIGABRT in place of its own status.
"""

from __future__ import annotations

import ctypes
import signal
import sys

#: Exit handlers that were registered before torch was imported have yet to run, and may wait for child processes.
LONGEST_SECONDS = 300


def park_late_threads() -> None:
    """Have such a thread sleep until the process has gone, as Python 3.14 does. For an exit handler only."""
    if sys.platform == "linux" and sys.version_info < (3, 14):
        set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
        set_terminate(ctypes.CDLL(None).pause)
        # The main thread can reach std::terminate too, in a library's destructor.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(LONGEST_SECONDS)
