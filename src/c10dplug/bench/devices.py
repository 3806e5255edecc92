"""Which device each rank of a run uses, and what it takes for several to use one."""

from __future__ import annotations

import importlib
import os
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from c10dplug.bench.measure import Peers
from c10dplug.bench.plan import BenchError
from c10dplug.discovery import parse_backend
from c10dplug.loading import catalog

#: Takes a backend, a device type and whether all ranks are on one host, and returns the variables for sharing.
Sharer = Callable[[str, str, bool], dict[str, str]]


@dataclass(frozen=True)
class Sharing:
    ranks_per_device: int
    variables: dict[str, str]


def share(backends: Sequence[str], device: torch.device, peers: Peers, sharer: Sharer | None) -> Sharing | None:
    """Find out whether ranks share an accelerator. If so, set the variables that `sharer` gives."""
    if device.type == "cpu" or torch.Stream(device).stream_id == torch.Stream(device).stream_id:
        return None  # Without streams it is no accelerator.
    module = torch.get_device_module(device)
    properties = module.get_device_properties(device.index) if hasattr(module, "get_device_properties") else None
    # A launcher may show each rank only its own device, as number 0.
    places = peers.exchange([socket.gethostname(), device.index, str(getattr(properties, "uuid", ""))])
    if (most := max(Counter(map(tuple, places)).values())) == 1:
        return None
    one_host = len({host for host, _, _ in places}) == 1
    variables: dict[str, str] = {}
    if sharer:
        for backend in backends:
            variables |= sharer(backend, device.type, one_host)
    os.environ.update({name: value.replace("{rank}", str(peers.rank)) for name, value in variables.items()})
    return Sharing(most, variables)


def select_device(backends: Sequence[str], wanted: str | None, local_rank: int) -> torch.device:
    offered = [_devices_of(backend, wanted) for backend in backends]
    kind = wanted or offered[0][0]
    for backend, devices in zip(backends, offered, strict=True):
        if kind not in devices:
            raise BenchError(f"{backend} takes {' or '.join(devices)} tensors, and this run is on {kind}")
    if kind == "cpu":
        return torch.device(kind)
    module = torch.get_device_module(kind)
    if not (count := module.device_count()):
        raise BenchError(f"this machine has no {kind} device")
    if hasattr(module, "set_device"):
        module.set_device(local_rank % count)
    return torch.device(kind, local_rank % count)


def _devices_of(backend: str, wanted: str | None) -> list[str]:
    """Return the device types of a backend string, the preferred one first, and make a plugin's device exist."""
    devices = []
    for device, name in parse_backend(backend):
        if name in catalog.names():
            variant = catalog.load(name).variant(device or wanted)
            if reason := variant.unavailable():
                raise BenchError(f"{name} cannot run here: {reason}")
            for module in variant.info.rank_imports:
                importlib.import_module(module)
            devices.append(variant.info.device)
        elif name in (native := _native_names()):
            devices += [device] if device else dist.Backend.backend_capability.get(name) or ["cpu"]
        else:
            known = ", ".join(sorted({*native, *catalog.names()}))
            raise BenchError(f"unknown backend {name!r}; known backends: {known}. --import MODULE can register another")
    return devices


def _native_names() -> list[str]:
    return [name for name in dist.Backend.backend_list if name != "undefined" and dist.is_backend_available(name)]
