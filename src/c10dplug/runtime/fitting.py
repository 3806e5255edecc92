"""Makes the tensors of a hook call fit a library's alignment, and a message its largest count."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from c10dplug.derive.wire import Staged
from c10dplug.hookspec import BackendInfo

Step = Callable[[], object]

#: Their first tensor is an input too.
_IN_PLACE = "all_reduce", "broadcast", "reduce", "all_gather_uneven"


class Fitter:
    def __init__(self, info: BackendInfo, rank: int) -> None:
        self._alignment, self._max_count, self._rank = info.alignment, info.max_count, rank

    def arguments(self, hook: str, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], list[Step]]:
        """Return the arguments of a collective, and the steps that follow it. Only its first can be an output."""
        fitted = tuple(
            self._aligned(each, filled=bool(index) or hook in _IN_PLACE) if isinstance(each, torch.Tensor) else each
            for index, each in enumerate(arguments)
        )
        only_reads = hook in ("broadcast", "reduce") and (arguments[-1] == self._rank) == (hook == "broadcast")
        if not arguments or fitted[0] is arguments[0] or only_reads:
            return fitted, []
        return fitted, [partial(arguments[0].copy_, fitted[0])]

    def messages(self, messages: Sequence[Staged]) -> tuple[list[Staged], list[Step]]:
        fitted: list[Staged] = []
        steps: list[Step] = []
        for message in messages:
            for piece in message.tensor.split(self._max_count) if self._max_count else [message.tensor]:
                fitted.append(message._replace(tensor=(staged := self._aligned(piece, filled=message.outgoing))))
                if staged is not piece and not message.outgoing:
                    steps.append(partial(piece.copy_, staged))
        return fitted, steps

    def _aligned(self, tensor: torch.Tensor, *, filled: bool) -> torch.Tensor:
        if not tensor.data_ptr() % self._alignment:
            return tensor
        memory = torch.empty(tensor.nbytes + self._alignment, dtype=torch.uint8, device=tensor.device)
        start = -memory.data_ptr() % self._alignment
        staged = memory[start : start + tensor.nbytes].view(tensor.dtype)
        return staged.copy_(tensor) if filled else staged
