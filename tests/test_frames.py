"""Canaries for c10dplug's looks at the stack. Each fails on a torch that makes the call from somewhere else."""

import contextlib
import re
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import models
from c10dplug.bridge import applying, table
from c10dplug.bridge.common import frames
from c10dplug.bridge.patching import When
from c10dplug.bridge.version import HAS_PYTHON_BACKEND, HAS_SYMMETRIC_MEMORY, RELEASE
from c10dplug.runtime.process import signals
from commands import ROOT
from ranks import await_post, post, run_ranks
from recording import eventually

functional = torch.ops._c10d_functional
old_generation = pytest.mark.skipif(HAS_PYTHON_BACKEND, reason="only a ProcessGroup written in Python asks")


@contextlib.contextmanager
def answering(look, *expected):
    """Check the set of what `look` returns in the block. A wrapper would change the stack, and a profiler does not."""
    answers = set()
    sys.setprofile(
        lambda frame, event, value: event == "return" and frame.f_code is look.__code__ and answers.add(value)
    )
    try:
        yield answers
    finally:
        sys.setprofile(None)
    assert answers == set(expected), f"{look.__name__} answered {answers or 'nothing'}"


class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


def _functional_send(rank):
    if rank:
        for _ in range(2):
            dist.recv(torch.ones(1), 0)
        return
    with answering(frames.inside_functional_op, True):
        functional.wait_tensor(functional.isend(torch.ones(1), 1, 0, dist.group.WORLD.group_name))
    with answering(frames.inside_functional_op, False):
        dist.isend(torch.ones(1), 1).wait()


@pytest.mark.skipif(not hasattr(functional, "isend"), reason="this torch has no functional messages")
def test_a_functional_send_is_told_from_an_eager_one():
    run_ranks(_functional_send)


def _functional_collective(rank):
    with allow_inflight_collective_as_graph_input_ctx():
        with answering(frames.inside_functional_op, True):
            functional.wait_tensor(functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD.group_name))
        for mode in contextlib.nullcontext(), Mode():
            with answering(frames.inside_functional_op, False), mode:
                dist.all_reduce(torch.ones(1), async_op=True).wait()


@old_generation
def test_a_functional_collective_is_told_from_an_eager_one():
    run_ranks(_functional_collective, size=1)


def _waits(rank):
    for receive, expected in (dist.recv, True), (lambda *args: dist.irecv(*args).wait(), False):
        if rank == 0:
            await_post(f"asked {expected}")  # A wait does not ask if its message has arrived.
            dist.send(torch.ones(1), 1)
            continue
        with ThreadPoolExecutor(1) as thread, answering(frames.called_by_send_or_recv, expected) as answers:
            thread.submit(lambda answers, key: (eventually(lambda: answers), post(key)), answers, f"asked {expected}")
            with Mode():  # Then the call was not known for what it is when it was issued.
                receive(torch.ones(1), 0)


def register_plugins():
    models.register_plugins()


def test_the_wait_of_a_blocking_message_is_told_from_the_programs():
    run_ranks(_waits, backend="blocking")


def _messages(rank):
    for _ in range(3):  # The later ones have a plan.
        with answering(frames.inside_send_or_recv, True):
            (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
        with answering(frames.inside_send_or_recv, False):
            (dist.irecv if rank else dist.isend)(torch.ones(1), 1 - rank).wait()


def test_a_blocking_message_is_known_when_it_is_issued():
    run_ranks(_messages)


def _backward(rank):
    for hook in None, allreduce_hook:
        model = DistributedDataParallel(torch.nn.Linear(1, 1))
        if hook:
            model.register_comm_hook(None, hook)
        loss = model(torch.ones(1))
        with answering(frames.called_by_a_backward_hook, hook is not None):
            loss.backward()
    with answering(frames.called_by_a_backward_hook, False):
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()


def test_a_communication_hook_is_told_from_ddps_reducer():
    run_ranks(_backward)


def _recorder(rank):
    group = dist.new_group(backend="cpu:plug-gloo,cuda:gloo" if HAS_PYTHON_BACKEND else None)
    with answering(frames.called_by_c10d, *[True] * (RELEASE >= (2, 16))):
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
    with answering(frames.called_by_c10d, False):
        dist.all_reduce(torch.ones(1), async_op=True).get_future_result().wait()
    work.wait()


def test_torchs_flight_recorder_is_told_from_the_program():
    run_ranks(_recorder, size=1, env={"TORCH_FR_BUFFER_SIZE": "100"})


def _older_name(rank):
    with answering(frames.called_by, True), Mode():
        dist.all_to_all_single(torch.ones(1), torch.ones(1))
    with answering(frames.called_by, False):
        dist.group.WORLD.alltoall_base(torch.ones(1), torch.ones(1), [], []).wait()


@old_generation
@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "all_to_all_single"), reason="the method has one name")
def test_cpps_search_for_an_older_name_is_told_from_the_programs():
    run_ranks(_older_name, size=1)


def _fusion(rank):
    from torch._inductor.fx_passes import micro_pipeline_tp

    dist.distributed_c10d._NCCL_AVAILABLE = False
    applying.apply(table.PATCHES, When.FIRST_SYMMETRIC_WITHOUT_NCCL)
    for fuse in micro_pipeline_tp.fuse_all_gather_matmul, micro_pipeline_tp.fuse_matmul_reduce_scatter:
        with answering(frames.called_by_inductors_fusion, True):
            fuse(mock.MagicMock(group_name=dist.group.WORLD.group_name))
    with answering(frames.called_by_inductors_fusion, False):
        assert not dist.is_nccl_available()


@pytest.mark.skipif(not HAS_SYMMETRIC_MEMORY, reason="it needs torch 2.13")
def test_inductors_fusion_is_told_from_the_program():
    run_ranks(_fusion, size=1)


def _inside_the_reducer(rank):
    def watch(frame, event, _):
        if event == "call" and signals.in_backward_pass():
            entered.add(frame.f_code.co_name)
            callers = [each.f_code.co_name for each, _ in traceback.walk_stack(frame)]
            assert "_engine_run_backward" in callers, callers
            signals._deliver_or_postpone(frame)
            assert not deliver.called, callers

    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    loss, entered = model(torch.ones(1)), set()
    with mock.patch.object(signals, "_deliver") as deliver:
        sys.setprofile(watch)
        try:
            loss.backward()
        finally:
            sys.setprofile(None)
    assert "_extract_tensors" in entered, entered


def test_all_python_that_ddps_reducer_runs_is_known_to_the_guard_against_signals():
    run_ranks(_inside_the_reducer)


def test_no_look_lacks_its_canary():
    looks = [name for name, each in vars(frames).items() if getattr(each, "__module__", "") == frames.__name__]
    canaries = set(re.findall(r"answering\(frames\.(\w+)", Path(__file__).read_text()))
    assert canaries == {name for name in looks if not name.startswith("_")}
    sources = [*ROOT.glob("src/**/*.py"), *ROOT.glob("plugins/*/src/**/*.py")]
    looking = re.compile(r"_getframe|f_back|walk_stack|currentframe|inspect\.stack|__basicsize__")
    # stacks.py only records frames, and the canary of waiting.py is among plug-gloo's tests.
    known = {"common/frames.py", "process/signals.py", "recorder/stacks.py", "c10dplug_gloo/waiting.py"}
    assert {"/".join(path.parts[-2:]) for path in sources if looking.search(path.read_text())} == known
