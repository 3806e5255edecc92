"""The arguments of one operation on one rank, and what its outputs should hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist

from . import internals, oracle
from .buffers import Allocate, Buffer, poison
from .rank import Rank

#: Takes a group rank, the number of one of its tensors and a shape.
Data = Callable[[int, int, Sequence[int]], torch.Tensor]
#: Whether the blocks of an all-to-all differ in size. Some are then empty, unless they are "filled".
Uneven = bool | Literal["filled"]


class Operands:
    """The part of a ``Call`` that an operation's builder reads, and adds its buffers to."""

    def __init__(
        self,
        rank: Rank,
        group: dist.ProcessGroup | None,
        dtype: str,
        shape: Sequence[int],
        reduction: str,
        root: int | None,
        layouts: tuple[str, str],
        seed: int,
        data: Data | None,
        uneven: Uneven,
        lengths: Sequence[int],
        allocate: Allocate | None,
    ) -> None:
        self.rank = rank
        self.group = rank.world if group is None else group
        self.members = dist.get_process_group_ranks(self.group)
        self.me, self.size = self.members.index(rank.index), len(self.members)
        self.root = self.size - 1 if root is None else root
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.shape, self.reduction = tuple(shape), reduction
        self.reduce_op = _reduce_op(reduction)
        self.uneven, self.lengths = uneven, lengths
        self.may_reduce = True
        self.inputs: list[Buffer] = []
        self.outputs: list[Buffer] = []
        #: What each output should hold; None where that is not defined.
        self.expected: list[torch.Tensor | None] = []
        #: How many equal calls this one follows. Each has other data.
        self.repetition = 0
        self._layouts, self._seed, self._data, self._allocator = layouts, seed, data, allocate

    def data(self, member: int, part: int = 0, shape: Sequence[int] | None = None) -> torch.Tensor:
        """The ``part``-th tensor that a member contributes."""
        shape = self.shape if shape is None else shape
        if self._data:
            return self._data(member, part, shape)
        seed = hash((self.rank.seed, self._seed, self.repetition, self.members[member], part)) % 2**32
        place = member + 101 * part if self.may_reduce else None
        return oracle.values(shape, self.dtype, seed, self.reduction, self.size, place)

    def block(self, sender: int, receiver: int) -> torch.Tensor:
        """What one member sends another in an all-to-all. An uneven one has a multiple of the usual rows."""
        times = (sender + 2 * receiver + self._seed) % 3 + (self.uneven == "filled")
        return self.data(sender, receiver, (self.shape[0] * times, *self.shape[1:]) if self.uneven else None)

    def reduced(self, part: int = 0, shape: Sequence[int] | None = None) -> torch.Tensor:
        return oracle.reduce([self.data(member, part, shape) for member in range(self.size)], self.reduction)

    def input(self, values: torch.Tensor) -> torch.Tensor:
        self.inputs.append(Buffer(values, self.rank.device, self._layouts[0], allocate=self._allocator))
        return self.inputs[-1].tensor

    def output(self, expected: torch.Tensor) -> torch.Tensor:
        return self.in_place(poison(expected.shape, expected.dtype), expected)

    def in_place(self, values: torch.Tensor, expected: torch.Tensor | None) -> torch.Tensor:
        self.outputs.append(Buffer(values, self.rank.device, self._layouts[1], allocate=self._allocator))
        self.expected.append(expected)
        return self.outputs[-1].tensor


def _reduce_op(reduction: str) -> Any:
    if reduction == "premul_sum":
        return internals.premul_sum(oracle.PREMUL_FACTOR)
    return getattr(dist.ReduceOp, reduction.upper())
