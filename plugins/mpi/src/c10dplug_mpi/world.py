"""Starting and ending MPI, which a process can do only once."""

import atexit
import contextlib
import ctypes
import functools
import math
import os
import signal
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from c10dplug import GroupContext

MAX_TAG = 2**19 - 1
_GRACE_SECONDS = 5
_WAITING = b"plug-mpi: a group has failed. SIGALRM ends this job unless the other ranks exit within %d s\n"
unsettled: set[object] = set()  # The communicators that are being made or are open, and a failure.
#: Reasons to think that a rank may be hung: the constructors that have yet to return, and the latest failure.
doubts: dict[object, object] = {}
_endings: list["_Ending"] = []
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
    """Freed after the exit handlers, which close the groups. By then it can rely on no global name.

    A launcher kills the other ranks when one exits without MPI_Finalize, which waits for them. But a hung rank
    cannot be told from a busy one, so while there are doubts that wait gets the longest timeout of any group.
    """

    def __init__(self, mpi: Any, finalizes: bool) -> None:
        self.finalize, self.is_finalized, self.pid = mpi.Finalize if finalizes else None, mpi.Is_finalized, os.getpid()
        self.seconds, self.has_crashed = _GRACE_SECONDS, False
        self._globals = doubts, _complete_requests, os.getpid, ctypes.CDLL(None), int(signal.SIGALRM), _WAITING

    def __del__(self) -> None:
        doubts, complete_requests, getpid, libc, sigalrm, waiting = self._globals
        if self.has_crashed or self.is_finalized() or getpid() != self.pid:
            return
        if has_deadline := self.finalize and doubts:
            libc.signal(sigalrm, None)
            libc.alarm(self.seconds)
            libc.dprintf(2, waiting, self.seconds)
        complete_requests()
        if self.finalize:
            self.finalize()
        if has_deadline:
            libc.alarm(0)


def note_failure() -> None:
    unsettled.add("a failure")
    doubts["failure"] = object()


def note_meeting(failure: object) -> None:
    """Every rank has come to a collective that began after `failure`."""
    if doubts.get("failure") is failure:
        doubts.pop("failure", None)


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
        _endings[0].has_crashed = True
        import_module("mpi4py.run").set_abort_status(1)


@functools.cache
def _start_once() -> Any:
    if is_ours := not (mpi := library()).Is_initialized():
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
    _endings.append(_Ending(mpi, is_ours))
    atexit.register(_end_the_job_after_a_crash)
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=_complete_requests), None)  # For the program's Finalize.
    return mpi


def started() -> Any:
    mpi = _start_once()
    if mpi.Query_thread() != mpi.THREAD_MULTIPLE or mpi.COMM_WORLD.Get_attr(mpi.TAG_UB) < MAX_TAG:
        raise RuntimeError(f"plug-mpi needs MPI_THREAD_MULTIPLE, and tags up to {MAX_TAG}")
    return mpi


def communicator_for(context: GroupContext) -> Any:
    everyone, (ending,) = started().COMM_WORLD, _endings
    ending.seconds = max(ending.seconds, math.ceil(min(context.timeout.total_seconds(), 2**30)) + _GRACE_SECONDS)
    context.store.set(str(context.rank), str(everyone.rank))
    ranks = [int(context.store.get(str(rank))) for rank in range(context.size)]
    go_on_freeing()  # In case MPI has no communicator left.
    with contextlib.ExitStack() as groups:
        groups.callback((whole := everyone.Get_group()).Free)
        groups.callback((members := whole.Incl(ranks)).Free)
        return everyone.Create_group(members, zlib.crc32(context.name.encode()) % 2**15)
