"""What ``ProcessGroupNCCL`` needs when it runs without its watchdog.

A watchdog that sees an error has the monitor of every process's first NCCL backend dump, and then end its process. No
setting of ours reaches a stock backend's monitor, so beside one there must be no watchdog.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import Any

import torch
import torch.distributed as dist

_HARMLESS = 0, 7  # ncclSuccess and ncclInProgress.


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libtorch_cuda.so")  # A lookup goes on to the NCCL that torch has loaded.


def is_needed() -> bool:
    """Say whether the process has a stock backend, and torch is one with which ours can do without a watchdog."""
    cuda = torch.device("cuda")
    groups = [group for group in list(dist.distributed_c10d._world.pg_map) if cuda in group._device_types]
    return (
        any(type(group._get_backend(cuda)) is dist.ProcessGroupNCCL for group in groups)
        and hasattr(dist.Work, "block_current_stream")
        and hasattr(_library(), "ncclCommGetAsyncError")
    )


class StreamOnly:
    """The work's own ``wait`` would block the host."""

    def __init__(self, work: Any) -> None:
        self.wait = work.block_current_stream


class ErrorProbe:
    """Asks NCCL for its errors, as the watchdog would."""

    def __init__(self) -> None:
        self.communicators: set[int] = set()
        self._lock, self._is_closed = threading.Lock(), False

    def error(self) -> str | None:
        status = ctypes.c_int()
        with self._lock:
            for address in () if self._is_closed else self.communicators - {0}:
                _library().ncclCommGetAsyncError(ctypes.c_void_p(address), ctypes.byref(status))
                if status.value not in _HARMLESS:
                    return f"NCCL reports COMM_ERROR (ncclResult_t {status.value})"
        return None

    def close(self) -> None:
        """Call it before the communicators are freed."""
        with self._lock:
            self._is_closed = True
