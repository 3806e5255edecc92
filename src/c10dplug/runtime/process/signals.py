"""Keep signal handlers out of the framework and of plugins, as a call into C++ does.

Python runs a handler between any two bytecodes of the main thread. One that raised there would tear a collective that
the peers are halfway through, and one that used the group would wait for the very call that it interrupts. So every
handler gets a guard, which puts it off while the main thread is inside a `held` function.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import contextvars
import ctypes
import functools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from threading import get_ident
from types import FrameType
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])
Handler = Callable[[int, FrameType | None], object]

INSIST_SECONDS = 2.0
_RETRY_SECONDS = 0.001
_SIGACTION_BYTES = 512  # More than a struct sigaction takes on any system.
_OURS = "c10dplug.bridge.", "c10dplug.runtime."
_NUMBERS = tuple(map(int, signal.valid_signals()))

_sigaction = ctypes.CDLL(None).sigaction
_set_handler, _get_handler = _signal.signal, _signal.getsignal
_main = threading.main_thread().ident
_guarding = _holding = False
_keeps_guards = True  # Otherwise they last only as long as a held function runs.
_depth = 0  # How many handlers the main thread is inside.
_arrived: dict[int, tuple[Handler, FrameType | None, float]] = {}
_postponed: dict[int, tuple[Handler, FrameType | None, float]] = {}
_insisting = False
#: Modules that stand in for functions of torch's, and so are on the stack of other backends' calls too.
passed_through: set[str] = set()
_wanted_handlers = contextvars.ContextVar[dict[int, Any] | None]("wanted_handlers", default=None)


def held(function: F) -> F:
    """Run the handlers of signals that arrive during the function after it. It takes no keywords."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        global _holding
        if _holding or get_ident() != _main:
            return function(*args)
        try:
            entered = _holding = True  # noqa: F841  # The guard looks for this name.
            if not _guarding:
                _guard_all_handlers()
            return function(*args)
        finally:
            _holding = False
            try:
                if not _keeps_guards:
                    _remove_guards()
            finally:
                if _arrived:
                    _deliver_or_postpone(sys._getframe())

    return cast(F, call)


def keep_guards(keep: bool) -> None:
    """Say, from any thread, whether the guards stay between held functions. Only the main thread can remove them."""
    global _keeps_guards
    _keeps_guards = keep
    if not keep:
        _remove_guards_soon()


def flow() -> tuple[int, int]:
    """Name the running flow of control: a thread, or a handler that has interrupted one."""
    thread = get_ident()
    return thread, _depth if thread == _main else 0


@contextlib.contextmanager
def lending_main_thread() -> Iterator[None]:
    """Let a helper that runs in a copy of this context install handlers, which Python allows only the main thread."""
    wanted: dict[int, Any] = {}
    token = _wanted_handlers.set(wanted if get_ident() == _main else None)
    try:
        yield
    finally:
        _wanted_handlers.reset(token)
    for number, handler in wanted.items():
        signal.signal(number, handler)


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
        elif frame is not None and frame.f_code.co_name == "_engine_run_backward" and in_backward_pass():
            _postpone()  # C++ is looking up a backend's method. The next bytecode shows whose.
            _resume_soon()
        else:
            _arrive_in(frame)


_HELD = held(bool).__code__  # type: ignore[attr-defined]


def _arrive_in(frame: FrameType | None) -> None:
    if frame is None:
        _deliver()
    elif frame.f_code is not _HELD or "entered" in frame.f_locals:  # Else it is about to hold.
        _deliver_or_postpone(frame)


