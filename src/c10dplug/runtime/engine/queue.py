"""The operations of a group that are in flight."""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import product, starmap
from threading import get_ident
from time import time_ns
from typing import Any

from c10dplug.hookspec import BackendInfo
from c10dplug.runtime.engine.callbacks import Callbacks, running
from c10dplug.runtime.engine.order import Order
from c10dplug.runtime.health import Health, Phase, Stopped
from c10dplug.runtime.operation import FAILED, LIBRARY, POSTED, QUEUED, STARTED, SUCCEEDED, Operation, Step, Tensors
from c10dplug.runtime.plan.plans import Arguments, Plan
from c10dplug.runtime.plan.staging import overlap
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.recorder.recorder import Entry, Log

_OPEN = Phase.OPEN
_LONG_PAUSE_SECONDS = 10.0
_NEW_NS = 150_000_000
# In the line, where each tensor is compared with all the others. The order has an index.
_MOST_SIDE_BY_SIDE, _MOST_PAIRS = 16, 128


class Lone:
    """What a planned call puts in the line in place of an operation."""

    __slots__ = (
        *("plan", "tensors", "arguments", "is_async", "entry", "ticket"),
        *("driver", "handle", "deliver", "fence", "operation", "__weakref__"),
    )

    plan: Plan
    tensors: Tensors
    arguments: Arguments
    is_async: bool
    entry: Entry
    ticket: int
    driver: int  # 0 while it is parked or awaits its turn.
    handle: Any
    deliver: Step | None  # With lists, what is left to do when the handle has ended.
    fence: Any
    operation: Operation | None  # Once something has needed one.

    @property
    def awaits_its_turn(self) -> bool:
        return not self.driver and self.handle is None

    def let_go(self) -> None:
        """Its operation has all this from now on."""
        self.tensors = self.arguments = ()
        self.handle = self.deliver = None


