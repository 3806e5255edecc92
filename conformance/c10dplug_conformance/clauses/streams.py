"""Devices with streams, on which a wait orders a stream and the host runs ahead."""

from __future__ import annotations

import gc

import torch

from ..kit.call import Call
from ..kit.operations import BASIC_OPS, OPERATIONS
from ..kit.rank import Rank
from ..kit.streams import produce_late
from ..kit.waiting import can_wait, complete, complete_with_late_peer, others, stay_away, warm_up
from ..model import MUST, clause, grid

_WAYS = ("blocking", "wait", "wait_tensor", "future", "callback")


@clause(
    "STREAM-1",
    MUST,
    rule="An operation follows the work on the current stream, and every way of waiting orders that stream after it.",
    why="With the device busy, a missing dependency sends old inputs or hands over old outputs.",
    fix="Have your stream wait for the current one, and have wait() and the future wait for an event after the call.",
    needs=["streams"],
    ranks=2,
    cases=grid(can_wait, op=(*BASIC_OPS, "functional.all_reduce"), way=_WAYS),
)
def ordered(rank: Rank, op: str, way: str) -> None:
    with torch.Stream(rank.device):
        call = Call(rank, op)
        warm_up(call)
        produce_late(call)
        call.check(complete_with_late_peer(call, way))


@clause(
    "STREAM-2",
    MUST,
    rule="wait() orders the stream that is current when it is called, which need not be the one that issued the call.",
    why="FSDP issues on a stream of its own and waits on the compute stream.",
    fix="Look up the current stream in wait(), every time.",
    needs=["streams"],
    ranks=2,
    cases=grid(op=[op for op in BASIC_OPS if OPERATIONS[op].returns == "works"]),
)
def waits_elsewhere(rank: Rank, op: str) -> None:
    call = Call(rank, op)
    warm_up(call)
    produce_late(call)
    if call.me == call.awaited:
        stay_away(call, "issued")
    works = call.start()
    rank.post("issued")
    for _ in range(2):
        with torch.Stream(rank.device):
            call.wait(works)
            if works:
                call.check(call.snapshot())


@clause(
    "STREAM-3",
    MUST,
    rule="Neither a blocking call nor a wait without a timeout holds the host, except for a barrier.",
    why="The host has to run ahead to keep the device fed, and cannot wait at all while a graph is captured.",
    fix="Run a call with async_op=False on the current stream, and never synchronise in wait().",
    needs=["streams"],
    ranks=2,
    cases=grid(can_wait, op=BASIC_OPS, way=("blocking", "wait", "future")),
)
def host_runs_ahead(rank: Rank, op: str, way: str) -> None:
    call = Call(rank, op)
    warm_up(call)
    if call.me == call.awaited:
        rank.has_posted(others(call), "returned", None)
    with rank.promptly("the call and its wait, while a peer is absent"):
        snapshot = complete(call, way)
    rank.post("returned")
    call.check(snapshot)


@clause(
    "STREAM-4",
    MUST,
    rule="An input that the caller frees while the operation is queued is not reused before it has been read.",
    why="A caching allocator hands freed memory to the next tensor of its own stream at once.",
    fix="Keep the inputs until wait() has ordered the current stream, or call record_stream on them.",
    needs=["streams"],
    ranks=2,
    cases=grid(op=[op for op in BASIC_OPS if "input" in OPERATIONS[op].takes]),
)
def freed_inputs(rank: Rank, op: str) -> None:
    call = Call(rank, op)
    warm_up(call)
    produce_late(call)
    if call.me == call.awaited:
        stay_away(call, "reused")
    works, sizes = call.start(), [buffer.tensor.untyped_storage().nbytes() for buffer in call.inputs]
    call.drop_inputs()
    gc.collect()
    reusers = [torch.full((size,), 0x77, dtype=torch.uint8, device=rank.device) for size in sizes * 2]
    rank.post("reused")
    call.wait(works)
    call.check()
    rank.expect(all(bool((each == 0x77).all()) for each in reusers), "unrelated tensors", "unchanged", "written to")
