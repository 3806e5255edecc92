"""The end of a group: draining, aborting the library, and freeing it."""

from __future__ import annotations

import concurrent.futures
import logging
import os
import sys
import threading
import time
from collections.abc import Sequence

from c10dplug.devices import free_graphs
from c10dplug.hookspec import BackendInfo
from c10dplug.runtime.engine.executor import Executor
from c10dplug.runtime.engine.gate import Gate
from c10dplug.runtime.engine.ledger import Ledger
from c10dplug.runtime.engine.operation import Operation
from c10dplug.runtime.engine.runner import Runner
from c10dplug.runtime.engine.streams import StreamExecutor
from c10dplug.runtime.health import Failure, Health, Kind, Phase
from c10dplug.runtime.lifecycle import watchdog
from c10dplug.runtime.lifecycle.board import STORE_SECONDS
from c10dplug.runtime.lifecycle.connection import Connection
from c10dplug.runtime.lifecycle.fail_stop import NOTICE_SECONDS, FailStop
from c10dplug.runtime.lifecycle.inspection import Inspection
from c10dplug.runtime.lifecycle.post_mortem import PostMortem
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import naps, pool

_ABORT_SECONDS = 1.0
_RETIRING_SECONDS = 1.0
_IDLE_LAG_SECONDS = 0.2
_LEAST_GRACE_SECONDS = 0.2  # To see the messages end that have arrived, when other groups have used up the grace.
_LONGEST_NAP_SECONDS = 0.02
# After an error, NCCL's watchdog imports much of torch to print a stack, and aborts the process if Python ends first.
_AFTERMATH_SECONDS = 20.0
_WHILE_IDLE = ", with nothing in flight"  # Such an end spoils no result of a peer.

_log = logging.getLogger("c10dplug")


