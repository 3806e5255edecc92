"""Print the CPU time of calls to a plugin that does nothing, over that of torch's C++ backend `fake`.

The baseline is timed in a process that has never had a plugin's group, so nothing of torch is patched there. That
process and the one with the plugins take turns on one core. A third is only their second rank, and sleeps.
"""

from __future__ import annotations

import argparse
import gc
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives  # It adds Python kernels, which both processes must have.
import torch.testing._internal.distributed.fake_pg  # Registers `fake`.
from idle import register_idle_plugins
from tables import judged, table

Call = Callable[[], object]

RANKS = 2
IN_FLIGHT = 8
CALLS_IN_A_ROUND = 96
DEADLINE_SECONDS = 120

BLOCKING, ASYNC, FUNCTIONAL, SEVERAL = WAYS = "Blocking", "Asynchronous", "Functional", "Eight in flight"
TARGETS = {BLOCKING: 2.0, ASYNC: 2.9, FUNCTIONAL: 3.4, SEVERAL: 6.0}
MESSAGE_TARGET, FOREIGN_TARGET = 3.2, 1.08
MESSAGES = "send", "recv"
FUNCTIONAL_FORMS = "all_reduce", "broadcast", "all_gather_single", "reduce_scatter_single", "all_to_all_single"
OPERATIONS = *FUNCTIONAL_FORMS, "reduce", "all_gather", "reduce_scatter", "all_to_all", "gather", "scatter", "barrier"

#: The cases that every backend gets. The others are timed on the hooks that return a handle.
HEADLINES = {
    "Blocking `all_reduce`": ("all_reduce", BLOCKING),
    "Asynchronous, and `wait`": ("all_reduce", ASYNC),
    "Functional, and `wait_tensor`": ("all_reduce", FUNCTIONAL),
    "`send`": ("send", BLOCKING),
    "Eight in flight": ("all_reduce", SEVERAL),
}
PLUGINS = {
    "idle-handles": "Hooks that return a handle",
    "idle-finished": "Hooks that return `FINISHED`",
    "idle-blocking": "Blocking hooks",
}


class Case(NamedTuple):
    operation: str
    way: str

    @property
    def exists(self) -> bool:
        return self.way != FUNCTIONAL or self.operation in FUNCTIONAL_FORMS

    @property
    def target(self) -> float:
        return MESSAGE_TARGET if self.operation in MESSAGES and self.way != SEVERAL else TARGETS[self.way]

    def bind(self, group: Any) -> Call:
        if self.way == BLOCKING:
            return plain_call(self.operation, group, is_async=False)
        if self.way == FUNCTIONAL:
            return functional_call(self.operation, group.group_name)
        if self.way == ASYNC:
            start = plain_call(self.operation, group, is_async=True)
            return lambda: start().wait()
        starts = [plain_call(self.operation, group, is_async=True) for _ in range(IN_FLIGHT)]
        return lambda: [work.wait() for work in [start() for start in starts]]


def plain_call(operation: str, group: Any, *, is_async: bool) -> Callable[[], Any]:
    """The call has tensors of its own, with one element for each rank."""
    one, joined = torch.ones(1), torch.ones(RANKS)
    if operation in MESSAGES:
        return partial(getattr(dist, f"i{operation}" if is_async else operation), one, 1, group)
    blocks, others = ([torch.ones(1) for _ in range(RANKS)] for _ in range(2))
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


def functional_call(operation: str, group_name: str) -> Call:
    one, joined, operators = torch.ones(1), torch.ones(RANKS), torch.ops._c10d_functional
    operator, *arguments = {
        "all_reduce": (operators.all_reduce_, one, "sum"),
        "broadcast": (operators.broadcast_, one, 0),
        "all_gather_single": (operators.all_gather_into_tensor, one, RANKS),
        "reduce_scatter_single": (operators.reduce_scatter_tensor, joined, "sum", RANKS),
        "all_to_all_single": (operators.all_to_all_single, joined, [1] * RANKS, [1] * RANKS),
    }[operation]
    start, wait = partial(operator.default, *arguments, group_name), operators.wait_tensor.default
    return lambda: wait(start())


