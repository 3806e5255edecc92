"""Takes an operation through the plugin: its start, its progress, its end, and the one path of every error."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from c10dplug.derive.arithmetic import flushes_denormals
from c10dplug.derive.collectives import movable
from c10dplug.derive.wire import Message, Staged
from c10dplug.runtime.engine.cleanup import Cleanup
from c10dplug.runtime.engine.queue import Queue
from c10dplug.runtime.health import Health, Stopped, summary
from c10dplug.runtime.link.link import Link
from c10dplug.runtime.link.synchronizing import Synchronizing
from c10dplug.runtime.operation import FAILED, FRAMEWORK, QUEUED, Operation, Step, current
from c10dplug.runtime.plan import staging
from c10dplug.runtime.process.threads import Late, call_bounded, is_helper, pool
from c10dplug.signatures import MESSAGE, signature_of

_in_inference_mode, _is_inference = torch.is_inference_mode_enabled, torch.Tensor.is_inference

Action = Callable[[Operation, Any], object]


class Runner:
    """Runs the operations that an executor hands it, on the calling thread, which has to be their driver.

    A method that calls the plugin says whether that went well. If not, the group has failed and all waits have ended.
    The driver calls `end` either way.
    """

    def __init__(self, link: Link, queue: Queue, health: Health, ask_peers: Callable[[], None]) -> None:
        self._link, self._queue, self._health, self._ask_peers = link, queue, health, ask_peers
        self.cleanup = Cleanup(link, queue, health)

    def register(self, operation: Operation) -> None:
        """Call `register_work`. Without streams a helper does, so that the caller can leave a hook that is stuck."""
        queue, health, what = self._queue, self._health, f"hook register_work for {operation}"
        inputs, outputs = operation.given

        def register() -> None:
            try:
                self._link.call("register_work", work=operation, inputs=inputs, outputs=outputs)
                operation.registered = True
            except BaseException as error:
                health.report(f"{what} raised {summary(error)}", error)

        with queue.lock:
            try:
                queue.reserve(operation)
            except Stopped:  # Its submission is refused too, and that tells the program.
                return
            operation.driver = threading.get_ident()
        limit = operation.timeout or queue.timeout
        try:
            if self._link.info.streams or not self._link.has("register_work"):
                register()
            else:
                end = partial(self.end, operation)
                call_bounded(register, limit, gives_up=lambda: health.failure, on_late=lambda _: end(), surely=True)
        except Late:
            health.time_out(f"{what} timed out after {limit:g} s")
            raise health.error_for(operation) from None
        with queue.lock:
            if health.failure is None:
                operation.driver = 0
                return
        self.end(operation)
        raise health.error_for(operation)

    def refuse(self, operation: Operation, error: BaseException) -> None:
        """End an operation whose submission has raised."""
        if operation.ticket:  # It has its place in the order, so the group cannot go on without it.
            self._health.report(f"{operation} raised {summary(error)}", error)
            return
        with self._queue.lock:
            if operation.state is FAILED:  # It was registered, so the failure has seen to it.
                return
            operation.driver = threading.get_ident()
            operation.move_to(FAILED)
        if operation.registered:  # Nothing ends `release_work`.
            pool.run_surely(partial(self.end, operation))
        else:
            operation.drop_tensors()

    def attempt(self, operation: Operation, action: Action, argument: object) -> bool:
        """Whichever thread this is, derivations find the operation, may write to its tensors and get the same bits."""
        outer, current.operation = current.operation, operation  # A hook may use another group.
        operation.inside, flushed = FRAMEWORK, flushes_denormals() and torch.set_flush_denormal(False)
        try:
            if self._health.failure is not None:
                raise Stopped
            if operation.state is QUEUED:  # Scratch tensors are of the kind of the thread that makes them.
                operation.inference = _in_inference_mode() or any(map(_is_inference, operation.outputs))
            if self._link.synchronizing is not None:
                action = partial(_on_own_stream, self._link.synchronizing, action)
            if operation.inference and not _in_inference_mode():
                with torch.inference_mode():
                    action(operation, argument)
            else:
                action(operation, argument)
        except BaseException as error:
            operation.error, operation.inside = error, None
            self.check_signatures(operation)  # A disagreement may be what has stopped the device.
            peer = "" if operation.peer is None else f" with rank {self._link.global_ranks[operation.peer]}"
            self._health.report(f"{operation}{peer} raised {summary(error)}", error)
            if not isinstance(error, Exception) and not is_helper():
                self.end(operation)
                raise  # SystemExit and KeyboardInterrupt come out as themselves.
            return False
        finally:
            current.operation, operation.inside = outer, None
            if flushed:
                torch.set_flush_denormal(True)
        return True

    # Actions for `attempt`

    def start(self, operation: Operation, waits: bool) -> None:
        """Make the first call. With `waits`, do all of a collective, and otherwise wait for nothing."""
        calls = self._calls(operation) if operation.coalesced or operation.messages else operation.collectives
        if calls:
            operation.deferring = not waits
            calls[0]()
            operation.deferring = False
        if len(calls) > 1:
            operation.steps += calls[1:]
            operation.calls_later = True
        if waits and operation.is_collective and (operation.handles or operation.steps):
            self.advance(operation, math.inf)

    def run(self, operation: Operation, _: None) -> None:
        if operation.state is QUEUED:
            self.start(operation, True)
        self.advance(operation, math.inf)

    def advance(self, operation: Operation, seconds: float) -> None:
        """Do what is left, as far as its handles end in that time. Only those that can be polled keep a limit."""
        handles, steps = operation.handles, operation.steps
        while (not handles or self._link.complete(operation, None, seconds)) and steps:
            steps.pop(0)()

    def _calls(self, operation: Operation) -> list[Step]:
        """Each reaches the library at most once before it leaves the rest to a step."""
        calls = list(operation.collectives)
        if operation.messages:
            calls.append(partial(self._post, operation))
        if operation.coalesced and self._link.coalesces:
            return [partial(self._as_one_batch, operation, calls)]
        return calls

    def _as_one_batch(self, operation: Operation, calls: list[Step]) -> None:
        with self._link.batch(operation):
            for call in calls:
                call()

    def _post(self, operation: Operation) -> None:
        messages = [self._staged(message, operation) for message in operation.messages]
        messages, operation.steps[:0] = self._link.fitter.messages(operation, messages)
        self._link.post(operation, messages)

    def _staged(self, message: Message, operation: Operation) -> Staged:
        outgoing, tensor, peer, tag = message
        signature = signature_of((MESSAGE, tensor.numel(), tensor.dtype, None, None, 0))
        if not tensor.numel():  # Still a message, since the receiver waits for it.
            return Staged(outgoing, torch.zeros(1, dtype=torch.uint8, device=tensor.device), peer, tag, signature)
        flat = staging.read(tensor := staging.copyable(tensor))  # A receive too, since its message may be shorter.
        if not outgoing:
            staging.deliver(flat, [tensor], operation.steps.append)
        return Staged(outgoing, movable(flat, self._link.info.dtypes), peer, tag, signature)

    # The end

    def end(self, operation: Operation) -> None:
        """End an operation, on success and on every error. This waits for no handle."""
        health, now, ends, kind = self._health, time.time_ns(), self._queue.last_ends, operation.is_collective
        pause, ends[kind] = now - ends[kind], now
        if abs(pause) > self._queue.long_pause_ns and health.failure is None:
            self._ask_peers()  # A library can finish a call although they have given up.
        if health.failure is not None:
            return self.cleanup.fail(operation)
        self.cleanup.release(operation)
        self._queue.retire(operation)

    def check_signatures(self, operation: Operation) -> None:
        """Its wait has returned, so unlike a hook's error this is one that no call is about to raise."""
        try:
            for check in operation.checks if self._health.failure is None else ():
                check(operation.fence is not None and operation.fence.is_reached)
        except Exception as error:
            self._health.report(f"{operation} raised {summary(error)}", error)
        operation.checks = ()  # Last, so that a second thread does not take them for passed.


def _on_own_stream(synchronizing: Synchronizing, action: Action, operation: Operation, argument: object) -> None:
    with synchronizing.on_own_stream(operation.outputs or operation.inputs):
        action(operation, argument)