class Queue:
    """Holds each call from its issue until the library has let go of it.

    Most calls are repeated, and end in the order issued. Such a one only takes its numbers, its entry in the recorder
    and a place in the `line`. An operation that meets no other only takes the slot. Both move to the tables and the
    order when a call comes that needs more, or when anything asks what is pending.

    `lock` guards the queue, the order, the callbacks, and every change of an operation's state or driver. No code of a
    plugin's runs under it.
    """

    def __init__(self, info: BackendInfo, health: Health, timeout: float, log: Log) -> None:
        self.lock = threading.RLock()
        self.timeout, self.log = timeout, log
        self.order = Order(info)  # With streams it stays empty.
        self.callbacks = Callbacks(self.lock, info, health)
        # The messages that something waits for, by a key of the waiter's, each with the limit that the waiter has set.
        self.awaited: dict[object, tuple[Operation, float]] = {}
        self.last_ticket = self.last_sequence = 0
        self.last_ends = [time_ns()] * 2  # Of a message, and of a collective. This clock runs while a host sleeps.
        self.may_replay = False  # Whether a graph that has captured an operation may be running.
        self.on_promotion: Callable[[Operation, Lone], object] | None = None  # Called with the lock held.
        self._health, self._streams = health, info.streams
        messages, collectives = _MOST_SIDE_BY_SIDE if info.concurrent_p2p else 1, info.collectives_in_flight
        self._side_by_side = messages, min(collectives, _MOST_SIDE_BY_SIDE)
        self._slot: Operation | None = None
        self.line: deque[Lone] = deque()  # These come after all operations. Without streams there are none beside them.
        self.fenced: dict[Operation, None] = {}  # Until the device has reached them, also after a failure.
        self._pending: OrderedDict[Operation, None] = OrderedDict()
        self._timed: OrderedDict[Operation, None] = OrderedDict()

    @property
    def timeout(self) -> float:
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        # After a long pause between two ends, the peers may have given up on this rank.
        self._timeout, self.long_pause_ns = seconds, int(min(seconds / 2, _LONG_PAUSE_SECONDS) * 1e9)

    def _number(self, is_collective: bool) -> int:
        """Take a ticket, and return a sequence number. Ranks issue different messages, so those are counted apart."""
        self.last_ticket += 1
        if not is_collective:
            return self.last_ticket - self.last_sequence
        self.last_sequence += 1
        return self.last_sequence

    # Lone calls

    def join_line(self, plan: Plan, tensors: Tensors, arguments: Arguments, is_async: bool, waits: bool) -> Lone | None:
        """Return None if the call has to be an operation. The caller is its driver, unless it has to wait its turn."""
        self.lock.acquire()  # In these methods, `with` would be a twentieth of the call's cost.
        try:
            if self._health.phase is not _OPEN or running.turn or self.callbacks.in_hooks:  # It may be deferred.
                return None
            if self._streams or not (self.line or self._slot or self._pending):
                driver = get_ident()
            elif self._can_follow(plan, tensors, waits):
                driver = 0 if self._side_by_side[plan.is_collective] == 1 else get_ident()
            else:
                return None
            lone = Lone()
            lone.plan, lone.tensors, lone.arguments = plan, tensors, arguments
            lone.is_async, lone.driver = is_async, driver
            lone.handle = lone.deliver = lone.fence = lone.operation = None
            lone.entry = self.log.add(plan.form, self._number(plan.is_collective), plan.message)
            lone.ticket = self.last_ticket
            self.line.append(lone)
            return lone
        finally:
            self.lock.release()

    def _can_follow(self, plan: Plan, tensors: Tensors, waits: bool) -> bool:
        """Say whether the order would only have the call take its turn, or else start it at once."""
        line, most = self.line, self._side_by_side[plan.is_collective]
        if not line or plan.is_collective != line[0].plan.is_collective:
            return False
        if most == 1:
            return not waits
        if (waits and plan.is_collective) or line[-1].handle is None or len(line) >= most:
            return False
        others = [tensor for earlier in line for tensor in earlier.arguments[earlier.plan.aliases]]
        return len(others) * len(tensors) <= _MOST_PAIRS and not any(starmap(overlap, product(others, tensors)))

    def park(self, lone: Lone) -> bool:
        self.lock.acquire()
        if is_parked := lone.operation is None:
            lone.driver = 0
        self.lock.release()
        return is_parked

    def claim_parked(self, lone: Lone) -> bool:
        self.lock.acquire()
        try:
            if lone.operation is not None or lone.driver or lone.handle is None:
                return False
            if self.line[0] is not lone and lone.plan.is_collective:
                return False
            lone.driver = get_ident()
            return True
        finally:
            self.lock.release()

    def claim_to_start(self, inference: bool) -> Lone | None:
        """Return the call whose turn has come, if the caller's mode gives its hook the right kind of scratch tensor."""
        with self.lock:
            if not self.line or not (first := self.line[0]).awaits_its_turn:
                return None
            if self._health.phase is not _OPEN or first.plan.inference != inference:
                return None
            first.driver = get_ident()
            return first

    def leave_line(self, lone: Lone) -> bool:
        """Return False if it has to end as an operation. After a long pause, that asks the peers."""
        now, ends, is_collective = time_ns(), self.last_ends, lone.plan.is_collective
        self.lock.acquire()
        try:
            if lone.operation is not None or (is_collective and self.line[0] is not lone):  # Those end in order.
                return False
            if self._health.phase is not _OPEN or abs(now - ends[is_collective]) > self.long_pause_ns:
                return False
            self.line.remove(lone)
            ends[is_collective] = lone.entry.ended = now
            lone.tensors = lone.arguments = ()
            lone.handle = None
            return True
        finally:
            self.lock.release()

    def first_to_hold_up_others(self) -> int:
        """Return the ticket of a call that a helper may have to drive, or 0."""
        with self.lock:
            if self.order.due:
                return self.order.due[0].ticket
            return self.line[0].ticket if self.line and self.line[-1].awaits_its_turn else 0

    def has_only_new_calls(self) -> bool:
        """Say whether all that is in flight is on a stream, and too new to need a clock."""
        with self.lock:
            if self._pending or not (self._streams and self.line):
                return False
            return abs(time_ns() - self.line[0].entry.created) < _NEW_NS

    @held
    def operation_of(self, lone: Lone) -> Operation:
        with self.lock:
            if lone.operation is None and lone.entry.ended:
                self._promote(lone).move_to(SUCCEEDED)
            elif lone.operation is None:
                self._promote_line(lone if self._streams else self.line[-1])
            assert lone.operation is not None
            return lone.operation

    def _promote_line(self, last: Lone) -> None:
        while last.operation is None:
            operation = self._promote(lone := self.line[0])
            if self._streams or len(self.line) > 1 or self._pending:
                self._enter(operation)
            else:
                self._slot = operation
            self.line.popleft()  # Last, since `pending` looks without the lock.
            if operation.state is QUEUED and not operation.driver and not operation.blockers:
                self.order.due.append(operation)
            if self.on_promotion:
                self.on_promotion(operation, lone)

    def _promote(self, lone: Lone) -> Operation:
        plan = lone.plan
        operation = lone.operation = plan.operation(lone.tensors, lone.arguments)
        operation.ticket, operation.sequence, operation.entries = lone.ticket, lone.entry.sequence, (lone.entry,)
        operation.is_async, operation.inference = lone.is_async, plan.inference
        if plan.message and not plan.message.outgoing:
            operation.source = plan.message.peer
        if lone.entry.ended:
            operation.fence = lone.fence
            return operation
        if lone.fence is not None:
            self.note_fence(operation, lone.fence)
            lone.let_go()
            return operation
        if lone.handle is not None:
            operation.move_to(POSTED)
        if not lone.driver:
            if lone.handle is not None:
                operation.handles.append((lone.handle, plan.staged(lone.arguments), lone.arguments))
            if lone.deliver:
                operation.steps.append(lone.deliver)
            lone.let_go()
        else:
            operation.driver, operation.inside = lone.driver, LIBRARY
            if plan.message and not self._streams:
                self.awaited[lone.driver] = operation, 0.0
        return operation

    def note_fence(self, operation: Operation, fence: Any) -> None:
        """Note that an operation is on its stream."""
        with self.lock:
            if operation.fence is not None:
                return
            operation.fence, operation.driver, operation.inside = fence, 0, None
            operation.move_to(POSTED)
            if fence.captured:  # Nothing of it runs until its graph is replayed, so there is nothing to watch.
                self.forget(operation)
                self.may_replay = True
                self.log.succeed(operation)
            else:
                self.fenced[operation] = None

    # Operations

    @property
    def pending(self) -> OrderedDict[Operation, None]:
        if self.line or self._slot:  # In the order in which a call moves.
            self.promote_all()
        return self._pending

    def promote_all(self) -> None:
        with self.lock:
            if self.line:
                self.operation_of(self.line[-1])
            if self._slot:
                self._enter(self._slot)
                self._slot = None

    @property
    def timed(self) -> OrderedDict[Operation, None]:
        """Those that have to end whether they are waited for or not: collectives, and all that is on a stream."""
        return self._timed if self.pending else OrderedDict()

    def reserve(self, operation: Operation) -> None:
        """Count an operation as pending, although it has no place in the order yet. Call it with the lock held."""
        if self._health.phase is not _OPEN:
            raise Stopped
        self.pending[operation] = None

    def admit(self, operation: Operation) -> bool:
        """Return whether the operation can start. Call it with the lock held."""
        if self._health.phase is not _OPEN:
            raise Stopped
        callbacks = self.callbacks
        if (callbacks.turns or callbacks.in_hooks or callbacks.deferred) and callbacks.defers(operation):
            self.reserve(operation)
            return False
        return self._place(operation)

    def resume(self) -> None:
        """Give their places to the operations that callbacks no longer hold back."""
        with self.lock:
            for operation in self.callbacks.released():
                if self._place(operation):
                    self.order.due.append(operation)

    def _place(self, operation: Operation) -> bool:
        operation.sequence, operation.ticket = self._number(operation.is_collective), self.last_ticket
        self.log.record(operation)
        is_alone = not (self._slot or self.line or self._pending)
        if is_alone and not self._streams and not (operation.coalesced and operation.messages):
            self._slot = operation
            return True
        needed, operation.needed = operation.needed, False  # A future can be asked for while it is deferred.
        self.pending[operation] = None
        self._enter(operation)
        if needed:
            self.order.need(operation)
        return not operation.blockers

    def _enter(self, operation: Operation) -> None:
        self._pending[operation] = None
        if operation.is_collective or self._streams:
            self._timed[operation] = None
        for part in () if self._streams else self.order.add(operation):
            self._pending[part] = None

    def stop_admitting(self) -> None:
        with self.lock:  # So that no admission is halfway.
            self._health.drain()

    def note_start(self, operation: Operation) -> None:
        """Call it with the lock held, when the library has had the first call."""
        operation.move_to(STARTED if operation.calls_later else POSTED)
        if operation.lane is not None and self._health.failure is None:
            self.order.unblock_followers(operation)

    def retire(self, operation: Operation) -> None:
        """End an operation that the library has let go of, and pass on its turn."""
        with self.lock:
            # Some libraries return from an aborted call as if it had worked.
            if self._health.failure is not None or not operation.ticket:
                self.forget(operation)
                operation.move_to(FAILED)
            else:
                is_alone = operation is self._slot or self._streams
                for each in (operation,) if is_alone else self.order.finish(operation):
                    self.forget(each)
                    self.log.succeed(each)
                    each.move_to(SUCCEEDED)

    def forget(self, operation: Operation) -> None:
        """Stop watching an operation without ending it. Call it with the lock held."""
        if operation is self._slot:
            self._slot = None
        else:
            self._pending.pop(operation, None)
            self._timed.pop(operation, None)

    def is_empty(self) -> bool:
        return not self.pending

    def oldest(self) -> Operation | None:
        with self.lock:
            return next(iter(self.pending), None)
