"""Runs the operations of a device with streams. They are enqueued on the caller's thread, and the host never waits."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import math
import threading
import time
from collections.abc import Hashable, Sequence
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch

from c10dplug.devices import likely_device, on_device
from c10dplug.runtime.engine.deadlines import Deadlines
from c10dplug.runtime.engine.first_calls import FirstCalls
from c10dplug.runtime.engine.queue import Queue
from c10dplug.runtime.engine.runner import Runner
from c10dplug.runtime.health import summary
from c10dplug.runtime.lifecycle.connection import Connection
from c10dplug.runtime.lifecycle.notices import NOTICE_SECONDS
from c10dplug.runtime.lifecycle.stores import STORE_SECONDS
from c10dplug.runtime.operation import ENDED, FAILED, POSTED, Operation
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import NoThread, Recurring, call_bounded, wait_until
from c10dplug.runtime.process.variables import waits_block

_POLL_SECONDS = 0.0002
_RETIRING_SECONDS = 0.1
_FINISHING_SECONDS = 2.0
_CAPTURE_MODE_RELAXED = 2
_IN_ORDER = "in order"  # The lane of all that keeps one order.
_UNCHANGED = contextlib.nullcontext()


class StreamExecutor:
    """Owns the side streams, and the fence of each operation until the device has reached it."""

    def __init__(self, connection: Connection, runner: Runner, queue: Queue, deadlines: Deadlines) -> None:
        self._info = info = connection.info
        self._runner, self._queue, self._health = runner, queue, connection.health
        self._module: Any = torch.get_device_module(info.device)
        self._is_capturing = getattr(self._module, "is_current_stream_capturing", bool)
        self._usual_device = connection.context.device  # The one it is bound to, or else that of its latest tensors.
        self._first_calls = FirstCalls(connection, queue, deadlines) if info.connects_lazily else None
        self._connection, self._may_guess = connection, info.connects_lazily and self._usual_device.index is None
        self._waits_block = waits_block(info.device)
        self._notices, self._last_look, self._was_paused = connection.notices, time.monotonic(), False
        self._streams: dict[tuple[Hashable, torch.device], tuple[Any, Operation]] = {}  # Each with its last operation.
        self._enqueuing = threading.RLock()
        self._enqueued: dict[Operation, None] = {}
        self._last: Fence | None = None  # Of the operations that keep their order.
        self._retiring = Recurring(self._retire_reached)  # Querying and freeing events can block.

    def submit(self, operation: Operation) -> None:
        queue, first_calls = self._queue, self._first_calls
        if self._was_paused or time.monotonic() - self._last_look > NOTICE_SECONDS:
            self._was_paused, self._last_look = False, time.monotonic()
            self._notices.poll(STORE_SECONDS)  # The process has stood still, and the peers may have given up on it.
        device = self._device_of(operation)
        with self._enqueuing, _current(self._module, device):
            current, capturing = self._module.current_stream(device), self._is_capturing()
            with queue.lock:
                queue.admit(operation)
                operation.driver = threading.get_ident()
            if first_calls is None or capturing or not first_calls.is_first(operation, device):
                return self._carry_out(operation, current, capturing)
            try:
                first_calls.make(operation, partial(self._carry_out_on_helper, operation, current))
            except NoThread:
                self._carry_out(operation, current, False)
            if self._health.failure is not None:  # The helper may be left behind, and then there is no fence.
                self._hand_over(operation)

    def _device_of(self, operation: Operation) -> torch.device:
        if tensors := operation.inputs or operation.outputs:
            self._usual_device = tensors[0].device
            return self._usual_device
        if self._may_guess and (store := self._connection.store) is not None:  # Every rank comes to this barrier.
            self._may_guess = False
            context = dataclasses.replace(
                self._connection.context, store=store, timeout=timedelta(seconds=self._queue.timeout)
            )
            self._usual_device = likely_device(context, (operation.device or self._usual_device).index)
        if operation.device is not None:
            self._usual_device = operation.device
        elif self._usual_device.index is None:
            return torch.device(self._info.device, self._module.current_device())
        return self._usual_device

    def _carry_out_on_helper(self, operation: Operation, current: Any) -> None:
        with on_device(current.device), self._module.stream(current):
            self._carry_out(operation, current, False)

    def _carry_out(self, operation: Operation, current: Any, capturing: bool) -> None:
        queue = self._queue
        if not self._runner.attempt(operation, self._enqueue, (current, capturing)):
            self._runner.end(operation)
            return
        with queue.lock:
            operation.driver = 0
            operation.move_to(POSTED)
        if capturing:
            queue.leave_to_graph(operation)
        else:
            self._enqueued[operation] = None

    def _enqueue(self, operation: Operation, caller: tuple[Any, bool]) -> None:
        (current, capturing), module, lane = caller, self._module, self._lane(operation)
        stream = current
        if operation.is_async:
            stream = self._side_stream(lane, current.device, operation)
            stream.wait_stream(current)
        if lane == _IN_ORDER and self._last is not None:
            self._last.precede(stream, current, capturing)
        with module.stream(stream) if operation.is_async else _UNCHANGED:
            if not self._runner.attempt(operation, self._runner.run, None):
                self._cover_leftovers(operation)
        operation.fence = Fence(module, stream, capturing)
        if lane == _IN_ORDER:
            self._last = operation.fence

    @staticmethod
    def _cover_leftovers(operation: Operation) -> None:
        """Here a wait only orders the stream, so the fence then guards the buffers of what did reach the device."""
        leftovers, operation.handles = operation.handles, []
        operation.keep(leftovers)
        for handle, *_ in leftovers:
            with contextlib.suppress(Exception):
                handle.wait()

    def _lane(self, operation: Operation) -> Hashable:
        if self._info.concurrent_p2p and not operation.collectives and len(operation.messages) == 1:
            message = operation.messages[0]
            return (message.outgoing, message.peer, message.tag)
        if not operation.is_collective and not operation.messages:  # A signal orders only its own stream.
            return operation.name
        return _IN_ORDER

    def _side_stream(self, lane: Hashable, device: torch.device, operation: Operation) -> Any:
        """A new lane takes over an idle one's stream, since tags are many and a device has few streams."""
        streams, key = self._streams, (lane, device)
        if key not in streams:
            idle = (each for each, (_, last) in streams.items() if each[1] == device and last.state >= ENDED)
            streams[key] = streams.pop(old) if (old := next(idle, None)) else (self._module.Stream(device), operation)
        streams[key] = streams[key][0], operation
        return streams[key][0]

    def wait(self, operation: Operation, seconds: float) -> bool:
        fence: Fence = operation.fence
        fence.order_current_stream()
        if (seconds < math.inf or operation.blocks_host or self._waits_block) and not fence.captured:
            deadline = time.monotonic() + seconds
            while not fence.reached() and self._health.failure is None:
                if time.monotonic() > deadline:
                    return False
                time.sleep(_POLL_SECONDS)
        self._hand_over(operation)
        return True

    @held
    def _hand_over(self, operation: Operation) -> None:
        if self._health.failure is not None:
            with self._queue.lock:
                operation.move_to(FAILED)  # The failing thread may not have come to it yet.
        else:
            self._runner.cleanup.release(operation)

    def has_finished(self, operation: Operation) -> bool:
        return operation.fence is not None and bool(operation.fence.reached())

    def follow(self, operation: Operation) -> None:
        """Every operation is timed, and ends when the device has reached its fence."""

    def watch_owner(self, operation: Operation, owner: object) -> None:
        """`check` sees to every operation."""

    def check(self) -> None:
        self._retiring.wake()

    def look_for_notices(self, now: float) -> None:
        """A peer's abort lets our next kernel end with garbage, so we have to hear of it even while we are idle."""
        self._was_paused |= now - self._last_look > NOTICE_SECONDS
        self._last_look = now
        self._notices.poll()

    def retire_now(self) -> None:
        wait_until(self._retiring.wake(), _RETIRING_SECONDS)

    def device_finishes(self) -> bool:
        """After a failure, wait a moment for all that has been enqueued, and say whether it has run."""

        def reach_fences() -> bool:
            self._allow_queries()
            pending = list(self._queue.pending)
            return wait_until(lambda: all(map(self.has_finished, pending)), _FINISHING_SECONDS)

        try:
            return call_bounded(reach_fences, _FINISHING_SECONDS, surely=True)
        except Exception:
            return False

    def _allow_queries(self) -> None:
        """By default CUDA fails a graph capture when any other thread queries an event."""
        if self._info.device == "cuda" and (
            exchange := getattr(_cuda_driver(), "cuThreadExchangeStreamCaptureMode", None)
        ):
            exchange(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED)))

    def _retire_reached(self) -> None:
        try:
            self._allow_queries()
            for operation in list(self._enqueued):
                if operation.fence.reached():
                    del self._enqueued[operation]
                    self._runner.end(operation)
                elif not self._info.concurrent_p2p:  # The others come after it.
                    break
        except Exception as error:
            self._health.report(f"the device reported {summary(error)}", error)
            while self._enqueued:  # No fence will be reached now. The abort comes before their buffers go.
                self._runner.end(self._enqueued.popitem()[0])


