"""The stream logic of the framework and of the native kit, on the C++ device."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import demo
from c10dplug import backend_of
from commands import run
from judging import judge, outcomes
from ranks import init_method
from recording import eventually

pytestmark = demo.needs_demo
HANDLED = {"C10DPLUG_HANDLE_FAILURES": "1"}


def test_stream_clauses_pass(launcher):
    keyword = "(STREAM- and all_reduce and not STREAM-1) or STREAM-1[all_reduce-future] or COAL-2 or WORK-11"
    keyword += " or (LAY-1 and stepped and all_gather) or (VAL-8 and avg and all_reduce-)"
    demo.build()
    results = outcomes(judge(launcher, "dccl-wrapped", keyword, world_size=2, imports=("dccl_wrapped",)))
    assert {case: outcome for case, outcome in results.items() if outcome != "passed"} == {}
    assert {f"STREAM-{number}" for number in range(1, 5)} <= {case.partition("[")[0] for case in results}


def _no_host_waits(rank):
    from torch_demo.controls import host_waits

    strided, gathered = torch.ones(4, 2, device="demo")[:, 0], [torch.zeros(4, device="demo") for _ in range(2)]
    dist.all_reduce(strided, async_op=True).wait()
    before = host_waits()
    for _ in range(2):
        work = dist.all_reduce(strided, async_op=True)
        dist.all_gather(gathered, strided)
        work.wait()
        dist.all_reduce(strided, dist.ReduceOp.AVG, async_op=True).wait()
    assert host_waits() == before
    assert [tensor.tolist() for tensor in (strided, *gathered)] == [[8] * 4] * 3


def test_the_framework_never_waits_for_the_device():
    demo.run_on_demo(_no_host_waits)


def _opens_its_own_device(rank, backend, binds):
    from torch_demo.controls import open_devices

    device = torch.device("demo", rank)
    dist.init_process_group(backend, init_method(), world_size=2, rank=rank, device_id=device if binds else None)
    tensor = torch.ones(1, device=device)
    for _ in range(4):
        dist.all_reduce(tensor, async_op=True).get_future().wait()
    eventually(backend_of()._group.queue.is_empty)
    assert tensor.item() == 16
    dist.destroy_process_group()
    return open_devices()


@pytest.mark.parametrize("binds", [True, False])
@pytest.mark.parametrize("backend", ["dccl-library", "dccl-wrapped"])
def test_no_other_device_is_opened_without_set_device(backend, binds):
    assert demo.run_on_demo(_opens_its_own_device, backend, binds, backend=None) == [[0], [1]]


def _abort(rank):
    store = dist.distributed_c10d._get_default_store()
    if rank == 0:
        work = dist.all_reduce(torch.ones(1, device="demo"), async_op=True)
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
    demo.run_on_demo(_abort)


def _outputs_go(rank):
    from torch_demo.controls import held

    with held():  # So no operation has ended.
        _expect_outputs_to_go()


def _expect_outputs_to_go():
    storages = []
    for _ in range(5):
        dist.all_gather_into_tensor(output := torch.empty(4, device="demo"), torch.ones(4, device="demo"))
        storages.append(StorageWeakRef(output.untyped_storage()))
        dist.all_gather_into_tensor(
            output := torch.empty(4, device="demo"), torch.ones(4, device="demo"), async_op=True
        ).wait()
        storages.append(StorageWeakRef(output.untyped_storage()))
    del output
    assert [storage.expired() for storage in storages] == [True] * 10


def test_outputs_do_not_outlive_their_wait():
    demo.run_on_demo(_outputs_go, size=1)


def _many_tags(rank):
    made = []
    demo.register_variant("lanes", tags=True, concurrent_p2p=True)
    group = dist.new_group(backend="lanes")
    for tag in range(6):
        work = (dist.irecv if rank else dist.isend)(torch.ones(1, device="demo"), 1 - rank, group, tag)
        made.append(work.operation.fence.stream)
        backend_of(group)._group.wait_for_all(messages=True)
    assert len(set(made)) == 1


def test_messages_with_new_tags_reuse_idle_streams():
    demo.run_on_demo(_many_tags)


def _device_breaks(rank):
    from torch_demo.controls import held

    zero = torch.zeros(1, dtype=torch.int32, device="demo")
    with held():
        work = dist.all_reduce(zero % zero, async_op=True)
    eventually(lambda: backend_of()._group.link.communicator is None)
    with pytest.raises(dist.DistBackendError, match=r"the device reported .*a kernel failed on demo:0"):
        work.wait()


def test_broken_device_fails_and_frees_the_group():
    demo.run_on_demo(_device_breaks, size=1, env=HANDLED)


FAILS_AFTER_ITS_WAIT = """
import sys, torch, torch.distributed as dist, c10dplug, dccl_wrapped
dist.init_process_group("dccl-wrapped", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1, device="demo"))
dccl_wrapped.ProcessGroupDCCL.get_error = lambda self: torch._C._distributed_c10d.ErrorType.COMM_ERROR
if sys.argv[1] == "abort":
    c10dplug.backend_of().abort()
if sys.argv[1] != "exit":
    try:
        dist.destroy_process_group()
    except dist.DistBackendError as error:
        print("raised", dist.is_initialized(), error)
"""


def run_program(text, ending, status):
    demo.build()
    return run(sys.executable, "-c", text, ending, status=status, PYTHONPATH=demo.PYTHONPATH, **HANDLED)


@pytest.mark.parametrize(
    ("ending", "status", "text"),
    [("destroy", 0, "raised False"), ("exit", 1, "No call raised this"), ("abort", 0, None)],
)
def test_failure_after_the_last_wait_is_not_silent(ending, status, text):
    output = run_program(FAILS_AFTER_ITS_WAIT, ending, status)
    assert text in output and "COMM_ERROR" in output if text else "raised" not in output


def test_the_status_of_an_unraised_failure_costs_no_exit_handler_and_no_file(tmp_path):
    before = f"import atexit, sys; atexit.register(print, 'handled'); sys.ps1 = open('{tmp_path}/log', 'w')"
    before += "; sys.ps1.write('kept')"  # Python drops this before any module, whose globals may never go.
    output = run_program(before + FAILS_AFTER_ITS_WAIT, "exit", 1)
    assert "handled" in output and (tmp_path / "log").read_text() == "kept"
