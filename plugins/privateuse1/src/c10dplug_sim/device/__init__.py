"""The device ``sim``: a PrivateUse1 device in pure Python, whose memory is the host's. It knows nothing of c10dplug.

It stands in for a vendor's torch extension, and leans on private parts of torch where a real one uses C++.
"""

from __future__ import annotations

import threading

import torch

_registering = threading.Lock()


def unavailable_reason() -> str | None:
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        return f"torch {torch.__version__} cannot take a device written in Python, as 'sim' is. torch 2.11 can"
    owner = torch._C._get_privateuse1_backend_name()
    if owner not in ("privateuseone", "sim"):
        return f"a process has one PrivateUse1 device, and here that is {owner!r}"
    return None


def register_device() -> None:
    """Make ``sim`` the process's accelerator, for good. Call it before the first ``backward()``."""
    with _registering:
        if (reason := unavailable_reason()) is not None:
            raise RuntimeError(reason)
        if hasattr(torch, "sim"):
            return
        from c10dplug_sim.device import kernels, memory, module

        torch.utils.backend_registration._setup_privateuseone_for_python_backend("sim", module)
        kernels.register()
        memory.register_deserializer()
