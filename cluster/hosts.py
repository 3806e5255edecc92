"""Hosts made of namespaces, joined by a switch that leads nowhere else.

No namespace has a name, so runs cannot meet. All processes are in one PID namespace, whose first process ends when its
pipe from this one closes. The kernel then kills the others and frees the rest, however this process has ended.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import psutil

from . import keeper, relay
from .processes import Ended, Running, UnavailableError, set_up

INTERFACE = "net0"
OF_A_HOST = "--net", "--uts", "--ipc", "--mount"
_MOST_HOSTS = 3
_SECONDS = 60


class Host:
    """It has its own network, name, IPC, /tmp, /dev/shm and /run."""

    def __init__(self, number: int, pids: tuple[int, int], cleanup: contextlib.ExitStack) -> None:
        self.name, self.address = _name(number), _address(number)
        self.port, self.mac = f"port{number}", f"02:00:00:00:00:{number:02x}"
        #: Its first process, as this process sees it and as the hosts do.
        self.pid, self.pid_within = pids
        #: What its commands get on top of this process's environment.
        self.variables = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "GLOO_SOCKET_IFNAME": INTERFACE,
            "OMP_NUM_THREADS": "1",
        }
        self._cleanup = cleanup

    def start(self, *words: object, cwd: Path | None = None, variables: Mapping[str, str] | None = None) -> Running:
        command = [*self._entering(), "env", f"--chdir={cwd or Path.cwd()}", *words]
        running = Running(command, {**os.environ, **self.variables, **(variables or {})})
        self._cleanup.callback(running.close)
        return running

    def run(
        self, *words: object, cwd: Path | None = None, variables: Mapping[str, str] | None = None, timeout: float = 900
    ) -> Ended:
        return self.start(*words, cwd=cwd, variables=variables).wait(timeout)

    def set_up(self, *words: object) -> None:
        """Run a step that has to succeed."""
        set_up(*self._entering(), *words)

    def path(self, path: str | Path) -> Path:
        """Where this process finds the host's file."""
        return Path(f"/proc/{self.pid}/root{path}")

    def bytes_sent(self) -> int:
        """Over its link since it was built, with the headers."""
        return int(self.path(f"/sys/class/net/{INTERFACE}/statistics/tx_bytes").read_text())

    def kill(self) -> None:
        """Kill all its processes. It can then run new ones."""
        own, deadline = _namespaces(self.pid), time.monotonic() + _SECONDS
        if own is None:
            raise ProcessLookupError(f"{self.name} has been removed")
        while pids := [pid for pid in psutil.pids() if pid != self.pid and _namespaces(pid) == own]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the processes {pids} of {self.name} did not die")
            for pid in sorted(pids):  # Mostly parents first, so that a launcher cannot report its ranks' deaths.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)

    def _entering(self) -> list[str]:
        return ["nsenter", f"--target={self.pid}", "--pid", *OF_A_HOST]


