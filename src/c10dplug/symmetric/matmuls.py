"""The operators of asynchronous tensor parallelism. A rank multiplies each piece as soon as it can, where it lies.

Results have the strides of torch's meta kernels, which Inductor asserts.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

import torch

from c10dplug.runtime.group import Group
from c10dplug.signatures import Call
from c10dplug.symmetric import blocks
from c10dplug.symmetric.exchange import Exchange, add_up, operator_call
from c10dplug.symmetric.meeting import Meeting

_LEAST_WORKSPACE_BYTES = 1 << 16

_workspaces = weakref.WeakKeyDictionary[Group, tuple[blocks.Storage, Meeting]]()


def all_gather_matmul(
    group: Group, shard: torch.Tensor, weights: Sequence[torch.Tensor], dim: int, returns_whole: bool
) -> tuple[torch.Tensor | None, list[torch.Tensor]]:
    name, rank, size = "fused_all_gather_matmul", group.context.rank, group.context.size
    dim = _checked_dim(name, group, shard, dim)
    is_inner = dim == shard.dim() - 1
    _check_weights(name, group, shard, shard.shape[-1] * (size if is_inner else 1), weights)
    moved = shard if is_inner else shard.movedim(dim, 0)
    call = operator_call(name, shard, shard.numel(), shard.shape, dim)
    meeting, mine = _workspace(call, group, shard, shard.numel())
    with Exchange(call, meeting) as exchange:
        mine.view(moved.shape).copy_(moved)
        for peer in exchange.peers:
            exchange.offer(peer)
        parts = [part.view(moved.shape) for part in meeting.beside(mine)]
        outputs = [] if is_inner else [moved.new_empty(size, *moved.shape[:-1], each.shape[1]) for each in weights]
        for source in rank, *exchange.peers:
            if source != rank:
                exchange.take(source)
            for weight, output in zip(weights, outputs, strict=False):
                torch.mm(parts[source].flatten(0, -2), weight, out=output[source].flatten(0, -2))
        whole = torch.cat(parts, -1 if is_inner else 0) if returns_whole or is_inner else None
    if whole is not None and is_inner:  # Products of the pieces would have to be summed, with a rounding for each.
        return whole if returns_whole else None, [whole @ weight for weight in weights]
    return None if whole is None else whole.movedim(0, dim), [each.flatten(0, 1).movedim(0, dim) for each in outputs]


def matmul_reduce_scatter(group: Group, input: torch.Tensor, weight: torch.Tensor, op: str, dim: int) -> torch.Tensor:
    name, rank, size = "fused_matmul_reduce_scatter", group.context.rank, group.context.size
    dim = _checked_dim(name, group, input, dim)
    _check_weights(name, group, input, input.shape[-1], [weight])
    shape = [*input.shape[:-1], weight.shape[1]]
    if op != "sum" and (op != "avg" or not (input.is_floating_point() or input.is_complex())):
        raise ValueError(f"{group.name}: {name}: the op must be 'sum', or for floats 'avg', and is {op!r}")
    if shape[dim] % size:
        raise ValueError(
            f"{group.name}: {name}: dimension {dim} of the product {shape} does not divide by {size} ranks"
        )
    shape[dim] //= size
    count, share = math.prod(shape), shape[dim]
    call = operator_call(name, input, count * size, shape, dim, op)
    meeting, slots = _workspace(call, group, input, count * size)
    with Exchange(call, meeting) as exchange:
        for target in *exchange.peers, rank:
            if dim == input.dim() - 1:
                rows, columns = input.flatten(0, -2), weight.narrow(1, target * share, share)
            else:
                rows, columns = input.narrow(dim, target * share, share).flatten(0, -2), weight
            torch.mm(rows, columns, out=slots.narrow(0, target * count, count).view(len(rows), shape[-1]))
            if target != rank:
                exchange.offer(target)
        for peer in exchange.peers:
            exchange.take(peer)
        total = add_up(meeting.beside(slots.narrow(0, rank * count, count)), input.new_empty(count))
    return (total.div_(size) if op == "avg" else total).view(shape)


def forget_closed_workspaces() -> None:
    """The program may keep a group long after it has closed."""
    for reference in _workspaces.keyrefs():
        if (group := reference()) is not None and not group.is_open:
            _workspaces.pop(group, None)


def _workspace(call: Call, group: Group, like: torch.Tensor, numel: int) -> tuple[Meeting, torch.Tensor]:
    """Return a flat tensor in the group's scratch memory. That only grows, and on all ranks in the same call."""
    nbytes, (block, meeting) = numel * like.itemsize, _workspaces.get(group, (None, None))
    if block is None or meeting is None or meeting.nbytes < nbytes or block.device != like.device:
        room = max(_LEAST_WORKSPACE_BYTES, 1 << (nbytes - 1).bit_length())
        if meeting is not None:
            with Exchange(call, meeting) as exchange:  # A peer whose call fits the old one learns of it here.
                exchange.meet()
        forget_closed_workspaces()
        block, token = blocks.allocate(group.variant, room, like.device)
        _workspaces[group] = block, (meeting := Meeting(group, block, token, room, 0))
    return meeting, blocks.over(block, like.dtype, 0, (numel,))


def _checked_dim(name: str, group: Group, input: torch.Tensor, dim: int) -> int:
    if input.dim() < 2 or not -input.dim() <= dim < input.dim():
        raise ValueError(f"{group.name}: {name}: A must be a matrix with a dimension {dim}, and is {[*input.shape]}")
    return dim % input.dim()


def _check_weights(name: str, group: Group, input: torch.Tensor, rows: int, weights: Sequence[torch.Tensor]) -> None:
    for weight in weights:
        if weight.dim() != 2 or (len(weight), weight.dtype, weight.device) != (rows, input.dtype, input.device):
            raise ValueError(
                f"{group.name}: {name}: B must be a matrix with {rows} rows of {input.dtype} on {input.device}, "
                f"and is {[*weight.shape]} of {weight.dtype} on {weight.device}"
            )
