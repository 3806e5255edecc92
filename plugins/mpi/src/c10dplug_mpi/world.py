"""Starting and ending MPI, which a process can do only once."""

import atexit
import contextlib
import functools
import os
import sys
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from c10dplug import GroupContext

MAX_TAG = 2**19 - 1
_GRACE_SECONDS = 5
_GIVING_UP = b"plug-mpi: a group has failed, and not every rank has exited within %g s. The launcher ends the rest\n"
unsettled: set[object] = set()  # The communicators that are being made or are open, and a failure.
#: Why a rank may be hung: the constructors that have yet to return, with their patience, and a failure.
doubts: dict[object, float] = {}
_finalizers: list["_Finalizer"] = []
_freeing: deque[tuple[Any, Iterator[Any]]] = deque()  # The request that each is waiting for, and its further steps.


def library() -> Any:
    os.environ.setdefault("UCX_DEBUG_SIGNO", "0")  # Or UCX, as it loads, takes SIGHUP from the program.
    import_module("mpi4py").rc(initialize=False, finalize=False)
    return import_module("mpi4py.MPI")


class _Exit:
    """The ranks' last meeting. It may come after the exit handlers, and so can rely on no global name.

    A launcher kills the other ranks when one exits without MPI_Finalize, which waits for them and cannot be given up.
    So they meet in a barrier first. A hung rank cannot be told from a busy one, so after a failure that has a deadline.
    """

    def __init__(self) -> None:
        self.barrier: Callable[[], Any] | None = None  # Only once it is known that every rank has this plugin.
        self.seconds = 0.0  # The longest patience of any group.
        self._globals = unsettled, doubts, _freeing, time.monotonic, os.write, _GIVING_UP

    def meet(self, *_: object) -> bool:
        unsettled, doubts, freeing, now, write, giving_up = self._globals
        while freeing and not unsettled:  # MPI_Finalize wants no request pending.
            freeing.popleft()[0].Wait()
        barrier, self.barrier = self.barrier, None
        if barrier is None:
            return True
        if not doubts:
            barrier().Wait()
            return True
        request, start, seconds = barrier(), now(), max(self.seconds, *doubts.values())
        while not request.Test():
            if now() > start + seconds:
                write(2, giving_up % seconds)
                return False
        return True


class _Finalizer:
    """Freed after the exit handlers, which close the groups."""

    def __init__(self, mpi: Any, finalizes: bool) -> None:
        self.finalize, self.is_finalized = mpi.Finalize if finalizes else None, mpi.Is_finalized
        self.meet, self.getpid, self.pid, self.has_crashed = _exit.meet, os.getpid, os.getpid(), False

    def __del__(self) -> None:
        if self.has_crashed or self.is_finalized() or self.getpid() != self.pid:
            return
        if self.meet() and self.finalize:
            self.finalize()


_exit = _Exit()


def patience(context: GroupContext) -> float:
    return _GRACE_SECONDS + (context.current_timeout or context.timeout.total_seconds)()


def note_end(context: GroupContext, has_failed: bool) -> None:
    _exit.seconds = max(_exit.seconds, patience(context))
    if has_failed:
        unsettled.add("a failure")
        doubts["a failure"] = 0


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
        _finalizers[0].has_crashed = True
        import_module("mpi4py.run").set_abort_status(1)


@functools.cache
def _start_once() -> Any:
    if is_ours := not (mpi := library()).Is_initialized():
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
    _finalizers.append(_Finalizer(mpi, is_ours))
    atexit.register(_end_the_job_after_a_crash)
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=_exit.meet), None)  # For the program's Finalize.
    return mpi


def started() -> Any:
    mpi = _start_once()
    if mpi.Query_thread() != mpi.THREAD_MULTIPLE or mpi.COMM_WORLD.Get_attr(mpi.TAG_UB) < MAX_TAG:
        raise RuntimeError(f"plug-mpi needs MPI_THREAD_MULTIPLE, and tags up to {MAX_TAG}")
    return mpi


def communicator_for(context: GroupContext) -> Any:
    if context.size == (everyone := started().COMM_WORLD).size:
        _exit.barrier = everyone.Ibarrier
    context.store.set(str(context.rank), str(everyone.rank))
    ranks = [int(context.store.get(str(rank))) for rank in range(context.size)]
    go_on_freeing()  # In case MPI has no communicator left.
    with contextlib.ExitStack() as groups:
        groups.callback((whole := everyone.Get_group()).Free)
        groups.callback((members := whole.Incl(ranks)).Free)
        return everyone.Create_group(members, zlib.crc32(context.name.encode()) % 2**15)
