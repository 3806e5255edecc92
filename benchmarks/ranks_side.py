"""The measurements that `c10dplug bench` does not make. Every rank runs one, and rank 0 writes its result as JSON."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from contestants import Mpich

from c10dplug.bench.calls import measure_calls
from c10dplug.bench.contestant import TorchContestant
from c10dplug.bench.measure import Peers, interleave, measure
from c10dplug.bench.plan import ALLOCATOR_SUFFIX, Plan, format_size
from c10dplug_conformance.kit.rank import Rank

TIMEOUT = timedelta(minutes=5)


def training(peers: Peers, rounds: int) -> dict[str, Any]:
    import steps  # It takes seconds, which the other measurements need not pay.

    backends = contestants("gloo", "plug-gloo", "plug-shm")
    tensor = torch.ones(40 << 20)
    large = [functools.partial(dist.all_reduce, tensor, group=each.group) for each in backends]
    extra = [max(peers.exchange(extra_memory(call))) for call in large]  # On first use.

    seconds = {}
    for name, make, iterations in (
        ("DDP step", steps.ddp, 3),
        ("FSDP2 step", steps.fsdp2, 2),
        ("Two-stage pipeline step", steps.pipeline, 4),
        ("Tensor-parallel decoding step", steps.decoding, 10),
    ):
        made = [make(each.name) for each in backends]
        plan = Plan(warmup=2, iterations=iterations, rounds=rounds)  # A fixed count, so that all train equally far.
        seconds[name] = interleave(plan, backends, [step.run for step in made], peers)
        stock = made[0].result()
        for backend, step in zip(backends, made, strict=True):
            if not (step.result() - stock).norm() < 1e-4 * stock.norm():
                raise SystemExit(f"{name}: the result on {backend.name} differs from stock Gloo's")
    seconds["160 MiB all-reduce"] = interleave(Plan(warmup=0, iterations=1, rounds=rounds), backends, large, peers)
    return {"seconds": seconds, "extra_kib": extra}


def mpich(peers: Peers, rounds: int) -> dict[str, Any]:
    rivals = [*contestants("gloo", "plug-shm", "plug-shm+allocator"), Mpich()]
    sizes = 4, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20
    plan = Plan(sizes=sizes, calls=("ping_pong_1MiB",), rounds=rounds)
    return {
        "rows": [row.as_json() for row in measure(plan, rivals, peers)],
        "calls": [row.as_json() for row in measure_calls(plan, rivals, peers)],
    }


def symmetric(peers: Peers, rounds: int) -> dict[str, Any]:
    from torch.distributed import _symmetric_memory

    plain, allocating = contestants("plug-shm", "plug-shm+allocator")
    operators, names, seconds = torch.ops.symm_mem, ("sum", plain.group.group_name), {}
    for size in 4, 64 << 10, 1 << 20, 16 << 20:
        tensors = [each.allocate(size // 4, torch.float32) for each in (plain, allocating)]
        tensors += [_symmetric_memory.empty(size // 4) for _ in range(2)]
        results = [*tensors[:2], torch.empty(size // 4), tensors[3]]
        calls = [
            functools.partial(dist.all_reduce, tensors[0], group=plain.group),
            functools.partial(dist.all_reduce, tensors[1], group=allocating.group),
            functools.partial(operators.one_shot_all_reduce_out, tensors[2], *names, results[2]),
            functools.partial(operators.two_shot_all_reduce_, tensors[3], *names),
        ]
        for tensor, call, result in zip(tensors, calls, results, strict=True):
            tensor.fill_(peers.rank + 1)
            call()
            if not result.eq(sum(range(peers.size + 1))).all():
                raise SystemExit(f"{call.func} is wrong at {size} bytes")
            tensor.zero_()
        seconds[format_size(size)] = interleave(Plan(rounds=rounds), [plain] * len(calls), calls, peers)
    return seconds


def contestants(*names: str) -> Sequence[TorchContestant]:
    groups = [dist.new_group(backend=name.removesuffix(ALLOCATOR_SUFFIX), timeout=TIMEOUT) for name in names]
    return [TorchContestant(name, group, torch.device("cpu")) for name, group in zip(names, groups, strict=True)]


def extra_memory(call: Callable[[], object]) -> int:
    """Return the KiB by which the resident set peaks above its size before the call."""

    def kibibytes(field: str) -> int:
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = kibibytes("VmRSS")
    call()
    return kibibytes("VmHWM") - before


def main(rank: Rank, name: str, rounds: int) -> dict[str, Any]:
    rank.keep(store := rank.new_store())
    dist.init_process_group("gloo", store=store, rank=rank.index, world_size=rank.size, timeout=TIMEOUT)
    measurement = {"training": training, "mpich": mpich, "symmetric": symmetric}[name]
    found = measurement(Peers(store, rank.index, rank.size), rounds)
    dist.barrier()
    dist.destroy_process_group()
    return found
