"""Values: each operation by dtype, reduction, size, root and number of ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..kit import internals, oracle
from ..kit.arranging import ArrangedCall, Memory
from ..kit.buffers import Buffer, poison
from ..kit.call import Call, expect_usable, verify_or_refuse
from ..kit.comparison import raw_bytes
from ..kit.operations import BASIC_OPS, DATA_OPS, OPERATIONS, REDUCING_OPS, ROOTED_OPS
from ..kit.rank import Rank
from ..model import MUST, SHOULD, Choice, clause, grid

_BASIC_REDUCING = [op for op in BASIC_OPS if op in REDUCING_OPS]
_BASIC_MOVING = [op for op in BASIC_OPS if op not in REDUCING_OPS]
_MOVING = [op for op in DATA_OPS if op not in REDUCING_OPS]
_MODES = ("sync", "async")
_SIZES = {
    "1_to_16": range(1, 17),
    "17_to_65": range(17, 66),
    "powers_of_two": [2**power + step for power in (7, 8, 10, 12, 14, 16) for step in (-1, 0, 1)],
}


def _has_mode(op: str, mode: str, **_: object) -> bool:
    return mode == "async" or OPERATIONS[op].returns != "tensors"


@clause(
    "VAL-1",
    MUST,
    rule="Every operation gives the right result on contiguous float32 and int64 tensors, with SUM, MIN and MAX.",
    why="This is the core, which a backend may not refuse. New torch releases route old calls to new methods.",
    fix="Implement the backend method that the failing form reaches on this torch release.",
    cases=grid(_has_mode, op=REDUCING_OPS, dtype=oracle.CORE_DTYPES, reduction=oracle.CORE_REDUCTIONS, mode=_MODES)
    + grid(_has_mode, op=_MOVING, dtype=oracle.CORE_DTYPES, mode=_MODES),
)
def core(rank: Rank, op: str, dtype: str, mode: str, reduction: str = "sum") -> None:
    first = Call(rank, op, dtype=dtype, reduction=reduction)
    calls = [first, first.again()]
    if mode == "sync" and "input" in OPERATIONS[op].takes:  # A backend may work on a copy of a view, and so spare it.
        calls.append(Call(rank, op, dtype=dtype, reduction=reduction, input_layout="whole", output_layout="whole"))
    for call in calls:
        if mode == "sync":
            call.run()
        else:
            call.wait(call.start())
        call.check()


@clause(
    "VAL-2",
    MUST,
    rule="Every operation is right in groups of one, two and three ranks.",
    why="Algorithms have special paths for one rank and for sizes that are no power of two.",
    fix="With one rank, still copy the input to the output. Use ranks of the group, not global ranks.",
    cases=grid(lambda op, ranks: ranks >= op.ranks, op=DATA_OPS, ranks=(1, 2, 3)),
)
def group_sizes(rank: Rank, op: str, ranks: int) -> None:
    if (group := rank.subgroup(ranks)) is not None:
        Call(rank, op, group=group).verify()


@clause(
    "VAL-3",
    MUST,
    rule="A rooted operation is right for every root.",
    why="Tests that use only root 0 miss a root that is ignored.",
    fix="Pass the root on. It is a rank of the group.",
    cases=grid(op=ROOTED_OPS),
)
def roots(rank: Rank, op: str) -> None:
    for root in range(rank.size):
        Call(rank, op, root=root, seed=root).verify()
        rank.made_progress()


@clause(
    "VAL-4",
    MUST,
    rule="Every operation is right at every size from 1 to 65 elements, and around powers of two.",
    why="Vector tails, chunking and small-message paths go wrong at single sizes.",
    fix="Look at how the failing size is split into chunks, vectors or ranks' shares.",
    cases=grid(op=BASIC_OPS, sizes=_SIZES),
    quick=3,
    deadline=60,
)
def sizes(rank: Rank, op: str, sizes: str) -> None:
    for size in _SIZES[sizes]:
        (call := Call(rank, op, shape=(size,), seed=size)).verify_once()
        if size % 16 == 1:  # A repeat at every size would cost too much.
            call.verify_a_repeat()


@clause(
    "VAL-5",
    MUST,
    rule="Every operation is right on a message of a few megabytes.",
    why="Large messages take other protocols, and outgrow socket buffers and staging slots.",
    fix="Check the path that splits a message, and its last, shorter piece.",
    cases=grid(op=BASIC_OPS),
    quick=2,
    deadline=60,
)
def large(rank: Rank, op: str) -> None:
    one_share = op in ("all_reduce", "broadcast", "reduce", "send_recv", "batch_isend_irecv")
    Call(rank, op, shape=((2**20 if one_share else 2**18) + 3,)).verify()


@clause(
    "VAL-6",
    MUST,
    rule="An operation on tensors with no elements succeeds, and the next one is right.",
    why="Uneven sharding makes empty shards, and libraries often reject a null pointer or a count of 0.",
    fix="Skip the transfer on every rank alike, and still return a work that completes.",
    cases=grid(op=DATA_OPS),
)
def empty(rank: Rank, op: str) -> None:
    Call(rank, op, shape=(0,)).verify()
    Call(rank, op, shape=(2, 0)).verify()
    Call(rank, op, seed=1).verify()


@clause(
    "VAL-7",
    MUST,
    rule="An operation on 0-dimensional tensors is right or is refused.",
    why="A loss is such a tensor. Code that reads size(0) crashes on one.",
    fix="Count elements, not rows.",
    cases=grid(op=BASIC_OPS),
)
def scalars(rank: Rank, op: str) -> None:
    verify_or_refuse(Call(rank, op, shape=()))


def _is_optional(dtype: str, reduction: str, **_: object) -> bool:
    return oracle.is_defined(reduction, dtype) and not oracle.is_core(dtype, reduction)


@clause(
    "VAL-8",
    MUST,
    rule="A reduction outside the core is right to the byte, or all ranks refuse it before anything is written.",
    why="Backends have summed bool as uint8, misread PREMUL_SUM's factor, and raised with the sum left in the tensor.",
    fix="Check dtype and reduction before the first transfer. On bool, SUM and MAX are OR; PRODUCT and MIN are AND. "
    "Integer AVG truncates towards zero.",
    cases=grid(_is_optional, op=_BASIC_REDUCING, dtype=oracle.DTYPES, reduction=(*oracle.REDUCTIONS, "premul_sum")),
)
def optional_reductions(rank: Rank, op: str, dtype: str, reduction: str) -> None:
    verify_or_refuse(Call(rank, op, dtype=dtype, reduction=reduction, shape=(3, 11)))


@clause(
    "VAL-9",
    MUST,
    rule="An operation that only moves data keeps every bit of every dtype, or all ranks refuse the dtype.",
    why="Quantised weights and packed metadata travel as arbitrary bit patterns, NaN payloads among them.",
    fix="Move bytes. Do not convert, and do not emulate a copy by adding zeros.",
    cases=grid(op=_BASIC_MOVING, dtype=oracle.DTYPES),
)
def bit_patterns(rank: Rank, op: str, dtype: str) -> None:
    element: torch.dtype = getattr(torch, dtype)

    def any_bits(member: int, part: int, shape: Sequence[int]) -> torch.Tensor:
        generator = torch.Generator().manual_seed(rank.seed + 1000 * member + part)
        count = torch.Size(shape).numel()
        bits = torch.randint(2 if dtype == "bool" else 256, (count, element.itemsize), generator=generator)
        if dtype != "bool":
            bits[0], bits[1], bits[1, -1] = 0xFF, 0, 0x80  # As floats: a NaN with a payload, and minus zero.
        return bits.to(torch.uint8).view(element).view(tuple(shape))

    call = Call(rank, op, dtype=dtype, shape=(33,), data=any_bits)
    verify_or_refuse(call)
    if "refused" not in rank.notes:
        for result, expected in zip(call.results, call.expected, strict=True):
            assert expected is not None
            rank.expect_tensor(f"the bytes of a result of {op}", raw_bytes(result.cpu()), raw_bytes(expected))


@clause(
    "VAL-10",
    SHOULD,
    rule="Every operation supports bool, int8, uint8, int32, float16, bfloat16 and float64.",
    why="Mixed precision, masks and the object collectives use them.",
    fix="Map the dtype to the library's. An operation that only moves data can treat any dtype as bytes.",
    cases=grid(op=BASIC_OPS, dtype=[dtype for dtype in oracle.COMMON_DTYPES if dtype not in oracle.CORE_DTYPES]),
)
def common_dtypes(rank: Rank, op: str, dtype: str) -> None:
    Call(rank, op, dtype=dtype, reduction="max" if dtype == "bool" else "sum").verify()


@clause(
    "VAL-11",
    SHOULD,
    rule="AVG and PRODUCT are supported on float32, and the bitwise reductions on int64.",
    why="FSDP2 averages gradients with AVG.",
    fix="AVG is SUM and one division by the group's size. The others can be an all-gather and local arithmetic.",
    cases=grid(op=_BASIC_REDUCING, reduction=("avg", "product", *oracle.BITWISE)),
)
def common_reductions(rank: Rank, op: str, reduction: str) -> None:
    Call(rank, op, dtype="int64" if reduction in oracle.BITWISE else "float32", reduction=reduction).verify()


@clause(
    "VAL-12",
    MUST,
    rule="AVG, unless it is refused, divides once by the group's size at every element count and group size.",
    why="One backend divided twice at 1, 2, 4, 31 and 33 elements; another divided by the element count.",
    fix="Divide in exactly one place, by the size of this group.",
    cases=grid(op=("all_reduce", "reduce", "reduce_scatter_tensor"), sizes=_SIZES)
    + grid(op=_BASIC_REDUCING, ranks=(1, 2, 3)),
    quick=4,
    deadline=60,
)
def average(rank: Rank, op: str, sizes: str | None = None, ranks: int | None = None) -> None:
    if (group := rank.subgroup(ranks or rank.size)) is not None:
        for size in _SIZES[sizes] if sizes else (1, 7, 32):
            verify_or_refuse(Call(rank, op, group=group, reduction="avg", shape=(size,), seed=size))


@clause(
    "VAL-13",
    MUST,
    rule="AVG of float16 values is refused, or does not overflow when the average itself fits.",
    why="Summing first turns the average of 60000 and 60000 into infinity.",
    fix="Divide before the sum, or accumulate in float32.",
    ranks=2,
    cases=grid(op=_BASIC_REDUCING),
)
def average_overflow(rank: Rank, op: str) -> None:
    call = Call(rank, op, dtype="float16", reduction="avg", data=near_overflow)
    call.tolerance = 32 * rank.size  # One rounding for each rank, at this magnitude.
    verify_or_refuse(call)


def near_overflow(member: int, part: int, shape: Sequence[int]) -> torch.Tensor:
    return torch.full(tuple(shape), 60000 - 256 * (member % 64), dtype=torch.float16)


def _with_nan(member: int, part: int, shape: Sequence[int]) -> torch.Tensor:
    """Each member has NaN at positions of its own, and some positions have none."""
    positions = torch.arange(torch.Size(shape).numel())
    return (
        torch.where(positions % 7 == member % 6, torch.nan, positions + (member + part) % 512)
        .float()
        .view(tuple(shape))
    )


@clause(
    "VAL-14",
    MUST,
    rule="After MIN or MAX over values that include NaN, all ranks hold the same result.",
    why="Ranks that disagree on whether a gradient overflowed take different branches, and then hang.",
    fix="Reduce each element in one place, or in the same order everywhere.",
    ranks=2,
    cases=grid(op=("all_reduce", "all_reduce_coalesced"), reduction=("min", "max")),
)
def nan_agreement(rank: Rank, op: str, reduction: str) -> None:
    call = Call(rank, op, reduction=reduction, shape=(29,), data=_with_nan)
    call.run()
    mine = torch.cat(call.results).cpu()
    rank.expect_tensor(f"the result of {op}, against rank 0's", mine, torch.tensor(rank.exchange(mine.tolist())[0]))


@clause(
    "VAL-15",
    SHOULD,
    rule="A NaN on any rank gives NaN in the result of SUM, MIN and MAX, as in torch.minimum and torch.maximum.",
    why="Overflow checks reduce with MAX, and miss a NaN that the reduction drops.",
    fix="Compare so that NaN wins, whichever operand it is.",
    ranks=2,
    cases=grid(op=_BASIC_REDUCING, reduction=oracle.CORE_REDUCTIONS),
)
def nan_propagation(rank: Rank, op: str, reduction: str) -> None:
    Call(rank, op, reduction=reduction, shape=(29,), data=_with_nan).verify()


@clause(
    "VAL-16",
    SHOULD,
    rule="reduce leaves the tensors of the ranks other than the root unchanged.",
    why="A program that goes on using its contribution would read partial sums.",
    fix="Accumulate in scratch memory on the ranks other than the root.",
    ranks=2,
    cases=grid(reduction=("sum", "max", "avg"), size=(5, 4099)),
)
def reduce_keeps_inputs(rank: Rank, reduction: str, size: int) -> None:
    for layout in "contiguous", "whole":
        call = Call(rank, "reduce", reduction=reduction, shape=(size,), input_layout=layout, output_layout=layout)
        if call.me != call.root:
            call.expected[0] = call.data(call.me)
        verify_or_refuse(call)


def _split(pattern: str, sender: int, receiver: int) -> int:
    """How many rows the sender has for the receiver."""
    return {
        "equal": 2,
        "uneven": 1 + (2 * sender + receiver) % 4,
        "some_zero": (sender + 2 * receiver) % 3,
        "one_silent": 0 if 0 in (sender, receiver) else 1 + sender,
        "all_zero": 0,
    }[pattern]


@clause(
    "VAL-17",
    MUST,
    rule="all_to_all_single honours split sizes, which count rows and may be uneven or zero.",
    why="Mixture-of-experts routing sends each peer a different number of tokens, often none.",
    fix="Multiply splits by the row's element count. An empty list means equal splits, for that side alone.",
    cases=grid(form=("eager", "functional"), splits=("equal", "uneven", "some_zero", "one_silent", "all_zero"))
    + grid(form=("default_input", "default_output"), splits=("equal",))
    + grid(form=("eager", "functional"), splits=("rotating",)),
)
def all_to_all_splits(rank: Rank, form: str, splits: str) -> None:
    for turn in range(4 if splits == "rotating" else 2):
        _all_to_all(rank, form, splits, turn)


def _all_to_all(rank: Rank, form: str, splits: str, turn: int) -> None:
    """Rotating splits change at every other turn, and the shapes of the tensors do not."""

    def rows(sender: int, receiver: int) -> torch.Tensor:
        seed = rank.seed + (turn * rank.size + sender) * rank.size + receiver
        rotating = 1 + (sender + receiver + turn // 2) % rank.size
        count = rotating if splits == "rotating" else _split(splits, sender, receiver)
        return oracle.values((count, 3), torch.float32, seed, "max", rank.size)

    sent = [rows(rank.index, peer) for peer in range(rank.size)]
    received = [rows(peer, rank.index) for peer in range(rank.size)]
    input_splits, output_splits = [len(piece) for piece in sent], [len(piece) for piece in received]
    source, expected = torch.cat(sent).to(rank.device), torch.cat(received)
    output = Buffer(poison(expected.shape, expected.dtype), rank.device)
    if form == "functional":
        name = rank.world.group_name
        result = internals.wait_tensor(
            internals.functional.all_to_all_single(source, output_splits, input_splits, name)
        )
    else:
        result = output.tensor
        dist.all_to_all_single(
            result,
            source,
            None if form == "default_output" else output_splits,
            None if form == "default_input" else input_splits,
        )
    rank.expect_tensor("the output", result, expected)
    rank.expect_equal("bytes written outside the output", output.damaged_guard_bytes(), 0)


def _reshaped_call(rank: Rank, form: str, columns: int = 2, **choices: Any) -> Call:
    """A call whose tensors have shapes that torch's documentation allows, other than the usual ones."""
    call = Call(rank, "barrier", **choices)
    me, everyone, group = call.me, range(call.size), call.group
    if form == "all_gather_uneven":
        source = call.input(call.data(me, 0, (me % 7 + 1, columns)))
        outputs = [call.output(call.data(peer, 0, (peer % 7 + 1, columns))) for peer in everyone]
        return call.instead(form, lambda: dist.all_gather(outputs, source, group))
    if form == "reduce_scatter_uneven":
        sources = [call.input(call.data(me, peer, (peer % 7 + 1, columns))) for peer in everyone]
        output = call.output(call.reduced(me, (me % 7 + 1, columns)))
        return call.instead(form, lambda: dist.reduce_scatter(output, sources, call.reduce_op, group))
    if form == "all_to_all_uneven":
        sources = [call.input(call.data(me, peer, (_split("some_zero", me, peer), columns))) for peer in everyone]
        outputs = [call.output(call.data(peer, me, (_split("some_zero", peer, me), columns))) for peer in everyone]
        return call.instead(form, lambda: dist.all_to_all(outputs, sources, group))
    if form == "reduce_scatter_stacked":
        source = call.input(torch.stack([call.data(me, peer) for peer in everyone]))
        output = call.output(call.reduced(me))
        return call.instead(form, lambda: dist.reduce_scatter_tensor(output, source))
    stacked = torch.stack([call.data(peer) for peer in everyone])
    source, output = call.input(call.data(me)), call.output(stacked.flatten() if form == "all_gather_flat" else stacked)
    return call.instead(form, lambda: dist.all_gather_into_tensor(output, source))


