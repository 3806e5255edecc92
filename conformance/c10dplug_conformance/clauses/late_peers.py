"""A peer that comes after the others have given up, and what becomes of their tensors and of its result."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import time
from typing import Any

import numpy
import torch
import torch.distributed as dist

from ..kit import internals
from ..kit.allocating import allocated, can_allocate
from ..kit.call import Call
from ..kit.failing import abort_soon, await_failure, call_to_break, needing_last_rank
from ..kit.operations import OPERATIONS
from ..kit.rank import Rank
from ..kit.waiting import complete, others, warm_up
from ..model import MUST, Choice, clause, grid

_SHORT = 0.1  # Seconds. The early ranks' calls can never finish.
#: How long the late rank's call may take, and what follows it. A correct backend passes with any values.
_LATE_SECONDS, _DWELL_SECONDS = 0.25, 0.05
#: Libraries copy a small message, and move a large one in place.
_SIZES = {"small": 16, "large": 2**18}
_REFILL = 0x42
_ERRORS = RuntimeError, ValueError  # A layout may be refused.
_RECEIVE, _ABORT = OPERATIONS["send_recv"].name, Choice("abort", ["abort"])
_ALLOCATED, _SYMMETRIC = Choice("allocated", ["mem-allocator"]), Choice("symmetric", ["symmetric-memory"])
_LAYOUTS = {"whole": "whole", "strided": "stepped"}


class _Memory:
    """Hands out the memory of one call's buffers, and watches it."""

    def __init__(self, rank: Rank, group: dist.ProcessGroup, kind: str) -> None:
        self._rank, self._group, self._kind = rank, group, kind
        self._blocks: list[torch.Tensor] = []

    def allocate(self, nbytes: int) -> torch.Tensor:
        rank = self._rank
        if self._kind == "allocated":
            block = allocated(rank, internals.backend_of(self._group, rank.device), nbytes, torch.uint8)
        elif self._kind == "symmetric":
            api = importlib.import_module("torch.distributed._symmetric_memory")
            api.rendezvous(block := api.empty(nbytes, dtype=torch.uint8, device=rank.device), self._group)
        elif self._kind == "borrowed" and rank.device.type == "cpu":  # Its owner does not follow the tensor.
            array = numpy.empty(nbytes, numpy.uint8)
            self._blocks.append(torch.from_numpy(array))
            block = torch.from_numpy(array)
        else:
            block = torch.empty(nbytes, dtype=torch.uint8, device=rank.device)
        self._blocks.append(block)
        return block

    def refill(self) -> None:
        for block in self._blocks:
            block.fill_(_REFILL)

    def changed_bytes(self) -> int:
        return sum(int((block.cpu() != _REFILL).sum()) for block in self._blocks)


def _call_in(memory: _Memory, warm: Call, kind: str, size: str) -> Call:
    layout = _LAYOUTS.get(kind, "contiguous")
    buffers: dict[str, Any] = {"input_layout": layout, "output_layout": layout, "allocate": memory.allocate}
    return Call(warm.rank, warm.name, group=warm.group, root=warm.root, shape=(_SIZES[size],), **buffers)


def _outwait_the_last_rank(call: Call, memory: _Memory, way: str, ended_by: str) -> None:
    rank = call.rank

    def issued() -> None:
        if ended_by == "abort" and not rank.is_last:
            abort_soon(rank, call.group)

    def finish() -> None:
        complete(call, way, issued)
        await_failure(rank, call.group)

    rank.meet()
    if rank.is_last:
        rank.has_posted(others(call), "refilled", None)
        internals.set_timeout(call.group, rank.device, _LATE_SECONDS)
        with rank.promptly(f"{call.name} after its peers have given up", 2), contextlib.suppress(*_ERRORS):
            finish()
            call.check()
        rank.post("came")
    else:
        if ended_by == "timeout":
            internals.set_timeout(call.group, rank.device, _SHORT)
        with rank.promptly(f"{call.name} with a peer absent", 2):
            try:
                finish()
            except _ERRORS:
                pass
            else:
                rank.expect(not call.needs_awaited, f"{call.name} with a peer absent", "an error", "none")
        memory.refill()
        rank.post("refilled")
        rank.fetch(rank.size - 1, "came")
        time.sleep(_DWELL_SECONDS)
        rank.expect_equal(f"bytes written after {call.name} had raised", memory.changed_bytes(), 0)
    for helper in rank.helpers:
        helper.result()
    rank.meet()


