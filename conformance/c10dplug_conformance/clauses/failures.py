"""Timeouts, error states, and peers that die or stop."""

from __future__ import annotations

import datetime
import re
import signal
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from ..kit import internals
from ..kit.call import Call
from ..kit.failing import (
    BLOCKING_OPS,
    OPS_AND_WAYS,
    await_failure,
    call_to_break,
    expect_failure,
    is_witness,
    needing_last_rank,
)
from ..kit.operations import OPERATIONS
from ..kit.rank import Rank
from ..model import MUST, SHOULD, clause, grid
from .workload_support import DEADLINE, PARALLELISM, WIDTH, blocks, loss_of

_SHORT = 0.05  # Seconds. Only operations that can never finish are given so few.


def _time_out(rank: Rank, op: str, way: str = "wait", call_is: str = "repeated") -> tuple[Call, Exception | None]:
    """One rank calls alone, with a short timeout."""
    call = call_to_break(rank, op, way, call_is)
    if not is_witness(call):
        return call, None
    internals.set_timeout(call.group, rank.device, _SHORT)
    return call, expect_failure(call, way, f"with a peer absent and a timeout of {_SHORT} s", _SHORT)


@clause(
    "ERR-1",
    MUST,
    rule="Every operation honours the timeout that its group was created with.",
    why="It is all that ends a job whose peer has stopped.",
    fix="Give every work a deadline, sends and receives too.",
    needs=["errors"],
    ranks=2,
    quick=0,
    deadline=120,
    destructive=True,
)
def group_timeout(rank: Rank) -> None:
    # The timeout also limits connecting, so it cannot be short. One group for each operation lets them share the wait.
    seconds, calls = rank.scaled(4), []
    for op in rank.claimed(BLOCKING_OPS):
        rank.meet()
        calls.append(needing_last_rank(rank, op, rank.new_world(seconds)))
    with rank.promptly(f"operations with a peer absent and a timeout of {seconds:g} s", seconds):
        waits: dict[Call, Callable[[], None]] = {
            call: partial(_block_on, call, call.start()) for call in calls if is_witness(call)
        }
        # A backend may time a message only while it is waited for, as Gloo does. With streams no wait lasts that long,
        # and threads may not issue side by side.
        if "streams" not in rank.capabilities:
            waits = {call: rank.in_thread(wait).result for call, wait in waits.items()}
        for call, wait in waits.items():
            rank.expect_error(f"{call.name} with a peer absent", wait)
    rank.meet()


def _block_on(call: Call, handles: list[dist.Work]) -> None:
    call.wait(handles)
    await_failure(call.rank, call.group)


@clause(
    "ERR-2",
    MUST,
    rule="Every operation honours set_timeout, however it is waited for, and get_error() then gives TIMEOUT.",
    why="Jobs start with a long timeout, for compiling, and shorten it afterwards.",
    fix="Read the group's timeout when an operation is issued, and fail its future too when that passes.",
    needs=["errors"],
    ranks=2,
    cases=OPS_AND_WAYS,
    quick=2,
    destructive=True,
)
def set_timeout(rank: Rank, op: str, way: str, call_is: str = "repeated") -> None:
    call, error = _time_out(rank, op, way, call_is)
    if error is not None:
        rank.expect_equal("get_error() after a timeout", internals.error_state(call.group, rank.device), "TIMEOUT")
    rank.meet()


@clause(
    "ERR-3",
    MUST,
    rule="wait(timeout) raises when its own timeout passes.",
    why="A wait that ignores it hangs, and one that returns instead hands over outputs that are not filled.",
    fix="Pass the timeout on to every wait inside wait().",
    needs=["errors"],
    ranks=2,
    cases=grid(op=[op for op in BLOCKING_OPS if OPERATIONS[op].returns == "works"]),
    quick=1,
    destructive=True,
)
def wait_timeout(rank: Rank, op: str) -> None:
    call = call_to_break(rank, op, "wait")
    if is_witness(call):
        works, limit = call.start(), datetime.timedelta(seconds=_SHORT)
        with rank.promptly(f"wait({_SHORT} s) with a peer absent", _SHORT):
            rank.expect_error("wait(timeout) with a peer absent", lambda: [work.wait(limit) for work in works])
    rank.meet()


@clause(
    "ERR-4",
    MUST,
    rule="get_error() and get_future_result() give SUCCESS after a success, and TIMEOUT after a timeout.",
    why="Fault-tolerant trainers poll them instead of waiting.",
    fix="Record the first error in the backend, and complete each work's result future on every path.",
    needs=["errors"],
    ranks=2,
    destructive=True,
)
def error_state(rank: Rank) -> None:
    call = needing_last_rank(rank, "all_reduce", rank.new_world())
    (work,) = call.start()
    with rank.promptly("get_future_result()"):
        rank.expect_equal("get_future_result() after a success", internals.work_result(work), "SUCCESS")
    rank.expect_equal("get_error() of a healthy group", internals.error_state(call.group, rank.device), "SUCCESS")
    rank.meet()
    if is_witness(call):
        internals.set_timeout(call.group, rank.device, _SHORT)
        (work,) = call.start()
        with rank.promptly("get_future_result()", _SHORT):
            rank.expect_equal("get_future_result() after a timeout", internals.work_result(work), "TIMEOUT")
        rank.expect_equal("get_error() of another group", internals.error_state(rank.world, rank.device), "SUCCESS")
    rank.meet()


