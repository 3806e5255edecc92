"""``plug-gloo``: CPU tensors over torch's Gloo transport."""

from __future__ import annotations

import sys

import torch
import torch.distributed as dist

from c10dplug import BackendInfo, ReduceOp, hookimpl
from c10dplug_gloo.buffers import EAGER_BYTES, IN_FLIGHT
from c10dplug_gloo.communicator import GlooCommunicator
from c10dplug_gloo.waiting import can_end_waits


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
    if not dist.is_gloo_available():
        return "this build of torch has no Gloo"
    if sys.platform != "linux":  # There Gloo runs over libuv, where a receive that times out closes no connection.
        return "it needs Linux: elsewhere neither a timeout nor an abort can end one of Gloo's transfers"
    if not can_end_waits():
        return f"torch {torch.__version__} hides the C++ abort of Gloo's transfers, so a timeout could not end one"
    return None
