"""The operations of a group that are in flight, and their deadlines."""

from __future__ import annotations

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable

from c10dplug.hookspec import BackendInfo
from c10dplug.runtime.health import Health, Phase
from c10dplug.runtime.operation import ENDED, Operation
from c10dplug.runtime.order import Order

_OPEN = Phase.OPEN


class Ledger:
    """Holds each operation from its admission until the library has let go of it.

    `lock` guards the ledger, the order, and every change of an operation's state or driver. No plugin code runs under
    it. The clock measures being stuck: it runs for the oldest collective and for each message that is waited for, and
    starts anew whenever what holds one of these up has moved.
    """

    def __init__(self, info: BackendInfo, health: Health, timeout: float) -> None:
        self.lock = threading.RLock()
        self.timeout = timeout
        self.pending: OrderedDict[Operation, None] = OrderedDict()
        self.timed: OrderedDict[Operation, None] = OrderedDict()  # Those that have to end whether waited for or not.
        self.awaited: dict[object, Operation] = {}  # The others that something waits for, by a key of the waiter's.
        self.order = Order(info)  # With streams it stays empty.
        self.last_sequence = self.last_ticket = 0
        self.on_empty: Callable[[], None] | None = None
        self._health, self._streams = health, info.streams
        # Ranks issue different messages, so those are counted apart, and collectives get one number on all ranks.
        self._message_numbers = itertools.count(1)
        self._clocks: dict[object, tuple[Operation, float]] = {}
        self._next_look = 0.0

    def admit(self, operation: Operation) -> None:
        """Call it with the lock held."""
        if self._health.phase is not _OPEN:
            raise self._health.error_for(operation)
        operation.ticket = self.last_ticket = self.last_ticket + 1
        if operation.is_collective:
            operation.sequence = self.last_sequence = self.last_sequence + 1
        else:
            operation.sequence = next(self._message_numbers)
        self.pending[operation] = None
        if operation.is_collective or self._streams:
            self.timed[operation] = None
        if not self._streams:
            needed, operation.needed = operation.needed, False  # A future can be asked for before the admission.
            for part in self.order.add(operation):
                self.pending[part] = None
            if needed:
                self.order.need(operation)

    def retire(self, operation: Operation) -> None:
        """End an operation that the library has let go of, and pass on its turn."""
        with self.lock:
            failed = self._health.failure is not None  # Some libraries return from an aborted call as if it had worked.
            self.pending.pop(operation, None)
            self.timed.pop(operation, None)
            operation.end(failed=failed)
            if not failed and not self._streams:
                self.order.remove(operation)
        if self.on_empty is not None and not self.pending:
            self.on_empty()

    def forget(self, operation: Operation) -> None:
        """Stop watching an operation without ending it."""
        with self.lock:
            self.pending.pop(operation, None)
            self.timed.pop(operation, None)

    def oldest(self) -> Operation | None:
        with self.lock:
            return next(iter(self.pending), None)

    def overdue(self, now: float) -> str | None:
        """Describe an operation that has been stuck for too long. Only the watchdog calls this."""
        if now < self._next_look:
            return None
        started, clocks, reason = time.thread_time(), {}, None
        with self.lock:
            waiters = self.awaited.copy()
            if self.timed:
                waiters[self] = next(iter(self.timed))
            for key, operation in waiters.items():
                if operation.state is ENDED:
                    self.awaited.pop(key, None)
                    continue
                culprit = self.order.holding_up(operation)
                clock = self._clocks.get(key)
                clock = clocks[key] = clock if clock and clock[0] is culprit else (culprit, now)
                limit = culprit.timeout or operation.timeout or self.timeout
                if now - clock[1] > limit:
                    behind = "" if culprit.ticket == operation.ticket else f", behind {culprit}"
                    reason = reason or f"{operation} timed out after {limit:g} s{behind}"
        self._clocks = clocks
        self._next_look = now + 200 * (time.thread_time() - started)  # However many wait, half a percent of a core.
        return reason
