"""Ranks on several hosts, under torchrun.

torchrun ends a job when one of its processes dies, so those are not the ranks. The first on each host forks that host's
ranks, and the first on the first host also drives the run. The others have nothing to do.
"""

from __future__ import annotations

import contextlib
import json
import socket
import sys
from collections.abc import Callable, Sequence

from ..commands import Start
from ..errors import CannotRunError, UsageError
from ..status import ExitStatus
from .agent import RemoteProcess, RemoteStarter, serve_driver
from .channel import Channel, Door, Message, connect
from .launcher import QUIET_SECONDS, Host, Process
from .local import LocalLauncher
from .placement import Placement
from .processes import allow_descriptors_for

_MEETING_SECONDS = 300


class Cluster:
    """The driver's launcher. Only those who can read the job's store can connect to it."""

    def __init__(self, placement: Placement, local: LocalLauncher, seconds: float) -> None:
        self._local, self._address, self._seconds = local, placement.own_address(), seconds
        self._placement, self._door = placement, Door(self._address)
        self._starters: list[RemoteStarter] = []
        self.hosts: Sequence[Host] = [Host(name=socket.gethostname(), ranks=placement.local_size)]

    @classmethod
    def run(cls, placement: Placement, time_scale: float, live: bool, drive: Callable[[Cluster], int]) -> int:
        """Play this process's part, and return the exit status, which is the same on every host."""
        if placement.local_rank:
            return ExitStatus.OK
        seconds = _MEETING_SECONDS * time_scale
        with contextlib.closing(LocalLauncher(placement.size == placement.local_size, live)) as local:
            try:
                store = placement.store(seconds)
                if placement.rank:
                    address, port, secret = json.loads(store.get("driver"))
                    host = {"rank": placement.rank, "name": socket.gethostname(), "ranks": placement.local_size}
                    return serve_driver(local, lambda **fields: connect(address, port, secret, fields), host)
                cluster = cls(placement, local, seconds)
                store.set("driver", json.dumps(cluster._door.invitation))
            except (OSError, RuntimeError) as error:
                raise CannotRunError(f"cannot reach the first host, {placement.address}: {error}") from None
            return cluster._lead(placement.size, drive)

    def _lead(self, size: int, drive: Callable[[Cluster], int]) -> int:
        status: int = ExitStatus.INCOMPLETE
        try:
            allow_descriptors_for(size)
            self._gather_hosts(size)
            status = drive(self)
        except UsageError:
            status = ExitStatus.USAGE_ERROR
            raise
        finally:
            for starter in self._starters:
                starter.dismiss(status)
            self.close()
        return status

    def starts(self) -> tuple[Start, ...]:
        """The torchrun commands that put ranks where they are now. One host needs none."""
        meeting = "--master-addr", self._placement.address, "--master-port", self._placement.port

        def start(index: int, host: Host) -> Start:
            place = "--nnodes", len(self.hosts), "--node-rank", index, "--nproc-per-node", host["ranks"]
            return Start(host["name"], ("torchrun", *map(str, place + meeting), "-m"))

        return tuple(start(index, host) for index, host in enumerate(self.hosts)) if self._starters else ()

    def ends_job_with_a_rank(self) -> bool:
        return False

    def close(self) -> None:
        self._door.close()

    def _gather_hosts(self, size: int) -> None:
        while (missing := size - self.hosts[0]["ranks"] - sum(s.host["ranks"] for s in self._starters)) > 0:
            channel, address, greeting = self._accept(f"the hosts of {missing} ranks")
            host = Host(name=greeting["name"], ranks=greeting["ranks"])
            self._starters.append(RemoteStarter(channel, address, greeting["rank"], host, self._seconds))
        self._starters.sort(key=lambda starter: starter.first_rank)
        self.hosts = [*self.hosts, *(starter.host for starter in self._starters)]

    def _accept(self, awaited: str) -> tuple[Channel, str, Message]:
        if arrival := self._door.admit(min(QUIET_SECONDS, self._seconds)):
            return arrival
        print(f"c10dplug: still waiting for {awaited}; see what torchrun says there", file=sys.stderr, flush=True)
        if arrival := self._door.admit(self._seconds - QUIET_SECONDS):
            return arrival
        raise CannotRunError(f"{awaited} did not connect within {self._seconds:g} s")

    def launch(self, count: int, preload: Sequence[str] = ()) -> list[Process]:
        """``count`` is the world size, or 1 for a process on the first host."""
        starters = self._starters if count > 1 else []
        for starter in starters:
            starter.request("preload", modules=list(preload))
        own = self._local.launch(min(count, self.hosts[0]["ranks"]), preload)
        for process in own:
            process.address = self._address
        for starter in starters:
            starter.reply()
            starter.request("launch")
        arrivals = [self._accept("a rank") for starter in starters for _ in range(starter.host["ranks"])]
        for starter in starters:
            starter.reply()
        channels = {greeting["rank"]: channel for channel, _, greeting in arrivals}
        remote = [
            RemoteProcess(starter, index, channels[starter.first_rank + index])
            for starter in starters
            for index in range(starter.host["ranks"])
        ]
        return [*own, *remote]
