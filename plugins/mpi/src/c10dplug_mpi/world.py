"""Starting and ending MPI, which a process can do only once."""

import atexit
import contextlib
import functools
import os
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from c10dplug import GroupContext

MAX_TAG = 2**19 - 1
unsettled: set[object] = set()  # The communicators that are being made or are open, a failure, and a crash.
_endings: list[object] = []
_freeing: deque[tuple[Any, Iterator[Any]]] = deque()  # The request that each is waiting for, and its further steps.


def library() -> Any:
    os.environ.setdefault("UCX_DEBUG_SIGNO", "0")  # Or UCX, as it loads, takes SIGHUP from the program.
    import_module("mpi4py").rc(initialize=False, finalize=False)
    return import_module("mpi4py.MPI")


def _complete_requests(*_: object, unsettled: Any = unsettled, freeing: Any = _freeing) -> None:
    """MPI_Finalize wants none pending."""
    while freeing and not unsettled:
        freeing.popleft()[0].Wait()


class _Ending:
    """Freed after the exit handlers, which close the groups. After a failure, MPI_Finalize might never return."""

    def __init__(self, mpi: Any, finalizes: bool) -> None:
        self.finalize, self.is_finalized, self.pid = mpi.Finalize if finalizes else None, mpi.Is_finalized, os.getpid()

    def __del__(self, unsettled: Any = unsettled, complete: Any = _complete_requests, getpid: Any = os.getpid) -> None:
        if not unsettled and not self.is_finalized() and getpid() == self.pid:
            complete()
            if self.finalize:
                self.finalize()


def begin(steps: Iterator[Any]) -> None:
    _freeing.append((next(steps), steps))


def go_on_freeing() -> None:
    for _ in range(len(_freeing)):
        with contextlib.suppress(IndexError, StopIteration):  # Another thread has taken it, or it is over.
            request, steps = _freeing.popleft()
            if request is None or request.Test():
                while (request := next(steps)) is not None and request.Test():
                    pass
            _freeing.append((request, steps))


def _end_the_job_after_a_crash() -> None:
    if hasattr(sys, "last_value"):  # Otherwise the peers would wait for this rank until their timeout.
        unsettled.add(sys.last_value)
        import_module("mpi4py.run").set_abort_status(1)


@functools.cache
def _start_once() -> Any:
    atexit.register(_end_the_job_after_a_crash)
    if is_ours := not (mpi := library()).Is_initialized():
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
    _endings.append(_Ending(mpi, is_ours))
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=_complete_requests), None)  # For the program's Finalize.
    return mpi


def started() -> Any:
    mpi = _start_once()
    if mpi.Query_thread() != mpi.THREAD_MULTIPLE or mpi.COMM_WORLD.Get_attr(mpi.TAG_UB) < MAX_TAG:
        raise RuntimeError(f"plug-mpi needs MPI_THREAD_MULTIPLE, and tags up to {MAX_TAG}")
    return mpi


def communicator_for(context: GroupContext) -> Any:
    everyone = started().COMM_WORLD
    context.store.set(str(context.rank), str(everyone.rank))
    ranks = [int(context.store.get(str(rank))) for rank in range(context.size)]
    go_on_freeing()  # In case MPI has no communicator left.
    with contextlib.ExitStack() as groups:
        groups.callback((whole := everyone.Get_group()).Free)
        groups.callback((members := whole.Incl(ranks)).Free)
        return everyone.Create_group(members, zlib.crc32(context.name.encode()) % 2**15)
