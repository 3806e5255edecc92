"""Starts ranks with the user's own launcher, such as ``mpiexec -n {n}``: once for each set of ranks."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..commands import spell
from ..errors import CannotRunError, UsageError
from . import supervisor
from .channel import Channel, Door, Message, readable
from .console import Relay, appending_file, tail
from .launcher import QUIET_SECONDS, Host
from .placement import environment_without_a_place
from .processes import ONE_THREAD, allow_descriptors_for, default_variables, die_with

#: A scheduler may keep a job step waiting.
_START_SECONDS = 300
_ANSWER_SECONDS = 30
_LEAVE_SECONDS = 5
#: Open MPI takes two to end a job.
_ENDING_SECONDS = 5
#: srun goes on when a task has failed, and only says so.
_FAILED_START = re.compile(rf"{supervisor.CANNOT_START}|srun: error: \S+ tasks? [\d,-]+: ")


class CommandLauncher:
    def __init__(
        self,
        template: str,
        size: int | None,
        default_size: int,
        live: bool = False,
        variables: Mapping[str, str] = ONE_THREAD,
        time_scale: float = 1.0,
    ) -> None:
        """Without ``size`` or ``{n}``, the world is whatever the launcher starts."""
        self._size = size or (default_size if "{n}" in template else None)
        try:
            self._words = [word.replace("{n}", str(self._size)) for word in shlex.split(template)]
        except ValueError as error:
            raise UsageError(f"--launcher {template!r}: {error}") from None
        if not self._words or not shutil.which(self._words[0]):
            raise UsageError(f"--launcher {template!r}: there is no program {''.join(self._words[:1])!r}")
        self._live, self._variables, self._time_scale = live, dict(variables), time_scale
        self._run: _Run | None = None
        self._unused: list[SupervisedProcess] = []
        self._ends_job: bool | None = None

    @functools.cached_property
    def hosts(self) -> Sequence[Host]:
        self._unused = self.launch(0)
        self._size = len(self._unused)
        return [Host(name=name, ranks=count) for name, count in Counter(each.host for each in self._unused).items()]

    def launch(self, count: int, preload: Sequence[str] = ()) -> list[SupervisedProcess]:
        """It always starts the whole world."""
        processes, self._unused = self._unused, []
        if not processes:
            processes = self._gather()
            defaults = default_variables(one_host=len({process.host for process in processes}) == 1)
            for process in processes:
                process.tell("start", live=self._live, defaults=defaults, variables=self._variables)
        return processes

    def ends_job_with_a_rank(self) -> bool:
        """It is tried once, on processes that have nothing of the backend."""
        if self._ends_job is None:
            *others, last = self._gather()
            last.tell("die")
            self._ends_job = bool(readable([each.channel for each in others], _ENDING_SECONDS * self._time_scale))
            self.close()
        return self._ends_job

    def _gather(self) -> list[SupervisedProcess]:
        self.close()
        self._run = _Run(self._words, self._live, self._time_scale)
        return self._run.gather(self._size)

    def close(self) -> None:
        run, self._run, self._unused = self._run, None, []
        if run:
            run.close()


class _Run:
    """The launcher's process, and the connections of the supervisors that it has started."""

    def __init__(self, words: Sequence[str], live: bool, time_scale: float) -> None:
        self._name, self._time_scale = spell(words), time_scale
        self._door = Door(os.environ.get("MASTER_ADDR") or "127.0.0.1")
        self._arrived: dict[tuple[int, str], tuple[Channel, str, Message]] = {}
        self._log = appending_file()
        self._relays = [Relay(1, self._log), Relay(2, self._log)] if live else []
        stdout, stderr = [relay.fileno() for relay in self._relays] or [self._log.fileno()] * 2
        self._process = subprocess.Popen(
            [*words, sys.executable, "-m", supervisor.__name__],
            env=environment_without_a_place() | {supervisor.DRIVER: json.dumps(self._door.invitation)},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,  # Ctrl-C is for the driver.
            preexec_fn=functools.partial(die_with, os.getpid(), signal.SIGTERM),
        )

    def gather(self, size: int | None) -> list[SupervisedProcess]:
        seconds = _START_SECONDS * self._time_scale
        began, is_quiet = time.monotonic(), True
        while size is None or len(self._arrived) < 2 * size:
            if arrival := self._door.admit(0.05):
                size = self._note(arrival, size)
            elif (status := self._process.poll()) is not None:
                raise self._error(f"ended with status {status} before its ranks had started")
            elif _FAILED_START.search(tail(self._log)):
                raise self._error("could not start all its ranks")
            elif (waited := time.monotonic() - began) > seconds:
                raise self._error(f"had started {len(self._arrived) // 2} ranks after {seconds:g} s")
            elif is_quiet and waited > QUIET_SECONDS * self._time_scale:
                is_quiet, so_far = False, f"has started {len(self._arrived) // 2} ranks, and has {seconds:g} s for all"
                print(f"c10dplug: {self._error(so_far)}", file=sys.stderr, flush=True)
        self._door.close()
        processes: list[SupervisedProcess] = []
        for rank in range(size):
            (control, address, greeting), (channel, _, _) = (self._arrived[rank, r] for r in ("supervisor", "rank"))
            local_index = sum(process.host == greeting["host"] for process in processes)
            seconds = _ANSWER_SECONDS * self._time_scale
            processes.append(SupervisedProcess(control, channel, address, greeting["host"], local_index, seconds))
        return processes

    def _note(self, arrival: tuple[Channel, str, Message], size: int | None) -> int:
        channel, _, greeting = arrival
        rank, started = greeting["rank"], greeting["size"] or size
        if self._arrived.setdefault((rank, greeting["role"]), arrival) is not arrival:
            channel.close()
            raise UsageError(f"`{self._name}` started two processes as rank {rank}")
        if started is None:
            raise UsageError(f"`{self._name}` does not tell its ranks how many they are; give --world-size")
        if size not in (None, started) or rank >= started:
            raise UsageError(f"`{self._name}` started {max(started, rank + 1)} ranks, not {size}; {{n}} is that number")
        allow_descriptors_for(started)
        return started

    def _error(self, what: str) -> CannotRunError:
        return CannotRunError(f"`{self._name}` {what}\n{'' if self._relays else tail(self._log)}".strip())

    def close(self) -> None:
        """A supervisor kills its rank and leaves when its connection closes, and the launcher then ends by itself."""
        self._door.close()
        for channel, _, _ in self._arrived.values():
            channel.close()
        patience = _LEAVE_SECONDS if self._arrived else 0
        for number in signal.SIGTERM, signal.SIGKILL:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)
            patience = _LEAVE_SECONDS
        self._process.wait()
        self._log.close()
        while self._relays:
            self._relays.pop().close()


