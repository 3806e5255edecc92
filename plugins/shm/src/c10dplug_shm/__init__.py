"""``plug-shm``: CPU tensors between the ranks of one host, through shared memory."""

from __future__ import annotations

import os
import sys

from c10dplug import BackendInfo, hookimpl
from c10dplug_shm import calls, library, symmetric
from c10dplug_shm.communicator import ShmCommunicator
from c10dplug_shm.segments import FOLDER


@hookimpl
def describe_backend() -> BackendInfo:
    return BackendInfo(
        spec_version=2,
        device="cpu",
        communicator=ShmCommunicator,
        blocking=False,
        dtypes=tuple(calls.DTYPES),
        reduce_ops=tuple(calls.OPS),
        tags=True,
        any_source=True,
        concurrent_p2p=True,
        interruptible=True,
        collectives_in_flight=256,
        symmetric_memory=symmetric,
    )


@hookimpl
def unavailable_reason() -> str | None:
    if sys.platform != "linux":
        return "it needs Linux"
    try:
        library.load()
    except library.UnusableCore as error:
        return str(error)
    return None if os.access(FOLDER, os.W_OK) else f"{FOLDER} is missing or not writable"
