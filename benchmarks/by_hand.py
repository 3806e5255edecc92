"""The backend ``by-hand``: an all-reduce of float32 sums over the C++ device's library, in Python and without c10dplug.

It orders streams, and does nothing else: no validation, timeouts, recorder or errors. It needs torch 2.14.
"""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int, c_size_t, c_void_p
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import torch_demo

FLOAT32, SUM = 7, 0


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


library = ctypes.CDLL(str(torch_demo.LIBDCCL))
library.dcclAllReduce.argtypes = c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p


class Work(dist.Work):
    def __init__(self, event: torch.Event, tensor: torch.Tensor) -> None:
        super().__init__()
        self._event, self._tensor = event, tensor

    def wait(self, timeout: timedelta | None = None) -> bool:
        torch.accelerator.current_stream().wait_event(self._event)
        return True


class Backend(torch._C._distributed_c10d.Backend):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._communicator, self._stream, unique_id = c_void_p(), torch.Stream(), UniqueId()
        if rank == 0:
            library.dcclGetUniqueId(byref(unique_id))
            store.set("unique id", bytes(unique_id))  # type: ignore[arg-type]
        unique_id = UniqueId.from_buffer_copy(store.get("unique id"))
        if status := library.dcclCommInitRank(byref(self._communicator), size, unique_id, rank):
            raise RuntimeError(f"dcclCommInitRank returned {status}")

    def allreduce(self, tensors: list[torch.Tensor], opts: Any) -> Work | None:
        stream: Any = torch.accelerator.current_stream()
        if is_async := opts.asyncOp:
            self._stream.wait_stream(stream)
            stream = self._stream
        address, count = tensors[0].data_ptr(), tensors[0].numel()
        handles = self._communicator, stream.native_handle
        if status := library.dcclAllReduce(address, address, count, FLOAT32, SUM, *handles):
            raise RuntimeError(f"dcclAllReduce returned {status}")
        return Work(stream.record_event(), tensors[0]) if is_async else None


dist.Backend.register_backend("by-hand", Backend, devices=["demo"])
