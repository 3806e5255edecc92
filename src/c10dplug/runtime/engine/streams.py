"""Runs the operations of a device with streams. They are enqueued on the caller's thread, and the host never waits."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Hashable
from datetime import timedelta
from functools import partial
from time import monotonic

import torch

from c10dplug.devices import Accelerator, accelerator_of, current_device, likely_device, on_device
from c10dplug.runtime.engine.deadlines import Deadlines
from c10dplug.runtime.engine.fences import Fence, Lanes
from c10dplug.runtime.engine.first_calls import FirstCalls
from c10dplug.runtime.engine.lone import resumed
from c10dplug.runtime.engine.queue import Lone, Queue
from c10dplug.runtime.engine.replays import Replays
from c10dplug.runtime.engine.runner import Action, Runner
from c10dplug.runtime.health import summary
from c10dplug.runtime.lifecycle.connection import Connection
from c10dplug.runtime.lifecycle.notices import NOTICE_SECONDS
from c10dplug.runtime.lifecycle.stores import STORE_SECONDS
from c10dplug.runtime.operation import FAILED, Operation, Tensors
from c10dplug.runtime.plan.plans import Arguments, Plan
from c10dplug.runtime.process import captures
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import Late, NoThread, Recurring, call_bounded, wait_until
from c10dplug.runtime.process.variables import waits_block
from c10dplug.signatures import signature_of

_POLL_SECONDS = 0.0002
_RETIRING_SECONDS = 0.1
_FINISHING_SECONDS = 2.0


class StreamExecutor:
    """Puts each call on a stream, with a fence after it, and ends the call when the device has reached that."""

    def __init__(self, connection: Connection, runner: Runner, queue: Queue, deadlines: Deadlines) -> None:
        self._info = info = connection.info
        self._runner, self._queue, self._health = runner, queue, connection.health
        self._link = link = connection.links[0]
        self._hooks, self._nothing_left = link.data_hooks, link.nothing_left
        self._usual_device = connection.context.device  # The one it is bound to, or else that of its latest tensors.
        self.first_calls = FirstCalls(connection, queue, deadlines)
        self._connection, self._may_guess = connection, info.connects_lazily and self._usual_device.index is None
        self._waits_block = waits_block(info.device)
        self._notices, self._informed_until = connection.notices, monotonic() + NOTICE_SECONDS
        self._lanes, self.replays, self._enqueuing = Lanes(), Replays(self._health, queue), threading.RLock()
        self._retiring = Recurring(self._retire_reached)  # Querying an event can block.
        runner.cleanup.is_replaying = self._is_replaying

    # Lone calls

    def call_alone(
        self, plan: Plan, tensors: Tensors, arguments: Arguments, is_async: bool, waits: bool
    ) -> Lone | None:
        """As `LoneCalls.call`. A stream keeps the order, so here any number of calls can do without an operation."""
        accelerator = plan.accelerator or self._adopt(plan, tensors, arguments)
        if (
            accelerator is None
            or accelerator.current_index() != accelerator.index
            or monotonic() > self._informed_until
        ):
            return None
        if accelerator.is_capturing(current := accelerator.current_stream()):
            return None
        if plan.inference and not torch.is_inference_mode_enabled():
            return None
        queue, lanes, self._usual_device = self._queue, self._lanes, accelerator.device
        with self._enqueuing:
            if (lone := queue.join_line(plan, tensors, arguments, is_async, waits)) is None:
                return None
            try:
                function, takes_async_op, takes_signature = self._hooks[plan.hook]
                if takes_async_op:
                    arguments += (is_async,)
                if takes_signature:
                    arguments += (signature_of(plan.call, lone.entry.sequence if plan.is_collective else 0),)
                fence = lanes.enter(accelerator, current, not waits, False, None)
                try:
                    result = function(*arguments)
                    if result is not self._nothing_left and self._nothing_left and hasattr(result, "wait"):
                        result.wait()
                        result = self._nothing_left
                finally:
                    lanes.leave(fence, current, None)
            except BaseException as error:
                self._go_on(lone, error, accelerator, current)
            else:
                if result is not self._nothing_left:
                    self._go_on(lone, result, accelerator, current)
                    return lone
                lone.fence = fence  # Before the next line looks, since whatever makes the operation looks at this.
                if lone.operation is not None:
                    queue.note_fence(lone.operation, fence)
                    lone.let_go()
                elif waits:
                    lone.tensors = lone.arguments = ()
        return lone

    def _adopt(self, plan: Plan, tensors: Tensors, arguments: Arguments) -> Accelerator | None:
        """Give a plan its device, once its calls only enqueue and keep the group's one order."""
        model = plan.operation(tensors, arguments)
        if self._waits_block or model.blocks_host or self._lane(model) is not None:
            plan.goes_alone = False
        elif not self.first_calls.connects(model, tensors[0].device):
            plan.accelerator = accelerator_of(tensors[0].device)
        return plan.accelerator

    def _go_on(self, lone: Lone, outcome: object, accelerator: Accelerator, current: torch.Stream) -> None:
        with resumed(lone, outcome, self._link, self._runner, self._queue) as (operation, start):
            del outcome
            self._carry_out(operation, accelerator, current, False, start)

    def wait_alone(self, lone: Lone) -> bool:
        if (fence := lone.fence) is not None and fence.order_current_stream():
            lone.tensors = lone.arguments = ()
        return self._health.failure is None

    # Operations

    def submit(self, operation: Operation) -> None:
        queue = self._queue
        if monotonic() > self._informed_until:  # The process has stood still, and the peers may have given up on it.
            self._informed_until = monotonic() + NOTICE_SECONDS
            self._notices.poll(STORE_SECONDS)
        accelerator = accelerator_of(self._device_of(operation))
        if operation.blocks_host and not operation.is_async:
            self.finish_comparing(math.inf)
        with self._enqueuing, accelerator.selected():
            if capturing := accelerator.is_capturing(current := accelerator.current_stream()):
                self.replays.follow_capture(accelerator)
            with queue.lock:
                queue.admit(operation)
                operation.driver = threading.get_ident()
            carry_out = partial(self._carry_out, operation, accelerator, current, capturing, self._runner.start)
            if capturing or not self.first_calls.connects(operation, accelerator.device):
                return carry_out()
            try:
                self.first_calls.make(operation, accelerator.device, accelerator.on_stream(current)(carry_out))
            except NoThread:
                carry_out()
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
            return current_device(self._info.device)
        return self._usual_device

    def _carry_out(
        self, operation: Operation, accelerator: Accelerator, current: torch.Stream, capturing: bool, start: Action
    ) -> None:
        runner, lanes, lane = self._runner, self._lanes, self._lane(operation)

        def run(operation: Operation, _: None) -> None:
            start(operation, True)
            runner.advance(operation, math.inf)

        try:
            fence = lanes.enter(accelerator, current, operation.is_async, capturing, lane)
            try:
                if not runner.attempt(operation, run, None):
                    self._cover_leftovers(operation)
            finally:
                lanes.leave(fence, current, lane)
        except Exception as error:
            operation.error = error
            self._health.report(f"{operation} raised {summary(error)}", error)
            runner.end(operation)
        else:
            self._queue.note_fence(operation, fence)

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
        return None

    def wait(self, operation: Operation, seconds: float) -> bool:
        fence: Fence = operation.fence
        is_own_stream = fence.order_current_stream()
        blocks = (seconds < math.inf or operation.blocks_host or self._waits_block) and not fence.captured
        if blocks and not self._await_device(operation, seconds):
            return False
        if is_own_stream or blocks or self._health.failure is not None:
            self._hand_over(operation)
        return True

    def finish_comparing(self, seconds: float) -> bool:
        deadline = monotonic() + seconds
        for operation in self._unchecked():
            accelerator = operation.fence.accelerator
            with accelerator.selected():
                if accelerator.is_capturing(accelerator.current_stream()):
                    break
            operation.is_async = False  # So that a second Ctrl-C ends this wait.
            if not self._await_device(operation, deadline - monotonic()):
                return False
        return True

    def _await_device(self, operation: Operation, seconds: float) -> bool:
        deadline = monotonic() + seconds
        while not self.has_finished(operation) and self._health.failure is None:
            if monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    @held
    def _hand_over(self, operation: Operation) -> None:
        if self._health.failure is not None:
            with self._queue.lock:
                operation.move_to(FAILED)  # The failing thread may not have come to it yet.
        else:
            self._runner.cleanup.release(operation)

    def has_finished(self, operation: Operation) -> bool:
        """Whoever learns that it has may read results, so their signatures are compared first."""
        if operation.fence is None or not operation.fence.reached():
            return False
        for each in self._unchecked() if operation.is_collective else ():
            if each.ticket <= operation.ticket and each.fence.reached():
                self._runner.check_signatures(each)
        return True

    def _unchecked(self) -> list[Operation]:
        return [operation for operation in list(self._queue.fenced) if operation.checks]

    def follow(self, operation: Operation) -> None:
        """Every operation is timed, and ends when the device has reached its fence."""

    def watch_owner(self, operation: Operation, owner: object) -> None:
        """`check` sees to every operation."""

    # Helpers

    def check(self) -> None:
        self._retiring.wake()

    def check_even_if_idle(self, now: float) -> None:
        """A peer's abort lets our next kernel end with garbage, so we have to hear of it first."""
        if now <= self._informed_until:
            self._informed_until = now + NOTICE_SECONDS
        self._notices.poll()
        if self.replays.has_fences():
            self.check()

    def retire_now(self, seconds: float = _RETIRING_SECONDS) -> None:
        wait_until(self._retiring.wake(), seconds)

    def blocks_program_since(self) -> float:
        """Return the time since which the program's kernels may be queued behind an unfinished operation."""
        if self._queue.may_replay:
            return -math.inf
        return min((each.fence.followed_at for each in self._unfinished() if each.fence), default=math.inf)

    def sends_after(self, time: float) -> bool:
        """Say whether an operation that gives the peers data was issued after `time`, and has yet to finish."""
        fences = [operation.fence for operation in self._unfinished() if operation.name != "recv"]
        return self._queue.may_replay or any(fence is None or fence.created_at >= time for fence in fences)

    def _unfinished(self) -> list[Operation]:
        if self._queue.pending:
            self.retire_now()
        with self._queue.lock:
            return list(self._queue.pending)

    def await_replays(self) -> None:
        """Give each the timeout, or fail the group."""
        health, limit = self._health, self._queue.timeout

        def is_over(query: Callable[[], bool]) -> object:
            return health.failure or query()

        try:
            while health.failure is None and (queries := self.replays.unfinished()):
                for query in queries:
                    if health.failure is None and not self._device_gets_to(partial(is_over, query), limit):
                        health.time_out(f"the replay of a graph timed out after {limit:g} s")
        except Exception as error:
            health.report(f"the device reported {summary(error)}", error)

    def _is_replaying(self) -> bool:
        if is_replaying := bool(self.replays.unfinished()):
            self.check()
        return is_replaying

    def device_finishes(self) -> bool:
        """After a failure, wait a moment for all that has been enqueued, and say whether it has run."""
        pending = list(self._queue.pending)
        try:
            return self._device_gets_to(lambda: all(map(self.has_finished, pending)), _FINISHING_SECONDS)
        except Exception:
            return False

    def _device_gets_to(self, query: Callable[[], object], seconds: float) -> bool:
        def is_there() -> object:
            with captures.kept_still(self._info.device) as may_query:
                return may_query and query()

        try:
            return call_bounded(lambda: wait_until(is_there, seconds), seconds, surely=True)
        except Late:
            return False

    def _retire_reached(self) -> None:
        queue = self._queue
        try:
            with captures.kept_still(self._info.device) as may_query, on_device(self._usual_device):
                if not may_query:
                    return self._restart_clock(-math.inf)  # The oldest operation may have finished.
                self._restart_clock(self.replays.retire_reached())
                reached = self._reached_operations()
                with queue.lock:  # A call that becomes an operation before it has a fence is its caller's to note.
                    fences = [(lone, lone.fence) for lone in queue.line.copy()]
                count = bisect_left(fences, True, key=lambda each: each[1] is None or not each[1].reached())
                for operation in reached:  # In here too, since that frees tensors.
                    self._end(operation)
                for lone, _ in fences[:count]:
                    if not queue.leave_line(lone):
                        self._end(queue.operation_of(lone))
        except Exception as error:
            for operation in list(queue.fenced):  # A disagreement may be what has stopped the device.
                self._runner.check_signatures(operation)
            self._health.report(f"the device reported {summary(error)}", error)
            self.replays.give_up()  # No fence will be reached now.
            for operation in list(queue.pending):
                if operation in queue.fenced:
                    self._end(operation)

    def _restart_clock(self, issued_after: float) -> None:
        """Of the oldest operation. It cannot be queued behind a replay that came after it."""
        for operation in list(self._queue.fenced)[:1]:
            operation.progress += operation.fence.created_at > issued_after

    def _end(self, operation: Operation) -> None:
        self._runner.check_signatures(operation)  # While `has_finished` can still find it.
        del self._queue.fenced[operation]
        self._runner.end(operation)

    def _reached_operations(self) -> list[Operation]:
        reached = []
        for operation in list(self._queue.fenced):
            if operation.fence.reached():
                reached.append(operation)
            elif not self._info.concurrent_p2p:  # The others come after it.
                break
        return reached
