"""The framework's helper threads.

They are daemons, unlike those of ``concurrent.futures``, so that a call stuck in a plugin cannot keep a process alive.
"""

from __future__ import annotations

import contextlib
import ctypes
import logging
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from c10dplug.runtime.process.signals import held

T = TypeVar("T")
Job = Callable[[], object]
Inbox = queue.SimpleQueue[Job | None]

_NAME = "c10dplug-worker"
_IDLE_SECONDS = 10.0
_ASK_SECONDS = 0.05
_LONGEST_NAP_SECONDS = 0.02
_log = logging.getLogger("c10dplug")
_this_thread = threading.local()


class NoThread(RuntimeError):
    """The system refused another thread."""


class Late(Exception):
    """A call has not returned in time, and goes on without its caller."""


def is_helper() -> bool:
    return hasattr(_this_thread, "is_helper")


def start_helper(job: Job) -> None:
    """Run the job on a new thread, or raise `NoThread`."""

    def main() -> None:
        _this_thread.is_helper = True
        threading.current_thread().name = _NAME
        # A thread inherits this mode, and so do a library's. Ranks must get the same bits whichever thread adds.
        torch.set_flush_denormal(False)
        job()

    try:
        threading.Thread(target=main, daemon=True).start()
    except (RuntimeError, MemoryError) as error:
        if "at interpreter shutdown" not in str(error) or sys.is_finalizing() or not _start_from_c(main):
            raise NoThread(f"a helper thread cannot start ({error})") from None


_starting: dict[int, Job] = {}
_enter_from_c = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda key: _starting.pop(key)())


def _start_from_c(main: Job) -> bool:
    """Python 3.12.0 to 3.12.2 refuse a thread once the main one has ended, although exit handlers have yet to run."""
    start = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
    _starting[id(main)] = main
    if start(("PyThread_start_new_thread", ctypes.pythonapi))(_enter_from_c, id(main)) != -1:
        return True
    del _starting[id(main)]
    return False


