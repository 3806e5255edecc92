"""What can be checked of plug-nccl with no device at all: its refusal, its options and its variables."""

import ctypes
import json
import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from c10dplug import GroupContext, PluginError
from c10dplug.bridge import version
from c10dplug_nccl import communicator
from c10dplug_nccl.settings import errors_left_to_us
from commands import c10dplug
from ranks import run_ranks

needs_bindings = pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch was built without NCCL")
without_gpu = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="this machine has a GPU")
MODE, DUMP = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_DUMP_ON_TIMEOUT"


def _refusal(rank):
    with pytest.raises(PluginError, match="cannot run here") as caught:
        dist.init_process_group("plug-nccl", store=dist.HashStore(), rank=0, world_size=1)
    return str(caught.value).partition("cannot run here: ")[2]


@without_gpu
def test_without_a_gpu_both_give_one_reason(tmp_path):
    (reason,) = run_ranks(_refusal, size=1, backend=None)
    assert reason in c10dplug("conform", "plug-nccl", "--json", tmp_path / "report.json", status=3)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["verdict"], report["counts"]["passed"]) == ("incomplete", 0)


def context_with(options):
    return GroupContext(
        store=dist.HashStore(),
        rank=0,
        size=1,
        global_ranks=(3,),
        name="seven",
        device=torch.device("cuda", 0),
        timeout=timedelta(seconds=1),
        options=options,
    )


@needs_bindings
def test_options_are_copied_and_filled_in():
    theirs = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    ours = communicator.NcclCommunicator.options_for(context_with(theirs), dist.ProcessGroupNCCL.Options)
    assert (ours.is_high_priority_stream, ours.group_name, ours.global_ranks_in_group) == (True, "seven", [3])
    assert theirs.group_name == ""
    with pytest.raises(TypeError, match="pg_options"):
        communicator.NcclCommunicator(context_with("fast"))


def seen_by_torch():
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return [getenv(name.encode()) for name in (MODE, DUMP)]


def test_the_variables_are_changed_only_for_the_constructor(monkeypatch):
    monkeypatch.setenv(MODE, "3")
    monkeypatch.delenv(DUMP, raising=False)
    first, second = errors_left_to_us(watchdog=True), errors_left_to_us(watchdog=True)
    first.__enter__(), second.__enter__()  # As on two threads, which need not leave in order.
    first.__exit__(None, None, None)
    assert seen_by_torch() == [b"0", b"0"] and os.environ[MODE] == "3"
    second.__exit__(None, None, None)
    assert seen_by_torch() == [b"3", None]


def _rendezvous(rank):
    from torch.distributed import _symmetric_memory

    from c10dplug.bridge import applying, patching, table

    if version.SYMMETRIC_MEMORY_NEEDS_CPP_STORE:
        applying.apply(table.PATCHES, patching.When.FIRST_GROUP, "cuda")
    with mock.patch.object(_symmetric_memory, "_SymmetricMemory") as native:
        _symmetric_memory.rendezvous(torch.ones(1), dist.group.WORLD)
    group = torch._C._distributed_c10d._resolve_process_group(native.rendezvous.call_args.args[1])
    store = dist.ProcessGroup.get_group_store(group)  # As C++ sees it.
    store.set(f"from {rank}", "hello")
    return group.rank(), group.size(), store.get(f"from {1 - rank}"), dist.barrier()


@pytest.mark.skipif(version.RELEASE < (2, 11), reason="here rendezvous gets the store from Python")
def test_symmetric_memory_is_given_a_group_with_a_store():
    """This shows the wiring only: the allocation itself needs a GPU."""
    assert run_ranks(_rendezvous) == [(rank, 2, b"hello", None) for rank in range(2)]
