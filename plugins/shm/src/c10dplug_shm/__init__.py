"""``plug-shm``: CPU tensors between the ranks of one host, through shared memory."""

from __future__ import annotations

import os
import sys

from c10dplug import BackendInfo, hookimpl
from c10dplug_shm.communicator import COMBINE, ShmCommunicator
from c10dplug_shm.segments import FOLDER


@hookimpl
def describe_backend() -> BackendInfo:
    return BackendInfo(
        spec_version=2,
        device="cpu",
        communicator=ShmCommunicator,
        blocking=True,
        reduce_ops=tuple(COMBINE),
        concurrent_p2p=True,
        thread_safe=True,
        interruptible=True,
    )


@hookimpl
def unavailable_reason() -> str | None:
    if sys.platform != "linux":
        return "it needs Linux"
    return None if os.access(FOLDER, os.W_OK) else f"{FOLDER} is missing or not writable"
