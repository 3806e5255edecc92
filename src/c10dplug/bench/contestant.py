"""What is timed: a backend behind ``torch.distributed``, or anything else with the same few methods."""

from __future__ import annotations

import functools
from typing import Any, Protocol

import torch
import torch.distributed as dist

from c10dplug import backend_of
from c10dplug.bench.case import Call, Case
from c10dplug.bench.plan import ALLOCATOR_SUFFIX, BenchError
from c10dplug.bench.workload import Workload


class Contestant(Protocol):
    name: str

    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor: ...

    def bind(self, case: Case, output: torch.Tensor, input: torch.Tensor) -> Call:
        """Return a function that runs the collective once."""

    def bind_workload(self, workload: Workload) -> Call:
        """Return a function that makes the call once, or raise ``NotImplementedError``."""

    def barrier(self) -> None: ...

    def drain(self) -> None:
        """Wait for the device."""


class TorchContestant:
    def __init__(self, name: str, group: Any, device: torch.device) -> None:
        self.name, self.group, self.device = name, group, device
        self._allocator = None
        if name.endswith(ALLOCATOR_SUFFIX):
            try:
                self._allocator = backend_of(group, device)
            except ValueError as error:
                raise BenchError(f"{name}: {error}") from None
            if not self._allocator.supports_tensor_alloc(device):
                raise BenchError(f"{name}: the plugin has no allocator")

    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        if self._allocator is None:
            return torch.empty(numel, dtype=dtype, device=self.device)
        return self._allocator.allocate_tensor(numel, dtype=dtype, device=self.device)

    def bind(self, case: Case, output: torch.Tensor, input: torch.Tensor) -> Call:
        def call(*names: str, args: tuple[object, ...], **options: object) -> Call:
            function = next(getattr(dist, name) for name in names if hasattr(dist, name))  # The newest name first.
            return functools.partial(function, *args, group=self.group, **options)

        op = getattr(dist.ReduceOp, {"prod": "PRODUCT"}.get(str(case.op), str(case.op).upper()), None)
        is_root = case.rank == case.root
        match case.collective:
            case "all_reduce":
                return call("all_reduce", args=(output, op))
            case "reduce":
                return call("reduce", args=(output, case.root, op))
            case "broadcast":
                return call("broadcast", args=(output, case.root))
            case "all_gather":
                return call("all_gather_single", "all_gather_into_tensor", args=(output, input))
            case "reduce_scatter":
                return call("reduce_scatter_single", "reduce_scatter_tensor", args=(output, input, op))
            case "all_to_all":
                return call("all_to_all_single", args=(output, input))
            case "gather":
                return call("gather", args=(input, list(output.split(case.count)) if is_root else None, case.root))
            case "scatter":
                return call("scatter", args=(output, list(input.split(case.count)) if is_root else None, case.root))
        raise BenchError(f"unknown collective {case.collective!r}")

    def bind_workload(self, workload: Workload) -> Call:
        return workload.bind(self.group)

    def barrier(self) -> None:
        # NCCL would guess the device from the global rank, which is wrong if hosts have different numbers of ranks.
        dist.barrier(self.group, device_ids=None if self.device.type == "cpu" else [self.device.index])

    def drain(self) -> None:
        if self.device.type != "cpu" and hasattr(module := torch.get_device_module(self.device), "synchronize"):
            module.synchronize()
