"""Starting and ending MPI, which a process can do only once."""

import atexit
import functools
import os
import sys
from importlib import import_module
from typing import Any

MAX_TAG = 2**19 - 1
unsettled: set[object] = set()  # The communicators that are being made, are open or have failed, and a crash.
_endings: list[object] = []


def library() -> Any:
    os.environ.setdefault("UCX_DEBUG_SIGNO", "0")  # Or UCX, as it loads, takes SIGHUP from the program.
    import_module("mpi4py").rc(initialize=False, finalize=False)
    return import_module("mpi4py.MPI")


class _Ending:
    """Freed after the exit handlers, which close the groups. After a failure, MPI_Finalize might never return."""

    def __init__(self, mpi: Any) -> None:
        self.finalize, self.is_finalized, self.pid = mpi.Finalize, mpi.Is_finalized, os.getpid()

    def __del__(self, unsettled: set[object] = unsettled, getpid: Any = os.getpid) -> None:
        if not unsettled and not self.is_finalized() and getpid() == self.pid:
            self.finalize()


def _end_the_job_after_a_crash() -> None:
    if hasattr(sys, "last_value"):  # Otherwise the peers would wait for this rank until their timeout.
        unsettled.add(sys.last_value)
        import_module("mpi4py.run").set_abort_status(1)


@functools.cache
def started() -> Any:
    atexit.register(_end_the_job_after_a_crash)
    if not (mpi := library()).Is_initialized():
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
        _endings.append(_Ending(mpi))
    if mpi.Query_thread() != mpi.THREAD_MULTIPLE or mpi.COMM_WORLD.Get_attr(mpi.TAG_UB) < MAX_TAG:
        raise RuntimeError(f"plug-mpi needs MPI_THREAD_MULTIPLE, and tags up to {MAX_TAG}")
    return mpi
