"""Where other threads are, read without a garbage collection.

Before Python 3.12 any allocation can start one, and a finaliser then lets other threads run. Inside
`sys._current_frames` that deadlocks the process (python/cpython#106883), and the frames being read may end meanwhile.
"""

from __future__ import annotations

import gc
import os
import sys
import threading
import traceback
from collections.abc import Collection
from types import FrameType

Stack = list[dict[str, object]]

_pausing = threading.RLock()
# Or a child could inherit a collector that stays off.
os.register_at_fork(before=_pausing.acquire, after_in_parent=_pausing.release, after_in_child=_pausing.release)


def stacks_of(threads: Collection[int]) -> dict[int, Stack]:
    """Return the frames that are not c10dplug's own, innermost first, for those of the threads that still live."""
    with _pausing:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            return {thread: _frames(frame) for thread, frame in sys._current_frames().items() if thread in threads}
        finally:
            if was_enabled:
                gc.enable()


def _frames(innermost: FrameType) -> Stack:
    return [
        {"name": frame.f_code.co_name, "filename": frame.f_code.co_filename, "line": line}
        for frame, line in traceback.walk_stack(innermost)
        if not str(frame.f_globals.get("__name__")).startswith("c10dplug.")
    ]
