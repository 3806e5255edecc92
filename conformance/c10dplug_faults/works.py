"""Works and futures that say the wrong thing, and operations that get in each other's way."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from c10dplug.bridge.common.work import Work
from c10dplug.derive.collectives import Collectives
from c10dplug.runtime.engine.callbacks import Callbacks
from c10dplug.runtime.engine.completions import Completions
from c10dplug.runtime.engine.host import HostExecutor
from c10dplug.runtime.engine.runner import Runner
from c10dplug.runtime.group import Group
from c10dplug.runtime.plan import requests
from c10dplug.runtime.plan.requests import Requests
from c10dplug.runtime.process.threads import is_helper
from c10dplug_faults.model import around, disable, fault


def is_of(work: Work, op: str) -> bool:
    return work.operation.name == op


def skip_wait(when: Callable[..., bool]) -> None:
    around(Work, "wait")(lambda good, self, timeout=None: when(self, timeout) or good(self, timeout))


def hold_the_gil() -> None:
    ctypes.PyDLL(None).sleep(600)


def _completed(value: object) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(value)
    return future


@fault("WORK-1[all_gather-wait]")
def outputs_unfilled_after_wait() -> None:
    """The wait of an all_gather returns at once."""
    skip_wait(lambda work, timeout: is_of(work, "all_gather"))


@fault("WORK-1[scatter-wait_timeout]")
def one_way_of_waiting() -> None:
    """A wait with a timeout returns at once, for scatter."""
    skip_wait(lambda work, timeout: bool(timeout) and is_of(work, "scatter"))


@fault("WORK-2[all_reduce-future]", "WORK-9[all_reduce_coalesced-float32]", "DDP-1[default]")
def no_future() -> None:
    """Works have no future."""

    @around(Work, "get_future")
    def get_future(good: Any, self: Work) -> None:
        raise RuntimeError("Work::getFuture not implemented")


@fault("WORK-2[reduce_scatter_tensor-callback]")
def future_completes_early() -> None:
    """The future of a reduce_scatter is complete from the start."""
    around(Work, "get_future")(lambda good, w: _completed(list(w.results)) if is_of(w, "reduce_scatter") else good(w))


@fault("WORK-7[all_reduce-before_wait]")
def future_holds_nothing() -> None:
    """A future completes with an empty list."""
    around(Work, "get_future")(lambda good, self: good(self).then(lambda _: []))


@fault("WORK-3[broadcast]")
def complete_only_after_wait() -> None:
    """is_completed() stays False until wait()."""
    around(Work, "wait")(lambda good, self, *args: vars(self).setdefault("waited", good(self, *args)))
    around(Work, "is_completed")(lambda good, self: "waited" in vars(self))


@fault("WORK-3[all_to_all]", "WORK-5[all_to_all]")
def always_complete() -> None:
    """is_completed() is True from the start."""
    disable(Work, "is_completed", result=True)


@fault("WORK-4[blocking]")
def barrier_does_not_block() -> None:
    """A barrier does nothing."""
    disable(Collectives, "barrier")


@fault("WORK-5[all_reduce]")
def async_call_blocks() -> None:
    """An asynchronous call returns only when it has finished."""

    around(Group, "issue")(lambda good, self, operation, async_op: good(self, operation, False))


@fault("WORK-6[reduce_scatter_tensor]", "REG-10[functional.all_reduce_coalesced]")
def every_wait_copies_back() -> None:
    """Each wait writes the result again."""

    @around(Work, "wait")
    def wait(good: Any, self: Any, *args: Any) -> bool:
        good(self, *args)
        saved = self.__dict__.setdefault("saved", [tensor.clone() for tensor in self.results])
        for tensor, values in zip(self.results, saved, strict=True):
            tensor.copy_(values)
        return True


@fault("LAY-6[all_reduce]")
def staged_result_waits_for_wait() -> None:
    """A strided output is copied back in wait(), which a future does not call."""
    copies: list[Callable[[], object]] = []
    around(requests, "deliver")(lambda good, flat, tensors, then: good(flat, tensors, copies.append))
    around(Work, "wait")(lambda good, *args: (good(*args), [copies.pop()() for _ in list(copies)])[0])


@fault("WORK-10[all_gather_into_tensor-reversed]")
def scratch_shared_by_operations() -> None:
    """all_gather copies its input, as it is issued, into one buffer that all operations use."""
    scratch: dict[torch.Size, torch.Tensor] = {}
    around(Collectives, "all_gather")(lambda good, *args: (time.sleep(0.05), good(*args)))

    @around(Requests, "all_gather")
    def all_gather(good: Any, self: Requests, outputs: Any, input: torch.Tensor) -> Any:
        return good(self, outputs, scratch.setdefault(input.shape, torch.empty_like(input)).copy_(input))


@fault("WORK-11[all_gather_into_tensor-async]")
def input_read_when_issued() -> None:
    """all_gather copies its input before earlier operations have written it."""
    around(Requests, "all_gather")(lambda good, self, outputs, input: good(self, outputs, input.clone()))


@fault("WORK-12[waited_on]")
def callbacks_on_the_progress_thread() -> None:
    """A future's callbacks run on the thread that runs the group's operations."""
    around(Callbacks, "promise")(lambda good, self, operation, complete, gates: operation.on_end(complete))


@fault("WORK-13[all_reduce-wait]")
def wait_holds_the_gil() -> None:
    """wait() blocks with the GIL held."""
    around(Work, "wait")(lambda good, self, *args: good(self, *args) if self.is_completed() else hold_the_gil())


@fault("GRP-3")
def one_queue_for_all_groups() -> None:
    """One operation at a time runs in a process."""
    lock = threading.Lock()
    around(Group, "issue")(lambda good, *args: (good(*args), time.sleep(0.05))[0])
    disable(HostExecutor, "_can_get_out", result=False)  # Helpers run them, so an asynchronous call still returns.

    @around(Runner, "start")
    def start(good: Any, self: Runner, operation: Any, waits: bool) -> None:
        with lock:
            good(self, operation, True)


@fault("GRP-4")
def communicator_belongs_to_one_thread() -> None:
    """A blocking call from another of the program's threads does nothing."""

    @around(Runner, "start")
    def start(good: Any, self: Runner, operation: Any, waits: bool) -> None:
        if not waits or is_helper() or threading.current_thread() is threading.main_thread():
            good(self, operation, waits)


@fault("GRP-1[alternate]", "GRP-2[disjoint]", "GRP-5", "GRP-6[two]", "GRP-7[halves]", since=(2, 9))
def subgroup_divides_by_the_world() -> None:
    """A sum in a subgroup is scaled as if the whole world had taken part."""

    @around(Collectives, "all_reduce")
    def all_reduce(good: Any, self: Collectives, tensor: torch.Tensor, op: Any) -> None:
        good(self, tensor, op)
        self._then(lambda: tensor.mul_(1 + torch.distributed.get_world_size() - self.size))


@fault("GRP-8[last]", since=(2, 9))
def split_needs_every_rank() -> None:
    """The members of a split meet in a barrier of its parent."""

    @around(Group, "split")
    def split(good: Any, self: Group, ranks: Any, context: Any) -> Any:
        if context is not None:
            torch.distributed.barrier()
        return good(self, ranks, context)


@fault("HOOK-1")
def completion_hook_fires_twice() -> None:
    """The completion hook is called twice for each work."""
    around(Completions, "_report")(lambda good, *args: (good(*args), good(*args)))
