"""What c10dplug changes in the process lasts from the first lease to the last. Each open group has one."""

from __future__ import annotations

import os
import threading
import weakref
from collections import defaultdict

from c10dplug.bridge import applying
from c10dplug.bridge.patching import When
from c10dplug.runtime.process import signals

_open: defaultdict[When, set[Lease]] = defaultdict(set)


class Lease:
    """Keeps the patches of a moment in place, once they are applied. Any thread may end it, any number of times."""

    def __init__(self, when: When = When.FIRST_GROUP) -> None:
        self._when = when
        with applying.lock:  # So that it does not begin halfway through the end of the last one.
            _open[when].add(self)
            if when is When.FIRST_GROUP:
                signals.keep_guards(True)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.end()

    def at_most_as_long_as(self, owner: object) -> Lease:
        weakref.finalize(owner, self.end).atexit = False
        return self

    def end(self) -> None:
        if self in _open[self._when]:
            self._end()

    @signals.held
    def _end(self) -> None:
        (leases := _open[self._when]).discard(self)
        if leases:  # Without the lock: a finalizer may get here inside an import, for which the lock's owner waits.
            return
        with applying.lock:
            if leases:
                return
            applying.undo(self._when)
            if self._when is When.FIRST_GROUP:
                applying.undo(When.FIRST_REPLACEMENT)
                signals.keep_guards(False)


os.register_at_fork(after_in_child=lambda: setattr(applying, "lock", threading.RLock()))
