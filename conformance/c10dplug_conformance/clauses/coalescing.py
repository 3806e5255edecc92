"""Batches: ``batch_isend_irecv`` and the coalescing manager."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch.distributed as dist

from ..kit import internals
from ..kit.call import Call, expect_usable
from ..kit.rank import Rank
from ..model import MUST, SHOULD, Choice, clause, grid
from .point_to_point import MESSAGE_SIZES, blank, message


def _shifts(rank: Rank, pattern: str) -> list[int]:
    return {"ring": [1], "both_ways": [1, -1], "repeated": [1, 1, 1], "all_pairs": list(range(1, rank.size))}[pattern]


@clause(
    "COAL-1",
    MUST,
    rule="A batch of sends and receives completes in whichever order it lists them, at every message size.",
    why="In a ring or a halo exchange every rank sends first. Small messages hide the deadlock in a library's buffers.",
    fix="Start all the members of a batch before waiting for any.",
    needs=["p2p"],
    ranks=2,
    cases=grid(pattern=("ring", "both_ways", "repeated", "all_pairs"), first=("send", "receive"), size=MESSAGE_SIZES),
)
def batch(rank: Rank, pattern: str, first: str, size: int) -> None:
    sends, receives, expected = [], [], []
    for number, shift in enumerate(_shifts(rank, pattern)):
        after, before = (rank.index + shift) % rank.size, (rank.index - shift) % rank.size
        sends.append(dist.P2POp(dist.isend, message(rank, rank.index, after, size, number), after))
        receives.append(dist.P2POp(dist.irecv, blank(rank, size), before))
        expected.append(message(rank, before, rank.index, size, number))
    with rank.promptly("the batch", seconds=5):
        for work in dist.batch_isend_irecv(sends + receives if first == "send" else receives + sends):
            work.wait()
    for number, (receive, tensor) in enumerate(zip(receives, expected, strict=True)):
        rank.expect_tensor(f"message {number}, from rank {receive.peer}", receive.tensor, tensor)


@clause(
    "COAL-2",
    MUST,
    rule="Operations inside the coalescing manager, given a device, are complete when the block or its wait() ends.",
    why="Optimizers and pipelines batch their transfers this way, and wait once.",
    fix="Have endCoalescing return one work that covers every member, and any copies that follow them.",
    needs=["coalescing"],
    cases=grid(
        op=(
            *("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "broadcast", "reduce"),
            Choice("send_recv", ["p2p"], ranks=2),
        ),
        mode=("async", "sync"),
    ),
)
def managed(rank: Rank, op: str, mode: str) -> None:
    calls = [Call(rank, op, shape=(1 + 700 * seed, 2), seed=seed) for seed in range(3)]
    if op == "send_recv" and not (calls[0].inputs or calls[0].outputs):
        return  # The odd rank out.
    with internals.coalescing_manager(rank.world, rank.device, mode == "async") as manager:
        for call in calls:
            call.join_batch()
    if mode == "async":
        manager.wait()
    for call in calls:
        call.check()


@clause(
    "COAL-3",
    MUST,
    rule="batch_isend_irecv reaches the backend as one batch, with one work, on any device.",
    why="Sent one by one, the members of a batch deadlock a library that needs them grouped.",
    fix="Return true from supportsCoalescing, and implement startCoalescing and endCoalescing.",
    needs=["coalescing", "p2p"],
    ranks=2,
)
def one_work(rank: Rank) -> None:
    call = Call(rank, "batch_isend_irecv")
    works = call.start()
    rank.expect_equal("the number of works for a send and a receive", len(works), 1)
    call.wait(works)
    call.check()


@clause(
    "COAL-4",
    SHOULD,
    rule="An exception inside a batch leaves the group usable.",
    why="torch does not end a batch whose block raises, so later operations join it and never run.",
    fix="End or discard the open batch when its block is left by an exception.",
    needs=["coalescing"],
    cases=grid(device=("given", "omitted")),
    destructive=True,
    quick=1,
)
def exception_inside(rank: Rank, device: str) -> None:
    chosen = rank.device if device == "given" else None
    with contextlib.suppress(ZeroDivisionError), internals.coalescing_manager(rank.world, chosen, False):
        Call(rank, "all_reduce").join_batch()
        raise ZeroDivisionError
    with rank.promptly("operations after the exception"):
        expect_usable(rank)
        Call(rank, "managed.all_reduce").verify()


@clause(
    "COAL-5",
    MUST,
    rule="A batch of sends and receives takes in no call that another thread makes while it is open.",
    why="A blocking collective that joins another thread's batch returns before it has run, with no error.",
    fix="Keep an open batch with the thread that opened it, not with the group.",
    needs=["p2p", "concurrent-p2p"],
    ranks=2,
    destructive=True,
)
def other_threads(rank: Rank) -> None:
    class Members(list[dist.P2POp]):
        """torch goes through the members while the batch is open."""

        def __iter__(self) -> Iterator[dist.P2POp]:
            for member in super().__iter__():
                rank.in_thread(lambda: Call(rank, "all_reduce").verify()).result()
                yield member

    after, before = (rank.index + 1) % rank.size, (rank.index - 1) % rank.size
    sent, received = message(rank, rank.index, after), blank(rank)
    members = Members([dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, received, before)])
    with rank.promptly("a batch beside another thread's collectives", seconds=5):
        for work in dist.batch_isend_irecv(members):
            work.wait()
    rank.expect_tensor("the message", received, message(rank, before, rank.index))
