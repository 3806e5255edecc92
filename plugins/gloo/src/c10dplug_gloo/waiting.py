"""Waits for Gloo's works that an abort always ends.

Closing a connection fails its pending transfers, but not those whose bytes are moving. Their waits would last
until their own timeout, which is as good as for ever.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import time
from datetime import timedelta
from typing import Any

import torch

_SLICE = timedelta(seconds=0.2)
_WINDING_DOWN_SECONDS = 2.0
_TRANSFERS = "N4c10d16ProcessGroupGloo8SendWork", "N4c10d16ProcessGroupGloo8RecvWork"  # As the linker spells them.
_TABLE_HEADER = 2 * ctypes.sizeof(ctypes.c_void_p)


class Waits:
    def __init__(self, timeout: timedelta) -> None:
        self._timeout = timeout  # Without one, a wait would keep the timeout that the group was created with.
        self._waiting: set[Any] = set()
        self.collectives: set[Any] = set()  # Those that Gloo's worker threads may still be running.
        self._aborted = False

    def for_transfer(self, work: Any) -> None:
        self._waiting.add(work)
        try:
            if self._aborted:
                _end_wait(work)
            if not work.wait(self._timeout):
                raise ConnectionError("the group was aborted")
        finally:
            self._waiting.discard(work)

    def for_collective(self, work: Any) -> None:
        """Unlike a transfer's, this wait may time out without harm. The work itself holds its tensors."""
        while True:
            try:
                work.wait(_SLICE)  # The only call as a rule, since each may lose the GIL for milliseconds.
                break
            except RuntimeError:
                if self._aborted:
                    raise
            if work.is_completed():
                work.wait()
                break
        self.collectives.discard(work)

    def abort(self) -> None:
        """Call it when the connections are closed."""
        self._aborted = True
        for work in self._waiting.copy():
            _end_wait(work)
        # A worker goes on adding what has arrived. One that has not ended by then is stuck in a transfer for good.
        deadline = time.monotonic() + _WINDING_DOWN_SECONDS
        for work in self.collectives.copy():
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=max(0.001, deadline - time.monotonic())))
        self.collectives.clear()


def can_end_waits() -> bool:
    return bool(_aborts())


def _end_wait(work: Any) -> None:
    """Call ``SendWork::abort`` or ``RecvWork::abort``, for which torch has no binding."""
    native = ctypes.c_void_p.from_address(id(work) + object.__basicsize__)  # pybind11 puts it after Python's header.
    if native.value and (abort := _aborts().get(ctypes.c_void_p.from_address(native.value).value)):
        abort(native)


@functools.cache
def _aborts() -> dict[int | None, Any]:
    """Return each class's function, by the address with which its objects begin: that of its virtual methods."""
    try:
        library = ctypes.CDLL(torch._C.__file__)  # A lookup goes on to libtorch_cpu, wherever that is installed.
        tables = {name: ctypes.addressof(ctypes.c_void_p.in_dll(library, f"_ZTV{name}E")) for name in _TRANSFERS}
        return {table + _TABLE_HEADER: library[f"_Z{name}5abortEv"] for name, table in tables.items()}
    except (OSError, ValueError, AttributeError):
        return {}
