"""Operations that cannot finish, because a peer stays away or is gone."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from ..model import Params, grid
from .call import Call
from .operations import BASIC_OPS, OPERATIONS
from .rank import Rank
from .waiting import WAYS, can_wait, complete, new_shape, warm_up

#: One form of each operation that a backend implements.
BLOCKING_OPS = (*BASIC_OPS, OPERATIONS["barrier"].name)
#: Every operation, and every way of waiting. Each of these cases costs a group, so not every pair.
OPS_AND_WAYS: list[Params] = [
    *grid(op=BLOCKING_OPS, way=("blocking",)),
    *grid(can_wait, op=BLOCKING_OPS, way=("wait", "future")),
    *grid(op=("all_reduce",), way=[way for way in WAYS if way not in ("blocking", "wait", "future")]),
    *grid(op=("functional.all_reduce", "functional.all_gather_into_tensor"), way=("wait_tensor",)),
    *grid(op=("all_reduce", OPERATIONS["send_recv"].name), way=("blocking", "wait"), call_is=("new",)),
]
_BLOCKED_SECONDS = 0.05  # For the wait to begin. An abort that comes before it has to end it too.


def needing_last_rank(rank: Rank, op: str, group: dist.ProcessGroup | None = None, call_is: str = "repeated") -> Call:
    """A call on a connected group, by default the world, whose awaited member is the last rank.

    The group has made an equal call, unless ``call_is`` "new".
    """
    root = rank.size - 2 if OPERATIONS[op].flow == "to_root" else rank.size - 1
    call = Call(rank, op, group=group, root=root)
    if "streams" in rank.capabilities:  # For await_failure. Messages may have connections of their own.
        Call(rank, "barrier", group=group).run()
    warm_up(call)
    return Call(rank, op, group=group, root=root, shape=new_shape(rank)) if call_is == "new" else call


def call_to_break(rank: Rank, op: str, way: str, call_is: str = "repeated") -> Call:
    """The same on a group of all ranks that the case leaves broken. One case of a clause does that to the world."""
    is_own = rank.target.keeps_groups_apart and (op, way, call_is) != ("all_reduce", "wait", "repeated")
    call = needing_last_rank(rank, op, rank.new_world() if is_own else rank.world, call_is)
    rank.will_break(call.group)
    return call


def is_witness(call: Call) -> bool:
    """One rank that cannot finish the call without the last."""
    return call.me == (call.size - 2 if call.operation.flow in ("to_root", "pairs") else 0)


def abort_soon(rank: Rank, group: dist.ProcessGroup) -> None:
    def abort() -> None:
        time.sleep(_BLOCKED_SECONDS)
        group.abort()

    rank.helpers.append(rank.in_thread(abort))


def await_failure(rank: Rank, group: dist.ProcessGroup) -> None:
    """After a wait that only orders a stream, the error may come with the first call once the stream has run."""
    if "streams" in rank.capabilities:
        torch.accelerator.current_stream(rank.device).synchronize()
        Call(rank, "barrier", group=group).run()


def expect_failure(
    call: Call, way: str, why: str, seconds: float, issued: Callable[[], object] = lambda: None
) -> Exception | None:
    """The wait has to raise within about ``seconds``."""
    rank = call.rank

    def wait() -> None:
        complete(call, way, issued)
        await_failure(rank, call.group)

    with rank.promptly(f"{call.name} {why}", seconds):
        return rank.expect_error(f"{call.name} {why}", wait)
