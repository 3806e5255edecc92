"""Device memory that other processes can map, as a driver's handles for that allow. It needs Linux."""

from __future__ import annotations

import os
import weakref

import torch

from c10dplug_sim.device import memory

IS_AVAILABLE = hasattr(os, "memfd_create")


def export(nbytes: int) -> tuple[torch.Tensor, str]:
    """Return new bytes, and a handle that is good while they live here. They are freed with their last mapping."""
    descriptor = os.memfd_create("sim")
    handle = f"/proc/{os.getpid()}/fd/{descriptor}"
    try:
        os.posix_fallocate(descriptor, 0, nbytes)
        tensor = open_handle(handle, nbytes)
    except BaseException:
        os.close(descriptor)
        raise
    weakref.finalize(tensor.untyped_storage(), os.close, descriptor).atexit = False
    return tensor, handle


def open_handle(handle: str, nbytes: int) -> torch.Tensor:
    if not os.readlink(handle).startswith("/memfd:sim "):
        raise ValueError(f"{handle} is no handle of sim memory")
    return memory.tensor_over(torch.from_file(handle, shared=True, size=nbytes, dtype=torch.uint8, device="cpu"))
