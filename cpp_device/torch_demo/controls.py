"""What tests can do with this device and could not with a real one."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_demo.native import runtime

runtime.demoHold.argtypes, runtime.demoHold.restype = (ctypes.c_void_p, ctypes.c_double), ctypes.c_void_p
runtime.demoRelease.argtypes, runtime.demoRelease.restype = (ctypes.c_void_p,), None
runtime.demoHostWaits.restype = ctypes.c_long
_HostFunction = ctypes.CFUNCTYPE(None)
runtime.demoLaunchHostFunction.argtypes, runtime.demoLaunchHostFunction.restype = (ctypes.c_void_p, _HostFunction), None
_launched: list[object] = []  # ctypes frees a function's code with its object, so these are kept.


@contextlib.contextmanager
def held(stream: torch.Stream | None = None, seconds: float = 60) -> Iterator[None]:
    """Run nothing more on the stream, by default the current one, until the block ends or the time is up."""
    hold = runtime.demoHold(_handle(stream), seconds)
    try:
        yield
    finally:
        runtime.demoRelease(hold)


def launch(function: Callable[[], object], stream: torch.Stream | None = None) -> None:
    """Queue a Python function as a kernel. It needs the GIL, and must not use the device."""
    _launched.append(kernel := _HostFunction(function))
    runtime.demoLaunchHostFunction(_handle(stream), kernel)


def host_waits() -> int:
    """Return a number that grows whenever a thread of this process synchronises with a stream or an event."""
    return runtime.demoHostWaits()


def open_devices() -> list[int]:
    return [index for index in range(runtime.demoDeviceCount()) if runtime.demoIsOpen(index)]


def _handle(stream: Any) -> int:
    stream = torch.accelerator.current_stream() if stream is None else stream
    return stream.native_handle
