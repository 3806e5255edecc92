"""What the benchmarks compare with, beyond torch's own backends. Importing this registers them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from c10dplug import BackendInfo, hookimpl, register_plugin
from c10dplug_gloo.scheduling import threads_that_do_not_preempt


class Idle:
    """The plugin ``idle`` does nothing, so a call costs what the framework costs."""

    def __init__(self, context: object) -> None:
        pass

    @hookimpl
    def all_reduce(self, tensor: torch.Tensor, op: object) -> None:
        pass

    @hookimpl
    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        pass

    @hookimpl
    def abort(self) -> None:
        pass


class IdlePlugin:
    @hookimpl
    def describe_backend(self) -> BackendInfo:
        return BackendInfo(spec_version=1, device="cpu", communicator=Idle, blocking=True, interruptible=True)


class FinishedWork(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


class HandWritten(torch._C._distributed_c10d.Backend):
    """The least that a Python backend can be on torch 2.14."""

    def getBackendName(self) -> str:
        return "hand-written"

    def allreduce(self, tensors: object, opts: object = None) -> dist.Work:
        return FinishedWork()

    def barrier(self, opts: object = None) -> dist.Work:
        return FinishedWork()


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

    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(numel, dtype=dtype)

    def bind(self, case: object, output: torch.Tensor, input: torch.Tensor) -> Callable[[], object]:
        return functools.partial(self._world.Allreduce, self._in_place, output.numpy())

    def drain(self) -> None:
        pass


register_plugin("idle", IdlePlugin())
dist.Backend.register_backend(
    "hand-written", lambda store, rank, size, timeout: HandWritten(rank, size), devices=["cpu"]
)
dist.Backend.register_backend("gloo-batch", _calm_gloo, devices=["cpu"])
