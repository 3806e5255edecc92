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


def likely_device(device_type: str, global_rank: int) -> torch.device:
    """Return the device that the program has made current or, if it has made none, the one that torch would guess."""
    module: Any = torch.get_device_module(device_type)
    index = module.current_device() if _is_initialised(module) else 0
    if index == 0:  # That is also where every thread starts.
        local_rank = os.environ.get("LOCAL_RANK", "")
        if local_rank.isdecimal():
            index = int(local_rank) % module.device_count()
        elif not _first_is_open(device_type, module):
            index = global_rank % module.device_count()
    return torch.device(device_type, index)


def _first_is_open(device_type: str, module: Any) -> bool:
    has_context = getattr(torch._C, f"_{device_type}_hasPrimaryContext", lambda index: True)
    return _is_initialised(module) and has_context(0)


def _is_initialised(module: Any) -> bool:
    return getattr(module, "is_initialized", lambda: True)()
