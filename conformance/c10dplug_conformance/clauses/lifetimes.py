"""How long an operation keeps its tensors, and who is told when it ends."""

from __future__ import annotations

import ctypes
import gc
from typing import Any

import torch
import torch.distributed as dist

from ..kit import internals, usage
from ..kit.bulk import BULK_OPS, LIST_OPS, BulkCall
from ..kit.call import Call, expect_usable
from ..kit.operations import BASIC_COLLECTIVES, DATA_OPS, EAGER_OPS, OPERATIONS
from ..kit.rank import Rank
from ..kit.streams import load_fill_kernel
from ..kit.waiting import can_wait, complete, is_complete, others, stay_away, warm_up
from ..model import MUST, SHOULD, clause, grid

_EAGER_DATA_OPS = [op for op in EAGER_OPS if op in DATA_OPS]
_MIB = 2**20
_CALLS_IN_A_ROUND, _MOST_ROUNDS = 4, 128


def _watch(call: Call) -> list[Any]:
    tensors = [buffer.tensor for buffer in call.inputs + call.outputs] + call.returned
    return [internals.watch_storage(tensor) for tensor in tensors]


def _expect_freed(rank: Rank, storages: list[Any], when: str) -> None:
    def alive() -> int:
        return sum(not storage.expired() for storage in storages)

    def freed() -> bool:
        if alive():
            gc.collect()
        return not alive()

    rank.expect(rank.eventually(freed), f"tensors still alive {when}", 0, alive())


@clause(
    "LIFE-1",
    MUST,
    rule="An asynchronous operation keeps its tensors, and goes on, when the caller drops them and the work.",
    why="Freed memory is reused at once. The library then sends another tensor's values, or writes over them.",
    fix="Hold the tensors, and whatever else the transfer needs, in the backend until it ends.",
    ranks=2,
    cases=grid(op=_EAGER_DATA_OPS, dropping=("early_ranks", "late_rank")),
    quick=6,
)
def dropped_tensors(rank: Rank, op: str, dropping: str) -> None:
    call = Call(rank, op, shape=(64, 8))
    load_fill_kernel(rank.device)
    warm_up(call)
    late = call.me == call.awaited
    if dropping == "late_rank":  # The roles swap, so that a rank that only sends is the one that drops.
        late = not late
    if late:
        if dropping == "late_rank":
            rank.fetch(call.awaited, "dropped")
        elif stay_away(call, "issued"):  # Collecting garbage can take any time.
            for member in others(call):
                rank.fetch(member, "dropped")
        call.verify_once()
        strangers = []
    else:
        sizes = [buffer.tensor.untyped_storage().nbytes() for buffer in call.inputs + call.outputs]
        outputs = [internals.watch_storage(buffer.tensor) for buffer in call.outputs if call.needs_awaited]
        call.start()
        rank.post("issued")
        del call
        gc.collect()
        if not rank.has_streams:  # There record_stream may keep the memory from reuse while its storage goes.
            rank.expect_equal("outputs freed while a peer is absent", sum(each.expired() for each in outputs), 0)
        strangers = [torch.full((size,), 0x77, dtype=torch.uint8, device=rank.device) for size in sizes * 4]
        rank.post("dropped")
    rank.meet()
    expect_usable(rank)
    damaged = sum(bool((tensor != 0x77).any()) for tensor in strangers)
    rank.expect_equal("unrelated tensors that were written to", damaged, 0)


@clause(
    "LIFE-2",
    MUST,
    rule="Once an operation has been waited for and its work is dropped, the backend holds none of its tensors.",
    why="A work that a callback or a list keeps alive holds a gradient bucket for every step, until memory runs out.",
    fix="Capture no work in its own future's callback, and stash nothing for a blocking call.",
    cases=grid(can_wait, op=DATA_OPS, way=("blocking", "wait", "future", "callback", "wait_tensor")),
    quick=12,
)
def released(rank: Rank, op: str, way: str) -> None:
    call = Call(rank, op)
    call.check(complete(call, way))
    storages = _watch(call)
    del call
    _expect_freed(rank, storages, "after the wait")


