"""The operators of ``torch.ops.symm_mem``, for the device types that a plugin serves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from c10dplug.bridge.symmetric.api import group_named, meeting_of
from c10dplug.symmetric import blocks, matmuls, ordering, reductions
from c10dplug.symmetric.meeting import Meeting

Tensor = torch.Tensor


def run(name: str, *args: Any, **kwargs: Any) -> Any:
    """Each kernel below has its operator's name. Like one in C++, it knows nothing of autograd or autocast."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        return globals()[name](*args, **kwargs)


def one_shot_all_reduce(input: Tensor, op: str, group: str) -> Tensor:
    return one_shot_all_reduce_out(input, op, group, input.new_empty(input.shape))


def one_shot_all_reduce_out(input: Tensor, op: str, group: str, out: Tensor) -> Tensor:
    reductions.one_shot(_to_sum("one_shot_all_reduce", input, op, group), input, out)
    return out


def one_shot_all_reduce_copy(buffer: Tensor, input: Tensor, op: str, group: str) -> Tensor:
    return one_shot_all_reduce_copy_out(buffer, input, op, group, input.new_empty(input.shape))


def one_shot_all_reduce_copy_out(buffer: Tensor, input: Tensor, op: str, group: str, out: Tensor) -> Tensor:
    reductions.one_shot(_to_sum("one_shot_all_reduce", buffer, op, group), buffer, out, input)
    return out


def two_shot_all_reduce_(input: Tensor, op: str, group: str) -> Tensor:
    reductions.two_shot(_to_sum("two_shot_all_reduce", input, op, group), input)
    return input


def two_shot_all_reduce_out(input: Tensor, op: str, group: str, out: Tensor) -> Tensor:
    reductions.two_shot(_to_sum("two_shot_all_reduce", input, op, group), input, out)
    return out


def _to_sum(name: str, input: Tensor, op: str, group: str) -> Meeting:
    if op != "sum":
        raise RuntimeError(f"{name}: only sum is supported, not {op!r}")
    if not input.is_contiguous():
        raise RuntimeError(f"{name}: the input must be contiguous")
    return meeting_of(name, input, group)


def fused_all_gather_matmul(
    shard: Tensor, weights: Sequence[Tensor], dim: int, group: str, *, return_A: bool = True
) -> tuple[Tensor | None, list[Tensor]]:
    found = group_named("fused_all_gather_matmul", group, shard.device)
    return matmuls.all_gather_matmul(found, shard, weights, dim, return_A)


def fused_matmul_reduce_scatter(input: Tensor, weight: Tensor, op: str, dim: int, group: str) -> Tensor:
    found = group_named("fused_matmul_reduce_scatter", group, input.device)
    return matmuls.matmul_reduce_scatter(found, input, weight, op, dim)


def get_remote_tensors(tensor: Tensor, group: str) -> list[Tensor]:
    meeting, own = meeting_of("get_remote_tensors", tensor, group), tensor.untyped_storage()
    place = tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()
    return [blocks.over(meeting.block(rank, own), *place) for rank in range(meeting.size)]


def memset32_(input: Tensor, offset: int, value: int, count: int) -> Tensor:
    return _write("memset32", input, offset, value, count)


def stream_write_value32_(input: Tensor, offset: int, value: int) -> Tensor:
    return _write("stream_write_value32", input, offset, value, 1)


def _write(name: str, input: Tensor, offset: int, value: int, count: int) -> Tensor:
    if input.dim() != 1 or input.dtype is not torch.uint32 or not input.is_contiguous():
        problem = f"the input must be a flat, contiguous uint32 tensor, and is {[*input.shape]} of {input.dtype}"
    elif offset < 0 or count < 1 or offset + count > len(input):
        problem = f"{count} words at the offset {offset} are not within the {len(input)} of the input"
    elif not 0 <= value < 1 << 32:
        problem = f"the value {value} is outside the range of uint32"
    else:
        ordering.fence_for()()  # The value may be a signal.
        input.view(torch.int32)[offset : offset + count].fill_(value - (value >> 31 << 32))
        return input
    raise RuntimeError(f"{name}: {problem}")
