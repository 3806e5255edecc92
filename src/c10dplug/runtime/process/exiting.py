"""The end of the process: the groups and threads that are left, and the exit status."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from operator import methodcaller

from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import pool, run_bounded
from c10dplug.runtime.process.watchdog import watchdog

GRACE_SECONDS = 5.0
#: Exit handlers that were registered before torch was imported have yet to run, and may wait for child processes.
LONGEST_SECONDS = 300
_FLUSH_SECONDS = 2.0

_log = logging.getLogger("c10dplug")
#: Each returns the error of a failure that no call has raised. If one is left at exit, the status is 1.
unraised: set[Callable[[], BaseException | None]] = set()
os.register_at_fork(after_in_child=unraised.clear)


def has_crashed() -> bool:
    return getattr(sys, "last_value", None) is not None


@held
def close_all() -> None:
    """End the groups that the program left open. Unwaited work gets a moment, since peers may be waiting for it."""
    deadline = time.monotonic() + (0.0 if has_crashed() else GRACE_SECONDS)
    stuck = [call for group in reversed(watchdog.groups) for call in group.close_at_exit(deadline)]
    if stuck:  # Their libraries may use the buffers until the process has gone, as in MPI_Finalize.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(stuck))
    if not pool.join(1.0 if stuck else GRACE_SECONDS):  # On a busy machine, closing a communicator takes seconds.
        _park_late_threads()
    if (errors := [error for get_error in unraised.copy() if (error := get_error())]) and not has_crashed():
        say_last(f"{errors[0]}. No call raised this, so results may be wrong, and the exit status is 1")
        _replace_status()


def _park_late_threads() -> None:
    """Have a thread that returns from a library while Python finalises sleep, as Python 3.14 does.

    Earlier releases unwind its stack. Through pybind11 that reaches ``std::terminate``, which replaces the status.
    """
    if sys.platform == "linux" and sys.version_info < (3, 14):
        set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
        set_terminate(ctypes.CDLL(None).pause)
        # The main thread can reach std::terminate too, in a library's destructor.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(LONGEST_SECONDS)


def _replace_status() -> None:
    """Python's exit handlers cannot set it. One of C's can, when the others have run and the files are flushed."""
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        os._exit(1)  # A forked worker is about to leave in this way too.
    libc = ctypes.CDLL(None)
    for function, argument in (libc["_exit"], 1), (libc.fflush, None):  # The last one runs first.
        libc["__cxa_atexit"](function, ctypes.c_void_p(argument), None)


def freeze_and_exit(seconds: float) -> None:
    """Keep the GIL, with no bytecode between the two calls, so that only threads in C++ go on, such as a store's."""
    steps = partial(ctypes.PyDLL(None).usleep, round(seconds * 1e6)), partial(os._exit, 1)
    list(map(methodcaller("__call__"), steps))


def say_last(message: str) -> None:
    """Log it, and flush what `os._exit` would lose. A handler or a pipe that is stuck is left behind."""

    def flush_logs() -> None:
        _log.critical("%s", message)
        logging.shutdown()

    def flush_output() -> None:
        for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
            with contextlib.suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        ctypes.CDLL(None).fflush(None)

    run_bounded(flush_logs, _FLUSH_SECONDS)
    run_bounded(flush_output, _FLUSH_SECONDS)
