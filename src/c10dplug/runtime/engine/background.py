"""Parked operations: the library has their handles, and nothing waits for them. A few threads see them end."""

from __future__ import annotations

import itertools
import math
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial

from c10dplug.runtime.operation import ENDED, Operation
from c10dplug.runtime.process.threads import Recurring, naps

_SWEEPERS = 6  # For each direction.
_SWEEPERS_OF_DROPPED = 2
_SLICE = 100  # How many operations that nothing needs are polled in one round.
_LONGEST_NAP_SECONDS = 0.005

Advance = Callable[[Operation, float], object]


class _Owner(weakref.ref[object]):
    operation: Operation


class Sweepers:
    """For handles that can only be waited for. The oldest messages get a thread, which frees their tensors, notices
    their errors, and drives a library that makes progress only inside its calls.

    A thread stays with a message that never comes. So sends and receives have threads of their own, and so do those
    whose tensors nothing else would ever free.
    """

    def __init__(self, lock: threading.RLock, advance: Advance) -> None:
        self._lock, self._advance = lock, advance
        self._parked: tuple[OrderedDict[Operation, None], ...] = OrderedDict(), OrderedDict()  # Sends, receives.
        self._disowned: tuple[deque[_Owner], ...] = deque(), deque()
        self._sweepers = [
            *((each, Recurring(partial(self._sweep_oldest, each), _SWEEPERS)) for each in self._parked),
            *((each, Recurring(partial(self._sweep_disowned, each), _SWEEPERS_OF_DROPPED)) for each in self._disowned),
        ]
        self._old_ticket = 0

    def add(self, operation: Operation) -> None:
        if not operation.is_collective:
            self._parked[bool(operation.outputs)][operation] = None

    def remove(self, operation: Operation) -> None:
        self._parked[bool(operation.outputs)].pop(operation, None)

    def hurry(self, operation: Operation) -> None:
        """A needed operation gets a helper from the executor."""

    def watch_owner(self, operation: Operation, owner: object) -> None:
        # The callback is C. A signal's handler could run inside a finaliser in Python, which drops what it raises.
        reference = _Owner(owner, self._disowned[bool(operation.outputs)].append)
        reference.operation = operation
        operation.keep(reference)

    def check(self, old_ticket: int) -> None:
        self._old_ticket = old_ticket
        for messages, sweeper in self._sweepers:
            if messages:
                sweeper.wake()

    def _sweep_oldest(self, parked: OrderedDict[Operation, None]) -> bool:
        with self._lock:
            oldest = next(iter(parked), None)
            if oldest is None or oldest.ticket > self._old_ticket:  # The program is likely to wait for a young one.
                return False
            del parked[oldest]
        self._advance(oldest, math.inf)
        return True

    def _sweep_disowned(self, disowned: deque[_Owner]) -> bool:
        try:
            operation = disowned.popleft().operation
        except IndexError:
            return False
        self._advance(operation, math.inf)
        return True


class Poller:
    """For handles that can be polled: one thread for all, which lives while there are any.

    Each round polls what is needed, and a slice of the rest, so that standing receives slow nothing down.
    """

    def __init__(self, lock: threading.RLock, advance: Advance) -> None:
        self._lock, self._advance = lock, advance
        self._urgent: dict[Operation, None] = {}
        self._others: OrderedDict[Operation, None] = OrderedDict()
        self._news = threading.Event()
        self._thread = Recurring(self._poll_until_news)

    def add(self, operation: Operation) -> None:
        if operation not in self._urgent and operation not in self._others:
            (self._urgent if operation.needed or operation.is_collective else self._others)[operation] = None
            self._news.set()
            self._thread.wake()

    def remove(self, operation: Operation) -> None:
        """A poll is over in a moment, so an operation stays until it has ended."""

    def hurry(self, operation: Operation) -> None:
        if operation in self._others:
            del self._others[operation]
            self.add(operation)

    def watch_owner(self, operation: Operation, owner: object) -> None:
        """It is polled like any other."""

    def check(self, old_ticket: int) -> None:
        if self._urgent or self._others:
            self._thread.wake()

    def _poll_until_news(self) -> bool:
        self._news.clear()
        for pause in naps(_LONGEST_NAP_SECONDS):
            started = time.thread_time()
            if not (operations := self._next_round()):
                break
            for operation in operations:
                self._advance(operation, 0.0)
            if ended := [operation for operation in operations if operation.state >= ENDED]:
                with self._lock:
                    for operation in ended:
                        self._urgent.pop(operation, None)
                        self._others.pop(operation, None)
                return True
            time.sleep(4 * (time.thread_time() - started))  # A fifth of a core at most, however many there are.
            if self._news.wait(pause):
                return True
        return False

    def _next_round(self) -> list[Operation]:
        with self._lock:
            others = list(itertools.islice(self._others, _SLICE))
            for operation in others:
                self._others.move_to_end(operation)
            return [*self._urgent, *others]
