"""Whether a peer's process lives. Ranks that share memory mostly share a kernel, which knows."""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path
from typing import NamedTuple

_STATE, _START_TIME = 0, 19  # Among the fields of /proc/PID/stat that follow the name.


class Process(NamedTuple):
    #: The kernel and the namespace in which the number means something. Empty where that cannot be read.
    place: str
    number: int
    #: Numbers are reused.
    started: str

    @classmethod
    def own(cls) -> Process:
        with contextlib.suppress(OSError):
            if os.readlink("/proc/self") == str(os.getpid()):  # Or /proc is another namespace's.
                place = f"{_kernel_and_namespace()} {os.geteuid()}"
                return cls(place, os.getpid(), _status(os.getpid())[_START_TIME])
        return cls("", 0, "")

    def has_died(self, seen_from: Process) -> bool:
        """False if that cannot be told from there."""
        if not self.place or self.place != seen_from.place:
            return False
        try:
            status = _status(self.number)
        except OSError as error:
            return isinstance(error, FileNotFoundError | ProcessLookupError)
        return status[_STATE] in "ZX" or status[_START_TIME] != self.started


def _kernel_and_namespace() -> str:
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except FileNotFoundError:  # As under gVisor, whose numbers of namespaces say nothing either.
        return socket.gethostname()


def _status(number: int) -> list[str]:
    return Path(f"/proc/{number}/stat").read_bytes().rpartition(b")")[2].decode().split()