class Pool:
    """Starts every job at once, on an idle thread or a new one."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.exiting = False
        self._lock = threading.RLock()
        self._idle: list[Inbox] = []
        self._inboxes: set[Inbox] = set()  # One for each thread.
        self._reserve: Inbox | None = None

    @held
    def run(self, job: Job) -> None:
        """Raises `NoThread`, and then the job never runs."""
        with self._lock:
            if self._idle:
                self._idle.pop().put(job)
                return
        inbox = Inbox()
        inbox.put(job)
        self._start(inbox, is_reserve=False)

    def run_surely(self, job: Job) -> None:
        """Fall back on the reserve thread. It is for what tells users of a failure, and for closing."""
        try:
            self.run(job)
        except NoThread:
            if getattr(_this_thread, "is_reserve", False):  # It may be about to wait for the job.
                run_logged(job)
                return
            with self._lock:
                if self._reserve is None:
                    raise
                self._reserve.put(job)

    def keep_reserve(self) -> None:
        with self._lock:
            if self._reserve is None:
                self._start(inbox := Inbox(), is_reserve=True)
                self._reserve = inbox

    def dismiss_reserve(self) -> None:
        with self._lock:
            reserve, self._reserve = self._reserve, None
            if reserve is not None:
                reserve.put(None)

    @held
    def dismiss_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().put(None)

    def join(self, seconds: float) -> bool:
        """Let the threads end before Python finalises, and return whether all have."""
        self.exiting = True

        def have_ended() -> bool:
            self.dismiss_idle()
            return not self._inboxes

        return wait_until(have_ended, seconds)

    def _start(self, inbox: Inbox, is_reserve: bool) -> None:
        self._inboxes.add(inbox)  # Before it runs, so that `join` cannot miss it.
        try:
            start_helper(lambda: self._serve(inbox, is_reserve))
        except NoThread:
            self._inboxes.discard(inbox)
            raise

    def _serve(self, inbox: Inbox, is_reserve: bool) -> None:
        _this_thread.is_reserve = is_reserve
        while (job := self._next(inbox)) is not None:
            run_logged(job)
            del job  # An idle thread must not keep tensors alive.
            if not is_reserve:
                with self._lock:
                    self._idle.append(inbox)
        self._inboxes.discard(inbox)

    def _next(self, inbox: Inbox) -> Job | None:
        try:
            return inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with self._lock:
                if inbox in self._idle:
                    self._idle.remove(inbox)
                    return None
            return inbox.get()


def run_logged(job: Job) -> object:
    try:
        return job()
    except BaseException:
        _log.exception("a background job failed")
        return None


pool = Pool()
os.register_at_fork(after_in_child=pool.reset)


def call_bounded(
    function: Callable[[], T],
    seconds: float,
    *,
    gives_up: Callable[[], object] = bool,
    on_late: Callable[[T], object] | None = None,
    surely: bool = False,
) -> T:
    """Make a call that may never return on a helper, and raise `Late` after `seconds` or once `gives_up` says so.

    If it returns after all, `on_late` gets the result on a helper. Without `surely`, this may raise `NoThread`.
    """
    # No future: it would form a cycle with the error, and a signal's handler could run while it holds its lock.
    results: list[T] = []
    errors: list[BaseException] = []
    ended, first_to_finish = threading.Lock(), threading.Lock()

    def call() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)
        if first_to_finish.acquire(blocking=False):
            ended.release()
        else:
            discard()

    def discard() -> None:
        errors.clear()
        if results and on_late is not None:
            on_late(results.pop())

    deadline = time.monotonic() + seconds
    ended.acquire()
    (pool.run_surely if surely else pool.run)(call)
    try:
        while not ended.acquire(timeout=min(max(deadline - time.monotonic(), 0), _ASK_SECONDS)):
            if time.monotonic() >= deadline or gives_up():
                raise Late(f"no answer within {seconds:g} s")
    except BaseException as interruption:
        if first_to_finish.acquire(blocking=False):
            raise
        if not isinstance(interruption, Late):  # The call has ended meanwhile, but nobody takes its result.
            pool.run_surely(discard)
            raise
    if errors:
        raise errors.pop()
    return results.pop()


def run_bounded(job: Job, seconds: float) -> None:
    """For a step of failing or closing, after which the caller goes on whatever has happened."""
    with contextlib.suppress(Late):
        call_bounded(lambda: run_logged(job), seconds, surely=True)


def wait_until(condition: Callable[[], object], seconds: float = math.inf) -> bool:
    """Poll, and say whether the condition came true in time. A pause is an eighth of the time so far, up to 20 ms."""
    start = time.monotonic()
    while not condition():
        if (spent := time.monotonic() - start) >= seconds:
            return False
        time.sleep(min(spent / 8, seconds - spent, _LONGEST_NAP_SECONDS))
    return True


class Recurring:
    """A job that runs whenever it is woken, on at most `threads` helpers at once, and again while it returns true."""

    def __init__(self, job: Job, threads: int = 1) -> None:
        self._job, self._threads = job, threads
        self._lock = threading.Lock()
        self._busy = self._wakes = self._served = 0

    @held
    def wake(self, start: Callable[[Job], None] = pool.run) -> Callable[[], bool]:
        """Have a run begin, now or when a helper is free. If none can start, the work stays for the next wake.

        The result is for `wait_until`: it says whether that run has ended, or will not take place.
        """
        with self._lock:
            wakes = self._wakes = self._wakes + 1
            has_room = self._busy < self._threads
            self._busy += has_room
        try:
            if has_room:
                start(self._serve)
        except NoThread:
            with self._lock:
                self._busy -= 1
        return lambda: self._served >= wakes or self.is_idle()

    def is_idle(self) -> bool:
        return not self._busy

    def _serve(self) -> None:
        while True:
            wakes = self._wakes
            has_more = run_logged(self._job)
            with self._lock:
                self._served = max(self._served, wakes)
                if not has_more and wakes == self._wakes:
                    self._busy -= 1
                    return


def naps(longest: float) -> Iterator[float]:
    """Yield the pauses of a loop that polls: an eighth of the time spent so far, up to `longest`."""
    start = time.monotonic()
    while True:
        yield min(longest, (time.monotonic() - start) / 8)
