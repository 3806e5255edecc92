"""The Work that every asynchronous operation returns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import WorkResult

from c10dplug.bridge.common import registry
from c10dplug.bridge.common.frames import called_by_a_backward_hook, called_by_c10d, called_by_send_or_recv
from c10dplug.bridge.dynamo import hide_methods
from c10dplug.runtime.engine.callbacks import running
from c10dplug.runtime.engine.ledger import in_gloos_words
from c10dplug.runtime.engine.operation import ENDED, Operation
from c10dplug.runtime.group import Group
from c10dplug.runtime.health import Health, Kind
from c10dplug.runtime.process.signals import held

_ZERO = timedelta(0)


@hide_methods
class Work(dist.Work):
    """torch's view of an operation. It owns only the results and the futures. The operation does not refer to it."""

    # Defaults live on the class, so that a new work sets few attributes.
    refusal: str | None = None  # Why it cannot be waited for: it stands for a batch that has not been sent.
    registered: Sequence[torch.Tensor] = ()  # The tensors whose registry entries `wait` must remove.
    _seen_to_end = False
    _future: Any = None
    _result_future: Any = None

    def __init__(self, group: Group, operation: Operation) -> None:
        self.group, self.operation = group, operation
        self.results = operation.inputs if operation.name == "send" else operation.outputs
        super().__init__()

    @classmethod
    def finished(cls, group: Group, results: Sequence[torch.Tensor]) -> Work:
        operation = Operation("the operation", (), results)
        operation.end(failed=False)
        return cls(group, operation)

    def __str__(self) -> str:
        return f"{self.group.name}: {self.operation} {self.group.health.where}"

    def wait(self, timeout: timedelta | None = None) -> bool:
        displaced = registry.removal.displaced
        if displaced is not None:
            displaced.append(self)
            return True
        if self.refusal is not None:
            raise RuntimeError(f"{self} {self.refusal}")
        seconds = timeout.total_seconds() if timeout and timeout > _ZERO else None
        if not self.operation.is_collective and called_by_send_or_recv():
            self._await_as_a_blocking_call()
        elif not self._await(seconds):
            words = f"Operation timed out! {in_gloos_words(self.operation, seconds or 0)}"
            raise dist.DistBackendError(f"{self}: wait timed out after {seconds:g} s; it is still running. {words}")
        self._seen_to_end = True
        if self._future is not None and self.operation.state is ENDED:
            with contextlib.suppress(RuntimeError):
                self._future.wait()  # So that the future is done whenever wait() has returned.
        if self.registered:
            self._unregister()
        if self.operation.failed:
            if self.operation.fence is not None:  # A library without abort may yet write.
                self.operation.fence.order_current_stream()
            raise self.group.health.error_for(self.operation)
        return True

    def _await(self, seconds: float | None) -> bool:
        return self.operation.state is ENDED or self.group.wait(self.operation, seconds)

    @held
    def _await_as_a_blocking_call(self) -> None:
        """Were a handler to raise out of it, the program would have no work to tell when the tensor is free."""
        self.operation.is_async = False
        self._await(None)

    @held
    def _unregister(self) -> None:
        tensors, self.registered = self.registered, ()
        registry.remove(self, tensors)

    def is_completed(self) -> bool:
        if self.operation.state is ENDED or self.group.executor.has_finished(self.operation):
            self._seen_to_end = True
            self.group.health.settle()
            return True
        return False

    def is_success(self) -> bool:
        return not self.operation.failed

    def exception(self) -> BaseException | None:
        if not self.operation.failed:
            return None
        return RuntimeError(f"{self} {self.refusal}") if self.refusal else self.group.health.error_for(self.operation)

    def result(self) -> list[torch.Tensor]:
        self._require_end("result")
        return list(self.results)

    def source_rank(self) -> int:
        self._require_end("source_rank")
        if self.operation.source is None:
            raise RuntimeError(f"{self} is no receive, so it has no source rank")
        return self.operation.source

    _source_rank = source_rank

    def _require_end(self, method: str) -> None:
        if self.operation.state is not ENDED and self.operation.fence is None:
            raise RuntimeError(f"{self} has not finished; call wait() before {method}()")
        if error := self.exception():
            raise error

    def synchronize(self) -> None:
        if self.operation.fence is not None:
            self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def _get_sequence_number(self) -> int:
        return self.operation.sequence

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=self.operation.timeout or self.group.ledger.timeout)

    def get_future(self) -> Any:
        if self.operation.fence is not None and not self.operation.failed and not self.operation.blocks_host:
            return self.operation.fence.future(self.results)
        gates = called_by_a_backward_hook() if running.turn is None else running.turn.gates
        future = self._lazy_future("_future", self.result, gates)
        self.group.executor.follow(self.operation)
        return future

    def get_future_result(self) -> Any:
        outcome = partial(self._outcome, self.group.health, self.operation)  # It must not keep a dropped work alive.
        future = self._lazy_future("_result_future", outcome, False)
        if not called_by_c10d():  # From 2.16 the flight recorder asks of every work.
            self.group.executor.follow(self.operation)
        return future

    @staticmethod
    def _outcome(health: Health, operation: Operation) -> int:
        if not operation.failed:
            return int(WorkResult.SUCCESS)
        if health.failure is None:  # It was never sent.
            return int(WorkResult.UNKNOWN)
        health.settle()
        return int(WorkResult.TIMEOUT if health.failure.kind is Kind.TIMEOUT else WorkResult.COMM_ERROR)

    @held
    def _lazy_future(self, attribute: str, value: Callable[[], object], gates: bool) -> Any:
        if (future := getattr(self, attribute)) is not None:
            return future
        # The value is produced inside then(), because torch 2.13 and 2.14 crash when DDP reads a future that was
        # failed with set_exception. Popping it breaks a cycle through C++ that Python cannot collect.
        producers = [value]
        trigger: torch.futures.Future[None] = torch.futures.Future()
        future = trigger.then(lambda _: producers.pop()())
        if (first := self.__dict__.setdefault(attribute, future)) is not future:  # Another thread was quicker.
            producers.clear()
            return first
        if self.operation.state is ENDED and (self._seen_to_end or self.group.callbacks.is_idle()):
            trigger.set_result(None)
        else:
            self.group.promise(self.operation, lambda: trigger.set_result(None), gates)
        return future
