"""The kit makes a call's options once, unless the backend could change them."""

from datetime import timedelta

import torch
import torch.distributed as dist

from c10dplug import GroupContext, ReduceOp
from c10dplug.kits import NativeCommunicator

CONTEXT = GroupContext(
    store=None, rank=0, size=1, global_ranks=[0], name="alone", device=torch.device("cpu"), timeout=timedelta(seconds=9)
)


class AveragesBySumming:
    def __init__(self):
        self.asked = []

    def allreduce(self, tensors, options):
        self.asked.append(options.reduceOp == dist.ReduceOp.AVG)
        options.reduceOp = dist.ReduceOp.SUM


def test_a_backend_in_python_may_change_its_options():
    communicator = NativeCommunicator(CONTEXT, backend := AveragesBySumming())
    for _ in range(2):
        communicator.all_reduce(torch.ones(1), ReduceOp.AVG, False)
    assert backend.asked == [True, True]


def test_a_native_backend_gets_the_options_of_each_call():
    communicator = NativeCommunicator(CONTEXT, dist.ProcessGroupGloo(dist.HashStore(), 0, 1, CONTEXT.timeout))
    calls = [(is_async, op, root) for is_async in (False, True) for op in ReduceOp for root in (0, 1)]
    made = [communicator._options(dist.ReduceOptions, *call) for call in calls]
    for options, (is_async, op, root) in zip(made, calls, strict=True):
        assert (options.asyncOp, options.reduceOp.op.name, options.rootRank) == (is_async, op.name, root)
        assert communicator._options(dist.ReduceOptions, is_async, op, root) is options
