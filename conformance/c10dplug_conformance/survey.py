"""What a process learns about the backend and the machine once the user's modules are imported.

It runs in a throw-away rank, since it opens the device.
"""

from __future__ import annotations

import os
import platform
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist

OF_TORCH_AND_THE_SUITE = "TORCH_DISTRIBUTED_", "C10DPLUG_"
_BUILT_IN = "gloo", "nccl", "mpi", "ucc", "xccl"
#: For a backend that is no plugin.
_OF_LIBRARIES = "GLOO_", "NCCL_", "CCL_", "TORCH_NCCL_"


def survey(backend: str, device: str | None) -> dict[str, Any]:
    lazy = metadata.entry_points(group="torch.distributed.backends").names
    facts: dict[str, Any] = {
        "known_backends": sorted({*dist.Backend.backend_list, *lazy} - {"undefined"}),
        "device": device or _default_device(backend),
    }
    facts["not_built"] = [name for name in _BUILT_IN if not dist.is_backend_available(name)]
    if "FAKE" not in dist.Backend._plugins and "fake" not in lazy:  # torch lists it before a module has registered it.
        facts["known_backends"] = [name for name in facts["known_backends"] if name != "fake"]
    try:
        torch.device(facts["device"])
    except RuntimeError as error:
        return facts | {"device_error": str(error)}
    return facts | _device_facts(facts["device"])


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
    return {"units": torch.accelerator.device_count() if has_streams else None, "device_name": name}


def host_environment() -> dict[str, Any]:
    return {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "suite": metadata.version("c10dplug"),
        "platform": platform.platform(),
        "cpus": os.cpu_count(),
        "variables": shown_variables((*_OF_LIBRARIES, *OF_TORCH_AND_THE_SUITE)),
    }


def shown_variables(prefixes: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(prefixes)}
