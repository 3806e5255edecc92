"""Keep signal handlers out of the framework and of plugins, as a call into C++ does.

Python runs a handler between any two bytecodes of the main thread. One that raised there would tear a collective that
the peers are halfway through, and one that used the group would wait for the very call that it interrupts. So every
handler gets a guard, which puts it off while the main thread is inside a `held` function.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from threading import get_ident
from types import FrameType
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])
Handler = Callable[[int, FrameType | None], object]

INSIST_SECONDS = 2.0
_SIGACTION_BYTES = 512  # More than a struct sigaction takes on any system.

_set_handler, _get_handler = _signal.signal, _signal.getsignal
_main = threading.main_thread().ident
_guarding = _holding = False
_depth = 0  # How many handlers the main thread is inside.
_arrived: dict[int, tuple[Handler, FrameType | None, float]] = {}
_insisting = False


def held(function: F) -> F:
    """Run the handlers of signals that arrive during the function after it. It takes no keywords."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        global _holding
        if _holding or get_ident() != _main:
            return function(*args)
        try:
            _holding = True
            if not _guarding:
                _guard_all_handlers()
            return function(*args)
        finally:
            _holding = False
            if _arrived:
                _deliver_or_postpone()

    return cast(F, call)


def flow() -> tuple[int, int]:
    """Name the running flow of control: a thread, or a handler that has interrupted one."""
    thread = get_ident()
    return thread, _depth if thread == _main else 0


def user_insists() -> bool:
    """Say whether Ctrl-C was pressed again, seconds after one that is still put off."""
    return _insisting


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


class _Guard:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _insisting
        now = time.monotonic()
        first = _arrived.setdefault(number, (self.handler, frame, now))[2]
        if _holding:
            _insisting |= number == signal.SIGINT and now - first > INSIST_SECONDS
        elif _is_ours(frame):
            _deliver_or_postpone()
        else:
            _deliver()


def _is_ours(frame: FrameType | None) -> bool:
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith("c10dplug."):
        frame = frame.f_back
    return frame is not None


def _deliver_or_postpone() -> None:
    if not in_backward_pass():
        return _deliver()
    # With a native backend no Python runs inside DDP's reducer, and an exception there would leave it half done.
    # The second step puts the handlers after the reducer's own last callback.
    at_end = torch.autograd.Variable._execution_engine.queue_callback
    at_end(lambda: at_end(lambda: _deliver() if get_ident() == _main else None))


def _deliver() -> None:
    global _depth, _insisting
    _insisting = False
    number = min(_arrived, default=0)
    if (arrival := _arrived.pop(number, None)) is None:
        return
    depth = _depth
    try:
        _depth = depth + 1
        arrival[0](number, arrival[1])
    finally:
        _depth = depth
        if _arrived:
            _deliver()


def _guard_all_handlers() -> None:
    """Guard the handlers that are installed, and those that will be. The `signal` module shows no guard."""
    global _guarding
    _guarding = True

    def unguarded(handler: Any) -> Any:
        return handler.handler if isinstance(handler, _Guard) else handler

    def set_handler(number: int, handler: Any, /) -> Any:
        return unguarded(_set_handler(number, _Guard(handler) if callable(handler) else handler))

    _signal.signal, _signal.getsignal = set_handler, lambda number, /: unguarded(_get_handler(number))
    for number in signal.valid_signals():
        if callable(handler := _get_handler(number)):
            with _native_handler_kept(number):
                set_handler(number, handler)


@contextlib.contextmanager
def _native_handler_kept(number: int) -> Iterator[None]:
    """Installing a handler would displace one that a C library has put in front of Python's, and reset its flags."""
    sigaction, saved = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, saved)
    yield
    sigaction(number, saved, None)


def _reset_in_child() -> None:
    global _main, _holding
    _main, _holding = get_ident(), False
    _arrived.clear()


os.register_at_fork(after_in_child=_reset_in_child)
