"""Keep oneCCL from taking the process down when a peer dies.

It has two ways of doing so. Its worker thread calls ``std::terminate`` when a transfer fails. And at exit its
destructors free what a call that is stuck still uses. Running without the worker is no way out, since calls from
several threads then corrupt its queue.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_void_p
from typing import Any

import torch.distributed as dist

_Handler = ctypes.CFUNCTYPE(None)
_SET_TERMINATE = "_ZSt13set_terminatePFvvE"
_EXCEPTION_PREFIX = b"N3ccl"  # Of the mangled name of every type in the namespace ccl.

_worker_died = threading.Event()
_calls: set[int] = set()  # The threads that are inside oneCCL.
_installing = threading.Lock()


def fatal_error() -> str | None:
    if not _worker_died.is_set():
        return None
    return "oneCCL stopped after a failed transfer, most likely to a peer that died, and cannot restart in this process"


@contextlib.contextmanager
def guard() -> Iterator[None]:
    """Surround every call of oneCCL."""
    with _installing:
        _install()
    if reason := fatal_error():
        raise dist.DistBackendError(reason)
    _calls.add(threading.get_ident())
    try:
        yield
    finally:
        _calls.discard(threading.get_ident())


@functools.cache
def _install() -> Any:
    """Returns the handler, which the cache then keeps alive."""
    cxx, libc = ctypes.CDLL("libstdc++.so.6"), ctypes.CDLL(None)
    set_terminate, current_type = cxx[_SET_TERMINATE], cxx["__cxa_current_exception_type"]
    set_terminate.restype, current_type.restype = _Handler, POINTER(c_char_p)

    def on_terminate() -> None:
        type_info = current_type()  # A table of virtual functions, and then the name.
        if type_info and type_info[1].startswith(_EXCEPTION_PREFIX):
            _worker_died.set()
            while True:  # A terminate handler must not return.
                libc.pause()
        previous()

    def on_exit() -> None:
        if not _calls and not _worker_died.is_set():
            set_terminate(previous)
            return
        set_terminate(libc.pause)  # Python is about to stop running handlers.
        # Exit handlers run last first: flush C's streams, then leave with the program's status before any destructor.
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, c_void_p(), c_void_p())

    handler = _Handler(on_terminate)
    previous = set_terminate(handler)
    atexit.register(on_exit)
    return handler
