"""Imports torch once and forks a rank on request, so that replacing a rank takes milliseconds instead of seconds.

It starts no thread and touches no device. When the driver's end of its socket closes, it kills every rank and leaves.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from typing import Any

from ..catalog import all_cases
from . import worker
from .channel import Channel, Message
from .processes import die_with

_MOST_DESCRIPTORS = 16


class ForkServer:
    def __init__(self, channel: Channel, descriptors: socket.socket) -> None:
        self._channel, self._descriptors = channel, descriptors
        self._statuses: dict[int, int | None] = {}
        self._killed: list[int] = []

    def serve(self) -> list[int] | None:
        """Returns None in the server once the driver is gone, and in each new rank the arguments of its worker."""
        with contextlib.suppress(EOFError, ConnectionError):
            while request := self._channel.receive():
                if request["type"] == "fork":
                    connection, stdout, stderr, *more = socket.recv_fds(self._descriptors, 1, _MOST_DESCRIPTORS)[1]
                    pid = self._fork([connection, *more], [stdout, stderr])
                    if pid == 0:
                        return [connection, *more]
                    reply = {"pid": pid}
                else:
                    reply = self._answer(request)
                self._channel.answer(request, **reply)
        for pid in list(self._statuses):
            self._kill(pid)
        self._reap()
        return None

    def _answer(self, request: Message) -> dict[str, Any]:
        match request["type"]:
            case "preload":
                for module in request["modules"]:
                    try:
                        importlib.import_module(module)
                    except Exception:  # The case that needs the module will fail with the same error.
                        traceback.print_exc()
            case "signal":
                if is_alive := self._status(request["pid"]) is None:
                    os.kill(request["pid"], request["signal"])
                return {"sent": is_alive}
            case "status":
                return {"status": self._status(request["pid"])}
            case "kill":
                self._kill(request["pid"])
        return {}

    def _fork(self, arguments: list[int], written: list[int]) -> int:
        self._reap()
        gc.freeze()  # A collection in a rank then skips torch's objects, and does not copy their pages.
        server, threaded = os.getpid(), _has_other_threads()
        pid = os.fork()
        if pid:
            self._statuses[pid] = None
            for descriptor in *arguments, *written:
                os.close(descriptor)
            return pid
        os.setpgid(0, 0)
        die_with(server)
        self._channel.close()
        self._descriptors.close()
        for number, descriptor in enumerate(written, 1):
            os.dup2(descriptor, number)
            os.close(descriptor)
        if threaded:  # Some extension of torch started a thread on import, and a fork would leave the rank without it.
            for descriptor in arguments:
                os.set_inheritable(descriptor, True)
            os.execv(sys.executable, [sys.executable, "-m", worker.__name__, *map(str, arguments)])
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
            self._killed.append(pid)

    def _reap(self) -> None:
        """Killed ranks end side by side, and have given up their devices before a new one starts."""
        while self._killed:
            os.waitpid(self._killed.pop(), 0)


def _has_other_threads() -> bool:
    try:
        return len(os.listdir("/proc/self/task")) > 1
    except FileNotFoundError:
        return True


def main(requests: str, descriptors: str) -> None:
    all_cases()
    server = ForkServer(Channel(socket.socket(fileno=int(requests))), socket.socket(fileno=int(descriptors)))
    if (arguments := server.serve()) is None:
        os._exit(0)  # Unloading torch takes a second.
    worker.serve(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
