"""The interface between the pool and a way of starting processes. Each process runs ``worker.serve``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypedDict

from .channel import Channel

#: After this long, a launcher says which ranks it is still waiting for.
QUIET_SECONDS = 10


class Process(Protocol):
    """One rank, as the driver sees it."""

    channel: Channel
    #: The address at which the other ranks reach this one.
    address: str
    #: Its position among the ranks of its host, which picks its device.
    local_index: int

    def stacks(self) -> str:
        """The Python stack of every thread, even if the process is stuck in native code or has crashed."""

    def output(self) -> str:
        """The end of what the process has written to stdout and stderr since its last case."""

    def type(self, line: str) -> None:
        """Give a line to its debugger."""

    def exit_status(self, timeout: float) -> int | None:
        """Negative for a signal; None if the process is still alive after the timeout."""

    def was_ended_by_launcher(self) -> bool:
        """Of a dead process: whether the user's launcher killed it, as many do when another rank has died."""

    def kill(self) -> None:
        """End the process and its children, if they are alive, and release what was held for them."""


class Host(TypedDict):
    name: str
    ranks: int


class Launcher(Protocol):
    @property
    def hosts(self) -> Sequence[Host]:
        """In the order of their first ranks, if the user's launcher fixes them. Empty if any number can run here."""

    def launch(self, count: int, preload: Sequence[str] = ()) -> Sequence[Process]:
        """Start at least that many processes, in rank order. ``preload`` names modules that they will import: a hint.

        Raises CannotRunError. No process may outlive the driver, however the driver ends.
        """

    def ends_job_with_a_rank(self) -> bool:
        """Whether the death of one process costs the others their lives. Finding out may end the present ones."""

    def close(self) -> None: ...
