"""The Work that every asynchronous operation returns."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from math import inf
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import WorkResult

from c10dplug.bridge.common import registry
from c10dplug.bridge.common.frames import called_by_a_backward_hook, called_by_c10d, called_by_send_or_recv
from c10dplug.bridge.dynamo import hide_methods
from c10dplug.devices import accelerator_of
from c10dplug.runtime.group import Group, Lone, letting_others_pass
from c10dplug.runtime.operation import ENDED, FAILED, SUCCEEDED, Operation
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import wait_until

_ZERO = timedelta(0)
_init_work, _removal = dist.Work.__init__, registry.removal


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
        self.results = operation.results
        _init_work(self)

    @classmethod
    def finished(cls, group: Group, results: Sequence[torch.Tensor]) -> Work:
        operation = Operation("the operation", (), results)
        operation.move_to(SUCCEEDED)
        return cls(group, operation)

    def __str__(self) -> str:
        return f"{self.group.name}: {self.operation} {self.group.where}"

    def wait(self, timeout: timedelta | None = None) -> bool:
        operation = self.operation
        if _removal.displaced is not None:
            _removal.displaced.append(self)
            return True
        if self.refusal is not None:
            raise RuntimeError(f"{self} {self.refusal}")
        seconds = timeout.total_seconds() if timeout and timeout > _ZERO else inf
        deadline = seconds if self._future is None else time.monotonic() + seconds
        if operation.state >= ENDED:
            pass
        elif not operation.is_collective and called_by_send_or_recv():
            self._await_as_a_blocking_call()
        elif not self.group.wait(operation, seconds):
            raise self.group.wait_expired(operation, seconds)
        self._seen_to_end = True
        if self._future is not None and operation.state >= ENDED:
            self._await_future(deadline - time.monotonic())
        if self.registered:
            self._unregister()
        if operation.state is FAILED:
            if operation.fence is not None:  # A library without abort may yet write.
                operation.fence.order_current_stream()
            raise self.group.error_for(operation)
        return True

    @held
    def _await_as_a_blocking_call(self) -> None:
        """Were a handler to raise out of it, the program would have no work to tell when the tensor is free."""
        self.operation.is_async = False
        self.group.wait(self.operation, inf)

    def _await_future(self, seconds: float) -> None:
        """So that it is done when `wait` returns, unless a slow callback before it outlasts the wait's limit."""
        if seconds < inf:
            with letting_others_pass(self._future.done):
                wait_until(self._future.done, seconds)
        else:
            with contextlib.suppress(RuntimeError):
                self._future.wait()

    @held
    def _unregister(self) -> None:
        tensors, self.registered = self.registered, ()
        registry.remove(self, tensors)

    def is_completed(self) -> bool:
        if self.operation.state >= ENDED or self.group.has_finished(self.operation):
            self._seen_to_end = True
            self.group.settle()
            return True
        return False

    def is_success(self) -> bool:
        if has_failed := self.operation.state is FAILED:
            self.group.settle()
        return not has_failed

    def exception(self) -> BaseException | None:
        if self.operation.state is not FAILED:
            return None
        return RuntimeError(f"{self} {self.refusal}") if self.refusal else self.group.error_for(self.operation)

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
        if self.operation.state < ENDED and self.operation.fence is None:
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
        return timedelta(seconds=self.operation.timeout or self.group.timeout)

    def get_future(self) -> Any:
        if self.operation.fence is not None and self.operation.state is not FAILED and not self.operation.blocks_host:
            return self.operation.fence.future(self.results)
        future = self._lazy_future("_future", self.result, called_by_a_backward_hook())
        self.group.follow(self.operation)
        return future

    def get_future_result(self) -> Any:
        outcome = partial(self._outcome, self.group, self.operation)  # It must not keep a dropped work alive.
        future = self._lazy_future("_result_future", outcome, False)
        if not called_by_c10d():  # From 2.16 the flight recorder asks of every work.
            self.group.follow(self.operation)
        return future

    @staticmethod
    def _outcome(group: Group, operation: Operation) -> int:
        if operation.state is not FAILED:
            return int(WorkResult.SUCCESS)
        if (failure := group.settle()) is None:  # It was never sent.
            return int(WorkResult.UNKNOWN)
        return int(WorkResult.TIMEOUT if failure.kind.name == "TIMEOUT" else WorkResult.COMM_ERROR)

    @held
    def _lazy_future(self, attribute: str, value: Callable[[], object], in_hook: bool) -> Any:
        if (future := getattr(self, attribute)) is not None:
            return future
        # The value is produced inside then(), because torch 2.13 and 2.14 crash when DDP reads a future that was
        # failed with set_exception. Popping it breaks a cycle through C++ that Python cannot collect.
        producers = [value]
        trigger: torch.futures.Future[None] = torch.futures.Future(devices=self._devices_with_streams())
        future = trigger.then(lambda _: producers.pop()())
        if (first := self.__dict__.setdefault(attribute, future)) is not future:  # Another thread was quicker.
            producers.clear()
            return first
        if self._seen_to_end and self.operation.state >= ENDED:
            trigger.set_result(None)
        else:
            self.group.promise(self.operation, lambda: trigger.set_result(None), in_hook)
        return future

    def _devices_with_streams(self) -> list[Any]:
        """With these, a future's consumers are ordered after the kernels of its callbacks."""
        devices = [tensor.device for tensor in self.results[:1]] if self.group.link.synchronizing else []
        return [device for device in devices if accelerator_of(device).has_streams]


@hide_methods
class LoneWork(Work):
    """Of a lone call, which gets an operation only when something asks for more than its end."""

    __slots__ = "_lone", "_seen_to_end", "group", "results"

    def __init__(self, group: Group, lone: Lone, results: Sequence[torch.Tensor]) -> None:
        self.group, self._lone, self.results = group, lone, results
        self._seen_to_end = False
        _init_work(self)

    @property
    def operation(self) -> Operation:  # type: ignore[override]
        return self.group.operation_of(self._lone)  # Under the lock, since another thread may be making it.

    def wait(self, timeout: timedelta | None = None) -> bool:
        lone = self._lone
        if lone.operation is None and _removal.displaced is None:
            has_ended = lone.entry.ended or (not timeout and self.group.wait_alone(lone))
            if has_ended and lone.operation is None and not self.registered:
                self._seen_to_end = True
                return True
        return super().wait(timeout)

    def get_future(self) -> Any:
        fence = self._lone.fence
        return super().get_future() if fence is None or self._lone.operation else fence.future(self.results)
