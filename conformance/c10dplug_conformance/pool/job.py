"""The driver's side of one job that all ranks run: relays their side channel and holds them to deadlines."""

from __future__ import annotations

import contextlib
import math
import signal
import sys
import time
from collections.abc import Collection, Sequence
from typing import Any

from ..report import Failure
from .channel import Message, readable
from .launcher import Process

ENDED_BY_THE_LAUNCHER = "ended by the launcher"
#: How long the others may go on once a rank has raised or died. The case has failed already, so this can be short.
_GRACE_SECONDS = 0.3
_JOINING_GRACE_SECONDS = 3.0  # The rank with the cause may be the last to raise, having told its peers first.


class Job:
    def __init__(self, processes: Sequence[Process], seconds: float, dying: Collection[int] = ()) -> None:
        self.failures: list[Failure] = []
        self.notes: dict[str, Any] = {}
        #: Every rank got to the end, so no operation is left half done.
        self.finished = True
        #: Ranks that the check itself killed or stopped.
        self.victims: set[int] = set()
        #: A rank has died, as the check meant or allowed it to.
        self.has_lost_a_rank = False
        #: Which group the check has seen working and goes on to break: the "world", or its "own".
        self.will_break: str | None = None
        #: What each rank wrote, if the job has failed.
        self.output: dict[int, str] = {}
        #: What each rank's function returned, and the statuses of those that were told to exit.
        self.results: dict[int, Any] = {}
        self.statuses: dict[int, int | None] = {}
        #: Ranks whose death is no failure.
        self._dying = dying
        #: Those that the check has allowed the backend to end, and the key to post for each.
        self._last_words: dict[int, str] = {}
        self._debugged: int | None = None
        self._processes, self._seconds = processes, seconds
        self._running = set(range(len(processes)))
        self._deadline = time.monotonic() + seconds
        self._bounds: dict[int, tuple[float, Message]] = {}

    def run(self, kind: str, **fields: Any) -> None:
        self._grace = _JOINING_GRACE_SECONDS if kind == "join" else _GRACE_SECONDS
        self._tell_running(kind, **fields)
        while self._running:
            deadline = min([self._deadline, *(end for end, _ in self._bounds.values())])
            if self._debugged is not None and self.finished:
                deadline = math.inf
            channels = {self._processes[rank].channel: rank for rank in self._running}
            ready = readable(list(channels), deadline - time.monotonic())
            if not ready:
                self._report_stuck()
                break
            for channel in ready:
                self._drain(channels[channel])
        self.put_causes_first()

    def put_causes_first(self) -> None:
        self.failures.sort(key=lambda failure: (failure.kind != "crash", failure.kind == "blocked"))

    def _drain(self, rank: int) -> None:
        process = self._processes[rank]
        try:
            while rank in self._running and (message := process.channel.receive(0)):
                self._handle(rank, message)
        except EOFError:
            self._retire(rank)
            status = process.exit_status(5)
            if rank in self._last_words:
                self.has_lost_a_rank = True
                self._tell_running("post", sender=rank, key=self._last_words[rank], value=None)
            elif rank not in self._dying:
                self.failures.append(death(rank, process, "stays alive", status))
                self._abandon()

    def _handle(self, rank: int, message: Message) -> None:
        match message["type"]:
            case "post":
                self._tell_running("post", sender=rank, key=message["key"], value=message["value"])
            case "bound":
                self._bounds[rank] = time.monotonic() + message["seconds"], message
            case "unbound":
                self._bounds.pop(rank, None)
            case "progress" if self.finished:
                self._deadline = time.monotonic() + self._seconds
            case "will_break":
                self.will_break = message["group"]
            case "may_end":
                self._last_words[rank] = message["key"]
            case "victim":
                self.victims.add(rank)
                self.has_lost_a_rank |= message["dies"]
                self._retire(rank)
            case "breakpoint":  # The first rank to reach one has the terminal, and the others pass theirs by.
                if self._debugged is None:
                    self._debugged = rank
                    print(f"rank {rank} has stopped at a breakpoint, and the case's deadlines are off")
                self._processes[rank].type("yours" if rank == self._debugged else "taken")
            case "debugger":
                print(message["text"], end="", flush=True)
            case "prompt":
                if (typed := (sys.stdin.readline() or "continue").rstrip("\n")).strip() in ("q", "quit", "exit"):
                    raise KeyboardInterrupt  # In the rank it would be an error of the hook.
                self._processes[rank].type(typed)
            case "done":
                self.failures += [Failure(**fields) for fields in message["failures"]]
                self.notes = message["notes"] | self.notes
                self.results[rank] = message["result"]
                self._retire(rank)
                if not message["finished"]:
                    self._abandon()

    def _retire(self, rank: int) -> None:
        self._running.remove(rank)
        self._bounds.pop(rank, None)

    def _abandon(self) -> None:
        if self.finished:
            self.finished = False
            self._deadline = time.monotonic() + self._grace
            self._bounds.clear()
            self._tell_running("abandon")

    def _report_stuck(self) -> None:
        now = time.monotonic()
        overdue = {rank: bound for rank, (end, bound) in self._bounds.items() if end <= now + 0.01}
        for rank in sorted(self._running):
            if rank in overdue:
                kind, what, seconds = "hang", overdue[rank]["what"], overdue[rank]["seconds"]
                expected, observed = f"ends within {seconds:g} s", "still blocked"
            elif self.finished and not overdue:
                kind, what, expected, observed = "hang", "the case", f"ends within {self._seconds:g} s", "still running"
            else:
                kind, what, expected, observed = "blocked", "the case", "ends", "still running when another rank failed"
            self.failures.append(Failure(rank, kind, what, expected, observed, self._processes[rank].stacks()))
        self.finished = False

    def _tell_running(self, kind: str, **fields: Any) -> None:
        for rank in self._running:
            with contextlib.suppress(ConnectionError):  # Reading from that rank reports its death.
                self._processes[rank].channel.send(kind, **fields)


def death(rank: int, process: Process, expected: str, status: int | None) -> Failure:
    if process.was_ended_by_launcher():
        return Failure(rank, "blocked", "the process", expected, ENDED_BY_THE_LAUNCHER)
    return Failure(rank, "crash", "the process", expected, describe_exit(status), process.stacks() or process.output())


def describe_exit(status: int | None) -> str:
    if status is None:
        return "does not exit"
    if status >= 0:
        return f"exit status {status}"
    try:
        return f"killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"killed by signal {-status}"
