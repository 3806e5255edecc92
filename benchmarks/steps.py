"""Steps of training and inference. Every backend gets the same weights and data, so their results can be compared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional


class Step(NamedTuple):
    run: Callable[[], object]

    result: Callable[[], torch.Tensor]
    """Returns something of the last run that depends on the other ranks."""


def ddp(backend: str) -> Step:
    """Four layers of 1024 by 1024, which is 16 MiB of gradients, on batches of 16."""
    layers = _layers(4, 1024, seed=0)
    group = dist.new_group(backend=backend)
    model = torch.nn.parallel.DistributedDataParallel(layers, process_group=group, bucket_cap_mb=4)
    return Step(_trainer(model), lambda: layers[0].weight.grad)


def fsdp2(backend: str) -> Step:
    """The same, with each layer sharded."""
    layers = _layers(4, 1024, seed=0)
    mesh = DeviceMesh.from_group(dist.new_group(backend=backend), "cpu")
    for module in *layers, layers:
        fully_shard(module, mesh=mesh)
    return Step(_trainer(layers), lambda: layers[0].weight.grad.to_local())


def pipeline(backend: str) -> Step:
    """Two stages of two layers of 256 by 256, with eight microbatches of 16. Each pair of ranks is one pipeline."""
    group, _ = dist.new_subgroups(2, backend=backend)
    position = group.rank()
    layers = _layers(2, 256, seed=position)
    stage = PipelineStage(layers, position, 2, torch.device("cpu"), group=group)
    schedule = Schedule1F1B(stage, n_microbatches=8, loss_fn=functional.mse_loss)
    optimizer, batch = torch.optim.SGD(layers.parameters(), lr=1e-3), torch.randn(8 * 16, 256)

    def run() -> None:
        optimizer.zero_grad()
        if position == 0:
            schedule.step(batch)
        else:
            schedule.step(target=batch)
        optimizer.step()

    return Step(run, lambda: layers[0].weight.grad)


def decoding(backend: str) -> Step:
    """One token through eight transformer layers of width 256 and 128 cached tokens, with heads and MLPs sharded.

    That is two blocking all-reduces of 1 KiB for each layer, and an all-gather of 4096 logits.
    """
    group, ranks, width, head = dist.new_group(backend=backend), dist.get_world_size(), 256, 32
    shard = width // ranks
    torch.manual_seed(0)
    token, logits = torch.randn(1, width), torch.empty(4096)
    torch.manual_seed(1 + dist.get_rank())

    def weights(inputs: int, outputs: int) -> torch.Tensor:
        return torch.randn(inputs, outputs) / inputs**0.5

    shapes = (width, 3 * shard), (shard, width), (width, 4 * shard), (4 * shard, width)
    layers = [(*(weights(*shape) for shape in shapes), torch.randn(2, shard // head, 128, head)) for _ in range(8)]
    vocabulary = weights(width, len(logits) // ranks)

    def summed(part: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(part, group=group)
        return part

    def run() -> None:
        state = token
        for attention_in, attention_out, up, down, cache in layers:
            projected = (functional.rms_norm(state, [width]) @ attention_in).view(3, -1, 1, head)
            cache[:, :, -1:] = projected[1:]
            attended = functional.scaled_dot_product_attention(projected[0], *cache)
            state = state + summed(attended.view(1, shard) @ attention_out)
            state = state + summed(functional.gelu(functional.rms_norm(state, [width]) @ up) @ down)
        dist.all_gather_single(logits, (state @ vocabulary)[0], group=group)

    return Step(run, lambda: logits)


def _layers(count: int, width: int, seed: int) -> Any:
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(count)))


def _trainer(model: Any) -> Callable[[], None]:
    torch.manual_seed(dist.get_rank())
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(16, 1024)

    def run() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return run
