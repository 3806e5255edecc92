"""NCCL itself through the kit for C libraries, as the backend ``nccl-library``. This has not run on a GPU."""

import torch

from c10dplug import ReduceOp, register_plugin
from c10dplug.kits import LibraryPlugin

plugin = LibraryPlugin(
    path="libnccl.so.2",
    prefix="nccl",
    device="cuda",
    streams=True,
    dtypes={
        torch.int8: 0,
        torch.uint8: 1,
        torch.int32: 2,
        torch.int64: 4,
        torch.float16: 6,
        torch.float32: 7,
        torch.float64: 8,
        torch.bfloat16: 9,
    },
    reduce_ops={ReduceOp.SUM: 0, ReduceOp.PRODUCT: 1, ReduceOp.MAX: 2, ReduceOp.MIN: 3, ReduceOp.AVG: 4},
    connects_lazily=True,
    variables=["NCCL_"],
    sharing_variables={"NCCL_HOSTID": "c10dplug-rank-{rank}"},  # NCCL refuses two ranks on one GPU of one host.
)
register_plugin("nccl-library", plugin)
