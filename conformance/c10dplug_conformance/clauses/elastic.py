"""Groups whose members change: ``_reconfigure`` and ``shrink_group``."""

from __future__ import annotations

import datetime
import functools
import signal
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..kit import internals
from ..kit.failing import await_failure
from ..kit.rank import Rank
from ..model import MUST, SHOULD, Choice, Params, clause, grid
from .workload_support import DEADLINE, PARALLELISM

_dist: Any = dist
_c10d: Any = dist.distributed_c10d


def _where_torch_has(name: str, cases: Sequence[Params] = ({},)) -> Sequence[Params]:
    return cases if hasattr(dist, name) else ()


def _join(rank: Rank, host: int = 0) -> None:
    rank.keep(store := rank.new_store(host))
    rank.init_process_group(store, enable_reconfigure=True)


def _handles(rank: Rank, members: Sequence[int]) -> list[str]:
    return rank.exchange(_dist._get_reconfigure_handle(), members)


def _reconfigure(rank: Rank, uuid: int, members: Sequence[int]) -> None:
    """`members` are processes, by their place in the run, in the order of their new ranks."""
    handles = _handles(rank, members)
    if rank.index in members:
        with rank.promptly(f"_reconfigure to the processes {list(members)}", seconds=rank.scaled(5)):
            _dist._reconfigure(uuid, handles).wait()


def marks_of(members: Sequence[int]) -> torch.Tensor:
    """Their sum is exact for 4,000 members."""
    return torch.tensor([float((member + 1) ** 2 % 4099) for member in members])


def _check_members(rank: Rank, members: Sequence[int], group: Any = None) -> None:
    """The group has these processes in this order, by what it says and by the data that it moves."""
    group, me, size = group or rank.world, members.index(rank.index), len(members)
    rank.expect_equal("the group's rank and size", (group.rank(), group.size()), (me, size))
    rank.expect_equal("get_rank() and get_world_size()", (dist.get_rank(group), dist.get_world_size(group)), (me, size))
    if (group.rank(), group.size()) != (me, size):
        return
    values = marks_of(members)
    total, first, mine = (values[me : me + 1].to(rank.device, copy=True) for _ in range(3))
    with rank.promptly("collectives of the new group"):
        dist.all_reduce(total, group=group)
        dist.broadcast(first, group=group, group_src=0)
        gathered = internals.wait_tensor(internals.functional.all_gather_into_tensor(mine, size, group.group_name))
        rank.expect_tensor("all_reduce", total, values.sum(0, keepdim=True))
        rank.expect_tensor("broadcast from rank 0", first, values[:1])
        rank.expect_tensor("the functional all_gather", gathered, values)


def _lose(rank: Rank, victim: int, signal_number: signal.Signals) -> list[int]:
    rank.meet()
    if rank.index == victim:
        rank.become_victim(signal_number)
    return [index for index in range(rank.size) if index != victim]


def _fail_for_lack_of_a_peer(rank: Rank) -> None:
    def reduce() -> None:
        dist.all_reduce(torch.ones(1, device=rank.device))
        await_failure(rank, rank.world)

    internals.set_timeout(rank.world, rank.device, 0.5)
    with rank.promptly("all_reduce with a peer dead", 0.5):
        rank.expect_error("all_reduce with a peer dead", reduce)
    internals.set_timeout(rank.world, rank.device, 600)


@clause(
    "ELASTIC-1",
    MUST,
    rule="After _reconfigure, ranks are the positions of the handles, and collectives span exactly those processes.",
    why="A group that keeps its old rank or size averages by the wrong count, and gathers into the wrong places.",
    fix="Make a new communicator for each uuid, and report its rank and size from the backend.",
    needs=["reconfigure"],
    ranks=2,
    cases=_where_torch_has("_reconfigure"),
    bare=True,
)
def membership(rank: Rank) -> None:
    _join(rank)
    rank.expect_equal("_supports_reconfigure()", _dist._supports_reconfigure(), True)
    everyone, half = list(range(rank.size)), rank.size // 2
    # The last rank joins late. Then the ranks are reversed, fall into two groups, and come together again.
    lives = [[everyone[:-1]], [everyone], [everyone[::-1]], [everyone[:half], everyone[half:]], [everyone]]
    for number, groups in enumerate(lives):
        members = next((each for each in groups if rank.index in each), groups[0])
        _reconfigure(rank, 10 * number + groups.index(members), members)
        if rank.index in members:
            _check_members(rank, members)
        rank.meet()
    handles = _handles(rank, everyone)
    _dist._reconfigure(100, set(handles)).wait()
    chosen = rank.exchange(dist.get_rank())
    if rank.expect_equal("the ranks that a set of handles gets", sorted(chosen), everyone):
        _check_members(rank, sorted(everyone, key=chosen.__getitem__))
    rank.meet()


