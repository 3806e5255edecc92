"""plug-nccl over torch's real ProcessGroupNCCL, on the stand-in for CUDA and NCCL. No GPU is involved."""

import gc
import logging
import os
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import cuda_stand_in as stand_in
from c10dplug import UnsupportedError, backend_of
from c10dplug.bridge.version import HAS_PYTHON_BACKEND
from c10dplug.runtime.engine import first_calls
from ranks import await_post, init_method, post
from recording import eventually
from simulated import needs_stand_in, run_simulated

pytestmark = [
    needs_stand_in,
    pytest.mark.filterwarnings("ignore:.*all_reduce_coalesced. will be deprecated:FutureWarning"),
    pytest.mark.filterwarnings("ignore:barrier... using the device under current context"),
]
HANDLED = {"C10DPLUG_HANDLE_FAILURES": "1"}


def ones(device="cuda"):
    return torch.ones(4, device=device)


def total(group=None, device="cuda"):
    dist.all_reduce(tensor := ones(device), group=group)
    return tensor[0].item()


def _average_of_floats_is_nccls_own(rank):
    dist.reduce_scatter_tensor(ones()[:2], ones())  # The first call of its kind works on a copy.
    for dtype in torch.float16, torch.bfloat16:
        input, output = (torch.full((n,), 6e4, dtype=dtype, device="cuda") for n in (8192, 4096))
        expected, before = output.cpu(), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        dist.reduce_scatter_tensor(output, input, dist.ReduceOp.AVG)
        assert torch.cuda.max_memory_allocated() == before
        assert stand_in.calls("ncclReduceScatter")[-1].op == "avg"
        assert torch.equal(output.cpu(), expected)
    dist.all_reduce(small := torch.full((3,), 100, dtype=torch.int8, device="cuda"), dist.ReduceOp.AVG)
    assert small.tolist() == [100] * 3  # NCCL's own would wrap.


def _memory_is_refused_without_multicast(rank):
    backend, device = backend_of(), torch.device("cuda", rank)
    assert not backend.supports_tensor_alloc(device)
    with pytest.raises(UnsupportedError, match="allocate_tensor"):
        backend.allocate_tensor(4, dtype=torch.float32, device=device)


def _memory(rank, aborts):
    backend, device = backend_of(), torch.device("cuda", rank)
    assert backend.supports_tensor_alloc(device)
    tensor = backend.allocate_tensor(4, dtype=torch.float32, device=device).fill_(1)
    assert any(0 <= tensor.data_ptr() - call.buffer < call.bytes for call in stand_in.calls("ncclCommRegister"))
    dist.all_reduce(tensor)
    if aborts:
        torch.cuda.synchronize()
        dist.barrier(dist.new_group(backend="gloo"))
        backend.abort()
    dist.destroy_process_group()
    assert tensor.tolist() == [2] * 4 and stand_in.violations() == []


@pytest.mark.parametrize("aborts", [False, True])
def test_memory_is_registered_with_nccl(aborts):
    run_simulated(_memory, aborts, multicast=True, env=HANDLED)


def _a_split_connects_once_and_leaves_nothing(rank):
    for members in [0, 1], [0]:
        stand_in.forget_calls()
        if rank == 0:
            await_post(f"ticked {members}")
        else:  # While this rank waits for the other, its threads have to run.
            threading.Timer(0.2, post, [f"ticked {members}"]).start()
        group = dist.split_group(split_ranks=[members])
        assert len(stand_in.calls("ncclCommSplit")) == 1
        if rank in members:
            assert total(group) == len(members)
            dist.destroy_process_group(group)
        eventually(lambda: stand_in.communicators_alive() == 1)
    assert total() == 2


def _mixed(rank, other):
    for members in [0, 1], [0]:
        group = dist.new_group(members, backend=other)
        assert rank not in members or total(group) == len(members)
    assert total() == 2
    group = dist.new_group(backend=other)
    assert total(group) == 2
    if rank == 1:
        await_post("waited")
    dist.all_reduce(tensor := ones(), group=group, async_op=True).wait()  # It must not block the host.
    post("waited")
    got = ones()
    exchange = [dist.P2POp(dist.isend, tensor, 1 - rank, group), dist.P2POp(dist.irecv, got, 1 - rank, group)]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    assert got.tolist() == [2] * 4


@pytest.mark.parametrize(("world", "other"), [("plug-nccl", "nccl"), ("nccl", "plug-nccl")])
def test_subgroup_of_the_other_backend_under_a_bound_world(world, other):
    run_simulated(_mixed, other, backend=world)


