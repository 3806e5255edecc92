"""One thread per process that checks every open group, and the end of the groups at exit."""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import Protocol

from c10dplug.runtime.threads import pool

TICK_SECONDS = 0.05
EXIT_GRACE_SECONDS = 5.0


class Watched(Protocol):
    def check(self, now: float) -> None: ...
    def close_at_exit(self, grace_seconds: float) -> bool: ...


class _Watchdog:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.groups: list[Watched] = []
        self._changed = threading.Condition()
        self._running = False

    def watch(self, group: Watched) -> None:
        with self._changed:
            self.groups = [*self.groups, group]
            if not self._running:
                self._running = True
                pool.run(self._patrol)

    def forget(self, group: Watched) -> None:
        with self._changed:
            self.groups = [other for other in self.groups if other is not group]
            self._changed.notify()

    def _patrol(self) -> None:
        while self._rest():
            self._check_all()

    def _rest(self) -> bool:
        with self._changed:
            if self.groups:
                self._changed.wait(TICK_SECONDS)
            self._running = bool(self.groups)
            return self._running

    def _check_all(self) -> None:
        for group in self.groups:
            group.check(time.monotonic())


_watchdog = _Watchdog()
watch, forget = _watchdog.watch, _watchdog.forget
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_watchdog.reset)


def close_all() -> None:
    """End the groups that the program left open. Unwaited work gets a moment, since peers may be waiting for it."""
    crashed = getattr(sys, "last_value", None) is not None
    deadline = time.monotonic() + (0.0 if crashed else EXIT_GRACE_SECONDS)
    stuck = [group.close_at_exit(max(0.0, deadline - time.monotonic())) for group in reversed(_watchdog.groups)]
    pool.join(1.0 if any(stuck) else EXIT_GRACE_SECONDS)  # On a busy machine, closing a communicator takes seconds.
