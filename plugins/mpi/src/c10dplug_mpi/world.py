"""Starting and ending MPI, which a process can do only once."""

import atexit
import contextlib
import functools
import json
import math
import os
import sys
import threading
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from c10dplug import GroupContext

MAX_TAG = 2**19 - 1
_GRACE_SECONDS = 5
_HAS_RUNNER = "mpi4py.run" in (*sys.modules, *sys.orig_argv)  # `python -m mpi4py`, which starts and ends MPI.
_GIVING_UP = b"plug-mpi: a group has failed, and not every rank has exited within %g s; leaving without them\n"
#: Why a rank may be hung: the constructors that have yet to return, with their patience, and a failure.
doubts: dict[object, float] = {}
ledgers = weakref.WeakSet[Any]()
#: Held in the hooks' calls of MPI, which c10dplug's threads may make while the program calls MPI_Finalize.
lock = threading.RLock()
is_finalizing = False
_finalizers: list["_Finalizer"] = []
#: Of each communicator that has ended: the request that it is waiting for, its further steps, and its first request.
_freeing: deque[tuple[Any, Iterator[Any], Any]] = deque()


def library() -> Any:
    os.environ.setdefault("UCX_DEBUG_SIGNO", "0")  # Or UCX, as it loads, takes SIGHUP from the program.
    if not _HAS_RUNNER:
        import_module("mpi4py").rc(initialize=False, finalize=False)
    return import_module("mpi4py.MPI")


def check_running() -> None:
    if is_finalizing:
        raise RuntimeError("the program has called MPI.Finalize()")


class _Exit:
    """The ranks' last meeting. It may come after the exit handlers, and so can rely on no global name.

    A launcher kills the other ranks when one exits without MPI_Finalize, which waits for them and cannot be given up.
    So they meet in a barrier first. A hung rank cannot be told from a busy one, so after a failure that has a deadline.
    """

    def __init__(self) -> None:
        self.barrier: Callable[[], Any] | None = None  # Set by a group of all ranks, which so have this plugin.
        self.is_ours = False  # Whether the plugin has started MPI, on all the ranks that this one has heard from.
        self.seconds = 0.0  # The longest patience of any group.
        self._globals = doubts, _freeing, time.monotonic, os.write, _GIVING_UP

    def meet(self, may_give_up: bool, longest: float = math.inf) -> bool:
        doubts, freeing, now, write, giving_up = self._globals
        start, seconds = now(), max(self.seconds, *doubts.values()) if doubts and may_give_up else None
        # The members' word that they have ended a group moves on only while each of them waits for it.
        requests = [ended for _, _, ended in freeing.copy()] + ([self.barrier()] if self.barrier else [])
        self.barrier = None
        for request in requests:
            while not request.Test():
                if now() - start > longest:
                    return False
                if seconds is not None and now() - start > seconds:
                    write(2, giving_up % seconds)
                    return False
        return True


class _Finalizer:
    """Freed after the exit handlers, which close the groups."""

    def __init__(self, mpi: Any, finalizes: bool) -> None:
        self.finalize, self.is_finalized = mpi.Finalize if finalizes else None, mpi.Is_finalized
        self.meet, self.getpid, self.pid, self.has_crashed = _exit.meet, os.getpid, os.getpid(), False
        self.longest = _GRACE_SECONDS if _HAS_RUNNER else math.inf  # It may be about to abort, and does not say.

    def __del__(self) -> None:
        if self.has_crashed or self.is_finalized() or self.getpid() != self.pid:
            return
        if self.meet(bool(self.finalize), self.longest) and self.finalize:
            self.finalize()


_exit = _Exit()


def patience(context: GroupContext) -> float:
    return _GRACE_SECONDS + (context.current_timeout or context.timeout.total_seconds)()


def note_end(context: GroupContext, has_failed: bool) -> None:
    _exit.seconds = max(_exit.seconds, patience(context))
    if has_failed:
        doubts["a failure"] = 0


def begin(steps: Iterator[Any]) -> None:
    _freeing.append((first := next(steps), steps, first))


def go_on_freeing() -> None:
    for _ in range(len(_freeing)):
        with contextlib.suppress(IndexError, StopIteration):  # Another thread has taken it, or it is over.
            request, steps, first = _freeing.popleft()
            if request is None or request.Test():
                while (request := next(steps)) is not None and request.Test():
                    pass
            _freeing.append((request, steps, first))


def _stop_using_mpi() -> None:
    """Open groups work until the ranks have met, since a peer may be waiting for a pending call."""
    global is_finalizing
    if not is_finalizing:
        for ledger in list(ledgers):
            ledger.announce_end(has_failed=False)
        _exit.meet(may_give_up=False)
        with lock:
            is_finalizing = True


def _watch_for_finalize(mpi: Any) -> None:
    """MPICH aborts if another thread is inside it when MPI_Finalize begins, and MPI's own callback comes after that."""
    stock = mpi.Finalize

    @functools.wraps(stock)
    def finalize() -> None:
        _stop_using_mpi()
        stock()

    def in_finalize(*_: object) -> None:  # For a caller that has its own way to the function.
        with lock:
            _stop_using_mpi()

    mpi.Finalize = finalize
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=in_finalize), None)


def _end_the_job_after_a_crash() -> None:
    if hasattr(sys, "last_value"):  # Otherwise the peers would wait for this rank until their timeout.
        _finalizers[0].has_crashed = True
        import_module("mpi4py.run").set_abort_status(1)


@functools.cache
def _start_once() -> Any:
    if not (mpi := library()).Is_initialized():
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
        _exit.is_ours = True
    _finalizers.append(_Finalizer(mpi, _exit.is_ours))
    atexit.register(_end_the_job_after_a_crash)
    _watch_for_finalize(mpi)
    return mpi


def started() -> Any:
    check_running()
    mpi = _start_once()
    if mpi.Query_thread() != mpi.THREAD_MULTIPLE or mpi.COMM_WORLD.Get_attr(mpi.TAG_UB) < MAX_TAG:
        raise RuntimeError(f"plug-mpi needs MPI_THREAD_MULTIPLE, and tags up to {MAX_TAG}")
    return mpi


def communicator_for(context: GroupContext) -> Any:
    if context.size == (everyone := started().COMM_WORLD).size and _exit.is_ours:
        _exit.barrier = everyone.Ibarrier
    context.store.set(str(context.rank), json.dumps([everyone.rank, _exit.is_ours]))
    ranks, are_ours = zip(*(json.loads(context.store.get(str(rank))) for rank in range(context.size)), strict=True)
    if not all(are_ours):  # A program that starts MPI also decides how it ends.
        _exit.is_ours, _exit.barrier = False, None
    go_on_freeing()  # In case MPI has no communicator left.
    with contextlib.ExitStack() as groups:
        groups.callback((whole := everyone.Get_group()).Free)
        groups.callback((members := whole.Incl(ranks)).Free)
        return everyone.Create_group(members, zlib.crc32(context.name.encode()) % 2**15)
