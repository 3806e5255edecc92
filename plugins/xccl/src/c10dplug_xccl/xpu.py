"""XPU tensors over torch's ``ProcessGroupXCCL``. This has not run on an XPU."""

from __future__ import annotations

from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from c10dplug import BackendInfo, GroupContext, ReduceOp
from c10dplug.kits import NativeStreamCommunicator
from c10dplug_xccl import ipex


class XcclCommunicator(NativeStreamCommunicator):
    def __init__(self, context: GroupContext) -> None:
        ipex.import_if_usable()
        xccl: Any = c10d.ProcessGroupXCCL
        arguments = [context.store, context.rank, context.size]
        if hasattr(xccl, "Options"):
            arguments.append(self.options_for(context, xccl.Options))
        elif context.options is not None:
            raise TypeError(f"plug-xccl takes no pg_options on torch {torch.__version__}, and got {context.options!r}")
        super().__init__(context, xccl(*arguments))


INFO = BackendInfo(
    spec_version=1,
    device="xpu",
    communicator=XcclCommunicator,
    blocking=False,
    reduce_ops=(ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX),
    streams=True,
)


def unavailable_reason() -> str | None:
    if not hasattr(c10d, "ProcessGroupXCCL"):
        return f"torch {torch.__version__} was built without XCCL"
    return None if torch.xpu.device_count() else "torch finds no XPU"
