"""Completes the futures of a group, and with that runs their callbacks: one after another, in order."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from c10dplug.runtime.engine.operation import ENDED, Operation
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import Job, naps, pool, run_logged

PATIENCE_SECONDS = 1.0
_ORDER_SECONDS = 10.0  # How long a callback that has passed another holds back its collectives.

_log = logging.getLogger("c10dplug")


class Turn:
    """One future's callbacks, while they run."""

    def __init__(self, owner: Callbacks, promise: _Promise) -> None:
        self.owner, self.gates, self.asker = owner, promise.gates, promise.asker
        self.owed: set[_Promise] = set()  # The futures of collectives that it has asked for, until they are complete.
        self.last: Operation | None = None  # The last collective that it issued to its own group.
        self.given_up = False  # Whether later callbacks have stopped waiting for it.
        self.can_go_on: Callable[[], bool] | None = None  # Set while it is known to be waiting.
        self.busy_at = time.monotonic()

    def is_waiting(self) -> bool:
        can_go_on = self.can_go_on
        return can_go_on is not None and not can_go_on()

    def stalled_for(self, now: float) -> float:
        if self.last is not None and self.last.ticket and self.last.state is not ENDED:
            self.busy_at = now
        return now - self.busy_at


@dataclass(eq=False)
class _Promise:
    complete: Job
    asker: Turn | None
    gates: bool


class _Running(threading.local):
    turn: Turn | None = None
    adopted: list[Job] | None = None  # Set on a helper that is about to be idle, and can run one future's callbacks.


running = _Running()


@contextlib.contextmanager
def waiting(turn: Turn, can_go_on: Callable[[], bool]) -> Iterator[None]:
    """Surround a wait inside a callback, so that what it waits for is not kept behind it."""
    turn.can_go_on = can_go_on
    try:
        turn.owner.advance()
        yield
    finally:
        turn.can_go_on, turn.busy_at = None, time.monotonic()


class Callbacks:
    """Futures begin in the order in which their operations ended, each when the callbacks before it have returned.

    Callbacks that issue collectives thus issue them in one order on all ranks. A callback that waits for a future
    lets others pass: only those that it asked for itself, while there are any. So does one that has been silent for
    `PATIENCE_SECONDS`, since it may be waiting in a way that cannot be seen. The collectives of those that pass it
    are then held back.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._queue: deque[_Promise] = deque()
        self._turns: list[Turn] = []
        self.on_change: Callable[[Turn | None], None] = lambda finished: None

    def is_idle(self) -> bool:
        return not self._queue and not self._turns

    @held
    def promise(self, operation: Operation, complete: Job, gates: bool) -> None:
        """Have `complete` called, in its turn, when the operation has ended."""
        asker = running.turn if operation.is_collective and operation.ticket else None
        promise = _Promise(complete, asker, gates)
        if asker is not None:
            asker.owed.add(promise)

        def ended() -> None:
            with self._lock:
                self._queue.append(promise)
            self._begin_next()

        operation.on_end(ended)

    def before_collective(self, turn: Turn, operation: Operation) -> None:
        """Keep the collectives of a callback behind those of a slow one that it was let past."""
        if turn.owner is not self:
            return
        turn.last, deadline, pauses = operation, time.monotonic() + _ORDER_SECONDS, naps(0.01)
        while ahead := [each for each in self._turns_before(turn) if not each.given_up]:
            if time.monotonic() > deadline:
                _log.warning(
                    "a future's callback issues %s while an earlier one has been running for over %g s. If that one "
                    "issues collectives too, the ranks may disagree on their order",
                    *(operation.name, _ORDER_SECONDS),
                )
                for each in ahead:
                    each.given_up = True
            time.sleep(next(pauses))

    def _turns_before(self, turn: Turn) -> list[Turn]:
        """Leave out those that wait for others."""
        if turn.asker in self._turns:  # Then it is a part of that turn.
            return []
        earlier = itertools.takewhile(lambda each: each is not turn, list(self._turns))
        return [each for each in earlier if each.owed or not each.is_waiting()]

    def advance(self) -> None:
        self._begin_next()
        self.on_change(None)

    def waits_for_others(self) -> bool:
        """Say whether a callback waits for something that it has not asked for itself."""
        return any(turn.is_waiting() and not turn.owed for turn in list(self._turns))

    def stalled_for(self, now: float) -> float:
        return max((turn.stalled_for(now) for turn in list(self._turns) if turn.gates), default=0.0)

    def _begin_next(self) -> None:
        if (begun := self._next()) is None:
            return
        if running.adopted == []:
            running.adopted.append(lambda: self._serve(*begun))
        else:
            pool.run_surely(lambda: self._serve(*begun))

    def _next(self) -> tuple[Turn, _Promise] | None:
        with self._lock:
            now = time.monotonic()
            turns = [turn for turn in self._turns if turn.stalled_for(now) < PATIENCE_SECONDS]
            if not self._queue or not all(turn.is_waiting() for turn in turns):
                return None
            askers = [turn for turn in turns if turn.owed]
            promise = next((each for each in self._queue if not askers or each.asker in askers), None)
            if promise is None:
                return None
            self._queue.remove(promise)
            self._turns.append(turn := Turn(self, promise))
            return turn, promise

    def _serve(self, turn: Turn, promise: _Promise) -> None:
        while True:
            complete, promise.complete = promise.complete, bool  # The future must not outlive its turn here.
            running.turn = turn
            run_logged(complete)
            running.turn = None
            del complete
            if (asker := promise.asker) is not None:
                asker.owed.discard(promise)
                if asker.owner is not self:
                    asker.owner.advance()
            with self._lock:
                self._turns.remove(turn)
            turn.asker = None  # Or a chain of callbacks would keep all its turns.
            self.on_change(turn)
            if (begun := self._next()) is None:
                return
            turn, promise = begun
