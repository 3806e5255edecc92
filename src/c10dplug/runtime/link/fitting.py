"""Makes the tensors of a hook call fit the library: its alignment, its largest count, and calls that it cannot end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from c10dplug.derive.wire import Message, Staged
from c10dplug.hookspec import BackendInfo
from c10dplug.runtime.link.loans import Loans, can_lend
from c10dplug.runtime.operation import Operation
from c10dplug.runtime.plan import staging

Step = Callable[[], object]

#: Their first tensor is an input too.
_IN_PLACE = "all_reduce", "broadcast", "reduce", "all_gather_uneven"


class Fitter:
    def __init__(self, info: BackendInfo) -> None:
        self._alignment, self._max_count = info.alignment, info.max_count
        # With streams, the order of the stream keeps the library's writes before the program's.
        self._lends = not (info.streams or info.interruptible)
        self.fits_collectives = self._lends or info.alignment > 1
        self._fits_messages = self._lends or info.alignment > 1 or info.max_count
        self.leaves_alone = not self._fits_messages
        self._streams = info.streams

    def arguments(self, operation: Operation, hook: str, arguments: Sequence[Any], rank: int) -> tuple[Any, list[Step]]:
        """Return the arguments of a collective, and the steps that follow it. Only its first can be an output."""
        fitted = [
            self._fitted(operation, each, self._lends, filled=bool(index) or hook in _IN_PLACE)
            if isinstance(each, torch.Tensor)
            else each
            for index, each in enumerate(arguments)
        ]
        if not arguments or not isinstance(output := arguments[0], torch.Tensor) or _is_same(fitted[0], output):
            return fitted, []
        only_reads = hook in ("broadcast", "reduce") and (arguments[-1] == rank) == (hook == "broadcast")
        return fitted, [] if only_reads else [partial(output.copy_, fitted[0])]

    def messages(self, operation: Operation, messages: list[Staged]) -> tuple[list[Staged], list[Step]]:
        fitted: list[Staged] = []
        steps: list[Step] = []
        for message in messages:
            outgoing, tensor, peer, tag, signature = message
            if peer is not None and not self._fits_messages:
                fitted.append(message)
                continue
            lends, most = self._lends_message(peer), self._max_count
            for piece in tensor.split(most) if most and tensor.numel() > most else [tensor]:
                # The user's receive may be longer than its message.
                given = self._fitted(operation, piece, lends, filled=outgoing or bool(operation.messages))
                fitted.append(Staged(outgoing, given, peer, tag, signature))
                if not outgoing and not _is_same(given, piece):
                    steps.append(partial(piece.copy_, given))
        return fitted, steps

    def is_direct(self, receive: Message) -> bool:
        """Say whether the library writes a receive straight into the program's tensor."""
        tensor = receive.tensor
        if staging.alias(tensor) is None or (self._lends_message(receive.peer) and not can_lend([tensor])):
            return False
        return self._alignment == 1 or not (self._max_count or tensor.data_ptr() % self._alignment)

    def _lends_message(self, peer: int | None) -> bool:
        return self._lends or (peer is None and not self._streams)

    def _fitted(self, operation: Operation, tensor: torch.Tensor, lends: bool, *, filled: bool) -> torch.Tensor:
        if not tensor.data_ptr() % self._alignment:
            if not lends or not tensor.numel():
                return tensor
            if operation.loans is None:
                operation.loans = Loans((*operation.inputs, *operation.outputs))
            if (lent := operation.loans.lend(tensor)) is not None:
                return lent
        memory = torch.empty(tensor.nbytes + self._alignment - 1, dtype=torch.uint8, device=tensor.device)
        start = -memory.data_ptr() % self._alignment
        copy = memory[start : start + tensor.nbytes].view(tensor.dtype)
        return copy.copy_(tensor) if filled else copy


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or first.data_ptr() == second.data_ptr()
