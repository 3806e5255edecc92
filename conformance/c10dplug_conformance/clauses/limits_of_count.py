"""How many: calls in a row, calls at once, and groups."""

from __future__ import annotations

import random
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ..kit.call import Call, expect_usable
from ..kit.operations import DATA_OPS, OPERATIONS
from ..kit.rank import Rank
from ..kit.waiting import stay_away
from ..model import MUST, Choice, clause, grid

_TRAFFIC = {
    "collectives": (
        *("all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "reduce_scatter_tensor"),
        *("all_to_all_single", "gather", "scatter"),
    ),
    "messages": ("send_recv",) * 4,
    "batches": ("batch_isend_irecv",),
}
_COMMONEST = "all_reduce", "broadcast", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"
_ELEMENTS = 1, 1, 3, 3, 40, 1100
_ABOVE_16_KIB = 2049
_PAST_10_BITS, _PAST_16_BITS = 1100, 66_000
_MESSAGES, _BATCHES = (Choice(name, ["p2p"], ranks=2) for name in ("messages", "batches"))


def _small(member: int, part: int, shape: Sequence[int]) -> torch.Tensor:
    return torch.arange(torch.Size(shape).numel()).view(tuple(shape)) + 10_000 * member + 1_000_000 * part + 1


class _Repeatable:
    """Every one of these operations is linear, so one call serves again with its inputs multiplied."""

    def __init__(self, rank: Rank, op: str, numel: int, group: dist.ProcessGroup | None = None) -> None:
        self._call = call = Call(rank, op, group=group, dtype="int64", shape=(numel,), data=_small)
        sources = call.inputs if "input" in call.operation.takes else call.outputs
        self._sources = [(buffer.tensor, buffer.tensor.clone()) for buffer in sources]
        self._expected = [None if expected is None else expected.to(rank.device) for expected in call.expected]

    def verify(self, factor: int) -> None:
        call = self._call
        for tensor, original in self._sources:
            torch.mul(original, factor, out=tensor)
        call.run()
        for result, expected in zip(call.results, self._expected, strict=True):
            if expected is not None and not torch.equal(result, expected * factor):
                call.rank.expect_tensor(f"the result of {call.name} in call {factor}", result, expected * factor)


@clause(
    "VAL-25",
    MUST,
    rule="Calls in a row on the same tensors are each right, even hundreds of them.",
    why="Training repeats its calls. Counters wrap, and whatever is cached by address goes stale.",
    fix="Read the tensors afresh in every call, and let sequence numbers wrap correctly.",
    cases=grid(op=_COMMONEST) + grid(op=[op for op in DATA_OPS if op not in _COMMONEST]),
    quick=0,
    deadline=120,
)
def repeated(rank: Rank, op: str) -> None:
    call = _Repeatable(rank, op, 15)
    for factor in range(1, 261 if op in _COMMONEST else 4):  # More than a byte can count.
        call.verify(factor)


@clause(
    "LIM-2",
    MUST,
    rule="Thousands of calls in a row, of mixed sizes, are each right.",
    why="A sequence number of 10 bits wrapped, and two small messages that were 1,024 apart were confused.",
    fix="Make sequence numbers wide enough for everything that can be outstanding, and compare them modulo the width.",
    cases=grid(traffic=("collectives", _MESSAGES, _BATCHES), past=("10_bits", Choice("16_bits", large=True))),
    quick=0,
    deadline=120,
)
def long_runs(rank: Rank, traffic: str, past: str) -> None:
    """A library may count for the group, or for each operation."""
    ops = _TRAFFIC[traffic]
    if past == "16_bits":
        _long_run(rank, rank.world, ops, _PAST_16_BITS // len(ops))
    elif traffic != "collectives":
        _long_run(rank, rank.world, ops, _PAST_10_BITS)
    else:  # Two ranks are enough for the counts of each operation, and much faster.
        _long_run(rank, rank.world, ops, _PAST_10_BITS // len(ops))
        if (pair := rank.subgroup(min(2, rank.size))) is not None:
            _long_run(rank, pair, ops, _PAST_10_BITS)


def _long_run(rank: Rank, group: dist.ProcessGroup, ops: Sequence[str], times: int) -> None:
    draw, order = random.Random(rank.seed), list(ops) * times
    calls = {(op, numel): _Repeatable(rank, op, numel, group) for op in ops for numel in _ELEMENTS}
    draw.shuffle(order)
    for factor, op in enumerate(order, 1):
        calls[op, draw.choice(_ELEMENTS)].verify(factor)
        if factor % _PAST_10_BITS == 0:
            rank.made_progress()


@clause(
    "LIM-11",
    MUST,
    rule="Two small calls are each right, however many large ones lie between them.",
    why="Small messages shared a slot by a number of 10 bits, which the large ones between them counted too.",
    fix="Free a slot when its message has been delivered, whatever path later messages take.",
    ranks=2,
    cases=grid(op=[OPERATIONS[op].name for op in ("all_reduce", "broadcast", "send_recv")]),
    quick=0,
    deadline=120,
)
def small_calls_far_apart(rank: Rank, op: str) -> None:
    if (pair := rank.subgroup(2)) is not None:
        small, large = (_Repeatable(rank, op, numel, pair) for numel in (3, _ABOVE_16_KIB))
        calls = [small, *(call for distance in (64, 256, 1024) for call in (*[large] * (distance - 1), small))]
        for factor, call in enumerate(calls, 1):
            call.verify(factor)


def _numbered(rank: Rank, member: int, count: int) -> list[torch.Tensor]:
    """Tensors of mixed sizes, which all differ."""
    draw = random.Random(rank.seed)
    return [torch.arange(draw.choice(_ELEMENTS[:-1])) + 100 * number + member for number in range(count)]


@clause(
    "LIM-3",
    MUST,
    rule="More than a thousand collectives or messages can be pending, and as many tensors can be in one batch or "
    "coalesced call.",
    why="Queues, slots and tables of a fixed size overflow, and their oldest entries are overwritten.",
    fix="Let queues grow, or hold back what the library has no room for until it has.",
    ranks=2,
    cases=grid(
        many=(
            *("pending_collectives", "coalesced_tensors", Choice("batch_members", ["p2p"])),
            *(Choice(name, ["p2p"]) for name in ("pending_sends", "pending_receives")),
            Choice("pending_tags", ["p2p", "tags", "concurrent-p2p"]),
        )
    ),
    quick=0,
    deadline=120,
)
def many_at_once(rank: Rank, many: str) -> None:
    expect_usable(rank)
    everyone = [_numbered(rank, member, _PAST_10_BITS) for member in range(rank.size)]
    tensors = [tensor.to(rank.device, copy=True) for tensor in everyone[rank.index]]
    if rank.index == (0 if many == "pending_receives" else 1):
        stay_away(Call(rank, "barrier"), "issued")
    if many in ("pending_collectives", "coalesced_tensors"):
        expected = [sum(shares[1:], shares[0]) for shares in zip(*everyone, strict=True)]
        if many == "coalesced_tensors":
            works = [dist.all_reduce_coalesced(tensors, async_op=True)]
        else:
            works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    else:
        expected, works = everyone[0 if rank.index == 1 else rank.index], _messages(rank, many, tensors)
    rank.post("issued")
    for work in works:
        work.wait()
    rank.expect_tensor(f"the {len(tensors)} tensors, joined", torch.cat(tensors), torch.cat(expected))


def _messages(rank: Rank, many: str, tensors: list[torch.Tensor]) -> list[dist.Work]:
    """From rank 0 to rank 1."""
    if rank.index > 1:
        return []
    start, peer = (dist.irecv, 0) if rank.index else (dist.isend, 1)
    if many == "batch_members":
        return dist.batch_isend_irecv([dist.P2POp(start, tensor, peer) for tensor in tensors])
    if many == "pending_tags":
        return [start(tensor, peer, tag=tag) for tag, tensor in list(enumerate(tensors))[:: -1 if rank.index else 1]]
    return [start(tensor, peer) for tensor in tensors]


@clause(
    "LIM-7",
    MUST,
    rule="Many groups stay apart, when they are alive together and when one follows another. A rank may destroy a "
    "group as soon as it has made it.",
    why="Jobs make a group for each expert or layer. An id of a few bits gives two of them the same channel.",
    fix="Give each group an id that is never reused while another has it, and free it when the group is destroyed.",
    ranks=2,
    cases=grid(groups=("alive", "unused", Choice("in_a_row", large=True))),
    quick=0,
    deadline=120,
)
def many_groups(rank: Rank, groups: str) -> None:
    pair = [rank.size - 2, rank.size - 1]
    if groups == "alive":  # Each communicator of an accelerator takes hundreds of megabytes.
        _verify_together(rank, [rank.new_group(pair) for _ in range(9 if rank.has_streams else 66)])
        return
    if groups == "unused":  # The first to have connected leaves while its peers are still at it.
        for _ in range(3 if rank.has_streams else 40):
            dist.destroy_process_group(rank.make_group(range(rank.size)))
        expect_usable(rank)
        return
    first = rank.new_group(pair)
    for _ in range(260):
        _verify_together(rank, [first, latest := rank.make_group(pair)])
        rank.meet()
        if latest is not None:
            dist.destroy_process_group(latest)
        rank.made_progress()


def _verify_together(rank: Rank, groups: list[dist.ProcessGroup | None]) -> None:
    """Without streams the two ranks take the groups in opposite orders, so that a shared channel mixes them up."""
    calls = [Call(rank, "all_reduce", group=group, seed=seed) for seed, group in enumerate(groups) if group is not None]
    for call in calls:
        expect_usable(rank, call.group)
    for call, works in [(call, call.start()) for call in calls[:: -1 if rank.is_last and not rank.has_streams else 1]]:
        call.wait(works)
        call.check()
