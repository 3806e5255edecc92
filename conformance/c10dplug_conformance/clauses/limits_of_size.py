"""Numbers that say how large or how long something is, at their edges and across the widths of integers."""

from __future__ import annotations

import datetime
import os
import time

import torch
import torch.distributed as dist

from ..kit import internals, oracle
from ..kit.bulk import BULK_OPS, LIST_OPS, WHOLE_OPS, BulkCall
from ..kit.call import Call, expect_usable, verify_or_refuse
from ..kit.operations import COALESCED_OPS, OPERATIONS, REDUCING_OPS
from ..kit.rank import Rank
from ..kit.waiting import stay_away, warm_up
from ..model import MUST, Choice, clause, grid
from .point_to_point import blank, message

_BULK_OPS = [OPERATIONS[op].name for op in BULK_OPS]
_WIDENED_OPS = [op for op in REDUCING_OPS if not op.startswith("functional")]
_MIB = 2**20
_POWERS_OF_TWO = {
    "to_8MiB": [2**power + more for power in range(19, 24) for more in (0, 4)],
    "32MiB": [32 * _MIB + 4],
    "256MiB": [256 * _MIB + 4],
}
_LARGE = {"2GiB": (torch.float32, 2**29 + 4099), "4GiB": (torch.uint8, 2**32 + 4099)}
#: Each becomes negative, zero or a millisecond in some unit and width.
_TIMEOUTS = {
    "15_bits_of_s": datetime.timedelta(seconds=2**15),
    "16_bits_of_s": datetime.timedelta(seconds=2**16, milliseconds=1),
    "31_bits_of_us": datetime.timedelta(microseconds=2**31, milliseconds=1),
    "32_bits_of_us": datetime.timedelta(microseconds=2**32, milliseconds=1),
    "31_bits_of_ms": datetime.timedelta(milliseconds=2**31 + 1),
    "32_bits_of_ms": datetime.timedelta(milliseconds=2**32 + 1),
    "31_bits_of_s": datetime.timedelta(seconds=2**31),
}
_FACTORS = {"negative": -2.0, "zero": 0.0, "tiny": 2.0**-70, "huge": 2.0**70, "53_bits": 1 + 2.0**-40}


@clause(
    "LIM-1",
    MUST,
    rule="Tags that differ only in a high bit are told apart. One above 32,767 may be refused when the call is made, "
    "and the group then stays usable.",
    why="A library cut tags to 16 bits, so messages met the wrong receive with no error.",
    fix="Pass the whole tag on. If the library has a highest tag, refuse what is above it before anything is sent.",
    needs=["p2p", "tags", "concurrent-p2p"],
    ranks=2,
    cases=grid(bit=range(6, 31)),
    quick=2,
)
def high_tags(rank: Rank, bit: int) -> None:
    tags, works = [5, 5 + 2**bit, 2**bit - 1, 2 ** (bit + 1) - 1], {}
    received = {tag: blank(rank) for tag in tags}
    for tag in {0: tags, 1: tags[::-1]}.get(rank.index, []):
        try:
            sent = message(rank, 0, 1, number=tag)
            works[tag] = dist.irecv(received[tag], 0, tag=tag) if rank.index else dist.isend(sent, 1, tag=tag)
        except (RuntimeError, ValueError) as error:
            rank.note_refusal(error)
            rank.expect(tag >= 2**15, f"the tag {tag}", "accepted", rank.notes["refused"])
    expect_usable(rank)  # The backend's own traffic may have a tag too.
    by_sender, by_receiver = rank.exchange(sorted(works))[:2]
    if rank.expect_equal("the tags that the receiver accepts, against the sender's", by_receiver, by_sender):
        for tag, work in works.items():
            with rank.promptly(f"the message with tag {tag}"):
                work.wait()
            if rank.index:
                rank.expect_tensor(f"the message with tag {tag}", received[tag], message(rank, 0, 1, number=tag))


