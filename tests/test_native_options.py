"""The kit makes a call's options once, unless the backend could change them."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from c10dplug import BackendInfo, GroupContext, ReduceOp, hookimpl, register_plugin
from c10dplug.bridge.version import HAS_CALL_CONFIG
from c10dplug.kits import NativeCommunicator
from ranks import run_ranks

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


def _configs(rank):
    seen = []

    class Backend:
        def allreduce(self, tensors, options):
            seen.append(options.config)

        shutdown = list

    class Communicator(NativeCommunicator):
        def __init__(self, context):
            super().__init__(context, Backend())

    class Plugin:
        @hookimpl
        def describe_backend(self):
            return BackendInfo(spec_version=2, device="cpu", communicator=Communicator, blocking=False, tags=True)

    register_plugin("configured", Plugin())
    group, configs = dist.new_group(backend="configured"), [None] * 3 + [{"min_ctas": 2}] * 3 + [None]
    for config in configs:
        dist.all_reduce(torch.ones(1), group=group, config=config)
    assert seen == configs


@pytest.mark.skipif(not HAS_CALL_CONFIG, reason="torch has no config for one call")
def test_the_config_of_a_call_reaches_the_backend_for_that_call_alone():
    run_ranks(_configs, size=1)
