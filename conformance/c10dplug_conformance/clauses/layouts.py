"""Memory layout: strided, expanded, lazily conjugated or negated tensors, and leaves that require a gradient."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from ..kit import oracle
from ..kit.buffers import STRIDED_LAYOUTS
from ..kit.call import Call, expect_usable, verify_or_refuse
from ..kit.operations import BASIC_OPS, DATA_OPS, OPERATIONS
from ..kit.rank import Rank
from ..kit.waiting import complete_with_late_peer
from ..model import MUST, SHOULD, Choice, clause, grid

_SIDES = ("input", "output")
#: When all ranks share a dense layout, a backend that ignores it still gets some operations right.
_ON_ONE_RANK = Choice("one_rank", ranks=2)


def _has_side(op: str, side: str, **_: object) -> bool:
    return side in OPERATIONS[op].takes


def _call(rank: Rank, op: str, side: str, layout: str, special: bool) -> Call:
    """``layout`` shapes the data on every rank. It is applied to the tensors only if ``special``."""
    dtype = "complex64" if layout == "conjugate" else "float32"

    def constant_rows(member: int, part: int, shape: Sequence[int]) -> torch.Tensor:
        column = oracle.values((shape[0], 1), torch.float32, rank.seed + 1000 * member + part, "sum", rank.size)
        return column.expand(tuple(shape)).contiguous()

    return Call(
        rank,
        op,
        dtype=dtype,
        shape=(2, 3, 4, 5) if layout == "channels_last" else (3, 5),
        data=constant_rows if layout == "expanded" else None,
        input_layout=layout if special and side == "input" else "contiguous",
        output_layout=layout if special and side == "output" else "contiguous",
    )


def _right_or_refused(rank: Rank, op: str, side: str, layout: str, on: str = "all_ranks") -> None:
    if layout == "conjugate" and not all(rank.exchange(_call(rank, op, side, layout, special=False).attempt())):
        expect_usable(rank)  # No complex numbers at all. If the refusal did harm, the next case must not pay for it.
        return
    plain = _call(rank, op, side, layout, special=False)
    # The one rank is the root, or for send and receive the one that has such a tensor.
    chosen = plain.root - 1 if (op, side) == ("send_recv", "output") else plain.root
    if on != "all_ranks" and plain.me != chosen:
        plain.verify()
    elif (special := _call(rank, op, side, layout, special=True)).attempt():
        special.verify_a_repeat()
    else:
        plain.verify()  # Nothing may have been sent, so the peers that accepted are still waiting for this.


@clause(
    "LAY-1",
    MUST,
    rule="A strided tensor gives the right result with nothing written outside it, or is refused before any transfer.",
    why="A backend that takes data_ptr() and numel() scrambles a transposed tensor and writes outside a slice.",
    fix="Work on a contiguous copy and copy the result back before the work completes, or raise when the call is made.",
    cases=grid(_has_side, op=BASIC_OPS, side=_SIDES, layout=STRIDED_LAYOUTS[:-1], on=("all_ranks",))
    + grid(_has_side, op=DATA_OPS, side=_SIDES, layout=("transposed",), on=(_ON_ONE_RANK,))
    + grid(_has_side, op=BASIC_OPS, side=_SIDES, layout=("channels_last",), on=(_ON_ONE_RANK,)),
)
def strided(rank: Rank, op: str, side: str, layout: str, on: str) -> None:
    _right_or_refused(rank, op, side, layout, on)


@clause(
    "LAY-2",
    MUST,
    rule="An expanded tensor gives the right result with nothing written outside it, or is refused untouched.",
    why="Its storage is smaller than its element count, so reading or writing numel() elements runs past the end.",
    fix="Copy an expanded input. Refuse an output whose elements overlap.",
    cases=grid(_has_side, op=BASIC_OPS, side=_SIDES),
)
def expanded(rank: Rank, op: str, side: str) -> None:
    _right_or_refused(rank, op, side, "expanded")


@clause(
    "LAY-3",
    MUST,
    rule="A conjugate or negative view gives the right result, or is refused before any transfer.",
    why="Such a view is contiguous, but its memory holds other values than the tensor does.",
    fix="Check is_conj() and is_neg(), and work on a resolved copy.",
    cases=grid(_has_side, op=BASIC_OPS, side=_SIDES, layout=("conjugate", "negative"), on=(_ON_ONE_RANK,)),
)
def lazy_views(rank: Rank, op: str, side: str, layout: str, on: str) -> None:
    _right_or_refused(rank, op, side, layout, on)


@clause(
    "LAY-4",
    MUST,
    rule="A leaf that requires a gradient gives the right result, or is refused before any transfer.",
    why="Parameters are broadcast as they are. An in-place step inside the backend raises half-way, in autograd.",
    fix="Detach tensors, or disable gradient mode, on whichever thread touches them.",
    cases=grid(_has_side, op=BASIC_OPS, side=_SIDES),
)
def requires_grad(rank: Rank, op: str, side: str) -> None:
    _right_or_refused(rank, op, side, "requires_grad")


@clause(
    "LAY-5",
    SHOULD,
    rule="Transposed and sliced tensors, and leaves that require a gradient, are supported.",
    why="Otherwise every caller has to make contiguous, detached copies.",
    fix="Work on a contiguous copy, and copy the result back before the work completes.",
    cases=grid(_has_side, op=BASIC_OPS, side=_SIDES, layout=("transposed", "columns", "requires_grad")),
)
def supported(rank: Rank, op: str, side: str, layout: str) -> None:
    _right_or_refused(rank, op, side, layout)
    rank.expect("refused" not in rank.notes, f"{op} with this {side}", "accepted", rank.notes.get("refused"))


@clause(
    "LAY-6",
    MUST,
    rule="A strided output is filled by the time its future completes, with no call of wait().",
    why="Copying back in wait() alone leaves callbacks, such as DDP's, reading the old values.",
    fix="Copy back before completing the future.",
    ranks=2,
    cases=grid(op=BASIC_OPS),
)
def copied_back_in_time(rank: Rank, op: str) -> None:
    accepted = Call(rank, op, output_layout="stepped", seed=1).attempt()
    if not accepted:
        Call(rank, op, seed=1).verify_once()
    if all(rank.exchange(accepted)):
        call = Call(rank, op, output_layout="stepped")
        call.check(complete_with_late_peer(call, "callback"))


@clause(
    "LAY-7",
    MUST,
    rule="A tensor of one- or two-byte elements that starts off a word's boundary gives the right result, small or "
    "large, or is refused before any transfer.",
    why="Slices of packed bytes start anywhere. A transport for long messages rounded such an address down.",
    fix="Copy the unaligned head and tail separately, or stage the tensor, on every path that a size can select.",
    cases=grid(op=BASIC_OPS, dtype=("uint8", "bfloat16")),
    quick=2,
    deadline=60,
)
def unaligned(rank: Rank, op: str, dtype: str) -> None:
    if not verify_or_refuse(Call(rank, op, dtype=dtype), once=True):
        return
    for nbytes, group in (3000, rank.world), (270_000, rank.subgroup(min(2, rank.size))):
        if group is None:
            return
        shape = (nbytes // getattr(torch, dtype).itemsize + 1,)  # Odd, so that each block has another offset.
        for turn in range(2):  # Neighbours take turns, so that the two ends of a transfer are not aligned alike.
            make = partial(Call, rank, op, group=group, dtype=dtype, shape=shape, seed=turn)
            layout = "unaligned" if rank.index % 2 == turn else "contiguous"
            if not make(input_layout=layout, output_layout=layout).attempt():
                make().verify_once()  # The peers that accepted are still waiting.