@clause(
    "LIM-4",
    MUST,
    rule="Every operation is right on exactly a power of two of bytes, and just above it, from 512 KiB to 8 MiB, "
    "and just above 32 MiB. Those that need no list of tensors on every rank are right just above 256 MiB too.",
    why="A message that fills its last slot, or needs one more, takes a path of its own. DDP's buckets hold 25 MiB.",
    fix="Check the last piece of a message that is cut up: when it is full, and when it holds one element.",
    cases=grid(op=_BULK_OPS, size=_POWERS_OF_TWO) + grid(op=LIST_OPS, size=("to_8MiB", "32MiB")),
    quick=0,
    deadline=120,
)
def powers_of_two(rank: Rank, op: str, size: str) -> None:
    sizes = _POWERS_OF_TWO[size]
    # Between two ranks each share is above half the size, and the largest needs little memory.
    is_for_two = size == "256MiB" or (size == "32MiB" and op not in WHOLE_OPS)
    group = rank.subgroup(min(2, rank.size)) if is_for_two else rank.world
    if group is None:
        return
    for nbytes in sizes:
        BulkCall(rank, op, group, torch.float32, nbytes // 4).verify()


@clause(
    "LIM-9",
    MUST,
    rule="A reduction that libraries compute in a wider dtype is right, or refused, on more than a million elements.",
    why="A wider copy of a large tensor is made in pieces, by code that no other reduction reaches.",
    fix="Cut each rank's block at the same places, and put each piece back where it came from.",
    cases=grid(op=_WIDENED_OPS, arithmetic=("float16_avg",)) + grid(op=("reduce_scatter",), arithmetic=("int16_sum",)),
    quick=0,
    deadline=120,
)
def widened(rank: Rank, op: str, arithmetic: str) -> None:
    dtype, reduction = arithmetic.split("_")
    rows = 2**19 // (rank.size if "scatter" in op else 1) + 33
    verify_or_refuse(Call(rank, op, dtype=dtype, reduction=reduction, shape=(rows, 2)))


@clause(
    "LIM-5",
    MUST,
    rule="An operation on more than 2 GiB, on more than 2^32 elements, or on a view that starts 4 GiB into its "
    "storage, is right or is refused.",
    why="Libraries have held counts and offsets in 32 bits, and then moved part of the data with no error.",
    fix="Use 64 bits for every count, offset and product of them, or cut the call into pieces.",
    ranks=2,
    cases=grid(op=_BULK_OPS, size=_LARGE) + grid(op=("all_reduce", "broadcast"), size=("far_view",)),
    large=True,
)
def beyond_32_bits(rank: Rank, op: str, size: str) -> None:
    dtype, numel = _LARGE.get(size, _LARGE["4GiB"])
    tensors = 1 if op in WHOLE_OPS else 2
    needed = 2 * tensors * numel * dtype.itemsize * 5 // 4
    if not all(rank.exchange(_memory(rank) >= needed)):
        rank.notes["not_run"] = f"needs {needed / 2**30:.0f} GiB of memory"
    elif (pair := rank.subgroup(2)) is not None:
        try:
            _far_view(rank, op, pair) if size == "far_view" else BulkCall(rank, op, pair, dtype, numel).verify()
        except (RuntimeError, ValueError) as error:
            is_out_of_memory = isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
            rank.notes["not_run" if is_out_of_memory else "refused"] = str(error).partition("\n")[0]
        refusals = rank.exchange("refused" in rank.notes, among=dist.get_process_group_ranks(pair))
        rank.expect(len(set(refusals)) == 1, "which ranks refused the call", "all or none", refusals)
        expect_usable(rank, pair)


def _memory(rank: Rank) -> int:
    if properties := getattr(torch.get_device_module(rank.device), "get_device_properties", None):
        return properties(rank.device).total_memory * (1 if rank.shares_device else 2)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _far_view(rank: Rank, op: str, pair: dist.ProcessGroup) -> None:
    call = Call(rank, op, group=pair, shape=(33,))
    view = torch.empty(2**30 + 64, device=rank.device)[-33:].copy_(call.results[0])
    dist.all_reduce(view, group=pair) if op == "all_reduce" else dist.broadcast(view, call.members[call.root], pair)
    call.check([view])


@clause(
    "LIM-6",
    MUST,
    rule="A timeout of hours, weeks or years does not end an operation early, however it is given.",
    why="Jobs pass a huge timeout to mean none. In 32 bits of milliseconds it becomes negative, or very short.",
    fix="Keep timeouts in 64 bits, and clamp them where the library takes fewer.",
    ranks=2,
    cases=grid(timeout=_TIMEOUTS),
    quick=1,
)
def long_timeouts(rank: Rank, timeout: str) -> None:
    group = rank.new_world(_TIMEOUTS[timeout].total_seconds())
    for turn, op in enumerate(rank.claimed([OPERATIONS["all_reduce"].name, OPERATIONS["send_recv"].name])):
        call = Call(rank, op, group=group)
        warm_up(call)
        if call.me == call.awaited:
            stay_away(call, f"waiting {turn}")
            # torch passes a group's timeout on as float32 seconds, after which that one wraps around to 204 ms.
            time.sleep(0.6 if timeout == "32_bits_of_ms" and not turn else 0.02)
        works = call.start()
        rank.post(f"waiting {turn}")
        for work in works:
            work.wait(_TIMEOUTS[timeout]) if rank.index % 2 == turn else work.wait()
        call.check()
    if "errors" in rank.capabilities:
        internals.set_timeout(group, rank.device, _TIMEOUTS[timeout].total_seconds())
    options = dist.AllreduceOptions()
    options.timeout = _TIMEOUTS[timeout]
    for in_the_options in False, True:
        call = Call(rank, "all_reduce", group=group, seed=in_the_options)
        time.sleep(0.1 * rank.is_last)
        group.allreduce(call.results, options).wait() if in_the_options else call.run()
        call.check()


@clause(
    "LIM-10",
    MUST,
    rule="The members of a coalesced call can have any sizes, in any order: empty, large, and more than 16 MiB in all. "
    "The call is right or is refused.",
    why="Coalesced calls are packed into a buffer of fixed size, by a loop that an empty or a large member can end.",
    fix="Skip empty members, and flush the buffer whenever the next member does not fit.",
    cases=grid(op=[OPERATIONS[op].name for op in COALESCED_OPS], members=("ragged",))
    + grid(op=("managed.all_reduce", "managed.all_gather", "managed.reduce_scatter"), members=("17MiB",)),
    quick=1,
    deadline=120,
)
def coalesced_members(rank: Rank, op: str, members: str) -> None:
    if members == "ragged":
        for lengths in (2, 0, 2), (0, 3, 1), (3, 1, 0), (70_000, 1, 5), (1, 70_000, 0, 5):
            verify_or_refuse(Call(rank, op, lengths=lengths))
    elif (pair := rank.subgroup(min(2, rank.size))) is not None:
        length = _MIB // (1 if op.endswith("all_reduce") else 2)
        verify_or_refuse(Call(rank, op, group=pair, lengths=(*[length] * 4, length // 4)))


@clause(
    "LIM-8",
    MUST,
    rule="Tensors of many dimensions, very uneven splits and any factor of PREMUL_SUM give the right result or are "
    "refused. A negative split, or a root that is valid only in its low 32 bits, raises.",
    why="Shapes, splits, factors and roots pass through fixed arrays and narrower types on their way to a library.",
    fix="Keep them in the width in which torch hands them over, and check them before narrowing.",
    cases=[
        *grid(number=("dimensions",), value=("9", "26", "64")),
        *grid(number=(Choice("split", ranks=2),), value=("256", "32768", "65536")),
        *grid(number=("factor",), value=_FACTORS),
        *grid(number=("third",), value=oracle.FLOATS),
        *grid(number=(Choice("negative_split", ranks=2), "root"), value=("invalid",)),
    ],
    quick=3,
)
def other_numbers(rank: Rank, number: str, value: str) -> None:
    if number == "dimensions":
        shape = (2, *[1] * (int(value) - 3), 3, 2)
        for op in "all_reduce", "broadcast", "all_gather_into_tensor", "all_to_all_single":
            verify_or_refuse(Call(rank, op, shape=shape))
    elif number == "split":
        verify_or_refuse(_one_long_split(rank, int(value)))
    elif number == "factor":
        verify_or_refuse(_premultiplied(rank, _FACTORS[value]))
    elif number == "third":
        call = _premultiplied(rank, 1 / 3, value)
        # The factor, each product and each sum round once, and the terms' magnitudes add up to 127 / 3 at most.
        call.tolerance = (rank.size + 2) * torch.finfo(call.dtype).eps / 2 * 127 / 3
        verify_or_refuse(call)
    else:
        with rank.promptly(f"a call with an invalid {number}"):
            rank.expect_error(f"a call with an invalid {number}", lambda: _call_with_invalid(rank, number))
        rank.meet()
        expect_usable(rank)


def _one_long_split(rank: Rank, rows: int) -> Call:
    """Each rank sends a little more than that to the next, and one row to the others."""
    call = Call(rank, "barrier", reduction="max")

    def block(sender: int, receiver: int) -> torch.Tensor:
        return call.data(sender, receiver, (rows + 1 + sender if receiver == (sender + 1) % call.size else 1,))

    sent, received = ([block(*(call.me, peer)[::step]) for peer in range(call.size)] for step in (1, -1))
    source, output = call.input(torch.cat(sent)), call.output(torch.cat(received))
    splits = [len(piece) for piece in received], [len(piece) for piece in sent]
    return call.instead("all_to_all_single", lambda: dist.all_to_all_single(output, source, *splits))


def _premultiplied(rank: Rank, factor: float, dtype: str = "float64") -> Call:
    call = Call(rank, "barrier", dtype=dtype)
    shares = [oracle.values((33,), torch.int8, rank.seed + each, "sum", call.size, each) for each in range(call.size)]
    expected = oracle.reduce(shares, "sum").double() * factor
    tensor = call.in_place(shares[call.me].to(call.dtype), expected.to(call.dtype))
    return call.instead("all_reduce", lambda: dist.all_reduce(tensor, internals.premul_sum(factor)))


def _call_with_invalid(rank: Rank, number: str) -> None:
    source, output = (torch.ones(2 * rank.size, device=rank.device) for _ in range(2))
    if number == "root":
        options = dist.BroadcastOptions()
        options.rootRank = 2**32
        rank.world.broadcast([source], options).wait()
    else:
        splits = [-1, 5, *[2] * (rank.size - 2)]
        dist.all_to_all_single(output, source, splits, splits)
