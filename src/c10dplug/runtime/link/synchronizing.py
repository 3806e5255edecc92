"""The proxy of a plugin that serves a device and knows nothing of its streams."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from c10dplug.devices import accelerator_of
from c10dplug.operations import OPERATIONS
from c10dplug.runtime.link.hooks import WAIT

_MOVE_DATA = {*OPERATIONS, "end_coalescing", WAIT}


class Synchronizing:
    """Makes the tensors' device current, and waits for the thread's stream before and after the library."""

    def __init__(self, device: torch.device) -> None:
        self._device = device  # That of the latest tensors.

    def __call__(self, name: str, arguments: Mapping[str, Any], call: Callable[[], Any]) -> Any:
        devices = (each.device for each in arguments.values() if isinstance(each, torch.Tensor))
        device = self._device = next(devices, self._device)
        if name not in _MOVE_DATA or device.index is None:
            return call()
        with (accelerator := accelerator_of(device)).selected():
            accelerator.current_stream().synchronize()
            result = call()
            accelerator.current_stream().synchronize()
            return result
