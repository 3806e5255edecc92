"""Arguments that are wrong on their face. Each gets an error, never a crash, and leaves the group usable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ..kit.buffers import Buffer, poison
from ..kit.call import Call, expect_usable, verify_or_refuse
from ..kit.operations import BASIC_OPS, COALESCED_OPS, REDUCING_OPS
from ..kit.rank import Rank
from ..model import MUST, Choice, clause, grid

_FIX = "Check it when the call is made, before anything is sent or a sequence number is used."


class _Arguments:
    """Makes guarded tensors, and checks afterwards that none was written."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._buffers: list[Buffer] = []

    def tensor(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        content = poison(shape, dtype) if len(self._buffers) % 2 else torch.ones(shape, dtype=dtype)
        self._buffers.append(Buffer(content, self._rank.device))
        return self._buffers[-1].tensor

    def tensors(self, count: int, *shape: int, dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
        return [self.tensor(*shape, dtype=dtype) for _ in range(count)]

    def expect_refused(self, what: str, action: Callable[[], Any]) -> None:
        def issue_and_wait() -> None:
            if isinstance(work := action(), dist.Work):
                work.wait()

        with self._rank.promptly(what):
            self._rank.expect_error(what, issue_and_wait)
        untouched = all(buffer.is_untouched() for buffer in self._buffers)
        self._rank.expect(untouched, f"the tensors and their surroundings after {what}", "unchanged", "written to")
        self._rank.meet()
        with self._rank.promptly("an all_reduce after the error"):
            expect_usable(self._rank)


@clause(
    "ARG-1",
    MUST,
    rule="A root outside the group raises an error, and the group stays usable.",
    why="torch's Python layer does not always check, and a library indexes its connections with the root.",
    fix=_FIX,
    cases=grid(op=("broadcast", "reduce", "gather", "scatter"), root=("too_large", "negative")),
)
def bad_root(rank: Rank, op: str, root: str) -> None:
    arguments, group = _Arguments(rank), rank.world
    tensor = arguments.tensor(4)
    options = getattr(dist, f"{op.capitalize()}Options")()
    options.rootRank = rank.size if root == "too_large" else -2
    lists = {"gather": ([], [tensor]), "scatter": ([tensor], [])}.get(op, ([tensor],))
    arguments.expect_refused(f"{op} with root {options.rootRank}", lambda: getattr(group, op)(*lists, options))


@clause(
    "ARG-2",
    MUST,
    rule="A peer outside the group raises an error, and the group stays usable.",
    why="Stock Gloo dies of a segmentation fault.",
    fix=_FIX,
    needs=["p2p"],
    cases=grid(op=("send", "recv"), peer=("too_large", "negative")),
)
def bad_peer(rank: Rank, op: str, peer: str) -> None:
    arguments, number = _Arguments(rank), rank.size if peer == "too_large" else -2
    tensor = arguments.tensor(4)
    arguments.expect_refused(f"{op} with peer {number}", lambda: getattr(rank.world, op)([tensor], number, 0))


def _wrong_sizes(a: _Arguments, n: int) -> dict[str, Callable[[], Any]]:
    return {
        "all_gather_short_list": lambda: dist.all_gather(a.tensors(n - 1, 4), a.tensor(4)),
        "all_gather_long_list": lambda: dist.all_gather(a.tensors(n + 1, 4), a.tensor(4)),
        "all_gather_small_outputs": lambda: dist.all_gather(a.tensors(n, 3), a.tensor(4)),
        "all_gather_into_tensor_small": lambda: dist.all_gather_into_tensor(a.tensor(4 * n - 1), a.tensor(4)),
        "all_gather_into_tensor_large": lambda: dist.all_gather_into_tensor(a.tensor(4 * n + n), a.tensor(4)),
        "reduce_scatter_short_list": lambda: dist.reduce_scatter(a.tensor(4), a.tensors(n - 1, 4)),
        "reduce_scatter_small_output": lambda: dist.reduce_scatter(a.tensor(3), a.tensors(n, 4)),
        "reduce_scatter_tensor_small": lambda: dist.reduce_scatter_tensor(a.tensor(4), a.tensor(4 * n - 1)),
        "reduce_scatter_tensor_large": lambda: dist.reduce_scatter_tensor(a.tensor(4), a.tensor(4 * n + n)),
        "all_to_all_short_lists": lambda: dist.all_to_all(a.tensors(n - 1, 4), a.tensors(n - 1, 4)),
        "all_to_all_single_indivisible": lambda: dist.all_to_all_single(a.tensor(n + 1), a.tensor(n + 1)),
        "all_to_all_single_split_sum": lambda: dist.all_to_all_single(a.tensor(n), a.tensor(n), [2] * n, [2] * n),
        "all_to_all_single_split_count": lambda: dist.all_to_all_single(a.tensor(n), a.tensor(n), [n], [n]),
        # Every rank names itself as the root, so that every rank can see the mistake.
        "gather_short_list": lambda: dist.gather(a.tensor(4), a.tensors(n - 1, 4), dist.get_rank()),
        "gather_small_outputs": lambda: dist.gather(a.tensor(4), a.tensors(n, 3), dist.get_rank()),
        "scatter_short_list": lambda: dist.scatter(a.tensor(4), a.tensors(n - 1, 4), dist.get_rank()),
        "scatter_small_output": lambda: dist.scatter(a.tensor(3), a.tensors(n, 4), dist.get_rank()),
    }


@clause(
    "ARG-3",
    MUST,
    rule="Sizes, list lengths or splits that do not fit each other raise an error, and the group stays usable.",
    why="Otherwise the backend reads or writes past the end of a tensor.",
    fix=_FIX,
    ranks=2,
    cases=grid(mistake=_wrong_sizes(None, 0)),  # type: ignore[arg-type]
)
def bad_size(rank: Rank, mistake: str) -> None:
    arguments = _Arguments(rank)
    arguments.expect_refused(mistake, _wrong_sizes(arguments, rank.size)[mistake])


@clause(
    "ARG-4",
    MUST,
    rule="An output whose dtype is not the input's raises an error, and the group stays usable.",
    why="Otherwise the bytes are reinterpreted, or overrun a narrower output.",
    fix=_FIX,
    cases=grid(op=("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"), dtype=("int32", "float16")),
)
def mixed_dtypes(rank: Rank, op: str, dtype: str) -> None:
    arguments = _Arguments(rank)
    source = arguments.tensor(2 if op == "all_gather_into_tensor" else 2 * rank.size)
    output = arguments.tensor(2 if op == "reduce_scatter_tensor" else 2 * rank.size, dtype=getattr(torch, dtype))
    arguments.expect_refused(f"{op} from float32 to {dtype}", lambda: getattr(dist, op)(output, source))


@clause(
    "ARG-5",
    MUST,
    rule="A reduction that has no meaning for the dtype raises an error, and the group stays usable.",
    why="There is no bitwise AND of floats and no order on complex numbers, so any result would be made up.",
    fix=_FIX,
    cases=[
        {"op": op, "dtype": dtype, "reduction": reduction}
        for op in BASIC_OPS
        if op in REDUCING_OPS
        for dtype, reduction in (("float32", "band"), ("float32", "bxor"), ("complex64", "max"))
    ],
)
def meaningless_reduction(rank: Rank, op: str, dtype: str, reduction: str) -> None:
    call = Call(rank, op, dtype=dtype)
    call.reduce_op = getattr(dist.ReduceOp, reduction.upper())
    rank.expect_error(f"{reduction} of {dtype}", call.run)
    untouched = all(buffer.is_untouched() for buffer in call.inputs + call.outputs)
    rank.expect(untouched, "the tensors after the error", "unchanged", "written to")
    expect_usable(rank)


@clause(
    "ARG-6",
    MUST,
    rule="An input on the CPU with an output on the device gives the right result or is refused.",
    why="A library that is given a pointer from the wrong address space crashes the process.",
    fix=_FIX,
    cases=grid(op=("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single")),
)
def mixed_devices(rank: Rank, op: str) -> None:
    call = Call(rank, op)
    output, source = call.outputs[0].tensor, call.inputs[0].tensor.cpu()
    verify_or_refuse(call.instead(op, lambda: getattr(dist, op)(output, source)))


@clause(
    "ARG-7",
    MUST,
    rule="A sparse tensor in an operation that cannot take one raises an error, and the group stays usable.",
    why="A sparse tensor has no data pointer.",
    fix=_FIX,
    cases=grid(op=("broadcast", "reduce", Choice("isend", ["p2p"], ranks=2))),
)
def sparse_tensor(rank: Rank, op: str) -> None:
    if rank.device.type == "cpu" or "sparse" in rank.capabilities:
        tensor = torch.eye(3).to_sparse().to(rank.device)
    else:  # The device may have no sparse tensors at all.
        tensor = torch.eye(3).to_sparse()
    peer = (rank.index + 1) % rank.size if op == "isend" else 0
    _Arguments(rank).expect_refused(f"{op} of a sparse tensor", lambda: getattr(dist, op)(tensor, peer))


@clause(
    "ARG-8",
    MUST,
    rule="Tensors of different dtypes in one coalesced all-reduce give the right results or are refused.",
    why="A backend that flattens them into one buffer converts them silently.",
    fix="Reduce each dtype by itself, or check that there is only one.",
)
def coalesced_dtypes(rank: Rank) -> None:
    call = Call(rank, "barrier")
    whole = Call(rank, "barrier", dtype="int64")
    tensors = [call.in_place(source.data(call.me), source.reduced()) for source in (call, whole)]
    verify_or_refuse(call.instead("all_reduce_coalesced", lambda: rank.world.allreduce_coalesced(tensors).wait()))


@clause(
    "ARG-9",
    MUST,
    rule="Tensors of different dtypes give the right results, or are refused, in every form of coalesced call "
    "and at every size.",
    why="The coalescing manager and the functional collectives pass such lists on unchecked.",
    fix="Pack each dtype by itself, or check that there is only one.",
    cases=grid(op=COALESCED_OPS)
    + grid(op=COALESCED_OPS, members=("medium",))
    + grid(op=("managed.all_reduce",), members=("large",)),
    quick=2,
    deadline=60,
)
def dtypes_in_every_coalesced_form(rank: Rank, op: str, members: str = "small") -> None:
    if members == "small":
        for dtypes in ("bfloat16", "float32", "int64"), ("float32", "int32", "float32"):
            verify_or_refuse(Call(rank, op, data=partial(_of_each_dtype, rank, dtypes)))
    elif (pair := rank.subgroup(min(2, rank.size))) is not None:
        # Members that are too large to be packed are grouped by other code, which may size them all by one dtype.
        lengths = (2**22, 2**22) if members == "large" else (140_000, 70_000, 5)
        data = partial(_of_each_dtype, rank, ("float16", "float32", "int64"))
        verify_or_refuse(Call(rank, op, group=pair, lengths=lengths, data=data))


def _of_each_dtype(rank: Rank, dtypes: Sequence[str], member: int, part: int, shape: Sequence[int]) -> torch.Tensor:
    """The members of a coalesced call number their tensors by the hundred."""
    return Call(rank, "barrier", dtype=dtypes[part // 100 % len(dtypes)]).data(member, part, shape)
