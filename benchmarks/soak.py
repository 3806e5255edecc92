"""Run a plugin long enough for leaks and rare hangs to show: ``python benchmarks/soak.py [BACKEND]``.

It exits with 1 if a resource grows, a result is wrong, or a rank hangs.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _get_work_registry_size
from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from ranks import run_ranks

#: Pools of threads and of memory breathe by this much. A leak of 50 bytes an operation would exceed it.
ALLOWED_GROWTH = {"memory (KiB)": 8192, "descriptors": 0, "threads": 4, "registry entries": 0}


def resources() -> dict[str, int]:
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = (
        pages * os.sysconf("SC_PAGESIZE") // 1024,
        len(os.listdir("/proc/self/fd")),
        len(os.listdir("/proc/self/task")),
    )
    return dict(zip(ALLOWED_GROWTH, (*counts, _get_work_registry_size()), strict=True))


def operate(draw: random.Random, group: dist.ProcessGroup) -> None:
    """One operation of any kind, waited for in any way, and checked."""
    rank, size, count = group.rank(), group.size(), draw.choice((1, 7, 300, 5000))
    one, many, total = torch.full((count,), rank + 1.0), torch.full((size * count,), rank + 1.0), size * (size + 1) / 2
    ring = [
        dist.P2POp(dist.isend, one, (rank + 1) % size, group),
        dist.P2POp(dist.irecv, many[:count], (rank - 1) % size, group),
    ]
    function, arguments, result, expected = draw.choice(
        [
            (dist.all_reduce, (one,), one, total),
            (dist.all_reduce, (many[::2],), many[::2], total),
            (dist.broadcast, (one, size - 1), one, size),
            (dist.all_gather, (list(many.chunk(size)), one), many, size),
            (dist.reduce_scatter, (one, list(many.chunk(size))), one, total),
            (dist.all_to_all_single, (many, many.clone()), many, size),
            (None, (), many[:count], (rank - 1) % size + 1),
        ]
    )
    way = draw.choice(("blocking", "wait", "future", "registered", "wait_tensor"))
    if function is None:
        for work in dist.batch_isend_irecv(ring):
            work.wait()
    else:
        with (
            allow_inflight_collective_as_graph_input_ctx()
            if way in ("registered", "wait_tensor")
            else contextlib.nullcontext()
        ):
            work = function(*arguments, group=group, async_op=way != "blocking")
            if way == "wait_tensor":
                torch.ops._c10d_functional.wait_tensor(result)
            elif way == "future":
                work.get_future().then(lambda future: future.value()).wait()
            elif way != "blocking":
                work.wait()
    assert result[-1] == expected, (function, way)


def endure(rank: int, operations: int, cycles: int) -> dict[str, tuple[dict[str, int], dict[str, int]]]:
    draw = random.Random(0)

    def cycle() -> None:
        operate(draw, group := dist.new_group())
        dist.barrier()
        dist.destroy_process_group(group)

    figures = {}
    for name, step, count in (
        ("operations", lambda: operate(draw, dist.group.WORLD), operations),
        ("cycles", cycle, cycles),
    ):
        for _ in range(count // 20):
            step()
        before = resources()
        for _ in range(count):
            step()
        figures[f"{count} {name}"] = before, resources()
    return figures


def survive(rank: int, seed: int, victim: int, kills: bool) -> float:
    """Return the seconds from the victim's death or abort to this rank's error."""
    draw, world = random.Random(seed), dist.group.WORLD
    store = dist.distributed_c10d._get_default_store()

    def strike() -> None:
        store.set("struck", str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL) if kills else world.abort()

    dist.barrier()
    timer = threading.Timer(draw.uniform(0, 0.1), strike)
    if rank == victim:
        timer.start()
    try:
        while True:
            operate(draw, world)
    except RuntimeError:
        return time.monotonic() - float(store.get("struck"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", nargs="?", default="plug-gloo")
    for name, default in ("operations", 200_000), ("cycles", 200), ("failures", 100):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    grew = False
    for rank, figures in enumerate(
        run_ranks(endure, options.operations, options.cycles, backend=options.backend, deadline=3600)
    ):
        for name, (before, after) in figures.items():
            print(f"rank {rank}, {name}:", ", ".join(f"{key} {before[key]} -> {after[key]}" for key in before))
            grew |= any(after[key] - before[key] > allowed for key, allowed in ALLOWED_GROWTH.items())

    delays: dict[bool, list[float]] = {True: [], False: []}
    for seed in range(options.failures):
        victim, kills = seed % 3, bool(seed % 2)
        deaths = {victim: -signal.SIGKILL} if kills else {}
        results = run_ranks(
            survive, seed, victim, kills, size=3, backend=options.backend, deadline=30, exit_codes=deaths
        )
        delays[kills].append(max(delay for delay in results if delay is not None))
    for kills, found in delays.items():
        if found:
            print(f"{len(found)} {'kills' if kills else 'aborts'}: every survivor raised within {max(found):.2f} s")
    print("a resource grew" if grew else "no growth and no hang")
    return int(grew)


if __name__ == "__main__":
    sys.exit(main())
