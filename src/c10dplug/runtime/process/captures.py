"""Keeps helpers away from a device while the program captures a graph on it.

By default a capture fails when any other thread queries an event. And torch's allocator fails if another thread frees
a tensor of an earlier capture just as one begins or ends, which a helper does when Python's collector runs on it.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any

Surrounding = Callable[[], contextlib.AbstractContextManager[None]]

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_QUERY_SECONDS = 1.0

_lock = threading.Condition()
_capturing: weakref.WeakSet[object] = weakref.WeakSet()
_surroundings = weakref.WeakKeyDictionary[Any, dict[Hashable, Surrounding]]()
_helpers = _edges = 0
_collects = True


@contextlib.contextmanager
def edge(graph: object, *, begins: bool) -> Iterator[None]:
    """Surround the call that begins or ends the capture of `graph`."""
    global _edges, _collects
    with _lock:
        _collects, _edges = _collects if _edges else gc.isenabled(), _edges + 1
        gc.disable()
    try:
        with _lock:
            _lock.wait_for(lambda: not _helpers, _QUERY_SECONDS)
        yield
        if begins:
            _surroundings[graph] = {}
            _capturing.add(graph)
    finally:
        if not begins:
            _capturing.discard(graph)
        with _lock:
            _edges -= 1
            if _collects and not _edges:
                gc.enable()


@contextlib.contextmanager
def kept_still(device_type: str) -> Iterator[bool]:
    """Hold off the edges of captures, and yield whether this helper may query events."""
    global _helpers
    is_exempt = device_type == "cuda" and _relax_this_thread()
    with _lock:
        may_query = not _edges and (is_exempt or not _capturing)
        _helpers += may_query
    try:
        yield may_query
    finally:
        with _lock:
            _helpers -= may_query
            _lock.notify_all()


def surround_replays(owner: Hashable, surrounding: Surrounding) -> None:
    """Have each replay of the graph that is being captured run inside `surrounding()`, once for each `owner`."""
    for graph in list(_capturing):
        _surroundings[graph][owner] = surrounding


@contextlib.contextmanager
def replaying(graph: object) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for surrounding in _surroundings.get(graph, {}).values():
            stack.enter_context(surrounding())
        yield


def reset_graphs(owner: Hashable) -> None:
    for graph, owners in list(_surroundings.items()):
        if owner in owners:
            with contextlib.suppress(RuntimeError):
                graph.reset()


def _relax_this_thread() -> bool:
    """NVIDIA's driver can exempt a thread, which also covers the captures that C++ begins."""
    exchange = getattr(_cuda_driver(), "cuThreadExchangeStreamCaptureMode", None)
    return exchange is not None and not exchange(ctypes.byref(ctypes.c_int(_RELAXED)))


@cache
def _cuda_driver() -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        return ctypes.CDLL("libcuda.so.1")
    return None


def _forget_helpers() -> None:
    global _lock, _helpers
    _lock, _helpers = threading.Condition(), 0


os.register_at_fork(after_in_child=_forget_helpers)
