"""Operations on tensors that are too large for a second copy.

Each holds a short pattern again and again. Its length is prime, so data that lands a power of two away shows.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.distributed as dist

from .rank import Rank

BULK_OPS = (
    *("all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"),
    *("gather", "scatter", "send_recv"),
)
#: Those that take a tensor of its own for each rank, which a backend has to join or to move one by one.
LIST_OPS = "all_gather", "reduce_scatter", "all_to_all"
#: Those whose tensor is not cut into a share for each rank.
WHOLE_OPS = "all_reduce", "broadcast", "reduce", "send_recv"

_PERIOD = 65_521
_ROWS_AT_ONCE = 64
_POISON = 127


class BulkCall:
    """``numel`` is that of the largest tensor, rounded up to whole shares. The root is the last member."""

    def __init__(self, rank: Rank, op: str, group: dist.ProcessGroup, dtype: torch.dtype, numel: int) -> None:
        self._rank, self._op, self._group, self._dtype = rank, op, group, dtype
        self._members, self._me, self._size = dist.get_process_group_ranks(group), group.rank(), group.size()
        self._share = numel if op in WHOLE_OPS else -(-numel // self._size)

    def verify(self) -> None:
        output, patterns = self._run()
        for index, (block, pattern) in enumerate(zip(output.split(self._share), patterns, strict=False)):
            what = f"block {index} of the result of {self._op} on {self._share} elements of {self._dtype}"
            for start, piece, expected in _pieces(block, pattern):
                if not torch.equal(piece, expected):
                    self._rank.expect_tensor(f"{what}, counting from element {start}", piece, expected)
                    break

    def _run(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Returns this rank's output, and the pattern of each of its blocks."""
        group, me, everyone = self._group, self._me, range(self._size)
        last, root = self._size - 1, self._members[-1]
        match self._op:
            case "all_reduce":
                dist.all_reduce(output := self._filled([0]), group=group)
                return output, [self._sum(0)]
            case "reduce":
                dist.reduce(output := self._filled([0]), root, group=group)
                return output, [self._sum(0)] if me == last else []
            case "broadcast":
                dist.broadcast(output := self._filled([0]), root, group)
                return output, [self._pattern(last, 0)]
            case "all_gather_into_tensor":
                dist.all_gather_into_tensor(output := self._blank(self._size), self._filled([0]), group)
                return output, [self._pattern(member, 0) for member in everyone]
            case "gather":
                output = self._blank(self._size if me == last else 0)
                dist.gather(self._filled([0]), list(output.split(self._share)) if me == last else None, root, group)
                return output, [self._pattern(member, 0) for member in everyone if me == last]
            case "scatter":
                sources = list(self._filled(list(everyone)).split(self._share)) if me == last else None
                dist.scatter(output := self._blank(1), sources, root, group)
                return output, [self._pattern(last, me)]
            case "reduce_scatter_tensor":
                dist.reduce_scatter_tensor(output := self._blank(1), self._filled(list(everyone)), group=group)
                return output, [self._sum(me)]
            case "all_to_all_single":
                dist.all_to_all_single(output := self._blank(self._size), self._filled(list(everyone)), group=group)
                return output, [self._pattern(member, me) for member in everyone]
            case "all_gather":
                dist.all_gather(outputs := [self._blank(1) for _ in everyone], self._filled([0]), group)
                return torch.cat(outputs), [self._pattern(member, 0) for member in everyone]
            case "reduce_scatter":
                dist.reduce_scatter(output := self._blank(1), [self._filled([part]) for part in everyone], group=group)
                return output, [self._sum(me)]
            case "all_to_all":
                outputs = [self._blank(1) for _ in everyone]
                dist.all_to_all(outputs, [self._filled([part]) for part in everyone], group)
                return torch.cat(outputs), [self._pattern(member, me) for member in everyone]
        output = self._blank(int(me == 0))
        if me == last:
            dist.send(self._filled([0]), self._members[0], group)
        elif me == 0:
            dist.recv(output, root, group)
        return output, [self._pattern(last, 0)] if me == 0 else []

    def _pattern(self, member: int, part: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(hash((self._rank.seed, member, part, self._share)) % 2**32)
        limit = max(2, _POISON // self._size)  # No sum overflows a byte.
        return torch.randint(limit, (_PERIOD,), generator=generator).to(self._rank.device, self._dtype)

    def _sum(self, part: int) -> torch.Tensor:
        return torch.stack([self._pattern(member, part) for member in range(self._size)]).sum(0, dtype=self._dtype)

    def _blank(self, blocks: int) -> torch.Tensor:
        return torch.full((blocks * self._share,), _POISON, dtype=self._dtype, device=self._rank.device)

    def _filled(self, parts: list[int]) -> torch.Tensor:
        tensor = torch.empty(len(parts) * self._share, dtype=self._dtype, device=self._rank.device)
        for part, block in zip(parts, tensor.split(self._share), strict=True):
            for _, piece, values in _pieces(block, self._pattern(self._me, part)):
                piece.copy_(values)
        return tensor


def _pieces(block: torch.Tensor, pattern: torch.Tensor) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Each piece's first element, the piece, and the pattern in its shape."""
    whole = len(block) // _PERIOD * _PERIOD
    for start in range(0, whole, _ROWS_AT_ONCE * _PERIOD):
        rows = block[start : min(whole, start + _ROWS_AT_ONCE * _PERIOD)].view(-1, _PERIOD)
        yield start, rows, pattern.expand_as(rows)
    yield whole, block[whole:], pattern[: len(block) - whole]