@clause(
    "ELASTIC-2",
    MUST,
    rule="_reconfigure gives a working group after an abort, and waits for no peer that is killed or stopped.",
    why="Recovering from these is what it is for. Closing the old communicator in good order would wait for the dead.",
    fix="Abort the old communicator, and clear the error state for the new one.",
    needs=["reconfigure"],
    ranks=2,
    cases=_where_torch_has("_reconfigure", grid(after=("killed", "stopped", "abort"))),
    quick=1,
    bare=True,
)
def recovery(rank: Rank, after: str) -> None:
    _join(rank, host=rank.size - 1)
    members = list(range(rank.size))
    _reconfigure(rank, 1, members)
    _check_members(rank, members)
    if after == "abort":
        rank.meet()
        internals.backend_of(rank.world, rank.device).abort()
    else:
        members = _lose(rank, 0, signal.SIGKILL if after == "killed" else signal.SIGSTOP)
        if after == "killed":
            _fail_for_lack_of_a_peer(rank)
    _reconfigure(rank, 2, members)
    _check_members(rank, members)
    rank.meet(members)


@clause(
    "ELASTIC-3",
    MUST,
    rule="_reconfigure refuses a uuid that was used before, and handles that lack the caller's or have one twice.",
    why="The ranks would read the addresses of an earlier communicator, or disagree on who is who, and hang.",
    fix="Claim the uuid in the store, and check the handles, before the old communicator is touched.",
    needs=["reconfigure"],
    cases=_where_torch_has("_reconfigure"),
    bare=True,
)
def refusals(rank: Rank) -> None:
    _join(rank)
    _reconfigure(rank, rank.index, [rank.index])
    handles, short = _handles(rank, range(rank.size)), datetime.timedelta(seconds=1)
    mine = handles.pop(rank.index)

    def attempt(uuid: int, given: list[str]) -> None:
        _dist._reconfigure(uuid, given, timeout=short).wait()

    for what, uuid, given in (
        ("a used uuid", rank.index, [mine]),
        ("handles that lack the caller's", rank.size + rank.index, handles[:1]),
        ("a handle twice", 2 * rank.size + rank.index, [mine, mine]),
        ("text that is no handle", 3 * rank.size + rank.index, [mine, "nonsense"]),
    ):
        with rank.promptly(f"_reconfigure with {what}"):
            error = rank.expect_error(f"_reconfigure with {what}", functools.partial(attempt, uuid, given))
        if error is not None and what == "a used uuid":
            rank.expect("already used" in str(error), "the error", "says 'already used'", error)
    _check_members(rank, [rank.index])
    rank.meet()


@clause(
    "ELASTIC-4",
    SHOULD,
    rule="After _reconfigure, get_process_group_ranks lists the new ranks, and new_group works with a late joiner.",
    why="Device meshes are built on both, and a joiner has made fewer groups than the others.",
    fix="Renew torch's table of the default group's ranks, and agree on its count of groups.",
    needs=["reconfigure"],
    ranks=2,
    cases=_where_torch_has("_reconfigure"),
    bare=True,
)
def bookkeeping(rank: Rank) -> None:
    everyone = list(range(rank.size))
    _join(rank)
    _reconfigure(rank, 1, everyone[:-1])
    if not rank.is_last:
        rank.expect_equal("get_process_group_ranks", dist.get_process_group_ranks(rank.world), everyone[:-1])
        dist.destroy_process_group(dist.new_group(everyone[:-1], **rank.group_options()))
    if any(rank.exchange(bool(rank.failures))):
        return
    _reconfigure(rank, 2, everyone)
    with rank.promptly("new_group with a late joiner", seconds=rank.scaled(5)):
        group = dist.new_group(everyone, **rank.group_options())
    _check_members(rank, everyone, group)
    rank.meet()


