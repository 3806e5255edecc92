"""The object collectives, which send pickles as uint8 tensors whose sizes they exchange first."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from ..kit.rank import Rank
from ..model import MUST, Choice, clause, grid


def _object(member: int, slot: int = 0) -> dict[str, Any]:
    """Its pickle's length differs by rank."""
    return {"from": member, "slot": slot, "text": "é" * (1 + 700 * (member % 16) + slot), "nothing": None}


@clause(
    "OBJ-1",
    MUST,
    rule="The object collectives deliver objects of different sizes, in the world and in a subgroup.",
    why="Checkpointing, DDP's start-up and most training scripts use them.",
    fix="Support uint8 and int64 in the collectives that only move data.",
    cases=grid(
        op=("all_gather", "broadcast", "gather", "scatter", Choice("send_recv", ["p2p"], ranks=2)),
        group=("world", Choice("subgroup", ranks=3)),
    ),
)
def objects(rank: Rank, op: str, group: str) -> None:
    chosen = rank.world if group == "world" else rank.subgroup(rank.size - 1)
    if chosen is None:
        return
    members = dist.get_process_group_ranks(chosen)
    root, everyone = members[-1], [_object(member) for member in members]
    is_root, pair = rank.index == root, [_object(root), _object(root, 1)]
    received: list[Any] = [None] * len(members)
    if op == "all_gather":
        dist.all_gather_object(received, _object(rank.index), chosen)
        expected = everyone
    elif op == "gather":
        dist.gather_object(_object(rank.index), received if is_root else None, root, chosen)
        expected = everyone if is_root else [None] * len(members)  # type: ignore[list-item]
    elif op == "scatter":
        received, expected = [None], [_object(rank.index)]
        dist.scatter_object_list(received, everyone if is_root else None, root, chosen)
    else:
        received, expected = list(pair) if is_root else [None, None], pair
        if op == "broadcast":
            dist.broadcast_object_list(received, root, chosen)
        elif not is_root:
            rank.expect_equal("the sender", dist.recv_object_list(received, root, chosen), root)
        else:
            for peer in members[:-1]:
                dist.send_object_list(pair, peer, chosen)
    rank.expect(received == expected, "the objects", f"{expected!r:.200}", f"{received!r:.200}")
