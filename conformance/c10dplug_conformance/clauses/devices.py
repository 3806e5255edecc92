"""Ranks that have a device each, in programs that name it in every call and never make it the current one."""

from __future__ import annotations

import time

import torch
import torch.distributed as dist

from ..kit import internals
from ..kit.call import Call, expect_usable
from ..kit.operations import BASIC_OPS
from ..kit.rank import Rank
from ..kit.waiting import can_wait, complete, stay_away
from ..model import MUST, clause, grid

#: For a backend's own threads to take a turn.
_WATCHDOG_SECONDS = 0.3


def _has_own_devices(rank: Rank) -> bool:
    """Whether some rank's device is not the first, which is the current one in a new thread."""
    if rank.shares_device or not rank.has_streams or not any(rank.exchange(rank.device.index)):
        rank.notes["not_run"] = "needs two ranks on one host with an accelerator each"
    return "not_run" not in rank.notes


@clause(
    "GRP-10",
    MUST,
    rule="barrier(device_ids=) runs on the device that it names, whichever is current.",
    why="On the current device, which is the first unless a program sets it, ranks collide and hang.",
    fix="Take the device from the barrier's options before falling back on the current one.",
    ranks=2,
    cases=grid(call=("first", "later")),
)
def barrier_device(rank: Rank, call: str) -> None:
    if not _has_own_devices(rank):
        return
    group = rank.new_world()
    if call == "later":
        expect_usable(rank, group)
    if rank.index == 0:
        stay_away(Call(rank, "barrier"), "entering")
        early = [peer for peer in range(rank.size) if rank.has_posted([peer], "left")]
        rank.expect_equal("ranks that left before rank 0 entered", early, [])
    rank.post("entering")
    with rank.promptly("barrier(device_ids=) while another device is current", seconds=15):
        rank.in_thread(lambda: dist.barrier(group, device_ids=[rank.device.index]), select_device=False).result()
    rank.post("left")
    expect_usable(rank, group)


@clause(
    "GRP-11",
    MUST,
    rule="A rank opens no context on another rank's device, also in a program that never sets the current device.",
    why="Each context takes hundreds of megabytes, and all ranks of a host would open theirs on its first device.",
    fix="Take the device from the tensors. Never set, or restore, a device that the rank does not use, on any thread.",
    ranks=2,
    cases=grid(device_id=("given", "omitted")),
    bare=True,
)
def no_foreign_context(rank: Rank, device_id: str) -> None:
    if not _has_own_devices(rank):
        return
    torch.ones(1, device=rank.device)
    if not all(rank.exchange(internals.devices_with_context(rank.device) == {rank.device.index})):
        rank.notes["not_run"] = "the device does not show its contexts, or an import has opened them already"
        return

    def expect_none(after: str) -> None:
        foreign = sorted(internals.devices_with_context(rank.device) - {rank.device.index})
        if not rank.failures:  # A context stays, so only the first step to show one is to blame.
            rank.expect_equal(f"other devices with a context after {after}", foreign, [])

    def program() -> None:
        rank.init_process_group(device_id=rank.device if device_id == "given" else None)
        expect_none("init_process_group")
        ops = [op for op in rank.claimed(BASIC_OPS) if op != "batch_isend_irecv"]  # torch asks for set_device there.
        steps = grid(can_wait, op=ops, way=("blocking", "wait"))
        for step in *steps, {"op": "all_reduce", "way": "future"}:
            call = Call(rank, step["op"])
            call.check(complete(call, step["way"]))
            expect_none("{op} ({way})".format(**step))
        dist.barrier(device_ids=[rank.device.index])
        expect_none("barrier")
        time.sleep(_WATCHDOG_SECONDS)
        expect_none("a pause")
        rank.meet()
        dist.destroy_process_group()
        expect_none("destroy_process_group")

    rank.in_thread(program, select_device=False).result()
    rank.meet()
