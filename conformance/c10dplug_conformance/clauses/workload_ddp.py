"""DistributedDataParallel, against the same training in one process."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..kit.rank import Rank
from ..model import MUST, Choice, clause, grid
from .workload_support import DEADLINE, PARALLELISM, WIDTH, blocks, descend, expect_state, loss_of, random_tensor

_STEPS = 4
_OPTIONS: dict[str, dict[str, Any]] = {
    "small_buckets": {"bucket_cap_mb": 1e-4},
    "bucket_views": {"gradient_as_bucket_view": True},
    "unused_parameters": {"find_unused_parameters": True},
    "static_graph": {"static_graph": True},
}


class Model(torch.nn.Module):
    """Its parameters and its buffer depend on the seed."""

    scale: torch.Tensor

    def __init__(self, seed: int, with_unused: bool) -> None:
        super().__init__()
        self.layers = blocks(2, 16, seed)
        self.unused = torch.nn.Linear(2, 2) if with_unused else None
        self.register_buffer("scale", torch.rand(WIDTH) + 0.5)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return loss_of(self.layers(batch) * self.scale)


def _train(model: torch.nn.Module, batches: torch.Tensor, accumulate: bool) -> None:
    for step, batch in enumerate(batches):
        skip = accumulate and step % 2 == 0
        with model.no_sync() if skip and isinstance(model, DistributedDataParallel) else contextlib.nullcontext():
            model(batch).backward()
        if not skip:
            descend(model)


@clause(
    "DDP-1",
    MUST,
    rule="Training with DistributedDataParallel gives the parameters that one process gets from all the data.",
    why="It is the commonest use of a backend, and calls it from C++ and from autograd's thread.",
    fix="DDP needs all_gather, broadcast and all_reduce, on int32 and int64 too, and futures that hold the outputs.",
    cases=grid(setup=("default", *_OPTIONS, "no_sync", "python_hook", Choice("subgroup", ranks=3))),
    preload=PARALLELISM,
    quick=1,
    deadline=DEADLINE,
)
def trains(rank: Rank, setup: str) -> None:
    group = rank.subgroup(rank.size - 1) if setup == "subgroup" else rank.world
    if group is None:
        return
    # Every rank starts from other values, so that DDP has to broadcast those of the group's first rank.
    reference, own = (Model(seed, setup == "unused_parameters") for seed in (0, group.rank()))
    model = DistributedDataParallel(own.to(rank.device), process_group=group, **_OPTIONS.get(setup, {}))
    if setup == "python_hook":
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        model.register_comm_hook(group, allreduce_hook)
    batches = random_tensor(rank, _STEPS, group.size(), 5, WIDTH)
    _train(reference, batches, setup == "no_sync")
    _train(model, batches[:, group.rank()].to(rank.device), setup == "no_sync")
    expect_state(rank, f"after {_STEPS} steps", model.module.state_dict(), reference.state_dict())
