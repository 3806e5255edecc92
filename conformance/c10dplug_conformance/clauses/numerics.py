"""Reductions that round, and values at the ends of their dtypes."""

from __future__ import annotations

import hashlib
import itertools
import time
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from ..kit import oracle, rounding
from ..kit.call import Call, verify_or_refuse
from ..kit.comparison import raw_bytes
from ..kit.operations import BASIC_OPS, REDUCING_OPS
from ..kit.rank import Rank
from ..kit.waiting import future_of, stay_away
from ..model import MUST, SHOULD, clause, grid

_REDUCING = [op for op in BASIC_OPS if op in REDUCING_OPS]
_OTHER_FORMS = [op for op in REDUCING_OPS if op not in BASIC_OPS]
_INTEGERS = "int8", "uint8", "int32", "int64"
_RARE_INTEGERS = "int16", "uint16", "uint32", "uint64"
_LARGE_BYTES = 280_000


class _InexactCall(Call):
    """Its expected values are the exact ones, in float64, and it keeps the bound of each."""

    def __init__(
        self, rank: Rank, op: str, dtype: str, reduction: str, kind: str, numel: int, group: dist.ProcessGroup
    ) -> None:
        self._kind = "factors" if reduction == "product" else kind
        self._exact: list[tuple[torch.Tensor, torch.Tensor]] = []
        super().__init__(rank, op, group=group, dtype=dtype, reduction=reduction, shape=(numel,))
        self.expected = [None] * len(self.expected)

    def data(self, member: int, part: int = 0, shape: Sequence[int] | None = None) -> torch.Tensor:
        common = hash((self.rank.seed, part, *self.shape)) % 2**32
        return rounding.inexact(self._kind, shape or self.shape, self.dtype, self.size, (common + member + 1, common))

    def reduced(self, part: int = 0, shape: Sequence[int] | None = None) -> torch.Tensor:
        terms = [self.data(member, part, shape) for member in range(self.size)]
        self._exact.append(rounding.exact_and_bound(terms, self.reduction))
        return terms[0]

    def outcomes(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Run it, and give each result that this rank gets with its exact value and its bound. None if refused."""
        if verify_or_refuse(self, once=True):
            for result, (exact, bound) in zip(self.results, self._exact, strict=False):
                yield result.cpu(), exact, bound

    def digest(self) -> str:
        joined = b"".join(raw_bytes(result).numpy().tobytes() for result, _, _ in self.outcomes())
        return hashlib.sha256(joined).hexdigest()[:12]


def _large(dtype: str) -> int:
    return _LARGE_BYTES // getattr(torch, dtype).itemsize


def _groups(rank: Rank, largest: int) -> Iterator[dist.ProcessGroup]:
    """The pair comes last, since the other ranks make no calls after that. Its one rounding has the tightest bound."""
    groups = [rank.subgroup(size) for size in dict.fromkeys((min(largest, rank.size), 2))]
    return (group for group in groups if group is not None)


@clause(
    "NUM-1",
    MUST,
    rule="Where a reduction of n terms rounds, it is off by no more than n - 1 roundings to nearest in its dtype can "
    "explain, or n + 1 for AVG: k u / (1 - k u) times the sum of the terms' magnitudes, for k roundings.",
    why="Truncating, compressing or a detour through a narrower range goes unseen on inputs whose sums are exact.",
    fix="Round to nearest, and accumulate in the tensor's dtype or a wider one.",
    ranks=2,
    cases=grid(op=_REDUCING, dtype=oracle.FLOATS, reduction=("sum", "avg", "product"))
    + grid(op=_OTHER_FORMS, dtype=("bfloat16",), reduction=("sum",)),
    quick=4,
)
def error_bound(rank: Rank, op: str, dtype: str, reduction: str) -> None:
    inputs = [(kind, numel) for kind in rounding.KINDS[: 1 if reduction == "product" else 3] for numel in (31, 1500)]
    if op in ("all_reduce", "reduce", "reduce_scatter_tensor") and reduction == "sum":
        inputs.append(("wide", _large(dtype)))
    for group, (kind, numel) in itertools.product(list(_groups(rank, rank.size)), inputs):
        for result, exact, bound in _InexactCall(rank, op, dtype, reduction, kind, numel, group).outcomes():
            if len(beyond := (~((result.double() - exact).abs() <= bound)).nonzero()):
                first = int(beyond[0])
                what = f"the result of {op} on {kind} terms from {group.size()} ranks ({len(beyond)} of {numel} off)"
                expected = f"{exact[first].item():.9g} ± {bound[first].item():.2g} at element {first}"
                rank.expect(False, what, expected, f"{result[first].item():.9g}")


@clause(
    "NUM-2",
    MUST,
    rule="The rounding errors of a sum cancel: in groups of up to eight, their mean is within an eighth of a unit "
    "roundoff, for positive and for negative sums. For AVG, PREMUL_SUM and float8 that holds between two ranks.",
    why="16-bit sums have been truncated. Every gradient then shrinks a little, in every step, with no error.",
    fix="Round to nearest, with ties to even, wherever a wider value is stored in the tensor's dtype.",
    ranks=2,
    cases=grid(op=_REDUCING, dtype=oracle.FLOATS[:-1])
    + grid(op=_REDUCING, dtype=oracle.FLOATS[:2], variant=("avg", "premul_sum"))
    + grid(op=_REDUCING, dtype=rounding.FLOAT8)
    + grid(op=("all_reduce", "reduce_scatter_tensor"), dtype=("bfloat16",), variant=("4MiB",)),
    quick=2,
)
def no_bias(rank: Rank, op: str, dtype: str, variant: str = "sum") -> None:
    sizes = [6000, _large(dtype)] if op in ("all_reduce", "reduce_scatter_tensor") else [6000]
    # Among more than two, a correct backend may round a reciprocal, or lose whole terms in eight bits.
    most = rounding.MOST_RANKS_FOR_BIAS if variant == "sum" and dtype not in rounding.FLOAT8 else 2
    if variant == "4MiB":
        variant, sizes = "sum", [2**21 // (1 if op == "all_reduce" else 2) + 99]
    for group, numel in itertools.product(list(_groups(rank, most)), sizes):
        for result, exact, _ in _InexactCall(rank, op, dtype, variant, "signed", numel, group).outcomes():
            found = rounding.biases(result, exact)
            what = f"the mean error of {op} from {group.size()} ranks, in unit roundoffs, above and below zero"
            holds = all(abs(bias) <= rounding.MOST_BIAS for bias in found)
            rank.expect(holds, what, f"within ±{rounding.MOST_BIAS}", [round(bias, 3) for bias in found])


@clause(
    "NUM-3",
    MUST,
    rule="After every form of all_reduce, all ranks hold the same bits in every float dtype and reduction.",
    why="A rank that keeps a wider copy of its own share ends with other bits than those it sent, and replicas drift.",
    fix="Round each result once, on one rank, and copy it.",
    ranks=2,
    cases=grid(op=("all_reduce", "all_reduce_coalesced"), dtype=oracle.FLOATS, reduction=("sum", "avg", "product"))
    + grid(op=[op for op in _OTHER_FORMS if "all_reduce" in op], dtype=("bfloat16",), reduction=("sum",)),
    quick=2,
)
def agreement(rank: Rank, op: str, dtype: str, reduction: str) -> None:
    for numel in 31, 1500, *([_large(dtype)] if op == "all_reduce" else []):
        digests = rank.exchange(_InexactCall(rank, op, dtype, reduction, "cancelling", numel, rank.world).digest())
        what = f"digests of the ranks' results of {op} on {numel} elements"
        rank.expect(len(set(digests)) == 1, what, "all equal", digests)


def _extremes(dtype: torch.dtype, reduction: str) -> list[tuple[float, ...]]:
    """The terms of each result. The last is that of all further ranks."""
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        if reduction != "sum":
            return [*itertools.product((low, high, low + 1, high - 1, -1 if low else 128, 0), repeat=2)]
        return [(high, 0), (low, 0), (high - 1, 1, 0), (high, low, 0), *([(high, high, low, 0)] if low else [])]
    most, infinity = torch.finfo(dtype).max, torch.inf
    if reduction in ("min", "max"):
        return [*itertools.product((-infinity, -most, -1, most, infinity), repeat=2)]
    sums: list[tuple[float, ...]] = [(infinity, 1), (-infinity, 1), (infinity, -infinity, 0), (torch.nan, 1)]
    if reduction != "sum":  # Finite values would round, or overflow, as the backend places its factor.
        return sums
    sums += [(most, 0), (-most, 0), (most, most, 0), (most, -most, 0)]
    return [*sums, *([(2.0**-24, 2.0**-20, 0)] if dtype is torch.float16 else [])]


def _verify_terms(
    rank: Rank, op: str, dtype: str, reduction: str, columns: list[tuple[float, ...]], numel: int = 301
) -> None:
    """Each set of terms goes round the ranks, and is repeated to reach the library's vectors."""
    columns = [column for column in columns if len(column) <= rank.size + 1]

    def terms(member: int, part: int, shape: Sequence[int]) -> torch.Tensor:
        places = ((member + turn) % rank.size for turn in range(min(rank.size, 4)))
        mine = [column[min(place, len(column) - 1)] for place in places for column in columns]
        return torch.tensor(mine, dtype=getattr(torch, dtype)).repeat(shape[0] // len(mine) + 1)[: shape[0]]

    verify_or_refuse(Call(rank, op, dtype=dtype, reduction=reduction, shape=(numel,), data=terms), once=True)


@clause(
    "NUM-4",
    MUST,
    rule="The largest and smallest values of a dtype, infinities, NaN in a sum or an average and the subnormals of "
    "float16 reduce as in torch. A sum of floats that overflows is infinite, and one of integers is right if its "
    "result fits.",
    why="Loss scaling looks for infinities in sums, and masks reduce -inf with MAX. float16 gradients are subnormal.",
    fix="Start a reduction from the first rank's value, not from a constant, and neither clamp nor flush.",
    ranks=2,
    cases=grid(op=_REDUCING, dtype=(*oracle.FLOATS, *_INTEGERS), reduction=oracle.CORE_REDUCTIONS)
    + grid(op=("all_reduce",), dtype=_INTEGERS, reduction=oracle.BITWISE)
    + grid(op=("all_reduce", "reduce_scatter_tensor"), dtype=_RARE_INTEGERS, reduction=("min", "max"))
    + grid(op=_REDUCING, dtype=oracle.FLOATS[:3], reduction=("avg", "premul_sum")),
    quick=4,
)
def extremes(rank: Rank, op: str, dtype: str, reduction: str) -> None:
    is_of_gradients = op in ("all_reduce", "reduce_scatter_tensor") and reduction in ("sum", "avg") and "float" in dtype
    for numel in 301, 5003, *([_large(dtype)] if is_of_gradients else []):
        _verify_terms(rank, op, dtype, reduction, _extremes(getattr(torch, dtype), reduction), numel)


@clause(
    "NUM-5",
    SHOULD,
    rule="The subnormal numbers of bfloat16, float32 and float64 are not flushed to zero.",
    why="torch's own arithmetic keeps them, so a distributed run otherwise differs from a local one.",
    fix="Switch off flush-to-zero in the kernels that reduce.",
    ranks=2,
    cases=grid(op=("all_reduce", "reduce_scatter_tensor"), dtype=oracle.FLOATS[1:]),
    quick=1,
)
def subnormals(rank: Rank, op: str, dtype: str) -> None:
    tiny = torch.finfo(getattr(torch, dtype)).tiny
    _verify_terms(rank, op, dtype, "sum", [(tiny / 4, tiny / 8, 0), (tiny / 2, 0), (1.5 * tiny, -tiny, 0)])


@clause(
    "NUM-6",
    SHOULD,
    rule="A sum of the same inputs has the same bits, whichever rank arrives last.",
    why="Adding in the order of arrival makes a run impossible to repeat.",
    fix="Add in an order that depends on the ranks alone.",
    ranks=3,
    cases=grid(op=("all_reduce", "reduce", "reduce_scatter_tensor")),
    quick=1,
)
def repeatable(rank: Rank, op: str) -> None:
    digests = []
    for late in 0, 1, rank.size - 1:
        call = _InexactCall(rank, op, "float32", "sum", "cancelling", 1500, rank.world)
        if rank.index == late:
            stay_away(call, f"calling {late}")
        rank.post(f"calling {late}")
        digests.append(call.digest())
    rank.expect(len(set(digests)) == 1, f"digests of the result of {op} in three runs", "all equal", digests)


@clause(
    "NUM-7",
    MUST,
    rule="Ranks that all flush subnormal numbers get the same bits from all_reduce, however and whenever each waits.",
    why="set_flush_denormal holds for one thread. If the caller adds on one rank and a worker on another, they drift.",
    fix="Compute each result on one rank, or set the mode yourself on whichever thread adds.",
    ranks=2,
    cases=grid(size=(4, 70_000)),
    quick=0,
    destructive=True,  # A thread that starts meanwhile keeps the mode.
)
def flushing(rank: Rank, size: int) -> None:
    def terms(member: int, part: int, shape: Sequence[int]) -> torch.Tensor:
        return torch.full(tuple(shape), [3e-38, -2.5e-38, 0.0][min(member, 2)])

    for group in list(_groups(rank, rank.size)):
        calls = {way: Call(rank, "all_reduce", group=group, shape=(size,), data=terms) for way in ("wait", "future")}
        for _ in range(3):  # The backend's threads start before the mode is set.
            future_of(*Call(rank, "all_reduce", group=group).start()).wait()
        for way, call in calls.items():
            rank.meet(call.members)
            torch.set_flush_denormal(True)
            if call.me == 0:
                call.run()
            else:
                (work,) = call.start()
                awaited = future_of(work) if way == "future" else work
                time.sleep(0.05)
                awaited.wait()
            torch.set_flush_denormal(False)
            digest = hashlib.sha256(raw_bytes(call.results[0].cpu()).numpy().tobytes()).hexdigest()[:12]
            digests = rank.exchange(digest, call.members)
            what = f"digests of the results of {call.size} ranks, of which all but one waited late"
            rank.expect(len(set(digests)) == 1, what, "all equal", digests)


@clause(
    "NUM-8",
    SHOULD,
    rule="A sum or a product of integers that does not fit wraps around as in torch, at every size, or is refused.",
    why="Checksums rely on it. A library's vector code saturated where its scalar code wrapped.",
    fix="Use the wrapping instructions, not the saturating ones.",
    ranks=2,
    cases=grid(op=("all_reduce", "reduce", "reduce_scatter_tensor"), dtype=(*_INTEGERS, "int16")),
    quick=1,
)
def wrapping(rank: Rank, op: str, dtype: str) -> None:
    limits = torch.iinfo(getattr(torch, dtype))
    for reduction, neutral in ("sum", 0), ("product", 1):
        columns: list[tuple[float, ...]] = [
            (first, second, neutral) for first in (limits.max, limits.min) for second in (2, limits.max, limits.min)
        ]
        for numel in 3, 301:
            _verify_terms(rank, op, dtype, reduction, columns, numel)
