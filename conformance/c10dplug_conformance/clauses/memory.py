"""Memory that the backend allocates."""

from __future__ import annotations

import gc
from typing import Any

import torch
import torch.distributed as dist

from ..kit import internals
from ..kit.allocating import allocated, can_allocate
from ..kit.call import Call, expect_usable
from ..kit.rank import Rank
from ..model import MUST, clause, grid


def _connected_backend(rank: Rank, group: dist.ProcessGroup) -> Any:
    """NCCL registers its memory with a communicator, and makes that in the first call."""
    expect_usable(rank, group)
    return internals.backend_of(group, rank.device)


@clause(
    "MEM-1",
    MUST,
    rule="Tensors from allocate_tensor, or from a memory pool over mem_allocator, work in collectives.",
    why="FSDP2 and DDP allocate their buffers there, on some ranks or calls and not on others.",
    fix="Give each allocation memory of its own, and fall back to the ordinary path for other tensors.",
    needs=["mem-allocator"],
    cases=grid(dtype=("float32", "int64"), size=(5, 300_001), on=("all_ranks", "first_rank")),
)
def allocated_tensors(rank: Rank, dtype: str, size: int, on: str) -> None:
    call, backend = Call(rank, "barrier", dtype=dtype, shape=(size,)), _connected_backend(rank, rank.world)
    if not can_allocate(rank, backend):
        return

    def allocate(numel: int, pooled: bool = False) -> torch.Tensor:
        if on == "first_rank" and rank.index:
            return torch.empty(numel, dtype=call.dtype, device=rank.device)
        tensor = allocated(rank, backend, numel, call.dtype, pooled)
        facts = (tensor.shape, tensor.dtype, tensor.device.type)
        rank.expect_equal("the allocated tensor", facts, (torch.Size([numel]), call.dtype, rank.device.type))
        return tensor

    reduced, source, gathered = allocate(size + 3)[3:], allocate(size), allocate(size * rank.size, pooled=True)
    reduced.copy_(call.data(call.me))
    source.copy_(call.data(call.me, 1))
    dist.all_reduce(reduced)
    dist.all_gather_into_tensor(gathered, source)
    rank.expect_tensor("the result of all_reduce", reduced, call.reduced())
    blocks = [call.data(member, 1) for member in range(rank.size)]
    rank.expect_tensor("the result of all_gather", gathered, torch.cat(blocks))
    dist.reduce_scatter_tensor(source, gathered, dist.ReduceOp.MAX)
    rank.expect_tensor("the result of reduce_scatter", source, blocks[rank.index])
    dist.broadcast(source, rank.size - 1)
    rank.expect_tensor("the result of broadcast", source, blocks[-1])


@clause(
    "MEM-2",
    MUST,
    rule="Memory from the backend's allocator is freed with its tensor, which may outlive the group.",
    why="Buffers are reallocated as shapes change, and modules are collected after their groups are destroyed.",
    fix="Tie the memory to the tensor's storage, not to the communicator.",
    needs=["mem-allocator"],
)
def freed(rank: Rank) -> None:
    group = rank.new_world()
    backend = _connected_backend(rank, group)
    if not can_allocate(rank, backend):
        return
    live_bytes = getattr(backend.mem_allocator, "live_bytes", None)
    before = live_bytes() if live_bytes else 0
    tensor = allocated(rank, backend, 1024, torch.float32).fill_(1)
    if live_bytes:
        rank.expect(live_bytes() - before >= 4096, "growth of live_bytes()", "at least 4096", live_bytes() - before)
    dist.all_reduce(tensor, group=group)
    rank.tidy_up()
    rank.expect_tensor("the tensor after its group is destroyed", tensor + 1, torch.full((1024,), rank.size + 1.0))
    storage = internals.watch_storage(tensor)
    del tensor
    gc.collect()
    rank.expect(rank.eventually(storage.expired), "the dropped tensor", "is freed", "is still alive")
    if live_bytes:
        rank.expect(rank.eventually(lambda: live_bytes() == before), "live_bytes() at the end", before, live_bytes())


@clause(
    "MEM-3",
    MUST,
    rule="Asking for an allocator, or for a tensor from it, gives one or raises an error, and the group stays usable.",
    why="Libraries probe for it. A null allocator crashes them later, far from the cause.",
    fix="Leave getMemAllocator and allocateTensor to the base class, which raises.",
)
def unclaimed(rank: Rank) -> None:
    backend = _connected_backend(rank, rank.world)
    asks = {
        "mem_allocator": lambda: backend.mem_allocator,
        "allocate_tensor": lambda: backend.allocate_tensor(4, dtype=torch.float32, device=rank.device),
    }
    for what, ask in asks.items():
        try:
            rank.expect(ask() is not None, what, "a value or an error", None)
        except RuntimeError as error:
            rank.note_refusal(error)
            claimed = what == "allocate_tensor" and backend.supports_tensor_alloc(rank.device)
            rank.expect(not claimed, "allocate_tensor after supports_tensor_alloc said yes", "a tensor", error)
    expect_usable(rank)
