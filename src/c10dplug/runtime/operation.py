"""A validated request, from its issue until the plugin is done with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from c10dplug.derive.wire import Message

if TYPE_CHECKING:
    from c10dplug.runtime.work import Work


class Operation:
    # Defaults live on the class, so that the common operation sets few attributes.
    messages: Sequence[Message] = ()  # The user's sends and receives, before staging.
    coalesced = False
    blocks_host = False  # On a device with streams, only a barrier makes the host wait.
    timeout: float | None = None
    sequence = 0
    issued = 0.0
    work: Work | None = None
    is_async = False

    def __init__(
        self,
        name: str,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        collectives: Sequence[Callable[[], None]] = (),
    ) -> None:
        self.name, self.inputs, self.outputs, self.collectives = name, inputs, outputs, collectives

    def drop_tensors(self) -> None:
        self.inputs = self.outputs = self.collectives = self.messages = ()

    def __str__(self) -> str:
        return f"{self.name} (sequence number {self.sequence})"