class Cluster:
    """A context manager. Its hosts are ``node1`` and so on.

    Beside this Python, its packages and this checkout, the hosts see the folders in ``shared`` and all that is outside
    their private ones. ``overlay`` has files to show in their /usr and /etc.
    """

    def __init__(self, count: int = 2, shared: Iterable[Path] = (), overlay: Path | None = None) -> None:
        if not 1 <= count <= _MOST_HOSTS:
            raise ValueError(f"a cluster has 1 to {_MOST_HOSTS} hosts, not {count}")
        self.hosts: list[Host] = []
        self._cleanup = contextlib.ExitStack()
        self._relay: Running | None = None
        self._jobs = 0
        self._switch: int | None = None
        numbers = range(1, count + 1)
        furniture = {
            "addresses": {_name(number): _address(number) for number in numbers},
            "shared": _hidden([*shared, *_needed_by_python()]),
            "overlay": overlay and str(overlay),
        }
        try:
            self._switch, _ = self._keep(["unshare", "--net", "--pid", "--fork", "--kill-child"])
            self._on_switch("ip", "link", "add", "bridge0", "up", "type", "bridge")
            for number in numbers:
                entering = ["nsenter", f"--target={self._switch}", "--pid", "unshare", *OF_A_HOST]
                pids = self._keep(entering, json.dumps(furniture | {"name": _name(number)}))
                self.hosts.append(Host(number, pids, self._cleanup))
                self._plug_in(self.hosts[-1])
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        with self._cleanup:
            switch, self._switch = self._switch, None
            if switch:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(switch, signal.SIGKILL)

    def start_torchrun(
        self,
        ranks: Sequence[int],
        *arguments: object,
        cwd: Path | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> list[Running]:
        """``ranks`` has the number for each of the first hosts."""
        self._jobs += 1
        meeting = [f"--nnodes={len(ranks)}", f"--master-addr={self.hosts[0].address}"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting, f"--master-port={29500 + self._jobs}"]
        return [
            host.start(
                *torchrun, f"--node-rank={index}", f"--nproc-per-node={count}", *arguments, cwd=cwd, variables=variables
            )
            for index, (host, count) in enumerate(zip(self.hosts[: len(ranks)], ranks, strict=True))
        ]

    def torchrun(
        self,
        ranks: Sequence[int],
        *arguments: object,
        cwd: Path | None = None,
        variables: Mapping[str, str] | None = None,
        timeout: float = 900,
    ) -> list[Ended]:
        launchers = self.start_torchrun(ranks, *arguments, cwd=cwd, variables=variables)
        deadline = time.monotonic() + timeout
        try:
            return [launcher.wait(max(deadline - time.monotonic(), 0)) for launcher in launchers]
        finally:
            for launcher in launchers:
                launcher.stop()

    def limit(self, bits_per_second: float | None) -> None:
        """Limit what each host sends. None lifts the limit."""
        queue = ["noqueue"]
        if bits_per_second:
            burst = max(2**15, int(bits_per_second / 8 / 1000))
            queue = ["tbf", "rate", f"{bits_per_second:.0f}bit", "burst", str(burst), "latency", "1s"]
        for host in self.hosts:
            host.set_up("tc", "qdisc", "replace", "dev", INTERFACE, "root", *queue)

    def delay(self, seconds: float) -> None:
        """Make every frame that much later, in each direction. 0 ends the delay. A process carries them meanwhile."""
        if self._relay:
            self._relay.stop()
            self._relay = None
        for host in self.hosts:
            self._on_switch("ip", "link", "set", host.port, *(["nomaster"] if seconds else ["master", "bridge0"]))
        if seconds:
            ports = [f"{host.port}={host.mac}" for host in self.hosts]
            entering = ["nsenter", f"--target={self._switch}", "--net", "--pid"]
            self._relay = Running([*entering, sys.executable, "-IS", relay.__file__, seconds, *ports])
            self._cleanup.callback(self._relay.close)
            deadline = time.monotonic() + _SECONDS
            while (said := self._relay.output()).strip() != "ready":
                if "Error" in said or time.monotonic() > deadline:
                    raise UnavailableError(f"the link cannot be delayed: {said}")
                time.sleep(0.01)

    def _keep(self, entering: Sequence[str], *arguments: str) -> tuple[int, int]:
        needs = "hosts need root, util-linux and iproute2"
        try:
            process = subprocess.Popen(
                [*entering, sys.executable, "-IS", keeper.__file__, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,  # Ctrl-C is for this process.
            )
        except FileNotFoundError as error:
            raise UnavailableError(f"{needs}: {error}") from None
        self._cleanup.callback(process.communicate, timeout=_SECONDS)
        assert process.stdout is not None
        said = process.stdout.readline() if select.select([process.stdout], [], [], _SECONDS)[0] else "no answer"
        match said.split():
            case ["ready", outside, within]:
                return int(outside), int(within)
        raise UnavailableError(f"{needs}: {said.strip()}")

    def _plug_in(self, host: Host) -> None:
        peer = "peer", "name", INTERFACE, "address", host.mac, "netns", host.pid
        self._on_switch("ip", "link", "add", host.port, "up", "master", "bridge0", "type", "veth", *peer)
        # Without an IPv6 address it sends nothing unasked.
        steps = [f"link set {INTERFACE} addrgenmode none", f"address add {host.address}/24 dev {INTERFACE}"]
        for step in *steps, "link set lo up", f"link set {INTERFACE} up":
            host.set_up("ip", *step.split())

    def _on_switch(self, *words: object) -> None:
        set_up("nsenter", f"--target={self._switch}", "--net", *words)


def _name(number: int) -> str:
    return f"node{number}"


def _address(number: int) -> str:
    return f"10.231.0.{number}"


def _namespaces(pid: int) -> list[str] | None:
    """Those that say which host of which cluster a process is on. A dead one has none."""
    with contextlib.suppress(OSError):
        return [os.readlink(f"/proc/{pid}/ns/{kind}") for kind in ("pid", "uts")]
    return None


def _needed_by_python() -> list[Path]:
    paths = [sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), os.getcwd(), *sys.path]
    return [Path(path) for path in paths if os.path.isdir(path) and os.path.realpath(path) not in keeper.PRIVATE]


def _hidden(folders: Iterable[Path]) -> list[str]:
    paths = {path for folder in folders for path in (folder.absolute(), folder.resolve(strict=True))}
    return [str(path) for path in paths if any(map(path.is_relative_to, keeper.PRIVATE))]
