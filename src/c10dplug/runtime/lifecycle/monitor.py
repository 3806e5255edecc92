"""What the watchdog does for one group."""

from __future__ import annotations

import math
import threading
from functools import partial

from c10dplug.runtime.engine.deadlines import Deadlines
from c10dplug.runtime.engine.executor import Executor
from c10dplug.runtime.engine.queue import Queue
from c10dplug.runtime.engine.streams import StreamExecutor
from c10dplug.runtime.health import Failure, Phase, summary
from c10dplug.runtime.lifecycle.connection import Connection
from c10dplug.runtime.lifecycle.diagnosis import MismatchCheck
from c10dplug.runtime.lifecycle.dump import IDLE_POLL_SECONDS
from c10dplug.runtime.lifecycle.notices import POLL_SECONDS
from c10dplug.runtime.lifecycle.stores import STORE_SECONDS
from c10dplug.runtime.operation import ENDED, Operation
from c10dplug.runtime.process import signals
from c10dplug.runtime.process.threads import Recurring, pool, wait_until


class Monitor:
    """Finds the failures that no call returns: timeouts, the library's background errors, and those of peers.

    Every group shares the watchdog's thread, so whatever could block, logging included, is given to a helper.
    """

    def __init__(self, connection: Connection, queue: Queue, executor: Executor, deadlines: Deadlines) -> None:
        self._notices, self._health, self._queue = connection.notices, connection.health, queue
        self._executor, self._callbacks, self._deadlines = executor, queue.callbacks, deadlines
        self._links = [link for link in connection.links if link.has("get_error")]
        self._asking = Recurring(self._ask_library)
        self._mismatch = MismatchCheck(connection, queue)
        self._oldest, self._oldest_since = 0, 0.0
        self._next_idle_poll = 0.0 if self._notices.outside_listeners else math.inf

    def is_idle(self) -> bool:
        return self._callbacks.is_idle()

    def check(self, now: float) -> None:
        queue, health = self._queue, self._health
        self._callbacks.advance()
        if isinstance(self._executor, StreamExecutor) and health.phase in (Phase.OPEN, Phase.DRAINING):
            self._executor.check_even_if_idle(now)
        if now >= self._next_idle_poll and health.phase is Phase.OPEN:
            self._next_idle_poll = now + IDLE_POLL_SECONDS
            self._notices.poll()
        oldest = None if (is_new := queue.has_only_new_calls()) else queue.oldest()
        if oldest or is_new:
            self._executor.check()
            if self._links and health.failure is None:
                self._asking.wake()
        if health.failure is not None:
            return
        if signals.user_insists() and (oldest or queue.may_replay) and self._keeps_main_thread():
            pool.run_surely(lambda: health.give_up("the user pressed Ctrl-C again during a call"))
        if oldest is None:
            return
        if (reason := self._deadlines.overdue(now)) is not None:
            pool.run_surely(partial(self._time_out, oldest, reason))
        self._mismatch.check(now)
        if oldest.ticket != self._oldest:
            self._oldest, self._oldest_since = oldest.ticket, now
        elif now - self._oldest_since >= POLL_SECONDS:  # Only a group that is kept waiting costs the store anything.
            self._notices.poll()

    def _time_out(self, oldest: Operation, reason: str) -> None:
        if isinstance(self._executor, StreamExecutor):  # Its clock runs until a helper has seen it end.
            self._executor.retire_now(STORE_SECONDS)
            if oldest.state >= ENDED or (oldest.fence is not None and oldest.fence.is_reached):
                return
        lost = f"; the store was lost too ({error})" if (error := self._notices.store_error) else ""
        self._health.time_out(reason + lost)

    def _keeps_main_thread(self) -> bool:
        main = threading.main_thread().ident
        with self._queue.lock:
            is_inside = any(operation.driver == main or not operation.is_async for operation in self._queue.pending)
        return is_inside or self._health.phase is Phase.DRAINING

    def failure(self) -> Failure | None:
        """For the program's `get_error`."""
        if self._health.phase is Phase.OPEN:
            self.check_now()
        if (failure := self._health.failure) is not None:
            self._health.tell()
        return failure

    def check_now(self) -> None:
        """Ask the peers and the library, and wait a moment for their answers."""
        self._notices.poll(STORE_SECONDS)
        if self._links:
            wait_until(self._asking.wake(), 2 * STORE_SECONDS)

    def stop(self) -> None:
        """The library is about to be freed."""
        self._links = []
        wait_until(self._asking.is_idle, STORE_SECONDS)

    def _ask_library(self) -> None:
        for link in self._links:
            try:
                reason = link.call("get_error")
            except BaseException as error:
                reason = f"hook get_error raised {summary(error)}"
            if reason:
                self._health.report(str(reason))
