"""The backend ``dccl-wrapped``: the demo device's partial C++ backend, completed."""

import sys

from c10dplug import BackendInfo, GroupContext, ReduceOp, hookimpl, register_plugin
from c10dplug.kits import NativeStreamCommunicator
from torch_demo import ProcessGroupDCCL


class Communicator(NativeStreamCommunicator):
    gather = scatter = all_to_all = None  # type: ignore[assignment]  # The backend lacks these, so they are derived.

    def __init__(self, context: GroupContext) -> None:
        device = self.device_for(context)
        super().__init__(context, ProcessGroupDCCL(context.store, context.rank, context.size, device.index))


@hookimpl
def describe_backend() -> BackendInfo:
    return BackendInfo(
        spec_version=2,
        device="demo",
        communicator=Communicator,
        blocking=False,
        streams=True,
        reduce_ops=(ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MAX, ReduceOp.MIN, ReduceOp.AVG),
        variables=["DCCL_", "DEMO_"],
        sharing_variables={"DCCL_SHARE_DEVICE": "1"},
    )


register_plugin("dccl-wrapped", sys.modules[__name__])
