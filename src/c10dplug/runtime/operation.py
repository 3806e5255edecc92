"""A validated request, from its issue until the plugin is done with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from c10dplug.derive.wire import Message

if TYPE_CHECKING:
    from c10dplug.runtime.work import Work


class Operation:
    def __init__(
        self,
        name: str,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        collectives: Sequence[Callable[[], None]] = (),
    ) -> None:
        self.name, self.inputs, self.outputs, self.collectives = name, inputs, outputs, collectives
        self.messages: Sequence[Message] = ()  # The user's sends and receives, before staging.
        self.coalesced = self.is_async = False
        self.blocks_host = False  # On a device with streams, only a barrier makes the host wait.
        self.timeout: float | None = None
        self.sequence = 0
        self.issued = 0.0
        self.work: Work | None = None

    def drop_tensors(self) -> None:
        self.inputs = self.outputs = self.collectives = self.messages = ()

    def __str__(self) -> str:
        return f"{self.name} (sequence number {self.sequence})"
