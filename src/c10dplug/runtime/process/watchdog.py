"""One thread per process that checks every open group."""

from __future__ import annotations

import os
import threading
import time
from functools import partial
from typing import Protocol

from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import pool, run_logged

TICK_SECONDS = 0.05


class Watched(Protocol):
    def check(self, now: float) -> None:
        """Every group shares the thread, so this runs no code of a plugin's or of the program's."""

    def close_at_exit(self, deadline: float) -> list[object]:
        """Return the handles and buffers of the calls that nothing can end."""


class Watchdog:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.groups: list[Watched] = []
        self._changed = threading.Condition()
        self._running = False

    @held
    def watch(self, group: Watched) -> None:
        with self._changed:
            if not self._running:
                pool.keep_reserve()
                pool.run(self._run)
                self._running = True
            self.groups = [*self.groups, group]

    @held
    def forget(self, group: Watched) -> None:
        with self._changed:
            self.groups = [other for other in self.groups if other is not group]
            self._changed.notify()

    def _run(self) -> None:
        while self._rest():
            self._check_all()

    def _rest(self) -> bool:
        with self._changed:
            if self.groups:
                self._changed.wait(TICK_SECONDS)
            self._running = bool(self.groups)
            if not self._running:
                pool.dismiss_reserve()
            return self._running

    def _check_all(self) -> None:
        for group in self.groups:
            run_logged(partial(group.check, time.monotonic()))


watchdog = Watchdog()
os.register_at_fork(after_in_child=watchdog.reset)
