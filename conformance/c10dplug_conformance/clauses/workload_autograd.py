"""Gradients through collectives, and collectives inside compiled graphs, against the same arithmetic in one process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..kit import internals, oracle
from ..kit.compiling import COMPILER
from ..kit.rank import Rank
from ..model import MUST, clause, grid
from .workload_sharding import tensor_parallel
from .workload_support import (
    DEADLINE,
    MOST_TERMS,
    PARALLELISM,
    TOLERANCE,
    WIDTH,
    blocks,
    expect_state,
    line_mesh,
    random_tensor,
    train,
)

#: What each collective does, as a function from all ranks' inputs to all ranks' outputs. Both are indexed by rank,
#: then by the peer whose share a row is. The last rank is the root.
_MEANING: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "all_reduce": lambda inputs: inputs.sum(0).expand_as(inputs),
    "broadcast": lambda inputs: inputs[-1].expand_as(inputs),
    "all_gather": lambda inputs: inputs.flatten(0, 1).expand(len(inputs), -1, -1),
    "reduce_scatter": lambda inputs: inputs.sum(0).unsqueeze(1),
    "all_to_all": lambda inputs: inputs.transpose(0, 1),
}


def inputs_and_weights(rank: Rank, op: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Of all ranks. The forward pass may add up the inputs, and the backward pass the outputs' weights."""

    def thinned(of_all: torch.Tensor, is_summed: bool) -> torch.Tensor:
        most = MOST_TERMS if is_summed else rank.size
        return torch.stack([oracle.thinned(own, member, rank.size, most) for member, own in enumerate(of_all)])

    inputs = random_tensor(rank, rank.size, min(rank.size, 8) if op == "all_gather" else rank.size, 3)
    weights = random_tensor(rank, *_MEANING[op](inputs).shape, salt=1)
    return thinned(inputs, "reduce" in op), thinned(weights, op in ("all_reduce", "broadcast", "all_gather"))


def _through_functional(op: str, tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    if op == "all_gather":
        return internals.wrappers.all_gather_tensor_autograd(tensor, 0, group)
    if op == "reduce_scatter":
        return internals.wrappers.reduce_scatter_tensor_autograd(tensor, "sum", 0, group)
    return internals.wrappers.all_to_all_single_autograd(tensor, None, None, group)


def _through_nn(op: str, tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    from torch.distributed.nn import functional

    if op == "all_reduce":
        return functional.all_reduce(tensor, group=group)
    if op == "broadcast":
        return functional.broadcast(tensor, group.size() - 1, group)
    if op == "all_gather":
        return torch.cat(functional.all_gather(tensor, group))
    if op == "reduce_scatter":
        return functional.reduce_scatter(torch.empty_like(tensor[:1]), tensor.split(1), group=group)
    return functional.all_to_all_single(torch.empty_like(tensor), tensor, group=group)


@clause(
    "GRAD-1",
    MUST,
    rule="The gradient through a differentiable collective is the one that one process computes.",
    why="The backward pass issues the opposite collective from autograd's thread, on tensors that carry history.",
    fix="Write outputs without recording them in autograd, and accept calls from any thread.",
    cases=grid(api=["functional"], op=("all_gather", "reduce_scatter", "all_to_all")) + grid(api=["nn"], op=_MEANING),
    ranks=2,
    preload=PARALLELISM,
    quick=2,
    deadline=DEADLINE,
)
def differentiates(rank: Rank, api: str, op: str) -> None:
    inputs, weights = inputs_and_weights(rank, op)
    outputs = _MEANING[op](inputs.requires_grad_().tanh())
    (outputs * weights).sum().backward()

    own = inputs.detach()[rank.index].clone().to(rank.device).requires_grad_()
    output = (_through_nn if api == "nn" else _through_functional)(op, own.tanh(), rank.world)
    weighted = output * weights[rank.index].to(rank.device)
    weighted.sum().backward()
    assert own.grad is not None and inputs.grad is not None
    rank.expect_tensor("the weighted output", weighted, (outputs * weights)[rank.index], TOLERANCE)
    rank.expect_tensor("the input's gradient", own.grad, inputs.grad[rank.index], TOLERANCE)


def _chain(rows: torch.Tensor, weight: torch.Tensor, group: str) -> list[torch.Tensor]:
    """Four collectives of two ranks. Between them are only matrix products, so Inductor has no kernel to build."""
    ops, wait = internals.functional, internals.functional.wait_tensor
    exchanged = wait(ops.all_to_all_single(rows @ weight, [1, 1], [1, 1], group))
    scattered = wait(ops.reduce_scatter_tensor(exchanged @ weight, "sum", 2, group))
    gathered = wait(ops.all_gather_into_tensor(scattered @ weight, 2, group))
    return [exchanged, scattered, gathered, wait(ops.all_reduce(exchanged @ weight, "sum", group))]


@clause(
    "COMP-1",
    MUST,
    rule="A graph that torch.compile(fullgraph=True) builds from functional collectives gives the eager values.",
    why="Inductor rewrites collectives to their in-place and _out forms, and reuses a buffer once it is waited for.",
    fix="Implement the forms that the error names, and have a wait return only when the output is written.",
    ranks=2,
    preload=(*PARALLELISM, *COMPILER),
    quick=0,
    deadline=2 * DEADLINE,
)
def compiles_collectives(rank: Rank) -> None:
    if (group := rank.subgroup(2)) is None:  # Each rank compiles for itself, so more would only take longer.
        return
    rank.notes["compiler"] = "inductor" if internals.inductor_supports(rank.device) else "aot_eager"
    compiled: Any = torch.compile(_chain, backend=rank.notes["compiler"], fullgraph=True, dynamic=False)
    weight = random_tensor(rank, 3, 3) / 2
    for step in 1, 2:
        inputs = random_tensor(rank, 2, 2, 3, salt=step)
        exchanged = _MEANING["all_to_all"](inputs @ weight)
        scattered = _MEANING["reduce_scatter"](exchanged @ weight)
        gathered, summed = _MEANING["all_gather"](scattered @ weight), _MEANING["all_reduce"](exchanged @ weight)
        expected = {"all_to_all": exchanged, "reduce_scatter": scattered, "all_gather": gathered, "all_reduce": summed}
        observed = compiled(inputs[group.rank()].clone().to(rank.device), weight.to(rank.device), group.group_name)
        for op, tensor in zip(expected, observed, strict=True):
            rank.expect_tensor(f"the result of {op} in call {step}", tensor, expected[op][group.rank()], TOLERANCE)


@clause(
    "COMP-2",
    MUST,
    rule="Compiled training with tensor parallelism gives the parameters that one process gets.",
    why="Tracing turns DTensor's collectives into graph nodes, forward and backward, that run with no wrapper tensor.",
    fix="If DTENSOR-3 passes, check that a functional collective can be waited for by the graph's own wait_tensor.",
    ranks=2,
    preload=(*PARALLELISM, *COMPILER),
    quick=0,
    deadline=2 * DEADLINE,
)
def compiles_training(rank: Rank) -> None:
    if (group := rank.subgroup(2)) is None:
        return
    reference, model = blocks(1, 4), tensor_parallel(blocks(1, 4).to(rank.device), line_mesh(rank, group))
    batches = random_tensor(rank, 2, 5, WIDTH)
    train(reference, batches)
    compiled: Any = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=False)
    train(compiled, batches.to(rank.device))
    expect_state(rank, "after 2 steps", model.state_dict(), reference.state_dict())
