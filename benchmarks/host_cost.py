"""Print the CPU time of calls to a plugin that does nothing, over that of torch's C++ backend `fake`.

The baseline is timed in a process that has never had a plugin's group, so nothing of torch is patched there. That
process and the one with the plugins take turns on one core. A third is only their second rank, and sleeps.
"""

from __future__ import annotations

import argparse
import math
import os
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401  # Registers `fake`.
from call_times import ASYNC, BLOCKING, FUNCTIONAL, MESSAGES, RANKS, SEVERAL, Case, Process
from idle import register_idle_plugins
from tables import judged, table

WAYS = BLOCKING, ASYNC, FUNCTIONAL, SEVERAL
TARGETS = {BLOCKING: 2.0, ASYNC: 2.9, FUNCTIONAL: 3.4, SEVERAL: 6.0}
MESSAGE_TARGET, FOREIGN_TARGET = 3.2, 1.08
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


def exists(case: Case) -> bool:
    return case.way != FUNCTIONAL or case.operation in FUNCTIONAL_FORMS


def target_of(case: Case) -> float:
    return MESSAGE_TARGET if case.operation in MESSAGES and case.way != SEVERAL else TARGETS[case.way]


def set_up(store: str, rank: int, plugins: Sequence[str]) -> tuple[dict[str, Any], str]:
    register_idle_plugins()
    dist.init_process_group("fake", rank=rank, world_size=RANKS, store=dist.FileStore(store, -1))
    return {name: dist.new_group(backend=name) for name in ("fake", *plugins)}, "cpu"


def measure(cases: Sequence[Case], rounds: int) -> dict[tuple[str, Case], float]:
    """Return the least time of each case on the baseline, on the plugins, and on `fake` beside them."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    least: dict[tuple[str, Case], float] = {}
    with tempfile.TemporaryDirectory() as folder:
        clean = Process(partial(set_up, f"{folder}/clean", 0, ()))
        patched, peer = (Process(partial(set_up, f"{folder}/patched", rank, list(PLUGINS))) for rank in range(RANKS))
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
            targets = target_of(case), target_of(case), None if needs_helper else target_of(case)
            cells = [ratio(plugin, case, target) for plugin, target in zip(PLUGINS, targets, strict=True)]
            rows.append([name, baseline(case), f"{target_of(case):.1f}", *cells, ratio("fake", case, FOREIGN_TARGET)])
    headings = "Call", "`fake` (µs)", "Target", *PLUGINS.values(), f"`fake` beside them (target {FOREIGN_TARGET})"
    table("A plugin that does nothing", headings, rows)

    rows = []
    for operation in operations:
        cases = [Case(operation, way) for way in WAYS]
        cells = [f"{ratio('idle-handles', c, target_of(c))} ({baseline(c)} µs)" if exists(c) else "" for c in cases]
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
    cases = [case for operation in operations for way in WAYS if exists(case := Case(operation, way))]
    report(measure(cases, options.rounds), operations)


if __name__ == "__main__":
    main()
