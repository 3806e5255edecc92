"""The interface between the pool and a way of starting processes. Each process runs ``worker.serve``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypedDict

from .channel import Channel


class Process(Protocol):
    """One rank, as the driver sees it."""

    channel: Channel
    #: The address at which the other ranks reach this one.
    address: str
    #: Its position among the ranks of its host, which picks its device.
    local_index: int

    def stacks(self) -> str:
        """The Python stack of every thread, even if the process is stuck in native code."""

    def output(self) -> str:
        """The end of what the process wrote to stdout and stderr."""

    def exit_status(self, timeout: float) -> int | None:
        """Negative for a signal; None if the process is still alive after the timeout."""

    def kill(self) -> None:
        """End the process and its children, if they are alive, and release what was held for them."""


class Host(TypedDict):
    name: str
    ranks: int


class Launcher(Protocol):
    #: In the order of their ranks, if the user's launcher has fixed them. Empty if any number can run here.
    hosts: Sequence[Host]

    def launch(self, count: int, preload: Sequence[str] = ()) -> Sequence[Process]:
        """Start processes, in rank order. ``preload`` names modules that they will import: a hint, for speed.

        Raises CannotRunError. No process may outlive the driver, however the driver ends.
        """