@clause(
    "ELASTIC-5",
    MUST,
    rule="shrink_group gives a working group of the other ranks, and waits for no excluded one, alive or dead.",
    why="Excluded ranks must not take part, and are usually dead.",
    fix="Connect the remaining ranks afresh or with the library's own call, and close the parent without its peers.",
    needs=["shrink"],
    ranks=2,
    cases=_where_torch_has(
        "shrink_group",
        [
            {"group": "default", "peer": "killed", "flag": "abort"},
            {"group": "default", "peer": "stopped", "flag": "default"},
            {"group": "subgroup", "peer": "idle", "flag": "default", "ranks": 3},
        ],
    ),
    quick=1,
    bare=True,
)
def shrinking(rank: Rank, group: str, peer: str, flag: str, ranks: int = 2) -> None:
    rank.keep(store := rank.new_store(host=rank.size - 1))
    rank.init_process_group(store, device_id=rank.device if rank.has_streams else None)
    # In the subgroup, ranks differ from the global ones.
    members = list(range(group == "subgroup", rank.size))
    parent = dist.new_group(members, **rank.group_options()) if group == "subgroup" else rank.world
    if rank.index in members:
        _check_members(rank, members, parent)
    alive = list(range(rank.size))
    if peer != "idle":
        alive = _lose(rank, members[0], signal.SIGKILL if peer == "killed" else signal.SIGSTOP)
    if rank.index in members[1:]:
        with rank.promptly(f"shrink_group with the excluded rank {peer}", seconds=rank.scaled(5)):
            child = _dist.shrink_group([0], parent, _c10d.SHRINK_ABORT if flag == "abort" else _c10d.SHRINK_DEFAULT)
        rank.expect_equal("whether it is the default group", child is rank.world, group == "default")
        if group == "subgroup":
            rank.expect_equal("get_process_group_ranks", dist.get_process_group_ranks(child), members[1:])
        _check_members(rank, members[1:], child)
    rank.meet(alive)


@clause(
    "ELASTIC-6",
    MUST,
    rule="A DistributedDataParallel that is made after the members have changed averages over the new ones.",
    why="It reads the size in C++. A stale one scales every gradient wrongly, and nothing raises.",
    fix="Report the new size to C++ too, not only to Python.",
    ranks=2,
    cases=[
        *_where_torch_has("_reconfigure", grid(by=(Choice("reconfigure", ["reconfigure"]),))),
        *_where_torch_has("shrink_group", grid(by=(Choice("shrink", ["shrink"]),))),
    ],
    preload=PARALLELISM,
    quick=0,
    deadline=DEADLINE,
    bare=True,
)
def training(rank: Rank, by: str) -> None:
    everyone = list(range(rank.size))
    if by == "reconfigure":
        _join(rank)
        _reconfigure(rank, 1, everyone)
        _check_gradient(rank, everyone)
        _reconfigure(rank, 2, everyone[1:])
    else:
        rank.init_process_group(device_id=rank.device if rank.has_streams else None)
        _check_gradient(rank, everyone)
        rank.meet()
        if rank.index:
            _dist.shrink_group([0])
    if rank.index:
        _check_gradient(rank, everyone[1:])
    rank.meet()


def gradient_of(member: int) -> float:
    return 12.0 * (member % 4 + 1)


def _check_gradient(rank: Rank, members: Sequence[int]) -> None:
    layer = torch.nn.Linear(1, 1, bias=False).to(rank.device)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    model(torch.tensor([gradient_of(rank.index)], device=rank.device)).backward()
    assert layer.weight.grad is not None
    mean = sum(map(gradient_of, members)) / len(members)
    rank.expect_tensor("the gradient", layer.weight.grad, torch.tensor([[mean]]), 1e-3)
