"""Gives the collectives of a backward pass, and those that its callbacks issue, one order on all ranks."""

from __future__ import annotations

import threading
from collections import deque

from c10dplug.runtime.engine.callbacks import Callbacks, Turn, running
from c10dplug.runtime.engine.executor import Executor
from c10dplug.runtime.engine.operation import Operation
from c10dplug.runtime.engine.runner import Runner
from c10dplug.runtime.health import Health
from c10dplug.runtime.process.signals import in_backward_pass


class Gate:
    """Holds back a collective until the callbacks of the backward pass before it have returned. No caller waits.

    A communication hook such as PowerSGD issues collectives from callbacks, while the backward pass issues those of the
    next bucket. Which comes first would differ from rank to rank. With NCCL the callbacks come first, because its
    futures are complete at once, and the gate gives the same order.
    """

    def __init__(self, callbacks: Callbacks, executor: Executor, runner: Runner, health: Health) -> None:
        self._callbacks, self._executor, self._runner, self._health = callbacks, executor, runner, health
        self._lock = threading.RLock()
        self.held: deque[Operation] = deque()
        self.open_futures = 0  # Those of operations that have passed, whose callbacks have yet to return.
        self._futures_of_held: dict[Operation, int] = {}
        callbacks.on_change = self.advance

    def holds(self, operation: Operation) -> bool:
        """Take the operation if it has to wait. It is submitted later, by whichever thread opens the gate."""
        if running.turn is not None and running.turn.gates:
            return False
        with self._lock:
            if not self.held and not (self.open_futures and in_backward_pass()):
                return False
            operation.held_back = True
            self.held.append(operation)
            self._futures_of_held[operation] = 0
        self.advance(None)
        return True

    def count_future(self, operation: Operation) -> None:
        with self._lock:
            if operation in self._futures_of_held:
                self._futures_of_held[operation] += 1
            else:
                self.open_futures += 1

    def advance(self, finished: Turn | None) -> None:
        if not self.held and not (finished and finished.gates):
            return
        with self._lock:
            self.open_futures -= bool(finished and finished.gates)
            while self.held and (not self.open_futures or self._health.failure or self._callbacks.waits_for_others()):
                operation = self.held[0]
                self.open_futures += self._futures_of_held.pop(operation)
                try:
                    self._executor.submit(operation)
                except Exception as error:  # The group takes no more, as the operation's work then says.
                    self._runner.refuse(operation, error)
                self.held.popleft()
