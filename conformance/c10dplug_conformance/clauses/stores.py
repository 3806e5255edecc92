"""The stores through which ranks meet, and groups that have more than one backend."""

from __future__ import annotations

import os
import tempfile
import time

import torch
import torch.distributed as dist

from ..kit import internals
from ..kit.call import Call, expect_usable
from ..kit.rank import Rank
from ..model import MUST, clause, grid


def _expect_alone(rank: Rank, store: dist.Store) -> None:
    rank.init_process_group(store, rank=0, world_size=1)
    dist.all_reduce(tensor := torch.arange(3, device=rank.device))
    rank.expect_tensor("the sum over one rank", tensor, torch.arange(3))


@clause(
    "STORE-1",
    MUST,
    rule="A group can be created through a TCP store on any rank, a prefix store, a file store and a hash store.",
    why="Launchers choose the store. Not all have an address, and not all have every method.",
    fix="Meet through the store that you are given, and read neither MASTER_ADDR nor RANK.",
    cases=grid(store=("tcp_on_last_rank", "prefix", "file", "hash")),
    quick=1,
    bare=True,
)
def stores(rank: Rank, store: str) -> None:
    with tempfile.TemporaryDirectory() as own:
        folder = rank.exchange(own)[0]
        shared = all(rank.exchange(os.path.isdir(folder)))
        if store == "hash":  # It lives in one process.
            _expect_alone(rank, dist.HashStore())
        elif store == "file" and not shared:  # The hosts have no folder in common.
            _expect_alone(rank, dist.FileStore(os.path.join(own, "store"), 1))
        else:
            if store == "file":
                chosen: dist.Store = dist.FileStore(os.path.join(folder, "store"), rank.size)
            elif store == "prefix":
                chosen = dist.PrefixStore("job", rank.new_store())
            else:
                chosen = rank.new_store(host=rank.size - 1)
            rank.keep(chosen)
            rank.init_process_group(chosen)
            expect_usable(rank)
            expect_usable(rank, rank.new_world())
        rank.meet()


@clause(
    "STORE-2",
    MUST,
    rule="A group can be created again through a store that an earlier one has used.",
    why="torch reuses group names after a restart, so a rank can read the address that its peer had before.",
    fix="Have the ranks agree on a fresh prefix first.",
    ranks=2,
    bare=True,
)
def reused_store(rank: Rank) -> None:
    rank.keep(store := rank.new_store())
    for late in 0, rank.size - 1, 0:
        if rank.index == late:  # It gives the others time to read what it left in the store.
            time.sleep(0.1)
        with rank.promptly("init_process_group on a used store", seconds=15):
            rank.init_process_group(store)
        expect_usable(rank)
        rank.meet()
        dist.destroy_process_group()
        rank.meet()


@clause(
    "MIX-1",
    MUST,
    rule="In a group shared with Gloo the backend serves its own device's calls, barriers too, or refuses the group.",
    why="Jobs add Gloo for host tensors. A barrier that goes there does not order the device's work.",
    fix="Implement barrier, and register the backend for its own device types alone.",
    bare=True,
)
def mixed(rank: Rank) -> None:
    other = torch.device("cuda" if rank.device.type == "cpu" else "cpu")  # Gloo is created for CUDA without a GPU too.
    both = rank.backend if "," in rank.backend else f"{other}:gloo,{rank.device.type}:{rank.backend.split(':')[-1]}"
    try:
        rank.init_process_group(backend=both)
    except (RuntimeError, ValueError) as error:
        rank.note_refusal(error)
        rank.meet()
        return
    gloo, own = (internals.backend_of(rank.world, device) for device in (other, rank.device))
    before = internals.operations_served(gloo)
    internals.barrier_on(rank.world, rank.device)
    Call(rank, "all_reduce").verify()
    if gloo.name() != own.name():
        rank.expect_equal("calls for the device that Gloo served", internals.operations_served(gloo) - before, 0)
    if other.type == "cpu":
        dist.all_reduce(tensor := torch.ones(3))
        rank.expect_tensor("the sum of host tensors", tensor, torch.full((3,), float(rank.size)))
    rank.meet()