class Closing:
    """Aborts the communicators once after a failure, and frees them once, when the ledger is empty.

    Both happen on a helper, since the plugin may be stuck for good. Until then the watchdog has the group.
    """

    def __init__(
        self,
        info: BackendInfo,
        connection: Connection,
        executor: Executor,
        runner: Runner,
        ledger: Ledger,
        health: Health,
        gate: Gate,
        inspection: Inspection,
        post_mortem: PostMortem,
    ) -> None:
        self._info, self._connection, self._executor, self._runner = info, connection, executor, runner
        self._ledger, self._health, self._gate, self._inspection = ledger, health, gate, inspection
        self._aborted, self._closed = threading.Event(), threading.Event()
        self._post_mortem, self._results_in_doubt, self._is_retired = post_mortem, False, False
        self._process = os.getpid()  # A forked child shares the connections, and must leave them alone.
        self._streams = executor if isinstance(executor, StreamExecutor) else None
        self._fail_stop: FailStop | None = None
        if self._streams is not None:
            finishes = self._streams.device_finishes
            self._fail_stop = FailStop(info.device, connection.seat, ledger, health, post_mortem, finishes)
        watchdog.watch(self)
        health.listen(self._on_failure)

    def check(self, now: float) -> None:
        self._inspection.check(now)
        if self._streams is not None and self._health.phase in (Phase.OPEN, Phase.DRAINING):
            self._streams.look_for_notices(now)
        self._runner.salvage()
        if self._closed.is_set() and not self._inspection.has_callbacks_left():
            watchdog.forget(self)

    # After a failure

    @held
    def abort(self) -> None:
        if os.getpid() != self._process:
            return
        self.spare_the_process()
        self._health.told = True
        self._give_up_on_purpose("the group was aborted")
        if self._health.failure is not None:
            deadline = time.monotonic() + _ABORT_SECONDS
            self._health.settle()
            self._aborted.wait(deadline - time.monotonic())

    def spare_the_process(self) -> None:
        if self._fail_stop is not None:
            self._fail_stop.spare()

    def _give_up_on_purpose(self, reason: str) -> None:
        if self._streams is not None:
            self._streams.retire_now()
        self._health.give_up(reason + _WHILE_IDLE if self._info.streams and not self._may_have_kernels() else reason)

    def _may_have_kernels(self) -> bool:
        return self._info.streams and bool(self._ledger.pending or self._ledger.has_graphs)

    def _on_failure(self, failure: Failure) -> None:
        # With streams a wait returns before its operation has run, so the program may be using what that left.
        if self._may_have_kernels() or (self._info.streams and not failure.reason.endswith(_WHILE_IDLE)):
            self._results_in_doubt = True
            watchdog.insist_at_exit(self._health)
        pool.run_surely(lambda: self._abort_library(failure))

    def _abort_library(self, failure: Failure) -> None:
        if self._fail_stop is not None:
            self._fail_stop.decide()
        if failure.kind is not Kind.REMOTE_ERROR:  # First, so that peers who see their connections close can tell why.
            self._connection.seat.publish(failure)
        if self._info.streams and self._connection.context.size > 1:
            time.sleep(self._pause_before_abort(failure))
        self._connection.leave_store()
        # Side by side, since a device's library may wait for the kernels that the other communicator has stuck.
        first, *others = self._connection.links
        calls = [pool.submit(link.abort, surely=True) for link in others]
        first.abort()
        concurrent.futures.wait(calls)
        if self._streams is not None:
            self._streams.device_finishes()  # What the abort has released still writes to the program's tensors.
        self._aborted.set()
        self._runner.library_aborted()
        self._close_when_empty()

    def _pause_before_abort(self, failure: Failure) -> float:
        if self._may_have_kernels():  # The abort lets the peers' kernels end with garbage, so they have to know first.
            return NOTICE_SECONDS
        if self._is_retired or (failure.kind is Kind.REMOTE_ERROR and failure.reason.endswith(_WHILE_IDLE)):
            return 0.0
        return NOTICE_SECONDS + _IDLE_LAG_SECONDS  # Or the library of a peer that is pausing sees a network error.

    # Freeing

    def _close_when_empty(self) -> None:
        self._ledger.on_empty = lambda: pool.run_surely(self._close)
        if self._ledger.is_empty() and self._health.phase is not Phase.CLOSED:
            pool.run_surely(self._close)

    def _close(self) -> None:
        failure = self._health.failure
        if not self._ledger.is_empty() or (failure is not None and not self._aborted.is_set()):
            return
        if not self._health.close(failure):
            return
        self._inspection.stop()
        self._connection.leave_store()
        for link in self._connection.links:
            link.shut_down()
        self._runner.library_closed()
        if not self._inspection.has_callbacks_left():
            watchdog.forget(self)
        self._closed.set()

    def _close_within(self, seconds: float) -> None:
        health = self._health
        if self._info.streams and health.phase is Phase.DRAINING:
            # The last operation may have failed since the last look, or have been released by a peer's abort.
            self._connection.seat.board.poll(STORE_SECONDS)
            self._inspection.ask_library()
        health.settle()  # If the process is to end, the program must not end first, with a status of its own.
        self._close_when_empty()
        start, after_failure = time.monotonic(), _ABORT_SECONDS + (NOTICE_SECONDS if self._info.streams else 0)
        # After a failure the plugin may be stuck for good, and it is closed whenever its last call returns.
        while not self._closed.wait(0.05):
            if time.monotonic() - start > (seconds if health.failure is None else after_failure):
                _log.warning("%s: the communicator %s has not closed; leaving it behind", health.backend, health.where)
                break
        self._post_mortem.let_peers_dump()
        pool.dismiss_idle()

    # Draining

    @held
    def shutdown(self, since: float | None) -> BaseException | None:
        """Return the failure that no call has raised, if the program may have used results in spite of it."""
        if os.getpid() != self._process:
            return None
        if self._drain(since or time.monotonic()):
            self._close_within(self._ledger.timeout)
        else:
            self._close_when_empty()
        return self._health.untold_error() if self._results_in_doubt else None

    def shut_down_unattended(self) -> None:
        if self._health.phase is Phase.OPEN:
            pool.run_surely(lambda: self.shutdown(None))

    @held
    def retire(self, reason: str) -> None:
        """Close a group that another replaces. Peers may be dead, so every wait is short.

        An idle group closes in good order, which spares a peer that is still inside the last collective. A device's
        library may close only together with its peers, so it is aborted.
        """
        if os.getpid() != self._process:
            return
        health, ledger = self._health, self._ledger
        deadline, pauses = time.monotonic() + _RETIRING_SECONDS, naps(_LONGEST_NAP_SECONDS)
        health.why_closed, self._is_retired = reason, True
        self.spare_the_process()
        ledger.stop_admitting()
        while ledger.pending and health.failure is None and time.monotonic() < deadline:
            self._executor.check()
            time.sleep(next(pauses))
        health.told = True
        if ledger.pending or self._gate.held or self._info.streams:
            self._give_up_on_purpose(reason)
        health.settle()
        self._close_when_empty()
        self._closed.wait(_ABORT_SECONDS)

    def _drain(self, since: float) -> bool:
        """Let the operations in flight end. Return False if some go on in the background.

        Collectives get their timeout. So do sends, which a late peer may yet take, unless the program is unwinding or
        that peer is leaving too. A receive that nobody waits for gets the grace. What another thread or a future waits
        for is left to it.
        """
        health, ledger = self._health, self._ledger
        unwinding = isinstance(sys.exc_info()[1], Exception | KeyboardInterrupt)
        pauses, earliest = naps(_LONGEST_NAP_SECONDS), time.monotonic() + _LEAST_GRACE_SECONDS
        while self._gate.held and health.failure is None:
            time.sleep(next(pauses))
        self._ledger.stop_admitting()
        while ledger.pending and health.failure is None:
            self._executor.check()
            time.sleep(next(pauses))
            if ledger.timed:
                since = time.monotonic()
            elif (now := time.monotonic()) > max(earliest, since + min(watchdog.GRACE_SECONDS, ledger.timeout)):
                if not (left := self._unawaited()):
                    return not ledger.pending
                if abandoned := [operation for operation in left if operation.outputs or unwinding]:
                    health.give_up(f"the group was destroyed with {abandoned[0]} pending", deliberate=not unwinding)
                elif now - since > ledger.timeout:
                    health.time_out(f"{left[0]} timed out after {ledger.timeout:g} s")
                else:
                    self._leave_unwanted_sends(left)
        return True

    def _unawaited(self) -> list[Operation]:
        with self._ledger.lock:
            tickets = {operation.ticket for operation, _ in self._ledger.awaited.copy().values()}
            return [operation for operation in self._ledger.pending if operation.ticket not in tickets]

    def _leave_unwanted_sends(self, sends: Sequence[Operation]) -> None:
        seat, ranks = self._connection.seat, self._connection.context.global_ranks
        if not self._ledger.awaited:
            seat.announce_leaving()
        for operation in sends:
            if any(each.peer is not None and ranks[each.peer] in seat.leavers for each in operation.messages):
                reason = f"the group was destroyed with {operation} pending, which its peer will not take"
                self._health.give_up(reason, deliberate=True)

    @held
    def close_at_exit(self, grace_seconds: float) -> bool:
        health, deadline, pauses = self._health, time.monotonic() + grace_seconds, naps(_LONGEST_NAP_SECONDS)
        self._ledger.stop_admitting()
        # With streams the program has seen its last call return, so a late peer gets the timeout.
        is_patient = self._info.streams and not watchdog.has_crashed()
        while self._ledger.pending and health.phase is Phase.DRAINING:
            if time.monotonic() > deadline and not is_patient:
                health.give_up("the process exited with work pending", deliberate=not watchdog.has_crashed())
            else:
                self._executor.check()
                time.sleep(next(pauses))
        if self._ledger.has_graphs:  # NCCL neither closes nor aborts while a graph that captured it lives.
            free_graphs(self._info.device)
        self._close_within(watchdog.GRACE_SECONDS)
        if self._info.streams and self._aborted.is_set() and self._ledger.is_empty():
            self._closed.wait(_AFTERMATH_SECONDS)
        watchdog.forget(self)
        return bool(self._ledger.pending) and not self._info.interruptible
