"""``plug-nccl``: CUDA tensors over torch's ``ProcessGroupNCCL``. This has not run on a GPU."""

from __future__ import annotations

import torch
import torch.distributed as dist

from c10dplug import BackendInfo, ReduceOp, hookimpl
from c10dplug_nccl.communicator import EXPORTS, NcclCommunicator


@hookimpl
def describe_backend() -> BackendInfo:
    return BackendInfo(
        spec_version=2,
        device="cuda",
        communicator=NcclCommunicator,
        blocking=False,
        reduce_ops=(ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.AVG),
        streams=True,
        connects_lazily=True,
        sharing_variables={"NCCL_HOSTID": "c10dplug-rank-{rank}"},  # NCCL refuses two ranks on one GPU of one host.
        variables=("NCCL_", "TORCH_NCCL_"),
        exports=EXPORTS,
    )


@hookimpl
def unavailable_reason() -> str | None:
    if not dist.is_nccl_available():
        return f"torch {torch.__version__} was built without NCCL"
    # Asked before anything is constructed: without a GPU, torch 2.16's constructor ends the process.
    return None if torch.cuda.device_count() else "torch finds no GPU"