def cpu_seconds(call: Call, repeats: int) -> float:
    """Count every thread, since work that a helper does is not saved."""
    for _ in range(repeats // 8 + 2):
        call()
    start = time.process_time()
    for _ in range(repeats):
        call()
    return (time.process_time() - start) / repeats


def serve(pipe: Connection, store: str, rank: int, plugins: Sequence[str]) -> None:
    register_idle_plugins()
    dist.init_process_group("fake", rank=rank, world_size=RANKS, store=dist.FileStore(store, -1))
    groups = {name: dist.new_group(backend=name) for name in ("fake", *plugins)}
    gc.freeze()  # A full collection would walk all of torch, and charge one call for it.
    calls: dict[tuple[str, Case], Call] = {}
    while True:
        backend, case = request = pipe.recv()
        if request not in calls:
            calls[request] = case.bind(groups[backend])
        pipe.send(cpu_seconds(calls[request], CALLS_IN_A_ROUND // (IN_FLIGHT if case.way == SEVERAL else 1)))


class Process:
    def __init__(self, store: str, rank: int, plugins: Sequence[str]) -> None:
        context = multiprocessing.get_context("fork")  # The same addresses and hash seed for all.
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._serve, args=(theirs, store, rank, plugins), daemon=True)
        self._process.start()
        theirs.close()

    def _serve(self, *arguments: Any) -> None:
        self._pipe.close()  # So that the child ends if its parent is killed.
        serve(*arguments)

    def time(self, backend: str, case: Case) -> float:
        self._pipe.send((backend, case))
        if not self._pipe.poll(DEADLINE_SECONDS):
            raise SystemExit(f"{backend} is stuck in {case}")
        return self._pipe.recv()

    def end(self) -> None:
        self._process.kill()
        self._process.join()


def measure(cases: Sequence[Case], rounds: int) -> dict[tuple[str, Case], float]:
    """Return the least time of each case on the baseline, on the plugins, and on `fake` beside them."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    least: dict[tuple[str, Case], float] = {}
    with tempfile.TemporaryDirectory() as folder:
        clean = Process(f"{folder}/clean", 0, ())
        patched, peer = (Process(f"{folder}/patched", rank, list(PLUGINS)) for rank in range(RANKS))
        try:
            for case in [*cases] * rounds:
                times = {"baseline": clean.time("fake", case)}
                for backend in ("fake", *PLUGINS) if case in HEADLINES.values() else ("idle-handles",):
                    times[backend] = patched.time(backend, case)
                for backend, seconds in times.items():
                    least[backend, case] = min(seconds, least.get((backend, case), math.inf))
        finally:
            for process in clean, patched, peer:
                process.end()
    return least


def report(least: dict[tuple[str, Case], float], operations: Sequence[str]) -> None:
    def ratio(backend: str, case: Case, target: float | None) -> str:
        return judged(least[backend, case] / least["baseline", case], target)

    def baseline(case: Case) -> str:
        return f"{least['baseline', case] * 1e6:.1f}"

    rows = []
    for name, fields in HEADLINES.items():
        if (case := Case(*fields)).operation in operations:
            needs_helper = case.way != BLOCKING  # On blocking hooks, for which no target is set then.
            targets = case.target, case.target, None if needs_helper else case.target
            cells = [ratio(plugin, case, target) for plugin, target in zip(PLUGINS, targets, strict=True)]
            rows.append([name, baseline(case), f"{case.target:.1f}", *cells, ratio("fake", case, FOREIGN_TARGET)])
    headings = "Call", "`fake` (µs)", "Target", *PLUGINS.values(), f"`fake` beside them (target {FOREIGN_TARGET})"
    table("A plugin that does nothing", headings, rows)

    rows = []
    for operation in operations:
        cases = [Case(operation, way) for way in WAYS]
        cells = [f"{ratio('idle-handles', c, c.target)} ({baseline(c)} µs)" if c.exists else "" for c in cases]
        rows.append([f"`{operation}`", *cells])
    table("Every operation", ["Operation", *(f"{way} (target {TARGETS[way]:.1f})" for way in WAYS)], rows)


def main() -> None:
    everything = *OPERATIONS, *MESSAGES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=everything, help="an operation to time (default: all)")
    parser.add_argument("--rounds", type=int, default=25, metavar="N", help="turns of each case (default: 25)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    operations = options.only or everything
    cases = [case for operation in operations for way in WAYS if (case := Case(operation, way)).exists]
    report(measure(cases, options.rounds), operations)


if __name__ == "__main__":
    main()
