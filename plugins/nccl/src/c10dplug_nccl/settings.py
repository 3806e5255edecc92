"""The variables that ``ProcessGroupNCCL`` reads, and those under which it leaves an error to c10dplug."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

_VALUES = {
    # Any other mode aborts or ends the process before the peers have been told. c10dplug heeds the user's own.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    # After an error torch's watchdog sleeps for a minute, so that flight recorders can be dumped, and holds a lock that
    # every call needs. Its monitor takes the dump for a hang, and ends the process some minutes later.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    # A watchdog that meets a failed kernel would end the process before the cause is named and the peers are told.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}
# With it torch starts no watchdog, and a work's wait blocks the host.
_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"

_lock = threading.Lock()
_users = 0


def wants_high_priority(options: object) -> bool:
    is_set = os.environ.get("TORCH_NCCL_HIGH_PRIORITY", "").lower() in ("1", "y", "yes", "t", "true")
    return is_set or bool(getattr(options, "is_high_priority_stream", False))


@contextlib.contextmanager
def errors_left_to_us(*, watchdog: bool) -> Iterator[None]:
    """A backend reads the variables when it is constructed, so the groups of stock NCCL keep theirs.

    Only C++ sees them. ``os.environ`` keeps what the user has set, which c10dplug may be reading for another group.
    """
    global _users
    values = _VALUES | {_BLOCKING_WAIT: "0" if watchdog else "1"}
    with _lock:
        _users += 1
        for name, value in values.items():
            os.putenv(name, value)
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            for name in () if _users else values:
                if name in os.environ:
                    os.putenv(name, os.environ[name])
                else:
                    os.unsetenv(name)
