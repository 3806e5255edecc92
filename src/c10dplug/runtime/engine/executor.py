"""What a group asks of the code that decides where and when its operations run."""

from __future__ import annotations

from typing import Protocol

from c10dplug.runtime.operation import Operation


class Executor(Protocol):
    def submit(self, operation: Operation) -> None:
        """Admit an operation and set it going. Raise if the group takes none."""

    def wait(self, operation: Operation, seconds: float) -> bool:
        """Return True when the caller may use the results, or the operation has failed. Return False if time is up."""

    def has_finished(self, operation: Operation) -> bool:
        """Answer at once, and see to it that the answer turns True without a wait."""

    def finish_comparing(self, seconds: float) -> bool:
        """Call it before a barrier: some peers learn of a disagreement only if this rank then stays away."""

    def follow(self, operation: Operation) -> None:
        """Have the operation end, or time out, with no thread of the program waiting for it."""

    def watch_owner(self, operation: Operation, owner: object) -> None:
        """Note that nobody can wait for the operation once `owner` has been freed."""

    def check(self) -> None:
        """Look after the operations that nobody attends to. The watchdog calls this, so it must not block."""
