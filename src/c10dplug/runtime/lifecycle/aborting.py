"""What follows a group's failure: the end of the process, or else the abort of the library.

With streams a wait returns before its operation has run. Raising at the next call is too late: the abort releases the
kernels that are queued behind the operation, and they read what it left. Nor is it enough to watch what was waited for
here, since an aborted kernel also lets those of the peers finish, with garbage. So the process ends without an abort,
unless the program has said that it handles failures. A call of `abort()` says so for one rank only, so that rank goes
on once its peers have confirmed that they know.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from c10dplug.runtime.engine.cleanup import Cleanup
from c10dplug.runtime.engine.executor import Executor
from c10dplug.runtime.engine.queue import Queue
from c10dplug.runtime.engine.streams import StreamExecutor
from c10dplug.runtime.health import Failure, Kind, Stopped
from c10dplug.runtime.lifecycle.connection import Connection
from c10dplug.runtime.lifecycle.dump import Dump
from c10dplug.runtime.lifecycle.notices import NOTICE_SECONDS
from c10dplug.runtime.process import exiting
from c10dplug.runtime.process.threads import pool
from c10dplug.runtime.process.variables import HANDLE_FAILURES, variables_spare_the_process

_IDLE_LAG_SECONDS = 0.2
_WHILE_IDLE = ", with nothing in flight"  # Such an end spoils no result of a peer.


class Aborter:
    """Acts once, on a helper, since the plugin may be stuck for good."""

    def __init__(
        self,
        connection: Connection,
        queue: Queue,
        executor: Executor,
        cleanup: Cleanup,
        dump: Dump,
        of_all_groups: Callable[[], list[Aborter]],
    ) -> None:
        self._of_all_groups = of_all_groups
        self._connection, self._queue, self._cleanup, self._dump = connection, queue, cleanup, dump
        self._health, self._streams = connection.health, executor if isinstance(executor, StreamExecutor) else None
        self._all_handle_failures = self._streams is None or variables_spare_the_process(connection.info.device)
        self.is_spared = self.is_retired = self.has_aborted = self._has_decided = False
        self._deciding = threading.RLock()
        self._health.before_telling(self._stop_unless_safe)

    def give_up_on_purpose(self, reason: str) -> None:
        if self._streams is not None:
            self._streams.retire_now()
        self._health.give_up(reason + _WHILE_IDLE if self._streams and not self._may_have_kernels() else reason)

    def abort_for_the_program(self) -> None:
        self._health.told = True
        if self._health.failure is None:
            self.give_up_on_purpose("the group was aborted")

    def _is_aborted_with(self, other: Aborter) -> bool:
        """torch aborts groups in turn, but what one abort releases may be the input of another group's kernel.

        So the peers of all are told first. They are told at once, too, since the store's host may be about to exit.
        """
        pair = self, other
        return other is not self and all(each._streams and each.is_spared and not each.is_retired for each in pair)

    def _may_have_kernels(self) -> bool:
        return bool(self._queue.pending or self._queue.has_graphs)

    def on_failure(self, failure: Failure) -> None:
        if self._streams and (self._may_have_kernels() or not failure.reason.endswith(_WHILE_IDLE)):
            self._health.insist()  # The program may be using what an unfinished operation has left.
        pool.run_surely(lambda: self._abort(failure))

    def _abort(self, failure: Failure) -> None:
        others = [other for other in self._of_all_groups() if self._is_aborted_with(other)]
        for other in others:
            other.abort_for_the_program()
        self._stop_unless_safe()
        self._tell_peers(failure)  # First, so that those who see their connections close can tell why.
        for other in others:
            other._stop_unless_safe()
        if self._streams and self._connection.context.size > 1:
            time.sleep(self._pause(failure))
        self._connection.abort()
        if self._streams is not None:
            self._streams.device_finishes()  # What the abort has released still writes to the program's tensors.
        self.has_aborted = True
        self._cleanup.library_aborted()

    def _tell_peers(self, failure: Failure) -> None:
        if failure.kind is not Kind.REMOTE_ERROR:
            self._connection.notices.publish(failure)

    def _pause(self, failure: Failure) -> float:
        if self._may_have_kernels():  # The abort lets the peers' kernels end with garbage, so they have to know first.
            return NOTICE_SECONDS
        if self.is_retired or (failure.kind is Kind.REMOTE_ERROR and failure.reason.endswith(_WHILE_IDLE)):
            return 0.0
        return NOTICE_SECONDS + _IDLE_LAG_SECONDS  # Or the library of a peer that is pausing sees a network error.

    def _stop_unless_safe(self) -> None:
        """Decide once whether the process lives. The abort and every error wait for that."""
        health = self._health
        with self._deciding:
            if self._has_decided or health.failure is None:
                return
            if remedy := self._remedy_if_unsafe(health.failure):
                self._end_the_process(health.failure, remedy)
            self._has_decided = True

    def _remedy_if_unsafe(self, failure: Failure) -> str | None:
        remedy = f"To get an error instead, set {HANDLE_FAILURES}=1"
        if self._streams and self._streams.first_calls.has_programs_memory and self._has_unfinished_results():
            return "A call that is connecting may yet write, and had no room for copies"
        is_handled = self._all_handle_failures or self._health.is_handled or self.is_retired
        if not (is_handled or self.is_spared) and self._has_unfinished_results():
            return remedy
        for link in self._connection.links:  # Before a peer learns that it may abort.
            link.comparison.spare_the_device()
        if self._streams:
            self._tell_peers(failure)
            self._connection.notices.confirm()
        may_release_garbage = not is_handled and self._connection.context.size > 1 and self._may_have_kernels()
        if self.is_spared and may_release_garbage and not self._connection.notices.await_confirmations():
            return f"The store does not answer, so the peers cannot be told before the abort. {remedy} on all ranks"
        return None

    def _end_the_process(self, failure: Failure, remedy: str) -> None:
        health = self._health
        try:
            self._tell_peers(failure)
            exiting.say_last(
                f"{health.backend}: ending the process, so that no unfinished result is used. The group failed "
                f"{health.where}: {health.reason()}. {remedy}"
            )
            self._dump.let_peers_dump()
            self._connection.notices.confirm()
        finally:  # This process may host the store, so it stays until the peers have read that.
            exiting.freeze_and_exit(NOTICE_SECONDS)

    def _has_unfinished_results(self) -> bool:
        if self._queue.has_graphs:  # Nothing tells us of a replay.
            return True
        pending = list(self._queue.pending)  # After a failure, those that reached the device stay until the abort.
        if self._streams and any(not isinstance(each.error, Stopped | None) for each in pending):
            return not self._streams.device_finishes()  # A hook has raised, so its call can.
        return bool(pending)
