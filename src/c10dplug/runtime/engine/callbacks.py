"""Runs the callbacks of a group's futures in order, and gives the collectives among them one order on all ranks."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from c10dplug.hookspec import BackendInfo
from c10dplug.runtime.engine.overlap import conflict
from c10dplug.runtime.health import Health
from c10dplug.runtime.operation import ENDED, Operation
from c10dplug.runtime.process.signals import held, in_backward_pass
from c10dplug.runtime.process.threads import Job, pool, run_logged, wait_until

SLOW_SECONDS = 1.0
SILENT_SECONDS = 10.0


class Turn:
    """One future's callbacks. With `in_hook`, they are those of a communication hook in a backward pass."""

    number = 0
    resumed_at = busy_at = 0.0
    can_go_on: Callable[[], object] | None = None  # Set while it is known to be waiting.

    def __init__(self, owner: Callbacks, operation: Operation, complete: Job, in_hook: bool) -> None:
        self.owner, self.operation, self.complete, self.in_hook = owner, operation, complete, in_hook
        self.parent: Turn | None = None  # The turn that asked for this future, of a collective.
        self.children: set[Turn] = set()
        self.last: dict[Callbacks, Operation] = {}  # The last collective that it issued in each group.
        self.overtaken_in: set[Callbacks] = set()  # The groups whose later collectives have stopped waiting for it.

    def note_activity(self) -> None:
        self.busy_at = time.monotonic()

    def may_issue_in(self, group: Callbacks) -> bool:
        """Say whether later collectives of that group still have to wait for it."""
        if group in self.overtaken_in:
            return False
        is_waiting_there = group in self.last and self.last[group].state < ENDED
        is_busy = is_waiting_there or (self.children and self.is_waiting()) or (self.in_hook and group is self.owner)
        return bool(is_busy) or time.monotonic() - self.busy_at < SILENT_SECONDS

    def is_waiting(self) -> bool:
        can_go_on = self.can_go_on
        return can_go_on is not None and not can_go_on()

    def waits_for_others(self) -> bool:
        return not self.children and self.is_waiting()

    def place(self) -> float:
        parent = self.parent
        return parent.place() if parent is not None and parent.is_waiting() else self.number


class _Running(threading.local):
    turn: Turn | None = None
    adopted: list[Job] | None = None  # Set on a helper that is about to be idle, and can run one future's callbacks.


running = _Running()
_numbers = itertools.count(1)
_OUTSIDE = contextlib.nullcontext()