@clause(
    "LIFE-3",
    MUST,
    rule="The tensors of an operation that nobody waits for are released soon after it completes.",
    why="Programs fire broadcasts and sends and forget them.",
    fix="Release a work's tensors from the code that sees it complete, not only in wait().",
    cases=grid(op=BASIC_COLLECTIVES),
)
def released_unwaited(rank: Rank, op: str) -> None:
    call = Call(rank, op)
    call.start()
    storages = _watch(call)
    del call
    expect_usable(rank)
    _expect_freed(rank, storages, "after a later operation has completed")


@clause(
    "LIFE-4",
    SHOULD,
    rule="wait() releases an operation's inputs, even if the caller keeps the work.",
    why="FSDP keeps works for a step, and its inputs are the unsharded gradients.",
    fix="Clear the stash of inputs in wait().",
    cases=grid(op=[op for op in BASIC_COLLECTIVES if "input" in OPERATIONS[op].takes]),
)
def inputs_released_at_wait(rank: Rank, op: str) -> None:
    call = Call(rank, op)
    works = call.start()
    call.wait(works)
    storages = [internals.watch_storage(buffer.tensor) for buffer in call.inputs]
    del call
    _expect_freed(rank, storages, f"while the caller holds {len(works)} finished works")


def _bytes_in_use(rank: Rank) -> int:
    """On the host and in torch's allocator for the device. What a library takes on a device is not seen."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # A leak could otherwise grow unseen into pages that are free but resident.
    on_device = getattr(torch.get_device_module(rank.device), "memory_allocated", lambda: 0)
    return usage.resident_bytes() + on_device()


@clause(
    "LIFE-5",
    MUST,
    rule="Memory stops growing within 512 calls of 1 MiB, also when every call has a new size.",
    why="Batches and routed tokens vary in length. A backend kept a buffer for each size, until memory ran out.",
    fix="Free scratch memory with its call, or bound the cache that keeps it.",
    ranks=2,
    cases=grid(op=[OPERATIONS[op].name for op in (*BULK_OPS, *LIST_OPS)]),
    quick=1,
    deadline=60,
)
def memory_levels_off(rank: Rank, op: str) -> None:
    if (pair := rank.subgroup(2)) is None:
        return
    numel, level_rounds, is_level = _MIB // 4, 0, True
    first = before = _bytes_in_use(rank)
    for _ in range(_MOST_ROUNDS):
        for _ in range(_CALLS_IN_A_ROUND):
            numel -= 2
            BulkCall(rank, op, pair, torch.float32, numel).verify()
        if not is_level:  # What only a cycle holds is no leak. Collecting is too slow for every round.
            gc.collect()
        now = _bytes_in_use(rank)
        growth = max(rank.exchange(now - before, among=dist.get_process_group_ranks(pair)))
        is_level, before = growth < _CALLS_IN_A_ROUND * _MIB // 4, now
        level_rounds += is_level
        # Pools may fill for long, and the measure is noisy. A level round or two can be an earlier case's memory going.
        if level_rounds == 3:
            return
        rank.made_progress()
    what = f"memory over {_CALLS_IN_A_ROUND * _MOST_ROUNDS} calls"
    rank.expect(False, what, "levels off", f"grows on, by {(before - first) // _MIB} MiB on this rank")


@clause(
    "HOOK-1",
    MUST,
    rule="_wait_for_pending_works returns when all work is complete and the completion hook has seen each once.",
    why="Monitoring counts and times collectives through the hook.",
    fix="Call the hook once for each work, off the thread that makes progress, and wait for that too.",
    needs=["completion-hooks"],
    ranks=2,
)
def completion_hook(rank: Rank) -> None:
    group, seen = rank.new_world(), []
    internals.enable_timing(group)
    internals.register_completion_hook(group, lambda info: seen.append(info.seq))
    calls = [Call(rank, op, group=group, seed=seed) for seed, op in enumerate(rank.claimed(BASIC_COLLECTIVES))]
    if rank.is_last:
        stay_away(calls[0], "issued")
    handles = [handle for call in calls for handle in call.start()]
    rank.post("issued")
    with rank.promptly("_wait_for_pending_works", seconds=5):
        internals.wait_for_pending_works(group)
    rank.expect_equal("calls of the hook, and distinct ones", (len(seen), len(set(seen))), (len(calls), len(calls)))
    works = [handle for handle in handles if not isinstance(handle, torch.Future)]
    rank.expect(all(map(is_complete, works)), "is_completed() of every work", True, False)
    for call in calls:
        call.check()
