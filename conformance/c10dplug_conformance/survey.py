"""What a process learns about the backend and the machine once the user's modules are imported.

It runs in a throw-away rank, since it opens the device.
"""

from __future__ import annotations

import os
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .revision import revision
from .variables import shown_variables

OF_TORCH_AND_THE_SUITE = "TORCH_DISTRIBUTED_", "C10DPLUG_"
_BUILT_IN = "gloo", "nccl", "mpi", "ucc", "xccl"
_LAZY_BACKENDS = "torch.distributed.backends"
_THREADED = "torch.testing._internal.distributed.multi_threaded_pg"
_NVIDIA_DRIVER = Path("/sys/module/nvidia/version")
#: For a backend that is no plugin.
_OF_LIBRARIES = "GLOO_", "NCCL_", "CCL_", "TORCH_NCCL_"


def survey(backend: str, device: str | None, is_plugin: bool, imports: Sequence[str]) -> dict[str, Any]:
    lazy = metadata.entry_points(group=_LAZY_BACKENDS).names
    facts: dict[str, Any] = {
        "known_backends": sorted({*dist.Backend.backend_list, *lazy} - {"undefined"}),
        "device": device or _default_device(backend),
    }
    facts["not_built"] = [name for name in _BUILT_IN if not dist.is_backend_available(name)]
    if "FAKE" not in dist.Backend._plugins and "fake" not in lazy:  # torch lists it before a module has registered it.
        facts["known_backends"] = [name for name in facts["known_backends"] if name != "fake"]
    if not is_plugin:
        facts |= _origin(_name_for(backend, facts["device"]), imports)
    try:
        torch.device(facts["device"])
    except RuntimeError as error:
        return facts | {"device_error": str(error)}
    return facts | _device_facts(facts["device"])


def _name_for(backend: str, device: str) -> str:
    names = dict(part.strip().rpartition(":")[::2] for part in backend.lower().split(","))
    return names.get(device) or next(iter(names.values()))


def _origin(name: str, imports: Sequence[str]) -> dict[str, Any]:
    """Where a backend that is no plugin comes from."""
    module = "torch" if name in _BUILT_IN else ""
    if registered := dist.Backend._plugins.get(name.upper()):
        creator = registered.creator_fn
        module = getattr(getattr(creator, "func", creator), "__module__", None) or ""
    lazy = [each.dist.name for each in metadata.entry_points(group=_LAZY_BACKENDS, name=name) if each.dist]
    # A creator in C++ may name no module. The import that registered it does.
    packages = [each.partition(".")[0] for each in ([module] if module else imports)]
    known = {"torch": ["torch"]} if packages == ["torch"] else metadata.packages_distributions()
    owners = lazy or [owner for package in packages for owner in known.get(package, ())]
    has_nccl = name == "nccl" and dist.is_nccl_available()
    return {
        "distribution": f"{owners[0]} {metadata.version(owners[0])}" if owners else None,
        "library": f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}" if has_nccl else None,
        "needs_one_process": module == _THREADED,
    }


def _default_device(backend: str) -> str:
    if ":" in backend:
        return backend.partition(":")[0].strip().lower()
    devices = dist.Backend.backend_capability.get(backend.lower()) or ["cpu"]
    return "cpu" if "cpu" in devices else devices[0]


def _device_facts(device: str) -> dict[str, Any]:
    """``units`` is the number of accelerators, or None if any number of ranks can use the device."""
    if device == "cpu":
        return {"units": None, "device_name": platform.processor() or platform.machine()}
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device:
        return {"units": 0, "device_name": None}
    has_streams = torch.Stream(device).stream_id != torch.Stream(device).stream_id
    module = torch.get_device_module(device)
    name = module.get_device_name(0) if hasattr(module, "get_device_name") else device
    units = torch.accelerator.device_count() if has_streams else None
    return {"units": units, "device_name": name, "driver": _driver(device, module)}


def _driver(device: str, module: Any) -> str | None:
    if device == "cuda":
        return _NVIDIA_DRIVER.read_text().strip() if _NVIDIA_DRIVER.exists() else None
    properties = module.get_device_properties(0) if hasattr(module, "get_device_properties") else None
    return str(getattr(properties, "driver_version", "")) or None


def host_environment() -> dict[str, Any]:
    return {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "suite": metadata.version("c10dplug"),
        "revision": revision(),
        "platform": platform.platform(),
        "cpus": os.cpu_count(),
        "variables": shown_variables((*_OF_LIBRARIES, *OF_TORCH_AND_THE_SUITE)),
    }
