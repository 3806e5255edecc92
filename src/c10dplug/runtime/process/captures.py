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
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

from c10dplug.runtime.process.signals import held

T = TypeVar("T")
Guard = Callable[[], contextlib.AbstractContextManager[None]]

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_QUERY_SECONDS = 1.0

_lock = threading.Condition()
_capturing = weakref.WeakKeyDictionary[object, int]()  # With the thread that began each.
_guards = weakref.WeakKeyDictionary[Any, dict[Hashable, Guard]]()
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
            _guards.pop(graph, None)
            _capturing[graph] = threading.get_ident()
    finally:
        if not begins:
            _capturing.pop(graph, None)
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


def guard_replays(owner: Hashable, guard: Guard) -> None:
    """Have `guard()` surround each replay of the graph that this thread captures.

    A thread that has begun no capture, as autograd's, may be adding to any. If `owner` or `guard` leads back to the
    graph, that is never freed.
    """
    graphs = dict(_capturing)
    for graph in [each for each, thread in graphs.items() if thread == threading.get_ident()] or graphs:
        _guards.setdefault(graph, {})[owner] = guard


def reset_graphs(owner: Hashable) -> None:
    for graph, guards in list(_guards.items()):
        if owner in guards:
            with contextlib.suppress(RuntimeError):
                graph.reset()


def replay(graph: object, launch: Callable[[], T]) -> T:
    guards = _guards.get(graph)
    return _guarded(guards.values(), launch) if guards else launch()


@held
def _guarded(guards: Iterable[Guard], launch: Callable[[], T]) -> T:
    with contextlib.ExitStack() as stack:
        for guard in guards:
            stack.enter_context(guard())
        return launch()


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
