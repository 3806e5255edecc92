"""The backend ``dccl-library``: the demo device's C library, through the kit."""

import torch

import torch_demo
from c10dplug import ReduceOp, register_plugin
from c10dplug.kits import LibraryPlugin

plugin = LibraryPlugin(
    path=torch_demo.LIBDCCL,
    prefix="dccl",
    device="demo",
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
    variables=["DCCL_", "DEMO_"],
    sharing_variables={"DCCL_SHARE_DEVICE": "1"},
)
register_plugin("dccl-library", plugin)
