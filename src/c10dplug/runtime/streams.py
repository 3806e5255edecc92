"""Runs the operations of a device with streams. They are enqueued on the caller's thread, and the host never waits."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
import time
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch

from c10dplug.runtime.operation import Operation

if TYPE_CHECKING:
    from c10dplug.runtime.group import Group

_IN_ORDER = "in order"
_POLL_SECONDS = 0.0002
_CAPTURE_MODE_RELAXED = 2


class StreamExecutor:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._module: Any = torch.get_device_module(group.info.device)
        self._streams: dict[Hashable, Any] = {}
        self._enqueuing = threading.RLock()
        self._fences: dict[Operation, _Fence] = {}
        self._last: _Fence | None = None  # Of the operations that keep their order.

    def try_inline(self, operation: Operation) -> bool:
        return False

    def submit(self, operation: Operation, async_op: bool) -> None:
        group, module = self._group, self._module
        tensors = operation.inputs or operation.outputs
        device = tensors[0].device if tensors else group.context.device
        lane = self._lane(operation)
        with self._enqueuing:
            group.ledger.admit(operation, started=True)
            stream = current = module.current_stream(device)
            if async_op:
                stream = self._side_stream(lane, current.device)
                stream.wait_stream(current)
            capturing = getattr(module, "is_current_stream_capturing", bool)()
            if lane == _IN_ORDER and self._last is not None:
                self._last.precede(stream, current, capturing)
            with module.stream(stream):
                if not group.attempt(operation, group.run, operation, async_op):
                    return
            fence = _Fence(self, operation, stream, capturing)
            if lane == _IN_ORDER:
                self._last = fence
            if operation.work is not None:
                operation.work.fence = fence
            if capturing:  # Nothing runs until the graph is replayed, so there is nothing to watch.
                group.ledger.unwatch(operation)
            else:
                self._fences[operation] = fence

    def _lane(self, operation: Operation) -> Hashable:
        if self._group.info.concurrent_p2p and not operation.collectives and len(operation.messages) == 1:
            message = operation.messages[0]
            return (message.outgoing, message.peer, message.tag)
        return _IN_ORDER

    def _side_stream(self, lane: Hashable, device: torch.device) -> Any:
        if (lane, device) not in self._streams:
            self._streams[lane, device] = self._module.Stream(device)
        return self._streams[lane, device]

    def check(self) -> None:
        """Retire the operations that the device has finished."""
        if self._group.info.device == "cuda":
            _allow_queries_during_capture()
        for operation, fence in list(self._fences.items()):
            if fence.reached() and self._fences.pop(operation, None) is not None:
                self._group.ledger.retire(operation)


def _allow_queries_during_capture() -> None:
    """By default CUDA fails a graph capture when any other thread queries an event."""
    if exchange := getattr(_cuda_driver(), "cuThreadExchangeStreamCaptureMode", None):
        exchange(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED)))


@functools.cache
def _cuda_driver() -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        return ctypes.CDLL("libcuda.so.1")
    return None


class _Fence:
    def __init__(self, executor: StreamExecutor, operation: Operation, stream: Any, captured: bool) -> None:
        self._module, self._group = executor._module, executor._group
        self._operation, self._stream, self._captured = operation, stream, captured
        self._event = self._module.Event()
        self._event.record(stream)
        self._followers, self._awaited = [stream], False

    def precede(self, stream: Any, current: Any, capturing: bool) -> None:
        """Order `stream`, which is or follows `current`, after this operation."""
        # An event cannot cross the edge of a graph. A captured one that was waited for may be in an older graph.
        if capturing != self._captured or (self._captured and self._awaited):
            return
        if stream not in self._followers and current not in self._followers:
            stream.wait_event(self._event)

    def wait(self, seconds: float | None) -> bool:
        current = self._module.current_stream(self._stream.device)
        if current != self._stream:
            current.wait_event(self._event)
        if current not in self._followers:
            self._followers.append(current)
        if (seconds is not None or self._operation.blocks_host) and not self._captured:
            deadline = None if seconds is None else time.monotonic() + seconds
            while not self.reached() and self._group.failure is None:
                if deadline is not None and time.monotonic() > deadline:
                    return False
                time.sleep(_POLL_SECONDS)
        if self._group.failure is not None and (work := self._operation.work) is not None:
            self._group.fail_work(self._operation, work)  # The failing thread may not have come to it yet.
            return True
        self._awaited = True
        self._group.ledger.release(self._operation)
        return True

    def reached(self) -> bool:
        return not self._captured and bool(self._event.query())

    def future(self, value: object) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future(devices=[self._stream.device])
        with self._module.stream(self._stream):
            future.set_result(value)
        return future
