"""What the workload clauses share: a small model, its training, and device meshes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..kit import oracle
from ..kit.compiling import DYNAMO
from ..kit.rank import Rank

#: For a clause's ``preload``. One list for all, since each new list costs a new set of ranks.
PARALLELISM = (
    *DYNAMO,
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
)
#: Ranks and the reference add the same float32 numbers in different orders.
TOLERANCE = 1e-5
#: A rank that could not be forked from a process with the modules loaded spends most of this on importing them.
DEADLINE = 120
WIDTH = 6
#: The roundings of a longer sum of random numbers can add up to more than the tolerance.
MOST_TERMS = 8


def random_tensor(rank: Rank, *shape: int, salt: int = 0) -> torch.Tensor:
    """On the CPU, and the same on every rank."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank.seed + salt))


def term_of(terms: torch.Tensor, member: int, ranks: int) -> torch.Tensor:
    """A rank's part of ``terms.sum(0)``. If the terms are fewer than the ranks, each element has other owners."""
    if len(terms) == ranks:
        return terms[member]
    turns = oracle.turns(terms.shape[1:], member, ranks, len(terms))
    return terms.gather(0, turns[None] % len(terms))[0] * (turns < len(terms))


class Block(torch.nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.up, self.down = torch.nn.Linear(WIDTH, hidden), torch.nn.Linear(hidden, WIDTH)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return self.down(self.up(batch).tanh())


def blocks(count: int, hidden: int, seed: int = 0) -> torch.nn.Sequential:
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(Block(hidden) for _ in range(count)))


def loss_of(output: torch.Tensor) -> torch.Tensor:
    return (output - 1).square().mean()


def descend(model: torch.nn.Module) -> None:
    """One step of gradient descent, long enough for a wrong gradient to show far above the tolerance."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.sub_(0.2 * parameter.grad)
    model.zero_grad()


def train(model: torch.nn.Module, batches: torch.Tensor) -> None:
    for batch in batches:
        loss_of(model(batch)).backward()
        descend(model)


def line_mesh(rank: Rank, group: dist.ProcessGroup | None = None) -> DeviceMesh:
    return _line_mesh(group or rank.world, rank.device.type)


def square_mesh(rank: Rank) -> DeviceMesh | None:
    """The first four ranks, two by two. None for the others, which have to call this too."""
    mesh = _square_mesh(rank.world, rank.device.type)
    return mesh if rank.index < 4 else None


# A mesh lives as long as its groups: DTensor caches by mesh, and would hand back one that was destroyed.


@functools.cache
def _line_mesh(group: dist.ProcessGroup, device: str) -> DeviceMesh:
    return DeviceMesh.from_group(group, device)


@functools.cache
def _square_mesh(world: dist.ProcessGroup, device: str) -> DeviceMesh:
    return DeviceMesh(device, [[0, 1], [2, 3]], mesh_dim_names=("outer", "inner"))


def shard_of(whole: torch.Tensor, mesh: DeviceMesh, placements: Any) -> torch.Tensor:
    """The part that this rank should hold, worked out without communication."""
    for dimension, placement in enumerate(placements):
        if placement.is_shard():
            size = whole.size(placement.dim)
            share = -(-size // mesh.size(dimension))
            start = min(size, share * mesh.get_local_rank(dimension))
            whole = whole.narrow(placement.dim, start, min(share, size - start))
    return whole


def expect_state(rank: Rank, when: str, state: Mapping[str, Any], reference: Mapping[str, torch.Tensor]) -> None:
    """Compare tensors and DTensors with the reference's whole tensors."""
    rank.expect_equal(f"the names of the tensors {when}", sorted(state), sorted(reference))
    for name, tensor in state.items():
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        rank.expect_tensor(f"{name} {when}", whole, reference[name], TOLERANCE)
