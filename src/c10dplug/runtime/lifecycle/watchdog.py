"""One thread per process that checks every open group, and the end of the groups at exit."""

from __future__ import annotations

import os
import sys
import threading
import time
from functools import partial
from typing import Protocol

from c10dplug.runtime.health import Health
from c10dplug.runtime.lifecycle.fail_stop import say_last
from c10dplug.runtime.process.finalising import park_late_threads
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import pool, run_logged

TICK_SECONDS = 0.05
GRACE_SECONDS = 5.0


class Watched(Protocol):
    def check(self, now: float) -> None:
        """Every group shares the thread, so this runs no code of a plugin's or of the program's."""

    def close_at_exit(self, grace_seconds: float) -> bool:
        """Return whether a call is left that nothing can end."""


class _Watchdog:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.groups: list[Watched] = []
        self.untold: list[Health] = []
        self._changed = threading.Condition()
        self._running = False

    @held
    def watch(self, group: Watched) -> None:
        with self._changed:
            if not self._running:
                pool.keep_reserve()
                pool.run(self._patrol)
                self._running = True
            self.groups = [*self.groups, group]

    @held
    def forget(self, group: Watched) -> None:
        with self._changed:
            self.groups = [other for other in self.groups if other is not group]
            self._changed.notify()

    def insist_at_exit(self, health: Health) -> None:
        """Have the process end with status 1 if no call has raised the group's failure by then."""
        with self._changed:
            self.untold = [each for each in (*self.untold, health) if not each.told]

    def _patrol(self) -> None:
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


_watchdog = _Watchdog()
watch, forget, insist_at_exit = _watchdog.watch, _watchdog.forget, _watchdog.insist_at_exit
os.register_at_fork(after_in_child=_watchdog.reset)


def has_crashed() -> bool:
    return getattr(sys, "last_value", None) is not None


@held
def close_all() -> None:
    """End the groups that the program left open. Unwaited work gets a moment, since peers may be waiting for it."""
    crashed = has_crashed()
    deadline = time.monotonic() + (0.0 if crashed else GRACE_SECONDS)
    stuck = [group.close_at_exit(max(0.0, deadline - time.monotonic())) for group in reversed(_watchdog.groups)]
    if not pool.join(1.0 if any(stuck) else GRACE_SECONDS):  # On a busy machine, closing a communicator takes seconds.
        park_late_threads()
    if (errors := [error for health in _watchdog.untold if (error := health.untold_error())]) and not crashed:
        say_last(f"{errors[0]}. No call raised this, so results may be wrong, and the exit status is 1")
        os._exit(1)  # An exit handler has no other way to set the status.
