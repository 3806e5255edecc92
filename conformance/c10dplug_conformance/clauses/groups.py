"""Subgroups, meshes, and groups that overlap."""

from __future__ import annotations

import threading
from concurrent.futures import as_completed

import torch
import torch.distributed as dist

from ..kit import internals
from ..kit.call import Call, expect_usable
from ..kit.operations import ALL_OPS, BASIC_OPS, ROOTED_OPS
from ..kit.rank import Rank
from ..kit.waiting import warm_up
from ..model import MUST, Choice, clause, grid
from .workload_support import PARALLELISM


def _verify_basics(rank: Rank, group: dist.ProcessGroup, ops: tuple[Choice, ...] = BASIC_OPS) -> None:
    for seed, op in enumerate(rank.claimed(ops)):
        if op.ranks <= group.size():
            Call(rank, op, group=group, seed=seed).verify()


@clause(
    "GRP-1",
    MUST,
    rule="A group from new_group has the right rank and size, and every operation on it involves its members alone.",
    why="Roots and peers reach the backend as ranks of the group, and ranks outside it make no call.",
    fix="Build the communicator from the store, rank and size that it is given, never from the environment.",
    cases=grid(members=("all", "first", Choice("alternate", ranks=3), Choice("all_but_one", ranks=3))),
)
def subgroup(rank: Rank, members: str) -> None:
    everyone = list(range(rank.size))
    chosen = {"all": everyone, "first": [0], "alternate": everyone[::2], "all_but_one": [0, *everyone[2:]]}[members]
    if (group := rank.new_group(chosen)) is not None:
        rank.expect_equal("rank and size", (group.rank(), group.size()), (chosen.index(rank.index), len(chosen)))
        _verify_basics(rank, group, ALL_OPS)
    expect_usable(rank)


@clause(
    "GRP-2",
    MUST,
    rule="Groups that are disjoint, overlap or have the same members can have operations in flight at the same time.",
    why="Data, tensor and pipeline parallelism share ranks. State shared between groups mixes their messages.",
    fix="Keep sequence numbers, tags, buffers and store keys per group.",
    ranks=2,
    cases=grid(groups=("identical", Choice("disjoint", ranks=4), Choice("overlapping", ranks=3))),
)
def concurrent_groups(rank: Rank, groups: str) -> None:
    everyone = list(range(rank.size))
    memberships = {
        "identical": [everyone, everyone],
        "disjoint": [everyone[::2], everyone[1::2]],
        "overlapping": [everyone[:-1], everyone[1:], [0, everyone[-1]]],
    }[groups]
    mine = [(number, group) for number, members in enumerate(memberships) if (group := rank.new_group(members))]
    calls = [
        Call(rank, op, group=group, seed=10 * number + turn)
        for turn, op in enumerate(("all_reduce", "all_gather_into_tensor", "broadcast", "all_to_all_single"))
        for number, group in mine
    ]
    for call, works in reversed([(call, call.start()) for call in calls]):
        call.wait(works)
        call.check()


@clause(
    "GRP-3",
    MUST,
    rule="An operation that is waiting for a peer does not hold up another group.",
    why="With one queue for all groups, a slow pipeline stage stalls data parallelism, or deadlocks it.",
    fix="Give each group its own thread or stream.",
    ranks=2,
)
def independent_groups(rank: Rank) -> None:
    stalled = Call(rank, "all_reduce", group=rank.new_world())
    # NCCL wants the ranks that two groups share to use them in one order, so with streams the late rank is in only one.
    other = rank.new_group(range(rank.size - 1)) if rank.has_streams else rank.world
    if other is not None:
        expect_usable(rank, other)
    warm_up(stalled)
    works = [] if rank.is_last else stalled.start()
    if other is not None:
        with rank.promptly("an all_reduce while another group waits for a peer"):
            Call(rank, "all_reduce", group=other, seed=1).verify()
    rank.meet()
    stalled.wait(works or stalled.start())
    stalled.check()


@clause(
    "GRP-4",
    MUST,
    rule="Different threads can use different groups at the same time. On a device with streams they take turns to "
    "issue, in an order that all ranks share.",
    why="Asynchronous checkpointing communicates on a thread of its own while training goes on.",
    fix="Keep no unlocked state that groups share.",
    ranks=2,
)
def threads(rank: Rank) -> None:
    groups = [rank.new_world() for _ in range(2)]
    for group in groups:
        expect_usable(rank, group)

    # NCCL lets threads share a device only if one of them issues at a time, in the same order on every rank.
    may_issue = [threading.Semaphore(1), threading.Semaphore(0)]

    def drive(number: int) -> None:
        for turn, op in enumerate(("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor") * 4):
            call = Call(rank, op, group=groups[number], seed=100 * number + turn)
            if rank.has_streams:
                may_issue[number].acquire()
            call.run()
            may_issue[1 - number].release()
            call.check()

    for thread in as_completed([rank.in_thread(lambda: drive(0)), rank.in_thread(lambda: drive(1))]):
        thread.result()


