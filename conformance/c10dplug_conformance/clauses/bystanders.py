"""What a backend has to leave alone: the groups of others, and the user's folders."""

from __future__ import annotations

import functools
import os
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..kit import internals
from ..kit.call import expect_usable
from ..kit.rank import Rank
from ..model import MUST, SHOULD, Choice, clause, grid


@functools.cache
def _gloo() -> Any:
    """No subclass gets it: torch holds the GIL while one calls its base class, which can deadlock Gloo's workers."""
    return dist.ProcessGroupGloo(dist.HashStore(), 0, 1)


# Each look defines its class anew, since pybind remembers which methods a class overrides.


def _subclass_that_calls_super() -> object:
    calls = []

    class Counting(dist.ProcessGroup):
        def allreduce(self, *args: Any) -> Any:
            calls.append("allreduce")
            return super().allreduce(*args)

    return _use(internals.group_over(Counting, internals.fake_backend())), calls


def _subclass_that_overrides_nothing() -> object:
    class Plain(dist.ProcessGroup):
        pass

    return _use(internals.group_over(Plain, internals.fake_backend()))


def _stock_group() -> object:
    return _use(internals.group_over(dist.ProcessGroup, _gloo()))


def _subclass_with_older_names() -> object:
    class Older(dist.ProcessGroup):
        def alltoall_base(self, output: torch.Tensor, input: torch.Tensor, *_: Any) -> Any:
            return internals.finished_work([output.copy_(input)])

    dist.all_to_all_single(output := torch.zeros(2), torch.ones(2), group=Older(0, 1))
    return output.tolist()


def _signal_in_a_python_backend() -> object:
    """Where torch has no Python backends, it refuses this each time."""
    events = []

    class Signalled(internals.Backend):
        def allreduce(self, tensors: list[torch.Tensor], _: object) -> Any:
            signal.raise_signal(signal.SIGALRM)
            events.append("went on")
            return internals.finished_work(tensors)

    signal.signal(signal.SIGALRM, lambda *_: events.append("handled"))
    backend = Signalled(0, 1)
    dist.all_reduce(torch.ones(1), group=internals.group_over(dist.ProcessGroup, backend))
    return events


def _use(group: Any) -> object:
    tensor, gathered, exchanged = torch.ones(2), torch.zeros(2), torch.zeros(2)
    dist.all_reduce(tensor, group=group)
    dist.all_gather_into_tensor(gathered, tensor, group)
    dist.all_to_all_single(exchanged, gathered, group=group)
    works = group.broadcast(exchanged, 0), group.allreduce([exchanged])
    return group.name(), [(type(work).__name__, work.wait()) for work in works], exchanged.tolist()


_LOOKS: dict[str, Callable[[], object]] = {
    "a subclass of ProcessGroup that calls super()": _subclass_that_calls_super,
    "a subclass of ProcessGroup that overrides nothing": _subclass_that_overrides_nothing,
    "a subclass of ProcessGroup with only alltoall_base": _subclass_with_older_names,
    "a group of stock Gloo": _stock_group,
    "a signal inside a Python backend": _signal_in_a_python_backend,
}


def _behaviour(look: Callable[[], object]) -> object:
    try:
        return look()
    except Exception as error:
        return type(error).__name__


@clause(
    "PROC-9",
    MUST,
    rule="Stock groups, and those written in Python, behave the same while the backend has a group and after it.",
    why="torchft, tracers and tests bring groups of their own. A method replaced for all can make them recurse.",
    fix="Replace nothing on torch's classes, or give every group that is not yours torch's own method.",
    bare=True,
)
def other_groups(rank: Rank) -> None:
    before = {what: _behaviour(look) for what, look in _LOOKS.items()}

    def expect_unchanged(when: str) -> None:
        for what, look in _LOOKS.items():
            rank.expect_equal(f"{what}, {when}", _behaviour(look), before[what])

    rank.init_process_group()
    expect_usable(rank)
    expect_unchanged("beside the backend's group")
    rank.meet()
    dist.destroy_process_group()
    expect_unchanged("after destroy_process_group")


@clause(
    "PROC-10",
    SHOULD,
    rule="A run that is healthy, or that the program aborts, writes no file to the home folder or the working folder.",
    why="A dump has a fixed name, so a needless one replaces the evidence of a real failure.",
    fix="Dump only for a failure that the program did not bring about.",
    cases=grid(ended_by=("destroy", Choice("abort", ["abort"]))),
    quick=0,
    bare=True,
)
def no_files(rank: Rank, ended_by: str) -> None:
    (torch.ones(1, device=rank.device) + 1).cpu()  # A device's driver may keep a cache there.
    for name in (
        "XDG_CACHE_HOME",
        "TORCH_FR_DUMP_ON_TIMEOUT",
        "TORCH_FR_DUMP_TEMP_FILE",
        "TORCH_NCCL_DEBUG_INFO_TEMP_FILE",
    ):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HOME"] = folder
        os.chdir(folder)
        rank.init_process_group()
        for group in rank.world, rank.new_world():
            expect_usable(rank, group)
        rank.meet()
        with rank.promptly(ended_by, seconds=5):
            if ended_by == "abort":
                internals.abort_process_group()
            else:
                dist.destroy_process_group()
        rank.meet()
        time.sleep(0.1)  # For a thread that is still writing.
        written = [str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()]
        rank.expect_equal("the files in the home folder, which is the working folder too", written, [])
