"""What torch's compiler, tracers and debugging tools need of a backend."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..kit import internals
from ..kit.call import Call, expect_usable
from ..kit.compiling import DYNAMO
from ..kit.rank import Rank
from ..model import MUST, SHOULD, clause, grid
from .workload_support import DEADLINE, PARALLELISM, WIDTH, blocks, descend, expect_state, loss_of, random_tensor

_LATE_SECONDS = 0.3


@clause(
    "COMP-3",
    SHOULD,
    rule="Compiled code that breaks its graph around a collective, or asks a group for its size, runs as eager code.",
    why="Most compiled programs do, DDP among them. Dynamo then meets whatever part of the backend is in Python.",
    fix="Keep dynamo out of the backend's Python methods, and give a Python group no __getattr__.",
    ranks=2,
    cases=grid(code=("ddp", "broadcast", "size")),
    preload=(*PARALLELISM, *DYNAMO),
    quick=0,
    deadline=2 * DEADLINE,
)
def graph_breaks(rank: Rank, code: str) -> None:
    if code == "ddp":
        _train_compiled(rank)
        return

    def function(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        if code == "size":
            return tensor / group.size()
        dist.broadcast(doubled := tensor * 2, 0, group)
        return doubled + 1

    tensor = torch.full((3,), rank.index + 1.0, device=rank.device)
    expected = tensor / rank.size if code == "size" else torch.full((3,), 3.0)
    rank.expect_tensor("the result", torch.compile(function, backend="eager")(tensor, rank.world), expected)


def _train_compiled(rank: Rank) -> None:
    reference, model = blocks(1, 4), DistributedDataParallel(blocks(1, 4).to(rank.device))
    compiled: Any = torch.compile(model, backend="eager")
    for batch in random_tensor(rank, 3, rank.size, 5, WIDTH):  # DDP broadcasts its rebuilt buckets in the second step.
        loss_of(reference(batch)).backward()
        loss_of(compiled(batch[rank.index].to(rank.device))).backward()
        descend(reference)
        descend(model)
    expect_state(rank, "after 3 steps", model.module.state_dict(), reference.state_dict())


@clause(
    "MODE-5",
    MUST,
    rule="A dispatch mode sees every eager collective, which still gives the right result.",
    why="make_fx would otherwise trace a graph that silently leaves it out, and CommDebugMode would count none.",
    fix="Let calls go through torch's dispatcher.",
    ranks=2,
    cases=grid(op=("all_reduce", "broadcast", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single")),
    preload=DYNAMO,
    quick=0,
    deadline=DEADLINE,
)
def dispatch_modes(rank: Rank, op: str) -> None:
    call = Call(rank, op)
    with internals.listing_operators() as operators:
        call.run()
    seen = [name for name in operators if name.startswith("c10d::")]
    rank.expect(len(seen) == 1, f"c10d's operators that the mode saw in {op}", "one", seen)
    call.check()


@clause(
    "MODE-6",
    SHOULD,
    rule="On a device without streams, the profiler shows an asynchronous collective until it ends, with its sizes.",
    why="Otherwise the communication of DDP and FSDP looks free.",
    fix="Begin the event with the operation's inputs, and end it when the work completes.",
    ranks=2,
    preload=PARALLELISM,
    quick=0,
    deadline=DEADLINE,
)
def profiled_duration(rank: Rank) -> None:
    if rank.has_streams:
        rank.notes["refused"] = "with streams, the device's own trace has the duration"
        return
    tensor = torch.ones(1000, device=rank.device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        if rank.is_last:
            rank.fetch(0, "issued")
            time.sleep(_LATE_SECONDS)
        work = dist.all_reduce(tensor, async_op=True)
        rank.post("issued")
        work.wait()
        time.sleep(_LATE_SECONDS)  # An event may end a moment after its wait.
    if rank.index == 0:
        events = [event for event in profile.events() if "allreduce" in event.name.replace("_", "")]
        found = [(event.name, event.time_range.elapsed_us() / 1e6, event.input_shapes) for event in events]
        holds = any(seconds >= _LATE_SECONDS and [1000] in shapes for _, seconds, shapes in found)
        rank.expect(holds, "the events of an all_reduce whose peer is late", "one that long, of size [1000]", found)


@clause(
    "MODE-7",
    SHOULD,
    rule="The flight recorder has each collective, with its group and its sizes, and retires it when it is over.",
    why="It is how hangs are debugged at scale, and an entry that is never retired looks like one.",
    fix="Record each operation when it is issued, and retire it when it ends.",
    ranks=2,
    cases=grid(call=("blocking", "asynchronous")),
    quick=1,
)
def recorded(rank: Rank, call: str) -> None:
    group, numel = rank.new_world(), 1000 + rank.seed % 1000
    work = dist.all_reduce(torch.ones(numel, device=rank.device), group=group, async_op=call == "asynchronous")
    if work is not None:
        work.wait()

    def entries() -> list[tuple[object, object]]:
        found = internals.flight_recorder_entries(rank.backend, group.group_name)
        return [(entry["input_sizes"], entry["retired"]) for entry in found if "reduce" in entry["profiling_name"]]

    rank.eventually(lambda: entries() == [([[numel]], True)])
    rank.expect_equal("the sizes of the group's entries, and whether each is retired", entries(), [([[numel]], True)])


@clause(
    "MODE-8",
    SHOULD,
    rule="Each supports_* flag of the group and of its backend can be read.",
    why="Inductor and torch's Python layer ask before they use a feature. A Python backend that lacks one recurses.",
    fix="Declare every flag of the installed torch's Backend, as False if need be.",
)
def flags(rank: Rank) -> None:
    for owner in rank.world, internals.backend_of(rank.world, rank.device):
        for name in dir(owner):
            if name.lstrip("_").startswith("supports_") and not callable(value := getattr(owner, name)):
                rank.expect(isinstance(value, bool), name, "True or False", repr(value))
    expect_usable(rank)


@clause(
    "ERR-10",
    SHOULD,
    rule="monitored_barrier names an absent rank in stock Gloo's words, and with a timeout of zero raises at once.",
    why="Programs and torch's own tests match on those words.",
    fix='On rank 0 say "Rank N failed to pass monitoredBarrier", or with wait_all_ranks "Ranks N, M failed to pass".',
    needs=["monitored-barrier"],
    ranks=2,
    cases=grid(form=("first", "wait_all_ranks", "zero")),
    quick=1,
    destructive=True,
)
def monitored_barrier(rank: Rank, form: str) -> None:
    group: Any = rank.new_world()
    with rank.promptly("monitored_barrier with every rank", seconds=10):
        group.monitored_barrier(timedelta(seconds=rank.scaled(10)))
    rank.meet()
    if rank.index == 0:
        timeout, everyone = timedelta(seconds=0 if form == "zero" else 0.3), form == "wait_all_ranks"
        with rank.promptly("monitored_barrier on one rank alone", seconds=0.3 * rank.size):
            error = rank.expect_error("monitored_barrier", lambda: group.monitored_barrier(timeout, everyone))
        who = f"Ranks {', '.join(map(str, range(1, rank.size)))}" if everyone else "Rank 1"
        words = f"{who} failed to pass monitoredBarrier"
        rank.expect(error is None or words in str(error), "the error", f"has {words!r}", error)
    rank.meet()