def _current(module: Any, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Switching streams, and querying an event, open the thread's current device, which may be another rank's."""
    return _UNCHANGED if module.current_device() == device.index else on_device(device)


@cache
def _cuda_driver() -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        return ctypes.CDLL("libcuda.so.1")
    return None


class Fence:
    """The end of an operation on its stream."""

    def __init__(self, module: Any, stream: Any, captured: bool) -> None:
        self._module, self._stream, self._device, self.captured = module, stream, stream.device, captured
        self._event = module.Event()
        self._event.record(stream)
        self._followers = [stream]

    def precede(self, stream: Any, current: Any, capturing: bool) -> None:
        """Order `stream`, which is or follows `current`, after this operation."""
        # An event cannot cross the edge of a graph.
        if capturing != self.captured or stream in self._followers or current in self._followers:
            return
        if not capturing:
            stream.wait_event(self._event)
            return
        with self._module.stream(self._stream):
            is_in_this_graph = self._module.is_current_stream_capturing()
        if is_in_this_graph:  # Its event may still be of an earlier graph that used the same stream.
            stream.wait_stream(self._stream)

    def order_current_stream(self) -> None:
        current = self._module.current_stream(self._device)
        if current != self._stream:
            current.wait_event(self._event)
        if current not in self._followers:
            self._followers.append(current)

    def reached(self) -> bool:
        if self.captured:
            return False
        with _current(self._module, self._device):
            return bool(self._event.query())

    def future(self, tensors: Sequence[torch.Tensor]) -> torch.futures.Future[Any]:
        """Return a completed future whose consumers are ordered after the operation."""
        future = _future_on(torch.futures.Future, self._device)(devices=[self._device])
        with _current(self._module, self._device), self._module.stream(self._stream):
            future.set_result(list(tensors) or _NoOutputs(self._device))
        return future


@cache
def _future_on(base: Any, device: torch.device) -> Any:
    class DeviceFuture(base):
        def wait(self) -> Any:
            with on_device(device):  # Or it opens the thread's current device, which may be another rank's.
                return super().wait()

    return DeviceFuture


class _NoOutputs(list[torch.Tensor]):
    """A future orders streams only through the tensors that it finds in its value, and it looks at attributes too."""

    def __init__(self, device: torch.device) -> None:
        self.anchor = torch.empty(1, device=device)
