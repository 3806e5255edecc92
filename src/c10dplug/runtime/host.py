"""Runs the operations of a device without streams, on the framework's threads or, where it is safe, the caller's."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING

from c10dplug.runtime.link import Pending
from c10dplug.runtime.operation import Operation
from c10dplug.runtime.threads import Lanes

if TYPE_CHECKING:
    from c10dplug.runtime.group import Group

_IN_ORDER = "in order"


class HostExecutor:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._lanes = Lanes()
        self._interruptible, self._concurrent_p2p = group.info.interruptible, group.info.concurrent_p2p

    def try_inline(self, operation: Operation) -> bool:
        """Run a synchronous operation on this thread, if the group is idle and an abort could end it."""
        if not self._interruptible or operation.messages or not self._lanes.try_enter(_IN_ORDER):
            return False
        try:
            self._group.ledger.admit(operation, started=True)
            succeeded = self._group.attempt(operation, self._group.run, operation, False)
        finally:
            self._lanes.leave(_IN_ORDER)
        if not succeeded:
            raise self._group.error_for(operation)
        self._group.ledger.retire(operation)
        return True

    def submit(self, operation: Operation, async_op: bool) -> None:
        group = self._group
        if operation.collectives or not self._concurrent_p2p:
            group.ledger.admit(operation, started=False)
            self._lanes.submit(_IN_ORDER, partial(self._take_turn, operation, async_op))
            return
        group.ledger.admit(operation, started=True)
        pending = Pending()
        lane: Hashable = id(operation)
        if len(operation.messages) == 1:  # Messages that match alike finish in order, so one thread awaits them all.
            message = operation.messages[0]
            lane = (message.outgoing, message.peer, message.tag)
        if group.attempt(operation, group.start, operation, pending, True):
            self._lanes.submit(lane, partial(self._await, operation, [pending]))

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
