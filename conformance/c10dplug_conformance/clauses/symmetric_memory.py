"""Symmetric memory: allocations that every rank of a group can read and write."""

from __future__ import annotations

import gc
import importlib
import signal
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..kit import internals, oracle
from ..kit.failing import await_failure
from ..kit.rank import Rank
from ..model import MUST, Choice, clause, grid

_NEEDS = ["symmetric-memory"]
_operators: Any = torch.ops.symm_mem


def _api() -> Any:
    return importlib.import_module("torch.distributed._symmetric_memory")


def _values(member: int, count: int, salt: int = 0) -> torch.Tensor:
    """Integers up to 6."""
    return ((torch.arange(count) * (member + 1) + salt) % 7).float()


def terms(member: int, ranks: int, count: int, salt: int) -> torch.Tensor:
    """bfloat16 holds their sums exactly."""
    return oracle.thinned(_values(member, count, salt), member, ranks, 256 // 6)


def _shared(rank: Rank, count: int, group: Any = None, dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, Any]:
    tensor = _api().empty(count, dtype=dtype, device=rank.device).copy_(_values(rank.index, count))
    return tensor, _api().rendezvous(tensor, group or rank.world)


def _settle(rank: Rank) -> None:
    """A barrier that owes nothing to the signals under test."""
    if rank.has_streams:
        torch.accelerator.synchronize(rank.device)
    rank.meet()


def _words(pad: torch.Tensor) -> list[int]:
    return [word % (1 << 32) for word in pad.view(torch.int32).tolist()]


@clause(
    "SYMM-1",
    MUST,
    rule="After rendezvous, get_buffer gives each rank's memory itself, at the offset and in the shape asked for.",
    why="Kernels read and write their peers' tensors through it. A copy, or another place, is silently wrong data.",
    fix="Map the peer's allocation, and count storage_offset in elements of the dtype asked for.",
    needs=_NEEDS,
    cases=grid(made_by=("empty", "strided", "strided_for_group")),
)
def buffers(rank: Rank, made_by: str) -> None:
    api, name = _api(), rank.world.group_name
    allocate, rendezvous = api._SymmetricMemory.empty_strided_p2p, api._SymmetricMemory.rendezvous
    if made_by == "empty":
        handle = api.rendezvous(tensor := api.empty(4, 6, device=rank.device), rank.world)
    elif made_by == "strided":
        handle = rendezvous(tensor := allocate((4, 6), (1, 4), torch.float32, rank.device), name)
    else:
        handle = rendezvous(tensor := allocate((4, 6), (6, 1), torch.float32, rank.device, name))
    rank.expect_equal("the strides", tensor.stride(), (1, 4) if made_by == "strided" else (6, 1))
    rank.expect_equal("rank and world_size", (handle.rank, handle.world_size), (rank.index, rank.size))
    rank.expect_equal("this rank's entry of buffer_ptrs", handle.buffer_ptrs[rank.index], tensor.data_ptr())
    rank.expect_equal("rendezvous of an ordinary tensor", rendezvous(torch.ones(1, device=rank.device), name), None)
    flat = tensor.as_strided((24,), (1,)).copy_(_values(rank.index, 24))
    _settle(rank)
    for peer in range(rank.size):
        part = handle.get_buffer(peer, (2, 5), torch.float32, 3)
        rank.expect_tensor(f"get_buffer({peer}) at an offset", part, _values(peer, 24)[3:13].view(2, 5))
    _settle(rank)
    handle.get_buffer((rank.index + 1) % rank.size, (8,), torch.float32, 16).fill_(100 + rank.index)
    _settle(rank)
    written = torch.cat([_values(rank.index, 16), torch.full((8,), 100.0 + (rank.index - 1) % rank.size)])
    rank.expect_tensor("the tensor after a peer has written to it", flat, written)


@clause(
    "SYMM-2",
    MUST,
    rule="One allocation can meet in several groups, and each handle has the ranks of its own group.",
    why="Meshes use one buffer along each dimension. Another group's handle would read the wrong ranks.",
    fix="Keep a handle for each pair of allocation and group.",
    needs=_NEEDS,
    ranks=3,
)
def several_groups(rank: Rank) -> None:
    tensor, whole = _shared(rank, 8)
    if (pair := rank.subgroup(2)) is not None:
        handle = _api().rendezvous(tensor, pair)
        if rank.expect_equal("rank and world_size", (handle.rank, handle.world_size), (pair.rank(), 2)):
            handle.barrier()
            first = handle.get_buffer(0, (8,), torch.float32)
            rank.expect_tensor("get_buffer(0) in the pair", first, _values(rank.size - 2, 8))
    _settle(rank)
    rank.expect_tensor("get_buffer(0) in the world", whole.get_buffer(0, (8,), torch.float32), _values(0, 8))
    _settle(rank)


@clause(
    "SYMM-3",
    MUST,
    rule="What a rank wrote before put_signal or barrier is there after the matching wait, which clears the signal.",
    why="Nothing else orders the accesses of peers. A wait that ends early, or on another channel, reads stale data.",
    fix="Give each channel and sender a word in the receiver's pad. Set it with release, and clear it with acquire.",
    needs=_NEEDS,
    ranks=2,
    cases=grid(by=("signal", "barrier")),
)
def signals(rank: Rank, by: str) -> None:
    tensor, handle = _shared(rank, 1024)
    left, right = (rank.index - 1) % rank.size, (rank.index + 1) % rank.size
    theirs, seen = handle.get_buffer(left, (1024,), torch.float32), []
    handle.put_signal(right, channel=2)  # It stays there throughout.
    for step in range(12):
        if step < rank.size and step == rank.index:
            time.sleep(0.02)  # Each rank is late once.
        tensor.fill_(10 + step)
        if by == "signal":
            handle.put_signal(right)
            handle.wait_signal(left)
            seen.append(theirs.clone())
            handle.put_signal(left, channel=1)
            handle.wait_signal(right, channel=1)
        else:
            handle.barrier()
            seen.append(theirs.clone())
            handle.barrier(channel=1)
    handle.wait_signal(left, channel=2)
    _settle(rank)
    rank.expect_tensor("the neighbour's values", torch.stack(seen), torch.arange(10.0, 22.0)[:, None].expand(12, 1024))
    rank.expect_equal("the values in the pad at the end", set(_words(handle.get_signal_pad(rank.index))), {0})


@clause(
    "SYMM-4",
    MUST,
    rule="Signal pads are uint32 tensors, and memset32 and stream_write_value32 write just the words that they name.",
    why="Kernels build their own synchronisation from them, and a stray word is a signal that nobody sent.",
    fix="Count offset and count in words, and take values up to 2**32 - 1.",
    needs=_NEEDS,
)
def pads(rank: Rank) -> None:
    (_tensor, handle), statics = _shared(rank, 8), _api()._SymmetricMemory
    pad = handle.get_signal_pad((rank.index + 1) % rank.size)
    rank.expect_equal("the pad", (pad.dtype, pad.shape), (torch.uint32, (_api().get_signal_pad_size() // 4,)))
    statics.memset32(pad, offset=101, val=0xFFFFFFFE, count=3)
    statics.stream_write_value32(pad, 105, rank.index + 1)
    _settle(rank)
    mine, sender = handle.get_signal_pad(rank.index, (7,), torch.uint32, 100), (rank.index - 1) % rank.size
    rank.expect_equal("the words that a peer wrote", _words(mine), [0, *[0xFFFFFFFE] * 3, 0, sender + 1, 0])
    statics.memset32(mine, offset=0, val=0, count=7)
    _settle(rank)


@clause(
    "SYMM-5",
    MUST,
    rule="One-shot and two-shot all-reduce give the sum, also of a part of an allocation, and again as it is refilled.",
    why="Serving engines call them back to back on one buffer. A rank that leaves early overwrites what a peer reads.",
    fix="Synchronise before reading the peers' inputs, and again before returning.",
    needs=_NEEDS,
    cases=grid(
        op=("one_shot", "one_shot_out", "one_shot_copy", "two_shot_", "two_shot_out"),
        dtype=("float32", "bfloat16"),
        size=(8, 40_008),
    ),
)
def all_reduces(rank: Rank, op: str, dtype: str, size: int) -> None:
    tensor, _ = _shared(rank, size + 16, dtype=getattr(torch, dtype))
    part, name, results = tensor[8:-8], rank.world.group_name, []
    kind, _, form = op.partition("_shot")
    operator = getattr(_operators, f"{kind}_shot_all_reduce{form}")
    inputs = [terms(rank.index, rank.size, size, step).to(part) for step in range(3)]
    for step, input in enumerate(inputs):
        if step == 1 and rank.is_last:
            time.sleep(0.005)
        if form == "_copy":
            results.append(operator(part, input, "sum", name))
        else:
            outs = [torch.empty_like(part)] if form == "_out" else []
            results.append(operator(part.copy_(input), "sum", name, *outs).clone())
    for step, result in enumerate(results):
        total = torch.stack([terms(member, rank.size, size, step) for member in range(rank.size)]).sum(0)
        rank.expect_tensor(f"the result of call {step}", result, total.to(part.dtype))
    edges, before = torch.cat([tensor[:8], tensor[-8:]]), _values(rank.index, size + 16).to(part.dtype)
    rank.expect_tensor("the rest of the allocation", edges, torch.cat([before[:8], before[-8:]]))


@clause(
    "SYMM-6",
    MUST,
    rule="fused_all_gather_matmul and fused_matmul_reduce_scatter give what the collective and the matmul give apart.",
    why="Inductor's asynchronous tensor parallelism puts them in place of those, along any dimension.",
    fix="Put each rank's piece where the collective would, and keep the workspace until every peer has read it.",
    needs=_NEEDS,
    cases=grid(op=("all_gather", "reduce_scatter_sum", "reduce_scatter_avg"), dim=(0, 1, 2)),
)
def fused_matmuls(rank: Rank, op: str, dim: int) -> None:
    size, name = rank.size, rank.world.group_name
    # Every rank holds all the inputs, so they grow with the world along one axis only.
    first, second, third = (size if axis == dim else min(size, 4) for axis in range(3))
    for rows in 2, max(4, 1200 // max(size, 4)), 3:  # The workspace grows, and is then used again.
        shape = first * rows, second * 2, 8
        inputs = [_values(member, shape[0] * shape[1] * 8, rows).view(shape) for member in range(size)]
        mine = inputs[rank.index].to(rank.device)
        if op == "all_gather":
            whole = torch.cat(inputs, dim)
            weights = [_values(width, whole.shape[-1] * width).view(-1, width) for width in (3, 4)]
            on_device = [weight.to(rank.device) for weight in weights]
            gathered, products = _operators.fused_all_gather_matmul(mine, on_device, dim, name)
            rank.expect_tensor("the gathered input", gathered, whole)
            for product, weight in zip(products, weights, strict=True):
                rank.expect_tensor("a product", product, whole @ weight)
        else:
            weights = [_values(member + 1, 16 * third).view(8, -1) for member in range(size)]
            reduction, weight = op.rpartition("_")[2], weights[rank.index].to(rank.device)
            result = _operators.fused_matmul_reduce_scatter(mine, weight, reduction, dim, name)
            total = torch.stack([a @ b for a, b in zip(inputs, weights, strict=True)]).sum(0)
            expected = total.chunk(size, dim)[rank.index] / (size if reduction == "avg" else 1)
            rank.expect_tensor("this rank's share", result, expected, 1e-4)


@clause(
    "SYMM-7",
    MUST,
    rule="A rank, an offset or a size outside a buffer or a pad raises, as does a rendezvous of unequal allocations.",
    why="The access would land in other memory, or past the end of a peer's.",
    fix="Check each against the size of the allocation, and compare the ranks' sizes in rendezvous.",
    needs=_NEEDS,
    ranks=2,
    cases=grid(what=("access", "unequal_sizes")),
)
def bounds(rank: Rank, what: str) -> None:
    if what == "unequal_sizes":
        rank.expect_error("rendezvous of unequal allocations", lambda: _shared(rank, 1 << (20 + rank.is_last)))
        return
    (_tensor, handle), statics = _shared(rank, 1024), _api()._SymmetricMemory
    pad, floats = handle.get_signal_pad(rank.index), handle.buffer_size // 4
    mistakes: dict[str, Callable[[], object]] = {
        "get_buffer of too many elements": lambda: handle.get_buffer(0, (floats + 1,), torch.float32),
        "get_buffer at too high an offset": lambda: handle.get_buffer(0, (2,), torch.float32, floats - 1),
        "get_buffer of a rank outside the group": lambda: handle.get_buffer(rank.size, (1,), torch.float32),
        "get_buffer of the rank -1": lambda: handle.get_buffer(-1, (1,), torch.float32),
        "get_signal_pad past its end": lambda: handle.get_signal_pad(0, (1,), torch.uint32, len(pad)),
        "put_signal on a channel past the pad": lambda: handle.put_signal(0, channel=len(pad) // rank.size),
        "memset32 past the end": lambda: statics.memset32(pad, offset=len(pad) - 1, val=0, count=2),
        "stream_write_value32 at the offset -1": lambda: statics.stream_write_value32(pad, -1, 0),
    }
    for mistake, make in mistakes.items():
        rank.expect_error(mistake, make)
    _settle(rank)


@clause(
    "SYMM-8",
    MUST,
    rule="A tensor from get_buffer stays valid after its owner has dropped the allocation, and is freed when dropped.",
    why="Ranks free at different moments. Memory that is reused under a slower peer is corrupt, and kept it runs out.",
    fix="Count references across ranks, as the kernel does for mappings, and cache no handle past its allocation.",
    needs=_NEEDS,
    ranks=2,
)
def lifetime(rank: Rank) -> None:
    tensor, handle = _shared(rank, 1 << 16)
    theirs = handle.get_buffer(peer := (rank.index + 1) % rank.size, (1 << 16,), torch.float32)
    storages = [internals.watch_storage(tensor), internals.watch_storage(theirs)]
    _settle(rank)
    del tensor, handle
    gc.collect()
    successor, _ = _shared(rank, 1 << 16)
    successor.fill_(-1)
    _settle(rank)
    rank.expect_tensor("the peer's buffer after it has dropped it", theirs, _values(peer, 1 << 16))
    del theirs
    gc.collect()
    for what, storage in zip(("the dropped allocation", "the dropped tensor from get_buffer"), storages, strict=True):
        rank.expect(rank.eventually(storage.expired), what, "is freed", "is still alive")


def _expect_wait_to_fail(rank: Rank, what: str, group: dist.ProcessGroup, wait: Callable[[], object]) -> None:
    def wait_on_the_host() -> None:
        wait()
        await_failure(rank, group)

    with rank.promptly(what, 1):
        rank.expect_error(what, wait_on_the_host)


@clause(
    "SYMM-9",
    MUST,
    rule="A wait for a signal that does not come raises after timeout_ms, after the group's timeout, and on abort.",
    why="Otherwise one absent rank leaves the others spinning for ever.",
    fix="Look at the clock and at the group's state while waiting.",
    needs=[*_NEEDS, "errors"],
    ranks=2,
    cases=grid(ended_by=("timeout_ms", "group_timeout", Choice("abort", ["abort"]))),
)
def stuck_waits(rank: Rank, ended_by: str) -> None:
    _tensor, handle = _shared(rank, 8, group := rank.new_world())
    _settle(rank)
    if rank.index == 0:
        if ended_by == "group_timeout":
            internals.set_timeout(group, rank.device, 0.1)
        elif ended_by == "abort":
            rank.helpers.append(rank.in_thread(lambda: _abort_soon(rank, group)))
        limit = 100 if ended_by == "timeout_ms" else 0
        _expect_wait_to_fail(rank, "wait_signal", group, lambda: handle.wait_signal(1, timeout_ms=limit))
    rank.meet()


def _abort_soon(rank: Rank, group: dist.ProcessGroup) -> None:
    time.sleep(0.1)
    internals.backend_of(group, rank.device).abort()


@clause(
    "SYMM-10",
    MUST,
    rule="When a peer is killed, a barrier raises: without streams at once, and with them by the timeout.",
    why="A signal has no connection that could close, so the survivors would wait out the whole timeout.",
    fix="Look whether the awaited peer lives.",
    needs=[*_NEEDS, "errors"],
    ranks=2,
    destructive=True,
)
def dead_peer(rank: Rank) -> None:
    _tensor, handle = _shared(rank, 8)
    _settle(rank)
    if rank.is_last:
        rank.become_victim(signal.SIGKILL)
    if rank.has_streams:
        internals.set_timeout(rank.world, rank.device, 1)
    _expect_wait_to_fail(rank, "a barrier with a peer dead", rank.world, handle.barrier)
    rank.meet(range(rank.size - 1))
