"""Values where two conditions have to meet: a dtype with a size, or rounding with a size."""

from __future__ import annotations

import hashlib
import random

import torch
import torch.distributed as dist

from ..kit import oracle
from ..kit.call import Call, verify_or_refuse
from ..kit.comparison import raw_bytes
from ..kit.operations import BASIC_OPS, OPERATIONS
from ..kit.rank import Rank
from ..model import MUST, clause, grid

#: One size is drawn from each, since libraries change algorithm somewhere in every such range.
_RANGES = (66, 500), (500, 5000), (5000, 50_000)
_LARGE = (300_000, 400_000)


@clause(
    "VAL-23",
    MUST,
    rule="Every operation is right, or refused, for each common dtype at small, medium and large sizes.",
    why="Libraries pick a kernel by dtype and an algorithm by size, so a fault can hide in one pair.",
    fix="Check the element size in every offset and count, in every algorithm.",
    cases=grid(op=BASIC_OPS, dtype=oracle.COMMON_DTYPES),
    quick=3,
    deadline=60,
)
def dtypes_by_size(rank: Rank, op: str, dtype: str) -> None:
    draw = random.Random(rank.seed)
    for seed, bounds in enumerate((*_RANGES, _LARGE) if op == "all_reduce" else _RANGES):
        reduction = draw.choice(oracle.CORE_REDUCTIONS) if OPERATIONS[op].reduces and seed % 2 else "sum"
        shape, root = (draw.randrange(*bounds),), draw.randrange(rank.size)
        verify_or_refuse(Call(rank, op, dtype=dtype, reduction=reduction, shape=shape, root=root, seed=seed))


@clause(
    "VAL-24",
    MUST,
    rule="After all_reduce every rank holds the same bits, also where the sum rounds.",
    why="Replicas whose gradients differ in the last bit drift apart, with no error.",
    fix="Add each element on one rank and copy it, or add in the same order everywhere.",
    ranks=2,
    cases=grid(size=(33, 5000, 300_001)),
)
def same_bits(rank: Rank, size: int) -> None:
    inputs = [torch.randn(size, generator=torch.Generator().manual_seed(rank.seed + r)) for r in range(rank.size)]
    dist.all_reduce(tensor := inputs[rank.index].to(rank.device, copy=True))
    exact = torch.stack(inputs).double().sum(0)
    rank.expect_tensor("the sum", tensor.cpu().double(), exact, tolerance=1e-5 * rank.size)
    digests = rank.exchange(hashlib.sha256(raw_bytes(tensor.cpu()).numpy().tobytes()).hexdigest()[:12])
    rank.expect(len(set(digests)) == 1, "digests of the ranks' results", "all equal", digests)


@clause(
    "VAL-28",
    MUST,
    rule="An all-to-all with uneven splits is right, or refused, for every dtype, with and without empty blocks.",
    why="One backend read every uneven block of bfloat16 from offset 0. An empty block hides that at two ranks.",
    fix="Give each block the offset that the splits before it add up to, times the size of a row.",
    ranks=2,
    cases=grid(op=("all_to_all_single", "functional.all_to_all_single"), dtype=oracle.COMMON_DTYPES),
    quick=2,
)
def uneven_by_dtype(rank: Rank, op: str, dtype: str) -> None:
    for seed in range(3):
        verify_or_refuse(Call(rank, op, dtype=dtype, seed=seed, uneven="filled"), once=True)
        verify_or_refuse(Call(rank, op, dtype=dtype, seed=seed, uneven=True), once=True)
