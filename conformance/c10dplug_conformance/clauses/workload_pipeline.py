"""Pipeline schedules, against the whole model in one process."""

from __future__ import annotations

import torch

from ..kit.rank import Rank
from ..model import MUST, clause, grid
from .workload_support import DEADLINE, PARALLELISM, TOLERANCE, WIDTH, blocks, random_tensor

#: Each schedule's class, and how many stages it gives a rank.
_SCHEDULES = {
    "gpipe": ("ScheduleGPipe", 1),
    "1f1b": ("Schedule1F1B", 1),
    "interleaved_1f1b": ("ScheduleInterleaved1F1B", 2),
}


class _Residual(torch.nn.Module):
    def __init__(self, block: torch.nn.Module, scale: float) -> None:
        super().__init__()
        self.block, self.scale = block, scale

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return batch + self.scale * self.block(batch)


def stages_of(depth: int) -> torch.nn.Sequential:
    """Through some eighty plain blocks, the gradient would underflow."""
    plain = list(blocks(depth, WIDTH))
    return torch.nn.Sequential(*plain[:16], *(_Residual(block, 1 / depth) for block in plain[16:]))


def _summed_loss(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (output - target).square().sum()


@clause(
    "PIPE-1",
    MUST,
    rule="A pipeline schedule gives the output and the gradients that one process gets from the whole model.",
    why="Neighbours send and receive in one batch, in both directions, with several messages in flight.",
    fix="Let every operation of a batch make progress together, and keep the messages between two ranks in order.",
    needs=["p2p"],
    cases=grid(schedule=_SCHEDULES),
    ranks=2,
    preload=PARALLELISM,
    quick=1,
    deadline=DEADLINE,
)
def pipelines(rank: Rank, schedule: str) -> None:
    from torch.distributed import pipelining

    name, per_rank = _SCHEDULES[schedule]
    depth, microbatches = per_rank * rank.size, 2 * rank.size
    reference, model = stages_of(depth), stages_of(depth).to(rank.device)
    batch, target = random_tensor(rank, 2, 2 * microbatches, WIDTH)
    expected = reference(batch)
    _summed_loss(expected, target).backward()

    own = range(rank.index, depth, rank.size)
    stages = [pipelining.PipelineStage(model[index], index, depth, rank.device, group=rank.world) for index in own]
    runner = getattr(pipelining, name)(
        stages if per_rank > 1 else stages[0], microbatches, loss_fn=_summed_loss, scale_grads=False
    )
    inputs = [batch.to(rank.device)] if rank.index == 0 else []
    output = runner.step(*inputs, target=target.to(rank.device) if rank.is_last else None)

    if rank.is_last:
        rank.expect_tensor("the last stage's output", output, expected, TOLERANCE)
    for index in own:
        for (label, ours), theirs in zip(model[index].named_parameters(), reference[index].parameters(), strict=True):
            assert ours.grad is not None and theirs.grad is not None
            # Gradients shrink from stage to stage, so the tolerance follows their size.
            tolerance = 10 * TOLERANCE * float(theirs.grad.abs().max())
            rank.expect_tensor(f"the gradient of stage {index}'s {label}", ours.grad, theirs.grad, tolerance)
