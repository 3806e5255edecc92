"""The proxy of a plugin that serves a device and knows nothing of its streams."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from c10dplug.devices import accelerator_of
from c10dplug.operations import OPERATIONS
from c10dplug.runtime.link.hooks import WAIT

_MOVE_DATA = {*OPERATIONS, "start_coalescing", "end_coalescing", "poll", WAIT}
_of_this_thread = threading.local()


class Synchronizing:
    """Each thread works on a stream of its own, which nothing of the program holds up, and leaves it empty."""

    def __init__(self, device: torch.device) -> None:
        self._device = device  # That of the latest tensors.

    def __call__(self, name: str, arguments: Mapping[str, Any], call: Callable[[], Any]) -> Any:
        if name not in _MOVE_DATA:
            return call()
        with self.on_own_stream(arguments.values()) as synchronize:
            synchronize()  # Staging copies are on it.
            return call()

    @contextlib.contextmanager
    def on_own_stream(self, values: Iterable[object]) -> Iterator[Callable[[], object]]:
        devices = (each.device for each in values if isinstance(each, torch.Tensor))
        device = self._device = next(devices, self._device)
        if device.index is None:
            yield bool
            return
        accelerator, streams = accelerator_of(device), vars(_of_this_thread)
        with accelerator.selected():
            stream = streams.get(str(device)) or streams.setdefault(str(device), torch.Stream(device))
            with accelerator.on_stream(stream):
                try:
                    yield stream.synchronize
                finally:  # After an error too, or a kernel could write to memory that the program has back.
                    stream.synchronize()
