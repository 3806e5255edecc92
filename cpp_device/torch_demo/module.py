"""``torch.demo``. It has no more than the module of torch's OpenReg, so no streams and no events.

Those are reached through ``torch.accelerator``, ``torch.Stream`` and ``torch.Event``.
"""

from __future__ import annotations

import torch

from torch_demo.native import runtime as _runtime

_initialized = False


def _lazy_init() -> None:
    """torch calls it before the first use of the device."""
    global _initialized
    _initialized = True


def is_initialized() -> bool:
    return _initialized


def _is_in_bad_fork() -> bool:
    return bool(_runtime.demoInBadFork())


def is_available() -> bool:
    return device_count() > 0


def device_count() -> int:
    return _runtime.demoDeviceCount()


def current_device() -> int:
    return _runtime.demoCurrentDevice()


def set_device(device: torch.device | str | int) -> None:
    torch.accelerator.set_device_index(device)


class device(torch.accelerator.device_index):
    def __init__(self, device: torch.device | str | int | None) -> None:
        super().__init__(torch.device(device).index if isinstance(device, torch.device | str) else device)


# The device draws from the host's generator.
def manual_seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


manual_seed = manual_seed_all
initial_seed = torch.initial_seed


def get_rng_state(device: object = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(state: torch.Tensor, device: object = None) -> None:
    torch.set_rng_state(state)
