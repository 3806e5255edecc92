"""What this process holds. Linux answers without psutil, which a machine with an accelerator may lack."""

from __future__ import annotations

import mmap
import os
from pathlib import Path
from typing import Any


def descriptors() -> int:
    try:
        return len(os.listdir("/proc/self/fd"))
    except FileNotFoundError:
        return _process().num_fds()


def threads() -> int:
    try:
        return len(os.listdir("/proc/self/task"))
    except FileNotFoundError:
        return _process().num_threads()


def resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except FileNotFoundError:
        return _process().memory_info().rss


def _process() -> Any:
    import psutil

    return psutil.Process()
