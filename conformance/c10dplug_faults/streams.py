"""Missing and needless dependencies between streams. They are tested on the C++ device of c10dplug's repository."""

from __future__ import annotations

import os
from typing import Any

import torch

from c10dplug.runtime.engine.fences import Fence
from c10dplug.runtime.engine.streams import StreamExecutor
from c10dplug_faults.model import around, fault

_ON_DEVICE: dict[str, Any] = {"backend": "dccl-wrapped", "since": (2, 13)}


@fault("STREAM-1[broadcast-callback]", **_ON_DEVICE)
def future_has_no_event() -> None:
    """A future is completed on the caller's stream, and not on the operation's."""

    @around(Fence, "future")
    def future(good: Any, self: Fence, value: object) -> Any:
        completed: torch.futures.Future[Any] = torch.futures.Future()
        completed.set_result(value)
        return completed


@fault("STREAM-2[all_reduce]", **_ON_DEVICE)
def wait_orders_the_issuing_stream() -> None:
    """wait() orders the default stream, whichever is current."""

    @around(Fence, "order_current_stream")
    def order_current_stream(good: Any, self: Fence) -> bool:
        with torch.Stream(0, (now := torch.accelerator.current_stream()).device_index, now.device_type):
            return good(self)


@fault("STREAM-3[all_reduce-blocking]", **_ON_DEVICE)
def wait_synchronises_the_host() -> None:
    """Every wait blocks the host."""
    around(StreamExecutor, "wait")(lambda good, self, op, seconds: good(self, op, min(seconds, 600)))


@fault("STREAM-4[all_gather_into_tensor]", **_ON_DEVICE)
def inputs_released_when_queued() -> None:
    """An operation lets go of its inputs as soon as it is on a stream."""
    around(StreamExecutor, "submit")(lambda good, self, op: (good(self, op), op.drop_tensors()))


@fault("STREAM-7[all_reduce-blocking]", "STREAM-7[all_gather_into_tensor-future]", **_ON_DEVICE)
def process_outlives_a_timeout() -> None:
    """A timeout aborts the group and the process goes on, though the program has not asked for that."""
    os.environ["C10DPLUG_HANDLE_FAILURES"] = "1"