class SupervisedProcess:
    def __init__(
        self, control: Channel, channel: Channel, address: str, host: str, local_index: int, seconds: float
    ) -> None:
        self.channel, self.address, self.host, self.local_index = channel, address, host, local_index
        self._control, self._seconds, self._requests = control, seconds, 0
        #: The answers of a supervisor that is gone.
        self._last_words: Message | None = None

    def tell(self, kind: str, **fields: Any) -> None:
        with contextlib.suppress(OSError):  # The next question shows that it is gone.
            self._control.send(kind, **fields)

    def _ask(self, kind: str, **fields: Any) -> Any:
        self._requests += 1
        self.tell(kind, number=self._requests, **fields)
        while self._last_words is None:
            try:
                reply = self._control.receive(self._seconds + fields.get("timeout", 0))
            except EOFError:
                reply = {"type": "killed", "exit_status": -signal.SIGKILL, "output": "", "stacks": ""}
            if reply is None:
                raise CannotRunError(f"the host {self.host} ({self.address}) stopped answering")
            if reply["type"] != "reply":
                self._last_words = reply
            elif reply["number"] == self._requests:
                return reply["value"]
        return self._last_words.get(kind)

    def stacks(self) -> str:
        return self._ask("stacks")

    def output(self) -> str:
        return self._ask("output")

    def type(self, line: str) -> None:
        self._ask("type", line=line)

    def exit_status(self, timeout: float) -> int | None:
        return self._ask("exit_status", timeout=timeout)

    def was_ended_by_launcher(self) -> bool:
        return self._last_words is not None and self._last_words["type"] == "killed"

    def kill(self) -> None:
        self._control.close()
        self.channel.close()
