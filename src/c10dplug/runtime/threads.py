"""The framework's threads.

They are daemons, unlike those of ``concurrent.futures``, so that a call stuck in a plugin cannot keep a process alive.
"""

from __future__ import annotations

import logging
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable

Job = Callable[[], object]

_IDLE_SECONDS = 10.0
_log = logging.getLogger("c10dplug")


class Pool:
    """Starts every job at once, on an idle thread or a new one."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[queue.SimpleQueue[Job | None]] = []
        self._threads: set[threading.Thread] = set()

    def run(self, job: Job) -> None:
        with self._lock:
            if self._idle:
                self._idle.pop().put(job)
                return
        inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        inbox.put(job)
        thread = threading.Thread(target=self._serve, args=(inbox,), name="c10dplug-worker", daemon=True)
        self._threads.add(thread)  # Before it runs, so that `join` cannot miss it.
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no thread during exit.
            self._threads.discard(thread)
            _run_logged(job)

    def run_within(self, seconds: float, job: Job) -> bool:
        """Run a job that might hang, and say whether it ended in time."""
        ended = threading.Event()

        def run() -> None:
            try:
                job()
            finally:
                ended.set()

        self.run(run)
        return ended.wait(min(seconds, threading.TIMEOUT_MAX))

    def dismiss_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().put(None)

    def join(self, seconds: float) -> None:
        """Let the threads end. One that returns from C++ while Python finalises would abort the process."""
        deadline = time.monotonic() + seconds
        while self._threads and time.monotonic() < deadline:
            self.dismiss_idle()
            time.sleep(0.002)

    def _serve(self, inbox: queue.SimpleQueue[Job | None]) -> None:
        while (job := self._next(inbox)) is not None:
            _run_logged(job)
            del job  # An idle thread must not keep tensors alive.
            with self._lock:
                self._idle.append(inbox)
        self._threads.discard(threading.current_thread())

    def _next(self, inbox: queue.SimpleQueue[Job | None]) -> Job | None:
        try:
            return inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with self._lock:
                if inbox in self._idle:
                    self._idle.remove(inbox)
                    return None
            return inbox.get()


def _run_logged(job: Job) -> None:
    try:
        job()
    except Exception:
        _log.exception("a background job failed")


pool = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)


class Lanes:
    """Runs the jobs of each key one after another, in order. An idle lane costs nothing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._busy: dict[Hashable, deque[Job]] = {}

    def submit(self, key: Hashable, job: Job) -> None:
        with self._lock:
            idle = key not in self._busy
            self._busy.setdefault(key, deque()).append(job)
        if idle:
            pool.run(lambda: self._drain(key))

    def _drain(self, key: Hashable) -> None:
        while True:
            with self._lock:
                waiting = self._busy[key]
                if not waiting:
                    del self._busy[key]
                    return
                job = waiting.popleft()
            _run_logged(job)
            del job
