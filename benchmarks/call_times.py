"""Calls of torch.distributed, and processes that take turns to measure their CPU time."""

from __future__ import annotations

import gc
import multiprocessing
import time
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives  # It adds Python kernels, which every process must have.

Call = Callable[[], object]
#: Run in a new process. It returns that process's groups by name, and their device.
Setup = Callable[[], tuple[Mapping[str, Any], str]]

RANKS = 2
IN_FLIGHT = 8
CALLS_IN_A_ROUND = 96
DEADLINE_SECONDS = 120

BLOCKING, ASYNC, FUTURE = "Blocking", "Asynchronous", "Future"
FUNCTIONAL, SEVERAL = "Functional", "Eight in flight"
MESSAGES = "send", "recv"


class Case(NamedTuple):
    operation: str
    way: str

    def bind(self, group: Any, device: str) -> Call:
        ones = partial(torch.ones, device=device)
        if self.way == BLOCKING:
            return plain_call(self.operation, group, ones, is_async=False)
        if self.way == FUNCTIONAL:
            return functional_call(self.operation, group.group_name, ones)
        starts = [plain_call(self.operation, group, ones, is_async=True) for _ in range(IN_FLIGHT)]
        start = starts[0]
        if self.way == ASYNC:
            return lambda: start().wait()
        if self.way == FUTURE:
            return lambda: start().get_future().wait()
        return lambda: [work.wait() for work in [start() for start in starts]]


def plain_call(operation: str, group: Any, ones: Any, *, is_async: bool) -> Callable[[], Any]:
    """The call has tensors of its own, with one element for each rank."""
    one, joined = ones(1), ones(RANKS)
    if operation in MESSAGES:
        return partial(getattr(dist, f"i{operation}" if is_async else operation), one, 1, group)
    blocks, others = ([ones(1) for _ in range(RANKS)] for _ in range(2))
    arguments = {
        "all_reduce": (one,),
        "broadcast": (one, 0),
        "reduce": (one, 0),
        "all_gather_single": (joined, one),
        "all_gather": (blocks, one),
        "reduce_scatter_single": (one, joined),
        "reduce_scatter": (one, blocks),
        "all_to_all_single": (joined, joined.clone()),
        "all_to_all": (blocks, others),
        "gather": (one, blocks, 0),
        "scatter": (one, blocks, 0),
        "barrier": (),
    }
    return partial(getattr(dist, operation), *arguments[operation], group=group, async_op=is_async)


def functional_call(operation: str, group_name: str, ones: Any) -> Call:
    one, joined, operators = ones(1), ones(RANKS), torch.ops._c10d_functional
    operator, *arguments = {
        "all_reduce": (operators.all_reduce_, one, "sum"),
        "broadcast": (operators.broadcast_, one, 0),
        "all_gather_single": (operators.all_gather_into_tensor, one, RANKS),
        "reduce_scatter_single": (operators.reduce_scatter_tensor, joined, "sum", RANKS),
        "all_to_all_single": (operators.all_to_all_single, joined, [1] * RANKS, [1] * RANKS),
    }[operation]
    start, wait = partial(operator.default, *arguments, group_name), operators.wait_tensor.default
    return lambda: wait(start())


def cpu_seconds(call: Call, repeats: int, clock: Callable[[], float]) -> float:
    for _ in range(repeats // 8 + 2):
        call()
    start = clock()
    for _ in range(repeats):
        call()
    return (clock() - start) / repeats


class Process:
    def __init__(self, setup: Setup, clock: Callable[[], float] = time.process_time) -> None:
        """The default clock counts every thread, since work that a helper does is not saved."""
        context = multiprocessing.get_context("fork")  # The same addresses and hash seed for all.
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._serve, args=(theirs, setup, clock), daemon=True)
        self._process.start()
        theirs.close()

    def _serve(self, pipe: Connection, setup: Setup, clock: Callable[[], float]) -> None:
        self._pipe.close()  # So that the child ends if its parent is killed.
        groups, device = setup()
        gc.freeze()  # A full collection would walk all of torch, and charge one call for it.
        calls: dict[tuple[str, Case], Call] = {}
        while True:
            backend, case = request = pipe.recv()
            if request not in calls:
                calls[request] = case.bind(groups[backend], device)
            seconds = cpu_seconds(calls[request], CALLS_IN_A_ROUND // (IN_FLIGHT if case.way == SEVERAL else 1), clock)
            if device != "cpu":
                torch.accelerator.synchronize()
            pipe.send(seconds)

    def time(self, backend: str, case: Case) -> float:
        self._pipe.send((backend, case))
        if not self._pipe.poll(DEADLINE_SECONDS):
            raise SystemExit(f"{backend} is stuck in {case}")
        return self._pipe.recv()

    def end(self) -> None:
        self._process.kill()
        self._process.join()
