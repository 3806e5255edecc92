"""Commands that run with a deadline."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_LEAVE_SECONDS = 10


class UnavailableError(Exception):
    """This machine cannot provide the hosts, or what was asked of them."""


class Ended(NamedTuple):
    status: int
    #: Both streams together.
    output: str


class Running:
    def __init__(self, words: Sequence[object], environment: Mapping[str, str] | None = None) -> None:
        self._words = list(map(str, words))
        # A pipe would block a command that nobody waits for yet, and stay open in the daemons that it starts.
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        self._process = subprocess.Popen(
            self._words,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def output(self) -> str:
        """What it has written so far."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait(self, timeout: float = 900) -> Ended:
        """At the deadline this stops the command, and raises TimeoutError with its output."""
        try:
            return Ended(self._process.wait(timeout), self.output())
        except subprocess.TimeoutExpired:
            self.stop()
            raise TimeoutError(f"`{shlex.join(self._words)}` ran for {timeout:g} s:\n{self.output()}") from None

    def stop(self) -> None:
        for number in signal.SIGTERM, signal.SIGKILL:  # The first lets a launcher end its ranks.
            if self._process.poll() is None:
                os.killpg(self._process.pid, number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_LEAVE_SECONDS)

    def close(self) -> None:
        self.stop()
        self._log.close()


def set_up(*words: object, timeout: float = 60) -> None:
    """Run a step that has to succeed."""
    try:
        with contextlib.closing(Running(words)) as step:
            status, output = step.wait(timeout)
    except FileNotFoundError as error:
        raise UnavailableError(f"{error.filename} is not installed") from None
    if status:
        raise UnavailableError(f"`{shlex.join(map(str, words))}` failed: {output.strip()}")
