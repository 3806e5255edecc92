"""Keep Gloo's socket thread from spinning on a core that the sender needs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def threads_that_do_not_preempt() -> Iterator[None]:
    """Threads started inside get Linux's SCHED_BATCH: the same share of the CPU, but waking preempts nobody.

    Gloo's socket thread polls for a connection's lock. If it has just preempted the thread that holds the lock, it
    spins for a whole time slice, which makes a call of microseconds take milliseconds.
    """
    switched = False
    with contextlib.suppress(AttributeError, OSError):  # Other systems, and sandboxes, lack the calls.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:  # A policy that the user chose stays.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            switched = True
    try:
        yield
    finally:
        if switched:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
