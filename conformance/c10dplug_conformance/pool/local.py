"""Starts ranks on this machine, by asking a fork server that has torch imported already."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import CannotRunError
from .channel import Channel, Message, Requester, channel_pair
from .console import STACKS_SIGNAL, Console, appending_file, tail
from .launcher import Host
from .placement import environment_without_a_place
from .processes import ONE_THREAD, allow_descriptors_for, default_variables

_IMPORT_SECONDS = 300


class LocalLauncher:
    """The server starts at once and imports torch in the background, so create this early."""

    hosts: Sequence[Host] = ()

    def __init__(self, one_host: bool = True, live: bool = False, variables: Mapping[str, str] = ONE_THREAD) -> None:
        self._live, self._has_launched, self._log = live, False, appending_file()
        requests, their_requests = socket.socketpair()
        self._descriptors, their_descriptors = socket.socketpair()
        self._requests = Requester(Channel(requests))
        inherited = their_requests.fileno(), their_descriptors.fileno()
        with their_requests, their_descriptors:
            self._server = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.fork_server", *map(str, inherited)],
                env={**default_variables(one_host), **environment_without_a_place(), **variables},
                pass_fds=inherited,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C is for the driver, which has a report to write.
            )

    def launch(self, count: int, preload: Sequence[str] = ()) -> list[LocalProcess]:
        allow_descriptors_for(count)
        self.preload(preload)
        return [self.fork(index, *channel_pair()) for index in range(count)]

    def ends_job_with_a_rank(self) -> bool:
        return False

    def preload(self, modules: Sequence[str]) -> None:
        if modules:
            self.ask("preload", modules=list(modules))

    def fork(self, index: int, ours: Channel, theirs: Channel) -> LocalProcess:
        """The new rank takes over ``theirs``."""
        self._has_launched, console = True, Console(self._live)
        # The request below reports a dead server.
        with contextlib.closing(theirs), contextlib.suppress(ConnectionError):
            socket.send_fds(self._descriptors, [b"."], [theirs.fileno(), *console.descriptors()])
        return LocalProcess(self, self.ask("fork")["pid"], ours, console, index)

    def ask(self, request: str, **fields: Any) -> Message:
        self._requests.send(request, **fields)
        if reply := self._requests.reply(_IMPORT_SECONDS):
            return reply
        said = "" if self._log.closed else tail(self._log)
        raise CannotRunError(f"the process that starts ranks stopped answering\n{said}")

    def close(self) -> None:
        """Closing the channel makes the server kill its ranks and leave."""
        self._requests.close()
        self._descriptors.close()
        try:
            self._server.wait(5 if self._has_launched else 0)
        except subprocess.TimeoutExpired:
            self._server.kill()
            self._server.wait()
        self._log.close()


class LocalProcess:
    address = "127.0.0.1"

    def __init__(self, launcher: LocalLauncher, pid: int, channel: Channel, console: Console, local_index: int) -> None:
        self.channel, self.local_index = channel, local_index
        self._launcher, self._pid, self._console = launcher, pid, console

    def stacks(self) -> str:
        return self._console.stacks(lambda: self._launcher.ask("signal", pid=self._pid, signal=STACKS_SIGNAL)["sent"])

    def output(self) -> str:
        return self._console.output()

    def type(self, line: str) -> None:
        self._console.type(line)

    def exit_status(self, timeout: float) -> int | None:
        deadline = time.monotonic() + timeout
        while (status := self._launcher.ask("status", pid=self._pid)["status"]) is None and time.monotonic() < deadline:
            time.sleep(0.005)
        return status

    def was_ended_by_launcher(self) -> bool:
        return False

    def kill(self) -> None:
        with contextlib.suppress(CannotRunError):  # Ranks die with their server.
            self._launcher.ask("kill", pid=self._pid)
        self.channel.close()
        self._console.close()
