"""``plug-shm``: CPU tensors between the ranks of one host, through shared memory."""

from __future__ import annotations

import os
import sys

from c10dplug import BackendInfo, hookimpl
from c10dplug_shm import calls, library, symmetric
from c10dplug_shm.communicator import ShmCommunicator
from c10dplug_shm.segments import FOLDER
from c10dplug_shm.sockets import SocketCommunicator


@hookimpl
def describe_backend() -> BackendInfo:
    if not library.is_built():
        return BackendInfo(
            spec_version=2,
            device="cpu",
            communicator=SocketCommunicator,
            blocking=True,
            concurrent_p2p=True,
            thread_safe=True,
            interruptible=True,
            symmetric_memory=symmetric,
            note="its native core is not built, so it runs slowly, over sockets. "
            f"With a C compiler: {library.BUILD_COMMAND}",
        )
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
    if library.is_built():
        try:
            library.load()
        except library.UnusableCore as error:
            return str(error)
    return None if os.access(FOLDER, os.W_OK) else f"{FOLDER} is missing or not writable"
