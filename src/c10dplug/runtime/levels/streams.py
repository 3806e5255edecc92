"""The level within a host, for a plugin with streams."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence, Set
from functools import partial

import torch

from c10dplug.derive.layout import Among
from c10dplug.derive.over_p2p import OverP2P
from c10dplug.derive.wire import Staged, Transfers
from c10dplug.devices import accelerator_of
from c10dplug.hookspec import GroupContext
from c10dplug.loading.plugin import Variant
from c10dplug.runtime.health import Stopped
from c10dplug.runtime.levels.level import Level
from c10dplug.runtime.operation import Operation
from c10dplug.runtime.process.threads import call_bounded


class StreamLevel(Level):
    """Each call runs on a stream of this level's, and the host waits for it.

    A peer's abort lets a kernel end with garbage, and nothing on the device shows that. So a result counts only when
    the peers that gave to it have said, over the plugin between hosts, that their own calls ended well.
    """

    def __init__(self, variant: Variant, context: GroupContext, between: Level, members: Sequence[int]) -> None:
        super().__init__(variant, context)
        self._between, self._members, self._peers = between, members, Among(between, members)
        self._streams: dict[torch.device, torch.Stream] = {}
        self._connected: set[Hashable] = set()

    def _collective(self, name: str, tensors: Sequence[torch.Tensor], outputs: int, *rest: object) -> None:
        super()._collective(name, tensors, outputs, *rest)
        OverP2P(self._peers).barrier(_token())

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        super().exchange(sends, receives)
        self._peers.exchange(*([(_token(), peer) for _, peer in each] for each in (sends, receives)))

    def transfer(self, message: Staged) -> None:
        super().transfer(message)
        assert message.peer is not None
        self._between.transfer(message._replace(tensor=_token(), peer=self._members[message.peer]))

    def _run(
        self,
        operation: Operation,
        call: Callable[..., object],
        tensors: Sequence[torch.Tensor],
        outputs: int,
        kinds: Set[Hashable],
    ) -> None:
        accelerator, inference = accelerator_of(device := tensors[0].device), torch.is_inference_mode_enabled()
        stream = self._streams.get(device) or self._streams.setdefault(device, torch.Stream(device))
        # No abort ends a call that is connecting, so it may have to be left behind.
        connects = self._variant.info.connects_lazily and not kinds <= self._connected
        operation.keep(given := [tensor.clone() for tensor in tensors] if connects else tensors)
        accelerator.current_stream().synchronize()

        def run() -> None:
            with accelerator.on_stream(stream), torch.inference_mode(inference):
                call(*given)
                stream.synchronize()
                if self._health.failure is not None:
                    raise Stopped
                for check in operation.checks:
                    check(True)

        if not connects:
            return self._attempt(operation, run)
        call_bounded(partial(self._attempt, operation, run), math.inf, gives_up=lambda: self._health.failure)
        self._connected |= kinds
        for output, copy in zip(tensors[:outputs], given, strict=False):
            output.copy_(copy)

    def finish_aborted(self) -> None:
        """A handle only orders a stream here, so the memory is kept until that has run."""
        kept = self._unfinished.copy()
        for device, stream in self._streams.copy().items():
            with contextlib.suppress(RuntimeError), accelerator_of(device).on_stream(stream):
                super().finish_aborted()
                stream.synchronize()
        kept.clear()


def _token() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")