_UNEVEN_FORMS = [Choice(f"{op}_uneven", ranks=2) for op in ("all_gather", "reduce_scatter", "all_to_all")]
_SHAPE_FORMS = grid(form=[*_UNEVEN_FORMS, "all_gather_stacked", "all_gather_flat", "reduce_scatter_stacked"])


@clause(
    "VAL-18",
    MUST,
    rule="Lists of uneven tensors, and stacked or flat single buffers, give the right result or are refused.",
    why="A backend that assumes equal sizes reads and writes past the end of the smaller tensors.",
    fix="Take each tensor's own element count, or check that they are equal.",
    cases=_SHAPE_FORMS + grid(form=_UNEVEN_FORMS, dtype=("int8", "bfloat16", "int64"), group=("world", "subgroup")),
    quick=6,
)
def other_shapes(rank: Rank, form: str, dtype: str = "float32", group: str = "world") -> None:
    if (chosen := rank.world if group == "world" else rank.renumbered()) is None:
        return
    for reduction in ("sum", "max", "avg") if form == "reduce_scatter_uneven" else ("sum",):
        for columns in (2, 20_000) if form in _UNEVEN_FORMS else (2,):
            verify_or_refuse(_reshaped_call(rank, form, columns, dtype=dtype, reduction=reduction, group=chosen))


