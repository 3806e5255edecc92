"""DTensor, tensor parallelism and FSDP2, alone and on a 2-D mesh, against the same work in one process."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..kit.rank import Rank
from ..model import MUST, clause, grid
from .workload_support import (
    DEADLINE,
    MOST_TERMS,
    PARALLELISM,
    TOLERANCE,
    WIDTH,
    blocks,
    descend,
    expect_state,
    line_mesh,
    loss_of,
    random_tensor,
    shard_of,
    square_mesh,
    term_of,
    train,
)

_STEPS = 2
_AFTER_TRAINING = f"after {_STEPS} steps"


def _placement(name: str) -> Any:
    from torch.distributed.tensor import Partial, Replicate, Shard

    return {"rows": Shard(0), "columns": Shard(1), "replicated": Replicate(), "partial": Partial()}[name]


def _redistribute(rank: Rank, mesh: DeviceMesh, shape: tuple[int, int], source: str, target: str) -> None:
    """``source`` and ``target`` name a placement for each dimension of the mesh, joined by underscores."""
    from torch.distributed.tensor import DTensor

    before, after = ([_placement(name) for name in names.split("_")] for names in (source, target))
    summed = [dimension for dimension, placement in enumerate(before) if placement.is_partial()]
    place, count = 0, 1
    for dimension in summed:
        place, count = place * mesh.size(dimension) + mesh.get_local_rank(dimension), count * mesh.size(dimension)
    terms = random_tensor(rank, min(count, MOST_TERMS), *shape)
    whole, local = terms.sum(0), shard_of(term_of(terms, place, count), mesh, before)
    tensor = DTensor.from_local(
        local.contiguous().to(rank.device), mesh, before, shape=whole.shape, stride=whole.stride()
    )
    observed = tensor.redistribute(mesh, after).to_local()
    rank.expect_tensor("this rank's part", observed, shard_of(whole, mesh, after), TOLERANCE)


@clause(
    "DTENSOR-1",
    MUST,
    rule="Redistributing a DTensor leaves each rank its part of the same tensor, whether or not it divides evenly.",
    why="Every sharded model is built on it, and it reaches the backend through the functional collectives alone.",
    fix="It needs the single-buffer all_gather and reduce_scatter, all_reduce and all_to_all_single.",
    cases=grid(
        lambda source, target, shards: source != target,
        source=("rows", "columns", "partial"),
        target=("rows", "columns", "replicated"),
        shards=("even", "uneven"),
    ),
    ranks=2,
    preload=PARALLELISM,
    quick=2,
    deadline=DEADLINE,
)
def redistributes(rank: Rank, source: str, target: str, shards: str) -> None:
    shape = (2 * rank.size, 3 * rank.size) if shards == "even" else (rank.size + 1, 3 * rank.size - 1)
    _redistribute(rank, line_mesh(rank), shape, source, target)


@clause(
    "DTENSOR-2",
    MUST,
    rule="distribute_tensor gives each rank its part of the first rank's tensor.",
    why="It is how a model's initial weights reach the ranks.",
    fix="It needs scatter and broadcast, called with async_op and a root that is a rank of the group.",
    cases=grid(target=("rows", "columns", "replicated")),
    ranks=2,
    preload=PARALLELISM,
    quick=1,
    deadline=DEADLINE,
)
def distributes(rank: Rank, target: str) -> None:
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = line_mesh(rank), [_placement(target)]
    first, own = (random_tensor(rank, 2 * rank.size + 1, 2 * rank.size, salt=salt) for salt in (0, rank.index))
    observed = distribute_tensor(own.to(rank.device), mesh, placements).to_local()
    rank.expect_tensor("this rank's part", observed, shard_of(first, mesh, placements))


def tensor_parallel(model: torch.nn.Sequential, mesh: DeviceMesh, by_sequence: bool = False) -> torch.nn.Sequential:
    """With ``by_sequence``, each rank takes and returns its rows of the batch."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    between = _placement("rows" if by_sequence else "replicated")
    for block in model:
        plan = {"up": ColwiseParallel(input_layouts=between), "down": RowwiseParallel(output_layouts=between)}
        parallelize_module(block, mesh, plan)
    return model


@clause(
    "DTENSOR-3",
    MUST,
    rule="Training with tensor parallelism gives the parameters that one process gets.",
    why="Its collectives are waited for lazily, in the forward pass and on autograd's thread.",
    fix="Check the clauses on wait_tensor first: a result is read as soon as wait_tensor returns.",
    cases=grid(activations=("replicated", "by_sequence")),
    ranks=2,
    preload=PARALLELISM,
    quick=0,
    deadline=DEADLINE,
)
def trains_tensor_parallel(rank: Rank, activations: str) -> None:
    by_sequence = activations == "by_sequence"
    reference = blocks(2, 2 * rank.size)
    model = tensor_parallel(blocks(2, 2 * rank.size).to(rank.device), line_mesh(rank), by_sequence)
    batches = random_tensor(rank, _STEPS, 3 * rank.size, WIDTH)
    train(reference, batches)
    for batch in batches.chunk(rank.size, dim=1)[rank.index] if by_sequence else batches:
        (loss_of(model(batch.to(rank.device))) / (rank.size if by_sequence else 1)).backward()
        descend(model)
    expect_state(rank, _AFTER_TRAINING, model.state_dict(), reference.state_dict())


