"""``torch.sim``. There is one device, whose kernels finish before they return, so streams and events do nothing."""

from __future__ import annotations

import contextlib

import torch

from c10dplug_sim.device.memory import pinned_bytes as pinned_bytes

Stream, Event = torch.Stream, torch.Event
stream = device = contextlib.nullcontext


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: torch.device | str | int) -> None:
    index = device if isinstance(device, int) else torch.device(device).index
    if index is not None and index > 0:
        raise ValueError(f"there is no sim:{index}; every process has its own sim:0")


def current_stream(device: object = None) -> torch.Stream:
    return torch.Stream("sim")


def synchronize(device: object = None) -> None:
    """Kernels have finished already. This does not wait for collectives."""


def manual_seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # The device draws from the host's generator.


def get_rng_state(device: object = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(state: torch.Tensor, device: object = None) -> None:
    torch.set_rng_state(state)
