"""XPU tensors over torch's ``ProcessGroupXCCL``. This has not run on an XPU."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from c10dplug import BackendInfo, GroupContext, ReduceOp
from c10dplug.kits import NativeStreamCommunicator
from c10dplug_xccl import ipex

_BLOCKING_WAIT = "TORCH_XCCL_BLOCKING_WAIT"  # It outranks XCCL_BLOCKING_WAIT.
_constructing = threading.Lock()


class XcclCommunicator(NativeStreamCommunicator):
    # XCCL has neither. Its methods of these names are those of torch's base class, which do nothing or raise.
    abort = get_error = None  # type: ignore[assignment]

    def __init__(self, context: GroupContext) -> None:
        ipex.import_if_usable()
        xccl: Any = c10d.ProcessGroupXCCL
        arguments = [context.store, context.rank, context.size]
        if xccl.Options is not c10d.Backend.Options:  # On torch 2.8 it only inherits them.
            arguments.append(self.options_for(context, xccl.Options))
        elif context.options is not None:
            raise TypeError(f"plug-xccl takes no pg_options on torch {torch.__version__}, and got {context.options!r}")
        with _waits_left_to_us():
            backend = xccl(*arguments)
        super().__init__(context, backend)


@contextlib.contextmanager
def _waits_left_to_us() -> Iterator[None]:
    """With that variable a work's wait blocks the host, inside a hook, where no timeout can end it.

    A backend reads it when it is constructed. ``os.environ`` keeps the user's value, which c10dplug heeds itself.
    """
    with _constructing:
        os.putenv(_BLOCKING_WAIT, "0")
        try:
            yield
        finally:
            if _BLOCKING_WAIT in os.environ:
                os.putenv(_BLOCKING_WAIT, os.environ[_BLOCKING_WAIT])
            else:
                os.unsetenv(_BLOCKING_WAIT)


INFO = BackendInfo(
    spec_version=2,
    device="xpu",
    communicator=XcclCommunicator,
    blocking=False,
    reduce_ops=(ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX),
    streams=True,
    connects_lazily=True,  # Also with device_id: XCCL has no eager connection.
    variables=("CCL_",),
)


def unavailable_reason() -> str | None:
    if not hasattr(c10d, "ProcessGroupXCCL"):
        return f"torch {torch.__version__} was built without XCCL"
    return None if torch.xpu.device_count() else "torch finds no XPU"
