"""Inputs that differ by rank and position, and what reducing them gives, by local arithmetic on the CPU.

Values are whole numbers, as large as the dtype can reduce exactly. So the order of a reduction does not matter, and a
detour through a narrower type shows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

FLOATS = ("float16", "bfloat16", "float32", "float64")
COMMON_DTYPES = ("bool", "int8", "uint8", "int32", "int64", *FLOATS)
RARE_DTYPES = ("int16", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2", "complex64", "complex128")
DTYPES = COMMON_DTYPES + RARE_DTYPES
CORE_DTYPES = ("float32", "int64")

CORE_REDUCTIONS = ("sum", "min", "max")
BITWISE = ("band", "bor", "bxor")
REDUCTIONS = (*CORE_REDUCTIONS, "product", "avg", *BITWISE)
#: A power of two, so that PREMUL_SUM stays exact.
PREMUL_FACTOR = 0.5

_SUMS = "sum", "avg", "premul_sum"
_COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "premul_sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def is_core(dtype: str, reduction: str) -> bool:
    return dtype in CORE_DTYPES and reduction in CORE_REDUCTIONS


def is_defined(reduction: str, dtype: str) -> bool:
    if dtype.startswith("complex"):
        return reduction in ("sum", "avg")
    if "float" in dtype:
        return reduction not in BITWISE
    return reduction != "premul_sum" and (dtype, reduction) != ("bool", "avg")


def values(
    shape: Sequence[int], dtype: torch.dtype, seed: int, reduction: str, ranks: int, place: int | None = None
) -> torch.Tensor:
    """With a ``place`` of its own for each rank, sums stay exact even if the dtype cannot count the ranks."""
    generator = torch.Generator().manual_seed(seed)
    if dtype is torch.bool:  # Odds that leave about half of the results true, however many ranks there are.
        rare = torch.rand(shape, generator=generator) > 0.5 ** (1 / ranks)
        return ~rare if reduction in ("product", "min", "band") else rare
    bound = _bound(dtype, reduction, ranks)
    low = -bound if dtype.is_signed else 0
    if dtype.is_complex:
        parts = torch.randint(low, bound + 1, (*shape, 2), generator=generator)
        return torch.view_as_complex(parts.to(dtype.to_real()))
    drawn = torch.randint(low, bound + 1, shape, generator=generator)
    if reduction == "product":  # A zero would hide the other ranks' factors.
        drawn[drawn == 0] = bound
    if reduction in _SUMS and place is not None:
        drawn = thinned(drawn, place, ranks, _largest(dtype) * (2 if dtype.is_floating_point else 1))
    if reduction == "avg" and dtype.is_floating_point:  # Dividing first must not make a term vanish.
        drawn *= 2 ** math.ceil(math.log2(max(1, ranks * torch.finfo(dtype).tiny * torch.finfo(dtype).eps)))
    return drawn.to(dtype)


def turns(shape: Sequence[int], place: int, ranks: int, most: int) -> torch.Tensor:
    """Numbers the ranks anew for each element, so that other ranks are the first ``most`` in the next."""
    return ((place - torch.arange(math.prod(shape)) * most) % ranks).view(tuple(shape))


def thinned(terms: torch.Tensor, place: int, ranks: int, most: int) -> torch.Tensor:
    """One rank's terms, with zeros such that no sum has more than ``most`` others."""
    return terms if ranks <= most else terms * (turns(terms.shape, place, ranks, most) < most)


def reduce(contributions: Sequence[torch.Tensor], reduction: str) -> torch.Tensor:
    dtype = contributions[0].dtype
    wide = torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else torch.int64
    if dtype is torch.uint64 and reduction in ("min", "max"):  # With the top bit flipped, int64 has the same order.
        return (reduce([tensor.view(wide) ^ -(2**63) for tensor in contributions], reduction) ^ -(2**63)).view(dtype)
    total = functools.reduce(_COMBINE[reduction], (tensor.to(wide) for tensor in contributions))
    if reduction == "avg":
        total = torch.div(total, len(contributions), rounding_mode="trunc" if wide is torch.int64 else None)
    elif reduction == "premul_sum":
        total = total * PREMUL_FACTOR
    return total.to(dtype)


def tolerance(dtype: torch.dtype, reduction: str, ranks: int) -> float:
    """Only an average rounds: a backend may divide before, during or after the sum."""
    divides_exactly = ranks & (ranks - 1) == 0
    if reduction != "avg" or divides_exactly or not (dtype.is_floating_point or dtype.is_complex):
        return 0
    return 2 * torch.finfo(dtype).eps * _bound(dtype, reduction, ranks)


def _largest(dtype: torch.dtype) -> int:
    """A float holds every whole number up to twice this."""
    if dtype.is_floating_point or dtype.is_complex:
        return int(1 / torch.finfo(dtype).eps)
    return min(torch.iinfo(dtype).max, 2**61)


def _bound(dtype: torch.dtype, reduction: str, ranks: int) -> int:
    largest = _largest(dtype)
    if reduction == "product":
        return max(1, math.floor(largest ** (1 / ranks)))
    return max(1, largest // ranks) if reduction in _SUMS else largest
