"""Distributed checkpoints: save with one sharding, load with another."""

from __future__ import annotations

import base64
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ..kit.rank import Rank
from ..model import MUST, clause, grid
from .workload_support import DEADLINE, PARALLELISM, line_mesh, random_tensor, shard_of


def _share_files(rank: Rank, folder: Path) -> None:
    """Give every rank every rank's tensor files, since hosts need not have a file system in common."""
    own = {path.name: base64.b64encode(path.read_bytes()).decode() for path in folder.glob("*.distcp")}
    for files in rank.exchange(own):
        for name, content in files.items():
            (folder / Path(name).name).write_bytes(base64.b64decode(content))


def _share_index(rank: Rank, reader: Any, root: int) -> dict[Any, Any]:
    """Where each chunk is, which only the coordinator's file says. It travels as JSON, so that no pickle is sent."""
    from torch.distributed.checkpoint.metadata import MetadataIndex

    places = reader.read_metadata().storage_data.items() if rank.index == root else ()
    rows = rank.exchange([[key.fqn, key.offset, at.relative_path, at.offset, at.length] for key, at in places])[root]
    return {
        MetadataIndex(name, corner): SimpleNamespace(
            relative_path=path, offset=at, length=n, transform_descriptors=None
        )
        for name, corner, path, at, n in rows
    }


@clause(
    "CKPT-1",
    MUST,
    rule="A distributed checkpoint saved with one sharding loads with another, and holds the same values.",
    why="The ranks agree on who writes what through object collectives, rooted at a coordinator of the user's choice.",
    fix="Support gather, scatter, broadcast and all_gather on uint8 and int64, for every root.",
    cases=grid(coordinator=("first", "last")),
    ranks=2,
    preload=PARALLELISM,
    quick=1,
    deadline=DEADLINE,
)
def saves_and_loads(rank: Rank, coordinator: str) -> None:
    from torch.distributed import checkpoint
    from torch.distributed.tensor import DTensor, Shard

    mesh = line_mesh(rank)
    weight, bias = random_tensor(rank, 2 * rank.size + 1, 3 * rank.size), random_tensor(rank, 5, salt=1)

    def state(weight: torch.Tensor, bias: torch.Tensor, placement: Shard) -> dict[str, Any]:
        local = shard_of(weight, mesh, [placement]).contiguous().to(rank.device)
        sharded = DTensor.from_local(local, mesh, [placement], shape=weight.shape, stride=weight.stride())
        return {"weight": sharded, "bias": bias.to(rank.device)}

    loaded = state(torch.zeros_like(weight), torch.zeros_like(bias), Shard(1))
    with tempfile.TemporaryDirectory() as folder:
        # Copying ahead would need pinned memory, which not every device has.
        writer = checkpoint.FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)
        root = 0 if coordinator == "first" else rank.size - 1
        metadata = checkpoint.save_state_dict(state(weight, bias, Shard(0)), writer, rank.world, root)
        _share_files(rank, Path(folder))
        reader: Any = checkpoint.FileSystemReader(folder)
        metadata.storage_data = _share_index(rank, reader, root)
        reader.read_metadata = lambda *_, **__: metadata
        checkpoint.load_state_dict(loaded, reader, rank.world, root)
    rank.expect_tensor("this rank's columns", loaded["weight"].to_local(), shard_of(weight, mesh, [Shard(1)]))
    rank.expect_tensor("the replicated tensor", loaded["bias"], bias)
