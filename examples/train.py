"""Train one model with DDP and with FSDP2, and compare each with the same training in a single process.

torchrun --nproc-per-node 2 examples/train.py [BACKEND]
"""

from __future__ import annotations

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel


def make_model() -> torch.nn.Sequential:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))


def train(model: torch.nn.Module, batches: torch.Tensor) -> torch.Tensor:
    """Return the trained parameters, in one vector."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for batch in batches:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch.sum(-1, keepdim=True)).backward()
        optimizer.step()
    whole = (each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters())
    return torch.cat([each.detach().flatten() for each in whole])


def main() -> None:
    dist.init_process_group(sys.argv[1] if len(sys.argv) > 1 else "plug-gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    batches = torch.randn(20, size, 16, 8, generator=torch.Generator().manual_seed(1))
    expected = train(make_model(), batches)

    sharded = make_model()
    fully_shard(sharded, mesh=init_device_mesh("cpu", (size,)))
    for name, model in ("DDP", DistributedDataParallel(make_model())), ("FSDP2", sharded):
        torch.testing.assert_close(train(model, batches[:, rank]), expected)
        if rank == 0:
            print(f"{name} on {dist.get_backend()} with {size} ranks matches a single process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
