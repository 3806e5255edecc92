"""Which device a C library's communicator is for, in a group without ``device_id``."""

from __future__ import annotations

import torch

from c10dplug.hookspec import GroupContext

connected_devices: set[torch.device] = set()


def current_device(kind: str) -> torch.device:
    return torch.device(kind, torch.accelerator.current_device_index())


def ranks_trust_current_devices(context: GroupContext) -> bool:
    """Agree on whether the current devices are the ranks' own. Device 0 is also current where nobody has chosen one.

    Connecting at once is better where it is right, since it takes every rank, and a first send involves only two.
    """
    store, current = context.store, current_device(context.device.type)
    if current.index:
        store.add("device/chosen", 1)
    elif current not in connected_devices and torch.accelerator.device_count() > 1:
        store.add("device/unsure", 1)
    if store.add("device/answered", 1) == context.size:
        trusted = store.add("device/chosen", 0) or not store.add("device/unsure", 0)
        store.set("device/trusted", "yes" if trusted else "no")
    store.wait(["device/trusted"], context.timeout)
    return store.get("device/trusted") == b"yes"