@clause(
    "ERR-11",
    MUST,
    rule="Once an operation has raised, after a timeout or an abort, nothing writes to its tensors. A peer that makes "
    "the call later gets an error or the right result.",
    why="A program that recovers uses its buffers again, and the rank that it gave up on may only have been slow.",
    fix="End the library's call before the wait raises, or give the library a copy. Let no rank write a peer's memory.",
    needs=["errors"],
    ranks=2,
    cases=[
        *grid(
            op=("all_reduce", "broadcast", "all_gather_into_tensor", "reduce_scatter_tensor", "gather", _RECEIVE),
            memory=("view",),
            size=("large",),
            ended_by=("timeout",),
        ),
        *grid(op=("all_reduce", _RECEIVE), memory=("whole",), size=("small",), ended_by=("timeout", _ABORT)),
        *grid(op=("all_reduce",), memory=("view", _ALLOCATED), size=("large",), ended_by=(_ABORT,)),
        *grid(op=("broadcast",), memory=("strided", "borrowed"), size=("small",), ended_by=("timeout",)),
        *grid(
            op=("all_reduce", "all_gather_into_tensor"), memory=(_ALLOCATED,), size=("large",), ended_by=("timeout",)
        ),
        *grid(op=("all_reduce", "two_shot"), memory=(_SYMMETRIC,), size=("large",), ended_by=("timeout",)),
        *grid(
            op=("all_reduce", _RECEIVE),
            memory=("view",),
            size=("large",),
            ended_by=("timeout", _ABORT),
            call_is=("repeated",),
        ),
    ],
    quick=1,
    destructive=True,
)
def nothing_is_written(rank: Rank, op: str, memory: str, size: str, ended_by: str, call_is: str = "new") -> None:
    warm = call_to_break(rank, "all_reduce" if op == "two_shot" else op, "blocking")
    if memory == "allocated" and not can_allocate(rank, internals.backend_of(warm.group, rank.device)):
        return
    call = _call_in(watched := _Memory(rank, warm.group, memory), warm, memory, size)
    if call_is == "repeated":
        warm_up(call)
    if op == "two_shot":
        reduce: Any = torch.ops.symm_mem.two_shot_all_reduce_
        call.instead("two_shot_all_reduce_", lambda: reduce(call.results[0], "sum", call.group.group_name))
    _outwait_the_last_rank(call, watched, "blocking" if ended_by == "timeout" else "wait", ended_by)


@clause(
    "ERR-12",
    MUST,
    rule="Nothing writes to the tensors of an operation that has timed out, even while the store hangs.",
    why="The store's host is often what has failed. Telling it first leaves the library running after the error.",
    fix="End the library's call first, and tell the store afterwards or beside it.",
    needs=["errors"],
    ranks=2,
    quick=0,
    bare=True,
)
def store_hangs(rank: Rank) -> None:
    store, server = rank.new_store_apart()
    rank.init_process_group(store)
    warm = needing_last_rank(rank, "all_reduce")
    call = _call_in(watched := _Memory(rank, rank.world, "view"), warm, "view", "large")
    if rank.index == 0:
        os.kill(server, signal.SIGSTOP)
    _outwait_the_last_rank(call, watched, "wait", "timeout")


@clause(
    "STREAM-7",
    MUST,
    rule="After a timeout no rank reads an unfinished result, unless the program has asked to handle failures: the "
    "process ends, or an error is raised first.",
    why="The wait has returned long before. An abort releases the kernels behind it, and a checkpoint gets garbage.",
    fix="If an operation fails after its wait has returned, end the process, and do not abort before that.",
    needs=["streams", "errors"],
    ranks=2,
    cases=[
        {"op": "all_reduce", "way": "blocking"},
        {"op": "all_gather_into_tensor", "way": "future"},
        {"op": _RECEIVE, "way": "wait"},
    ],
    quick=0,
    fatal=True,
)
def no_unfinished_result(rank: Rank, op: str, way: str) -> None:
    call = needing_last_rank(rank, op)
    rank.may_end("over")
    rank.meet()
    if rank.is_last:  # A backend may leave the operation standing for long, and then it is right to complete it.
        rank.has_posted(others(call), "over", rank.scaled(4))
    internals.set_timeout(call.group, rank.device, _LATE_SECONDS if rank.is_last else _SHORT)
    with contextlib.suppress(RuntimeError):
        results = [result.cpu() for result in complete(call, way)]
        for result, expected in zip(results, call.expected, strict=True):
            assert expected is not None
            rank.expect_tensor(f"what a read of {call.name}'s result gave after a timeout", result, expected)
    rank.post("over")
