"""The Work that every asynchronous operation returns."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import WorkResult

from c10dplug.runtime import registry
from c10dplug.runtime.threads import pool


class Fence(Protocol):
    """The end of an operation that has been enqueued on a stream."""

    def wait(self, seconds: float | None) -> bool:
        """Order the current stream after it. With a limit, block the host too, and say whether it ended in time."""

    def reached(self) -> bool: ...

    def future(self, value: object) -> torch.futures.Future[Any]:
        """Return a completed future whose consumers are ordered after it."""


class Work(dist.Work):
    # Defaults live on the class, so that a new work sets few attributes.
    done = False
    launched = True  # False for a batch until it ends.
    error: BaseException | None = None
    outcome = WorkResult.SUCCESS
    source: int | None = None
    sequence = 0
    fence: Fence | None = None
    registered: Sequence[torch.Tensor] = ()  # The tensors whose registry entries `wait` must remove.
    _future: Any = None
    _result_future: Any = None
    _callbacks: Sequence[Callable[[], None]] = ()

    def __init__(self, results: Sequence[torch.Tensor], describe: Callable[[int], str]) -> None:
        super().__init__()
        self.results, self._describe = results, describe
        self._state = threading.Lock()
        self._running = threading.Lock()  # Held until done: a latch that costs less than an Event.
        self._running.acquire()

    @classmethod
    def finished(cls, results: Sequence[torch.Tensor]) -> Work:
        work = cls(results, lambda _: "the operation")
        work.settle()
        return work

    def settle(self, error: BaseException | None = None, outcome: Any = WorkResult.SUCCESS) -> None:
        """Finish the work. Only the first call counts."""
        with self._state:
            if self.done:
                return
            self.error, self.outcome, self.done = error, outcome, True
            callbacks, self._callbacks = self._callbacks, ()
        for callback in callbacks:
            pool.run(callback)  # A future's callbacks may issue collectives and wait for them.
        self._running.release()

    def wait(self, timeout: timedelta | None = None) -> bool:
        displaced = registry.removal.displaced
        if displaced is not None:
            displaced.append(self)
            return True
        if not self.launched:
            raise RuntimeError(
                f"{self._describe(self.sequence)} is sent when its coalescing block ends, so wait after the block"
            )
        seconds = timeout.total_seconds() if timeout and timeout > timedelta(0) else None
        if not self._await(seconds):
            raise dist.DistBackendError(
                f"{self._describe(self.sequence)}: wait timed out after {seconds:g} s; it is still running"
            )
        if self._future is not None and self.done:
            with contextlib.suppress(RuntimeError):
                self._future.wait()  # So that the future is done whenever wait() has returned.
        if self.registered:
            tensors, self.registered = self.registered, ()
            registry.remove(self, tensors)
        self._raise_error()
        return True

    def _await(self, seconds: float | None) -> bool:
        if self.fence is not None and not self.done:
            return self.fence.wait(seconds)
        if not self.done:
            if not self._running.acquire(timeout=-1 if seconds is None else min(seconds, threading.TIMEOUT_MAX)):
                return self.done
            self._running.release()
        return True

    def _raise_error(self) -> None:
        if self.error is not None:
            # A fresh exception, because a stored traceback would keep the caller's tensors alive.
            raise type(self.error)(*self.error.args) from self.error.__cause__

    def is_completed(self) -> bool:
        return self.done or (self.fence is not None and self.fence.reached())

    def is_success(self) -> bool:
        return self.error is None

    def exception(self) -> BaseException | None:
        return self.error

    def result(self) -> list[torch.Tensor]:
        self._require_end("result")
        return list(self.results)

    def source_rank(self) -> int:
        self._require_end("source_rank")
        if self.source is None:
            raise RuntimeError(f"{self._describe(self.sequence)} is no receive, so it has no source rank")
        return self.source

    _source_rank = source_rank

    def _require_end(self, method: str) -> None:
        if not self.done and self.fence is None:
            raise RuntimeError(f"{self._describe(self.sequence)} has not finished; call wait() before {method}()")
        self._raise_error()

    def synchronize(self) -> None:
        if self.fence is not None:
            self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def _get_sequence_number(self) -> int:
        return self.sequence

    def get_future(self) -> Any:
        # A device's future orders streams through the tensors that it holds, so one without any has to block the host.
        if self.fence is not None and self.error is None and self.results:
            return self.fence.future(list(self.results))
        return self._lazy_future("_future", self.result)

    def get_future_result(self) -> Any:
        return self._lazy_future("_result_future", lambda: int(self.outcome))

    def _lazy_future(self, attribute: str, value: Callable[[], object]) -> Any:
        with self._state:
            future = getattr(self, attribute)
            if future is not None:
                return future
            # The value is produced inside then(), because torch 2.13 and 2.14 crash when DDP reads a future that was
            # failed with set_exception. Popping it breaks a cycle through C++ that Python cannot collect.
            producers = [value]
            trigger: torch.futures.Future[None] = torch.futures.Future()
            future = trigger.then(lambda _: producers.pop()())
            setattr(self, attribute, future)
            if not self.done:
                self._callbacks = [*self._callbacks, lambda: trigger.set_result(None)]
                return future
        trigger.set_result(None)
        return future
