"""Bytes over the links between hosts, and time. `measure` starts this file on every rank of a cluster."""

from __future__ import annotations

import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[1]))
from cluster import INTERFACE, Cluster

BACKENDS = "gloo", "plug-gloo", "plug-hybrid"
STEPS = {"ddp": "DDP step", "fsdp2": "FSDP2 step"}
#: Each takes the group, the message, a rank's block of it, and room for another message.
COLLECTIVES: dict[str, Callable[..., object]] = {
    "all_reduce": lambda group, whole, _, __: dist.all_reduce(whole, group=group),
    "broadcast": lambda group, whole, _, __: dist.broadcast(whole, 0, group),
    "reduce": lambda group, whole, _, __: dist.reduce(whole, 0, group=group),
    "all_gather": lambda group, whole, part, _: dist.all_gather_single(whole, part, group),
    "reduce_scatter": lambda group, whole, part, _: dist.reduce_scatter_single(part, whole, group=group),
    "all_to_all": lambda group, whole, _, other: dist.all_to_all_single(other, whole, group=group),
    "gather": lambda group, whole, part, _: dist.gather(part, _on_root(whole), 0, group),
    "scatter": lambda group, whole, part, _: dist.scatter(part, _on_root(whole), 0, group),
    "barrier": lambda group, *_: dist.barrier(group),
}


class Cell(NamedTuple):
    call: str
    nbytes: int = 0  # Of the whole message. It is rounded up to a float32 for each rank.
    repeats: int = 1


class Cost(NamedTuple):
    sent: float  # By the busiest host in one call, with the headers of TCP and of the library.
    seconds: float


def measure(
    cluster: Cluster, ranks: Sequence[int], cells: Sequence[Cell], rounds: int, folder: Path
) -> dict[Cell, dict[str, Cost]]:
    """The hosts have to share `folder`. Each figure is the median of the rounds, in which the backends take turns."""
    with tempfile.TemporaryDirectory(dir=folder) as own:
        for status, output in cluster.torchrun(ranks, __file__, own, rounds, json.dumps(cells)):
            if status:
                raise RuntimeError(f"the measurement ended with status {status}:\n{output[-6000:]}")
        by_rank = [json.loads(Path(own, str(rank)).read_text()) for rank in range(sum(ranks))]
    medians = iter(torch.tensor(by_rank, dtype=torch.float64).amax(0).median(1).values.tolist())
    return {cell: {backend: Cost(*next(medians)) for backend in BACKENDS} for cell in cells}


def _on_root(whole: torch.Tensor) -> list[torch.Tensor] | None:
    return None if dist.get_rank() else list(whole.chunk(dist.get_world_size()))


def _call_of(cell: Cell, backend: str, group: Any) -> Callable[[], object]:
    if cell.call in STEPS:
        import steps  # It takes seconds.

        return getattr(steps, cell.call)(backend).run
    part = torch.zeros(max(1, -(-cell.nbytes // 4 // group.size())))
    whole, other = (torch.zeros(part.numel() * group.size()) for _ in range(2))
    return lambda: COLLECTIVES[cell.call](group, whole, part, other)


def _as_a_rank(folder: Path, rounds: int, cells: Sequence[Cell]) -> None:
    dist.init_process_group("gloo")
    groups = {backend: dist.new_group(backend=backend) for backend in BACKENDS}
    counter = Path(f"/sys/class/net/{INTERFACE}/statistics/tx_bytes")
    meetings = itertools.count()

    def meet() -> float:
        """Through files, which costs the link nothing. Return when the last rank came."""
        (place := folder / f"meeting-{next(meetings)}").mkdir(exist_ok=True)
        (place / f"{dist.get_rank()} {time.monotonic()}").touch()
        while len(names := list(place.iterdir())) < dist.get_world_size():
            time.sleep(0.002)
        return max(float(name.name.split()[1]) for name in names)

    def cost_of(call: Callable[[], object], repeats: int) -> Cost:
        meet()
        before, start = int(counter.read_text()), meet()
        for _ in range(repeats):
            call()
        end = meet()
        sent = int(counter.read_text()) - before
        meet()  # Or a neighbour's next call would count.
        return Cost(sent / repeats, (end - start) / repeats)

    costs: list[Sequence[Cost]] = []
    for cell in cells:
        calls = [_call_of(cell, *each) for each in groups.items()]
        for call in calls * (2 if cell.call == "ddp" else 1):  # DDP agrees on its buckets in its second step.
            call()
        costs += zip(*([cost_of(call, cell.repeats) for call in calls] for _ in range(rounds)), strict=True)
    (folder / str(dist.get_rank())).write_text(json.dumps(costs))
    dist.destroy_process_group()


if __name__ == "__main__":
    _as_a_rank(Path(sys.argv[1]), int(sys.argv[2]), [Cell(*cell) for cell in json.loads(sys.argv[3])])
