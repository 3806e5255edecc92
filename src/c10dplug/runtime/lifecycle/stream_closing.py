"""The end of a group with streams, whose program may have used results that the device has yet to produce."""

from __future__ import annotations

import math

from c10dplug.runtime.engine.streams import StreamExecutor
from c10dplug.runtime.health import Phase
from c10dplug.runtime.lifecycle.aborting import StreamAborter
from c10dplug.runtime.lifecycle.closing import Closing
from c10dplug.runtime.lifecycle.notices import NOTICE_SECONDS
from c10dplug.runtime.process import exiting
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import wait_until
from c10dplug.runtime.process.watchdog import watchdog

# After an error, NCCL's watchdog imports much of torch to print a stack, and aborts the process if Python ends first.
_AFTERMATH_SECONDS = 20.0


class StreamClosing(Closing):
    _executor: StreamExecutor
    _aborter: StreamAborter
    _seconds_after_failure = Closing._seconds_after_failure + NOTICE_SECONDS

    def _new_aborter(self) -> StreamAborter:
        return StreamAborter(self._connection, self._queue, self._cleanup, self._executor, self._dump, _all_aborters)

    @held
    def finish_unless_spared(self, reason: str) -> None:
        """Only a program that expects failures may lose a result."""
        if self._aborter.spares_the_process:
            return
        self._health.why_closed = reason
        self._queue.stop_admitting()  # Or another thread could keep this one waiting for ever.
        self._await_operations(bool)
        if self._queue.may_replay:
            self._await_device()
            self._monitor.check_now()  # A peer's abort may be what has ended them.
            with self._queue.lock:
                self._queue.may_replay = self._health.failure is not None
        self._health.settle()

    def _await_device(self) -> None:
        self._executor.await_replays()

    def _before_freeing(self) -> None:
        if self._health.phase is Phase.DRAINING:
            self._monitor.check_now()  # The last operation may have failed since, or a peer's abort has released it.
            if not (self._health.failure or self._queue.pending or self._connection.notices.is_store_lost):
                self._aborter.confirmations.confirm()

    def _close_by(self, deadline: float) -> None:
        """The program has seen its last call return, so a late peer gets the timeout."""
        super()._close_by(deadline if exiting.has_crashed() else math.inf)
        if self._aborter.has_aborted and self._queue.is_empty():
            wait_until(self._advance, _AFTERMATH_SECONDS)

    def _abort_the_rest(self) -> None:
        super()._abort_the_rest()
        if not exiting.has_crashed():
            self._await_device()
        self._executor.replays.reset_graphs()  # NCCL neither closes nor aborts while one lives.


def _all_aborters() -> list[StreamAborter]:
    return [group._aborter for group in watchdog.groups if isinstance(group, StreamClosing)]
