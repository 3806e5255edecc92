"""What tests can do with this device and could not with a real one."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

import torch

from torch_demo.native import runtime

runtime.demoHold.argtypes, runtime.demoHold.restype = (ctypes.c_void_p, ctypes.c_double), ctypes.c_void_p
runtime.demoRelease.argtypes, runtime.demoRelease.restype = (ctypes.c_void_p,), None
runtime.demoHostWaits.restype = ctypes.c_long


@contextlib.contextmanager
def held(stream: torch.Stream | None = None, seconds: float = 60) -> Iterator[None]:
    """Run nothing more on the stream, by default the current one, until the block ends or the time is up."""
    stream = torch.accelerator.current_stream() if stream is None else stream
    hold = runtime.demoHold(stream.native_handle, seconds)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        runtime.demoRelease(hold)


def host_waits() -> int:
    """Return a number that grows whenever a thread of this process synchronises with a stream or an event."""
    return runtime.demoHostWaits()


def open_devices() -> list[int]:
    return [index for index in range(runtime.demoDeviceCount()) if runtime.demoIsOpen(index)]
