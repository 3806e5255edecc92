"""The completion hook that a program can give a group."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from c10dplug.runtime.operation import FAILED, Operation
from c10dplug.runtime.process.threads import Job, Recurring, run_logged

CompletionHook = Callable[[str, int, float, float], None]
"""Takes an operation's name, its sequence number, and the times of its issue and its end, as from `time.time`."""


class Completions:
    """Calls the hook for each operation that succeeds, in the order of their ends, off the threads that run them."""

    def __init__(self, hook: CompletionHook) -> None:
        self._hook = hook
        self._reports: deque[Job] = deque()
        self._reporter = Recurring(self._report_next)

    def follow(self, operation: Operation) -> None:
        issued = time.time()
        operation.on_end(lambda: None if operation.state is FAILED else self._report(operation, issued, time.time()))

    def flush(self, seconds: float) -> None:
        reported = threading.Event()
        self._queue(reported.set)
        reported.wait(min(seconds, threading.TIMEOUT_MAX))

    def _report(self, operation: Operation, issued: float, ended: float) -> None:
        self._queue(lambda: self._hook(operation.name, operation.sequence, issued, ended))

    def _queue(self, job: Job) -> None:
        self._reports.append(job)
        self._reporter.wake()

    def _report_next(self) -> bool:
        if not self._reports:
            return False
        run_logged(self._reports.popleft())
        return True
