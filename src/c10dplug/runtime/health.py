"""Whether a group works, how it failed first, and the errors that say so."""

from __future__ import annotations

import copy
import enum
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist

from c10dplug.errors import PluginError
from c10dplug.runtime.process.signals import held

_log = logging.getLogger("c10dplug")


class Phase(enum.Enum):
    OPEN = enum.auto()
    DRAINING = enum.auto()  # It takes no new operation, and lets those in flight end.
    FAILED = enum.auto()
    CLOSED = enum.auto()


class Kind(enum.Enum):
    """The names are those of torch's ErrorType."""

    TIMEOUT = enum.auto()
    COMM_ERROR = enum.auto()
    REMOTE_ERROR = enum.auto()


@dataclass(frozen=True)
class Failure:
    kind: Kind
    rank: int  # The global rank on which it happened.
    reason: str
    while_connecting: bool = False
    deliberate: bool = False  # The program brought it about, so there is nothing to investigate.


class Stopped(Exception):
    """The group has failed or closed, so the operation goes no further."""


class BrokenContract(dist.DistBackendError, PluginError):
    """The failure of a group whose plugin broke the specification."""


class Health:
    """The phase of one rank's side of a group. It only moves forward, and only the first failure counts."""

    def __init__(self, backend: str, group: str, rank: int) -> None:
        self.backend, self.rank = backend, rank
        self.where = f"on rank {rank} in group {group!r}"
        self.phase = Phase.OPEN
        self.failure: Failure | None = None
        self.why_closed = "the group has been shut down"
        self.told = False  # Whether the program has learnt of the failure from a call, or brought it about.
        self.is_handled = False  # Whether the program has made the group in a way that says it handles failures.
        self.first_of: Callable[[Failure], Failure] = lambda failure: failure
        self.before_errors: Callable[[], None] = lambda: None  # Returns when the program may learn of the failure.
        self.await_abort: Callable[[], None] = lambda: None  # Returns when the program has its memory back.
        self.excused = 0  # The thread that runs the abort hooks, for which the rest is waiting.
        self._cause: BaseException | None = None
        self._listeners: list[Callable[[Failure], None]] = []
        self._lock = threading.RLock()

    def listen(self, listener: Callable[[Failure], None]) -> None:
        """Have `listener` called with the failure, also with one that has happened already. It must return soon."""
        with self._lock:
            self._listeners.append(listener)
            failure = self.failure
        if failure is not None:
            listener(failure)

    def report(self, reason: str, cause: BaseException | None = None) -> None:
        """Fail on a library's error. That is often the echo of a peer's failure, so this asks who was first."""
        if self.failure is None:
            self.fail(self.first_of(Failure(Kind.COMM_ERROR, self.rank, reason)), cause)

    def time_out(self, reason: str) -> None:
        self.fail(Failure(Kind.TIMEOUT, self.rank, reason), None)

    def give_up(self, reason: str, *, deliberate: bool = False) -> None:
        self.fail(Failure(Kind.COMM_ERROR, self.rank, reason, deliberate=deliberate or self.told), None)

    @held
    def fail(self, failure: Failure, cause: BaseException | None) -> None:
        with self._lock:
            if self.phase in (Phase.FAILED, Phase.CLOSED):
                return
            self._cause, self.failure, self.phase = cause, failure, Phase.FAILED
            listeners, expected = list(self._listeners), self.told
        if listeners and not expected:  # With none, the group is still being made, and that call raises.
            _log.error("%s: the group failed %s: %s", self.backend, self.where, self._reason())
        for listener in listeners:
            listener(failure)

    def drain(self) -> None:
        with self._lock:
            if self.phase is Phase.OPEN:
                self.phase = Phase.DRAINING

    def close(self, failure_seen: Failure | None) -> bool:
        """Say whether this call closed the group. It does not if a failure has come that the caller has not seen."""
        with self._lock:
            if self.phase is Phase.CLOSED or self.failure is not failure_seen:
                return False
            self.phase = Phase.CLOSED
            self._listeners.clear()
            return True

    def settle(self) -> None:
        """Call it, with no lock held, before the program can learn of a failure in any way."""
        if self.failure is not None and threading.get_ident() != self.excused:
            self.before_errors()
            self.await_abort()

    def tell(self) -> None:
        if self.failure is not None:
            self.settle()
            self.told = True

    def error_for(self, what: object, remark: str = "") -> BaseException:
        """Return the error of an operation. It is a fresh one, since a stored traceback would keep tensors alive."""
        self.tell()
        kind = BrokenContract if isinstance(self._cause, PluginError) else dist.DistBackendError
        reason = self._reason()
        reason = f"it{reason.removeprefix(str(what))}" if reason.startswith(f"{what} raised ") else reason
        text = f"{self.backend}: {what} {self.where} failed: {reason}"
        error: BaseException = kind(text if remark in text else f"{text}. {remark}")
        error.__cause__, self._cause = self._cause, _without_frames(self._cause)
        return error

    def untold_error(self) -> BaseException | None:
        return None if self.told or self.failure is None else self.error_for("an operation that had been waited for")

    def _reason(self) -> str:
        failure = self.failure
        if failure is None:
            return self.why_closed
        if failure.kind is Kind.REMOTE_ERROR:
            return f"rank {failure.rank} failed first: {failure.reason}"
        return failure.reason


def _without_frames(error: BaseException | None) -> BaseException | None:
    """Only the first error gets the traceback. Kept by the group, it would keep every caller's tensors alive."""
    try:
        return copy.copy(error)
    except Exception:  # Its constructor does not take its own arguments.
        return None


def summary(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