@clause(
    "VAL-19",
    SHOULD,
    rule="Lists of uneven tensors, and stacked or flat single buffers, are supported.",
    why="torch's documentation allows them, and NCCL takes them.",
    fix="Compare element counts instead of shapes. Pad uneven tensors, or send them one by one.",
    cases=_SHAPE_FORMS,
)
def other_shapes_supported(rank: Rank, form: str) -> None:
    for seed in range(2):
        _reshaped_call(rank, form, seed=seed).verify()


@clause(
    "VAL-20",
    MUST,
    rule="An operation whose input is part of its output, or the reverse, is right or is refused.",
    why="FSDP2 gathers in place. An all-to-all onto its own input overwrites rows that it has not sent yet.",
    fix="Detect the overlap and copy the input first.",
    ranks=2,
    cases=grid(op=("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"), size=(5, 30000)),
)
def aliasing(rank: Rank, op: str, size: int) -> None:
    def aliased_call(seed: int) -> Call:
        call = Call(rank, "barrier", shape=(size,), seed=seed)
        me, everyone = call.me, range(call.size)
        mine = torch.cat([call.data(me, peer) for peer in everyone])
        if op == "all_to_all_single":
            whole = call.in_place(mine, torch.cat([call.data(peer, me) for peer in everyone]))
            return call.instead(op, lambda: dist.all_to_all_single(whole, whole))
        if op == "all_gather_into_tensor":
            whole = call.in_place(mine, torch.cat([call.data(peer, peer) for peer in everyone]))
            return call.instead(op, lambda: dist.all_gather_into_tensor(whole, whole.chunk(call.size)[me]))
        pieces = [call.reduced(me) if peer == me else call.data(me, peer) for peer in everyone]
        whole = call.in_place(mine, torch.cat(pieces))
        return call.instead(op, lambda: dist.reduce_scatter_tensor(whole.chunk(call.size)[me], whole))

    for seed in range(6):  # The fault is a race.
        verify_or_refuse(aliased_call(seed))