def letting_others_pass(can_go_on: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Surround a wait that may be inside a callback, so that what it waits for is not kept behind that."""
    return _OUTSIDE if running.turn is None or can_go_on() else _waiting(running.turn, can_go_on)


@contextlib.contextmanager
def _waiting(turn: Turn, can_go_on: Callable[[], object]) -> Iterator[None]:
    turn.can_go_on = can_go_on
    try:
        turn.owner.advance()
        yield
    finally:
        turn.can_go_on = None
        turn.resumed_at = turn.busy_at = time.monotonic()


class Callbacks:
    """Turns begin in the order in which their operations ended, each when those before it have returned.

    A turn that waits for a future lets others begin: only its own children, while it has any. So does any that has run
    for `SLOW_SECONDS`. That changes no order of collectives, which are *deferred* while a turn is ahead of them:
    - those of a turn wait for the earlier turns;
    - those of a backward pass wait for the turns that its hooks have asked for. PowerSGD issues collectives from both
      sides, and with NCCL, whose futures are complete at once, the callbacks come first.

    A turn that has been silent for `SILENT_SECONDS` may be waiting for them in a way that cannot be seen, so they go
    ahead. Should it issue a collective after all, the group fails.
    """

    def __init__(self, lock: threading.RLock, info: BackendInfo, health: Health) -> None:
        self._lock, self._health, self._streams, self._concurrent = lock, health, info.streams, info.concurrent_p2p
        self._ready: deque[Turn] = deque()
        self.in_hooks: set[Turn] = set()  # From when they are asked for until they have returned.
        self.turns: list[Turn] = []  # Those that are running.
        self.deferred: dict[Operation, Turn | None] = {}  # Each with the turn that issued it.
        self.listeners: list[Job] = []  # Called when deferred operations may be able to go on.

    def is_idle(self) -> bool:
        return not self._ready and not self.turns

    # Futures

    @held
    def promise(self, operation: Operation, complete: Job, in_hook: bool) -> None:
        """Have `complete` called, in its turn, when the operation has ended."""
        if operation.state >= ENDED and self.is_idle():
            complete()
            return
        in_hook = in_hook if (parent := running.turn) is None else parent.in_hook
        turn = Turn(self, operation, complete, in_hook and operation.is_collective and not self._streams)
        with self._lock:
            if parent is not None and operation.is_collective and self.deferred.get(operation, parent) is parent:
                turn.parent = parent
                parent.children.add(turn)
            if turn.in_hook:
                self.in_hooks.add(turn)

        def ended() -> None:
            self._ready.append(turn)
            self._begin_next()

        operation.on_end(ended)

    def advance(self) -> None:
        self._begin_next()
        self._tell_listeners()

    def _tell_listeners(self) -> None:
        for listener in self.listeners if self.deferred else ():
            listener()

    def _begin_next(self) -> None:
        if (turn := self._next()) is None:
            return
        if running.adopted == []:
            running.adopted.append(lambda: self._serve(turn))
        else:
            pool.run_surely(lambda: self._serve(turn))

    def _next(self) -> Turn | None:
        with self._lock:
            now = time.monotonic()
            turns = [turn for turn in self.turns if now - turn.resumed_at < SLOW_SECONDS]
            if not self._ready or not all(turn.is_waiting() for turn in turns):
                return None
            parents = [turn for turn in turns if turn.children]
            if turn := next((each for each in self._ready.copy() if not parents or each.parent in parents), None):
                turn.number, turn.resumed_at, turn.busy_at = next(_numbers), now, now
                self.turns.append(turn)  # Before the next line, since `is_idle` looks without the lock.
                self._ready.remove(turn)
            return turn

    def _serve(self, turn: Turn | None) -> None:
        while turn is not None:
            complete, turn.complete, running.turn = turn.complete, bool, turn  # The future must not outlive its turn.
            run_logged(complete)
            running.turn = None
            del complete
            with self._lock:
                parent, turn.parent = turn.parent, None  # Or a chain of callbacks would keep all its turns.
                self.turns.remove(turn)
                self.in_hooks.discard(turn)
            if parent is not None:
                parent.children.discard(turn)
                if parent.owner is not self:
                    parent.owner.advance()
            self._tell_listeners()
            turn = self._next()

    # Collectives

    def before_collective(self, turn: Turn, operation: Operation) -> None:
        """Call it without the lock. The turn may be another group's."""
        with turn.owner._lock:
            turn.last[self] = operation
        operation.on_end(turn.note_activity)
        if self in turn.overtaken_in:
            self._health.give_up(
                f"a future's callback issued {operation.name} after more than {SILENT_SECONDS:g} s of silence. The "
                "collectives of later callbacks had gone ahead by then, so the ranks may disagree on their order"
            )
        elif self._streams or turn.owner is not self:  # Nothing here would take it up later, so the caller waits.
            wait_until(lambda: not self._holds_back(turn) or self._health.failure)

    def waiting_for(self, operation: Operation) -> contextlib.AbstractContextManager[None]:
        """A turn that waits for its own deferred collective is still ahead of the later ones."""
        is_own = self.deferred.get(operation, running.turn) is running.turn
        return _OUTSIDE if is_own else letting_others_pass(lambda: operation.ticket)

    def defers(self, operation: Operation) -> bool:
        """Take an operation of the calling thread if it has to wait. Call this and `released` with the lock held."""
        turn = running.turn
        is_foreign = turn is not None and turn.owner is not self
        if self._streams or (turn is not None and is_foreign and turn.in_hook):
            return False
        turn = None if is_foreign else turn
        is_held = (turn is not None or in_backward_pass()) and self._is_held(operation, turn)
        if is_deferred := is_held or self._follows(operation, turn, self.deferred):
            self.deferred[operation] = turn
        return is_deferred

    def released(self) -> Iterator[Operation]:
        """Yield the deferred operations that can go on. The caller places each before it asks for the next."""
        kept: list[Operation] = []
        for operation, turn in sorted(self.deferred.items(), key=lambda item: _place_of(item[1])):
            if self._follows(operation, turn, kept) or self._is_held(operation, turn):
                kept.append(operation)
            else:
                del self.deferred[operation]
                yield operation

    def _keeps_order(self, operation: Operation) -> bool:
        return operation.is_collective or not self._concurrent

    def _is_held(self, operation: Operation, turn: Turn | None) -> bool:
        if turn is not None:
            return operation.is_collective and self._holds_back(turn)
        is_behind_hooks = self._keeps_order(operation) and any(each.operation.ticket for each in self.in_hooks)
        return is_behind_hooks and not any(each.waits_for_others() for each in self.turns)

    def _holds_back(self, turn: Turn) -> bool:
        with turn.owner._lock:
            earlier = [each for each in turn.owner.turns if each.place() < turn.place() and not each.waits_for_others()]
            if any(each.may_issue_in(self) for each in earlier):
                return True
            for each in earlier:
                each.overtaken_in.add(self)
            return False

    def _follows(self, operation: Operation, turn: Turn | None, deferred: Iterable[Operation]) -> bool:
        """Say whether an operation has to stay behind one of these, as it would in the order."""
        routes = {(outgoing, tag) for outgoing, _, _, tag in operation.messages}
        return any(
            (self._keeps_order(earlier) and self._keeps_order(operation))
            or any((outgoing, tag) in routes for outgoing, _, _, tag in earlier.messages)
            or conflict(earlier, operation)
            for earlier in deferred
            if _place_of(self.deferred[earlier]) <= _place_of(turn)
        )


def _place_of(turn: Turn | None) -> float:
    """What no callback has issued comes after what any has."""
    return math.inf if turn is None else turn.place()
