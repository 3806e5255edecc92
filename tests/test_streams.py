"""The stream logic of the framework and of the native kit, on the stream model. No hardware is involved."""

import dataclasses
import importlib
import importlib.util
import sys

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from c10dplug import backend_of, hookimpl, register_plugin
from c10dplug.bridge.version import RELEASE
from commands import run
from judging import judge, outcomes
from ranks import run_ranks
from recording import eventually

pytestmark = pytest.mark.skipif(
    RELEASE < (2, 11) or not importlib.util.find_spec("c10dplug_sim"), reason="the model needs c10dplug-sim"
)
MODEL = "c10dplug_faults.stream_model"
HANDLED = {"C10DPLUG_HANDLE_FAILURES": "1"}


def register_plugins():
    importlib.import_module(MODEL)


def test_stream_clauses_pass(launcher):
    keyword = "STREAM- or COAL-2 or WORK-11 or (LAY-1 and stepped) or (VAL-8 and avg and all_reduce-)"
    results = outcomes(judge(launcher, "stream-model", keyword, world_size=2, imports=(MODEL,)))
    assert {case: outcome for case, outcome in results.items() if outcome != "passed"} == {}
    assert {f"STREAM-{number}" for number in range(1, 5)} <= {case.partition("[")[0] for case in results}


def _no_host_waits(rank):
    streams = importlib.import_module(MODEL).streams
    strided, gathered = torch.ones(4, 2, device="sim")[:, 0], [torch.zeros(4, device="sim") for _ in range(2)]
    dist.all_reduce(strided, async_op=True).wait()
    before = streams.host_waits
    for _ in range(2):
        work = dist.all_reduce(strided, async_op=True)
        dist.all_gather(gathered, strided)
        work.wait()
        dist.all_reduce(strided, dist.ReduceOp.AVG, async_op=True).wait()
    assert streams.host_waits == before
    assert [tensor.tolist() for tensor in (strided, *gathered)] == [[8] * 4] * 3


def test_the_framework_never_waits_for_the_device():
    run_ranks(_no_host_waits, backend="stream-model")


def _abort(rank):
    store = dist.distributed_c10d._get_default_store()
    if rank == 0:
        work = dist.all_reduce(torch.ones(1, device="sim"), async_op=True)
        assert not work.is_completed()
        backend_of().abort()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            work.wait()
        store.set("done", "")
    else:
        store.wait(["done"])
        with pytest.raises(dist.DistBackendError, match="rank 0 failed first: the group was aborted"):
            dist.destroy_process_group()


def test_abort_fails_queued_work():
    run_ranks(_abort, backend="stream-model")


def _outputs_go(rank):
    storages = []
    for _ in range(5):
        dist.all_gather_into_tensor(output := torch.empty(4, device="sim"), torch.ones(4, device="sim"))
        storages.append(StorageWeakRef(output.untyped_storage()))
        dist.all_gather_into_tensor(
            output := torch.empty(4, device="sim"), torch.ones(4, device="sim"), async_op=True
        ).wait()
        storages.append(StorageWeakRef(output.untyped_storage()))
    del output
    assert [storage.expired() for storage in storages] == [True] * 10


def test_outputs_do_not_outlive_their_wait():
    run_ranks(_outputs_go, size=1, backend="stream-model")


def _many_tags(rank):
    model, made = importlib.import_module(MODEL), []
    info = model.backend.Plugin(model.backend.Communicator).describe_backend()

    class Lanes:
        @hookimpl
        def describe_backend(self):
            return dataclasses.replace(info, tags=True, concurrent_p2p=True)

    register_plugin("lanes", Lanes())
    model.streams._WATCHDOG_PATIENCE = 0
    group = dist.new_group(backend="lanes")
    for tag in range(6):
        work = (dist.irecv if rank else dist.isend)(torch.ones(1, device="sim"), 1 - rank, group, tag)
        made.append(work.operation.fence.stream)
        backend_of(group)._group.wait_for_all(messages=True)
    assert len(set(made)) == 1


def test_messages_with_new_tags_reuse_idle_streams():
    run_ranks(_many_tags, backend="stream-model")


def _device_breaks(rank):
    def broken(event):
        raise RuntimeError("illegal address")

    importlib.import_module(MODEL).streams.Event.query = broken
    work = dist.all_reduce(torch.ones(1, device="sim"), async_op=True)
    eventually(lambda: backend_of()._group.link.communicator is None)
    with pytest.raises(dist.DistBackendError, match="the device reported RuntimeError: illegal address"):
        work.wait()


def test_broken_device_fails_and_frees_the_group():
    run_ranks(_device_breaks, size=1, backend="stream-model", env=HANDLED)


FAILS_AFTER_ITS_WAIT = f"""
import sys, torch, torch.distributed as dist, c10dplug, {MODEL} as model
dist.init_process_group("stream-model", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1, device="sim"))
model.backend.Backend.get_error = lambda self: torch._C._distributed_c10d.ErrorType.COMM_ERROR
if sys.argv[1] == "abort":
    c10dplug.backend_of().abort()
if sys.argv[1] != "exit":
    try:
        dist.destroy_process_group()
    except dist.DistBackendError as error:
        print("raised", dist.is_initialized(), error)
"""


@pytest.mark.parametrize(
    ("ending", "status", "text"),
    [("destroy", 0, "raised False"), ("exit", 1, "No call raised this"), ("abort", 0, None)],
)
def test_failure_after_the_last_wait_is_not_silent(ending, status, text):
    output = run(sys.executable, "-c", FAILS_AFTER_ITS_WAIT, ending, status=status, **HANDLED)
    assert text in output and "COMM_ERROR" in output if text else "raised" not in output


def test_the_status_of_an_unraised_failure_costs_no_exit_handler_and_no_file(tmp_path):
    before = f"import atexit, sys; atexit.register(print, 'handled'); sys.ps1 = open('{tmp_path}/log', 'w')"
    before += "; sys.ps1.write('kept')"  # Python drops this before any module, whose globals may never go.
    output = run(sys.executable, "-c", before + FAILS_AFTER_ITS_WAIT, "exit", status=1, **HANDLED)
    assert "handled" in output and (tmp_path / "log").read_text() == "kept"