def _a_batch_lets_go_of_its_tensors(rank):
    before = torch.cuda.memory_allocated()
    dist.all_reduce_coalesced([ones(), ones(), ones()])
    torch.cuda.synchronize()
    gc.collect()
    eventually(lambda: torch.cuda.memory_allocated() == before)


def _without_set_device(rank):
    dist.init_process_group("plug-nccl", init_method(), timedelta(seconds=60), 2, rank)
    device = torch.device("cuda", rank)
    work = dist.all_reduce(tensor := ones(device), async_op=True)
    eventually(work.is_completed)
    work.get_future().wait()
    assert total(dist.new_group(), device) == 2 == tensor[0].item()
    dist.destroy_process_group()
    return stand_in.open_contexts()


def test_a_rank_that_never_sets_its_device_opens_no_other():
    assert run_simulated(_without_set_device, backend=None) == [[0], [1]]


def _barrier_before_set_device(rank):
    dist.init_process_group("plug-nccl", init_method(), timedelta(seconds=60), 2, rank)
    dist.barrier()
    torch.cuda.set_device(rank)
    assert total() == 2 and stand_in.communicators_alive() == 1
    with pytest.raises((ValueError, RuntimeError), match=r"names device 7|invalid device ordinal"):
        dist.barrier(device_ids=[7])
    dist.barrier()


def test_a_barrier_before_set_device_takes_the_ranks_own():
    run_simulated(_barrier_before_set_device, backend=None)


def _reversed(rank):
    torch.cuda.set_device(1 - rank)
    os.environ["LOCAL_RANK"] = str(rank)
    dist.init_process_group("plug-nccl", init_method(), timedelta(seconds=60), 2, rank)
    dist.barrier()
    assert total() == 2 and stand_in.open_contexts() == [1 - rank]


def test_the_device_that_was_set_is_kept():
    run_simulated(_reversed, backend=None)


def _first_device_used(rank):
    torch.zeros(1, device="cuda")  # As an import or torch.load may.
    dist.init_process_group("plug-nccl", init_method(), timedelta(seconds=60), 2, rank)
    dist.barrier()
    torch.cuda.set_device(rank)
    assert total() == 2


def test_ranks_that_have_all_used_the_first_device_take_their_own():
    run_simulated(_first_device_used, backend=None)


def _blocking_wait(rank):
    total()
    if rank == 1:
        await_post("issued")
        time.sleep(0.2)
        post("the peer has come")
    work = dist.all_reduce(ones(), async_op=True)
    post("issued")
    work.wait()  # The stream may still have to pass the event, so it cannot show that this has blocked.
    assert dist.distributed_c10d._get_default_store().check(["the peer has come"])


def test_blocking_wait_blocks_the_wait_and_not_the_call():
    run_simulated(_blocking_wait, timeout=20, env={"TORCH_NCCL_BLOCKING_WAIT": "1"})


def _exits_with_a_graph(rank, times_out):
    total()
    tensor = ones()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor)
    sys.kept_to_the_end = graph
    if times_out and rank == 0:
        with pytest.raises(dist.DistBackendError, match="timed out"):
            backend_of().set_timeout(timedelta(seconds=0.2))
            dist.barrier()
        post("failed")
    elif times_out:
        await_post("failed")
        eventually(lambda: backend_of().get_error().name != "SUCCESS")
    raise SystemExit(3)


@pytest.mark.parametrize("times_out", [False, True])
def test_a_graph_may_be_alive_at_exit(times_out, capsys):
    run_simulated(_exits_with_a_graph, times_out, env=HANDLED, exit_codes={0: 3, 1: 3})
    assert "has not closed" not in capsys.readouterr().out


def _peer_fails_during_first_call(rank):
    logging.getLogger("c10dplug").addFilter(lambda _: time.sleep(0.1))  # The failure is known before waits end.
    if rank == 1:
        time.sleep(0.5)
        backend_of().abort()
        return await_post("raised")
    with pytest.raises(dist.DistBackendError, match="rank 1 failed first"):
        total()
    post("raised")


def test_a_failure_during_a_first_call_is_raised_as_itself():
    run_simulated(_peer_fails_during_first_call, bound=False, env=HANDLED)


def _slow_connection(rank):
    dist.barrier(dist.new_group(backend="gloo"))
    backend_of().set_timeout(timedelta(seconds=2))
    stand_in.set_connect_delay(3)
    assert total() == 2


def test_connecting_may_take_longer_than_the_timeout():
    run_simulated(_slow_connection)


