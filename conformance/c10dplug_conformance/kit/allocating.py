"""Memory from a backend's own allocator."""

from __future__ import annotations

from typing import Any

import torch

from .rank import Rank


def can_allocate(rank: Rank, backend: Any) -> bool:
    """An accelerator may lack what the allocator needs, as NCCL's needs multicast. The backend has to say so."""
    if rank.has_streams and not backend.supports_tensor_alloc(rank.device):
        try:
            backend.mem_allocator  # noqa: B018
        except RuntimeError as error:
            why = str(error).partition("\n")[0]
            rank.notes["not_run"] = f"the backend has no allocator for this device: {why}"
        if not hasattr(torch.get_device_module(rank.device), "MemPool"):
            rank.notes.setdefault(
                "not_run", "the backend allocates only through a memory pool, and the device has none"
            )
    return all(rank.exchange("not_run" not in rank.notes))


def allocated(rank: Rank, backend: Any, numel: int, dtype: torch.dtype, pooled: bool = False) -> torch.Tensor:
    """With ``pooled``, from a memory pool over ``mem_allocator`` if the device has pools."""
    module = torch.get_device_module(rank.device)
    if backend.supports_tensor_alloc(rank.device) and not (pooled and hasattr(module, "MemPool")):
        return backend.allocate_tensor(numel, dtype=dtype, device=rank.device)
    rank.keep(pool := module.MemPool(backend.mem_allocator))
    with module.use_mem_pool(pool):
        return torch.empty(numel, dtype=dtype, device=rank.device)