def _can_shard_fully(rank: Rank) -> bool:
    """FSDP2 takes its streams from the device's module, and not from ``torch.accelerator``."""
    module = torch.get_device_module(rank.device)
    if missing := [name for name in ("Stream", "Event", "current_stream", "stream") if not hasattr(module, name)]:
        rank.notes["not_run"] = f"torch's FSDP2 needs {', '.join(missing)} in torch.{rank.device.type}"
    return not missing


def fully_sharded(model: torch.nn.Sequential, mesh: DeviceMesh, sum_only: bool, **options: Any) -> Any:
    from torch.distributed.fsdp import fully_shard

    for module in *model, model:
        sharded: Any = fully_shard(module, mesh=mesh, **options)
        sharded.set_force_sum_reduction_for_comms(sum_only)
    return model


def refuses_avg(rank: Rank) -> bool:
    """FSDP2 averages with AVG unless it is told not to, and AVG is outside the core. Every rank has to call this."""
    one, many = torch.zeros(1, device=rank.device), torch.zeros(rank.size, device=rank.device)
    try:
        dist.reduce_scatter_tensor(one, many, dist.ReduceOp.AVG)
        dist.all_reduce(many, dist.ReduceOp.AVG)
    except (RuntimeError, ValueError, TypeError) as error:
        rank.notes["without_avg"] = str(error).partition("\n")[0]
    return any(rank.exchange("without_avg" in rank.notes))


@clause(
    "FSDP-1",
    MUST,
    rule="Training with FSDP2 gives the parameters that one process gets from all the data.",
    why="It gathers in place into one buffer, frees and regrows storages, and reduces on autograd's thread.",
    fix="Accept an all_gather whose input is a view of its output, and a single-buffer reduce_scatter. "
    "If the backend refuses AVG, these cases use SUM.",
    cases=grid(setup=("default", "sum_only", "kept_gathered", "accumulated")),
    ranks=2,
    preload=PARALLELISM,
    quick=1,
    deadline=DEADLINE,
)
def trains_sharded(rank: Rank, setup: str) -> None:
    if not _can_shard_fully(rank):
        return
    reference, model = blocks(2, 7), blocks(2, 7).to(rank.device)  # Seven rows do not divide evenly.
    sum_only = setup == "sum_only" or refuses_avg(rank)
    model = fully_sharded(model, line_mesh(rank), sum_only, reshard_after_forward=setup != "kept_gathered")
    passes = 2 if setup == "accumulated" else 1
    batches = random_tensor(rank, _STEPS, passes, rank.size, 5, WIDTH)
    train(reference, batches)
    for parts in batches[:, :, rank.index].to(rank.device):
        for number, part in enumerate(parts, 1):
            model.set_requires_gradient_sync(number == passes)
            (loss_of(model(part)) / passes).backward()
        descend(model)
    expect_state(rank, _AFTER_TRAINING, model.state_dict(), reference.state_dict())


@clause(
    "MESH-1",
    MUST,
    rule="Redistributing a DTensor on a 2-D mesh leaves each rank its part of the same tensor.",
    why="Each rank is in two groups, neither of which is the world, and one collective reads the output of another.",
    fix="Keep the state of different groups apart, and do not assume that a group's ranks are adjacent.",
    cases=[
        {"source": "rows_columns", "target": "replicated_replicated"},
        {"source": "rows_columns", "target": "columns_rows"},
        {"source": "partial_partial", "target": "rows_columns"},
        {"source": "partial_rows", "target": "replicated_columns"},
    ],
    ranks=4,
    preload=PARALLELISM,
    quick=1,
    deadline=DEADLINE,
)
def redistributes_in_two_dimensions(rank: Rank, source: str, target: str) -> None:
    if (mesh := square_mesh(rank)) is not None:
        _redistribute(rank, mesh, (8, 12), source, target)


@clause(
    "MESH-2",
    MUST,
    rule="Training on a 2-D mesh, with HSDP or with FSDP2 over tensor parallelism, matches one process.",
    why="Large models train this way, with the collectives of two groups in flight together.",
    fix="Do not let one group's pending operation block another's.",
    cases=grid(scheme=("hsdp", "fsdp_over_tp")),
    ranks=4,
    preload=PARALLELISM,
    quick=0,
    deadline=DEADLINE,
)
def trains_in_two_dimensions(rank: Rank, scheme: str) -> None:
    mesh, sum_only = square_mesh(rank), refuses_avg(rank)
    if not _can_shard_fully(rank) or mesh is None:
        return
    reference, model = blocks(2, 8), blocks(2, 8).to(rank.device)
    if scheme == "hsdp":
        model, readers, reader = fully_sharded(model, mesh, sum_only), 4, rank.index
    else:
        model = fully_sharded(tensor_parallel(model, mesh["inner"]), mesh["outer"], sum_only)
        readers, reader = 2, mesh.get_local_rank("outer")
    batches = random_tensor(rank, _STEPS, readers, 5, WIDTH)
    train(reference, batches)
    train(model, batches[:, reader].to(rank.device))
    expect_state(rank, _AFTER_TRAINING, model.state_dict(), reference.state_dict())
