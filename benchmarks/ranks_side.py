"""The measurements that `c10dplug bench` does not make. Each rank runs this under mpiexec, and rank 0 writes JSON."""

from __future__ import annotations

import functools
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from contestants import Mpich
from mpi4py import MPI
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from c10dplug.bench.contestant import TorchContestant
from c10dplug.bench.measure import Peers, interleave, measure
from c10dplug.bench.plan import Plan

BACKENDS = "gloo", "plug-gloo", "plug-shm"
CPU = torch.device("cpu")


def training_step(style: str, group: dist.ProcessGroup) -> Callable[[], None]:
    """Four layers of 1024 by 1024, which is 16 MiB of gradients, on batches of 16."""
    torch.manual_seed(0)
    model: Any = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
    if style == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=group, bucket_cap_mb=4)
    else:
        mesh = DeviceMesh.from_group(group, "cpu")
        for module in *model, model:
            fully_shard(module, mesh=mesh)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(16, 1024)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def extra_memory(call: Callable[[], object]) -> int:
    """Return the KiB by which the resident set peaks above its size before the call."""

    def kibibytes(field: str) -> int:
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = kibibytes("VmRSS")
    call()
    return kibibytes("VmHWM") - before


def main(folder: Path) -> None:
    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    peers = Peers(store, rank, size)

    def contestants(*names: str) -> list[TorchContestant]:
        return [TorchContestant(name, dist.new_group(backend=name.removesuffix("+allocator")), CPU) for name in names]

    results: dict[str, Any] = {}
    large, tensor = contestants(*BACKENDS), torch.ones(40 << 20)
    calls = [functools.partial(dist.all_reduce, tensor, group=each.group) for each in large]
    results["extra_kib"] = [max(peers.exchange(extra_memory(call))) for call in calls]  # On first use.
    results["160 MiB all-reduce"] = interleave(Plan(sizes=(), warmup=1, iterations=2), large, calls, peers)

    for style in "DDP", "FSDP2":
        steps = [training_step(style, each.group) for each in large]
        results[f"{style} step"] = interleave(Plan(sizes=(), warmup=3, iterations=4), large, steps, peers)

    idle = contestants("hand-written", "idle")
    calls = [functools.partial(dist.all_reduce, torch.ones(1), group=each.group) for each in idle]
    results["idle"] = interleave(Plan(sizes=(), warmup=1000, rounds=41), idle, calls, peers)

    rivals = [*contestants("gloo", "plug-shm", "plug-shm+allocator"), Mpich()]
    plan = Plan(sizes=(4, 64 << 10, 1 << 20, 16 << 20), rounds=21)
    results["shm"] = [row.as_json() for row in measure(plan, rivals, peers)]
    if rank == 0:
        (folder / "results.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