def _deliver_or_postpone(frame: FrameType) -> None:
    """A native backend runs no Python where torch's C++ calls it, and that C++ is not written for an exception."""
    calls = [(str(each.f_globals.get("__name__")), each.f_code.co_name) for each, _ in traceback.walk_stack(frame)]
    ours = [function for module, function in calls if module.startswith(_OURS) and module not in passed_through]
    # Python also runs while C++ reads our futures.
    if (ours or ("torch._jit_internal", "_extract_tensors") in calls) and in_backward_pass():
        _postpone()  # DDP's reducer would be left half done.
        torch.autograd.Variable._execution_engine.queue_callback(_Tripwire())
    elif "get_future_result" in ours:
        _postpone()  # The flight recorder would drop the exception.
        threading.Timer(_RETRY_SECONDS, _resume_soon).start()
    else:
        _deliver()


def _postpone() -> None:
    global _insisting
    _insisting = False
    for number in list(_arrived):
        if (arrival := _arrived.pop(number, None)) is not None:
            _postponed.setdefault(number, arrival)


def _on_main_thread(function: Callable[[FrameType | None], object]) -> Callable[[], object]:
    """Return what has the main thread call `function` at its next bytecode, with that frame, as it would a handler.

    Raising the signal again would do too, but asyncio and trio count each time that it is raised. The result is all C.
    """

    class Call:
        def __bool__(self) -> bool:
            function(sys._getframe().f_back)
            return False

    add = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(("Py_AddPendingCall", ctypes.pythonapi))
    return functools.partial(add, ctypes.pythonapi.PyObject_IsTrue, Call())


@_on_main_thread
def _resume_soon(frame: FrameType | None) -> None:
    while _postponed:
        _arrived.setdefault(*_postponed.popitem())
    if _arrived and not _holding:
        _arrive_in(frame)


class _Tripwire:
    """A callback that takes up the postponed signals when it is freed: after the backward pass, also one that fails.

    Its methods are C, since the handlers would run inside any that were Python.
    """

    __call__: Any = tuple
    __del__ = staticmethod(_resume_soon)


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


def _unguarded(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Guard) else handler


def _get_guarded(number: int, /) -> Any:
    return _unguarded(_get_handler(number))


@held  # Or the guards might be removed halfway through.
def _set_guarded(number: int, handler: Any, /) -> Any:
    if get_ident() != _main and (wanted := _wanted_handlers.get()) is not None:
        wanted[number] = handler
        return _get_guarded(number)
    return _unguarded(_set_handler(number, _Guard(handler) if callable(handler) else handler))


def _guard_all_handlers() -> None:
    """Guard the handlers that are installed, and those that will be. The `signal` module shows no guard."""
    global _guarding
    _signal.signal, _signal.getsignal = _set_guarded, _get_guarded
    for number in _NUMBERS:
        if callable(handler := _get_handler(number)) and not isinstance(handler, _Guard):
            with _native_handler_kept(number):
                _set_handler(number, _Guard(handler))
    _guarding = True  # Last, so that the next call finishes what a handler has cut short.


def _remove_guards() -> None:
    global _guarding
    _guarding = False
    try:
        for number in _NUMBERS:
            if isinstance(guard := _get_handler(number), _Guard):
                with _native_handler_kept(number):
                    _set_handler(number, guard.handler)
    except BaseException:  # A handler that has lost its guard has raised.
        _remove_guards_soon()
        raise
    if _signal.signal is _set_guarded:
        _signal.signal = _set_handler
    if _signal.getsignal is _get_guarded:
        _signal.getsignal = _get_handler


@_on_main_thread
def _remove_guards_soon(frame: FrameType | None) -> None:
    if not _keeps_guards and not _holding:  # A held function does it as it ends.
        _remove_guards()


@contextlib.contextmanager
def _native_handler_kept(number: int) -> Iterator[None]:
    """Installing a handler would displace one that a C library has put in front of Python's, and reset its flags."""
    saved = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(number, None, saved)
    try:
        yield
    finally:
        _sigaction(number, saved, None)


def _reset_in_child() -> None:
    global _main, _holding
    _main, _holding = get_ident(), False
    _arrived.clear()
    _postponed.clear()


os.register_at_fork(after_in_child=_reset_in_child)
