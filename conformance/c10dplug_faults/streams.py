"""Missing and needless dependencies between streams. These run on the stream model, and not on hardware."""

from __future__ import annotations

import importlib
import os
from typing import Any

import torch

from c10dplug.runtime.engine.fences import Fence
from c10dplug.runtime.engine.streams import StreamExecutor
from c10dplug_faults.model import around, disable, fault

_ON_MODEL: dict[str, Any] = {"backend": "stream-model", "since": (2, 11)}


def _model() -> Any:
    return importlib.import_module("c10dplug_faults.stream_model")


@fault("STREAM-1[all_reduce-wait]", **_ON_MODEL)
def own_stream_ignores_the_current_one() -> None:
    """The backend's stream does not wait for the kernels that produce its inputs."""
    disable(_model().backend.Backend, "follow_current_stream")


@fault("STREAM-1[all_gather_into_tensor-wait_tensor]", **_ON_MODEL)
def wait_orders_no_stream() -> None:
    """wait() returns without ordering the current stream."""
    disable(_model().backend.Work, "wait")


@fault("STREAM-1[broadcast-callback]", **_ON_MODEL)
def future_has_no_event() -> None:
    """A future is completed on the caller's stream, and not on the operation's."""
    _model()

    @around(Fence, "future")
    def future(good: Any, self: Fence, value: object) -> Any:
        completed: torch.futures.Future[Any] = torch.futures.Future()
        completed.set_result(value)
        return completed


@fault("STREAM-2[all_reduce]", **_ON_MODEL)
def wait_orders_the_issuing_stream() -> None:
    """wait() orders the default stream, whichever is current."""
    streams = _model().streams
    default = streams.current_stream()

    @around(Fence, "order_current_stream")
    def order_current_stream(good: Any, self: Fence) -> None:
        with streams.stream(default):
            good(self)


@fault("STREAM-3[all_reduce-blocking]", **_ON_MODEL)
def wait_synchronises_the_host() -> None:
    """Every wait blocks the host."""
    _model()
    around(StreamExecutor, "wait")(lambda good, self, op, seconds: good(self, op, min(seconds, 600)))


@fault("STREAM-4[all_gather_into_tensor]", **_ON_MODEL)
def inputs_released_when_queued() -> None:
    """An operation lets go of its inputs as soon as it is on a stream."""
    _model()
    around(StreamExecutor, "submit")(lambda good, self, op: (good(self, op), op.drop_tensors()))


@fault("STREAM-7[all_reduce-blocking]", "STREAM-7[all_gather_into_tensor-future]", **_ON_MODEL)
def process_outlives_a_timeout() -> None:
    """A timeout aborts the group and the process goes on, though the program has not asked for that."""
    _model()
    os.environ["C10DPLUG_HANDLE_FAILURES"] = "1"