def _endless_connection(rank):
    first_calls.CONNECT_SECONDS = 0.1
    dist.barrier(dist.new_group(backend="gloo"))
    backend_of().set_timeout(timedelta(seconds=2))
    stand_in.set_connect_delay(600)
    with pytest.raises(dist.DistBackendError, match=r"timed out after 2.1 s of connecting"):
        total()
    time.sleep(0.5)  # The peer may be asking who has arrived.
    os._exit(0)


def test_connecting_has_a_deadline_of_its_own():
    run_simulated(_endless_connection, env=HANDLED, exit_codes={0: 0, 1: 0})


def _absent_at_first_call(rank, call):
    if call == "send":  # Neither of these makes the connection that the later call needs.
        for work in dist.batch_isend_irecv([dist.P2POp(op, ones(), 1 - rank) for op in (dist.isend, dist.irecv)]):
            work.wait()
    else:
        dist.all_reduce(torch.ones(0, device="cuda"))
    torch.cuda.synchronize()
    if rank == 1:
        await_post("failed")
        return eventually(lambda: backend_of().get_error().name != "SUCCESS")
    backend_of().set_timeout(timedelta(seconds=0.2))
    with pytest.raises(dist.DistBackendError, match=r"timed out after 0.2 s, waiting for rank 1 to connect"):
        dist.send(ones(), 1) if call == "send" else dist.all_reduce(ones())
    post("failed")


@pytest.mark.parametrize(("call", "bound"), [("all_reduce", False), ("send", False)])
def test_a_first_call_names_the_rank_that_is_absent(call, bound):
    run_simulated(_absent_at_first_call, call, bound=bound, env=HANDLED)


def _network_error(rank):
    group = dist.new_group(backend="plug-nccl")
    assert total(group) == 2
    if rank == 1:
        await_post("reduced")
        os._exit(0)
    post("reduced")
    with pytest.raises(dist.DistBackendError, match=r"COMM_ERROR|network error"):
        while True:
            total(group)
    dist.destroy_process_group(group)
    time.sleep(4)  # torch's monitor would end the process after two heartbeats.
    return "alive"


@pytest.mark.parametrize("world", ["plug-nccl", "nccl"])
def test_a_network_error_is_raised_and_the_process_lives(world):
    # With torch's own settings the call would stall for a minute, and so outlast this timeout.
    variables = {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "1", **HANDLED}
    results = run_simulated(_network_error, backend=world, timeout=30, env=variables, exit_codes={1: 0})
    assert results == ["alive", None]


def _times_out_in_its_last_call(rank):
    assert total() == 2
    if rank == 1:
        await_post("failed")
        return eventually(lambda: backend_of().get_error().name != "SUCCESS")
    backend_of().set_timeout(timedelta(seconds=0.2))
    total()
    post("failed")
    raise SystemExit


def test_unreduced_data_does_not_end_with_status_0(capsys):
    run_simulated(_times_out_in_its_last_call, silent_peers=True, env=HANDLED, exit_codes={0: 1})
    output = capsys.readouterr().out
    assert "timed out after 0.2 s" in output and "results may be wrong" in output


def _graphs_keep_the_order_and_share_no_event(rank):
    tensor = ones()
    total()

    def chained():
        future = dist.all_reduce(tensor, async_op=True).get_future()
        dist.all_reduce(tensor)  # It comes after the first, for which nothing has waited yet.
        future.wait()

    for call, factor in (chained, 4), (lambda: dist.all_reduce(tensor), 2):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call()
        tensor.fill_(1)
        graph.replay()
        assert tensor.tolist() == [factor] * 4
        del graph
    assert stand_in.violations() == []


def _features_are_answered_for(rank):
    backend = backend_of()
    flags = [name for name in dir(backend) if name.lstrip("_").startswith("supports_") and "alloc" not in name]
    assert {name for name in flags if getattr(backend, name)} == {
        "supports_abort_hooks",
        "supports_coalescing",
        "supports_splitting",
        *(["supports_shrinking"] if HAS_PYTHON_BACKEND else []),
    }
    assert backend._comm_ptr() != 0


def _healthy(rank):
    _features_are_answered_for(rank)
    _average_of_floats_is_nccls_own(rank)
    _a_split_connects_once_and_leaves_nothing(rank)
    _a_batch_lets_go_of_its_tensors(rank)
    _graphs_keep_the_order_and_share_no_event(rank)
    _memory_is_refused_without_multicast(rank)


def test_a_healthy_group():
    """These share their processes, which take seconds to end."""
    run_simulated(_healthy)
