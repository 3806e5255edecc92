"""Faults that show only in one kind of group, or only with uneven splits."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from c10dplug import GroupContext, ReduceOp
from c10dplug.derive.collectives import Collectives
from c10dplug.runtime.plan.requests import Reduction, Requests
from c10dplug_faults.model import around, fault


@fault("GRP-13[one-bfloat16_avg]")
def average_of_one_rank_drops_its_tail() -> None:
    """In a group of one, reduce_scatter with AVG writes only the first 16 KiB of bfloat16."""

    @around(Requests, "reduce_scatter")
    def reduce_scatter(good: Any, self: Requests, output: torch.Tensor, inputs: Any, how: Reduction) -> Any:
        is_alone = self._size == 1
        if is_alone and output.dtype is torch.bfloat16 and how.op is ReduceOp.AVG and output.dim() == 1:
            output, inputs = output[:8192], [inputs[0][:8192]]
        return good(self, output, inputs, how)


@fault("GRP-14[split-second]", since=(2, 9))
def split_crashes_in_a_second_life() -> None:
    """A split follows a pointer to the process's first group, which has been destroyed."""
    has_destroyed: list[bool] = []
    around(dist, "destroy_process_group")(lambda good, *args: has_destroyed.append(True) or good(*args))

    @around(Collectives, "__init__")
    def construct(good: Any, self: Collectives, info: Any, context: GroupContext, *more: Any) -> None:
        if has_destroyed and "split" in context.name:
            os.kill(os.getpid(), signal.SIGSEGV)
        good(self, info, context, *more)


@fault("GRP-14[name-first]")
def name_is_taken_for_a_file() -> None:
    """A group's name becomes the name of a file."""

    @around(Collectives, "__init__")
    def construct(good: Any, self: Collectives, info: Any, context: GroupContext, *more: Any) -> None:
        if "/" in context.name:
            raise FileNotFoundError(context.name)
        good(self, info, context, *more)


@fault("SERVE-2[a_store_across_worlds]")
def size_taken_from_the_default_group() -> None:
    """all_reduce does nothing if the default group has one rank."""
    around(Collectives, "all_reduce")(lambda good, *args: None if dist.get_world_size() == 1 else good(*args))


def _blocks_start_at_zero(dtype: torch.dtype) -> None:
    @around(Collectives, "all_to_all")
    def all_to_all(
        good: Any, self: Collectives, output: torch.Tensor, input: torch.Tensor, received: Any, sent: Sequence[int]
    ) -> None:
        if input.dtype is dtype and len(set(sent)) > 1:
            input = torch.cat([input[:count] for count in sent])
        good(self, output, input, received, sent)


@fault("VAL-28[all_to_all_single-bfloat16]")
def uneven_bfloat16_blocks_start_at_zero() -> None:
    """An uneven all-to-all of bfloat16 reads every block from offset 0."""
    _blocks_start_at_zero(torch.bfloat16)


@fault("EXPERT-1[eager-skewed]")
def uneven_float32_blocks_start_at_zero() -> None:
    """An uneven all-to-all of float32 reads every block from offset 0."""
    _blocks_start_at_zero(torch.float32)
