"""Faults that need graphs or a second device. They are made in plug-nccl, and tested on the stand-in for CUDA."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from c10dplug.bridge.common.work import Work
from c10dplug.kits import NativeStreamCommunicator
from c10dplug.runtime.group import Group
from c10dplug_faults.model import around, fault

_ON_CUDA: dict[str, Any] = {"backend": "plug-nccl", "since": (2, 11)}


@fault("STREAM-5[all_reduce-blocking]", **_ON_CUDA)
def captured_call_works_on_a_copy() -> None:
    """In a graph, all_reduce reduces a copy and leaves its tensor alone."""

    @around(NativeStreamCommunicator, "all_reduce")
    def all_reduce(good: Any, self: Any, tensor: torch.Tensor, op: Any, async_op: bool) -> Any:
        return good(self, tensor.clone() if torch.cuda.is_current_stream_capturing() else tensor, op, async_op)


@fault("STREAM-6[future-blocking]", **_ON_CUDA)
def event_outlives_its_graph() -> None:
    """An operation follows the last one whose future was taken, even if that is in another graph."""
    events = []
    around(Work, "get_future")(
        lambda good, self: events.append(torch.cuda.current_stream().record_event()) or good(self)
    )

    @around(Group, "issue")
    def issue(good: Any, *args: Any, **more: Any) -> Any:
        while events:
            torch.cuda.current_stream().wait_event(events.pop())
        return good(*args, **more)


@fault("GRP-10[later]", **_ON_CUDA)
def barrier_on_the_current_device() -> None:
    """A barrier ignores device_ids."""
    around(dist, "barrier")(lambda good, group, device_ids: good(group, device_ids=[torch.cuda.current_device()]))


@fault("GRP-11[omitted]", **_ON_CUDA)
def current_device_is_restored() -> None:
    """After each operation the device that was current is set again, which opens a context there."""

    @around(Group, "issue")
    def issue(good: Any, *args: Any, **more: Any) -> Any:
        current, work = torch.cuda.current_device(), good(*args, **more)
        torch.cuda.set_device(current)
        return work
