"""Whether a peer's process lives, which a rank can tell if they share a kernel."""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path


def own_place() -> str:
    """Name the kernel and the namespace in which this process's number means something. Empty if that is unknown."""
    with contextlib.suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):  # Or /proc is another namespace's.
            return f"{_kernel_and_namespace()} {os.geteuid()}"
    return ""


class Process:
    """Make it early. Once the number is another process's, a new one takes that for the peer."""

    def __init__(self, place: str, number: int) -> None:
        import psutil  # Not above: every group imports this module, and a vendor's image may lack the package.

        self._process: psutil.Process | None = None
        self._was_dead = False
        if place and place == own_place():
            try:
                self._process = psutil.Process(number)
            except (psutil.Error, OSError) as error:
                self._was_dead = isinstance(error, psutil.NoSuchProcess)

    def has_died(self) -> bool:
        """False if that cannot be told from here."""
        import psutil

        if (process := self._process) is None:
            return self._was_dead
        try:
            return not process.is_running() or process.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
        except (psutil.Error, OSError) as error:
            return isinstance(error, psutil.NoSuchProcess)


def _kernel_and_namespace() -> str:
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except FileNotFoundError:  # As under gVisor, whose numbers of namespaces say nothing either.
        return socket.gethostname()