@clause(
    "GRP-5",
    MUST,
    rule="The members alone can create a group, with use_local_synchronization.",
    why="Large jobs create their many groups this way. A backend that involves other ranks hangs.",
    fix="Use only the group's own store while creating its communicator.",
    ranks=3,
    bare=True,  # torch derives the group's name from how many groups each member has.
)
def local_synchronization(rank: Rank) -> None:
    rank.init_process_group()
    if rank.index:
        members = list(range(1, rank.size))
        _verify_basics(rank, dist.new_group(members, use_local_synchronization=True, **rank.group_options()))
    rank.meet()


@clause(
    "GRP-6",
    MUST,
    rule="Each dimension of a DeviceMesh is a working group.",
    why="FSDP2 and DTensor get their groups from a mesh.",
    fix="See GRP-1. The mesh also looks groups up by name, so group_name has to work.",
    cases=grid(dimensions=(Choice("one"), Choice("two", ranks=4))),
    preload=PARALLELISM,
    bare=True,
    quick=1,
)
def device_mesh(rank: Rank, dimensions: str) -> None:
    from torch.distributed.device_mesh import DeviceMesh

    rank.init_process_group()
    layout = torch.arange(rank.size) if dimensions == "one" else torch.arange(rank.size // 2 * 2).view(2, -1)
    mesh = DeviceMesh(rank.device.type, layout)
    if (position := mesh.get_coordinate()) is not None:
        lines = [layout] if dimensions == "one" else [layout[:, position[1]], layout[position[0]]]
        for dimension, line in enumerate(lines):
            group = mesh.get_group(dimension)
            rank.expect_equal(
                f"members along dimension {dimension}", dist.get_process_group_ranks(group), line.tolist()
            )
            _verify_basics(rank, group)
            total = internals.wrappers.all_reduce(
                torch.tensor([rank.index], device=rank.device), "sum", (mesh, dimension)
            )
            rank.expect_equal(f"the sum of the ranks along dimension {dimension}", (total + 0).item(), int(line.sum()))
    rank.meet()


@clause(
    "GRP-7",
    MUST,
    rule="A group that is split from another works, and so does its parent.",
    why="Splitting makes a group without a new rendezvous, and DeviceMesh prefers it where it can.",
    fix="Give the new communicator the rank's position in the split, and a store prefix of its own.",
    needs=["split"],
    ranks=2,
    cases=grid(parts=("whole", "halves", "descending")),
    bare=True,
    quick=1,
)
def split(rank: Rank, parts: str) -> None:
    everyone = list(range(rank.size))
    if parts == "descending" and not internals.SPLITS_KEEP_ORDER:
        rank.notes["not_run"] = "this torch sorts the ranks of a split"
        return
    splits = {"whole": [everyone], "halves": [everyone[::2], everyone[1::2]], "descending": [everyone[::-1]]}
    _verify_split(rank, splits[parts])


@clause(
    "GRP-8",
    MUST,
    rule="A split may leave a rank out. That rank gets no group, and the new group and its parent work.",
    why="A library's split involves every rank of the parent. If the ranks make it unequally often, the job hangs.",
    fix="Split the communicator exactly once on every rank, on one that is left out with no colour.",
    needs=["split"],
    ranks=2,
    cases=grid(left_out=("first", "last")),
    bare=True,
    quick=1,
)
def split_without_one(rank: Rank, left_out: str) -> None:
    everyone = list(range(rank.size))
    _verify_split(rank, [everyone[1:] if left_out == "first" else everyone[:-1]])


def _verify_split(rank: Rank, splits: list[list[int]]) -> None:
    mine = next((members for members in splits if rank.index in members), splits[0])
    # torch lets a program split only a group that is bound to an accelerator; elsewhere it is reached from below.
    if rank.device.type == "cpu":
        rank.init_process_group()
        group = internals.split_below(rank.world, mine)
    else:
        rank.init_process_group(device_id=rank.device)
        group = dist.split_group(split_ranks=splits)
    if rank.index in mine:
        rank.expect_equal("rank and size", (group.rank(), group.size()), (mine.index(rank.index), len(mine)))
        marks = torch.eye(rank.size, dtype=torch.int64)
        tensor = marks[rank.index].to(rank.device, copy=True)
        group.allreduce([tensor]).wait()
        rank.expect_tensor("the sum over the split", tensor, marks[mine].sum(0))
        group.broadcast(first := torch.tensor([rank.index], device=rank.device), 0).wait()
        rank.expect_tensor("what the split's rank 0 broadcast", first, torch.tensor(mine[:1]))
    else:
        rank.expect(not isinstance(group, dist.ProcessGroup), "what a rank that is left out gets", "no group", group)
    expect_usable(rank)
    rank.meet()


@clause(
    "GRP-12",
    MUST,
    rule="Every operation is right in a group that numbers its ranks in another order than the world.",
    why="A backend that takes a global rank for a rank of the group sends to the wrong peer. At two ranks nothing else "
    "shows that.",
    fix="Roots and peers arrive as ranks of the group. Do not sort its members.",
    ranks=2,
    cases=grid(op=ALL_OPS),
    quick=4,
)
def reordered(rank: Rank, op: str) -> None:
    if (group := rank.rotated()) is None:
        return
    for root in range(rank.size) if op in ROOTED_OPS else [None]:
        Call(rank, op, group=group, root=root, seed=root or 0).verify()
        rank.made_progress()
