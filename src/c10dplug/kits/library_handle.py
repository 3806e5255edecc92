"""When the handle of a C library's communicator may be freed."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

ABORT, DESTROY = "CommAbort", "CommDestroy"
_PATIENCE_SECONDS = 1.0

# The kinds of use. With streams, a helper makes only the calls that may connect.
_CALL, _HELPERS_CALL, BATCH, QUERY = "call", "helper's call", "batch", "query"


class _ThisThread(threading.local):
    def __init__(self) -> None:
        from c10dplug.runtime.process.threads import is_helper  # Describing a plugin does not load the runtime.

        self.kind = _HELPERS_CALL if is_helper() else _CALL


class GuardedHandle:
    """Frees a handle once, when that is wanted and no use is in the way. ``with`` marks a call of the library.

    A use takes no lock. It enters itself and then reads `ending`, and `end` does the reverse, so one sees the other.
    """

    def __init__(self, abort_ends_calls: bool | None, free: Callable[[str, Any], None]) -> None:
        self.value: Any = None
        self.ended: Any = None
        self.ending: str | None = None
        self._abort_ends_calls, self._free = abort_ends_calls, free
        self._uses: list[str] = []
        self._lock, self._thread = threading.Lock(), _ThisThread()

    def __enter__(self) -> None:
        self._uses.append(self._thread.kind)
        if self.ending:
            with self._lock:  # Another thread may have missed this use, and be taking the handle.
                pass

    def __exit__(self, *error: object) -> None:
        self._uses.remove(self._thread.kind)
        if self.ending:
            self._free_despite()

    def pass_to(self, function: Callable[..., int], args: tuple[Any, ...], stream: int) -> int | None:
        """As a call under ``with``, in one frame. Return None, and call nothing, once the end is wanted."""
        self._uses.append(kind := self._thread.kind)
        try:
            return None if (handle := self.value) is None or self.ending else function(*args, handle, stream)
        finally:
            self._uses.remove(kind)
            if self.ending:
                self._free_despite()

    def enter(self, kind: str) -> None:
        with self._lock:
            self._uses.append(kind)

    def leave(self, kind: str) -> None:
        self._uses.remove(kind)
        self._free_despite()

    @contextlib.contextmanager
    def queried(self) -> Iterator[None]:
        """A query returns by itself, so no abort needs to end it."""
        self.enter(QUERY)
        try:
            yield
        finally:
            self.leave(QUERY)

    def end(self, function: str) -> None:
        """NCCL forbids an abort during a call. But a call that finds the launch queue full returns only after one."""
        with self._lock:
            if self.ending != ABORT:
                self.ending = function
        self._free_despite()
        if function == ABORT and self._abort_ends_calls is None and not self._leaves_in_time(_CALL):
            self._leaves_in_time(QUERY)
            self._free_despite(_CALL)

    def _leaves_in_time(self, kind: str) -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while kind in self._uses and time.monotonic() < deadline:
            time.sleep(0.005)
        return kind not in self._uses

    def _free_despite(self, *kinds: str) -> None:
        if self._abort_ends_calls and self.ending == ABORT:
            kinds = _CALL, _HELPERS_CALL, BATCH
        with self._lock:
            if not (ending := self.ending) or self.value is None or set(self._uses).difference(kinds):
                return
            self.ended, self.value = self.value, None
        self._free(ending, self.ended)
