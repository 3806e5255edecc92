"""The end of a group: letting its operations finish, and freeing the library."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from c10dplug.runtime.engine.cleanup import Cleanup
from c10dplug.runtime.engine.executor import Executor
from c10dplug.runtime.engine.queue import Queue
from c10dplug.runtime.health import Phase, summary
from c10dplug.runtime.lifecycle.aborting import Aborter
from c10dplug.runtime.lifecycle.connection import Connection
from c10dplug.runtime.lifecycle.dump import Dump
from c10dplug.runtime.lifecycle.monitor import Monitor
from c10dplug.runtime.operation import Operation
from c10dplug.runtime.process import exiting
from c10dplug.runtime.process.signals import held, user_insists
from c10dplug.runtime.process.threads import Job, Recurring, pool, wait_until
from c10dplug.runtime.process.watchdog import watchdog

_ABORT_SECONDS = 1.0
_RETIRING_SECONDS = 1.0
_LEAST_GRACE_SECONDS = 0.2  # To see the messages end that have arrived, when other groups have used up the grace.

_log = logging.getLogger("c10dplug")


class Policy(NamedTuple):
    """How a group closes."""

    #: Asked again and again while operations are pending. It may fail the group.
    stops_waiting: Callable[[], bool]
    #: What the library gets to close, if the group has not failed.
    seconds: float
    after_waiting: Job = bool


class Closing:
    """Frees the communicators once, on a helper, when no operation is left. Until then the watchdog has the group."""

    _seconds_after_failure = _ABORT_SECONDS

    def __init__(
        self, connection: Connection, queue: Queue, executor: Executor, cleanup: Cleanup, monitor: Monitor, dump: Dump
    ) -> None:
        self._connection, self._info, self._health = connection, connection.info, connection.health
        self._queue, self._executor, self._cleanup, self._monitor, self._dump = queue, executor, cleanup, monitor, dump
        self._freeing = Recurring(self._free)
        self._is_drained = self._is_freed = False
        self._process = os.getpid()  # A forked child shares the connections, and must leave them alone.
        self._aborter = self._new_aborter()
        watchdog.watch(self)
        self._health.listen(self._aborter.on_failure)

    def _new_aborter(self) -> Aborter:
        return Aborter(self._connection, self._queue, self._cleanup)

    def check(self, now: float) -> None:
        self._monitor.check(now)
        self._cleanup.check()
        self._advance()

    def spare_the_process(self) -> None:
        """The program is about to abort the group itself."""
        self._health.told = True
        if not self._aborter.ordered:
            self._aborter.order("the group was aborted")

    @held
    def abort(self) -> None:
        if os.getpid() != self._process:
            return
        self.spare_the_process()
        self._aborter.carry_out_order()
        if self._health.failure is not None:
            deadline = time.monotonic() + _ABORT_SECONDS
            self._health.tell()  # With streams the abort comes after this, which may wait for the peers.
            seconds = _ABORT_SECONDS if self._info.streams else deadline - time.monotonic()
            wait_until(lambda: self._aborter.has_aborted, seconds)

    @held
    def shutdown(self, since: float | None) -> BaseException | None:
        """Return the failure that no call has raised, if the program may have used results in spite of it.

        Collectives get their timeout. A message that another thread or a future waits for is left to it.
        """
        if os.getpid() != self._process:
            return None
        health, queue = self._health, self._queue
        is_unwinding = isinstance(sys.exc_info()[1], Exception | KeyboardInterrupt)
        start, earliest = since or time.monotonic(), time.monotonic() + _LEAST_GRACE_SECONDS

        def stops_waiting() -> bool:
            nonlocal start
            if queue.timed:
                start = time.monotonic()
            elif time.monotonic() > max(earliest, start + min(exiting.GRACE_SECONDS, queue.timeout)):
                if not (messages := self._unawaited()):
                    return True
                self._give_up_unmatched(messages, time.monotonic() - start, is_unwinding)
            return False

        wait_until(lambda: not queue.callbacks.deferred or health.failure)  # The callbacks before them may issue more.
        self.close(Policy(stops_waiting, queue.timeout, self._await_device))
        self._dump.let_peers_dump()
        return health.untold_error()

    def _unawaited(self) -> list[Operation]:
        with self._queue.lock:
            tickets = {operation.ticket for operation, _ in self._queue.awaited.copy().values()}
            return [operation for operation in self._queue.pending if operation.ticket not in tickets]

    def _give_up_unmatched(self, messages: Sequence[Operation], waited: float, is_unwinding: bool) -> None:
        """A late peer may yet take a send, so that gets the timeout, unless the peer is leaving too."""
        health, notices, ranks = self._health, self._connection.notices, self._connection.context.global_ranks
        if abandoned := [operation for operation in messages if operation.outputs or is_unwinding]:
            health.give_up(f"the group was destroyed with {abandoned[0]} pending", deliberate=not is_unwinding)
        elif waited > self._queue.timeout:
            health.time_out(f"{messages[0]} timed out after {self._queue.timeout:g} s")
        elif not self._queue.awaited:
            notices.announce_leaving()
        for send in messages:
            if any(each.peer is not None and ranks[each.peer] in notices.leavers for each in send.messages):
                reason = f"the group was destroyed with {send} pending, which its peer will not take"
                health.give_up(reason, deliberate=True)

    def shut_down_unattended(self) -> None:
        if self._health.phase is Phase.OPEN:
            pool.run_surely(lambda: self.shutdown(None))

    def finish_unless_spared(self, reason: str) -> None:
        """Wait for the calls that `retire` could not cut short."""

    def _await_device(self) -> None:
        """Wait for what runs on the device and is no operation."""

    def _before_freeing(self) -> None:
        """Called when the wait for the operations is over, however it has ended."""

    @held
    def retire(self, reason: str) -> None:
        """Close a group that another replaces. Peers may be dead, so every wait is short where that is safe.

        An idle group closes in good order, which spares a peer that is still inside the last collective. A device's
        library may close only together with its peers, so it is aborted.
        """

        def abort_unless_idle() -> None:
            self._health.told = True
            if self._queue.pending or self._info.streams:
                self._aborter.carry_out_order()

        if os.getpid() == self._process:
            self._health.why_closed = reason
            self._queue.stop_admitting()
            self.finish_unless_spared(reason)
            self._aborter.is_retired = True
            self._aborter.order(reason)
            deadline = time.monotonic() + _RETIRING_SECONDS
            self.close(Policy(lambda: time.monotonic() > deadline, _ABORT_SECONDS, abort_unless_idle))
            self._health.tell()

    @held
    def close_at_exit(self, deadline: float) -> list[object]:
        self._close_by(deadline)
        watchdog.forget(self)
        with self._queue.lock:
            stuck = [] if self._info.interruptible else list(self._queue.pending)
        # Not the operations: they lead to the program's globals, whose files would then never be flushed.
        return [(operation.handles.copy(), operation.batched, operation.loans) for operation in stuck]

    def _close_by(self, deadline: float) -> None:
        self.close(Policy(lambda: time.monotonic() > deadline, exiting.GRACE_SECONDS, self._abort_the_rest))
        self._dump.let_peers_dump()

    def _abort_the_rest(self) -> None:
        if self._queue.pending:
            ending = f"crashed ({summary(crash)})" if (crash := getattr(sys, "last_value", None)) else "exited"
            self._health.give_up(f"the process {ending} with work pending", deliberate=not exiting.has_crashed())

    def close(self, policy: Policy) -> None:
        health, queue = self._health, self._queue
        queue.stop_admitting()
        self._await_operations(policy.stops_waiting)
        policy.after_waiting()
        self._before_freeing()
        health.settle()  # If the process is to end, the program must not end first, with a status of its own.
        self._is_drained = True
        if health.failure is not None or not queue.pending:
            self._await_freeing(policy.seconds)

    def _await_operations(self, stops_waiting: Callable[[], bool]) -> None:
        def has_waited() -> bool:
            if not self._queue.pending or self._health.failure is not None:
                return True
            self._executor.check()
            return stops_waiting()

        wait_until(has_waited)

    def _await_freeing(self, seconds: float) -> None:
        """After a failure the plugin may be stuck for good, and it is freed whenever its last call returns."""
        health, start = self._health, time.monotonic()

        def limit() -> float:
            return self._seconds_after_failure if health.failure or user_insists() else seconds

        wait_until(lambda: self._advance() or time.monotonic() - start > limit())
        if not self._is_freed:
            _log.warning("%s: the communicator %s has not closed; leaving it behind", health.backend, health.where)
        pool.dismiss_idle()

    def _advance(self) -> bool:
        """Have the library freed if it is time, and say whether that is done."""
        if self._is_freed and self._monitor.is_idle():
            watchdog.forget(self)
        elif self._may_free() and self._health.phase is not Phase.CLOSED:
            self._freeing.wake(pool.run_surely)
        return self._is_freed

    def _may_free(self) -> bool:
        is_over = self._is_drained if self._health.failure is None else self._aborter.has_aborted
        return is_over and self._queue.is_empty()

    def _free(self) -> None:
        failure = self._health.failure
        if self._may_free() and self._health.close(failure):
            self._monitor.stop()
            self._connection.shut_down()
            self._cleanup.library_closed()
            self._is_freed = True
