"""Starts ranks on this machine, by asking a fork server that has torch imported already."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import CannotRunError
from . import torchrun
from .channel import Channel, Message, Requester
from .launcher import Host

_IMPORT_SECONDS = 300
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ONE_HOST = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK)
_DEFAULT_ENVIRONMENT = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCH_FR_DUMP_ON_TIMEOUT": "0",  # The cases' failures would overwrite the dumps of the user's own jobs.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Otherwise merely counting GPUs makes them unusable after a fork.
}
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class LocalLauncher:
    """The server starts at once and imports torch in the background, so create this early."""

    hosts: Sequence[Host] = ()

    def __init__(self, one_host: bool = True) -> None:
        inherits = {name: value for name, value in os.environ.items() if name not in torchrun.OWN_VARIABLES}
        self._scratch = Path(tempfile.mkdtemp(prefix="c10dplug-conform-"))
        self._launched = 0
        requests, their_requests = socket.socketpair()
        self._descriptors, their_descriptors = socket.socketpair()
        self._requests = Requester(Channel(requests))
        inherited = their_requests.fileno(), their_descriptors.fileno()
        with their_requests, their_descriptors, (self._scratch / "server.log").open("wb") as log:
            self._server = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.fork_server", *map(str, inherited), str(self._scratch)],
                env=(_ONE_HOST if one_host else {}) | _DEFAULT_ENVIRONMENT | inherits | _ONE_THREAD,
                pass_fds=inherited,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the driver, which has a report to write.
            )

    def launch(self, count: int, preload: Sequence[str] = ()) -> list[LocalProcess]:
        self.preload(preload)
        return [self.fork(index, *socket.socketpair()) for index in range(count)]

    def preload(self, modules: Sequence[str]) -> None:
        if modules:
            self.ask("preload", modules=list(modules))

    def fork(self, index: int, ours: socket.socket, theirs: socket.socket) -> LocalProcess:
        """The new rank takes over ``theirs``."""
        self._launched += 1
        log = self._scratch / f"{self._launched}.log"
        log.touch()
        with theirs, contextlib.suppress(ConnectionError):  # The request below reports a dead server.
            socket.send_fds(self._descriptors, [b"."], [theirs.fileno()])
        return LocalProcess(self, self.ask("fork", log=str(log))["pid"], Channel(ours), log, index)

    def ask(self, request: str, **fields: Any) -> Message:
        self._requests.send(request, **fields)
        if reply := self._requests.reply(_IMPORT_SECONDS):
            return reply
        raise CannotRunError(f"the process that starts ranks stopped answering\n{_tail(self._scratch / 'server.log')}")

    def close(self) -> None:
        """Closing the channel makes the server kill its ranks and leave."""
        self._requests.close()
        self._descriptors.close()
        try:
            self._server.wait(5 if self._launched else 0)
        except subprocess.TimeoutExpired:
            self._server.kill()
            self._server.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)


class LocalProcess:
    address = "127.0.0.1"

    def __init__(self, launcher: LocalLauncher, pid: int, channel: Channel, log: Path, local_index: int) -> None:
        self.channel, self.local_index = channel, local_index
        self._launcher, self._pid, self._log = launcher, pid, log

    def stacks(self) -> str:
        start = size = self._log.stat().st_size
        self._launcher.ask("signal", pid=self._pid, signal=signal.SIGUSR1)
        for _ in range(100):  # The dump is whole once the file has grown and then stopped growing.
            time.sleep(0.01)
            previous, size = size, self._log.stat().st_size
            if start < previous == size:
                break
        return _tail(self._log, start)

    def output(self) -> str:
        return _tail(self._log)

    def exit_status(self, timeout: float) -> int | None:
        deadline = time.monotonic() + timeout
        while (status := self._launcher.ask("status", pid=self._pid)["status"]) is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return status

    def kill(self) -> None:
        with contextlib.suppress(CannotRunError):  # Ranks die with their server.
            self._launcher.ask("kill", pid=self._pid)
        self.channel.close()
        self._log.unlink(missing_ok=True)


def _tail(log: Path, start: int = 0, limit: int = 8000) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(start, log.stat().st_size - limit))
            return file.read().decode(errors="replace").strip()
    except FileNotFoundError:
        return ""
