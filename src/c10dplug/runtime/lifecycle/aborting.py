"""What follows a group's failure: the abort of the library or, with streams, the end of the process.

With streams a wait returns before its operation has run. Raising at the next call is too late: the abort releases the
kernels that are queued behind the operation, and they read what it left. Nor is it enough to watch what was waited for
here, since an aborted kernel also lets those of the peers finish, with garbage. So the process ends without an abort,
unless the program has said that it handles failures. A call of `abort()` says so for one rank only, so that rank goes
on once its peers have confirmed that they know.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from c10dplug.runtime.engine.cleanup import Cleanup
from c10dplug.runtime.engine.queue import Queue
from c10dplug.runtime.engine.streams import StreamExecutor
from c10dplug.runtime.health import Failure, Kind, Phase, Stopped
from c10dplug.runtime.lifecycle.confirmations import Confirmations
from c10dplug.runtime.lifecycle.connection import Connection
from c10dplug.runtime.lifecycle.dump import Dump
from c10dplug.runtime.lifecycle.notices import NOTICE_SECONDS
from c10dplug.runtime.process import exiting
from c10dplug.runtime.process.threads import pool
from c10dplug.runtime.process.variables import HANDLE_FAILURES, variables_spare_the_process

_IDLE_LAG_SECONDS = 0.2
_WHILE_IDLE = ", with nothing in flight"  # Such an end spoils no result of a peer.


class Aborter:
    """Tells the peers and aborts the library. It acts once, on a helper, since the plugin may be stuck for good."""

    def __init__(self, connection: Connection, queue: Queue, cleanup: Cleanup) -> None:
        self._connection, self._health, self._queue, self._cleanup = connection, connection.health, queue, cleanup
        self.ordered: str | None = None  # The reason, once the program has asked for the abort.
        self.is_retired = self.has_aborted = False
        self._health.before_telling(self._before_telling)

    def _before_telling(self) -> None:
        self._cleanup.reclaim()

    def order(self, reason: str) -> None:
        self.ordered = reason

    def carry_out_order(self) -> None:
        if self._health.failure is None and self.ordered:
            self._give_up(self.ordered)

    def _give_up(self, reason: str) -> None:
        self._health.give_up(reason, deliberate=True)

    def on_failure(self, failure: Failure) -> None:
        pool.run_surely(lambda: self._abort(failure))

    def _abort(self, failure: Failure) -> None:
        self._tell_peers(failure)  # First, so that those who see their connections close can tell why.
        self._abort_library(failure)
        self.has_aborted = True
        self._cleanup.library_aborted()

    def _abort_library(self, failure: Failure) -> None:
        self._connection.abort()

    def _tell_peers(self, failure: Failure) -> None:
        if failure.kind is not Kind.REMOTE_ERROR:
            self._connection.notices.publish(failure)


class StreamAborter(Aborter):
    """Aborts only when that releases no unfinished result that a program would use. Or else it ends the process."""

    def __init__(
        self,
        connection: Connection,
        queue: Queue,
        cleanup: Cleanup,
        executor: StreamExecutor,
        dump: Dump,
        of_all_groups: Callable[[], list[StreamAborter]],
    ) -> None:
        self._executor, self._dump, self._of_all_groups = executor, dump, of_all_groups
        self._variables_spare = variables_spare_the_process(connection.info.device)
        self.confirmations = Confirmations(connection.notices, connection.context)
        self._deciding, self._has_decided = threading.RLock(), False
        super().__init__(connection, queue, cleanup)

    def _before_telling(self) -> None:
        self._decide_together()  # First, since the time that the abort gets must not run out before it can begin.
        super()._before_telling()

    @property
    def _is_handled(self) -> bool:
        """Whether every rank expects failures."""
        return self._variables_spare or self._health.is_handled

    @property
    def spares_the_process(self) -> bool:
        return self._is_handled or self.ordered is not None

    @property
    def _needs_confirmations(self) -> bool:
        is_over = self._has_decided or self._health.phase is Phase.CLOSED  # It stays for as long as its graphs.
        return bool(self.ordered) and not (is_over or self._is_handled) and self._may_have_kernels

    @property
    def _may_have_kernels(self) -> bool:
        return bool(self._queue.pending or self._queue.may_replay)

    # Other groups

    def order(self, reason: str) -> None:
        """A group that may send what this abort releases goes with it, as the program cannot take that call back."""
        if self._health.phase not in (Phase.OPEN, Phase.DRAINING):  # It comes too late to change anything.
            return
        with self._deciding:
            doomed = [] if self._is_handled else [self]
            for each in doomed:  # It grows, since the abort of those releases more.
                if (since := each._executor.blocks_program_since()) < math.inf:
                    spared = [other for other in self._of_all_groups() if other not in doomed and not other.ordered]
                    doomed += [other for other in spared if other._executor.sends_after(since)]
            for other in doomed[1:]:
                other.ordered = f"the abort of group {self._connection.context.name!r} may have spoiled its input"
            super().order(reason)

    def _decide_together(self) -> None:
        """What one abort releases may be the input of another group's kernel, so the peers of all are told first.

        They are told at once, too, since the store's host may be about to exit.
        """
        with self._deciding:  # An order that has begun is complete by now.
            ordered = [each for each in self._of_all_groups() if each.ordered]
        others = [each for each in ordered if each is not self] if self in ordered else []
        for other in others:
            other.carry_out_order()
        for each in self, *others:
            each._stop_unless_safe()

    # The abort

    def _give_up(self, reason: str) -> None:
        self._executor.retire_now()
        super()._give_up(reason if self._may_have_kernels else reason + _WHILE_IDLE)

    def on_failure(self, failure: Failure) -> None:
        if self._may_have_kernels or not failure.reason.endswith(_WHILE_IDLE):
            self._health.insist()  # The program may be using what an unfinished operation has left.
        super().on_failure(failure)

    def _abort(self, failure: Failure) -> None:
        self._decide_together()
        super()._abort(failure)

    def _abort_library(self, failure: Failure) -> None:
        if self._connection.context.size > 1:
            time.sleep(self._pause(failure))
        super()._abort_library(failure)
        self._executor.device_finishes()  # What the abort has released still writes to the program's tensors.

    def _pause(self, failure: Failure) -> float:
        if self._may_have_kernels:  # The abort lets the peers' kernels end with garbage, so they have to know first.
            return NOTICE_SECONDS
        if self.is_retired or (failure.kind is Kind.REMOTE_ERROR and failure.reason.endswith(_WHILE_IDLE)):
            return 0.0
        return NOTICE_SECONDS + _IDLE_LAG_SECONDS  # Or the library of a peer that is pausing sees a network error.

    # Whether the process lives

    def _stop_unless_safe(self) -> None:
        """Decide once. The abort and every error wait for that."""
        with self._deciding:
            if self._has_decided or (failure := self._health.failure) is None:
                return
            if remedy := self._remedy_if_unsafe(failure):
                self._end_the_process(failure, remedy)
            self._has_decided = True

    def _remedy_if_unsafe(self, failure: Failure) -> str | None:
        remedy = f"To get an error instead, set {HANDLE_FAILURES}=1"
        if self._executor.first_calls.has_programs_memory and self._has_unfinished_results():
            return "A call that is connecting may yet write, and had no room for copies"
        if not self.spares_the_process and self._has_unfinished_results():
            return remedy
        for link in self._connection.links:  # Before a peer learns that it may abort.
            link.comparison.spare_the_device()
        if has_to_ask := self._needs_confirmations:
            self.confirmations.keep()  # Once the group has a notice, any rank may delete its keys.
        self._tell_peers(failure)
        together = [each for each in self._of_all_groups() if has_to_ask and each._needs_confirmations]
        self.confirmations.confirm([each.confirmations for each in together])
        if has_to_ask and (silence := self.confirmations.await_peers()):
            return f"{silence}, so the peers cannot be told before the abort. {remedy} on all ranks"
        return None

    def _has_unfinished_results(self) -> bool:
        if self._queue.may_replay:  # C++ can launch a replay unseen.
            return True
        pending = list(self._queue.pending)  # After a failure, those that reached the device stay until the abort.
        if any(not isinstance(each.error, Stopped | None) for each in pending):
            return not self._executor.device_finishes()  # A hook has raised, so its call can.
        return bool(pending)

    def _end_the_process(self, failure: Failure, remedy: str) -> None:
        health = self._health
        try:
            self._tell_peers(failure)
            exiting.say_last(
                f"{health.backend}: ending the process, so that no unfinished result is used. The group failed "
                f"{health.where}: {health.reason()}. {remedy}"
            )
            self._dump.let_peers_dump()
            self.confirmations.confirm()
        finally:  # This process may host the store, so it stays until the peers have read that.
            exiting.freeze_and_exit(NOTICE_SECONDS)
