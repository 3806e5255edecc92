"""Imports torch once and forks a rank on request, so that replacing a rank takes milliseconds instead of seconds.

It starts no thread and touches no device. When the driver's end of its socket closes, it kills every rank and leaves.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import traceback
from typing import Any

from ..catalog import all_cases
from . import worker
from .channel import Channel, Message

_PR_SET_PDEATHSIG = 1


class ForkServer:
    def __init__(self, channel: Channel, descriptors: socket.socket) -> None:
        self._channel, self._descriptors = channel, descriptors
        self._statuses: dict[int, int | None] = {}

    def serve(self) -> int | None:
        """Returns None in the server once the driver is gone, and in each new rank the descriptor of its socket."""
        with contextlib.suppress(EOFError, ConnectionError):
            while request := self._channel.receive():
                if request["type"] == "fork":
                    descriptor = socket.recv_fds(self._descriptors, 1, 1)[1][0]
                    pid = self._fork(descriptor, request["log"])
                    if pid == 0:
                        return descriptor
                    reply = {"pid": pid}
                else:
                    reply = self._answer(request)
                self._channel.answer(request, **reply)
        for pid in list(self._statuses):
            self._kill(pid)
        return None

    def _answer(self, request: Message) -> dict[str, Any]:
        match request["type"]:
            case "preload":
                for module in request["modules"]:
                    try:
                        importlib.import_module(module)
                    except Exception:  # The case that needs the module will fail with the same error.
                        traceback.print_exc()
            case "signal" if self._status(request["pid"]) is None:
                os.kill(request["pid"], request["signal"])
            case "status":
                return {"status": self._status(request["pid"])}
            case "kill":
                self._kill(request["pid"])
        return {}

    def _fork(self, descriptor: int, log: str) -> int:
        gc.freeze()  # A collection in a rank then skips torch's objects, and does not copy their pages.
        server, threaded = os.getpid(), _has_other_threads()
        pid = os.fork()
        if pid:
            self._statuses[pid] = None
            os.close(descriptor)
            return pid
        os.setpgid(0, 0)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != server:
            os._exit(1)
        self._channel.close()
        self._descriptors.close()
        with open(log, "ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        if threaded:  # Some extension of torch started a thread on import, and a fork would leave the rank without it.
            os.set_inheritable(descriptor, True)
            os.execv(sys.executable, [sys.executable, "-m", worker.__name__, str(descriptor)])
        return 0

    def _status(self, pid: int) -> int | None:
        if self._statuses[pid] is None:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._statuses[pid] = os.waitstatus_to_exitcode(status)
        return self._statuses[pid]

    def _kill(self, pid: int) -> None:
        if pid not in self._statuses:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        if self._statuses.pop(pid) is None:
            os.kill(pid, signal.SIGKILL)  # It may not have made its process group yet.
            os.waitpid(pid, 0)


def _has_other_threads() -> bool:
    try:
        return len(os.listdir("/proc/self/task")) > 1
    except FileNotFoundError:
        return True


def main(requests: str, descriptors: str, scratch: str) -> None:
    all_cases()
    server = ForkServer(Channel(socket.socket(fileno=int(requests))), socket.socket(fileno=int(descriptors)))
    descriptor = server.serve()
    if descriptor is None:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)  # Unloading torch takes a second.
    worker.serve(socket.socket(fileno=descriptor))


if __name__ == "__main__":
    main(*sys.argv[1:])
