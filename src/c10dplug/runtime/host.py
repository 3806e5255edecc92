"""Runs the operations of a device without streams, on the framework's threads or, where it is safe, the caller's."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING

from c10dplug.runtime.link import Pending
from c10dplug.runtime.operation import Operation
from c10dplug.runtime.threads import Lanes, pool

if TYPE_CHECKING:
    from c10dplug.runtime.group import Group


class HostExecutor:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._interruptible, self._concurrent_p2p = group.info.interruptible, group.info.concurrent_p2p
        self._lanes = Lanes()
        # The operations that keep their order. Whoever gives up the turn looks at the queue again, so none is stranded.
        self._queue: deque[tuple[Operation, bool]] = deque()
        self._turn = threading.Lock()

    def try_inline(self, operation: Operation) -> bool:
        """Run a synchronous operation on this thread, if the group is idle and an abort could end it."""
        if not self._interruptible or operation.messages or self._queue or not self._turn.acquire(False):
            return False
        group = self._group
        try:
            group.ledger.admit(operation, True)
            try:
                group.run(operation, False)
            except BaseException as error:
                group.give_up(operation, error)
            else:
                group.ledger.retire(operation)
        finally:
            self._turn.release()
            if self._queue:
                self._serve_queue()
        if group.failure is not None:  # Some libraries return from an aborted call as if it had succeeded.
            raise group.error_for(operation)
        return True

    def submit(self, operation: Operation, async_op: bool) -> None:
        group = self._group
        if operation.collectives or not self._concurrent_p2p:
            group.ledger.admit(operation, started=False)
            self._queue.append((operation, async_op))
            self._serve_queue()
            return
        group.ledger.admit(operation, started=True)
        pending = Pending()
        lane: Hashable = id(operation)
        if len(operation.messages) == 1:  # Messages that match alike finish in order, so one thread awaits them all.
            message = operation.messages[0]
            lane = (message.outgoing, message.peer, message.tag)
        if group.attempt(operation, group.start, operation, pending, True):
            self._lanes.submit(lane, partial(self._await, operation, [pending]))

    def _serve_queue(self) -> None:
        if self._turn.acquire(False):
            pool.run(self._drain)

    def _drain(self) -> None:
        try:
            while self._queue:
                self._take_turn(*self._queue.popleft())
        finally:
            self._turn.release()
            if self._queue:
                self._serve_queue()

    def _take_turn(self, operation: Operation, async_op: bool) -> None:
        group = self._group
        if group.ledger.start(operation) and group.attempt(operation, group.run, operation, async_op):
            group.ledger.retire(operation)

    def _await(self, operation: Operation, pending: list[Pending]) -> None:
        # Popped, so that the staged tensors are gone before anyone is woken.
        if self._group.attempt(operation, self._group.finish, operation, pending.pop()):
            self._group.ledger.retire(operation)

    def check(self) -> None:
        """Host operations end by themselves."""
