"""The first call of a group, in which a backend may connect. Other clauses get past it before they begin."""

from __future__ import annotations

import contextlib
import time

import torch
import torch.distributed as dist

from ..kit.call import Call
from ..kit.failing import expect_failure
from ..kit.operations import OPERATIONS
from ..kit.rank import Rank
from ..kit.streams import produce_late
from ..kit.waiting import complete, stay_away
from ..model import MUST, Choice, clause, grid

_LATE_SECONDS = 0.5


@clause(
    "GRP-9",
    MUST,
    rule="The first call of a group waits for a peer that is late, and gives the right result.",
    why="Ranks reach their first collective at different times, after loading data or compiling.",
    fix="Give connecting no less time than the group's timeout. If another thread connects, keep the caller's stream.",
    ranks=2,
    cases=[
        *grid(op=("all_reduce",), way=("blocking",), late=("first", "last")),
        *grid(op=(OPERATIONS["send_recv"].name, OPERATIONS["batch_isend_irecv"].name), way=("wait",), late=("last",)),
    ],
    quick=1,
)
def late_peer(rank: Rank, op: str, way: str, late: str) -> None:
    group = rank.new_world()
    with torch.Stream(rank.device) if rank.has_streams else contextlib.nullcontext():
        call = Call(rank, op, group=group)
        if rank.index == (0 if late == "first" else rank.size - 1):
            stay_away(call, "calling")
            time.sleep(_LATE_SECONDS)
        if rank.has_streams:
            produce_late(call)
        rank.post("calling")
        call.check(complete(call, way))


@clause(
    "ERR-9",
    MUST,
    rule="The first call of a group ends in an error within twice the group's timeout if a peer never makes it.",
    why="A library that connects in its first call waits there with no deadline, so one lost rank hangs the job.",
    fix="Connect without blocking, or on a thread that can be left behind, and give that a deadline.",
    needs=["errors"],
    ranks=2,
    cases=grid(op=("all_reduce", Choice("recv", ["p2p"]))),
    quick=0,
    deadline=60,
    destructive=True,
)
def absent_peer(rank: Rank, op: str) -> None:
    # Rank 0 often leads the rendezvous, so it waits in one group while it is waited for in another.
    seconds, ends = rank.scaled(3), (0, rank.size - 1)
    groups = {}
    for caller in ends:
        rank.meet()  # The timeout also limits creating the group.
        groups[caller] = rank.new_world(seconds)
    if rank.index in ends:
        call = Call(rank, "all_reduce", group=groups[rank.index])
        if op == "recv":
            call.instead(op, lambda: dist.recv(call.results[0], rank.size - 1 - rank.index, call.group))
        expect_failure(
            call, "blocking", f"as a first call, with a peer absent and a timeout of {seconds:g} s", 2 * seconds
        )
    rank.meet()
