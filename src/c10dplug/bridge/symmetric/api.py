"""The functions of torch's symmetric memory, for the device types that a plugin serves. `stock` is the one replaced."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from c10dplug.bridge import applying
from c10dplug.bridge.common.access import backends_in
from c10dplug.bridge.common.frames import called_by_inductors_fusion
from c10dplug.bridge.dynamo import hide, hide_methods
from c10dplug.bridge.patching import When
from c10dplug.bridge.probing import blaming_torch
from c10dplug.bridge.symmetric.patches import PATCHES
from c10dplug.devices import current_device
from c10dplug.errors import PluginError, UnsupportedError
from c10dplug.loading import catalog
from c10dplug.loading.plugin import Variant
from c10dplug.runtime.group import Group
from c10dplug.symmetric import allocations
from c10dplug.symmetric.handle import SymmetricMemory, handle_for
from c10dplug.symmetric.meeting import Meeting

_torch: Any = c10d._SymmetricMemory
_latest: dict[str, Variant] = {}  # By device type.

hide_methods(SymmetricMemory)


def serve(variant: Variant) -> None:
    """Patch torch for a plugin that has the hooks, unless torch has an allocator of its own for the device."""
    if _latest.get(device := variant.info.device) is not variant and _torch.get_backend(torch.device(device)) is None:
        _patch_for(device, variant.plugin.name)
        _latest[device] = variant


def _patch_for(device_type: str, plugin: str) -> None:
    with blaming_torch(plugin):
        applying.apply(PATCHES, When.FIRST_SYMMETRIC, device_type)
        if not dist.is_nccl_available():
            applying.apply(PATCHES, When.FIRST_SYMMETRIC_WITHOUT_NCCL)


@hide
def empty_strided_p2p(
    stock: Any, size: Any, stride: Any, dtype: Any, device: Any, group_name: Any = None, alloc_id: Any = None
) -> torch.Tensor:
    device = torch.device(device)
    if (variant := _provider(device, group_name)) is not None:
        serve(variant)
    elif device.type == "cpu":
        _patch_for("cpu", "c10dplug")
    else:
        return stock(size, stride, dtype, device, group_name, alloc_id)
    if device.index is None and device.type != "cpu":
        device = current_device(device.type)
    return allocations.empty(variant, size, stride, dtype, device, group_name, alloc_id)


def _provider(device: torch.device, group_name: str | None) -> Variant | None:
    """The plugin of the named group, of the default group, of the latest group, or else the only candidate."""
    group = dist.GroupMember.WORLD if group_name is None else c10d._resolve_process_group(group_name)
    for backend in backends_in(group, device):
        if backend._group.info.symmetric_memory is not None:
            return backend._group.variant
    if device.type in _latest or device.type == "cpu":  # There the choice can wait for the first rendezvous.
        return _latest.get(device.type)
    found = []
    for name in _candidates(device):
        with contextlib.suppress(PluginError):  # It is broken, or serves other devices.
            variant = catalog.load(name).variant(device.type)
            if variant.info.symmetric_memory is not None and variant.unavailable() is None:
                found.append(variant)
    if len(found) > 1:
        names = " and ".join(variant.plugin.name for variant in found)
        raise PluginError(f"{names} offer symmetric memory on {device.type}. Choose one by making its group first")
    return found[0] if found else None


def _candidates(device: torch.device) -> list[str]:
    """The device's default backend, and the plugins that are loaded already. No other is imported to ask it."""
    default = catalog.default_for(device.type)
    return [name for name in catalog.names() if name == default or catalog.is_loaded(name)]


def rendezvous(stock: Any, tensor: torch.Tensor, group_name: str | None = None) -> Any:
    if (allocation := allocations.find(tensor)) is None:
        return None if tensor.device.type in _latest else stock(tensor, group_name)
    if (name := allocation.group_name if group_name is None else group_name) is None:
        raise RuntimeError("rendezvous needs a group, since none was named when the tensor was allocated")
    return handle_for(meeting_of("rendezvous", tensor, name), tensor, name)


def is_symm_mem_tensor(stock: Any, tensor: torch.Tensor) -> bool:
    return allocations.find(tensor) is not None or stock(tensor)


def is_enabled_for_group(stock: Any, group_name: str) -> bool:
    with contextlib.suppress(RuntimeError):  # There is no such group.
        for backend in backends_in(c10d._resolve_process_group(group_name)):
            if backend._group.info.symmetric_memory is not None and backend._group.info.device in _latest:
                return True
    return stock(group_name)


def is_nccl_available(stock: Any) -> bool:
    return stock() or called_by_inductors_fusion()


def group_named(what: str, group_name: str, device: torch.device) -> Group:
    backends = backends_in(c10d._resolve_process_group(group_name), device)
    if not backends or backends[0]._group.info.symmetric_memory is None:
        backend = backends[0]._group.name if backends else "no plugin"
        raise UnsupportedError(
            f"{what}: the group {group_name!r} does not support symmetric memory on {device.type}: it has {backend} "
            f"there, and needs a plugin with the hooks, such as {_latest[device.type].plugin.name}"
        )
    return backends[0]._group


def meeting_of(what: str, tensor: torch.Tensor, group_name: str) -> Meeting:
    group = group_named(what, group_name, tensor.device)
    if (allocation := allocations.find(tensor)) is None:
        raise RuntimeError(f"{group.name}: {what}: the input must be allocated with empty() or empty_strided_p2p()")
    if allocation.variant is None:
        allocation.move_to(group.variant, tensor.untyped_storage())
    elif allocation.variant is not group.variant:
        raise RuntimeError(
            f"{group.name}: {what}: the tensor has the memory of {allocation.variant.plugin.name}. "
            "Name the group in empty_strided_p2p"
        )
    return allocation.meet(group, tensor.untyped_storage(), _torch.signal_pad_size)
