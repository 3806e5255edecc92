"""The variables under which ``ProcessGroupNCCL`` leaves an error to c10dplug."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

_MODE, _OLD_MODE, _MODE_OF_TORCHRUN = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING", "1"
# After an error torch's watchdog sleeps for a minute, so that flight recorders can be dumped, and holds a lock that
# every call needs. Its monitor takes the dump for a hang, and ends the process some minutes later.
_WITHOUT_DUMP = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
# c10dplug waits for a work as it enqueues it, and blocks the host itself when the program waits.
_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"

_lock = threading.Lock()
_users = 0
_replaced: dict[str, str | None] = {}


def _wanted() -> dict[str, str]:
    chosen = os.environ.get(_MODE)
    by_torchrun = chosen == _MODE_OF_TORCHRUN and "TORCHELASTIC_RUN_ID" in os.environ
    if (chosen is not None and not by_torchrun) or _OLD_MODE in os.environ:
        return {}
    return {_MODE: "0"} | {name: value for name, value in _WITHOUT_DUMP.items() if name not in os.environ}


@contextlib.contextmanager
def errors_spare_the_process() -> Iterator[None]:
    """A backend reads the variables when it is constructed, so the groups of stock NCCL keep theirs."""
    global _users
    with _lock:
        if not _users:
            wanted = _wanted() | {name: "0" for name in _BLOCKING_WAIT if name in os.environ}
            _replaced.update({name: os.environ.get(name) for name in wanted})
            os.environ.update(wanted)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            while _replaced and not _users:
                name, value = _replaced.popitem()
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
