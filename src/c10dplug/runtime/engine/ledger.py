"""The operations of a group that are in flight, and their deadlines."""

from __future__ import annotations

import itertools
import threading
import time
from collections import OrderedDict

from c10dplug.hookspec import BackendInfo
from c10dplug.runtime.engine.operation import ENDED, Operation
from c10dplug.runtime.engine.order import Order
from c10dplug.runtime.health import Health, Phase, Stopped
from c10dplug.runtime.recorder.recorder import Log

_OPEN = Phase.OPEN
_LONGEST_PAUSE_SECONDS = 2.0  # With many waiters a look takes long, and is then made less often.


class Ledger:
    """Holds each operation from its admission until the library has let go of it.

    `lock` guards the ledger, the order, and every change of an operation's state or driver. No plugin code runs under
    it. The clock measures being stuck: it runs for the oldest collective and for each message that is waited for, and
    starts anew whenever what holds one of these up has moved.
    """

    def __init__(self, info: BackendInfo, health: Health, timeout: float, log: Log | None = None) -> None:
        self.lock = threading.RLock()
        self.timeout, self.log = timeout, log
        self.pending: OrderedDict[Operation, None] = OrderedDict()
        self.timed: OrderedDict[Operation, None] = OrderedDict()  # Those that have to end whether waited for or not.
        # The others that something waits for, by a key of the waiter's, each with the limit that the waiter has set.
        self.awaited: dict[object, tuple[Operation, float]] = {}
        self.guests: set[Operation] = set()  # Not admitted yet, but inside the plugin's `register_work`.
        self.order = Order(info)  # With streams it stays empty.
        self.last_sequence = self.last_ticket = 0
        self.has_graphs = False  # Whether an operation has been captured.
        self._health, self._streams = health, info.streams
        # Ranks issue different messages, so those are counted apart, and collectives get one number on all ranks.
        self._message_numbers = itertools.count(1)
        self._clocks: dict[object, tuple[object, float]] = {}
        self._next_look = 0.0
        self._extensions: list[tuple[int, int, float]] = []  # The last ticket and sequence number before each.

    def admit(self, operation: Operation) -> None:
        """Call it with the lock held."""
        if self._health.phase is not _OPEN:
            raise Stopped
        operation.ticket = self.last_ticket = self.last_ticket + 1
        if operation.is_collective:
            operation.sequence = self.last_sequence = self.last_sequence + 1
        else:
            operation.sequence = next(self._message_numbers)
        if self.log is not None:
            self.log.record(operation)
        self.pending[operation] = None
        if operation.is_collective or self._streams:
            self.timed[operation] = None
        if not self._streams:
            needed, operation.needed = operation.needed, False  # A future can be asked for before the admission.
            for part in self.order.add(operation):
                self.pending[part] = None
            if needed:
                self.order.need(operation)

    def stop_admitting(self) -> None:
        with self.lock:  # So that no admission is halfway.
            self._health.drain()

    def retire(self, operation: Operation) -> None:
        """End an operation that the library has let go of, and pass on its turn."""
        with self.lock:
            failed = self._health.failure is not None  # Some libraries return from an aborted call as if it had worked.
            if failed or self._streams or self.order.remove_if_alone(operation):
                self._end(operation, failed)
            elif self.order.would_overtake(operation):
                operation.is_early = True
            else:
                ending: Operation | None = operation
                while ending is not None:
                    self._end(ending, False)
                    self.order.remove(ending)
                    ending = self.order.next_to_end()

    def _end(self, operation: Operation, failed: bool) -> None:
        self.pending.pop(operation, None)
        self.timed.pop(operation, None)
        if self.log is not None and not failed:
            self.log.succeed(operation)
        operation.end(failed=failed)

    def is_empty(self) -> bool:
        return not self.pending and not self.guests

    def forget(self, operation: Operation) -> None:
        """Stop watching an operation without ending it."""
        with self.lock:
            self.pending.pop(operation, None)
            self.timed.pop(operation, None)

    def leave_to_graph(self, operation: Operation) -> None:
        """Nothing of a captured operation runs until its graph is replayed, so there is nothing to watch."""
        with self.lock:
            self.forget(operation)
            self.has_graphs = True
            if self.log is not None:
                self.log.succeed(operation)

    def extend_timeout(self, seconds: float) -> None:
        """Give the operations issued from now on more time, until the first collective among them has ended."""
        with self.lock:
            self._extensions = [*self._current_extensions(), (self.last_ticket, self.last_sequence, seconds)]

    def _current_extensions(self) -> list[tuple[int, int, float]]:
        first_pending = next((each.sequence for each in self.timed if each.is_collective), self.last_sequence + 1)
        return [extension for extension in self._extensions if extension[1] + 1 >= first_pending]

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
            if self._extensions:
                self._extensions = self._current_extensions()
            if self.timed:
                waiters[self] = next(iter(self.timed)), 0.0
            for key, (operation, own_limit) in waiters.items():
                if operation.state is ENDED:
                    self.awaited.pop(key, None)
                    continue
                culprit = self.order.holding_up(operation)
                clock, position = self._clocks.get(key), (culprit, culprit.progress)
                clock = clocks[key] = clock if clock and clock[0] == position else (position, now)
                limit = culprit.timeout or operation.timeout or self.timeout
                limit += sum(seconds for ticket, _, seconds in self._extensions if operation.ticket > ticket)
                if now - clock[1] > max(limit, 2 * own_limit):  # A waiter's own limit fires first.
                    behind = "" if culprit.ticket == operation.ticket else f", behind {culprit}"
                    words = in_gloos_words(culprit, limit)
                    reason = reason or f"{operation} timed out after {limit:g} s{behind} {words}"
        self._clocks = clocks
        self._next_look = now + min(_LONGEST_PAUSE_SECONDS, 200 * (time.thread_time() - started))
        return reason


def in_gloos_words(operation: Operation, seconds: float) -> str:
    """Programs and tests match on this phrase."""
    kind = "send" if operation.name == "send" else "recv"
    return f"(Timed out waiting {round(seconds * 1000)}ms for {kind} operation to complete)"
