"""Which device and stream a C library works on."""

from __future__ import annotations

import contextlib

import torch
import torch.distributed as dist

from c10dplug.devices import accelerator_of, current_device, device_count
from c10dplug.hookspec import GroupContext

connected_devices: set[torch.device] = set()


def native_stream(device: torch.device) -> int:
    try:
        return accelerator_of(device).current_stream().native_handle  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError) as error:  # An older torch, or a device that does not implement it.
        kind, why = device.type, str(error).partition("\n")[0]
    with contextlib.suppress(AttributeError):
        return getattr(torch.get_device_module(kind).current_stream(device), f"{kind}_stream")
    raise dist.DistBackendError(
        f"the library needs a stream, and neither torch.Stream.native_handle ({why}) nor "
        f"torch.{kind}.current_stream().{kind}_stream gives one: override LibraryCommunicator.stream"
    )


def ranks_trust_current_devices(context: GroupContext) -> bool:
    """Agree on whether the current devices are the ranks' own. Device 0 is also current where nobody has chosen one.

    Connecting at once is better where it is right, since it takes every rank, and a first send involves only two.
    """
    store, current = context.store, current_device(context.device.type)
    if current.index:
        store.add("device/chosen", 1)
    elif current not in connected_devices and device_count(current.type) > 1:
        store.add("device/unsure", 1)
    if store.add("device/answered", 1) == context.size:
        trusted = store.add("device/chosen", 0) or not store.add("device/unsure", 0)
        store.set("device/trusted", "yes" if trusted else "no")
    store.wait(["device/trusted"], context.timeout)
    return store.get("device/trusted") == b"yes"
