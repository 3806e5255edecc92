"""When the handle of a C library's communicator may be freed."""

from __future__ import annotations

import threading
from typing import Any

ABORT, DESTROY = "CommAbort", "CommDestroy"


class GuardedHandle:
    """Counts the uses of a handle, and gives it up for ending once, when that is wanted and none is in the way.

    It calls nothing and waits for nothing. Whoever gets the handle from `end` or `leave` calls `ending` with it.
    """

    def __init__(self, abort_ends_calls: bool) -> None:
        self.value: Any = None
        self.ended: Any = None
        self.ending: str | None = None
        self._abort_ends_calls = abort_ends_calls
        self._uses = self._brief_uses = 0
        self._lock = threading.Lock()

    def enter(self, brief: bool = False) -> None:
        """A `brief` use returns by itself, so no abort needs to end it."""
        with self._lock:
            self._uses += 1
            self._brief_uses += brief

    def leave(self, brief: bool = False) -> Any:
        with self._lock:
            self._uses -= 1
            self._brief_uses -= brief
            return None if self.ending is None else self._give_up()

    def end(self, function: str) -> Any:
        with self._lock:
            if self.ending != ABORT:
                self.ending = function
            return self._give_up()

    def _give_up(self) -> Any:
        in_the_way = self._brief_uses if self._abort_ends_calls and self.ending == ABORT else self._uses
        if in_the_way or self.value is None:
            return None
        self.ended, self.value = self.value, None
        return self.ended