@clause(
    "ERR-5",
    MUST,
    rule="When a rank fails, the others raise within about two seconds, name it, and report REMOTE_ERROR.",
    why="Otherwise each runs to its own timeout, and thousands of logs blame the wrong ranks.",
    fix="Publish the first error in the store, and poll for it while work is pending.",
    needs=["errors"],
    ranks=2,
    destructive=True,
)
def remote_error(rank: Rank) -> None:
    # The last rank times out while rank 0 is absent. The ranks between are blocked by then, and rank 0 comes later.
    call = needing_last_rank(rank, "all_reduce")
    if rank.is_last:
        rank.has_posted(range(1, rank.index), "waiting", None)
        internals.set_timeout(call.group, rank.device, _SHORT)
        expect_failure(call, "wait", "with a peer absent", _SHORT)
        rank.post("failed")
    else:
        if rank.index == 0:
            rank.fetch(rank.size - 1, "failed")
        rank.post("waiting")
        with rank.promptly("operations after a peer has failed", seconds=2):
            # A library may still complete the call that the last rank gave up on, but not the next.
            error = rank.expect_error("operations after a peer has failed", lambda: _twice(call))
        named = re.search(rf"(?i)rank\W*{rank.size - 1}\b", str(error))
        rank.expect(error is None or bool(named), "the error", f"names rank {rank.size - 1}", error)
        rank.expect_equal("get_error()", internals.error_state(call.group, rank.device), "REMOTE_ERROR")
    rank.meet()


def _twice(call: Call) -> None:
    for _ in range(2):
        _block_on(call, call.start())


@clause(
    "ERR-6",
    MUST,
    rule="A peer that is killed or stopped, even one that hosts the store, ends in an error, and the rest exit with 0.",
    why="A survivor that hangs or crashes cannot save a checkpoint, and one that returns trains on garbage.",
    fix="Turn the library's errors into failed works, and do not count on the store while handling them.",
    needs=["errors"],
    ranks=2,
    cases=[
        *grid(peer=("killed",), op=("all_reduce", "broadcast", "gather", "barrier", OPERATIONS["send_recv"].name)),
        *grid(peer=("stopped", "killed_with_store", "stopped_with_store"), op=("all_reduce",)),
        *grid(peer=("killed",), op=("all_reduce",), call_is=("new",)),
    ],
    quick=0,
    bare=True,
    exits=True,
)
def lost_peer(rank: Rank, peer: str, op: str, call_is: str = "repeated") -> None:
    rank.keep(store := rank.new_store(host=rank.size - 1 if peer.endswith("with_store") else 0))
    rank.init_process_group(store)
    call = needing_last_rank(rank, op, call_is=call_is)
    if rank.is_last:
        rank.become_victim(signal.SIGKILL if peer.startswith("killed") else signal.SIGSTOP)
    internals.set_timeout(rank.world, rank.device, 0.5)
    if call.needs_awaited:
        expect_failure(call, "wait", f"with a peer {peer.replace('_', ' ')}", 0.5)
    elif "streams" in rank.capabilities:  # A failure that no call has raised may set the exit status.
        expect_failure(Call(rank, "barrier"), "wait", f"with a peer {peer.replace('_', ' ')}", 0.5)
    rank.meet(range(rank.size - 1))


@clause(
    "ERR-7",
    MUST,
    rule="A peer that is killed in the middle of DDP's backward pass ends in an error.",
    why="DDP reads futures from C++. One that is never failed hangs it, and one that is failed wrongly crashes it.",
    fix="Fail a work's future with the work.",
    needs=["errors"],
    ranks=2,
    preload=PARALLELISM,
    quick=0,
    deadline=DEADLINE,
    destructive=True,
)
def killed_in_backward(rank: Rank) -> None:
    module = blocks(3, 16).to(rank.device)
    model = torch.nn.parallel.DistributedDataParallel(module, bucket_cap_mb=1e-4)
    batch = torch.ones(2, WIDTH, device=rank.device)
    for _ in range(2):  # DDP settles its buckets in the second step.
        loss_of(model(batch)).backward()
    loss = loss_of(model(batch))
    rank.meet()
    internals.set_timeout(rank.world, rank.device, 1)
    if rank.is_last:
        next(module.parameters()).register_hook(lambda _: rank.become_victim(signal.SIGKILL))

    def step() -> None:
        loss.backward()
        await_failure(rank, rank.world)

    with rank.promptly("backward() while a peer is killed", seconds=2):
        rank.expect_error("backward() while a peer is killed", step)
    rank.meet(range(rank.size - 1))


@clause(
    "ERR-8",
    SHOULD,
    rule="A failure is a DistBackendError that names the backend, the operation, its sequence number and the rank.",
    why="Launchers retry on that type, and the names are what tells one rank's log from another's.",
    fix="Raise c10::DistBackendError, and keep the operation's name and number in its work.",
    needs=["errors"],
    ranks=2,
    destructive=True,
)
def error_text(rank: Rank) -> None:
    _, error = _time_out(rank, "all_reduce")
    if error is not None:
        rank.expect(isinstance(error, dist.DistBackendError), "the error's type", "DistBackendError", type(error))
        backends = "|".join(re.escape(part.rpartition(":")[2]) for part in rank.backend.split(","))
        wanted = {
            "the backend": backends,
            "the operation": "all_?reduce",
            "the sequence number": r"seq\D*\d",
            "the rank": r"rank\W*0\b",
        }
        for what, pattern in wanted.items():
            rank.expect(bool(re.search(pattern, str(error), re.IGNORECASE)), "the error", f"names {what}", error)
    rank.meet()
