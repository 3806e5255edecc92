"""Which accelerator a thread works on. Opening one that belongs to another rank costs that rank memory."""

from __future__ import annotations

import contextlib
import gc
import os
import socket
from typing import Any

import torch

from c10dplug.hookspec import GroupContext

_SELECTS_DEVICES = "_VISIBLE_DEVICES", "_AFFINITY_MASK"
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


def likely_device(context: GroupContext, known: int | None = None) -> torch.device:
    """Return the device that the program has made current or has used or, failing that, the one torch would guess.

    Every rank of the group has to ask. Any import may have used device 0, so a rank does not take it from another.
    """
    device_type = context.device.type
    module: Any = torch.get_device_module(device_type)
    local_rank, count = os.environ.get("LOCAL_RANK", ""), module.device_count()
    guess = index = (int(local_rank) if local_rank.isdecimal() else context.global_ranks[context.rank]) % count
    if known is not None:
        guess = index = known
    elif _is_initialised(module) and not (index := module.current_device()):
        used = [index for index in range(count) if _is_open(device_type, index)]
        index = guess if guess in used or not used else used[-1]
    with contextlib.suppress(RuntimeError):  # The call that follows names the rank that is absent.
        if _claim(context, index, waits=index == 0 != guess) > 1:
            index = guess
    return torch.device(device_type, index)


def _claim(context: GroupContext, index: int, waits: bool) -> int:
    """Tell the peers of this rank's device. With `waits`, return how many ranks have named it."""
    visible = [value for name, value in sorted(os.environ.items()) if name.endswith(_SELECTS_DEVICES)]
    store, key = context.store, f"likely-device/{socket.gethostname()}/{visible}/{index}"
    store.add(key, 1)
    if store.add("likely-device/answered", 1) == context.size:
        store.set("likely-device/complete", "")
    if not waits:
        return 0
    store.wait(["likely-device/complete"], context.timeout)
    return store.add(key, 0)


def _is_initialised(module: Any) -> bool:
    return getattr(module, "is_initialized", lambda: True)()


def _is_open(device_type: str, index: int) -> bool:
    """Where torch cannot tell, only the first device counts as open."""
    has_context = getattr(torch._C, f"_{device_type}_hasPrimaryContext", None)
    return index == 0 if has_context is None else has_context(index)


def free_graphs(device_type: str) -> None:
    """Reset every graph of the device in this process."""
    if kind := getattr(torch.get_device_module(device_type), f"{device_type.upper()}Graph", None):
        for graph in [each for each in gc.get_objects() if issubclass(type(each), kind)]:
            with contextlib.suppress(RuntimeError):
                graph.reset()
