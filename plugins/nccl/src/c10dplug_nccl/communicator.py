"""What NCCL adds to the kit for native backends: splitting, and memory that it has registered."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from c10dplug import FINISHED, GroupContext, Handle, hookimpl
from c10dplug.kits import NativeStreamCommunicator
from c10dplug_nccl import unwatched
from c10dplug_nccl.settings import errors_left_to_us, wants_high_priority

EXPORTS = (
    *("register_mem_pool", "deregister_mem_pool", "suspend", "resume", "memory_stats"),
    *("_comm_ptr", "_is_initialized", "comm_split_count", "_set_enable_nan_check"),
)


def _is_second_implementation() -> bool:
    """Say whether torch's ``nccl`` stands for ``ProcessGroupNCCL2``. From 2.16 that has the old class's name too."""
    if dist.ProcessGroupNCCL is getattr(dist, "ProcessGroupNCCL2", None):
        return True
    return torch.__version__ >= "2.15" and os.getenv("TORCH_DIST_USE_NCCL2") != "0"


def _nccl() -> Any:
    return getattr(dist, "ProcessGroupNCCL2" if _is_second_implementation() else "ProcessGroupNCCL")


class NcclCommunicator(NativeStreamCommunicator):
    _is_aborted = False

    def __init__(self, context: GroupContext, backend: Any = None, parent: NcclCommunicator | None = None) -> None:
        is_unwatched = (
            parent._probe is not None if parent else not _is_second_implementation() and unwatched.is_needed()
        )
        self._probe: unwatched.ErrorProbe | None = unwatched.ErrorProbe() if is_unwatched else None
        if backend is None:
            backend = self._construct(context, self.options_for(context, dist.ProcessGroupNCCL.Options))
        super().__init__(context, backend)
        self.waits_for_members = _is_second_implementation()
        self.keeps_own_stream = wants_high_priority(context.options)

    def _construct(self, context: GroupContext, options: Any) -> Any:
        device = [self.device_for(context)] if _is_second_implementation() else []  # It connects at once.
        with errors_left_to_us(watchdog=self._probe is None):
            return _nccl()(context.store, context.rank, context.size, options, *device)

    def _handle(self, work: Any) -> Handle:
        handle = NativeStreamCommunicator._handle(self, work)
        if self._probe is None:
            return handle
        if not self._batching:
            self._probe.communicators.add(self.backend._comm_ptr())
        return handle if handle is FINISHED else unwatched.StreamOnly(handle)

    @hookimpl
    def get_error(self) -> str | None:
        return super().get_error() if self._probe is None else self._probe.error()

    @hookimpl
    def abort(self) -> None:
        if self._probe is not None:
            self._probe.close()
        self._is_aborted = True
        super().abort()

    @hookimpl
    def shutdown(self) -> None:
        if self._probe is not None:
            self._probe.close()
        if self._is_aborted and not _is_second_implementation():
            self.backend = None  # Its shutdown would crash, deregistering its pool from a communicator that is gone.
        else:
            super().shutdown()

    @hookimpl
    def split(self, ranks: Sequence[int], context: GroupContext | None) -> NcclCommunicator | None:
        if self.context.device.index is None:  # NCCL can split only a communicator that is connected on every rank.
            return None if context is None else NcclCommunicator(context)
        if context is not None:
            return self._split_off(ranks, context)
        # torch's way of staying out holds the GIL until the peers come, so this rank makes a subgroup of its own.
        parent = self.context
        alone = dataclasses.replace(
            parent, store=dist.HashStore(), rank=0, size=1, global_ranks=(parent.global_ranks[parent.rank],)
        )
        self._split_off([parent.rank], dataclasses.replace(alone, name=f"{parent.name}:alone")).shutdown()
        return None

    def _split_off(self, ranks: Sequence[int], context: GroupContext) -> NcclCommunicator:
        options = self.options_for(context, dist.ProcessGroupNCCL.Options)
        if hasattr(self.backend, "split"):
            with errors_left_to_us(watchdog=self._probe is None):
                return NcclCommunicator(context, self.backend.split(context.store, list(ranks), options), self)
        options.split_from, options.split_color = self.backend, min(ranks)
        return NcclCommunicator(context, self._construct(context, options), self)

    @hookimpl
    def mem_allocator(self) -> object:
        return self.backend.mem_allocator

    @hookimpl
    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return self.backend.supports_tensor_alloc(_with_index(device))

    @hookimpl
    def allocate_tensor(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        device = _with_index(device)
        with torch.cuda.device(device):
            if not self.backend._comm_ptr():  # There is nothing to register a pool with yet, and torch would refuse.
                return torch.empty(numel, dtype=dtype, device=device)
            return self.backend.allocate_tensor(numel, dtype=dtype, device=device)

    def __getattr__(self, name: str) -> Any:
        if name not in EXPORTS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.backend, name)


def _with_index(device: torch.device) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
