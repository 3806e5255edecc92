"""torch's tracing, profiling and debugging modes."""

from __future__ import annotations

import importlib.util
import re

import torch
import torch.distributed as dist

from ..kit import internals
from ..kit.call import Call, expect_usable
from ..kit.operations import BASIC_OPS, OPERATIONS
from ..kit.rank import Rank
from ..model import MUST, SHOULD, clause, grid
from .workload_support import DEADLINE, PARALLELISM


@clause(
    "MODE-1",
    MUST,
    rule="Under FakeTensorMode nothing is sent.",
    why="Ranks trace and estimate memory at different times. A fake tensor has no data to read.",
    fix="Let calls go through torch's dispatcher, or return a finished work for fake tensors.",
    ranks=2,
    cases=grid(op=("all_reduce", "broadcast", "all_gather_into_tensor", "reduce_scatter_tensor", "functional")),
    preload=PARALLELISM,
    quick=1,
    deadline=DEADLINE,
)
def fake_tensors(rank: Rank, op: str) -> None:
    if rank.index == 0:  # Alone, so that whatever it sends meets the others' all_reduce below.
        with internals.fake_tensor_mode():
            one, many = (torch.empty(4 * blocks, device=rank.device) for blocks in (1, rank.size))
            arguments = {"all_reduce": (one,), "broadcast": (one, 0), "reduce_scatter_tensor": (one, many)}
            with rank.promptly("a call on fake tensors, on one rank alone", seconds=10):
                if op == "functional":
                    internals.wait_tensor(internals.functional.all_reduce(one, "sum", rank.world.group_name))
                else:
                    getattr(dist, op)(*arguments.get(op, (many, one)))
    rank.meet()
    with rank.promptly("the next operation"):
        expect_usable(rank)


@clause(
    "MODE-2",
    MUST,
    rule="Under LocalTensorMode, wait_tensor still drains the registry.",
    why="A tensor subclass that intercepted wait_tensor left every work registered.",
    fix="Register works for plain tensors, and let wait_tensor reach the registry.",
    cases=[{}] if importlib.util.find_spec("torch.distributed._local_tensor") else [],
    preload=PARALLELISM,
    quick=0,
    deadline=DEADLINE,
)
def local_tensors(rank: Rank) -> None:
    local, start = internals.local_tensor_module(), internals.registry_size()
    call = Call(rank, "functional.all_reduce")
    call.start()
    with local.LocalTensorMode(rank.size):
        internals.wait_tensor(call.results[0])
        shards = {member: torch.full((3,), member + 1.0, device=rank.device) for member in range(rank.size)}
        internals.wait_tensor(internals.functional.all_reduce(local.LocalTensor(shards), "sum", rank.world.group_name))
    rank.expect_equal("new registry entries after wait_tensor", internals.registry_size() - start, 0)
    call.check()


@clause(
    "MODE-3",
    SHOULD,
    rule="Collectives show in torch.profiler.",
    why="It is where users look first when a step is slow.",
    fix="Give each work a profiling title, or let the call go through torch's dispatcher.",
    preload=PARALLELISM,
    quick=0,
    deadline=DEADLINE,
)
def profiler(rank: Rank) -> None:
    calls = [Call(rank, op) for op in ("all_reduce", "all_gather_into_tensor", "broadcast")]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for call in calls:
            call.run()
    names = sorted({event.name for event in profile.events() if not event.name.startswith("aten::")})
    for call, pattern in zip(calls, ("all_?reduce", "all_?gather", "broadcast"), strict=True):
        rank.expect(any(re.search(pattern, name) for name in names), "the events", f"include {call.name}", names)
        call.check()


@clause(
    "MODE-4",
    MUST,
    rule="Every operation works with TORCH_DISTRIBUTED_DEBUG=DETAIL.",
    why="It is the first thing that users are told to set, and it puts a wrapper around the backend.",
    fix="Implement the sequence-number methods, which the wrapper calls.",
    cases=grid(ops=("classic", *([OPERATIONS["gather_single"].name] if "gather_single" in BASIC_OPS else []))),
    bare=True,
)
def debug_detail(rank: Rank, ops: str) -> None:
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    rank.init_process_group()
    for seed, op in enumerate(rank.claimed(BASIC_OPS)):
        chosen = (op == "gather_single") == (ops == "gather_single")
        if chosen and op.ranks <= rank.size:
            Call(rank, op, seed=seed).verify()
    Call(rank, "barrier").run()
    rank.meet()
