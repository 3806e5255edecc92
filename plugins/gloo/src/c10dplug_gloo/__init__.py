"""``plug-gloo``: CPU tensors over torch's Gloo transport."""

from __future__ import annotations

import torch.distributed as dist

from c10dplug import BackendInfo, ReduceOp, hookimpl
from c10dplug_gloo.buffers import EAGER_BYTES, IN_FLIGHT
from c10dplug_gloo.communicator import GlooCommunicator


@hookimpl
def describe_backend() -> BackendInfo:
    return BackendInfo(
        spec_version=2,
        device="cpu",
        variables=("GLOO_",),
        communicator=GlooCommunicator,
        blocking=False,
        reduce_ops=(ReduceOp.SUM, ReduceOp.PRODUCT),  # Gloo's MIN and MAX keep or lose a NaN by its position.
        tags=True,
        any_source=True,
        concurrent_p2p=True,
        thread_safe=True,
        interruptible=True,
        collectives_in_flight=IN_FLIGHT,
        eager_bytes=EAGER_BYTES,
    )


@hookimpl
def unavailable_reason() -> str | None:
    return None if dist.is_gloo_available() else "this build of torch has no Gloo"
