"""Inputs whose reductions round, and how far from the exact result a correct ring or tree can be.

With a unit roundoff u, k roundings of partial results are off by at most k·u / (1 - k·u) times the sum of the terms'
magnitudes, in any order. For a product that is times the product's magnitude.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from .oracle import PREMUL_FACTOR

FLOAT8 = "float8_e4m3fn", "float8_e5m2"
KINDS = "positive", "cancelling", "wide"
#: Of the unit roundoff. Truncating gives about three times this at two ranks, and more with more.
MOST_BIAS = 1 / 8
#: With many more terms, small ones get lost in a narrow partial sum, which is a bias that a correct ring has too.
MOST_RANKS_FOR_BIAS = 8


def unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def inexact(kind: str, shape: Sequence[int], dtype: torch.dtype, ranks: int, seeds: tuple[int, int]) -> torch.Tensor:
    """The first seed is one rank's own, and the second is common to the terms of one sum."""
    own, common = (torch.Generator().manual_seed(seed) for seed in seeds)
    uniform = torch.rand(tuple(shape), generator=own, dtype=torch.float64)
    if kind == "factors":
        return torch.exp2((8 * uniform - 4) / ranks).to(dtype)
    values = torch.exp2(3 * uniform)
    if kind != "positive":
        values *= torch.randint(2, tuple(shape), generator=own if kind == "cancelling" else common) * 2 - 1
    if kind == "wide":  # Each sum has a magnitude of its own, from anywhere in the dtype's normal range.
        lowest, highest = (round(math.log2(limit)) for limit in (torch.finfo(dtype).tiny, torch.finfo(dtype).max))
        margin = ranks.bit_length()
        end = highest - margin - 3
        exponents = torch.randint(min(lowest + margin, end - 1), end, tuple(shape), generator=common)
        values *= torch.exp2(exponents.double())
    return values.to(dtype)


def exact_and_bound(terms: Sequence[torch.Tensor], reduction: str) -> tuple[torch.Tensor, torch.Tensor]:
    dtype, wide = terms[0].dtype, torch.stack(list(terms)).double()
    exact = wide.prod(0) if reduction == "product" else wide.sum(0)
    magnitude = exact.abs() if reduction == "product" else wide.abs().sum(0)
    roundings = len(terms) - 1
    if reduction == "avg":  # It may multiply by a reciprocal that is rounded itself.
        exact, magnitude, roundings = exact / len(terms), magnitude / len(terms), roundings + 2
    if reduction == "premul_sum":
        exact, magnitude = exact * PREMUL_FACTOR, magnitude * PREMUL_FACTOR
    # A wider accumulator rounds a second time, and so does the reference.
    units = roundings * (unit_roundoff(dtype) * (1 + 2**-8) + unit_roundoff(torch.float64))
    return exact, magnitude * (units / (1 - units) if units < 1 else math.inf)


def biases(result: torch.Tensor, exact: torch.Tensor) -> list[float]:
    """The mean error of the positive and of the negative results, in unit roundoffs of their mean magnitude."""
    error = result.double() - exact
    halves = exact > 0, exact < 0
    return [float(error[half].mean() / exact[half].abs().mean()) / unit_roundoff(result.dtype) for half in halves]
