"""Which accelerator a thread works on. Opening one that belongs to another rank costs that rank memory."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch

_UNCHANGED = contextlib.nullcontext()


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make the device current, and afterwards the former one, without opening that as `set_device` would."""
    guard = getattr(torch.get_device_module(device.type), "device", None)
    return _UNCHANGED if guard is None or device.index is None else guard(device.index)


def chosen_device(device_type: str) -> torch.device | None:
    """Return the current device, unless that is only the one on which every thread starts."""
    module: Any = torch.get_device_module(device_type)
    if not _is_initialised(module):
        return None
    index = module.current_device()
    return torch.device(device_type, index) if index or _is_open(device_type, 0) else None


def likely_device(device_type: str, global_rank: int) -> torch.device:
    """Return the device that the program has made current or has used or, failing that, the one torch would guess."""
    module: Any = torch.get_device_module(device_type)
    local_rank, count = os.environ.get("LOCAL_RANK", ""), module.device_count()
    guess = (int(local_rank) if local_rank.isdecimal() else global_rank) % count
    if not _is_initialised(module):
        return torch.device(device_type, guess)
    if index := module.current_device():
        return torch.device(device_type, index)
    used = [index for index in range(count) if _is_open(device_type, index)]
    return torch.device(device_type, guess if guess in used or not used else used[-1])


def _is_initialised(module: Any) -> bool:
    return getattr(module, "is_initialized", lambda: True)()


def _is_open(device_type: str, index: int) -> bool:
    """Where torch cannot tell, only the first device counts as open."""
    has_context = getattr(torch._C, f"_{device_type}_hasPrimaryContext", None)
    return index == 0 if has_context is None else has_context(index)
