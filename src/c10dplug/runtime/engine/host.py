"""Runs the operations of a device without streams: on the caller's thread where that is safe, or else on a helper."""

from __future__ import annotations

import threading
import time

import torch

from c10dplug.loading.plugin import Variant
from c10dplug.runtime.engine.callbacks import running
from c10dplug.runtime.engine.ledger import Ledger
from c10dplug.runtime.engine.operation import ENDED, RUNNING, Operation
from c10dplug.runtime.engine.runner import Runner
from c10dplug.runtime.engine.unattended import Poller, Sweepers
from c10dplug.runtime.health import Health
from c10dplug.runtime.link.link import LONGEST_NAP_SECONDS, SLICE_SECONDS
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import Job, NoThread, naps, pool


class HostExecutor:
    """Decides which thread drives an operation. Whoever claims one first does, and the others wait for its end.

    A thread of the program enters the plugin only where it is sure to get out again. An operation whose handles are
    with the library is parked, with no driver, until something needs its end. One helper at a time takes operations
    from the order's `due`, and hands that role on before it blocks.
    """

    def __init__(self, variant: Variant, runner: Runner, ledger: Ledger, health: Health) -> None:
        info = variant.info
        self._runner, self._ledger, self._health = runner, ledger, health
        self._lock, self._order, self._due = ledger.lock, ledger.order, ledger.order.due
        self._blocking, self._polls = info.blocking, runner.polls
        self._interruptible = info.interruptible
        self._patient = runner.polls_patiently
        self._has_poller = runner.polls and not self._patient
        self._parked = Poller(self._lock, self._poll) if self._has_poller else Sweepers(self._lock, self._sweep)
        self._serving = False
        self._checked_ticket = 0

    # The program's threads

    def submit(self, operation: Operation) -> None:
        to_the_end = operation.waited_at_once or not (operation.is_async or self._patient)
        here = self._can_get_out(operation) and (to_the_end or not self._blocking)
        with self._lock:
            self._ledger.admit(operation)
            if operation.blockers:
                here = False
            elif here := here and not operation.held_back:
                operation.driver, operation.state = threading.get_ident(), RUNNING
            else:
                self._due.append(operation)
        if here and operation.waited_at_once:
            self._runner.run_message(operation)
            self._runner.end(operation)
        elif here and (to_the_end or self._start(operation, may_block=not operation.is_async)):
            self._finish(operation)
        if self._due:
            self._wake()

    def _can_get_out(self, operation: Operation) -> bool:
        """Say whether a failure of the group would end every call of the plugin for this operation."""
        if operation.registered:  # Nothing ends `release_work`.
            return False
        if self._polls:
            return True
        for message in operation.messages:
            if message.peer is None:
                return False
        return self._interruptible

    def wait(self, operation: Operation, seconds: float | None) -> bool:
        awaited, key = self._ledger.awaited, object()
        try:
            if not operation.is_collective:
                awaited[key] = operation, seconds or 0.0
            if self._patient:
                return self._wait_in_slices(operation, seconds)
            if self._polls:  # Polling lets signals in, and a helper runs what cannot be polled.
                return self._poll_until_ended(operation, seconds)
            if seconds is None and self._take_over(operation):
                return True
            self._need(operation)
            return operation.await_end(seconds)
        finally:
            awaited.pop(key, None)

    @held
    def _take_over(self, operation: Operation) -> bool:
        if not self._can_get_out(operation) or _has_modes():
            return False
        if operation.is_collective and not operation.posted and threading.current_thread() is threading.main_thread():
            return False  # A helper has been woken for it anyway, and Ctrl-C can then end the wait at once.
        if not self._claim(operation):
            return False
        if self._blocking or operation.started or self._start(operation, may_block=True, wanted=True):
            self._finish(operation)
        if self._due:
            self._wake()
        return operation.state is ENDED

    def _poll_until_ended(self, operation: Operation, seconds: float | None) -> bool:
        deadline, pauses = time.monotonic() + (float("inf") if seconds is None else seconds), naps(LONGEST_NAP_SECONDS)
        while not self.has_finished(operation):
            if time.monotonic() > deadline:
                return False
            operation.await_end(next(pauses))
        return True

    def _wait_in_slices(self, operation: Operation, seconds: float | None) -> bool:
        left = float("inf") if seconds is None else seconds
        deadline = time.monotonic() + left
        while True:
            if not self._look(operation, min(left, SLICE_SECONDS)):
                operation.await_end(min(left, SLICE_SECONDS))
            if operation.state is ENDED:
                return True
            if (left := deadline - time.monotonic()) <= 0:
                return False

    def has_finished(self, operation: Operation) -> bool:
        self._look(operation, 0.0)
        return operation.state is ENDED

    def _look(self, operation: Operation, seconds: float) -> bool:
        """Poll the operation on this thread, or else return False, having seen to it that another thread ends it."""
        if self._polls and not operation.registered and not _has_modes() and self._poll(operation, seconds):
            return True
        if not operation.needed and not self._has_poller:
            self._need(operation)
        return False

    @held
    def follow(self, operation: Operation) -> None:
        if not operation.is_collective and operation not in self._ledger.awaited:
            self._ledger.awaited[operation] = operation, 0.0
            operation.on_end(lambda: self._ledger.awaited.pop(operation, None))
        self._need(operation)

    @held
    def _need(self, operation: Operation) -> None:
        with self._lock:
            self._order.need(operation)
            self._parked.hurry(operation)
        if self._due:
            self._wake()

    def watch_owner(self, operation: Operation, owner: object) -> None:
        if not operation.is_collective and not self._blocking:
            self._parked.watch_owner(operation, owner)

    # Any thread

    def _claim(self, operation: Operation) -> bool:
        with self._lock:
            if operation.driver or operation.blockers or operation.state is ENDED or not operation.ticket:
                return False
            operation.driver, operation.state = threading.get_ident(), RUNNING
            if operation.started:
                self._parked.remove(operation)
            return True

    def _start(self, operation: Operation, *, may_block: bool, wanted: bool = False) -> bool:
        """Call the first hook. Return True if this thread has to finish the operation too."""
        if not self._runner.start(operation) or not (operation.handles or operation.steps):
            self._runner.end(operation)
            return False
        with self._lock:
            if not operation.calls_later:
                self._order.posted(operation)
            is_over = not operation.handles and not operation.calls_later
            goes_on = is_over or wanted or (may_block and self._needs_thread(operation))
        if not goes_on:
            self._park(operation)
        elif self._due:
            self._wake()
        return goes_on

    def _needs_thread(self, operation: Operation) -> bool:
        if operation.calls_later:
            return True
        return operation.needed and not self._has_poller and self._order.is_first(operation)

    def _park(self, operation: Operation) -> None:
        with self._lock:
            if self._health.failure is None:
                operation.driver = 0
                if self._needs_thread(operation):
                    self._due.append(operation)
                else:
                    self._parked.add(operation)
                return
        self._runner.end(operation)

    def _finish(self, operation: Operation) -> None:
        self._runner.run(operation)
        self._runner.end(operation)

    @held
    def _poll(self, operation: Operation, seconds: float = 0.0) -> bool:
        if not operation.posted or not self._claim(operation):
            return False
        if not self._runner.poll(operation, seconds) or not (operation.handles or operation.steps):
            self._runner.end(operation)
        elif operation.handles:
            self._park(operation)
        else:
            self._finish(operation)
        if self._due:
            self._wake()
        return True

    # Helpers

    def _wake(self) -> None:
        if self._take_up_serving():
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
            returns_at_once = not operation.started and not self._blocking
            if returns_at_once and not self._start(operation, may_block=True):
                continue
            self._serving = False
            if self._due:
                self._wake()
            if self._blocking or operation.started or self._start(operation, may_block=True):
                self._finish_with_callbacks(operation)
            if not self._take_up_serving():
                return

    def _finish_with_callbacks(self, operation: Operation) -> None:
        """Also run the callbacks of its future, unless operations are due. That spares a thread hop."""
        self._runner.run(operation)
        adopted: list[Job] = []
        running.adopted = None if operation.registered else adopted  # `release_work` may take any time.
        try:
            self._runner.end(operation)
        finally:
            running.adopted = None
            for job in adopted:
                if self._due:
                    pool.run_surely(job)
                else:
                    job()

    def _claim_next(self) -> Operation | None:
        with self._lock:
            while self._due:
                operation = self._due.popleft()
                if (not operation.started or self._needs_thread(operation)) and self._claim(operation):
                    return operation
                self._parked.hurry(operation)
            self._serving = False
            return None

    def _sweep(self, operation: Operation) -> None:
        if operation.started and self._claim(operation):
            self._finish(operation)
            self._wake()

    def check(self) -> None:
        old, self._checked_ticket = self._checked_ticket, self._ledger.last_ticket
        with self._lock:
            timed = self._ledger.timed
            if timed and next(iter(timed)).ticket <= old:  # Its clock runs, so its end must not go unseen.
                self._order.need(next(reversed(timed)))
        self._wake()
        self._parked.check(old)


def _has_modes() -> bool:
    """A waiting thread's modes must not see staging kernels, which they would see only now and then."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack())
