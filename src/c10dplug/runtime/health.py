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
from c10dplug.runtime.process import exiting
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import Job, run_logged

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

    def __init__(self, backend: str, group: str, rank: int, publish: Callable[[Failure], Failure]) -> None:
        """`publish` tells the peers of a failure, and returns the group's first."""
        self.backend, self.rank, self._publish = backend, rank, publish
        self.where = f"on rank {rank} in group {group!r}"
        self.phase = Phase.OPEN
        self.failure: Failure | None = None
        self.why_closed = "the group has been shut down"
        self.told = False  # Whether the program has learnt of the failure from a call, or brought it about.
        self.is_handled = False  # Whether the program has made the group in a way that says it handles failures.
        self.abort_hooks: dict[int, Job] = {}
        self._hooks_thread = 0
        self._before_telling: list[Job] = []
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

    def before_telling(self, wait: Job) -> None:
        """Have the program learn of a failure only when `wait` has returned."""
        self._before_telling.append(wait)

    def report(self, reason: str, cause: BaseException | None = None) -> None:
        """Fail on a library's error. That is often the echo of a peer's failure, so this asks who was first."""
        if self.failure is None:
            self.fail(self._publish(Failure(Kind.COMM_ERROR, self.rank, reason)), cause)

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
            _log.error("%s: the group failed %s: %s", self.backend, self.where, self.reason())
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

    def run_abort_hooks(self) -> None:
        self._hooks_thread = threading.get_ident()
        for hook in list(self.abort_hooks.values()):
            run_logged(hook)
        self._hooks_thread = 0

    def settle(self) -> None:
        """Call it, with no lock held, before the program can learn of a failure in any way."""
        if self.failure is not None and threading.get_ident() != self._hooks_thread:  # The rest waits for the hooks.
            for wait in self._before_telling:
                wait()

    def tell(self) -> None:
        if self.failure is not None:
            self.settle()
            self.told = True
            exiting.unraised.discard(self.untold_error)

    def insist(self) -> None:
        """If no call raises the failure, have `untold_error` do so, at the latest when the process exits."""
        if not self.told:
            exiting.unraised.add(self.untold_error)

    def error_for(self, what: object, remark: str = "") -> BaseException:
        """Return the error of an operation. It is a fresh one, since a stored traceback would keep tensors alive."""
        self.tell()
        kind = BrokenContract if isinstance(self._cause, PluginError) else dist.DistBackendError
        reason = self.reason()
        reason = f"it{reason.removeprefix(str(what))}" if reason.startswith(f"{what} raised ") else reason
        text = f"{self.backend}: {what} {self.where} failed: {reason}"
        error: BaseException = kind(text if remark in text else f"{text}. {remark}")
        error.__cause__, self._cause = self._cause, _without_frames(self._cause)
        return error

    def untold_error(self) -> BaseException | None:
        is_owed = not self.told and self.untold_error in exiting.unraised
        exiting.unraised.discard(self.untold_error)
        return self.error_for("an operation that had been waited for") if is_owed else None

    def reason(self) -> str:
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


def quoting_gloo(phrase: str) -> str:
    """Programs match stock Gloo's phrases, and with a space on each side, so none may end or abut a text."""
    return f"{phrase} (in Gloo's words)"
