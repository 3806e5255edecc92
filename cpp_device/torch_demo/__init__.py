"""Importing this makes ``demo`` torch's accelerator, and registers its C++ backend as ``dccl``."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import backend_registration

from torch_demo import module, native

__all__ = ["LIBDCCL", "ProcessGroupDCCL"]

if (_owner := torch._C._get_privateuse1_backend_name()) != "privateuseone":
    raise ImportError(f"a process has one PrivateUse1 device, and here that is {_owner!r}")
native.load_extension()
backend_registration.rename_privateuse1_backend("demo")
torch._register_device_module("demo", module)
backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)

#: The path of the collective library.
LIBDCCL = native.FOLDER / "libdccl.so"
ProcessGroupDCCL = native.load_backend().ProcessGroupDCCL


def _create_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    return ProcessGroupDCCL(store, rank, size, module.current_device())


dist.Backend.register_backend("dccl", _create_backend, devices=["demo"])
