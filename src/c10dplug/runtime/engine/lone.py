"""Planned calls that keep out of each other's way, and so need no operation unless something goes otherwise."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from threading import get_ident

import torch

from c10dplug.derive.arithmetic import flushes_denormals
from c10dplug.runtime.engine.host import HostExecutor, has_modes
from c10dplug.runtime.engine.queue import Lone, Queue
from c10dplug.runtime.engine.runner import Action, Runner
from c10dplug.runtime.link.link import SLICE_SECONDS, Link
from c10dplug.runtime.operation import Operation, Step, Tensors
from c10dplug.runtime.plan.plans import Arguments, Plan
from c10dplug.runtime.process.signals import held
from c10dplug.signatures import signature_of

_in_inference_mode = torch.is_inference_mode_enabled


class LoneCalls:
    """Calls the hook and waits for its handle, on the caller's thread. That is all that it knows how to do.

    At any other turn of events, the call becomes an operation and goes on like any other: when the hook declines or
    raises, when the handle takes long, or when another call, a helper or a failure has already made it one.
    Only an operation prepares a thread that flushes denormals, or that needs inference mode.
    """

    def __init__(self, link: Link, runner: Runner, executor: HostExecutor, queue: Queue) -> None:
        self._link, self._runner, self._executor, self._queue = link, runner, executor, queue
        self._hooks, self._nothing_left, self._has_handles = link.data_hooks, link.nothing_left, not link.info.blocking

    def call(self, plan: Plan, tensors: Tensors, arguments: Arguments, is_async: bool, waits: bool) -> Lone | None:
        """Return None if the call has to be an operation from the start. Signals have to be held."""
        if flushes_denormals() or (plan.inference and not _in_inference_mode()) or not (waits or self._has_handles):
            return None
        if (lone := self._queue.join_line(plan, tensors, arguments, is_async, waits)) is None:
            return None
        if waits or lone.driver == get_ident():
            self._start(lone, arguments, waits)
        else:
            self._executor.wake_later()
        return lone

    def _start(self, lone: Lone, arguments: Arguments, waits: bool) -> None:
        queue, plan = self._queue, lone.plan
        try:
            if plan.joiner:
                arguments, lone.deliver = plan.joiner.join(arguments)
            function, takes_async_op, takes_signature = self._hooks[plan.hook]
            if takes_async_op:
                arguments += (lone.is_async,)
            if takes_signature:
                arguments += (signature_of(plan.call, lone.entry.sequence if plan.is_collective else 0),)
            result = function(*arguments)
            if result is not self._nothing_left and self._has_handles and hasattr(result, "wait"):
                lone.handle = result  # Before the next line looks, since whatever makes the operation looks at this.
                if not waits:
                    if queue.park(lone):
                        return
                elif lone.operation is None and ((poll := self._link.poll) is None or poll(result, SLICE_SECONDS)):
                    result.wait()
                    result = self._nothing_left
            if lone.deliver and result is self._nothing_left:
                _deliver(lone, lone.deliver)
        except BaseException as error:
            self._go_on(lone, error, waits)
        else:
            if result is not self._nothing_left or not queue.leave_line(lone):
                self._go_on(lone, result, waits)

    @held
    def wait(self, lone: Lone) -> bool:
        """Finish a call, if this thread is as the hook's was, and start the next. Say whether it has ended."""
        queue = self._queue
        if has_modes() or flushes_denormals() or (lone.plan.inference and not _in_inference_mode()):
            return False
        if not queue.claim_parked(lone):
            return False
        handle = lone.handle
        try:
            if is_ready := (poll := self._link.poll) is None or poll(handle, SLICE_SECONDS):
                handle.wait()
                if lone.deliver:
                    _deliver(lone, lone.deliver)
        except BaseException as error:
            self._go_on(lone, error, False)
        else:
            if not is_ready or not queue.leave_line(lone):
                self._go_on(lone, self._nothing_left if is_ready else handle, False)
            elif queue.line and (following := queue.claim_to_start(_in_inference_mode())):
                self._start(following, following.arguments, False)
        return lone.operation is None

    def _go_on(self, lone: Lone, outcome: object, waits: bool) -> None:
        with resumed(lone, outcome, self._link, self._runner, self._queue) as (operation, start):
            del outcome
            self._executor.go_on(operation, waits, start)


def _deliver(lone: Lone, step: Step) -> None:
    if lone.operation is None:  # A failure makes one, and then the program may have its memory back already.
        step()
        lone.deliver = None


@contextlib.contextmanager
def resumed(
    lone: Lone, outcome: object, link: Link, runner: Runner, queue: Queue
) -> Iterator[tuple[Operation, Action]]:
    """Yield the call's operation, and what takes the place of its start.

    `outcome` is what the hook returned, what was raised, or that nothing is left.
    """
    operation, plan, arguments = queue.operation_of(lone), lone.plan, lone.arguments
    message = plan.staged(arguments)
    outcomes = [outcome]  # An error's traceback must not lead back to it.
    if outcome is not None and outcome is lone.handle:  # Now, since after a failure `start` does not run.
        operation.handles.append((outcomes.pop(), message, arguments))
    if lone.deliver and outcome is not NotImplemented:
        operation.steps.append(lone.deliver)
    lone.let_go()
    del outcome

    def start(operation: Operation, waits: bool) -> None:
        if not outcomes:
            return
        if isinstance(outcomes[0], BaseException):
            operation.peer = message and message.peer
            raise outcomes.pop()  # type: ignore[misc]
        if outcomes[0] is NotImplemented and message is None:
            operation.declined = True
            runner.start(operation, waits)
        else:
            link.record(operation, plan.hook, outcomes[0], message, arguments)

    yield operation, start
    outcomes.clear()
