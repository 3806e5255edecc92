"""Finds the operations that have been stuck for too long."""

from __future__ import annotations

import time

from c10dplug.runtime.engine.queue import Queue
from c10dplug.runtime.health import quoting_gloo
from c10dplug.runtime.operation import ENDED, Operation

_LONGEST_PAUSE_SECONDS = 2.0
_PAUSE_PER_LOOK = 200  # With many waiters a look takes long, and is then made less often.


class Deadlines:
    """A clock runs for the oldest collective and for each message that is waited for, and no call has to start it.

    It starts anew whenever what holds its operation up has moved.
    """

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._clocks: dict[object, tuple[object, float]] = {}  # Where each stood, and since when.
        self._next_look = 0.0
        self._extensions: list[tuple[int, int, float]] = []  # The last ticket and sequence number before each.

    def extend(self, seconds: float) -> None:
        """Give the operations issued from now on more time, until the first collective among them has ended."""
        queue = self._queue
        with queue.lock:
            self._extensions = [*self._current_extensions(), (queue.last_ticket, queue.last_sequence, seconds)]

    def _current_extensions(self) -> list[tuple[int, int, float]]:
        queue = self._queue
        first_pending = next((each.sequence for each in queue.timed if each.is_collective), queue.last_sequence + 1)
        return [extension for extension in self._extensions if extension[1] + 1 >= first_pending]

    def limit_of(self, operation: Operation, timeout: float | None = None) -> float:
        with self._queue.lock:
            self._extensions = self._extensions and self._current_extensions()
        extra = sum(seconds for ticket, _, seconds in self._extensions if operation.ticket > ticket)
        return (timeout or operation.timeout or self._queue.timeout) + extra

    def overdue(self, now: float) -> str | None:
        """Describe an operation whose time is up. Only the watchdog calls this."""
        if now < self._next_look:
            return None
        queue, started, clocks, reason = self._queue, time.thread_time(), {}, None
        with queue.lock:
            waiters = queue.awaited.copy()
            if collectives := queue.timed or queue.callbacks.deferred:
                waiters[self] = next(iter(collectives)), 0.0
            for key, (operation, own_limit) in waiters.items():
                if operation.state >= ENDED:
                    queue.awaited.pop(key, None)
                    continue
                culprit = operation
                while earlier := queue.order.ahead_of(culprit):
                    culprit = earlier
                # What holds up a deferred one is a callback, which moves by issuing collectives.
                clock, position = (
                    self._clocks.get(key),
                    (culprit, culprit.progress, culprit.ticket or queue.last_sequence),
                )
                clock = clocks[key] = clock if clock and clock[0] == position else (position, now)
                limit = self.limit_of(operation, culprit.timeout)
                if now - clock[1] > max(limit, 2 * own_limit):  # A waiter's own limit fires first.
                    reason = reason or _describe(operation, culprit, limit)
        self._clocks = clocks
        self._next_look = now + min(_LONGEST_PAUSE_SECONDS, _PAUSE_PER_LOOK * (time.thread_time() - started))
        return reason


def _describe(operation: Operation, culprit: Operation, limit: float) -> str:
    behind = "" if culprit.ticket == operation.ticket else f", behind {culprit}"
    behind = behind if culprit.ticket else ", behind a future's callback"
    return f"{operation} timed out after {limit:g} s{behind}. {in_gloos_words(culprit, limit)}"


def in_gloos_words(operation: Operation, seconds: float) -> str:
    kind = "send" if operation.name == "send" else "recv"
    return quoting_gloo(f"Timed out waiting {round(seconds * 1000)}ms for {kind} operation to complete")
