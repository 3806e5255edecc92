"""What a rank has in place of a terminal. The files have no names, so nothing is left of them, however a run ends."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from typing import IO

#: Makes a rank write its stacks. Programs under test have their own uses for SIGUSR1.
STACKS_SIGNAL = signal.SIGURG
_MOST_BYTES = 8000
_DRAINING_SECONDS = 2


class Console:
    def __init__(self, live: bool) -> None:
        """With ``live`` the rank writes to this process's stdout and stderr, and nothing is kept."""
        self._output, self._stacks = appending_file(), appending_file()
        self._relays = [Relay(1), Relay(2)] if live else []
        self._their_keys, self._keys = os.pipe()

    def descriptors(self) -> list[int]:
        """The rank's stdout and stderr, and then what ``worker.serve`` takes after its socket."""
        written = [relay.fileno() for relay in self._relays] or [self._output.fileno()] * 2
        return [*written, self._output.fileno(), self._stacks.fileno(), self._their_keys]

    def output(self) -> str:
        return tail(self._output)

    def stacks(self, ask: Callable[[], bool]) -> str:
        """``ask`` has the rank write them, and says False if it is dead. It then wrote them if it crashed."""
        size = start = _size(self._stacks)
        for _ in range(100 if ask() else 0):  # The dump is whole once the file has grown and then stopped growing.
            time.sleep(0.01)
            previous, size = size, _size(self._stacks)
            if start < previous == size:
                break
        return tail(self._stacks, 4 * _MOST_BYTES)

    def type(self, line: str) -> None:
        os.write(self._keys, f"{line}\n".encode(errors="replace"))

    def close(self) -> None:
        if not self._output.closed:
            with contextlib.closing(self._output), contextlib.closing(self._stacks):
                os.close(self._keys)
                os.close(self._their_keys)
                for relay in self._relays:
                    relay.close()


class Relay:
    """A pipe to one of this process's descriptors. Its writers get no error once nobody reads that any more."""

    def __init__(self, destination: int, log: IO[bytes] | None = None) -> None:
        """``log`` gets a copy."""
        source, self._end = os.pipe()
        self._thread = threading.Thread(target=self._copy, args=(source, destination, log), daemon=True)
        self._thread.start()

    def fileno(self) -> int:
        return self._end

    @staticmethod
    def _copy(source: int, destination: int, log: IO[bytes] | None) -> None:
        with open(source, "rb", buffering=0) as pipe:
            while text := pipe.read(_MOST_BYTES):
                with contextlib.suppress(OSError), open(destination, "wb", closefd=False) as screen:
                    screen.write(text)
                if log:
                    with contextlib.suppress(OSError, ValueError):  # The pipe may outlast it.
                        os.write(log.fileno(), text)

    def close(self) -> None:
        os.close(self._end)
        self._thread.join(_DRAINING_SECONDS)  # A child of a rank may hold the pipe open.


def appending_file() -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    return file


def tail(file: IO[bytes], limit: int = _MOST_BYTES) -> str:
    skipped = max(0, _size(file) - limit)
    text = os.pread(file.fileno(), limit, skipped).decode(errors="replace").strip()
    return f"[{skipped} bytes are left out]\n{text}" if skipped else text


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size
