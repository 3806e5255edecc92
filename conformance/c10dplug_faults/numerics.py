"""Reductions that are right wherever nothing rounds."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from c10dplug import ReduceOp
from c10dplug.derive import arithmetic
from c10dplug.derive.collectives import Collectives
from c10dplug.runtime.plan.requests import Reduction, Requests
from c10dplug_faults.model import around, fault


def _sum_bfloat16_in_float32(narrow: Callable[[Collectives, torch.Tensor], torch.Tensor]) -> None:
    @around(Collectives, "all_reduce")
    def all_reduce(good: Any, self: Collectives, tensor: torch.Tensor, op: ReduceOp) -> None:
        if tensor.dtype is not torch.bfloat16 or op is not ReduceOp.SUM:
            return good(self, tensor, op)
        good(self, wide := tensor.float(), op)
        self._then(lambda: tensor.copy_(narrow(self, wide)))


def _truncated(wide: torch.Tensor) -> torch.Tensor:
    return (wide.view(torch.int32) & -(2**16)).view(torch.float32)


@fault("NUM-1[all_reduce-bfloat16-sum]", "NUM-2[all_reduce-bfloat16]")
def sums_of_16_bits_truncated() -> None:
    """A bfloat16 sum drops the low bits of its float32 accumulator, and does not round."""
    _sum_bfloat16_in_float32(lambda self, wide: _truncated(wide))


@fault("NUM-3[all_reduce-bfloat16-sum]")
def one_rank_rounds_twice() -> None:
    """Rank 1 narrows its sum through float16."""
    _sum_bfloat16_in_float32(lambda self, wide: wide.half() if self.rank == 1 else wide)


@fault("NUM-4[all_reduce-bfloat16-sum]")
def sums_saturate() -> None:
    """A bfloat16 sum that overflows is the largest finite value."""
    most = torch.finfo(torch.bfloat16).max
    _sum_bfloat16_in_float32(lambda self, wide: wide.clamp(-most, most))


@fault("VAL-13[all_reduce]")
def average_summed_in_float16() -> None:
    """AVG of float16 sums first, in float16."""
    around(arithmetic, "_average")(
        lambda good, dtype, size: arithmetic.Recoding(ReduceOp.SUM, lambda t: t, lambda t: t.div_(size))
    )


def _clamp_all_reduce(applies: Callable[[torch.Tensor, ReduceOp], bool]) -> None:
    @around(Collectives, "all_reduce")
    def all_reduce(good: Any, self: Collectives, tensor: torch.Tensor, op: ReduceOp) -> None:
        good(self, tensor, op)
        if tensor.dtype is torch.float16 and applies(tensor, op):
            self._then(lambda: tensor.clamp_(-65504, 65504))


@fault("NUM-4[all_reduce-float16-sum]")
def large_sums_saturate() -> None:
    """From 64 KiB on, a float16 sum turns an infinity into the largest finite value."""
    _clamp_all_reduce(lambda tensor, op: op is ReduceOp.SUM and tensor.nbytes >= 2**16)


@fault("NUM-4[all_reduce-float16-avg]")
def average_saturates() -> None:
    """AVG of float16 turns an infinity into the largest finite value."""
    _clamp_all_reduce(lambda tensor, op: op is ReduceOp.AVG)


@fault("NUM-4[all_reduce-uint64-max]")
def unsigned_compared_with_a_sign() -> None:
    """uint64 is passed to the library as int64."""
    around(Requests, "all_reduce")(
        lambda good, self, tensor, how: good(
            self, tensor.view(torch.int64) if tensor.dtype is torch.uint64 else tensor, how
        )
    )


@fault("LIM-8[third-float32]")
def factor_kept_in_float16() -> None:
    """The factor of PREMUL_SUM passes through float16 for a tensor of float32."""

    @around(Reduction, "scale")
    def scale(good: Any, self: Reduction, flat: torch.Tensor) -> torch.Tensor:
        is_narrowed = isinstance(self.factor, float) and flat.dtype is torch.float32
        return good(self._replace(factor=torch.tensor(self.factor).half().item()) if is_narrowed else self, flat)


@fault("NUM-4[all_reduce-int8-sum]")
def sums_of_8_bits_saturate() -> None:
    """In a long tensor each step of an int8 sum saturates, as a vector instruction does."""

    @around(dist, "all_reduce")
    def all_reduce(good: Any, tensor: torch.Tensor, *args: Any, **more: Any) -> Any:
        if tensor.dtype is not torch.int8 or tensor.numel() < 1024:
            return good(tensor, *args, **more)
        dist.all_gather(terms := [torch.empty_like(tensor) for _ in range(dist.get_world_size())], tensor)
        tensor.copy_(functools.reduce(lambda total, term: (total.int() + term).clamp(-128, 127), terms))


@fault("NUM-7[size70000]")
def caller_scales_a_blocking_sum() -> None:
    """A blocking all_reduce applies its factor of one on the caller's thread, and any other on the library's."""

    @around(dist, "all_reduce")
    def all_reduce(good: Any, tensor: torch.Tensor, *args: Any, **more: Any) -> Any:
        if (work := good(tensor, *args, **more)) is None:
            tensor.mul_(1)
        return work
