"""What NCCL adds to the kit for native backends: splitting, memory pools, and errors that spare the process."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from c10dplug import GroupContext, hookimpl
from c10dplug.kits import NativeStreamCommunicator

_ERROR_MODE = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_CLEAN_UP_ONLY, _TORCHRUN_DEFAULT = "2", "1"


def _nccl() -> Any:
    return dist.ProcessGroupNCCL


class NcclCommunicator(NativeStreamCommunicator):
    def __init__(self, context: GroupContext, backend: Any = None) -> None:
        if backend is None:
            backend = _construct(context, self.options_for(context, _nccl().Options))
        super().__init__(context, backend)
        self._pools: dict[torch.device, Any] = {}

    @hookimpl
    def split(self, ranks: Sequence[int], context: GroupContext | None) -> NcclCommunicator | None:
        if self.context.device.index is None:  # NCCL can split only a communicator that is connected on every rank.
            return None if context is None else NcclCommunicator(context)
        if context is None:
            self.backend.perform_nocolor_split(self.context.device)
            return None
        options = self.options_for(context, _nccl().Options)
        if hasattr(self.backend, "split"):
            with _errors_spare_the_process():
                return NcclCommunicator(context, self.backend.split(context.store, list(ranks), options))
        options.split_from, options.split_color = self.backend, min(ranks)
        return NcclCommunicator(context, _construct(context, options))

    @hookimpl
    def mem_allocator(self) -> object:
        return self.backend.mem_allocator

    @hookimpl
    def allocate_tensor(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        with torch.cuda.device(device):
            if device not in self._pools:
                self._pools[device] = torch.cuda.MemPool(self.backend.mem_allocator)
            with torch.cuda.use_mem_pool(self._pools[device]):
                return torch.empty(numel, dtype=dtype, device=device)

    def register_mem_pool(self, pool: Any, *args: Any, **kwargs: Any) -> None:
        self.backend.register_mem_pool(pool, *args, **kwargs)

    def deregister_mem_pool(self, pool: Any) -> None:
        self.backend.deregister_mem_pool(pool)


def _construct(context: GroupContext, options: Any) -> Any:
    arguments = [context.store, context.rank, context.size, options]
    if "device_id" in _nccl().__init__.__doc__:  # The implementation of torch 2.16 connects as it is constructed.
        index = context.device.index
        arguments.append(torch.device("cuda", torch.cuda.current_device() if index is None else index))
    with _errors_spare_the_process():
        return _nccl()(*arguments)


@contextlib.contextmanager
def _errors_spare_the_process() -> Iterator[None]:
    """A backend reads its mode when it is constructed, so the groups of stock NCCL keep theirs."""
    chosen = os.environ.get(_ERROR_MODE)
    by_torchrun = chosen == _TORCHRUN_DEFAULT and "TORCHELASTIC_RUN_ID" in os.environ
    if (chosen is not None and not by_torchrun) or "NCCL_ASYNC_ERROR_HANDLING" in os.environ:
        yield
        return
    os.environ[_ERROR_MODE] = _CLEAN_UP_ONLY
    try:
        yield
    finally:
        if chosen is None:
            del os.environ[_ERROR_MODE]
        else:
            os.environ[_ERROR_MODE] = chosen