@clause(
    "VAL-26",
    MUST,
    rule="A rank that lists one tensor for all of its outputs does not change what the other ranks receive.",
    why="`[tensor] * size` is a common slip. A backend that sends from its outputs then passes on overwritten blocks.",
    fix="Gather into memory of your own if outputs overlap, or refuse the call before anything is sent.",
    ranks=2,
    cases=grid(op=("all_gather", "all_to_all")),
    quick=0,
)
def repeated_output_on_one_rank(rank: Rank, op: str) -> None:
    # The fault is a race. It shows once a block is larger than a connection's buffers, and not always at two ranks.
    for seed in range(2):
        choices: dict[str, Any] = {"shape": (min(2**21, 2**25 // rank.size),), "seed": seed}
        if not rank.is_last:
            Call(rank, op, **choices).verify_once()
            continue
        try:
            ArrangedCall(rank, op, "repeated_output", Memory(), Memory(), repeats=False, **choices).run()
        except (RuntimeError, ValueError, TypeError) as error:  # Its peers are still waiting.
            rank.note_refusal(error)
            Call(rank, op, **choices).verify_once()


@clause(
    "VAL-21",
    MUST,
    rule="PREMUL_SUM with a tensor as its factor is right or is refused.",
    why="A backend read a bfloat16 factor as another type.",
    fix="Read the factor in the dtype that it has.",
    cases=grid(op=("all_reduce", "reduce_scatter_tensor"), dtype=oracle.FLOATS),
)
def premul_tensor(rank: Rank, op: str, dtype: str) -> None:
    call = Call(rank, op, dtype=dtype, reduction="premul_sum")
    call.reduce_op = internals.premul_sum(torch.full((1,), oracle.PREMUL_FACTOR, dtype=call.dtype, device=rank.device))
    verify_or_refuse(call)


@clause(
    "VAL-22",
    MUST,
    rule="all_reduce of a sparse tensor gives the sum, also when the ranks' indices differ or one rank has none.",
    why="DDP reduces the gradients of sparse embeddings this way.",
    fix="Gather every rank's indices and values, add them and coalesce.",
    needs=["sparse"],
    cases=grid(indices=("overlapping", "one_empty"), mode=_MODES),
)
def sparse(rank: Rank, indices: str, mode: str) -> None:
    def dense(member: int) -> torch.Tensor:
        values = oracle.values((rank.size + 2, 3), torch.float32, rank.seed + member, "sum", rank.size)
        rows = [] if indices == "one_empty" and member == 0 else [0, member + 1]
        return torch.zeros_like(values).index_copy(0, torch.tensor(rows, dtype=torch.int64), values[rows])

    tensor = dense(rank.index).to_sparse(1).to(rank.device)
    if work := dist.all_reduce(tensor, async_op=mode == "async"):
        work.wait()
    rank.expect_tensor("the sum", tensor.to_dense(), oracle.reduce([dense(m) for m in range(rank.size)], "sum"))
    expect_usable(rank)
