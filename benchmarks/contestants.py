"""What the benchmarks compare with, beyond torch's own backends. Importing this registers them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from c10dplug import BackendInfo, GroupContext, hookimpl, register_plugin
from c10dplug.kits import NativeCommunicator
from c10dplug_gloo.scheduling import threads_that_do_not_preempt


class Plugin:
    def __init__(self, communicator: type, **declared: Any) -> None:
        self._info = BackendInfo(spec_version=2, device="cpu", communicator=communicator, **declared)

    @hookimpl
    def describe_backend(self) -> BackendInfo:
        return self._info


class WrappedGloo(NativeCommunicator):
    """Stock Gloo behind the kit. Its time over stock's is what the framework costs a backend in C++."""

    def __init__(self, context: GroupContext) -> None:
        super().__init__(context, dist.ProcessGroupGloo(context.store, context.rank, context.size, context.timeout))


def _calm_gloo(store: dist.Store, rank: int, size: int, timeout: Any) -> Any:
    """Stock Gloo with plug-gloo's thread policy, to tell the effect of the algorithms from that of the policy."""
    with threads_that_do_not_preempt():
        return dist.ProcessGroupGloo(store, rank, size, timeout)


class Mpich:
    name = "mpich"

    def __init__(self) -> None:
        from mpi4py import MPI

        self._world, self._in_place = MPI.COMM_WORLD, MPI.IN_PLACE
        self.barrier = self._world.Barrier
        if self._world.Split_type(MPI.COMM_TYPE_SHARED).size != dist.get_world_size():
            raise RuntimeError("MPICH does not see that the ranks share memory, so the comparison would be unfair")

    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(numel, dtype=dtype)

    def bind(self, case: object, output: torch.Tensor, input: torch.Tensor) -> Callable[[], object]:
        return functools.partial(self._world.Allreduce, self._in_place, output.numpy())

    def bind_workload(self, workload: Any) -> Callable[[], object]:
        if not workload.name.startswith("ping_pong"):
            raise NotImplementedError("only round trips are compared with MPICH")
        buffers = workload.inputs[0].numpy(), workload.outputs[0].numpy()
        return workload.round_trip(self._world.Send, self._world.Recv, *buffers)

    def drain(self) -> None:
        pass


_LIKE_GLOO = {"blocking": False, "tags": True, "concurrent_p2p": True, "thread_safe": True}
register_plugin("wrapped", Plugin(WrappedGloo, **_LIKE_GLOO))
register_plugin("wrapped-in-flight", Plugin(WrappedGloo, collectives_in_flight=128, **_LIKE_GLOO))
dist.Backend.register_backend("gloo-batch", _calm_gloo, devices=["cpu"])
