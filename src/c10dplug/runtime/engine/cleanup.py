"""What becomes of the operations of a group that has failed, and of the program's memory in them."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial

from c10dplug.runtime.engine.queue import Queue
from c10dplug.runtime.health import Failure, Health
from c10dplug.runtime.link.link import Link
from c10dplug.runtime.operation import FAILED, FINISHED, FRAMEWORK, LIBRARY, QUEUED, Operation
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import Recurring, wait_until

_NOTICE_SECONDS = 1.0  # For telling the peers, which comes before the abort.
_ABORT_SECONDS = 5.0
_COPY_SECONDS = 60.0
_HELPERS = 4
_POLLS_IN_A_ROUND = 100
_NOBODY = -1  # The driver of an operation that is set aside.


class Cleanup:
    """A failure ends every wait at once, but the library may use the buffers until it is aborted and their handles end.

    Nothing writes to the program's tensors once `reclaim` has returned. A thread that is in the framework's code stops
    at its next step. A library that can end its calls gets the time to. Any other has only been lent the memory.
    """

    def __init__(self, link: Link, queue: Queue, health: Health) -> None:
        self._link, self._queue, self._health, self._info = link, queue, health, link.info
        self._is_aborted = self._is_reclaimed = False
        self._set_aside: deque[Operation] = deque()
        self._abandoned: list[Operation] = []  # Their handles may never end, so they stay until the library is closed.
        self._helpers = Recurring(self._free_some, _HELPERS)
        self._reclaiming, self._process = threading.RLock(), os.getpid()
        self.is_replaying: Callable[[], bool] = bool  # A graph's replay writes too, and is no operation.
        health.listen(self._fail_all)

    def release(self, operation: Operation) -> None:
        """Let go of the tensors of an operation, failed or not."""
        if operation.loans is not None and self._health.failure is not None:  # A call that raised may still have them.
            self._take_back_loans(operation)
        if operation.registered:
            with self._queue.lock:
                owed, operation.registered = operation.registered, False
            if owed:
                self._link.notify("release_work", work=operation)
        if operation.error is not None:  # The group keeps the error, but not its tensors.
            traceback.clear_frames(operation.error.__traceback__)
        operation.drop_tensors()

    def fail(self, operation: Operation) -> None:
        """End an operation for its driver. This waits for no handle."""
        if self._is_aborted and not operation.handles and not operation.registered:
            self.release(operation)
            self._queue.retire(operation)
            return
        with self._queue.lock:
            operation.move_to(FAILED)
            self._put_aside(operation)
        self.check()

    def _fail_all(self, failure: Failure) -> None:
        queue = self._queue
        with queue.lock:
            pending = list(queue.pending)
            queue.order.clear()
            queue.callbacks.deferred.clear()
            for operation in pending:
                if operation.state is FINISHED:
                    queue.forget(operation)
                elif not operation.driver and operation.fence is None:
                    if operation.state is not QUEUED or operation.registered:
                        self._put_aside(operation)
                    else:
                        operation.drop_tensors()
                        queue.forget(operation)
                operation.move_to(FAILED)

    def _put_aside(self, operation: Operation) -> None:
        operation.driver = _NOBODY
        # Those without handles first, since a handle may never end.
        (self._set_aside.append if operation.handles else self._set_aside.appendleft)(operation)

    def library_aborted(self) -> None:
        self._is_aborted = True
        self.check()

    def check(self) -> None:
        if self._is_aborted and self._set_aside:
            self._helpers.wake()

    def _free_some(self) -> bool:
        """One whose handles are polled and have not ended stays for the watchdog's next look, and holds no thread."""
        has_freed = False
        for _ in range(min(len(self._set_aside), _POLLS_IN_A_ROUND)):
            try:
                operation = self._set_aside.popleft()
            except IndexError:  # Another helper took it.
                break
            if operation.handles and self._link.only_tests and self._info.interruptible:
                self._abandoned.append(operation)
            elif self._finish_handles(operation):
                self.release(operation)
            else:
                self._set_aside.append(operation)
                continue
            self._queue.retire(operation)
            has_freed = True
        return has_freed

    def _finish_handles(self, operation: Operation) -> bool:
        while operation.handles:
            with contextlib.suppress(BaseException):
                if not self._link.is_ready(handle := operation.handles[0][0], 0.0):
                    return False
                handle.wait()
            del operation.handles[0]
        return True

    def library_closed(self) -> None:
        while self._abandoned:
            operation = self._abandoned.pop()
            operation.handles.clear()
            self.release(operation)

    @held
    def reclaim(self) -> None:
        """Call it before the program can learn of the failure."""
        if self._is_reclaimed or os.getpid() != self._process:
            return
        with self._reclaiming:
            wait_until(partial(self._has_waited_enough, time.monotonic()))
            for operation in self._pending():
                self._take_back_loans(operation)
            self._is_reclaimed = True

    def _take_back_loans(self, operation: Operation) -> None:
        if (loans := operation.loans) is not None:
            loans.reclaim()

    def _pending(self) -> list[Operation]:
        with self._queue.lock:
            return list(self._queue.pending)

    def _has_waited_enough(self, start: float) -> bool:
        limit = max([_ABORT_SECONDS if self.is_replaying() else 0, *map(self._patience, self._pending())])
        return self._is_reclaimed or time.monotonic() - start >= limit

    def _patience(self, operation: Operation) -> float:
        """Say how long it is worth waiting for an operation, as things stand."""
        ends_calls = self._info.interruptible
        if operation.inside is FRAMEWORK and operation.driver != threading.get_ident():
            return _COPY_SECONDS
        if not self._is_aborted:
            return _ABORT_SECONDS if ends_calls or self._info.streams else _NOTICE_SECONDS
        is_with_library = operation.inside is LIBRARY or operation.handles
        return _ABORT_SECONDS if is_with_library and ends_calls and operation.loans is None else 0
