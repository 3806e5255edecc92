"""The end of a group: abort, shutdown and destruction."""

from __future__ import annotations

import gc

import torch.distributed as dist

from ..kit import internals, usage
from ..kit.call import Call, expect_usable
from ..kit.failing import (
    BLOCKING_OPS,
    OPS_AND_WAYS,
    abort_soon,
    call_to_break,
    expect_failure,
    is_witness,
    needing_last_rank,
)
from ..kit.rank import Rank
from ..kit.waiting import others, post_from_thread
from ..model import MUST, clause, grid


@clause(
    "ABORT-1",
    MUST,
    rule="abort() returns, and makes every blocked or pending wait of the group raise within a second.",
    why="Recovery from a failed rank starts with abort. A wait that goes on holds the job until its timeout.",
    fix="Fail the pending works in abort(), without waiting for the library to return.",
    needs=["abort"],
    ranks=2,
    cases=OPS_AND_WAYS,
    quick=2,
    destructive=True,
)
def ends_waits(rank: Rank, op: str, way: str, call_is: str = "repeated") -> None:
    call = call_to_break(rank, op, way, call_is)
    if is_witness(call):
        expect_failure(call, way, "after abort(), with a peer absent", 1, lambda: abort_soon(rank, call.group))
        with rank.promptly("abort()", seconds=1):
            for helper in rank.helpers:
                helper.result()
    rank.meet()


@clause(
    "ABORT-2",
    MUST,
    rule="After abort() every operation of the group raises at once, abort() may be repeated, and other groups work.",
    why="A call that is accepted waits for peers that have left. Recovery needs the other groups.",
    fix="Keep a flag for each group, and check it before queueing anything.",
    needs=["abort"],
    destructive=True,
)
def later_calls(rank: Rank) -> None:
    group = rank.new_world()
    expect_usable(rank, group)
    rank.meet()
    with rank.promptly("abort(), twice", seconds=2):
        group.abort()
        group.abort()
    for op in rank.claimed(BLOCKING_OPS):
        if op.ranks <= rank.size:
            call = Call(rank, op, group=group)
            if call.inputs or call.outputs or op == "barrier":
                expect_failure(call, "blocking", "on an aborted group", 0)
    expect_usable(rank)


@clause(
    "ABORT-3",
    MUST,
    rule="After an abort with work pending the process lives, can call init_process_group again, and exits with 0.",
    why="Restarting inside the process is the purpose of abort.",
    fix="Do not rethrow on a background thread, and leave no thread that the interpreter has to join.",
    needs=["abort"],
    ranks=2,
    cases=grid(then=("exit", "init_again")),
    quick=0,
    bare=True,
    exits=True,
)
def survives(rank: Rank, then: str) -> None:
    rank.init_process_group()
    call = needing_last_rank(rank, "all_reduce")
    works = [] if rank.is_last else call.start()
    rank.meet()
    with rank.promptly("_abort_process_group(), and the wait after it", seconds=2):
        internals.abort_process_group()
        if works:
            rank.expect_error("wait() after the abort", lambda: call.wait(works))
    rank.meet()
    if then == "init_again":
        rank.init_process_group()
        expect_usable(rank)
        rank.meet()
        dist.destroy_process_group()


@clause(
    "END-1",
    MUST,
    rule="A group can be shut down twice and destroyed, and the process can then initialise again and exit with 0.",
    why="destroy_process_group calls shutdown, which the program or a destructor may call too.",
    fix="Make shutdown idempotent, and keep no state of a group in the process.",
    cases=grid(shutdown=("by_destroy", "twice")),
    quick=1,
    bare=True,
    exits=True,
)
def destroy_and_repeat(rank: Rank, shutdown: str) -> None:
    for _ in range(2):
        rank.init_process_group()
        expect_usable(rank)
        rank.meet()
        with rank.promptly("shutting the group down", seconds=5):
            if shutdown == "twice":
                rank.world.shutdown()
                rank.world.shutdown()
            dist.destroy_process_group()


@clause(
    "END-2",
    MUST,
    rule="Destroying a group lets its pending work finish, and other Python threads run meanwhile.",
    why="Peers are still waiting for this rank's share. With the GIL held, nothing that would end the wait can run.",
    fix="In shutdown and in the destructor, release the GIL and wait for the queue to drain.",
    ranks=2,
    cases=grid(op=("all_reduce", "all_gather_into_tensor", "broadcast")),
    quick=1,
    destructive=True,
)
def finishes_pending_work(rank: Rank, op: str) -> None:
    call = needing_last_rank(rank, op, rank.new_world())
    if rank.is_last:
        rank.has_posted(others(call), "ticked", None)
    works = call.start()
    post_from_thread(rank, "ticked")
    with rank.promptly("destroy_process_group with work pending, and the wait after it", seconds=5):
        dist.destroy_process_group(call.group)
        call.wait(works)
    call.check()
    rank.meet()


def _resources() -> dict[str, int]:
    gc.collect()
    return {"open descriptors": usage.descriptors(), "threads": usage.threads()}


@clause(
    "END-3",
    MUST,
    rule="Creating and destroying groups leaks no descriptors and no threads.",
    why="Elastic jobs make new groups after every failure, and run out.",
    fix="Free the communicator in shutdown, and let no thread or callback hold the backend.",
    quick=0,
    deadline=120,
)
def no_leak(rank: Rank) -> None:
    def cycle(times: int) -> None:
        for _ in range(times):
            expect_usable(rank, rank.new_world())
            rank.tidy_up()

    cycle(2)
    before, cycles = _resources(), 12
    cycle(cycles)

    def growth() -> dict[str, int]:
        return {name: count - before[name] for name, count in _resources().items()}

    # A library's pools may grow a little, but a leak adds at least one for each group.
    flat = rank.eventually(lambda: max(growth().values()) < cycles * 2 // 3)
    rank.expect(flat, f"growth over {cycles} groups", "none that follows their number", growth())
