"""Runs the operations of a device without streams: on the caller's thread where that is safe, or else on a helper."""

from __future__ import annotations

import time
from math import inf
from threading import get_ident

import torch

from c10dplug.runtime.engine.background import Poller, Sweepers
from c10dplug.runtime.engine.callbacks import running
from c10dplug.runtime.engine.queue import Lone, Queue
from c10dplug.runtime.engine.runner import Action, Runner
from c10dplug.runtime.health import Health
from c10dplug.runtime.link.link import SLICE_SECONDS, Link
from c10dplug.runtime.operation import ENDED, FINISHED, POSTED, QUEUED, Operation
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import Job, NoThread, Recurring, pool

_GRACE_SECONDS = 0.0005
_dispatch_modes, _function_modes = torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack


class HostExecutor:
    """Decides which thread drives an operation. Whoever claims one first does, and the others wait for its end.

    A thread of the program enters the plugin only where it is sure to get out again. An operation whose handles are
    with the library is parked, with no driver, until something needs its end. One helper at a time takes operations
    from the order's `due`, and hands that role on before it blocks.
    """

    def __init__(self, link: Link, runner: Runner, queue: Queue, health: Health) -> None:
        self._runner, self._queue, self._health = runner, queue, health
        self._lock, self._order, self._due, self._awaited = queue.lock, queue.order, queue.order.due, queue.awaited
        self._blocking, self._interruptible = link.info.blocking, link.info.interruptible
        self._polls, self._only_tests = link.has("poll"), link.only_tests
        self._parked = (Poller if link.only_tests else Sweepers)(self._lock, self._advance_if_parked)
        self._serving, self.wake_later = False, Recurring(self._wake_unless_taken).wake
        self._checked_ticket = 0
        queue.callbacks.listeners.append(self._resume)
        queue.on_promotion = self._take_over

    # The program's threads

    def submit(self, operation: Operation) -> None:
        waits = not operation.is_async or operation.waited_at_once
        here = (waits or not self._blocking) and self._can_get_out(operation)
        with self._lock:
            if not self._queue.admit(operation):
                here = False
            elif here:
                operation.driver = get_ident()
            else:
                self._due.append(operation)
        if here:
            self.go_on(operation, waits, self._runner.start)
        elif self._due:
            self._hand_on()

    def _can_get_out(self, operation: Operation) -> bool:
        """Say whether a failure of the group would end every call of the plugin for this operation."""
        if operation.registered:  # Nothing ends `release_work`.
            return False
        for message in () if self._polls else operation.messages:
            if message.peer is None:
                return False
        return self._polls or self._interruptible

    def wait(self, operation: Operation, seconds: float) -> bool:
        if operation.is_collective:
            return self._wait(operation, seconds)
        key = object()
        try:
            self._awaited[key] = operation, 0.0 if seconds == inf else seconds
            return self._wait(operation, seconds)
        finally:
            self._awaited.pop(key, None)

    def has_finished(self, operation: Operation) -> bool:
        return self._wait(operation, 0.0)

    def finish_comparing(self, seconds: float) -> bool:
        return True  # A call compares before it sends anything on.

    def _wait(self, operation: Operation, seconds: float) -> bool:
        """Handles that can be polled are waited for in slices, between which signals come in."""
        deadline = seconds if seconds == inf else time.monotonic() + seconds
        if (self._polls or seconds == inf) and self._can_get_out(operation) and not has_modes():
            while self._advance_if_parked(operation, min(seconds, SLICE_SECONDS) if self._polls else inf):
                if operation.state >= ENDED or (seconds := deadline - time.monotonic()) <= 0:
                    return operation.state >= ENDED
        self._need(operation)
        return operation.await_end(seconds)

    @held
    def follow(self, operation: Operation) -> None:
        if not operation.is_collective and operation not in self._awaited:
            self._awaited[operation] = operation, 0.0
            operation.on_end(lambda: self._awaited.pop(operation, None))
        self._need(operation)

    @held
    def _need(self, operation: Operation) -> None:
        with self._lock:
            self._order.need(operation)
            self._parked.hurry(operation)
        self._wake()

    def watch_owner(self, operation: Operation, owner: object) -> None:
        if not operation.is_collective and not self._blocking:
            self._parked.watch_owner(operation, owner)

    # Any thread

    def _take_over(self, operation: Operation, lone: Lone) -> None:
        self.watch_owner(operation, lone)  # From now on only the work has it.
        if operation.state is POSTED and not operation.driver:
            self._parked.add(operation)

    def _claim(self, operation: Operation) -> bool:
        """Call it with the lock held."""
        if operation.driver or operation.blockers or operation.state >= FINISHED or not operation.ticket:
            return False
        operation.driver = get_ident()
        if not operation.is_collective:
            self._parked.remove(operation)
        return True

    @held
    def _advance_if_parked(self, operation: Operation, seconds: float) -> bool:
        """Any other has a driver, or a helper on its way."""
        with self._lock:
            if operation.state is not POSTED or not self._claim(operation):
                return False
        self._runner.attempt(operation, self._runner.advance, seconds)
        self._park_or_end(operation)
        self._hand_on()
        return True

    def _claim_to_start(self) -> Operation | None:
        with self._lock:
            while self._due and self._due[0].state >= FINISHED:
                self._due.popleft()
            if (
                self._blocking
                or not self._due
                or (first := self._due[0]).state is not QUEUED
                or not self._can_get_out(first)
            ):
                return None
            return self._due.popleft() if self._claim(first) else None

    def go_on(self, operation: Operation, waits: bool, start: Action) -> None:
        self._start(operation, waits, start)
        self._hand_on()

    def _start(self, operation: Operation, waits: bool, start: Action) -> None:
        """Make the first call, and with `waits` all the others."""
        runner, handles, key = self._runner, operation.handles, get_ident()
        if not operation.is_collective:  # Its clock runs only while it is waited for, and its hook could stick.
            self._awaited[key] = operation, 0.0
        try:
            is_unfinished = runner.attempt(operation, start, waits) and (handles or operation.steps)
            if is_unfinished and (waits or not (handles or operation.calls_later)):
                with self._lock:
                    self._queue.note_start(operation)
                self._wake()
                runner.attempt(operation, runner.advance, inf)
        finally:
            self._awaited.pop(key, None)
        self._park_or_end(operation)

    def _park_or_end(self, operation: Operation) -> None:
        if not (operation.handles or operation.steps) or not self._park(operation):
            self._runner.end(operation)

    def _park(self, operation: Operation) -> bool:
        with self._lock:
            if self._health.failure is not None:
                return False
            self._queue.note_start(operation)
            operation.driver = 0
            if (operation.calls_later or operation.needed) and self._needs_helper(operation):
                self._due.append(operation)
            else:
                self._parked.add(operation)
            return True

    def _needs_helper(self, operation: Operation) -> bool:
        if operation.state < POSTED:
            return True
        return operation.needed and not self._only_tests and self._order.ahead_of(operation) is None

    # Helpers

    def _resume(self) -> None:
        self._queue.resume()
        self._wake()

    def _hand_on(self) -> None:
        """Spare thread hops. What only holds up others is left a moment to the program, which often waits for it."""
        while self._due and not has_modes() and (following := self._claim_to_start()) is not None:
            self._start(following, False, self._runner.start)
        due = self._due.copy()
        if len(due) == 1 and due[0].state is POSTED and due[0].followers:
            self.wake_later()
        elif due:
            self._wake()

    def _wake_unless_taken(self) -> bool:
        if not (ticket := self._queue.first_to_hold_up_others()):
            return False
        time.sleep(_GRACE_SECONDS)
        if ticket != self._queue.first_to_hold_up_others():
            return True
        self._queue.promote_all()  # Helpers only drive operations.
        self._wake()
        return False

    def _wake(self) -> None:
        if self._due and not self._serving and self._take_up_serving():
            try:
                pool.run(self._serve)
            except NoThread as error:
                self._health.give_up(str(error))

    def _take_up_serving(self) -> bool:
        with self._lock:
            if self._serving or not self._due:
                return False
            self._serving = True
            return True

    def _serve(self) -> None:
        while (operation := self._claim_next()) is not None:
            if operation.state is QUEUED and not self._blocking:  # Such a hook returns at once.
                self._start(operation, False, self._runner.start)
                continue
            self._serving = False
            self._wake()
            self._finish_with_callbacks(operation)
            if not self._take_up_serving():
                return

    def _claim_next(self) -> Operation | None:
        with self._lock:
            while self._due:
                operation = self._due.popleft()
                if self._needs_helper(operation) and self._claim(operation):
                    return operation
                self._parked.hurry(operation)
            self._serving = False
            return None

    def _finish_with_callbacks(self, operation: Operation) -> None:
        """Also run the callbacks of its future, unless operations are due. That spares a thread hop."""
        runner = self._runner
        runner.attempt(operation, runner.run, None)
        adopted: list[Job] = []
        running.adopted = None if operation.registered else adopted  # `release_work` may take any time.
        try:
            runner.end(operation)
        finally:
            running.adopted = None
            for job in adopted:
                if self._due:
                    pool.run_surely(job)
                else:
                    job()

    def check(self) -> None:
        old, self._checked_ticket = self._checked_ticket, self._queue.last_ticket
        with self._lock:
            timed = self._queue.timed
            if timed and next(iter(timed)).ticket <= old:  # Its clock runs, so its end must not go unseen.
                self._order.need(next(reversed(timed)))
        self._wake()
        self._parked.check(old)


def has_modes() -> int:
    """A waiting thread's modes must not see staging kernels, which they would see only now and then."""
    return _dispatch_modes() or _function_modes()
