"""One collective at one size: its buffers, their contents, and the right answer by local arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from c10dplug.bench.plan import REDUCTIONS

Allocate = Callable[[int, torch.dtype], torch.Tensor]
Call = Callable[[], object]

_PERIOD = 4099  # A prime, so that a block which lands at the wrong power-of-two offset is noticed.
_POISON = 127  # No input or result has this value.
_IN_PLACE = ("all_reduce", "broadcast", "reduce")


@dataclass(frozen=True, kw_only=True)
class Case:
    collective: str
    nominal_size: int
    dtype: torch.dtype
    op: str | None
    root: int
    rank: int
    ranks: int

    @property
    def count(self) -> int:
        """Elements in one rank's block, as in nccl-tests, but never none."""
        return max(1, self.nominal_size // self.dtype.itemsize // self._blocks)

    @property
    def size(self) -> int:
        return self.count * self._blocks * self.dtype.itemsize

    @property
    def _blocks(self) -> int:
        return 1 if self.collective in _IN_PLACE else self.ranks

    def buffers(self, allocate: Allocate) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the output and the input, which are one tensor where torch's call is in place."""
        whole = self.count * self._blocks
        output = allocate(self.count if self.collective in ("reduce_scatter", "scatter") else whole, self.dtype)
        if self.collective in _IN_PLACE:
            return output, output
        return output, allocate(self.count if self.collective in ("all_gather", "gather") else whole, self.dtype)

    def fill(self, output: torch.Tensor, input: torch.Tensor) -> None:
        output.fill_(_POISON)
        input.copy_(self._tiled(self._pattern(self.rank), 0, input.numel()))

    def count_wrong(self, output: torch.Tensor) -> int:
        if self.collective in ("reduce", "gather") and self.rank != self.root:
            return 0
        start = self.rank * self.count if self.collective in ("reduce_scatter", "all_to_all", "scatter") else 0
        if self.collective in REDUCTIONS:
            patterns = [self._reduced()]
        elif self.collective in ("broadcast", "scatter"):
            patterns = [self._pattern(self.root)]
        else:
            patterns = [self._pattern(rank) for rank in range(self.ranks)]
        blocks = zip(output.cpu().split(self.count), patterns, strict=True)
        return sum(self._differences(block, self._tiled(pattern, start, self.count)) for block, pattern in blocks)

    def _differences(self, actual: torch.Tensor, expected: torch.Tensor) -> int:
        if self.op == "avg" and self.dtype.is_floating_point:  # A backend may divide before it adds.
            tolerance = min(self.ranks, 16) * torch.finfo(self.dtype).eps
            return int((~torch.isclose(actual, expected, rtol=tolerance, atol=0)).count_nonzero())
        return int((actual != expected).count_nonzero())

    def _pattern(self, rank: int) -> torch.Tensor:
        """One period of a rank's input. Any reduction of these is below 127, and so exact in every dtype."""
        values = torch.randint(101, (_PERIOD,), generator=torch.Generator().manual_seed(rank), device="cpu")
        turn = (torch.arange(_PERIOD, device="cpu") + rank) % self.ranks
        if self.op in ("sum", "avg"):
            return torch.where(turn < 15, values % 8 + 1, 0)
        return torch.where(turn < 4, values % 3 + 1, 1) if self.op == "prod" else values

    def _reduced(self) -> torch.Tensor:
        inputs = torch.stack([self._pattern(rank) for rank in range(self.ranks)])
        if self.op == "avg":
            return inputs.double().mean(0)
        return getattr(inputs, {"min": "amin", "max": "amax"}.get(str(self.op), str(self.op)))(0)

    def _tiled(self, pattern: torch.Tensor, start: int, count: int) -> torch.Tensor:
        return pattern.to(self.dtype).roll(-(start % _PERIOD)).repeat(-(-count // _PERIOD))[:count]
