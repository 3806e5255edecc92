"""Both ends of the connection over which the driver has another host start, inspect and kill its ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import CannotRunError
from .channel import Channel, Requester
from .launcher import Host
from .local import LocalLauncher, LocalProcess


def serve_driver(local: LocalLauncher, dial: Callable[..., Channel], host: Mapping[str, Any]) -> int:
    """Returns the exit status of the run."""
    channel = dial(**host)
    ranks: list[LocalProcess] = []
    with contextlib.closing(channel), contextlib.suppress(EOFError, OSError):
        while request := channel.receive():
            value: object = None
            match request["type"]:
                case "dismiss":
                    return request["status"]
                case "preload":
                    local.preload(request["modules"])
                case "launch":
                    channels = [dial(rank=host["rank"] + index) for index in range(host["ranks"])]
                    ranks = [local.fork(index, each, each) for index, each in enumerate(channels)]
                case "stacks":
                    value = ranks[request["index"]].stacks()
                case "output":
                    value = ranks[request["index"]].output()
                case "type":
                    ranks[request["index"]].type(request["line"])
                case "exit_status":
                    value = ranks[request["index"]].exit_status(request["timeout"])
                case "kill":
                    ranks[request["index"]].kill()
            channel.answer(request, value=value)
    raise CannotRunError("the connection to the first host was lost")


class RemoteStarter:
    def __init__(self, channel: Channel, address: str, first_rank: int, host: Host, seconds: float) -> None:
        self.address, self.first_rank, self.host = address, first_rank, host
        self._requests, self._seconds = Requester(channel), seconds

    def request(self, kind: str, **fields: Any) -> None:
        self._requests.send(kind, **fields)

    def reply(self) -> Any:
        if reply := self._requests.reply(self._seconds):
            return reply["value"]
        self._seconds = 0
        raise CannotRunError(f"the host {self.host['name']} ({self.address}) stopped answering")

    def dismiss(self, status: int) -> None:
        self.request("dismiss", status=status)
        self._requests.close()


class RemoteProcess:
    def __init__(self, starter: RemoteStarter, local_index: int, channel: Channel) -> None:
        self.channel, self.address, self.local_index = channel, starter.address, local_index
        self._starter = starter

    def _ask(self, kind: str, **fields: Any) -> Any:
        self._starter.request(kind, index=self.local_index, **fields)
        return self._starter.reply()

    def stacks(self) -> str:
        return self._ask("stacks")

    def output(self) -> str:
        return self._ask("output")

    def type(self, line: str) -> None:
        self._ask("type", line=line)

    def exit_status(self, timeout: float) -> int | None:
        return self._ask("exit_status", timeout=timeout)

    def was_ended_by_launcher(self) -> bool:
        return False

    def kill(self) -> None:
        with contextlib.suppress(CannotRunError):  # Ranks die with their host's launcher.
            self._ask("kill")
        self.channel.close()
